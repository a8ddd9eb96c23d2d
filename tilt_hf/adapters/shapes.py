"""This module chooses the few fixed shapes that a run's training batches are padded to.

Every new shape is expensive, because cuDNN plans its kernels and a CUDA graph is recorded for each.
The shapes are chosen from a sample of the run's batches, so a resumed run gets the same ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.batches import Batch
from tilt_hf.models.packing import PaddedShape, share_rows
from tilt_hf.tokens import IGNORE, Ints

MAX_SHAPES = 8
# A reserve shape is this many times as large as the largest sampled batch.
_RESERVE = 1.5
# It is this many times as long, if the extra length costs time only in attention.
_RARE_LENGTH = 4
# When sentences share rows, these fractions of a batch's tokens / longest length are tried as the
# number of rows.
_ROW_SHARES = (1, 0.8, 0.65, 0.5)
# This many batches are picked, and the smallest shape that holds each pair of them is a candidate.
_CORNERS = 64


class BatchSize(NamedTuple):
    """The lengths of one batch's examples, and the number of tokens in it that are predicted."""

    lengths: Ints  # These include the special tokens.
    targets: int

    @classmethod
    def of(cls, batch: Batch, is_lm: bool = True) -> "BatchSize":
        targets = int((batch["labels"] != IGNORE).sum()) if is_lm else 0
        return cls(batch["attention_mask"].sum(1).numpy(), targets)


@dataclass(frozen=True)
class StepCost:
    """An estimate of a training step's arithmetic, as a function of the batch's padded shape.

    Costs are relative: passing one token through all the linear layers costs 1.
    """

    pair: float  # the cost of one query attending to one key
    target: float  # the cost of the output layer for one target
    reads_padding: bool  # whether the linear layers also run on the padding

    def __call__(self, shapes: Ints) -> NDArray[np.float64]:
        rows, length, tokens, targets = shapes.T
        dense = rows * length if self.reads_padding else tokens
        return dense + self.pair * rows * length**2 + self.target * targets


def _required_shape(size: BatchSize, shared_rows: int | None) -> PaddedShape:
    rows = len(size.lengths)
    length = int(size.lengths.max())
    if shared_rows:
        rows = shared_rows
        length = share_rows(sorted(size.lengths.tolist())[::-1], shared_rows)[1]
    return PaddedShape(rows, length, int(size.lengths.sum()), size.targets)


class BatchShapes:
    """The few fixed shapes that training batches are padded to, at most `MAX_SHAPES` of them.

    They are chosen so that a sample of the batches needs little padding. `longest` is the maximum
    number of tokens in an example. No shape is longer than that, unless several sentences are
    packed into one row.
    """

    def __init__(
        self,
        sample: Sequence[BatchSize],
        cost: StepCost,
        longest: int,
        *,
        shares_rows: bool = False,
    ) -> None:
        self.cost = cost
        options: list[int | None] = [None]
        if shares_rows:
            full = np.median([size.lengths.sum() / size.lengths.max() for size in sample])
            fewest = min(len(size.lengths) for size in sample)
            options += sorted({n for s in _ROW_SHARES if (n := math.ceil(s * full)) < fewest})
        needs_by_rows = {
            rows: np.array([_required_shape(size, rows) for size in sample]) for rows in options
        }
        # This is the number of rows that the sentences share, or None for one row for each.
        self.rows = min(options, key=lambda rows: cost(needs_by_rows[rows]).sum())
        needs = needs_by_rows[self.rows]
        if np.ptp(needs[:, 0]):
            # A curriculum trades rows for length, so one shape for all its batches would be huge.
            chosen = self._choose(needs, MAX_SHAPES)
            chosen[:, 3] = np.minimum(chosen[:, 3] * _RESERVE, chosen[:, 2])  # only targets vary
        else:
            last = [needs.max(0), self._reserve(needs.max(0), longest)]
            chosen = np.vstack([self._choose(needs, MAX_SHAPES - len(last)), last])
        chosen = np.unique(chosen, axis=0)
        self.all = [PaddedShape(*row) for row in chosen[np.argsort(cost(chosen))].tolist()]
        padded = np.array([self._cheapest_fitting(PaddedShape(*need)) for need in needs])
        # This is the share of the sample's arithmetic that is spent on padding.
        self.waste = float(1 - cost(needs).sum() / cost(padded).sum())

    def _reserve(self, largest: Ints, longest: int) -> list[int]:
        """Return a spare padded shape, for batches that are larger than any of the sampled ones."""
        rows, length, tokens, targets = (largest * [1, _RESERVE, _RESERVE, _RESERVE]).astype(int)
        rare = min(longest, length if self.cost.reads_padding else _RARE_LENGTH * largest[1])
        length = max(rare, length if self.rows else largest[1])
        return [rows, length, *np.minimum([tokens, targets], rows * length)]

    def _choose(self, needs: Ints, count: int) -> Ints:
        """Return `count` padded shapes that fit the sampled batches with little wasted arithmetic.

        `needs` holds the smallest shape that fits each batch. The search is greedy: it replaces one
        chosen shape at a time with the candidate that lowers the total cost most.
        """
        corners = np.unique(needs, axis=0)
        corners = corners[np.linspace(0, len(corners) - 1, _CORNERS).astype(int)]
        candidates = np.unique(np.maximum(corners[:, None], corners).reshape(-1, 4), axis=0)
        max_cost = self.cost(needs.max(0))
        fits = (needs <= candidates[:, None]).all(2)
        costs = np.where(fits, self.cost(candidates)[:, None], max_cost)  # [candidates, batches]
        chosen = np.full(count, costs.sum(1).argmin())
        for slot in 3 * list(range(len(chosen))):
            others = costs[np.delete(chosen, slot)].min(0)
            chosen[slot] = np.minimum(costs, others).sum(1).argmin()
        return candidates[chosen]

    def of(self, size: BatchSize) -> PaddedShape:
        """Return the cheapest fixed shape that a batch fits in, or else the batch's own shape."""
        return self._cheapest_fitting(_required_shape(size, self.rows))

    def _cheapest_fitting(self, need: PaddedShape) -> PaddedShape:
        return next((shape for shape in self.all if np.less_equal(need, shape).all()), need)
