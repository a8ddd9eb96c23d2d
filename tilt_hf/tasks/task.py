"""Defines `Task`, the base class of every task that a pretrained model is trained or scored on."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from tilt_hf.adapters import ModelAdapter, ModelInputs
from tilt_hf.adapters.base import is_distributed
from tilt_hf.adapters.training_format import TrainingFormat
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch, batches_by_length
from tilt_hf.data.files.layout import UNSPLIT
from tilt_hf.data.files.resolve import DataSource
from tilt_hf.data.files.text import Passage, TextReader
from tilt_hf.data.overlap import (
    FILE_FINGERPRINT_LIMIT,
    MAX_SEEN_SHARE,
    NO_FINGERPRINTS,
    Fingerprints,
    HeldOutText,
    as_passages,
    file_fingerprints,
    fingerprints,
)
from tilt_hf.data.store import Splits, Store, cached_build
from tilt_hf.data.tokenizers import tokenizer_digest
from tilt_hf.errors import TiltError, collecting_notes, require
from tilt_hf.measures import Measure
from tilt_hf.models.packing import PaddedShape
from tilt_hf.reading import digest_texts
from tilt_hf.storage import Json, file_digest, write_text
from tilt_hf.tokens import HOLDOUT, Ints

Record = Json  # a model's result for one example, as plain JSON values
# A split's metrics, whose names start with the split's, and its records.
Scored = tuple[Json, list[Record]]

# The largest share of held-out tokens that may be unknown. Beyond it, a score would mostly measure
# how well the model predicts the unknown token.
MOST_UNKNOWN = 0.5
METRIC_TOKENS = 2048  # the tokens in a batch whose logits are kept for `compute_metrics`
Item = TypeVar("Item")
Job = TypeVar("Job")


@dataclass(frozen=True)
class SavedRun:
    """The settings, tokenizer and `ModelAdapter` of a finished run that is to be scored again."""

    settings: TransferConfig
    adapter: ModelAdapter
    tokenizer: PreTrainedTokenizerFast


class Task:
    """A task for a pretrained model: its tokenized data, the head that it trains, and its metrics.

    An example is addressed by the name of its split and its row number.

    Attributes:
        model_class: The model class, with the task's head, for tilt_hf's own encoders. It is None
            if the task trains no head.
        auto_class: The `Auto` class that adds the task's head to any other architecture.
        is_lm: Whether the head and the loss are those of a language model.
        added_tokens: The number of special tokens in an example that `lengths` does not count.
        groups_by_length: Whether to batch examples of similar length, because padding slows the
            head down.
        takes_host_copy: Whether `model_class` accepts `host_copy`, a CPU copy of the batch.
        grace_steps: The number of first steps during which a validation without improvement does
            not count towards early stopping.
        scored_tokens: The number of tokens in a batch during evaluation.
        identity: The name of the data and its hashes.
        lengths: The length of each example, by split.
        data_source: Where the data was read from, or None if it is generated.
        measures: A description of each held-out split's data, to check that two runs' scores are
            comparable.
        trained_on: Hashes of the text of the training split.
        seen_files: Hashes of whole files that the model was pretrained on, whose text is not
            available.
        seen_rates: The share of each held-out split that the model has seen in training.
        more_metrics: A function that returns extra metrics, given the model, a split and the task's
            own metrics.
        more_metric_names: The names that `more_metrics` has returned, without the split's prefix.
    """

    model_class: ClassVar[Any] = None
    auto_class: ClassVar[Any] = None
    is_lm: ClassVar[bool] = False
    added_tokens: ClassVar[int] = 2
    groups_by_length: ClassVar[bool] = False
    takes_host_copy: ClassVar[bool] = False
    grace_steps: ClassVar[int] = 0
    scored_tokens = 8192

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        identity: Json,
        lengths: Mapping[str, Ints],
    ) -> None:
        self.tokenizer = tokenizer
        self.identity = identity
        self.lengths = lengths
        self.keeps_embeddings = False
        self.data_source: DataSource | None = None
        self.measures: dict[str, Measure] = {}
        self.held_out: dict[str, HeldOutText] = {}
        self.trained_on: Fingerprints = NO_FINGERPRINTS
        self.seen_files: Fingerprints = NO_FINGERPRINTS
        self.seen_rates: dict[str, float] = {}
        self.more_metrics: Callable[[PreTrainedModel, str, Json], Json] | None = None
        self.more_metric_names: set[str] = set()

    @property
    def longest(self) -> int:
        """Return the number of tokens in the longest input."""
        return max(int(part.max()) for part in self.lengths.values()) + self.added_tokens

    @property
    def selection_split(self) -> str:
        """Return the name of the split on which the best checkpoint is chosen.

        That is usually the validation split. If the validation split gives the final score, as when
        the test labels are hidden, a held-out part of the training data is used instead.
        """
        return HOLDOUT if HOLDOUT in self.lengths else "validation"

    @property
    def training_format(self) -> TrainingFormat | None:
        """Return how the task formats text for a language model, or None if it trains none."""
        return None

    def watch_examples(
        self, splits: Splits[Item], text: Callable[[Item], str], content: Callable[[Item], str]
    ) -> None:
        """Hash the examples of each split, so that overlap with training data can be measured.

        Args:
            splits: The examples.
            text: Returns the text of an example that the model reads.
            content: Returns the whole of an example, including its label.
        """
        self.data_source = splits.source

        def hash_splits() -> Json:
            values: Json = {}
            for split, rows in splits.examples.items():
                if split == "train":
                    values[split] = fingerprints(as_passages(map(text, rows)))
                    continue
                texts = list(map(text, rows))
                digest = digest_texts(sorted(map(content, rows)))
                arrays = vars(HeldOutText.of(as_passages(texts), whole=True))
                values |= {f"{split}_{name}": array for name, array in arrays.items()}
                values[split] = [digest, sum(len(example_text.encode()) for example_text in texts)]
            return values

        values = splits.cached("overlap", None, hash_splits)
        self.trained_on = values.get("train", NO_FINGERPRINTS)
        for split in [split for split in splits.examples if split != "train"]:
            self.held_out[split] = HeldOutText(
                *(values[f"{split}_{f.name}"] for f in fields(HeldOutText))
            )
            self.measures[split] = Measure(*values[split])

    def watch_documents(
        self, documents: Store[Passage], splits: Iterable[str], *, by_sentence: bool = False
    ) -> None:
        """Hash these splits of a corpus, so that overlap with training data can be measured."""
        self.data_source = documents.source
        for split in splits:
            key = [documents.key, split, documents.digest(split), by_sentence]
            build = partial(_hash_split, documents, split, by_sentence)
            _, values = cached_build("overlap", key, build)
            if split == "train":
                self.trained_on = values["train"]
            else:
                self.held_out[split] = HeldOutText(**values)

    def measure_overlap(self, earlier: Fingerprints) -> None:
        """Work out what share of each held-out split the model has seen in training.

        `earlier` holds the hashes of the text that the model was trained on before this task.
        """
        self.seen_files = earlier[earlier < FILE_FINGERPRINT_LIMIT]
        seen = self.trained_on
        if len(earlier):
            seen = np.union1d(seen, earlier[earlier >= FILE_FINGERPRINT_LIMIT])
        self.seen_rates = {
            split: text.share_in(seen) for split, text in self.held_out.items() if len(seen)
        }

    def require_unseen(self, model: str) -> None:
        """Raise an error if the model was trained on most of a split that it is to be scored on.

        Overlap among a benchmark's own splits is allowed, since a benchmark is used as published.
        """
        name = self.identity["name"]
        is_benchmark = not self.data_source or self.data_source.is_benchmark
        if len(self.seen_files) and self.data_source:
            self._require_other_files(self.data_source, model)
        for split, rate in reversed(self.seen_rates.items()):
            # The holdout split's score is never reported, so its overlap does not matter.
            if rate <= MAX_SEEN_SHARE or split == HOLDOUT:
                continue
            if self.held_out[split].share_in(self.trained_on) > MAX_SEEN_SHARE:
                require(
                    is_benchmark,
                    f"{rate:.0%} of the {split} text of {name} is also in its training split, so "
                    "the scores would be too good. Remove the duplicates, or give all the data "
                    "as one file, which tilt_hf then splits.",
                )
            else:
                is_whole = (
                    self.data_source
                    and UNSPLIT in self.data_source.files
                    and len(self.lengths) == 1
                )
                advice = (
                    "Pass --held_out to score only the part of the file that training holds out. "
                    "That works for any model."
                )
                raise TiltError(
                    f"{model} was trained on {rate:.0%} of the {split} text of {name}. "
                    + (advice if is_whole else "Score it on other text.")
                )
        if {"validation", "test"} <= self.held_out.keys() and "train" in self.lengths:
            shared = self.held_out["test"].share_in(self.held_out["validation"].fingerprints)
            require(
                shared <= MAX_SEEN_SHARE or is_benchmark,
                f"{shared:.0%} of the test text of {name} is also in its validation split, on "
                "which the best checkpoint is chosen. Remove the duplicates, or leave the "
                "validation split out.",
            )

    def _require_other_files(self, dataset: DataSource, model: str) -> None:
        """Raise an error if a held-out file is one that the model was pretrained on."""
        files = [
            path for split, paths in dataset.files.items() if split != "train" for path in paths
        ]
        digests = list(map(file_digest, files))
        with suppress(TiltError), collecting_notes():  # the files may not be readable as text
            digests += TextReader(dataset).file_digests(files)[1]
        require(
            not np.isin(file_fingerprints(digests), self.seen_files).any(),
            f"{model} was pretrained on the file that holds the evaluation data of "
            f"{dataset.name}. Split the file into a folder of train, valid and test files, and "
            "use that folder for both pretraining and transfer.",
        )

    @classmethod
    def load(
        cls,
        data: Any,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> "Task":
        """Build the task from loaded `data`, which it tokenizes.

        If `tokenizer` is None, the task builds one from the training split.
        """
        raise NotImplementedError

    @classmethod
    def preview(
        cls,
        data: Any,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> "Task":
        """Load the task for a dry run, which may leave out work that it would not show."""
        return cls.load(data, settings, adapter, tokenizer)

    @classmethod
    def restore(cls, data: Any, run: SavedRun) -> "Task":
        """Tokenize held-out `data` with the vocabulary of a finished run."""
        return cls.load(data, run.settings, run.adapter, run.tokenizer)

    def head_config(self) -> Json:
        """Return the config values that the task's head needs, such as its labels."""
        return {}

    def collate(self, split: str, rows: Ints) -> Batch:
        """Return a batch of the model's inputs and `labels` for these rows of a split."""
        raise NotImplementedError

    def examples(self, split: str, count: int) -> list[list[int]]:
        """Return the token ids of a split's first `count` examples, as the model receives them."""
        batch = self.collate(split, np.arange(min(count, len(self.lengths[split]))))
        rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
        return [ids[mask.bool()].tolist() for ids, mask in rows]

    @classmethod
    def training_inputs(
        cls, adapter: ModelAdapter, model: PreTrainedModel, batch: Batch, shape: PaddedShape | None
    ) -> ModelInputs:
        """Turn a collated batch into the inputs of the method `loss`.

        This runs on the CPU, so it can be done before the training step that needs them.
        """
        if cls.is_lm:
            return adapter.lm_inputs(model, batch, shape)
        return adapter.head_inputs(batch, shape) if cls.takes_host_copy else batch

    @classmethod
    def loss(
        cls,
        adapter: ModelAdapter,
        model: PreTrainedModel,
        forward: torch.nn.Module,
        inputs: ModelInputs,
        count: torch.Tensor | int,
    ) -> torch.Tensor:
        """Return the batch's summed loss, divided by the `count` of targets in the whole update.

        `forward` is the module to call: `model` inside any wrappers for mixed precision or
        distributed training.
        """
        if cls.is_lm:
            return adapter.lm_loss(model, forward, inputs, count)
        return forward(**inputs, num_items_in_batch=count).loss

    def metric_batches(self, split: str) -> list[Callable[[], Batch]]:
        """Return one function for each batch of a split, in order, that collates that batch.

        These batches are the ones whose outputs go to a user's `compute_metrics`.
        """
        rows = np.arange(len(self.lengths[split]))
        size = max(1, METRIC_TOKENS // self.longest)
        return [partial(self.collate, split, rows[start : start + size]) for start in rows[::size]]

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Any:
        """Return the `predictions` that `Trainer` would gather from a batch."""
        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
        # Calling the class's `forward` bypasses any mixed-precision wrapper.
        return type(model).forward(model, **inputs).logits

    def predict(self, model: PreTrainedModel, batch: Batch) -> list[Record]:
        """Return a dict of results for each example in a batch, such as its predicted label.

        A subclass defines either this method or `records`, which does the same for a whole split.
        """
        raise NotImplementedError

    def token_counts(self, tokens: int) -> dict[str, int]:
        """Return extra counts for `results.json`, given how many `tokens` a run trained on."""
        return {}

    def metrics(self, split: str, records: list[Record]) -> Json:
        """Return the scores of a split from `records`, the dicts of results of its examples."""
        raise NotImplementedError

    def facts(self) -> Json:
        """Return the values needed to interpret the task's scores, such as the vocabulary size."""
        return {}

    def warnings(self, metrics: Json) -> list[str]:
        """Return a warning for each reason why the scores in `metrics` could mislead."""
        return []

    def save_predictions(self, run: Path, split: str, records: list[Record]) -> None:
        lines = (json.dumps(record) + "\n" for record in records)
        write_text(run / f"{split}_predictions.jsonl", "".join(lines))

    def score(self, model: PreTrainedModel, split: str) -> Scored:
        """Return a model's metrics on a split, and a dict of results for each example."""
        records = self.records(model, split)
        metrics = self.metrics(split, records)
        if split in self.seen_rates:
            metrics["seen_in_training_rate"] = self.seen_rates[split]
        if split in self.measures:
            metrics |= self.measures[split].metrics()
        metrics = {f"{split}_{name}": value for name, value in metrics.items()}
        if self.more_metrics:
            extra_metrics = self.more_metrics(model, split, metrics)
            self.more_metric_names |= {name.removeprefix(f"{split}_") for name in extra_metrics}
            metrics |= extra_metrics
        return metrics, records

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        """Run the model on a split, and return a dict of results for each example, in order."""

        def predict_rows(rows: Ints) -> list[tuple[int, Record]]:
            batch = {
                name: tensor.to(model.device) for name, tensor in self.collate(split, rows).items()
            }
            return list(zip(rows.tolist(), self.predict(model, batch), strict=True))

        with evaluation_mode(model):
            parts = map_across_ranks(
                predict_rows, batches_by_length(self.lengths[split], self.scored_tokens)
            )
        by_row = dict(chain.from_iterable(parts))
        return [by_row[row] for row in range(len(by_row))]


class Scoring(Task):
    """A task that trains nothing, and scores a language model with the head that it already has."""

    is_lm = True
    added_tokens = 0

    @classmethod
    def load(
        cls,
        data: Any,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Task:
        """Build the task by passing these arguments to its constructor."""
        return cast(Any, cls)(data, settings, adapter, tokenizer)


def _hash_split(documents: Store[Passage], split: str, by_sentence: bool, _: Path) -> Json:
    if split == "train":
        return {"train": fingerprints(documents.rows[split])}
    starts = None if by_sentence else documents.starts(split)
    return dict(vars(HeldOutText.of(documents.rows[split], starts)))


def text_measure(
    documents: Store[Passage], split: str, tokenizer: PreTrainedTokenizerBase, ends: bool
) -> Measure:
    """Return a description of a split's text, to check later that two runs' scores are comparable.

    It includes the text's hash and its size in bytes, which are the same for every model.
    """
    size = int(documents.rows[split].field("bytes").sum())
    digest = documents.digest(split, in_any_order=True)
    return Measure(digest, size, ends, tokenizer_digest(tokenizer))


@contextmanager
def evaluation_mode(model: torch.nn.Module) -> Iterator[None]:
    """Switch off dropout and gradients for a block, and then restore the model's mode."""
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def map_across_ranks(work: Callable[[Job], Item], jobs: Sequence[Job]) -> list[Item]:
    """Call `work` once for each job, sharing the jobs among the distributed processes.

    Every process receives all the results, in the order of `jobs`.
    """
    if not is_distributed():
        return [work(job) for job in jobs]
    local_indices = range(
        torch.distributed.get_rank(), len(jobs), torch.distributed.get_world_size()
    )
    results = dict(gather_object([(index, work(jobs[index])) for index in local_indices]))
    return [results[index] for index in range(len(jobs))]
