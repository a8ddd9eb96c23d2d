"""The error that a user can fix, and helpers that word it."""

import difflib
import importlib
import math
import textwrap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from types import ModuleType
from typing import Any


class TiltError(ValueError):
    """A mistake in the user's input. The command line prints it without a traceback."""


class LocatedError(TiltError):
    """An error that already starts with its file and line."""


@contextmanager
def located(where: str) -> Iterator[None]:
    try:
        yield
    except TiltError as error:
        if isinstance(error, LocatedError):
            raise
        raise LocatedError(f"{where}: {error}") from error


def require(condition: object, message: str) -> None:
    if not condition:
        raise TiltError(message)


def checked_number(name: str, value: Any, kind: type, low: float, high: float = math.inf) -> Any:
    """`value` as a plain `kind`, which is int or float."""
    noun, abstract = ("a whole number", Integral) if kind is int else ("a number", Real)
    is_number = isinstance(value, abstract) and not isinstance(value, bool)
    require(is_number and math.isfinite(value), f"{name} must be {noun}, not {value!r}.")
    require(value >= low, f"{name} must be at least {low:,}, not {value}.")
    require(value <= high, f"{name} must be at most {high:,}, not {value}.")
    return kind(value)


def unknown_name(kind: str, name: object, known: Iterable[str]) -> TiltError:
    """The error for a name that is not in `known`, with the closest ones or else all of them."""
    known = list(known)
    close = difflib.get_close_matches(str(name), known, n=3, cutoff=0.6)
    cure = f"Did you mean {' or '.join(close)}?" if close else f"Choose from: {', '.join(known)}."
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


def brief(error: BaseException) -> str:
    """A library's error as the end of one sentence."""
    text = " ".join(str(error).split()) or type(error).__name__
    return textwrap.shorten(text, 200, placeholder=" ..").rstrip(".") + "."


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "bad_alloc", "out of memory", "Cannot allocate memory")
    return isinstance(error, MemoryError) or any(words in str(error) for words in signs)
