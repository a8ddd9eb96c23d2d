"""This module draws dot plots of mean scores with their confidence intervals."""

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
    clip_to_range,
    mean_and_interval,
    text_width,
    wrap_text,
)
from tilt_hf.study.report.wording import describe_missing_runs, format_number

_WIDTH = 6.4  # the default width of the figure. All four sizes here are in inches
_LINE = 0.15  # the height of one dot's line
_GAP = 0.09  # between rows
_AXIS = 0.5  # below a panel, for its ticks and its label
_SEED_STYLE: Json = {"marker": "|", "linestyle": "", "markersize": 7, "markeredgewidth": 0.7}
_PAPER_STYLE: Json = {"marker": "x", "linestyle": "", "color": "black", "markersize": 5}


@dataclass(frozen=True)
class DotRow:
    """One labelled row of a dot plot: its scores, the chance level, and any scores from papers."""

    label: str
    samples: dict[Arm, Sample]
    chance: float | None = None
    papers: dict[Arm, float] = field(default_factory=dict)


@dataclass(frozen=True)
class DotPanel:
    """The rows of a dot plot that share a horizontal axis."""

    metric: Metric
    axis_label: str
    rows: list[DotRow]
    # With bars, a bar runs from zero to each dot, and a percentage axis runs from 0 to 100.
    has_bars: bool = False


def dot_figure(scores: Scores, panels: list[DotPanel]) -> Figure:
    """Draw a dot plot with its panels stacked vertically, and one colour for each encoder."""
    rows = [row for panel in panels for row in panel.rows]
    arms = [arm for row in rows for arm in row.samples]
    by_encoder = len({arm.encoder for arm in arms}) > 1
    styles = Styles(scores, by_encoder, ("encoder",) if by_encoder else ("source",))

    width = scores.plan.look.figure_width or _WIDTH
    labels = {row.label: wrap_text(row.label, 0.38 * width, SMALL) for row in rows}
    heights = [[_row_height(row, labels[row.label]) for row in panel.rows] for panel in panels]
    totals = list(map(sum, heights))
    label_width = max(text_width(label, SMALL) for label in labels.values())
    axis_labels = [wrap_text(panel.axis_label, width - label_width - 0.4, 9) for panel in panels]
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
        limits = (0, 100) if is_full_range else clip_to_range(axes.get_xlim(), panel.metric)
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
    if entries.keys() == labels.keys():  # the row labels already name the encoders
        entries = {}
    if any(_has_seeds(sample) for row in rows for sample in row.samples.values()):
        entries["individual seeds"] = _SEED_STYLE | {"color": "black"}
    if any(row.chance is not None for row in rows):
        entries["chance"] = CHANCE_STYLE
    if any(row.papers for row in rows):
        entries["published score"] = _PAPER_STYLE
    add_legend(figure, entries)
    return figure


def _row_height(row: DotRow, label: str) -> float:
    return _GAP + _LINE * max(len(row.samples), 1 + label.count("\n"))


def _has_seeds(sample: Sample) -> bool:
    return len(sample.units) > 1 and not sample.is_single


def _draw_row(
    axes: Axes, row: DotRow, top: float, height: float, panel: DotPanel, styles: Styles
) -> None:
    """Draw each condition in a dot plot's row on its own line, with its mean in the margin."""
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
            format_number(sample.mean, metric) + ("*" if describe_missing_runs(sample) else ""),
            (1, y),
            xycoords=axes.get_yaxis_transform(),
            xytext=(6, 0),
            textcoords="offset points",
            va="center",
            size=SMALL,
        )
