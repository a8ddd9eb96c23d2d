"""This module defines the colours and the style of all figures, and saves figures to files.

It does not use `pyplot`, so it needs no display.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from tilt_hf.storage import write_bytes

# Okabe and Ito's palette is followed by Tol's muted palette. Both suit colour-blind readers.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#56B4E9", "#E69F00"),
    *("#332288", "#882255", "#999933", "#44AA99", "#AA4499", "#117733", "#CC6677"),
)
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a user's label must not start a formula
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#E6E6E6",
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # embed TrueType fonts, as publishers require
}


@contextmanager
def figure_style() -> Iterator[None]:
    """Apply tilt_hf's matplotlib style to figures that are drawn and saved inside the block."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield


def render_figure(figure: Figure, kind: str) -> bytes:
    """Return a figure as the bytes of a "png" or "pdf" file.

    The file has no timestamp, so the same figure always gives the same bytes.
    """
    file = io.BytesIO()
    figure.savefig(
        file, format=kind, dpi=150, metadata={"CreationDate": None} if kind == "pdf" else {}
    )
    return file.getvalue()


def save_figure(figure: Figure, path: Path) -> None:
    write_bytes(path, render_figure(figure, path.suffix[1:]))
