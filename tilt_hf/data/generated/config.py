"""What a config of a generated dataset is: splits made of shards, each made on demand."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import datasets
import pyarrow as pa

from tilt_hf.errors import checked_number
from tilt_hf.storage import Json
from tilt_hf.synthetic import DATA_VERSION


@dataclass(frozen=True)
class Shard:
    split: str
    start: int
    stop: int


class GeneratedConfig(ABC):
    """One config, under any settings. The class stands for its dataset."""

    repo: ClassVar[str]
    names: ClassVar[list[str]]  # the default first
    published_names: ClassVar[list[str]]  # those that are published unless others are named
    file_format: ClassVar[str] = "parquet"  # of the `tilt://` files that its card names
    about: ClassVar[Json]  # for the card: title, summary, columns, method and tasks

    name: str
    description: str
    sizes: dict[str, int]
    features: datasets.Features
    shard_rows: int

    @classmethod
    @abstractmethod
    def from_name(
        cls,
        name: str,
        num_sentences: int | None = None,
        num_held_out: int | None = None,
        **settings: Any,
    ) -> Self:
        """`sizes` are `num_sentences` and `num_held_out`. What is None keeps its default."""

    @abstractmethod
    def settings(self) -> Json:
        """All but the name and the sizes that decides the rows."""

    @abstractmethod
    def table(self, shard: Shard) -> pa.Table: ...

    def tables(self, shard: Shard) -> Iterator[pa.Table]:
        """Generate the rows of a shard in order, each table only when it is asked for."""
        yield self.table(shard)

    @abstractmethod
    def statistics(self) -> dict[str, float | None]:
        """For the dataset's card."""

    def identity(self) -> Json:
        described = {"data_version": DATA_VERSION, "dataset": self.repo, "config": self.name}
        return described | self.settings() | {"sizes": self.sizes}

    def shards(self, split: str) -> list[Shard]:
        size, step = self.sizes[split], self.shard_rows
        return [Shard(split, start, min(start + step, size)) for start in range(0, size, step)]


def size_or_default(default: int, size: int | None, name: str) -> int:
    return default if size is None else checked_number(name, size, int, 1)
