"""The lines of a text file, or named columns of JSON Lines, CSV, TSV or Parquet, as written."""

import json
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from tilt_hf.data.files.csv_tables import find_column, separated_rows
from tilt_hf.errors import TiltError, require
from tilt_hf.reading import lines, open_bytes, suffix
from tilt_hf.settings.tasks import TREEBANK

TABLES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
Row = tuple[str, list[Any]]  # where it is, for a message, and its cells


def is_table(path: Path) -> bool:
    return suffix(path) in (*TABLES, ".json")


def documents(path: Path, column: str = "text", encoding: str | None = None) -> Iterator[str]:
    """Each line of a text file, or each row's `column`."""
    is_treebank = suffix(path) == TREEBANK.suffix
    require(not is_treebank, f"{path} is a treebank, not running text. It is for --task parse.")
    if is_table(path):
        return (as_text(text, where) for where, (text,) in table_rows(path, [column], encoding))
    return (line for _, line in lines(path, encoding))


def table_rows(path: Path, columns: Sequence[str], encoding: str | None = None) -> Iterator[Row]:
    require(is_table(path), f"{path} is not a table. Its name should end in {', '.join(TABLES)}.")
    kind = suffix(path)
    if kind in (".csv", ".tsv"):
        return separated_rows(path, columns, encoding)
    return _parquet(path, columns) if kind == ".parquet" else _json_lines(path, columns, encoding)


def as_text(value: Any, where: object) -> str:
    if not isinstance(value, str):
        raise TiltError(f"{where}: the text is {value!r:.40}, which is not a string.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise TiltError(f"{where}: the text has half of a surrogate pair in it.") from None
    return value


def _json_lines(path: Path, columns: Sequence[str], encoding: str | None) -> Iterator[Row]:
    for number, line in lines(path, encoding):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise TiltError(f"{where}: expected one JSON object a line ({error}).") from None
        require(isinstance(row, dict), f"{where}: expected one JSON object a line.")
        yield (
            where,
            [row[name if name in row else find_column(name, row, where)] for name in columns],
        )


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
