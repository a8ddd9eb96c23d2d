"""Figures, drawn without a display and without touching `pyplot`'s state."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from tilt_hf.runs.files import atomic

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
LANGUAGE_COLOUR, CONTROL_COLOUR = "#0072B2", "#E69F00"


def draw_perplexities(arms: Sequence[tuple[str, float, bool]], title: str, path: Path) -> None:
    """One bar for each (name, test perplexity, whether it is a control)."""
    figure = Figure(figsize=(7.5, 1.5 + 0.36 * len(arms)), layout="constrained")
    axes = figure.subplots()
    kinds = ((False, "pretrained, frozen", LANGUAGE_COLOUR), (True, "control", CONTROL_COLOUR))
    for is_control, label, colour in kinds:
        names, values, _ = zip(*(arm for arm in arms if arm[2] == is_control), strict=True)
        axes.bar_label(axes.barh(names, values, color=colour, label=label), fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("test perplexity (lower is better)")
    figure.suptitle(title)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    _save(figure, path)


def draw_probe(accuracy: Mapping[str, float], chance: float, anchor: str, path: Path) -> None:
    """Test accuracy by offset from the `anchor` word, which is "last" or "middle"."""
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    offsets = list(map(int, accuracy))
    bars = axes.bar(offsets, [100 * value for value in accuracy.values()], color=LANGUAGE_COLOUR)
    axes.bar_label(bars, fmt="%.1f", padding=2)
    axes.axhline(100 * chance, color=CONTROL_COLOUR, linestyle="--", label=f"chance ({chance:.1%})")
    axes.set(xticks=offsets, ylim=(0, 108), ylabel="test accuracy (%)")
    axes.set(xlabel=f"offset from the {anchor} word", title="Which words a vector can name")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", frameon=False)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=150)
