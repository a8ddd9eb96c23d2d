"""The Slurm executor: job arrays, transfers that wait for their encoder, and requeueing."""

import os
import re
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from tilt_hf.errors import TiltError, import_extra, require
from tilt_hf.storage import write_text
from tilt_hf.study.executors.local import Ended
from tilt_hf.study.executors.worker import perform_run
from tilt_hf.study.folder import DONE, FAILED, RUNS, StudyFolder
from tilt_hf.study.plan import Job

_DEFAULTS = {"time": "240", "cpus_per_task": "1"}
_NUMBERS = ("time", "cpus_per_task", "gpus_per_node", "array_parallelism", "max_queued")
_MAX_QUEUED = 900  # each task of an array counts against a site's limit, which is often 1,000
_REQUEUES = 100  # after the time limit; preemption requeues without end
_SAVING_SECONDS = 60  # of the 90 that Slurm's warning leaves
_LONGEST_PAUSE = 30


@dataclass
class Requeueable:
    """What a Slurm job runs. The run has a thread, so that a signal can wait for its checkpoint."""

    folder: str
    job: Job

    def __call__(self) -> None:
        from tilt_hf.training.engine.cycle import STOP

        signal.signal(signal.SIGTERM, lambda *_: STOP.set())  # a preemption may send nothing else
        _RUNNING.append(threading.Thread(target=self._work, daemon=True))
        _RUNNING[0].start()
        while _RUNNING[0].is_alive():
            time.sleep(0.1)

    def _work(self) -> None:
        import torch

        from tilt_hf.training.engine.cycle import Stopped

        torch.set_num_threads(int(os.environ.get("SLURM_CPUS_PER_TASK", 1)))
        with suppress(Stopped):
            perform_run(StudyFolder(self.folder), self.job, wait=True)

    def checkpoint(self) -> object:
        """submitit calls this at Slurm's warning, and requeues what it returns."""
        from submitit.helpers import DelayedSubmission

        from tilt_hf.training.engine.cycle import STOP

        STOP.set()
        for thread in _RUNNING:
            thread.join(_SAVING_SECONDS)
        return DelayedSubmission(self)


_RUNNING: list[threading.Thread] = []  # not on the instance, which is pickled


def check_slurm(folder: StudyFolder, settings: dict[str, str]) -> None:
    import_extra("submitit", "slurm", "The executor slurm")
    require(shutil.which("sbatch"), "The executor slurm needs Slurm, but there is no sbatch here.")
    require(
        str(folder.path).isprintable() and not re.search(r"[%\\'\"]", str(folder.path)),
        f"Slurm cannot write logs under {str(folder.path)!r}. Use an output_dir without %, \\, "
        "quotes or line ends in its path.",
    )
    for key in settings.keys() & set(_NUMBERS):
        unit = " of minutes" if key == "time" else ""
        is_typed = key == "gpus_per_node" and re.fullmatch(r"[\w.-]+:\d+", settings[key])
        require(
            settings[key].isdecimal() or is_typed, f"Slurm's {key} must be a whole number{unit}."
        )
    require(int(settings.get("max_queued", 1)), "Slurm's max_queued must be at least 1.")


def run_on_slurm(
    folder: StudyFolder, jobs: dict[str, Job], settings: dict[str, str], ended: Ended
) -> None:
    """Keep the queue filled, and wait. What is queued goes on if this process does not."""
    require(_queued() is not None, "Slurm does not answer: squeue fails.")
    settings = dict(settings)
    most, waiting, pause = int(settings.pop("max_queued", _MAX_QUEUED)), dict(jobs), 1.0
    ids: dict[str, str] = {}
    while True:
        over: list[Job] = []
        with folder.lock():  # so that another driver sees each job's id before it looks
            queued, preempted = _queued(), _queued("--states=PREEMPTED")
            if queued is not None and preempted is not None:  # a busy controller may not answer
                recorded = {run: _recorded_id(folder, run) for run in waiting if run not in ids}
                ids |= {run: job_id for run, job_id in recorded.items() if job_id in queued}
                _forget_preempted(waiting, ids, preempted - queued)
                over = [job for job in waiting.values() if _is_over(folder, job, ids, queued)]
                for job in over:
                    del waiting[job.run]
                new = [job for run, job in waiting.items() if run not in ids]
                room = most - (len(waiting) - len(new))
                for array in _arrays(new[: max(0, room)], waiting):
                    encoder = array[0].needs or ""
                    after = ids[encoder] if encoder in waiting else None
                    ids |= _submit(folder, array, after, settings)
        for job in over:
            ended(job, DONE if folder.has_finished(job.run) else FAILED)
        if not waiting:
            return
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_PAUSE)


def _forget_preempted(waiting: dict[str, Job], ids: dict[str, str], preempted: set[str]) -> None:
    """A site may cancel a job that it preempts. It is sent again, with those that waited for it."""
    for run, job in waiting.items():  # an encoder comes before its transfers
        if run in ids and job.needs in waiting and job.needs not in ids:
            _ask("scancel", ids.pop(run))
        elif ids.get(run) in preempted:
            del ids[run]


def _is_over(folder: StudyFolder, job: Job, ids: dict[str, str], queued: set[str]) -> bool:
    """A job that left the queue with no result and no error is marked as failed."""
    if ids.get(job.run) in queued:
        return False
    if folder.has_finished(job.run) or any(folder.failure(r) for r in (job.run, job.needs) if r):
        return True
    if job.run in ids:
        folder.fail(job.run, f"Slurm's job {ids[job.run]} ended first. Its log is in {RUNS}/slurm.")
    return job.run in ids


def _arrays(new: list[Job], pending: dict[str, Job]) -> Iterator[list[Job]]:
    """Those that wait for nothing come first. An array's jobs all wait for the same encoder."""
    config = (_ask("scontrol", "show", "config") if new else None) or ""
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
    most = max(1, min(map(int, limits), default=1001))

    def waits_for(job: Job) -> str:
        return job.needs if job.needs and job.needs in pending else ""

    def depth(job: Job) -> int:
        return 1 + depth(pending[waits_for(job)]) if waits_for(job) else 0

    for _, group in groupby(sorted(new, key=lambda job: (depth(job), waits_for(job))), waits_for):
        alike = list(group)
        for start in range(0, len(alike), most):
            yield alike[start : start + most]


def _submit(
    folder: StudyFolder, array: list[Job], after: str | None, settings: dict[str, str]
) -> dict[str, str]:
    import submitit

    executor = submitit.SlurmExecutor(folder.path / RUNS / "slurm", max_num_timeout=_REQUEUES)
    executor.update_parameters(
        job_name="tilt_hf",
        stderr_to_stdout=True,
        additional_parameters={"requeue": True},
        dependency=after and f"afterany:{after}",  # `afterok` could leave it queued for ever
        **{
            k: int(v) if k in _NUMBERS and v.isdecimal() else v
            for k, v in (_DEFAULTS | settings).items()
        },
    )
    try:
        submitted = executor.submit_array([Requeueable(str(folder.path), job) for job in array])
    except submitit.core.utils.FailedJobError as error:
        raise TiltError(
            f"Slurm refused a job: {str(error).strip()} The jobs before it go on, and the same "
            "command submits the rest. If there were too many, lower --slurm max_queued=N."
        ) from error
    ids = {job.run: made.job_id for job, made in zip(array, submitted, strict=True)}
    for run, job_id in ids.items():
        folder.sidecar(run, "job").parent.mkdir(parents=True, exist_ok=True)
        write_text(folder.sidecar(run, "job"), job_id)
    return ids


def _recorded_id(folder: StudyFolder, run: str) -> str:
    path = folder.sidecar(run, "job")
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def _queued(*more: str) -> set[str] | None:
    """The ids of our jobs that wait or run, or that `more` selects. None if Slurm is silent."""
    listed = _ask(
        "squeue", "--noheader", "--array", "--all", "--name=tilt_hf", "--format=%i", *more
    )
    return None if listed is None else set(listed.split())


def _ask(*command: str) -> str | None:
    """The user's SQUEUE_ variables are left out, since they would hide jobs."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return done.stdout if done.returncode == 0 else None
