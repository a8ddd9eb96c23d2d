"""CSV and TSV as people save them: any common delimiter, with a header, a title or neither."""

import csv
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, tee
from pathlib import Path
from statistics import mode

from tilt_hf.data.files.refusals import error_with_fix, format_rows
from tilt_hf.errors import TiltError, add_note, require
from tilt_hf.reading import MAX_LINE, file_suffix, read_lines

_DELIMITERS = (",", ";", "\t", "|")
_TOP_LINES = 30  # in which the header is looked for
_LINES_IN_A_ROW = 100_000
_LONGEST_NAME = 60  # characters of a column's name
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_OPEN_CELL = re.compile(r'(^|\t)"(""|[^"])*+$')

NumberedLines = Iterable[tuple[int, str]]


@dataclass(frozen=True, kw_only=True)
class TableFormat:
    """What the user has said about how a table is written. The rest is detected."""

    encoding: str | None = None
    column_names: tuple[str, ...] | None = None
    delimiter: str | None = None
    skiprows: int | None = None


class MissingColumn(TiltError):
    """A table lacks a column that was asked for. `advice.py` turns this into a full refusal."""

    def __init__(self, where: object, column: str) -> None:
        super().__init__(f"{where} has no column {column!r}.")
        self.column = column


def find_column(wanted: str, names: Iterable[str], where: object) -> str:
    """Return the column that `wanted` stands for: by its name, in any case, or by its number."""
    names = list(names)
    matches = [name for name in names if name == wanted]
    matches = matches or [name for name in names if name.strip().casefold() == wanted.casefold()]
    require(len(matches) < 2, f"{where} has more than one column {wanted!r}.")
    if matches:
        return matches[0]
    if wanted.isdecimal() and int(wanted) < len(names):
        return names[int(wanted)]
    raise MissingColumn(where, wanted)


def is_number(cell: object) -> bool:
    """Return whether a cell spells a finite number."""
    return bool(_NUMBER.fullmatch(str(cell)))


def separated_rows(
    path: Path, columns: Sequence[str], form: TableFormat
) -> Iterator[tuple[str, list[str]]]:
    """Yield where each row is, and its cells under `columns`. Only blank rows are skipped."""
    top, rest = _top_lines(path, form)
    if not top:
        return
    above, delimiter = _find_header(path, [line for _, line in top], columns, form)
    rows = _parsed(path, chain(top[above:], rest), delimiter)
    first = list(islice(rows, _TOP_LINES))
    where = f"{path}, line {first[0][0]}"
    first_cells = [cells for _, cells in first]
    header, has_header = _header(first_cells, columns, form, where)
    if not has_header and (fix := delimiter_fix(path, form)):
        raise error_with_fix(
            f"{path} has no header, and more than one character could separate its cells. With "
            f"{delimiter!r}, its first rows are:{format_rows(first_cells)}Name the character with "
            "--delimiter. If these rows are right, pass:",
            fix,
        )
    indices = [header.index(find_column(name, header, where)) for name in columns]
    if above:
        add_note(f"{path.name}: skipped {above} line{'s' if above > 1 else ''} above the header.")

    width = 1 + max(index for index, name in enumerate(header) if name.strip())
    widest = 1 if len(header) == 1 else math.inf  # or "Dear Sir," would lose its comma
    fewest = width
    if form.column_names and not has_header:  # the last names may be for cells that few rows have
        usual_width = mode(len(cells) for cells in first_cells if cells)
        fewest = max(min(width, usual_width), 1 + max(indices, default=0))
    place = f"{path}, line "
    for number, row in chain(first[has_header:], rows):
        if len(row) <= widest and not any(map(str.strip, row)):
            continue
        is_long = len(row) > widest or "".join(row[width:]).strip()
        if is_long or len(row) < fewest:
            raise _wrong_width(f"{place}{number}", row, header[:width], has_header, delimiter)
        if row == header and has_header and width > 1:
            raise TiltError(
                f"{place}{number}: this repeats the header. Delete it, if two tables were joined."
            )
        yield f"{place}{number}", [row[index] for index in indices]


def _wrong_width(
    where: str, row: list[str], header: list[str], has_header: bool, delimiter: str
) -> TiltError:
    message = (
        f"{where}: this row has {len(row)} cells, but the table has {len(header)} columns. It was "
        f"parsed as:{format_rows([row], header)}Put quotes around text that has {delimiter!r} in "
        "it. If another character separates the cells, name it with --delimiter."
    )
    if has_header or delimiter != "\t" or len(row) < len(header):
        return TiltError(message)
    names = ",".join([*header, *map(str, range(len(header), len(row)))])
    advice = "If the extra cells are columns that can be ignored, and no part of the text, pass:"
    return error_with_fix(f"{message} {advice}", {"column_names": names})


def first_separated_rows(
    path: Path, form: TableFormat, count: int
) -> tuple[list[str] | None, list[list[str]]]:
    """Return a table's header, or None if it seems to have none, and its first `count` rows."""
    top, rest = _top_lines(path, form)
    if not top:
        return None, []
    delimiter = form.delimiter or _likeliest_delimiter(path, [line for _, line in top])
    above = title_lines(path, form)
    top, rows = [(number, line) for number, line in top if number > above], []
    try:
        for _, row in islice(_parsed(path, chain(top, rest), delimiter), count + 1):
            rows += [row] if any(map(str.strip, row)) else []
    except TiltError:
        rows = rows or [line.split(delimiter) for _, line in top]  # they are only to be shown
    if not rows or (form.column_names and not _has_a_name(rows[0], form)):
        return list(form.column_names or ()) or None, rows
    return (rows[0], rows[1:]) if _may_be_header(rows) else (None, rows)


def title_lines(path: Path, form: TableFormat) -> int:
    """Count the lines above the first row of the usual width, unless the user has counted them."""
    top = _top_lines(path, form)[0]
    if form.skiprows is not None or not top:
        return 0
    delimiter = form.delimiter or _likeliest_delimiter(path, [line for _, line in top])
    widths: dict[int, int] = {}
    with suppress(TiltError):
        for number, row in _parsed(path, top, delimiter):
            widths |= {number: len(row)} if any(map(str.strip, row)) else {}
    usual = mode(widths.values()) if widths else 0
    first = next((number for number, width in widths.items() if width == usual), top[0][0])
    return first - 1 if first > top[0][0] else 0


def _top_lines(path: Path, form: TableFormat) -> tuple[list[tuple[int, str]], NumberedLines]:
    """Return the lines where the header may be, from the first that is not blank, and the rest."""
    numbered = islice(read_lines(path, form.encoding), form.skiprows, None)
    first = next(((number, line) for number, line in numbered if line.strip()), None)
    return [first, *islice(numbered, _TOP_LINES)] if first else [], numbered


def _cells(line: str, delimiter: str) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    return next(csv.reader([line], delimiter=delimiter), [])


def _find_header(
    path: Path, top: list[str], columns: Sequence[str], form: TableFormat
) -> tuple[int, str]:
    """Return the place of the first line that names the columns, or else 0, and the delimiter."""
    usual = "," if file_suffix(path) == ".csv" else "\t"
    wanted = {name.casefold() for name in columns}
    is_unnamed = form.column_names or all(map(str.isdecimal, columns))
    widths_above: set[int] = set()
    for index, line in enumerate([] if is_unnamed else top[: None if form.skiprows is None else 1]):
        delimiter = form.delimiter or max((usual, *_DELIMITERS), key=line.count)
        cells = [cell.strip().casefold() for cell in _cells(line, delimiter)]
        width = sum(map(bool, cells))
        if wanted <= set(cells):
            is_second_header = index == 1 and len(wanted) > 1
            if width > 1 and widths_above == {width} and not is_second_header:
                break  # the lines above were a table, and this is its row
            return index, delimiter
        widths_above.add(width)
    return 0, form.delimiter or _likeliest_delimiter(path, top)


def _possible_delimiters(path: Path, top: list[str]) -> list[str]:
    """Return the characters that may separate a table's cells, with the likeliest first.

    Counting alone would be misled by sentences that each have a comma. So a character that always
    has a space after it is taken for punctuation if another fits, and tabs win outside a .csv file.
    """
    lines = [line.strip(" ") for line in top if line.strip()]
    is_csv = file_suffix(path) == ".csv"

    def fits(delimiter: str) -> bool:
        widths = Counter(len(_cells(line, delimiter)) for line in lines)
        counts = [count for width, count in widths.items() if width > 1]
        # Prose has no tabs, so they count even where the rows differ in length.
        fitting_lines = sum(counts) if delimiter == "\t" else max(counts, default=0)
        return 2 * fitting_lines > len(lines)

    def is_punctuation(delimiter: str) -> bool:
        unspaced = re.compile(f"{re.escape(delimiter)}[^ ]")
        return delimiter != "\t" and 2 * sum(bool(unspaced.search(x)) for x in lines) <= len(lines)

    fitting = list(filter(fits, reversed(_DELIMITERS)))
    if "\t" in fitting and not is_csv:
        return ["\t"]
    separators = [delimiter for delimiter in fitting if not is_punctuation(delimiter)]
    return separators or fitting or ["," if is_csv else "\t"]


def _likeliest_delimiter(path: Path, top: list[str]) -> str:
    return _possible_delimiters(path, top)[0]


def delimiter_fix(path: Path, form: TableFormat) -> dict[str, str]:
    """Return the likeliest `delimiter` setting if several characters fit a table, or else {}."""
    top = [line for _, line in _top_lines(path, form)[0]]
    likeliest, *others = _possible_delimiters(path, top)
    return {"delimiter": likeliest.replace("\t", r"\t")} if others and not form.delimiter else {}


def _header(
    rows: list[list[str]], columns: Sequence[str], form: TableFormat, where: str
) -> tuple[list[str], bool]:
    """Return the names of a table's columns, and whether its first row holds them."""
    first, width = rows[0], len(rows[0])
    is_numbered = all(name.isdecimal() and int(name) < width for name in columns)
    if form.column_names:
        has_header = form.skiprows is None and _has_a_name(first, form)
    else:
        has_header = not is_numbered or _is_pandas_header(first)
    if has_header:
        for name in columns:  # a row of data was taken for the header, if its cell comes again
            column = first.index(find_column(name, first, where))
            copies = sum(row[column : column + 1] == [first[column]] for row in rows[1:])
            if copies > 1 and first not in rows[1:] and not _is_pandas_header(first):
                raise MissingColumn(where, name)
        return first, True
    if form.skiprows is None and _names_numbers(rows):
        raise error_with_fix(
            f"{where}: this looks like a header, but the columns were given as for a table that "
            f"has none. The first rows were parsed as:{format_rows(rows)}If that line is data, "
            "pass --skiprows 0. To skip it, pass:",
            {"skiprows": int(where.rpartition(" ")[2])},
        )
    return list(form.column_names or map(str, range(width))), False


def _has_a_name(row: list[str], form: TableFormat) -> bool:
    names = {name.casefold() for name in form.column_names or () if not name.isdecimal()}
    return any(cell.strip().casefold() in names for cell in row)


def _is_pandas_header(row: list[str]) -> bool:
    """Return whether this is what pandas writes above columns that have no names."""
    cells = row[1:] if row[:1] == [""] else row
    return len(cells) > 1 and cells == list(map(str, range(len(cells))))


def _names_numbers(rows: list[list[str]]) -> bool:
    """Return whether the first row has a word above a column that holds only numbers."""
    full = [row for row in rows[1:] if len(row) == len(rows[0])]
    return len(full) > 1 and any(
        cell.strip() and not is_number(cell) and all(is_number(row[column]) for row in full)
        for column, cell in enumerate(rows[0])
    )


def _may_be_header(rows: list[list[str]]) -> bool:
    """Return False if the first row has a number, a sentence, or a value that comes again."""
    if _is_pandas_header(rows[0]) or _names_numbers(rows):
        return True
    return not any(
        is_number(cell)
        or len(cell) > _LONGEST_NAME
        or len(cell.split()) > 4
        or (cell and any(row[column : column + 1] == [cell] for row in rows[1:]))
        for column, cell in enumerate(rows[0])
    )


def _parsed(path: Path, numbered: NumberedLines, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row, with the number of the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    start = 0  # of the row that is being parsed, or 0 between two rows

    def fed() -> Iterator[str]:
        nonlocal start
        for number, line in _tab_lines(path, numbered) if delimiter == "\t" else numbered:
            start = start or number
            if number - start > _LINES_IN_A_ROW:
                raise csv.Error(f"one is still open after {_LINES_IN_A_ROW:,} lines")
            yield line + "\n"

    try:
        for row in csv.reader(fed(), delimiter=delimiter, strict=True):
            yield start, row
            start = 0
    except csv.Error as error:
        raise TiltError(
            f"{path}, line {start}: the quotes do not match ({error}). Put quotes around a cell "
            "that has a quotation mark, and double that mark."
        ) from None


def _tab_lines(path: Path, numbered: NumberedLines) -> Iterator[tuple[int, str]]:
    """Yield lines of TSV, quoted where they need it.

    A quote that is open at the end of a line is text, unless the lines have too few cells to be
    rows. In a table of one column, a quoted cell of several lines looks just like rows with stray
    quotation marks, so that is refused.
    """
    opened, tabs, is_in_cell = 0, None, False
    remaining = tee(numbered, 1)[0]
    for number, line in remaining:
        tabs = line.rstrip("\t").count("\t") if tabs is None else tabs
        if is_in_cell or '"' not in line:
            is_in_cell ^= line.count('"') % 2 == 1
            opened = 0 if "\t" in line else opened
            yield number, line
            continue
        if line.count('"') % 2 and _OPEN_CELL.search(line):
            after = next((text for _, text in tee(remaining)[1] if text.strip()), line)
            if is_in_cell := min(line.count("\t"), after.count("\t")) < tabs:
                yield number, line
                continue
        bare = line.replace('""', "")
        require(
            not (opened and re.fullmatch(r'[^"\t]*"', bare)),
            f"{path}, line {opened}: the quote that opens here closes on line {number}, so this "
            "may be one row or several. Save the table as CSV or JSON Lines.",
        )
        if '"' in bare or "\t" in bare:
            opened = number if re.fullmatch(r'"[^"\t]*', bare) else 0
        yield number, _quoted_within_its_line(line)


def _quoted_within_its_line(line: str) -> str:
    """Most TSV is not quoted at all, so a quotation mark that breaks the quoting rules is text."""
    try:
        next(csv.reader([line], delimiter="\t", strict=True))
    except csv.Error:
        return "\t".join('"' + cell.replace('"', '""') + '"' for cell in line.split("\t"))
    return line
