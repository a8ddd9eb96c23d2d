"""The optimal loss, against an enumeration of every way in which a tiny language can run."""

import math
import re
from collections import Counter, defaultdict
from itertools import pairwise, product

import numpy as np
import pytest
from scipy import stats

from tilt_hf.synthetic.language import Sentences
from tilt_hf.synthetic.registry import PUBLISHED_NAMES, get_language
from tilt_hf.tokens import Ragged

LENGTHS = {2: 1, 3: 2, 5: 3}
SETTINGS = {"vocab_size": 4, "lengths": LENGTHS, "zipf_exponent": 1.5, "open_probability": 0.3}
KNOWN = [n for n in PUBLISHED_NAMES if not re.search("log_linear|parenthesis|topics", n)]
BRACKETS = {"dyck": "uniform_nesting", "shuffle_dyck": "uniform_any", "cross_serial": "zipf_serial"}


def every_arrangement(kind, waiting, opened=()):
    """Each (tokens, probability) that placing the pairs `waiting` can end in."""
    if not waiting and not opened:
        yield (), 1.0
        return
    if kind == "flat":
        opening, closable = len(waiting) / (len(waiting) + len(opened)), range(len(opened))
    elif kind == "serial":
        opening, closable = float(bool(waiting)), [] if waiting else [0]
    elif kind == "any":
        opening, closable = 0.0 if not waiting else 0.3 if opened else 1.0, range(len(opened))
    else:
        opening = 0.0 if not waiting else 0.3 if opened else 1.0
        closable = [len(opened) - 1 if kind == "nesting" else 0] if opened else []
    if waiting:
        for rest, chance in every_arrangement(kind, waiting[1:], (*opened, waiting[0])):
            yield (2 * waiting[0], *rest), opening * chance
    for index in closable:
        for rest, chance in every_arrangement(kind, waiting, opened[:index] + opened[index + 1 :]):
            yield (2 * opened[index] + 1, *rest), (1 - opening) / len(closable) * chance


def zipf(size):
    weights = np.arange(1, size + 1) ** -1.5
    return weights / weights.sum()


def enumerate_words(name):
    """Of the languages that have no brackets."""
    probabilities, slots = defaultdict(float), 1 / np.arange(1, 17)
    for length, count in LENGTHS.items():
        if name == "markov":
            chain = get_language(name, **SETTINGS).successors
            for words in product(range(4), repeat=length):
                steps = [slots[chain[a] == b].sum() / slots.sum() for a, b in pairwise(words)]
                probabilities[words] += count / 6 * zipf(4)[words[0]] * math.prod(steps)
        else:
            for half in product(range(3), repeat=length // 2):
                words = (*half, 3, *(half if name == "copy" else half[::-1]))
                probabilities[words] += count / 6 * math.prod(zipf(3)[list(half)])
    return {
        tuple(w + 5 for w in words): chance for words, chance in probabilities.items() if chance
    }


def enumerate_language(name):
    if name in ("copy", "reverse", "markov"):
        return enumerate_words(name)
    sampler, *structure = BRACKETS.get(name, name).split("_")
    size = 2 if structure else 4
    weights = np.array([rank**-1.5 if sampler == "zipf" else 1 for rank in range(1, size + 1)])
    weights = weights / weights.sum()
    probabilities = defaultdict(float)
    for (length, count), coin in product(LENGTHS.items(), (0, 1)):
        for types in product(range(size), repeat=length // 2 + coin if structure else length):
            drawn = count / sum(LENGTHS.values()) / 2 * math.prod(weights[list(types)])
            endings = every_arrangement(structure[0], types) if structure else [(types, 1.0)]
            for words, chance in endings:
                probabilities[tuple(word + 5 for word in words)] += drawn * chance
    return probabilities


@pytest.mark.parametrize("name", KNOWN)
def test_probabilities_equal_the_enumeration(name):
    expected = enumerate_language(name)
    ids = Ragged.from_rows(expected)
    halves = np.repeat(ids.lengths, ids.lengths) // 2  # a copy reads which half a word is in
    partners = np.where(ids.positions < halves, 2 * halves, -1)
    probabilities = np.exp(get_language(name, **SETTINGS).log_probability(Sentences(ids, partners)))
    assert probabilities.sum() == pytest.approx(1)
    assert probabilities == pytest.approx(list(expected.values()), rel=1e-6)


@pytest.mark.parametrize("name", KNOWN)
def test_the_generator_draws_from_that_distribution(name):
    expected, language = enumerate_language(name), get_language(name, **SETTINGS)
    sentences = language.sentences("validation", 0, 100_000)
    counts = Counter(map(tuple, sentences.ids.tolist()))
    assert counts.keys() <= expected.keys()
    common = [row for row, chance in expected.items() if chance > 1e-4]
    seen, due = [counts[row] for row in common], [expected[row] * 100_000 for row in common]
    assert stats.chisquare(seen, np.array(due) * sum(seen) / sum(due)).pvalue > 0.001

    entropy = -sum(chance * math.log(chance) for chance in expected.values())
    targets = sum(chance * (len(row) + 1) for row, chance in expected.items())
    assert language.optimal_loss(sentences) == pytest.approx(entropy / targets, rel=0.005)


@pytest.mark.parametrize("name", sorted(set(PUBLISHED_NAMES) - set(KNOWN)))
def test_other_languages_claim_no_optimum(name):
    language = get_language(name, **SETTINGS)
    assert language.optimal_loss(language.sentences("validation", 0, 5)) is None
