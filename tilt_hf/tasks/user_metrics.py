"""Calls a user's `compute_metrics` with the same predictions that `Trainer` would give it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from transformers import EvalPrediction, PreTrainedModel

from tilt_hf.config.fields import FUNCTIONS
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch
from tilt_hf.errors import require
from tilt_hf.storage import Json, value_digest
from tilt_hf.tasks.task import Task, evaluation_mode, map_across_ranks
from tilt_hf.tokens import IGNORE
from tilt_hf.user_code import code_digest, is_import_path, load_function

_MAX_LOGITS = 2**29  # the most logits to gather for one split, which take 2 GB
PREFIX = "custom_"  # this is added to a user's metric if the task has one of the same name


@dataclass(frozen=True)
class UserMetrics:
    """Holds a run's `compute_metrics` and `preprocess_logits_for_metrics` functions."""

    compute: Callable[[EvalPrediction], Mapping[str, Any]]
    preprocess: Callable[[Any, torch.Tensor], Any] | None
    sha256: str  # the digest of both functions' code

    @classmethod
    def of(cls, settings: TransferConfig) -> "UserMetrics":
        compute, preprocess = (_resolve_function(settings, name) for name in FUNCTIONS)
        return cls(compute[0], preprocess[0], value_digest([compute[1], preprocess[1]]))

    def add_to(self, task: Task) -> None:
        """Make `task` report these metrics too. Raise an error if the logits would be too large."""
        task.more_metrics = partial(self.score, task)
        for split in task.lengths.keys() - {"train"}:
            lengths = task.lengths[split]
            positions = max(len(lengths) * task.longest, int(lengths.sum()))
            logits = positions * len(task.tokenizer)
            require(
                self.preprocess or not task.is_lm or logits <= _MAX_LOGITS,
                f"compute_metrics would get {4 * logits / 1e9:,.0f} GB of logits from the {split} "
                "split. Reduce each batch first, as with "
                "preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1).",
            )

    def score(self, task: Task, model: PreTrainedModel, split: str, task_metrics: Json) -> Json:
        """Return the user's metrics for a split, renaming any that clash with `task_metrics`."""

        def predict(collate: Callable[[], Batch]) -> tuple[Any, np.ndarray]:
            batch = {name: tensor.to(model.device) for name, tensor in collate().items()}
            outputs = task.outputs(model, batch)
            if self.preprocess:
                outputs = self.preprocess(outputs, batch["labels"])
            parts = outputs if isinstance(outputs, tuple) else (outputs,)
            return [part.cpu().numpy() for part in parts], batch["labels"].cpu().numpy()

        with evaluation_mode(model):
            outputs, labels = zip(
                *map_across_ranks(predict, task.metric_batches(split)), strict=True
            )
        predictions = tuple(map(_concatenate, zip(*outputs, strict=True)))
        prediction = EvalPrediction(
            predictions if len(predictions) > 1 else predictions[0], _concatenate(labels)
        )
        scores = self.compute(prediction)
        require(
            isinstance(scores, Mapping),
            f"compute_metrics must return a dict of numbers, not {type(scores).__name__}.",
        )
        metrics = {}
        for name, value in scores.items():
            number = value.item() if getattr(value, "ndim", None) == 0 else value
            require(
                isinstance(number, Real),
                f"compute_metrics returned {value!r:.40} for {name}, but each metric must be a "
                "single number.",
            )
            is_taken = f"{split}_{name}" in task_metrics or name == "loss"
            key = f"{split}_{PREFIX * is_taken}{name}"
            metrics[key] = float(number) if math.isfinite(number) else None
        return metrics


def _resolve_function(settings: TransferConfig, name: str) -> tuple[Any, str | None]:
    """Return the function that the setting `name` holds or names, and the digest of its code."""
    value = settings.value_of(name)
    if not isinstance(value, str):
        return value, value and code_digest(value)
    require(is_import_path(value), f"{name} must be a function, or FILE.py:FUNCTION, not {value}.")
    loaded = load_function(value)
    return loaded.kind, loaded.digest


def _concatenate(batches: tuple[np.ndarray, ...]) -> np.ndarray:
    """Concatenate batches, padding their second axis with -100 as `Trainer` does."""
    if batches[0].ndim < 2:
        return np.concatenate(batches)
    width = max(batch.shape[1] for batch in batches)
    shape = (sum(map(len, batches)), width, *batches[0].shape[2:])
    joined = np.full(shape, IGNORE, batches[0].dtype)
    start = 0
    for batch in batches:
        joined[start : start + len(batch), : batch.shape[1]] = batch
        start += len(batch)
    return joined
