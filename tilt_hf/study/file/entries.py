"""One source, encoder or target of a study file, and the settings in it."""

import difflib
import os
from collections.abc import Collection
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tilt_hf.data.files.named import HUB_CORPORA, NAMED_DATA, WIKIPEDIAS
from tilt_hf.errors import unknown_name
from tilt_hf.reading import suffix
from tilt_hf.settings.common import ENCODERS, SHAPE, Publication
from tilt_hf.settings.presets import Values
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.settings.schema import checked_values, item_type, value_type
from tilt_hf.settings.transferring import DEFAULT_DATA, TASKS, TransferSettings
from tilt_hf.study.file.nodes import Node
from tilt_hf.study.plan import PUBLISHED, is_control
from tilt_hf.synthetic.nilm.registry import NILM_TASKS, is_task
from tilt_hf.synthetic.own_code import file_of, names_code
from tilt_hf.synthetic.registry import LANGUAGES, mixed_parts

AXES = ("sources", "encoders", "targets")
BODY = (*SHAPE, "model_size", "architecture")  # which a source shares with its controls
PATHS = ("source", "data", "architecture", "lengths_from")
_NAMES = {*LANGUAGES, *NILM_TASKS, *NAMED_DATA, *WIKIPEDIAS, *HUB_CORPORA, *DEFAULT_DATA.values()}
# The study decides these, or they would reach outside its folder.
_NOT_HERE = {field.name for field in fields(Publication)} | {
    *("output_dir", "preset", "seed", "data_seed", "keep_steps", "model", "revision", "control"),
    *("report_to", "quiet"),
}


def _declared(kind: type, without: Collection[str]) -> dict[str, Field[Any]]:
    return {f.name: f for f in fields(kind) if f.name not in _NOT_HERE and f.name not in without}


PRETRAINING = _declared(PretrainSettings, ["objective"])  # which follows from the target
TRANSFER = _declared(TransferSettings, BODY)


@dataclass(frozen=True)
class Entry:
    name: str
    node: Node
    settings: Values
    extras: dict[str, Node] = field(default_factory=dict)  # its keys that are not settings

    def goes_with(self, axis: str, name: str) -> bool:
        return axis not in self.extras or name in [n.text() for n in self.extras[axis].items()]


def setting_value(node: Node, declared: Field[Any]) -> Any:
    def single(item: Node, kind: type) -> Any:
        return getattr(
            item, {str: "text", bool: "boolean", float: "number", int: "integer"}[kind]
        )()

    if value_type(declared) is tuple:
        value = [single(item, item_type(declared)) for item in node.items()]
    else:
        value = single(node, value_type(declared))
    kind = TransferSettings if declared is TRANSFER.get(declared.name) else PretrainSettings
    with node.blamed():
        return checked_values(kind, {declared.name: value})[declared.name]


class EntryReader:
    """`replacements` are paths or names that take the place of others, wherever those occur."""

    def __init__(self, replacements: dict[str, Node], trust_code: bool) -> None:
        self.replacements, self.trust_code = replacements, trust_code
        self.replaceable: set[str] = set()

    def settings(
        self, node: Node, declared: dict[str, Field[Any]], extras: Collection[str] = ()
    ) -> tuple[Values, dict[str, Node]]:
        nodes = {k: n for k, n in node.mapping([*declared, *extras]).items() if n.value is not None}
        values = {
            key: self.place(item) if key in PATHS else setting_value(item, declared[key])
            for key, item in nodes.items()
            if key not in extras
        }
        return values, {key: item for key, item in nodes.items() if key in extras}

    def place(self, node: Node) -> str:
        """A name as it is, or a path from the folder of the file that gave it."""
        self.replaceable.add(node.text())
        node = self.replacements.get(node.text(), node)
        node.require(
            self.trust_code or not names_code(node.text()),
            f"{node.text()} is code, and the study would run it. If you trust it, pass "
            "--trust_code.",
        )
        if (whole := _anchored(node.text(), node.folder)) != node.text():
            return whole
        return "+".join(
            f"{weight}{'*' * bool(weight)}{_anchored(part, node.folder)}"
            for weight, part in mixed_parts(node.text())
        )

    def axis(self, axis: str, node: Node) -> dict[str, Entry]:
        """From a list of names, or from names with their settings."""
        if isinstance(node.value, dict):
            named = node.mapping()
        else:
            named = {item.text(): replace(item, value=None) for item in node.items()}
            node.require(len(named) == len(node.items()), f"{axis} has a name twice.")
        node.require(named, f"{axis} is empty.")
        read = {"sources": self._source, "encoders": self._encoder, "targets": self._target}[axis]
        return {name: read(name, item) for name, item in named.items()}

    def _source(self, name: str, node: Node) -> Entry:
        node.require(not is_control(name), f"{name} is a control. List it under controls.")
        if name == PUBLISHED:
            return Entry(name, node, *self.settings(node, {}, ("encoders", "targets")))
        declared = {key: value for key, value in PRETRAINING.items() if key not in BODY}
        node = _with(node, "source", name)
        return Entry(
            name, node, *self.settings(node, declared, ("encoders", "targets", "checkpoints"))
        )

    def _encoder(self, name: str, node: Node) -> Entry:
        given = node.value if isinstance(node.value, str) else name
        if given in ENCODERS and not _has(node, "architecture"):
            node = _with(node, "encoder", name)
        elif not isinstance(node.value, dict) or not node.value.keys() & {
            "encoder",
            "architecture",
        }:
            if difflib.get_close_matches(given, ENCODERS, cutoff=0.7) and not node.value:
                with node.blamed():
                    raise unknown_name("encoder", given, ENCODERS)
            node.require(
                not isinstance(node.value, dict), f"give {name} an encoder or an architecture."
            )
            node = _with(node, "architecture", name)
        declared = {key: value for key, value in PRETRAINING.items() if key != "source"}
        return Entry(
            name,
            node,
            *self.settings(node, declared, ("sources", "targets", "transfer", "controls")),
        )

    def _target(self, name: str, node: Node) -> Entry:
        if name in TASKS and not isinstance(node.value, str):
            node = _with(node, "task", name)
        if name in _NAMES or not _has(node, "task"):
            node = _with(node, "data", name)
        if not _has(node, "task"):
            node = _with(node, "task", _task_of(node.value["data"].text()))
        task = node.value["task"].text(TASKS, "task")
        if task in DEFAULT_DATA:
            node = _with(node, "data", DEFAULT_DATA[task])
        extras = ("sources", "encoders", "train_size", "sweep", "goal")
        return Entry(name, node, *self.settings(node, TRANSFER, extras))


def _has(node: Node, key: str) -> bool:
    return isinstance(node.value, dict) and key in node.value


def _with(node: Node, key: str, default: str) -> Node:
    """`node` as keys, among them `key`. An entry that is one text is that key's value."""
    if isinstance(node.value, str):
        return replace(node, value={key: node})
    return replace(node, value={key: replace(node, value=default)} | node.mapping())


def _task_of(data: str) -> str:
    if data in NAMED_DATA:
        return NAMED_DATA[data].task
    return "classify" if is_task(data) else "parse" if suffix(Path(data)) == ".conllu" else "lm"


def _anchored(name: str, folder: Path) -> str:
    file = file_of(name)
    path = folder / os.path.expanduser(file)  # noqa: PTH111
    is_local = name not in _NAMES and os.path.exists(path)  # noqa: PTH110
    return f"{path}{name.removeprefix(file)}" if is_local else name
