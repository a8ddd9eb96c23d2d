"""This module chooses a run's device and precision, and checks its memory and disk space."""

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

# Below this hidden size, converting to bf16 costs a CPU more than its faster multiplication saves.
_NARROWEST_CPU_BF16 = 128
_SMALLER_MODEL = "Lower hidden_size, num_hidden_layers or vocab_size"
_SMALLER_BATCH = (
    "Raise gradient_accumulation_steps, which splits each batch into smaller parts, or lower "
    "batch_size"
)
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_BYTES_PER_WORD = 1000  # This is the peak memory for building and saving a word-level tokenizer.
_STATES_PER_LAYER = 6  # A layer keeps at least this many vectors per token for the backward pass.


def uses_cpu(settings: RunConfig) -> bool:
    launcher_uses_cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true", "yes")
    return settings.use_cpu or launcher_uses_cpu or not usable_gpus()


def process_count() -> int:
    """Return the number of training processes, which the launcher puts in `WORLD_SIZE`."""
    return int(os.environ.get("WORLD_SIZE", 1))


def uses_deepspeed() -> bool:
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def should_prefetch(device: torch.device) -> bool:
    """Return whether a forked process should prepare the training batches ahead of time.

    That needs Linux, a GPU and a spare CPU core. A process that is limited to one thread, as when
    many runs share a machine, is taken to have no spare core.
    """
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cores = usable_cores() // processes if processes > 1 else torch.get_num_threads()
    return can_fork and device.type != "cpu" and cores > 1


def cpu_has_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. Without them, bf16 is several times slower."""
    capabilities = cpu_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def choose_precision(settings: RunConfig, adapter: ModelAdapter) -> str:
    """Return the mixed precision to train in: "bf16", "fp16", or "no" for fp32.

    The setting `mixed_precision` decides. If it is "auto", a precision given to `accelerate launch`
    is used, or else the fastest one on this device.
    """
    on_cpu = uses_cpu(settings)
    width = adapter.config.hidden_size
    require(
        not settings.torch_compile or adapter.can_compile,
        "torch_compile does not work with an LSTM or ELMo, because torch cannot trace them. "
        "Run without torch_compile.",
    )
    precision = settings.mixed_precision
    if precision == "auto" and os.environ.get("ACCELERATE_MIXED_PRECISION") in ("bf16", "fp16"):
        precision = os.environ["ACCELERATE_MIXED_PRECISION"]
    if precision != "auto":
        require(
            precision != "fp16" or not on_cpu,
            "mixed_precision fp16 needs a GPU, but this run is on the CPU. Set "
            "mixed_precision to bf16, or to 'no' for fp32.",
        )
        return precision
    if on_cpu:
        return "bf16" if cpu_has_bf16() and width >= _NARROWEST_CPU_BF16 else "no"
    return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "no"


def process_device(settings: RunConfig) -> torch.device:
    """Return the device that this process trains on. It works before the processes connect."""
    return torch.device("cpu" if uses_cpu(settings) else f"cuda:{os.environ.get('LOCAL_RANK', 0)}")


def describe_hardware(settings: RunConfig, precision: str) -> str:
    """Return a phrase such as "on the CPU in fp32" for the first line that a run prints."""
    device = "the CPU" if uses_cpu(settings) else torch.cuda.get_device_name()
    processes = f", {process_count()} processes" if process_count() > 1 else ""
    return f"on {device} in {'fp32' if precision == 'no' else precision}{processes}"


def check_model(
    settings: RunConfig,
    adapter: ModelAdapter,
    build: Callable[[], PreTrainedModel],
    longest: int,
    *,
    is_lm: bool,
) -> tuple[Capabilities, str]:
    """Test a model on a small batch, and return its capabilities and the precision to train in.

    The function `build` returns a copy of the model to test. The built-in encoders are not tested,
    because their capabilities are known.
    """
    precision = choose_precision(settings, adapter)
    if not adapter.needs_checking:
        return Capabilities(), precision
    with seeded_rng(0, "checks"):
        model = build().to(process_device(settings))
    require(
        not settings.gradient_checkpointing or model.supports_gradient_checkpointing,
        f"A {adapter.config.model_type} model does not support gradient_checkpointing. Run "
        "without that setting.",
    )
    capabilities, precision_works = probe_model(model, longest, is_lm=is_lm, precision=precision)
    if uses_deepspeed():  # DeepSpeed needs the output layer to compute its own gradient.
        capabilities = replace(capabilities, has_plain_head=False)
    if precision_works:
        return capabilities, precision
    problem = (
        f"A trial step of this {adapter.config.model_type} model failed or overflowed in "
        f"{precision}"
    )
    require(
        settings.mixed_precision == "auto",
        f"{problem}. Use --mixed_precision no to train in fp32.",
    )
    add_note(f"{problem}, so it trains in fp32.")
    return capabilities, "no"


def describe_environment(device: torch.device, precision: str, processes: int) -> Json:
    """Return the hardware, the precision and the package versions to record in `results.json`.

    They are not compared when a run resumes, so it may continue on another machine.
    """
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


def check_fits(
    settings: RunConfig, build: Callable[[], PreTrainedModel], mean_tokens: float
) -> None:
    """Raise an error if a run's minimum memory or disk space exceeds what is available.

    The operating system would otherwise kill the run with no message. `mean_tokens` is the average
    number of tokens in an example.
    """
    with torch.device("meta"):
        model = build()
    config = model.config
    weight_bytes = 4 * model.num_parameters()
    processes = process_count()
    batch_size = settings.batch_size // (processes * settings.gradient_accumulation_steps)
    states = _STATES_PER_LAYER * batch_size * mean_tokens * config.num_hidden_layers
    activation_bytes = 2 * states * config.hidden_size  # Each value takes at least 2 bytes.
    trains_little = any(getattr(settings, name, False) for name in ("freeze_encoder", "lora"))
    has_few_moments = processes > 1 or trains_little
    # Each trained weight also has a gradient and two optimizer moments.
    model_bytes = weight_bytes if has_few_moments else 4 * weight_bytes
    needed_bytes = model_bytes + activation_bytes
    memory = _memory(settings)
    advice = _SMALLER_MODEL if model_bytes > activation_bytes else _SMALLER_BATCH
    require(
        needed_bytes <= memory,
        f"This run needs at least {needed_bytes / 1e9:,.1f} GB of memory, but only "
        f"{memory / 1e9:,.1f} GB is available. {advice}.",
    )
    folder = Path(settings.output_dir).expanduser().absolute()
    existing_folder = next(path for path in (folder, *folder.parents) if path.exists())
    free = shutil.disk_usage(existing_folder).free
    require(
        weight_bytes <= free or (folder / RESULTS).exists(),
        f"The model needs {weight_bytes / 1e6:,.1f} MB of disk space, but the disk that holds "
        f"{folder} has only {free / 1e6:,.1f} MB free. {_SMALLER_MODEL}, or use an output_dir "
        "on another disk.",
    )


def check_vocabulary_fits(words: int) -> None:
    """Raise an error if a tokenizer of this size would not fit in memory.

    The library `tokenizers` aborts the whole process when it runs out of memory.
    """
    needed_bytes = words * _BYTES_PER_WORD
    memory = _host_memory()
    require(
        needed_bytes <= memory,
        f"A tokenizer of {words:,} words needs about {needed_bytes / 1e9:,.1f} GB of memory, "
        f"but only {memory / 1e9:,.1f} GB is available. Lower vocab_size.",
    )


def _memory(settings: RunConfig) -> int:
    """Return the bytes of memory on the device that the run trains on."""
    return (
        _host_memory() if uses_cpu(settings) else torch.cuda.get_device_properties(0).total_memory
    )


def _host_memory() -> int:
    """Return the bytes of RAM and swap that this process may use."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    # This file holds a container's memory limit, or the word "max" if it has none.
    with suppress(OSError, ValueError):
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    # Take the limit of `ulimit -v`, less the address space that is already in use.
    if hasattr(psutil, "RLIMIT_AS"):
        process = psutil.Process()
        if (allowed := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:
            limits.append(allowed - process.memory_info().vms)
    return min(limits)


@contextmanager
def explain_resource_errors(output_dir: str) -> Iterator[None]:
    """Turn out-of-memory, full-disk and permission errors into a `TiltError` with advice."""
    try:
        yield
    except TiltError:
        raise
    except Exception as error:
        code = error.errno if isinstance(error, OSError) else None
        # safetensors and tokenizers give the errno only in the text of their message.
        if isinstance(error, SafetensorError) or type(error) is Exception:
            code = next(
                (number for number in errno.errorcode if f"(os error {number})" in str(error)), None
            )
        how_to_resume = "Any saved checkpoint is intact, and the same command will resume from it."
        path = getattr(error, "filename", None) or output_dir
        if is_out_of_memory(error):
            message = (
                f"The run ran out of memory. {_SMALLER_BATCH}. To use a smaller model instead, "
                f"{_SMALLER_MODEL.lower()}."
            )
        elif code in _DISK_FULL_ERRNOS:
            message = (
                f"There is no room left on the disk to write {path}. Free some space, or raise "
                "save_steps to save fewer checkpoints. Each checkpoint is three times the "
                f"size of the model. {how_to_resume}"
            )
        elif code in (errno.EROFS, errno.EACCES, errno.EPERM):
            message = (
                f"Cannot write to {path}, because it is read-only or you do not have "
                f"permission. {how_to_resume}"
            )
        else:
            raise
        raise TiltError(message) from error
