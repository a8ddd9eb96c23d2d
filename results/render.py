"""`python results/render.py` rebuilds what the manual and model_cards/ take from these studies.

It reads each folder's `study.json` and `results.jsonl`, so it needs no data and no weights.
"""

import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from tilt_hf.figures import save, styled
from tilt_hf.hub.markdown import document, table
from tilt_hf.hub.model_card import render_model_card
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.verdicts import NOT_RUN, judge
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.plan import PUBLISHED, Arm
from tilt_hf.study.report.claim_section import scale, tally
from tilt_hf.study.report.plots import Plots, distinct
from tilt_hf.study.report.target_section import TargetReport
from tilt_hf.study.report.wording import interval, p_value, source_name, summary

ROOT = Path(__file__).parent.parent
PAGE, FIGURES, CARDS = ROOT / "docs/results.md", ROOT / "docs/figures", ROOT / "model_cards"
# The studies with the papers' claims. Of two that share a claim, the first to test it decides.
PAPERS = ("tilt", "nilm", "nilm_long", "nilm_sizes", "nilm_corpora")
SIX = "six_tasks"  # NILM's average of palindrome, anagram, isogram, tautonym, mean and median
NEAR = (-2, -1, 0, 1, 2)  # the offsets of T10
AROUND, BEFORE = (-6, -3, -2, -1, 1, 2, 3, 6), (-9, -4, -3, -2, -1)  # those of T9
CROSSED = {
    "NILM, frozen": "nilm_frozen",
    "NILM, tuned": "nilm_tuned",
    "English, frozen": "ptb_frozen",
    "English, tuned": "ptb_tuned",
}
RECIPES = {
    "2 epochs at 1.5e-2": "rate_1.5e-2",
    "2 at 5e-3": "rate_5e-3",
    "4 at 5e-3": "longer",
    "4 at 5e-3, decay 0.1": "longer_with_decay",
}
# A table that this script owns stands between two such comments in the page.
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)


@cache
def scores_of(study: str) -> Scores:
    folder = StudyFolder(ROOT / "results" / study)
    return Scores(folder, folder.plan())


def verdict_rows(study: str) -> list[list[str]]:
    scores = scores_of(study)
    return [
        [one.claim.name, one.claim.says, NOT_RUN, "", ""]
        if one.outcome == NOT_RUN
        else [one.claim.name, one.claim.says, one.outcome, tally(one), scale(scores, one)]
        for one in judge(scores)
    ]


def verdict_table() -> str:
    rows: dict[str, list[str]] = {}
    for row in (row for study in PAPERS for row in verdict_rows(study)):
        if row[0] not in rows or NOT_RUN in rows[row[0]]:
            rows[row[0]] = row
    return table(["claim", "says", "verdict", "its comparisons", "tested at"], list(rows.values()))


class Column(NamedTuple):
    target: str
    encoder: str = "transformer"
    metric: str = ""  # by default, the target's headline
    offsets: tuple[int, ...] = ()
    size: int | None = None

    def cell(self, scores: Scores, source: str) -> str:
        """The source's mean and interval, if the study has such an arm."""
        arm = Arm(source, self.encoder, self.target)
        if arm not in scores.arms(self.target):
            return ""
        metric = self.metric or scores.headline(self.target)
        return summary(scores.sample(arm._replace(size=self.size), metric, self.offsets), metric)


def score_table(study: str, columns: dict[str, Column]) -> str:
    """A row for each source that has a score."""
    scores = scores_of(study)
    targets = distinct(column.target for column in columns.values())
    scored = {arm.source for one in targets for arm in scores.arms(one) if scores.results(arm)}
    rows = [
        [source_name(source), *(column.cell(scores, source) for column in columns.values())]
        for source in distinct(arm.source for arm in scores.cells)
        if source in scored
    ]
    return table(["source or control", *columns], rows)


def bert_pair(scores: Scores, target: str, size: int | None, metric: str) -> list[str]:
    column = Column(target, "bert", metric, size=size)
    return [column.cell(scores, source) for source in (PUBLISHED, "scratch")]


def nilm_table(scores: Scores) -> str:
    """Each of N1's comparisons, beside its task's accuracies at the largest size."""
    [verdict] = [one for one in judge(scores) if one.claim.name == "N1"]
    rows = []
    for evidence in verdict.evidence:
        task = evidence.comparison.first.target
        largest = bert_pair(scores, task, scores.plan.targets[task].sizes[-1], "accuracy")
        gain = evidence.difference and interval(evidence.difference.interval, "area")
        areas = bert_pair(scores, task, None, "area")
        rows.append([task, *largest, *areas, gain or "", p_value(evidence.p_holm)])
    sides = ["pretrained", "scratch", "area, pretrained", "area, scratch"]
    return table(["task", *sides, "gain in area", "Holm p"], rows)


def hard_table(scores: Scores) -> str:
    """Accuracy on each hard task's test split, and on its longer inputs."""
    rows = [
        [
            name,
            *bert_pair(scores, name, target.sizes[-1], "accuracy"),
            *bert_pair(scores, name, target.sizes[-1], "long_accuracy"),
        ]
        for name, target in scores.plan.targets.items()
        if name.endswith("_hard")
    ]
    return table(["task", "pretrained", "scratch", "longer, pretrained", "longer, scratch"], rows)


def long_table(scores: Scores) -> str:
    """Accuracy on each task that the study selects, at the largest training size."""
    rows = [
        [name, *bert_pair(scores, name, target.sizes[-1], "accuracy")]
        for name, target in scores.plan.targets.items()
        if scores.arms(name)
    ]
    return table(["task", "pretrained", "scratch"], rows)


def six_task_table(study: str, arms: dict[str, tuple[str, str]]) -> str:
    """A row for each of the six tasks and their mean, and a column for each source and encoder."""
    scores = scores_of(study)
    rows = [
        [task, *(Column(task, encoder).cell(scores, source) for source, encoder in arms.values())]
        for task in (*scores.plan.targets[SIX].members, SIX)
    ]
    return table(["task", *arms], rows)


def tokens_table(scores: Scores) -> str:
    *_, tokens = TargetReport(scores, "text").blocks()
    return table(tokens.header[1:], [row[1:] for row in tokens.rows])


def tables() -> dict[str, str]:
    targets = {"Penn Treebank": "ptb", "WikiText-2 sample": "wikitext", "Spanish novels": "spanish"}
    six_tasks = (*scores_of("nilm_corpora").plan.targets[SIX].members, SIX)
    return {
        "verdicts": verdict_table(),
        "tilt": score_table("tilt", {"Transformer": Column("ptb"), "LSTM": Column("ptb", "lstm")}),
        "small": score_table("tilt_small", {"test perplexity": Column("ptb")}),
        "structure": score_table(
            "tilt",
            {
                "parsing, LAS": Column("parsing"),
                "probe, -2 to 2": Column("masked_probe", offsets=NEAR),
                "probe, all but 0": Column("masked_probe", offsets=AROUND),
            },
        ),
        "causal": score_table(
            "tilt",
            {
                "Transformer": Column("causal_probe", offsets=BEFORE),
                "LSTM": Column("causal_probe", "lstm", offsets=BEFORE),
            },
        ),
        "frugal": score_table("frugal", {"test perplexity": Column("ptb")}),
        "recipe": score_table("frugal_search", {h: Column(name) for h, name in RECIPES.items()}),
        "search": score_table("language_search", {"one seed": Column("ptb")}),
        "shortlist": score_table("language_shortlist", {"two more seeds": Column("ptb")}),
        "tokens": tokens_table(scores_of("tokens_saved")),
        "warm": score_table("tokens_saved", {"test perplexity": Column("text", "decoder")}),
        "nilm": nilm_table(scores_of("nilm")),
        "elmo": six_task_table(
            "nilm",
            {
                "BERT": (PUBLISHED, "bert"),
                "BERT, scratch": ("scratch", "bert"),
                "ELMo": ("english", "elmo"),
                "ELMo, scratch": ("scratch", "elmo"),
            },
        ),
        "sizes": six_task_table(
            "nilm_sizes",
            {
                "2 × 128, pretrained": (PUBLISHED, "pretrained"),
                "2 × 128, scratch": ("scratch", "pretrained"),
                "4 × 256, scratch": ("scratch", "mini"),
            },
        ),
        "long": long_table(scores_of("nilm_long")),
        "hard": hard_table(scores_of("nilm")),
        "corpora": score_table("nilm_corpora", {one: Column(one, "bert") for one in six_tasks}),
        "crossed": score_table(
            "crossed", {heading: Column(name) for heading, name in CROSSED.items()}
        ),
        "language": score_table(
            "language_confirmation", {heading: Column(name) for heading, name in targets.items()}
        ),
    }


def figures() -> dict[str, Figure]:
    studies = {
        "ptb": "tilt",
        "small": "tilt_small",
        "frugal": "frugal",
        "markov_topics": "language_confirmation",
    }
    scores = {name: scores_of(study) for name, study in studies.items()}
    tilt, nilm, corpora, crossed = map(scores_of, ("tilt", "nilm", "nilm_corpora", "crossed"))
    curves = [
        arm
        for name, target in nilm.plan.targets.items()
        for arm in nilm.arms(name)
        if len(target.sizes) > 1 and arm.encoder == "bert"
    ]
    [size] = corpora.plan.targets[SIX].sizes
    by_text = [arm._replace(size=size) for arm in corpora.arms(SIX)]
    return {
        "probe": Plots(tilt).by_offset(tilt.arms("masked_probe")),
        "nilm": Plots(nilm).learning_curves(curves),
        "corpora": Plots(corpora).by_source(by_text, "accuracy"),
        "crossed": Plots(crossed).heat_map(
            [arm for name in CROSSED.values() for arm in crossed.arms(name)]
        ),
    } | {name: Plots(one).by_source(one.arms("ptb"), "perplexity") for name, one in scores.items()}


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
    studies = map(scores_of, ("language_confirmation", "tilt", "tilt_small", "frugal"))
    found = {name: runs for scores in studies for name, runs in encoders(scores).items()}
    index = document(
        "# Model cards",
        "`python results/render.py` renders these from the studies behind "
        "[the results](../docs/results.md), as `tilt-hf push` would. There is a card for the first "
        "seed's encoder on each made-up language, so its scores are one seed's.",
        "The weights are not in git. The command under each card's Reproduce rebuilds them into "
        "the folder `reproduced`: in about a minute at `tiny`, five at `small`, and ten or more at "
        "`frugal`.",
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
