"""What all figures share: colours, style and saving. None needs a display or touches `pyplot`."""

import io
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from tilt_hf.runs.files import write_bytes

# Okabe and Ito's palette, then Tol's muted one: colour-blind readers can tell each apart.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#E69F00"),
    *("#332288", "#882255", "#999933", "#44AA99", "#AA4499", "#117733", "#CC6677"),
)
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a user's $ is a dollar sign
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # which publishers ask for
}


@contextmanager
def styled() -> Iterator[None]:
    """Draw and save inside this."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def rendered(figure: Figure, kind: str) -> bytes:
    """As `png` or `pdf`. The same figure gives the same bytes."""
    file = io.BytesIO()
    figure.savefig(
        file, format=kind, dpi=150, metadata={"CreationDate": None} if kind == "pdf" else {}
    )
    return file.getvalue()


def save(figure: Figure, path: Path) -> None:
    write_bytes(path, rendered(figure, path.suffix[1:]))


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
