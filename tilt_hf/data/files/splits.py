"""Examples that fit in memory, by split: labelled rows and trees."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Self, TypeVar

import numpy as np

from tilt_hf.data.files.layout import ALL_SPLITS
from tilt_hf.data.files.resolve import DataSource, Selection
from tilt_hf.data.files.splitting import by_hash, table_of
from tilt_hf.data.files.tables import Part
from tilt_hf.errors import require
from tilt_hf.notes import note
from tilt_hf.storage import Json
from tilt_hf.tokens import SPLITS

Example = TypeVar("Example")


@dataclass
class Splits(Generic[Example]):
    """`identity` depends on the examples alone, and not on their files' bytes or paths."""

    examples: dict[str, list[Example]]
    identity: Json
    dataset: DataSource | None = None  # unless they were generated

    def without_training(self) -> Self:
        """Return the held-out splits alone. The identity still describes all the data."""
        examples = {split: rows for split, rows in self.examples.items() if split != "train"}
        return replace(self, examples=examples)

    @property
    def is_benchmark(self) -> bool:
        return self.dataset is None or self.dataset.is_benchmark

    @classmethod
    def of(
        cls,
        name: str,
        examples: dict[str, list[Example]],
        content: Callable[[Example], str],
        dataset: DataSource | None = None,
    ) -> Self:
        digests = {split: digest_of(map(content, part)) for split, part in examples.items()}
        sizes = {split: len(part) for split, part in examples.items()}
        return cls(examples, {"name": name, "sha256": digests, "examples": sizes}, dataset)


@dataclass(frozen=True)
class Reader(Generic[Example]):
    """How a task reads its rows."""

    dataset: DataSource
    read: Callable[[Part], Iterable[Example]]
    text: Callable[[Example], str]  # what the model sees of an example
    content: Callable[[Example], str]  # that, and its answer
    is_wanted: Callable[[Example], bool] = lambda _: True  # asked only once the splits are made

    def for_training(self) -> Splits[Example]:
        selection = self.dataset.for_training()
        examples = {split: self.read_all(parts) for split, parts in selection.parts.items()}
        copies = [sorted(map(self.content, examples.get(s, []))) for s in ("validation", "test")]
        if copies[0] and copies[0] == copies[1]:  # test data never chooses the weights
            note("The validation split is a copy of the test split, so it is left out.")
            parts = {split: own for split, own in selection.parts.items() if split != "validation"}
            selection = Selection(parts, ("validation",))
        return self._splits(selection, examples)

    def for_scoring(self, *, held_out: bool = False) -> Splits[Example]:
        selection = self.dataset.for_scoring(held_out=held_out)
        return self._splits(selection, {s: self.read_all(p) for s, p in selection.parts.items()})

    def read_all(self, parts: Sequence[Part]) -> list[Example]:
        examples: list[Example] = []
        for part in parts:
            before = len(examples)
            examples.extend(self.read(part))
            require(len(examples) > before, f"{part} is empty: it holds no examples.")
        return examples

    def _splits(self, selection: Selection, examples: dict[str, list[Example]]) -> Splits[Example]:
        dataset = self.dataset
        if rows := examples.get("train", []):
            keys, places = table_of(map(self.text, rows)), np.zeros(len(rows), int)
            if selection.held_out:
                places = by_hash(keys, dataset.name, selection.held_out)
            order = list(range(len(rows)))
            if not dataset.is_benchmark:  # so that the order of a user's rows changes nothing
                hashes = keys["key"].tolist()
                order.sort(key=lambda row: (hashes[row], self.content(rows[row])))
            for split in ("train", *selection.held_out):
                examples[split] = [rows[row] for row in order if SPLITS[places[row]] == split]
        examples = {split: examples[split] for split in ALL_SPLITS if split in examples}
        for split, rows in examples.items():
            examples[split] = list(filter(self.is_wanted, rows))
            require(examples[split], f"No {split} row of {dataset.name} has one of the classes.")
            if others := len(rows) - len(examples[split]):
                note(f"Left out of {split}: {others:,} rows of other classes.")
        note(dataset.summary(selection, {s: f"{len(e):,} examples" for s, e in examples.items()}))
        return Splits.of(dataset.name, examples, self.content, dataset)


def digest_of(texts: Iterable[str]) -> str:
    running = hashlib.sha256()
    for text in texts:
        running.update(text.encode() + b"\n")
    return running.hexdigest()
