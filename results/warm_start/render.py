"""`python results/warm_start/render.py` rebuilds docs/warm_start.md's tables and figure."""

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
SCRATCH, LONGER = Arm("scratch", "scratch", "text"), Arm("scratch", "longer", "more text")
COMPARED = [  # the model, what scratch gets, the study and its scratch
    ("Llama 4 × 256", "the same compute", "grown", LONGER),
    ("the same under AdamW", "the same text", "adamw", SCRATCH),
    ("Llama 2 × 128", "the same text", "confirmation", SCRATCH),
    ("Llama 2 × 128", "the same compute", "confirmation", LONGER),
    ("Llama 6 × 384, on 1M tokens", "the same text", "large", SCRATCH),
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


def stored(name: str) -> Json:
    return json.loads((HERE / f"{name}.json").read_bytes())


def values(study: str, arm: Arm, metric: str = "test_loss") -> list[float]:
    runs = [run["metrics"] for run in scores_of(study).results(arm)]
    return [metrics[metric] for metrics in runs if metric in metrics]


def gap(warm: list[float], scratch: list[float]) -> str:
    if not warm:
        return ""
    shown, difference = format_number(fmean(warm) - fmean(scratch), "loss", "+"), None
    if len(warm) > 1:
        difference = Difference.welch(warm, scratch)
    return f"{shown} ({format_interval(difference.interval, 'loss')})" if difference else shown


def arms() -> str:
    rows = []
    for model, gets, study, other in COMPARED:
        plain, cached = (
            [values(study, arm, metric) for arm in (WARM, other)]
            for metric in ("test_loss", "test_cached_loss")
        )
        means = [format_number(fmean(own), "loss") for own in plain]
        rows.append([model, gets, len(plain[0]), *means, gap(*plain), gap(*cached)])
    warm, scratch = (stored(f"pythia_{arm}")["test_loss"] for arm in ("warm", "scratch"))
    both = [format_number(warm, "loss"), format_number(scratch, "loss"), gap([warm], [scratch]), ""]
    rows.append(["Pythia-14M, in a stock Trainer", "the same text", 1, *both])
    header = ["model", "scratch gets", "seeds", "warm", "scratch", "gap", "with a cache on both"]
    return table(header, rows)


def limits() -> str:
    def row(source: str, target: str) -> str:
        pair = Arm(source, "llama", target), Arm("scratch", "llama_scratch", target)
        return gap(*(values("limits", arm) for arm in pair))

    return table(["what differs", "gap"], [[name, row(*own)] for name, own in LIMITS.items()])


def page() -> str:
    made = {"arms": arms(), "limits": limits()}
    return MARKED.sub(lambda at: f"{at[1]}{made[at[2]]}\n{at[3]}", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
    names = {"warm start": WARM[:2], "scratch, same compute": LONGER[:2]}
    draw_curves(scores_of("grown"), PAGE.parent / "figures/warm_start.png", names)
