"""The target `classify`: a NILM task, or any table of texts and their classes."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter, ModelInputs
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.audit import best_accuracy, folding_ceiling
from tilt_hf.data.batches import Batch
from tilt_hf.data.files.refusals import error_with_fix
from tilt_hf.data.labelled import LabelledText, class_names, positive_class
from tilt_hf.data.nilm_files import nilm_task_for
from tilt_hf.data.store import Splits
from tilt_hf.errors import add_note, join_names, require
from tilt_hf.models.loss import classification_loss
from tilt_hf.seeding import permuted_indices, stream_key
from tilt_hf.storage import Json
from tilt_hf.tasks.labelled_texts import LabelledTexts, require_enough, with_training_rows
from tilt_hf.tasks.task import Record, SavedRun
from tilt_hf.tokens import Ints

_MOST_UNDECIDABLE = 0.01  # of the labels of a user's table
_IMBALANCE = 0.1  # by which the commonest class may exceed an equal share


class Classification(LabelledTexts):
    """Trains a head that chooses one of the classes.

    Attributes:
        classes: Each class's name, by its label in the data, in the order of the head's outputs.
        positive: The place of the class that F1 is of, if there are just two.
    """

    def __init__(
        self,
        splits: Splits[LabelledText],
        tokenizer: PreTrainedTokenizerBase,
        classes: dict[str, str],
        adapter: ModelAdapter,
        settings: TransferConfig,
    ) -> None:
        self.classes, self.positive = classes, positive_class(splits, classes)
        require(
            self.positive is not None or settings.metric_for_best_model != "f1",
            f"f1 is for two classes, and there are {len(classes):,}. Use macro_f1.",
        )
        super().__init__(splits, tokenizer, adapter, settings)

    @classmethod
    def for_training(
        cls,
        splits: Splits[LabelledText],
        tokenizer: PreTrainedTokenizerBase,
        adapter: ModelAdapter,
        settings: TransferConfig,
    ) -> Self:
        train, name = splits.examples["train"], splits.identity["name"]
        met = splits.cached("classes", None, lambda: {"met": [*{row.label for row in train}]})[
            "met"
        ]
        require(len(met) > 1, f"The training examples of {name} all have one label.")
        classes = class_names(settings.data, splits, met)
        if settings.train_size is not None:
            labels = [row.label for row in train]
            rows = balanced_sample(labels, settings.train_size, settings.seed)
            splits, sample = with_training_rows(splits, rows), Counter(labels[row] for row in rows)
            counts = [sample[label] for label in classes]
            if max(counts) - min(counts) > 1:
                add_note(f"A class ran out, so the sample is not balanced: it has {counts}.")

        task = cls(splits, tokenizer, classes, adapter, settings)
        if task.positive is not None and not splits.is_benchmark:
            add_note(f"F1 is that of the class {[*classes.values()][task.positive]!r}.")
        if not task.unknown_share:
            task._check_decidable(splits, train, settings)
        return task

    @classmethod
    def restore(cls, data: Splits[LabelledText], run: SavedRun) -> Self:
        config = run.adapter.config
        classes = dict(zip(config.data_labels, config.id2label.values(), strict=True))
        if data.source is None:  # a generated task, whose labels are the numbers of its classes
            theirs = class_names(run.settings.data, data, [])
            require(
                theirs == classes or list(classes) == list(classes.values()) == list(theirs),
                f"The classes of {run.settings.data} are not this run's, which are "
                f"{', '.join(classes.values())}.",
            )
        return cls(data, run.tokenizer, classes, run.adapter, run.settings)

    def targets(self, split: str, labels: list[str]) -> NDArray[Any]:
        places = {label: place for place, label in enumerate(self.classes)}
        if strange := sorted(set(labels) - places.keys()):
            raise error_with_fix(
                f"The {split} split has the label {join_names(map(repr, strange), 5)}, which no "
                "training example has. To leave such rows out, pass:",
                {"classes": list(self.classes)},
            )
        return np.array([places[label] for label in labels])

    def _check_decidable(
        self, splits: Splits[LabelledText], train: Sequence[LabelledText], settings: TransferConfig
    ) -> None:
        """Refuse a tokenizer that loses what decides the labels, unless this is a benchmark."""

        def ceilings() -> Json:
            rows = list(splits.examples["validation"])
            labels = [row.label for row in rows]
            ids = self.ids["validation"]
            tokens = (row.tobytes() for row in np.split(np.asarray(ids.values), ids.offsets[1:-1]))
            by_tokens = best_accuracy(tokens, labels)
            by_case = folding_ceiling(train, self.tokenizer, nilm_task_for(settings.data))
            by_text = best_accuracy(((row.text, row.pair) for row in rows), labels)
            return {"tokens": min(by_tokens, by_case), "text": by_text}

        best = splits.cached("ceilings", self.key, ceilings)
        lost = best["text"] - best["tokens"]
        problem = (
            "The tokenizer loses what decides some labels, such as case, so no model can pass an "
            f"accuracy of about {math.floor(1000 * best['tokens']) / 10}%."
        )
        is_meant = splits.is_benchmark or settings.max_length
        require(lost <= _MOST_UNDECIDABLE or is_meant, f"{problem} Use another model.")
        if lost > 0.001:
            add_note(problem)

    def head_config(self) -> Json:
        names = list(self.classes.values())
        return {
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
            "data_labels": list(self.classes),
        }

    @classmethod
    def loss(
        cls,
        adapter: ModelAdapter,
        model: PreTrainedModel,
        forward: torch.nn.Module,
        inputs: ModelInputs,
        count: torch.Tensor | int,
    ) -> torch.Tensor:
        """Stock heads average over their own part of a batch, which is wrong once it is split."""
        labels = inputs.pop("labels")
        return classification_loss(forward(**inputs).logits, labels, count)

    def predict(self, model: PreTrainedModel, batch: Batch) -> list[Record]:
        predictions = self.outputs(model, batch).argmax(1)
        pairs = zip(predictions.tolist(), batch["labels"].tolist(), strict=True)
        return [{"prediction": prediction, "label": label} for prediction, label in pairs]

    def without_label(self, record: Json) -> Json:
        name = list(self.classes.values())[record["prediction"]]
        return {"prediction": record["prediction"], "class": name}

    def metrics(self, split: str, records: list[Record]) -> Json:
        return class_scores(records, self.positive)

    def warnings(self, metrics: Json) -> list[str]:
        return accuracy_warnings(metrics, len(self.classes))


def class_scores(records: list[Record], positive: int | None) -> Json:
    """Return the accuracy, F1 and Matthews correlation of records that have class ids."""
    from tilt_hf.tasks.metrics import ClassificationScores

    return ClassificationScores(keep_in_memory=True).compute(
        predictions=[record["prediction"] for record in records],
        references=[record["label"] for record in records],
        pos_label=positive,
    )


def accuracy_warnings(metrics: Json, classes: int) -> list[str]:
    """Say why the accuracy of the split that has the final score may mislead."""
    split = next((s for s in ("test", "validation") if f"{s}_accuracy" in metrics), None)
    if split is None:
        return []
    low, majority = metrics[f"{split}_accuracy_low"], metrics[f"{split}_majority_accuracy"]
    warnings = []
    if low <= majority:
        warnings.append(
            f"The {split} accuracy is not clearly above the {majority:.1%} that always giving "
            "the commonest class scores."
        )
    if majority > 1 / classes + _IMBALANCE:
        warnings.append(
            f"One class is {majority:.1%} of the {split} examples, so read the balanced "
            "accuracy beside the accuracy."
        )
    return warnings


def balanced_sample(labels: list[str], size: int, seed: int) -> Ints:
    """Take each class in turn, in the seed's order, so that a smaller sample is a prefix."""
    require_enough(size, len(labels))
    order = permuted_indices(
        np.arange(len(labels)), len(labels), stream_key(seed, "training sample")
    )
    taken: Counter[str] = Counter()
    turns = []
    for row in order:
        turns.append(taken[labels[row]])
        taken[labels[row]] += 1
    return order[np.argsort(turns, kind="stable")][:size]
