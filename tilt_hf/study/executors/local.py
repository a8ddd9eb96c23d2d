"""Implements the local executor, which hands a study's runs to worker processes seed by seed."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from queue import Empty
from typing import NamedTuple

from tilt_hf.study.executors.pool import Answer, Assignment, Pool
from tilt_hf.study.executors.sharing import may_lack_memory
from tilt_hf.study.folder import DONE, FAILED, RUNNING, StudyFolder
from tilt_hf.study.plan import Job

_TRIES = 3  # The number of attempts at a run whose worker keeps dying.
_PAUSE = 1.0  # The seconds to wait before retrying a run that another command is working on.
# The part of a time limit that is reserved for saving checkpoints and writing the report.
_RESERVED_SHARE = 0.15
_MAX_RESERVED_SECONDS = 45

Ended = Callable[[Job, str], None]


class Deadline(NamedTuple):
    """The times at which a study with a time limit stops its runs, as `time.monotonic` values."""

    save: float = math.inf  # At this time runs are asked to save, and no more are started.
    kill: float = math.inf  # At this time any run that has not yet saved is killed.

    @classmethod
    def after(cls, minutes: float | None) -> "Deadline":
        """Return the deadline that leaves time to write a report within `minutes` from now."""
        if minutes is None:
            return cls()
        reserved = min(_MAX_RESERVED_SECONDS, _RESERVED_SHARE * 60 * minutes)
        save = time.monotonic() + 60 * minutes - reserved
        return cls(save, save + reserved / 3)

    @property
    def has_passed(self) -> bool:
        """Return whether it is too late to start a run."""
        return time.monotonic() >= self.save


def run_locally(
    folder: StudyFolder,
    seeds: Sequence[Sequence[Job]],
    planned: dict[str, Job],
    workers: int | None,
    ended: Ended,
    deadline: Deadline,
) -> None:
    """Carry out a study's remaining runs, until all have ended or the deadline has passed.

    Args:
        folder: The study's folder.
        seeds: The remaining runs of each seed, in the order in which they should start.
        planned: All of the study's runs, by name.
        workers: The number of processes. By default it depends on the cores and the memory.
        ended: A callback that gets each run that has ended, and its state: done or failed.
        deadline: When to stop. Runs that it interrupts keep their checkpoints.
    """
    with closing(Pool(folder, planned, workers)) as pool:
        schedule = _Schedule(folder, seeds, pool, ended)
        while schedule.unfinished and not deadline.has_passed:
            schedule.start_runs()
            with suppress(Empty):
                schedule.take(_next_answer(pool, min(deadline.save, time.monotonic() + _PAUSE)))

        for worker in pool.busy:
            worker.ask_to_save()
        with suppress(Empty):
            while pool.busy:
                answer = _next_answer(pool, deadline.kill)
                if answer.line:
                    schedule.take(answer)
                else:  # The worker has exited, as it was asked to.
                    del pool.busy[answer.worker]


def _next_answer(pool: Pool, until: float) -> Answer:
    return pool.answers.get(timeout=max(0, until - time.monotonic()))


class _Schedule:
    """Chooses which runs to start, and decides whether a run that has ended must be retried."""

    def __init__(
        self, folder: StudyFolder, seeds: Sequence[Sequence[Job]], pool: Pool, ended: Ended
    ) -> None:
        self.unfinished = {job.run: job for jobs in seeds for job in jobs}
        self._seed_of = {job.run: index for index, jobs in enumerate(seeds) for job in jobs}
        self._folder = folder
        self._pool = pool
        self._ended = ended
        # Each run's earliest start time, which is infinite while the run is in progress.
        self._not_before: dict[str, float] = {}
        self._deaths: Counter[str] = Counter()

    def start_runs(self) -> None:
        """Give the earliest runs that are ready to the idle workers.

        While a run waits for GPU memory, other runs with the same random seed may start before it,
        but runs of later seeds may not. So it cannot be kept waiting for ever.
        """
        waiting_seed = math.inf
        now = time.monotonic()
        for run, job in self.unfinished.items():
            if self._pool.is_full or self._seed_of[run] > waiting_seed:
                return
            if job.needs in self.unfinished or self._not_before.get(run, now) > now:
                continue
            if self._pool.start(job):
                self._not_before[run] = math.inf
            else:
                waiting_seed = self._seed_of[run]

    def take(self, answer: Answer) -> None:
        """Handle a worker's answer: record its run as ended, or queue the run again."""
        assignment = self._pool.busy.pop(answer.worker)
        read = self._state_from_line if answer.line else self._state_after_death
        state = read(answer, assignment)
        if state == RUNNING:
            self._not_before[answer.job.run] = time.monotonic() + _PAUSE
        else:
            del self.unfinished[answer.job.run]
            self._ended(answer.job, state)

    def _state_from_line(self, answer: Answer, assignment: Assignment) -> str:
        """Return the state that a worker reported, or `RUNNING` if the run should be retried."""
        job = answer.job
        state, peak = answer.line.split()
        if state == DONE and int(peak):
            self._pool.allowances.record_peak(job, int(peak))
        failure = self._folder.failure(job.run) if state == FAILED else None
        if failure and not failure["is_final"]:
            answer.worker.stop()  # The error may have left the process's CUDA context unusable.
            if assignment.has_shared and may_lack_memory(failure[FAILED]):
                self._pool.allowances.record_shortage(job, assignment.allowance)
                self._folder.sidecar(job.run, FAILED).unlink()
                return RUNNING
        return state

    def _state_after_death(self, answer: Answer, assignment: Assignment) -> str:
        """Return the state of a run whose worker died, for example because main memory ran out."""
        job = answer.job
        answer.worker.stop()
        if assignment.has_shared:
            self._pool.allowances.record_shortage(job, assignment.allowance)
            return RUNNING
        self._deaths[job.run] += 1
        if self._deaths[job.run] < _TRIES:
            return RUNNING
        self._folder.fail(
            job.run,
            f"The worker process for this run died {_TRIES} times, most recently with exit status "
            f"{answer.exit_status}. If memory ran out, use fewer workers or raise "
            f"gradient_accumulation_steps. The run's log is runs/{job.run}.log.",
        )
        return FAILED
