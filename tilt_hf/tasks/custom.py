"""`CustomTask`: the base class of a user's own target."""

from abc import ABC, abstractmethod
from typing import Any, Self

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter, ModelInputs
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch
from tilt_hf.data.collators import DataCollatorForCausalLM, DataCollatorForClassification
from tilt_hf.data.examples import row_content, row_text
from tilt_hf.data.store import Splits
from tilt_hf.data.tokenizers import corpus_tokenizer
from tilt_hf.errors import require
from tilt_hf.models.loss import divide_by_item_count
from tilt_hf.storage import Json
from tilt_hf.tasks.task import Record, Task
from tilt_hf.tokens import IGNORE, Ints


class CustomTask(Task, ABC):
    """A target of your own, over the rows of any table or dataset. See `register_task`.

    A subclass names its head, and defines `encode` and `metrics`. The library splits the data,
    checks it for overlap, freezes the body, trains, keeps the best weights and saves the run.

    Attributes:
        model_class: The head for our encoders, such as `TiltForSequenceClassification` or your own
            subclass of `TiltPreTrainedModel`. Given `labels`, it returns their mean `loss`.
        auto_class: The `Auto` class of the head for any other architecture.
        is_lm: Whether that head is a causal language model's, whose labels are shifted.
        tokenizer: The one that the run was given, or else that of `build_tokenizer`.
        settings: The run's `TransferConfig`.

    Examples:
        >>> @register_task("length", metrics=[Metric("accuracy", "accuracy (%)")])
        ... class IsLong(CustomTask):
        ...     model_class = TiltForSequenceClassification
        ...
        ...     def encode(self, row):
        ...         ids = self.tokenizer(row["text"])["input_ids"]
        ...         return {"input_ids": ids, "labels": int(len(ids) > 10)}
        ...
        ...     def metrics(self, split, records):
        ...         return {"accuracy": fmean(r["prediction"] == r["label"] for r in records)}
    """

    added_tokens = 0
    scored_tokens = 2048

    def __init__(
        self,
        splits: Splits[Json],
        settings: TransferConfig,
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> None:
        self.settings = settings
        if tokenizer is None:
            tokenizer = self.build_tokenizer(list(splits.examples["train"]))
        self.tokenizer = tokenizer
        self.rows = {split: list(map(self.encode, rows)) for split, rows in splits.examples.items()}
        require(
            all({"input_ids", "labels"} <= rows[0].keys() for rows in self.rows.values()),
            f"{type(self).__name__}.encode must return a dict with input_ids and labels.",
        )
        lengths = {
            split: np.array([len(row["input_ids"]) for row in rows])
            for split, rows in self.rows.items()
        }
        super().__init__(tokenizer, splits.identity, lengths)
        self.watch_examples(splits, lambda row: row_text(row, settings.text_column), row_content)
        collator = DataCollatorForCausalLM if self.is_lm else DataCollatorForClassification
        self.collator = collator(tokenizer)

    @classmethod
    def load(
        cls,
        data: Splits[Json],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        return cls(data, settings, tokenizer)

    def build_tokenizer(self, rows: list[Json]) -> PreTrainedTokenizerBase:
        """Build a tokenizer from the training rows. By default it has the words of their text."""
        column = self.settings.text_column
        require(
            column in rows[0],
            f"The data has no column {column!r}. Name one with text_column, give a tokenizer, or "
            f"define {type(self).__name__}.build_tokenizer.",
        )
        return corpus_tokenizer((row[column] for row in rows), self.settings.vocab_size)

    @abstractmethod
    def encode(self, row: Json) -> dict[str, Any]:
        """Return a row's `input_ids` and `labels`, which is one value or one for each token."""

    @abstractmethod
    def metrics(self, split: str, records: list[Record]) -> Json:
        """Return the scores of a split, from what `predict` gave for each of its rows, in order."""

    def head_config(self) -> Json:
        """Return the values that the head needs in its config, such as `num_labels`."""
        return {}

    def collate(self, split: str, rows: Ints) -> Batch:
        return self.collator([self.rows[split][row] for row in rows])

    def predict(self, model: PreTrainedModel, batch: Batch) -> list[Record]:
        """Return one record of plain values for each row of a batch.

        By default it has the `label` and the `prediction`, which is the likeliest class, or the
        output itself for a label that is a float. With labels for tokens, both are lists, without
        the positions whose label is -100.
        """
        logits, labels = self.outputs(model, batch), batch["labels"]
        predictions = logits.view_as(labels) if labels.is_floating_point() else logits.argmax(-1)
        if self.is_lm:
            predictions, labels = predictions[:, :-1], labels[:, 1:]
        records = []
        for prediction, label in zip(predictions, labels, strict=True):
            kept = label != IGNORE if label.ndim else ...
            records.append({"prediction": prediction[kept].tolist(), "label": label[kept].tolist()})
        return records

    @classmethod
    def loss(
        cls,
        adapter: ModelAdapter,
        model: PreTrainedModel,
        forward: torch.nn.Module,
        inputs: ModelInputs,
        count: torch.Tensor | int,
    ) -> torch.Tensor:
        if cls.is_lm:
            return super().loss(adapter, model, forward, inputs, count)
        targets = (inputs["labels"] != IGNORE).sum()
        return divide_by_item_count(
            forward(**inputs).loss.where(targets > 0, 0) * targets, 0, count
        )
