"""The special tokens that start every word-level vocabulary, and sentences as flat arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

SPECIAL_TOKENS = PAD, UNK, BOS, EOS, MASK = "<pad>", "<unk>", "<s>", "</s>", "<mask>"
PAD_ID, UNK_ID, BOS_ID, EOS_ID, MASK_ID = range(len(SPECIAL_TOKENS))
FIRST_WORD_ID = len(SPECIAL_TOKENS)
IGNORE = -100  # the label of a position that is not a target
# A prompt is solved examples and then a question, in lm-evaluation-harness's layout.
ANSWER, BETWEEN_SHOTS = "\nAnswer:", "\n\n"
SPLITS = ("train", "validation", "test")
LONG = "test_long"  # a fourth split, of inputs longer than any in training
# Where the validation split has the final score, this part of training chooses the weights.
HOLDOUT = "holdout"

Ints = NDArray[np.integer]


def offsets_of(lengths: Ints | Sequence[int]) -> NDArray[np.int64]:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


@dataclass(frozen=True)
class Ragged:
    """Rows of unequal length, end to end. Row i is `values[offsets[i]:offsets[i + 1]]`."""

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
        """Each value's row."""
        return np.repeat(np.arange(len(self)), self.lengths)

    @property
    def positions(self) -> NDArray[np.int64]:
        """Each value's position in its row."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def take(self, rows: Ints) -> "Ragged":
        """A copy of the given rows. It reads nothing else, so the arrays may be memory-mapped."""
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = offsets_of(lengths)
        index = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
        return Ragged(np.asarray(self.values[index]), offsets)

    def tolist(self) -> list[list[int]]:
        values, offsets = self.values.tolist(), self.offsets.tolist()
        return [values[start:stop] for start, stop in pairwise(offsets)]
