"""The texts in a user's file: plain lines, or one column of JSON Lines, CSV, TSV or Parquet."""

import csv
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from tilt_hf.data.reading import MAX_LINE, lines, open_bytes, suffix
from tilt_hf.errors import TiltError, require

TABLES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


def documents(path: Path, column: str = "text") -> Iterator[str]:
    """Each line of a text file, or each row's `column`, exactly as it is written."""
    kind = suffix(path)
    require(kind != ".conllu", f"{path} is a treebank, not running text. It is for --task parse.")
    if kind in (".jsonl", ".ndjson", ".json"):
        return _json_lines(path, column)
    if kind in (".csv", ".tsv"):
        return _table(path, column)
    if kind == ".parquet":
        return _parquet(path, column)
    return (line for _, line in lines(path))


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
        "Name the right one with --text_column.",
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


def _json_lines(path: Path, column: str) -> Iterator[str]:
    for number, line in lines(path):
        if not line.strip():
            continue
        where = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise TiltError(f"{where}: expected one JSON object a line ({error}).") from None
        require(isinstance(row, dict), f"{where}: expected one JSON object a line.")
        yield as_text(row[column if column in row else find_column(column, row, where)], where)


def _table(path: Path, column: str) -> Iterator[str]:
    numbered = lines(path)
    start, first = next(((number, line) for number, line in numbered if line.strip()), (0, None))
    if first is None:
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    usual = "\t" if suffix(path) == ".tsv" else ","
    delimiter = max((usual, ",", ";", "\t", "|"), key=first.count)
    text = chain([first], (line for _, line in numbered))
    reader = csv.reader((line + "\n" for line in text), delimiter=delimiter, strict=True)
    try:
        header = next(reader)
        index = header.index(find_column(column, header, f"{path}, line {start},"))
        for row in reader:
            if not any(cell.strip() for cell in row):
                continue
            require(
                len(row) > index and not any(row[len(header) :]),
                f"{path}, line {start + reader.line_num - 1}: {len(row)} fields under a header of "
                f"{len(header)}. Put quotes around text that has {delimiter!r} in it.",
            )
            yield row[index]
    except csv.Error as error:
        raise TiltError(
            f"{path}, line {start + reader.line_num - 1}: the quotes do not match ({error})."
        ) from None


def _parquet(path: Path, column: str) -> Iterator[str]:
    import pyarrow
    import pyarrow.parquet

    try:
        with open_bytes(path) as raw:
            file = pyarrow.parquet.ParquetFile(raw)
            name = find_column(column, file.schema_arrow.names, path)
            batches = file.iter_batches(1024, columns=[name])
            values = chain.from_iterable(batch[0].to_pylist() for batch in batches)
            for number, value in enumerate(values, 1):
                yield as_text(value, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError) as error:
        raise TiltError(f"{path} is not a readable Parquet file ({error}).") from error
