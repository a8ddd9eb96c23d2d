"""This module draws all of a study's main scores as one heat map."""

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
from tilt_hf.study.report.plots.layout import SMALL, text_width, wrap_text
from tilt_hf.study.report.wording import describe_missing_runs, format_number

_LINE = 0.135  # the height of a line of text. All three sizes here are in inches
_WIDEST = 10.0  # the maximum width, unless the study sets `figure_width`
_COLOUR_BAR = 0.45


def relative_scores(scores: Scores, group: ScoreGroup) -> dict[Arm, float]:
    """Return each experimental condition's lead over a baseline, scaled to between -1 and 1.

    The baseline is the mean score with frozen random weights, or else of training from scratch, or
    else of all conditions. It is subtracted and never divided by, so a better score always gets a
    higher value. The leads are divided by the largest of them, or by the mean half-width of the
    confidence intervals if that is larger, so that differences within the noise get pale colours in
    the heat map.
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
    """Draw a heat map of the mean score of each experimental condition.

    `cells` maps each condition to the names of its row and its column. Columns that do not fit the
    figure's width continue in further blocks below.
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
                "*" if describe_missing_runs(sample) else ""
            )

    widest = scores.plan.look.figure_width or _WIDEST
    rows = [wrap_text(row, min(2.6, 0.38 * widest), SMALL) for row in rows]
    margin = 0.2 + max(text_width(row, SMALL) for row in rows)
    narrowest = 0.09 + max(0.25, *(text_width(text, SMALL) for text in texts.flat))
    block_count = math.ceil(len(columns) / max(1, int((widest - margin) / narrowest)))
    per_block = math.ceil(len(columns) / block_count)
    width = scores.plan.look.figure_width or min(widest, max(4.5, margin + 1.05 * per_block))
    headers, rotation, header_height = _headers(columns, (width - margin) / per_block)
    row_height = 0.08 + _LINE * max(1 + row.count("\n") for row in rows)

    # A block leaves out the rows that have no score in it.
    blocks = [slice(start, start + per_block) for start in range(0, len(columns), per_block)]
    block_rows = [np.flatnonzero((texts[:, block] != "").any(axis=1)) for block in blocks]
    heights = [row_height * len(row_indices) for row_indices in block_rows]
    height = sum(heights) + len(blocks) * (header_height + 0.2) + _COLOUR_BAR
    figure = Figure(figsize=(width, height))
    *grid, bar = figure.subplots(len(blocks) + 1, height_ratios=[*heights, 0.1])
    for axes, block, row_indices in zip(grid, blocks, block_rows, strict=True):
        _draw_block(axes, values[row_indices, block], texts[row_indices, block])
        axes.set_xticks(range(len(headers[block])), headers[block], rotation=rotation, size=SMALL)
        axes.set_yticks(range(len(row_indices)), [rows[index] for index in row_indices], size=SMALL)
        axes.set_xlim(-0.5, per_block - 0.5)
    colour_bar = figure.colorbar(grid[0].images[0], bar, orientation="horizontal")
    colour_bar.set_ticks([-1, 0, 1], labels=["worse", "baseline", "better"], size=SMALL)
    return figure


def _headers(columns: list[str], cell_width: float) -> tuple[list[str], int, float]:
    """Wrap the column names to fit their cells, and return them with their rotation and height."""
    words = (word for column in columns for word in column.replace("_", "_ ").split())
    if all(text_width(word, SMALL) <= cell_width - 0.08 for word in words):
        headers = [wrap_text(column, cell_width - 0.08, SMALL) for column in columns]
        return headers, 0, _LINE * max(1 + header.count("\n") for header in headers)
    lines = max(1, int(cell_width / _LINE) - 1)
    longest = max(text_width(column, SMALL) for column in columns)
    headers = [wrap_text(column, max(1.0, 1.5 * longest / lines), SMALL) for column in columns]
    return headers, 90, max(text_width(header, SMALL) for header in headers)


def _draw_block(axes: Axes, values: NDArray[np.float64], texts: NDArray[np.object_]) -> None:
    axes.imshow(values, cmap=colormaps["RdBu"], vmin=-1, vmax=1, aspect="auto")
    for (row, column), text in np.ndenumerate(texts):
        text_colour = "white" if abs(values[row, column]) > 0.6 else "black"
        axes.text(column, row, str(text), ha="center", va="center", color=text_colour, size=SMALL)
    axes.xaxis.tick_top()
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
