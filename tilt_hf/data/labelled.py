"""Classification data: a NILM config, the files that its authors released, or a user's tables."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import takewhile
from pathlib import Path

from tilt_hf.data.splits import Reader, Splits, divide, existing, label, split_files
from tilt_hf.data.tables import as_text, table_rows
from tilt_hf.errors import require
from tilt_hf.synthetic.nilm.examples import NilmExamples
from tilt_hf.synthetic.nilm.registry import NILM_TASKS
from tilt_hf.tokens import SYMBOL


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str
    input: str = ""  # the problem without its question, with spaces between its symbols


LabelledSplits = dict[str, list[Labelled]]


def labelled_reader(text_column: str, label_column: str) -> Reader[Labelled]:
    read = partial(_read, columns=(text_column, label_column))
    return Reader("classify", read, lambda row: row.text, lambda row: f"{row.text}\0{row.label}")


def load_labelled(data: str, text_column: str, label_column: str) -> LabelledSplits:
    """For the audit: a config's splits, a folder's, or one file as the one split `all`."""
    if data in NILM_TASKS:
        return dict(_generated(data))
    path = existing(data, NILM_TASKS)
    files = split_files(path) if path.is_dir() else {"all": [path]}
    require(files, f"{path} has no file with 'train', 'valid', 'dev' or 'test' in its name.")
    reader = labelled_reader(text_column, label_column)
    return {split: with_inputs(reader.read_all(paths)) for split, paths in files.items()}


def labelled_splits(data: str, text_column: str, label_column: str) -> Splits[Labelled]:
    """For training. A folder with no validation file gives up a tenth of its training examples."""
    reader = labelled_reader(text_column, label_column)
    if data in NILM_TASKS:
        return reader.described(data, dict(_generated(data)), [])
    path = existing(data, NILM_TASKS)
    if not path.is_dir() or (files := split_files(path)).keys() != {"train", "test"}:
        return reader.load(data)
    parts = divide(reader.read_all(files["train"]), reader.text, path)
    examples = parts | {
        "train": parts["train"] + parts["test"],
        "test": reader.read_all(files["test"]),
    }
    return reader.described(label(path), examples, files["test"])


def class_names(data: str, train: list[Labelled]) -> dict[str, str]:
    """Each class's name, by its label in the data. Numbers are in numerical order."""
    if data in NILM_TASKS:
        return {str(index): name for index, name in enumerate(NILM_TASKS[data].classes)}
    labels = sorted({row.label for row in train})
    if all(re.fullmatch("-?[0-9]+", text) for text in labels):
        labels.sort(key=int)
    return {text: text for text in labels}


@lru_cache(maxsize=2)  # a learning curve asks for one task many times
def _generated(name: str) -> LabelledSplits:
    examples = NilmExamples(name)
    return nilm_splits(examples, examples.sizes)


def nilm_splits(examples: NilmExamples, sizes: dict[str, int]) -> LabelledSplits:
    return {
        split: [
            Labelled(row["text"], str(row["label"]), row["input"])
            for row in examples.rows(split, 0, size)
        ]
        for split, size in sizes.items()
    }


def _read(path: Path, columns: tuple[str, str]) -> Iterator[Labelled]:
    for where, (text, answer) in table_rows(path, columns):
        require(
            isinstance(answer, str | int) and str(answer).strip(),
            f"{where}: the label is {answer!r:.40}, but it must be a name or a whole number.",
        )
        yield Labelled(as_text(text, where), str(answer).strip())


def with_inputs(rows: list[Labelled]) -> list[Labelled]:
    """Take off each text the question that the whole split starts and ends with."""
    texts = [re.findall(SYMBOL, row.text) for row in rows]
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
