"""`python results/render.py` rebuilds the findings here, the manual's tables, and the cards.

It reads each folder's `study.json` and `results.jsonl`, so it needs no data and no weights.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from tilt_hf.figures import figure_style, save_figure
from tilt_hf.hub.markdown import document, table
from tilt_hf.hub.model_card import render_model_card
from tilt_hf.study.analysis.gains import split_gains
from tilt_hf.study.analysis.groups import ScoreGroup, score_groups
from tilt_hf.study.analysis.scores import Scores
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
from tilt_hf.study.report.target_figures import TargetFigures, learning_curves
from tilt_hf.study.study import read_plan

HERE = Path(__file__).parent
PAGE = HERE.parent / "docs/results.md"
CARDS = HERE.parent / "model_cards"
FREE_READOUT = "ptb, free readout"  # the target on which the studies split a gain
# The studies with the papers' claims. Of two that share a claim, the first to test it decides.
PAPERS = ("tilt", "nilm", "nilm_long", "nilm_sizes", "nilm_corpora")
HEADLINE = ("markov_topics", "nesting_dependency", "english")  # the sources in the README
CARDED = {"language_confirmation": "markov_topics", "frugal": "nesting_dependency"}
# What this script writes in a page stands between two comments.
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)


class FollowUp(NamedTuple):
    """A later test of a paper's claim, on new seeds."""

    study: str
    claim: str  # its name in that study
    label: str = "second test"
    decides: tuple[str, ...] = (SUPPORTED, CONTRADICTED)  # the outcomes that carry over
    lacks: str = ""  # the part of the paper's claim that it leaves out


FOLLOW_UPS = {
    "T2": FollowUp("tilt_open", "T2_open"),
    "T6": FollowUp("tilt_open", "T6_open"),
    "T7": FollowUp("parsing_small", "T7", "second test, at small"),
    "T8": FollowUp("parsing_small", "T8", "second test, at small"),
    "N3": FollowUp("nilm_trained", "N3_320", decides=(SUPPORTED,), lacks="the smaller sizes"),
    "N8": FollowUp(
        "nilm_languages", "N8_languages", "{outcome} for languages", (CONTRADICTED,), "CodeBERT"
    ),
}


@cache
def scores_of(study: str) -> Scores:
    [plan] = HERE.glob(f"*/{study}/study.json")
    folder = StudyFolder(plan.parent)
    return Scores(folder, read_plan(folder))


def findings_of(study: str) -> str:
    """Return the status and the findings of a study's report, without their figures."""
    scores = scores_of(study)
    blocks = [*status_paragraphs(scores), *findings(scores, judge(scores), score_groups(scores))]
    return as_markdown([block for block in blocks if not isinstance(block, Picture)]).strip()


def verdict_table() -> str:
    verdicts: dict[str, Verdict] = {}
    for one in (one for study in PAPERS for one in judge(scores_of(study))):
        if one.claim.name not in verdicts or verdicts[one.claim.name].outcome == NOT_RUN:
            verdicts[one.claim.name] = one
    rows = [[name, one.claim.says, *outcome_of(one)] for name, one in verdicts.items()]
    return table(["claim", "says", "verdict", "would take"], rows)


def outcome_of(verdict: Verdict) -> tuple[str, str]:
    """Return the verdict, and what an open one would take. A follow-up replaces the first test."""
    if verdict.claim.name not in FOLLOW_UPS:
        return verdict.outcome, describe_remedy(verdict) if verdict.outcome == INCONCLUSIVE else ""
    later = FOLLOW_UPS[verdict.claim.name]
    second = next(one for one in judge(scores_of(later.study)) if one.claim.name == later.claim)
    label = later.label.format(outcome=second.outcome)
    if second.outcome in later.decides:
        return f"{second.outcome} ({label})", ""
    return f"{INCONCLUSIVE} ({label})", later.lacks or describe_remedy(second)


def gain_table(study: str) -> str:
    """Return a study's table of gains without its encoder and seeds, and any warning about it."""
    blocks = list(gain_section(scores_of(study), FREE_READOUT))
    [gains] = (block for block in blocks if isinstance(block, Table))
    header, *rows = ([source, *parts] for _, source, _, *parts in (gains.header, *gains.rows))
    warnings = [block for block in blocks if isinstance(block, Paragraph) and block.is_warning]
    return document(table(header, rows), as_markdown(warnings)).strip()


def groups_of(study: str, target: str) -> list[ScoreGroup]:
    return [group for group in score_groups(scores_of(study)) if group.target == target]


def target_figures(study: str, target: str, group: int = 0) -> TargetFigures:
    """Return the figures of one group of a target's arms, with no title over its panels."""
    untitled = replace(groups_of(study, target)[group], sources=[])
    return TargetFigures(scores_of(study), [untitled])


def figures() -> dict[str, Figure]:
    """Return the manual's figures, by the names of their files."""
    gains = list(split_gains(scores_of("gains"), FREE_READOUT))
    headline = [gain for gain in gains if gain.arm.source in HEADLINE]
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
        "nilm": next(learning_curves(nilm, of_bert)),
    }
    return {name: picture.figure for name, picture in pictures.items()} | {
        "easy_transfer": against_transfer(easy, comparable_sources(easy, "source", "ptb"), "ptb"),
        "gains": gain_figure(gains, PlotStyle()),
        "headline": gain_figure(headline, PlotStyle()),
    }


def card(study: str, source: str) -> tuple[str, str]:
    """Return the name and the text of the card for the source's first encoder."""
    scores = scores_of(study)
    cells = [cell for cell in scores.plan.cells if cell.seed == scores.plan.seeds[0]]
    results = {run: record["results"] for run, record in scores.records.items()}
    made = next(results[str(scores.plan.needs[c.run])] for c in cells if c.arm.source == source)
    name = "{source[name]}-{body[encoder]}-{settings[objective]}".format(**made)
    text = render_model_card(made, "reproduced", [results[cell.run] for cell in cells])
    return f"{name}-{scores.plan.preset}", text


def cards() -> dict[str, str]:
    by_name = dict(card(*pair) for pair in CARDED.items())
    index = document(
        "# Model cards",
        "`python results/render.py` renders these from the studies behind "
        "[the results](../docs/results.md), as `tilt-hf push` would. Their scores are one seed's.",
        "The weights are not in git. The command under each card's Reproduce rebuilds them into "
        "the folder `reproduced`: in about a minute at `tiny`, and ten or more at `frugal`.",
        "\n".join(f"- [{name}]({name}.md)" for name in sorted(by_name)),
    )
    return {"README": index} | by_name


def filled(page: Path, make: Callable[[str], str]) -> str:
    return MARKED.sub(lambda at: f"{at[1]}{make(at[2])}\n{at[3]}", page.read_text("utf-8"))


def texts() -> dict[Path, str]:
    tables = {"verdicts": verdict_table(), "gains_small": gain_table("gains_small")}
    return (
        {PAGE: filled(PAGE, tables.__getitem__)}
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
