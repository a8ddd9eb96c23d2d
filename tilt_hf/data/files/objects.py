"""This module wraps a `datasets` object so that its splits can be read like table files."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilt_hf.config.fields import is_instance, object_label
from tilt_hf.errors import TiltError, add_note, one_line_message, require
from tilt_hf.storage import Json, file_digest, value_digest

if TYPE_CHECKING:
    from datasets import Dataset

_BATCH_ROWS = 1000
_MAX_STREAM_ROWS = 1_000_000  # the most rows of a streamed split that is read to its end
_COMPARED_ROWS = 100  # A stream must repeat this many first rows on a second pass.


@dataclass(frozen=True)
class StreamLimit:
    """The most rows and characters of a streamed training split that a run can use."""

    rows: int
    characters: float = float("inf")


@dataclass(frozen=True, eq=False)
class TableSplit:
    """One split of a dataset that is in memory or in the Arrow cache."""

    owner: str  # the name of the whole dataset
    split: str
    table: "Dataset"
    files: tuple[Path, ...] = ()  # its Arrow files, if it was written by `save_to_disk`

    @property
    def name(self) -> str:
        return f"its split {self.split}"

    def __str__(self) -> str:
        return f"{self.owner}, split {self.split}"

    def rows(self) -> Iterator[Json]:
        for batch in self.table.with_format("arrow").iter(_BATCH_ROWS):
            yield from batch.to_pylist()

    @cached_property
    def digest(self) -> str:
        """Return a digest of the split's content.

        The fingerprint that `datasets` keeps will not do, because it depends on how a dataset was
        made and not on its rows.
        """
        if self.files:
            return value_digest(list(map(file_digest, self.files)))
        digest = hashlib.sha256(str(self.table.features).encode())
        for table in self.table.with_format("arrow").iter(_BATCH_ROWS):
            for batch in table.combine_chunks().to_batches():
                digest.update(batch.serialize())
        return digest.hexdigest()

    def class_names(self, column: str) -> list[str] | None:
        """Return the names of a column's classes, if it is a `ClassLabel`."""
        return getattr(self.table.features.get(column), "names", None)


@dataclass(frozen=True, eq=False)
class DatasetObject:
    """A `datasets` object, held as named splits. A single `Dataset` is the split `train`."""

    name: str
    splits: dict[str, TableSplit]

    def __str__(self) -> str:
        return self.name

    @classmethod
    def of(
        cls,
        data: Any,
        limit: StreamLimit | None = None,
        name: str | None = None,
        training: str | None = None,
    ) -> "DatasetObject":
        """Wrap a user's dataset. A stream is read now, so that it is read only once.

        Args:
            data: A `Dataset`, an `IterableDataset`, or a mapping from split names to these.
            limit: How much of a streamed training split to read. By default all of it is read.
            name: The dataset's name in results and messages.
            training: The name of the training split, if the user has given it.
        """
        name = name or object_label(data)
        splits = data if isinstance(data, Mapping) else {"train": data}
        tables = {}
        for key, dataset in splits.items():
            split = str(key)
            is_training = len(splits) == 1 or (
                split == training if training else split.startswith("train")
            )
            table = _as_table(dataset, f"{name}, split {split}", limit if is_training else None)
            require(len(table), f"{name}, split {split} is empty: it has no rows.")
            tables[split] = TableSplit(name, split, table)
        return cls(name, tables)

    @classmethod
    def from_disk(cls, folder: Path, name: str) -> "DatasetObject":
        """Open a folder that `save_to_disk` wrote."""
        from datasets import load_from_disk

        try:
            saved = cls.of(load_from_disk(str(folder)), name=name)
        except (OSError, ValueError, KeyError) as error:
            raise TiltError(
                f"Cannot load the dataset in {folder}: {one_line_message(error)}"
            ) from error
        splits = {}
        for split, part in saved.splits.items():
            files = tuple(Path(entry["filename"]) for entry in part.table.cache_files)
            splits[split] = TableSplit(name, split, part.table, files)
        return cls(name, splits)


def _as_table(dataset: Any, where: str, limit: StreamLimit | None) -> "Dataset":
    """Return a `Dataset` with the rows that `dataset` yields, as plain Python values.

    The user's object is not changed.
    """
    from datasets import Dataset

    is_stream = is_instance(dataset, "IterableDataset")
    if not is_stream and dataset.format["type"] != "custom":
        return dataset.with_format(None)
    rows: Iterable[Json] = dataset.with_format(None) if is_stream else dataset
    first_pass = _read_stream(rows, where, limit if is_stream else None)
    second_pass = list(islice(rows, _COMPARED_ROWS))
    require(
        repr(second_pass[: len(first_pass)]) == repr(first_pass[:_COMPARED_ROWS]),
        f"{where} gives other rows on each pass, so the run could not be resumed or scored again, "
        "and several processes would read different data. Give its shuffling or its generator a "
        "fixed seed, or store one pass with Dataset.from_list(list(...)).",
    )
    features = dataset.features if is_stream and first_pass else None
    return Dataset.from_list(first_pass, features=features)


def _read_stream(rows: Iterable[Json], where: str, limit: StreamLimit | None) -> list[Json]:
    rows_read: list[Json] = []
    characters = 0
    for row in rows:
        if limit and (len(rows_read) >= limit.rows or characters >= limit.characters):
            add_note(f"Only the first {len(rows_read):,} rows of {where} are read.")
            break
        require(
            limit or len(rows_read) < _MAX_STREAM_ROWS,
            f"{where} is a stream of over {_MAX_STREAM_ROWS:,} rows, which would all be read into "
            "memory. Limit it with its take method, or give it as a Dataset.",
        )
        rows_read.append(row)
        characters += sum(len(value) for value in row.values() if isinstance(value, str))
    return rows_read
