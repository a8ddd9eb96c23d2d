"""Defines the base class of the configs of generated datasets, whose shards are made on demand."""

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
    """One config of a generated dataset, such as one language, with its settings and split sizes.

    Each subclass stands for one dataset, which its class attributes describe.

    Attributes:
        repo: The name of the dataset's repository.
        names: The names of all built-in configs, starting with the default one.
        published_names: The configs that are published when a user does not name any.
        file_format: The format of the `tilt://` files that the dataset's card refers to.
        about: The title, summary, columns, method and tasks for the dataset's card.
    """

    repo: ClassVar[str]
    names: ClassVar[list[str]]
    published_names: ClassVar[list[str]]
    file_format: ClassVar[str] = "parquet"
    about: ClassVar[Json]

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
        """Build the config of this name. A size or a setting that is None keeps its default.

        `num_sentences` is the size of the training split, and `num_held_out` is the size of each
        other split.
        """

    @abstractmethod
    def settings(self) -> Json:
        """Return everything that determines the rows, apart from the config's name and sizes."""

    @abstractmethod
    def table(self, shard: Shard) -> pa.Table: ...

    def tables(self, shard: Shard) -> Iterator[pa.Table]:
        """Generate the rows of a shard in order, each table only when it is asked for."""
        yield self.table(shard)

    @abstractmethod
    def statistics(self) -> dict[str, float | None]:
        """Measure the statistics that the dataset's card shows for this config."""

    def identity(self) -> Json:
        described = {"data_version": DATA_VERSION, "dataset": self.repo, "config": self.name}
        return described | self.settings() | {"sizes": self.sizes}

    def shards(self, split: str) -> list[Shard]:
        size = self.sizes[split]
        step = self.shard_rows
        return [Shard(split, start, min(start + step, size)) for start in range(0, size, step)]


def size_or_default(default: int, size: int | None, name: str) -> int:
    return default if size is None else checked_number(name, size, int, 1)
