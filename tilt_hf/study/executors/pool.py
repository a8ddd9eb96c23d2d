"""Manages the local executor's worker processes: how many there are, and which one takes a run."""

import json
import os
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import NamedTuple

import psutil

from tilt_hf.errors import require
from tilt_hf.study.executors.sharing import CONTEXT_BYTES, FIRST_GUESS_BYTES, MemoryAllowances
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.plan import Job

# The main memory that a worker uses at the small presets. With CUDA loaded it uses twice as much.
_WORKER_BYTES = 1.5e9
_PROGRAM = "tilt_hf.study.executors.worker"


def card_memories() -> dict[str, int]:
    """Return the memory of each GPU in bytes, keyed by its name in `CUDA_VISIBLE_DEVICES`."""
    from tilt_hf.training.devices import gpu_memories

    memories = gpu_memories()
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else map(str, range(len(memories)))
    return dict(zip(names, memories, strict=False))


def worker_environments(workers: int | None, *, share_cards: bool = False) -> list[dict[str, str]]:
    """Return the environment variables that give each worker its threads and its GPU.

    By default there is one worker for each core, as far as main memory allows. With GPUs there is
    one worker for each GPU. With `share_cards`, several workers share a GPU: there are as many as
    the cores, main memory and GPU memory allow.
    """
    from tilt_hf.training.devices import usable_cores

    require(workers is None or workers > 0, f"workers must be at least 1, not {workers}.")
    cores = usable_cores()
    cards = card_memories()
    host_bytes = _WORKER_BYTES * (2 if cards else 1)
    max_workers = max(1, min(cores, int(psutil.virtual_memory().total / host_bytes)))
    if workers is None and cards:
        per_gpu = min(max_workers // len(cards), max(cards.values()) // FIRST_GUESS_BYTES)
        workers = len(cards) * (max(1, per_gpu) if share_cards else 1)
    workers = workers or max_workers
    requested_threads = os.environ.get("OMP_NUM_THREADS", "")
    threads = max(
        1, min(cores // workers, int(requested_threads) if requested_threads.isdecimal() else cores)
    )
    names = list(cards)
    return [
        {"OMP_NUM_THREADS": str(threads)}
        | ({"CUDA_VISIBLE_DEVICES": names[index % len(names)]} if names else {})
        for index in range(workers)
    ]


class Answer(NamedTuple):
    """A worker's reply about one run. If the worker died before replying, `line` is empty."""

    worker: "Worker"
    job: Job
    line: str
    exit_status: int | None


class Worker:
    """A process that does one run at a time. It is started on demand, and again if it dies."""

    def __init__(
        self, folder: StudyFolder, environment: dict[str, str], answers: SimpleQueue[Answer]
    ) -> None:
        self.card = environment.get("CUDA_VISIBLE_DEVICES", "")
        self.process: subprocess.Popen[str] | None = None
        self._folder = folder
        self._environment = environment
        self._answers = answers
        self._listener: threading.Thread | None = None

    def give(self, job: Job) -> None:
        """Start a run in this worker. The worker's answer will arrive in the shared queue."""
        if self.process is None or self.process.poll() is not None:
            self.stop()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", _PROGRAM, self._folder.path, str(os.getpid())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                env=os.environ | self._environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C must reach only the parent process.
            )
        self._listener = threading.Thread(target=self._ask, args=(self.process, job), daemon=True)
        self._listener.start()

    def _ask(self, process: "subprocess.Popen[str]", job: Job) -> None:
        assert process.stdin
        assert process.stdout
        line = ""
        with suppress(OSError, ValueError):
            print(json.dumps(job), file=process.stdin, flush=True)
            line = process.stdout.readline().strip()
        self._answers.put(Answer(self, job, line, None if line else process.wait()))

    def ask_to_save(self) -> None:
        """Ask the process to save its run after the current step, and then to exit."""
        if self.process is not None:
            self.process.terminate()

    def stop(self) -> None:
        """End the process at once. Its run keeps its last checkpoint."""
        if self.process is not None:
            self.process.kill()
            # Leaving the block closes the pipes and waits for the process.
            with suppress(OSError), self.process:
                pass
            self.process = None
        if self._listener is not None:
            self._listener.join()


@dataclass
class Assignment:
    """A run in progress, and the GPU memory that was set aside for it when it started."""

    job: Job
    allowance: int
    has_shared: bool = False  # Whether another process has used its GPU since it started.


class Pool:
    """Holds the worker processes, and tracks the run that each one is carrying out.

    If the number of `workers` is given, or there are no GPUs, any idle worker takes any run.
    Otherwise a run shares a GPU with others only if the memory reserved for all of them fits.
    """

    def __init__(self, folder: StudyFolder, planned: dict[str, Job], workers: int | None) -> None:
        self.answers: SimpleQueue[Answer] = SimpleQueue()
        self.workers = [
            Worker(folder, environment, self.answers)
            for environment in worker_environments(workers, share_cards=True)
        ]
        self.busy: dict[Worker, Assignment] = {}
        self.allowances = MemoryAllowances(planned)
        self._memories = card_memories() if workers is None else {}

    @property
    def is_full(self) -> bool:
        """Return whether every worker has a run."""
        return len(self.busy) == len(self.workers)

    def start(self, job: Job) -> bool:
        """Start a run on the least busy GPU that has room, and return whether it was started."""
        idle = [worker for worker in self.workers if worker not in self.busy]
        idle.sort(key=lambda worker: (len(self._runs_beside(worker)), worker.process is None))
        for worker in idle:
            if self._make_room(worker, job):
                self.busy[worker] = Assignment(job, self.allowances.of(job))
                worker.give(job)
                self._note_sharing(worker)
                return True
        return False

    def _make_room(self, worker: Worker, job: Job) -> bool:
        """Return whether a run fits on this worker's GPU, stopping idle workers to free memory."""
        if not self._memories:
            return True
        beside = self._runs_beside(worker)
        spare = self._memories[worker.card] - self.allowances.total([job, *beside])
        if beside and spare < 0:
            return False
        idle = [w for w in self._neighbours(worker) if w.process and w not in self.busy]
        for other in idle[max(0, spare // CONTEXT_BYTES) :]:
            other.stop()
        return True

    def _note_sharing(self, worker: Worker) -> None:
        on_this_gpu = [other for other in (worker, *self._neighbours(worker)) if other.process]
        if self._memories and len(on_this_gpu) > 1:
            for other in self.busy.keys() & on_this_gpu:
                self.busy[other].has_shared = True

    def close(self) -> None:
        """End every worker."""
        for worker in self.workers:
            if worker.process is not None:
                # Kill all of them before waiting for any, since a GPU takes a moment to release
                # each one.
                worker.process.kill()
        for worker in self.workers:
            worker.stop()

    def _neighbours(self, worker: Worker) -> list[Worker]:
        return [other for other in self.workers if other.card == worker.card and other != worker]

    def _runs_beside(self, worker: Worker) -> list[Job]:
        return [self.busy[other].job for other in self._neighbours(worker) if other in self.busy]
