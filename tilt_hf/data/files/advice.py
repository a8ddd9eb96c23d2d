"""This module suggests which flags to pass when a user's table lacks an expected column."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import fmean

from tilt_hf.data.files.csv_tables import (
    MissingColumn,
    TableFormat,
    delimiter_fix,
    is_number,
    title_lines,
)
from tilt_hf.data.files.refusals import BUILD_A_DATASET, Fix, error_with_fix, format_rows
from tilt_hf.data.files.tables import Part, first_rows, is_separated
from tilt_hf.errors import TiltError

_SAMPLE_ROWS = 2000
# The smallest mean size of a cell, in bytes, in a column of texts and in a column of words.
_SHORTEST_TEXT = 12
_SHORTEST_WORD = 4
# These names only rank the suggestions. A column is never read just because it has such a name.
_TEXT_NAMES = ("text", "sentence", "premise", "hypothesis", "question", "review", "tweet")
_LABEL_NAMES = ("label", "class", "target", "category", "sentiment", "score", "quality")
_NAME_THE_COLUMNS = "Say which columns to read, by name or by number. These flags look right:"


@dataclass(frozen=True)
class Column:
    """A sample of one column of a table. Its name is its number if the table has no header."""

    name: str
    cells: list[str]

    @property
    def mean_bytes(self) -> float:
        return fmean(len(cell.encode(errors="replace")) for cell in self.cells)

    @property
    def distinct(self) -> int:
        return len(set(self.cells))

    @property
    def is_text(self) -> bool:
        has_words = fmean(" " in cell.strip() or not cell.isascii() for cell in self.cells) > 0.5
        is_varied = 4 * self.distinct > len(self.cells) or self.mean_bytes > 3 * _SHORTEST_TEXT
        return has_words and is_varied and self.mean_bytes >= _SHORTEST_TEXT


Suggester = Callable[[list[Column]], dict[str, str]]  # suggests settings for a table's columns


@contextmanager
def advising(
    part: Part, table_format: TableFormat, suggest: Suggester, siblings: Iterable[Part] = ()
) -> Iterator[None]:
    """Catch a `MissingColumn` error, and raise one that shows the first rows and suggests flags.

    Args:
        part: The table that is being read.
        table_format: The settings that say how the table is written.
        suggest: A function that chooses the columns that the task should read.
        siblings: The other tables of the same data. The suggested flags must fit them too.
    """
    try:
        yield
    except MissingColumn as error:
        header, rows = first_rows(part, table_format, _SAMPLE_ROWS)
        cause = str(error) if header else f"{part} has no header, and no column {error.column!r}."
        columns = _sample_columns(header, rows)
        has_text = rows and any(column.mean_bytes >= _SHORTEST_WORD for column in columns)
        fix: Fix = suggest(columns) if has_text else {}
        if fix and not header:
            fix = _with_sibling_column_names(dict(fix), len(columns), table_format, siblings)
            if isinstance(part, Path) and is_separated(part):
                fix = {**delimiter_fix(part, table_format), **fix}
                if title_count := title_lines(part, table_format):
                    fix = {"skiprows": title_count, **fix}
        advice = _NAME_THE_COLUMNS if fix else f"No suitable columns were found. {BUILD_A_DATASET}"
        preview = f" Its first rows were parsed as:{format_rows(rows, header)}" if rows else " "
        raise error_with_fix(f"{cause}{preview}{advice}", fix) from None


def missing_label_error(where: str, part: Part, table_format: TableFormat) -> TiltError:
    """Return the error for the row at `where`, which has no label though other rows have one."""
    cause = f"{where}: this row has no label, though other rows have one."
    if isinstance(part, Path) and is_separated(part):
        title_count = title_lines(part, table_format)
        if int(where.rpartition(" ")[2]) <= title_count:
            return error_with_fix(
                f"{cause} If it is data, give it a label. If it is a title above the table, pass:",
                {"skiprows": title_count},
            )
    return TiltError(
        f"{cause} Give it a label, or list the classes with --classes, which leaves all other rows "
        "out."
    )


def _sample_columns(header: Sequence[str] | None, rows: Sequence[Sequence[object]]) -> list[Column]:
    names = header or [str(number) for number in range(len(rows[0]) if rows else 0)]
    return [
        Column(name, [str(row[number]) for row in rows if number < len(row)] or [""])
        for number, name in enumerate(names)
        if name.strip()
    ]


def _with_sibling_column_names(
    fix: Fix, width: int, table_format: TableFormat, siblings: Iterable[Part]
) -> Fix:
    """Add `column_names` to the flags that an error suggests for a table with no header.

    The names agree with another file of the same data that does have a header. CoLA needs this,
    because only its test file has a header.
    """
    for sibling in siblings:
        header, rows = first_rows(sibling, table_format, _SAMPLE_ROWS)
        if header and rows and "text_column" in fix and "text_pair_column" not in fix:
            names = {number: name.removesuffix("_column") for name, number in fix.items()}
            names[fix["text_column"]] = text = _text_columns(_sample_columns(header, rows))[0].name
            numbers = map(str, range(width))
            return {"column_names": ",".join(names.get(n, n) for n in numbers), "text_column": text}
    return fix


def _text_columns(columns: list[Column]) -> list[Column]:
    """Return the columns that hold text, or else the one column with the longest cells."""
    texts = [column for column in columns if column.is_text]
    with_usual_names = [
        candidate
        for candidate in texts
        if candidate.name.casefold().strip("_ #12ab") in _TEXT_NAMES
    ]
    return with_usual_names or texts or [max(columns, key=lambda column: column.mean_bytes)]


def suggest_text(columns: list[Column]) -> dict[str, str]:
    """Suggest the column with the longest texts."""
    return {"text_column": max(_text_columns(columns), key=lambda column: column.mean_bytes).name}


def suggest_labelled(columns: list[Column]) -> dict[str, str]:
    """Suggest one or two columns of text, and the column that looks most like their labels."""
    texts = _text_columns(columns)
    fix = suggest_text(columns)
    if len(texts) == 2:
        fix = {"text_column": texts[0].name, "text_pair_column": texts[1].name}

    def rank(index: int) -> tuple[object, ...]:
        column = columns[index]
        is_named = any(name in column.name.casefold() for name in _LABEL_NAMES)
        is_filled = all(cell.strip() for cell in column.cells)
        is_repeated = 1 < column.distinct < len(column.cells)
        is_numeric = all(map(is_number, column.cells))
        is_few = column.distinct <= 20
        return is_named, is_filled, is_repeated, is_few, is_numeric, -column.distinct, index

    others = [
        index
        for index, column in enumerate(columns)
        if column not in texts and not column.is_text and any(map(str.strip, column.cells))
    ]
    return fix | {"label_column": columns[max(others, key=rank)].name} if others else {}


def suggest_pairs(columns: list[Column]) -> dict[str, str]:
    """Suggest the columns of a table of minimal pairs (a grammatical and a wrong sentence).

    These are the two most similar columns of text, or else a column of sentences and a column that
    marks each sentence with 1 or 0.
    """

    def similarity(first: Column, second: Column) -> float:
        cells = zip(first.cells, second.cells, strict=False)
        return fmean(a != b and (a[:3] == b[:3] or a[-3:] == b[-3:]) for a, b in cells)

    texts = [column for column in columns if column.is_text] or _text_columns(columns)
    marks = [column for column in columns if set(column.cells) in ({"0", "1"}, {"True", "False"})]
    pair = max(combinations(texts, 2), key=lambda two: similarity(*two), default=None)
    if pair and similarity(*pair) > 0.5:
        bad_words = ("bad", "wrong", "ungram", "unacc", "incorr")
        good, bad = sorted(pair, key=lambda c: any(word in c.name.casefold() for word in bad_words))
        return {"good_column": good.name, "bad_column": bad.name}
    return suggest_text(columns) | {"label_column": marks[-1].name} if marks else {}
