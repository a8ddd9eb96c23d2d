"""YAML in which every value knows its line, and stays text until its key says what it is.

So `language: no` is Norwegian, `1e-3` is a number, and no tag can build an object.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.reading import lines

MAX_CHARACTERS, MAX_VALUES, MAX_NESTING = 500_000, 100_000, 20
_NULLS = ("", "~", "null", "Null", "NULL")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Located(TiltError):
    """An error that already says where it is."""


@dataclass(frozen=True)
class Node:
    where: str
    folder: Path  # what a relative path in it starts from
    value: Any  # text, None, a list of nodes, or nodes by key

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Located:
            raise
        except TiltError as error:
            raise Located(f"{self.where}: {error}") from error

    def require(self, condition: object, message: str) -> None:
        if not condition:
            raise Located(f"{self.where}: {message}")

    def mapping(self, known: Collection[str] | None = None) -> dict[str, "Node"]:
        """A mapping's nodes. Each key must be one of `known`, if that is given."""
        self.require(isinstance(self.value, dict | None), "expected keys, as in `name: value`.")
        for key, node in (self.value or {}).items():
            if known is not None and key not in known:
                raise Located(f"{node.where}: {unknown_name('key', key, known)}")
        return dict(self.value or {})

    def items(self) -> list["Node"]:
        """A list's nodes. One value alone counts as a list of it."""
        return self.value if isinstance(self.value, list) else [self] * (self.value is not None)

    def text(self, choices: Collection[str] | None = None, kind: str = "value") -> str:
        self.require(isinstance(self.value, str) and self.value, "expected one word or text.")
        if choices is not None and self.value not in choices:
            raise Located(f"{self.where}: {unknown_name(kind, self.value, choices)}")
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


def read_document(path: Path, name: str | None = None) -> Node:
    name, text, size = name or str(path), [], 0
    for _, line in lines(path):
        text.append(line)
        size += len(line) + 1
        require(size <= MAX_CHARACTERS, f"{name} is over {MAX_CHARACTERS:,} characters long.")
    try:
        return _Builder(name, path.absolute().parent).build("\n".join(text) + "\n")
    except yaml.MarkedYAMLError as error:
        line_number = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(text))
        cure = " Indent with spaces." if "\\t" in str(error.problem) else ""
        raise Located(
            f"{name}, line {line_number}: this is not YAML: {error.problem}.{cure}"
        ) from None
    except yaml.reader.ReaderError as error:
        line_number = "\n".join(text).count("\n", 0, error.position) + 1
        raise Located(f"{name}, line {line_number}: YAML allows no control characters.") from None


def node_of(value: Any, where: str) -> Node:
    """Python's values as a document. Its paths start from the working directory."""
    if isinstance(value, dict):
        value = {str(key): node_of(item, f"{where}: {key}") for key, item in value.items()}
    elif isinstance(value, list | tuple | range):
        value = [node_of(item, where) for item in value]
    elif isinstance(value, Path):
        value = str(value.absolute())
    elif value is not None:
        value = str(value)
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


class _Builder:
    """Works from the parser's events, so that it can stop at a limit before memory runs out."""

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder, self.count = name, folder, 0
        self.anchors: dict[str, tuple[Node, int]] = {}

    def build(self, text: str) -> Node:
        self.events = yaml.parse(text, yaml.BaseLoader)
        found = [
            self._node(next(self.events), 0)
            for event in self.events
            if isinstance(event, yaml.DocumentStartEvent)
        ]
        found = [node for node in found if node.value is not None]
        require(found, f"{self.name} is empty.")
        found[-1].require(len(found) == 1, "a second document starts here. Remove its ---.")
        return found[0]

    def _node(self, event: Any, depth: int) -> Node:
        node = Node(f"{self.name}, line {event.start_mark.line + 1}", self.folder, None)
        node.require(depth <= MAX_NESTING, f"a study may nest {MAX_NESTING} deep at most.")
        node.require(not getattr(event, "tag", None), "a study file has no use for a ! tag.")
        before, self.count = self.count, self.count + 1
        if isinstance(event, yaml.AliasEvent):
            node.require(event.anchor in self.anchors, f"there is no &{event.anchor} above.")
            node, size = self.anchors[str(event.anchor)]
            self.count += size
        elif isinstance(event, yaml.ScalarEvent):
            node = replace(
                node, value=None if not event.style and event.value in _NULLS else event.value
            )
        elif isinstance(event, yaml.SequenceStartEvent):
            node = replace(node, value=list(self._children(depth)))
        else:
            node = replace(node, value=self._mapping(self._children(depth)))
        node.require(self.count <= MAX_VALUES, f"a study may hold {MAX_VALUES:,} values at most.")
        if event.anchor and not isinstance(event, yaml.AliasEvent):
            self.anchors[event.anchor] = node, self.count - before
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, children: Iterator[Node]) -> dict[str, Node]:
        inherited: dict[str, Node] = {}
        own: dict[str, Node] = {}
        for key, value in zip(children, children, strict=True):
            key.require(key.text() not in own, f"the key {key.text()!r} is here twice.")
            if key.text() == "<<":
                for parent in value.items():
                    inherited = parent.mapping() | inherited
            else:
                own[key.text()] = replace(value, where=key.where)
        return inherited | own
