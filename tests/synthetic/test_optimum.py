"""The optimal loss, against an enumeration of every way in which a tiny language can run."""

import math
from collections import Counter, defaultdict
from itertools import product

import numpy as np
import pytest
from scipy import stats

from tilt_hf.synthetic.language import Sentences
from tilt_hf.synthetic.registry import LANGUAGES, get_language
from tilt_hf.tokens import Ragged

LENGTHS = {2: 1, 3: 2, 5: 3}
SETTINGS = {"vocab_size": 4, "lengths": LENGTHS, "zipf_exponent": 1.5, "open_probability": 0.3}
KNOWN = [n for n in LANGUAGES if "log_linear" not in n and "parenthesis" not in n]


def every_arrangement(kind, waiting, opened=()):
    """Each (tokens, probability) that placing the pairs `waiting` can end in."""
    if not waiting and not opened:
        yield (), 1.0
        return
    if kind == "flat":
        opening, closable = len(waiting) / (len(waiting) + len(opened)), range(len(opened))
    else:
        opening = 0.0 if not waiting else 0.3 if opened else 1.0
        closable = [len(opened) - 1 if kind == "nesting" else 0] if opened else []
    if waiting:
        for rest, chance in every_arrangement(kind, waiting[1:], (*opened, waiting[0])):
            yield (2 * waiting[0], *rest), opening * chance
    for index in closable:
        for rest, chance in every_arrangement(kind, waiting, opened[:index] + opened[index + 1 :]):
            yield (2 * opened[index] + 1, *rest), (1 - opening) / len(closable) * chance


def enumerate_language(name):
    sampler, *structure = name.split("_")
    size = 2 if structure else 4
    weights = np.array([rank**-1.5 if sampler == "zipf" else 1 for rank in range(1, size + 1)])
    weights = weights / weights.sum()
    found = defaultdict(float)
    for (length, count), coin in product(LENGTHS.items(), (0, 1)):
        for types in product(range(size), repeat=length // 2 + coin if structure else length):
            drawn = count / sum(LENGTHS.values()) / 2 * math.prod(weights[list(types)])
            endings = every_arrangement(structure[0], types) if structure else [(types, 1.0)]
            for words, chance in endings:
                found[tuple(word + 5 for word in words)] += drawn * chance
    return found


@pytest.mark.parametrize("name", KNOWN)
def test_probabilities_equal_the_enumeration(name):
    expected = enumerate_language(name)
    ids = Ragged.from_rows(expected)
    found = np.exp(get_language(name, **SETTINGS).log_probability(Sentences(ids, ids.values)))
    assert found.sum() == pytest.approx(1)
    assert found == pytest.approx(list(expected.values()), rel=1e-6)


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


@pytest.mark.parametrize("name", sorted(set(LANGUAGES) - set(KNOWN)))
def test_other_languages_claim_no_optimum(name):
    language = get_language(name, **SETTINGS)
    assert language.optimal_loss(language.sentences("validation", 0, 5)) is None
