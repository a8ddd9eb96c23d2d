"""ELMo's character convolutions and its clipped, projected LSTM."""

import torch
from torch import Tensor, nn

from .configuration_elmo import END_ID, LAST_BYTE, START_ID, ElmoConfig
from .layers import Dropout

# Rows of the published character table, after its 256 bytes.
_START, _END, _WORD_START, _WORD_END, _FILLER = range(256, 261)

State = tuple[Tensor, Tensor]  # an LSTM's output [batch, width] and cells [batch, cells]


def word_ends(input_ids: Tensor, mask: Tensor) -> Tensor:
    return mask.bool() & (input_ids >= LAST_BYTE)


def spell(input_ids: Tensor, mask: Tensor, length: int) -> tuple[Tensor, Tensor]:
    """Flat bytes to [words, length] rows of the character table, and where each word ends."""
    ends = word_ends(input_ids, mask)
    ids, is_last = input_ids[mask], ends[mask]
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


class CharacterCnn(nn.Module):
    """[words, length] to [words, width]. Each distinct word is computed once."""

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        total = sum(count for _, count in config.filters)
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
        distinct, index = spellings.unique(dim=0, return_inverse=True)
        characters = self.embeddings(distinct).mT
        words = self.activation(
            torch.cat([layer(characters).amax(2) for layer in self.convolutions], 1)
        )
        for highway in self.highways:
            changed, gate = highway(words).chunk(2, dim=1)
            words = gate.sigmoid() * changed.relu() + (1 - gate.sigmoid()) * words
        return self.projection(words).index_select(0, index)


class ProjectedLstm(nn.Module):
    """`nn.LSTM` can project but not clip. Its gates here are input, cell, forget and output."""

    def __init__(self, config: ElmoConfig) -> None:
        super().__init__()
        width, cells = config.hidden_size, config.intermediate_size
        self.cell_clip, self.projection_clip = config.cell_clip, config.projection_clip
        self.from_input = nn.Linear(width, 4 * cells)
        self.from_state = nn.Linear(width, 4 * cells, bias=False)
        self.projection = nn.Linear(cells, width, bias=False)

    def forward(
        self, inputs: Tensor, mask: Tensor, state: State | None, backwards: bool
    ) -> tuple[Tensor, State]:
        """[batch, words, width] to the same. On padding the state stands still."""
        output, cells = state or (
            inputs.new_zeros(len(inputs), self.projection.out_features),
            inputs.new_zeros(len(inputs), self.projection.in_features),
        )
        order = -1 if backwards else 1
        outputs = []
        steps = list(zip(self.from_input(inputs).unbind(1), mask[..., None].unbind(1), strict=True))
        for given, real in steps[::order]:
            admit, candidate, keep, emit = (given + self.from_state(output)).chunk(4, dim=1)
            new = (keep + 1).sigmoid() * cells + admit.sigmoid() * candidate.tanh()
            cells = torch.where(real, new.clamp(-self.cell_clip, self.cell_clip), cells)
            new = self.projection(emit.sigmoid() * cells.tanh())
            output = torch.where(
                real, new.clamp(-self.projection_clip, self.projection_clip), output
            )
            outputs.append(output)
        return torch.stack(outputs[::order], 1), (output, cells)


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
        self, words: Tensor, mask: Tensor, states: list[State] | None
    ) -> tuple[list[Tensor], list[State]]:
        """The word vectors and each layer, as [batch, words, forward and backward width]."""
        halves = []
        reached: list[State] = []
        for backwards, stack in enumerate(self.directions.children()):
            layers = [words]
            for depth, lstm in enumerate(stack.children()):
                state = states[len(reached)] if states else None
                outputs, state = lstm(self.dropout(layers[-1]), mask, state, bool(backwards))
                layers.append(outputs + layers[-1] if depth and self.skip_connections else outputs)
                reached.append(state)
            halves.append(layers)
        return [torch.cat(pair, 2) * mask[..., None] for pair in zip(*halves, strict=True)], reached
