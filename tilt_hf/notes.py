"""What was guessed, skipped or joined while reading. A run keeps these notes with its results."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_COLLECTED: ContextVar[list[str] | None] = ContextVar("notes", default=None)
_PRINTED: deque[str] = deque(maxlen=4)  # a file is often read twice in a row


def note(message: str) -> None:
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


def listed(names: Iterable[str], most: int = 10) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
