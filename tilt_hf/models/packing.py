"""A batch without its padding.

Dense layers and the loss see only real tokens, as [tokens, width]. Attention and recurrence need
rectangles, so sentences are sorted by length and cut into a few groups that are nearly full.
A batch that is given a `PaddedShape` is one group of just that size.
"""

import copy
import heapq
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_GROUP_COST = 192  # padded cells that cost about as much as running one more group on a CPU

IGNORE = -100  # the label of a position that is not a target


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """From the host to `device`, without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class PaddedShape(NamedTuple):
    """The sizes that a training batch is padded to."""

    rows: int  # of the rectangle. Sentences share rows if there are too few
    length: int
    tokens: int
    targets: int


@dataclass(frozen=True)
class HostCopy:
    """A batch as it was on the host. A model that is given it need not wait to read the device."""

    tensors: dict[str, Tensor]
    shape: PaddedShape | None = None

    def get(self, name: str, tensor: Tensor) -> Tensor:
        """The host's copy of `tensor`, which is the batch's `name`."""
        return self.tensors.get(name, tensor).cpu()

    def to(self, device: torch.device, non_blocking: bool = True) -> "HostCopy":
        """It stays where it is when its batch moves."""
        return self


NO_COPY = HostCopy({})


@dataclass(frozen=True)
class SentenceGroup:
    """Sentences of similar length, padded on the right to a rectangle."""

    rows: Tensor  # [sentences] their rows in the batch
    real: Tensor  # [sentences, length] false on padding
    cells: Tensor  # [tokens] where each token lies in the flattened rectangle
    mirror: Tensor  # [tokens] the token as far from its sentence's end as this is from the start
    sentences: Tensor | None = None  # if they share rows, each cell's sentence, and 0 on padding

    def visible(self) -> Tensor:
        """[rows, 1, queries or 1, keys]: whether a key is of the query's own sentence."""
        if self.sentences is None:
            return self.real[:, None, None, :]
        return self.sentences[:, None, :, None] == self.sentences[:, None, None, :]

    def pad(self, tokens: Tensor) -> Tensor:
        """Map [tokens, width] to [sentences, length, width]."""
        padded = tokens.new_zeros(self.real.numel(), tokens.shape[-1])
        return padded.index_copy_(0, self.cells, tokens).unflatten(0, self.real.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.cells)


class Packing:
    """Where the real tokens of a padded batch go, longest sentence first, and how they come back.

    Padding may be on either side, or anywhere: a position counts only the real tokens before it.
    A row is one sentence, unless `position_ids` are given: then a new one starts wherever they do
    not rise. A packing is worked out on the host, for a model on `device`, and `to` sends it there.

    To fill a `shape`, the body gets spare tokens after the real ones. They lie on cells of padding,
    so no real token sees them.

    A module that calls its parameters once for each group sets `runs_per_group`. Processes differ
    in their number of groups, so ZeRO-3 must gather such a module's weights all at once.
    """

    def __init__(
        self,
        mask: Tensor,
        device: torch.device,
        shape: PaddedShape | None = None,
        position_ids: Tensor | None = None,
    ) -> None:
        self.shape = mask.shape
        mask = mask.bool().cpu()
        cells = mask.flatten().nonzero().squeeze(1)  # the real tokens, in reading order
        if not len(cells):
            raise ValueError("The batch has no tokens: it is empty, or attention_mask is all zero.")
        lengths = mask.sum(1)
        filled_rows = int(lengths.count_nonzero())
        if position_ids is not None:
            position_ids = position_ids.cpu().expand_as(mask).flatten()
            is_start = sentence_starts(cells // mask.shape[1], position_ids[cells])
            lengths = torch.bincount(is_start.cumsum(0))

        starts = lengths.cumsum(0) - lengths
        lengths, by_length = lengths.sort(descending=True, stable=True)
        lengths = lengths[lengths > 0]
        starts = starts.index_select(0, by_length[: len(lengths)])
        sentence = torch.repeat_interleave(lengths)
        ends = lengths.cumsum(0)
        tokens = torch.arange(len(cells))
        offsets = tokens - (ends - lengths).index_select(0, sentence)
        after = (ends - 1).index_select(0, sentence) - tokens

        # [tokens] where each token lies in the flattened batch, and its row and column there
        self.cells = cells.index_select(0, starts.index_select(0, sentence) + offsets)
        sentence_rows = cells.index_select(0, starts) // mask.shape[1]
        self.rows = sentence_rows.index_select(0, sentence)
        self.columns = self.cells - self.rows * mask.shape[1]
        self.positions = offsets if position_ids is None else position_ids[self.cells]  # [tokens]
        self.followed = after.nonzero().squeeze(1)  # the tokens that are not last in their sentence
        self.has_given_positions = not torch.equal(self.positions, offsets)
        self.is_padded_on_the_right = torch.equal(offsets, self.columns)
        self.is_packed = len(lengths) > filled_rows

        mirror = tokens + after - offsets
        if shape is None:
            self.groups = _by_length(sentence_rows, lengths, mirror, device.type == "cpu")
        else:
            self.groups = [_in_shape(sentence_rows, lengths, mirror, shape)]
            self.positions = functional.pad(self.positions, (0, shape.tokens - len(offsets)))

    @classmethod
    def of(
        cls,
        inputs: Tensor,
        mask: Tensor | None,
        position_ids: Tensor | None = None,
        shape: PaddedShape | None = None,
        device: torch.device | None = None,
    ) -> "Packing":
        """Read the arguments of `forward`. `inputs` is [batch, length, ...]."""
        size = inputs.shape[:2]
        if mask is None:
            mask = torch.ones(size, dtype=torch.bool)
        if mask.ndim != 2 or mask.shape != size:
            raise ValueError(
                f"Expected inputs and an attention_mask of the same [batch, length], but got "
                f"{list(inputs.shape)} and {list(mask.shape)}."
            )
        if position_ids is not None and position_ids.shape not in (size, (1, size[1]), size[1:]):
            raise ValueError(
                f"position_ids must be {list(size)}, but they are {list(position_ids.shape)}."
            )
        return cls(mask, device or inputs.device, shape, position_ids)

    def neighbours(self) -> tuple[Tensor, Tensor]:
        """Return each token that another follows in its row, and that other token, on the host."""
        if not self.is_packed:
            return self.followed, self.followed + 1
        tokens = self.cells.argsort()
        in_one_row = self.rows[tokens].diff() == 0
        return tokens[:-1][in_one_row], tokens[1:][in_one_row]

    @property
    def longest(self) -> int:
        """Return the length of the longest row."""
        return self.groups[0].real.shape[1]

    def to(self, device: torch.device) -> "Packing":
        moved = copy.copy(self)
        for name in ("cells", "rows", "columns", "positions", "followed"):
            setattr(moved, name, to_device(getattr(self, name), device))
        moved.groups = [
            SentenceGroup(
                *(to_device(part, device) for part in vars(group).values() if part is not None)
            )
            for group in self.groups
        ]
        return moved

    def pack(self, padded: Tensor) -> Tensor:
        """Map [batch, length, ...] to [tokens, ...]."""
        if padded.shape[:2] != self.shape:
            raise ValueError(f"Expected a batch of {list(self.shape)}, not {list(padded.shape)}.")
        return padded.flatten(0, 1).index_select(0, self.cells)

    def unpack(self, tokens: Tensor) -> Tensor:
        """Map [tokens, ...] to [batch, length, ...], with zeros on padding."""
        padded = tokens.new_zeros(self.shape.numel(), *tokens.shape[1:])
        padded.index_copy_(0, self.cells, tokens)
        return padded.unflatten(0, self.shape)

    def split(self, tokens: Tensor) -> list[tuple[SentenceGroup, Tensor]]:
        """Return each group with its own tokens."""
        if len(self.groups) == 1:  # which spares the backward pass a copy
            return [(self.groups[0], tokens)]
        parts = tokens.split([len(group.cells) for group in self.groups])
        return list(zip(self.groups, parts, strict=True))

    def unpack_attention(self, weights: list[Tensor]) -> Tensor:
        """Map each group's [sentences, heads, length, length] to the same for the whole batch."""
        batch, length = self.shape
        full = weights[0].new_zeros(batch, length, length, weights[0].shape[1])
        for (group, columns), part in zip(self.split(self.columns), weights, strict=True):
            column = group.pad(columns[:, None])[..., 0]
            both_real = group.real[:, :, None] & group.real[:, None, :]
            row, query, key = both_real.nonzero(as_tuple=True)
            full[group.rows[row], column[row, query], column[row, key]] = part[row, :, query, key]
        return full.permute(0, 3, 1, 2)


def sentence_starts(rows: Tensor, positions: Tensor | None) -> Tensor:
    """Return whether each real token starts a sentence. Both are [tokens], in reading order."""
    is_start = torch.ones_like(rows, dtype=torch.bool)
    is_start[1:] = rows.diff() != 0
    if positions is not None:
        is_start[1:] |= positions.diff() <= 0
    return is_start


def _by_length(rows: Tensor, lengths: Tensor, mirror: Tensor, is_cpu: bool) -> list[SentenceGroup]:
    groups, start = [], 0
    for first, last in length_groups(lengths.tolist(), is_cpu):
        real = torch.arange(int(lengths[first])) < lengths[first:last, None]
        cells = real.flatten().nonzero().squeeze(1)
        groups.append(
            SentenceGroup(rows[first:last], real, cells, mirror[start:][: len(cells)] - start)
        )
        start += len(cells)
    return groups


def _in_shape(rows: Tensor, lengths: Tensor, mirror: Tensor, shape: PaddedShape) -> SentenceGroup:
    places, longest = share_rows(lengths.tolist(), shape.rows)
    length = max(shape.length, longest)
    starts = torch.tensor([row * length + column for row, column in places])
    sentence = torch.repeat_interleave(lengths)
    cells = torch.arange(len(sentence)) + (starts - lengths.cumsum(0) + lengths)[sentence]
    sentences = cells.new_zeros(shape.rows * length).index_copy_(0, cells, sentence + 1)
    spare = (sentences == 0).nonzero()[: shape.tokens - len(cells), 0]
    sentences = sentences.view(shape.rows, length)
    return SentenceGroup(
        rows,
        sentences > 0,
        torch.cat([cells, spare]),
        torch.cat([mirror, torch.arange(len(cells), shape.tokens)]),
        sentences if shape.rows < len(lengths) else None,
    )


def share_rows(lengths: list[int], rows: int) -> tuple[list[tuple[int, int]], int]:
    """Each of the descending `lengths` goes to the emptiest row.

    Returns the row and the first column of each, and the length of the fullest row.
    """
    filled, places = [(0, row) for row in range(rows)], []
    for length in lengths:
        column, row = heapq.heapreplace(filled, (filled[0][0] + length, filled[0][1]))
        places.append((row, column))
    return places, max(filled)[0]


def length_groups(lengths: list[int], is_cpu: bool) -> list[tuple[int, int]]:
    """Ranges of the descending `lengths`: a new one starts once padding outweighs its cost.

    An accelerator gets a single range, since there a kernel launch costs more than the padding.
    """
    ranges, first, padding = [], 0, 0
    for index, length in enumerate(lengths):
        padding += lengths[first] - length
        saving = (lengths[first] - length) * (len(lengths) - index)
        if is_cpu and min(padding, saving) > _GROUP_COST:
            ranges.append((first, index))
            first, padding = index, 0
    return [*ranges, (first, len(lengths))]


def pad_targets(places: Tensor, words: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Pad both to at least `count`. Padding targets use index 1 and are ignored."""
    spare = 0, max(0, count - len(words))
    return functional.pad(places, spare, value=1), functional.pad(words, spare, value=IGNORE)


def require_in_vocabulary(ids: Tensor, vocab_size: int, name: str) -> None:
    """Raise an error that explains the special tokens, if an id is out of range."""
    if not ids.numel():
        return
    lowest, highest = torch.stack(ids.aminmax()).tolist()
    if lowest < 0:
        raise IndexError(f"{name} has the id {lowest}, but an id cannot be negative.")
    if highest >= vocab_size:
        raise IndexError(
            f"{name} has the id {highest}, but the config's vocab_size is {vocab_size}. It must "
            "count the 5 special tokens (<pad>, <unk>, <s>, </s> and <mask>) as well as the words, "
            "whereas a language's vocab_size counts only words. Use vocab_size=len(tokenizer)."
        )
