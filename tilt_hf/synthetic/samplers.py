"""Token samplers: which words, or which pairs of words, a sentence is made of."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tilt_hf.seeding import DRAW_RANGE, Categorical, Draws, Stream, integers_below
from tilt_hf.synthetic.language import LanguageSettings, Span
from tilt_hf.tokens import Ints, offsets_of


class Sampler(ABC):
    """Draws from `size` types, with replacement."""

    name: str
    description: str
    uses: frozenset[str] = frozenset()  # the settings that change it

    def __init__(self, size: int, settings: LanguageSettings) -> None:
        self.size = size
        self.settings = settings

    def sample(self, span: Span, counts: Ints, most: int) -> Ints:
        """`counts[i]` types for sentence i, end to end. No count ever exceeds `most`."""
        draws = span.draws("types", most)[np.arange(most) < counts[:, None]]
        return self._types(draws, span, counts)

    @abstractmethod
    def _types(self, draws: Draws, span: Span, counts: Ints) -> Ints:
        """One type for each draw."""

    def log_probability(self, types: Ints) -> NDArray[np.float64] | None:
        """The log-probability of each draw, or None if draws depend on one another."""
        return None


class Uniform(Sampler):
    name = "uniform"
    description = "equally likely"

    def _types(self, draws: Draws, span: Span, counts: Ints) -> Ints:
        return integers_below(draws, self.size)

    def log_probability(self, types: Ints) -> NDArray[np.float64]:
        return np.full(len(types), -math.log(self.size))


class Zipf(Sampler):
    name = "zipf"
    description = "Zipf-distributed"
    uses = frozenset({"zipf_exponent"})

    @cached_property
    def ranks(self) -> Categorical:
        return Categorical(1 / np.arange(1.0, self.size + 1) ** self.settings.zipf_exponent)

    def _types(self, draws: Draws, span: Span, counts: Ints) -> Ints:
        return self.ranks(draws)

    def log_probability(self, types: Ints) -> NDArray[np.float64]:
        return np.log(self.ranks.probabilities[types])


class LogLinear(Sampler):
    """p(w) ∝ exp(c·v_w), with fixed word vectors v and a new topic c for each sentence.

    Both are standard normal, rounded to multiples of 1/256. Their products are then exact in
    float32, so a sentence cannot depend on the order in which a BLAS library adds them up.
    """

    name = "log_linear"
    description = "topic-sharing"

    DIMENSIONS = 10
    GRID = 256
    _REACH = 7 * GRID  # no 32-bit draw lands seven deviations out
    _CACHED_WEIGHTS = 2**19

    @cached_property
    def _grid_points(self) -> Categorical:
        edges = (np.arange(-self._REACH, self._REACH + 2) - 0.5) / self.GRID
        return Categorical(np.diff([math.erfc(-edge / math.sqrt(2)) for edge in edges]))

    def normal(self, draws: Draws) -> NDArray[np.float32]:
        return ((self._grid_points(draws) - self._REACH) / self.GRID).astype(np.float32)

    @cached_property
    def word_vectors(self) -> NDArray[np.float32]:
        stream = Stream(self.settings.seed, "word vectors", width=self.DIMENSIONS)
        return self.normal(stream.rows(0, self.size))

    @cached_property
    def _table(self) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        """Word vectors as [dimension, slot × block] and the unused cells as [slot, block].

        Word w is in block w // slots. Blocks come last so that summing each of them is a plain
        addition of rows.
        """
        slots = math.isqrt(self.size // 4) + 1
        blocks = -(-self.size // slots)
        words = np.arange(blocks * slots).reshape(blocks, slots).T
        vectors = self.word_vectors[np.minimum(words, self.size - 1).ravel()]
        return np.ascontiguousarray(vectors.T), words >= self.size

    def _types(self, draws: Draws, span: Span, counts: Ints) -> Ints:
        topics = self.normal(span.draws("topic", self.DIMENSIONS))
        offsets, fractions = offsets_of(counts), draws / DRAW_RANGE
        types = np.empty(len(draws), np.int64)
        step = max(8, self._CACHED_WEIGHTS // self.size)
        for first in range(0, len(counts), step):
            last = min(first + step, len(counts))
            tokens = slice(offsets[first], offsets[last])
            types[tokens] = self._invert(topics[first:last], counts[first:last], fractions[tokens])
        return types

    def _invert(self, topics: NDArray[np.float32], counts: Ints, at: NDArray[np.float64]) -> Ints:
        """Find each draw's block of words, then its word: no running sum over the vocabulary."""
        table, unused = self._table
        slots, blocks = unused.shape
        weights = (topics @ table).reshape(-1, slots, blocks)
        np.exp(weights, out=weights)
        weights[:, unused[:, -1], -1] = 0
        bounds = np.zeros((len(topics), blocks + 1))
        np.cumsum(weights.sum(axis=1), axis=1, dtype=np.float64, out=bounds[:, 1:])

        sentence = np.repeat(np.arange(len(topics)), counts)
        mass = at * bounds[sentence, -1]
        masses = np.split(mass, np.cumsum(counts)[:-1])
        found = [row.searchsorted(own, "right") for row, own in zip(bounds, masses, strict=True)]
        block = np.concatenate(found) - 1
        inside = np.cumsum(weights[sentence, :, block], axis=1, dtype=np.float64)
        slot = (inside <= (mass - bounds[sentence, block])[:, None]).sum(axis=1)
        return np.minimum(block * slots + np.minimum(slot, slots - 1), self.size - 1)
