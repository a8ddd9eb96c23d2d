"""From the scores of the three arms to an answer in plain words, and their curves."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from tilt_hf.figures import COLOURS, figure_style, save_figure
from tilt_hf.storage import Json
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.statistics import Difference, confidence_half_width
from tilt_hf.study.plan import PUBLISHED
from tilt_hf.warmstart.budget import ENOUGH_STEPS

# The source and the encoder of each arm, in the study.
ARMS = {
    "warm start": (PUBLISHED, "warm"),
    "scratch": ("scratch", "scratch"),
    "scratch, same compute": ("scratch", "longer"),
}
MORE_TEXT = "more text"  # the target of the last arm
UNDECIDED = "Cannot tell in this time"
_NEGLIGIBLE = 0.0025  # of scratch's bits per byte
_LOOKS = ((COLOURS[0], "-"), ("#000000", "-"), ("#8C8C8C", "--"))
_COMPUTE = {
    "better": "It is ahead at the same total compute too, so it saves both text and compute.",
    "no better": "It saves text and no compute: scratch does as well at the same total compute.",
    "worse": "It saves text and no compute: scratch does better at the same total compute.",
    "unclear": "So it saves text. At the same total compute, the gap is within the noise.",
}
_CACHE = {
    "better": "it is still ahead.",
    "no better": "scratch does as well.",
    "worse": "scratch does better.",
    "unclear": "the gap is within the noise.",
}


def judge_warm_start(table: pd.DataFrame, steps: int) -> tuple[str, Json]:
    """Return the verdict and its figures, from the study's results and the steps of a run."""

    def column(arm: str, name: str) -> list[float]:
        own = (table["source"] == ARMS[arm][0]) & (table["encoder"] == ARMS[arm][1])
        return table[own][name].dropna().tolist()

    plain, cached = (
        {arm: column(arm, f"test_{name}") for arm in ARMS}
        for name in ("bits_per_byte", "cached_bits_per_byte")
    )
    lines = [f"  {'':22}  bits per byte    with a cache  copy gain  the warm start less this"]
    facts: Json = {}
    for arm, own in plain.items():
        gain = fmean(column(arm, "test_copy_gain"))
        facts[arm] = {"test_bits_per_byte": own, "with_cache": cached[arm], "copy_gain": gain}
        line = f"  {arm:22}  {fmean(own):.4f} ± {confidence_half_width(own) or 0:.4f}"
        line += f"  {fmean(cached[arm]):12.4f}  {gain:9.2f}"
        if arm != "warm start" and (gap := Difference.welch(plain["warm start"], own)):
            facts[arm]["difference"] = [gap.estimate, *gap.interval]
            line += "  {:+.4f} ({:+.4f} to {:+.4f})".format(*facts[arm]["difference"])
        lines.append(line)

    on_text, on_compute = (_standing(plain, arm) for arm in list(ARMS)[1:])
    saves = [name for name, own in (("text", on_text), ("compute", on_compute)) if own == "better"]
    if on_text == "better":
        answer = "Yes"
        said = "the warm start beats a tuned model from scratch on the same text. "
        said += _COMPUTE[on_compute]
        said += " On the same text with a counting cache on both, "
        said += _CACHE[_standing(cached, "scratch")]
    elif saves:
        answer = "Yes"
        said = (
            "the warm start saves compute. It is not shown to save text, since scratch at its "
            "best does about as well or better."
        )
    elif on_text == "unclear":
        answer = UNDECIDED
        said = "the gap to scratch is within the noise of the seeds. Give more --seeds."
    elif steps < ENOUGH_STEPS:
        answer = UNDECIDED
        said = (
            f"the warm start gains nothing in {steps:,} steps. But it starts behind, "
            f"and has needed about {ENOUGH_STEPS:,} to get ahead. Give more text."
        )
    else:
        answer = "No"
        said = "on this text the warm start saves neither text nor compute."
    said = f"{answer}: {said}"
    rate = float(table["test_seen_in_training_rate"].max())
    lines.append(f"Of the test text, {rate:.1%} was seen in training.")
    facts = {"answer": answer, "saves": saves, "arms": facts, "seen_in_training_rate": rate}
    return "\n".join([said, *lines]), facts


def _standing(scores: dict[str, list[float]], arm: str) -> str:
    """Of the warm start against `arm`, by the 95% interval of the gap."""
    gap = Difference.welch(scores["warm start"], scores[arm])
    low, high = gap.interval if gap else (-np.inf, np.inf)
    if high < 0 or low > 0:
        return "better" if high < 0 else "worse"
    return "no better" if low > -_NEGLIGIBLE * fmean(scores[arm]) else "unclear"


@figure_style()
def draw_curves(scores: Scores, path: Path, arms: Mapping[str, tuple[str, str]] = ARMS) -> None:
    """Each seed's validation loss by real tokens, all arms on one panel."""
    figure = Figure(figsize=(6.4, 3.8))
    axes = figure.subplots()
    for (name, names), (colour, line) in zip(arms.items(), _LOOKS, strict=False):
        cells = [
            c
            for c in scores.plan.cells
            if c.arm[:2] == names and scores.records.get(c.run, {}).get("curve")
        ]
        for number, cell in enumerate(cells):
            tokens, losses = zip(*scores.records[cell.run]["curve"], strict=True)
            label = name if number == 0 else None
            axes.plot(
                tokens,
                losses,
                line,
                color=colour,
                linewidth=1,
                marker=".",
                markersize=4,
                label=label,
            )
    axes.set(xlabel="real tokens trained on", ylabel="validation loss (nats a token)")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.grid(True, axis="y")
    axes.legend(title="one line for each seed", alignment="left")
    save_figure(figure, path)
