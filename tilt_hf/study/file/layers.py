"""Merges a study file with the files that it extends, its `presets` section and any overrides."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path
from typing import TypedDict

from tilt_hf.config.presets import PRESETS, Values
from tilt_hf.errors import errors_located_at, unknown_name
from tilt_hf.storage import NewerFormatError
from tilt_hf.study.builtin import BUILT_IN
from tilt_hf.study.file.nodes import Node, merged, node_of, read_document

FORMAT_VERSION = 1
_FILE_KEYS = ("format_version", "extends", "presets", "preset")
_MAX_LAYERS = 10

Keys = Mapping[str, object]
Given = str | os.PathLike[str] | Keys
Names = str | Sequence[str]
Classes = str | type | Sequence[str | type]
Numbers = int | Sequence[int]


class StudyKeywords(TypedDict, total=False):
    """The keys of a study file, which are also the keyword arguments of `Study`."""

    preset: str | None
    title: str
    question: str
    sources: Names | Keys
    encoders: Names | Keys
    encoder: Classes | None
    architecture: Classes | None
    encoder_options: Names | Keys | None
    use_positions: bool | None
    attention_every: int | None
    targets: Names | Keys
    seeds: Numbers | None
    seed_groups: Sequence[int]
    transfers: int
    pretrain: Keys
    transfer: Keys
    sweep: Keys
    checkpoints: Numbers
    controls: bool | Names
    shuffle: Names
    readout: bool
    averages: Keys
    train_size: Numbers
    train_tokens: Numbers
    claims: Keys
    paired: bool
    split: str
    data: Keys | None
    only: Names | None
    max_steps: int | None
    slurm: Keys | None
    encoding: str | None
    report: Keys
    include: Names | None


KEYS = tuple(key for key in StudyKeywords.__annotations__ if key != "preset")


def merged_documents(study: Given, flags: Values) -> tuple[str, dict[str, Node]]:
    """Return the chosen preset's name, and the study's merged YAML for each preset it mentions.

    A preset is a named set of sizes, such as `tiny`. The study file is merged with the files that
    it extends and with the overrides in `flags`.
    """
    find = partial(_find, encoding=flags.get("encoding"))
    top = node_of(dict(study), "The study") if isinstance(study, Mapping) else find(study, Path())
    layers = [top, node_of({k: v for k, v in flags.items() if v is not None}, "The options")]
    layers[1].mapping((*KEYS, "preset"))
    while "extends" in _checked_keys(layers[0]):
        name = layers[0].value["extends"]
        name.require(
            len(layers) < _MAX_LAYERS,
            "the chain of extends is too long, probably because a study extends itself, directly "
            "or through other files.",
        )
        with errors_located_at(name.where):
            layers.insert(0, find(name.text(), name.folder))
    presets = [layer.value["preset"] for layer in layers if "preset" in layer.mapping()]
    chosen = presets[-1].text(PRESETS, "preset") if presets else "small"
    named = {name for layer in layers for name in _presets(layer)}
    return chosen, {
        preset: _merge_for_preset(preset, layers)
        for preset in PRESETS
        if preset in {chosen, *named}
    }


def _find(study: str | os.PathLike[str], folder: Path, encoding: str | None) -> Node:
    """Read a built-in study by its name, or a study file by its path relative to `folder`."""
    if isinstance(study, str) and study in BUILT_IN:
        return read_document(BUILT_IN[study], "utf-8", f"the built-in study {study}")
    path = folder / Path(study).expanduser()
    if not path.is_file():
        raise unknown_name("study or file", os.fspath(study), BUILT_IN)
    return read_document(path, encoding)


def _checked_keys(layer: Node) -> dict[str, Node]:
    """Return a document's top-level nodes, after checking its format version and its keys."""
    version = layer.mapping().get("format_version")
    if version and version.integer(1) > FORMAT_VERSION:
        raise NewerFormatError(f"{version.where}: the study", version.integer(), FORMAT_VERSION)
    return layer.mapping((*KEYS, *_FILE_KEYS))


def _presets(layer: Node) -> dict[str, Node]:
    return layer["presets"].mapping(PRESETS)


def _merge_for_preset(preset: str, layers: list[Node]) -> Node:
    """Merge YAML documents in order, each followed by its section `presets.<preset>`."""
    parts = []
    for layer in layers:
        parts.append(replace(layer, value={k: v for k, v in layer.mapping().items() if k in KEYS}))
        if overrides := _presets(layer).get(preset):
            parts.append(replace(overrides, value=overrides.mapping(KEYS)))
    document = replace(reduce(merged, parts), where=layers[-2].where)
    filters = [part.value["only"] for part in parts if "only" in part.value]
    return replace(document, value=document.value | {"only": replace(document, value=filters)})
