"""The figures of `tilt-hf inspect`."""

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
_LABELLED = 40  # tokens, up to which a map names them


class AttentionExample(NamedTuple):
    """The head that follows a pattern best, and its attention on one row."""

    pattern: str
    layer: int
    head: int
    share: float
    weights: NDArray[np.float64]
    tokens: list[str]


@figure_style()
def draw_heads(frame: pd.DataFrame, whole: dict[str, float], folder: Path) -> None:
    shares = {title: frame[name] for name, title in _PATTERNS.items() if name in frame}
    costs = {"rise in loss without it": frame["loss_without"] - whole["loss"]}
    if "copy_gain" in whole:
        costs["fall in copy gain without it"] = whole["copy_gain"] - frame["copy_gain_without"]
    layers = frame["layer"].max() + 1
    figure = Figure(figsize=(9.5, 2 * min(4.5, 1.7 + 0.13 * layers)))
    grid = figure.subplots(2, 3)
    for row, panels in zip(grid, (shares, costs), strict=True):
        for axes, (title, values) in zip(row, panels.items(), strict=False):
            reach = max(float(values.abs().max()), 0.01)
            scale = (
                {"cmap": "Blues", "vmin": 0, "vmax": 1}
                if panels is shares
                else {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach}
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
    figure = Figure(figsize=(4 * len(examples) + 0.6, 4.2))
    for axes, one in zip(
        figure.subplots(1, len(examples), squeeze=False)[0], examples, strict=True
    ):
        image = axes.imshow(one.weights, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="attends to", ylabel="from position")
        axes.set_title(f"{_PATTERNS[one.pattern]}: head {one.layer}.{one.head}, {one.share:.0%}")
        if len(one.tokens) <= _LABELLED:
            names = ["start", *one.tokens[1:]]
            axes.set_xticks(range(len(names)), names, rotation=90, size=6)
            axes.set_yticks(range(len(names)), names, size=6)
    figure.colorbar(image, label="attention", shrink=0.8)
    for suffix in ("png", "pdf"):
        save_figure(figure, folder / f"attention.{suffix}")
