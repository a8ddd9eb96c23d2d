"""What was guessed, skipped or joined while reading. A run keeps these notes with its results."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

_COLLECTED: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def note(message: str) -> None:
    """Add to the notes that are being collected, or else print it, once."""
    if (collected := _COLLECTED.get()) is None:
        _print_once(message)
    elif message not in collected:
        collected.append(message)


@cache
def _print_once(message: str) -> None:
    logging.getLogger(__name__).warning(message)


@contextmanager
def collecting_notes() -> Iterator[list[str]]:
    collected: list[str] = []
    token = _COLLECTED.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)


def listed(names: Iterable[str], most: int = 10) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
