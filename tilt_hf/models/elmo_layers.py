"""This module defines ELMo's layers: the character CNN, and an LSTM that projects and clips."""

import torch
from torch import Tensor, nn
from torch.nn.functional import hardtanh
from torch.nn.utils.rnn import pack_padded_sequence
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_elmo import END_ID, LAST_BYTE, PAD_ID, START_ID, ElmoConfig
from .layers import Dropout
from .packing import to_device

# These are the special rows of the published character embeddings, which follow the 256 bytes.
_START, _END, _WORD_START, _WORD_END, _FILLER = range(256, 261)

LstmState = tuple[Tensor, Tensor]  # an LSTM's output [batch, width] and cells [batch, cells]


def word_ends(input_ids: Tensor, mask: Tensor) -> Tensor:
    """Return a mask that is true at the last byte of each word."""
    return mask.bool() & (input_ids >= LAST_BYTE)


def spell(input_ids: Tensor, mask: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Split ELMo's byte ids into words.

    Returns:
        The character ids of every word in the batch as [words, length], and a [batch, bytes] mask
            that is true at the last byte of each word.
    """
    ends = word_ends(input_ids, mask)
    ids = input_ids[mask]
    is_last = ends[mask]
    if ((ids < 0) | (ids > PAD_ID)).any():
        raise IndexError(
            f"ELMo's input_ids must be from 0 to {PAD_ID}. Encode the text with ELMo's own byte "
            "tokenizer."
        )
    every_row_has_a_word = (ends.long().cumsum(1).amax(1) > 0).all()
    is_in_a_whole_word = ends.flip(1).cummax(1)[0].flip(1)
    if not every_row_has_a_word or (mask & ~is_in_a_whole_word).any():
        raise ValueError(
            "A text in this batch is empty, or was truncated in the middle of a word. ELMo needs "
            "whole words, so remove empty texts and tokenize without truncation."
        )
    word = is_last.cumsum(0) - is_last.long()
    sizes = torch.bincount(word)
    column = torch.arange(len(ids), device=ids.device) - (sizes.cumsum(0) - sizes)[word] + 1
    rows = torch.where(ids == START_ID, _START, torch.where(ids == END_ID, _END, ids % LAST_BYTE))

    table = ids.new_full((len(sizes), length), _FILLER)
    fits = column < length - 1
    table[:, 0] = _WORD_START
    table[word[fits], column[fits]] = rows[fits]
    table.scatter_(1, sizes.clamp(max=length - 2)[:, None] + 1, _WORD_END)
    return table, ends


def pad_spellings(spellings: Tensor, word_mask: Tensor) -> Tensor:
    """Rearrange character ids from [words, length] into a padded [batch, words, length] tensor."""
    padded = spellings.new_full((*word_mask.shape, spellings.shape[1]), _FILLER)
    padded[word_mask] = spellings
    return padded


class CharacterCnn(nn.Module):
    """A character CNN that maps character ids [batch, words, length] to [batch, words, width].

    Each distinct word in the batch is computed only once.
    """

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        total = sum(count for _, count in config.filters)
        self.widest = max(width for width, _ in config.filters)
        self.activation = getattr(torch, config.activation)
        self.embeddings = nn.Embedding(_FILLER + 1, config.character_size)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(config.character_size, count, width) for width, count in config.filters
        )
        self.highways = nn.ModuleList(
            nn.Linear(total, 2 * total) for _ in range(config.num_highway_layers)
        )
        self.projection = nn.Linear(total, config.hidden_size)

    def forward(self, spellings: Tensor) -> Tensor:
        batch = spellings.shape[:2]
        spellings = spellings.cpu().flatten(0, 1)
        word_indices = (spellings[:, 0] == _WORD_START).nonzero()[:, 0]
        spellings = spellings[word_indices]
        device = self.embeddings.weight.device
        # Trim the filler to one convolution window, since more of it would not change the maximum.
        longest = int((spellings != _FILLER).sum(1).max())
        distinct, index = spellings[:, : longest + self.widest].unique(dim=0, return_inverse=True)
        characters = self.embeddings(to_device(distinct, device)).mT
        words = self.activation(
            torch.cat([layer(characters).amax(2) for layer in self.convolutions], 1)
        )
        for highway in self.highways:
            transformed, gate = highway(words).chunk(2, dim=1)
            words = gate.sigmoid() * transformed.relu() + (1 - gate.sigmoid()) * words
        words = self.projection(words).index_select(0, to_device(index, device))
        padded = words.new_zeros(batch.numel(), words.shape[1])
        return padded.index_copy(0, to_device(word_indices, device), words).unflatten(0, batch)


class ProjectedLstm(GradientCheckpointingLayer):
    """An LSTM layer that projects its output and clips its state, which `nn.LSTM` cannot do.

    The gates are stored in the order input, cell, forget, output.
    """

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        width = config.hidden_size
        cells = config.intermediate_size
        self.cell_clip = config.cell_clip
        self.projection_clip = config.projection_clip
        self.from_input = nn.Linear(width, 4 * cells)
        self.from_state = nn.Linear(width, 4 * cells, bias=False)
        self.projection = nn.Linear(cells, width, bias=False)

    def forward(self, inputs: Tensor, sizes: list[int], *state: Tensor) -> tuple[Tensor, ...]:
        """Run the LSTM, and return all its outputs, and each row's final output and cell state.

        `inputs` and the outputs are [words, width], ordered as in a `PackedSequence`: time step t
        covers the first `sizes[t]` rows. The state is passed as separate tensors, because reentrant
        gradient checkpointing cannot handle nested ones.
        """
        output, cells = state or (
            inputs.new_zeros(sizes[0], self.projection.out_features),
            inputs.new_zeros(sizes[0], self.projection.in_features),
        )
        outputs = []
        ended = []
        for step_input in self.from_input(inputs).split(sizes):
            if (rows := len(step_input)) < len(output):
                ended.append((output[rows:], cells[rows:]))
                output = output[:rows]
                cells = cells[:rows]
            gates = step_input + self.from_state(output)
            input_gate, candidate, forget_gate, output_gate = gates.chunk(4, dim=1)
            cells = (forget_gate + 1).sigmoid() * cells
            cells = cells.addcmul(input_gate.sigmoid(), candidate.tanh())
            cells = hardtanh(cells, -self.cell_clip, self.cell_clip)
            output = self.projection(output_gate.sigmoid() * cells.tanh())
            output = hardtanh(output, -self.projection_clip, self.projection_clip)
            outputs.append(output)
        last_outputs, last_cells = zip((output, cells), *reversed(ended), strict=True)
        return torch.cat(outputs), torch.cat(last_outputs), torch.cat(last_cells)


def _select_rows(state: LstmState, order: Tensor) -> LstmState:
    return state[0][order], state[1][order]


class TwoLanguageModels(nn.Module):
    """ELMo's two stacks of LSTMs, one reading forwards and one reading backwards.

    The stacks share no states, so neither sees the word that it predicts.
    """

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        self.skip_connections = config.skip_connections
        self.dropout = Dropout(config.dropout)
        self.directions = nn.ModuleList(
            nn.ModuleList(ProjectedLstm(config) for _ in range(config.num_hidden_layers))
            for _ in range(2)
        )

    def forward(
        self, words: Tensor, mask: Tensor, states: list[LstmState] | None
    ) -> tuple[list[Tensor], list[LstmState]]:
        """Return the input word vectors followed by each layer's output, and every LSTM's state.

        Each of those layers is [batch, words, 2 * hidden_size], with the forward direction's
        features first. The states are those after the last word that the LSTM reads.
        """
        flat = words.flatten(0, 1)
        lengths = mask.cpu().sum(1)
        longest_first, order = lengths.sort(descending=True, stable=True)
        sorting, unsorting = (to_device(rows, flat.device) for rows in (order, order.argsort()))
        # These are the indices in `flat` of each row's words, in each direction's reading order.
        forwards = torch.arange(len(flat)).view(mask.shape)
        backwards = (forwards[:, :1] + lengths[:, None] - 1) - (forwards - forwards[:, :1])
        halves = []
        final_states: list[LstmState] = []
        for stack, indices in zip(self.directions.children(), (forwards, backwards), strict=True):
            packed, sizes, *_ = pack_padded_sequence(
                indices[order], longest_first, batch_first=True
            )
            packed = to_device(packed, flat.device)
            layers = [flat[packed]]
            for depth, lstm in enumerate(stack.children()):
                state = _select_rows(states[len(final_states)], sorting) if states else ()
                outputs, output, cells = lstm(self.dropout(layers[-1]), sizes.tolist(), *state)
                layers.append(outputs + layers[-1] if depth and self.skip_connections else outputs)
                final_states.append(_select_rows((output, cells), unsorting))
            halves.append(
                [layer.new_zeros(flat.shape).index_copy(0, packed, layer) for layer in layers]
            )
        joined = [torch.cat(pair, 1) for pair in zip(*halves, strict=True)]
        return [layer.unflatten(0, mask.shape) for layer in joined], final_states
