"""Doing one run of a study, in whichever process was given it."""

import traceback
from typing import Any

from filelock import Timeout

import tilt_hf
from tilt_hf.errors import TiltError, require
from tilt_hf.runs.folder import RunResult
from tilt_hf.study.folder import DONE, FAILED, RUNNING, StudyFolder
from tilt_hf.study.inputs import stamps
from tilt_hf.study.plan import Job


def perform(folder: StudyFolder, job: Job, *, wait: bool = False) -> str:
    """The run's state afterwards: `RUNNING` if another process has it and we do not `wait`."""
    from tilt_hf.training.engine.stopping import Diverged, Stopped

    try:
        with folder.run_lock(job.run, blocking=wait):
            if folder.has_finished(job.run):
                return DONE
            if folder.failure(job.run) or (job.needs and not folder.has_finished(job.needs)):
                return FAILED
            try:
                for name, stamp in (job.files or {}).items():
                    require(
                        stamps(name) == {name: stamp},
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
