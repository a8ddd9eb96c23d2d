"""Reads YAML into nodes that remember their line, and that keep every scalar as a string.

A scalar is converted only once its key says which type it should have. So `language: no` means
Norwegian and not False, `1e-3` is a number, and no YAML tag can construct an object.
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

MAX_CHARACTERS = 500_000
MAX_VALUES = 100_000
MAX_NESTING = 20
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Node:
    """One value in a study file, with its location for error messages."""

    where: str
    folder: Path  # The folder that a relative path in the value starts from.
    value: Any  # A string, None, a list of nodes, or a dict of nodes.

    def __getitem__(self, key: str) -> "Node":
        """Return the node under `key`. If the key is missing, that node's value is None."""
        return self.mapping().get(key, replace(self, value=None))

    def has(self, key: str) -> bool:
        return isinstance(self.value, dict) and key in self.value

    def get(self, key: str, default: "str | Node") -> "Node":
        """Return the node under `key`, or `default` if the key is missing or null."""
        if self[key].value is not None:
            return self[key]
        return replace(self[key], value=default) if isinstance(default, str) else default

    def with_default(self, key: str, default: str) -> "Node":
        """Return this node as a mapping in which `key` is `default`, unless it is already set.

        A node that is a single string, such as `dyck`, is short for `{key: dyck}`.
        """
        if isinstance(self.value, str):
            return replace(self, value={key: self})
        return replace(self, value={key: replace(self, value=default)} | self.mapping())

    def require(self, condition: object, message: str) -> None:
        """Raise an error that starts with this node's file and line, unless `condition` is true."""
        if not condition:
            raise LocatedError(f"{self.where}: {message}")

    def mapping(self, known: Collection[str] | None = None) -> dict[str, "Node"]:
        """Return the child nodes by key, and raise an error for any key that is not in `known`."""
        self.require(
            isinstance(self.value, dict | None),
            "expected a mapping of keys to values, as in `name: value`.",
        )
        for key, node in (self.value or {}).items():
            if known is not None and key not in known:
                raise LocatedError(f"{node.where}: {unknown_name('key', key, known)}")
        return dict(self.value or {})

    def items(self) -> list["Node"]:
        """Return the nodes of a list. A single value is treated as a list with one item."""
        if self.value is None:
            return []
        return self.value if isinstance(self.value, list) else [self]

    def text(self, choices: Collection[str] | None = None, kind: str = "value") -> str:
        """Return the node's string, which must be one of `choices` if they are given."""
        self.require(
            isinstance(self.value, str) and self.value,
            "expected a single string that is not empty.",
        )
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
            f"expected an integer of at least {low}, not {self._shown}.",
        )
        return int(number)

    def names(self, known: Collection[str], kind: str = "name") -> list[str]:
        return [item.text(known, kind) for item in self.items()]

    def integers(self, low: int) -> list[int]:
        numbers = [item.integer(low) for item in self.items()]
        self.require(
            len(set(numbers)) == len(numbers),
            "this list has the same number twice. Remove the duplicate.",
        )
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
        return f"{self.value!r:.40}" if isinstance(self.value, str) else "a list or a mapping"


def read_document(path: Path, encoding: str | None = None, name: str | None = None) -> Node:
    """Read a YAML file with one document. Error messages call the file `name`, if given."""
    name = name or str(path)
    text = []
    size = 0
    for _, line in read_lines(path, encoding):
        text.append(line)
        size += len(line) + 1
        require(
            size <= MAX_CHARACTERS,
            f"{name} is too long for a study file, which may have at most {MAX_CHARACTERS:,} "
            "characters.",
        )
    try:
        documents = list(yaml.compose_all("\n".join(text) + "\n", yaml.BaseLoader))
    except RecursionError:
        raise LocatedError(
            f"{name}: a study file may be nested at most {MAX_NESTING} levels deep."
        ) from None
    except yaml.MarkedYAMLError as error:
        line_number = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(text))
        advice = " Indent with spaces." if "\\t" in str(error.problem) else ""
        raise LocatedError(
            f"{name}, line {line_number}: this is not valid YAML: {error.problem}.{advice}"
        ) from None
    except yaml.reader.ReaderError as error:
        line_number = "\n".join(text).count("\n", 0, error.position) + 1
        raise LocatedError(
            f"{name}, line {line_number}: this line has a control character, which YAML does not "
            "allow. Remove it."
        ) from None
    root = Node(name, path.absolute().parent, None)
    counter = count(1)
    nodes = [n for item in documents if (n := _node(item, root, 0, counter)).value is not None]
    require(nodes, f"{name} is empty.")
    nodes[-1].require(
        len(nodes) == 1,
        "a second YAML document starts here, but a study file may have only one. Remove the line "
        "with --- before it.",
    )
    return nodes[0]


def _node(item: yaml.Node, root: Node, depth: int, counter: Iterator[int]) -> Node:
    """Convert a PyYAML node into a `Node`.

    Each alias is expanded in full, so the limits on size and depth apply to the expanded document.
    """
    node = replace(root, where=f"{root.where}, line {item.start_mark.line + 1}")
    node.require(
        depth <= MAX_NESTING, f"a study file may be nested at most {MAX_NESTING} levels deep."
    )
    node.require(
        next(counter) <= MAX_VALUES,
        f"a study file may hold at most {MAX_VALUES:,} values, counting each use of an alias in "
        "full.",
    )
    node.require(
        item.tag.endswith((":str", ":seq", ":map")),
        "YAML tags, which start with !, are not allowed in a study file. Remove the tag, or put "
        "the value in quotes.",
    )
    if isinstance(item, yaml.ScalarNode):
        return replace(node, value=None if not item.style and item.value in _NULLS else item.value)
    if isinstance(item, yaml.SequenceNode):
        return replace(node, value=[_node(part, root, depth + 1, counter) for part in item.value])
    inherited: dict[str, Node] = {}
    explicit: dict[str, Node] = {}
    for pair in item.value:
        key, value = (_node(part, root, depth + 1, counter) for part in pair)
        key.require(
            key.text() not in explicit, f"the key {key.text()!r} appears twice. Remove one of them."
        )
        if key.text() == "<<":
            for parent in value.items():
                inherited = parent.mapping() | inherited
        else:
            explicit[key.text()] = replace(value, where=key.where)
    return replace(node, value=inherited | explicit)


def node_of(value: object, where: str) -> Node:
    """Convert Python values into a `Node`, whose relative paths start at the working directory."""
    require(
        not is_library_object(value),
        f"{where}: a study cannot take a {type(value).__name__} object, because its runs happen "
        "in other processes and may resume later. Save the object with save_to_disk or "
        "save_pretrained, and give the path of that folder.",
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
    """Merge two nodes. Mappings are merged at every depth, and otherwise `over` replaces `base`."""
    if not isinstance(over.value, dict):
        return over
    base_values = base.value if isinstance(base.value, dict) else {}
    if isinstance(base.value, list) and all(isinstance(n.value, str) for n in base.value):
        # A list of names is merged like a mapping with those keys.
        base_values = {node.value: replace(node, value=None) for node in base.value}
    over.require(
        not isinstance(base.value, str),
        f"these settings cannot be merged with the single value `{base.value}` at {base.where}. "
        f"Write that value as a mapping, in the form `key: {base.value}`.",
    )
    changed = {
        k: merged(base_values[k], node) if k in base_values else node
        for k, node in over.value.items()
    }
    return replace(over, value=base_values | changed)
