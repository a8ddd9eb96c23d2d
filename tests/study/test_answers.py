"""The rules that judge claims, seeds in groups, the split of a gain, and the report's flags."""

import json
import re

import numpy as np
import pytest
from scipy import stats

from tests.helpers import results
from tests.study.invented import blocks_of, edit_records, scores_of, tables_of
from tests.study.tools import micro_study, scored
from tilt_hf import Study
from tilt_hf.study.analysis import warnings
from tilt_hf.study.analysis.gains import split_gains
from tilt_hf.study.analysis.scores import Sample
from tilt_hf.study.analysis.statistics import Difference
from tilt_hf.study.analysis.verdicts import Verdict, compare, conjunction_corrected, judge
from tilt_hf.study.plan import Arm, Claim, Comparison
from tilt_hf.study.report.claim_section import describe_power, describe_remedy, seeds_needed
from tilt_hf.study.report.content import status_paragraphs
from tilt_hf.study.report.formats import Paragraph
from tilt_hf.study.report.gain_section import gain_section, positive_control_caveat

BETTER = Comparison("better", Arm("a", "e", "t"), Arm("b", "e", "t"), "las")


def sample(scores):
    return Sample({(seed, 0): float(score) for seed, score in enumerate(scores)})


@pytest.fixture(scope="module")
def pools():
    """Return simulated comparisons of five seeds against five, keyed by the true difference."""
    generator = np.random.default_rng(0)
    return {
        gap: [
            compare(BETTER, *map(sample, generator.normal([[gap], [0]], 1, (2, 5))))
            for _ in range(count)
        ]
        for gap, count in ((0, 900), (9, 5), (-9, 5))
    }


@pytest.mark.parametrize(
    ("join", "gaps", "false"),
    [
        ("all", [9, 9, 9, 9, 0], "supported"),
        ("all", [0] * 5, "contradicted"),
        ("most", [9, 9, 0, 0, 0], "supported"),
        ("most", [-9, -9, 0, 0, 0], "contradicted"),
        ("any", [0] * 5, "supported"),
        ("any", [-9, -9, -9, -9, 0], "contradicted"),
    ],
)
def test_false_verdicts_are_rare_where_they_are_likeliest(join, gaps, false, pools):
    generator, outcomes = np.random.default_rng(1), []
    for _ in range(3000):
        evidence = [pools[gap][generator.integers(len(pools[gap]))] for gap in gaps]
        outcomes.append(
            Verdict(Claim("c", "", join, ()), conjunction_corrected(evidence, join)).outcome
        )
    assert 0.005 < outcomes.count(false) / len(outcomes) < 0.05


def test_false_verdicts_are_rare_with_seeds_in_groups():
    tables = np.random.default_rng(2).normal(0, 1, (400, 2, 12))
    looks = [[compare(BETTER, *map(sample, table[:, :n])) for n in (3, 6, 12)] for table in tables]

    def rate(planned):
        return np.mean(
            [
                any(
                    conjunction_corrected([evidence], "all", planned)[0].outcome != "inconclusive"
                    for evidence in study_looks
                )
                for study_looks in looks
            ]
        )

    assert rate(3) < 0.05 < 0.08 < rate(1)


def test_the_gap_that_could_be_seen_and_the_seeds_that_find_it():
    first, second = np.array([-1.0, 0, 1, -1, 1]), np.array([1.0, 0, -1, 1, -1])  # a deviation of 1
    difference = Difference.welch(first, second)
    assert difference.minimum_detectable(0.05) == pytest.approx(2.0, abs=0.05)
    seeds = difference.seeds_to_detect(1, 0.05)
    draws = np.random.default_rng(0).normal([[[1]], [[0]]], 1, (2, 4000, seeds))
    assert np.mean(stats.ttest_ind(*draws, axis=1).pvalue < 0.05) == pytest.approx(0.8, abs=0.03)
    assert difference.seeds_to_detect(0.01, 0.05) is None


@pytest.fixture
def study(corpus):
    claims = {"c": {"all": {"better": "zipf", "than": ["dyck", "copy", "reverse"]}}}
    return {
        "sources": ["zipf", "dyck", "copy", "reverse"],
        "targets": {"text": str(corpus)},
        "controls": False,
        "seeds": 4,
        "claims": claims,
    }


def gap_of(size):
    return lambda cell: (
        100
        + cell.seed * (1 + 0.01 * len(cell.arm.source))
        + size * (cell.arm.source != "zipf")
        + 0.01 * (cell.seed == 1) * (cell.arm.source != "zipf")
    )


def test_a_stored_study_keeps_its_rule(study, tmp_path):
    assert scored(study, tmp_path, gap_of(2.7)).verdicts() == {"c": "supported"}
    plan = json.loads((tmp_path / "study.json").read_text())
    old = {
        key: value
        for key, value in plan.items()
        if key not in ("rule", "paired", "seed_groups", "earlier_seeds")
    }
    (tmp_path / "study.json").write_text(json.dumps(old | {"format_version": 1}))
    for again in (Study.open(tmp_path), Study(study, tmp_path)):
        assert again.verdicts() == {"c": "inconclusive"}
    [verdict] = judge(scores_of(tmp_path))
    assert seeds_needed(verdict) == (7, "supported")
    page = again.report().read_text()
    assert "Holm" in page
    assert describe_remedy(verdict) in page


@pytest.mark.parametrize("lacking", ["diverged", None])
def test_a_claim_that_lacks_a_run_asks_for_the_run_and_not_for_seeds(lacking, study, tmp_path):
    def score(cell):
        return lacking if (cell.arm.source, cell.seed) == ("copy", 0) else gap_of(0.5)(cell)

    scored(study, tmp_path, score)
    [verdict] = judge(scores_of(tmp_path))
    assert seeds_needed(verdict) is None
    assert ("1 failed" in describe_remedy(verdict)) == bool(lacking)
    assert "seeds" not in describe_remedy(verdict)
    tested = [evidence for evidence in verdict.evidence if evidence.p is not None]
    detectable = max(
        evidence.difference.minimum_detectable(0.05 / evidence.correction) for evidence in tested
    )
    assert f" {detectable:.1f}." in describe_power(scores_of(tmp_path), verdict)


@pytest.mark.parametrize(
    ("sizes", "label"), [([10], "accuracy (%)"), ([10, 100], "area under the curve (%)")]
)
def test_one_training_size_is_not_called_a_curve(sizes, label, tmp_path):
    claim = {"all": {"better": "zipf_nesting_dependency", "than": "scratch", "metric": "area"}}
    described = micro_study(
        ".",
        targets="palindrome",
        train_size=sizes,
        controls="scratch",
        seeds=3,
        claims={"c": claim},
    )
    study = scored(described, tmp_path, lambda cell: 0.6 + 0.01 * cell.seed * cell.arm.is_control)
    page = study.report().read_text()
    assert label in tables_of(blocks_of(tmp_path))["main"].header[-1]
    assert ("area under the curve" in page) == (len(sizes) > 1)


def test_pairing_and_the_disclosure_of_added_seeds(study, tmp_path):
    assert scored(study, tmp_path, gap_of(0.5)).verdicts() == {"c": "inconclusive"}
    paired = scored(study | {"paired": True, "seeds": 5}, tmp_path, gap_of(0.5))
    assert paired.verdicts() == {"c": "supported"}
    _, disclosure = status_paragraphs(scores_of(tmp_path))
    assert disclosure.is_warning
    assert re.search(r"pairing.* 4\D+5", disclosure.text)
    assert disclosure.text in paired._repr_html_()


def test_a_claim_that_leans_the_wrong_way_would_take_seeds_to_contradict(study, tmp_path):
    scored(study, tmp_path, gap_of(-1))
    [verdict] = judge(scores_of(tmp_path))
    assert seeds_needed(verdict)[1] == "contradicted"


@pytest.mark.parametrize("seeds", [2, 3])
def test_the_gap_that_could_be_seen_is_found_four_times_in_five_with_few_pairs(seeds):
    gaps = np.arange(seeds) / np.arange(seeds).std(ddof=1)
    gap = Difference.paired(gaps, np.zeros(seeds)).minimum_detectable(0.05)
    draws = np.random.default_rng(0).normal(gap, 1, (20_000, seeds))
    is_significant = stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05
    assert is_significant.mean() == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize(("size", "seeds"), [(50, 3), (2.5, 6), (0, 9)])
def test_seeds_are_added_in_groups_until_a_verdict(size, seeds, study, tmp_path, monkeypatch):
    from tests.study.tools import _record

    def run_planned(self, *_):
        self._folder.save_plan(self._plan)
        records = {}
        for cell in self._plan.cells:
            record = _record(
                self._jobs[cell.run].settings,
                cell,
                *[gap_of(size)(cell._replace(seed=cell.seed % 3))] * 2,
            )
            records |= dict.fromkeys([cell.run, self._plan.needs[cell.run]], record)
        lines = (
            json.dumps({"format_version": 1, "run": run} | r) + "\n" for run, r in records.items()
        )
        (tmp_path / "results.jsonl").write_text("".join(lines))
        return self.status()

    monkeypatch.setattr(Study, "_run_planned", run_planned)
    described = study | {"seeds": None, "seed_groups": [3, 6, 9]}
    Study(described, tmp_path).run()
    again = Study(described, tmp_path)
    assert (again.results()["seed"].nunique(), again.status()["left"]) == (seeds, 0)
    assert again.verdicts() == {"c": "supported" if size else "inconclusive"}
    assert len(list(status_paragraphs(scores_of(tmp_path)))) == 1  # no change of seeds is disclosed


def test_the_split_of_a_gain(corpus, tmp_path):
    values = {"random": (100, 75), "zipf": (79, 69), "shuffled/zipf": (90, 74)}
    described = micro_study(
        corpus,
        sources=["zipf"],
        readout=True,
        seeds=2,
        claims={"c": {"all": {"better": "zipf", "than": "random"}}},
    )
    study = scored(
        described,
        tmp_path,
        lambda cell: values[cell.arm.source]["free" in cell.arm.target] + cell.seed,
    )
    [gain] = split_gains(scores_of(tmp_path), "text, free readout")
    assert (gain.total, gain.parts) == (
        [21, 21],
        {"readout": [15, 15], "scale": [1, 1], "structure": [5, 5]},
    )
    assert {comparison.first.target for comparison in study._plan.claims[0].comparisons} == {"text"}
    [row] = tables_of(blocks_of(tmp_path))["text gains"].rows
    assert [cell.split()[0] for cell in row[3:]] == ["+21.0", "+15.0", "+1.0", "+5.0"]
    study.report()
    assert (tmp_path / "report/figures/text-gains.pdf").is_file()


def test_a_split_brings_its_random_arm_and_says_what_it_leaves_out(corpus, tmp_path):
    sources = {"sources": ["zipf", "dyck"], "shuffle": ["zipf"], "controls": False}
    described = micro_study(corpus, readout=True, seeds=3, **sources)
    scored(described, tmp_path, lambda cell: 90 + (cell.arm.source == "zipf") * cell.seed)
    [gain] = split_gains(scores_of(tmp_path), "text, free readout")
    assert not gain.has_clear_structure
    finding, *_ = gain_section(scores_of(tmp_path), "text, free readout")
    assert "1 of 2" in finding.text


@pytest.mark.parametrize(
    ("source", "structure", "is_control", "warns"),
    [
        ({"kind": "language"}, 9, False, True),
        ({"kind": "corpus", "perturb": "shuffle"}, 9, False, True),
        ({"kind": "corpus"}, 0.1, True, True),
        ({"kind": "corpus"}, 9, True, False),
    ],
)
def test_a_split_warns_unless_a_positive_control_shows_structure(
    source, structure, is_control, warns, corpus, tmp_path
):
    def score(cell):
        return 90 - (structure + cell.seed) * (cell.arm.source == "english")

    def describe(cell, record, _):
        if cell.arm.origin == "english":
            record["results"]["pretraining"]["source"] |= source

    sources = {"english": "zipf", "brackets": "dyck"}
    scored(micro_study(corpus, sources=sources, readout=True, seeds=3), tmp_path, score)
    edit_records(tmp_path, describe)
    scores = scores_of(tmp_path)
    gains = list(split_gains(scores, "text, free readout"))
    assert [gain.is_positive_control for gain in gains] == [is_control, False]

    caveat = positive_control_caveat(gains, scores.plan.look)
    assert bool(caveat) == warns
    assert ("english" in caveat) == (is_control and warns)
    blocks = blocks_of(tmp_path)
    assert (Paragraph(caveat, is_warning=True) in blocks) == warns
    captions = [block.caption for block in blocks if getattr(block, "name", "") == "text gains"]
    assert ["english" in caption for caption in captions] == [is_control] * 2
    assert all("positive control" in caption for caption in captions)


def flags_of(folder):
    """Return the checks that flag every arm of the study's first target, as its report shows."""
    scores = scores_of(folder)
    arms = scores.arms(next(iter(scores.plan.targets)))
    raised = {check for check in warnings.FLAGS if all(check(scores, arm) for arm in arms)}
    texts = [block.text for block in blocks_of(folder) if isinstance(block, Paragraph)]
    assert all(any(warnings.FLAGS[check] in text for text in texts) for check in raised)
    return raised


def test_every_arm_trains_the_same_readout_and_problems_are_flagged(corpus, tmp_path, in_process):
    sweep = {"learning_rate": [1e-4, 1e-3, 1e-2]}
    study = Study(
        micro_study(corpus, encoders=["transformer", "lstm"], readout=True, sweep=sweep), tmp_path
    )
    assert not study.run(quiet=True)["failed"]
    table = study.results()
    table["trained"] = [
        results(tmp_path / run)["compute"]["trainable_parameters"] for run in table["run"]
    ]
    counts = table.groupby(["encoder", "target"])["trained"].unique()
    assert all(len(distinct_counts) == 1 for distinct_counts in counts)
    assert counts["transformer", "text, free readout"] - counts["transformer", "text"] == 2 * 16
    assert counts["lstm", "text, free readout"] > counts["lstm", "text"]
    assert flags_of(tmp_path) == {warnings.has_learning_rate_at_edge, warnings.was_validated_once}
    assert {row[2] for row in tables_of(blocks_of(tmp_path))["recipes"].rows} == {"adamw, linear"}


@pytest.mark.parametrize("target", ["lm", "parity"])
@pytest.mark.parametrize("eval_steps", [2, 4])
def test_only_a_second_validation_can_show_that_an_arm_still_improves(
    target, eval_steps, corpus, tmp_path, in_process
):
    targets = {"text": str(corpus)} if target == "lm" else {target: {"train_size": 64}}
    transfer = {"batch_size": 8, "eval_steps": eval_steps}
    study = Study(micro_study(corpus, targets=targets, transfer=transfer, controls=False), tmp_path)
    study.run(quiet=True)
    [run] = study.results()["run"]
    ends_at_best = results(tmp_path / run)["compute"]["best_step"] == 4
    flags = flags_of(tmp_path)
    assert (warnings.was_validated_once in flags) == (eval_steps == 4)
    assert (warnings.is_still_improving in flags) == (eval_steps == 2 and ends_at_best)


def test_an_arm_at_chance_is_flagged(tmp_path, in_process):
    still = {"parity": {"learning_rate": 1e-9}}
    study = Study(micro_study(".", targets=still, train_size=[8], controls=False), tmp_path)
    study.run(quiet=True)
    assert warnings.is_at_chance in flags_of(tmp_path)
