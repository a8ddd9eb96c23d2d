"""CSV and TSV as people save them: any common separator, and perhaps a title above the header."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from tilt_hf.errors import TiltError, require
from tilt_hf.notes import note
from tilt_hf.reading import MAX_LINE, lines, suffix

_SEPARATORS = (",", ";", "\t", "|")
_ABOVE_HEADER = 30  # lines at most
_LINES_IN_A_ROW = 100_000


class NoColumn(TiltError):
    def __init__(self, cause: str, cure: str = "", names: Sequence[str] = ()) -> None:
        super().__init__(f"{cause} {cure}".strip())
        self.cause = cause
        self.names = list(names)  # of the columns that the table does have


def find_column(wanted: str, names: Iterable[str], where: object) -> str:
    """The name that is `wanted`, exactly or but for case and surrounding spaces."""
    names = list(names)
    if wanted in names:
        found = [name for name in names if name == wanted]
    else:
        found = [name for name in names if name.strip().casefold() == wanted.casefold()]
    require(len(found) < 2, f"{where} has more than one column {wanted!r}.")
    if not found:
        only = ", ".join(map(repr, names[:20]))[:300]
        cure = "Name the right one with --text_column or --label_column."
        raise NoColumn(f"{where} has no column {wanted!r}, only {only}.", cure, names)
    return found[0]


def separated_rows(
    path: Path, columns: Sequence[str], encoding: str | None
) -> Iterator[tuple[str, list[str]]]:
    """Where each row is, and its cells under `columns`. Only blank rows are skipped."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    numbered = lines(path, encoding)
    start = next(((number, line) for number, line in numbered if line.strip()), None)
    if start is None:
        return
    top = [start, *islice(numbered, _ABOVE_HEADER)]
    above, delimiter = _find_header(path, [line for _, line in top], columns)
    rest = chain(top[above:], numbered)
    prepared = _tab_lines(path, rest) if delimiter == "\t" else (line for _, line in rest)
    begun = 0  # lines before the row that is being read

    def fed() -> Iterator[str]:
        for count, line in enumerate(prepared):
            if count - begun > _LINES_IN_A_ROW:
                raise csv.Error(f"one is still open after {_LINES_IN_A_ROW:,} lines")
            yield line + "\n"

    def rows() -> Iterator[list[str]]:
        nonlocal begun
        reader = csv.reader(fed(), delimiter=delimiter, strict=True)
        for row in reader:
            yield row
            begun = reader.line_num

    def where() -> str:
        return f"{path}, line {top[above][0] + begun}"

    try:
        header = next(table := rows())
        indices = [header.index(find_column(name, header, where())) for name in columns]
        named = 1 + max(index for index, name in enumerate(header) if name.strip())
        most = 1 if len(header) == 1 else math.inf  # or "Dear Sir," would lose its comma
        if above:
            note(f"{path.name}: skipped {above} line{'s' if above > 1 else ''} above the header.")
        for row in table:
            if len(row) <= most and not any(cell.strip() for cell in row):
                continue
            require(
                named <= len(row) <= most and not any(map(str.strip, row[named:])),
                f"{where()}: {len(row)} fields under a header of {named}. "
                f"Put quotes around text that has {delimiter!r} in it.",
            )
            require(
                row != header or named == 1,
                f"{where()}: this repeats the header. Delete it, if two tables were joined here.",
            )
            yield where(), [row[index] for index in indices]
    except csv.Error as error:
        raise TiltError(f"{where()}: the quotes do not match ({error}).") from None


def _find_header(path: Path, top: list[str], columns: Sequence[str]) -> tuple[int, str]:
    """The first line that names the columns, and its separator. Failing that, the first line."""
    usual = "," if suffix(path) == ".csv" else "\t"
    wanted = {name.casefold() for name in columns}
    widths: set[int] = set()  # of the lines above
    for index, line in enumerate(top):
        delimiter = max((usual, *_SEPARATORS), key=line.count)
        cells = [c.strip().casefold() for c in next(csv.reader([line], delimiter=delimiter), [])]
        width = sum(map(bool, cells))
        if wanted <= set(cells):
            if width > 1 and widths == {width}:  # those were a table, and this is its row
                break
            return index, delimiter
        widths.add(width)
    return 0, max((usual, *_SEPARATORS), key=top[0].count)


def _tab_lines(path: Path, numbered: Iterable[tuple[int, str]]) -> Iterator[str]:
    """In one column, a quoted cell of several lines looks just like rows with stray quotes."""
    opened = 0
    for number, line in numbered:
        bare = line.replace('""', "")
        require(
            not (opened and re.fullmatch(r'[^"\t]*"', bare)),
            f"{path}, line {opened}: the quote that opens here closes on line {number}, so this "
            "may be one row or several. Save the table as CSV or JSON Lines.",
        )
        if '"' in bare or "\t" in bare:
            opened = number if re.fullmatch(r'"[^"\t]*', bare) else 0
        yield _quoted_within_its_line(line)


def _quoted_within_its_line(line: str) -> str:
    """Most TSV is not quoted at all, so a quotation mark that breaks the quoting rules is text."""
    try:
        next(csv.reader([line], delimiter="\t", strict=True))
    except csv.Error:
        return "\t".join('"' + cell.replace('"', '""') + '"' for cell in line.split("\t"))
    return line
