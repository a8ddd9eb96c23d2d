"""`python results/warm_start/render.py` rebuilds docs/warm_start.md's tables and figure."""

import re
from pathlib import Path

from tilt_hf.hub.markdown import table
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.verdicts import judge
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.wording import interval, number, summary
from tilt_hf.study.warm_start.verdict import ARMS, draw_curves

HERE = Path(__file__).parent
PAGE = HERE.parents[1] / "docs/warm_start.md"
MARKED = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.S)
NAMES = [*list(ARMS)[:3], "scratch, 3M tokens"]


def finished(study: str) -> Scores:
    """Of the seeds that have all their runs."""
    folder = StudyFolder(HERE / study)
    scores = Scores(folder, folder.plan())
    unfinished = {cell.seed for cell in scores.plan.cells if scores.states[cell.run] != "done"}
    return scores.of_seeds(set(scores.plan.seeds) - unfinished)


def arms() -> str:
    scores, rows = finished("confirmation"), []
    for name, (source, encoder) in zip(NAMES, ARMS.values(), strict=True):
        text = "more text" if encoder == "longer" else "text"
        columns = [(text, "loss"), (text, "bits_per_byte"), ("retrieval", "copy_gain")]
        columns += [("retrieval", "repeat_loss"), ("zorro", "accuracy")]
        samples = [
            (scores.sample(Arm(source, encoder, t), metric), metric) for t, metric in columns
        ]
        rows.append(
            [
                name,
                len(samples[0][0].units),
                *(summary(*one) if one[0].runs else "" for one in samples),
            ]
        )
    header = ["arm", "seeds", "loss", "bits per byte", "copy gain", "repeat loss (%)", "Zorro (%)"]
    return table(header, rows)


def claims() -> str:
    rows = []
    for verdict in judge(finished("confirmation")):
        gap = verdict.evidence[0].difference
        shown = (
            f"{number(gap.estimate, 'loss', '+')} ({interval(gap.interval, 'loss')})" if gap else ""
        )
        rows.append([verdict.claim.says, shown, verdict.outcome])
    return table(["claim", "gap in loss, with its 95% interval", "verdict"], rows)


def page() -> str:
    made = {"arms": arms(), "claims": claims()}
    return MARKED.sub(lambda at: f"{at[1]}{made[at[2]]}\n{at[3]}", PAGE.read_text("utf-8"))


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
    draw_curves(finished("confirmation"), PAGE.parent / "figures/warm_start.png", NAMES)
