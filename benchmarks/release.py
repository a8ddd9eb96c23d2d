"""Times whole runs against those of an earlier commit. It needs a git clone.

Each side is one warm process with one thread, as a study's worker is.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from transformers import LlamaConfig

from benchmarks.measure import Options, Ratio, rates
from tilt_hf.data.files.named import PTB

COMMIT, ROOT = "0edda89", Path(__file__).parent.parent
SETTINGS: dict[str, object] = {"preset": "tiny", "use_cpu": True, "quiet": True}
SHAPE = {"hidden_size": 256, "intermediate_size": 704, "num_hidden_layers": 4}
WORKER = """
import sys, tempfile, tilt_hf
for line in sys.stdin:
    work, index = line.split()
    settings = {settings} | ({{"max_steps": 2}} if index == "0" else {{}})  # round 0 warms up
    with tempfile.TemporaryDirectory() as folder:
        if work == "hub":
            llama = dict(architecture="llama", word_tokenizer=True, validation_sentences=64)
            tilt_hf.pretrain("zipf", folder, **llama | {{"max_steps": 30}} | settings)
        else:
            run = tilt_hf.pretrain("zipf_nesting_dependency", folder + "/source", **settings)
            tilt_hf.transfer(run, folder + "/target", data="data", **settings)
    print("done", flush=True)
"""
WORKS = {"tiny": "a tiny pretraining and transfer", "hub": "pretraining a Llama on sentences"}


def run(options: Options) -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        archive = subprocess.check_output(["git", "archive", COMMIT, "tilt_hf"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        Path(folder, "data").mkdir()
        for split, files in PTB.files().items():
            Path(folder, "data", f"{split}.txt").write_bytes(files[0].read_bytes())

        LlamaConfig(**SHAPE, num_attention_heads=4).save_pretrained(Path(folder, "llama"))

        def worker(code: Path | str) -> subprocess.Popen[str]:
            command = [sys.executable, "-P", "-c", WORKER.format(settings=SETTINGS)]
            variables = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            return stack.enter_context(
                subprocess.Popen(command, cwd=folder, env=variables, **pipes)
            )

        workers = {"ours": worker(ROOT), "theirs": worker(folder)}
        for name, work in WORKS.items():
            sides = {side: partial(ask, process, name) for side, process in workers.items()}
            speed = rates(options.rounds, **sides)
            yield Ratio(work, f"commit {COMMIT}", *speed.values(), "an hour", 1.5)


def ask(process: subprocess.Popen[str], work: str, index: int) -> int:
    print(work, index, file=process.stdin, flush=True)
    if "done\n" not in process.stdout:
        raise RuntimeError(f"The {work} runs failed.")
    return 3600
