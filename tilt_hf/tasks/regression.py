"""The task `regress` learns to predict a number for each text, or for each pair of texts."""

from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter, ModelInputs
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch
from tilt_hf.data.labelled import LabelledText
from tilt_hf.data.store import Splits
from tilt_hf.errors import require
from tilt_hf.models.loss import classification_loss
from tilt_hf.storage import Json
from tilt_hf.tasks.classification import balanced_sample
from tilt_hf.tasks.labelled_texts import LabelledTexts, with_training_rows
from tilt_hf.tasks.task import Record, SavedRun

REGRESSION_HEAD: Json = {"id2label": {0: "score"}, "label2id": {"score": 0}}
REGRESSION_HEAD |= {"problem_type": "regression"}


class Regression(LabelledTexts):
    """A task that trains a head with one output to minimise the mean squared error."""

    @classmethod
    def for_training(
        cls,
        splits: Splits[LabelledText],
        tokenizer: PreTrainedTokenizerBase,
        adapter: ModelAdapter,
        settings: TransferConfig,
    ) -> Self:
        if settings.train_size is not None:
            one_class = [""] * len(splits.examples["train"])
            rows = balanced_sample(one_class, settings.train_size, settings.seed)
            splits = with_training_rows(splits, rows)
        return cls(splits, tokenizer, adapter, settings)

    @classmethod
    def restore(cls, data: Splits[LabelledText], run: SavedRun) -> Self:
        return cls(data, run.tokenizer, run.adapter, run.settings)

    def targets(self, split: str, labels: list[str]) -> NDArray[Any]:
        require(
            len(set(labels)) > 1,
            f"Every label of the {split} split is {labels[0]}, so no correlation is defined. Give "
            "that split more examples.",
        )
        return np.array(labels, np.float32)

    def head_config(self) -> Json:
        return REGRESSION_HEAD | {"data_labels": []}

    @classmethod
    def loss(
        cls,
        adapter: ModelAdapter,
        model: PreTrainedModel,
        forward: torch.nn.Module,
        inputs: ModelInputs,
        count: torch.Tensor | int,
    ) -> torch.Tensor:
        labels = inputs.pop("labels")
        return classification_loss(forward(**inputs).logits, labels, count, "regression")

    def predict(self, model: PreTrainedModel, batch: Batch) -> list[Record]:
        predictions = self.outputs(model, batch)[:, 0]
        pairs = zip(predictions.tolist(), batch["labels"].tolist(), strict=True)
        return [{"prediction": prediction, "label": label} for prediction, label in pairs]

    def metrics(self, split: str, records: list[Record]) -> Json:
        from tilt_hf.tasks.metrics import RegressionScores

        return RegressionScores(keep_in_memory=True).compute(
            predictions=[record["prediction"] for record in records],
            references=[record["label"] for record in records],
        )
