"""The LSTM body."""

from typing import Self

import torch
from torch import Tensor, nn

from .configuration_tilt import TiltConfig
from .layers import Dropout, Trace
from .packing import Group, Packing


class LstmLayer(nn.Module):
    """One layer, in one direction or in both.

    The directions are separate modules, because `nn.LSTM` would start its backward pass on the
    padding, and its `PackedSequence` path is about three times slower on a CPU.
    """

    runs_per_group = True  # see `Packing`

    def __init__(self, input_size: int, hidden_size: int, bidirectional: bool) -> None:
        super().__init__()
        self.forwards = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.backwards = (
            nn.LSTM(input_size, hidden_size, batch_first=True) if bidirectional else None
        )

    def forward(self, tokens: Tensor, packing: Packing) -> Tensor:
        device = tokens.device.type
        # torch has a bf16 LSTM only for AVX-512. On a GPU it may use fp16, with no loss scaling.
        has_bf16 = device == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
        is_bf16 = (
            torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) == torch.bfloat16
        )
        if is_bf16 and not has_bf16:
            with torch.autocast(device, enabled=False):
                return self.forward(tokens.float(), packing)
        return torch.cat([self._run(group, part) for group, part in packing.split(tokens)])

    def _run(self, group: Group, tokens: Tensor) -> Tensor:
        states = group.unpad(self.forwards(group.pad(tokens))[0])
        if self.backwards is None:
            return states
        mirrored = group.unpad(self.backwards(group.pad(tokens.index_select(0, group.mirror)))[0])
        return torch.cat([states, mirrored.index_select(0, group.mirror)], dim=-1)

    def train(self, mode: bool = True) -> Self:
        # cuDNN refuses a backward pass in eval mode, and new embeddings under a frozen body need
        # one. Dropout is outside this layer, so its mode changes nothing else.
        return super().train(True)


class LstmEncoder(nn.Module):
    """[tokens, width] to the same: a last linear map lets the output layer be the embeddings."""

    def __init__(self, config: TiltConfig) -> None:
        super().__init__()
        size = config.lstm_hidden_size
        if size is None:
            raise ValueError(
                "An LSTM needs lstm_hidden_size: build the config with encoder='lstm'."
            )
        output_size = size * (1 + config.bidirectional)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(
            LstmLayer(output_size if index else config.hidden_size, size, config.bidirectional)
            for index in range(config.num_hidden_layers)
        )
        self.projection = nn.Linear(output_size, config.hidden_size)

    def forward(self, tokens: Tensor, packing: Packing, trace: Trace | None = None) -> Tensor:
        for layer in self.layers:
            if trace is not None:
                trace.hidden_states.append(tokens)
            tokens = layer(self.dropout(tokens), packing)
        return self.projection(self.dropout(tokens))
