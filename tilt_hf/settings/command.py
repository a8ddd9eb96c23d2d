"""The command line that gives a run's settings again."""

from dataclasses import fields
from typing import Any

from tilt_hf.settings.common import Execution, Publication, RunSettings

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
)


def command_for(verb: str, settings: RunSettings, **public: Any) -> list[str]:
    """The flags that differ from the preset. `public` replaces values that hold local paths."""
    machine = {field.name for field in (*fields(Execution), *fields(Publication))} | {"output_dir"}
    values = {f.name: getattr(settings, f.name) for f in fields(settings) if f.name not in machine}
    values |= public
    leading = {name: values[name] for name in _LEADING if values.get(name) is not None}
    usual = type(settings).resolve(
        output_dir="any", **leading | dict.fromkeys(leading.keys() & {"freeze_encoder"})
    )
    if getattr(usual, "freeze_encoder", None) == leading.get("freeze_encoder"):
        leading.pop("freeze_encoder", None)
    preset = type(settings).resolve(output_dir="any", **leading)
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
