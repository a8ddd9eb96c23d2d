"""Blocks as HTML, Markdown and LaTeX, and tables as CSV. In each, a user's text stays text."""

import base64
import re
from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

import pandas as pd

from tilt_hf.hub import markdown
from tilt_hf.study.analysis.verdicts import CONTRADICTED, SUPPORTED
from tilt_hf.study.report.blocks import Block, Heading, Picture, Table, Text

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1a1a1a; background: #fff; }
main { max-width: 72rem; margin: 2rem auto; padding: 0 1rem; }
p, figcaption, .caption { max-width: 50rem; }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ddd; }
figure { margin: 1.5rem 0; }
img { max-width: 100%; height: auto; }
figcaption, .caption, summary { color: #555; font-size: 14px; margin: .6rem 0 .3rem; }
summary { cursor: pointer; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; }
th, td { padding: .25rem .6rem; text-align: left; vertical-align: top; }
td { border-bottom: 1px solid #e4e4e4; }
th { border-bottom: 1px solid #1a1a1a; vertical-align: bottom; }
.number { text-align: right; }
td.number { white-space: nowrap; }
.warning { background: #fff4dc; border-left: 4px solid #e69f00; padding: .5rem .8rem; }
.supported { color: #00598c; font-weight: 600; }
.contradicted { color: #b04a00; font-weight: 600; }
"""
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{"[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "×": r"$\times$"},
}


def as_html(blocks: Sequence[Block], pictures: Mapping[str, bytes]) -> str:
    """One page that loads nothing else. `pictures` are PNG files by their block's name."""
    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"<h{block.level}>{escape(block.text)}</h{block.level}>")
        elif isinstance(block, Text):
            kind = ' class="warning"' * block.is_warning
            parts.append(f"<p{kind}>{escape(block.text)}</p>")
        elif isinstance(block, Table):
            parts.append(_html_table(block))
        else:
            data, caption = base64.b64encode(pictures[block.name]).decode(), escape(block.caption)
            width = round(110 * block.figure.get_figwidth())
            image = f'<img alt="{caption}" width="{width}" src="data:image/png;base64,{data}">'
            parts.append(f"<figure>{image}<figcaption>{caption}</figcaption></figure>")
    title = next(escape(block.text) for block in blocks if isinstance(block, Heading))
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<title>{title}</title><style>{_STYLE}</style>"
    )
    start = f'<!doctype html>\n<html lang="en"><head>{head}</head><body><main>'
    return "\n".join([start, *parts, "</main></body></html>\n"])


def _html_table(table: Table) -> str:
    def row(cells: list[str], tag: str) -> str:
        kinds = (
            "number" if index >= table.labels else text if text in (SUPPORTED, CONTRADICTED) else ""
            for index, text in enumerate(cells)
        )
        marks = (f' class="{kind}"' * bool(kind) for kind in kinds)
        return (
            "<tr>"
            + "".join(
                f"<{tag}{mark}>{escape(text)}</{tag}>"
                for mark, text in zip(marks, cells, strict=True)
            )
            + "</tr>"
        )

    rows = "\n".join([row(table.header, "th"), *(row(cells, "td") for cells in table.rows)])
    body, caption = f'<div class="scroll"><table>{rows}</table></div>', escape(table.caption)
    if table.is_detail:
        return f"<details><summary>{caption}</summary>{body}</details>"
    return f'<p class="caption">{caption}</p>{body}'


def as_markdown(blocks: Sequence[Block]) -> str:
    def paragraph(text: str) -> str:
        """Its first mark could otherwise start a heading or a list."""
        return re.sub(r"^(\d*)([#+=.)-])", r"\1\\\2", markdown.escape(text))

    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"{'#' * block.level} {markdown.escape(block.text)}")
        elif isinstance(block, Text):
            parts.append(paragraph(block.text))
        elif isinstance(block, Table):
            parts += [paragraph(block.caption), markdown.table(block.header, block.rows)]
        elif isinstance(block, Picture):
            parts += [f"![{block.name}](figures/{block.name}.png)", paragraph(block.caption)]
    return markdown.document(*parts)


def as_latex(table: Table) -> str:
    def text(value: str) -> str:
        return "".join(_LATEX.get(mark, mark) for mark in " ".join(value.split()))

    header, *rows = (" & ".join(map(text, row)) + r" \\" for row in (table.header, *table.rows))
    widths = [max(len(row[index]) for row in table.rows) for index in range(table.labels)]
    columns = "".join("p{4cm}" if width > 40 else "l" for width in widths)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        r"\begin{table}\centering\small",
        rf"\caption{{{text(table.caption)}}}\label{{tab:{table.name}}}",
        rf"\begin{{tabular}}{{{columns}{'r' * (len(table.header) - table.labels)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def as_csv(table: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe before it."""

    def inert(value: Any) -> Any:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    texts = {name: column.map(inert) for name, column in table.items() if column.dtype.kind == "O"}
    return table.assign(**texts).to_csv(index=False, lineterminator="\n")
