"""`make gpu`: the checks, the benchmarks and the paper's experiment, in stages that resume.

It installs nothing and needs no network. PTB is read from the folder `ptb` under `--data`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tilt_hf.storage import write_json, write_text

ROOT = Path(__file__).parents[1]
_LIST_CHECKS = """
import unittest
for module in unittest.defaultTestLoader.discover("tests/gpu", top_level_dir="."):
    print(*(test.id() for case in module for test in case))
"""
_ARMS = ["nesting_dependency", "flat_dependency", "transformer", "ptb"]


class OutOfTime(Exception):
    pass


@dataclass
class Stage:
    """At most `--minutes` of work. Each method skips what an earlier stage finished."""

    options: argparse.Namespace
    deadline: float

    def python(self, *words: object) -> subprocess.CompletedProcess[str]:
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "TILT_HF_DATA": str(self.options.data)}
        environment |= {"TILT_HF_REHEARSAL": "1"} if self.options.rehearse else {}
        try:
            return subprocess.run(
                [sys.executable, *map(str, words)],
                cwd=ROOT,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=max(0, self.deadline - time.monotonic()),
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise OutOfTime from None

    def each(self, name: str, commands: dict[str, list[object]]) -> bool:
        """Run those that have not passed yet, and keep the end of what each prints."""
        path = self.options.output_dir / f"{name}.json"
        found = json.loads(path.read_bytes()) if path.is_file() else {}
        for key, command in commands.items():
            if not found.get(key, {}).get("passed"):
                done = self.python(*command)
                found[key] = {
                    "passed": done.returncode == 0,
                    "output": done.stdout[-6000:].splitlines(),
                }
                write_json(path, found)
                print(f"{name}: {key} {'passed' if done.returncode == 0 else 'FAILED'}", flush=True)
        return all(found[key]["passed"] for key in commands)

    def checks(self) -> bool:
        cases = dict.fromkeys(
            test.rpartition(".")[0]
            for test in self.python("-c", _LIST_CHECKS).stdout.split()
            if test.startswith("tests.gpu.")
        )
        return bool(cases) and self.each(
            "checks", {case: ["-m", "unittest", "-v", case] for case in cases}
        )

    def benchmarks(self) -> bool:
        suites, flags = ("pretraining", "decoders", "loss"), ["--gpu"]
        if self.options.rehearse:
            suites, flags = suites[-1:], ["--rounds=1"]
        return self.each(
            "benchmarks", {name: ["-m", "benchmarks", name, *flags] for name in suites}
        )

    def paper(self) -> bool:
        options, folder = self.options, self.options.work_dir / "paper"
        study = {"extends": "tilt", "preset": "paper", "seeds": options.seeds, "only": _ARMS}
        study |= {"transfers": 1, "pretrain": {"save_steps": 2000}}
        if options.rehearse:
            small = {"vocab_size": 50, "batch_size": 8}
            study |= {"max_steps": 2, "transfer": small | {"vocab_size": 500}}
            study |= {"pretrain": small | {"hidden_size": 16, "num_hidden_layers": 1}}
        folder.mkdir(parents=True, exist_ok=True)
        write_json(options.work_dir / "paper.yaml", study)
        workers = [f"--workers={options.workers}"] * bool(options.workers)
        try:
            done = self.python(
                "-m",
                "tilt_hf",
                "run",
                options.work_dir / "paper.yaml",
                f"--output_dir={folder}",
                *workers,
            )
            write_text(options.output_dir / "paper.log", done.stdout[-6000:])
        finally:
            for name in ("study.json", "results.jsonl", "report/report.md"):
                if (folder / name).is_file():
                    shutil.copy(folder / name, options.output_dir)
        print(f"paper: {'passed' if done.returncode == 0 else 'FAILED'}", flush=True)
        return done.returncode == 0


PARTS: dict[str, Callable[[Stage], bool]] = {
    "checks": Stage.checks,
    "benchmarks": Stage.benchmarks,
    "paper": Stage.paper,
}


def _absolute(text: str) -> Path:
    return Path(text).absolute()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_day", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    add("--data", type=_absolute, default=os.environ.get("TILT_HF_DATA", "."), help="holds ptb/")
    add("--output_dir", type=_absolute, default="results/gpu", help="for the small result files")
    add("--work_dir", type=_absolute, default="runs/gpu", help="for checkpoints and models")
    add("--minutes", type=float, default=7.5, help="of one stage")
    add("--stages", type=int, default=10**6, help="stop after so many, with status 3")
    add("--seeds", type=int, default=3, help="of the paper's experiment")
    add("--workers", type=int, help="of the paper's experiment (default: as many as fit the GPUs)")
    add("--rehearse", action="store_true", help="run everything shrunk, on any machine")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}: choose from {', '.join(PARTS)}")
    waiting, failed = options.parts or list(PARTS), []

    from tilt_hf.training.devices import usable_gpus

    if not (options.rehearse or usable_gpus()):
        print("Skipped: there is no GPU. GPU_FLAGS=--rehearse runs it shrunk, on the CPU.")
        return 0
    if "paper" in waiting and not (options.data / "ptb").is_dir():
        parser.error(f"{options.data} has no folder ptb, with the three files of the Penn Treebank")
    options.output_dir.mkdir(parents=True, exist_ok=True)
    for _ in range(options.stages):
        stage = Stage(options, time.monotonic() + 60 * options.minutes)
        try:
            while waiting:
                failed += [] if PARTS[waiting[0]](stage) else waiting[:1]
                del waiting[0]
        except OutOfTime:
            print(f"The stage is over, with {', '.join(waiting)} left.", flush=True)
        if not waiting:
            break
    print(f"The results are in {options.output_dir}.")
    return 1 if failed else 3 if waiting else 0


if __name__ == "__main__":
    sys.exit(main())
