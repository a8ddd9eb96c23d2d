"""Small random choices, one at a time, from a stream that no NumPy version changes."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import TypeVar

from tilt_hf.seeding import Stream

Item = TypeVar("Item")


class Dice:
    def __init__(self, seed: int, *labels: str | int) -> None:
        stream = Stream(seed, *labels, width=4096)
        self._draws: Iterator[int] = (
            draw for row in count() for draw in stream.rows(row, row + 1)[0].tolist()
        )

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
