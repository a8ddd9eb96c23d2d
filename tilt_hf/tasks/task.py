"""What a target must provide, and how any target is scored."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, TypeVar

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

Record = Json  # what a model made of one example, as plain JSON values
Scored = tuple[Json, list[Record]]  # a split's metrics, named after it, and its records

MOST_UNKNOWN = 0.5  # of the held-out tokens, or a score would mostly be of the unknown token
METRIC_TOKENS = 2048  # in a batch whose logits are held
Item = TypeVar("Item")
Job = TypeVar("Job")


@dataclass(frozen=True)
class SavedRun:
    settings: TransferConfig
    adapter: ModelAdapter
    tokenizer: PreTrainedTokenizerFast


class Task:
    """A target with its data tokenized. An example is addressed by its split and its row."""

    model_class: ClassVar[Any] = None  # its head for our encoders, if it trains one
    auto_class: ClassVar[Any] = None  # the `Auto` class of its head for any other architecture
    is_lm: ClassVar[bool] = False  # whether its head and loss are a language model's
    added_tokens: ClassVar[int] = 2  # the special tokens of an example that `lengths` leaves out
    groups_by_length: ClassVar[bool] = False  # whether its head pays for padding
    takes_host_copy: ClassVar[bool] = False  # whether its head for our encoders does
    grace_steps: ClassVar[int] = 0  # before which no validation counts against patience
    scored_tokens = 8192  # in a batch of evaluation

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerFast,
        identity: Json,
        lengths: Mapping[str, Ints],
    ) -> None:
        self.tokenizer = tokenizer
        self.identity = identity  # the data's name and digests
        self.lengths = lengths  # of the examples, by split
        self.keeps_embeddings = False
        self.data_source: DataSource | None = None  # unless the data is generated
        self.measures: dict[str, Measure] = {}  # what each split's scores are measured on
        self.held_out: dict[str, HeldOutText] = {}
        self.trained_on: Fingerprints = NO_FINGERPRINTS  # the text of its training split
        self.seen_files: Fingerprints = (
            NO_FINGERPRINTS  # that it was trained on, whose text is unknown
        )
        self.seen_rates: dict[str, float] = {}
        # Given the model, a split and the task's own metrics, it returns more of them.
        self.more_metrics: Callable[[PreTrainedModel, str, Json], Json] | None = None
        self.more_metric_names: set[str] = set()  # that it has returned, without their split

    @property
    def longest(self) -> int:
        """The tokens of the longest input."""
        return max(int(part.max()) for part in self.lengths.values()) + self.added_tokens

    @property
    def selection_split(self) -> str:
        """The split that chooses the weights. It is not validation if that has the final score."""
        return HOLDOUT if HOLDOUT in self.lengths else "validation"

    @property
    def training_format(self) -> TrainingFormat | None:
        """Of a language model that it trains."""
        return None

    def watch_examples(
        self, splits: Splits[Item], text: Callable[[Item], str], content: Callable[[Item], str]
    ) -> None:
        """Record what each split is. The model sees `text`, and `content` has the answer too."""
        self.data_source = splits.source

        def hashed() -> Json:
            values: Json = {}
            for split, rows in splits.examples.items():
                if split == "train":
                    values[split] = fingerprints(as_passages(map(text, rows)))
                    continue
                texts, digest = list(map(text, rows)), digest_texts(sorted(map(content, rows)))
                arrays = vars(HeldOutText.of(as_passages(texts), whole=True))
                values |= {f"{split}_{name}": array for name, array in arrays.items()}
                values[split] = [digest, sum(len(one.encode()) for one in texts)]
            return values

        values = splits.cached("overlap", None, hashed)
        self.trained_on = values.get("train", NO_FINGERPRINTS)
        for split in [split for split in splits.examples if split != "train"]:
            self.held_out[split] = HeldOutText(
                *(values[f"{split}_{f.name}"] for f in fields(HeldOutText))
            )
            self.measures[split] = Measure(*values[split])

    def watch_documents(
        self, documents: Store[Passage], splits: Iterable[str], *, by_sentence: bool = False
    ) -> None:
        """Hash these splits of a text, to measure its overlap with what a model has seen."""
        self.data_source = documents.source
        for split in splits:
            key = [documents.key, split, documents.digest(split), by_sentence]
            values = cached_build("overlap", key, partial(_hashed, documents, split, by_sentence))[
                1
            ]
            if split == "train":
                self.trained_on = values["train"]
            else:
                self.held_out[split] = HeldOutText(**values)

    def measure_overlap(self, earlier: Fingerprints) -> None:
        """`earlier` is the text that the model has been trained on before this task."""
        self.seen_files = earlier[earlier < FILE_FINGERPRINT_LIMIT]
        seen = self.trained_on
        if len(earlier):
            seen = np.union1d(seen, earlier[earlier >= FILE_FINGERPRINT_LIMIT])
        self.seen_rates = {s: own.share_in(seen) for s, own in self.held_out.items() if len(seen)}

    def require_unseen(self, model: str) -> None:
        """A benchmark stays as it was published, whatever its own splits share."""
        name, is_benchmark = (
            self.identity["name"],
            not self.data_source or self.data_source.is_benchmark,
        )
        if len(self.seen_files) and self.data_source:
            self._require_other_files(self.data_source, model)
        for split, rate in reversed(self.seen_rates.items()):
            if rate <= MAX_SEEN_SHARE or split == HOLDOUT:  # which is no result
                continue
            if self.held_out[split].share_in(self.trained_on) > MAX_SEEN_SHARE:
                require(
                    is_benchmark,
                    f"{rate:.0%} of the {split} text of {name} is in its training split too. "
                    "Remove the copies, or give all of it as one file, which is split for you.",
                )
            else:
                is_whole = (
                    self.data_source
                    and UNSPLIT in self.data_source.files
                    and len(self.lengths) == 1
                )
                cure = "Pass --held_out to score the part that training leaves out, for any model."
                raise TiltError(
                    f"{model} was trained on {rate:.0%} of the {split} text of {name}. "
                    + (cure if is_whole else "Score it on other text.")
                )
        if {"validation", "test"} <= self.held_out.keys() and "train" in self.lengths:
            shared = self.held_out["test"].share_in(self.held_out["validation"].fingerprints)
            require(
                shared <= MAX_SEEN_SHARE or is_benchmark,
                f"{shared:.0%} of the test text of {name} is in its validation split too, which "
                "chooses the weights. Remove the copies, or leave the validation split out.",
            )

    def _require_other_files(self, dataset: DataSource, model: str) -> None:
        files = [path for split, own in dataset.files.items() if split != "train" for path in own]
        digests = list(map(file_digest, files))
        with suppress(TiltError), collecting_notes():  # it need not be text
            digests += TextReader(dataset).file_digests(files)[1]
        require(
            not np.isin(file_fingerprints(digests), self.seen_files).any(),
            f"{model} was pretrained on the file that {dataset.name} is scored on. Divide it into "
            "a folder of train, valid and test files, and give that folder to both commands.",
        )

    @classmethod
    def load(
        cls,
        data: Any,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> "Task":
        """Tokenize the loaded `data`. If `tokenizer` is None, build one from the training split."""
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
        """The head's own settings, for `TiltConfig`."""
        return {}

    def collate(self, split: str, rows: Ints) -> Batch:
        """The model's inputs for these examples, with their `labels`."""
        raise NotImplementedError

    def examples(self, split: str, count: int) -> list[list[int]]:
        """The ids of the first examples, as the model gets them."""
        batch = self.collate(split, np.arange(min(count, len(self.lengths[split]))))
        rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
        return [ids[mask.bool()].tolist() for ids, mask in rows]

    @classmethod
    def training_inputs(
        cls, adapter: ModelAdapter, model: PreTrainedModel, batch: Batch, shape: PaddedShape | None
    ) -> ModelInputs:
        """Prepare a collated batch for `loss`. This runs on the host, ahead of the step."""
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

        `forward` is `model`, as wrapped for mixed precision or for several processes.
        """
        if cls.is_lm:
            return adapter.lm_loss(model, forward, inputs, count)
        return forward(**inputs, num_items_in_batch=count).loss

    def metric_batches(self, split: str) -> list[Callable[[], Batch]]:
        """Return functions that collate a split in its order, for a user's `compute_metrics`."""
        rows = np.arange(len(self.lengths[split]))
        size = max(1, METRIC_TOKENS // self.longest)
        return [partial(self.collate, split, rows[at : at + size]) for at in rows[::size]]

    def outputs(self, model: PreTrainedModel, batch: Batch) -> Any:
        """Return the `predictions` that `Trainer` would gather from a batch."""
        inputs = {name: tensor for name, tensor in batch.items() if name != "labels"}
        return type(model).forward(model, **inputs).logits  # past any mixed-precision wrapper

    def predict(self, model: PreTrainedModel, batch: Batch) -> list[Record]:
        """One record for each example of the batch. A task may override `records` instead."""
        raise NotImplementedError

    def token_counts(self, tokens: int) -> dict[str, int]:
        """What to record beside the `tokens` that a run trained on."""
        return {}

    def metrics(self, split: str, records: list[Record]) -> Json:
        """The scores of a whole split, from its records in order."""
        raise NotImplementedError

    def facts(self) -> Json:
        """What the scores of every split must be read with, such as the vocabulary size."""
        return {}

    def warnings(self, metrics: Json) -> list[str]:
        """Why the scores of the splits in `metrics` may not mean what they seem to."""
        return []

    def save_predictions(self, run: Path, split: str, records: list[Record]) -> None:
        lines = (json.dumps(record) + "\n" for record in records)
        write_text(run / f"{split}_predictions.jsonl", "".join(lines))

    def score(self, model: PreTrainedModel, split: str) -> Scored:
        records = self.records(model, split)
        metrics = self.metrics(split, records)
        if split in self.seen_rates:
            metrics["seen_in_training_rate"] = self.seen_rates[split]
        if split in self.measures:
            metrics |= self.measures[split].metrics()
        metrics = {f"{split}_{name}": value for name, value in metrics.items()}
        if self.more_metrics:
            more = self.more_metrics(model, split, metrics)
            self.more_metric_names |= {name.removeprefix(f"{split}_") for name in more}
            metrics |= more
        return metrics, records

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        def run(rows: Ints) -> list[tuple[int, Record]]:
            batch = {
                name: part.to(model.device) for name, part in self.collate(split, rows).items()
            }
            return list(zip(rows.tolist(), self.predict(model, batch), strict=True))

        with evaluation_mode(model):
            parts = map_across_ranks(
                run, batches_by_length(self.lengths[split], self.scored_tokens)
            )
        found = dict(chain.from_iterable(parts))
        return [found[row] for row in range(len(found))]


class Scoring(Task):
    """A target that scores a language model as it is, with the model's own head."""

    is_lm = True
    added_tokens = 0


def _hashed(documents: Store[Passage], split: str, by_sentence: bool, _: Path) -> Json:
    if split == "train":
        return {"train": fingerprints(documents.rows[split])}
    starts = None if by_sentence else documents.starts(split)
    return dict(vars(HeldOutText.of(documents.rows[split], starts)))


def text_measure(
    documents: Store[Passage], split: str, tokenizer: PreTrainedTokenizerBase, ends: bool
) -> Measure:
    """The digest and the size are the text's own, and so the same for every model."""
    size = int(documents.rows[split].field("bytes").sum())
    digest = documents.digest(split, in_any_order=True)
    return Measure(digest, size, ends, tokenizer_digest(tokenizer))


@contextmanager
def evaluation_mode(model: torch.nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(was_training)


def map_across_ranks(work: Callable[[Job], Item], jobs: Sequence[Job]) -> list[Item]:
    """`work` on each job, once, shared among the processes. Each gets all results, in order."""
    if not is_distributed():
        return [work(job) for job in jobs]
    mine = range(torch.distributed.get_rank(), len(jobs), torch.distributed.get_world_size())
    done = dict(gather_object([(index, work(jobs[index])) for index in mine]))
    return [done[index] for index in range(len(jobs))]
