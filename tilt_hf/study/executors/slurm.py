"""Implements the Slurm executor, which submits a study's runs as job arrays.

A job that starts from a pretrained model waits for the job that pretrains it. A job that is
preempted or reaches its time limit saves a checkpoint and is requeued.
"""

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
# Each task of an array counts against a cluster's job limit, which is often 1,000.
_MAX_QUEUED = 900
_REQUEUES = 100  # The most requeues after a time limit. A preempted job is always requeued.
_SAVING_SECONDS = 60  # Slurm's warning comes 90 seconds before the time limit.
_LONGEST_PAUSE = 30


@dataclass
class Requeueable:
    """The callable that a Slurm job runs.

    Training happens in a separate thread, so that a signal handler can wait for it to save a
    checkpoint.
    """

    folder: str
    job: Job

    def __call__(self) -> None:
        from tilt_hf.training.engine.cycle import STOP

        # SIGTERM may be the only signal that a preempted job gets.
        signal.signal(signal.SIGTERM, lambda *_: STOP.set())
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
        """Save a checkpoint of the run, and return the job to requeue.

        submitit calls this when Slurm signals that it is about to stop the job.
        """
        from submitit.helpers import DelayedSubmission

        from tilt_hf.training.engine.cycle import STOP

        STOP.set()
        for thread in _RUNNING:
            thread.join(_SAVING_SECONDS)
        return DelayedSubmission(self)


# This is not an attribute of `Requeueable`, because that class is pickled.
_RUNNING: list[threading.Thread] = []


def check_slurm(folder: StudyFolder, settings: dict[str, str]) -> None:
    """Raise an error if Slurm is unavailable, or cannot work with this folder or these settings."""
    import_extra("submitit", "slurm", "The executor slurm")
    require(
        shutil.which("sbatch"),
        "The executor slurm needs the command sbatch, which was not found. Run the study on a "
        "Slurm login node, or use the executor local.",
    )
    require(
        str(folder.path).isprintable() and not re.search(r"[%\\'\"]", str(folder.path)),
        f"Slurm cannot write logs under {str(folder.path)!r}. Use an output_dir whose path has no "
        "percent signs, backslashes, quotes or line breaks.",
    )
    for key in settings.keys() & set(_NUMBERS):
        unit = " number of minutes" if key == "time" else ""
        names_gpu_type = key == "gpus_per_node" and re.fullmatch(r"[\w.-]+:\d+", settings[key])
        require(
            settings[key].isdecimal() or names_gpu_type,
            f"The Slurm setting {key} must be an integer{unit}, not {settings[key]!r}.",
        )
    require(int(settings.get("max_queued", 1)), "The Slurm setting max_queued must be at least 1.")


def run_on_slurm(
    folder: StudyFolder, jobs: dict[str, Job], settings: dict[str, str], ended: Ended
) -> None:
    """Submit the jobs as the queue has room for them, and wait until all of them have ended.

    Jobs that have been submitted keep running even if this process exits.
    """
    require(
        _queued() is not None,
        "The command squeue failed, so no jobs were submitted. Check that Slurm is running.",
    )
    settings = dict(settings)
    max_queued = int(settings.pop("max_queued", _MAX_QUEUED))
    waiting = dict(jobs)
    pause = 1.0
    ids: dict[str, str] = {}
    while True:
        ended_jobs: list[Job] = []
        # The lock ensures that another command on this folder sees the id of every submitted job.
        with folder.lock():
            queued = _queued()
            preempted = _queued("--states=PREEMPTED")
            # A busy Slurm controller may not answer.
            if queued is not None and preempted is not None:
                recorded = {run: _recorded_id(folder, run) for run in waiting if run not in ids}
                ids |= {run: job_id for run, job_id in recorded.items() if job_id in queued}
                _forget_preempted(waiting, ids, preempted - queued)
                ended_jobs = [
                    job for job in waiting.values() if _has_ended(folder, job, ids, queued)
                ]
                for job in ended_jobs:
                    del waiting[job.run]
                new = [job for run, job in waiting.items() if run not in ids]
                room = max_queued - (len(waiting) - len(new))
                for array in _arrays(new[: max(0, room)], waiting):
                    prerequisite = array[0].needs or ""
                    after = ids[prerequisite] if prerequisite in waiting else None
                    ids |= _submit(folder, array, after, settings)
        for job in ended_jobs:
            ended(job, DONE if folder.has_finished(job.run) else FAILED)
        if not waiting:
            return
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_PAUSE)


def _forget_preempted(waiting: dict[str, Job], ids: dict[str, str], preempted: set[str]) -> None:
    """Forget the ids of preempted jobs and of the jobs that depend on them, to submit them again.

    Some clusters cancel a job that they preempt, instead of requeueing it.
    """
    for run, job in waiting.items():  # A pretraining run comes before its transfers.
        if run in ids and job.needs in waiting and job.needs not in ids:
            _run_command("scancel", ids.pop(run))
        elif ids.get(run) in preempted:
            del ids[run]


def _has_ended(folder: StudyFolder, job: Job, ids: dict[str, str], queued: set[str]) -> bool:
    """Return whether a run has ended.

    A job that left the queue with neither a result nor an error is recorded as failed.
    """
    if ids.get(job.run) in queued:
        return False
    if folder.has_finished(job.run) or any(folder.failure(r) for r in (job.run, job.needs) if r):
        return True
    if job.run in ids:
        folder.fail(
            job.run,
            f"The Slurm job {ids[job.run]} ended before its run had finished. The job's log is in "
            f"{RUNS}/slurm.",
        )
    return job.run in ids


def _arrays(new: list[Job], pending: dict[str, Job]) -> Iterator[list[Job]]:
    """Group the new jobs into job arrays, starting with the jobs that depend on nothing.

    All the jobs in one array depend on the same run.
    """
    config = (_run_command("scontrol", "show", "config") if new else None) or ""
    limits = re.findall(r"(?:MaxArraySize|max_array_tasks)\s*=\s*(\d+)", config)
    max_size = max(1, min(map(int, limits), default=1001))

    def waits_for(job: Job) -> str:
        return job.needs if job.needs and job.needs in pending else ""

    def depth(job: Job) -> int:
        return 1 + depth(pending[waits_for(job)]) if waits_for(job) else 0

    for _, group in groupby(sorted(new, key=lambda job: (depth(job), waits_for(job))), waits_for):
        group_jobs = list(group)
        for start in range(0, len(group_jobs), max_size):
            yield group_jobs[start : start + max_size]


def _submit(
    folder: StudyFolder, array: list[Job], after: str | None, settings: dict[str, str]
) -> dict[str, str]:
    """Submit one job array to start after the job `after`, and return each run's job id."""
    import submitit

    executor = submitit.SlurmExecutor(folder.path / RUNS / "slurm", max_num_timeout=_REQUEUES)
    executor.update_parameters(
        job_name="tilt_hf",
        stderr_to_stdout=True,
        additional_parameters={"requeue": True},
        # With `afterok`, a job would stay queued for ever if the job before it failed.
        dependency=after and f"afterany:{after}",
        **{
            k: int(v) if k in _NUMBERS and v.isdecimal() else v
            for k, v in (_DEFAULTS | settings).items()
        },
    )
    try:
        submitted = executor.submit_array([Requeueable(str(folder.path), job) for job in array])
    except submitit.core.utils.FailedJobError as error:
        raise TiltError(
            f"Slurm refused a job: {str(error).strip()} The jobs that were already submitted keep "
            "running, and the same command will submit the others. If you reached a limit on "
            "queued jobs, pass a lower --slurm max_queued=N."
        ) from error
    ids = {job.run: slurm_job.job_id for job, slurm_job in zip(array, submitted, strict=True)}
    for run, job_id in ids.items():
        folder.sidecar(run, "job").parent.mkdir(parents=True, exist_ok=True)
        write_text(folder.sidecar(run, "job"), job_id)
    return ids


def _recorded_id(folder: StudyFolder, run: str) -> str:
    path = folder.sidecar(run, "job")
    return path.read_text(encoding="utf-8") if path.is_file() else ""


def _queued(*more: str) -> set[str] | None:
    """Return the ids of tilt_hf's pending and running jobs, or None if `squeue` fails.

    `more` holds extra arguments for `squeue`, which can select jobs in other states.
    """
    listed = _run_command(
        "squeue", "--noheader", "--array", "--all", "--name=tilt_hf", "--format=%i", *more
    )
    return None if listed is None else set(listed.split())


def _run_command(*command: str) -> str | None:
    """Run a Slurm command, and return its output, or None if it fails.

    The user's `SQUEUE_*` environment variables are removed, because they could hide jobs.
    """
    environment = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return process.stdout if process.returncode == 0 else None
