"""What the package tells a user about their input: errors, and notes on how it was read."""

import difflib
import importlib
import logging
import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from types import ModuleType
from typing import TypeVar, cast

Number = TypeVar("Number", int, float)
_MOST_LISTED = 30  # names in an error message
# For each name of `Trainer` or its example scripts: ours, as each command has it, and a remark.
_TRAINERS_NAMES = {
    "bf16": ("mixed_precision", " bf16"),
    "fp16": ("mixed_precision", " fp16"),
    "per_device_train_batch_size": ("batch_size", ", which counts a whole update on all devices"),
    "model_name_or_path": ("model architecture", ""),
    "model_revision": ("revision", ""),
    "config_name": ("architecture", ""),
    "tokenizer_name": ("tokenizer", ""),
    "dataset_name": ("data source", ""),
    "dataset_config_name": ("data_config source_config", ""),
    "text_column_name": ("text_column", ""),
    "label_column_name": ("label_column", ""),
    "do_regression": ("task", " regress"),
    "block_size": ("pack_length", ""),
    "max_seq_length": ("max_length", ""),
    "max_train_samples": ("train_size num_sentences", ""),
    "max_eval_samples": ("num_examples validation_sentences", ""),
    "warmup_ratio": ("warmup_steps", ", which is a share if it is below 1"),
    "optim": ("optimizer", ""),
    "no_cuda": ("use_cpu", ""),
    "disable_tqdm": ("quiet", ""),
    "resume_from_checkpoint": ("output_dir", ": the same command resumes the run in it"),
}
_COLLECTED: ContextVar[list[str] | None] = ContextVar("notes", default=None)
_PRINTED: deque[str] = deque(maxlen=4)  # a file is often read twice in a row


class TiltError(ValueError):
    """A mistake in the user's input. The command line prints it without a traceback."""


class LocatedError(TiltError):
    """An error that already starts with its file and line."""


@contextmanager
def errors_located_at(where: str) -> Iterator[None]:
    try:
        yield
    except TiltError as error:
        if isinstance(error, LocatedError):
            raise
        raise LocatedError(f"{where}: {error}") from error


def require(condition: object, message: str) -> None:
    if not condition:
        raise TiltError(message)


def checked_number(
    name: str, value: object, kind: type[Number], low: float, high: float = math.inf
) -> Number:
    """`value` as a plain `kind`, which is int or float."""
    noun, abstract = ("a whole number", Integral) if kind is int else ("a number", Real)
    is_number = isinstance(value, abstract) and not isinstance(value, bool)
    number = cast(Number, value) if is_number else math.nan
    require(math.isfinite(number), f"{name} must be {noun}, not {value!r}.")
    require(number >= low, f"{name} must be at least {low:,}, not {value}.")
    require(number <= high, f"{name} must be at most {high:,}, not {value}.")
    return kind(number)


def suggest_setting(name: str, known: Collection[str], prefix: str = "") -> str:
    """A sentence, if `name` is what `transformers` calls one of the settings in `known`."""
    names, remark = _TRAINERS_NAMES.get(name, ("", ""))
    ours = next((prefix + one for one in names.split() if prefix + one in known), None)
    return f"Here that is {ours}{remark}." if ours else ""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> TiltError:
    """The error for a name that is not in `known`, with the closest ones or else all of them."""
    known = list(known)
    if cure := suggest_setting(str(name), known):
        return TiltError(f"Unknown {kind} {name!r}. {cure}")
    close = difflib.get_close_matches(str(name), known, n=3, cutoff=0.6)
    cure = f"Did you mean {' or '.join(close)}?" if close else f"Choose from: {', '.join(known)}."
    if not close and len(known) > _MOST_LISTED and kind == "setting":
        cure = "docs/settings.md lists the settings, and so does `--help`."
    return TiltError(f"Unknown {kind} {name!r}. {cure}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise TiltError(
            f"{purpose} needs the package {module!r}. "
            f"Install it with `pip install '.[{extra}]'` in a clone of tilt_hf."
        ) from error


def one_line_message(error: BaseException) -> str:
    """Return a library's whole error message as one line that ends with a full stop."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text.rstrip(".") + "."


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "bad_alloc", "out of memory", "Cannot allocate memory")
    return isinstance(error, MemoryError) or any(words in str(error) for words in signs)


def add_note(message: str) -> None:
    """Add to the notes that are being collected, or else print it."""
    if (collected := _COLLECTED.get()) is None:
        if message not in _PRINTED:
            _PRINTED.append(message)
            logging.getLogger(__name__).warning(message)
    elif message not in collected:
        collected.append(message)


@contextmanager
def collecting_notes() -> Iterator[list[str]]:
    collected: list[str] = []
    token = _COLLECTED.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)


def join_names(names: Iterable[str], most: int = 10) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
