"""These helpers build errors about a user's data that show its first rows and suggest flags."""

import shlex
from collections.abc import Mapping, Sequence

from tilt_hf.errors import TiltError

SHOWN_ROWS = 3
_SHOWN_COLUMNS = 12
_CELL_WIDTH = 32
BUILD_A_DATASET = (
    "Build a `datasets.Dataset` of the rows in Python. Then pass that object as the data, or pass "
    "the folder that its save_to_disk method writes."
)

Fix = Mapping[str, str | int | Sequence[str]]  # the values of the settings that solve a problem


def error_with_fix(message: str, fix: Fix | None = None) -> TiltError:
    """Return an error whose last line gives the settings in `fix` as command-line flags."""
    words = []
    for name, value in (fix or {}).items():
        values = [str(value)] if isinstance(value, str | int) else value
        words += [f"--{name}", *values]
    return TiltError(f"{message}\n  {shlex.join(words)}" if words else message)


def format_rows(rows: Sequence[Sequence[object]], header: Sequence[str] | None = None) -> str:
    """Format the first rows as a table for a message, under `header` or column numbers."""
    rows = rows[:SHOWN_ROWS]
    width = max(map(len, rows), default=0)
    table = [
        [_format_cell(cell) for cell in row[:_SHOWN_COLUMNS]]
        for row in (header or range(width), *rows)
    ]
    columns = range(max(map(len, table)))
    widths = [max(len(row[column]) for row in table if column < len(row)) for column in columns]
    lines = (" | ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "".join(f"\n    {line}" for line in lines) + "\n"


def _format_cell(cell: object) -> str:
    """Shorten a long cell for display, and escape invisible characters such as tabs."""
    text = str(cell)
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_CELL_WIDTH])
    return escaped + "…" * (len(text) > _CELL_WIDTH)
