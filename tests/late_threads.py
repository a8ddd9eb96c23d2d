"""A rank that fails if gloo's threads are still there when Python is about to shut down."""

import atexit
import os
import sys
from contextlib import suppress
from pathlib import Path

import tilt_hf
from tests.helpers import MICRO, MICRO_PRETRAIN


def gloo_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError, FileNotFoundError):  # it ended after it was listed
            names.append((task / "comm").read_text())
    return [name for name in names if "gloo_runloop" in name]


def require_none():
    if left := gloo_threads():
        print(f"{len(left)} of gloo's threads are left.", file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    atexit.register(require_none)  # the first to be registered is the last to run
    run = tilt_hf.pretrain(output_dir=f"{sys.argv[1]}/source", **MICRO_PRETRAIN)
    tilt_hf.transfer(run, f"{sys.argv[1]}/target", task="probe", **MICRO)
    assert gloo_threads()
