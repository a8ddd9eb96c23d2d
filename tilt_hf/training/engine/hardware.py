"""The device and precision of a run, and the record of what it ran on."""

import os
import platform
from importlib.metadata import version
from typing import Any

import torch
from accelerate import DeepSpeedPlugin

import tilt_hf
from tilt_hf.errors import require
from tilt_hf.settings.common import RunSettings

# Below this width, converting to bf16 costs a CPU more than the faster products save.
_NARROWEST_CPU_BF16 = 128


def uses_cpu(settings: RunSettings) -> bool:
    asked = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
    return settings.use_cpu or asked or not torch.cuda.is_available()


def process_count() -> int:
    """Of this launch, which is known before the processes connect."""
    return int(os.environ.get("WORLD_SIZE", 1))


def uses_deepspeed() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def cpu_has_bf16() -> bool:
    """Whether the processor has bf16 instructions. Without them bf16 is several times slower."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def choose_precision(settings: RunSettings, config: Any) -> str:
    """The setting, else a mixed precision that `accelerate launch` asks for, else the fastest."""
    on_cpu, width = uses_cpu(settings), config.hidden_size
    require(
        not settings.torch_compile or getattr(config, "encoder", None) != "lstm",
        "torch_compile cannot trace an LSTM, which on a GPU is one cuDNN kernel already.",
    )
    precision = settings.mixed_precision
    if precision == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in ("bf16", "fp16"):
        precision = os.environ["ACCELERATE_MIXED_PRECISION"]
    if precision != "auto":
        require(precision != "fp16" or not on_cpu, "fp16 needs a GPU. Use bf16 or no on a CPU.")
        return precision
    if on_cpu:
        return "bf16" if cpu_has_bf16() and width >= _NARROWEST_CPU_BF16 else "no"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "no"


def bound_kernel_caches() -> None:
    """Keep torch's CPU backend from caching a kernel for each of a thousand batch shapes.

    Unpadded batches rarely repeat a shape, so by default those caches only add about 1 GB.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "64")


def environment(device: torch.device, precision: str, processes: int) -> dict[str, Any]:
    """Recorded with the results. None of it is part of a run's identity."""
    packages = ("torch", "transformers", "accelerate", "tokenizers", "numpy")
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "processes": processes,
        "zero_stage": DeepSpeedPlugin().zero_stage if uses_deepspeed() else None,
        "threads": torch.get_num_threads(),
        "mixed_precision": precision,
        "versions": {"tilt_hf": tilt_hf.__version__, "python": platform.python_version()}
        | {package: version(package) for package in packages},
    }
