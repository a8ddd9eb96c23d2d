"""Configs, encoders, heads and the loss.

A checkpoint carries those of these files that its model needs, for `trust_remote_code=True`. So the
folder stays flat, imports nothing else of tilt_hf, and uses only `from .sibling import name`.

The classes are imported on first use, so that `encoders` loads without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._auto import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if not name.startswith(("Tilt", "Elmo")):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("._auto", __name__), name)
