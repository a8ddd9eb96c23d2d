"""Defines samplers, which choose the words or the types of bracket pair in a sentence."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tilt_hf.seeding import DRAW_RANGE, Categorical, Draws, Stream, integers_below
from tilt_hf.synthetic.language import LanguageSettings, Span
from tilt_hf.tokens import Ints, offsets_of


class Sampler(ABC):
    """A distribution over `size` types, each of which is a word or a kind of bracket pair.

    It draws with replacement.
    """

    name: str
    description: str
    # These language settings affect the sampler.
    uses: frozenset[str] = frozenset()

    def __init__(self, size: int, settings: LanguageSettings) -> None:
        self.size = size
        self.settings = settings

    def sample(self, span: Span, counts: Ints, max_count: int) -> Ints:
        """Draw `counts[i]` words or bracket types for sentence i, and return all in a flat array.

        `max_count` is the upper limit of the counts. It must be the same in every call.
        """
        draws = span.draws("types", max_count)[np.arange(max_count) < counts[:, None]]
        return self._types(draws, span, counts)

    @abstractmethod
    def _types(self, draws: Draws, span: Span, counts: Ints) -> Ints:
        """Convert each random integer in `draws` into the index of a word or of a bracket pair."""

    def log_probability(self, types: Ints) -> NDArray[np.float64] | None:
        """Return each sampled word's log-probability, or None if the draws are not independent."""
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
    """A sampler that gives each sentence a topic, and favours the words that fit that topic.

    A word w has a probability proportional to exp(c·v_w), where v_w is its fixed vector and c is
    the sentence's topic vector. Both are drawn from a standard normal distribution and rounded to
    multiples of 1/256. Their products are then exact in float32, so a sentence cannot depend on the
    order in which a BLAS library adds them up.
    """

    name = "log_linear"
    description = "topic-sharing"

    DIMENSIONS = 10
    GRID = 256
    # A 32-bit random integer never gives a value as far out as seven standard deviations.
    _REACH = 7 * GRID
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
        """Return the word vectors in equal blocks, and a mask of the padding that fills them up.

        A slot is a position within a block. The vectors have the shape [dimension, slot × block],
        and the mask [slot, block]. Word w is in block w // slots. Blocks are the last axis so that
        summing each block is a plain addition of rows.
        """
        slots = math.isqrt(self.size // 4) + 1
        blocks = -(-self.size // slots)
        words = np.arange(blocks * slots).reshape(blocks, slots).T
        vectors = self.word_vectors[np.minimum(words, self.size - 1).ravel()]
        return np.ascontiguousarray(vectors.T), words >= self.size

    def _types(self, draws: Draws, span: Span, counts: Ints) -> Ints:
        topics = self.normal(span.draws("topic", self.DIMENSIONS))
        offsets = offsets_of(counts)
        fractions = draws / DRAW_RANGE
        types = np.empty(len(draws), np.int64)
        step = max(8, self._CACHED_WEIGHTS // self.size)
        for first in range(0, len(counts), step):
            last = min(first + step, len(counts))
            tokens = slice(offsets[first], offsets[last])
            types[tokens] = self._invert(topics[first:last], counts[first:last], fractions[tokens])
        return types

    def _invert(
        self, topics: NDArray[np.float32], counts: Ints, fractions: NDArray[np.float64]
    ) -> Ints:
        """Sample words by inverting each sentence's cumulative distribution at `fractions`.

        The distribution depends on the sentence's topic vector. The vocabulary is divided into
        blocks, and this finds first the block and then the word within it, which avoids a
        cumulative sum over the whole vocabulary.
        """
        table, unused = self._table
        slots, blocks = unused.shape
        weights = (topics @ table).reshape(-1, slots, blocks)
        np.exp(weights, out=weights)
        weights[:, unused[:, -1], -1] = 0
        bounds = np.zeros((len(topics), blocks + 1))
        np.cumsum(weights.sum(axis=1), axis=1, dtype=np.float64, out=bounds[:, 1:])

        sentence = np.repeat(np.arange(len(topics)), counts)
        mass = fractions * bounds[sentence, -1]
        masses = np.split(mass, np.cumsum(counts)[:-1])
        block_ends = [
            row.searchsorted(row_masses, "right")
            for row, row_masses in zip(bounds, masses, strict=True)
        ]
        block = np.concatenate(block_ends) - 1
        inside = np.cumsum(weights[sentence, :, block], axis=1, dtype=np.float64)
        slot = (inside <= (mass - bounds[sentence, block])[:, None]).sum(axis=1)
        return np.minimum(block * slots + np.minimum(slot, slots - 1), self.size - 1)
