"""The keys `encoder` and `architecture`, which add to the encoders that a study compares."""

from dataclasses import replace
from pathlib import PurePath

from tilt_hf.models.encoders import ENCODER_OPTIONS
from tilt_hf.study.file.nodes import Node
from tilt_hf.user_code import is_import_path


def with_added_encoders(encoders: dict[str, Node], study: Node) -> dict[str, Node]:
    """Return the encoders by name, with those that are added. A class is named after itself."""
    options = {name: study[name] for name in ENCODER_OPTIONS if study[name].value is not None}
    added = [(key, node) for key in ("encoder", "architecture") for node in study[key].items()]
    for name, node in options.items():
        node.require(added, f"{name} is for the encoder or the architecture that you add.")

    named = {}
    for name, node in encoders.items():
        is_class = is_import_path(name)
        named[_short(name) if is_class else name] = (
            node.with_default("encoder", name)
            if is_class and not node.has("architecture")
            else node
        )
    for key, node in added:
        name = _short(node.text())
        node.require(name not in named, f"the study has an encoder called {name} already.")
        named[name] = replace(node, value={key: node} | options)
    return named


def _short(given: str) -> str:
    """Return a name with no local folder in it."""
    return given.rpartition(":")[2] if is_import_path(given) else PurePath(given).name
