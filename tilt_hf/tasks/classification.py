"""The task `classify` trains a classifier on a built-in benchmark or a table of labelled texts."""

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

_MAX_LOST_ACCURACY = 0.01  # how much accuracy a tokenizer may cost on a user's own data
_IMBALANCE = 0.1  # how far the largest class may exceed an equal share without a warning


class Classification(LabelledTexts):
    """A task that trains a head to assign each text to one class.

    Attributes:
        classes: A map from each label in the data to its class name, in the order of the head's
            outputs.
        positive: The index of the class whose F1 is reported, or None if there are more than two
            classes.
    """

    def __init__(
        self,
        splits: Splits[LabelledText],
        tokenizer: PreTrainedTokenizerBase,
        classes: dict[str, str],
        adapter: ModelAdapter,
        settings: TransferConfig,
    ) -> None:
        self.classes = classes
        self.positive = positive_class(splits, classes)
        require(
            self.positive is not None or settings.metric_for_best_model != "f1",
            "metric_for_best_model is f1, which needs exactly two classes, but the data has "
            f"{len(classes):,}. Use macro_f1 instead.",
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
        train = splits.examples["train"]
        name = splits.identity["name"]
        cached = splits.cached("classes", None, lambda: {"met": [*{row.label for row in train}]})
        seen_labels = cached["met"]
        require(
            len(seen_labels) > 1,
            f"All the training examples of {name} have the same label. A classifier needs at "
            "least two classes.",
        )
        classes = class_names(settings.data, splits, seen_labels)
        if settings.train_size is not None:
            labels = [row.label for row in train]
            rows = balanced_sample(labels, settings.train_size, settings.seed)
            splits = with_training_rows(splits, rows)
            sample = Counter(labels[row] for row in rows)
            counts = [sample[label] for label in classes]
            if max(counts) - min(counts) > 1:
                add_note(
                    "One class has too few examples, so the sample of train_size examples is not "
                    f"balanced. Its class sizes are {counts}."
                )

        task = cls(splits, tokenizer, classes, adapter, settings)
        if task.positive is not None and not splits.is_benchmark:
            add_note(
                f"F1 is computed with {[*classes.values()][task.positive]!r} as the positive class."
            )
        if not task.unknown_share:
            task._check_decidable(splits, train, settings)
        return task

    @classmethod
    def restore(cls, data: Splits[LabelledText], run: SavedRun) -> Self:
        config = run.adapter.config
        classes = dict(zip(config.data_labels, config.id2label.values(), strict=True))
        if data.source is None:  # a generated task, whose labels are the numbers of its classes
            data_classes = class_names(run.settings.data, data, [])
            require(
                data_classes == classes
                or list(classes) == list(classes.values()) == list(data_classes),
                f"The classes of {run.settings.data} differ from those that this run was trained "
                f"on, which are {', '.join(classes.values())}. Score the run on data with those "
                "classes.",
            )
        return cls(data, run.tokenizer, classes, run.adapter, run.settings)

    def targets(self, split: str, labels: list[str]) -> NDArray[Any]:
        class_ids = {label: index for index, label in enumerate(self.classes)}
        if unseen := sorted(set(labels) - class_ids.keys()):
            raise error_with_fix(
                f"The {split} split has the label {join_names(map(repr, unseen), 5)}, which no "
                "training example has. To leave such rows out, pass:",
                {"classes": list(self.classes)},
            )
        return np.array([class_ids[label] for label in labels])

    def _check_decidable(
        self, splits: Splits[LabelledText], train: Sequence[LabelledText], settings: TransferConfig
    ) -> None:
        """Refuse a tokenizer that discards information on which the labels depend, such as case.

        If the data is a published benchmark, or the user set `max_length`, the run continues with a
        note to the user instead.
        """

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
            "The tokenizer discards information that some labels depend on, such as upper and "
            "lower case, so no model can reach an accuracy above about "
            f"{math.floor(1000 * best['tokens']) / 10}%."
        )
        is_allowed = splits.is_benchmark or settings.max_length
        require(
            lost <= _MAX_LOST_ACCURACY or is_allowed,
            f"{problem} Use a model with another tokenizer.",
        )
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
        """Return the cross-entropy, divided by the `count` of examples in the whole update.

        The heads in `transformers` average over the examples that they see, which is wrong when a
        batch is split across accumulation steps or processes.
        """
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
    """Return the accuracy, F1 and Matthews correlation of the examples in `records`.

    Each is a dict with the class ids `prediction` and `label`. F1 is for the class `positive`.
    """
    from tilt_hf.tasks.metrics import ClassificationScores

    return ClassificationScores(keep_in_memory=True).compute(
        predictions=[record["prediction"] for record in records],
        references=[record["label"] for record in records],
        pos_label=positive,
    )


def accuracy_warnings(metrics: Json, classes: int) -> list[str]:
    """Return warnings if the final accuracy is near the majority baseline or classes are uneven."""
    split = next((s for s in ("test", "validation") if f"{s}_accuracy" in metrics), None)
    if split is None:
        return []
    low = metrics[f"{split}_accuracy_low"]
    majority = metrics[f"{split}_majority_accuracy"]
    warnings = []
    if low <= majority:
        warnings.append(
            f"The {split} accuracy is not clearly above the {majority:.1%} that always giving "
            "the commonest class scores."
        )
    if majority > 1 / classes + _IMBALANCE:
        warnings.append(
            f"One class makes up {majority:.1%} of the {split} examples, so look at the balanced "
            "accuracy as well as the accuracy."
        )
    return warnings


def balanced_sample(labels: list[str], size: int, seed: int) -> Ints:
    """Return the indices of `size` examples, with the classes as evenly represented as possible.

    The examples are shuffled by `seed`, and then taken from each class in turn. A smaller sample is
    therefore a prefix of a larger one.
    """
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
