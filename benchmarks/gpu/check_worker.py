"""Lists or runs a package's `unittest` checks, as `collect PACKAGE FOLDER` or `run FOLDER`.

Workers that share a folder share the checks. Each takes a check by creating its log there.
"""

import faulthandler
import importlib
import json
import os
import pkgutil
import sys
import time
import traceback
import unittest
from pathlib import Path

PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"
NEEDS_A_GPU = "needs a GPU"  # a skip for this reason is a failure, except in a rehearsal


def collect(package: str, folder: Path) -> None:
    """Write the names of the checks, and the error of each module that gives none."""
    checks: list[str] = []
    errors = {}
    for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
        if not module.name.rpartition(".")[2].startswith("test_"):
            continue
        try:
            cases = unittest.defaultTestLoader.loadTestsFromModule(
                importlib.import_module(module.name)
            )
        except Exception as error:
            traceback.print_exc()
            errors[module.name] = f"It cannot be imported: {type(error).__name__}: {error}"
            continue
        names = [check.id() for case in cases for check in case]
        if not names:
            errors[module.name] = "It has no checks."
        checks += names
    listing = {"checks": list(dict.fromkeys(checks)), "errors": errors}
    (folder / "collected.json").write_text(json.dumps(listing, indent=2), "utf-8")


def run(folder: Path) -> None:
    """Run the checks that no other worker has taken, until one fails."""
    faulthandler.enable()
    for name in json.loads((folder / "collected.json").read_bytes())["checks"]:
        try:
            log = (folder / f"{name}.log").open("x")
        except FileExistsError:
            continue
        with log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        suite = unittest.defaultTestLoader.loadTestsFromName(name)
        began = time.monotonic()
        state, reason = _state_of(unittest.TextTestRunner(verbosity=2).run(suite))
        result = {"state": state, "reason": reason, "seconds": round(time.monotonic() - began, 1)}
        partial = folder / f"{name}.partial"
        partial.write_text(json.dumps(result), "utf-8")
        partial.replace(folder / f"{name}.json")
        if state == FAILED:
            return


def _state_of(result: unittest.TestResult) -> tuple[str, str]:
    if not result.wasSuccessful():
        details = [text for _, text in (*result.errors, *result.failures)]
        lines = [line for text in details[:1] for line in text.splitlines()]
        messages = [line for line in lines[1:] if line and not line.startswith(" ")]
        return FAILED, " ".join(messages)[:300]
    if not result.skipped:
        return PASSED, ""
    reason = result.skipped[0][1]
    is_excused = reason != NEEDS_A_GPU or os.environ.get("TILT_HF_REHEARSAL")
    return SKIPPED if is_excused else FAILED, f"It {reason}."


if __name__ == "__main__":
    if sys.argv[1] == "collect":
        collect(sys.argv[2], Path(sys.argv[3]))
    else:
        run(Path(sys.argv[2]))
