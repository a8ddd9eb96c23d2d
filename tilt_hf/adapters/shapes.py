"""The few shapes that a run's training batches are padded to.

cuDNN plans its kernels for each new shape, and a CUDA graph is recorded for each. The shapes are
chosen from a sample of the run's batches, so a resumed run has the same ones.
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
_RESERVE = 1.5  # the last shape is so much larger than any sampled batch
_RARE_LENGTH = 4  # and so much longer, where only attention pays for that
_ROW_SHARES = (1, 0.8, 0.65, 0.5)  # to try, of the rows that a batch fills at its longest length
_CORNERS = 64  # batches, of which each pair gives a shape to try


class BatchSize(NamedTuple):
    lengths: Ints  # of its examples, with their special tokens
    targets: int  # that reach a language model's output layer

    @classmethod
    def of(cls, batch: Batch, is_lm: bool = True) -> "BatchSize":
        targets = int((batch["labels"] != IGNORE).sum()) if is_lm else 0
        return cls(batch["attention_mask"].sum(1).numpy(), targets)


@dataclass(frozen=True)
class StepCost:
    """The arithmetic of a step, in units of one token's pass through the dense layers."""

    pair: float  # of a query and a key
    target: float
    reads_padding: bool  # whether the dense layers run on the whole rectangle

    def __call__(self, shapes: Ints) -> NDArray[np.float64]:
        rows, length, tokens, targets = shapes.T
        dense = rows * length if self.reads_padding else tokens
        return dense + self.pair * rows * length**2 + self.target * targets


def _need(size: BatchSize, shared_rows: int | None) -> PaddedShape:
    rows, length = len(size.lengths), int(size.lengths.max())
    if shared_rows:
        rows, length = shared_rows, share_rows(sorted(size.lengths.tolist())[::-1], shared_rows)[1]
    return PaddedShape(rows, length, int(size.lengths.sum()), size.targets)


class BatchShapes:
    """At most `MAX_SHAPES`, which pad the `sample` as little as we can find.

    No example has more than `longest` tokens, and no shape is longer unless sentences share rows.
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
        tried = {rows: np.array([_need(size, rows) for size in sample]) for rows in options}
        self.rows = min(options, key=lambda rows: cost(tried[rows]).sum())  # if they are shared
        needs = tried[self.rows]
        if np.ptp(needs[:, 0]):
            # A curriculum trades rows for length, so one shape for all its batches would be huge.
            chosen = self._choose(needs, MAX_SHAPES)
            chosen[:, 3] = np.minimum(chosen[:, 3] * _RESERVE, chosen[:, 2])  # only targets vary
        else:
            last = [needs.max(0), self._reserve(needs.max(0), longest)]
            chosen = np.vstack([self._choose(needs, MAX_SHAPES - len(last)), last])
        chosen = np.unique(chosen, axis=0)
        self.all = [PaddedShape(*row) for row in chosen[np.argsort(cost(chosen))].tolist()]
        padded = np.array([self._holding(PaddedShape(*need)) for need in needs])
        self.waste = float(1 - cost(needs).sum() / cost(padded).sum())  # of the sample's arithmetic

    def _reserve(self, largest: Ints, longest: int) -> list[int]:
        """For a batch that is larger than any in the sample."""
        rows, length, tokens, targets = (largest * [1, _RESERVE, _RESERVE, _RESERVE]).astype(int)
        rare = min(longest, length if self.cost.reads_padding else _RARE_LENGTH * largest[1])
        length = max(rare, length if self.rows else largest[1])
        return [rows, length, *np.minimum([tokens, targets], rows * length)]

    def _choose(self, needs: Ints, count: int) -> Ints:
        """Each shape in turn is replaced by the one that saves most beside the others."""
        corners = np.unique(needs, axis=0)
        corners = corners[np.linspace(0, len(corners) - 1, _CORNERS).astype(int)]
        tried = np.unique(np.maximum(corners[:, None], corners).reshape(-1, 4), axis=0)
        most = self.cost(needs.max(0))
        fits = (needs <= tried[:, None]).all(2)
        costs = np.where(fits, self.cost(tried)[:, None], most)  # [tried, batches]
        chosen = np.full(count, costs.sum(1).argmin())
        for slot in 3 * list(range(len(chosen))):
            others = costs[np.delete(chosen, slot)].min(0)
            chosen[slot] = np.minimum(costs, others).sum(1).argmin()
        return tried[chosen]

    def of(self, size: BatchSize) -> PaddedShape:
        """The cheapest that holds this batch. One that is too large for all keeps its own."""
        return self._holding(_need(size, self.rows))

    def _holding(self, need: PaddedShape) -> PaddedShape:
        return next((shape for shape in self.all if np.less_equal(need, shape).all()), need)
