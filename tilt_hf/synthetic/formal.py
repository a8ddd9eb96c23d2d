"""Defines formal languages that are used for pretraining: Dyck, copying and Markov chains."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tilt_hf.errors import require
from tilt_hf.seeding import Categorical, Stream
from tilt_hf.synthetic.arrangements import Arrangement
from tilt_hf.synthetic.language import Language, LanguageSettings, Sentences, Span
from tilt_hf.synthetic.paper_languages import Bracketed
from tilt_hf.synthetic.samplers import Uniform, Zipf
from tilt_hf.tokens import FIRST_WORD_ID, Ragged, offsets_of

DYCK_DEPTH = 8
SUCCESSORS = 16
_MOST_TRANSITIONS = 100_000_000


def dyck(arrangement: type[Arrangement], settings: LanguageSettings) -> Language:
    """Build a language of balanced brackets, with `vocab_size` / 2 types of bracket.

    `arrangement` decides whether the pairs must nest (k-Dyck) or may cross (shuffle-Dyck).
    """
    settings = replace(settings, max_depth=settings.max_depth or DYCK_DEPTH)
    language = Bracketed(Uniform, arrangement, "dependency", settings)
    language.description += f"; at most {settings.max_depth} deep"
    return language


class Repetition(Language):
    """A language that repeats words after `#`, in order (`a b # a b`) or reversed (`a b # b a`)."""

    uses = Zipf.uses

    def __init__(self, backwards: bool, settings: LanguageSettings) -> None:
        super().__init__(settings)
        require(
            settings.vocab_size > 1,
            "vocab_size must be at least 2 for the languages copy and reverse, which need a word "
            f"and the separator #. It is {settings.vocab_size}.",
        )
        self.backwards = backwards
        self.sampler = Zipf(settings.vocab_size - 1, settings)
        self.words = [*map(str, range(self.sampler.size)), "#"]
        order = "backwards" if backwards else "again"
        self.description = f"{Zipf.description} words, #, and the same words {order}"

    def _halves(self, lengths: NDArray[np.integer]) -> NDArray[np.int64]:
        return np.maximum(lengths // 2, 1).astype(np.int64)

    def generate(self, span: Span) -> Sentences:
        halves = self._halves(self.lengths(span.draws("length", 2)[:, 0]))
        first = Ragged(self.sampler.sample(span, halves, self.longest // 2), offsets_of(halves))
        offsets = offsets_of(2 * halves + 1)
        half = np.repeat(halves, halves)
        starts = np.repeat(offsets[:-1], halves)
        first_positions = first.positions
        second_positions = (
            2 * half - first_positions if self.backwards else half + 1 + first_positions
        )
        words = np.full(offsets[-1], self.sampler.size)
        partner = np.full(offsets[-1], -1, np.int32)
        words[starts + first_positions] = words[starts + second_positions] = first.values
        partner[starts + first_positions] = second_positions
        partner[starts + second_positions] = first_positions
        return Sentences.of(words, offsets, partner)

    def accepts(self, words: Sequence[str]) -> bool:
        first = list(words[: len(words) // 2])
        again = first[::-1] if self.backwards else first
        return bool(first) and "#" not in first and list(words) == [*first, "#", *again]

    def log_probability(self, sentences: Sentences) -> NDArray[np.float64]:
        ids = sentences.ids
        by_length = self.lengths.probabilities
        is_first = sentences.partner > ids.positions
        chosen = np.zeros(len(is_first))
        chosen[is_first] = self.sampler.log_probability(ids.values[is_first] - FIRST_WORD_ID)
        by_half = np.bincount(self._halves(np.arange(len(by_length))), by_length)
        return np.log(by_half[ids.lengths // 2]) + np.add.reduceat(chosen, ids.offsets[:-1])


class Markov(Language):
    """A Markov chain in which each word can be followed by only a few other words.

    The n-th successor of a word has a probability proportional to 1/n. The successors themselves
    and the first word of a sentence are drawn from a Zipf distribution. The seed determines the
    chain.
    """

    description = "a Markov chain in which each word has a few successors"
    uses = Zipf.uses | {"successors"}

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(replace(settings, successors=settings.successors or SUCCESSORS))
        self.width = settings.successors or SUCCESSORS
        require(
            settings.vocab_size * self.width <= _MOST_TRANSITIONS,
            f"The Markov chain is too large: vocab_size ({settings.vocab_size:,}) times "
            f"successors ({self.width:,}) may be at most {_MOST_TRANSITIONS:,}. Lower one of them.",
        )
        self.words = [str(word) for word in range(settings.vocab_size)]
        self.sampler = Zipf(settings.vocab_size, settings)

    @cached_property
    def successors(self) -> NDArray[np.int32]:
        """The words that can follow each word, as [words, successors], with possible repeats."""
        stream = Stream(self.settings.seed, "successors", width=self.width)
        return self.sampler.ranks(stream.rows(0, len(self.words)))

    @cached_property
    def slots(self) -> Categorical:
        return Categorical(1 / np.arange(1.0, self.width + 1))

    def generate(self, span: Span) -> Sentences:
        lengths = self.lengths(span.draws("length", 2)[:, 0])
        draws = span.draws("types", self.longest)[:, : lengths.max()]
        table = self.slots(draws)
        table[:, 0] = self.sampler.ranks(draws[:, 0])
        for position in range(1, table.shape[1]):
            table[:, position] = self.successors[table[:, position - 1], table[:, position]]
        real = np.arange(table.shape[1]) < lengths[:, None]
        return Sentences.of(table[real], offsets_of(lengths))

    def accepts(self, words: Sequence[str]) -> bool:
        return all(int(after) in self.successors[int(word)] for word, after in pairwise(words))

    def log_probability(self, sentences: Sentences) -> NDArray[np.float64]:
        ids = sentences.ids
        words = ids.values - FIRST_WORD_ID
        starts = ids.offsets[:-1]
        steps = (self.successors[np.roll(words, 1)] == words[:, None]) @ self.slots.probabilities
        steps[starts] = self.sampler.ranks.probabilities[words[starts]]
        length = np.log(self.lengths.probabilities[ids.lengths])
        return length + np.add.reduceat(np.log(steps), starts)
