"""Named columns of JSON, JSON Lines, CSV, TSV, Parquet or a Hub dataset, as they were written."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from tilt_hf.data.files.csv_tables import NoColumn, find_column, separated_rows
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import collecting_notes
from tilt_hf.reading import TABLES, is_table, lines, open_bytes, suffix


class RowSource(Protocol):
    """A split that is no file: one of a dataset object, or of a dataset on the Hub."""

    @property
    def name(self) -> str: ...

    def rows(self) -> Iterator[dict[str, Any]]: ...


Part = Path | RowSource  # what a split is read from
Row = tuple[str, list[Any]]  # where it is, for a message, and its cells


def table_rows(part: Part, columns: Sequence[str], encoding: str | None = None) -> Iterator[Row]:
    if not isinstance(part, Path):
        return _cells(((f"{part}, row {n}", r) for n, r in enumerate(part.rows(), 1)), columns)
    kind = suffix(part)
    require(
        is_table(part) or kind == ".txt",
        f"{part} is not a table. Its name should end in {', '.join(TABLES)}.",
    )
    if kind in (".csv", ".tsv", ".txt"):  # the last is how a spreadsheet saves with tabs
        return separated_rows(part, columns, encoding)
    return _parquet(part, columns) if kind == ".parquet" else _cells(_json(part, encoding), columns)


def column_names(part: Part, encoding: str | None = None) -> list[str]:
    """Return the names of a table's columns, as its header or its first row has them."""
    if not isinstance(part, Path):
        return list(next(part.rows(), {}))
    try:
        next(table_rows(part, ["\0"], encoding), None)
    except NoColumn as error:
        return error.names
    return []


def has_columns(part: Part, columns: Sequence[str], encoding: str | None) -> bool:
    try:
        with collecting_notes():
            return next(table_rows(part, columns, encoding), None) is not None
    except NoColumn:
        return False


def as_text(value: object, where: object) -> str:
    """A list of whole numbers or of words is a sentence."""
    if isinstance(value, list) and all(type(word) in (int, str) for word in value):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        raise TiltError(f"{where}: the text is {value!r:.40}, which is not a string.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise TiltError(f"{where}: the text has half of a surrogate pair in it.") from None
    return value


def _cells(rows: Iterable[tuple[str, Any]], columns: Sequence[str]) -> Iterator[Row]:
    for where, row in rows:
        if isinstance(row, str) or (isinstance(row, list) and all(type(w) is int for w in row)):
            row = {"text": row}
        require(isinstance(row, dict), f"{where}: expected a JSON object, or an array of integers.")
        yield (
            where,
            [row[name if name in row else find_column(name, row, where)] for name in columns],
        )


def _json(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """The rows of one array, or else one row a line."""
    numbered = ((number, line) for number, line in lines(path, encoding) if line.strip())
    if not (first := next(numbered, None)):
        return
    opening = first[1].strip()
    is_array = opening[0] == "[" and opening[1:].lstrip()[:1] in ("", "{", "[", '"')
    if is_array or opening == "{":
        whole = _parsed("\n".join(line for _, line in lines(path, encoding)), path)
        if not is_array:
            raise NoColumn(f"{path} holds one object.", "Save an array of rows, or one row a line.")
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(whole, 1))
    else:
        for number, line in chain([first], numbered):
            yield f"{path}, line {number}", _parsed(line, f"{path}, line {number}")


def _parsed(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TiltError(
            f"{where}: expected one JSON object a line, or one array of them ({error})."
        ) from None


def _parquet(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as raw:
            file = pyarrow.parquet.ParquetFile(raw)
            names = [find_column(name, file.schema_arrow.names, path) for name in columns]
            batches = file.iter_batches(1024, columns=names)
            for number, row in enumerate(chain.from_iterable(b.to_pylist() for b in batches), 1):
                yield f"{path}, row {number}", [row[name] for name in names]
    except (pyarrow.ArrowException, OSError) as error:
        raise TiltError(f"{path} is not a readable Parquet file ({error}).") from error
