"""Classification data: a NILM config, the files that its authors released, or a user's tables."""

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain, islice
from os.path import commonprefix
from pathlib import Path
from statistics import median

from tilt_hf.data.files.csv_tables import NoColumn
from tilt_hf.data.files.layout import UNSPLIT
from tilt_hf.data.files.named import NILM_RELEASED
from tilt_hf.data.files.resolve import Data, DataSource, ReadOptions, resolve
from tilt_hf.data.files.splits import Reader, Splits
from tilt_hf.data.files.tables import Part, as_text, has_columns, table_rows
from tilt_hf.data.tokenizers import symbols_of
from tilt_hf.errors import require
from tilt_hf.notes import collecting_notes, listed, note
from tilt_hf.reading import is_table, lines, suffix, text_digest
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
_MISSING = ("?", "-", "n/a", "#n/a", "nan")  # what people write where they have no label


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


def labelled_data(data: Data, options: ReadOptions) -> DataSource:
    """A folder of NILM's release is a benchmark, and so stays as it was published."""
    dataset = resolve(data, options, lambda files: list(filter(is_table, files)))
    dataset = dataset.without_descriptions([options.text_column, options.label_column])
    is_released = dataset.root and definition_of(str(data)) and _digest(dataset) in NILM_RELEASED
    return replace(dataset, is_benchmark=bool(is_released))


def _digest(dataset: DataSource) -> str:
    files = chain.from_iterable(dataset.files.values())
    with collecting_notes():
        found = (lines(path, dataset.options.encoding) for path in files if suffix(path) == ".csv")
        return text_digest(line for _, line in chain.from_iterable(found))[:16]


def labelled_reader(dataset: DataSource, task: NilmTask | None) -> Reader[Labelled]:
    """`task` is the one that the files are known to hold, if any."""
    read = partial(_read, options=dataset.options, task=task)
    classes = dataset.options.classes
    return Reader(
        dataset,
        read,
        Labelled.problem,
        Labelled.content,
        lambda r: not classes or r.label in classes,
    )


def splits_to_audit(data: str, options: ReadOptions, task: NilmTask | None) -> LabelledSplits:
    """A config's splits, a folder's as they are, or those that training would make of one file."""
    if is_task(data):
        return dict(_generated(data, _code_of(get_task(data))))
    reader = labelled_reader(labelled_data(data, options), task)

    def read(parts: list[Part]) -> list[Labelled]:
        rows = reader.read_all(parts)
        return rows if rows[0].input else with_inputs(rows, task)

    parts = reader.dataset.parts
    if UNSPLIT not in parts:
        return {split: read(own) for split, own in parts.items()}
    by_content = {row.content(): row for row in read(parts[UNSPLIT])}
    splits = labelled_reader(reader.dataset, definition_of(data)).for_training().examples
    return {split: [by_content[row.content()] for row in rows] for split, rows in splits.items()}


def generated_splits(name: str) -> Splits[Labelled]:
    """Return the splits of a NILM task."""
    task = get_task(name)
    examples = dict(_generated(name, _code_of(task)))
    return with_input_digest(Splits.of(task.address or name, examples, Labelled.content))


def splits_to_train(dataset: DataSource, task: NilmTask | None = None) -> Splits[Labelled]:
    """Read and check all the splits of a table. `task` is the NILM task that it holds, if any."""
    splits = labelled_reader(dataset, task).for_training()
    _check_rows(splits)
    return with_input_digest(splits)


def with_input_digest(splits: Splits[Labelled]) -> Splits[Labelled]:
    """Extend the identity of `splits` to the inputs that our encoders read."""
    inputs = {split: [row.problem() for row in rows] for split, rows in splits.examples.items()}
    splits.identity["input_sha256"] = value_digest(inputs)
    if splits.dataset and (column := chosen_input(splits.dataset)):
        splits.identity["input_column"] = column
    return splits


def splits_to_prompt(
    dataset: DataSource, task: NilmTask | None, held_out: bool
) -> Splits[Labelled]:
    """Nothing trains, so a table with no splits is all test data, unless `held_out`."""
    reader = labelled_reader(dataset, task)
    has_shots = "train" in dataset.parts and "test" in dataset.parts
    splits = reader.for_training() if has_shots else reader.for_scoring(held_out=held_out)
    require("test" in splits.examples, f"{dataset.name} has no test split.")
    _check_rows(splits)
    return splits


def require_one_input(dataset: DataSource) -> None:
    """For our encoders, which would read a column `input` that went with the text."""
    options, part = dataset.options, next(iter(dataset.parts.values()))[0]
    is_open = options.input_column is None and options.text_column == "text"
    if is_open and not _input_column(part, options):
        with suppress(NoColumn), collecting_notes():
            rows = islice(table_rows(part, ["text", "input"], options.encoding), 200)
            inputs = [str(cells[1]) for _, cells in rows]
            require(
                2 * len(set(inputs)) <= len(inputs),
                f"{dataset.name} has other text in its column 'input' than in 'text'. Say which to "
                "classify, with --input_column text or --input_column input.",
            )


def chosen_input(dataset: DataSource) -> str | None:
    """Return `input_column`, unless the same would be read without it."""
    options = dataset.options
    if options.input_column is None:
        return None
    parts = chain.from_iterable(dataset.parts.values())
    usual = replace(options, input_column=None)
    differs = any(_input_column(part, usual) != _input_column(part, options) for part in parts)
    return options.input_column if differs else None


def class_names(data: str, splits: Splits[Labelled], rows: Iterable[Labelled]) -> dict[str, str]:
    """Return the name of each class in `rows`, by its label in the data.

    Numbers are in numerical order. A `ClassLabel` gives all its classes, so that the model's ids
    are the dataset's.
    """
    if splits.dataset is None:
        return {str(index): name for index, name in enumerate(get_task(data).classes)}
    options = splits.dataset.options
    for table in splits.dataset.tables.values():
        if (names := table.class_names(options.label_column)) and not options.classes:
            return {str(index): name for index, name in enumerate(names)}
    labels = sorted({row.label for row in rows})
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


def _read(part: Part, options: ReadOptions, task: NilmTask | None) -> list[Labelled]:
    """With the inputs too, where the table has them as NILM's exports do, or `task` is known."""
    columns = [options.text_column, options.label_column]
    if inputs := _input_column(part, options):
        columns.append(inputs)
        note(
            f"The encoders of tilt_hf read the column {inputs!r}, and other models read "
            f"{options.text_column!r}. With --input_column text, all read that."
        )
    rows = []
    for where, (text, answer, *bare) in table_rows(part, columns, options.encoding):
        if isinstance(answer, float) and answer.is_integer():
            answer = int(answer)
        if options.classes and str(answer).strip() not in options.classes:
            if not isinstance(text, str):
                continue
            answer, bare = str(answer).strip() or "?", [one or "" for one in bare]
        require(
            isinstance(answer, str | int) and str(answer).strip(),
            f"{where}: the label is {answer!r:.40}, but it must be a name or a whole number.",
        )
        texts = [as_text(cell, where).strip() for cell in (text, *bare)]
        rows.append(Labelled(texts[0], str(answer).strip(), *texts[1:]))
    return with_inputs(rows, task) if rows and task and not inputs else rows


def _input_column(part: Part, options: ReadOptions) -> str | None:
    """A column `input` is read only if it holds each text's problem, without the question."""
    if options.input_column or options.text_column != "text":
        return None if options.input_column == options.text_column else options.input_column
    columns = ["text", "input", options.label_column]
    if not has_columns(part, columns, options.encoding):
        return None
    fits = []
    for _, (text, problem, _) in islice(table_rows(part, columns, options.encoding), 200):
        whole, own = (symbols_of(str(cell)) for cell in (text, problem))
        fits.append(2 * sum(symbol in whole for symbol in own) >= len(own) > 0)
    return "input" if sum(fits) > 0.9 * len(fits) else None


def _check_rows(splits: Splits[Labelled]) -> None:
    """Name the classes of a user's table, and refuse those that look like mistakes."""
    name, examples = splits.identity["name"], splits.examples
    counts = Counter(row.label for rows in examples.values() for row in rows)
    sizes = (f"{label!r} ({count:,})" for label, count in sorted(counts.items()))
    note(f"The classes, with their examples: {listed(sizes, 20)}.")
    if "train" in examples and len({rows[0].is_question() for rows in examples.values()}) > 1:
        note("Only one of the training and test files words its inputs as a question.")
    options = splits.dataset.options if splits.dataset else ReadOptions()
    if splits.is_benchmark or options.classes:
        return
    cure = "Mend the table, or name the real classes with --classes, which leaves out other rows."
    spellings = defaultdict(list)
    for label in sorted(counts):
        spellings[re.sub(r"(?<=\d)\.0+$", "", label.casefold())].append(repr(label))
    alike = [" and ".join(labels) for labels in spellings.values() if len(labels) > 1]
    require(not alike, f"These labels of {name} look like one class: {listed(alike)}. {cure}")
    usual = median(counts.values())
    stray = [
        repr(label)
        for label, count in counts.items()
        if (count == 1 and usual >= 5) or (label.casefold() in _MISSING and 4 * count < usual)
    ]
    require(
        not stray,
        f"These labels of {name} are on so few rows that they look like mistakes: "
        f"{listed(stray)}. {cure}",
    )


def with_inputs(rows: list[Labelled], task: NilmTask | None) -> list[Labelled]:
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
