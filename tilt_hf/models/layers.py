"""Small parts that the encoders and heads share."""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass
class Trace:
    """What an encoder records on its way, when the caller asks for it."""

    wants_attentions: bool = False
    hidden_states: list[Tensor] = field(default_factory=list)  # each [tokens, width]
    attentions: list[Tensor] = field(default_factory=list)  # each [batch, heads, length, length]


class Dropout(nn.Dropout):
    """On a CPU, takes four mask values from each 64-bit draw: much faster than `nn.Dropout`.

    The rate is then rounded to a multiple of 1/65,536, and the scale follows the rounded rate.
    """

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or self.p == 0:
            return values
        if values.device.type != "cpu":
            return functional.dropout(values, self.p)
        kept = max(1, min(2**16 - 1, round((1 - self.p) * 2**16)))
        if torch.compiler.is_compiling():  # which can trace neither `random_` nor `out`
            *rows, width = values.shape
            draws = torch.randint(-(2**63), 2**63 - 1, (*rows, width // 4 + 1)).view(torch.int16)
            return values * (draws[..., :width] < kept - 2**15) * (2**16 / kept)
        words = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: values.numel()].view(values.shape)
        keep = torch.lt(draws, kept - 2**15, out=values.new_empty(values.shape))
        return values * keep * (2**16 / kept)


class ZeroLinear(nn.Linear):
    """A linear layer that is initialised to zero, as a biaffine scorer is."""


def has_hooks(module: nn.Module) -> bool:
    """Return whether a hook watches or changes what goes through `module` itself.

    The hooks of DeepSpeed's ZeRO-3 do not count. They only gather weights, and it also gathers
    those that are read directly.
    """
    hooks = module._forward_hooks or module._forward_pre_hooks
    hooks = hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) and not hasattr(next(module.parameters(), None), "ds_id")


def is_unmodified(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Return whether calling `module` does just what `kind` does, so that a shortcut may skip it.

    An adapter, a quantizer, offloading or a hook each makes it do more.
    """
    if type(module) is not kind or "forward" in vars(module) or has_hooks(module):
        return False
    weight = getattr(module, "weight", None)
    return weight is None or type(weight) is nn.Parameter


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Return the position vectors of Vaswani et al., from [...] to [..., width].

    Each call computes them: a buffer that is not saved holds garbage after `from_pretrained`.
    """
    steps = torch.arange(0, width, 2, device=positions.device, dtype=torch.float32)
    angles = positions[..., None] * 10_000.0 ** (-steps / width)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width]
