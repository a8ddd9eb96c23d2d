"""This script rebuilds the tables and the figure of docs/warm_start.md from stored studies.

Run it as `python results/warm_start/render.py`.
"""

import json
import re
from functools import cache
from pathlib import Path
from statistics import fmean

from tilt_hf.hub.markdown import table
from tilt_hf.storage import Json
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.statistics import Difference
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.wording import format_interval, format_number
from tilt_hf.warmstart.verdict import draw_curves

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs/warm_start.md"
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)
WARM = Arm("copying", "warm", "text")
SCRATCH = Arm("scratch", "scratch", "text")
LONGER = Arm("scratch", "longer", "more text")
METRICS = ("test_loss", "test_cached_loss")
# Each row has a model, the budget of its baseline, the study, and the baseline's arm in that study.
COMPARED = [
    ("Llama 4 × 256", "twice the compute", "twice", LONGER),
    ("Llama 4 × 256 †", "the same compute", "grown", LONGER),
    ("the same under AdamW †", "the same text", "adamw", SCRATCH),
    ("Llama 2 × 128 †", "the same text", "confirmation", SCRATCH),
    ("Llama 2 × 128 †", "the same compute", "confirmation", LONGER),
    ("Llama 6 × 384, on 1M tokens †", "the same text", "large", SCRATCH),
]
LIMITS = {
    "nothing": ("copying", "text"),
    "0.5M tokens": ("copying", "little_text"),
    "four passes over 0.5M": ("copying", "four_passes"),
    "8M tokens": ("copying", "much_text"),
    "shuffle-Dyck for the lessons": ("shuffle_dyck", "text"),
    "procedural_set for the lessons": ("procedural_set", "text"),
}


@cache
def scores_of(study: str) -> Scores:
    folder = StudyFolder(HERE / study)
    return Scores(folder, folder.plan())


def stored(name: str) -> list[Json]:
    return [json.loads(line) for line in (HERE / name).read_text("utf-8").splitlines()]


def values(study: str, arm: Arm, metric: str = "test_loss") -> list[float]:
    runs = [run["metrics"] for run in scores_of(study).results(arm)]
    return [metrics[metric] for metrics in runs if metric in metrics]


def gap(warm: list[float], scratch: list[float]) -> str:
    if not warm:
        return ""
    shown = format_number(fmean(warm) - fmean(scratch), "loss", "+")
    difference = Difference.welch(warm, scratch) if len(warm) > 1 else None
    return f"{shown} ({format_interval(difference.interval, 'loss')})" if difference else shown


def comparison(model: str, budget: str, losses: list[list[list[float]]]) -> list[object]:
    """Return a row of the main table. `losses` holds both arms' losses for each of `METRICS`."""
    plain, cached = losses
    means = [format_number(fmean(arm), "loss") for arm in plain]
    return [model, budget, len(plain[0]), *means, gap(*plain), gap(*cached)]


def arms() -> str:
    runs = stored("pythia.jsonl")
    pythia = [
        [[run[metric] for run in runs if run["arm"] == arm] for arm in ("warm", "scratch")]
        for metric in METRICS
    ]
    rows = [comparison("Pythia-14M, in a stock Trainer", "the same text", pythia)]
    across = [[values("twice", WARM, m), values("grown", LONGER, m)] for m in METRICS]
    rows.append(comparison("Llama 4 × 256", "the same compute", across))
    for model, budget, study, baseline in COMPARED:
        losses = [[values(study, arm, metric) for arm in (WARM, baseline)] for metric in METRICS]
        rows.append(comparison(model, budget, losses))
    header = ["model", "scratch gets", "seeds", "warm", "scratch", "gap", "with a cache on both"]
    return table(header, rows)


def limits() -> str:
    def row(source: str, target: str) -> str:
        pair = Arm(source, "llama", target), Arm("scratch", "llama_scratch", target)
        return gap(*(values("limits", arm) for arm in pair))

    return table(["what differs", "gap"], [[name, row(*arm)] for name, arm in LIMITS.items()])


def page() -> str:
    tables = {"arms": arms(), "limits": limits()}
    return MARKED.sub(
        lambda match: f"{match[1]}{tables[match[2]]}\n{match[3]}", PAGE.read_text("utf-8")
    )


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
    names = {"warm start": WARM[:2], "scratch, same compute": LONGER[:2]}
    draw_curves(scores_of("grown"), PAGE.parent / "figures/warm_start.png", names)
