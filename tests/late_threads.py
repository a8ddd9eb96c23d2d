"""A rank that ends just after a collective, while gloo's threads are slow to get the GIL."""

import os
import sys
from pathlib import Path

import tilt_hf
from tests.helpers import MICRO_PRETRAIN
from tilt_hf.training.engine.launch import on_main

if __name__ == "__main__":
    tilt_hf.pretrain(output_dir=sys.argv[1], **MICRO_PRETRAIN)
    threads = {
        int(path.name): (path / "comm").read_text() for path in Path("/proc/self/task").iterdir()
    }
    workers = [thread for thread, name in threads.items() if "gloo_runloop" in name]
    assert workers
    core = min(os.sched_getaffinity(0))
    for thread in threads:
        os.sched_setaffinity(thread, {core})
    for thread in workers:
        os.setpriority(os.PRIO_PROCESS, thread, 12)
    sys.setswitchinterval(100)
    on_main(lambda: None)
