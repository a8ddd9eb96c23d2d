"""Reads the study file's keys `encoder` and `architecture`, which add models to compare."""

from dataclasses import replace
from pathlib import PurePath

from tilt_hf.models.encoders import ENCODER_OPTIONS
from tilt_hf.study.file.nodes import Node
from tilt_hf.user_code import is_import_path


def with_added_encoders(encoders: dict[str, Node], study: Node) -> dict[str, Node]:
    """Return all the models that a study compares, by name.

    They are those under the study file's key `encoders`, and any that the user adds with
    `--encoder` (a layer) or `--architecture` (a whole model). A Python class gives its own name.
    """
    options = {name: study[name] for name in ENCODER_OPTIONS if study[name].value is not None}
    added = [(key, node) for key in ("encoder", "architecture") for node in study[key].items()]
    for name, node in options.items():
        node.require(
            added,
            f"{name} at the top level of a study applies only to an encoder that is added with "
            f"the key encoder or architecture, and there is none. Add one, or move {name} into an "
            "entry under encoders.",
        )

    named = {}
    for name, node in encoders.items():
        is_class = is_import_path(name)
        named[_short_name(name) if is_class else name] = (
            node.with_default("encoder", name)
            if is_class and not node.has("architecture")
            else node
        )
    for key, node in added:
        name = _short_name(node.text())
        node.require(
            name not in named,
            f"the study already has an encoder called {name}, so another with that name cannot be "
            "added.",
        )
        named[name] = replace(node, value={key: node} | options)
    return named


def _short_name(given: str) -> str:
    """Return the class name of an import path, or the last part of a file path or Hub id."""
    return given.rpartition(":")[2] if is_import_path(given) else PurePath(given).name
