"""This package defines tilt_hf's own models: their configs, encoders, heads and losses.

A checkpoint includes a copy of the files here that its model needs, so that it loads with
`trust_remote_code=True`. For that to work, this folder has no subfolders, imports nothing else from
tilt_hf, and imports its own modules only as `from .sibling import name`.

The model classes are imported on first use, so that `encoders.py` can be imported without torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._auto import *  # noqa: F403


def __getattr__(name: str) -> Any:
    if not name.startswith(("Tilt", "Elmo")):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("._auto", __name__), name)
