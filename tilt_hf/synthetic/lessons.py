"""Defines three languages that teach a model to copy from its context.

The curriculum `copying` trains on them in order.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tilt_hf.errors import require
from tilt_hf.seeding import bernoulli, integers_below
from tilt_hf.synthetic.language import Language, LanguageSettings, Sentences, Span
from tilt_hf.tokens import FIRST_WORD_ID, IGNORE, Ints, offsets_of

# A table is an array of words and an array of labels. Both have the shape [rows, longest] and hold
# indices into `words`. A position without a label holds -1.
Table = tuple[Ints, Ints]


class Lesson(Language):
    """The base class of the artificial languages that teach a model to copy from its context.

    Their words are numbers, and each sequence comes with labels that say what to predict.
    """

    has_labels = True
    uses = frozenset()
    shortest = 3

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(settings)
        self.words = [str(number) for number in range(settings.vocab_size)]
        require(
            min(settings.length_counts) >= self.shortest,
            f"This language needs rows of at least {self.shortest} words, but the setting lengths "
            f"allows rows of {min(settings.length_counts)}. Raise lengths or min_length.",
        )

    @property
    def longest(self) -> int:
        return max(self.settings.length_counts)

    def table(self, span: Span, words: Ints, lengths: Ints) -> Table:
        """Build the words and labels of each row from a table of uniformly random `words`.

        The caller then cuts each row to its length.
        """
        raise NotImplementedError

    def generate(self, span: Span) -> Sentences:
        lengths = self.lengths(span.draws("length", 1)[:, 0])
        random = integers_below(span.draws("words", self.longest), len(self.words))
        words, labels = self.table(span, random, lengths)
        inside: NDArray[np.bool_] = np.arange(self.longest) < lengths[:, None]
        ids = np.where(labels < 0, IGNORE, labels + FIRST_WORD_ID)[inside].astype(np.int32)
        return replace(Sentences.of(words[inside], offsets_of(lengths)), labels=ids)


class PreviousWord(Lesson):
    """A language of random words. After reading `a b c`, a model must output the earlier `b`."""

    description = "random words; the target is the word before the one just read"

    def table(self, span: Span, words: Ints, lengths: Ints) -> Table:
        labels = np.full(words.shape, -1)
        labels[:, 2:] = words[:, :-2]
        return words, labels


class Repeats(Lesson):
    """A language in which each row repeats one short sequence of random words."""

    description = "a run of random words, repeated to fill the row; the repeats are the targets"
    shortest = 6

    def table(self, span: Span, words: Ints, lengths: Ints) -> Table:
        period_choices = np.maximum(1, lengths // 2 - 3)
        periods = 3 + integers_below(span.draws("period", 1)[:, 0], period_choices)[:, None]
        positions = np.arange(words.shape[1])
        words = np.take_along_axis(words, positions % periods, 1)
        # A model cannot know where the first repetition starts, so its first word has no label.
        return words, np.where(positions > periods, words, -1)


class Phrases(Lesson):
    """A language in which each row is made of short random phrases, some of which are repeated."""

    description = "phrases that recur within a row; a repeated one's later words are the targets"
    _NEW_PHRASE_PROBABILITY = 0.4
    _LONGEST_PHRASE = 6

    def table(self, span: Span, words: Ints, lengths: Ints) -> Table:
        width = words.shape[1]
        is_new = bernoulli(span.draws("new", width), self._NEW_PHRASE_PROBABILITY)
        is_new[:, 0] = True
        sizes = 1 + integers_below(span.draws("size", width), self._LONGEST_PHRASE)
        phrases_so_far = is_new.cumsum(1)
        phrases = np.where(
            is_new, phrases_so_far - 1, integers_below(span.draws("which", width), phrases_so_far)
        )
        rows = np.empty_like(words)
        labels = np.empty_like(words)
        # Phrase k consists of the k-th stretch of the row's random words.
        for row, chosen in enumerate(phrases):
            phrase_sizes = sizes[row, chosen]
            starts = sizes[row].cumsum() - sizes[row]
            slots = np.repeat(np.arange(width), phrase_sizes)[:width]
            within = np.arange(width) - (phrase_sizes.cumsum() - phrase_sizes)[slots]
            rows[row] = words[row, starts[chosen[slots]] + within]
            labels[row] = np.where(~is_new[row, slots] & (within > 0), rows[row], -1)
        return rows, labels
