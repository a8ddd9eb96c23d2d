"""Classification data: a NILM config, the files that its authors released, or a user's tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

from tilt_hf.data.files.splits import (
    ALL_SPLITS,
    Reader,
    Splits,
    divide,
    existing,
    label,
    note_unread,
    split_files,
)
from tilt_hf.data.files.tables import as_text, table_rows
from tilt_hf.data.tokenizers import symbols_of
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import listed, note
from tilt_hf.settings.tasks import CLASSIFY
from tilt_hf.storage import value_digest
from tilt_hf.synthetic.nilm.examples import NilmExamples
from tilt_hf.synthetic.nilm.registry import NILM_TASKS, get_task, is_task
from tilt_hf.synthetic.nilm.task import NilmTask, Symbols

_TASK_BY_FOLDER = {
    "012Star02Star": "regex_012",
    "AAstarBBstarCCstarDDstarEEstar": "regex_abcde",
    "arthnum": "decimal_operation",
    "arthnumwords": "decimal_word_operation",
    "arthwords": "decimal_word_operation",
    "frequent": "max_frequent",
    "ones_zeros": "parity",
    "unique": "unique_count",
}
_OPERATORS = {"minus": "-", "divided": "/"}
_FILLERS = {",", "by", "an"}


@dataclass(frozen=True)
class Labelled:
    text: str
    label: str
    input: str = ""  # the problem without its question, with spaces between its symbols

    def problem(self) -> str:
        return self.input or self.text

    def content(self) -> str:
        return f"{self.text}\0{self.label}"

    def is_question(self) -> bool:
        return self.problem().split() != self.text.split()


LabelledSplits = dict[str, list[Labelled]]


class TableOptions(NamedTuple):
    text_column: str = "text"
    label_column: str = "label"
    encoding: str | None = None
    input_column: str | None = None

    @classmethod
    def of(cls, settings: Any) -> "TableOptions":
        return cls(
            settings.text_column, settings.label_column, settings.encoding, settings.input_column
        )


def labelled_reader(table: TableOptions, task: NilmTask | None) -> Reader[Labelled]:
    """`task` is the one that the files are known to hold, if any."""
    read = partial(_read, table=table, task=task)
    return Reader(CLASSIFY, read, Labelled.problem, Labelled.content, table.encoding)


def splits_to_audit(data: str, table: TableOptions, task: NilmTask | None = None) -> LabelledSplits:
    """A config's splits, a folder's as they are, or those that training would make of one file."""
    if is_task(data):
        return dict(_generated(data, _code_of(get_task(data))))

    def read(paths: list[Path]) -> list[Labelled]:
        rows = labelled_reader(table, task).read_all(paths)
        return rows if rows[0].input else _with_inputs(rows, task)

    path = existing(data, NILM_TASKS)
    if path.is_dir():
        files = split_files(path)
        require(files, f"{path} has no file with 'train', 'valid', 'dev' or 'test' in its name.")
        return {split: read(paths) for split, paths in files.items()}
    as_trained = labelled_reader(table, definition_of(data)).read_all([path])
    pairs = list(zip(as_trained, read([path]), strict=True))
    splits = divide(pairs, lambda pair: pair[0].problem(), path)
    return {split: [row for _, row in part] for split, part in splits.items()}


def splits_to_train(data: str, table: TableOptions) -> tuple[Splits[Labelled], list[str]]:
    """For training, with notes. Its identity covers the inputs that our encoders read, too."""
    splits, notes = _splits_to_train(data, table)
    inputs = {split: [row.problem() for row in rows] for split, rows in splits.examples.items()}
    splits.identity["input_sha256"] = value_digest(inputs)
    if column := chosen_input(data, table):
        splits.identity["input_column"] = column
    return splits, notes


def splits_to_prompt(
    data: str, table: TableOptions, shots: int
) -> tuple[Splits[Labelled], list[str]]:
    """Nothing trains, so all the rows of a single file but its first `shots` are test data."""
    if is_task(data) or (path := existing(data, NILM_TASKS)).is_dir():
        return splits_to_train(data, table)
    reader = labelled_reader(table, definition_of(data))
    rows = reader.read_all([path])
    require(shots < len(rows), f"shots is {shots:,}, but {path} has only {len(rows):,} examples.")
    return reader.to_splits(label(path), {"train": rows[:shots], "test": rows[shots:]}, [path]), []


def chosen_input(data: str, table: TableOptions) -> str | None:
    """`input_column`, unless the same would be read without it."""
    if table.input_column is None or is_task(data):
        return None
    path = existing(data, NILM_TASKS)
    files = chain.from_iterable(split_files(path).values()) if path.is_dir() else [path]
    usual = table._replace(input_column=None)
    differs = any(_input_column(file, usual) != _input_column(file, table) for file in files)
    return table.input_column if differs else None


def _splits_to_train(data: str, table: TableOptions) -> tuple[Splits[Labelled], list[str]]:
    """Test data never stands in for validation data."""
    reader = labelled_reader(table, definition_of(data))
    if is_task(data):
        task = get_task(data)
        return reader.to_splits(
            task.address or data, dict(_generated(data, _code_of(task))), []
        ), []
    path = existing(data, NILM_TASKS)
    files = split_files(path) if path.is_dir() else {}
    if not {"train", "test"} <= files.keys():
        return reader.load(data), []
    examples = {split: reader.read_all(files[split]) for split in ALL_SPLITS if split in files}
    note_unread(path, files)
    notes = []
    if examples["train"][0].is_question() != examples["test"][0].is_question():
        notes.append("Only one of the training and test files words its inputs as a question.")
    if examples.get("validation", examples["test"]) == examples["test"]:
        cause = "is a copy of the test file" if "validation" in examples else "is missing"
        notes.append(f"The validation file {cause}, so a tenth of the training examples stands in.")
        parts = divide(examples["train"], reader.text, path)
        examples |= {"train": parts["train"] + parts["test"], "validation": parts["validation"]}
    ordered = {split: examples[split] for split in ALL_SPLITS if split in examples}
    held_out = [file for split in files.keys() - {"train"} for file in files[split]]
    return reader.to_splits(label(path), ordered, held_out), notes


def class_names(data: str, train: list[Labelled]) -> dict[str, str]:
    """Each class's name, by its label in the data. Numbers are in numerical order."""
    if is_task(data):
        return {str(index): name for index, name in enumerate(get_task(data).classes)}
    labels = sorted({row.label for row in train})
    if all(re.fullmatch("-?[0-9]+", text) for text in labels):
        labels.sort(key=int)
    return {text: text for text in labels}


def _code_of(task: NilmTask) -> str:
    return f"{task.sha256} {task.helpers_sha256}"


@lru_cache(maxsize=2)  # a learning curve asks for one task many times
def _generated(name: str, code: str) -> LabelledSplits:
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


def _read(
    path: Path, encoding: str | None, table: TableOptions, task: NilmTask | None
) -> list[Labelled]:
    """With the inputs too, where the table has them as NILM's exports do, or `task` is known."""
    columns = [table.text_column, table.label_column]
    if inputs := _input_column(path, table):
        columns.append(inputs)
        note(
            f"The encoders of tilt_hf read the column {inputs!r}, and other models read "
            f"{table.text_column!r}. With --text_column text, all read that."
        )
    rows = []
    for where, (text, answer, *bare) in table_rows(path, columns, encoding):
        if isinstance(answer, float) and answer.is_integer():
            answer = int(answer)
        require(
            isinstance(answer, str | int) and str(answer).strip(),
            f"{where}: the label is {answer!r:.40}, but it must be a name or a whole number.",
        )
        rows.append(
            Labelled(as_text(text, where), str(answer).strip(), *(as_text(b, where) for b in bare))
        )
    return _with_inputs(rows, task) if rows and task and not inputs else rows


def _input_column(path: Path, table: TableOptions) -> str | None:
    if table.input_column or table.text_column != "text":
        return None if table.input_column == table.text_column else table.input_column
    try:
        next(table_rows(path, ["text", table.label_column, "input"], table.encoding))
    except (TiltError, StopIteration):
        return None
    return "input"


def class_notes(splits: LabelledSplits) -> list[str]:
    """Name the classes of a user's table, and those that look like mistakes."""
    counts = Counter(row.label for rows in splits.values() for row in rows)
    sizes = (f"{name!r} ({count:,})" for name, count in counts.most_common())
    notes = [f"The classes, with their examples: {listed(sizes, 20)}."]
    spellings = defaultdict(list)
    for name in sorted(counts):
        spellings[re.sub(r"(?<=\d)\.0+$", "", name.casefold())].append(repr(name))
    if alike := [" and ".join(names) for names in spellings.values() if len(names) > 1]:
        notes.append(f"These labels look alike, but each is a class of its own: {listed(alike)}.")
    if single := [repr(name) for name, count in counts.items() if count == 1]:
        notes.append(f"These classes have one example, which may be a stray row: {listed(single)}.")
    return notes


def _with_inputs(rows: list[Labelled], task: NilmTask | None) -> list[Labelled]:
    """Take off each text the task's question, or else what the whole split starts and ends with."""
    texts = [symbols_of(row.text) for row in rows]
    opening, *_, closing = (task.question if task else "{}").split("{}")
    if task and all(row.text.startswith(opening) and row.text.endswith(closing) for row in rows):
        start, end = len(opening.split()), len(closing.split())
    else:
        start = _question_length(texts)
        end = _question_length([symbols[start:][::-1] for symbols in texts])
    return [
        replace(row, input=" ".join(symbols[start : len(symbols) - end]))
        for row, symbols in zip(rows, texts, strict=True)
    ]


def _question_length(texts: list[list[str]]) -> int:
    """Of the start that all texts share, up to its last word or "?". Single letters are input."""
    shared = commonprefix(texts)  # noqa: RUF071, since these are lists and not paths
    is_question = [symbol == "?" or (symbol.isalpha() and len(symbol) > 1) for symbol in shared]
    whole = len(shared) == max(map(len, texts))
    return 0 if whole or not any(is_question) else len(shared) - is_question[::-1].index(True)


def task_named_by(path: Path) -> str:
    """The name that a released folder's task has here. For any other folder, its own name."""
    name = path.resolve().name
    return _TASK_BY_FOLDER.get(name, name)


def definition_of(data: str) -> NilmTask | None:
    """The task of a config, or of a folder that is named after one."""
    return get_task(data) if is_task(data) else NILM_TASKS.get(task_named_by(Path(data)))


def as_input(symbols: Symbols, task: NilmTask) -> Symbols:
    """The symbols of a question, spelled as the task's own inputs are."""
    spelled = _OPERATORS | ({"and": "-"} if task.name == "anagram" else {})
    return [spelled.get(symbol, symbol) for symbol in symbols if symbol not in _FILLERS]


def can_spell(words: Container[str] | None, texts: Iterable[str]) -> bool:
    """Whether a source's embeddings can be kept for `texts`. None stands for any words."""
    symbols = {symbol for text in texts for symbol in text.split()}
    has_numbers = any(symbol.isdigit() and len(symbol) > 1 for symbol in symbols)
    return not has_numbers and (words is None or all(symbol in words for symbol in symbols))
