"""Three lessons that teach a model to copy from its context. `copying` gives them in order."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from tilt_hf.errors import require
from tilt_hf.seeding import bernoulli, integers_below
from tilt_hf.synthetic.language import Language, LanguageSettings, Sentences, Span
from tilt_hf.tokens import FIRST_WORD_ID, IGNORE, Ints, offsets_of

Table = tuple[Ints, Ints]  # [rows, longest] of words, and of labels or -1, as indices into `words`


class Lesson(Language):
    """Rows over numbered words, in which only some tokens are targets."""

    has_labels = True
    uses = frozenset()
    shortest = 3

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(settings)
        self.words = [str(number) for number in range(settings.vocab_size)]
        require(
            min(settings.length_counts) >= self.shortest,
            f"A row of this lesson needs {self.shortest} words or more.",
        )

    @property
    def longest(self) -> int:
        return max(self.settings.length_counts)

    def table(self, span: Span, words: Ints, lengths: Ints) -> Table:
        """From random `words`. Each row is cut to its length afterwards."""
        raise NotImplementedError

    def generate(self, span: Span) -> Sentences:
        lengths = self.lengths(span.draws("length", 1)[:, 0])
        random = integers_below(span.draws("words", self.longest), len(self.words))
        words, labels = self.table(span, random, lengths)
        inside: NDArray[np.bool_] = np.arange(self.longest) < lengths[:, None]
        ids = np.where(labels < 0, IGNORE, labels + FIRST_WORD_ID)[inside].astype(np.int32)
        return replace(Sentences.of(words[inside], offsets_of(lengths)), labels=ids)


class PreviousWord(Lesson):
    description = "random words; the target is the word before the one just read"

    def table(self, span: Span, words: Ints, lengths: Ints) -> Table:
        labels = np.full(words.shape, -1)
        labels[:, 2:] = words[:, :-2]
        return words, labels


class Repeats(Lesson):
    description = "a run of random words, repeated to fill the row; the repeats are the targets"
    shortest = 6

    def table(self, span: Span, words: Ints, lengths: Ints) -> Table:
        periods = (
            3
            + integers_below(span.draws("period", 1)[:, 0], np.maximum(1, lengths // 2 - 3))[
                :, None
            ]
        )
        places = np.arange(words.shape[1])
        words = np.take_along_axis(words, places % periods, 1)
        return words, np.where(places > periods, words, -1)  # nothing foretells the first repeat


class Phrases(Lesson):
    description = "phrases that recur within a row; a repeated one's later words are the targets"
    _NEW, _LONGEST = 0.4, 6

    def table(self, span: Span, words: Ints, lengths: Ints) -> Table:
        width = words.shape[1]
        is_new = bernoulli(span.draws("new", width), self._NEW)
        is_new[:, 0] = True
        sizes = 1 + integers_below(span.draws("size", width), self._LONGEST)
        known = is_new.cumsum(1)
        phrases = np.where(is_new, known - 1, integers_below(span.draws("which", width), known))
        made, labels = np.empty_like(words), np.empty_like(words)
        for row, chosen in enumerate(phrases):  # phrase k is the k-th stretch of the random words
            own, starts = sizes[row, chosen], sizes[row].cumsum() - sizes[row]
            slots = np.repeat(np.arange(width), own)[:width]
            within = np.arange(width) - (own.cumsum() - own)[slots]
            made[row] = words[row, starts[chosen[slots]] + within]
            labels[row] = np.where(~is_new[row, slots] & (within > 0), made[row], -1)
        return made, labels
