"""Random numbers that are looked up by index, so none depends on generating those before it.

A *draw* is one uniform 32-bit random integer. Draws come only from NumPy's `SeedSequence` and the
raw bits of its Philox generator, because NumPy promises to keep those the same in every version. It
makes no such promise for its sampling methods.
"""

import hashlib
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, count
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Draws = NDArray[np.uint32]
DRAW_RANGE = 2**32
# One value of Philox's counter gives four 64-bit words, which make eight draws.
_DRAWS_PER_BLOCK = 8
Item = TypeVar("Item")


@lru_cache(maxsize=256)
def stream_key(seed: int, *labels: str | int) -> NDArray[np.uint64]:
    """Return the 128-bit key of the random stream that a seed and some labels identify.

    Different seeds give independent streams, even if the seeds are consecutive numbers.
    """
    digest = hashlib.sha256("\0".join(map(str, labels)).encode()).digest()
    spawn_key = np.frombuffer(digest[:16], "<u4").tolist()
    sequence = np.random.SeedSequence(seed, spawn_key=spawn_key)
    return np.asarray(sequence.generate_state(2, np.uint64), np.uint64)


def derive_seed(seed: int, *labels: str | int) -> int:
    """Derive a seed for another library's random generator, such as torch's."""
    return int(stream_key(seed, *labels)[0]) >> 1


class Stream:
    """An endless table of uniform 32-bit random integers, whose rows can be read in any order."""

    def __init__(self, seed: int, *labels: str | int, width: int) -> None:
        self.key = stream_key(seed, *labels)
        self.width = width
        self._blocks = -(-width // _DRAWS_PER_BLOCK)

    def rows(self, start: int, stop: int) -> Draws:
        """Return the rows from `start` up to `stop`, as an array of shape [rows, width]."""
        count = stop - start
        stride = self._blocks * _DRAWS_PER_BLOCK
        generator = np.random.Philox(key=self.key, counter=int(start) * self._blocks)
        words = generator.random_raw(count * stride // 2).astype("<u8", copy=False)
        return words.view("<u4").reshape(count, stride)[:, : self.width]


def integers_below(draws: Draws, bound: int | NDArray[np.integer]) -> NDArray[np.int64]:
    """Convert uniform 32-bit random integers into uniform integers from 0 to `bound` - 1."""
    return (draws.astype(np.int64) * bound) >> 32


def bernoulli(draws: Draws, probability: float) -> NDArray[np.bool_]:
    """Convert uniform 32-bit random integers into booleans that are true with `probability`."""
    bound = round(probability * DRAW_RANGE)
    # NumPy 2.0.0 crashes on a comparison with a number that the array's type cannot hold.
    return draws < bound if bound < DRAW_RANGE else np.ones(draws.shape, bool)


class Categorical:
    """A distribution in which index i has a probability proportional to `weights[i]`.

    Calling it converts uniform 32-bit random integers into indices, by inverting the cumulative
    distribution.
    """

    _GUIDE_SHIFT = 14

    def __init__(self, weights: NDArray[np.floating]) -> None:
        cumulative = np.cumsum(weights, dtype=np.float64)
        self._bounds = np.floor(cumulative / cumulative[-1] * DRAW_RANGE).astype(np.int64)
        self.probabilities = np.diff(self._bounds, prepend=0) / DRAW_RANGE
        # The top bits of a draw nearly always determine its index. A lookup table on those bits
        # therefore avoids most binary searches.
        buckets = np.arange(0, DRAW_RANGE, 1 << self._GUIDE_SHIFT)
        first = np.searchsorted(self._bounds, buckets, side="right")
        settled = self._bounds[first] >= buckets + (1 << self._GUIDE_SHIFT)
        self._guide = np.where(settled, first, -1).astype(np.int32)

    def __call__(self, draws: Draws) -> NDArray[np.int32]:
        indices = self._guide.take(draws >> self._GUIDE_SHIFT)
        unsettled = np.nonzero(indices < 0)
        indices[unsettled] = np.searchsorted(self._bounds, draws[unsettled], side="right")
        return indices


def permuted_indices(
    positions: NDArray[np.int64], size: int, key: NDArray[np.uint64]
) -> NDArray[np.int64]:
    """Return the items at `positions` of a random permutation of `range(size)`.

    The whole permutation is never built. A Feistel network permutes the numbers below the next
    power of four, and any result that is `size` or more goes through the network again.
    """
    half_bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    round_keys = np.random.Philox(key=key).random_raw(8)
    items = positions.astype(np.uint64)
    pending = np.arange(len(items))
    while len(pending):
        left = items[pending] >> half_bits
        right = items[pending] & low_mask
        for round_key in round_keys:
            left, right = right, left ^ (_mix(right + round_key) & low_mask)
        items[pending] = (left << half_bits) | right
        pending = pending[items[pending] >= size]
    return items.astype(np.int64)


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Scramble 64-bit integers with the final mixing step of the SplitMix64 generator."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def epoch_order(seed: int, size: int, start: int, stop: int) -> NDArray[np.int64]:
    """Return the indices of the examples to train on at the positions from `start` up to `stop`.

    Training visits all `size` examples once in each epoch, in a new random order each time.
    """
    epochs, positions = np.divmod(np.arange(start, stop), size)
    for epoch in np.unique(epochs):
        inside = epochs == epoch
        positions[inside] = permuted_indices(
            positions[inside], size, stream_key(seed, "order", epoch)
        )
    return positions


class Dice:
    """A seeded random generator, which is passed to the methods that make a sentence or example.

    A language or a task must take all its randomness from this object, so that its data can be
    reproduced.
    """

    def __init__(self, draws: Iterator[int]) -> None:
        self._draws = draws

    @classmethod
    def seeded(cls, seed: int, *labels: str | int) -> "Dice":
        """Create a generator whose numbers depend only on `seed` and `labels`."""
        stream = Stream(seed, *labels, width=4096)
        return cls(draw for row in count() for draw in stream.rows(row, row + 1)[0].tolist())

    def chance(self, probability: float) -> bool:
        """Return True with the given probability."""
        return next(self._draws) < probability * DRAW_RANGE

    def weighted(self, items: Sequence[Item], weights: Sequence[float]) -> Item:
        """Return one random item, with a probability proportional to its weight."""
        return self.by_totals(items, list(accumulate(weights)))

    def by_totals(self, items: Sequence[Item], totals: Sequence[float]) -> Item:
        """Return one random item, given the cumulative sums of the items' weights.

        The result is the same as that of `Dice.weighted`, but this is faster for many items.
        """
        return items[bisect_right(totals, next(self._draws) / DRAW_RANGE * totals[-1])]

    def between(self, low: int, high: int) -> int:
        """Return a random integer from `low` to `high`, both included."""
        return low + (next(self._draws) * (high - low + 1) >> 32)

    def pick(self, items: Sequence[Item]) -> Item:
        """Return one random item. All items are equally likely."""
        return items[next(self._draws) * len(items) >> 32]

    def several(self, items: Sequence[Item], size: int) -> list[Item]:
        """Return `size` random items, drawn with replacement."""
        return [self.pick(items) for _ in range(size)]

    def distinct(self, items: Sequence[Item], size: int) -> list[Item]:
        """Return `size` random items, drawn without replacement, in random order."""
        pool: Sequence[Any] = items if isinstance(items, range) else list(items)
        # Record only the swaps of a Fisher-Yates shuffle, so that a large range is not copied.
        moved: dict[int, int] = {}
        for index in range(size):
            other = self.between(index, len(pool) - 1)
            moved[index], moved[other] = moved.get(other, other), moved.get(index, index)
        return [pool[moved[index]] for index in range(size)]

    def shuffled(self, items: Sequence[Item]) -> list[Item]:
        """Return a new list of the items in random order."""
        return self.distinct(items, len(items))
