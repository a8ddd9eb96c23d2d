"""The optimizer and the schedule, the same for pretraining and transfer."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from tilt_hf.adapters.fused import holds_experts
from tilt_hf.config.presets import MUON_RATE, width_factor
from tilt_hf.config.run import RunConfig
from tilt_hf.storage import Json
from tilt_hf.training.engine.muon import Muon

DECAY_FRACTION = 0.4  # the share of a trapezoid in which the rate falls


def build_optimizer(
    model: torch.nn.Module, settings: RunConfig, learning_rate: float | None = None
) -> torch.optim.Optimizer:
    adam = {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}
    learning_rate = learning_rate or settings.learning_rate
    assert learning_rate  # a search over several passes each one in turn
    is_muon = settings.optimizer == "muon"
    fused = not any(parameter.is_complex() for parameter in model.parameters())
    return _create_optimizer(
        model, learning_rate, settings.weight_decay, is_muon, fused=fused, **adam
    )


def muon_optimizer(
    model: PreTrainedModel, learning_rate: float | None = None, weight_decay: float = 0.1
) -> torch.optim.Optimizer:
    """Muon for the body's matrices and AdamW for the rest, for `Trainer(optimizers=(this, None))`.

    Its `learning_rate` takes the place of the one in `TrainingArguments`. It is 7e-3 by default,
    and lower for a model that is wider than 128.
    """
    if learning_rate is None:
        learning_rate = MUON_RATE * width_factor(model.config.hidden_size)
    return _create_optimizer(model, learning_rate, weight_decay, True, betas=(0.9, 0.98), eps=1e-9)


def _create_optimizer(
    model: PreTrainedModel, rate: float, decay: float, is_muon: bool, **adam: Any
) -> torch.optim.Optimizer:
    """Over the trainable parameters. Biases and norms do not decay."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrices = _body_matrices(model) if is_muon else set()
    groups: list[Json] = [
        {
            "params": [p for p in trainable if p.ndim > 1 and id(p) not in matrices],
            "weight_decay": decay,
        },
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    orthogonalised = [p for p in trainable if id(p) in matrices]
    if not orthogonalised:
        return torch.optim.AdamW(groups, rate, **adam)
    groups = [group | {"muon": False} for group in groups]
    return Muon(
        [*groups, {"params": orthogonalised, "weight_decay": decay, "muon": True}], rate, **adam
    )


def _body_matrices(model: PreTrainedModel) -> set[int]:
    """Those that multiply. Tables, convolutions, and biases or decays with two axes do not."""
    found = set()
    for module in getattr(model, "base_model", model).modules():
        is_stack = holds_experts(module)
        for name, parameter in module.named_parameters(recurse=False):
            is_matrix = parameter.ndim == 2 and "weight" in name
            is_table = isinstance(module, torch.nn.Embedding)
            if (is_matrix and not is_table) or (is_stack and parameter.ndim == 3):
                found.add(id(parameter))
    return found


@dataclass(frozen=True)
class LearningRateSchedule:
    """The share of the peak learning rate at each update.

    `get_scheduler` holds state, starts at a rate of zero, and cannot wait for a lesson.
    """

    kind: str
    warmup: int
    steps: int

    @classmethod
    def from_settings(cls, settings: RunConfig, steps: int) -> "LearningRateSchedule":
        warmup = settings.warmup_steps
        return cls(
            settings.lr_scheduler_type, round(warmup * steps if warmup < 1 else warmup), steps
        )

    def __call__(self, done: int) -> float:
        """For the update that follows `done` others."""
        if done < self.warmup:
            return (done + 1) / self.warmup
        if self.kind == "noam":
            return math.sqrt(max(self.warmup, 1) / (done + 1))
        if self.kind == "trapezoid":
            return min(1, max(0, self.steps - done) / (DECAY_FRACTION * self.steps))
        progress = min(1, (done - self.warmup) / max(1, self.steps - self.warmup))
        if self.kind == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return 1 - progress if self.kind == "linear" else 1
