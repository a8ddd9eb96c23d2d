"""Silencing what `transformers` prints."""

from collections.abc import Iterator
from contextlib import contextmanager

import transformers


@contextmanager
def without_library_bars() -> Iterator[None]:
    """`transformers` draws a bar for each save and load, which take milliseconds here."""
    was_enabled = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if was_enabled:
            transformers.logging.enable_progress_bar()


@contextmanager
def without_library_noise() -> Iterator[None]:
    """Also hides its report of a head that was left behind, which here is always on purpose."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with without_library_bars():
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
