"""Time a step on this machine's GPU, check its results against the CPU's, and start a study.

It installs nothing and needs no network. It writes one archive of results and logs.
"""

import argparse
import json
import math
import shlex
import signal
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn

from benchmarks.gpu import requirements
from benchmarks.gpu.archive import Archive
from benchmarks.gpu.checks import run_checks
from benchmarks.gpu.runner import Outcome, Runner
from benchmarks.gpu.study import StudyInputs, find_inputs, run_study
from benchmarks.gpu.timings import run_benchmarks, time_steps

PARTS = ("step", "checks", "benchmarks", "study")  # in the order in which they run
_CLOSING_SECONDS = 6  # for ending the children, and writing the last archive


def _absolute(text: str) -> Path:
    return Path(text).expanduser().absolute()


def _positive(kind: type[int] | type[float]) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        if not 0 < kind(text) < math.inf:
            raise ValueError(text)
        return kind(text)

    return positive_number


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    usual = "step and checks, and study if --data is given"
    add("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)} (default: {usual})")
    add("--output_dir", type=_absolute, default="results/gpu", help="for the archive")
    add("--minutes", type=_positive(float), default=30, help="of the whole command (default: 30)")
    add("--workers", type=_positive(int), help="processes at once (default: as many as fit)")
    add("--rehearse", action="store_true", help="run everything shrunk, with no GPU")
    add = parser.add_argument_group("For the study").add_argument
    add("--data", type=_absolute, metavar="DIR", help="holds ptb and the natural corpora")
    add("--only", nargs="+", default=[], metavar="NAME", help="these sources or encoders")
    add("--seeds", type=_positive(int), help="how many (default: the study's)")
    add("--work_dir", type=_absolute, default="runs/gpu", help="for its checkpoints and models")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]}. Choose from {', '.join(PARTS)}.")
    options.parts = options.parts or ["step", "checks", *(["study"] if options.data else [])]
    if "study" in options.parts and not options.data:
        parser.error("the part study needs --data, a folder that holds the folder ptb.")
    return options


def _refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def _require_packages(required: Iterable[str], advice: str = "") -> None:
    findings = requirements.inspect(required)
    for warning in findings.warnings:
        print(f"Note: {warning}", file=sys.stderr)
    if findings.missing:
        command = shlex.join([sys.executable, "-m", "pip", "install", *findings.missing])
        _refuse(f"Some packages are missing. Install them with:\n  {command}{advice}")


def _study_inputs(options: argparse.Namespace) -> StudyInputs:
    try:
        inputs = find_inputs(options.data, options.only)
    except FileNotFoundError as error:
        _refuse(str(error))
    advice = "\nOr tokenize the corpora elsewhere, with python -m benchmarks.gpu.pretokenize."
    _require_packages(dict.fromkeys(requirements.of_extras(inputs.extras)), advice)
    return inputs


def _open_archive(options: argparse.Namespace, results: Path) -> Archive:
    """Carry on from the archive in the output folder, and find out now if it cannot be written."""
    name = "rehearsal" if options.rehearse else "gpu"
    archive = Archive(
        options.output_dir / f"{name}.zip", results, options.work_dir / f"{name}_study"
    )
    try:
        options.output_dir.mkdir(parents=True, exist_ok=True)
        archive.restore()
        archive.write()
    except (OSError, zipfile.BadZipFile) as error:
        _refuse(f"{archive.path} cannot be used: {error}. Give another --output_dir.")
    return archive


def _describe_machine(runner: Runner) -> dict[str, Any]:
    path = runner.path("machine.json")
    status = runner.run("machine.log", "-m", "benchmarks.gpu.machine", path)
    if status != 0:
        _refuse(runner.why_it_failed("machine.log", status))
    machine = json.loads(path.read_bytes())
    torch = f"torch {machine['versions']['torch']}"
    if not (machine["gpus"] or runner.is_rehearsal):
        _refuse(f"{torch} sees no GPU here. To run everything shrunk on the CPU, add --rehearse.")
    devices = ", ".join(machine["gpus"]) or "A rehearsal with no GPU"
    print(f"{devices}, {machine['cores']} cores, {torch}", flush=True)
    return machine


def _run_part(runner: Runner, name: str, part: Callable[[], Outcome]) -> bool:
    """Run a part, print its outcome, and add that to the archive's summary."""
    print(f"\nRunning {name}.", flush=True)
    began = time.monotonic()
    outcome = part() if runner.seconds_left > 0 else Outcome(False, ["No time was left for it."])
    state = "passed" if outcome.passed else "FAILED"
    heading = f"{name} {state} in {time.monotonic() - began:.0f} s"
    text = "".join(f"  {line}\n" for line in outcome.lines)
    print(f"{heading}\n{text}", end="", flush=True)
    with runner.path("summary.txt").open("a", encoding="utf-8") as summary:
        summary.write(f"{heading}, at {datetime.now(UTC):%Y-%m-%d %H:%M} UTC\n{text}\n")
    runner.archive.write()
    return outcome.passed


def main() -> int:
    """Return 0 if every part passed, or else 1. It exits with 2 if it cannot start."""
    began = time.monotonic()
    options = _parse_arguments()
    _require_packages(requirements.declared())
    inputs = _study_inputs(options) if "study" in options.parts else None
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory() as results:
        archive = _open_archive(options, Path(results))
        deadline = began + 60 * options.minutes - _CLOSING_SECONDS
        runner = Runner(archive, deadline, options.rehearse)
        try:
            workers = _describe_machine(runner)["workers"]
            parts = {
                "step": lambda: time_steps(runner),
                "checks": lambda: run_checks(runner, options.workers or workers),
                "benchmarks": lambda: run_benchmarks(runner),
                "study": lambda: run_study(runner, inputs, options.workers, options.seeds),
            }
            passed = [_run_part(runner, n, parts[n]) for n in PARTS if n in options.parts]
        except KeyboardInterrupt:
            return 130
        finally:
            archive.write()
            print(f"\nThe results and logs are in {archive.path}", flush=True)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
