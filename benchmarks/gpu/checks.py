"""Runs the checks of `tests/gpu` side by side. Only a check that reports a pass has passed."""

import json
import shutil
from collections import Counter
from pathlib import Path

from benchmarks.gpu.check_worker import FAILED, PASSED, SKIPPED
from benchmarks.gpu.runner import Outcome, Runner

_PROGRAM = "benchmarks.gpu.check_worker"


def run_checks(runner: Runner, workers: int, package: str = "tests.gpu") -> Outcome:
    """Run every check in the package's `test_*.py` files, in up to so many processes at once."""
    folder = runner.archive.results / "checks"
    shutil.rmtree(folder, ignore_errors=True)
    listing = runner.path("checks/collected.json")
    status = runner.run("checks/collecting.txt", "-m", _PROGRAM, "collect", package, folder)
    if status != 0:
        return Outcome(False, [runner.why_it_failed("checks/collecting.txt", status)])
    collected = json.loads(listing.read_bytes())

    # A worker exits after a failure, which may have broken its GPU, so others may have to follow.
    waiting = collected["checks"]
    while waiting and runner.seconds_left > 0:
        command = ["-m", _PROGRAM, "run", folder]
        logs = (f"checks/worker{index}.txt" for index in range(min(workers, len(waiting))))
        runner.run_together(dict.fromkeys(logs, command), OMP_NUM_THREADS="1")
        unclaimed = [name for name in waiting if not (folder / f"{name}.log").exists()]
        if unclaimed == waiting:
            break
        waiting = unclaimed

    results = {name: (FAILED, reason) for name, reason in collected["errors"].items()}
    results |= {name: _result(folder, name) for name in collected["checks"]}
    counts = Counter(state for state, _ in results.values())
    lines = [", ".join(f"{counts[state]} {state}" for state in (PASSED, FAILED, SKIPPED))]
    for name, (state, reason) in results.items():
        if state != PASSED:
            lines.append(f"{state}: {name.removeprefix(f'{package}.')}: {reason}")
    return Outcome(counts[PASSED] > 0 and not counts[FAILED], lines)


def _result(folder: Path, name: str) -> tuple[str, str]:
    path = folder / f"{name}.json"
    if path.is_file():
        result = json.loads(path.read_bytes())
        return result["state"], result["reason"]
    if (folder / f"{name}.log").exists():
        return FAILED, "It did not finish, because its process died or the time ran out."
    return FAILED, "It was never started, because the workers died or the time ran out."
