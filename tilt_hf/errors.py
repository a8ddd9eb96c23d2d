"""This module reports errors in a user's input, and prints notes on how that input was read."""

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
_MAX_LISTED = 30  # An error message lists at most this many settings.
# This maps an argument of `Trainer` or its example scripts to our setting and a remark. Where our
# commands have different names for the setting, spaces separate those names.
_TRAINERS_NAMES = {
    "bf16": ("mixed_precision", " bf16"),
    "fp16": ("mixed_precision", " fp16"),
    "per_device_train_batch_size": ("batch_size", ", which is the total over all devices"),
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
    "warmup_ratio": ("warmup_steps", ", which is a fraction of the run if it is below 1"),
    "optim": ("optimizer", ""),
    "no_cuda": ("use_cpu", ""),
    "disable_tqdm": ("quiet", ""),
    "resume_from_checkpoint": ("output_dir", ". Repeat a command to resume its run"),
}
_COLLECTED: ContextVar[list[str] | None] = ContextVar("notes", default=None)
_PRINTED: deque[str] = deque(maxlen=4)  # This stops repeats when a file is read twice.


class TiltError(ValueError):
    """tilt_hf raises this error for a problem in the user's settings, data or code.

    It is a subclass of `ValueError`. The command line prints its message without a traceback, and
    exits with status 2.

    Examples:
        >>> from tilt_hf import PretrainConfig, TiltError
        >>> try:
        ...     PretrainConfig(output_dir="runs/a", max_steps=0)
        ... except TiltError as error:
        ...     print(error)
        max_steps must be at least 1, not 0.
    """


class LocatedError(TiltError):
    """This is an error whose message already starts with a location, such as a file and line."""


@contextmanager
def errors_located_at(where: str) -> Iterator[None]:
    """Put `where` in front of the message of any `TiltError` that has no location yet."""
    try:
        yield
    except TiltError as error:
        if isinstance(error, LocatedError):
            raise
        raise LocatedError(f"{where}: {error}") from error


def require(condition: object, message: str) -> None:
    """Raise a `TiltError` with `message` unless `condition` is true."""
    if not condition:
        raise TiltError(message)


def checked_number(
    name: str, value: object, kind: type[Number], low: float, high: float = math.inf
) -> Number:
    """Check that `value` is a number from `low` to `high`, and return it as an int or float."""
    noun, abstract = ("an integer", Integral) if kind is int else ("a number", Real)
    is_number = isinstance(value, abstract) and not isinstance(value, bool)
    number = cast(Number, value) if is_number else math.nan
    require(math.isfinite(number), f"{name} must be {noun}, not {value!r}.")
    require(number >= low, f"{name} must be at least {low:,}, not {value}.")
    require(number <= high, f"{name} must be at most {high:,}, not {value}.")
    return kind(number)


def suggest_setting(name: str, known: Collection[str], prefix: str = "") -> str:
    """Return a hint that names tilt_hf's equivalent of the `transformers.Trainer` argument `name`.

    The result is empty if none of the settings in `known` corresponds to that argument.
    """
    names, remark = _TRAINERS_NAMES.get(name, ("", ""))
    setting = next((prefix + option for option in names.split() if prefix + option in known), None)
    return f"In tilt_hf, use {setting}{remark}." if setting else ""


def unknown_name(kind: str, name: object, known: Iterable[str]) -> TiltError:
    """Return the error for a name that is not in `known`.

    The message suggests the closest known names, or lists them all if none is close.
    """
    known = list(known)
    if advice := suggest_setting(str(name), known):
        return TiltError(f"Unknown {kind} {name!r}. {advice}")
    close = difflib.get_close_matches(str(name), known, n=3, cutoff=0.6)
    advice = f"Did you mean {' or '.join(close)}?" if close else f"Choose from: {', '.join(known)}."
    if not close and len(known) > _MAX_LISTED and kind == "setting":
        advice = "See `--help` or docs/settings.md for the list of settings."
    return TiltError(f"Unknown {kind} {name!r}. {advice}")


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or raise an error that says how to install it."""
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
    phrases = ("can't allocate memory", "bad_alloc", "out of memory", "Cannot allocate memory")
    return isinstance(error, MemoryError) or any(phrase in str(error) for phrase in phrases)


def add_note(message: str) -> None:
    """Print a note for the user, or store it if `collecting_notes` is active."""
    if (collected := _COLLECTED.get()) is None:
        if message not in _PRINTED:
            _PRINTED.append(message)
            logging.getLogger(__name__).warning(message)
    elif message not in collected:
        collected.append(message)


@contextmanager
def collecting_notes() -> Iterator[list[str]]:
    """Yield a list that receives the notes from `add_note`, instead of printing them."""
    collected: list[str] = []
    token = _COLLECTED.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)


def join_names(names: Iterable[str], most: int = 10) -> str:
    """Join up to `most` names with commas, and say how many more there are."""
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
