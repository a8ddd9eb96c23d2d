"""Defines `CustomTask`, the base class for a transfer task that a user writes."""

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
    """The base class for your own transfer task, on the rows of any table or dataset.

    A subclass sets `model_class`, defines `encode` and `metrics`, and is decorated with
    `register_task`. The library splits the data, checks it for overlap, freezes the pretrained
    layers, trains, keeps the best weights and saves the run.

    Attributes:
        model_class: The model class for tilt_hf's own encoders. It may be one such as
            `TiltForSequenceClassification`, or your own subclass of `TiltPreTrainedModel`. Given
            `labels`, it must return their mean `loss`.
        auto_class: The `Auto` class that adds the head to any other architecture.
        is_lm: Whether the head is that of a causal language model, whose labels are shifted.
        tokenizer: The tokenizer that the run was given, or else the result of `build_tokenizer`.
        settings: The run's `TransferConfig`.

    Examples:
        >>> from statistics import fmean
        >>> from tilt_hf import CustomTask, Metric, TiltForSequenceClassification, register_task
        >>> @register_task("is_long", metrics=[Metric("accuracy", "accuracy (%)")])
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
        """Build a tokenizer from the training rows, for a run that was given none.

        Args:
            rows: The rows of the training split, each a dictionary of columns.

        Returns:
            The tokenizer. By default it is a word-level one, with the words in the column
            `text_column`.

        Raises:
            TiltError: If the rows have no such column.
        """
        column = self.settings.text_column
        require(
            column in rows[0],
            f"The data has no column {column!r} to build a tokenizer from. Set text_column to the "
            "column that holds the text, pass a tokenizer, or define "
            f"{type(self).__name__}.build_tokenizer.",
        )
        return corpus_tokenizer((row[column] for row in rows), self.settings.vocab_size)

    @abstractmethod
    def encode(self, row: Json) -> dict[str, Any]:
        """Turn one row of the data into the model's input and its labels.

        Args:
            row: A dictionary of the row's columns.

        Returns:
            A dictionary with `input_ids` and `labels`. The labels are a single value, or a list
            with one value for each token.
        """

    @abstractmethod
    def metrics(self, split: str, records: list[Record]) -> Json:
        """Compute the scores of one split.

        Args:
            split: The name of the split, such as `"test"`.
            records: What `predict` returned for each row of the split, in order.

        Returns:
            The scores by name. They must include the metrics given to `register_task`.
        """

    def head_config(self) -> Json:
        """Return the config values that the head needs.

        Returns:
            Values such as `num_labels`. By default there are none.
        """
        return {}

    def collate(self, split: str, rows: Ints) -> Batch:
        return self.collator([self.rows[split][row] for row in rows])

    def predict(self, model: PreTrainedModel, batch: Batch) -> list[Record]:
        """Run the model on a batch, and describe the result for each row.

        Args:
            model: The model, in evaluation mode.
            batch: The padded tensors, including `labels`.

        Returns:
            One dictionary of plain JSON values for each row. By default it holds the `label` and
            the `prediction`. The prediction is the likeliest class, or the model's output itself if
            the label is a float. If there is a label for each token, both are lists, without the
            positions whose label is -100.
        """
        logits = self.outputs(model, batch)
        labels = batch["labels"]
        predictions = logits.view_as(labels) if labels.is_floating_point() else logits.argmax(-1)
        if self.is_lm:
            predictions = predictions[:, :-1]
            labels = labels[:, 1:]
        records = []
        for prediction, label in zip(predictions, labels, strict=True):
            mask = label != IGNORE if label.ndim else ...
            records.append({"prediction": prediction[mask].tolist(), "label": label[mask].tolist()})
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
