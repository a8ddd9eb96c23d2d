"""Builds minimal pairs for a language, and measures how well simple baselines can solve them.

A minimal pair is a grammatical sentence and a slightly altered copy that is not grammatical.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np

from tilt_hf.errors import require
from tilt_hf.synthetic.language import Language, Span
from tilt_hf.tokens import FIRST_WORD_ID

# A sentence gets this many attempts at each kind of mistake.
_TRIES = 8


class LanguagePair(NamedTuple):
    """A grammatical sentence of a language, and an ungrammatical variant of it.

    Attributes:
        paradigm: The kind of mistake that the ungrammatical sentence has.
        depth: The largest number of bracket pairs that are open at once in the good sentence.
    """

    paradigm: str
    good: list[str]
    bad: list[str]
    depth: int


def minimal_pairs(language: Language, split: str, count: int) -> list[LanguagePair]:
    """Pair the first `count` sentences of a split with slightly altered, ungrammatical copies.

    The language's `accepts` method confirms that each good sentence is grammatical and that each
    bad one is not.
    """
    sentences = language.sentences(split, 0, count)
    pairs = []
    span = Span(language.settings.seed, f"{split} mistakes", 0, count)
    rows = zip(sentences.ids.tolist(), sentences.partners.tolist(), span.dice(), strict=True)
    for ids, partner, dice in rows:
        good = [language.words[word - FIRST_WORD_ID] for word in ids]
        is_good = language.accepts(good)
        require(
            is_good is not None,
            f"The language {language.address} cannot make minimal pairs, because it cannot tell "
            "whether a sentence is grammatical. Choose another language or, in your own class, "
            "add a method accepts(self, words).",
        )
        require(
            is_good,
            f"The method accepts of the language {language.address} rejects "
            f"{' '.join(good)!r:.80}, a sentence that the language itself generated. It must "
            "return True for every such sentence.",
        )
        bad_sentences: dict[str, list[str]] = {}
        for _ in range(_TRIES):
            candidates = language.mistakes(list(good), partner, dice)
            for kind in candidates.keys() - bad_sentences.keys():
                if candidates[kind] and not language.accepts(candidates[kind]):
                    bad_sentences[kind] = list(candidates[kind])
            if candidates.keys() <= bad_sentences.keys():
                break
        pairs += [
            LanguagePair(kind, good, bad_sentences[kind], depth_of(partner))
            for kind in sorted(bad_sentences)
        ]
    require(
        pairs,
        f"The language {language.address} has no minimal pairs, because every altered sentence "
        "that was tried is still grammatical. Choose another language or, in your own class, add "
        "a method mistakes(self, words, partner, dice).",
    )
    return pairs


def depth_of(partner: Sequence[int]) -> int:
    """Return the largest number of bracket pairs that are open at once in a sentence."""
    other = np.array(partner)
    return int((np.sign(other - np.arange(len(other))) * (other >= 0)).cumsum().max())


Features = Callable[[list[str]], Iterable[Hashable]]
SHORTCUTS: dict[str, Features] = {
    "length": lambda words: [len(words)],
    "word_count": lambda words: words,
    "bigram": lambda words: pairwise(["", *words, ""]),
}


def shortcut_accuracy(
    features: Features, fitted: Sequence[LanguagePair], scored: Sequence[LanguagePair]
) -> float:
    """Return the accuracy on minimal pairs of a naive Bayes classifier that sees only `features`.

    The classifier is fitted on the pairs in `fitted` and tested on those in `scored`. A tie counts
    as half correct, and every kind of mistake has the same weight in the average.
    """
    good = Counter(feature for pair in fitted for feature in features(pair.good))
    bad = Counter(feature for pair in fitted for feature in features(pair.bad))
    hits: dict[str, list[float]] = {}
    for pair in scored:
        change = Counter(features(pair.good))
        change.subtract(features(pair.bad))
        lead = math.fsum(n * math.log((good[f] + 1) / (bad[f] + 1)) for f, n in change.items())
        hits.setdefault(pair.paradigm, []).append((1 + np.sign(lead)) / 2)
    return fmean(map(fmean, hits.values()))
