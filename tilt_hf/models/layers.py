"""This module defines small layers and helpers that the encoders and the heads share."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass
class Trace:
    """A record of the hidden states and attention weights that an encoder computes in one call."""

    wants_attentions: bool = False
    hidden_states: list[Tensor] = field(default_factory=list)  # each [tokens, width]
    attentions: list[Tensor] = field(default_factory=list)  # each [batch, heads, length, length]


class Dropout(nn.Dropout):
    """A dropout layer that is much faster than `nn.Dropout` on a CPU.

    On a CPU it takes four mask values from each 64-bit random number. The rate is therefore rounded
    to a multiple of 1/65,536, and the outputs are scaled by the rounded rate.
    """

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return values
        if values.device.type != "cpu":
            return functional.dropout(values, self.p)
        keep_threshold = max(1, min(2**16 - 1, round((1 - self.p) * 2**16)))
        if torch.compiler.is_compiling():  # The compiler cannot trace `random_` or `out=`.
            *rows, width = values.shape
            draws = torch.randint(-(2**63), 2**63 - 1, (*rows, width // 4 + 1)).view(torch.int16)
            return values * (draws[..., :width] < keep_threshold - 2**15) * (2**16 / keep_threshold)
        random_bits = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(
            -(2**63), None
        )
        draws = random_bits.view(torch.int16)[: values.numel()].view(values.shape)
        keep = torch.lt(draws, keep_threshold - 2**15, out=values.new_empty(values.shape))
        return values * keep * (2**16 / keep_threshold)


class ZeroLinear(nn.Linear):
    """A linear layer that is initialised to zero, for the parser's biaffine scorers."""


def has_hooks(module: nn.Module) -> bool:
    """Return whether `module` itself has a forward or backward hook.

    The hooks of DeepSpeed's ZeRO-3 do not count, because it is safe to bypass them. They only
    gather the sharded weights, which ZeRO-3 also does when code reads a weight without calling its
    module.
    """
    hooks = module._forward_hooks or module._forward_pre_hooks
    hooks = hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) and not hasattr(next(module.parameters(), None), "ds_id")


def is_unmodified(module: nn.Module, module_class: type[nn.Module]) -> bool:
    """Return whether `module` is a plain `module_class`, whose weights may be used directly.

    A module must be called instead if it has a LoRA adapter, quantized or offloaded weights, or a
    hook.
    """
    if type(module) is not module_class or "forward" in vars(module) or has_hooks(module):
        return False
    weight = getattr(module, "weight", None)
    return weight is None or type(weight) is nn.Parameter


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Return the sinusoidal position vectors of Vaswani et al., with a new last axis of `width`.

    They are computed in each call, because a non-persistent buffer would hold uninitialised memory
    after `from_pretrained`.
    """
    steps = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32)
    angles = positions[..., None] * 10_000.0 ** (-steps / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width]
