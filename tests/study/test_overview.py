"""These tests cover the main table, the findings about the best arm, and the overview figures."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from tests.study.invented import (
    ACCURACIES,
    CHANCE,
    ENCODERS,
    architecture_study,
    blocks_of,
    edit_records,
    figures_of,
    illegible_texts,
    markdown_tables,
    scores_of,
    tables_of,
)
from tests.study.tools import micro_study, scored
from tilt_hf import Study
from tilt_hf.cli.main import main
from tilt_hf.study.analysis.groups import clear_leader, compares_architectures, score_groups
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.plan import Target
from tilt_hf.study.report.findings import findings
from tilt_hf.study.report.plots.heat_map import relative_scores


@pytest.fixture(scope="module")
def compared(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    architecture_study(corpus, folder, report={"figure_width": 3.3})
    return folder


@pytest.fixture(scope="module")
def figures(compared):
    return figures_of(blocks_of(compared))


def main_rows(folder):
    """Return the cells of the main table, by the name of their row and then of their column."""
    table = tables_of(blocks_of(folder))["main"]
    return {(row[0], row[1]): dict(zip(table.header, row, strict=True)) for row in table.rows}


def test_the_report_opens_with_architectures_side_by_side(compared, capsys):
    assert main(["report", str(compared)]) == 0
    header, *rows = markdown_tables(compared / "report")[0]
    assert header[2:5] == ENCODERS
    cells = {row[0]: row[2:] for row in rows[:-2]}
    assert cells["mqar (trained)"] == ["**99.1 ± 0.2†**", "25.1 ± 0.2", "70.1 ± 0.2", "0.02"]
    assert cells["mqar (longer)"][:3] == ["40.1 ± 0.2", "10.1 ± 0.2", "**40.2 ± 0.2**"]
    assert cells["parity_check (trained)"] == ["60.1 ± 0.2", *["**99.9 ± 0.2**"] * 2, "50.0"]
    assert cells["text (scratch)"] == ["91.0 ± 2.5", "101.0 ± 2.5", "**81.0 ± 2.5†**", ""]
    assert len(cells) == len(ACCURACIES) + 1
    assert rows[-2][2:5] == ["**10,000 ± 0**", "2,500 ± 0", "5,000 ± 0"]
    assert rows[-1][2:5] == ["67,000", "67,100", "67,200"]

    assert "<strong>99.1 ± 0.2†</strong>" in (compared / "report/index.html").read_text("utf-8")
    latex = (compared / "report/tables/main.tex").read_text("utf-8")
    assert r"\textbf{99.1 $\pm$ 0.2$^\dagger$}" in latex
    assert "*99.1 ± 0.2†*" in capsys.readouterr().out


def test_a_finding_names_an_architecture_only_where_it_is_clearly_ahead(compared):
    scores = scores_of(compared)
    texts = [block.text for block in findings(scores, [], score_groups(scores))]

    def named_with(task):
        [text] = (text for text in texts if task in text)
        return [encoder for encoder in ENCODERS if encoder in text]

    assert named_with("mqar (trained)") == ["transformer"]
    assert named_with("parity_check (longer)") == ["lstm"]
    assert named_with("text (scratch)") == ["my_gated_layer"]
    assert named_with("mqar (longer)") == named_with("parity_check (trained)") == []


@pytest.mark.parametrize(
    ("seeds", "gap", "third", "is_clear"),
    [
        (3, 20, 90, True),
        (3, 1, 90, False),
        (1, 20, 90, False),
        (3, 20, "diverged", False),
        (3, 20, None, False),
    ],
)
def test_a_source_is_the_best_only_if_it_beats_every_other(
    seeds, gap, third, is_clear, corpus, tmp_path
):
    def score(cell):
        value = {"zipf": 70 - gap, "dyck": 70, "copy": third}[cell.arm.source]
        return value + cell.seed if isinstance(value, int) else value

    described = micro_study(corpus, sources=["dyck", "zipf", "copy"], seeds=seeds, controls=False)
    scored(described, tmp_path, score)
    scores = scores_of(tmp_path)
    [group] = score_groups(scores)
    leader = clear_leader(scores, group.arms, group.metric)
    assert (leader and leader.source) == ("zipf" if is_clear else None)
    [finding] = findings(scores, [], [group])
    assert ("best" in finding.text) == is_clear
    table = tables_of(blocks_of(tmp_path))["main"]
    assert table.bold == {(1, 1)}
    assert table.rows[1][1].endswith("†") == is_clear


def test_equal_arms_rarely_have_a_clear_leader(corpus, tmp_path):
    """The leader is picked after the scores are seen, which must not inflate the error rate."""
    sources = ["zipf", "dyck", "copy"]
    scored(micro_study(corpus, sources=sources, seeds=3, controls=False), tmp_path, lambda _: 50)
    scores = scores_of(tmp_path)
    [group] = score_groups(scores)
    generator = np.random.default_rng(0)
    leaders = 0
    for _ in range(150):
        for record in scores.records.values():
            record["results"]["metrics"]["test_perplexity"] = generator.normal(50)
        leaders += bool(clear_leader(scores.of_seeds(range(3)), group.arms, group.metric))
    assert leaders <= 0.05 * 150


def test_an_architecture_that_failed_stays_in_the_row_of_its_task(corpus, tmp_path):
    architecture_study(corpus, tmp_path, lacking=lambda cell: cell.arm[:2] == ("mqar", "lstm"))
    assert compares_architectures(scores_of(tmp_path))
    row = main_rows(tmp_path)["mqar (trained)", "accuracy (%)"]
    assert [row[encoder] for encoder in ENCODERS] == ["99.1 ± 0.2", "(3 failed)", "70.1 ± 0.2"]


def test_speeds_from_different_setups_are_not_compared(corpus, tmp_path):
    def use_more_threads(cell, record, pretraining):
        for run in filter(None, (record, pretraining)):
            run["results"]["environment"]["threads"] = 8 if cell.arm.encoder == "lstm" else 1

    architecture_study(corpus, tmp_path)
    edit_records(tmp_path, use_more_threads)
    assert not [metric for _, metric in main_rows(tmp_path) if "speed" in metric]


def test_encoders_that_never_meet_on_a_task_are_not_a_comparison(corpus, tmp_path):
    targets = {name: {"data": str(corpus), "encoders": name} for name in ("lstm", "transformer")}
    described = micro_study(corpus, encoders=list(targets), targets=targets, controls=False)
    scored(described, tmp_path, lambda cell: 50)
    assert not compares_architectures(scores_of(tmp_path))


def test_each_architecture_has_one_colour_and_they_share_each_panel(figures):
    colours = {}
    for figure in figures.values():
        [legend] = figure.legends
        for text, handle in zip(legend.get_texts(), legend.legend_handles, strict=True):
            colours.setdefault(text.get_text(), set()).add(handle.get_color())
    expected = set().union(*(colours[encoder] for encoder in ENCODERS))
    assert len(expected) == len(ENCODERS)
    for axes in (axes for figure in figures.values() for axes in figure.axes):
        assert expected <= {line.get_color() for line in axes.lines}


def test_a_curve_is_a_mean_with_a_band_and_a_finished_run_keeps_its_last_value(figures):
    figure = figures["trained curves"]
    axes = figure.axes[list(CHANCE).index("parity_check")]
    lstm = ENCODERS.index("lstm")
    parts = np.array([[0.1, 0.6, 0.9, 1], [0.6, 0.9, 1, 1], [0.9, 1, 1, 1]])
    by_seed = 50 + parts * np.array([[49.8], [49.9], [50]])
    assert axes.lines[lstm].get_ydata() == pytest.approx(by_seed.mean(0))
    assert len(axes.collections) == len(ENCODERS)
    band = axes.collections[lstm].get_paths()[0].vertices
    half_width = 4.303 * by_seed[:, 0].std(ddof=1) / math.sqrt(3)
    ends = sorted(set(band[band[:, 0] == 100, 1]))
    assert ends == pytest.approx([by_seed[:, 0].mean() - half_width, 100], abs=0.02)
    handle = figure.legends[0].legend_handles[lstm]
    assert handle.get_marker() == axes.lines[lstm].get_marker()


def test_no_accuracy_axis_leaves_the_range_with_two_seeds(tmp_path):
    described = {"sources": "zipf", "targets": ["probe", "mean"], "train_size": [10], "seeds": 2}
    scored(described | {"readout": False}, tmp_path, lambda cell: 0.99 - 0.3 * cell.seed)
    drawn = figures_of(blocks_of(tmp_path))
    assert drawn["mean"].axes[0].get_xlim() == drawn["probe"].axes[0].get_ylim() == (0, 100)


@pytest.fixture(scope="module")
def retrieval(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrieval")
    scored(micro_study(corpus, sources=["zipf", "dyck"]), folder, lambda cell: 50)
    plan = StudyFolder(folder).plan()
    return Scores(StudyFolder(folder), replace(plan, targets={"text": Target("retrieval")}))


@settings(max_examples=30)
@given(gains=st.lists(st.integers(-300, 300), min_size=3, max_size=3))
def test_the_heat_map_ranks_as_the_table_does_whatever_the_baseline(gains, retrieval):
    by_source = dict(zip(("zipf", "dyck", "random"), np.array(gains) / 100, strict=True))
    for cell in retrieval.plan.cells:
        metrics = retrieval.records[cell.run]["results"]["metrics"]
        metrics["test_copy_gain"] = by_source[cell.arm.source]
    scores = retrieval.of_seeds([0])
    [group] = score_groups(scores)
    colours = {arm.source: value for arm, value in relative_scores(scores, group).items()}
    assert colours["random"] == 0
    assert max(map(abs, colours.values())) <= 1
    for first, second in (("zipf", "dyck"), ("zipf", "random"), ("dyck", "random")):
        assert np.sign(colours[first] - colours[second]) == np.sign(
            by_source[first] - by_source[second]
        )


def test_one_heat_map_shows_every_score_of_every_encoder(corpus, tmp_path):
    """One target has a single source, and another scores each source on its own data."""
    targets = {
        "text": str(corpus),
        "lone": {"task": "probe", "sources": "dyck"},
        "apart": {"task": "pairs", "data": "source"},
    }
    sources = {"a_source_with_a_very_long_name": "zipf", "dyck": None}
    described = micro_study(corpus, sources=sources, encoders=["transformer", "lstm"], seeds=2)
    described |= {"targets": targets, "report": {"figure_width": 3.3}}
    means = {}

    def score(cell):
        value = means.setdefault(cell.arm, 0.1 + len(means) / 50)
        return 1000 + 100 * value if cell.arm.target == "text" else value

    def score_each_source_on_its_own(cell, record, _):
        if cell.arm.target == "apart":
            record["results"]["metrics"]["test_text_sha256"] = cell.arm.source

    scored(described, tmp_path, score)
    edit_records(tmp_path, score_each_source_on_its_own)
    drawn = figures_of(blocks_of(tmp_path))
    shown = {text.get_text() for axes in drawn["heat map"].axes for text in axes.texts} - {""}
    expected = (100 * mean + 1000 * (arm.target == "text") for arm, mean in means.items())
    assert shown == {f"{value:,.1f}" for value in expected}
    assert len(drawn["text"].axes) == 1
    assert not [text for figure in drawn.values() for text in illegible_texts(figure)]


def test_text_neither_touches_nor_leaves_a_figure_of_a_columns_width(figures):
    assert {figure.get_figwidth() for figure in figures.values()} == {3.3}
    assert not [text for figure in figures.values() for text in illegible_texts(figure)]

    crowded = Figure(figsize=(1, 1))
    crowded.text(0.1, 0.1, "one")
    crowded.text(0.2, 0.1, "two")
    crowded.text(0.9, 0.5, "outside")
    assert illegible_texts(crowded) == ["outside", ("one", "two")]


def test_a_real_comparison_counts_the_same_body_on_every_task(tmp_path, in_process):
    sources = {"few_words": {"source": "dyck", "vocab_size": 4}, "many_words": "copy"}
    described = micro_study(".", sources=sources, encoders=["transformer", "lstm"], controls=False)
    Study(described | {"targets": {"source": {"num_examples": 10}}}, tmp_path).run(quiet=True)
    table = tables_of(blocks_of(tmp_path))["main"]
    assert [row[0] for row in table.rows[:2]] == list(sources)
    speeds, parameters = ([int(n.replace(",", "")) for n in row[2:]] for row in table.rows[2:])
    assert min(speeds) > 0
    assert parameters[0] == pytest.approx(parameters[1], rel=0.1)
