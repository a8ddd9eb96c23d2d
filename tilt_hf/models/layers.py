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


def sinusoids(length: int, width: int, device: torch.device) -> Tensor:
    """The position table of Vaswani et al., as [length, width].

    It is computed on each call: a buffer that is not saved holds garbage after `from_pretrained`.
    """
    rates = 10_000.0 ** (-torch.arange(0, width, 2, device=device, dtype=torch.float32) / width)
    angles = torch.arange(length, device=device)[:, None] * rates
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)[:, :width]
