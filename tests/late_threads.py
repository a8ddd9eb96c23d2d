"""A rank that fails if it hangs at its exit, or if gloo's threads outlast Python's shutdown."""

import atexit
import faulthandler
import gc
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch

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
    gc.disable()  # so that DDP lives until the exit
    tilt_hf.transfer(run, f"{sys.argv[1]}/target", task="probe", **MICRO)
    assert gloo_threads()
    # Rank 0 exits while a thread still has a tensor to free, as it may on a busy machine.
    faulthandler.dump_traceback_later(60, exit=True)
    time.sleep(2 * torch.distributed.get_rank())
    torch.distributed.all_reduce(torch.ones(2), async_op=True)
