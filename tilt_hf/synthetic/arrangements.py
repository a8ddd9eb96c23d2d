"""Arrangements: the order in which a sentence's pairs open and close.

Each works on many sentences at once, with their tokens end to end.
"""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from tilt_hf.seeding import Draws, bernoulli
from tilt_hf.synthetic.language import LanguageSettings
from tilt_hf.tokens import Ints, Ragged, offsets_of

Bools = NDArray[np.bool_]


class Arrangement(ABC):
    name: str
    description: str
    uses: frozenset[str] = frozenset()  # the settings that change it
    may_close = slice(None)  # of the open pairs, oldest first
    opens_all_first = False

    def __init__(self, settings: LanguageSettings) -> None:
        self.settings = settings

    @abstractmethod
    def arrange(self, pairs: Ints, draws: Draws) -> tuple[Ints, Ints]:
        """Where every pair opens and closes, as flat token indices, in the order of opening.

        `draws` is [sentences, positions]: the choice at a position uses the draw there.
        """

    @abstractmethod
    def step_probability(self, types: Ragged, opens: Bools) -> NDArray[np.float64]:
        """For each token, the chance of opening there, or of closing a pair of that type there."""


def _state(types: Ragged, opens: Bools) -> tuple[Ints, Ints]:
    """The number of open pairs, and of pairs yet to open, before each token."""
    change = np.where(opens, 1, -1)
    depth = np.cumsum(change) - change
    tokens_left = np.repeat(types.lengths, types.lengths) - types.positions
    return depth, (tokens_left - depth) // 2


def _alike(types: Ragged, opens: Bools) -> Ints:
    """At a closing token, the open pairs of its type. Closing any of them writes that token."""
    by_type = np.argsort(types.values, kind="stable")
    alike = np.empty(len(opens), np.int64)
    alike[by_type] = np.cumsum(np.where(opens, 1, -1)[by_type]) + 1
    return alike


class _CoinSkeleton(Arrangement):
    """Opens with a fixed probability wherever both opening and closing are possible."""

    uses = frozenset({"open_probability", "max_depth"})

    def skeleton(self, pairs: Ints, draws: Draws) -> Bools:
        """Whether each token opens a pair."""
        longest = 2 * int(pairs.max())
        opens = bernoulli(draws[:, :longest], self.settings.open_probability).T.copy()
        left, depth = pairs.astype(np.int16), np.zeros(len(pairs), np.int16)
        for opening in opens:  # one position of every sentence
            opening |= depth == 0
            opening &= left > 0
            if self.settings.max_depth:
                opening &= depth < self.settings.max_depth
            left -= opening
            depth += opening
            depth -= ~opening
        return opens.T[np.arange(longest) < 2 * pairs[:, None]]

    def step_probability(self, types: Ragged, opens: Bools) -> NDArray[np.float64]:
        depth, left = _state(types, opens)
        coin = np.where(opens, self.settings.open_probability, 1 - self.settings.open_probability)
        has_room = depth < (self.settings.max_depth or np.inf)
        return np.where((depth > 0) & (left > 0) & has_room, coin, 1.0)


class Nesting(_CoinSkeleton):
    name = "nesting"
    description = "the newest pair closes first"
    may_close = slice(-1, None)

    def arrange(self, pairs: Ints, draws: Draws) -> tuple[Ints, Ints]:
        opens = self.skeleton(pairs, draws)
        level = np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int16) - opens
        # Among the tokens of one level, each opening is followed by its own closing.
        by_level = np.argsort(level, kind="stable")
        closing_of = np.empty(len(opens), np.intp)
        closing_of[by_level[::2]] = by_level[1::2]
        heads = np.flatnonzero(opens)
        return heads, closing_of[heads]


class Queue(_CoinSkeleton):
    name = "queue"
    description = "the oldest pair closes first (a control for nesting)"
    may_close = slice(1)

    def arrange(self, pairs: Ints, draws: Draws) -> tuple[Ints, Ints]:
        opens = self.skeleton(pairs, draws)
        return np.flatnonzero(opens), np.flatnonzero(~opens)


class Shuffle(_CoinSkeleton):
    name = "shuffle"
    description = "any open pair may close, at nesting's places"

    def arrange(self, pairs: Ints, draws: Draws) -> tuple[Ints, Ints]:
        opens, starts = self.skeleton(pairs, draws), offsets_of(2 * pairs)[:-1]
        waiting = np.zeros((len(pairs), int(pairs.max())), np.intp)  # each sentence's open pairs
        depth, closing_of = np.zeros(len(pairs), np.intp), np.empty(len(opens), np.intp)
        for position in range(2 * int(pairs.max())):
            going = np.flatnonzero(position < 2 * pairs)
            opening = opens[starts[going] + position]
            rows = going[opening]
            waiting[rows, depth[rows]] = starts[rows] + position
            depth[rows] += 1
            rows = going[~opening]
            # The choice to open or close used the draw's top bits, so its low half picks the pair.
            chosen = (draws[rows, position] & 0xFFFF) * depth[rows] >> 16
            closing_of[waiting[rows, chosen]] = starts[rows] + position
            depth[rows] -= 1
            waiting[rows, chosen] = waiting[rows, depth[rows]]
        heads = np.flatnonzero(opens)
        return heads, closing_of[heads]

    def step_probability(self, types: Ragged, opens: Bools) -> NDArray[np.float64]:
        share = _alike(types, opens) / np.maximum(_state(types, opens)[0], 1)
        return super().step_probability(types, opens) * np.where(opens, 1, share)


class CrossSerial(Arrangement):
    name = "cross_serial"
    description = "all pairs open, then close in the same order"
    may_close, opens_all_first = slice(1), True

    def arrange(self, pairs: Ints, draws: Draws) -> tuple[Ints, Ints]:
        heads = np.arange(pairs.sum()) + np.repeat(offsets_of(pairs)[:-1], pairs)
        return heads, heads + np.repeat(pairs, pairs)

    def step_probability(self, types: Ragged, opens: Bools) -> NDArray[np.float64]:
        return np.ones(len(opens))


class Flat(Arrangement):
    """With r pairs left and o open, picks one of the r + o: an open one closes, any other opens.

    The open pairs are a list. A new pair is appended, and the last one fills a closed one's place.
    """

    name = "flat"
    description = "any open pair may close"

    def arrange(self, pairs: Ints, draws: Draws) -> tuple[Ints, Ints]:
        # Longest first, so that the sentences still going at any position are a prefix.
        order = np.argsort(-pairs.astype(np.int16), kind="stable")
        places, unclosed = offsets_of(2 * pairs)[order], pairs[order].astype(np.int64)
        size, most = len(pairs), int(pairs.max())
        going = np.searchsorted(-2 * unclosed, -np.arange(2 * most))
        # Item k of sentence i's list is at k * size + i, so the short lists share the cache.
        open_pairs = np.zeros((most + 1) * size, np.intp)
        first, after = np.arange(size), np.arange(size)  # its first item, and after its last
        closing_of = np.empty(2 * int(pairs.sum()), np.intp)  # -1 at a closing token
        for count, draw in zip(going, draws.take(order, axis=0).T, strict=False):
            here, end, left = places[:count], after[:count], unclosed[:count]
            chosen = np.minimum((draw[:count] * left >> 32) * size + first[:count], end)
            closing = chosen < end
            open_pairs[end], closing_of[here] = here, -1
            closing_of[open_pairs[chosen]] = here  # an opening points at itself until it closes
            end -= closing * size
            open_pairs[chosen] = open_pairs[end]
            end += ~closing * size
            left -= closing
            here += 1
        heads = np.flatnonzero(closing_of >= 0)
        return heads, closing_of[heads]

    def step_probability(self, types: Ragged, opens: Bools) -> NDArray[np.float64]:
        depth, left = _state(types, opens)
        return np.where(opens, left, _alike(types, opens)) / (left + depth)
