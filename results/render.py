"""`python results/render.py` rebuilds what the manual and model_cards/ take from these studies.

It reads each folder's `study.json` and `results.jsonl`, so it needs no data and no weights.
"""

import re
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from tilt_hf.figures import save, styled
from tilt_hf.hub.markdown import document, table
from tilt_hf.hub.model_card import render_model_card
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.verdicts import NOT_RUN, judge
from tilt_hf.study.file.claims import read_claims
from tilt_hf.study.file.design import Design
from tilt_hf.study.file.layers import documents
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.claim_section import scale, tally
from tilt_hf.study.report.plots import Plots, distinct
from tilt_hf.study.report.wording import source_name, summary

ROOT = Path(__file__).parent.parent
PAGE, FIGURES, CARDS = ROOT / "docs/results.md", ROOT / "docs/figures", ROOT / "model_cards"
PAPERS = ("tilt", "nilm", "nilm_sizes", "nilm_corpora")  # the studies with the papers' claims
# A table that this script owns stands between two such comments in the page.
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)


def scores_of(study: str) -> Scores:
    folder = StudyFolder(ROOT / "results" / study)
    return Scores(folder, folder.plan())


def verdict_rows(study: str) -> list[list[str]]:
    """A built-in study's claims, judged by the folder of its name here if there is one."""
    if (ROOT / "results" / study).is_dir():
        scores = scores_of(study)
        return [
            [one.claim.name, one.claim.says, NOT_RUN, "", ""]
            if one.outcome == NOT_RUN
            else [one.claim.name, one.claim.says, one.outcome, tally(one), scale(scores, one)]
            for one in judge(scores)
        ]
    preset, by_preset = documents(study, {})
    claims = read_claims(Design(by_preset[preset], preset, False))
    return [[claim.name, claim.says, NOT_RUN, "", ""] for claim in claims]


def score_table(scores: Scores, columns: dict[str, tuple[str, str]]) -> str:
    """A row for each source. `columns` gives each heading its encoder and its target."""

    def cell(arm: Arm) -> str:
        metric = scores.headline(arm.target)
        return summary(scores.sample(arm, metric), metric) if arm in scores.cells else ""

    rows = [
        [source_name(source), *(cell(Arm(source, *column)) for column in columns.values())]
        for source in distinct(arm.source for arm in scores.cells)
    ]
    return table(["source or control", *columns], rows)


def tables() -> dict[str, str]:
    verdicts = [row for study in PAPERS for row in verdict_rows(study)]
    targets = {"Penn Treebank": "ptb", "WikiText-2 sample": "wikitext", "Spanish novels": "spanish"}
    return {
        "verdicts": table(["claim", "says", "verdict", "its comparisons", "tested at"], verdicts),
        "tilt": score_table(
            scores_of("tilt"), {"Transformer": ("transformer", "ptb"), "LSTM": ("lstm", "ptb")}
        ),
        "frugal": score_table(scores_of("frugal"), {"test perplexity": ("transformer", "ptb")}),
        "language": score_table(
            scores_of("language_confirmation"),
            {heading: ("transformer", target) for heading, target in targets.items()},
        ),
    }


def figures() -> dict[str, Figure]:
    studies = {"ptb": "tilt", "frugal": "frugal", "markov_topics": "language_confirmation"}
    scores = {name: scores_of(study) for name, study in studies.items()}
    return {
        name: Plots(one).by_source(one.arms("ptb"), "perplexity") for name, one in scores.items()
    }


def encoders(scores: Scores) -> dict[str, tuple[dict[str, Any], list[dict[str, Any]]]]:
    """By name, the first seed's encoders on made-up languages, each with that seed's transfers."""
    cells = [cell for cell in scores.plan.cells if cell.seed == scores.plan.cells[0].seed]
    results = {run: record["results"] for run, record in scores.records.items()}
    transfers = [results[cell.run] for cell in cells if cell.run in results]
    found = {}
    for run in distinct(scores.plan.needs[cell.run] for cell in cells):
        if run in results and results[run]["source"]["kind"] == "language":
            name = "{source[name]}-{body[encoder]}-{settings[objective]}".format(**results[run])
            found[f"{name}-{scores.plan.preset}"] = results[run], transfers
    return found


def cards() -> dict[str, str]:
    studies = map(scores_of, ("language_confirmation", "tilt", "frugal"))
    found = {name: runs for scores in studies for name, runs in encoders(scores).items()}
    index = document(
        "# Model cards",
        "`python results/render.py` renders these from the studies behind "
        "[the results](../docs/results.md), as `tilt-hf push` would. There is a card for the first "
        "seed's encoder on each made-up language, so its scores are one seed's.",
        "The weights are not in git. The command under each card's Reproduce rebuilds them into "
        "the folder `reproduced`: in a minute at `tiny`, and in about ten at `frugal`.",
        "\n".join(f"- [{name}]({name}.md)" for name in sorted(found)),
    )
    return {"README": index} | {
        name: render_model_card(results, "reproduced", transfers)
        for name, (results, transfers) in found.items()
    }


def texts() -> dict[Path, str]:
    made = tables()
    page = MARKED.sub(lambda at: f"{at[1]}{made[at[2]]}\n{at[3]}", PAGE.read_text("utf-8"))
    return {PAGE: page} | {CARDS / f"{name}.md": card for name, card in cards().items()}


@styled()
def main() -> None:
    CARDS.mkdir(exist_ok=True)
    for path, text in texts().items():
        path.write_text(text, "utf-8")
    for name, figure in figures().items():
        save(figure, FIGURES / f"{name}.png")


if __name__ == "__main__":
    main()
