"""What to tell a user whose table lacks a column: its first rows, and the flags that read it."""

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
from tilt_hf.data.files.refusals import Fix, error_with_fix, format_rows
from tilt_hf.data.files.tables import Part, first_rows, is_separated

_SAMPLE_ROWS = 2000
_SHORTEST_TEXT, _SHORTEST_WORD = 12, 4  # bytes on average
# These only order the suggestions. No column is ever read because it has one of these names.
_TEXT_NAMES = ("text", "sentence", "premise", "hypothesis", "question", "review", "tweet")
_LABEL_NAMES = ("label", "class", "target", "category", "sentiment", "score", "quality")
_LAST_RESORT = (
    "If no column fits, build a `datasets.Dataset` of the rows in Python, and give that or the "
    "folder that its save_to_disk writes."
)


@dataclass(frozen=True)
class Column:
    """A column's name, or its number if the table has no header, and its first cells."""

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


Suggester = Callable[[list[Column]], dict[str, str]]  # from a table's columns to settings


@contextmanager
def advising(
    part: Part, form: TableFormat, suggest: Suggester, siblings: Iterable[Part] = ()
) -> Iterator[None]:
    """Turn a `MissingColumn` of `part` into a refusal that shows its rows and suggests flags.

    Args:
        part: The table that is being read.
        form: How it is written.
        suggest: Chooses the columns that the task would read.
        siblings: The other tables of the same data, which the flags must fit too.
    """
    try:
        yield
    except MissingColumn as error:
        header, rows = first_rows(part, form, _SAMPLE_ROWS)
        cause = str(error) if header else f"{part} has no header, and no column {error.column!r}."
        columns = _columns(header, rows)
        has_text = rows and any(column.mean_bytes >= _SHORTEST_WORD for column in columns)
        fix: Fix = suggest(columns) if has_text else {}
        if fix and not header:
            fix = _with_names(dict(fix), len(columns), form, siblings)
            if isinstance(part, Path) and is_separated(part):
                fix = {**delimiter_fix(part, form), **fix}
                if above := title_lines(part, form):
                    fix = {"skiprows": above, **fix}
        cure = "Name its columns, or give their numbers. These look right:" if fix else _LAST_RESORT
        shown = f" Its first rows were parsed as:{format_rows(rows, header)}" if rows else " "
        raise error_with_fix(f"{cause}{shown}{cure}", fix) from None


def _columns(header: Sequence[str] | None, rows: Sequence[Sequence[object]]) -> list[Column]:
    names = header or [str(number) for number in range(len(rows[0]) if rows else 0)]
    return [
        Column(name, [str(row[number]) for row in rows if number < len(row)] or [""])
        for number, name in enumerate(names)
        if name.strip()
    ]


def _with_names(fix: Fix, width: int, form: TableFormat, siblings: Iterable[Part]) -> Fix:
    """Name the columns after another file that does have a header, as CoLA's test file has."""
    for sibling in siblings:
        header, rows = first_rows(sibling, form, _SAMPLE_ROWS)
        if header and rows and "text_column" in fix and "text_pair_column" not in fix:
            names = {number: name.removesuffix("_column") for name, number in fix.items()}
            names[fix["text_column"]] = text = _texts(_columns(header, rows))[0].name
            numbers = map(str, range(width))
            return {"column_names": ",".join(names.get(n, n) for n in numbers), "text_column": text}
    return fix


def _texts(columns: list[Column]) -> list[Column]:
    """Return the columns that hold text, in their order, or else the one with the longest cells."""
    texts = [column for column in columns if column.is_text]
    usual = [c for c in texts if c.name.casefold().strip("_ #12ab") in _TEXT_NAMES]
    return usual or texts or [max(columns, key=lambda column: column.mean_bytes)]


def suggest_text(columns: list[Column]) -> dict[str, str]:
    """Suggest the column with the longest texts."""
    return {"text_column": max(_texts(columns), key=lambda column: column.mean_bytes).name}


def suggest_labelled(columns: list[Column]) -> dict[str, str]:
    """Suggest one or two columns of text, and the column that looks most like their labels."""
    texts = _texts(columns)
    fix = suggest_text(columns)
    if len(texts) == 2:
        fix = {"text_column": texts[0].name, "text_pair_column": texts[1].name}

    def rank(place: int) -> tuple[object, ...]:
        column = columns[place]
        is_named = any(name in column.name.casefold() for name in _LABEL_NAMES)
        is_filled = all(cell.strip() for cell in column.cells)
        is_repeated = 1 < column.distinct < len(column.cells)
        is_numeric = all(map(is_number, column.cells))
        is_few = column.distinct <= 20
        return is_named, is_filled, is_repeated, is_few, is_numeric, -column.distinct, place

    others = [place for place, c in enumerate(columns) if c not in texts and not c.is_text]
    return fix | {"label_column": columns[max(others, key=rank)].name} if others else {}


def suggest_pairs(columns: list[Column]) -> dict[str, str]:
    """Suggest the two columns that are most alike, or a column of sentences and one of 1 and 0."""

    def shared_start(one: Column, other: Column) -> float:
        cells = zip(one.cells, other.cells, strict=False)
        return fmean(a != b and (a[:3] == b[:3] or a[-3:] == b[-3:]) for a, b in cells)

    texts = [column for column in columns if column.is_text] or _texts(columns)
    marks = [column for column in columns if set(column.cells) in ({"0", "1"}, {"True", "False"})]
    pair = max(combinations(texts, 2), key=lambda two: shared_start(*two), default=None)
    if pair and shared_start(*pair) > 0.5:
        bad_words = ("bad", "wrong", "ungram", "unacc", "incorr")
        good, bad = sorted(pair, key=lambda c: any(word in c.name.casefold() for word in bad_words))
        return {"good_column": good.name, "bad_column": bad.name}
    return suggest_text(columns) | {"label_column": marks[-1].name} if marks else {}
