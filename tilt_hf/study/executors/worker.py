"""Doing one run of a study. As a program, it reads one job a line and answers with its state."""

import gc
import json
import logging
import os
import sys
import threading
import traceback
from queue import SimpleQueue
from typing import Any

from filelock import Timeout

import tilt_hf
from tilt_hf.errors import TiltError, require
from tilt_hf.runs import RunResult
from tilt_hf.study.folder import DONE, FAILED, RUNNING, StudyFolder
from tilt_hf.study.inputs import file_stamps
from tilt_hf.study.plan import Job


def perform(folder: StudyFolder, job: Job, *, wait: bool = False) -> str:
    """The run's state afterwards: `RUNNING` if another process has it and we do not `wait`."""
    from tilt_hf.training.engine.cycle import Diverged, Stopped

    try:
        with folder.run_lock(job.run, blocking=wait):
            if folder.has_finished(job.run):
                return DONE
            if folder.failure(job.run) or (job.needs and not folder.has_finished(job.needs)):
                return FAILED
            try:
                for name, stamp in (job.files or {}).items():
                    require(
                        file_stamps(name) == {name: stamp},
                        f"{name} has changed since the study was planned. Run the command again.",
                    )
                call(job, output_dir=folder.run(job.run).path, **_model(folder, job))
                return DONE
            except Stopped:
                raise
            except TiltError as error:
                folder.fail(job.run, str(error), is_final=isinstance(error, Diverged))
            except Exception as error:
                traceback.print_exc()
                folder.fail(job.run, f"{type(error).__name__}: {error}")
            return FAILED
    except Timeout:
        return RUNNING


def call(job: Job, **more: Any) -> RunResult:
    return getattr(tilt_hf, job.kind)(**job.settings | more)


def _model(folder: StudyFolder, job: Job) -> dict[str, Any]:
    if job.needs is None:
        return {}
    encoder = folder.run(job.needs)
    return {"model": encoder.snapshot(job.step) if job.step else encoder.path}


def main() -> None:
    folder, answers = StudyFolder(sys.argv[1]), os.fdopen(os.dup(1), "w")
    lines: SimpleQueue[str] = SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            lines.put(line)
        os._exit(0)  # the driver has ended or died, and a run is safe to cut off anywhere

    threading.Thread(target=listen, daemon=True).start()
    logging.basicConfig(format="Note: %(message)s")
    while True:
        job = Job(*json.loads(lines.get()))
        folder.sidecar(job.run, "log").parent.mkdir(parents=True, exist_ok=True)
        with folder.sidecar(job.run, "log").open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        state = perform(folder, job)
        sys.stdout.flush()
        print(state, file=answers, flush=True)
        gc.collect()  # a trainer's cycles hold its model
        if not gc.get_freeze_count():
            gc.freeze()  # what is left is the libraries, which later collections need not walk


if __name__ == "__main__":
    main()
