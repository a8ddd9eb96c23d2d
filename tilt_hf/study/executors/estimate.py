"""Estimates a study's time and disk space by timing a few steps of each kind of run."""

import logging
import math
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.storage import Json
from tilt_hf.study.executors.pool import worker_environments
from tilt_hf.study.executors.sharing import kind_of
from tilt_hf.study.executors.worker import call_training
from tilt_hf.study.plan import Job

_STEPS = 20
_MIN_TIMED_SECONDS = 0.2  # The timed steps must last this many seconds in total to be reliable.


@dataclass(frozen=True)
class Estimate:
    """The time and disk space that a study's remaining runs are expected to take.

    Attributes:
        seconds: The wall-clock time for all of the runs, if none of them stops early.
        bytes: The disk space that they will use.
        workers: The number of worker processes that the estimate assumes.
        seconds_by_run: The time of each remaining run, by the run's name.
    """

    seconds: float
    bytes: int
    workers: int
    seconds_by_run: dict[str, float]


@dataclass(frozen=True)
class _Measurement:
    step: float  # The seconds that one step takes.
    scoring: float  # The seconds spent on reading, validating, testing and saving.
    bytes: int
    examples: int
    folder: Path


@contextmanager
def as_a_worker(workers: int | None) -> Iterator[tuple[Path, int]]:
    """Limit this process to one worker's threads, so that timings match those of a real run.

    Yields a temporary folder and the number of workers.
    """
    import torch

    environments = worker_environments(workers)
    threads = torch.get_num_threads()
    torch.set_num_threads(int(environments[0]["OMP_NUM_THREADS"]))
    logger = logging.getLogger("tilt_hf")
    level = logger.level
    # A shortened run would print notes that do not apply to the real one.
    logger.setLevel(logging.ERROR)
    try:
        with tempfile.TemporaryDirectory(prefix="tilt_hf-") as scratch:
            yield Path(scratch), len(environments)
    finally:
        torch.set_num_threads(threads)
        logger.setLevel(level)


def estimate(pending: dict[str, Job], jobs: dict[str, Job], workers: int | None) -> Estimate:
    """Estimate the time and disk space of the `pending` jobs, which are a subset of `jobs`."""
    with as_a_worker(workers) as (scratch, workers):
        bench = _Bench(scratch, jobs)
        seconds = {run: _seconds(job, bench.measure(job)) for run, job in pending.items()}
        size = sum(
            (1 + len(job.settings.get("keep_steps") or ())) * bench.measure(job).bytes
            for job in pending.values()
        )
    return Estimate(
        max([sum(seconds.values()) / workers, *seconds.values()]), size, workers, seconds
    )


class _Bench:
    """Times a short version of each kind of run, and remembers the result."""

    def __init__(self, scratch: Path, jobs: dict[str, Job]) -> None:
        self.scratch = scratch
        self.jobs = jobs
        self.measured: dict[str, _Measurement] = {}
        self.warmed_up: set[str] = set()

    def measure(self, job: Job) -> _Measurement:
        if (kind := kind_of(job, self.jobs)) not in self.measured:
            overrides: Json = {"quiet": True, "keep_steps": None}
            if job.kind == "transfer":
                overrides = dict.fromkeys(
                    ["num_train_epochs", "eval_steps", "learning_rates", "train_size"]
                )
                overrides |= {"quiet": True, "learning_rate": 1e-4}
            if job.needs:
                overrides["model"] = self.measure(self.jobs[job.needs]).folder
            folder = self.scratch / str(len(self.measured))
            # A worker imports its libraries only once, so that time is kept out of the measurement.
            if job.kind not in self.warmed_up:
                self.warmed_up.add(job.kind)
                call_training(job, output_dir=folder.with_suffix(".warm"), max_steps=1, **overrides)
            # On a GPU, a few steps are too quick to time.
            for steps in (_STEPS, 10 * _STEPS, 100 * _STEPS):
                shutil.rmtree(folder, ignore_errors=True)
                began = time.perf_counter()
                step_limits = {"max_steps": steps, "eval_steps": steps, "save_steps": steps}
                results = call_training(
                    job, None, output_dir=folder, **overrides | step_limits
                ).results
                total = time.perf_counter() - began
                step_seconds = results["compute"]["seconds"]
                if step_seconds >= _MIN_TIMED_SECONDS or not results["compute"]["steps"]:
                    break
            size = sum(path.stat().st_size for path in folder.iterdir())
            examples = results.get("data", {}).get("examples", {}).get("train", 0)
            examples = results["compute"].get("training_rows", examples)
            self.measured[kind] = _Measurement(
                step_seconds / steps, total - step_seconds, size, examples, folder
            )
        return self.measured[kind]


def _seconds(job: Job, measured: _Measurement) -> float:
    """Extrapolate a short measurement to the duration of the full run."""
    settings = job.config()
    if isinstance(settings, PretrainConfig):
        validations = 1 + settings.max_steps / settings.eval_steps
        return settings.max_steps * measured.step + validations * measured.scoring / 2
    if not settings.task_spec.trains:
        return measured.scoring
    rows = settings.train_tokens and settings.train_tokens / (settings.pack_length or 1)
    epoch = math.ceil((settings.train_size or rows or measured.examples) / settings.batch_size)
    steps = settings.max_steps or math.ceil((settings.num_train_epochs or 0) * epoch)
    # The measured run read the data once and was scored three times.
    validation = measured.scoring / 4
    trial = steps * measured.step + math.ceil(steps / (settings.eval_steps or epoch)) * validation
    return len(settings.learning_rates or [0]) * trial + 3 * validation
