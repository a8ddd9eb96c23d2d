"""The optimizer and the schedule, the same for pretraining and transfer."""

import math
from dataclasses import dataclass

import torch

from tilt_hf.settings.common import RunSettings


def build_optimizer(model: torch.nn.Module, settings: RunSettings) -> torch.optim.AdamW:
    """AdamW over the trainable parameters. Biases and norms do not decay."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if p.ndim > 1], "weight_decay": settings.weight_decay},
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
    betas = (settings.adam_beta1, settings.adam_beta2)
    return torch.optim.AdamW(
        [group for group in groups if group["params"]],
        settings.learning_rate,
        betas,
        settings.adam_epsilon,
        fused=True,
    )


@dataclass(frozen=True)
class Schedule:
    """The share of the peak learning rate at each update. It holds no state."""

    kind: str
    warmup: int
    steps: int

    @classmethod
    def of(cls, settings: RunSettings, steps: int) -> "Schedule":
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
        progress = min(1, (done - self.warmup) / max(1, self.steps - self.warmup))
        if self.kind == "cosine":
            return (1 + math.cos(math.pi * progress)) / 2
        return 1 - progress if self.kind == "linear" else 1
