"""This module reads the rows of a table: JSON, JSON Lines, CSV, TSV, Parquet or a dataset."""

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
# The benchmarks FLaRe and TweetEval keep texts in one file and their labels in another, line by
# line. This maps the ending of the first file's name to the ending of the second's.
_LABEL_FILES = {FLARE_STRINGS: "labels.txt", "_text.txt": "_labels.txt"}
_JSON = (".json", ".jsonl", ".ndjson")
_DETECT_FORMAT = TableFormat()


class DatasetSplit(Protocol):
    """A split of a `datasets` object or of a Hub dataset, which is read like a table file."""

    @property
    def name(self) -> str: ...

    def rows(self) -> Iterator[dict[str, Any]]: ...

    def class_names(self, column: str) -> list[str] | None: ...


Part = Path | DatasetSplit  # one of the files or dataset splits that hold a split's rows
Row = tuple[str, list[Any]]  # a row's location, for error messages, and its cells


class NotRows(TiltError):
    """The error for a JSON file that does not hold the rows of a table."""


def table_rows(
    part: Part, columns: Sequence[str], table_format: TableFormat = _DETECT_FORMAT
) -> Iterator[Row]:
    """Yield the location of each row of a table, and its unconverted cells in `columns`."""
    if isinstance(part, Path) and is_separated(part):
        return separated_rows(part, columns, table_format)
    return _select_cells(_read_records(part, table_format, columns), columns)


def first_rows(
    part: Part, table_format: TableFormat, count: int
) -> tuple[list[str] | None, list[list[Any]]]:
    """Return a table's header, or None if it seems to have none, and its first rows."""
    with collecting_notes():
        if isinstance(part, Path) and is_separated(part):
            return first_separated_rows(part, table_format, count)
        records = [record for _, record in islice(_read_records(part, table_format), count)]
    header = list(records[0]) if records else []
    return header, [[record.get(name) for name in header] for record in records]


def column_names(part: Part, table_format: TableFormat = _DETECT_FORMAT) -> list[str]:
    """Return the names of a table's columns, or their numbers if it has no header."""
    is_file = isinstance(part, Path) and is_separated(part)
    header, rows = first_rows(part, table_format, 30 if is_file else 1)
    return header or [str(number) for number in range(len(rows[0]) if rows else 0)]


def has_columns(part: Part, columns: Sequence[str], table_format: TableFormat) -> bool:
    """Return whether a table has all of `columns`, and at least one row."""
    try:
        with collecting_notes():
            return next(table_rows(part, columns, table_format), None) is not None
    except (MissingColumn, NotRows):
        return False


def is_separated(path: Path) -> bool:
    """Return whether a table file is parsed as CSV or TSV, which is the default format."""
    return file_suffix(path) not in (*_JSON, ".parquet") and not label_file(path)


def label_file(path: Path) -> Path | None:
    """Return the file that holds a label for each line of `path`, or None if there is none."""
    for ending, label_ending in _LABEL_FILES.items():
        partner = path.with_name(path.name.removesuffix(ending) + label_ending)
        if path.name.endswith(ending) and partner.is_file():
            return partner
    return None


def as_text(value: object, where: object) -> str:
    """Return a cell as a string. A list of integers or of words is joined with spaces."""
    if isinstance(value, list) and all(type(word) in (int, str) for word in value):
        value = " ".join(map(str, value))
    if not isinstance(value, str):
        raise TiltError(
            f"{where}: the text is {value!r:.40}, which is not a string. Correct this row, or "
            "name another column with --text_column."
        )
    try:
        value.encode()
    except UnicodeEncodeError:
        raise TiltError(
            f"{where}: the text is not valid Unicode, because it contains half of a surrogate "
            "pair. Correct this row or delete it."
        ) from None
    return value


def _select_cells(
    records: Iterable[tuple[str, dict[str, Any]]], columns: Sequence[str]
) -> Iterator[Row]:
    for where, row in records:
        names = (name if name in row else find_column(name, row, where) for name in columns)
        yield where, [row[name] for name in names]


def _read_records(
    part: Part, table_format: TableFormat, columns: Sequence[str] | None = None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the location of each row, and the row as a dict that includes `columns`."""
    if not isinstance(part, Path):
        return ((f"{part}, row {number}", row) for number, row in enumerate(part.rows(), 1))
    if file_suffix(part) == ".parquet":
        return _read_parquet(part, columns)
    if file_suffix(part) in _JSON:
        return (
            (where, _as_record(row, where, table_format))
            for where, row in _read_json(part, table_format.encoding)
        )
    return _read_texts_and_labels(part, table_format.encoding)


def _as_record(row: object, where: str, table_format: TableFormat) -> dict[str, Any]:
    """Convert a JSON row to a dict. A string or an array of integers becomes the column `text`."""
    if isinstance(row, dict):
        return row
    if isinstance(row, list) and (
        table_format.column_names or any(type(cell) is not int for cell in row)
    ):
        return dict(zip(table_format.column_names or map(str, range(len(row))), row, strict=False))
    require(isinstance(row, str | list), f"{where}: expected a JSON object, a string or an array.")
    return {"text": row}


def _read_json(path: Path, encoding: str | None) -> Iterator[tuple[str, Any]]:
    """Yield the rows of a file that holds one JSON array, or one JSON value on each line."""
    numbered = ((number, line) for number, line in read_lines(path, encoding) if line.strip())
    first = list(islice(numbered, 2))
    if not first:
        return
    opening = first[0][1].strip()
    is_array = opening[0] == "[" and opening[1:].lstrip()[:1] in ("", "{", "[", '"')
    is_one_row = len(first) > 1 and opening.endswith("]") and first[1][1].lstrip()[0] == "["
    if (is_array and not is_one_row) or opening == "{":
        whole = _parse_json("\n".join(line for _, line in read_lines(path, encoding)), path)
        if not is_array:
            raise NotRows(
                f"{path} holds one JSON object, and not rows. Save the data as an array of rows, "
                "or with one row on each line."
            )
        yield from ((f"{path}, row {number}", row) for number, row in enumerate(whole, 1))
    else:
        for number, line in chain(first, numbered):
            where = f"{path}, line {number}"
            yield where, _parse_json(line, where)


def _parse_json(text: str, where: object) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise TiltError(
            f"{where}: expected one JSON object on each line, or one array of objects, but this "
            f"is not valid JSON ({error})."
        ) from None


def _read_parquet(
    path: Path, columns: Sequence[str] | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as raw:
            file = pyarrow.parquet.ParquetFile(raw)
            names = file.schema_arrow.names
            stored_names = {name: find_column(name, names, path) for name in columns or names}
            batches = file.iter_batches(1024, columns=list(set(stored_names.values())))
            rows = chain.from_iterable(batch.to_pylist() for batch in batches)
            for number, row in enumerate(rows, 1):
                yield (
                    f"{path}, row {number}",
                    {name: row[key] for name, key in stored_names.items()},
                )
    except (pyarrow.ArrowException, OSError) as error:
        raise TiltError(f"{path} is not a readable Parquet file ({error}).") from error


def _read_texts_and_labels(
    path: Path, encoding: str | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Pair each line of a file with the same line of its label file.

    An empty line is the empty string, which counts as an example.
    """
    labels = label_file(path)
    assert labels is not None
    for string, label in zip_longest(read_lines(path, encoding), read_lines(labels, encoding)):
        if string and label:
            yield f"{path}, line {string[0]}", {"text": string[1], "label": label[1]}
        elif (string or label)[1].strip():
            raise TiltError(
                f"{path if string else labels}, line {(string or label)[0]}: {path.name} and "
                f"{labels.name} must have the same number of lines, but the other file ends "
                "before this line."
            )
