"""A language's own minimal pairs, and how far shortcuts tell their two sentences apart."""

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

_TRIES = 8  # for each kind of mistake in a sentence


class LanguagePair(NamedTuple):
    paradigm: str  # the kind of mistake
    good: list[str]
    bad: list[str]
    depth: int  # of the good sentence: the most pairs that are open at once, or 0


def minimal_pairs(language: Language, split: str, count: int) -> list[LanguagePair]:
    """From the split's first `count` sentences. The recogniser has checked both sides of each."""
    sentences, pairs = language.sentences(split, 0, count), []
    span = Span(language.settings.seed, f"{split} mistakes", 0, count)
    rows = zip(sentences.ids.tolist(), sentences.partners.tolist(), span.dice(), strict=True)
    for ids, partner, dice in rows:
        good = [language.words[word - FIRST_WORD_ID] for word in ids]
        is_good = language.accepts(good)
        require(
            is_good is not None,
            f"{language.address} has no recogniser, so it cannot make minimal pairs. A class needs "
            "a method accepts(self, words).",
        )
        require(is_good, f"{language.address} does not accept its own {' '.join(good)!r:.80}.")
        found: dict[str, list[str]] = {}
        for _ in range(_TRIES):
            tried = language.mistakes(list(good), partner, dice)
            for kind in tried.keys() - found.keys():
                if tried[kind] and not language.accepts(tried[kind]):
                    found[kind] = list(tried[kind])
            if tried.keys() <= found.keys():
                break
        pairs += [
            LanguagePair(kind, good, found[kind], depth_of(partner)) for kind in sorted(found)
        ]
    require(pairs, f"No mistake takes a sentence out of {language.address}, so it has no pairs.")
    return pairs


def depth_of(partner: Sequence[int]) -> int:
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
    """Of naive Bayes on these features alone. A tie counts as half, and paradigms weigh alike."""
    good = Counter(feature for pair in fitted for feature in features(pair.good))
    bad = Counter(feature for pair in fitted for feature in features(pair.bad))
    hits: dict[str, list[float]] = {}
    for pair in scored:
        change = Counter(features(pair.good))
        change.subtract(features(pair.bad))
        lead = math.fsum(n * math.log((good[f] + 1) / (bad[f] + 1)) for f, n in change.items())
        hits.setdefault(pair.paradigm, []).append((1 + np.sign(lead)) / 2)
    return fmean(map(fmean, hits.values()))
