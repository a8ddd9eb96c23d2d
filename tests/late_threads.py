"""A rank that ends just after a collective, while gloo's threads are slow to get the GIL."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import tilt_hf
from tests.helpers import MICRO_PRETRAIN
from tilt_hf.training.engine.launch import on_main

if __name__ == "__main__":
    tilt_hf.pretrain(output_dir=sys.argv[1], **MICRO_PRETRAIN)
    core, workers = min(os.sched_getaffinity(0)), []
    for task in Path("/proc/self/task").iterdir():
        with suppress(ProcessLookupError, FileNotFoundError):  # it ended after it was listed
            os.sched_setaffinity(int(task.name), {core})
            if "gloo_runloop" in (task / "comm").read_text():
                workers.append(int(task.name))
    assert workers
    for thread in workers:
        os.setpriority(os.PRIO_PROCESS, thread, 12)
    sys.setswitchinterval(100)
    on_main(lambda: None)
