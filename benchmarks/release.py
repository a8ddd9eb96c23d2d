"""A whole `tiny` pretraining and transfer, against an earlier commit's. It needs a git clone.

Each side is one warm process with one thread, as a study's worker is.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks.measure import Options, Ratio, Work, rates
from tilt_hf.data.files.named import PTB

COMMIT, ROOT = "910cc47", Path(__file__).parent.parent
SETTINGS: dict[str, object] = {"preset": "tiny", "use_cpu": True, "quiet": True}
WORKER = """
import sys, tempfile, tilt_hf
for line in sys.stdin:
    settings = {settings} | ({{"max_steps": 2}} if int(line) == 0 else {{}})  # round 0 warms up
    with tempfile.TemporaryDirectory() as folder:
        run = tilt_hf.pretrain("zipf_nesting_dependency", folder + "/source", **settings)
        tilt_hf.transfer(run, folder + "/target", data="data", **settings)
    print("done", flush=True)
"""


def run(options: Options) -> Iterator[Ratio]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        archive = subprocess.check_output(["git", "archive", COMMIT, "tilt_hf"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        Path(folder, "data").mkdir()
        for split, files in PTB.files().items():
            Path(folder, "data", f"{split}.txt").write_bytes(files[0].read_bytes())

        def worker(code: Path | str) -> Work:
            command = [sys.executable, "-P", "-c", WORKER.format(settings=SETTINGS)]
            variables = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            process = subprocess.Popen(command, cwd=folder, env=variables, **pipes)
            stack.enter_context(process)

            def work(index: int) -> int:
                print(index, file=process.stdin, flush=True)
                if "done\n" not in process.stdout:
                    raise RuntimeError(f"The runs of {code} failed.")
                return 3600

            return work

        speed = rates(options.rounds, ours=worker(ROOT), theirs=worker(folder))
    work = "a tiny pretraining and transfer"
    yield Ratio(work, f"commit {COMMIT}", *speed.values(), "an hour", 1.5)
