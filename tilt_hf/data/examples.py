"""This module reads data that consists of separate examples, such as table rows and trees."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.files.resolve import DataSource
from tilt_hf.data.files.tables import Part, column_names, table_rows
from tilt_hf.data.files.treebank import Tree, parse_sentence, trees_of
from tilt_hf.data.store import Example, Purpose, Row, Rows, Splits, Store
from tilt_hf.errors import require
from tilt_hf.reading import digest_texts
from tilt_hf.storage import Json


@dataclass(frozen=True)
class ExampleReader(ABC, Generic[Row]):
    """A base class for readers of data in which each row is a separate example."""

    source: DataSource
    row_type: ClassVar[Any]

    @abstractmethod
    def read_part(self, part: Part, split: str) -> Iterable[Row]:
        """Yield the rows of one file or table."""

    @abstractmethod
    def text(self, row: Row) -> str:
        """Return the text that a model sees of a row."""

    def read(self, parts: Sequence[Part], split: str = "") -> Iterator[tuple[int, Row]]:
        for number, part in enumerate(parts):
            row = None
            for row in self.read_part(part, split):
                yield number, row
            require(row is not None, f"{part} is empty: it holds no examples.")

    def is_running(self, parts: Sequence[Part]) -> bool:
        return False


def data_identity(
    name: str, examples: Mapping[str, Sequence[Example]], content: Callable[[Example], str]
) -> Json:
    """Return a dict that identifies a dataset: its name, and each split's digest and size."""
    return {
        "name": name,
        "sha256": {split: digest_texts(map(content, rows)) for split, rows in examples.items()},
        "examples": {split: len(rows) for split, rows in examples.items()},
    }


def in_fixed_order(store: Store[Row], content: Callable[[Row], str]) -> dict[str, Rows[Row]]:
    """Return each split's rows in an order that does not depend on the training file's order.

    Training rows, and rows that were held out from them, are sorted by hash. A published benchmark
    keeps its order, and so does a user's validation or test file.
    """
    ordered = {}
    for split, rows in store.rows.items():
        rows = rows[np.argsort(rows.numbers)]
        is_from_training = split == "train" or split in store.facts["held_out"]
        if is_from_training and not store.source.is_benchmark:
            rows = rows[np.lexsort([_ranks_among_copies(rows, content), rows.field("key")])]
        ordered[split] = rows
    return ordered


def _ranks_among_copies(rows: Rows[Row], content: Callable[[Row], str]) -> NDArray[np.int64]:
    _, copy_of, counts = np.unique(rows.field("key"), return_inverse=True, return_counts=True)
    copies = np.flatnonzero(counts[copy_of] > 1)
    ranks = np.zeros(len(rows), np.int64)
    contents = list(map(content, rows[copies]))
    ranks[copies[sorted(range(len(copies)), key=contents.__getitem__)]] = range(len(copies))
    return ranks


def example_counts(examples: Mapping[str, Sequence[object]]) -> dict[str, str]:
    """Describe the size of each split for a message, as in "40 examples"."""
    return {split: f"{len(rows):,} examples" for split, rows in examples.items()}


class Serialized(NamedTuple):
    """An example as it is cached: the text that a model sees, and the whole example as JSON."""

    text: str
    json: str


def _load_serialized_splits(
    reader: ExampleReader[Serialized],
    purpose: Purpose,
    restore: Callable[[Any], Example],
    content: Callable[[Example], str],
) -> Splits[Example]:
    def example(row: Serialized) -> Example:
        return restore(json.loads(row.json))

    store = Store(reader, purpose, None)
    ordered = in_fixed_order(store, lambda row: content(example(row)))
    examples: dict[str, Sequence[Example]] = {
        split: list(map(example, rows)) for split, rows in ordered.items()
    }
    store.describe(example_counts(examples))
    identity = data_identity(store.source.name, examples, content)
    return Splits(examples, identity, store.source, store)


@dataclass(frozen=True)
class TreeReader(ExampleReader[Serialized]):
    """A reader of treebanks. If `annotated` is true, each sentence must have a complete tree."""

    annotated: bool = True
    row_type = Serialized

    def read_part(self, part: Part, split: str) -> Iterator[Serialized]:
        for tree in trees_of(part, self.source.options, annotated=self.annotated):
            yield Serialized(tree.text(), json.dumps(tree.lines))

    def text(self, row: Serialized) -> str:
        return row.text


def tree_splits(source: DataSource, purpose: Purpose, *, annotated: bool = True) -> Splits[Tree]:
    """Read and split a treebank."""
    content = Tree.content if annotated else Tree.text
    return _load_serialized_splits(TreeReader(source, annotated), purpose, parse_sentence, content)


@dataclass(frozen=True)
class WholeRowReader(ExampleReader[Serialized]):
    """A reader that keeps every column of a table, for a task that the user has defined."""

    row_type = Serialized

    def read_part(self, part: Part, split: str) -> Iterator[Serialized]:
        options = self.source.options
        names = column_names(part, options)
        for _, cells in table_rows(part, names, options):
            row = dict(zip(names, cells, strict=True))
            yield Serialized(row_text(row, options.text_column), json.dumps(row, default=str))

    def text(self, row: Serialized) -> str:
        return row.text


def row_splits(source: DataSource, purpose: Purpose) -> Splits[Json]:
    """Read and split a table, keeping all of its columns."""
    return _load_serialized_splits(WholeRowReader(source), purpose, dict, row_content)


def row_content(row: Json) -> str:
    """Return a whole row as one string, from which its split's digest is computed."""
    return json.dumps(row, sort_keys=True, ensure_ascii=False, default=str)


def row_text(row: Json, column: str) -> str:
    """Return the text by which duplicate rows are found: `column`, or else the whole row."""
    return str(row[column]) if column in row else row_content(row)
