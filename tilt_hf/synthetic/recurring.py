"""A language whose words and phrases recur within a row about as often as those of real text."""

import numpy as np

from tilt_hf.seeding import bernoulli, integers_below
from tilt_hf.synthetic.language import Span
from tilt_hf.synthetic.lessons import Lesson, Table
from tilt_hf.tokens import Ints

# These are the probabilities that the next piece of a row is one earlier word, or an earlier
# phrase. In rows of 256 words, 38% of the words and 8% of the bigrams have then occurred before, as
# in English Wikipedia.
WORD_CHANCE = 0.29
PHRASE_CHANCE = 0.04
SHORTEST_PHRASE = 2
LONGEST_PHRASE = 4


class Recurring(Lesson):
    """A language whose sequences mix new random words with repeats of earlier words and phrases.

    A model is trained to predict every word. A repeated word is usually not followed by the same
    word as last time, so the model learns when copying from its context is likely to be right.
    Languages in which copying always works cannot teach that.
    """

    description = "random words, of which some words and phrases recur as often as in real text"
    shortest = 1

    def table(self, span: Span, words: Ints, lengths: Ints) -> Table:
        """Return the generated sequences twice, as the inputs and as the labels.

        Both arrays have the shape [sequences, maximum length].
        """
        width = words.shape[1]
        kinds = span.draws("kind", width)
        is_copy = bernoulli(kinds, WORD_CHANCE + PHRASE_CHANCE)
        is_copy[:, 0] = False
        spread = LONGEST_PHRASE - SHORTEST_PHRASE + 1
        phrase_sizes = SHORTEST_PHRASE + integers_below(span.draws("size", width), spread)
        sizes = np.where(is_copy & bernoulli(kinds, PHRASE_CHANCE), phrase_sizes, 1)
        starts = sizes.cumsum(1) - sizes
        distances = np.where(is_copy, 1 + integers_below(span.draws("distance", width), starts), 0)

        # Each position points to the position that it copies, or to itself if its word is new.
        inside = np.minimum(sizes, width - starts).clip(0)
        origins = np.arange(width) - distances.ravel().repeat(inside.ravel()).reshape(words.shape)
        for _ in range(width.bit_length()):  # Each round follows chains of twice the length.
            origins = np.take_along_axis(origins, origins, 1)
        rows = np.take_along_axis(words, origins, 1)
        return rows, rows
