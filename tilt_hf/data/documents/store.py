"""The text of a dataset, divided into splits and kept on disk. Every reader of text starts here."""

import copy
import hashlib
import json
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.documents.reading import Text
from tilt_hf.data.files.layout import ALL_SPLITS
from tilt_hf.data.files.prose import Passage
from tilt_hf.data.files.resolve import Selection
from tilt_hf.data.files.splitting import KEYS, by_hash, by_position, keys_of, sample, text_hash
from tilt_hf.data.overlap import SHORTEST_RUN, Fingerprints, fingerprints
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import collecting_notes, note
from tilt_hf.storage import Json, cached_folder, code_digests, write_json
from tilt_hf.tokens import SPLITS

TRAINING, PRETRAINING, SCORING, HELD_OUT = "training", "pretraining", "scoring", "held out"
STREAMED = 100_000  # rows of a split on the Hub, unless `num_documents` says
# Of a stream that has no held-out splits, they come from so many of its first rows or bytes.
_FIRST_ROWS, _FIRST_BYTES = 10_000, 10_000_000
CODE = code_digests(
    Path(__file__).parents[1],
    "documents/*.py",
    "files/*.py",
    "overlap.py",
    "../reading.py",
)
# `split` is the row's place in ALL_SPLITS, and `in_place` the same if short copies are not moved.
_FIELDS = ("hash", "place", "bytes", "file", "split", "in_place")
ENTRY = np.dtype([*KEYS, *((name, "u8") for name in _FIELDS)])
_WRITTEN = 1000  # entries at once


@dataclass(frozen=True)
class Rows:
    """Some entries of the index. Only the field that is asked for is read into memory."""

    index: NDArray[np.void]
    numbers: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, field: str) -> NDArray[np.uint64]:
        return np.asarray(self.index[field][self.numbers])

    def take(self, which: slice | NDArray[np.integer]) -> "Rows":
        return Rows(self.index, self.numbers[which])

    def sorted_by(self, *fields: str) -> "Rows":
        return self.take(np.lexsort([self[field] for field in reversed(fields)]))


def _append(
    passages: Iterable[tuple[int, Passage]], split: int, text: IO[bytes], index: IO[bytes]
) -> int:
    """Write passages, each with the number of its file, and return how many there were."""
    passages, count = iter(passages), 0
    while True:
        entries = array("Q")
        for number, passage in islice(passages, _WRITTEN):
            data = passage.text.encode()
            entries.extend(keys_of(passage.text))
            entries.extend((text_hash(data), text.tell(), len(data), number, split, split))
            text.write(json.dumps(passage, ensure_ascii=False).encode() + b"\n")
        if not entries:
            return count
        count += index.write(entries.tobytes()) // ENTRY.itemsize


class Documents:
    """A row is a document or, in running text, a line or a paragraph of one."""

    def __init__(self, text: Text, purpose: str = TRAINING, streamed: int = STREAMED) -> None:
        """`streamed` is how many training rows to keep of a Hub dataset."""
        dataset = text.dataset
        version, request = dataset.version(), text.request()
        if version is None:
            raise TiltError(
                f"{dataset.name} is not a local path, and the Hub cannot be reached to stream it. "
                "Download its text, and give that file."
            )

        def build(folder: Path) -> None:
            _write(text, purpose, streamed, folder)
            require(text.request() == request, f"{dataset.name} changed while it was read.")

        key = [CODE, request, version, purpose, dataset.hub and streamed]
        self.text, self.folder = text, cached_folder("documents", key, build)
        facts = json.loads((self.folder / "facts.json").read_bytes())
        self.running: list[str] = facts["running"]  # the splits that are running text
        self.streamed: int = facts["streamed"]  # the training rows that were taken from a stream
        self.index = np.memmap(self.folder / "index", ENTRY, "r")
        self.rows = self._by_split("split")
        for said in facts["notes"]:
            note(said)

    def _by_split(self, field: str) -> dict[str, Rows]:
        """Training documents come in the order of a hash, so any prefix is a fair sample."""
        found = {
            split: Rows(self.index, np.flatnonzero(self.index[field] == place))
            for place, split in enumerate(ALL_SPLITS)
        }
        if "train" not in self.running:
            found["train"] = found["train"].sorted_by("key", "hash")
        return {split: rows for split, rows in found.items() if len(rows)}

    def packed(self) -> "Documents":
        """For a model that reads documents whole: a short line that recurs stays where it is."""
        rows = self._by_split("in_place")
        if "train" in rows and "train" not in self.running:
            rows["train"] = rows["train"].sorted_by("hash", "place")
        return self._with(rows)

    def first(self, split: str, count: int | None) -> "Documents":
        return self._with(self.rows | {split: self.rows[split].take(slice(count))})

    def shuffled(self, split: str) -> "Documents":
        """In an order that sorting the rows, or the words of each, does not change."""
        return self._with(self.rows | {split: self.rows[split].sorted_by("bag", "key")})

    def at_most(self, count: int | None) -> "Documents":
        """With so many rows of each held-out split: a sample, or the start of running text."""
        if all(len(rows) <= (count or len(rows)) for s, rows in self.rows.items() if s != "train"):
            return self
        found = dict(self.rows)
        for split, rows in self.rows.items():
            if split != "train":
                is_prefix = split in self.running
                found[split] = rows.take(slice(count) if is_prefix else sample(rows["key"], count))
        return self._with(found)

    def _with(self, rows: dict[str, Rows]) -> "Documents":
        view = copy.copy(self)
        view.rows = rows
        vars(view).pop("identity", None)
        return view

    def without_training(self) -> "Documents":
        """Return the held-out splits alone. The identity still describes all the data."""
        view = self._with({split: rows for split, rows in self.rows.items() if split != "train"})
        view.identity = self.identity
        return view

    @cached_property
    def identity(self) -> Json:
        return {
            "name": self.text.dataset.name,
            "sha256": {split: self.digest(split) for split in self.rows},
            "examples": {split: len(rows) for split, rows in self.rows.items()},
        }

    def digest(self, split: str, *, in_any_order: bool = False) -> str:
        rows, is_running = self.rows[split], split in self.running
        hashes = rows["hash"]
        data = (np.sort(hashes) if in_any_order and not is_running else hashes).tobytes()
        return hashlib.sha256(
            data + self.starts(split).tobytes() if is_running else data
        ).hexdigest()

    def starts(self, split: str) -> NDArray[np.bool_]:
        """Whether each row starts a document."""
        files = self.rows[split]["file"].astype(np.int64)
        return (
            np.diff(files, prepend=-1) != 0 if split in self.running else np.ones(len(files), bool)
        )

    def bytes(self, split: str) -> NDArray[np.uint64]:
        """Of each document, in UTF-8."""
        return np.add.reduceat(self.rows[split]["bytes"], np.flatnonzero(self.starts(split)))

    def read(self, split: str) -> Iterator[Passage]:
        with (self.folder / "text.jsonl").open("rb") as file:
            for place in self.rows[split]["place"]:
                file.seek(place)
                yield Passage(*json.loads(file.readline()))

    def fingerprints(self, split: str) -> Fingerprints:
        def build(folder: Path) -> None:
            np.save(folder / "hashes.npy", fingerprints(self.read(split)))

        key = [CODE, self.digest(split), self.text.dataset.options.sample_by]
        return np.load(cached_folder("fingerprints", key, build) / "hashes.npy")

    def stream(self) -> Iterator[Passage]:
        """All the training text, with the rest of a Hub dataset's."""
        yield from self.read("train") if "train" in self.rows else ()
        if self.text.dataset.hub:
            held_out = set(self.index["key"][self.index["split"] > 0].tolist())
            parts = self.text.dataset.for_training(needs_test=False).parts["train"]
            rest = islice((one for _, one in self.text.read(parts)), self.streamed, None)
            yield from (one for one in rest if keys_of(one.text)[0] not in held_out)


def _write(text: Text, purpose: str, streamed: int, folder: Path) -> None:
    dataset = text.dataset
    if purpose in (SCORING, HELD_OUT):
        selection = dataset.for_scoring(held_out=purpose == HELD_OUT)
    else:
        selection = dataset.for_training(needs_test=purpose == TRAINING)
    with collecting_notes() as notes:
        spans, pool = _write_rows(text, selection, streamed, folder)
        index = np.memmap(folder / "index", ENTRY, "r+")
        tables = {split: index[span] for split, span in spans.items()}
        running = [split for split, parts in selection.parts.items() if text.is_running(parts)]
        if {"train", "validation", "test"} <= tables.keys() and _are_copies(tables):
            note("The validation split is a copy of the test split, so it is left out.")
            tables["validation"]["split"] = tables["validation"]["in_place"] = len(ALL_SPLITS)
            parts_left = {s: own for s, own in selection.parts.items() if s != "validation"}
            selection = replace(selection, parts=parts_left, held_out=("validation",))
            running = [split for split in running if split != "validation"]
        if selection.held_out:
            running += selection.held_out if "train" in running else ()
            _hold_out(tables["train"], text, selection, "train" in running, pool)
        note(
            dataset.summary(selection, _sizes(index, text, selection, running), "train" in running)
        )
    index.flush()
    taken = len(tables.get("train", ()))
    write_json(folder / "facts.json", {"running": running, "streamed": taken, "notes": notes})


def _write_rows(
    text: Text, selection: Selection, streamed: int, folder: Path
) -> tuple[dict[str, slice], int | None]:
    """Where each split is in the index, and the rows of a stream that may be held out."""
    hub, spans, start, pool = text.dataset.hub, {}, 0, None
    with (folder / "text.jsonl").open("wb") as file, (folder / "index").open("wb") as index:
        for split, parts in selection.parts.items():
            passages, place, count = text.read(parts), ALL_SPLITS.index(split), 0
            if hub and split == "train" and selection.held_out:
                count = pool = _append(_first_rows(passages), place, file, index)
            most = max(0, (streamed if split == "train" else STREAMED) - count) if hub else None
            count += _append(islice(passages, most), place, file, index)
            require(
                count or (most == 0 and pool is None),
                f"{text.dataset.names(parts)} is empty: it holds no text.",
            )
            spans[split], start = slice(start, start + count), start + count
    return spans, pool


def _first_rows(passages: Iterator[tuple[int, Passage]]) -> Iterator[tuple[int, Passage]]:
    size = 0
    for number, passage in islice(passages, _FIRST_ROWS):
        yield number, passage
        if (size := size + len(passage.text)) > _FIRST_BYTES:
            return


def _are_copies(tables: dict[str, NDArray[np.void]]) -> bool:
    return np.array_equal(np.unique(tables["validation"]["key"]), np.unique(tables["test"]["key"]))


def _hold_out(
    rows: NDArray[np.void], text: Text, selection: Selection, is_running: bool, pool: int | None
) -> None:
    """Of a stream, only the first `pool` rows and their copies are ever held out."""
    name, held_out = text.dataset.name, selection.held_out
    if is_running:
        rows["split"] = by_position(rows, rows["file"], name, held_out)
        rows["in_place"] = _keeping_short_copies(rows)
    else:
        places = by_hash(rows[:pool], name, held_out)
        for place in map(SPLITS.index, held_out):
            chosen = np.isin(rows["key"], rows["key"][:pool][places == place])
            rows["split"][chosen] = rows["in_place"][chosen] = place


def _keeping_short_copies(rows: NDArray[np.void]) -> NDArray[np.uint64]:
    """The splits of running text, in which a few repeated words stay with the line before them."""
    is_copy = np.ones(len(rows), bool)
    for field in ("key", "file"):  # the first line of a file has no line before it
        is_copy[np.unique(rows[field], return_index=True)[1]] = False
    originals = np.maximum.accumulate(np.arange(len(rows)) * ~is_copy)
    copied = np.bincount(originals, rows["size"] * is_copy)[originals]  # bytes in a row
    return np.where(copied < SHORTEST_RUN, rows["split"][originals], rows["split"])


def _sizes(
    index: NDArray[np.void], text: Text, selection: Selection, running: list[str]
) -> dict[str, str]:
    sizes = {}
    for place, split in enumerate(ALL_SPLITS):
        rows = Rows(index, np.flatnonzero(index["split"] == place))
        kind = "running text" if split in running else f"{len(rows):,} {text.unit}"
        if text.dataset.hub and split == "train" and "train" in selection.parts:
            sizes[split] = "streamed"
        elif len(rows):
            first = "the first " if text.dataset.hub and len(rows) == STREAMED else ""
            sizes[split] = f"{first}{kind}, {int(rows['bytes'].sum()):,} bytes"
    return sizes
