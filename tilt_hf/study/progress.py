"""Prints a study's progress while it runs: each run's score or failure, and the time left."""

import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from statistics import fmean

from tilt_hf.config.tasks import ACCURACY, LOSS
from tilt_hf.config.transfer import task_for_settings
from tilt_hf.runs import Results
from tilt_hf.study.folder import DONE, FAILED, StudyFolder
from tilt_hf.study.plan import Job, Plan
from tilt_hf.tokens import HOLDOUT

_ARCHIVE_SECONDS = 10  # The shortest time between two updates of the archive.
# The largest share of the time to spend on writing the archive, which is slow in a large study.
_ARCHIVE_SHARE = 0.05
_OVERHEAD_SECONDS = 2.0  # Roughly what a run spends on loading, scoring and saving.


def format_duration(seconds: float) -> str:
    """Format a duration in seconds, minutes or hours, whichever suits its size."""
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def training_seconds(results: Results) -> float:
    """Return the seconds that a run spent training, summed over the learning rates it tried."""
    compute = results["compute"]
    return float(compute.get("seconds_at_all_rates", compute["seconds"]))


class TimeLeft:
    """Estimates a study's remaining time from the runs that have finished so far.

    A run is expected to take as long as the same run did under another seed. If there is none, it
    is expected to take as long as other runs of its task, or else as long as the average run.
    """

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._remaining = Counter(map(self._kind_of, jobs))
        self._costs: dict[tuple[str, str], list[float]] = defaultdict(list)

    @staticmethod
    def _kind_of(job: Job) -> tuple[str, str]:
        """Return the job's task, and its label without the seed."""
        return job.settings.get("task", job.kind), re.sub(r", seed \d+", "", job.label)

    def record(self, job: Job, seconds: float | None) -> None:
        """Record that a run has ended after `seconds` of training, or with None that it failed."""
        kind = self._kind_of(job)
        self._remaining[kind] -= 1
        if seconds is not None:
            self._costs[kind].append(seconds + _OVERHEAD_SECONDS)

    def estimate(self, elapsed: float) -> float | None:
        """Return the seconds left, or None if no run remains or none has finished."""
        if not (self._costs and self._remaining.total()):
            return None
        by_kind = {kind: fmean(costs) for kind, costs in self._costs.items()}
        task_costs = defaultdict(list)
        for (task, _), cost in by_kind.items():
            task_costs[task].append(cost)
        by_task = {task: fmean(costs) for task, costs in task_costs.items()}
        average = fmean(by_kind.values())
        remaining = sum(
            count * by_kind.get(kind, by_task.get(kind[0], average))
            for kind, count in self._remaining.items()
        )
        return elapsed * remaining / sum(map(sum, self._costs.values()))


class ProgressLog:
    """Prints a line for each run that ends, and periodically updates `results.jsonl`."""

    def __init__(
        self,
        folder: StudyFolder,
        plan: Plan,
        pending: dict[str, Job],
        quiet: bool,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._folder = folder
        self._plan = plan
        self._quiet = quiet
        self._clock = clock
        self._total = len(pending)
        self._count = 0
        self._time_left = TimeLeft(pending.values())
        self._started = clock()
        self._next_archive = self._started + _ARCHIVE_SECONDS
        self._print(f"{len(pending):,} of {len(plan.needs):,} runs to do, in {folder.path}")

    def ended(self, job: Job, state: str) -> None:
        """Report that `job` is done or has failed."""
        results = self._folder.run(job.run).result().results if state == DONE else None
        self._count += 1
        self._time_left.record(job, training_seconds(results) if results else None)

        elapsed = self._clock() - self._started
        minutes, seconds = divmod(round(elapsed), 60)
        left = self._time_left.estimate(elapsed)
        times = f"{minutes}:{seconds:02}"
        if left is not None:
            times += f", about {format_duration(left)} left"
        line = f"[{times}] {self._count:,}/{self._total:,} {state}: {job.label}"
        if results is None:
            reason = self._folder.failure_reasons(self._plan, {job.run: FAILED})[job.run]
            line += f"\n    {reason}"
        elif score := self._score(job, results):
            line += f": {score}"
        self._print(line)

        if (began := self._clock()) > self._next_archive:
            self._folder.update_archive(self._plan.needs)
            pause = (self._clock() - began) / _ARCHIVE_SHARE
            self._next_archive = began + max(_ARCHIVE_SECONDS, pause)

    def stopped(self, whole_seeds: int) -> None:
        """Report that the time limit was reached, and how many seeds have all their runs."""
        self._print(
            f"The time limit was reached, with {whole_seeds:,} of {len(self._plan.seeds):,} seeds "
            "complete. Every finished run is kept. Run the same command again to continue."
        )

    def _score(self, job: Job, results: Results) -> str:
        """Describe the run's main validation score, or its test score if it has no other.

        A study that sets `split: validation` never shows a test score.
        """
        is_pretraining = "task" not in job.settings
        metrics = (
            (ACCURACY, LOSS) if is_pretraining else task_for_settings(results["settings"]).metrics
        )
        for split in (HOLDOUT, "validation", self._plan.split):
            for metric in metrics:
                value = results["metrics"].get(f"{split}_{metric.name}")
                if value is not None:
                    return f"{split} {metric.label} {metric.scale * value:,.{metric.digits}f}"
        return ""

    def _print(self, message: str) -> None:
        if not self._quiet:
            print(message, file=sys.stderr, flush=True)
