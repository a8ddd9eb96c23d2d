"""The store: the rows of any data, read once, divided into splits, and cached as Arrow.

Text, labelled rows, trees and minimal pairs all pass through it. It is memory-mapped, so opening it
again costs little more than checking the digests of its files.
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

MAX_STREAMED_ROWS = 100_000  # rows of text of a split on the Hub, unless `num_documents` says
# Of a stream of text that has no held-out splits, they come from so many first rows or bytes.
_FIRST_ROWS, _FIRST_BYTES = 10_000, 10_000_000
_BATCH_ROWS, _BATCH_BYTES = 1024, 500_000  # at most, of what is in memory at once
# An edit to any module that reads data gets a new cache.
_CODE = value_digest(
    code_digests(Path(__file__).parent, "*.py", "files/*.py", "text/*.py", "../reading.py")
)
# `key` is shared by a row's copies, and `hash` is of its exact text. `size` and `bytes` are their
# lengths. `split` is a place in ALL_SPLITS, and `in_place` the same if short copies are not moved.
_ENTRY = np.dtype(
    [(name, "u8") for name in ("key", "size", "hash", "bytes")]
    + [("file", "u4"), ("split", "u2"), ("in_place", "u2")]
)
_ORDER = ("train", HOLDOUT, *ALL_SPLITS[1:-1])  # in which splits are listed
_LEFT_OUT = len(ALL_SPLITS)

Row = TypeVar("Row", bound=tuple[Any, ...])
Example = TypeVar("Example")


class Purpose(Enum):
    """What the data is read for, which decides its splits."""

    TRAINING = "training"
    PRETRAINING = "pretraining"  # which needs no test split
    SCORING = "scoring"  # with no training, so data that has no splits is all test data
    HELD_OUT = "held out"  # the same, but of that data only what training would hold out


class RowReader(Protocol[Row]):
    """Reads the parts of a source as rows, which are named tuples of strings and integers."""

    @property
    def source(self) -> DataSource: ...

    @property
    def row_type(self) -> type[Row]: ...

    def read(self, parts: Sequence[Part], split: str) -> Iterator[tuple[int, Row]]:
        """Yield each row with the number of its part."""

    def text(self, row: Row) -> str:
        """Return what a model sees of a row. Rows with the same text are copies."""

    def is_running(self, parts: Sequence[Part]) -> bool:
        """Return whether the rows continue each other, so that only an end can be held out."""


def cached_build(kind: str, key: object, build: Callable[[Path], Json]) -> tuple[Path, Json]:
    """Return a folder of the cache and the values that `build` returned when it filled it.

    Arrays among the values are memory-mapped. Notes that `build` made are made again.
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
    """Some rows of a store, in any order. Only what is asked for is read into memory."""

    table: pa.Table
    row_type: type[Row]
    entries: NDArray[np.void]  # one for each row of the table
    numbers: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, which: int) -> Row: ...

    @overload
    def __getitem__(self, which: slice | NDArray[np.integer]) -> "Rows[Row]": ...

    def __getitem__(self, which: int | slice | NDArray[np.integer]) -> "Row | Rows[Row]":
        if isinstance(which, slice | np.ndarray):
            return replace(self, numbers=self.numbers[which])
        return next(iter(self[np.array([which])]))

    def __iter__(self) -> Iterator[Row]:
        for block in self.blocks():
            yield from map(self.row_type, *(column.to_pylist() for column in block.columns))

    def blocks(self) -> Iterator[pa.Table]:
        """Yield the rows as tables of bounded size. The first are small, in case few are read."""
        batches = self.table.to_batches()
        starts = np.cumsum([0, *map(len, batches)])
        done, size = 0, _BATCH_ROWS // 16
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
            done, size = done + len(numbers), min(2 * size, _BATCH_ROWS)

    def field(self, name: str) -> NDArray[np.uint64]:
        """Return one field of the rows' entries, such as `key` or `bytes`."""
        return np.asarray(self.entries[name][self.numbers])

    def sorted_by(self, *fields: str) -> "Rows[Row]":
        return self[np.lexsort([self.field(name) for name in reversed(fields)])]


class Store(Generic[Row]):
    """The rows of a source, by split. Its methods return views, which share its files.

    Args:
        reader: Reads the rows, if they are not cached.
        purpose: What they are for.
        streamed: How many training rows to keep of a Hub dataset, or None for all its rows.
        selection: Chooses the splits in place of `purpose`. It is called only if they are read.
        inspect: Returns more facts about the rows of each split. Those under `unlabelled` are the
            splits that cannot be scored.

    Attributes:
        rows: The rows of each split.
        unlabelled: Those of a test split that has no answers. It is not among `rows`.
        running: The splits that are running text.
        key: Differs between any two stores whose rows differ. A view has its store's.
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
        self.reader, self.source = reader, reader.source
        request = self.source.request()
        settings = {k: v for k, v in vars(reader).items() if isinstance(v, str | int)}
        streamed = streamed if self.source.hub else None
        asked = [type(reader).__name__, settings, request, purpose.value, streamed]
        asked += [bool(selection), bool(inspect)]

        def build(folder: Path) -> Json:
            require(
                self.source.version is not None,
                f"{self.source.name} is not a local path, and the Hub cannot be reached to stream "
                "it. Run this once with a network, or download its files and give those.",
            )
            chosen = selection() if selection else _selection(self.source, purpose)
            facts = _build(reader, chosen, purpose, streamed, inspect, folder)
            require(
                self.source.request() == request, f"{self.source.name} changed while it was read."
            )
            return facts

        last_version = cache_folder("versions") / value_digest(asked)[:32]
        version = self.source.version
        if version is None and last_version.is_file():
            version = last_version.read_text()
            add_note(
                f"The Hub cannot be reached, so this is the cached copy of {self.source.name}."
            )
        folder, self.facts = cached_build("rows", [asked, version], build)
        if version and not (last_version.is_file() and last_version.read_text() == version):
            write_text(last_version, version)
        self.key: object = folder.name
        self.running: list[str] = self.facts["running"]
        self._all = _open_rows(folder, reader.row_type, "r")
        self.rows = self._by_split("split")
        self.unlabelled = {split: self.rows.pop(split) for split in self.facts["unlabelled"]}
        self.choices: Json = {}  # what the identity says beside the digests

    def _by_split(self, field: str) -> dict[str, Rows[Row]]:
        """Training rows come in the order of a hash, so that any prefix is a fair sample."""
        places = self._all.entries[field]
        rows = {s: self._all[np.flatnonzero(places == ALL_SPLITS.index(s))] for s in _ORDER}
        if "train" not in self.running:
            rows["train"] = rows["train"].sorted_by(*(("key",) * (field == "split")), "hash")
        return {split: rows[split] for split in rows if len(rows[split])}

    def packed(self) -> Self:
        """Return the view for whole documents, in which a short line that recurs stays in place."""
        return self._with(self._by_split("in_place"))

    def first(self, split: str, count: int | None) -> Self:
        """Return a view with only the first `count` rows of `split`."""
        return self._with(self.rows | {split: self.rows[split][:count]})

    def at_most(self, count: int | None) -> Self:
        """Keep so many rows of each held-out split: a sample, or the start of running text."""
        limited = {
            split: rows[:count]
            if split in self.running
            else rows[splitting.sample_indices(rows.field("key"), count)]
            for split, rows in self.rows.items()
            if split != "train" and len(rows) > (count or len(rows))
        }
        return self._with(self.rows | limited) if limited else self

    def without_training(self) -> Self:
        """Return the held-out splits alone. The identity still describes all the data."""
        view = self._with({split: rows for split, rows in self.rows.items() if split != "train"})
        view.identity = self.identity
        return view

    def _with(self, rows: dict[str, Rows[Row]]) -> Self:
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
        """Digest the text of a split. The order of running text always counts."""
        hashes = self.rows[split].field("hash")
        if split in self.running:
            return hashlib.sha256(hashes.tobytes() + self.starts(split).tobytes()).hexdigest()
        return hashlib.sha256((np.sort(hashes) if in_any_order else hashes).tobytes()).hexdigest()

    def starts(self, split: str) -> NDArray[np.bool_]:
        """Return whether each row starts a document. Running text has one for each file."""
        files = self.rows[split].field("file").astype(np.int64)
        is_running = split in self.running
        return np.diff(files, prepend=-1) != 0 if is_running else np.ones(len(files), bool)

    def document_bytes(self, split: str) -> NDArray[np.uint64]:
        """Return the size of each document in UTF-8."""
        return np.add.reduceat(self.rows[split].field("bytes"), np.flatnonzero(self.starts(split)))

    def text_sizes(self) -> dict[str, str]:
        """Describe the size of each split, for `describe`."""
        sizes, unit = {}, self.source.options.sample_by or "document"
        for split, rows in self.rows.items():
            kind = "running text" if split in self.running else f"{len(rows):,} {unit}s"
            is_cut = self.source.hub and len(rows) == MAX_STREAMED_ROWS
            sizes[split] = (
                f"{'the first ' * bool(is_cut)}{kind}, {rows.field('bytes').sum():,} bytes"
            )
        return sizes

    def describe(self, sizes: Mapping[str, str]) -> None:
        """Note what was taken for each split in `sizes`, and what was left out."""
        add_note(
            describe_splits(self.source.name, self.facts["origins"], sizes, self.facts["left_out"])
        )
        if HOLDOUT in sizes:
            add_note(
                f"The validation split of {self.source.name} has the final score, since there is "
                "no test split to score. The holdout split chooses the weights in its place."
            )

    def stream(self) -> Iterator[Row]:
        """Yield all the training rows, with the rest of a Hub dataset's."""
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
    """The examples of each split, as a task takes them.

    Attributes:
        examples: Those that are trained on or scored, by split.
        identity: The data's name and digests, which depend on the examples and not on their files.
        source: Where they came from, or None if they were generated.
        store: The stored rows that they were made from, if there are any.
        key: If it is set, what is computed from the examples may be cached under it.
        unlabelled: The examples that are only predicted, by split.
    """

    examples: dict[str, Sequence[Example]]
    identity: Json
    source: DataSource | None = None
    store: Store[Any] | None = None
    key: object = None
    unlabelled: dict[str, Sequence[Example]] = field(default_factory=dict)

    @property
    def is_benchmark(self) -> bool:
        """Whether this is published or generated data, which is run as it is."""
        return self.source is None or self.source.is_benchmark

    def without_training(self) -> Self:
        """Return the held-out splits alone. The identity still describes all the data."""
        examples = {split: rows for split, rows in self.examples.items() if split != "train"}
        return replace(
            self, examples=examples, key=self.key and [self.key, "held out"], unlabelled={}
        )

    def cached(self, kind: str, key: object, build: Callable[[], Json]) -> Json:
        """Return what `build` computes from these examples, from the cache if they have a key."""
        return cached_build(kind, [self.key, key], lambda _: build())[1] if self.key else build()


def _selection(source: DataSource, purpose: Purpose) -> Selection:
    if purpose in (Purpose.SCORING, Purpose.HELD_OUT):
        return source.for_scoring(held_out=purpose is Purpose.HELD_OUT)
    return source.for_training(needs_test=purpose is Purpose.TRAINING)


def _open_rows(folder: Path, row_type: type[Row], mode: Any) -> Rows[Row]:
    table = pa.ipc.open_stream(pa.memory_map(str(folder / "rows.arrow"))).read_all()
    entries = np.memmap(folder / "entries", _ENTRY, mode) if len(table) else np.zeros(0, _ENTRY)
    return Rows(table, row_type, entries, np.arange(len(table)))


def _build(
    reader: RowReader[Row],
    selection: Selection,
    purpose: Purpose,
    streamed: int | None,
    inspect: Callable[[Mapping[str, Rows[Row]]], Json] | None,
    folder: Path,
) -> Json:
    """Write the rows into `folder`, give each its split, and return the facts about them."""
    spans, candidates = _write(reader, selection, streamed, folder)
    everything = _open_rows(folder, reader.row_type, "r+")
    rows = {split: everything[span] for split, span in spans.items()}
    facts: Json = {"unlabelled": []} | (inspect(rows) if inspect else {})
    selection = _usable(selection, purpose, rows, facts["unlabelled"], reader.source.name)
    for split in rows.keys() - selection.parts.keys():
        everything.entries[["split", "in_place"]][spans[split]] = _LEFT_OUT

    running = [split for split, parts in selection.parts.items() if reader.is_running(parts)]
    if selection.held_out:
        running += selection.held_out if "train" in running else ()
        entries = everything.entries[spans["train"]]
        entries["split"], entries["in_place"] = _held_out(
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


def _write(
    reader: RowReader[Row], selection: Selection, streamed: int | None, folder: Path
) -> tuple[dict[str, slice], int | None]:
    """Return where each split's rows were written, and how many first ones may be held out."""
    kinds = {str: pa.large_string(), int: pa.int32()}
    schema = pa.schema({n: kinds[kind] for n, kind in reader.row_type.__annotations__.items()})
    spans, start, candidates = {}, 0, None
    with (
        (folder / "rows.arrow").open("wb") as file,
        (folder / "entries").open("wb") as entries,
        pa.ipc.new_stream(file, schema) as table,
    ):

        def append(numbered: Iterable[tuple[int, Row]], place: int) -> int:
            count = 0
            for batch, described in _batches(reader, numbered, place):
                columns = zip(zip(*batch, strict=True), schema.types, strict=True)
                table.write_batch(
                    pa.record_batch([pa.array(*one) for one in columns], schema=schema)
                )
                entries.write(np.array(described, _ENTRY).tobytes())
                count += len(batch)
            return count

        for split, parts in selection.parts.items():
            numbered, place, count = reader.read(parts, split), ALL_SPLITS.index(split), 0
            most = streamed if split == "train" or streamed is None else MAX_STREAMED_ROWS
            if streamed is not None and split == "train" and selection.held_out:
                count = candidates = append(_start_of_stream(reader, numbered), place)
            count += append(islice(numbered, most and max(0, most - count)), place)
            if not count and (most != 0 or candidates == 0):
                raise TiltError(f"{reader.source.names(parts)} is empty: it holds no text.")
            spans[split] = slice(start, start + count)
            start += count
    return spans, candidates


def _batches(
    reader: RowReader[Row], numbered: Iterable[tuple[int, Row]], place: int
) -> Iterator[tuple[list[Row], list[tuple[int, ...]]]]:
    """Yield batches of rows, each with their entries."""
    rows: list[Row] = []
    entries: list[tuple[int, ...]] = []
    size = 0
    for file, row in numbered:
        text = reader.text(row)
        exact, normal = text.encode(), normalized_bytes(text)
        key = short_hash(normal)
        exact_hash = key if exact == normal else short_hash(exact)
        rows.append(row)
        entries.append((key, len(normal), exact_hash, len(exact), file, place, place))
        size += len(exact)
        if len(rows) == _BATCH_ROWS or size > _BATCH_BYTES:
            yield rows, entries
            rows, entries, size = [], [], 0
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


def _usable(
    selection: Selection,
    purpose: Purpose,
    rows: Mapping[str, Rows[Row]],
    unlabelled: list[str],
    name: str,
) -> Selection:
    """Return the selection once the rows are known. Test data never chooses the weights."""
    parts, trains = dict(selection.parts), "train" in selection.parts
    if trains and {"validation", "test"} <= rows.keys() - set(unlabelled):
        one, other = (np.unique(rows[split].field("key")) for split in ("validation", "test"))
        if np.array_equal(one, other):
            add_note("The validation split is a copy of the test split, so it is left out.")
            del parts["validation"]
    for split in unlabelled:
        require(split != "train", f"The training split of {name} has no labels.")
        if not (split == "test" and purpose is Purpose.TRAINING):
            add_note(f"The {split} split has no labels, so it is left out.")
            del parts[split]
    require(parts, f"{name} has no labels to score against.")
    if not trains or (parts == selection.parts and not unlabelled):
        return replace(selection, parts=parts)
    lacks_test = purpose is Purpose.TRAINING and "test" not in parts.keys() - set(unlabelled)
    missing = ("validation",) * ("validation" not in parts) + (HOLDOUT,) * lacks_test
    return Selection(parts, missing)


def _held_out(
    reader: RowReader[Row],
    rows: Rows[Row],
    held_out: tuple[str, ...],
    is_running: bool,
    candidates: int | None,
) -> tuple[splitting.SplitIndices, splitting.SplitIndices]:
    """Return the fields `split` and `in_place` of the rows from which `held_out` is taken.

    Of a stream, only the first `candidates` rows and their copies are ever held out.
    """
    name = reader.source.name
    keys, files, sizes = map(rows.field, ("key", "file", "size"))
    if is_running:
        places = splitting.hold_out_by_position(keys, files, sizes, name, held_out)
        return places, splitting.with_short_copies_in_place(places, keys, files, sizes)
    bags = splitting.bag_hashes(map(reader.text, rows[:candidates]))
    chosen = splitting.hold_out_by_hash(keys[:candidates], bags, sizes[:candidates], name, held_out)
    places = np.zeros(len(rows), np.int64)
    for place in map(ALL_SPLITS.index, held_out):
        places[np.isin(keys, keys[:candidates][chosen == place])] = place
    return places, places
