"""Whether a run fits in memory and on the disk, and what to say when it turns out not to."""

import errno
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError

from tilt_hf.errors import TiltError, require
from tilt_hf.runs.folder import RESULTS
from tilt_hf.settings.common import RunSettings
from tilt_hf.training.engine.hardware import process_count, uses_cpu

_SMALLER_MODEL = "Lower hidden_size, num_hidden_layers or vocab_size"
_SMALLER_BATCH = "Raise gradient_accumulation_steps, which changes no result, or lower batch_size"
_NO_MEMORY = ("can't allocate memory", "bad_alloc", "out of memory", "Cannot allocate memory")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_STATES = 6  # a layer keeps at least so many vectors of each token for the backward pass


def check_fits(settings: RunSettings, build: Callable[[], Any], tokens: float) -> None:
    """Refuse a run whose least need is too much. `tokens` are those of a sentence, on average.

    An operating system would sooner kill such a run than let it fail with a message.
    """
    with torch.device("meta"):
        model = build()
    weights, config = 4 * model.num_parameters(), model.config
    processes = process_count()
    batch = settings.batch_size // (processes * settings.gradient_accumulation_steps) * tokens
    states = (
        2 * _STATES * batch * config.hidden_size * config.num_hidden_layers
    )  # in half precision
    is_shared_out = processes > 1 or getattr(settings, "freeze_encoder", False)
    model_need = weights if is_shared_out else 4 * weights  # with gradients and two moments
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


def _memory(settings: RunSettings) -> int:
    if not uses_cpu(settings):
        return torch.cuda.get_device_properties(0).total_memory
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    with suppress(OSError, ValueError):  # a container's own limit, unless it is "max"
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits)


@contextmanager
def explaining_limits(output_dir: str) -> Iterator[None]:
    """Turn running out of memory or disk, or of the right to write, into what to do about it."""
    try:
        yield
    except TiltError:
        raise
    except Exception as error:  # safetensors and tokenizers only word what the system said
        code = error.errno if isinstance(error, OSError) else None
        if isinstance(error, SafetensorError) or type(error) is Exception:
            code = next((c for c in errno.errorcode if f"(os error {c})" in str(error)), None)
        kept = "The last checkpoint is whole, and the same command carries on from it."
        if isinstance(error, MemoryError) or any(words in str(error) for words in _NO_MEMORY):
            message = f"The run is out of memory. {_SMALLER_BATCH}. Or {_SMALLER_MODEL.lower()}."
        elif code in _NO_ROOM:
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
