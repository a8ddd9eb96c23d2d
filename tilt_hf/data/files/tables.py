"""The columns of a table: JSON, JSON Lines, CSV, TSV, Parquet, or a split of a dataset."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, Protocol

from tilt_hf.data.files.csv_tables import (
    MissingColumn,
    TableFormat,
    find_column,
    first_separated_rows,
    separated_rows,
)
from tilt_hf.errors import TiltError, collecting_notes, require
from tilt_hf.reading import file_suffix, open_bytes, read_lines

FLARE_STRINGS = "main.tok"
# FLaRe and TweetEval keep texts and their labels in two files, line by line. Their names end so.
_LABEL_FILES = {FLARE_STRINGS: "labels.txt", "_text.txt": "_labels.txt"}
_JSON = (".json", ".jsonl", ".ndjson")
_DETECTED = TableFormat()


class DatasetSplit(Protocol):
    """A split that is no file: one of a dataset object, or of a dataset on the Hub."""

    @property
    def name(self) -> str: ...

    def rows(self) -> Iterator[dict[str, Any]]: ...

    def class_names(self, column: str) -> list[str] | None: ...


Part = Path | DatasetSplit  # what a split is read from
Row = tuple[str, list[Any]]  # where it is, for a message, and its cells


class NotRows(TiltError):
    """A JSON file holds something other than rows."""


def table_rows(part: Part, columns: Sequence[str], form: TableFormat = _DETECTED) -> Iterator[Row]:
    """Yield where each row of a table is, and its cells under `columns`, as they were written."""
    if isinstance(part, Path) and is_separated(part):
        return separated_rows(part, columns, form)
    return _cells(_records(part, form, columns), columns)


def first_rows(
    part: Part, form: TableFormat, count: int
) -> tuple[list[str] | None, list[list[Any]]]:
    """Return a table's header, or None if it seems to have none, and its first rows."""
    with collecting_notes():
        if isinstance(part, Path) and is_separated(part):
            return first_separated_rows(part, form, count)
        records = [record for _, record in islice(_records(part, form), count)]
    header = list(records[0]) if records else []
    return header, [[record.get(name) for name in header] for record in records]


def column_names(part: Part, form: TableFormat = _DETECTED) -> list[str]:
    """Return the names of a table's columns, or their numbers if it has no header."""
    is_file = isinstance(part, Path) and is_separated(part)
    header, rows = first_rows(part, form, 30 if is_file else 1)
    return header or [str(number) for number in range(len(rows[0]) if rows else 0)]


def has_columns(part: Part, columns: Sequence[str], form: TableFormat) -> bool:
    """Return whether a table has all of `columns`, and at least one row."""
    try:
        with collecting_notes():
            return next(table_rows(part, columns, form), None) is not None
    except (MissingColumn, NotRows):
        return False


def is_separated(path: Path) -> bool:
    """Return whether a table is CSV or the like, which any file is that has no other format."""
    return file_suffix(path) not in (*_JSON, ".parquet") and not label_file(path)


def label_file(path: Path) -> Path | None:
    """Return the file beside this one that has a label for each of its lines, if there is one."""
    for ending, other in _LABEL_FILES.items():
        partner = path.with_name(path.name.removesuffix(ending) + other)
        if path.name.endswith(ending) and partner.is_file():
            return partner
    return None


def as_text(value: object, where: object) -> str:
    """Return a cell as text. A list of whole numbers or of words is a sentence."""
    if isinstance(value, list) and all(type(word) in (int, str) for word in value):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        raise TiltError(f"{where}: the text is {value!r:.40}, which is not a string.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise TiltError(f"{where}: the text has half of a surrogate pair in it.") from None
    return value


def _cells(records: Iterable[tuple[str, dict[str, Any]]], columns: Sequence[str]) -> Iterator[Row]:
    for where, row in records:
        names = (name if name in row else find_column(name, row, where) for name in columns)
        yield where, [row[name] for name in names]


def _records(
    part: Part, form: TableFormat, columns: Sequence[str] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield where each row is, and the row by column. It has at least `columns`."""
    if not isinstance(part, Path):
        return ((f"{part}, row {number}", row) for number, row in enumerate(part.rows(), 1))
    if file_suffix(part) == ".parquet":
        return _parquet(part, columns)
    if file_suffix(part) in _JSON:
        return ((where, _record(row, where, form)) for where, row in _json(part, form.encoding))
    return _strings_and_labels(part, form.encoding)


def _record(row: object, where: str, form: TableFormat) -> dict[str, Any]:
    """Name the cells of a JSON row. A string, or an array of integers, is a text."""
    if isinstance(row, dict):
        return row
    if isinstance(row, list) and (form.column_names or any(type(cell) is not int for cell in row)):
        return dict(zip(form.column_names or map(str, range(len(row))), row, strict=False))
    require(isinstance(row, str | list), f"{where}: expected a JSON object, a string or an array.")
    return {"text": row}


def _json(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Yield the rows of one array, or else one row for each line."""
    numbered = ((number, line) for number, line in read_lines(path, encoding) if line.strip())
    first = list(islice(numbered, 2))
    if not first:
        return
    opening = first[0][1].strip()
    is_array = opening[0] == "[" and opening[1:].lstrip()[:1] in ("", "{", "[", '"')
    is_one_row = len(first) > 1 and opening.endswith("]") and first[1][1].lstrip()[0] == "["
    if (is_array and not is_one_row) or opening == "{":
        whole = _parsed("\n".join(line for _, line in read_lines(path, encoding)), path)
        if not is_array:
            raise NotRows(f"{path} holds one object. Save an array of rows, or one row a line.")
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(whole, 1))
    else:
        for number, line in chain(first, numbered):
            where = f"{path}, line {number}"
            yield where, _parsed(line, where)


def _parsed(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TiltError(
            f"{where}: expected one JSON object a line, or one array of them ({error})."
        ) from None


def _parquet(path: Path, columns: Sequence[str] | None) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as raw:
            file = pyarrow.parquet.ParquetFile(raw)
            names = file.schema_arrow.names
            wanted = {name: find_column(name, names, path) for name in columns or names}
            batches = file.iter_batches(1024, columns=list(set(wanted.values())))
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield f"{path}, row {number}", {name: row[key] for name, key in wanted.items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise TiltError(f"{path} is not a readable Parquet file ({error}).") from error


def _strings_and_labels(path: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Pair the lines of two files. An empty line is the empty string, which is an example too."""
    labels = label_file(path)
    assert labels is not None
    for string, label in zip_longest(read_lines(path, encoding), read_lines(labels, encoding)):
        if string and label:
            yield f"{path}, line {string[0]}", {"text": string[1], "label": label[1]}
        elif (string or label)[1].strip():
            raise TiltError(
                f"{path if string else labels}, line {(string or label)[0]}: {path.name} and "
                f"{labels.name} must have the same number of lines, but this one has no partner."
            )
