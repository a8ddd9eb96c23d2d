"""This module draws the figures that `tilt-hf describe` saves."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Arc
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from tilt_hf.errors import require
from tilt_hf.figures import COLOURS, figure_style, save_figure
from tilt_hf.inspection.description import Description, SentenceWithArcs
from tilt_hf.storage import write_json, writing_to

# This file shows that `describe` wrote the figures in its folder, so they are safe to replace.
_MARK = ".described.json"
_HISTOGRAMS = {
    "lengths": ("Sentence length", "words in a sentence", "sentences"),
    "depths": ("Depth", "maximum number of open arcs", "sentences"),
    "arc_lengths": ("Arc length", "distance between the linked words", "arcs"),
    "crossings": ("Crossings", "other arcs that an arc crosses", "arcs"),
}
_DRAWN_WORDS = 30


@figure_style()
def draw_descriptions(descriptions: Sequence[Description], folder: Path) -> list[Path]:
    """Save figures of the data's statistics and example sentences, and return their paths."""
    figures = {
        "statistics": _plot_statistics(descriptions),
        "sentences": _plot_sentences(descriptions),
    }
    files = {
        folder / f"{name}.{kind}": figure
        for name, figure in figures.items()
        for kind in ("png", "pdf")
    }
    for path in files:
        require(
            (folder / _MARK).is_file() or not path.exists(),
            f"{path} exists already and would be overwritten. Use another output_dir.",
        )
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        write_json(
            folder / _MARK,
            {"format_version": 1, "described": {d.name: d.summary() for d in descriptions}},
        )
        for path, figure in files.items():
            save_figure(figure, path)
    return list(files)


def _plot_statistics(descriptions: Sequence[Description]) -> Figure:
    figure = Figure(figsize=(10, 5.8))
    ranks, *panels, key = figure.subplots(2, 3).flat
    for description, colour, line in zip(descriptions, COLOURS, ("-", "--"), strict=False):
        shares = np.array(description.frequencies) / sum(description.frequencies)
        ranks.loglog(np.arange(len(shares)) + 1, shares, line, color=colour)
        for axes, name in zip(panels, _HISTOGRAMS, strict=True):
            if name == "lengths" or description.arc_lengths:
                # The curves are cumulative, so that a language with only even lengths can be
                # compared with any other.
                counts = np.bincount(list(getattr(description, name).elements()), minlength=6)
                below = 100 * counts.cumsum() / counts.sum()
                last = max(5, int(np.searchsorted(below, 99.5)))
                axes.step(range(last + 1), below[: last + 1], line, where="post", color=colour)
    ranks.set(title="Rank and frequency", xlabel="rank", ylabel="share of the words")
    for axis in (ranks.xaxis, ranks.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter("")
    for axes, (title, value, unit) in zip(panels, _HISTOGRAMS.values(), strict=True):
        axes.set(title=title, xlabel=value, ylabel=f"cumulative % of {unit}", ylim=(0, 103))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    key.legend(ranks.lines, [f" {description.name}" for description in descriptions], loc="center")
    key.axis("off")
    return figure


def _plot_sentences(descriptions: Sequence[Description]) -> Figure:
    rows = max(len(description.examples) for description in descriptions)
    figure = Figure(figsize=(6 * len(descriptions), 0.4 + 1.4 * rows))
    grid = figure.subplots(rows, len(descriptions), squeeze=False)
    for axes in grid.flat:
        axes.axis("off")
    for column, description, colour in zip(grid.T, descriptions, COLOURS, strict=False):
        column[0].set_title(description.name)
        for axes, sentence in zip(column, description.examples, strict=False):
            _draw_sentence(axes, sentence, colour)
    return figure


def _draw_sentence(axes: Axes, sentence: SentenceWithArcs, colour: str) -> None:
    words = sentence[0][:_DRAWN_WORDS] + (["…"] if len(sentence[0]) > _DRAWN_WORDS else [])
    widths = np.array([len(word) + 1.5 for word in words])
    middles = widths.cumsum() - widths / 2
    total = widths.sum()
    for middle, word in zip(middles, words, strict=True):
        axes.text(middle, -0.04, word, ha="center", va="top", size=min(9, 620 / total))
    for left, right in sentence[1]:
        if right < _DRAWN_WORDS:
            width = middles[right] - middles[left]
            centre = (middles[left] + width / 2, 0)
            height = 2 * (width / total) ** 0.6
            axes.add_patch(Arc(centre, width, height, theta2=180, color=colour, linewidth=1.2))
    axes.set(xlim=(0, total), ylim=(-0.25, 1.02))
