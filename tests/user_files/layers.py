"""Layers as users write them: some right, and some wrong in one way each."""

import helpers_of_layers
import numpy as np
import torch
from torch import nn


class Convolution(nn.Module):
    """It has an initialisation of its own, a fused projection, and tensors that are not saved."""

    def __init__(self, hidden_size, kernel_size=3, layer_idx=None):
        super().__init__()
        self.layer_idx = layer_idx
        self.inputs = nn.Linear(hidden_size, 2 * hidden_size)
        nn.init.constant_(self.inputs.bias, 0.5)
        self.conv = nn.Conv1d(hidden_size, hidden_size, kernel_size, padding=kernel_size - 1)
        self.register_buffer("ramp", torch.linspace(1, 2, hidden_size), persistent=False)
        self.offset = torch.linspace(0, 1, hidden_size)
        self.dropout = nn.Dropout(0.1)

    def forward(self, states):
        values, gate = self.inputs(states).chunk(2, -1)
        mixed = self.conv(values.mT)[..., : states.shape[1]].mT * gate.sigmoid()
        return self.dropout(mixed) * self.ramp * helpers_of_layers.SCALE + self.offset


class Recurrent(nn.Module):
    use_positions = False

    def __init__(self, hidden_size, bidirectional=False, expand=1):
        super().__init__()
        size = expand * hidden_size
        self.gru = nn.GRU(hidden_size, size, batch_first=True, bidirectional=bidirectional)
        self.output = nn.Linear(size * (1 + bidirectional), hidden_size)

    def forward(self, states):
        return self.output(self.gru(states)[0])


class Simple(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.linear = nn.Linear(hidden_size, hidden_size)


class MaskedMean(Simple):
    def forward(self, states, attention_mask):
        weights = attention_mask[..., None] / attention_mask.sum(1)[:, None, None]
        return self.linear(states) + (states * weights).sum(1, keepdim=True)


class Fourier(Simple):
    """It is causal, but only up to rounding."""

    def forward(self, states):
        length = states.shape[1]
        decay = 0.9 ** torch.arange(length)[:, None]
        spectra = [torch.fft.rfft(part, 2 * length, dim=-2) for part in (states, decay)]
        return self.linear(torch.fft.irfft(spectra[0] * spectra[1], dim=1)[:, :length])


class Spectral(Simple):
    """It updates a buffer at each call in training."""

    def __init__(self, hidden_size):
        super().__init__(hidden_size)
        self.linear = nn.utils.parametrizations.spectral_norm(self.linear)

    def forward(self, states):
        return self.linear(states)


class Delayed(Simple):
    """Its first output is nothing but rounding."""

    def forward(self, states):
        length = states.shape[1]
        kernel = (torch.arange(length)[:, None] > 0).float()
        spectra = [torch.fft.rfft(part, 2 * length, dim=-2) for part in (states, kernel)]
        return torch.fft.irfft(spectra[0] * spectra[1], dim=1)[:, :length]


class Experts(Simple):
    """Each token goes to one of two experts, which have dropout."""

    def forward(self, states):
        output = torch.zeros_like(states)
        for is_chosen in (states[..., 0] > 0, states[..., 0] <= 0):
            routed = self.linear(states[is_chosen])
            output[is_chosen] = nn.functional.dropout(routed, 0.5, self.training)
        return output


class Assorted(Simple):
    """It has the kinds of tensor that published layers have, beyond plain weights."""

    def __init__(self, hidden_size):
        super().__init__(hidden_size)
        self.again = nn.Linear(hidden_size, hidden_size)
        self.again.weight = self.linear.weight
        self.alias = self.linear
        self.decay = nn.Parameter(torch.full((hidden_size,), 0.999), requires_grad=False)
        self.phase = nn.Parameter(torch.randn(hidden_size, dtype=torch.cfloat))
        self.scale = nn.Parameter(torch.tensor(np.random.rand(hidden_size)).float())  # noqa: NPY002
        self.order = nn.Parameter(torch.arange(hidden_size).flip(0), requires_grad=False)
        self.register_buffer("permutation", torch.randperm(hidden_size))
        self.register_buffer("view", torch.ones(1).expand(hidden_size))
        self.turn = torch.tensor(0.6 + 0.8j)

    def forward(self, states):
        states = states / states.norm(dim=-1, keepdim=True)
        mixed = self.again(self.alias(states))[..., self.order][..., self.permutation]
        self.last_output = mixed * (1 - self.decay**2).sqrt() * self.scale * self.view
        return (self.last_output * self.phase * self.turn).real


class CountsSteps(Simple):
    """It updates a buffer in training, and has a part that is never used."""

    def __init__(self, hidden_size):
        super().__init__(hidden_size)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, states):
        self.steps += self.training
        return self.linear(states)


class IgnoresItsMask(Simple):
    def forward(self, states, attention_mask):
        return self.linear(states) + states.mean(1, keepdim=True)


class SeesTheNext(Simple):
    def forward(self, states):
        return self.linear(states.roll(-1, 1))


class LeaksBehindAClosedGate(Simple):
    def __init__(self, hidden_size):
        super().__init__(hidden_size)
        self.gate = nn.Parameter(torch.zeros(hidden_size))

    def forward(self, states):
        return self.linear(states) + self.gate * states.flip(1)


class LeaksLate(Simple):
    def forward(self, states):
        return self.linear(torch.cat([states[:, :16], states[:, 16:].flip(1)], 1))


class LeaksAtTheEndOfAChunk(Simple):
    def __init__(self, hidden_size, chunk):
        super().__init__(hidden_size)
        self.chunk = chunk

    def forward(self, states):
        sees_next = torch.arange(states.shape[1])[:, None] % self.chunk == self.chunk - 2
        return self.linear(states + sees_next * nn.functional.pad(states, (0, 0, -1, 1)))


class Overflows(Simple):
    def forward(self, states):
        return self.linear(states) * (3 * torch.arange(states.shape[1])[:, None]).exp()


class GrowsASavedCache(Simple):
    def forward(self, states):
        self.register_buffer("cache", torch.arange(states.shape[1])[:, None])
        return self.linear(states) + self.cache


class LeaksInTraining(Simple):
    def forward(self, states):
        return self.linear(states.flip(1) if self.training else states)


class TimeFirst(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.gru = nn.GRU(hidden_size, hidden_size)

    def forward(self, states):
        return self.gru(states)[0]


class BatchNormalised(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.norm = nn.BatchNorm1d(hidden_size)

    def forward(self, states):
        return states if states.shape[:2] == (1, 1) else self.norm(states.mT).mT


class ScalesByLength(Simple):
    def forward(self, states):
        return self.linear(states).cumsum(1) / states.shape[1]


class KeepsAState(Simple):
    calls = 0

    def forward(self, states):
        self.calls += 1
        return self.linear(states) + self.calls


class ReturnsATuple(Simple):
    def forward(self, states):
        return self.linear(states), None


class HasAShortTable(Simple):
    def forward(self, states):
        return self.linear(states) + torch.arange(20.0)[: states.shape[1], None]


class LosesItsFeatures(Simple):
    def __init__(self, hidden_size):
        super().__init__(hidden_size)
        self.features = torch.randn(hidden_size, hidden_size)

    def forward(self, states):
        return self.linear(states) @ self.features


class FailsToBuild(nn.Module):
    def __init__(self, hidden_size):
        super().__init__()
        self.attention = nn.MultiheadAttention(hidden_size, 7)
