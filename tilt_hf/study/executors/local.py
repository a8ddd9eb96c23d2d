"""The local executor: warm workers, each with a share of the cores and of a GPU."""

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
from tilt_hf.study.executors.sharing import Sharing
from tilt_hf.study.folder import DONE, FAILED, RUNNING, StudyFolder
from tilt_hf.study.plan import Job

_WORKER_BYTES = 1.5e9  # what a worker takes at the small presets. With CUDA loaded it is double
_MOST_ON_A_CARD = 8
_PROGRAM = "tilt_hf.study.executors.worker"
_TRIES = 3  # of a run whose worker keeps dying
_PAUSE = 1.0  # seconds before asking again about a run that another driver has

Ended = Callable[[Job, str], None]


def gpu_count() -> int:
    """Of the cards that this torch can train on. One that it cannot is an error."""
    from tilt_hf.training.devices import usable_gpus

    return usable_gpus()


def worker_environments(workers: int | None, per_card: int = 1) -> list[dict[str, str]]:
    require(workers is None or workers > 0, f"workers must be at least 1, not {workers}.")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    count = gpu_count()
    gpus = (os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))).split(",")
    room = max(
        1, min(cores, int(psutil.virtual_memory().total / _WORKER_BYTES / (1 + bool(count))))
    )
    workers = workers or (count * max(1, min(per_card, room // count)) if count else room)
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
        self.card = environment.get("CUDA_VISIBLE_DEVICES")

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
            self.process = None


Answers = SimpleQueue[tuple[_Worker, Job, str | int]]  # its line, or its exit status if it died


class _Pool:
    """The workers, and the runs that they have. Without `sharing`, any idle one takes any run."""

    def __init__(self, workers: list[_Worker], sharing: Sharing | None) -> None:
        self.workers, self.sharing = workers, sharing
        self.busy: dict[_Worker, Job] = {}

    def start(self, job: Job) -> bool:
        """On the card with the fewest runs, and in a warm worker if that has one."""
        idle = [worker for worker in self.workers if worker not in self.busy]
        for worker in sorted(idle, key=lambda w: (len(self._beside(w)), w.process is None)):
            if self.sharing is None or self.sharing.fits(job, self._beside(worker)):
                if self.sharing and self.sharing.is_stopped:
                    for other in self._neighbours(worker):
                        other.stop()
                self.busy[worker] = job
                worker.give(job)
                return True
        return False

    def may_have_been_crowded(self, worker: _Worker) -> bool:
        """After a failure. If another process had the card too, sharing ends for this command."""
        is_crowded = self.sharing is not None and any(w.process for w in self._neighbours(worker))
        if self.sharing and is_crowded:
            self.sharing.is_stopped = True
        return is_crowded

    def _neighbours(self, worker: _Worker) -> list[_Worker]:
        return [other for other in self.workers if other.card == worker.card and other != worker]

    def _beside(self, worker: _Worker) -> list[Job]:
        return [self.busy[other] for other in self._neighbours(worker) if other in self.busy]


def run_locally(
    folder: StudyFolder,
    jobs: dict[str, Job],
    planned: dict[str, Job],
    workers: int | None,
    ended: Ended,
) -> None:
    """`jobs` are those of `planned` that are still to do."""
    answers: Answers = SimpleQueue()
    environments = worker_environments(workers, _MOST_ON_A_CARD)
    sharing = Sharing(planned) if workers is None and gpu_count() else None
    pool = _Pool([_Worker(folder, environment, answers) for environment in environments], sharing)
    waiting, unfinished = dict(jobs), set(jobs)
    deaths: Counter[str] = Counter()
    not_before: dict[str, float] = {}

    def is_ready(job: Job) -> bool:
        return job.needs not in unfinished and not_before.get(job.run, 0) <= time.monotonic()

    try:
        while unfinished:
            while (ready := next(filter(is_ready, waiting.values()), None)) and pool.start(ready):
                del waiting[ready.run]
            try:
                worker, job, answer = answers.get(timeout=_PAUSE)
            except Empty:
                continue
            del pool.busy[worker]
            if isinstance(answer, int):
                deaths[job.run] += not pool.may_have_been_crowded(worker)
                if deaths[job.run] == _TRIES:
                    folder.fail(job.run, _why_dead(answer, job))
                state = FAILED if deaths[job.run] == _TRIES else RUNNING
            else:
                state, share = answer.split()
                if sharing and state == DONE:
                    sharing.measured(job, float(share))
                if state == FAILED and not (folder.failure(job.run) or {}).get("is_final", True):
                    if pool.may_have_been_crowded(worker):
                        folder.sidecar(job.run, FAILED).unlink()
                        state = RUNNING
                    worker.stop()  # the fault may have broken its GPU for every later run
            if state == RUNNING:
                waiting = {job.run: job} | waiting
                not_before[job.run] = time.monotonic() + _PAUSE
            else:
                unfinished.remove(job.run)
                ended(job, state)
    finally:
        for worker in pool.workers:
            worker.stop()


def _why_dead(status: int, job: Job) -> str:
    cause = "If memory ran out, use fewer workers or raise gradient_accumulation_steps."
    log = f"Its log is runs/{job.run}.log."
    return f"Its worker died {_TRIES} times, last with status {status}. {cause} {log}"
