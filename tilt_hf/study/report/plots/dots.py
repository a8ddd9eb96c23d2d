"""Draws scores as dots with their confidence intervals, with all encoders on one axis."""

from dataclasses import dataclass, field

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from tilt_hf.config.tasks import Metric
from tilt_hf.storage import Json
from tilt_hf.study.analysis.costs import SPEED
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.plots.layout import (
    CHANCE_STYLE,
    SMALL,
    Styles,
    add_legend,
    clipped,
    mean_and_interval,
    text_width,
    wrapped,
)
from tilt_hf.study.report.wording import format_number, missing_runs

_WIDTH = 6.4  # inches, as are the next three
_LINE = 0.15  # the height of one dot's line
_GAP = 0.09  # between rows
_AXIS = 0.5  # below a panel, for its ticks and its label
_SEED_STYLE: Json = {"marker": "|", "linestyle": "", "markersize": 7, "markeredgewidth": 0.7}
_PAPER_STYLE: Json = {"marker": "x", "linestyle": "", "color": "black", "markersize": 5}


@dataclass(frozen=True)
class DotRow:
    """Holds the arms that share a label, and what to mark beside them."""

    label: str
    samples: dict[Arm, Sample]
    chance: float | None = None
    papers: dict[Arm, float] = field(default_factory=dict)


@dataclass(frozen=True)
class DotPanel:
    """Holds the rows that share an axis."""

    metric: Metric
    axis_label: str
    rows: list[DotRow]
    has_bars: bool = False  # whether each dot ends a bar from zero. A share then runs to 100%


def dot_figure(scores: Scores, panels: list[DotPanel]) -> Figure:
    """Draw the panels one above another. With several encoders, each has a colour of its own."""
    rows = [row for panel in panels for row in panel.rows]
    arms = [arm for row in rows for arm in row.samples]
    by_encoder = len({arm.encoder for arm in arms}) > 1
    styles = Styles(scores, by_encoder, ("encoder",) if by_encoder else ("source",))

    width = scores.plan.look.figure_width or _WIDTH
    labels = {row.label: wrapped(row.label, 0.38 * width, SMALL) for row in rows}
    heights = [[_row_height(row, labels[row.label]) for row in panel.rows] for panel in panels]
    totals = list(map(sum, heights))
    label_width = max(text_width(label, SMALL) for label in labels.values())
    axis_labels = [wrapped(one.axis_label, width - label_width - 0.4, 9) for one in panels]
    below = sum(_AXIS + _LINE * label.count("\n") for label in axis_labels)

    figure = Figure(figsize=(width, sum(totals) + below + 0.1))
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=totals)[:, 0]
    for axes, panel, row_heights, axis_label in zip(
        grid, panels, heights, axis_labels, strict=True
    ):
        top = 0.0
        centres = []
        for index, (row, height) in enumerate(zip(panel.rows, row_heights, strict=True)):
            if by_encoder and index % 2:
                axes.axhspan(top, top + height, color="#F4F4F4", linewidth=0, zorder=0)
            _draw_row(axes, row, top, height, panel, styles)
            centres.append(top + height / 2)
            top += height
        axes.set_yticks(centres, [labels[row.label] for row in panel.rows], size=SMALL)
        axes.tick_params("y", length=0, pad=5)
        is_full_range = panel.has_bars and panel.metric.is_share
        limits = (0, 100) if is_full_range else clipped(axes.get_xlim(), panel.metric)
        axes.set(xlim=limits, ylim=(top, 0), xlabel=axis_label)
        ticks = max(2, min(6, int((width - label_width - 0.7) / 0.55)))
        axes.xaxis.set_major_locator(MaxNLocator(ticks, steps=[1, 2, 2.5, 5, 10]))
        if panel.metric is SPEED:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        else:
            axes.ticklabel_format(axis="x", useOffset=False)
        axes.tick_params("x", labelsize=SMALL)
        axes.grid(axis="x")

    entries = styles.legend_entries(arms) if by_encoder else {}
    if entries.keys() == labels.keys():  # the rows are the encoders
        entries = {}
    if any(_has_seeds(sample) for row in rows for sample in row.samples.values()):
        entries["individual seeds"] = _SEED_STYLE | {"color": "black"}
    if any(row.chance is not None for row in rows):
        entries["chance"] = CHANCE_STYLE
    if any(row.papers for row in rows):
        entries["the paper, at its own size"] = _PAPER_STYLE
    add_legend(figure, entries)
    return figure


def _row_height(row: DotRow, label: str) -> float:
    return _GAP + _LINE * max(len(row.samples), 1 + label.count("\n"))


def _has_seeds(sample: Sample) -> bool:
    return len(sample.units) > 1 and not sample.is_single


def _draw_row(
    axes: Axes, row: DotRow, top: float, height: float, panel: DotPanel, styles: Styles
) -> None:
    """Draw each arm on a line of its own, with its mean written in the right margin."""
    metric = panel.metric
    if row.chance is not None:
        axes.plot([metric.scale * row.chance] * 2, [top, top + height], **CHANCE_STYLE)
    first = top + (height - _LINE * (len(row.samples) - 1)) / 2
    for index, (arm, sample) in enumerate(row.samples.items()):
        y = first + index * _LINE
        style = styles.of(arm, linestyle="", markersize=5)
        if sample.runs:
            mean, low, high = mean_and_interval(sample, metric)
            if panel.has_bars:
                axes.barh(y, mean, 0.8 * _LINE, color=style["color"], alpha=0.3)
            axes.plot([low, high], [y, y], color=style["color"], linewidth=style["linewidth"])
            axes.plot(mean, y, clip_on=False, zorder=3, **style)
        if _has_seeds(sample):
            seeds = [metric.scale * score for score in sample.units.values()]
            axes.plot(seeds, [y] * len(seeds), color=style["color"], **_SEED_STYLE)
        if arm in row.papers:
            axes.plot(metric.scale * row.papers[arm], y, **_PAPER_STYLE)
        axes.annotate(
            format_number(sample.mean, metric) + ("*" if missing_runs(sample) else ""),
            (1, y),
            xycoords=axes.get_yaxis_transform(),
            xytext=(6, 0),
            textcoords="offset points",
            va="center",
            size=SMALL,
        )
