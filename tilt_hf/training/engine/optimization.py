"""This module builds the optimizer and the learning rate schedule for pretraining and transfer."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from tilt_hf.adapters.fused import holds_experts
from tilt_hf.config.presets import EMBEDDING_EPSILON, MUON_RATE, width_factor
from tilt_hf.config.run import RunConfig
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.storage import Json
from tilt_hf.training.engine.muon import Muon
from tilt_hf.training.engine.tied_tables import TiedTables, tied_tables

DECAY_FRACTION = 0.4  # The trapezoid schedule decays over this final fraction of the steps.


def build_optimizer(
    model: torch.nn.Module, settings: RunConfig, learning_rate: float | None = None
) -> torch.optim.Optimizer:
    """Return the optimizer that the settings ask for. `learning_rate` overrides their value."""
    adam = {"betas": (settings.adam_beta1, settings.adam_beta2), "eps": settings.adam_epsilon}
    learning_rate = learning_rate or settings.learning_rate
    assert learning_rate  # A search over `learning_rates` passes each of them in turn.
    is_muon = settings.optimizer == "muon"
    fused = not any(parameter.is_complex() for parameter in model.parameters())
    tying = table_settings(settings)
    tables = tied_tables(model, *tying) if tying else None
    return _create_optimizer(
        model, learning_rate, settings.weight_decay, is_muon, tables, fused=fused, **adam
    )


def table_settings(settings: RunConfig) -> tuple[bool | None, float] | None:
    """Return the last two arguments of `tied_tables`, or None if the settings ask for neither."""
    if not isinstance(settings, TransferConfig):
        return None
    tie = settings.tie_embeddings
    if tie is None and settings.embedding_init != "mixture":
        tie = False
    if tie is False and not settings.embedding_epsilon:
        return None
    return tie, settings.embedding_epsilon


def muon_optimizer(
    model: PreTrainedModel,
    learning_rate: float | None = None,
    weight_decay: float = 0.1,
    *,
    tie_embeddings: bool | None = None,
    embedding_epsilon: float = EMBEDDING_EPSILON,
) -> torch.optim.Optimizer:
    """Return an optimizer that uses Muon for the body's weight matrices and AdamW for all else.

    Muon orthogonalises the update of each weight matrix. AdamW updates the embeddings, the output
    head, biases, norms and convolutions. To use the optimizer in a `Trainer`, pass
    `optimizers=(optimizer, None)`.

    `warm_start` gives a separate output layer the same values as the embeddings. This optimizer
    then keeps the two equal, as if they were tied, because otherwise the model soon forgets how to
    copy. The model's config does not change.

    Args:
        model: The model to train. Only parameters that require a gradient are optimized.
        learning_rate: The peak learning rate, which replaces the one in `TrainingArguments`. The
            default is 7e-3, and is lower for a model whose hidden size is above 128.
        weight_decay: The weight decay of matrices. Biases and norms do not decay.
        tie_embeddings: Whether to keep a separate output layer equal to the embeddings. By default
            this is done if they are equal at the first step. True first overwrites the output layer
            with the embeddings, and False lets the two train apart.
        embedding_epsilon: Adam's epsilon for tied embeddings, as a fraction of the root mean square
            of their gradient. It protects the embeddings of rare tokens, and 0 turns it off.

    Returns:
        A torch optimizer.

    Raises:
        TiltError: If `tie_embeddings` is true, but the model has no output layer that can be tied.

    Examples:
        >>> from tilt_hf import TiltConfig, TiltForCausalLM, muon_optimizer
        >>> model = TiltForCausalLM(TiltConfig(vocab_size=100, hidden_size=64))
        >>> optimizer = muon_optimizer(model)
        >>> optimizer.param_groups[0]["lr"]
        0.007
    """
    if learning_rate is None:
        learning_rate = MUON_RATE * width_factor(model.config.hidden_size)
    tables = tied_tables(model, tie_embeddings, embedding_epsilon)
    return _create_optimizer(
        model, learning_rate, weight_decay, True, tables, betas=(0.9, 0.98), eps=1e-9
    )


def _create_optimizer(
    model: PreTrainedModel,
    learning_rate: float,
    weight_decay: float,
    is_muon: bool,
    tables: TiedTables | None,
    **adam: Any,
) -> torch.optim.Optimizer:
    """Return AdamW or Muon for the trainable parameters, without decay on biases and norms."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    matrix_ids = _body_matrices(model) if is_muon else set()
    groups: list[Json] = [
        {
            "params": [p for p in trainable if p.ndim > 1 and id(p) not in matrix_ids],
            "weight_decay": weight_decay,
        },
        {"params": [p for p in trainable if p.ndim <= 1], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    orthogonalised = [p for p in trainable if id(p) in matrix_ids]
    if not orthogonalised and not tables:
        return torch.optim.AdamW(groups, learning_rate, **adam)
    groups = [group | {"muon": False} for group in groups]
    if orthogonalised:
        groups.append({"params": orthogonalised, "weight_decay": weight_decay, "muon": True})
    return Muon(groups, learning_rate, tables, **adam)


def _body_matrices(model: PreTrainedModel) -> set[int]:
    """Return the `id()` of each weight matrix of the model's body, which Muon will update.

    Embedding tables, convolutions, and two-dimensional biases or decay rates are left out.
    """
    matrix_ids = set()
    for module in getattr(model, "base_model", model).modules():
        has_experts = holds_experts(module)
        for name, parameter in module.named_parameters(recurse=False):
            is_matrix = parameter.ndim == 2 and "weight" in name
            is_embedding = isinstance(module, torch.nn.Embedding)
            if (is_matrix and not is_embedding) or (has_experts and parameter.ndim == 3):
                matrix_ids.add(id(parameter))
    return matrix_ids


@dataclass(frozen=True)
class LearningRateSchedule:
    """This schedule gives the fraction of the peak learning rate to use at each step.

    `transformers.get_scheduler` is not used because it holds state, starts at a learning rate of
    zero, and cannot pause. A curriculum needs a pause when it spends extra steps on material that
    the model has not yet learned.
    """

    kind: str
    warmup: int
    steps: int

    @classmethod
    def from_settings(cls, settings: RunConfig, steps: int) -> "LearningRateSchedule":
        """Return the schedule that the settings describe for a run of `steps` steps."""
        warmup = settings.warmup_steps
        return cls(
            settings.lr_scheduler_type, round(warmup * steps if warmup < 1 else warmup), steps
        )

    def __call__(self, done: int) -> float:
        """Return the fraction of the peak learning rate after `done` steps have finished."""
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
