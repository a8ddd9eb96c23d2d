"""Draws all of a study's scores as one heat map, with every encoder on the same colour scale."""

import math
from statistics import fmean

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tilt_hf.config.controls import BASELINES
from tilt_hf.study.analysis.groups import ScoreGroup, distinct
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.plots.layout import SMALL, text_width, wrapped
from tilt_hf.study.report.wording import format_number, missing_runs

_LINE = 0.135  # inches for a line of text, as the next two are inches
_WIDEST = 10.0  # unless the study sets a width
_COLOUR_BAR = 0.45


def relative_scores(scores: Scores, group: ScoreGroup) -> dict[Arm, float]:
    """Return each arm's lead over the baseline, from -1 to 1, as a share of the largest gap.

    The baseline is the mean of the `random` arms, or else of the `scratch` arms, or else of all.
    It is subtracted and never divided by, so a better score always gets a higher value. Gaps
    that are all smaller than a typical confidence interval are measured against that instead, so
    that noise stays pale.
    """
    samples = {arm: scores.sample(arm, group.metric.name) for arm in group.final_arms}
    means = {arm: sample.mean for arm, sample in samples.items() if sample.mean is not None}
    if not means:
        return {}
    controls = ([mean for arm, mean in means.items() if arm.source == name] for name in BASELINES)
    baseline = fmean(next(filter(None, controls), list(means.values())))
    leads = {arm: group.metric.sign * (mean - baseline) for arm, mean in means.items()}
    noise = [max(sample.half_widths or [0]) for sample in samples.values()]
    largest = max(*map(abs, leads.values()), fmean(noise))
    is_flat = math.isclose(min(means.values()), max(means.values()))
    return {arm: 0.0 if is_flat else lead / largest for arm, lead in leads.items()}


def heat_map(scores: Scores, groups: list[ScoreGroup], cells: dict[Arm, tuple[str, str]]) -> Figure:
    """Draw each arm's mean in the row and the column that `cells` names for it.

    Columns that do not fit the figure's width continue in further blocks below.
    """
    rows = distinct(row for row, _ in cells.values())
    columns = distinct(column for _, column in cells.values())
    values = np.full((len(rows), len(columns)), np.nan)
    texts = np.full(values.shape, "", object)
    for group in groups:
        leads = relative_scores(scores, group)
        for arm in group.final_arms:
            sample = scores.sample(arm, group.metric.name)
            row, column = cells[arm]
            cell = rows.index(row), columns.index(column)
            values[cell] = leads.get(arm, np.nan)
            texts[cell] = format_number(sample.mean, group.metric) + (
                "*" if missing_runs(sample) else ""
            )

    widest = scores.plan.look.figure_width or _WIDEST
    rows = [wrapped(row, min(2.6, 0.38 * widest), SMALL) for row in rows]
    margin = 0.2 + max(text_width(row, SMALL) for row in rows)
    narrowest = 0.09 + max(0.25, *(text_width(text, SMALL) for text in texts.flat))
    block_count = math.ceil(len(columns) / max(1, int((widest - margin) / narrowest)))
    per_block = math.ceil(len(columns) / block_count)
    width = scores.plan.look.figure_width or min(widest, max(4.5, margin + 1.05 * per_block))
    headers, rotation, header_height = _headers(columns, (width - margin) / per_block)
    row_height = 0.08 + _LINE * max(1 + row.count("\n") for row in rows)

    # A block leaves out the rows that have no score in it.
    blocks = [slice(start, start + per_block) for start in range(0, len(columns), per_block)]
    kept = [np.flatnonzero((texts[:, block] != "").any(axis=1)) for block in blocks]
    heights = [row_height * len(numbers) for numbers in kept]
    height = sum(heights) + len(blocks) * (header_height + 0.2) + _COLOUR_BAR
    figure = Figure(figsize=(width, height))
    *grid, bar = figure.subplots(len(blocks) + 1, height_ratios=[*heights, 0.1])
    for axes, block, numbers in zip(grid, blocks, kept, strict=True):
        _draw_block(axes, values[numbers, block], texts[numbers, block])
        axes.set_xticks(range(len(headers[block])), headers[block], rotation=rotation, size=SMALL)
        axes.set_yticks(range(len(numbers)), [rows[index] for index in numbers], size=SMALL)
        axes.set_xlim(-0.5, per_block - 0.5)
    colour_bar = figure.colorbar(grid[0].images[0], bar, orientation="horizontal")
    colour_bar.set_ticks([-1, 0, 1], labels=["worse", "baseline", "better"], size=SMALL)
    return figure


def _headers(columns: list[str], cell_width: float) -> tuple[list[str], int, float]:
    """Fit the columns' names above their cells, and return them, their angle and their height."""
    words = (word for column in columns for word in column.replace("_", "_ ").split())
    if all(text_width(word, SMALL) <= cell_width - 0.08 for word in words):
        headers = [wrapped(column, cell_width - 0.08, SMALL) for column in columns]
        return headers, 0, _LINE * max(1 + header.count("\n") for header in headers)
    lines = max(1, int(cell_width / _LINE) - 1)
    longest = max(text_width(column, SMALL) for column in columns)
    headers = [wrapped(column, max(1.0, 1.5 * longest / lines), SMALL) for column in columns]
    return headers, 90, max(text_width(header, SMALL) for header in headers)


def _draw_block(axes: Axes, values: NDArray[np.float64], texts: NDArray[np.object_]) -> None:
    axes.imshow(values, cmap=colormaps["RdBu"], vmin=-1, vmax=1, aspect="auto")
    for (row, column), text in np.ndenumerate(texts):
        ink = "white" if abs(values[row, column]) > 0.6 else "black"
        axes.text(column, row, str(text), ha="center", va="center", color=ink, size=SMALL)
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
