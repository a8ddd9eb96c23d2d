"""Counts the cores and the GPUs that can be used, and explains a GPU that torch cannot use."""

import os
import re
import sys
import warnings
from collections.abc import Sequence
from functools import cache

import torch

from tilt_hf.errors import TiltError

_OR_CPU = "To train on the CPU instead, set CUDA_VISIBLE_DEVICES to an empty string."
# torch only warns about a GPU that it has no kernels for, and does so even if its PTX code would
# run there. So its list of kernels is checked here.
_KERNELS = re.compile(r"(sm|compute)_(\d+)")
_INSTALL = "https://pytorch.org/get-started/locally"


def usable_cores() -> int:
    """Return the number of cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def gpu_memories() -> list[int]:
    """Return the total memory of each usable GPU, in bytes."""
    return [torch.cuda.get_device_properties(index).total_memory for index in range(usable_gpus())]


@cache
def usable_gpus() -> int:
    """Return the number of GPUs. This starts no work on them, so any process may call it.

    Raises:
        TiltError: If the machine has a GPU that this build of torch cannot train on.
    """
    if not torch.backends.cuda.is_built() or os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        count = torch.cuda.device_count()
        is_available = torch.cuda.is_available()
        cards = [
            (torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index))
            for index in range(count if is_available else 0)
        ]
    warning_text = " ".join(str(warning.message) for warning in caught)
    if problem := gpu_problem(count, cards, torch.cuda.get_arch_list(), warning_text):
        raise TiltError(problem)
    return count


def gpu_problem(
    count: int,
    cards: Sequence[tuple[str, tuple[int, int]]],
    built_for: Sequence[str],
    warning_text: str,
) -> str | None:
    """Return why the GPUs cannot be used and what to do about it, or None if they can be.

    Args:
        count: The number of cards in the machine.
        cards: The name and the compute capability of each card that CUDA could open.
        built_for: The architectures that torch has kernels for, such as `sm_90`.
        warning_text: The warnings that torch gave while it opened the cards.
    """
    build = f"torch {torch.__version__}"
    if count and not cards:
        cause = (
            "their driver is too old for it" if "too old" in warning_text else "CUDA does not start"
        )
        return (
            f"This machine has GPUs, but {build} cannot use them: {cause}. Update the NVIDIA "
            f"driver, or install a torch for the CUDA version that nvidia-smi shows ({_INSTALL}). "
            f"{_OR_CPU}"
        )
    kernels = [(m[1], divmod(int(m[2]), 10)) for m in map(_KERNELS.match, built_for) if m]
    for name, (major, minor) in cards if kernels else ():
        # A binary runs on later cards of its generation. PTX, named compute, runs on any later one.
        if not any(
            built <= (major, minor) and (kind == "compute" or built[0] == major)
            for kind, built in kernels
        ):
            older = (major, minor) < min(built for _, built in kernels)
            return (
                f"{build} has no kernels for the {name} (sm_{major}{minor}), only for "
                f"{', '.join(built_for)}. Install a torch for {'an older' if older else 'a newer'} "
                f"CUDA version ({_INSTALL}). {_OR_CPU}"
            )
    return None
