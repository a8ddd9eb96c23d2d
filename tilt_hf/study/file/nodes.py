"""YAML in which every value knows its line, and stays text until its key says what it is.

So `language: no` is Norwegian, `1e-3` is a number, and no tag can build an object.
"""

import math
import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from tilt_hf.config.fields import is_library_object
from tilt_hf.errors import LocatedError, require, unknown_name
from tilt_hf.reading import read_lines
from tilt_hf.user_code import import_path

MAX_CHARACTERS, MAX_VALUES, MAX_NESTING = 500_000, 100_000, 20
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Node:
    where: str
    folder: Path  # what a relative path in it starts from
    value: Any  # text, None, a list of nodes, or nodes by key

    def __getitem__(self, key: str) -> "Node":
        """The key's node, whose value is None if the key is missing."""
        return self.mapping().get(key, replace(self, value=None))

    def has(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value

    def get(self, key: str, default: "str | Node") -> "Node":
        if self[key].value is not None:
            return self[key]
        return replace(self[key], value=default) if isinstance(default, str) else default

    def with_default(self, key: str, default: str) -> "Node":
        """As a mapping that has `key`. A node that is one text is that key's value."""
        if isinstance(self.value, str):
            return replace(self, value={key: self})
        return replace(self, value={key: replace(self, value=default)} | self.mapping())

    def require(self, condition: object, message: str) -> None:
        if not condition:
            raise LocatedError(f"{self.where}: {message}")

    def mapping(self, known: Collection[str] | None = None) -> dict[str, "Node"]:
        """A mapping's nodes. Each key must be one of `known`, if that is given."""
        self.require(isinstance(self.value, dict | None), "expected keys, as in `name: value`.")
        for key, node in (self.value or {}).items():
            if known is not None and key not in known:
                raise LocatedError(f"{node.where}: {unknown_name('key', key, known)}")
        return dict(self.value or {})

    def items(self) -> list["Node"]:
        """A list's nodes. One value alone counts as a list of it."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    def text(self, choices: Collection[str] | None = None, kind: str = "value") -> str:
        self.require(isinstance(self.value, str) and self.value, "expected one word or text.")
        if choices is not None and self.value not in choices:
            raise LocatedError(f"{self.where}: {unknown_name(kind, self.value, choices)}")
        return str(self.value)

    def number(self) -> float:
        try:
            number = float(self.text())
        except ValueError:
            number = math.nan
        self.require(math.isfinite(number), f"expected a number such as 0.5, not {self._shown}.")
        return number

    def integer(self, low: int = 0) -> int:
        number = self.number()
        self.require(
            number.is_integer() and low <= number < 2**53,
            f"expected a whole number of at least {low}, not {self._shown}.",
        )
        return int(number)

    def names(self, known: Collection[str], kind: str = "name") -> list[str]:
        return [item.text(known, kind) for item in self.items()]

    def integers(self, low: int) -> list[int]:
        numbers = [item.integer(low) for item in self.items()]
        self.require(len(set(numbers)) == len(numbers), "a number is in this list twice.")
        return numbers

    def boolean(self) -> bool:
        self.require(
            self.text().lower() in _BOOLEANS, f"expected true or false, not {self._shown}."
        )
        return _BOOLEANS[self.text().lower()]

    @property
    def is_boolean(self) -> bool:
        return isinstance(self.value, str) and self.value.lower() in _BOOLEANS

    @property
    def _shown(self) -> str:
        return f"{self.value!r:.40}" if isinstance(self.value, str) else "a list or keys"


def read_document(path: Path, encoding: str | None = None, name: str | None = None) -> Node:
    name, text, size = name or str(path), [], 0
    for _, line in read_lines(path, encoding):
        text.append(line)
        size += len(line) + 1
        require(size <= MAX_CHARACTERS, f"{name} is over {MAX_CHARACTERS:,} characters long.")
    try:
        found = list(yaml.compose_all("\n".join(text) + "\n", yaml.BaseLoader))
    except RecursionError:
        raise LocatedError(f"{name}: a study may nest {MAX_NESTING} deep at most.") from None
    except yaml.MarkedYAMLError as error:
        line_number = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(text))
        cure = " Indent with spaces." if "\\t" in str(error.problem) else ""
        raise LocatedError(
            f"{name}, line {line_number}: this is not YAML: {error.problem}.{cure}"
        ) from None
    except yaml.reader.ReaderError as error:
        line_number = "\n".join(text).count("\n", 0, error.position) + 1
        raise LocatedError(
            f"{name}, line {line_number}: YAML allows no control characters."
        ) from None
    root, counter = Node(name, path.absolute().parent, None), count(1)
    nodes = [n for item in found if (n := _node(item, root, 0, counter)).value is not None]
    require(nodes, f"{name} is empty.")
    nodes[-1].require(len(nodes) == 1, "a second document starts here. Remove its ---.")
    return nodes[0]


def _node(item: yaml.Node, root: Node, depth: int, counter: Iterator[int]) -> Node:
    """An alias is written out each time, so the limits hold for what it expands to."""
    node = replace(root, where=f"{root.where}, line {item.start_mark.line + 1}")
    node.require(depth <= MAX_NESTING, f"a study may nest {MAX_NESTING} deep at most.")
    node.require(next(counter) <= MAX_VALUES, f"a study may hold {MAX_VALUES:,} values at most.")
    node.require(
        item.tag.endswith((":str", ":seq", ":map")), "a study file has no use for a ! tag."
    )
    if isinstance(item, yaml.ScalarNode):
        return replace(node, value=None if not item.style and item.value in _NULLS else item.value)
    if isinstance(item, yaml.SequenceNode):
        return replace(node, value=[_node(part, root, depth + 1, counter) for part in item.value])
    inherited: dict[str, Node] = {}
    own: dict[str, Node] = {}
    for pair in item.value:
        key, value = (_node(part, root, depth + 1, counter) for part in pair)
        key.require(key.text() not in own, f"the key {key.text()!r} is here twice.")
        if key.text() == "<<":
            for parent in value.items():
                inherited = parent.mapping() | inherited
        else:
            own[key.text()] = replace(value, where=key.where)
    return replace(node, value=inherited | own)


def node_of(value: object, where: str) -> Node:
    """Python's values as a document. Its paths start from the working directory."""
    require(
        not is_library_object(value),
        f"{where}: a study's runs happen in other processes, and may resume later, so they cannot "
        f"have a {type(value).__name__} object. Save it with save_to_disk or save_pretrained, and "
        "give that folder.",
    )
    if isinstance(value, dict):
        value = {str(key): node_of(item, f"{where}: {key}") for key, item in value.items()}
    elif isinstance(value, list | tuple | range):
        value = [node_of(item, where) for item in value]
    elif isinstance(value, os.PathLike):
        value = str(Path(value).absolute())
    elif value is not None:
        value = str(import_path(value))
    return Node(where, Path.cwd(), value)


def merged(base: Node, over: Node) -> Node:
    """Keys are merged at any depth. Any other value of `over` replaces that of `base`."""
    if not isinstance(over.value, dict):
        return over
    below = base.value if isinstance(base.value, dict) else {}
    if isinstance(base.value, list) and all(isinstance(n.value, str) for n in base.value):
        below = {node.value: replace(node, value=None) for node in base.value}  # a list of names
    over.require(
        not isinstance(base.value, str),
        f"write `{base.value}` at {base.where} with its key, so that these can be added to it.",
    )
    changed = {k: merged(below[k], node) if k in below else node for k, node in over.value.items()}
    return replace(over, value=below | changed)
