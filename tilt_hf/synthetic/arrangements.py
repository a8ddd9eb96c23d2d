"""Defines the rules (arrangements) for the order in which a sentence's brackets open and close.

Each rule processes many sentences at once. Their tokens are concatenated in one flat array.
"""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from tilt_hf.seeding import Draws, bernoulli
from tilt_hf.synthetic.language import LanguageSettings
from tilt_hf.tokens import Ints, Ragged, offsets_of

Bools = NDArray[np.bool_]


class Arrangement(ABC):
    """A rule for the order in which the bracket pairs of a sentence open and close.

    Attributes:
        uses: The names of the language settings that affect this arrangement.
        may_close: The slice of the currently open pairs, oldest first, that may close next.
        opens_all_first: Whether every pair must open before any pair closes.
    """

    name: str
    description: str
    uses: frozenset[str] = frozenset()
    may_close = slice(None)
    opens_all_first = False

    def __init__(self, settings: LanguageSettings) -> None:
        self.settings = settings

    @abstractmethod
    def arrange(self, pairs: Ints, draws: Draws) -> tuple[Ints, Ints]:
        """Choose where every bracket pair opens and where it closes.

        Args:
            pairs: The number of pairs in each sentence.
            draws: Random integers of shape [sentences, positions], one for each token's choice.

        Returns:
            The indices of the opening tokens and of their closing tokens in the concatenated
            sentences. Both are in the order in which the pairs open.
        """

    @abstractmethod
    def step_probability(self, types: Ragged, opens: Bools) -> NDArray[np.float64]:
        """Return, for each token of a bracket sentence, the probability of the choice behind it.

        The choice is either to open a bracket pair, or to close a pair of that token's type.
        """


def _pair_counts(types: Ragged, opens: Bools) -> tuple[Ints, Ints]:
    """Return, for each token, how many bracket pairs are open before it and how many unopened."""
    change = np.where(opens, 1, -1)
    depth = np.cumsum(change) - change
    tokens_left = np.repeat(types.lengths, types.lengths) - types.positions
    return depth, (tokens_left - depth) // 2


def _open_pairs_of_same_type(types: Ragged, opens: Bools) -> Ints:
    """Return, for each closing bracket, how many brackets of its type are open just before it.

    Closing any of those brackets would produce the same token.
    """
    by_type = np.argsort(types.values, kind="stable")
    counts = np.empty(len(opens), np.int64)
    counts[by_type] = np.cumsum(np.where(opens, 1, -1)[by_type]) + 1
    return counts


class _CoinSkeleton(Arrangement):
    """A bracket order in which a biased coin decides whether each token opens or closes a pair.

    The coin is ignored where only one choice is possible, as when no pair is open.
    """

    uses = frozenset({"open_probability", "max_depth"})

    def skeleton(self, pairs: Ints, draws: Draws) -> Bools:
        """Return, for each token, whether it opens a bracket pair or closes one."""
        longest = 2 * int(pairs.max())
        opens = bernoulli(draws[:, :longest], self.settings.open_probability).T.copy()
        unopened = pairs.astype(np.int16)
        depth = np.zeros(len(pairs), np.int16)
        # Each iteration handles one position of all the sentences.
        for opening in opens:
            opening |= depth == 0
            opening &= unopened > 0
            if self.settings.max_depth:
                opening &= depth < self.settings.max_depth
            unopened -= opening
            depth += opening
            depth -= ~opening
        return opens.T[np.arange(longest) < 2 * pairs[:, None]]

    def step_probability(self, types: Ragged, opens: Bools) -> NDArray[np.float64]:
        depth, unopened = _pair_counts(types, opens)
        coin = np.where(opens, self.settings.open_probability, 1 - self.settings.open_probability)
        has_room = depth < (self.settings.max_depth or np.inf)
        return np.where((depth > 0) & (unopened > 0) & has_room, coin, 1.0)


class Nesting(_CoinSkeleton):
    """A bracket order in which the most recently opened pair closes first, as in `( [ ] )`."""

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
        openings = np.flatnonzero(opens)
        return openings, closing_of[openings]


class Queue(_CoinSkeleton):
    """A bracket order in which the oldest open pair closes first, as in `( [ ) ]`.

    Opening and closing brackets fall at the same positions as with nested brackets (`Nesting`).
    """

    name = "queue"
    description = "the oldest pair closes first (a control for nesting)"
    may_close = slice(1)

    def arrange(self, pairs: Ints, draws: Draws) -> tuple[Ints, Ints]:
        opens = self.skeleton(pairs, draws)
        return np.flatnonzero(opens), np.flatnonzero(~opens)


class Shuffle(_CoinSkeleton):
    """A bracket order in which each closing bracket closes a randomly chosen open pair.

    Opening and closing brackets fall at the same positions as with nested brackets (`Nesting`).
    """

    name = "shuffle"
    description = "opens and closes where nesting does, but any open pair may close"

    def arrange(self, pairs: Ints, draws: Draws) -> tuple[Ints, Ints]:
        opens = self.skeleton(pairs, draws)
        starts = offsets_of(2 * pairs)[:-1]
        # Each row lists the positions of the pairs that are open in one sentence.
        waiting = np.zeros((len(pairs), int(pairs.max())), np.intp)
        depth = np.zeros(len(pairs), np.intp)
        closing_of = np.empty(len(opens), np.intp)
        for position in range(2 * int(pairs.max())):
            active = np.flatnonzero(position < 2 * pairs)
            opening = opens[starts[active] + position]
            rows = active[opening]
            waiting[rows, depth[rows]] = starts[rows] + position
            depth[rows] += 1
            rows = active[~opening]
            # The choice between opening and closing used the top bits of the draw, so its low 16
            # bits choose the pair to close.
            chosen = (draws[rows, position] & 0xFFFF) * depth[rows] >> 16
            closing_of[waiting[rows, chosen]] = starts[rows] + position
            depth[rows] -= 1
            waiting[rows, chosen] = waiting[rows, depth[rows]]
        openings = np.flatnonzero(opens)
        return openings, closing_of[openings]

    def step_probability(self, types: Ragged, opens: Bools) -> NDArray[np.float64]:
        share = _open_pairs_of_same_type(types, opens) / np.maximum(
            _pair_counts(types, opens)[0], 1
        )
        return super().step_probability(types, opens) * np.where(opens, 1, share)


class CrossSerial(Arrangement):
    """A bracket order in which all pairs open and then close in the same order: `( [ { ) ] }`."""

    name = "cross_serial"
    description = "all pairs open, then close in the same order"
    may_close = slice(1)
    opens_all_first = True

    def arrange(self, pairs: Ints, draws: Draws) -> tuple[Ints, Ints]:
        openings = np.arange(pairs.sum()) + np.repeat(offsets_of(pairs)[:-1], pairs)
        return openings, openings + np.repeat(pairs, pairs)

    def step_probability(self, types: Ragged, opens: Bools) -> NDArray[np.float64]:
        return np.ones(len(opens))


class Flat(Arrangement):
    """A bracket order that is random, so that pairs may nest or cross.

    At each position, one of the pairs that have not closed yet is picked at random. If that pair is
    open, it closes. Otherwise a new pair opens. The open pairs are held in a list: a new pair is
    appended, and the last pair in the list takes the position of one that closes.
    """

    name = "flat"
    description = "any open pair may close"

    def arrange(self, pairs: Ints, draws: Draws) -> tuple[Ints, Ints]:
        # Sort the longest sentences first, so that at any position the unfinished sentences are a
        # prefix of the batch.
        order = np.argsort(-pairs.astype(np.int16), kind="stable")
        cursors = offsets_of(2 * pairs)[order]
        unclosed = pairs[order].astype(np.int64)
        size = len(pairs)
        max_pairs = int(pairs.max())
        active = np.searchsorted(-2 * unclosed, -np.arange(2 * max_pairs))
        # Item k of sentence i's list of open pairs is stored at k * size + i. The items in use are
        # then close together in memory, which suits the CPU's cache.
        open_pairs = np.zeros((max_pairs + 1) * size, np.intp)
        # These are the indices of each list's first item, and of the slot after its last item.
        first = np.arange(size)
        after = np.arange(size)
        # For each opening token this holds the index of its closing token. Others hold -1.
        closing_of = np.empty(2 * int(pairs.sum()), np.intp)
        for count, draw in zip(active, draws.take(order, axis=0).T, strict=False):
            position = cursors[:count]
            end = after[:count]
            remaining = unclosed[:count]
            chosen = np.minimum((draw[:count] * remaining >> 32) * size + first[:count], end)
            closing = chosen < end
            open_pairs[end] = position
            closing_of[position] = -1
            # An opening token points at itself until its pair closes.
            closing_of[open_pairs[chosen]] = position
            end -= closing * size
            open_pairs[chosen] = open_pairs[end]
            end += ~closing * size
            remaining -= closing
            position += 1
        openings = np.flatnonzero(closing_of >= 0)
        return openings, closing_of[openings]

    def step_probability(self, types: Ragged, opens: Bools) -> NDArray[np.float64]:
        depth, unopened = _pair_counts(types, opens)
        return np.where(opens, unopened, _open_pairs_of_same_type(types, opens)) / (
            unopened + depth
        )
