"""Small random choices, one at a time, from a stream that no NumPy version changes."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from typing import TypeVar

from tilt_hf.seeding import DRAW_RANGE, Stream

Item = TypeVar("Item")


class Dice:
    """The only randomness that a language or a task may use."""

    def __init__(self, draws: Iterator[int]) -> None:
        self._draws = draws

    @classmethod
    def seeded(cls, seed: int, *labels: str | int) -> "Dice":
        stream = Stream(seed, *labels, width=4096)
        return cls(draw for row in count() for draw in stream.rows(row, row + 1)[0].tolist())

    def chance(self, probability: float) -> bool:
        return next(self._draws) < probability * DRAW_RANGE

    def weighted(self, items: Sequence[Item], weights: Sequence[float]) -> Item:
        return self.by_totals(items, list(accumulate(weights)))

    def by_totals(self, items: Sequence[Item], totals: Sequence[float]) -> Item:
        """As `weighted`, from the running totals of the weights, which is faster for many items."""
        return items[bisect_right(totals, next(self._draws) / DRAW_RANGE * totals[-1])]

    def between(self, low: int, high: int) -> int:
        """From `low` to `high`, both included."""
        return low + (next(self._draws) * (high - low + 1) >> 32)

    def pick(self, items: Sequence[Item]) -> Item:
        return items[next(self._draws) * len(items) >> 32]

    def several(self, items: Sequence[Item], size: int) -> list[Item]:
        """With replacement."""
        return [self.pick(items) for _ in range(size)]

    def distinct(self, items: Sequence[Item], size: int) -> list[Item]:
        """Without replacement, in random order."""
        pool = list(items)
        for index in range(size):
            other = self.between(index, len(pool) - 1)
            pool[index], pool[other] = pool[other], pool[index]
        return pool[:size]

    def shuffled(self, items: Sequence[Item]) -> list[Item]:
        return self.distinct(items, len(items))
