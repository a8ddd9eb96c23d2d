"""Decides which runs may share a GPU, from the memory that runs of their kind have taken."""

import re
from collections.abc import Mapping, Sequence

from tilt_hf.config.controls import SCRATCH
from tilt_hf.study.design import BODY
from tilt_hf.study.plan import Job
from tilt_hf.synthetic.nilm.registry import is_task

CONTEXT_BYTES = 10**9  # what CUDA itself takes in each process
FIRST_GUESS_BYTES = 3 * 10**9  # for a kind of run that has not been measured, CUDA's part included
_MARGIN = 1.5  # another seed may draw a larger batch
_TRAINING = ("task", "objective", "batch_size", "freeze_encoder", "optimizer")
_SIZES = ("vocab_size", "pack_length", "tokenizer", "lengths", "max_length")
_COSTLY = (*BODY, *_TRAINING, *_SIZES, "lora", "mixed_precision")
_LARGE = ("source", "trainable", "gradient_accumulation_steps")
# cuBLAS and cuDNN report a full card under several of their own status codes.
_LACK_OF_MEMORY = re.compile(r"out of memory|CUBLAS_STATUS|CUDNN_STATUS")


def kind_of(job: Job, jobs: Mapping[str, Job]) -> str:
    """Return a key that is equal for runs whose steps cost about the same."""
    settings = job.settings
    costly = [settings.get(name) for name in _COSTLY]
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
    """Return whether a run that failed for this reason might succeed on an emptier card."""
    return bool(_LACK_OF_MEMORY.search(reason))


class MemoryAllowances:
    """Keeps the GPU memory to set aside for each kind of run.

    A kind starts at a guess, so that a card fills at once. The guess is replaced by a measurement
    when a run finishes, and is doubled when a run finds too little memory beside others.
    """

    def __init__(self, jobs: Mapping[str, Job]) -> None:
        self._jobs = jobs
        self._kinds: dict[str, str] = {}
        self._measured: dict[str, int] = {}
        self._raised: dict[str, int] = {}

    def of(self, job: Job) -> int:
        """Return the bytes to set aside for a run."""
        kind = self._kind(job)
        return self._raised.get(kind) or self._measured.get(kind, FIRST_GUESS_BYTES)

    def total(self, jobs: Sequence[Job]) -> int:
        """Return the bytes to set aside for several runs together."""
        return sum(map(self.of, jobs))

    def record_peak(self, job: Job, peak: int) -> None:
        """Take note of the most memory that a finished run had at once."""
        kind = self._kind(job)
        allowance = int(_MARGIN * peak) + CONTEXT_BYTES
        self._measured[kind] = max(allowance, self._measured.get(kind, 0))
        self._raised.pop(kind, None)

    def record_shortage(self, job: Job, allowance: int) -> None:
        """Take note that a run which was started with this allowance ran out of memory."""
        self._raised[self._kind(job)] = max(2 * allowance, self.of(job))

    def _kind(self, job: Job) -> str:
        """Return the run's kind, with the settings that change its memory more than its time."""
        if job.run not in self._kinds:
            settings = [job.settings.get(name) for name in _LARGE]
            self._kinds[job.run] = repr([kind_of(job, self._jobs), *settings])
        return self._kinds[job.run]
