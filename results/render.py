"""This script rebuilds every page, figure and model card that quotes the studies in results/.

Run it as `python results/render.py`. It writes docs/results.md from the template results.md.jinja,
the findings in each folder's README.md, the table in docs/layers.md, the figures in docs/figures/,
and model_cards/. It reads only each study's `study.json` and `results.jsonl`, so it needs no data
and no weights.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import jinja2
from matplotlib.figure import Figure

from tilt_hf.figures import figure_style, save_figure
from tilt_hf.hub.markdown import document, table
from tilt_hf.hub.model_card import render_model_card
from tilt_hf.study.analysis.gains import split_gains
from tilt_hf.study.analysis.groups import ScoreGroup, score_groups
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.statistics import confidence_half_width
from tilt_hf.study.analysis.verdicts import (
    CONTRADICTED,
    INCONCLUSIVE,
    NOT_RUN,
    SUPPORTED,
    Verdict,
    judge,
)
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.plot_style import PlotStyle
from tilt_hf.study.report.claim_section import describe_remedy
from tilt_hf.study.report.content import status_paragraphs
from tilt_hf.study.report.findings import findings
from tilt_hf.study.report.formats import Paragraph, Picture, Table, as_markdown
from tilt_hf.study.report.gain_section import gain_figure, gain_section
from tilt_hf.study.report.learning import against_transfer, comparable_sources
from tilt_hf.study.report.overview import Overview
from tilt_hf.study.report.papers import published_score
from tilt_hf.study.report.target_figures import TargetFigures, learning_curves
from tilt_hf.study.report.wording import format_score
from tilt_hf.study.study import read_plan

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs/results.md"
TUTORIAL = HERE.parent / "docs/layers.md"
TEMPLATE = HERE / "results.md.jinja"
CARDS = HERE.parent / "model_cards"
FREE_READOUT = "ptb, free readout"  # the target on which the studies split a gain
# These studies test the papers' claims. If two share a claim, the first that ran it is used.
PAPERS = ("tilt", "nilm", "nilm_long", "nilm_sizes", "nilm_corpora")
CARD_SOURCES = {"language_confirmation": "markov_topics", "frugal": "nesting_dependency"}
# In each README.md, this script replaces the text between these two HTML comments.
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)


class FollowUp(NamedTuple):
    """A second test of one of the papers' claims, made with new seeds in another study.

    Attributes:
        study: The name of the study that made the second test.
        claim: The name of the claim in that study.
        label: The note that the table of verdicts puts after the verdict.
        decides: The outcomes of the second test that also decide the paper's claim.
        lacks: The part of the paper's claim that the second test leaves out.
    """

    study: str
    claim: str
    label: str = "second test"
    decides: tuple[str, ...] = (SUPPORTED, CONTRADICTED)
    lacks: str = ""


FOLLOW_UPS = {
    "T2": FollowUp("tilt_open", "T2_open"),
    "T6": FollowUp("tilt_open", "T6_open"),
    "T7": FollowUp("parsing_small", "T7", "second test, at width 128"),
    "T8": FollowUp("parsing_small", "T8", "second test, at width 128"),
    "N3": FollowUp(
        "nilm_trained", "N3_320", decides=(SUPPORTED,), lacks="a test with fewer examples"
    ),
    "N8": FollowUp(
        "nilm_languages",
        "N8_languages",
        "{outcome} for languages",
        (CONTRADICTED,),
        "a test of CodeBERT",
    ),
}


@cache
def scores_of(study: str) -> Scores:
    [plan] = HERE.glob(f"*/{study}/study.json")
    folder = StudyFolder(plan.parent)
    return Scores(folder, read_plan(folder))


def findings_of(study: str) -> str:
    """Return the status and the findings of a study's report as Markdown, without figures."""
    scores = scores_of(study)
    blocks = [*status_paragraphs(scores), *findings(scores, judge(scores), score_groups(scores))]
    return as_markdown([block for block in blocks if not isinstance(block, Picture)]).strip()


def overview_of(study: str) -> Overview:
    scores = scores_of(study)
    return Overview(scores, score_groups(scores))


def main_table(study: str) -> str:
    """Return the table with which a study's report opens, as Markdown."""
    return as_markdown([overview_of(study).table()]).strip()


def verdict_table() -> str:
    verdicts: dict[str, Verdict] = {}
    for verdict in (verdict for study in PAPERS for verdict in judge(scores_of(study))):
        if verdict.claim.name not in verdicts or verdicts[verdict.claim.name].outcome == NOT_RUN:
            verdicts[verdict.claim.name] = verdict
    rows = [[name, verdict.claim.says, *outcome_of(verdict)] for name, verdict in verdicts.items()]
    return table(["claim", "statement", "verdict", "what it would take"], rows)


def outcome_of(verdict: Verdict) -> tuple[str, str]:
    """Return a claim's verdict, and what would decide the claim if it is inconclusive.

    If the claim had a second test, that test replaces the first.
    """
    if verdict.claim.name not in FOLLOW_UPS:
        return verdict.outcome, describe_remedy(verdict) if verdict.outcome == INCONCLUSIVE else ""
    follow_up = FOLLOW_UPS[verdict.claim.name]
    second = next(
        candidate
        for candidate in judge(scores_of(follow_up.study))
        if candidate.claim.name == follow_up.claim
    )
    label = follow_up.label.format(outcome=second.outcome)
    if second.outcome in follow_up.decides:
        return f"{second.outcome} ({label})", ""
    return f"{INCONCLUSIVE} ({label})", follow_up.lacks or describe_remedy(second)


def gain_table(study: str) -> str:
    """Return a study's table of gains as Markdown, followed by any warnings about it."""
    blocks = list(gain_section(scores_of(study), FREE_READOUT))
    [gains] = (block for block in blocks if isinstance(block, Table))
    header, *rows = ([source, *parts] for _, source, _, *parts in (gains.header, *gains.rows))
    warnings = [block for block in blocks if isinstance(block, Paragraph) and block.is_warning]
    return document(table(header, rows), as_markdown(warnings)).strip()


def perplexity_table(study: str) -> str:
    """Return the perplexities behind a study's gains as Markdown, beside Ri & Tsuruoka's."""
    scores = scores_of(study)
    metric = scores.metric("ptb", scores.headline("ptb"))
    free = {arm.source: arm for arm in scores.arms(FREE_READOUT)}
    rows = []
    for arm in scores.arms("ptb"):
        arms = (arm, free.get(arm.source), free.get(f"shuffled/{arm.source}"))
        ours = [format_score(scores.sample(a, metric.name), metric) if a else "" for a in arms]
        paper = published_score(scores, arm)
        rows.append([arm.source, f"{paper[0]} ± {paper[1]}" if paper else "", *ours])
    header = ["source", "the paper", "ours", "ours, free readout", "shuffled, free readout"]
    return table(header, rows)


def mean_score(study: str, source: str, target: str, encoder: str = "") -> float:
    """Return an arm's mean on its target's main metric, in the unit that reports show.

    `encoder` is needed only if the study ran the source with several encoders.
    """
    scores = scores_of(study)
    [arm] = (a for a in scores.arms(target) if a.source == source and encoder in ("", a.encoder))
    metric = scores.metric(target, scores.headline(target))
    mean = scores.sample(arm, metric.name).mean
    assert mean is not None, f"The study {study} has no score for {arm}."
    return metric.scale * mean


def gain_of(study: str, source: str, part: str = "total") -> str:
    """Format a source's gain over random weights, or one part of it, with its interval."""
    [gain] = (g for g in split_gains(scores_of(study), FREE_READOUT) if g.arm.source == source)
    values = gain.total if part == "total" else gain.parts[part]
    text = f"{fmean(values):.1f} ± {confidence_half_width(values):.1f}"
    return text.replace("-", "\N{MINUS SIGN}")


def results_page() -> str:
    """Fill in the template of docs/results.md. Floats are printed with one decimal."""
    template = jinja2.Template(
        TEMPLATE.read_text("utf-8"),
        finalize=lambda value: f"{value:.1f}" if isinstance(value, float) else value,
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
    )
    return template.render(
        score=mean_score,
        gain=gain_of,
        gain_table=gain_table,
        perplexity_table=perplexity_table,
        verdict_table=verdict_table,
    )


def groups_of(study: str, target: str) -> list[ScoreGroup]:
    return [group for group in score_groups(scores_of(study)) if group.target == target]


def target_figures(study: str, target: str, group: int = 0) -> TargetFigures:
    """Return the figure builder for one group of a target's arms, with no panel titles."""
    untitled = replace(groups_of(study, target)[group], sources=[])
    return TargetFigures(scores_of(study), [untitled])


def figures() -> dict[str, Figure]:
    """Return the manual's figures, keyed by their file names."""
    gains = list(split_gains(scores_of("gains"), FREE_READOUT))
    headline = list(split_gains(scores_of("gains_paper"), FREE_READOUT))
    nilm = scores_of("nilm")
    of_bert = [
        replace(group, arms=[arm for arm in group.arms if arm.encoder == "bert"])
        for group in score_groups(nilm)
    ]
    easy = scores_of("easy_transfer")
    pictures = {
        "impossible": next(target_figures("impossible", "source").pretraining_curves()),
        "generalisation": target_figures("generalisation", "longer", 1).by_length_and_depth(),
        "ptb": next(target_figures("tilt", "ptb").score_pictures()),
        "probe": target_figures("tilt", "masked_probe").by_offset(),
        "architectures": overview_of("layer").picture(),
        "nilm": next(learning_curves(nilm, of_bert)),
    }
    return {name: picture.figure for name, picture in pictures.items()} | {
        "easy_transfer": against_transfer(easy, comparable_sources(easy, "source", "ptb"), "ptb"),
        "gains": gain_figure(gains, PlotStyle()),
        "headline": gain_figure(headline, PlotStyle()),
    }


def card(study: str, source: str) -> tuple[str, str]:
    """Return the file name and the text of the card for the source's model with the first seed."""
    scores = scores_of(study)
    cells = [cell for cell in scores.plan.cells if cell.seed == scores.plan.seeds[0]]
    results = {run: record["results"] for run, record in scores.records.items()}
    pretraining = next(
        results[str(scores.plan.needs[c.run])] for c in cells if c.arm.source == source
    )
    name = "{source[name]}-{body[encoder]}-{settings[objective]}".format(**pretraining)
    text = render_model_card(pretraining, "reproduced", [results[cell.run] for cell in cells])
    return f"{name}-{scores.plan.preset}", text


def cards() -> dict[str, str]:
    by_name = dict(card(*pair) for pair in CARD_SOURCES.items())
    index = document(
        "# Model cards",
        "These are the model cards that `tilt-hf push` would write for two of the models in [the "
        "results](../docs/results.md). The scores on each card come from one seed. `python "
        "results/render.py` rebuilds the cards.",
        "The weights are not in git. The command in each card's Reproduce section trains the "
        "model again, into the folder `reproduced`. That takes about a minute with the preset "
        "`tiny`, and ten minutes or more with `frugal`.",
        "\n".join(f"- [{name}]({name}.md)" for name in sorted(by_name)),
    )
    return {"README": index} | by_name


def filled(page: Path, make: Callable[[str], str]) -> str:
    """Return a page's text with the content between each pair of markers replaced.

    `make` takes the name in the opening marker, and returns the new content.
    """
    return MARKED.sub(
        lambda match: f"{match[1]}{make(match[2])}\n{match[3]}", page.read_text("utf-8")
    )


def texts() -> dict[Path, str]:
    return (
        {PAGE: results_page(), TUTORIAL: filled(TUTORIAL, main_table)}
        | {page: filled(page, findings_of) for page in HERE.glob("*/README.md")}
        | {CARDS / f"{name}.md": text for name, text in cards().items()}
    )


@figure_style()
def main() -> None:
    for path, text in texts().items():
        path.write_text(text, "utf-8")
    for name, figure in figures().items():
        save_figure(figure, PAGE.parent / f"figures/{name}.png")


if __name__ == "__main__":
    main()
