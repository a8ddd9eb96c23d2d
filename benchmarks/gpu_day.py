"""`make gpu`: checks, timings and experiments, the most useful first, in stages that resume.

It installs nothing and needs no network. Its texts are folders under `--data`.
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

from transformers import AutoConfig

from tilt_hf.storage import Json, write_json, write_text
from tilt_hf.training.devices import usable_gpus
from tilt_hf.warmstart.lessons import student_of

ROOT = Path(__file__).parents[1]
_LIST_CHECKS = """
import unittest
for module in unittest.defaultTestLoader.discover("tests/gpu", top_level_dir="."):
    print(*(test.id() for case in module for test in case))
"""
_SPLIT = ["nesting_dependency", "flat_dependency", "transformer", "ptb"]
_OPEN_CLAIMS = [*_SPLIT, "lstm", "flat_parenthesis", "nesting_parenthesis"]
_PYTHIA_160M = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12}
_PYTHIA_160M |= {"model_type": "gpt_neox", "intermediate_size": 3072, "vocab_size": 16_384}
_TEXTS = {"paper": "ptb", "claims": "ptb", "warm_start": "wikipedia_en_large"}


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

    def attention(self) -> bool:
        return self.timed("attention")

    def benchmarks(self) -> bool:
        others = () if self.options.rehearse else ("compiling", "pretraining", "decoders")
        return self.timed(*others, "loss")

    def timed(self, *suites: str) -> bool:
        flag = "--rounds=1" if self.options.rehearse else "--gpu"
        return self.each("benchmarks", {name: ["-m", "benchmarks", name, flag] for name in suites})

    def paper(self, arms: list[str] = _SPLIT) -> bool:
        study = {"extends": "tilt", "preset": "paper", "only": arms}
        study |= {"transfers": 1, "pretrain": {"save_steps": 2000}}
        if self.options.rehearse:
            small = {"vocab_size": 50, "batch_size": 8}
            study |= {"max_steps": 2, "transfer": small | {"vocab_size": 500}}
            study |= {"pretrain": small | {"hidden_size": 16, "num_hidden_layers": 1}}
        return self.study("paper", study)

    def claims(self) -> bool:
        """It adds arms to the study `paper`."""
        return self.paper([*_SPLIT, "lstm"] if self.options.rehearse else _OPEN_CLAIMS)

    def warm_start(self) -> bool:
        """Each arm chooses among three rates on validation."""
        shape, text = _PYTHIA_160M, {"task": "lm", "data": _TEXTS["warm_start"], "num_examples": 50}
        if self.options.rehearse:
            shape = shape | {"hidden_size": 192, "num_attention_heads": 3, "num_hidden_layers": 2}
            shape |= {"intermediate_size": 768, "vocab_size": 300}
            text |= {"train_tokens": 5000, "num_examples": 1, "pack_length": 32}
        large, small = (self.options.work_dir / name for name in ("pythia", "student"))
        config = AutoConfig.for_model(**shape)
        config.save_pretrained(large)
        student_of(config).save_pretrained(small)
        rates = [1e-3] if self.options.rehearse else [1e-3, 2e-3, 4e-3]
        text |= {"vocab_size": shape["vocab_size"], "sweep": {"learning_rate": rates}}
        study = {"title": "The warm start at the shape of Pythia-160M", "sources": ["copying"]}
        study["transfer"] = {"tokenizer": "bpe", "freeze_encoder": False, "optimizer": "muon"}
        study["transfer"] |= {"patience": 0, "count_cache": True}
        warm = {
            "architecture": str(small),
            "controls": False,
            "transfer": {"grow_into": str(large)},
        }
        scratch = {"architecture": str(large), "sources": [], "controls": "scratch"}
        study |= {"encoders": {"warm": warm, "scratch": scratch}, "targets": {"text": text}}
        return self.study("warm_start", study | ({"max_steps": 2} if self.options.rehearse else {}))

    def study(self, name: str, described: Json) -> bool:
        options, file = self.options, self.options.work_dir / f"{name}.yaml"
        folder, kept, text = options.work_dir / name, options.output_dir / name, _TEXTS[name]
        for one in (folder, kept):
            one.mkdir(parents=True, exist_ok=True)
        write_json(file, described | {"seeds": options.seeds})
        flags = [f"--output_dir={folder}", "--data", f"{text}={options.data / text}"]
        flags += [f"--workers={options.workers}"] * bool(options.workers)
        try:
            done = self.python("-m", "tilt_hf", "run", file, *flags)
            write_text(kept / "log.txt", done.stdout[-6000:])
        finally:
            for result in ("study.json", "results.jsonl", "report/report.md"):
                if (folder / result).is_file():
                    shutil.copy(folder / result, kept)
        print(f"{name}: {'passed' if done.returncode == 0 else 'FAILED'}", flush=True)
        return done.returncode == 0


PARTS: dict[str, Callable[[Stage], bool]] = {
    "checks": Stage.checks,
    "attention": Stage.attention,
    "paper": Stage.paper,
    "warm_start": Stage.warm_start,
    "claims": Stage.claims,
    "benchmarks": Stage.benchmarks,
}


def _absolute(text: str) -> Path:
    return Path(text).absolute()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_day", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: all)")
    add(
        "--data",
        type=_absolute,
        default=os.environ.get("TILT_HF_DATA", "."),
        help="holds the texts",
    )
    add("--output_dir", type=_absolute, default="results/gpu", help="for the small result files")
    add("--work_dir", type=_absolute, default="runs/gpu", help="for checkpoints and models")
    add("--minutes", type=float, default=7.5, help="of one stage")
    add("--stages", type=int, default=10**6, help="stop after so many, with status 3")
    add("--seeds", type=int, default=3, help="of each study")
    add("--workers", type=int, help="of each study (default: as many as fit the GPUs)")
    add("--rehearse", action="store_true", help="run everything shrunk, on any machine")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown part {unknown.pop()}: choose from {', '.join(PARTS)}")
    waiting, failed = options.parts or list(PARTS), []

    if not (options.rehearse or usable_gpus()):
        print("Skipped: there is no GPU. GPU_FLAGS=--rehearse runs it shrunk, on the CPU.")
        return 0
    for part in waiting:
        if part in _TEXTS and not (options.data / _TEXTS[part]).is_dir():
            parser.error(f"{options.data} has no folder {_TEXTS[part]}, which {part} trains on")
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
