"""Refusals about a user's data: the cause, the first rows as they were parsed, and a fix."""

import shlex
from collections.abc import Mapping, Sequence

from tilt_hf.errors import TiltError

SHOWN_ROWS = 3
_SHOWN_COLUMNS, _CELL_WIDTH = 12, 32

Fix = Mapping[str, str | int | Sequence[str]]  # settings by name


def error_with_fix(message: str, fix: Fix | None = None) -> TiltError:
    """Return an error whose last line holds the flags of `fix`, ready to be copied."""
    words = []
    for name, value in (fix or {}).items():
        values = [str(value)] if isinstance(value, str | int) else value
        words += [f"--{name}", *values]
    return TiltError(f"{message}\n  {shlex.join(words)}" if words else message)


def format_rows(rows: Sequence[Sequence[object]], header: Sequence[str] | None = None) -> str:
    """Return the first rows as an indented table, under a header or else their columns' numbers."""
    rows = rows[:SHOWN_ROWS]
    width = max(map(len, rows), default=0)
    table = [
        [_shown_cell(cell) for cell in row[:_SHOWN_COLUMNS]]
        for row in (header or range(width), *rows)
    ]
    columns = range(max(map(len, table)))
    widths = [max(len(row[column]) for row in table if column < len(row)) for column in columns]
    lines = (" | ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    return "".join(f"\n    {line}" for line in lines) + "\n"


def _shown_cell(cell: object) -> str:
    """Escape what would not be seen, such as a tab, and shorten a long cell."""
    text = str(cell)
    escaped = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_CELL_WIDTH])
    return escaped + "…" * (len(text) > _CELL_WIDTH)
