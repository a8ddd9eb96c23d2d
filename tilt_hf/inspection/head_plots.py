"""This module draws the figures that `tilt-hf inspect` saves."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from tilt_hf.figures import figure_style, save_figure

_PATTERNS = {
    "previous_token": "previous token",
    "partner": "bracket's partner",
    "induction": "induction",
}
_MAX_LABELLED_TOKENS = 40  # A longer attention map is labelled with positions instead of tokens.


class AttentionExample(NamedTuple):
    """One attention head's weights on one input, for a figure.

    The head is the one that best follows a pattern, such as attending to the previous token.
    """

    pattern: str
    layer: int
    head: int
    share: float
    weights: NDArray[np.float64]
    tokens: list[str]


@figure_style()
def draw_heads(frame: pd.DataFrame, baseline: dict[str, float], folder: Path) -> None:
    """Save heat maps of what each attention head attends to, and of the effect of removing it.

    The maps show how closely a head follows each pattern, such as attending to the previous token.
    `baseline` holds the scores of the model with no head removed.
    """
    shares = {title: frame[name] for name, title in _PATTERNS.items() if name in frame}
    costs = {"loss increase when removed": frame["loss_without"] - baseline["loss"]}
    if "copy_gain" in baseline:
        costs["copy gain lost when removed"] = baseline["copy_gain"] - frame["copy_gain_without"]
    layers = frame["layer"].max() + 1
    figure = Figure(figsize=(9.5, 2 * min(4.5, 1.7 + 0.13 * layers)))
    grid = figure.subplots(2, 3)
    for row, panels in zip(grid, (shares, costs), strict=True):
        for axes, (title, values) in zip(row, panels.items(), strict=False):
            limit = max(float(values.abs().max()), 0.01)
            scale = (
                {"cmap": "Blues", "vmin": 0, "vmax": 1}
                if panels is shares
                else {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
            )
            image = axes.imshow(
                np.reshape(values, (layers, -1)), aspect="auto", origin="lower", **scale
            )
            axes.set(title=title, xlabel="head", ylabel="layer")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            figure.colorbar(image, label="share of attention" if panels is shares else "nats")
        for axes in row[len(panels) :]:
            axes.remove()
    for suffix in ("png", "pdf"):
        save_figure(figure, folder / f"heads.{suffix}")


@figure_style()
def draw_maps(examples: list[AttentionExample], folder: Path) -> None:
    """Save a figure of attention maps, with one head for each pattern in `examples`.

    A pattern is a rule such as attending to the previous token, and its head follows it best.
    """
    figure = Figure(figsize=(4 * len(examples) + 0.6, 4.2))
    for axes, example in zip(
        figure.subplots(1, len(examples), squeeze=False)[0], examples, strict=True
    ):
        image = axes.imshow(example.weights, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="attends to", ylabel="from position")
        head = f"{example.layer}.{example.head}"
        axes.set_title(f"{_PATTERNS[example.pattern]}: head {head}, {example.share:.0%}")
        if len(example.tokens) <= _MAX_LABELLED_TOKENS:
            names = ["start", *example.tokens[1:]]
            axes.set_xticks(range(len(names)), names, rotation=90, size=6)
            axes.set_yticks(range(len(names)), names, size=6)
    figure.colorbar(image, label="attention", shrink=0.8)
    for suffix in ("png", "pdf"):
        save_figure(figure, folder / f"attention.{suffix}")
