"""The time and disk that runs will take, from a few steps of one run of each kind."""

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
_SHORTEST = 0.2  # seconds of steps that give a usable time for one


@dataclass(frozen=True)
class Estimate:
    """`seconds` is the wait with this many `workers`, if no run stops early."""

    seconds: float
    bytes: int
    workers: int
    seconds_by_run: dict[str, float]


@dataclass(frozen=True)
class _Measurement:
    step: float  # seconds
    scoring: float  # seconds outside the steps: reading, validating, testing and saving
    bytes: int
    examples: int
    folder: Path


@contextmanager
def as_a_worker(workers: int | None) -> Iterator[tuple[Path, int]]:
    """For timing a few steps, with one worker's threads. Gives a scratch folder and the workers."""
    import torch

    environments, threads = worker_environments(workers), torch.get_num_threads()
    torch.set_num_threads(int(environments[0]["OMP_NUM_THREADS"]))
    logger = logging.getLogger("tilt_hf")
    level = logger.level
    logger.setLevel(logging.ERROR)  # the notes of a few steps are not those of the run
    try:
        with tempfile.TemporaryDirectory(prefix="tilt_hf-") as scratch:
            yield Path(scratch), len(environments)
    finally:
        torch.set_num_threads(threads)
        logger.setLevel(level)


def estimate(pending: dict[str, Job], jobs: dict[str, Job], workers: int | None) -> Estimate:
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
    def __init__(self, scratch: Path, jobs: dict[str, Job]) -> None:
        self.scratch, self.jobs = scratch, jobs
        self.measured: dict[str, _Measurement] = {}
        self.warm: set[str] = set()

    def measure(self, job: Job) -> _Measurement:
        if (kind := kind_of(job, self.jobs)) not in self.measured:
            more: Json = {"quiet": True, "keep_steps": None}
            if job.kind == "transfer":
                more = dict.fromkeys(
                    ["num_train_epochs", "eval_steps", "learning_rates", "train_size"]
                )
                more |= {"quiet": True, "learning_rate": 1e-4}
            if job.needs:
                more["model"] = self.measure(self.jobs[job.needs]).folder
            folder = self.scratch / str(len(self.measured))
            if job.kind not in self.warm:  # a worker pays for imports once, and not for each run
                self.warm.add(job.kind)
                call_training(job, output_dir=folder.with_suffix(".warm"), max_steps=1, **more)
            for steps in (_STEPS, 10 * _STEPS, 100 * _STEPS):  # on a GPU, a few are over too soon
                shutil.rmtree(folder, ignore_errors=True)
                began = time.perf_counter()
                once = {"max_steps": steps, "eval_steps": steps, "save_steps": steps}
                results = call_training(job, None, output_dir=folder, **more | once).results
                total, stepping = time.perf_counter() - began, results["compute"]["seconds"]
                if stepping >= _SHORTEST or not results["compute"]["steps"]:
                    break
            size = sum(path.stat().st_size for path in folder.iterdir())
            examples = results.get("data", {}).get("examples", {}).get("train", 0)
            examples = results["compute"].get("training_rows", examples)
            self.measured[kind] = _Measurement(
                stepping / steps, total - stepping, size, examples, folder
            )
        return self.measured[kind]


def _seconds(job: Job, measured: _Measurement) -> float:
    settings = job.config()
    if isinstance(settings, PretrainConfig):
        validations = 1 + settings.max_steps / settings.eval_steps
        return settings.max_steps * measured.step + validations * measured.scoring / 2
    if not settings.task_spec.trains:
        return measured.scoring
    rows = settings.train_tokens and settings.train_tokens / (settings.pack_length or 1)
    epoch = math.ceil((settings.train_size or rows or measured.examples) / settings.batch_size)
    steps = settings.max_steps or math.ceil((settings.num_train_epochs or 0) * epoch)
    validation = measured.scoring / 4  # the measurement read the data and scored three times
    trial = steps * measured.step + math.ceil(steps / (settings.eval_steps or epoch)) * validation
    return len(settings.learning_rates or [0]) * trial + 3 * validation
