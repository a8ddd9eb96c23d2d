"""This module defines a training step's output, whose logits are computed only when read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.utils import ModelOutput

from .matmul import product_dtype
from .packing import Packing


class DeferredLogits:
    """A placeholder that computes a training step's logits when they are first read.

    It keeps a copy of the output layer's weights, because by then an optimizer may have updated
    them, or a sharded model may have freed them.
    """

    def __init__(self, tokens: Tensor, packing: Packing, head: nn.Linear, positions: Any) -> None:
        dtype = product_dtype(head.weight)
        self.tokens = tokens
        self.packing = packing
        self.positions = positions
        self.weight = head.weight.to(dtype, copy=True)
        self.bias = head.bias.to(dtype, copy=True)

    @cached_property
    def value(self) -> Tensor:
        with torch.enable_grad(), torch.autocast(self.tokens.device.type, enabled=False):
            states = self.packing.unpack(self.tokens)[:, self.positions].to(self.weight.dtype)
            return functional.linear(states, self.weight, self.bias)


def _resolve(value: Any) -> Any:
    return value.value if isinstance(value, DeferredLogits) else value


@dataclass
class TrainingOutput(ModelOutput):
    """A language model's output whose `logits` cost nothing unless they are read.

    Wrappers such as mixed precision and DDP rebuild an output from its `items()`, so that method
    returns the placeholder and does not compute the logits.
    """

    loss: Tensor | None = None
    logits: Tensor | DeferredLogits | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None

    def __post_init__(self) -> None:
        """Store each field that is not None as a dictionary item, as `ModelOutput` does.

        If the only argument was a dictionary, its items are used as the fields.
        """
        fields = self.loss if isinstance(self.loss, dict) else dict(vars(self))
        for name, value in fields.items():
            if value is not None:
                self[name] = value

    def __getattribute__(self, name: str) -> Any:
        return _resolve(super().__getattribute__(name))

    def __getitem__(self, key: Any) -> Any:
        return _resolve(super().__getitem__(key if isinstance(key, str) else self._name_at(key)))

    def _name_at(self, index: int | slice) -> str | slice:
        """Return the name of the field at `index`, so that `output[0]` computes only that field."""
        return list(self)[index] if isinstance(index, int) else index

    def get(self, key: str, default: Any = None) -> Any:
        return _resolve(super().get(key, default))
