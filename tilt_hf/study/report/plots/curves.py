"""This module draws mean curves with confidence bands, in a grid of panels."""

import math
from dataclasses import dataclass, field

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, NullLocator

from tilt_hf.config.tasks import Metric
from tilt_hf.storage import Json
from tilt_hf.study.analysis.groups import distinct
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.plots.layout import (
    CHANCE_STYLE,
    SMALL,
    Styles,
    add_legend,
    clip_to_range,
    mean_and_interval,
    set_title,
    wrap_text,
)

Curve = dict[float, Sample]  # the seeds' scores at each x value

_MAX_COLUMNS = 4
_MAX_MARKERS = 10  # per curve
_ABBREVIATED = 10_000  # ticks from this value up are abbreviated, as in 10k
_MARGIN = 0.6  # inches, for the labels of the vertical axis
_TRAINED_STYLE: Json = {"color": "#EEEEEE", "linewidth": 8, "solid_capstyle": "butt"}
_GOAL_STYLE: Json = {"color": "#AAAAAA", "linewidth": 1}


@dataclass(frozen=True)
class CurvePanel:
    """The curves of one panel of a figure, and the reference lines behind them.

    Attributes:
        levels: The experimental conditions that have a single score, which is drawn as a horizontal
            line.
        is_logarithmic: Whether the x axis has a logarithmic scale.
        chance: The chance level, as a fraction between 0 and 1.
        trained_range: The range of x values that occurred in training, which is shaded.
        goal: A score that the curves are meant to reach.
        top: The upper limit of the y axis, so that a high first point does not flatten the curves.
        has_early_stop: Whether a mean includes the last value of a run that had already stopped.
    """

    title: str
    x_label: str
    curves: dict[Arm, Curve]
    levels: dict[Arm, Sample] = field(default_factory=dict)
    is_logarithmic: bool = False
    chance: float | None = None
    trained_range: tuple[float, float] | None = None
    goal: float | None = None
    top: float | None = None
    has_early_stop: bool = False

    @property
    def arms(self) -> list[Arm]:
        return [*self.curves, *self.levels]

    @property
    def samples(self) -> list[Sample]:
        return [sample for curve in self.curves.values() for sample in curve.values()]


def split_by_encoder(styles: Styles, arms: list[Arm], title: str = "") -> dict[str, list[Arm]]:
    """Divide experimental conditions among a figure's panels, and return them by panel title.

    Each encoder gets a separate panel, unless the encoders are distinguished by colour.
    """
    encoders = distinct(arm.encoder for arm in arms)
    if styles.by_encoder or len(encoders) == 1:
        return {title: arms}
    label = styles.scores.plan.look.label
    return {
        ", ".join(filter(None, (title, label(encoder)))): [a for a in arms if a.encoder == encoder]
        for encoder in encoders
    }


def panel_grid(scores: Scores, titles: list[str], share_y: bool) -> tuple[Figure, list[Axes]]:
    """Make a figure with a panel for each title. Panels wrap onto new rows to fit its width."""
    count = len(titles)
    columns = math.ceil(count / math.ceil(count / _MAX_COLUMNS))
    if requested_width := scores.plan.look.figure_width:
        narrowest = 1.3 if count > 3 else 2.0
        columns = max(1, min(columns, int((requested_width - _MARGIN) / narrowest)))
    width = requested_width or _MARGIN + max(5.0, (3.4 if columns < 3 else 2.5) * columns)
    panel_width = (width - _MARGIN) / columns
    rows = math.ceil(count / columns)
    figure = Figure(
        figsize=(width, rows * min(3.2 if rows == 1 else 2.2, 0.8 + 0.62 * panel_width))
    )
    grid = list(figure.subplots(rows, columns, squeeze=False, sharey=share_y).flat)
    for axes in grid[count:]:
        axes.remove()
    for title, axes in zip(titles, grid, strict=False):
        set_title(axes, title, panel_width - 0.1, 9 if panel_width > 2 else SMALL)
        axes.tick_params(labelsize=SMALL)
    return figure, grid[:count]


def label_axes(figure: Figure, x_labels: list[str], y_label: str) -> None:
    """Label each panel's horizontal axis, and the vertical axis of each row's first panel."""
    width, height = figure.get_size_inches()
    for axes, x_label in zip(figure.axes, x_labels, strict=True):
        subplot = axes.get_subplotspec()
        assert subplot
        rows, columns = subplot.get_gridspec().get_geometry()
        axes.set_xlabel(wrap_text(x_label, (width - _MARGIN) / columns - 0.1, SMALL), size=SMALL)
        if subplot.is_first_col():
            axes.set_ylabel(wrap_text(y_label, height / rows - 0.4, SMALL), size=SMALL)


def curve_figure(
    styles: Styles, panels: list[CurvePanel], metric: Metric, y_label: str, share_y: bool = True
) -> Figure:
    """Draw a figure of curves, with bands and axes clipped to the metric's possible range."""
    figure, grid = panel_grid(styles.scores, [panel.title for panel in panels], share_y)
    for axes, panel in zip(grid, panels, strict=True):
        _draw_panel(axes, panel, metric, styles)
    _share_horizontal_axes(grid, panels)
    limits = [_vertical_limits(axes, panels, metric) for axes in grid]
    for axes, axis_limits in zip(grid, limits, strict=True):
        axes.set_ylim(axis_limits)
    label_axes(figure, [panel.x_label for panel in panels], y_label)

    entries = styles.legend_entries(arm for panel in panels for arm in panel.arms)
    entries |= {
        name: style | {"marker": ""}
        for panel in panels
        for name, style in styles.legend_entries(panel.levels).items()
    }
    if any(panel.chance is not None for panel in panels):
        entries["chance"] = CHANCE_STYLE
    if any(panel.trained_range for panel in panels):
        entries["range seen in training"] = _TRAINED_STYLE
    if any(panel.goal is not None for panel in panels):
        entries["goal"] = _GOAL_STYLE
    add_legend(figure, entries)
    return figure


def _share_horizontal_axes(grid: list[Axes], panels: list[CurvePanel]) -> None:
    """Give panels that differ only in their encoder the same horizontal limits."""
    kinds = [(panel.x_label, panel.arms[0].target, panel.arms[0].source) for panel in panels]
    for kind in set(kinds):
        alike = [axes for axes, other in zip(grid, kinds, strict=True) if other == kind]
        ends = [end for axes in alike for end in axes.get_xlim()]
        for axes in alike:
            axes.set_xlim(min(ends), max(ends))


def _vertical_limits(axes: Axes, panels: list[CurvePanel], metric: Metric) -> tuple[float, float]:
    low, high = axes.get_ylim()
    if tops := [panel.top for panel in panels if panel.top is not None]:
        lowest = min(other.dataLim.y0 for other in axes.figure.axes)
        margin = 0.05 * (max(tops) - lowest) or 0.01
        low = lowest - margin
        high = max(tops) + margin
    return clip_to_range((low, high), metric)


def _draw_panel(axes: Axes, panel: CurvePanel, metric: Metric, styles: Styles) -> None:
    for arm, curve in panel.curves.items():
        _draw_curve(axes, curve, metric, styles.of(arm), may_overhang=panel.top is None)
    for arm, sample in panel.levels.items():
        style = styles.of(arm, marker="")
        mean, low, high = mean_and_interval(sample, metric)
        axes.axhline(mean, **style)
        axes.axhspan(low, high, color=style["color"], alpha=0.1, linewidth=0)
    if panel.chance is not None:
        axes.axhline(metric.scale * panel.chance, **CHANCE_STYLE)
    if panel.goal is not None:
        axes.axhline(metric.scale * panel.goal, zorder=1, **_GOAL_STYLE)
    if panel.trained_range:
        axes.axvspan(*panel.trained_range, color=_TRAINED_STYLE["color"], linewidth=0, zorder=0)
    axes.grid(True, axis="y")

    x_values = sorted({x for curve in panel.curves.values() for x in curve})
    max_ticks = max(2, int(axes.bbox.width / axes.figure.dpi / 0.42))
    if panel.is_logarithmic:
        axes.set_xscale("log")
        axes.set_xticks(_spaced_apart(x_values, max_ticks))
        axes.xaxis.set_minor_locator(NullLocator())
    else:
        axes.xaxis.set_major_locator(
            MaxNLocator(min(max_ticks, 8), integer=True, steps=[1, 2, 5, 10])
        )
    has_many_digits = not panel.is_logarithmic and max(x_values, default=0) >= _ABBREVIATED
    axes.xaxis.set_major_formatter(lambda x, _: _tick_label(x, has_many_digits))


def _tick_label(x: float, is_abbreviated: bool) -> str:
    if is_abbreviated or x >= _ABBREVIATED:
        return str(EngFormatter(sep="")(float(f"{x:.3g}")))
    return f"{x:z,.0f}".replace("-", "\N{MINUS SIGN}")


def _draw_curve(axes: Axes, curve: Curve, metric: Metric, style: Json, may_overhang: bool) -> None:
    """Draw the mean curve of one experimental condition, and its confidence band.

    With `may_overhang`, a marker on the edge of the panel is drawn in full instead of being
    clipped.
    """
    x_values = sorted(curve)
    if not x_values:
        return
    means, lows, highs = np.transpose([mean_and_interval(curve[x], metric) for x in x_values])
    every = math.ceil(len(x_values) / _MAX_MARKERS)
    [line] = axes.plot(x_values, means, markevery=every, clip_on=not may_overhang, **style)
    line.set_in_layout(False)
    if len(x_values) > 1:
        axes.fill_between(x_values, lows, highs, color=style["color"], alpha=0.14, linewidth=0)
    else:
        axes.vlines(x_values, lows, highs, color=style["color"], alpha=0.3, linewidth=5)
    for x, mean in zip(x_values, means, strict=True):
        if curve[x].failed and curve[x].runs:
            axes.annotate("*", (x, mean), (2, 1), textcoords="offset points", size=11)


def _spaced_apart(x_values: list[float], max_ticks: int) -> list[float]:
    """Choose ticks for a logarithmic axis from the x values, far enough apart to be legible."""
    ticks = x_values[-1:]
    for x in reversed(x_values[:-1]):
        if math.log(ticks[-1] / x) >= math.log(x_values[-1] / x_values[0]) / max_ticks:
            ticks.append(x)
    return ticks[::-1]
