"""This module removes the padding from a batch, and puts it back afterwards.

Linear layers and the loss see only the real tokens, as a "packed" [tokens, width] tensor. Attention
and recurrence need padded rows, so the sentences are sorted by length and split into a few groups
that need little padding. A batch that is given a `PaddedShape` forms a single group of exactly that
size.
"""

import copy
import heapq
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# On a CPU, running one more group costs about as much as this many padding tokens.
_GROUP_COST = 192

IGNORE = -100  # the label of a position that is not a target


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from the CPU to `device`, without waiting for the work that is queued there."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class PaddedShape(NamedTuple):
    """The rows, row length, number of tokens and number of labels that a batch is padded to."""

    rows: int  # If there are more sentences than rows, several sentences share a row.
    length: int
    tokens: int
    targets: int


@dataclass(frozen=True)
class HostCopy:
    """A CPU copy of a batch, which a model can read without waiting for the GPU."""

    tensors: dict[str, Tensor]
    shape: PaddedShape | None = None

    def get(self, name: str, tensor: Tensor) -> Tensor:
        """Return the CPU copy of the batch's tensor `name`, or else `tensor` moved to the CPU."""
        return self.tensors.get(name, tensor).cpu()

    def to(self, device: torch.device, non_blocking: bool = True) -> "HostCopy":
        """Return this object unchanged, so that it stays on the CPU when its batch is moved."""
        return self


NO_COPY = HostCopy({})


@dataclass(frozen=True)
class SentenceGroup:
    """A group of sentences of similar length, padded on the right to the same length."""

    rows: Tensor  # [sentences] their rows in the batch
    real: Tensor  # [sentences, length] false on padding
    cells: Tensor  # [tokens] each token's index in the group's flattened, padded rows
    mirror: Tensor  # [tokens] the order of the tokens that reverses every sentence
    # If sentences share rows, this numbers each position's sentence from 1, with 0 on padding.
    sentences: Tensor | None = None

    def visible(self) -> Tensor:
        """Return a mask that lets each token attend only to the tokens of its own sentence.

        The shape is [rows, 1, queries or 1, keys].
        """
        if self.sentences is None:
            return self.real[:, None, None, :]
        return self.sentences[:, None, :, None] == self.sentences[:, None, None, :]

    def pad(self, tokens: Tensor) -> Tensor:
        """Map this group's unpadded tokens [tokens, width] to rows [sentences, length, width]."""
        padded = tokens.new_zeros(self.real.numel(), tokens.shape[-1])
        return padded.index_copy_(0, self.cells, tokens).unflatten(0, self.real.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.cells)


class Packing:
    """A mapping between a padded batch and a flat list of its real (non-padding) tokens.

    The list holds the longest sentence first. Padding may be anywhere in a row, and a token's
    position counts only the real tokens before it. Each row is one sentence, unless `position_ids`
    are given. Then a new sentence starts wherever they do not increase. The mapping is computed on
    the CPU, and `to` moves it to the model's `device`.

    If a fixed `shape` is given, filler tokens are added to the end of the list to reach its size.
    They map to padding positions, so no real token sees them.

    For attention and recurrence, sentences of similar length are run together, one group at a time.
    A module that does so sets `runs_per_group`. Processes may have different numbers of groups, so
    DeepSpeed's ZeRO-3 must gather such a module's weights once for the whole call.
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
            self.groups = _group_by_length(sentence_rows, lengths, mirror, device.type == "cpu")
        else:
            self.groups = [_group_in_shape(sentence_rows, lengths, mirror, shape)]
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
        """Build a `Packing` from the arguments of `forward`. `inputs` is [batch, length, ...]."""
        size = inputs.shape[:2]
        if mask is None:
            mask = torch.ones(size, dtype=torch.bool)
        if mask.ndim != 2 or mask.shape != size:
            raise ValueError(
                "attention_mask must have the same [batch, length] as the input, but the input's "
                f"shape is {list(inputs.shape)} and the mask's is {list(mask.shape)}."
            )
        if position_ids is not None and position_ids.shape not in (size, (1, size[1]), size[1:]):
            raise ValueError(
                f"position_ids must have the input's shape, {list(size)}, but its shape is "
                f"{list(position_ids.shape)}."
            )
        return cls(mask, device or inputs.device, shape, position_ids)

    def neighbours(self) -> tuple[Tensor, Tensor]:
        """Find every pair of adjacent real tokens in a row, and return their indices.

        One tensor has the left token of each pair, and the other has the right one. They index the
        batch's tokens after the padding is removed.
        """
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
        """Remove the padding, which maps [batch, length, ...] to [tokens, ...]."""
        if padded.shape[:2] != self.shape:
            raise ValueError(
                "Every input of a batch must have the same [batch, length], which is "
                f"{list(self.shape)}, but one has the shape {list(padded.shape)}."
            )
        return padded.flatten(0, 1).index_select(0, self.cells)

    def unpack(self, tokens: Tensor) -> Tensor:
        """Map [tokens, ...] to [batch, length, ...], with zeros on padding."""
        padded = tokens.new_zeros(self.shape.numel(), *tokens.shape[1:])
        padded.index_copy_(0, self.cells, tokens)
        return padded.unflatten(0, self.shape)

    def split(self, tokens: Tensor) -> list[tuple[SentenceGroup, Tensor]]:
        """Split unpadded tokens [tokens, ...] into the groups of sentences of similar length.

        Each group is returned together with its tokens.
        """
        if len(self.groups) == 1:  # Not splitting saves a copy in the backward pass.
            return [(self.groups[0], tokens)]
        parts = tokens.split([len(group.cells) for group in self.groups])
        return list(zip(self.groups, parts, strict=True))

    def unpack_attention(self, weights: list[Tensor]) -> Tensor:
        """Combine attention weights into one [batch, heads, length, length] tensor.

        `weights` has one tensor for each group of similar-length sentences that were run together.
        """
        batch, length = self.shape
        full = weights[0].new_zeros(batch, length, length, weights[0].shape[1])
        for (group, columns), part in zip(self.split(self.columns), weights, strict=True):
            column = group.pad(columns[:, None])[..., 0]
            both_real = group.real[:, :, None] & group.real[:, None, :]
            row, query, key = both_real.nonzero(as_tuple=True)
            full[group.rows[row], column[row, query], column[row, key]] = part[row, :, query, key]
        return full.permute(0, 3, 1, 2)


def sentence_starts(rows: Tensor, positions: Tensor | None) -> Tensor:
    """Return whether each real token starts a sentence, given each token's row and position.

    Both arguments are [tokens], in reading order.
    """
    is_start = torch.ones_like(rows, dtype=torch.bool)
    is_start[1:] = rows.diff() != 0
    if positions is not None:
        is_start[1:] |= positions.diff() <= 0
    return is_start


def _group_by_length(
    rows: Tensor, lengths: Tensor, mirror: Tensor, is_cpu: bool
) -> list[SentenceGroup]:
    groups = []
    start = 0
    for first, last in length_groups(lengths.tolist(), is_cpu):
        real = torch.arange(int(lengths[first])) < lengths[first:last, None]
        cells = real.flatten().nonzero().squeeze(1)
        groups.append(
            SentenceGroup(rows[first:last], real, cells, mirror[start:][: len(cells)] - start)
        )
        start += len(cells)
    return groups


def _group_in_shape(
    rows: Tensor, lengths: Tensor, mirror: Tensor, shape: PaddedShape
) -> SentenceGroup:
    slots, longest = share_rows(lengths.tolist(), shape.rows)
    length = max(shape.length, longest)
    starts = torch.tensor([row * length + column for row, column in slots])
    sentence = torch.repeat_interleave(lengths)
    cells = torch.arange(len(sentence)) + (starts - lengths.cumsum(0) + lengths)[sentence]
    sentences = cells.new_zeros(shape.rows * length).index_copy_(0, cells, sentence + 1)
    filler_cells = (sentences == 0).nonzero()[: shape.tokens - len(cells), 0]
    sentences = sentences.view(shape.rows, length)
    return SentenceGroup(
        rows,
        sentences > 0,
        torch.cat([cells, filler_cells]),
        torch.cat([mirror, torch.arange(len(cells), shape.tokens)]),
        sentences if shape.rows < len(lengths) else None,
    )


def share_rows(lengths: list[int], rows: int) -> tuple[list[tuple[int, int]], int]:
    """Pack sentences into a fixed number of rows, putting each into the emptiest row.

    `lengths` must be in descending order.

    Returns:
        The row and first column of each sentence, and the length of the fullest row.
    """
    filled = [(0, row) for row in range(rows)]
    slots = []
    for length in lengths:
        column, row = heapq.heapreplace(filled, (filled[0][0] + length, filled[0][1]))
        slots.append((row, column))
    return slots, max(filled)[0]


def length_groups(lengths: list[int], is_cpu: bool) -> list[tuple[int, int]]:
    """Group sentences of similar length, and return each group's range of indices in `lengths`.

    `lengths` is in descending order, and each group is padded to its longest sentence. A new group
    starts when the padding that this saves outweighs the overhead of one more call. A GPU gets a
    single group, because there a kernel launch costs more than the padding.
    """
    ranges = []
    first = 0
    padding = 0
    for index, length in enumerate(lengths):
        padding += lengths[first] - length
        saving = (lengths[first] - length) * (len(lengths) - index)
        if is_cpu and min(padding, saving) > _GROUP_COST:
            ranges.append((first, index))
            first = index
            padding = 0
    return [*ranges, (first, len(lengths))]


def pad_targets(indices: Tensor, words: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Pad the labels `words`, and the `indices` of the tokens that predict them, to `count`.

    The added entries have index 1 and the label -100, so the loss ignores them. Tensors that are
    already longer are unchanged.
    """
    padding = 0, max(0, count - len(words))
    return functional.pad(indices, padding, value=1), functional.pad(words, padding, value=IGNORE)


def require_in_vocabulary(ids: Tensor, vocab_size: int, name: str) -> None:
    """Raise an `IndexError` if a token id is negative, or is not below `vocab_size`."""
    if not ids.numel():
        return
    lowest, highest = torch.stack(ids.aminmax()).tolist()
    if lowest < 0:
        raise IndexError(f"{name} has the id {lowest}, but an id cannot be negative.")
    if highest >= vocab_size:
        raise IndexError(
            f"{name} has the id {highest}, but the model's vocab_size is only {vocab_size}. A "
            "model's vocab_size must count the 5 special tokens (<pad>, <unk>, <s>, </s> and "
            "<mask>) as well as the words, whereas a language's vocab_size counts only the "
            "words. Use vocab_size=len(tokenizer) in the config."
        )
