"""Counts the processes that exit cleanly after reading only part of a streamed dataset.

The crash that this looks for happens only on a busy machine, so four processes run at a time. Run
it from the root of the repository, as `python -m benchmarks.exits`.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

CODE = """
from datasets import load_dataset
next(iter(load_dataset("tilt_hf/artlang", "zipf_nesting_dependency", streaming=True)["train"]))
"""


def exits_cleanly(_: int) -> bool:
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    return not subprocess.run([sys.executable, "-c", CODE], env=environment, check=False).returncode


if __name__ == "__main__":
    tries = int(sys.argv[1]) if sys.argv[1:] else 200
    with ThreadPoolExecutor(4) as pool:
        print(f"{sum(pool.map(exits_cleanly, range(tries)))} of {tries} exited cleanly.")
