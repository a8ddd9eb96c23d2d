"""The error that a user can fix, and helpers that word it."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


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
