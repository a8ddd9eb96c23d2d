"""The studies in results/ open, and the manual and the cards quote them as they are."""

import json
import re
import runpy
import shlex
from collections import defaultdict
from statistics import fmean

import pytest

from tests.helpers import ROOT
from tests.study.invented import scores_of
from tilt_hf import Study
from tilt_hf.cli.main import build_parser
from tilt_hf.study.analysis.groups import score_groups
from tilt_hf.study.analysis.verdicts import judge
from tilt_hf.study.analysis.warnings import is_at_chance
from tilt_hf.study.report.overview import Overview
from tilt_hf.study.report.target_tables import TargetTables

FOLDERS = sorted(path.parent for path in ROOT.glob("results/**/study.json"))
STUDIES = {folder.name: folder for folder in FOLDERS}
WITH_PERPLEXITIES = [
    f
    for f in FOLDERS
    if f.parent.name not in ("warm_start", "learnability") and "nilm" not in f.name
]
CARDS = sorted(ROOT.glob("model_cards/*-*.md"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_no_run_failed(folder):
    status = Study.open(folder).status()
    assert status["done"]
    assert not status["failed"]


def plan_and_metrics(study):
    """The study's plan and each run's metrics, from its two files and none of our analysis."""
    folder = STUDIES[study]
    plan = json.loads((folder / "study.json").read_text())
    records = map(json.loads, (folder / "results.jsonl").read_text().splitlines())
    return plan, {record["run"]: record["results"]["metrics"] for record in records}


def mean_perplexities(study):
    """By source, encoder and target."""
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
            by_target[source, row["encoder"], group.target] = row["perplexity"].split()[0]
    assert by_target == {arm: f"{mean:.1f}" for arm, mean in mean_perplexities(folder.name).items()}

    in_main_table = {}
    for group in groups:
        table = Overview(scores, groups).table()
        for row in (dict(zip(table.header, row, strict=True)) for row in table.rows):
            source = "/".join(reversed(row["source"].split(", ")))
            encoder = row.get("encoder", scores.encoders[0])
            if cell := row[f"{group.target}: perplexity"]:
                in_main_table[source, encoder, group.target] = cell.split()[0]
    assert in_main_table == by_target


@pytest.mark.parametrize(
    ("study", "source", "words"),
    [
        ("frugal", "nesting_dependency", "reaches a test perplexity of {:.1f}"),
        ("frugal", "random_norm", "`random_norm` reaches {:.1f}"),
        ("language_confirmation", "markov_topics", "reaches {:.1f}, against nesting's"),
        ("language_confirmation", "nesting", "against nesting's {:.1f}"),
    ],
)
def test_the_manual_quotes_the_studies(study, source, words):
    text = " ".join((ROOT / "docs/results.md").read_text("utf-8").split())
    assert words.format(mean_perplexities(study)[source, "transformer", "ptb"]) in text


def test_the_readme_prints_what_its_first_example_gave():
    readme, means = (ROOT / "README.md").read_text("utf-8"), mean_perplexities("first_example")
    arms = ("markov_topics", "shuffled/markov_topics")
    assert f"```console\n{[round(means[arm, 'transformer', 'ptb']) for arm in arms]}\n```" in readme


def test_no_study_has_the_shuffle_that_mixed_gates():
    assert not [folder.name for folder in FOLDERS if scores_of(folder).plan.caveats]


def test_the_manual_quotes_the_split_of_the_gain():
    means = {(s, "free" in t): mean for (s, _, t), mean in mean_perplexities("gains").items()}

    def lead(source, other, is_free):
        return means[other, is_free] - means[source, is_free]

    frozen, free = (lead("nesting_dependency", "random", is_free) for is_free in (False, True))
    results, readme = (
        (ROOT / page).read_text("utf-8") for page in ("docs/results.md", "README.md")
    )
    assert f"gains {frozen:.1f} points" in results
    assert f"The readout is {frozen - free:.1f} ±" in results
    assert f"has {lead('markov_topics', 'shuffled/markov_topics', True):.1f} ±" in results
    assert f"on English by {frozen:.0f}" in readme
    assert f"stays {lead('markov_topics', 'random', True):.0f} ahead" in readme


@pytest.mark.parametrize(
    ("study", "source", "words"),
    [
        ("gains_lstm", "nesting_dependency", "gains {gain:.1f}, and {structure:.1f} ±"),
        ("gains_lstm", "markov_topics", "against {structure:.1f} ±"),
        ("flat_lstm", "flat_parenthesis", "flat parenthesis, by {structure:.1f} ±"),
    ],
)
def test_the_manual_quotes_the_split_in_an_lstm(study, source, words):
    means = {(s, "free" in t): mean for (s, _, t), mean in mean_perplexities(study).items()}
    gain = means["random", False] - means[source, False]
    structure = means[f"shuffled/{source}", True] - means[source, True]
    text = (ROOT / "docs/results.md").read_text("utf-8").replace("\N{MINUS SIGN}", "-")
    assert words.format(gain=gain, structure=structure) in text


def test_the_manual_quotes_the_six_task_averages():
    lines = (STUDIES["nilm_trained"] / "results.jsonl").read_text().splitlines()
    accuracies = defaultdict(list)
    for run in (json.loads(line)["results"] for line in lines):
        if run["settings"]["train_size"] == 10_000:
            accuracies[run["settings"]["control"]].append(run["metrics"]["test_accuracy"])
    text = " ".join((ROOT / "docs/results.md").read_text("utf-8").split())
    assert f"averages {fmean(accuracies[None]):.1%} on" in text
    assert f"against {fmean(accuracies['scratch']):.1%} for random weights" in text


def test_the_manual_quotes_the_berts_of_other_languages():
    lines = (STUDIES["nilm_languages"] / "results.jsonl").read_text().splitlines()
    accuracies = defaultdict(list)
    for run in (json.loads(line)["results"] for line in lines):
        accuracies[run["model"] and run["model"]["name"]].append(run["metrics"]["test_accuracy"])
    names = ("bert-base-uncased", "bert-base-multilingual-cased", "bert-base-chinese", None)
    words = "averages {:.1%}, multilingual {:.1%} and Chinese {:.1%}, against {:.1%} for random"
    text = " ".join((ROOT / "docs/results.md").read_text("utf-8").split())
    assert words.format(*(fmean(accuracies[name]) for name in names)) in text


def test_the_manual_quotes_the_parsers():
    plan, metrics = plan_and_metrics("parsing_small")
    scores = defaultdict(list)
    for arm, *_, run in plan["cells"]:
        scores[arm[0]].append(100 * metrics[run]["test_las"])
    las = {source: fmean(values) for source, values in scores.items()}
    nesting, shuffled = las.pop("nesting_dependency"), las.pop("shuffled/nesting_dependency")
    text = " ".join((ROOT / "docs/results.md").read_text("utf-8").split())
    assert f"of {nesting:.1f}, against {las['random']:.1f} for random weights" in text
    assert f"and {shuffled:.1f} for its own weights shuffled" in text
    assert f"gains {nesting - las['random']:.0f} points" in (ROOT / "README.md").read_text("utf-8")
    assert f"gains more than {max(las.values()) - las['random']:.1f} points" in text


def means(study, metric):
    """By source, encoder and target."""
    plan, metrics = plan_and_metrics(study)
    found = defaultdict(list)
    for arm, *_, run in plan["cells"]:
        if metric in metrics[run]:
            found[tuple(arm[:3])].append(metrics[run][metric])
    return {arm: fmean(values) for arm, values in found.items()}


def test_the_tutorial_quotes_the_learnability_studies():
    text = (ROOT / "docs/learnability.md").read_text("utf-8")
    losses = means("impossible", "test_loss")
    for source in ("english", "local_shuffle", "fresh_shuffle", "reverse"):
        assert f" {losses[source, 'transformer', 'source']:.2f}," in text
    losses = means("word_order", "test_loss")
    for encoder in ("transformer", "lstm"):
        own = [loss for arm, loss in losses.items() if arm[1] == encoder]
        assert f"between {min(own):.2f} and {max(own):.2f}" in text
    for (*_, target), accuracy in means("generalisation", "test_accuracy").items():
        assert accuracy > 0.99 if target == "trained" else f"{accuracy:.1%}" in text


@pytest.mark.parametrize("claim", ["T2", "T6"])
def test_a_second_test_has_just_the_comparisons_that_the_first_left_open(claim):
    def evidence(study, name):
        verdicts = judge(scores_of(STUDIES[study]))
        return next(one.evidence for one in verdicts if one.claim.name == name)

    left = [e for e in evidence("tilt", claim) if e.direction != "supported" or e.p >= 0.05]
    again = evidence("tilt_open", f"{claim}_open")
    assert {e.comparison for e in left} == {e.comparison for e in again}


def test_the_tables_and_the_cards_are_current():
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
    """For `frugal`, this holds the preset to the recipe that was measured."""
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
    losses = means("grown", "test_loss")
    gap = losses["scratch", "longer", "more text"] - losses["copying", "warm", "text"]
    assert f"ends {gap:.2f} nats below" in (ROOT / "README.md").read_text("utf-8")
