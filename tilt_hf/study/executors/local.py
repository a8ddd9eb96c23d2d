"""The local executor: it hands a study's runs to worker processes, seed by seed."""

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

_TRIES = 3  # of a run whose worker keeps dying
_PAUSE = 1.0  # seconds before asking again about a run that another driver has
_KEPT_SHARE, _MOST_KEPT_SECONDS = 0.15, 45  # of a time limit, for saving and for the report

Ended = Callable[[Job, str], None]


class Deadline(NamedTuple):
    """Holds the moments, on the clock of `time.monotonic`, at which runs are stopped."""

    save: float = math.inf  # runs are asked to save, and no more are started
    kill: float = math.inf  # those that have not saved by now are ended

    @classmethod
    def after(cls, minutes: float | None) -> "Deadline":
        """Return the deadline that leaves time to write a report within `minutes` from now."""
        if minutes is None:
            return cls()
        kept = min(_MOST_KEPT_SECONDS, _KEPT_SHARE * 60 * minutes)
        save = time.monotonic() + 60 * minutes - kept
        return cls(save, save + kept / 3)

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
    """Do a study's remaining runs, until all have ended or the deadline has passed.

    Args:
        folder: The study's folder.
        seeds: The remaining runs of each seed, in the order in which they should start.
        planned: All of the study's runs, by name.
        workers: The number of processes. By default it follows the cores and the memory.
        ended: This is called with each run that is done or has failed, and with that state.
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
                else:  # the worker has exited, as it was asked to
                    del pool.busy[answer.worker]


def _next_answer(pool: Pool, until: float) -> Answer:
    return pool.answers.get(timeout=max(0, until - time.monotonic()))


class _Schedule:
    """Chooses the runs to start, and decides what follows when one comes back."""

    def __init__(
        self, folder: StudyFolder, seeds: Sequence[Sequence[Job]], pool: Pool, ended: Ended
    ) -> None:
        self.unfinished = {job.run: job for jobs in seeds for job in jobs}
        self._seed_of = {job.run: index for index, jobs in enumerate(seeds) for job in jobs}
        self._folder = folder
        self._pool = pool
        self._ended = ended
        self._not_before: dict[str, float] = {}  # infinite while a run is in progress
        self._deaths: Counter[str] = Counter()

    def start_runs(self) -> None:
        """Give the earliest runs that are ready to the idle workers.

        A run that waits for memory may be passed by the runs of its own seed, but not by those of
        a later one, so it cannot be kept waiting for ever.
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
        """Record a run as ended, or queue it again."""
        assignment = self._pool.busy.pop(answer.worker)
        read = self._state_from_line if answer.line else self._state_after_death
        state = read(answer, assignment)
        if state == RUNNING:
            self._not_before[answer.job.run] = time.monotonic() + _PAUSE
        else:
            del self.unfinished[answer.job.run]
            self._ended(answer.job, state)

    def _state_from_line(self, answer: Answer, assignment: Assignment) -> str:
        job = answer.job
        state, peak = answer.line.split()
        if state == DONE and int(peak):
            self._pool.allowances.record_peak(job, int(peak))
        failure = self._folder.failure(job.run) if state == FAILED else None
        if failure and not failure["is_final"]:
            answer.worker.stop()  # the fault may have broken its GPU for every later run
            if assignment.has_shared and may_lack_memory(failure[FAILED]):
                self._pool.allowances.record_shortage(job, assignment.allowance)
                self._folder.sidecar(job.run, FAILED).unlink()
                return RUNNING
        return state

    def _state_after_death(self, answer: Answer, assignment: Assignment) -> str:
        """Return the state of a run whose worker died, as one does when the host lacks memory."""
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
            f"Its worker died {_TRIES} times, last with status {answer.exit_status}. If memory ran "
            "out, use fewer workers or raise gradient_accumulation_steps. Its log is "
            f"runs/{job.run}.log.",
        )
        return FAILED
