"""This module defines tilt_hf's LSTM encoder."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from .caching import Continuation
from .configuration_tilt import TiltConfig
from .layers import Dropout, Trace, is_unmodified
from .packing import Packing, SentenceGroup


class LstmLayer(GradientCheckpointingLayer):
    """One LSTM layer, which reads forwards or in both directions.

    The directions are separate modules, because a bidirectional `nn.LSTM` would start reading
    backwards on the padding, and its `PackedSequence` path is about three times slower on a CPU.
    `index` is the layer's index in the generation cache.
    """

    runs_per_group = True  # see `Packing`

    def __init__(
        self, input_size: int, hidden_size: int, bidirectional: bool, index: int = 0
    ) -> None:
        super().__init__()
        self.index = index
        self.forwards = nn.LSTM(input_size, hidden_size, batch_first=True)
        self.backwards = (
            nn.LSTM(input_size, hidden_size, batch_first=True) if bidirectional else None
        )

    def forward(self, tokens: Tensor, layout: Packing | Continuation) -> Tensor:
        device = tokens.device.type
        if not torch.is_autocast_enabled(device):
            return self._run_all(tokens, layout)
        # torch has a bf16 LSTM only for AVX-512. On a GPU it may use fp16, with no loss scaling.
        has_bf16 = device == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
        lacks_kernel = torch.get_autocast_dtype(device) == torch.bfloat16 and not has_bf16
        if lacks_kernel or isinstance(layout, Continuation):
            with torch.autocast(device, enabled=False):
                return self._run_all(tokens.to(next(self.parameters()).dtype), layout)
        return self._run_all(tokens, layout)

    def _run_all(self, tokens: Tensor, layout: Packing | Continuation) -> Tensor:
        if isinstance(layout, Continuation):
            return self._continue(tokens, layout)
        if tokens.ndim == 3:  # a padded batch
            return layout.unpack(self._run_all(layout.pack(tokens), layout))
        return torch.cat([self._run(group, part) for group, part in layout.split(tokens)])

    def _continue(self, tokens: Tensor, step: Continuation) -> Tensor:
        """Run the layer on a generation step's new tokens, starting from its cached state.

        The cache needs the cell state at every position. `nn.LSTM` returns only the last one, so
        the tokens are read one at a time.
        """
        size = self.forwards.hidden_size
        mask = step.new_mask
        if step.past:
            output, cells = (states[:, -1] for states in step.stored(self.index, size))
        else:
            output = cells = tokens.new_zeros(len(tokens), size)
        all_outputs = []
        all_cells = []
        for column, token in enumerate(tokens.unbind(1)):
            new_output, new_cells = self._cell(token, output, cells)
            if mask is None:
                output = new_output
                cells = new_cells
            else:  # padding leaves the state as it was
                is_real = mask[:, column, None]
                output = new_output.where(is_real, output)
                cells = new_cells.where(is_real, cells)
            all_outputs.append(output)
            all_cells.append(cells)
        outputs = torch.stack(all_outputs, 1)
        step.append(self.index, outputs[:, None], torch.stack(all_cells, 1)[:, None])
        return outputs

    def _cell(self, token: Tensor, output: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Advance the LSTM by one token, and return its new output and cell state.

        On a CPU this avoids `nn.LSTM`, which would spend most of the time rearranging its weights.
        """
        lstm: Any = self.forwards
        if token.is_cpu and is_unmodified(lstm, nn.LSTM):
            weights = lstm.weight_ih_l0, lstm.weight_hh_l0, lstm.bias_ih_l0, lstm.bias_hh_l0
            return torch.lstm_cell(token, (output, cells), *weights)
        state = output[None].contiguous(), cells[None].contiguous()
        output, cells = lstm(token[:, None], state)[1]
        return output[0], cells[0]

    def _run(self, group: SentenceGroup, tokens: Tensor) -> Tensor:
        states = group.unpad(self.forwards(group.pad(tokens))[0])
        if self.backwards is None:
            return states
        mirrored = group.unpad(self.backwards(group.pad(tokens.index_select(0, group.mirror)))[0])
        return torch.cat([states, mirrored.index_select(0, group.mirror)], dim=-1)

    def train(self, mode: bool = True) -> Self:
        # cuDNN refuses a backward pass in eval mode, and new embeddings under a frozen body need
        # one. Dropout is outside the directions, so their mode changes nothing else.
        super().train(mode)
        for direction in self.children():
            direction.train()
        return self


class LstmEncoder(nn.Module):
    """A stack of LSTM layers that maps a batch's unpadded tokens [tokens, width] to that shape.

    A final linear layer projects back to the embeddings' width, so that a language model's output
    layer can be tied to the embeddings.
    """

    def __init__(self, config: TiltConfig) -> None:
        super().__init__()
        size = config.lstm_hidden_size
        if size is None:
            raise ValueError(
                "The config has no lstm_hidden_size. Create it with TiltConfig(encoder='lstm')."
            )
        output_size = size * (1 + config.bidirectional)
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(
            LstmLayer(
                output_size if index else config.hidden_size, size, config.bidirectional, index
            )
            for index in range(config.num_hidden_layers)
        )
        self.projection = nn.Linear(output_size, config.hidden_size)

    def forward(
        self, tokens: Tensor, layout: Packing | Continuation, trace: Trace | None = None
    ) -> Tensor:
        for layer in self.layers:
            if trace is not None:
                trace.hidden_states.append(tokens)
            tokens = layer(self.dropout(tokens), layout)
        return self.projection(self.dropout(tokens))
