"""This module defines Mamba (Gu and Dao, 2023), for users to compare their own layers with."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .configuration_tilt import TiltConfig
from .plain_layers import PlainLayerEncoder

# The initial time steps are drawn from this range.
_SHORTEST_STEP = 1e-3
_LONGEST_STEP = 0.1


class Mamba(nn.Module):
    """A selective state-space layer that computes the same as `MambaMixer` in `transformers`.

    It has the same parameters and defaults. It exists because `MambaMixer` is several times slower
    when its optional CUDA kernels are missing. Without those kernels, neither is fast on a GPU.
    """

    use_positions = False

    def __init__(
        self, hidden_size: int, state_size: int = 16, expand: int = 2, conv_kernel: int = 4
    ) -> None:
        super().__init__()
        inner = expand * hidden_size
        rank = math.ceil(hidden_size / 16)
        self.sizes = [rank, state_size, state_size]
        self.in_proj = nn.Linear(hidden_size, 2 * inner, bias=False)
        self.conv1d = nn.Conv1d(inner, inner, conv_kernel, padding=conv_kernel - 1, groups=inner)
        self.x_proj = nn.Linear(inner, sum(self.sizes), bias=False)
        self.dt_proj = nn.Linear(rank, inner)
        self.out_proj = nn.Linear(inner, hidden_size, bias=False)
        self.A_log = nn.Parameter(torch.arange(1.0, state_size + 1).log().repeat(inner, 1))
        self.D = nn.Parameter(torch.ones(inner))
        steps = _SHORTEST_STEP * (_LONGEST_STEP / _SHORTEST_STEP) ** torch.rand(inner)
        self.dt_proj.bias = nn.Parameter(steps.expm1().log())  # the inverse of softplus

    def forward(self, hidden_states: Tensor) -> Tensor:
        inputs, gate = self.in_proj(hidden_states).chunk(2, dim=-1)
        inputs = functional.silu(self.conv1d(inputs.mT)[..., : inputs.shape[1]]).mT
        steps, writes, reads = self.x_proj(inputs).split(self.sizes, dim=-1)
        steps = functional.softplus(self.dt_proj(steps)).to(self.A_log.dtype)
        rates = -self.A_log.exp().T.contiguous()
        state = rates.new_zeros(len(inputs), *rates.shape)
        outputs = []
        by_time = (
            part.transpose(0, 1).contiguous().to(rates.dtype)
            for part in (steps, steps * inputs, writes, reads)
        )
        with torch.autocast(inputs.device.type, enabled=False):
            for step, value, write, read in zip(*by_time, strict=True):
                state = (step[:, None] * rates).exp() * state + write[:, :, None] * value[:, None]
                outputs.append((read[:, None] @ state)[:, 0])
        return self.out_proj((torch.stack(outputs, 1) + inputs * self.D) * functional.silu(gate))


class MambaEncoder(PlainLayerEncoder):
    """An encoder in which each layer is a Mamba layer followed by a feed-forward block."""

    def __init__(self, config: TiltConfig) -> None:
        super().__init__(config, Mamba)
