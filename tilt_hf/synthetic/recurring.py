"""A language whose words and phrases recur within a row about as often as those of real text."""

import numpy as np

from tilt_hf.seeding import bernoulli, integers_below
from tilt_hf.synthetic.language import Span
from tilt_hf.synthetic.lessons import Lesson, Table
from tilt_hf.tokens import Ints

# The chances that a row's next piece is one earlier word, or an earlier phrase. In rows of 256,
# 38% of the words and 8% of the pairs have then occurred before, as in English Wikipedia.
WORD_CHANCE, PHRASE_CHANCE = 0.29, 0.04
SHORTEST_PHRASE, LONGEST_PHRASE = 2, 4


class Recurring(Lesson):
    """Builds each row from pieces: a new random word, one earlier word, or an earlier phrase.

    Every word is a target, and most matches with the context lead nowhere. So a model learns how
    far to trust a match, which the other lessons do not teach.
    """

    description = "random words, of which some words and phrases recur as often as in real text"
    shortest = 1

    def table(self, span: Span, words: Ints, lengths: Ints) -> Table:
        """Return the rows twice, as words and as labels. All arrays are [rows, longest]."""
        width = words.shape[1]
        kinds = span.draws("kind", width)
        is_copy = bernoulli(kinds, WORD_CHANCE + PHRASE_CHANCE)
        is_copy[:, 0] = False
        spread = LONGEST_PHRASE - SHORTEST_PHRASE + 1
        phrase_sizes = SHORTEST_PHRASE + integers_below(span.draws("size", width), spread)
        sizes = np.where(is_copy & bernoulli(kinds, PHRASE_CHANCE), phrase_sizes, 1)
        starts = sizes.cumsum(1) - sizes
        distances = np.where(is_copy, 1 + integers_below(span.draws("distance", width), starts), 0)

        # Each place points to the place that it copies, or to itself if its word is new.
        inside = np.minimum(sizes, width - starts).clip(0)
        origins = np.arange(width) - distances.ravel().repeat(inside.ravel()).reshape(words.shape)
        for _ in range(width.bit_length()):  # Each round follows chains of twice the length.
            origins = np.take_along_axis(origins, origins, 1)
        rows = np.take_along_axis(words, origins, 1)
        return rows, rows
