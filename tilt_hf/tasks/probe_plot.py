"""The figure of a probe's run."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from tilt_hf.figures import COLOURS, save, styled


@styled()
def draw_probe(accuracy: Mapping[str, float], chance: float, anchor: str, path: Path) -> None:
    """Test accuracy by offset from the `anchor` word, which is "last" or "middle"."""
    figure = Figure(figsize=(6.5, 4))
    axes = figure.subplots()
    offsets = list(map(int, accuracy))
    bars = axes.bar(offsets, [100 * value for value in accuracy.values()], color=COLOURS[0])
    axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.axhline(100 * chance, color=COLOURS[1], linestyle="--", label=f"chance ({chance:.1%})")
    axes.set(xticks=offsets, ylim=(0, 108), ylabel="test accuracy (%)")
    axes.set(xlabel=f"offset from the {anchor} word", title="Which words a vector can name")
    figure.legend(loc="outside lower center")
    save(figure, path)
