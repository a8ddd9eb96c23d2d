"""The local executor: one warm worker for each GPU, or for each share of the cores."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

import psutil

from tilt_hf.errors import require
from tilt_hf.study.folder import FAILED, RUNNING, StudyFolder
from tilt_hf.study.plan import Job

_WORKER_BYTES = 1.5e9  # what a worker takes at the small presets
_PROGRAM = "tilt_hf.study.executors.worker"
_TRIES = 3  # of a run whose worker keeps dying
_PAUSE = 1.0  # seconds before asking again about a run that another driver has

Ended = Callable[[Job, str], None]


def gpu_count() -> int:
    """Of the cards that this torch can train on. One that it cannot is an error."""
    from tilt_hf.training.devices import usable_gpus

    return usable_gpus()


def worker_environments(workers: int | None) -> list[dict[str, str]]:

    require(workers is None or workers > 0, f"workers must be at least 1, not {workers}.")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = gpu_count()
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).split(",")
    workers = (
        workers or count or max(1, min(cores, int(psutil.virtual_memory().total / _WORKER_BYTES)))
    )
    asked = os.environ.get("OMP_NUM_THREADS", "")
    share = min(cores // workers, int(asked) if asked.isdecimal() else cores)
    threads = {"OMP_NUM_THREADS": str(max(1, share))}
    return [
        threads | ({"CUDA_VISIBLE_DEVICES": gpus[index % count]} if count else {})
        for index in range(workers)
    ]


class _Worker:
    """Started when it is first needed, and again if it dies."""

    def __init__(
        self, folder: StudyFolder, environment: dict[str, str], answers: "Answers"
    ) -> None:
        self.folder, self.environment, self.answers = folder, environment, answers
        self.process: subprocess.Popen[str] | None = None

    def give(self, job: Job) -> None:
        if self.process is None or self.process.poll() is not None:
            self.stop()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", _PROGRAM, self.folder.path, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | self.environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the driver
            )
        threading.Thread(target=self._ask, args=(self.process, job), daemon=True).start()

    def _ask(self, process: "subprocess.Popen[str]", job: Job) -> None:
        assert process.stdin
        assert process.stdout
        answer = ""
        with suppress(OSError, ValueError):
            print(json.dumps(job), file=process.stdin, flush=True)
            answer = process.stdout.readline().strip()
        self.answers.put((self, job, answer or process.wait()))

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            with suppress(OSError), self.process:  # closes its pipes, and waits
                pass


Answers = SimpleQueue[tuple[_Worker, Job, str | int]]  # a state, or a dead worker's exit status


def run_locally(
    folder: StudyFolder, jobs: dict[str, Job], workers: int | None, ended: Ended
) -> None:
    answers: Answers = SimpleQueue()
    everyone = [
        _Worker(folder, environment, answers) for environment in worker_environments(workers)
    ]
    idle, waiting, unfinished = list(everyone), dict(jobs), set(jobs)
    deaths: Counter[str] = Counter()
    not_before: dict[str, float] = {}

    def is_ready(job: Job) -> bool:
        return job.needs not in unfinished and not_before.get(job.run, 0) <= time.monotonic()

    try:
        while unfinished:
            while idle and (ready := next(filter(is_ready, waiting.values()), None)):
                idle.pop().give(waiting.pop(ready.run))
            try:
                worker, job, state = answers.get(timeout=_PAUSE)
            except Empty:
                continue
            idle.append(worker)
            if state == FAILED and not (folder.failure(job.run) or {}).get("is_final", True):
                worker.stop()  # the fault may have broken its GPU for every later run
            if isinstance(state, int):
                deaths[job.run] += 1
                if deaths[job.run] == _TRIES:
                    folder.fail(job.run, _why_dead(state, job))
                state = FAILED if deaths[job.run] == _TRIES else RUNNING
            if state == RUNNING:
                waiting = {job.run: job} | waiting
                not_before[job.run] = time.monotonic() + _PAUSE
            else:
                unfinished.remove(job.run)
                ended(job, state)
    finally:
        for worker in everyone:
            worker.stop()


def _why_dead(status: int, job: Job) -> str:
    cause = "If memory ran out, use fewer workers or raise gradient_accumulation_steps."
    log = f"Its log is runs/{job.run}.log."
    return f"Its worker died {_TRIES} times, last with status {status}. {cause} {log}"
