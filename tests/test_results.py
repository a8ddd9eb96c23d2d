"""These tests check that the stored studies open, and that the pages made from them are current."""

import json
import re
import runpy
import shlex
from collections import defaultdict
from statistics import fmean

import pytest
from scipy.stats import ttest_1samp

from tests.helpers import ROOT
from tests.study.invented import scores_of
from tilt_hf import Study
from tilt_hf.cli.main import build_parser
from tilt_hf.study.analysis.gains import split_gains
from tilt_hf.study.analysis.groups import score_groups
from tilt_hf.study.analysis.verdicts import judge
from tilt_hf.study.analysis.warnings import is_at_chance
from tilt_hf.study.report.overview import Overview
from tilt_hf.study.report.provenance import provenance
from tilt_hf.study.report.target_tables import TargetTables

FOLDERS = sorted(path.parent for path in ROOT.glob("results/**/study.json"))
STUDIES = {folder.name: folder for folder in FOLDERS}
WITH_PERPLEXITIES = [
    f
    for f in FOLDERS
    if f.parent.name not in ("warm_start", "learnability", "architectures") and "nilm" not in f.name
]
CARDS = sorted(ROOT.glob("model_cards/*-*.md"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_no_run_failed(folder):
    status = Study.open(folder).status()
    assert status["done"]
    assert not status["failed"]


def plan_and_metrics(study):
    """Read a study's plan and each run's metrics from its files, without our analysis code."""
    folder = STUDIES[study]
    plan = json.loads((folder / "study.json").read_text())
    records = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return plan, {record["run"]: record["results"]["metrics"] for record in records}


def mean_perplexities(study):
    """Return a study's mean perplexities, keyed by source, encoder and target."""
    plan, metrics = plan_and_metrics(study)
    runs = defaultdict(lambda: defaultdict(list))
    for arm, _, _, variant, run in plan["cells"]:
        if "test_perplexity" in metrics.get(run, {}):
            runs[tuple(arm[:3])][variant].append(metrics[run])

    def mean(variant, split):
        return fmean(run[f"{split}_perplexity"] for run in variant)

    return {
        arm: mean(min(variants.values(), key=lambda v: mean(v, "validation")), plan["split"])
        for arm, variants in runs.items()
    }


def test_chance_is_flagged_in_records_that_lack_the_majoritys_share():
    assert "majority" not in (STUDIES["nilm"] / "results.jsonl").read_text("utf-8")
    scores = scores_of(STUDIES["nilm"])
    assert any(is_at_chance(scores, arm) for arm in scores.arms("isogram"))
    assert not any(is_at_chance(scores, arm) for arm in scores.arms("vowels"))


@pytest.mark.parametrize("folder", WITH_PERPLEXITIES, ids=lambda folder: folder.name)
def test_each_perplexity_is_in_its_own_cell_of_its_report(folder):
    scores = scores_of(folder)
    groups = [group for group in score_groups(scores) if group.metric.name == "perplexity"]
    by_target = {}
    for group in groups:
        table = next(TargetTables(scores, group).tables())
        for row in (dict(zip(table.header, row, strict=True)) for row in table.rows):
            source = "/".join(reversed(row["source"].split(", ")))
            if row["perplexity"][0].isdigit():  # and not just a count of unfinished runs
                by_target[source, row["encoder"], group.target] = row["perplexity"].split()[0]
    assert by_target == {arm: f"{mean:.1f}" for arm, mean in mean_perplexities(folder.name).items()}

    in_main_table = {}
    for group in groups:
        table = Overview(scores, groups).table()
        for row in (dict(zip(table.header, row, strict=True)) for row in table.rows):
            source = "/".join(reversed(row["source"].split(", ")))
            encoder = row.get("encoder", scores.encoders[0])
            if (cell := row.get(f"{group.target}: perplexity", ""))[:1].isdigit():
                in_main_table[source, encoder, group.target] = cell.split()[0]
    assert in_main_table == by_target


def test_the_readme_prints_what_its_first_example_gave():
    readme = (ROOT / "README.md").read_text("utf-8")
    means = mean_perplexities("first_example")
    arms = ("markov_topics", "shuffled/markov_topics")
    assert f"```console\n{[round(means[arm, 'transformer', 'ptb']) for arm in arms]}\n```" in readme


def test_the_cost_of_a_grown_model_stands_beside_the_shape_that_was_pretrained():
    sources = next(provenance(scores_of(STUDIES["grown"])))
    assert {row[3] for row in sources.rows} == {"llama, 2 × 128"}


def test_no_study_has_the_shuffle_that_mixed_gates():
    assert not [folder.name for folder in FOLDERS if scores_of(folder).plan.caveats]


@pytest.mark.parametrize(
    "study", ["gains", "gains_paper", "gains_small", "gains_lstm", "flat_lstm"]
)
def test_the_split_of_a_gain_agrees_with_the_stored_perplexities(study):
    perplexity = {
        (source, "free" in target): mean
        for (source, _, target), mean in mean_perplexities(study).items()
    }
    gains = list(split_gains(scores_of(STUDIES[study]), "ptb, free readout"))
    assert gains
    for gain in gains:
        source = gain.arm.source
        frozen_gain = perplexity["random", False] - perplexity[source, False]
        free_gain = perplexity["random", True] - perplexity[source, True]
        structure = perplexity[f"shuffled/{source}", True] - perplexity[source, True]
        assert fmean(gain.total) == pytest.approx(frozen_gain)
        assert fmean(gain.parts["readout"]) == pytest.approx(frozen_gain - free_gain)
        assert fmean(gain.parts["structure"]) == pytest.approx(structure)


def numbers_beside(page, keyword):
    """Return the numbers in the page's paragraphs, list items and table rows with this keyword."""
    passages = re.split(r"\n[\n|-]", (ROOT / page).read_text("utf-8"))
    text = " ".join(passage for passage in passages if keyword in passage)
    return set(re.findall(r"\d+(?:\.\d+)?", text))


def test_the_readme_has_the_numbers_of_the_studies():
    finding = next(
        item
        for item in (ROOT / "README.md").read_text("utf-8").split("\n- ")
        if item.startswith("**The readout")
    )
    perplexities = mean_perplexities("gains_paper")
    random, nesting = (
        perplexities[source, "transformer", "ptb"] for source in ("random", "nesting_dependency")
    )
    assert f"by {random - nesting:.0f} points, to {nesting:.1f}" in finding

    plan, metrics = plan_and_metrics("gains_paper")
    free = defaultdict(dict)
    for (source, _, target, *_), seed, *_, run in plan["cells"]:
        if "free" in target and run in metrics:
            free[source][seed] = metrics[run]["test_perplexity"]
    for source in ("nesting_dependency", "english", "markov_topics"):
        lead = [free[f"shuffled/{source}"][seed] - free[source][seed] for seed in free[source]]
        low, high = ttest_1samp(lead, 0).confidence_interval()
        assert f"{fmean(lead):.1f} ± {(high - low) / 2:.1f}" in finding

    las = {source: 100 * mean for (source, *_), mean in means("parsing_small", "test_las").items()}
    assert f"{las['nesting_dependency'] - las['random']:.0f}" in numbers_beside("README.md", "LAS")

    scratch = means("grown", "test_loss")["scratch", "longer", "more text"]
    gap = scratch - means("twice", "test_loss")["copying", "warm", "text"]
    lines = (ROOT / "results/warm_start/pythia.jsonl").read_text("utf-8").splitlines()
    warm, scratch = (
        fmean(run["test_loss"] for run in map(json.loads, lines) if run["arm"] == arm)
        for arm in ("warm", "scratch")
    )
    assert {f"{gap:.2f}", f"{scratch - warm:.3f}"} <= numbers_beside("README.md", "nats")


def means(study, metric):
    """Return the means of one metric in a study, keyed by source, encoder and target."""
    plan, metrics = plan_and_metrics(study)
    values_by_arm = defaultdict(list)
    for arm, *_, run in plan["cells"]:
        if metric in metrics[run]:
            values_by_arm[tuple(arm[:3])].append(metrics[run][metric])
    return {arm: fmean(values) for arm, values in values_by_arm.items()}


def test_the_tutorial_has_the_numbers_of_the_learnability_studies():
    numbers = numbers_beside("docs/learnability.md", "")
    losses = means("impossible", "test_loss")
    for source in ("english", "local_shuffle", "fresh_shuffle", "reverse"):
        assert f"{losses[source, 'transformer', 'source']:.2f}" in numbers
    losses = means("word_order", "test_loss")
    for encoder in ("transformer", "lstm"):
        encoder_losses = [loss for arm, loss in losses.items() if arm[1] == encoder]
        assert {f"{min(encoder_losses):.2f}", f"{max(encoder_losses):.2f}"} <= numbers
    for (*_, target), accuracy in means("generalisation", "test_accuracy").items():
        assert accuracy > 0.99 if target == "trained" else f"{100 * accuracy:.1f}" in numbers


@pytest.mark.parametrize("claim", ["T2", "T6"])
def test_a_second_test_has_just_the_comparisons_that_the_first_left_open(claim):
    def evidence(study, name):
        verdicts = judge(scores_of(STUDIES[study]))
        return next(verdict.evidence for verdict in verdicts if verdict.claim.name == name)

    left = [e for e in evidence("tilt", claim) if e.direction != "supported" or e.p >= 0.05]
    again = evidence("tilt_open", f"{claim}_open")
    assert {e.comparison for e in left} == {e.comparison for e in again}


def test_the_rendered_pages_and_cards_are_current():
    texts = runpy.run_path(str(ROOT / "results/render.py"))["texts"]()
    assert set(CARDS) < texts.keys()
    assert not [path.name for path, text in texts.items() if path.read_text("utf-8") != text]


def test_each_card_rebuilds_the_encoder_that_it_is_named_after():
    assert CARDS
    for card in CARDS:
        [command] = re.findall("^tilt-hf (pretrain .*)", card.read_text("utf-8"), re.M)
        given = vars(build_parser()[0].parse_args(shlex.split(command)))
        body = given.get("encoder") or "transformer", given.get("objective") or "clm"
        assert card.stem.startswith("-".join([given["source"], *body, ""]))


@pytest.mark.parametrize("name", ["first_example", "flat_lstm", "frugal"])
def test_a_study_would_run_again_as_it_ran(name, shared_data):
    """For `frugal`, this also checks that the preset is still the recipe that was measured."""
    shared_data("ptb")
    folder = STUDIES[name]
    assert Study(folder / "study.yaml", folder).status() == Study.open(folder).status()


def test_the_preset_swift_is_the_recipe_that_was_measured(shared_data):
    shared_data("ptb")
    folder = STUDIES["swift"]
    plain = {"preset": "swift", "seeds": 1, "controls": False, "targets": "ptb"}
    status = Study(
        plain | {"sources": ["markov_topics", "zipf_nesting_dependency"]}, folder
    ).status()
    assert status["done"] == sum(status.values()) == 4


def test_the_warm_starts_tables_are_current():
    render = runpy.run_path(str(ROOT / "results/warm_start/render.py"))
    assert render["page"]() == (ROOT / "docs/warm_start.md").read_text("utf-8")
