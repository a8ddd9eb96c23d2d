"""This module writes Markdown, and escapes users' text so that it is never read as markup."""

import re
from collections.abc import Iterable, Sequence


def escape(value: object) -> str:
    """Format a value as text that is safe in a Markdown heading, sentence or table cell."""
    if isinstance(value, float):
        return f"{value:,.1f}" if abs(value) >= 100 else f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    text = " ".join(str(value).split())
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [map(escape, header), ["---"] * len(header), *(map(escape, row) for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def fenced(text: str, language: str) -> str:
    """Return a code block whose fence is longer than any run of backticks in `text`."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def document(*blocks: str | None) -> str:
    return "\n\n".join(filter(None, blocks)) + "\n"


CITATIONS = """\
- Ryokan Ri and Yoshimasa Tsuruoka. 2022. Pretraining with Artificial Language: Studying
  Transferable Knowledge in Language Models.
- Avinash Madasu and Shashank Srivastava. 2022. What do Large Language Models Learn beyond
  Language?"""
