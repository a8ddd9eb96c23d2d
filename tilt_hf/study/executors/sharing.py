"""Decides which runs may share a GPU, from the memory that similar runs have used."""

import re
from collections.abc import Mapping, Sequence

from tilt_hf.config.controls import SCRATCH
from tilt_hf.study.design import BODY
from tilt_hf.study.plan import Job
from tilt_hf.synthetic.nilm.registry import is_task

CONTEXT_BYTES = 10**9  # The GPU memory that CUDA itself uses in each process.
# The allowance for a kind of run that has not been measured yet, including CUDA's own memory.
FIRST_GUESS_BYTES = 3 * 10**9
_MARGIN = 1.5  # A measured peak is multiplied by this, since another seed may draw a larger batch.
_TRAINING = ("task", "objective", "batch_size", "freeze_encoder", "optimizer")
_SIZES = ("vocab_size", "pack_length", "tokenizer", "lengths", "max_length")
_COST_SETTINGS = (*BODY, *_TRAINING, *_SIZES, "lora", "mixed_precision")
_MEMORY_SETTINGS = ("source", "trainable", "gradient_accumulation_steps")
# cuBLAS and cuDNN report a full GPU under several of their own status codes.
_LACK_OF_MEMORY = re.compile(r"out of memory|CUBLAS_STATUS|CUDNN_STATUS")


def kind_of(job: Job, jobs: Mapping[str, Job]) -> str:
    """Return a key that is the same for runs whose training steps cost about the same."""
    settings = job.settings
    costly = [settings.get(name) for name in _COST_SETTINGS]
    data = "NILM" if is_task(settings.get("data") or "") else settings.get("data")
    start = kind_of(jobs[job.needs], jobs) if job.needs else settings.get("model")
    return repr([job.kind, costly, data, start, settings.get("control") == SCRATCH.name])


def release_card() -> int:
    """Free the GPU memory of the run that this worker has just done, and return its peak bytes."""
    import torch

    if not torch.cuda.is_initialized():
        return 0
    peak = torch.cuda.max_memory_reserved()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    return peak


def may_lack_memory(reason: str) -> bool:
    """Return whether a run's error message suggests that its GPU ran out of memory."""
    return bool(_LACK_OF_MEMORY.search(reason))


class MemoryAllowances:
    """Tracks how much GPU memory to reserve for each kind of run.

    Each kind starts with a guess, so that a GPU can be filled before any run has finished. The
    guess is replaced by a measurement when a run finishes. It is doubled when a run that shares its
    GPU runs out of memory.
    """

    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self._jobs = jobs
        self._kinds: dict[str, str] = {}
        self._measured: dict[str, int] = {}
        self._raised: dict[str, int] = {}

    def of(self, job: Job) -> int:
        """Return the bytes of GPU memory to reserve for a run."""
        kind = self._kind(job)
        return self._raised.get(kind) or self._measured.get(kind, FIRST_GUESS_BYTES)

    def total(self, jobs: Sequence[Job]) -> int:
        """Return the bytes of GPU memory to reserve for several runs together."""
        return sum(map(self.of, jobs))

    def record_peak(self, job: Job, peak: int) -> None:
        """Record a finished run's peak GPU memory, which decides what similar runs will reserve."""
        kind = self._kind(job)
        allowance = int(_MARGIN * peak) + CONTEXT_BYTES
        self._measured[kind] = max(allowance, self._measured.get(kind, 0))
        self._raised.pop(kind, None)

    def record_shortage(self, job: Job, allowance: int) -> None:
        """Record that a run needed more than the `allowance` bytes of GPU memory reserved for it.

        Similar runs will reserve twice as much.
        """
        self._raised[self._kind(job)] = max(2 * allowance, self.of(job))

    def _kind(self, job: Job) -> str:
        """Return a key that is the same for runs that need about the same GPU memory.

        It is the key from `kind_of`, plus the settings that mainly affect memory.
        """
        if job.run not in self._kinds:
            settings = [job.settings.get(name) for name in _MEMORY_SETTINGS]
            self._kinds[job.run] = repr([kind_of(job, self._jobs), *settings])
        return self._kinds[job.run]
