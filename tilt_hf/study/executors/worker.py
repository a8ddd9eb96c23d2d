"""Does one run of a study.

As a program, it reads one job from each line of its input. It answers with the run's state and the
most GPU memory that the run took. On SIGTERM it saves its run after the current step, and exits.
"""

import gc
import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import psutil
from filelock import Timeout

from tilt_hf.config.presets import Values
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.errors import TiltError, collecting_notes, require
from tilt_hf.runs import RunResult
from tilt_hf.storage import Json
from tilt_hf.study.design import PATHS
from tilt_hf.study.executors.sharing import release_card
from tilt_hf.study.folder import DONE, FAILED, RUNNING, StudyFolder
from tilt_hf.study.inputs import InputDigests
from tilt_hf.study.plan import Job


def perform_run(folder: StudyFolder, job: Job, *, wait: bool = False) -> str:
    """Do a run and return its state, which is `RUNNING` if another process has it.

    With `wait`, it waits for that process instead.
    """
    from tilt_hf.training.engine.cycle import Diverged, Stopped

    try:
        with folder.run_lock(job.run, blocking=wait):
            if folder.has_finished(job.run):
                return DONE
            if folder.failure(job.run) or (job.needs and not folder.has_finished(job.needs)):
                return FAILED
            try:
                check = partial(_check_inputs, folder, job)
                call_training(
                    job, check, output_dir=folder.run(job.run).path, **_model(folder, job)
                )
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


def call_training(job: Job, check: Callable[[], None] | None = None, **more: object) -> RunResult:
    from tilt_hf.training.pretrain.run import run_pretraining
    from tilt_hf.training.transfer.run import run_transfer

    given: Values = job.settings | more
    if job.kind == PretrainConfig.kind:
        return run_pretraining(PretrainConfig(**given), check)
    return run_transfer(TransferConfig(**given), check)


def _check_inputs(folder: StudyFolder, job: Job) -> None:
    """Check that what the run has just read is what the study named it after."""
    settings, versions = job.config(seed=0), folder.plan().versions
    names = [job.settings.get(key) for key in (*PATHS, "model")]
    names += [layer] if ":" in (layer := job.settings.get("encoder") or "") else []
    with collecting_notes():
        require(
            job.inputs in (None, InputDigests(versions).of_run(settings)),
            f"{' or '.join(filter(None, names))} has changed since the study was planned. Run the "
            "command again.",
        )


def _model(folder: StudyFolder, job: Job) -> Json:
    if job.needs is None:
        return {}
    encoder = folder.run(job.needs)
    return {"model": encoder.snapshot(job.step) if job.step else encoder.path}


def main() -> None:
    folder, answers = StudyFolder(sys.argv[1]), os.fdopen(os.dup(1), "w")
    driver = psutil.Process(int(sys.argv[2]))

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while driver.is_running() and driver.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(0)  # a run is safe to cut off anywhere

    threading.Thread(target=watch, daemon=True).start()
    logging.basicConfig(format="Note: %(message)s")

    from tilt_hf.training.engine.cycle import STOP, Stopped

    # Not in a thread: on Windows, importing SciPy hangs while another thread waits on the input.
    for line in sys.stdin:
        job = Job(*json.loads(line))
        folder.sidecar(job.run, "log").parent.mkdir(parents=True, exist_ok=True)
        with folder.sidecar(job.run, "log").open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
        signal.signal(signal.SIGTERM, lambda *_: STOP.set())
        try:
            state = perform_run(folder, job)
        except Stopped:
            return
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # an idle worker has nothing to save
        sys.stdout.flush()
        gc.collect()  # a trainer's cycles hold its model
        print(state, release_card() if state == DONE else 0, file=answers, flush=True)
        if STOP.is_set():
            return
        if not gc.get_freeze_count():
            gc.freeze()  # what is left is the libraries, which later collections need not walk


if __name__ == "__main__":
    main()
