"""New processes that start sooner, because they fork from one that has imported torch and SciPy.

The server imports neither tilt_hf nor a Hugging Face library, so each child reads its own
environment as a new interpreter would.
"""

import importlib
import json
import os
import sys

PRELOADED = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor")
PRELOADED += ("scipy.stats", "sklearn.metrics", "pandas", "pyarrow.parquet")


def serve():
    """Answers each request with its exit status. Returns only in a child, with its code."""
    for module in PRELOADED:
        importlib.import_module(module)
    assert not {"huggingface_hub", "transformers", "tilt_hf"} & sys.modules.keys()
    for line in sys.stdin:
        code, arguments, cwd, environment, logs = json.loads(line)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        os.chdir(cwd)
        os.environ.clear()
        os.environ.update(environment)
        for stream, name in enumerate([os.devnull, *logs]):
            os.dup2(os.open(name, os.O_RDWR | os.O_CREAT), stream)
        sys.argv, sys.path[0] = ["-c", *arguments], ""
        return code
    sys.exit()


if __name__ == "__main__":
    exec(serve(), {"__name__": "__main__"})
