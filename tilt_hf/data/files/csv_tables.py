"""This module parses CSV and TSV files, and detects their delimiter, header and title lines."""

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

from tilt_hf.data.files.refusals import BUILD_A_DATASET, error_with_fix, format_rows
from tilt_hf.errors import TiltError, add_note, require
from tilt_hf.reading import MAX_LINE, file_suffix, read_lines

_DELIMITERS = (",", ";", "\t", "|")
_HEADER_SEARCH_LINES = 30
_MAX_LINES_PER_ROW = 100_000
_MAX_COLUMN_NAME_LENGTH = 60
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")
_OPEN_CELL = re.compile(r'(^|\t)"(""|[^"])*+$')

NumberedLines = Iterable[tuple[int, str]]


@dataclass(frozen=True, kw_only=True)
class TableFormat:
    """The settings that say how a table file is written. Any that is None is detected."""

    encoding: str | None = None
    column_names: tuple[str, ...] | None = None
    delimiter: str | None = None
    skiprows: int | None = None


class MissingColumn(TiltError):
    """A table lacks a requested column. `advice.py` adds the first rows and suggested flags."""

    def __init__(self, where: object, column: str) -> None:
        super().__init__(f"{where} has no column {column!r}.")
        self.column = column


def find_column(requested: str, names: Iterable[str], where: object) -> str:
    """Return the item of `names` that `requested` refers to, by name in any case or by number."""
    names = list(names)
    matches = [name for name in names if name == requested]
    matches = matches or [name for name in names if name.strip().casefold() == requested.casefold()]
    require(
        len(matches) < 2,
        f"{where} has more than one column {requested!r}. Give each column a different name.",
    )
    if matches:
        return matches[0]
    if requested.isdecimal() and int(requested) < len(names):
        return names[int(requested)]
    raise MissingColumn(where, requested)


def is_number(cell: object) -> bool:
    """Return whether a cell holds a finite number, such as `3`, `-0.5` or `1e3`."""
    return bool(_NUMBER.fullmatch(str(cell)))


def separated_rows(
    path: Path, columns: Sequence[str], table_format: TableFormat
) -> Iterator[tuple[str, list[str]]]:
    """Yield the location of each row of a CSV or TSV file, and its cells in `columns`.

    Blank rows are skipped. A row with the wrong number of cells raises `TiltError`.
    """
    top_lines, later_lines = _top_lines(path, table_format)
    if not top_lines:
        return
    require(
        file_suffix(path) != ".xml" and not top_lines[0][1].lstrip().startswith("<?xml"),
        f"{path} holds XML, which cannot be read as a table. {BUILD_A_DATASET}",
    )
    title_count, delimiter = _find_header(
        path, [line for _, line in top_lines], columns, table_format
    )
    rows = _parse_rows(path, chain(top_lines[title_count:], later_lines), delimiter)
    first_rows = list(islice(rows, _HEADER_SEARCH_LINES))
    where = f"{path}, line {first_rows[0][0]}"
    first_cells = [cells for _, cells in first_rows]
    header, has_header = _read_header(first_cells, columns, table_format, where)
    if not has_header and (fix := delimiter_fix(path, table_format)):
        raise error_with_fix(
            f"{path} has no header, and more than one character could separate its cells. With "
            f"{delimiter!r}, its first rows are:{format_rows(first_cells)}Name the character with "
            "--delimiter. If these rows are right, pass:",
            fix,
        )
    indices = [header.index(find_column(name, header, where)) for name in columns]
    if title_count:
        lines = "1 line" if title_count == 1 else f"{title_count} lines"
        add_note(f"{path.name}: skipped {lines} above the header.")

    width = 1 + max(index for index, name in enumerate(header) if name.strip())
    # Empty cells may trail a row. In a table of one column, "Dear Sir," would then lose its comma.
    max_cells = 1 if len(header) == 1 else math.inf
    min_cells = width
    long_rows: list[int] = []  # the lines of the rows that have more cells than most
    usual_width = width
    if table_format.column_names and not has_header:
        # The last of the given names may be for extra cells that only a few rows have.
        usual_width = mode(len(cells) for cells in first_cells if cells)
        min_cells = max(min(width, usual_width), 1 + max(indices, default=0))
    prefix = f"{path}, line "
    for number, row in chain(first_rows[has_header:], rows):
        if len(row) <= max_cells and not any(map(str.strip, row)):
            continue
        is_long = len(row) > max_cells or "".join(row[width:]).strip()
        if is_long or len(row) < min_cells:
            raise _row_width_error(f"{prefix}{number}", row, header[:width], has_header, delimiter)
        if row == header and has_header and width > 1:
            raise TiltError(
                f"{prefix}{number}: this repeats the header, as happens when two tables are "
                "concatenated. Delete this line."
            )
        if usual_width < len(row) and "".join(row[usual_width:]).strip():
            long_rows.append(number)
        yield f"{prefix}{number}", [row[index] for index in indices]
    if long_rows:
        add_note(
            f"{path.name}: rows with more than the usual {usual_width} cells: {len(long_rows):,}, "
            f"the first on line {long_rows[0]}. If a text in such a row contains {delimiter!r}, it "
            "is cut there. To keep it whole, put quotes around it."
        )


def _row_width_error(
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
    advice = "If the extra cells are columns that can be ignored, and not part of a text, pass:"
    return error_with_fix(f"{message} {advice}", {"column_names": names})


def first_separated_rows(
    path: Path, table_format: TableFormat, count: int
) -> tuple[list[str] | None, list[list[str]]]:
    """Return the header of a CSV or TSV file, or None if it has none, and its first rows."""
    top, later_lines = _top_lines(path, table_format)
    if not top:
        return None, []
    delimiter = table_format.delimiter or _likeliest_delimiter(path, [line for _, line in top])
    title_count = title_lines(path, table_format)
    top = [(number, line) for number, line in top if number > title_count]
    rows = []
    try:
        for _, row in islice(_parse_rows(path, chain(top, later_lines), delimiter), count + 1):
            rows += [row] if any(map(str.strip, row)) else []
    except TiltError:
        rows = rows or [line.split(delimiter) for _, line in top]  # for display only
    if not rows or (
        table_format.column_names and not _has_given_column_name(rows[0], table_format)
    ):
        return list(table_format.column_names or ()) or None, rows
    return (rows[0], rows[1:]) if _may_be_header(rows) else (None, rows)


def title_lines(path: Path, table_format: TableFormat) -> int:
    """Return how many lines, such as a title, come before the first row of a table.

    The table starts at the first row that has the usual number of cells. A spreadsheet pads a
    title to that width, so a row with only its first cell filled does not count, unless that is
    usual too. The result is 0 if the user has set `skiprows`.
    """
    top = _top_lines(path, table_format)[0]
    if table_format.skiprows is not None or not top:
        return 0
    delimiter = table_format.delimiter or _likeliest_delimiter(path, [line for _, line in top])
    shapes: dict[int, tuple[int, bool]] = {}  # each row's width, and whether it fills a later cell
    with suppress(TiltError):
        for number, row in _parse_rows(path, top, delimiter):
            if any(map(str.strip, row)):
                shapes[number] = (len(row), any(map(str.strip, row[1:])))
    width, fills_later_cells = mode(shapes.values()) if shapes else (0, False)
    usual_shapes = {(width, fills_later_cells), (width, True)}
    first = next((number for number, shape in shapes.items() if shape in usual_shapes), top[0][0])
    return first - 1 if first > top[0][0] else 0


def _top_lines(
    path: Path, table_format: TableFormat
) -> tuple[list[tuple[int, str]], NumberedLines]:
    """Return the first lines of a file, which may hold the header, and the lines after them."""
    numbered = islice(read_lines(path, table_format.encoding), table_format.skiprows, None)
    first = next(((number, line) for number, line in numbered if line.strip()), None)
    return [first, *islice(numbered, _HEADER_SEARCH_LINES)] if first else [], numbered


def _split_line(line: str, delimiter: str) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    return next(csv.reader([line], delimiter=delimiter), [])


def _find_header(
    path: Path, top: list[str], columns: Sequence[str], table_format: TableFormat
) -> tuple[int, str]:
    """Return the index of the first line that names `columns`, or 0, and the delimiter."""
    default_delimiter = "," if file_suffix(path) == ".csv" else "\t"
    requested = {name.casefold() for name in columns}
    is_unnamed = table_format.column_names or all(map(str.isdecimal, columns))
    widths_above: set[int] = set()
    candidates = top if table_format.skiprows is None else top[:1]
    for index, line in enumerate([] if is_unnamed else candidates):
        delimiter = table_format.delimiter or max((default_delimiter, *_DELIMITERS), key=line.count)
        cells = [cell.strip().casefold() for cell in _split_line(line, delimiter)]
        width = sum(map(bool, cells))
        if requested <= set(cells):
            is_second_header = index == 1 and len(requested) > 1
            if width > 1 and widths_above == {width} and not is_second_header:
                break  # The table began above, so this line is one of its rows.
            return index, delimiter
        widths_above.add(width)
    return 0, table_format.delimiter or _likeliest_delimiter(path, top)


def _possible_delimiters(path: Path, top: list[str]) -> list[str]:
    """Return the characters that may separate a table's cells, with the likeliest first.

    Sentences that each contain a comma would mislead a plain count. So a character that is usually
    followed by a space is treated as punctuation if another character fits too. Tabs always win,
    except in a file whose name ends in .csv.
    """
    lines = [line.strip(" ") for line in top if line.strip()]
    is_csv = file_suffix(path) == ".csv"

    def fits(delimiter: str) -> bool:
        widths = Counter(len(_split_line(line, delimiter)) for line in lines)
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


def delimiter_fix(path: Path, table_format: TableFormat) -> dict[str, str]:
    """Return `{"delimiter": likeliest}` if several characters could separate the cells, or {}."""
    top = [line for _, line in _top_lines(path, table_format)[0]]
    likeliest, *others = _possible_delimiters(path, top)
    return (
        {"delimiter": likeliest.replace("\t", r"\t")}
        if others and not table_format.delimiter
        else {}
    )


def _read_header(
    rows: list[list[str]], columns: Sequence[str], table_format: TableFormat, where: str
) -> tuple[list[str], bool]:
    """Return the names of a table's columns, and whether its first row holds them."""
    first = rows[0]
    width = len(rows[0])
    is_numbered = all(name.isdecimal() and int(name) < width for name in columns)
    if table_format.column_names:
        has_header = table_format.skiprows is None and _has_given_column_name(first, table_format)
    else:
        has_header = not is_numbered or _is_pandas_header(first)
    if has_header:
        # If a name recurs in its own column, the first row is data and not a header.
        for name in columns:
            column = first.index(find_column(name, first, where))
            copies = sum(row[column : column + 1] == [first[column]] for row in rows[1:])
            if copies > 1 and first not in rows[1:] and not _is_pandas_header(first):
                raise MissingColumn(where, name)
        return first, True
    if table_format.skiprows is None and _has_word_above_numbers(rows):
        raise error_with_fix(
            f"{where}: this line looks like a header, but the columns were given by number or "
            "with --column_names, which is for a table that has no header. The first rows were "
            f"parsed as:{format_rows(rows)}If this line is data, pass --skiprows 0. To skip it, "
            "pass:",
            {"skiprows": int(where.rpartition(" ")[2])},
        )
    return list(table_format.column_names or map(str, range(width))), False


def _has_given_column_name(row: list[str], table_format: TableFormat) -> bool:
    names = {name.casefold() for name in table_format.column_names or () if not name.isdecimal()}
    return any(cell.strip().casefold() in names for cell in row)


def _is_pandas_header(row: list[str]) -> bool:
    """Return whether a row is `0,1,2,...`, the header that pandas writes for unnamed columns."""
    cells = row[1:] if row[:1] == [""] else row
    return len(cells) > 1 and cells == list(map(str, range(len(cells))))


def _has_word_above_numbers(rows: list[list[str]]) -> bool:
    """Return whether the first row has a word above a column that holds only numbers."""
    full = [row for row in rows[1:] if len(row) == len(rows[0])]
    return len(full) > 1 and any(
        cell.strip() and not is_number(cell) and all(is_number(row[column]) for row in full)
        for column, cell in enumerate(rows[0])
    )


def _may_be_header(rows: list[list[str]]) -> bool:
    """Return whether the first row could be a header.

    It could not if it holds a number, a sentence, or a value that recurs in the same column.
    """
    if _is_pandas_header(rows[0]) or _has_word_above_numbers(rows):
        return True
    return not any(
        is_number(cell)
        or len(cell) > _MAX_COLUMN_NAME_LENGTH
        or len(cell.split()) > 4
        or (cell and any(row[column : column + 1] == [cell] for row in rows[1:]))
        for column, cell in enumerate(rows[0])
    )


def _parse_rows(
    path: Path, numbered: NumberedLines, delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row, with the number of the line on which it starts."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    start = 0  # the first line of the row that is being parsed, or 0 between two rows

    def lines_for_reader() -> Iterator[str]:
        nonlocal start
        for number, line in _quote_tsv_lines(path, numbered) if delimiter == "\t" else numbered:
            start = start or number
            if number - start > _MAX_LINES_PER_ROW:
                raise csv.Error(f"a quote is still open after {_MAX_LINES_PER_ROW:,} lines")
            yield line + "\n"

    try:
        for row in csv.reader(lines_for_reader(), delimiter=delimiter, strict=True):
            yield start, row
            start = 0
    except csv.Error as error:
        raise TiltError(
            f"{path}, line {start}: the quotes do not match ({error}). If a cell contains a "
            "quotation mark, write that mark twice and put quotes around the whole cell."
        ) from None


def _quote_tsv_lines(path: Path, numbered: NumberedLines) -> Iterator[tuple[int, str]]:
    """Yield the lines of a TSV file, with quotes added so that `csv.reader` parses them correctly.

    A quotation mark that is still open at the end of a line is treated as text. But if the lines
    have too few cells to be complete rows, the mark starts a cell that spans several lines. In a
    table of one column these two cases look the same, so an open mark raises `TiltError`.
    """
    open_quote_line = 0
    tabs_per_row = None
    is_in_cell = False
    remaining = tee(numbered, 1)[0]
    for number, line in remaining:
        tabs_per_row = line.rstrip("\t").count("\t") if tabs_per_row is None else tabs_per_row
        if is_in_cell or '"' not in line:
            is_in_cell ^= line.count('"') % 2 == 1
            open_quote_line = 0 if "\t" in line else open_quote_line
            yield number, line
            continue
        if line.count('"') % 2 and _OPEN_CELL.search(line):
            next_line = next((text for _, text in tee(remaining)[1] if text.strip()), line)
            if is_in_cell := min(line.count("\t"), next_line.count("\t")) < tabs_per_row:
                yield number, line
                continue
        unescaped = line.replace('""', "")
        require(
            not (open_quote_line and re.fullmatch(r'[^"\t]*"', unescaped)),
            f"{path}, line {open_quote_line}: the quote that opens here closes on line {number}, "
            "so these lines may be one row or several. Save the table as CSV or JSON Lines.",
        )
        if '"' in unescaped or "\t" in unescaped:
            open_quote_line = number if re.fullmatch(r'"[^"\t]*', unescaped) else 0
        yield number, _escape_stray_quotes(line)


def _escape_stray_quotes(line: str) -> str:
    """Quote each cell of a TSV line whose quotation marks are not valid CSV quoting.

    Most TSV files use no quoting at all, so such marks are part of the text.
    """
    try:
        next(csv.reader([line], delimiter="\t", strict=True))
    except csv.Error:
        return "\t".join('"' + cell.replace('"', '""') + '"' for cell in line.split("\t"))
    return line
