"""The cells of named columns in JSON Lines, CSV, TSV or Parquet, with nothing retyped."""

import csv
import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from tilt_hf.errors import TiltError, require
from tilt_hf.reading import MAX_LINE, lines, open_bytes, suffix

TABLES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
Row = tuple[str, list[Any]]  # where it is, for a message, and its cells


def is_table(path: Path) -> bool:
    return suffix(path) in (*TABLES, ".json")


def table_rows(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    require(is_table(path), f"{path} is not a table. Its name should end in {', '.join(TABLES)}.")
    kind = suffix(path)
    read = (
        _parquet if kind == ".parquet" else _separated if kind in (".csv", ".tsv") else _json_lines
    )
    return read(path, columns)


def find_column(wanted: str, names: Iterable[str], where: object) -> str:
    """The name that is `wanted`, exactly or but for case and surrounding spaces."""
    names = list(names)
    if wanted in names:
        found = [name for name in names if name == wanted]
    else:
        found = [name for name in names if name.strip().casefold() == wanted.casefold()]
    require(len(found) < 2, f"{where} has more than one column {wanted!r}.")
    require(
        found,
        f"{where} has no column {wanted!r}, only {', '.join(map(repr, names[:20]))[:300]}. "
        "Name the right one with --text_column or --label_column.",
    )
    return found[0]


def as_text(value: Any, where: object) -> str:
    if not isinstance(value, str):
        raise TiltError(f"{where}: the text is {value!r:.40}, which is not a string.")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise TiltError(f"{where}: the text has half of a surrogate pair in it.") from None
    return value


def _json_lines(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    for number, line in lines(path):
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


def _separated(path: Path, columns: Sequence[str]) -> Iterator[Row]:
    numbered = lines(path)
    start, first = next(((number, line) for number, line in numbered if line.strip()), (0, None))
    if first is None:
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    usual = "\t" if suffix(path) == ".tsv" else ","
    delimiter = max((usual, ",", ";", "\t", "|"), key=first.count)
    text = chain([first], (line for _, line in numbered))
    prepared = map(_quoted_within_its_line, text) if delimiter == "\t" else text
    reader = csv.reader((line + "\n" for line in prepared), delimiter=delimiter, strict=True)

    def where() -> str:
        return f"{path}, line {start + reader.line_num - 1}"

    try:
        header = next(reader)
        indices = [header.index(find_column(name, header, where())) for name in columns]
        for row in reader:
            if not any(cell.strip() for cell in row):
                continue
            require(
                len(row) >= len(header) and not any(row[len(header) :]),
                f"{where()}: {len(row)} fields under a header of {len(header)}. "
                f"Put quotes around text that has {delimiter!r} in it.",
            )
            yield where(), [row[index] for index in indices]
    except csv.Error as error:
        raise TiltError(f"{where()}: the quotes do not match ({error}).") from None


def _quoted_within_its_line(line: str) -> str:
    """Most TSV is not quoted at all, so a quotation mark that breaks the quoting rules is text."""
    try:
        next(csv.reader([line], delimiter="\t", strict=True))
    except csv.Error:
        return "\t".join('"' + cell.replace('"', '""') + '"' for cell in line.split("\t"))
    return line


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
