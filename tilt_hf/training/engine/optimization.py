"""The optimizer and the schedule, the same for pretraining and transfer."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from tilt_hf.config.presets import MUON_RATE, width_factor
from tilt_hf.config.run import RunConfig
from tilt_hf.families.fused import holds_experts
from tilt_hf.storage import Json

DECAYING = 0.4  # the share of a trapezoid in which the rate falls
_MOMENTUM = "momentum_buffer"


class Muon(torch.optim.Optimizer):
    """torch's Muon for the groups that are marked `muon`, and its AdamW for the others.

    It is one optimizer with one rate, since Muon's updates are scaled to the size of AdamW's. A
    parameter that stacks a matrix for each expert is taken one matrix at a time.
    """

    def __init__(self, groups: list[Json], lr: float, **adam: Any) -> None:
        matrices, others = ([g for g in groups if g["muon"] == kind] for kind in (True, False))
        self.muon = torch.optim.Muon([torch.zeros(1, 1)], lr, adjust_lr_fn="match_rms_adamw")
        self.adam = torch.optim.AdamW(others, lr, **adam) if others else None
        super().__init__([*others, *(self.muon.defaults | g for g in matrices)], {"lr": lr})

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        # Loading a state replaces the groups and the state, so both are handed over at each step.
        self.muon.state = defaultdict(dict)
        self.muon.param_groups = [
            group | {"params": [one for p in group["params"] for one in self._matrices(p)]}
            for group in self.param_groups
            if group["muon"]
        ]
        self.muon.step()
        if self.adam:
            self.adam.param_groups = [group for group in self.param_groups if not group["muon"]]
            self.adam.state = self.state
            self.adam.step()
        return loss

    def _matrices(self, parameter: torch.Tensor) -> Iterator[torch.Tensor]:
        """Views of it, each with its own part of the gradient and of the momentum."""
        if parameter.grad is None:
            return
        state = self.state[parameter]
        if _MOMENTUM not in state:
            state[_MOMENTUM] = torch.zeros_like(parameter)
        wholes = (parameter.detach(), parameter.grad, state[_MOMENTUM])
        parts = zip(*wholes, strict=True) if parameter.ndim == 3 else [wholes]
        for matrix, gradient, momentum in parts:
            matrix.grad, self.muon.state[matrix] = gradient, {_MOMENTUM: momentum}
            yield matrix


def build_optimizer(model: torch.nn.Module, settings: RunConfig) -> torch.optim.Optimizer:
    adam = {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}
    assert settings.learning_rate  # a search over several gives each to a run of its own
    is_muon = settings.optimizer == "muon"
    return _optimizer(
        model, settings.learning_rate, settings.weight_decay, is_muon, fused=True, **adam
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
    return _optimizer(model, learning_rate, weight_decay, True, betas=(0.9, 0.98), eps=1e-9)


def _optimizer(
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
class Schedule:
    """The share of the peak learning rate at each update.

    `get_scheduler` holds state, starts at a rate of zero, and cannot wait for a lesson.
    """

    kind: str
    warmup: int
    steps: int

    @classmethod
    def of(cls, settings: RunConfig, steps: int) -> "Schedule":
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
            return min(1, max(0, self.steps - done) / (DECAYING * self.steps))
        progress = min(1, (done - self.warmup) / max(1, self.steps - self.warmup))
        if self.kind == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return 1 - progress if self.kind == "linear" else 1
