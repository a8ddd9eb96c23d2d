"""ELMo's character convolutions and its clipped, projected LSTM."""

import torch
from torch import Tensor, nn
from torch.nn.functional import hardtanh
from torch.nn.utils.rnn import pack_padded_sequence
from transformers.modeling_layers import GradientCheckpointingLayer

from .configuration_elmo import END_ID, LAST_BYTE, PAD_ID, START_ID, ElmoConfig
from .layers import Dropout
from .packing import to_device

# Rows of the published character table, after its 256 bytes.
_START, _END, _WORD_START, _WORD_END, _FILLER = range(256, 261)

LstmState = tuple[Tensor, Tensor]  # an LSTM's output [batch, width] and cells [batch, cells]


def word_ends(input_ids: Tensor, mask: Tensor) -> Tensor:
    return mask.bool() & (input_ids >= LAST_BYTE)


def spell(input_ids: Tensor, mask: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Turn flat bytes into [words, length] rows of the character table, and mark word ends."""
    ends = word_ends(input_ids, mask)
    ids, is_last = input_ids[mask], ends[mask]
    if ((ids < 0) | (ids > PAD_ID)).any():
        raise IndexError(f"ELMo's ids run from 0 to {PAD_ID}. Use its own byte tokenizer.")
    if (
        not (ends.long().cumsum(1).amax(1) > 0).all()
        or (mask & ~ends.flip(1).cummax(1)[0].flip(1)).any()
    ):
        raise ValueError("ELMo reads whole words: a text is empty, or was cut inside a word.")
    word = is_last.cumsum(0) - is_last.long()
    sizes = torch.bincount(word)
    place = torch.arange(len(ids), device=ids.device) - (sizes.cumsum(0) - sizes)[word] + 1
    rows = torch.where(ids == START_ID, _START, torch.where(ids == END_ID, _END, ids % LAST_BYTE))

    table = ids.new_full((len(sizes), length), _FILLER)
    fits = place < length - 1
    table[:, 0] = _WORD_START
    table[word[fits], place[fits]] = rows[fits]
    table.scatter_(1, sizes.clamp(max=length - 2)[:, None] + 1, _WORD_END)
    return table, ends


def pad_spellings(spellings: Tensor, word_mask: Tensor) -> Tensor:
    """Lay [words, length] out as [batch, words, length], with nothing but filler on padding."""
    padded = spellings.new_full((*word_mask.shape, spellings.shape[1]), _FILLER)
    padded[word_mask] = spellings
    return padded


class CharacterCnn(nn.Module):
    """Maps [batch, words, length] to [batch, words, width]. Each distinct word is computed once."""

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
        batch, spellings = spellings.shape[:2], spellings.cpu().flatten(0, 1)
        places = (spellings[:, 0] == _WORD_START).nonzero()[:, 0]
        spellings, device = spellings[places], self.embeddings.weight.device
        # One window of nothing but filler gives the same maximum as many.
        longest = int((spellings != _FILLER).sum(1).max())
        distinct, index = spellings[:, : longest + self.widest].unique(dim=0, return_inverse=True)
        characters = self.embeddings(to_device(distinct, device)).mT
        words = self.activation(
            torch.cat([layer(characters).amax(2) for layer in self.convolutions], 1)
        )
        for highway in self.highways:
            changed, gate = highway(words).chunk(2, dim=1)
            words = gate.sigmoid() * changed.relu() + (1 - gate.sigmoid()) * words
        words = self.projection(words).index_select(0, to_device(index, device))
        padded = words.new_zeros(batch.numel(), words.shape[1])
        return padded.index_copy(0, to_device(places, device), words).unflatten(0, batch)


class ProjectedLstm(GradientCheckpointingLayer):
    """`nn.LSTM` can project but not clip. Its gates here are input, cell, forget and output."""

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        width, cells = config.hidden_size, config.intermediate_size
        self.cell_clip, self.projection_clip = config.cell_clip, config.projection_clip
        self.from_input = nn.Linear(width, 4 * cells)
        self.from_state = nn.Linear(width, 4 * cells, bias=False)
        self.projection = nn.Linear(cells, width, bias=False)

    def forward(self, inputs: Tensor, sizes: list[int], *state: Tensor) -> tuple[Tensor, ...]:
        """Map packed [words, width] to the same, and return the last state's two parts after it.

        Step t has the first sizes[t] rows. Reentrant checkpointing needs the tensors unnested.
        """
        output, cells = state or (
            inputs.new_zeros(sizes[0], self.projection.out_features),
            inputs.new_zeros(sizes[0], self.projection.in_features),
        )
        outputs, ended = [], []
        for given in self.from_input(inputs).split(sizes):
            if (rows := len(given)) < len(output):
                ended.append((output[rows:], cells[rows:]))
                output, cells = output[:rows], cells[:rows]
            gates = given + self.from_state(output)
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
    """A stack in each direction. They never meet, so neither sees the word that it predicts."""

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
        """Return the word vectors and each layer, as [batch, words, forward and backward width]."""
        flat, lengths = words.flatten(0, 1), mask.cpu().sum(1)
        longest_first, order = lengths.sort(descending=True, stable=True)
        there, back = (to_device(rows, flat.device) for rows in (order, order.argsort()))
        # Where in `flat` each direction finds the words of each row, in the order that it reads.
        forwards = torch.arange(len(flat)).view(mask.shape)
        backwards = (forwards[:, :1] + lengths[:, None] - 1) - (forwards - forwards[:, :1])
        halves = []
        reached: list[LstmState] = []
        for stack, places in zip(self.directions.children(), (forwards, backwards), strict=True):
            packed, sizes, *_ = pack_padded_sequence(places[order], longest_first, batch_first=True)
            packed = to_device(packed, flat.device)
            layers = [flat[packed]]
            for depth, lstm in enumerate(stack.children()):
                state = _select_rows(states[len(reached)], there) if states else ()
                outputs, output, cells = lstm(self.dropout(layers[-1]), sizes.tolist(), *state)
                layers.append(outputs + layers[-1] if depth and self.skip_connections else outputs)
                reached.append(_select_rows((output, cells), back))
            halves.append([one.new_zeros(flat.shape).index_copy(0, packed, one) for one in layers])
        joined = [torch.cat(pair, 1) for pair in zip(*halves, strict=True)]
        return [layer.unflatten(0, mask.shape) for layer in joined], reached
