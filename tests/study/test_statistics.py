"""These tests check the statistics against SciPy and by simulation, and the resulting verdicts."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tests.study.tools import scored
from tilt_hf.study.analysis.scores import Sample
from tilt_hf.study.analysis.statistics import (
    Difference,
    area_under_curve,
    confidence_half_width,
    hedges_g,
    holm,
)
from tilt_hf.study.analysis.verdicts import compare, holm_corrected
from tilt_hf.study.plan import Arm, Comparison
from tilt_hf.study.report.target_tables import examples_needed

ARMS = Arm("a", "e", "t"), Arm("b", "e", "t")


@given(seed=st.integers(0, 10**6), size=st.integers(2, 9), margin=st.floats(0.1, 3))
def test_each_test_equals_scipys(seed, size, margin):
    generator = np.random.default_rng(seed)
    first = generator.normal(0, 1, size)
    second = generator.normal(0.5, 2, size + 2)
    for ours, theirs in (
        (Difference.welch(first, second), stats.ttest_ind(first, second, equal_var=False)),
        (Difference.paired(first, second[:size]), stats.ttest_rel(first, second[:size])),
    ):
        assert ours.p_value() == pytest.approx(theirs.pvalue)
        assert ours.interval == pytest.approx(tuple(theirs.confidence_interval()))
    sides = [
        stats.ttest_ind(first + shift, second, equal_var=False, alternative=side).pvalue
        for shift, side in ((margin, "greater"), (-margin, "less"))
    ]
    assert Difference.welch(first, second).p_within(margin) == pytest.approx(max(sides))
    high = stats.ttest_1samp(first, 0).confidence_interval().high
    assert first.mean() + confidence_half_width(first) == pytest.approx(high)


def test_worked_examples():
    assert holm([0.01, 0.04, 0.03, 0.005]) == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert hedges_g([3, 4, 5], [1, 2, 3]) == pytest.approx(2 * 0.7979, abs=1e-3)
    assert area_under_curve([10, 100, 10_000], [0, 1, 1]) == pytest.approx(2.5 / 3)
    assert examples_needed([10, 1000], [0.5, 1], 0.75) == "100"
    assert examples_needed([10, 1000], [0.5, 0.6], 0.75) == "over 1,000"
    assert Difference.welch([1, 1], [2, 2]) is Difference.welch([1], [2, 3]) is None


def encoders(generator, mean=0.0):
    """Simulate three pretrained models, which differ more than each one's three transfers do."""
    scores = mean + generator.normal(0, 1, (3, 1)) + generator.normal(0, 0.3, (3, 3))
    return Sample({key: float(score) for key, score in np.ndenumerate(scores)})


def test_the_false_positive_rate_holds_where_the_run_level_tests_does_not():
    generator = np.random.default_rng(0)
    comparison = Comparison("better", *ARMS, "las")
    tests = [compare(comparison, encoders(generator), encoders(generator)) for _ in range(2000)]
    assert 0.02 < np.mean([test.p < 0.05 for test in tests]) < 0.06
    assert np.mean([test.by_runs.p_value() < 0.05 for test in tests]) > 0.2
    families = [holm_corrected(tests[start : start + 5]) for start in range(0, len(tests), 5)]
    assert np.mean([any(test.outcome != "inconclusive" for test in f) for f in families]) < 0.07


def test_arms_a_margin_apart_are_rarely_called_equivalent():
    generator = np.random.default_rng(1)
    comparison = Comparison("equivalent", *ARMS, "las", 3)

    def rate(gap):
        pairs = ((encoders(generator, gap), encoders(generator)) for _ in range(600))
        return np.mean(
            [holm_corrected([compare(comparison, *p)])[0].outcome == "supported" for p in pairs]
        )

    assert rate(3) < 0.07
    assert rate(0) > 0.6


def test_one_checkpoint_is_compared_seed_by_seed():
    subsets = {(seed, 0): 0.1 * seed for seed in range(5)}
    better = Sample({key: score + 0.01 + 1e-4 * key[0] for key, score in subsets.items()})
    for source, outcome in (("published", "supported"), ("zipf", "inconclusive")):
        comparison = Comparison("better", Arm(source, "e", "t"), Arm("scratch", "e", "t"), "las")
        assert holm_corrected([compare(comparison, better, Sample(subsets))])[0].outcome == outcome


PERPLEXITY = {"zipf": 100, "dyck": 100.2, "copy": 150, "reverse": None}
CLAIMS = {
    "supported": [
        {"all": {"better": ["zipf", "dyck"], "than": "copy"}},
        {"all": {"better": "zipf", "than": "copy", "margin": "30%"}},
        {"all": {"better": "copy", "than": "zipf", "margin": "-55%"}},
        {"all": {"better": "dyck", "than": "zipf", "margin": -10}},
        {"all": {"equivalent": "zipf", "to": "dyck", "margin": "5%"}},
        {"any": {"better": "zipf", "than": ["dyck", "copy", "reverse"]}},
        {
            "most": [
                {"better": ["zipf", "dyck"], "than": "copy"},
                {"better": "copy", "than": "zipf"},
            ]
        },
    ],
    "contradicted": [
        {"all": {"better": "copy", "than": ["zipf", "reverse"]}},
        {"all": {"better": "zipf", "than": "copy", "margin": 80}},
        {"all": {"better": "zipf", "than": "copy", "margin": "36%"}},
        {"all": {"better": "copy", "than": "zipf", "margin": "-45%"}},
        {"all": {"equivalent": "zipf", "to": "copy", "margin": 5}},
        {"most": [{"better": "zipf", "than": "copy"}, {"better": "copy", "than": "dyck"}]},
    ],
    "inconclusive": [
        {"all": {"better": "zipf", "than": "dyck"}},
        {"all": {"equivalent": "zipf", "to": "dyck", "margin": 0.3}},
        {"all": {"better": "zipf", "than": ["copy", "reverse"]}},
        {"any": {"better": "copy", "than": ["zipf", "reverse"]}},
    ],
    "not run": [{"any": {"better": "reverse", "than": ["zipf", "copy"]}}],
}


@pytest.fixture
def study(corpus):
    targets = {"text": str(corpus)}
    return {"sources": list(PERPLEXITY), "targets": targets, "controls": False, "seeds": 4}


def by_source(cell):
    return PERPLEXITY[cell.arm.source] and PERPLEXITY[cell.arm.source] + cell.seed


@pytest.mark.parametrize("verdict", CLAIMS)
def test_verdicts(verdict, study, tmp_path):
    claims = {f"c{index}": claim for index, claim in enumerate(CLAIMS[verdict])}
    verdicts = scored(study | {"claims": claims}, tmp_path, by_source).verdicts()
    assert verdicts == dict.fromkeys(claims, verdict)


def test_a_failed_run_is_never_averaged_away(study, tmp_path):
    def score(cell):
        return "the disk broke" if (cell.arm.source, cell.seed) == ("copy", 3) else by_source(cell)

    finished = scored(study | {"claims": {"c": CLAIMS["supported"][0]}}, tmp_path, score)
    assert finished.verdicts() == {"c": "inconclusive"}
    assert list(finished.results().state).count("failed") == finished.status()["failed"] == 1


def test_a_sweep_chooses_on_validation_for_each_arm(study, tmp_path):
    def score(cell):
        if "0.3" in cell.variant:
            return "diverged"
        is_best = ("0.1" in cell.variant) == (cell.arm.source == "zipf")
        return (50, 90 + cell.seed) if is_best else (60, 10)

    finished = scored(study | {"sweep": {"learning_rate": [0.1, 0.2, 0.3]}}, tmp_path, score)
    chosen = finished.results().query("is_chosen")
    assert set(chosen.validation_perplexity) == {50}
    assert set(chosen.learning_rate[chosen.source == "zipf"]) == {0.1}
    assert set(chosen.learning_rate[chosen.source == "copy"]) == {0.2}


def test_two_names_for_the_same_runs_are_no_evidence(study, tmp_path):
    claims = {"c": {"all": {"equivalent": "zipf", "to": "twin", "margin": "9%"}}}
    study |= {"sources": {"zipf": None, "twin": "zipf"}, "claims": claims}
    assert scored(study, tmp_path, lambda cell: 100 + cell.seed).verdicts() == {"c": "inconclusive"}


@pytest.mark.parametrize(
    ("third", "verdict"), [(100, "supported"), (None, "not run"), (9000, "inconclusive")]
)
def test_a_third_arm_that_moves_the_goal_never_flips_a_verdict(third, verdict, study, tmp_path):
    """A perplexity of 9,000 sets a goal that every run had reached at its first validation."""
    study["targets"]["text"] = {"data": study["targets"]["text"], "freeze_encoder": False}
    claim = {"better": "zipf", "than": "copy", "metric": "tokens_with_warm_start"}
    ends = {"zipf": 20, "copy": 100, "dyck": third, "reverse": 100}

    def score(cell):
        return ends[cell.arm.source] and ends[cell.arm.source] + cell.seed

    assert (
        scored(study | {"claims": {"c": {"all": claim}}}, tmp_path, score).verdicts()["c"]
        == verdict
    )
