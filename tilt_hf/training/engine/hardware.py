"""The device and precision of a run, whether it fits there, and the record of what it ran on."""

import errno
import multiprocessing
import os
import platform
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import psutil
import torch
from accelerate import DeepSpeedPlugin
from safetensors import SafetensorError
from transformers import PreTrainedModel

import tilt_hf
from tilt_hf.adapters import Capabilities, ModelAdapter
from tilt_hf.config.run import RunConfig
from tilt_hf.errors import TiltError, add_note, is_out_of_memory, require
from tilt_hf.models.matmul import cpu_capabilities
from tilt_hf.runs import RESULTS
from tilt_hf.storage import Json
from tilt_hf.training.bodies.checks import probe_model
from tilt_hf.training.bodies.weights import seeded_rng
from tilt_hf.training.devices import usable_cores, usable_gpus

# Below this width, converting to bf16 costs a CPU more than the faster products save.
_NARROWEST_CPU_BF16 = 128
_SMALLER_MODEL = "Lower hidden_size, num_hidden_layers or vocab_size"
_SMALLER_BATCH = (
    "Raise gradient_accumulation_steps, which keeps the same batches, or lower batch_size"
)
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BYTES_PER_WORD = 1000  # that building and saving a word-level tokenizer takes at its peak
_STATES_PER_LAYER = 6  # a layer keeps at least so many vectors of each token for the backward pass


def uses_cpu(settings: RunConfig) -> bool:
    asked = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
    return settings.use_cpu or asked or not usable_gpus()


def process_count() -> int:
    """Of this launch, which is known before the processes connect."""
    return int(os.environ.get("WORLD_SIZE", 1))


def uses_deepspeed() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def should_prefetch(device: torch.device) -> bool:
    """Return whether a run trains on a GPU, and has a core to spare for a forked process.

    A study's worker that has been given one thread has no such core.
    """
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores = usable_cores() // processes if processes > 1 else torch.get_num_threads()
    return can_fork and device.type != "cpu" and cores > 1


def cpu_has_bf16() -> bool:
    """Whether the processor has bf16 instructions. Without them bf16 is several times slower."""
    capabilities = cpu_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def choose_precision(settings: RunConfig, adapter: ModelAdapter) -> str:
    """The setting, else a mixed precision that `accelerate launch` asks for, else the fastest."""
    on_cpu, width = uses_cpu(settings), adapter.config.hidden_size
    require(
        not settings.torch_compile or adapter.can_compile,
        "torch_compile cannot trace an LSTM or ELMo. Leave it out.",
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


def process_device(settings: RunConfig) -> torch.device:
    """Of this process, which is known before the processes connect."""
    return torch.device("cpu" if uses_cpu(settings) else f"cuda:{os.environ.get('LOCAL_RANK', 0)}")


def describe_hardware(settings: RunConfig, precision: str) -> str:
    """The device and the precision, for the first line of a run."""
    device = "the CPU" if uses_cpu(settings) else torch.cuda.get_device_name()
    copies = f", {process_count()} processes" if process_count() > 1 else ""
    return f"on {device} in {'fp32' if precision == 'no' else precision}{copies}"


def check_model(
    settings: RunConfig,
    adapter: ModelAdapter,
    build: Callable[[], PreTrainedModel],
    longest: int,
    *,
    is_lm: bool,
) -> tuple[Capabilities, str]:
    """Return what a run's model can do, and the precision that it trains in.

    `build` gives a copy of the model to probe. Our own encoders need no probe.
    """
    precision = choose_precision(settings, adapter)
    if not adapter.needs_checking:
        return Capabilities(), precision
    with seeded_rng(0, "checks"):
        model = build().to(process_device(settings))
    require(
        not settings.gradient_checkpointing or model.supports_gradient_checkpointing,
        f"A {adapter.config.model_type} model does not support gradient_checkpointing.",
    )
    capabilities, works = probe_model(model, longest, is_lm=is_lm, precision=precision)
    if uses_deepspeed():  # which needs the output layer to compute its own gradient
        capabilities = replace(capabilities, has_plain_head=False)
    if works:
        return capabilities, precision
    problem = f"A step of this {adapter.config.model_type} model fails or overflows in {precision}"
    require(settings.mixed_precision == "auto", f"{problem}. Use --mixed_precision no.")
    add_note(f"{problem}, so it trains in fp32.")
    return capabilities, "no"


def describe_environment(device: torch.device, precision: str, processes: int) -> Json:
    """Recorded with the results. None of it is part of a run's identity."""
    packages = ("torch", "transformers", "accelerate", "tokenizers", "numpy")
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "processes": processes,
        "zero_stage": DeepSpeedPlugin().zero_stage if uses_deepspeed() else None,
        "threads": torch.get_num_threads(),
        "mixed_precision": precision,
        "versions": {"tilt_hf": tilt_hf.__version__, "python": platform.python_version()}
        | {package: version(package) for package in packages},
    }


def check_fits(settings: RunConfig, build: Callable[[], PreTrainedModel], tokens: float) -> None:
    """Refuse a run that cannot fit even at best. `tokens` are those of a sentence, on average.

    The operating system would otherwise kill it with no message.
    """
    with torch.device("meta"):
        model = build()
    weights, config = 4 * model.num_parameters(), model.config
    processes = process_count()
    batch = settings.batch_size // (processes * settings.gradient_accumulation_steps) * tokens
    states = (
        2 * _STATES_PER_LAYER * batch * config.hidden_size * config.num_hidden_layers
    )  # at 2 bytes
    trains_little = any(getattr(settings, name, False) for name in ("freeze_encoder", "lora"))
    has_few_moments = processes > 1 or trains_little
    model_need = weights if has_few_moments else 4 * weights  # with gradients and two moments
    memory = _memory(settings)
    require(
        model_need + states <= memory,
        f"This run needs at least {(model_need + states) / 1e9:,.1f} GB of memory, but there are "
        f"{memory / 1e9:,.1f}. {_SMALLER_MODEL if model_need > states else _SMALLER_BATCH}.",
    )
    folder = Path(settings.output_dir).expanduser().absolute()
    free = shutil.disk_usage(next(p for p in (folder, *folder.parents) if p.exists())).free
    require(
        weights <= free or (folder / RESULTS).exists(),
        f"The model takes {weights / 1e6:,.1f} MB, but the disk of {folder} has {free / 1e6:,.1f} "
        f"free. {_SMALLER_MODEL}, or use another output_dir.",
    )


def check_vocabulary_fits(words: int) -> None:
    """Refuse a vocabulary that `tokenizers` would abort the whole process on."""
    need, memory = words * _BYTES_PER_WORD, _host_memory()
    require(
        need <= memory,
        f"A tokenizer of {words:,} words needs about {need / 1e9:,.1f} GB of memory, but there are "
        f"{memory / 1e9:,.1f}. Lower vocab_size.",
    )


def _memory(settings: RunConfig) -> int:
    return (
        _host_memory() if uses_cpu(settings) else torch.cuda.get_device_properties(0).total_memory
    )


def _host_memory() -> int:
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    with suppress(OSError, ValueError):  # a container's own limit, unless it is "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if hasattr(psutil, "RLIMIT_AS"):  # as `ulimit -v` sets it, less what the libraries have taken
        process = psutil.Process()
        if (allowed := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(allowed - process.memory_info().vms)
    return min(limits)


@contextmanager
def explain_resource_errors(output_dir: str) -> Iterator[None]:
    """Turn running out of memory or disk, or of the right to write, into what to do about it."""
    try:
        yield
    except TiltError:
        raise
    except Exception as error:  # safetensors and tokenizers give the errno only as text
        code = error.errno if isinstance(error, OSError) else None
        if isinstance(error, SafetensorError) or type(error) is Exception:
            code = next((c for c in errno.errorcode if f"(os error {c})" in str(error)), None)
        kept = "The last checkpoint is whole, and the same command carries on from it."
        if is_out_of_memory(error):
            message = f"The run is out of memory. {_SMALLER_BATCH}. Or {_SMALLER_MODEL.lower()}."
        elif code in _DISK_FULL_ERRNOS:
            message = (
                f"There is no room left for {getattr(error, 'filename', None) or output_dir}. Free "
                f"some, or raise save_steps: a checkpoint is three times the model's size. {kept}"
            )
        elif code in (errno.EROFS, errno.EACCES, errno.EPERM):
            where = getattr(error, "filename", None) or output_dir
            message = f"Cannot write to {where}: it is read-only, or not yours. {kept}"
        else:
            raise
        raise TiltError(message) from error
