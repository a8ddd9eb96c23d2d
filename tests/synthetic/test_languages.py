from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.oracles.languages import PAPERS, PlainLanguage
from tilt_hf import TiltError
from tilt_hf.seeding import Stream
from tilt_hf.synthetic.registry import LANGUAGES, get_language


def assert_equals_the_plain_algorithm(name, split, start, count, **settings):
    rows = get_language(name, **settings).rows(split, start, start + count)
    plain = PlainLanguage(name, split, **settings)
    expected = [plain.sentence(index) for index in range(start, start + count)]
    assert [(row["input_ids"], row["partner"]) for row in rows] == expected


def test_there_are_the_papers_fifteen_languages_and_the_queue():
    assert len(PAPERS) == 16
    assert all(get_language(name).name == name for name in LANGUAGES)


@pytest.mark.parametrize("name", PAPERS)
def test_each_language_equals_the_plain_algorithm(name):
    vocab_size = 202 if "log_linear" in name else 32_000
    assert_equals_the_plain_algorithm(name, "train", 12_799_950, 100, vocab_size=vocab_size)


@given(
    name=st.sampled_from(PAPERS),
    split=st.sampled_from(["train", "validation", "test"]),
    start=st.integers(0, 2**40),
    count=st.integers(1, 9),
    vocab_size=st.sampled_from([2, 4, 26, 100]),
    lengths=st.sampled_from(["2", "2-5", "3:1,300:2", "wikipedia"]),
    zipf_exponent=st.sampled_from([0, 0.5, 2]),
    open_probability=st.sampled_from([0, 0.1, 0.9, 1]),
    seed=st.integers(0, 2**40),
)
def test_any_settings_equal_the_plain_algorithm(name, split, start, count, **settings):
    assert_equals_the_plain_algorithm(name, split, start, count, **settings)


@pytest.mark.parametrize("name", ["log_linear", "zipf_flat_dependency", "zipf_nesting_dependency"])
def test_a_sentence_does_not_depend_on_its_neighbours(name, monkeypatch):
    monkeypatch.setattr("tilt_hf.synthetic.language._BLOCK_TOKENS", 2185 * 60)
    language = get_language(name, vocab_size=4000)
    together = language.rows("train", 0, 2300)
    for index in [*range(0, 2300, 50), 2184, 2185]:
        assert language.rows("train", index, index + 1) == [together[index]]


def test_seeds_and_splits_share_no_sentences():
    texts = [
        row["text"]
        for seed in (0, 1)
        for split in ("train", "validation", "test")
        for row in get_language("uniform", seed=seed).rows(split, 0, 200)
    ]
    assert len(set(texts)) == len(texts)


def arcs_of(name, **settings):
    sentences = get_language(name, **settings).sentences("train", 0, 20_000)
    return np.abs(sentences.partner - sentences.ids.positions)


def crossings(name):
    count = 0
    for row in get_language(name).rows("train", 0, 100):
        arcs = [(head, tail) for head, tail in enumerate(row["partner"]) if head < tail]
        count += sum(a < c < b < d for (a, b), (c, d) in combinations(arcs, 2))
    return count


def test_the_statistics_are_those_of_the_authors_generators():
    lengths = get_language("zipf").sentences("train", 0, 50_000).ids.lengths
    assert (lengths.min(), lengths.max()) == (6, 60)
    assert lengths.mean() == pytest.approx(22.7, abs=0.15)
    nesting, flat = arcs_of("zipf_nesting_dependency"), arcs_of("zipf_flat_dependency")
    assert (nesting.mean(), (nesting == 1).mean()) == pytest.approx((3.14, 0.63), rel=0.015)
    assert (flat.mean().round(1), (flat == 1).mean().round(2)) == (7.8, 0.15)
    long = get_language("zipf_flat_dependency", lengths=24).sentences("train", 0, 20_000)
    twelve_pairs = np.repeat(long.ids.lengths == 24, long.ids.lengths)
    arcs = np.abs(long.partner - long.ids.positions)[twelve_pairs]
    assert arcs.mean() == pytest.approx(6.54, abs=0.05)


def test_the_queue_has_nestings_mean_arc_but_crosses():
    assert arcs_of("zipf_queue_dependency").mean() == arcs_of("zipf_nesting_dependency").mean()
    assert crossings("zipf_nesting_dependency") == 0
    assert crossings("zipf_queue_dependency") > 100


def test_log_linear_vectors_are_standard_normal():
    sampler = get_language("log_linear").sampler
    values = sampler.normal(Stream(0, width=10).rows(0, 50_000))
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.005)
    assert sampler.word_vectors.shape == (32_000, 10)


def test_spellings():
    [row] = get_language("zipf_nesting_dependency", vocab_size=2, lengths=2).rows("train", 0, 1)
    assert row["text"].startswith("<0 ")
    assert row["text"].endswith(" 0>")
    assert get_language("zipf_flat_parenthesis", vocab_size=6).words == ["0", "1", "2"]


def test_equal_settings_have_one_canonical_form():
    forms = [
        {"lengths": "3-4"},
        {"lengths": {4: 1, 3: 1}},
        {"lengths": "1-9", "min_length": 3, "max_length": 4},
    ]
    assert {str(get_language("zipf", **form).settings.canonical()) for form in forms} == {
        str(get_language("zipf", lengths="3:1,4:1", zipf_exponent=1).settings.canonical())
    }


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("zipf_nesting_dependancy", {}, "zipf_nesting_dependency"),
        ("zipf", {"max_depth": 3}, "max_depth.*zipf"),
        ("dyck+cpy", {}, "'cpy'.*copy"),
        ("0*dyck+copy", {}, "'0'"),
        ("zipf", {"vocab": 3}, "'vocab'.*vocab_size"),
        ("zipf", {"vocab_size": 0}, r"vocab_size.*\b1\b.*\b0\b"),
        ("zipf", {"vocab_size": 2.5}, r"vocab_size.*2\.5"),
        ("zipf", {"seed": -1}, "seed.*-1"),
        ("zipf", {"zipf_exponent": float("nan")}, "zipf_exponent.*nan"),
        ("zipf", {"open_probability": 1.5}, r"open_probability.*1\.5"),
        ("zipf", {"lengths": "9-3"}, "'9-3'.*lengths"),
        ("zipf", {"lengths": "short"}, "'short'.*lengths"),
        ("zipf", {"lengths": "3:0"}, r"lengths.*\b0\b"),
        ("zipf", {"max_length": 4}, "max_length 4"),
        ("zipf_flat_dependency", {"vocab_size": 7}, r"vocab_size.*\b7\b"),
        ("zipf_flat_dependency", {"lengths": "1-4"}, r"min_length.*\b2\b"),
    ],
)
def test_impossible_settings_are_refused(name, settings, message):
    with pytest.raises(TiltError, match=message):
        get_language(name, **settings)
