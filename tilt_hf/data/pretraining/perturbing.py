"""A source with something taken out: word order, co-occurrence, or the words themselves."""

from itertools import product
from string import ascii_lowercase

import numpy as np

from tilt_hf.data.pretraining.sources import Source
from tilt_hf.seeding import Categorical, Stream
from tilt_hf.synthetic.language import Sentences
from tilt_hf.tokens import FIRST_WORD_ID, SPECIAL_TOKENS, Ragged

_SALAD_WORDS, _ZIPF_SHIFT = 30_000, 2.7


class PerturbedSource(Source):
    """Keeps each sentence's length. Its randomness follows the position in the stream."""

    def __init__(self, source: Source, kind: str, seed: int) -> None:
        self.source, self.kind, self.seed = source, kind, seed
        self.words, self.longest = source.words, source.longest
        self.statistics, self.notes, self.file_digests = (
            source.statistics,
            source.notes,
            source.file_digests,
        )
        self.identity = source.identity | {"perturb": kind}
        if kind == "three_letter":
            self.words = ["".join(letters) for letters in product(ascii_lowercase, repeat=3)]
        elif kind.endswith("salad"):
            self.words = source.words[:_SALAD_WORDS]  # a corpus has its commonest first
        ranks = np.arange(1, len(self.words) + 1)
        self._salad = Categorical(
            1 / (ranks + _ZIPF_SHIFT) if kind == "zipf_salad" else np.ones(len(ranks))
        )
        spellings = [(word.casefold(), word) for word in (*SPECIAL_TOKENS, *self.words)]
        self._alphabetical = np.argsort(sorted(range(len(spellings)), key=spellings.__getitem__))

        ids = self._perturbed(source.validation.ids, "validation", 0)
        self.validation = Sentences(ids, np.full(len(ids.values), -1))

    def training(self, start: int, stop: int) -> Ragged:
        return self._perturbed(self.source.training(start, stop), "train", start)

    def _perturbed(self, sentences: Ragged, split: str, start: int) -> Ragged:
        rows = sentences.rows
        stream = Stream(self.seed, split, "perturbation", width=self.longest)
        draws = stream.rows(start, start + len(sentences))[rows, sentences.positions]
        if self.kind not in ("sort", "shuffle"):
            return Ragged(FIRST_WORD_ID + self._salad(draws), sentences.offsets)
        keys = self._alphabetical[sentences.values] if self.kind == "sort" else draws
        return Ragged(sentences.values[np.lexsort((keys, rows))], sentences.offsets)
