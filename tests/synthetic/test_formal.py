"""The languages beyond the papers, each against a recogniser that reads only its text."""

from collections import Counter, defaultdict
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracles.languages import PAPERS
from tilt_hf import check_contract
from tilt_hf.synthetic.registry import PUBLISHED_NAMES, get_language


def depth_of(words, closable):
    """How deep the brackets go, or None if one closes that `closable(open ones)` does not hold."""
    opened, deepest = [], 0
    for word in words:
        if word.startswith("<"):
            opened.append(word[1:])
        elif word.endswith(">") and word[:-1] in closable(opened):
            del opened[len(opened) - 1 - opened[::-1].index(word[:-1])]
        else:
            return None
        deepest = max(deepest, len(opened))
    return None if opened else deepest


def is_dyck(words, limit=8):
    return (depth_of(words, lambda opened: opened[-1:]) or 999) <= limit


def is_shuffle_dyck(words, limit=8):
    return (depth_of(words, lambda opened: opened) or 999) <= limit


def is_repeated(words, order):
    half = words[: len(words) // 2]
    return "#" not in half and words == [*half, "#", *half[::order]]


def is_cross_serial(words):
    types = [word[1:] for word in words[: len(words) // 2]]
    return words == [f"<{pair_type}" for pair_type in types] + [
        f"{pair_type}>" for pair_type in types
    ]


RECOGNISERS = {
    "dyck": is_dyck,
    "shuffle_dyck": is_shuffle_dyck,
    "copy": lambda words: is_repeated(words, 1),
    "reverse": lambda words: is_repeated(words, -1),
    "cross_serial": is_cross_serial,
}


def sentences(name, count=200, **settings):
    return [row["text"].split() for row in get_language(name, **settings).rows("train", 0, count)]


def test_every_language_has_an_oracle_or_a_recogniser():
    assert set(PUBLISHED_NAMES) == {*PAPERS, *RECOGNISERS, "markov", "markov_topics"}


@given(
    name=st.sampled_from(list(RECOGNISERS)),
    vocab_size=st.sampled_from([2, 6, 1000]),
    lengths=st.sampled_from(["2", "2-9", "300", "wikipedia"]),
    open_probability=st.sampled_from([0, 0.5, 1]),
    seed=st.integers(0, 2**40),
)
def test_each_sentence_is_recognised(name, **settings):
    assert all(map(RECOGNISERS[name], sentences(name, 20, **settings)))


@pytest.mark.parametrize("name", RECOGNISERS)
def test_a_recogniser_turns_the_other_languages_away(name):
    for other in RECOGNISERS.keys() - {name}:
        is_part = name == "shuffle_dyck" and other in ("dyck", "cross_serial")
        assert is_part or not all(map(RECOGNISERS[name], sentences(other)))


@pytest.mark.parametrize("name", ["dyck", "shuffle_dyck"])
@pytest.mark.parametrize("limit", [1, 3, None])
def test_the_depth_limit_is_reached_and_not_passed(name, limit):
    rows = sentences(name, max_depth=limit, open_probability=0.8)
    assert max(depth_of(words, lambda opened: opened) for words in rows) == (limit or 8)


@cache
def chain_of(**settings):
    return get_language("markov", **settings).successors


def follows_the_chain(words, **settings):
    chain = chain_of(**settings)
    return all(int(after) in chain[int(word)] for word, after in pairwise(words))


def test_a_markov_word_has_few_successors():
    settings, seen = {"vocab_size": 300, "successors": 3}, defaultdict(set)
    for words in sentences("markov", 500, **settings):
        assert follows_the_chain(words, **settings)
        for word, after in pairwise(words):
            seen[word].add(after)
    assert max(map(len, seen.values())) == 3
    assert not follows_the_chain(sentences("zipf", vocab_size=300)[0], **settings)


def test_a_mixture_takes_each_sentence_whole_from_a_part_in_proportion():
    def parts(words):
        return tuple(name for name in ("dyck", "copy") if RECOGNISERS[name](words))

    counts = Counter(map(parts, sentences("3*dyck+copy", 4000, vocab_size=50)))
    assert counts.keys() == {("dyck",), ("copy",)}
    assert counts["dyck",] == pytest.approx(3000, abs=100)


def test_markov_topics_is_its_mixture_in_one_vocabulary():
    named = get_language("markov_topics", vocab_size=500)
    spelled = get_language("markov+log_linear_nesting_dependency", vocab_size=250)
    assert named.rows("test", 0, 200) == spelled.rows("test", 0, 200)
    assert [len(get_language("markov_topics", vocab_size=n).words) for n in (7, 500)] == [7, 500]
    for words in sentences("markov_topics", 50, vocab_size=500):
        assert is_dyck(words, 99) or follows_the_chain(words, vocab_size=250)


@given(length=st.integers(1, 90), name=st.sampled_from(["dyck", "copy", "dyck+copy"]))
def test_packed_rows_are_whole_sentences_but_for_the_last(length, name):
    for row in get_language(name, vocab_size=8, lengths="2-12", pack_length=length).rows(
        "test", 0, 9
    ):
        words = row["text"].split()
        assert len(words) == length
        for sentence in row["text"].split("|")[:-1]:
            assert any(RECOGNISERS[part](sentence.split()) for part in name.split("+"))
        for word, other in zip(words, row["partner"], strict=True):
            assert other == -1 or words[other].strip("<>") == word.strip("<>")


@pytest.mark.parametrize("name", [*PUBLISHED_NAMES, "2*markov+reverse"])
@pytest.mark.parametrize("pack_length", [None, 40])
def test_every_language_keeps_the_contract(name, pack_length):
    assert check_contract(name, vocab_size=40, pack_length=pack_length) is None
