"""Classification data: a NILM config, the files that its authors released, or a user's tables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path

from tilt_hf.data.splits import Reader, existing, split_files
from tilt_hf.data.tables import as_text, table_rows
from tilt_hf.errors import require
from tilt_hf.synthetic.nilm.examples import NilmExamples
from tilt_hf.synthetic.nilm.registry import NILM_TASKS

_SYMBOL = re.compile(r"-?\d+|\w+|[^\w\s]")


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str
    input: str = ""  # the problem without its question, with spaces between its symbols


LabelledSplits = dict[str, list[Labelled]]


def load_labelled(data: str, text_column: str, label_column: str) -> LabelledSplits:
    """A config's splits, a folder's, or one file as the one split `all`."""
    if data in NILM_TASKS:
        examples = NilmExamples(data)
        return nilm_splits(examples, examples.sizes)
    path = existing(data, NILM_TASKS)
    read = partial(_read, columns=(text_column, label_column))
    reader = Reader("classify", read, lambda row: row.text, lambda row: f"{row.text}\0{row.label}")
    files = split_files(path) if path.is_dir() else {"all": [path]}
    require(files, f"{path} has no file with 'train', 'valid', 'dev' or 'test' in its name.")
    return {split: _with_inputs(reader.read_all(paths)) for split, paths in files.items()}


def nilm_splits(examples: NilmExamples, sizes: dict[str, int]) -> LabelledSplits:
    return {
        split: [
            Labelled(row["text"], str(row["label"]), row["input"])
            for row in examples.rows(split, 0, size)
        ]
        for split, size in sizes.items()
    }


def _read(path: Path, columns: tuple[str, str]) -> Iterator[Labelled]:
    for where, (text, label) in table_rows(path, columns):
        require(
            isinstance(label, str | int) and str(label).strip(),
            f"{where}: the label is {label!r:.40}, but it must be a name or a whole number.",
        )
        yield Labelled(as_text(text, where), str(label).strip())


def _with_inputs(rows: list[Labelled]) -> list[Labelled]:
    """Take off each text the question that the whole split starts and ends with."""
    texts = [_SYMBOL.findall(row.text) for row in rows]
    start = _question_length(texts)
    end = _question_length([symbols[start:][::-1] for symbols in texts])
    return [
        replace(row, input=" ".join(symbols[start : len(symbols) - end]))
        for row, symbols in zip(rows, texts, strict=True)
    ]


def _question_length(texts: list[list[str]]) -> int:
    """Of the start that all texts share, up to its last word or "?". Single letters are input."""
    shared = list(takewhile(lambda column: len(set(column)) == 1, zip(*texts, strict=False)))
    is_question = [symbol == "?" or (symbol.isalpha() and len(symbol) > 1) for symbol, *_ in shared]
    whole = len(shared) == max(map(len, texts))
    return 0 if whole or not any(is_question) else len(shared) - is_question[::-1].index(True)
