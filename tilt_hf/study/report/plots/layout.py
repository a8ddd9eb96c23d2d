"""This module has what a report's figures share: line styles, legends, axis limits and wrapping."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path

from tilt_hf.config.tasks import BITS_PER_BYTE, Metric
from tilt_hf.figures import COLOURS
from tilt_hf.storage import Json
from tilt_hf.study.analysis.costs import SPEED
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.wording import arm_name

SMALL = 8  # the font size of legends and of numbers inside a figure, in points
CHANCE_STYLE: Json = {"color": "#777777", "linestyle": ":", "linewidth": 1.1}
_MARKERS = "osD^vP<X>p*h"
_LEGEND_KEY = 0.5  # the width in inches of a legend entry, excluding its text


@dataclass(frozen=True)
class Styles:
    """The colour, marker and line style of each experimental condition in a study's figures.

    A pretraining source or an encoder keeps the same colour in all of the figures.

    Attributes:
        by_encoder: Whether colours stand for encoders. Otherwise they stand for sources.
        fields: The fields of a condition, such as its encoder, that make up its name in the legend.
    """

    scores: Scores
    by_encoder: bool
    fields: tuple[str, ...]

    @classmethod
    def for_panels(cls, scores: Scores, panels: Iterable[Sequence[Arm]]) -> "Styles":
        """Choose whether a figure's colours stand for encoders or for pretraining datasets.

        They stand for encoders if there are several, and no panel shows one encoder with two
        datasets.
        """
        panels = list(panels)
        encoders = {arm.encoder for arms in panels for arm in arms}
        pretrained = [{arm[:2] for arm in arms if not arm.is_control} for arms in panels]
        has_one_source = all(
            len({encoder for _, encoder in pairs}) == len(pairs) for pairs in pretrained
        )
        if len(encoders) == 1 or not has_one_source:
            return cls(scores, False, ("source",))
        has_controls = any(len({arm.source for arm in arms}) > 1 for arms in panels)
        return cls(scores, True, ("encoder", "source") if has_controls else ("encoder",))

    def of(self, arm: Arm, **changes: object) -> Json:
        """Return a condition's matplotlib line options. Baselines get hollow markers and dashes."""
        if self.by_encoder:
            index = self.scores.encoders.index(arm.encoder)
        else:
            index = self.scores.plan.sources.index(arm.origin) if arm.origin else 0
        colour = COLOURS[index % len(COLOURS)]
        marker = _MARKERS[index % len(_MARKERS)]
        control = arm.control if "source" in self.fields else None
        if control and control.colour:
            colour = colour if self.by_encoder else control.colour
            marker = control.marker
        return {
            "color": colour,
            "marker": marker,
            "linestyle": control.line if control else "-",
            "markerfacecolor": "white" if control else colour,
            "markersize": 4,
            "linewidth": 1.2,
        } | changes

    def legend_entries(self, arms: Iterable[Arm]) -> dict[str, Json]:
        label = self.scores.plan.look.label
        ordered = sorted(arms, key=lambda arm: arm.is_control and not self.by_encoder)
        return {arm_name(arm, label, self.fields): self.of(arm) for arm in ordered}


def text_width(text: str, size: float) -> float:
    """Return the width in inches of the text's longest line, at a font size in points."""
    font = FontProperties(size=size)
    measure = text_to_path.get_text_width_height_descent
    return max(measure(line, font, ismath=False)[0] for line in text.split("\n")) / 72


def wrap_text(text: str, inches: float, size: float) -> str:
    """Wrap text to a width in inches, breaking after spaces and underscores where possible."""
    lines = [""]
    for word in re.findall(r"[^\s_]+[\s_]?|[\s_]", " ".join(text.split())):
        for piece in [word] if text_width(word.rstrip(), size) <= inches else word:
            if lines[-1] and text_width((lines[-1] + piece).rstrip(), size) > inches:
                lines.append("")
            lines[-1] += piece
    return "\n".join(line.strip() for line in lines)


def value_range(metric: Metric) -> tuple[float, float]:
    """Return the lowest and highest possible values of a metric, in the unit that is displayed."""
    if metric.is_share:
        return 0, 100
    is_positive = metric.is_per_token or metric in (BITS_PER_BYTE, SPEED)
    return (0 if is_positive else -math.inf), math.inf


def clip_to_range(limits: Iterable[float], metric: Metric) -> tuple[float, float]:
    """Clip a confidence interval or the limits of an axis to the metric's possible range."""
    low, high = limits
    lowest, highest = value_range(metric)
    return max(low, lowest), min(high, highest)


def mean_and_interval(sample: Sample, metric: Metric) -> tuple[float, float, float]:
    """Return the mean and the ends of its confidence interval, scaled and clipped for a plot."""
    if sample.mean is None:
        return math.nan, math.nan, math.nan
    below, above = sample.half_widths or (0, 0)
    ends = (metric.scale * (sample.mean - below), metric.scale * (sample.mean + above))
    return metric.scale * sample.mean, *clip_to_range(ends, metric)


def set_title(axes: Axes, title: str, inches: float, size: float = 9) -> None:
    axes.set_title(wrap_text(title, inches, size), size=size)


def add_legend(figure: Figure, entries: dict[str, Json]) -> None:
    """Add a legend below the panels, and increase the figure's height to make room for it."""
    if not entries:
        return
    width, height = figure.get_size_inches()
    names = [wrap_text(name, width - _LEGEND_KEY - 0.2, SMALL) for name in entries]
    widths = [_LEGEND_KEY + text_width(name, SMALL) for name in names]

    def fits(columns: int) -> bool:
        """Return whether a legend with this many columns fits the width of the figure."""
        shortest, longer_count = divmod(len(names), columns)
        starts = [column * shortest + min(column, longer_count) for column in range(columns + 1)]
        return sum(max(widths[a:b]) for a, b in pairwise(starts)) <= width

    columns = max(filter(fits, range(1, len(names) + 1)), default=1)
    columns = min(columns, math.ceil(len(names) / math.ceil(len(names) / columns)))
    lines = math.ceil(sum(1 + name.count("\n") for name in names) / columns)
    figure.set_size_inches(width, height + 0.12 + 0.18 * lines)
    handles = [Line2D([], [], **style) for style in entries.values()]
    legend = figure.legend(
        handles,
        ["name"] * len(names),  # matplotlib would hide a name that starts with an underscore
        loc="outside lower center",
        ncols=columns,
        fontsize=SMALL,
        columnspacing=1.2,
        handlelength=2.4,
        handletextpad=0.6,
    )
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set_text(name)
