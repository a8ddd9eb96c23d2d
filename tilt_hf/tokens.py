"""Defines the special tokens, the names of splits, and an array type for rows of token ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

SPECIAL_TOKENS = PAD, UNK, BOS, EOS, MASK = "<pad>", "<unk>", "<s>", "</s>", "<mask>"
PAD_ID, UNK_ID, BOS_ID, EOS_ID, MASK_ID = range(len(SPECIAL_TOKENS))
FIRST_WORD_ID = len(SPECIAL_TOKENS)
# This label marks a position that does not count in the loss.
IGNORE = -100
# A few-shot prompt has solved examples followed by a question. These separators are the ones that
# lm-evaluation-harness uses.
ANSWER = "\nAnswer:"
BETWEEN_SHOTS = "\n\n"
SPLITS = ("train", "validation", "test")
# Some tasks have this fourth split, whose inputs are longer than any in training.
LONG = "test_long"
# When the final score is measured on the validation split, a part of the training data is held out
# under this name and used to select the best checkpoint.
HOLDOUT = "holdout"

Ints = NDArray[np.integer]


def offsets_of(lengths: Ints | Sequence[int]) -> NDArray[np.int64]:
    """Return where each row starts when rows of these lengths are concatenated, and the total."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


@dataclass(frozen=True)
class Ragged:
    """A list of integer rows of different lengths, stored in one flat array.

    Row i is `values[offsets[i]:offsets[i + 1]]`.
    """

    values: Ints
    offsets: NDArray[np.int64]

    @classmethod
    def from_rows(cls, rows: Iterable[Sequence[int]]) -> "Ragged":
        rows = list(rows)
        values = np.fromiter(chain.from_iterable(rows), np.int32)
        return cls(values, offsets_of([len(row) for row in rows]))

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> "Ragged":
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.values for part in parts]), offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    @property
    def rows(self) -> NDArray[np.int64]:
        """The index of the row that each value belongs to."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def positions(self) -> NDArray[np.int64]:
        """The position of each value within its row."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def take(self, rows: Ints) -> "Ragged":
        """Return a copy of the rows with these indices.

        No other rows are read, so this is efficient on memory-mapped arrays too.
        """
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = offsets_of(lengths)
        index = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        return Ragged(np.asarray(self.values[index]), offsets)

    def tolist(self) -> list[list[int]]:
        values = self.values.tolist()
        offsets = self.offsets.tolist()
        return [values[start:stop] for start, stop in pairwise(offsets)]
