"""Says in plain words whether a warm start beat training from scratch, and plots the losses."""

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

# The names of each arm's source and encoder in the comparison study.
ARMS = {
    "warm start": (PUBLISHED, "warm"),
    "scratch": ("scratch", "scratch"),
    "scratch, same compute": ("scratch", "longer"),
}
MORE_TEXT = "more text"  # The target of the arm that trains from scratch with equal compute.
UNDECIDED = "Cannot tell in this time"
_NEGLIGIBLE = 0.0025  # A gain below this fraction of the from-scratch bits per byte counts as none.
_LINE_STYLES = ((COLOURS[0], "-"), ("#000000", "-"), ("#8C8C8C", "--"))
_COMPUTE = {
    "better": "It is also ahead at the same total compute, so it saves both text and compute.",
    "no better": (
        "It saves text but not compute: training from scratch does as well at the same total "
        "compute."
    ),
    "worse": (
        "It saves text but not compute: training from scratch does better at the same total "
        "compute."
    ),
    "unclear": (
        "So it saves text. At the same total compute, the difference is not statistically "
        "significant."
    ),
}
_CACHE = {
    "better": "the warm start is still ahead.",
    "no better": "training from scratch does as well.",
    "worse": "training from scratch does better.",
    "unclear": "the difference is not statistically significant.",
}


def judge_warm_start(table: pd.DataFrame, steps: int) -> tuple[str, Json]:
    """Return text that says whether the warm start beat training from scratch, and its numbers.

    `table` holds the scores of the warm-started and the from-scratch runs. `steps` is the number of
    training steps in a warm-started run.
    """

    def column(arm: str, name: str) -> list[float]:
        is_arm = (table["source"] == ARMS[arm][0]) & (table["encoder"] == ARMS[arm][1])
        return table[is_arm][name].dropna().tolist()

    plain, cached = (
        {arm: column(arm, f"test_{name}") for arm in ARMS}
        for name in ("bits_per_byte", "cached_bits_per_byte")
    )
    lines = [
        f"  {'':22}  bits per byte    with a cache  copy gain  warm start minus this arm (95% CI)"
    ]
    facts: Json = {}
    for arm, scores in plain.items():
        gain = fmean(column(arm, "test_copy_gain"))
        facts[arm] = {"test_bits_per_byte": scores, "with_cache": cached[arm], "copy_gain": gain}
        line = f"  {arm:22}  {fmean(scores):.4f} ± {confidence_half_width(scores) or 0:.4f}"
        line += f"  {fmean(cached[arm]):12.4f}  {gain:9.2f}"
        if arm != "warm start" and (gap := Difference.welch(plain["warm start"], scores)):
            facts[arm]["difference"] = [gap.estimate, *gap.interval]
            line += "  {:+.4f} ({:+.4f} to {:+.4f})".format(*facts[arm]["difference"])
        lines.append(line)

    on_text, on_compute = (_standing(plain, arm) for arm in list(ARMS)[1:])
    saves = [
        name
        for name, standing in (("text", on_text), ("compute", on_compute))
        if standing == "better"
    ]
    if on_text == "better":
        answer = "Yes"
        explanation = (
            "the warm start beats a tuned model that is trained from scratch on the same text. "
        )
        explanation += _COMPUTE[on_compute]
        explanation += (
            " When both are mixed with an n-gram cache of the context, on the same text, "
        )
        explanation += _CACHE[_standing(cached, "scratch")]
    elif saves:
        answer = "Yes"
        explanation = (
            "the warm start saves compute. It is not shown to save text, because the best model "
            "trained from scratch on the same text does about as well or better."
        )
    elif on_text == "unclear":
        answer = UNDECIDED
        explanation = (
            "the difference from training from scratch is within the variation between seeds. "
            "Pass a larger --seeds."
        )
    elif steps < ENOUGH_STEPS:
        answer = UNDECIDED
        explanation = (
            f"the warm start gains nothing in {steps:,} steps. However, it starts with a higher "
            f"loss, and has needed about {ENOUGH_STEPS:,} steps to get ahead in earlier "
            "experiments. Try again with more text."
        )
    else:
        answer = "No"
        explanation = "on this text the warm start saves neither text nor compute."
    explanation = f"{answer}: {explanation}"
    rate = float(table["test_seen_in_training_rate"].max())
    lines.append(f"{rate:.1%} of the test text also occurs in the training text.")
    facts = {"answer": answer, "saves": saves, "arms": facts, "seen_in_training_rate": rate}
    return "\n".join([explanation, *lines]), facts


def _standing(scores: dict[str, list[float]], arm: str) -> str:
    """Return whether the warm start is "better", "worse", "no better" or "unclear".

    It is compared with the baseline that `arm` names, such as "scratch". The answer comes from the
    95% confidence interval of the difference in bits per byte.
    """
    gap = Difference.welch(scores["warm start"], scores[arm])
    low, high = gap.interval if gap else (-np.inf, np.inf)
    if high < 0 or low > 0:
        return "better" if high < 0 else "worse"
    return "no better" if low > -_NEGLIGIBLE * fmean(scores[arm]) else "unclear"


@figure_style()
def draw_curves(scores: Scores, path: Path, arms: Mapping[str, tuple[str, str]] = ARMS) -> None:
    """Plot each run's validation loss against the number of real-text tokens it has trained on."""
    figure = Figure(figsize=(6.4, 3.8))
    axes = figure.subplots()
    for (name, names), (colour, line) in zip(arms.items(), _LINE_STYLES, strict=False):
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
