"""Figures, drawn without a display and without touching `pyplot`'s state."""

from collections.abc import Sequence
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
    with atomic(path) as temporary:
        figure.savefig(temporary, format="png", dpi=150)
