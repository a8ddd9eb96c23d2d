"""This module splits the rows of a user's data, and caches them on disk in the Arrow format.

Text, labelled rows, trees and minimal pairs are all cached in this way, by the class `Store`. The
cache is memory-mapped, so opening it again costs little more than checking the digests of the
user's files.
"""

import copy
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar, overload

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tilt_hf.data.files import splitting
from tilt_hf.data.files.layout import ALL_SPLITS
from tilt_hf.data.files.resolve import DataSource, Selection, describe_splits
from tilt_hf.data.files.tables import Part
from tilt_hf.errors import TiltError, add_note, collecting_notes, require
from tilt_hf.reading import normalized_bytes, short_hash
from tilt_hf.storage import (
    Json,
    cache_folder,
    cached_folder,
    code_digests,
    value_digest,
    write_json,
    write_text,
)
from tilt_hf.tokens import HOLDOUT

# At most this many rows of text are read from each split on the Hub, unless `num_documents` is set.
MAX_STREAMED_ROWS = 100_000
# If a stream of text has no held-out splits, they are taken from this much of its start.
_FIRST_ROWS = 10_000
_FIRST_BYTES = 10_000_000
# At most this much is held in memory at once.
_BATCH_ROWS = 1024
_BATCH_BYTES = 500_000
# This digest is part of every cache key, so editing a module that reads data invalidates the cache.
_CODE = value_digest(
    code_digests(Path(__file__).parent, "*.py", "files/*.py", "text/*.py", "../reading.py")
)
# Each row has an entry with these fields:
#   key, size: the hash and the bytes of its normalized text, which its copies share
#   hash, bytes: the hash and the bytes of its exact text
#   file: the index of the file or table that it came from
#   split: its split, as an index into ALL_SPLITS
#   in_place: its split if short repeated lines stay in their context (see `Store.packed`)
_ENTRY = np.dtype(
    [(name, "u8") for name in ("key", "size", "hash", "bytes")]
    + [("file", "u4"), ("split", "u2"), ("in_place", "u2")]
)
_ORDER = ("train", HOLDOUT, *ALL_SPLITS[1:-1])  # the order in which splits are listed
_LEFT_OUT = len(ALL_SPLITS)

Row = TypeVar("Row", bound=tuple[Any, ...])
Example = TypeVar("Example")


class Purpose(Enum):
    """What data is read for, such as training or scoring. This decides how it is split."""

    TRAINING = "training"
    PRETRAINING = "pretraining"  # This needs no test split.
    SCORING = "scoring"  # Nothing trains, so data that has no splits is all test data.
    HELD_OUT = "held out"  # Nothing trains, but only what training would hold out is scored.


class RowReader(Protocol[Row]):
    """A reader that turns files or tables into rows: named tuples of strings and integers."""

    @property
    def source(self) -> DataSource: ...

    @property
    def row_type(self) -> type[Row]: ...

    def read(self, parts: Sequence[Part], split: str) -> Iterator[tuple[int, Row]]:
        """Yield each row, with the index in `parts` of its file or table."""

    def text(self, row: Row) -> str:
        """Return the text that a model sees of a row. Rows with the same text count as copies."""

    def is_running(self, parts: Sequence[Part]) -> bool:
        """Return whether the rows form one continuous text, of which only the end is held out."""


def cached_build(kind: str, key: object, build: Callable[[Path], Json]) -> tuple[Path, Json]:
    """Call `build` once for `key`, and return its cache folder and the values that it returned.

    Arrays among the values are memory-mapped. Any messages that `build` gave the user are cached
    too, and shown again on each call.
    """

    def fill(folder: Path) -> None:
        with collecting_notes() as notes:
            values = build(folder)
        for name in [name for name in values if isinstance(values[name], np.ndarray)]:
            np.save(folder / f"{name}.npy", values.pop(name))
        write_json(folder / "values.json", [values, notes])

    folder = cached_folder(kind, [_CODE, key], fill)
    values, notes = json.loads((folder / "values.json").read_bytes())
    for message in notes:
        add_note(message)
    return folder, values | {path.stem: np.load(path, "r") for path in folder.glob("*.npy")}


@dataclass(frozen=True)
class Rows(Sequence[Row]):
    """A sequence of rows that are cached on disk, and read into memory only as they are used.

    Attributes:
        table: All the cached rows, of every split.
        row_type: The named tuple that each row is returned as.
        entries: The hashes, sizes and split of each row of `table`.
        numbers: The indices in `table` of this sequence's rows, in order.
    """

    table: pa.Table
    row_type: type[Row]
    entries: NDArray[np.void]
    numbers: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, index_or_indices: int) -> Row: ...

    @overload
    def __getitem__(self, index_or_indices: slice | NDArray[np.integer]) -> "Rows[Row]": ...

    def __getitem__(self, index_or_indices: int | slice | NDArray[np.integer]) -> "Row | Rows[Row]":
        if isinstance(index_or_indices, slice | np.ndarray):
            return replace(self, numbers=self.numbers[index_or_indices])
        return next(iter(self[np.array([index_or_indices])]))

    def __iter__(self) -> Iterator[Row]:
        for block in self.blocks():
            yield from map(self.row_type, *(column.to_pylist() for column in block.columns))

    def blocks(self) -> Iterator[pa.Table]:
        """Yield the rows as Arrow tables of bounded size.

        The first tables are small, because many callers read only a few rows.
        """
        batches = self.table.to_batches()
        starts = np.cumsum([0, *map(len, batches)])
        done = 0
        size = _BATCH_ROWS // 16
        while done < len(self):
            numbers = self.numbers[done : done + size]
            fitting = np.searchsorted(self.entries["bytes"][numbers].cumsum(), _BATCH_BYTES)
            numbers = numbers[: fitting + 1]
            # Taking from the whole table would first copy all its batches into one.
            order = np.argsort(numbers)
            bounds = np.searchsorted(numbers[order], starts)
            parts = [
                batches[index].take(
                    numbers[order[bounds[index] : bounds[index + 1]]] - starts[index]
                )
                for index in np.flatnonzero(np.diff(bounds))
            ]
            yield pa.Table.from_batches(parts).take(np.argsort(order))
            done = done + len(numbers)
            size = min(2 * size, _BATCH_ROWS)

    def field(self, name: str) -> NDArray[np.uint64]:
        """Return one item of metadata for each row, such as its hash (`key`) or size (`bytes`)."""
        return np.asarray(self.entries[name][self.numbers])

    def sorted_by(self, *fields: str) -> "Rows[Row]":
        return self[np.lexsort([self.field(name) for name in reversed(fields)])]


class Store(Generic[Row]):
    """The rows of a user's data by split, read once and then served from the cache.

    Methods such as `first` return views, which share the store's files.

    Args:
        reader: The reader that is used if the rows are not cached yet.
        purpose: What the rows are read for, which decides the splits.
        streamed: How many training rows of a Hub dataset to keep, or None for all of them.
        selection: A function that chooses the splits in place of `purpose`. It is called only if
            the rows are not cached.
        inspect: A function that computes facts about the rows of each split, which are cached in
            `facts`. Its entry `unlabelled` lists the splits that cannot be scored.

    Attributes:
        rows: The rows of each split.
        unlabelled: The rows of a test split that has no labels. That split is not in `rows`.
        running: The names of the splits that are one continuous text, and not separate documents.
        key: A cache key that differs whenever the rows differ. A view has the key of its store.
    """

    def __init__(
        self,
        reader: RowReader[Row],
        purpose: Purpose = Purpose.TRAINING,
        streamed: int | None = MAX_STREAMED_ROWS,
        *,
        selection: Callable[[], Selection] | None = None,
        inspect: Callable[[Mapping[str, Rows[Row]]], Json] | None = None,
    ) -> None:
        self.reader = reader
        self.source = reader.source
        request = self.source.request()
        settings = {k: v for k, v in vars(reader).items() if isinstance(v, str | int)}
        streamed = streamed if self.source.hub else None
        cache_key = [type(reader).__name__, settings, request, purpose.value, streamed]
        cache_key += [bool(selection), bool(inspect)]

        def build(folder: Path) -> Json:
            require(
                self.source.version is not None,
                f"{self.source.name} is not a local path, and the Hub cannot be reached to stream "
                "it. Run this command once with a network, or download the dataset's files and "
                "give their folder.",
            )
            selected = selection() if selection else _select_splits(self.source, purpose)
            facts = _build_store(reader, selected, purpose, streamed, inspect, folder)
            require(
                self.source.request() == request,
                f"{self.source.name} changed while it was read. Run the command again once "
                "nothing is writing to it.",
            )
            return facts

        last_version = cache_folder("versions") / value_digest(cache_key)[:32]
        version = self.source.version
        if version is None and last_version.is_file():
            version = last_version.read_text()
            add_note(
                f"The Hub cannot be reached, so this is the cached copy of {self.source.name}."
            )
        folder, self.facts = cached_build("rows", [cache_key, version], build)
        if version and not (last_version.is_file() and last_version.read_text() == version):
            write_text(last_version, version)
        self.key: object = folder.name
        self.running: list[str] = self.facts["running"]
        self._all = _open_rows(folder, reader.row_type, "r")
        self.rows = self._by_split("split")
        self.unlabelled = {split: self.rows.pop(split) for split in self.facts["unlabelled"]}
        self.choices: Json = {}  # reading choices that `identity` records

    def _by_split(self, field: str) -> dict[str, Rows[Row]]:
        """Group the rows by split. Training rows are sorted by hash, so any prefix is a sample."""
        split_indices = self._all.entries[field]
        rows = {s: self._all[np.flatnonzero(split_indices == ALL_SPLITS.index(s))] for s in _ORDER}
        if "train" not in self.running:
            sort_fields = ("key", "hash") if field == "split" else ("hash",)
            rows["train"] = rows["train"].sorted_by(*sort_fields)
        return {split: rows[split] for split in rows if len(rows[split])}

    def packed(self) -> Self:
        """Return a view of the splits for training on whole documents.

        In continuous text, a repeated line normally moves to the split of its first occurrence, so
        that it cannot leak from training to test. In this view a short one, such as a recurring
        heading, stays with the text around it.
        """
        return self._view(self._by_split("in_place"))

    def first(self, split: str, count: int | None) -> Self:
        """Return a view with only the first `count` rows of `split`."""
        return self._view(self.rows | {split: self.rows[split][:count]})

    def at_most(self, count: int | None) -> Self:
        """Return a view with at most `count` rows in each split other than the training split.

        It keeps the start of a continuous text, and a fixed sample of separate documents or
        examples.
        """
        limited = {
            split: rows[:count]
            if split in self.running
            else rows[splitting.sample_indices(rows.field("key"), count)]
            for split, rows in self.rows.items()
            if split != "train" and len(rows) > (count or len(rows))
        }
        return self._view(self.rows | limited) if limited else self

    def without_training(self) -> Self:
        """Return a view without the training rows. Its `identity` still has every digest."""
        view = self._view({split: rows for split, rows in self.rows.items() if split != "train"})
        view.identity = self.identity
        return view

    def _view(self, rows: dict[str, Rows[Row]]) -> Self:
        view = copy.copy(self)
        view.rows = rows
        vars(view).pop("identity", None)
        return view

    @cached_property
    def identity(self) -> Json:
        """The data's name, and the digest and size of each split's text."""
        return {
            "name": self.source.name,
            "sha256": {split: self.digest(split) for split in self.rows},
            "examples": {split: len(rows) for split, rows in self.rows.items()},
            **self.choices,
        }

    def digest(self, split: str, *, in_any_order: bool = False) -> str:
        """Return a digest of a split's text.

        With `in_any_order`, the order of the rows is ignored, unless they form one continuous text.
        """
        hashes = self.rows[split].field("hash")
        if split in self.running:
            return hashlib.sha256(hashes.tobytes() + self.starts(split).tobytes()).hexdigest()
        return hashlib.sha256((np.sort(hashes) if in_any_order else hashes).tobytes()).hexdigest()

    def starts(self, split: str) -> NDArray[np.bool_]:
        """Return whether each row starts a document. In continuous text, a file is a document."""
        files = self.rows[split].field("file").astype(np.int64)
        is_running = split in self.running
        return np.diff(files, prepend=-1) != 0 if is_running else np.ones(len(files), bool)

    def document_bytes(self, split: str) -> NDArray[np.uint64]:
        """Return the size of each document of a split, in bytes of UTF-8."""
        return np.add.reduceat(self.rows[split].field("bytes"), np.flatnonzero(self.starts(split)))

    def text_sizes(self) -> dict[str, str]:
        """Describe the size of each split for a message, as in "40 documents, 9,000 bytes"."""
        sizes = {}
        unit = self.source.options.sample_by or "document"
        for split, rows in self.rows.items():
            kind = "running text" if split in self.running else f"{len(rows):,} {unit}s"
            is_cut = self.source.hub and len(rows) == MAX_STREAMED_ROWS
            sizes[split] = (
                f"{'the first ' * bool(is_cut)}{kind}, {rows.field('bytes').sum():,} bytes"
            )
        return sizes

    def describe(self, sizes: Mapping[str, str]) -> None:
        """Tell the user where each split in `sizes` came from, and which files were left out."""
        add_note(
            describe_splits(self.source.name, self.facts["origins"], sizes, self.facts["left_out"])
        )
        if HOLDOUT in sizes:
            add_note(
                f"{self.source.name} has no labelled test split, so the final score is measured "
                "on its validation split. The best checkpoint is chosen on a split called "
                "holdout, which is taken from the training data."
            )

    def stream(self) -> Iterator[Row]:
        """Yield the cached training rows, and then stream any further ones from the Hub."""
        yield from self.rows.get("train", ())
        if self.source.hub:
            entries = self._all.entries
            held_out = set(entries["key"][entries["split"] > 0].tolist())
            parts = self.source.for_training(needs_test=False).parts["train"]
            for _, row in islice(self.reader.read(parts, "train"), self.facts["streamed"], None):
                if short_hash(normalized_bytes(self.reader.text(row))) not in held_out:
                    yield row


@dataclass
class Splits(Generic[Example]):
    """The examples of each split, in the form that a task takes.

    Attributes:
        examples: The examples that are trained on or scored, by split.
        identity: The data's name and digests. They depend on the examples, and not on the format of
            the files.
        source: Where the examples came from, or None if they were generated.
        store: The stored rows that the examples were made from, if there are any.
        key: A key under which values that are computed from the examples may be cached, or None.
        unlabelled: The examples that have no labels and are only predicted, by split.
    """

    examples: dict[str, Sequence[Example]]
    identity: Json
    source: DataSource | None = None
    store: Store[Any] | None = None
    key: object = None
    unlabelled: dict[str, Sequence[Example]] = field(default_factory=dict)

    @property
    def is_benchmark(self) -> bool:
        """Whether the data is published or generated, and so skips the checks of a user's data."""
        return self.source is None or self.source.is_benchmark

    def without_training(self) -> Self:
        """Return a copy without the training rows. Its `identity` still has every digest."""
        examples = {split: rows for split, rows in self.examples.items() if split != "train"}
        return replace(
            self, examples=examples, key=self.key and [self.key, "held out"], unlabelled={}
        )

    def cached(self, kind: str, key: object, build: Callable[[], Json]) -> Json:
        """Return the result of `build`, which is cached if these examples have a `key`."""
        return cached_build(kind, [self.key, key], lambda _: build())[1] if self.key else build()


def _select_splits(source: DataSource, purpose: Purpose) -> Selection:
    if purpose in (Purpose.SCORING, Purpose.HELD_OUT):
        return source.for_scoring(held_out=purpose is Purpose.HELD_OUT)
    return source.for_training(needs_test=purpose is Purpose.TRAINING)


def _open_rows(folder: Path, row_type: type[Row], mode: Any) -> Rows[Row]:
    table = pa.ipc.open_stream(pa.memory_map(str(folder / "rows.arrow"))).read_all()
    entries = np.memmap(folder / "entries", _ENTRY, mode) if len(table) else np.zeros(0, _ENTRY)
    return Rows(table, row_type, entries, np.arange(len(table)))


def _build_store(
    reader: RowReader[Row],
    selection: Selection,
    purpose: Purpose,
    streamed: int | None,
    inspect: Callable[[Mapping[str, Rows[Row]]], Json] | None,
    folder: Path,
) -> Json:
    """Write the rows into the cache folder `folder`, and assign each to a split.

    The result is a dict of facts about the splits, such as where each came from.
    """
    spans, candidates = _write_rows(reader, selection, streamed, folder)
    everything = _open_rows(folder, reader.row_type, "r+")
    rows = {split: everything[span] for split, span in spans.items()}
    facts: Json = {"unlabelled": []} | (inspect(rows) if inspect else {})
    selection = _revise_selection(selection, purpose, rows, facts["unlabelled"], reader.source.name)
    for split in rows.keys() - selection.parts.keys():
        everything.entries[["split", "in_place"]][spans[split]] = _LEFT_OUT

    running = [split for split, parts in selection.parts.items() if reader.is_running(parts)]
    if selection.held_out:
        running += selection.held_out if "train" in running else ()
        entries = everything.entries[spans["train"]]
        entries["split"], entries["in_place"] = _hold_out(
            reader, rows["train"], selection.held_out, "train" in running, candidates
        )
    return facts | {
        "unlabelled": [split for split in facts["unlabelled"] if split in selection.parts],
        "held_out": selection.held_out,
        "running": running,
        "streamed": len(rows.get("train", ())),
        "origins": reader.source.origins(selection, "train" in running),
        "left_out": reader.source.left_out(selection),
    }


def _write_rows(
    reader: RowReader[Row], selection: Selection, streamed: int | None, folder: Path
) -> tuple[dict[str, slice], int | None]:
    """Write the rows of each split into `folder`.

    Returns:
        The range of rows that each split occupies. For a stream that has no held-out splits, also
        the number of first rows from which they may be taken, and otherwise None.
    """
    arrow_types = {str: pa.large_string(), int: pa.int32()}
    schema = pa.schema(
        {n: arrow_types[kind] for n, kind in reader.row_type.__annotations__.items()}
    )
    spans = {}
    start = 0
    candidates = None
    with (
        (folder / "rows.arrow").open("wb") as file,
        (folder / "entries").open("wb") as entries,
        pa.ipc.new_stream(file, schema) as table,
    ):

        def append(numbered: Iterable[tuple[int, Row]], split_index: int) -> int:
            count = 0
            for batch, batch_entries in _batches(reader, numbered, split_index):
                columns = zip(zip(*batch, strict=True), schema.types, strict=True)
                table.write_batch(
                    pa.record_batch(
                        [pa.array(*column_and_type) for column_and_type in columns], schema=schema
                    )
                )
                entries.write(np.array(batch_entries, _ENTRY).tobytes())
                count += len(batch)
            return count

        for split, parts in selection.parts.items():
            numbered = reader.read(parts, split)
            split_index = ALL_SPLITS.index(split)
            count = 0
            max_rows = streamed if split == "train" or streamed is None else MAX_STREAMED_ROWS
            if streamed is not None and split == "train" and selection.held_out:
                count = candidates = append(_start_of_stream(reader, numbered), split_index)
            count += append(islice(numbered, max_rows and max(0, max_rows - count)), split_index)
            if not count and (max_rows != 0 or candidates == 0):
                raise TiltError(f"{reader.source.names(parts)} is empty: it holds no text.")
            spans[split] = slice(start, start + count)
            start += count
    return spans, candidates


def _batches(
    reader: RowReader[Row], numbered: Iterable[tuple[int, Row]], split_index: int
) -> Iterator[tuple[list[Row], list[tuple[int, ...]]]]:
    """Yield batches of rows, with the hashes, sizes, file and split of each row."""
    rows: list[Row] = []
    entries: list[tuple[int, ...]] = []
    size = 0
    for file, row in numbered:
        text = reader.text(row)
        exact = text.encode()
        normal = normalized_bytes(text)
        key = short_hash(normal)
        exact_hash = key if exact == normal else short_hash(exact)
        rows.append(row)
        entries.append((key, len(normal), exact_hash, len(exact), file, split_index, split_index))
        size += len(exact)
        if len(rows) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield rows, entries
            rows = []
            entries = []
            size = 0
    if rows:
        yield rows, entries


def _start_of_stream(
    reader: RowReader[Row], numbered: Iterator[tuple[int, Row]]
) -> Iterator[tuple[int, Row]]:
    size = 0
    for file, row in islice(numbered, _FIRST_ROWS):
        yield file, row
        if (size := size + len(reader.text(row))) > _FIRST_BYTES:
            return


def _revise_selection(
    selection: Selection,
    purpose: Purpose,
    rows: Mapping[str, Rows[Row]],
    unlabelled: list[str],
    name: str,
) -> Selection:
    """Drop the splits that turn out to be unusable once their rows have been read.

    A validation split that copies the test split is dropped, so that the best checkpoint is never
    chosen on test data. A split without labels is dropped too, unless it is a test split whose
    labels are to be predicted.
    """
    parts = dict(selection.parts)
    trains = "train" in selection.parts
    if trains and {"validation", "test"} <= rows.keys() - set(unlabelled):
        validation_keys, test_keys = (
            np.unique(rows[split].field("key")) for split in ("validation", "test")
        )
        if np.array_equal(validation_keys, test_keys):
            add_note("The validation split is a copy of the test split, so it is left out.")
            del parts["validation"]
    for split in unlabelled:
        require(
            split != "train",
            f"The training split of {name} has no labels. Name the column that holds them with "
            "--label_column.",
        )
        if not (split == "test" and purpose is Purpose.TRAINING):
            add_note(f"The {split} split has no labels, so it is left out.")
            del parts[split]
    require(
        parts,
        f"{name} has no labels to score against. Name the column that holds them with "
        "--label_column, or give a split that has labels.",
    )
    if not trains or (parts == selection.parts and not unlabelled):
        return replace(selection, parts=parts)
    lacks_test = purpose is Purpose.TRAINING and "test" not in parts.keys() - set(unlabelled)
    missing: tuple[str, ...] = () if "validation" in parts else ("validation",)
    if lacks_test:
        missing += (HOLDOUT,)
    return Selection(parts, missing)


def _hold_out(
    reader: RowReader[Row],
    rows: Rows[Row],
    held_out: tuple[str, ...],
    is_running: bool,
    candidates: int | None,
) -> tuple[splitting.SplitIndices, splitting.SplitIndices]:
    """Make the splits in `held_out`, such as `validation`, by taking rows from the training data.

    From a stream, only the first `candidates` rows and their copies can be held out.

    Returns:
        Each row's split, and its split if short repeated lines stay with the text around them.
    """
    name = reader.source.name
    keys, files, sizes = map(rows.field, ("key", "file", "size"))
    if is_running:
        split_indices = splitting.hold_out_by_position(keys, files, sizes, name, held_out)
        return split_indices, splitting.with_short_copies_in_place(
            split_indices, keys, files, sizes
        )
    bags = splitting.bag_hashes(map(reader.text, rows[:candidates]))
    chosen = splitting.hold_out_by_hash(keys[:candidates], bags, sizes[:candidates], name, held_out)
    split_indices = np.zeros(len(rows), np.int64)
    for split_index in map(ALL_SPLITS.index, held_out):
        split_indices[np.isin(keys, keys[:candidates][chosen == split_index])] = split_index
    return split_indices, split_indices
