"""Carries out one run of a study at a time, as a function or as a worker process.

As a program, it reads one job from each line of its standard input. It replies with the run's state
and the run's peak GPU memory. On SIGTERM it saves its run after the current step, and exits.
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
    """Carry out a run, and return its state.

    If another process is already working on the run, the state is `RUNNING`. With `wait`, this
    function waits for that process instead.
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
                    job, check, output_dir=folder.run(job.run).path, **_model_setting(folder, job)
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


def call_training(
    job: Job, check: Callable[[], None] | None = None, **overrides: object
) -> RunResult:
    """Run a job's pretraining or transfer. Keyword arguments override the job's settings."""
    from tilt_hf.training.pretrain.run import run_pretraining
    from tilt_hf.training.transfer.run import run_transfer

    given: Values = job.settings | overrides
    if job.kind == PretrainConfig.kind:
        return run_pretraining(PretrainConfig(**given), check)
    return run_transfer(TransferConfig(**given), check)


def _check_inputs(folder: StudyFolder, job: Job) -> None:
    """Raise an error if a run's data, model or code has changed since the run was planned."""
    settings = job.config(seed=0)
    versions = folder.plan().versions
    names = [job.settings.get(key) for key in (*PATHS, "model")]
    names += [layer] if ":" in (layer := job.settings.get("encoder") or "") else []
    with collecting_notes():
        require(
            job.inputs in (None, InputDigests(versions).of_run(settings)),
            f"{' or '.join(filter(None, names))} has changed since the study was planned. Run the "
            "same command again to plan the study with the new contents.",
        )


def _model_setting(folder: StudyFolder, job: Job) -> Json:
    """Return `{"model": path}` for the model that an earlier run trained for this job, if any."""
    if job.needs is None:
        return {}
    encoder = folder.run(job.needs)
    return {"model": encoder.snapshot(job.step) if job.step else encoder.path}


def main() -> None:
    folder = StudyFolder(sys.argv[1])
    answers = os.fdopen(os.dup(1), "w")
    parent = psutil.Process(int(sys.argv[2]))

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(0)  # A run can safely be interrupted at any point.

    threading.Thread(target=watch, daemon=True).start()
    logging.basicConfig(format="Note: %(message)s")

    from tilt_hf.training.engine.cycle import STOP, Stopped

    # Input is read in the main thread, because on Windows importing SciPy hangs while another
    # thread waits for input.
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
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # An idle worker has nothing to save.
        sys.stdout.flush()
        gc.collect()  # Reference cycles in the trainer would keep its model in memory.
        print(state, release_card() if state == DONE else 0, file=answers, flush=True)
        if STOP.is_set():
            return
        if not gc.get_freeze_count():
            # The remaining objects belong to libraries, so later collections can skip them.
            gc.freeze()


if __name__ == "__main__":
    main()
