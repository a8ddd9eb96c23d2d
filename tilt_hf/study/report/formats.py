"""This module defines a report's paragraphs, tables and figures, and renders them.

The formats are HTML, Markdown, LaTeX and CSV. Each escapes the text, so that a user's names are
never read as markup.
"""

import base64
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from tilt_hf.hub import markdown
from tilt_hf.study.analysis.verdicts import CONTRADICTED, SUPPORTED

_COLUMN_CHARACTERS = 60  # about what fits in one column of a two-column paper
_LATEX = {
    **{mark: f"\\{mark}" for mark in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"},
    **{"[": "{[}", "]": "{]}", "*": "{*}", "±": r"$\pm$", "×": r"$\times$"},
    **{"†": r"$^\dagger$"},
}


@dataclass(frozen=True)
class Heading:
    text: str
    level: int = 2


@dataclass(frozen=True)
class Paragraph:
    text: str
    is_warning: bool = False


@dataclass(frozen=True)
class Table:
    """A table in a report, with every cell already formatted as a string.

    Attributes:
        name: The base name of the table's file.
        labels: How many of the leading columns hold text. The remaining columns hold numbers.
        is_detail: Whether the HTML page shows the table collapsed.
        bold: The row and column indices of each cell that is printed in bold.
    """

    name: str
    caption: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    is_detail: bool = False
    bold: frozenset[tuple[int, int]] = frozenset()

    def without_empty_columns(self) -> "Table":
        columns = [i for i in range(len(self.header)) if any(row[i] for row in self.rows)]
        return replace(
            self,
            header=[self.header[index] for index in columns],
            rows=[[row[index] for index in columns] for row in self.rows],
            labels=sum(index < self.labels for index in columns),
            bold=frozenset((row, columns.index(column)) for row, column in self.bold),
        )

    def cells(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        """Return the escaped header and rows. `bold` is a format string for the bold cells."""
        rows = [list(map(escape, row)) for row in self.rows]
        for row, column in self.bold:
            rows[row][column] = bold.format(rows[row][column])
        return [list(map(escape, self.header)), *rows]


@dataclass(frozen=True)
class Picture:
    name: str
    caption: str
    figure: Figure


@dataclass(frozen=True)
class Links:
    files: list[str]  # paths relative to the page, which tilt_hf chose and need no escaping


Block = Heading | Paragraph | Table | Picture | Links


def as_html(blocks: Sequence[Block], pictures: Mapping[str, bytes]) -> str:
    """Render a report as a self-contained HTML page.

    `pictures` maps the name of each figure to the bytes of its PNG file.
    """
    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    encoded = {name: base64.b64encode(data).decode() for name, data in pictures.items()}
    template = jinja2.Template(source, autoescape=True, keep_trailing_newline=True)
    return template.render(blocks=blocks, pictures=encoded, verdicts=(SUPPORTED, CONTRADICTED))


def as_markdown(blocks: Sequence[Block]) -> str:
    def paragraph(text: str) -> str:
        """Escape the text, including a first character that would start a heading or a list."""
        return re.sub(r"^(\d*)([#+=.)-])", r"\1\\\2", markdown.escape(text))

    parts = []
    for block in blocks:
        if isinstance(block, Heading):
            parts.append(f"{'#' * block.level} {markdown.escape(block.text)}")
        elif isinstance(block, Paragraph):
            parts.append(paragraph(block.text))
        elif isinstance(block, Table):
            parts += [paragraph(block.caption), _markdown_table(block)]
        elif isinstance(block, Picture):
            parts += [f"![{block.name}](figures/{block.name}.png)", paragraph(block.caption)]
        else:
            parts.append("Files: " + ", ".join(f"[{name}]({name})" for name in block.files))
    return markdown.document(*parts)


def _markdown_table(table: Table) -> str:
    header, *rows = table.cells(markdown.escape, "**{}**")
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def as_plain_text(table: Table, warnings: Sequence[str]) -> str:
    """Render a table for a terminal, with bold cells in asterisks.

    The caption and the warnings follow the table.
    """
    rows = table.cells(lambda text: " ".join(text.split()), "*{}*")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligners = [str.ljust] * table.labels + [str.rjust] * (len(widths) - table.labels)
    lines = [
        "  ".join(pad(text, width) for pad, text, width in zip(aligners, row, widths, strict=True))
        for row in rows
    ]
    paragraphs = [textwrap.fill(text, 100) for text in (table.caption, *warnings)]
    return "\n\n".join(["\n".join(map(str.rstrip, lines)), *paragraphs]) + "\n"


def _latex(text: str) -> str:
    return "".join(_LATEX.get(mark, mark) for mark in " ".join(text.split()))


def as_latex(table: Table) -> str:
    """Render a table as LaTeX that shrinks to fit the line width.

    A wide table uses `table*`, so that it spans both columns of a two-column paper.
    """
    header, *rows = (" & ".join(row) + r" \\" for row in table.cells(_latex, r"\textbf{{{}}}"))
    widths = [max(map(len, column)) for column in zip(table.header, *table.rows, strict=True)]
    columns = "".join("p{4cm}" if width > 40 else "l" for width in widths[: table.labels])
    environment = "table*" if sum(widths) > _COLUMN_CHARACTERS else "table"
    lines = [
        r"% Needs \usepackage{booktabs,graphicx}. For a script other than Latin, compile with",
        r"% LuaLaTeX or XeLaTeX, and give fontspec a font that has it.",
        rf"\begin{{{environment}}}\centering\small",
        rf"\caption{{{_latex(table.caption)}}}\label{{tab:{table.name}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{{columns}{'r' * (len(table.header) - table.labels)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}}",
        rf"\end{{{environment}}}",
    ]
    return "\n".join(lines) + "\n"


def as_latex_figure(picture: Picture) -> str:
    """Return a LaTeX `figure` environment with the figure's PDF file and its caption."""
    lines = [
        r"% Needs \usepackage{graphicx}.",
        r"\begin{figure}\centering",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\includegraphics{{figures/{picture.name}.pdf}}}}",
        rf"\caption{{{_latex(picture.caption)}}}\label{{fig:{picture.name}}}",
        r"\end{figure}",
    ]
    return "\n".join(lines) + "\n"


def as_csv(table: pd.DataFrame) -> str:
    """Render a data frame as CSV that is safe to open in a spreadsheet.

    A string that a spreadsheet would run as a formula gets an apostrophe in front of it.
    """

    def escape_formula(value: object) -> object:
        is_formula = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_formula else value

    texts = {
        name: column.map(escape_formula)
        for name, column in table.items()
        if column.dtype.kind == "O"
    }
    return table.assign(**texts).to_csv(index=False, lineterminator="\n")
