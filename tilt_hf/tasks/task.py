"""What a target must provide, and how any target is scored."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import PreTrainedTokenizerFast

from tilt_hf.data.batches import Batch, by_length
from tilt_hf.data.files.splits import Splits
from tilt_hf.families import Family
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.storage import write_bytes, write_text
from tilt_hf.tokens import Ints

Record = dict[str, Any]  # what a model made of one example, as plain JSON values
Scored = tuple[dict[str, Any], list[Record]]  # a split's metrics, named after it, and its records

_FINGERPRINTS = "training_fingerprints.bin"
MANY_UNKNOWN = 0.25  # of the tokens; above it a score comes with a warning
_MUCH_OVERLAP = 0.2  # real corpora repeat some short sentences
Item = TypeVar("Item")


@dataclass(frozen=True)
class SavedRun:
    folder: Path
    settings: TransferSettings
    results: dict[str, Any]
    family: Family
    tokenizer: PreTrainedTokenizerFast


class Task(ABC):
    """A target with its data loaded. Its `TaskSpec` names it. Examples have a split and a row."""

    model_class: ClassVar[Any] = None  # its head for our encoders, if it trains one
    auto_class: ClassVar[Any] = None  # the `Auto` class of its head for any other architecture
    is_lm: ClassVar[bool] = False  # whether its head and loss are a language model's
    added_tokens: ClassVar[int] = 2  # the special tokens of an example that `lengths` leaves out
    groups_by_length: ClassVar[bool] = False  # whether its head pays for padding
    grace_steps: ClassVar[int] = 0  # before which no validation counts against patience
    scored_tokens = 8192  # in a batch of evaluation

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        identity: dict[str, Any],
        lengths: Mapping[str, Ints],
    ) -> None:
        self.tokenizer = tokenizer
        self.identity = identity  # the data's name and digests
        self.lengths = lengths  # of the examples, by split
        self.notes: list[str] = []  # what a reader of the results should know
        self.keeps_embeddings = False
        self.held_out_files: set[str] = set()
        self.fingerprints: dict[str, Ints] = {}

    @property
    def longest(self) -> int:
        """The tokens of the longest input."""
        return max(int(part.max()) for part in self.lengths.values()) + self.added_tokens

    def check_overlap(self, splits: Splits[Any], run: SavedRun | None = None) -> Self:
        """Report how much of each split is in the training data: this data's, or else `run`'s."""
        self.held_out_files, self.fingerprints = splits.held_out_files, dict(splits.fingerprints)
        return self.compare_with_training(run.folder if run else None)

    def compare_with_training(self, run: Path | None) -> Self:
        if run is not None and self.fingerprints and (run / _FINGERPRINTS).is_file():
            self.fingerprints["train"] = np.fromfile(run / _FINGERPRINTS, "<u8")
        pairs = [(split, "train") for split in sorted(self.lengths.keys() - {"train"})]
        for split, other in [*pairs, ("test", "validation")]:
            if (share := self._overlap(split, other) or 0) > _MUCH_OVERLAP:
                where = "training" if other == "train" else other
                self.notes.append(
                    f"{share:.0%} of the {split} examples are also in the {where} data."
                )
        return self

    def save_fingerprints(self, run: Path) -> None:
        if "train" in self.fingerprints:
            distinct = np.unique(self.fingerprints["train"]).astype("<u8")
            write_bytes(run / _FINGERPRINTS, distinct.tobytes())

    def _overlap(self, split: str, other: str) -> float | None:
        """The share of `split` that `other` has too, if both are known."""
        if not {split, other} <= self.fingerprints.keys():
            return None
        return float(np.isin(self.fingerprints[split], self.fingerprints[other]).mean())

    @classmethod
    @abstractmethod
    def load(cls, settings: TransferSettings, family: Family, tokenizer: Any) -> Self:
        """Read the data and build the vocabulary. `tokenizer` is the one to read with, or None."""

    @classmethod
    @abstractmethod
    def restore(cls, run: SavedRun, data: str | None) -> Self:
        """The held-out splits of `data`, or of the run's own, under the vocabulary of `run`."""

    def head_config(self) -> dict[str, Any]:
        """The head's own settings, for `TiltConfig`."""
        return {}

    def collate(self, split: str, rows: Ints) -> Batch:
        """The model's inputs for these examples, with their `labels`."""
        raise NotImplementedError

    def training_batch(self, model: Any, rows: Ints) -> dict[str, Any]:
        return self.collate("train", rows)

    def loss(self, model: Any, forward: Any, inputs: dict[str, Any], count: Any) -> Any:
        """Summed, and divided by the `count` of the whole update. `forward` is `model`, wrapped."""
        return forward(**inputs, num_items_in_batch=count).loss

    def predict(self, model: Any, batch: Batch) -> list[Record]:
        """One record for each example of the batch. A task may override `records` instead."""
        raise NotImplementedError

    def spent(self, tokens: int) -> dict[str, int]:
        """What to record beside the `tokens` that a run trained on."""
        return {}

    @abstractmethod
    def metrics(self, split: str, records: list[Record]) -> dict[str, Any]:
        """The scores of a whole split, from its records in order."""

    def facts(self) -> dict[str, Any]:
        """What the scores of every split must be read with, such as the vocabulary size."""
        return {}

    def warnings(self, metrics: dict[str, Any]) -> list[str]:
        """Why the scores of the splits in `metrics` may not mean what they seem to."""
        return []

    def save_predictions(self, run: Path, split: str, records: list[Record]) -> None:
        lines = (json.dumps(record) + "\n" for record in records)
        write_text(run / f"{split}_predictions.jsonl", "".join(lines))

    def score(self, model: Any, split: str) -> Scored:
        records = self.records(model, split)
        metrics = self.metrics(split, records)
        if (seen := self._overlap(split, "train")) is not None:
            metrics["seen_in_training_rate"] = seen
        return {f"{split}_{name}": value for name, value in metrics.items()}, records

    def records(self, model: Any, split: str) -> list[Record]:
        def run(rows: Ints) -> list[tuple[int, Record]]:
            batch = {
                name: part.to(model.device) for name, part in self.collate(split, rows).items()
            }
            return list(zip(rows.tolist(), self.predict(model, batch), strict=True))

        with evaluating(model):
            parts = map_across_ranks(run, by_length(self.lengths[split], self.scored_tokens))
        found = dict(chain.from_iterable(parts))
        return [found[row] for row in range(len(found))]


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def is_connected() -> bool:
    """Whether this is one of several processes that have joined up."""
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def map_across_ranks(work: Callable[[Any], Item], jobs: Sequence[Any]) -> list[Item]:
    """`work` on each job, once, shared among the processes. Each gets all results, in order."""
    if not is_connected():
        return [work(job) for job in jobs]
    mine = range(torch.distributed.get_rank(), len(jobs), torch.distributed.get_world_size())
    done = dict(gather_object([(index, work(jobs[index])) for index in mine]))
    return [done[index] for index in range(len(jobs))]
