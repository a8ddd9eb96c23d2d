"""The command line that gives a run's settings again."""

from dataclasses import fields
from typing import Any

from tilt_hf.settings.common import MACHINE, RunSettings

_LEADING = (
    "source",
    "model",
    "control",
    "task",
    "data",
    "preset",
    "seed",
    "freeze_encoder",
    "architecture",
    "train_size",
    "model_size",
)


def command_for(verb: str, settings: RunSettings, **public: Any) -> list[str]:
    """The flags that differ from the preset. `public` replaces values that hold local paths."""
    values = {f.name: getattr(settings, f.name) for f in fields(settings) if f.name not in MACHINE}
    values |= public
    leading = {name: values[name] for name in _LEADING if values.get(name) is not None}
    usual = type(settings).preview(**leading | dict.fromkeys(leading.keys() & {"freeze_encoder"}))
    if getattr(usual, "freeze_encoder", None) == leading.get("freeze_encoder"):
        leading.pop("freeze_encoder", None)
    preset = type(settings).preview(**leading)
    shown = leading | {
        name: v for name, v in values.items() if v not in (None, getattr(preset, name))
    }

    words = ["tilt-hf", verb]
    for name, value in shown.items():
        parts = (
            value
            if isinstance(value, tuple)
            else [str(value).lower() if isinstance(value, bool) else value]
        )
        words += [f"--{name}", *map(str, parts)]
    return words
