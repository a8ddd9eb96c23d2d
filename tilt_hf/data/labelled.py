"""This module reads labelled texts from a user's tables, or generates a built-in task's."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tilt_hf.data import labels
from tilt_hf.data.examples import ExampleReader, data_identity, example_counts, in_fixed_order
from tilt_hf.data.files.advice import advising, missing_label_error, suggest_labelled
from tilt_hf.data.files.csv_tables import MissingColumn, is_number
from tilt_hf.data.files.layout import UNSPLIT
from tilt_hf.data.files.resolve import Data, DataSource, ReadOptions, Selection, data_label, resolve
from tilt_hf.data.files.tables import (
    FLARE_STRINGS,
    Part,
    as_text,
    has_columns,
    label_file,
    table_rows,
)
from tilt_hf.data.nilm_files import bare_problems, is_released, nilm_task_for
from tilt_hf.data.store import Purpose, Rows, Splits, Store, cached_build
from tilt_hf.data.tokenizers import batches_of_texts, symbols_of
from tilt_hf.errors import TiltError, add_note, collecting_notes, join_names, require
from tilt_hf.reading import file_suffix, is_table
from tilt_hf.storage import Json
from tilt_hf.synthetic.nilm.examples import NilmExamples
from tilt_hf.synthetic.nilm.registry import get_task, is_task
from tilt_hf.synthetic.nilm.task import NilmTask

# These are the default splits of a folder of FLaRe, a benchmark of formal languages. It also has
# longer validation strings and more test sets, which flags such as --test_file can choose.
_FLARE_SPLITS = {
    "train_file": FLARE_STRINGS,
    "validation_file": "datasets/validation-short",
    "test_file": "datasets/test",
}
_PEEKED_ROWS = 200


class LabelledText(NamedTuple):
    """One example for classification or regression: a text, or a pair of texts, with a label.

    Attributes:
        text: The text that a published model, with its own tokenizer, reads.
        label: A class or a score, as a string. It is empty if the example has no label.
        input: If it is not empty, the text that a model built by tilt_hf reads in place of `text`.
            For a built-in task it is the bare problem, without the English question around it.
        pair: The second text, if the example is a pair of texts.
    """

    text: str
    label: str
    input: str = ""
    pair: str = ""

    def problem(self) -> str:
        """Return the text for models that tilt_hf builds: `input` if it is set, or else `text`.

        `input` is the bare problem, without the English question that `text` wraps around it.
        """
        return self.input or self.text

    def seen(self) -> str:
        """Return the model's whole input. Rows with the same input count as duplicates."""
        return f"{self.input or self.text}\n{self.pair}" if self.pair else self.input or self.text

    def content(self) -> str:
        """Return the row with its label, for a digest."""
        return f"{self.text}\0{self.label}" + (f"\0{self.pair}" if self.pair else "")

    def is_question(self) -> bool:
        """Return whether `text` adds words, such as an English question, to the bare `input`."""
        return self.problem().split() != self.text.split()


LabelledSplits = dict[str, Sequence[LabelledText]]


def labelled_data(data: Data, options: ReadOptions) -> DataSource:
    """Find the files or tables of each split of labelled data.

    The folders that were published with two benchmarks are recognised, and marked as benchmarks:
    NILM (non-linguistic classification tasks) and FLaRe (formal languages).
    """
    folder = Path(data).expanduser() if isinstance(data, str) else None
    is_flare = bool(folder) and _is_flare(Path(str(folder)))
    if folder and is_flare:
        default_files = {
            name: getattr(options, name) or (path,)
            for name, path in _FLARE_SPLITS.items()
            if (folder / path).exists()
        }
        options = replace(options, **default_files)  # type: ignore[arg-type]
    source = resolve(data, options, _table_files)
    source = source.without_descriptions([options.text_column, options.label_column])
    files = list(chain.from_iterable(source.files.values()))
    if label_files := {path: partner for path in files if (partner := label_file(path))}:
        others = [path for path in source.others if path not in label_files.values()]
        source = replace(source, label_files=label_files, others=others)
    if folder and is_flare:
        others = sorted(set(folder.glob(f"datasets/*/{FLARE_STRINGS}")) - set(files))
        return replace(source, name=data_label(folder), others=others, is_benchmark=True)
    is_nilm = source.root and nilm_task_for(str(data)) and is_released(source)
    return replace(source, is_benchmark=bool(is_nilm))


def _is_flare(folder: Path) -> bool:
    return all(label_file(folder / part / FLARE_STRINGS) for part in (".", "datasets/test"))


def _table_files(files: list[Path]) -> list[Path]:
    """Return the files of a folder that are tables.

    Files that end in .txt count if there are no others, because spreadsheets save TSV under that
    suffix.
    """
    for is_data in (label_file, is_table, lambda path: file_suffix(path) == ".txt"):
        if chosen := list(filter(is_data, files)):
            return chosen
    return []


@dataclass(frozen=True)
class LabelledReader(ExampleReader[LabelledText]):
    """A reader of tables in which each row has a text and a label.

    Attributes:
        nilm_task: The name of the built-in task that the table holds, such as `palindrome`, or "".
        has_scores: Whether the labels are numbers to regress on.
    """

    nilm_task: str = ""
    has_scores: bool = False
    row_type = LabelledText

    @classmethod
    def of(cls, source: DataSource, task: NilmTask | None, has_scores: bool = False) -> Self:
        """Return a reader for `source`. `task` is the built-in task that it may hold, if any.

        `task` is ignored if the labels are in separate files, as they are in the FLaRe benchmark.
        FLaRe has a folder `parity`, which is unrelated to the built-in task of that name.
        """
        return cls(source, task.name if task and not source.label_files else "", has_scores)

    def text(self, row: LabelledText) -> str:
        return row.seen()

    def read_part(self, part: Part, split: str) -> Iterable[LabelledText]:
        options = self.source.options
        siblings = chain.from_iterable(self.source.parts.values())
        with advising(
            part, options, suggest_labelled, [sibling for sibling in siblings if sibling != part]
        ):
            inputs = input_column(part, options)
            if inputs:
                add_note(
                    f"The encoders of tilt_hf read the column {inputs!r}, and other models read "
                    f"the column {options.text_column!r}. To make every model read the same "
                    "column, pass --input_column text."
                )
            rows = self._rows(part, split, inputs)
            if self.nilm_task and not inputs:
                yield from with_inputs(list(rows), get_task(self.nilm_task))
            else:
                yield from rows

    def _rows(self, part: Part, split: str, inputs: str | None) -> Iterator[LabelledText]:
        options = self.source.options
        named = {"text": options.text_column, "input": inputs, "pair": options.text_pair_column}
        columns = {field: name for field, name in named.items() if name}
        may_lack_labels = split == "test" and len(self.source.parts) > 1
        if not may_lack_labels or has_columns(
            part, [*columns.values(), options.label_column], options
        ):
            columns["label"] = options.label_column
        fields = [field for field in columns if field != "label"]
        first_unlabelled = ""
        has_labels = False
        empty: set[str] | None = None  # the fields that no row has filled so far
        for where, cells in table_rows(part, list(columns.values()), options):
            answer = self._label(cells.pop(), where) if "label" in columns else ""
            if options.classes and answer not in options.classes:
                # This row is dropped only after splitting, so that --classes moves no other row.
                if not isinstance(cells[0], str):
                    continue
                cells = [cell or "" for cell in cells]
            elif answer:
                has_labels = True
            else:
                first_unlabelled = first_unlabelled or where
            if first_unlabelled and has_labels:
                raise missing_label_error(first_unlabelled, part, options)
            texts = [as_text(cell, where).strip() for cell in cells]
            if empty is None or empty:
                blank = {field for field, text in zip(fields, texts, strict=True) if not text}
                empty = blank & (empty or blank)
            if len(texts) == 1:
                yield LabelledText(texts[0], answer)
            else:
                yield LabelledText(label=answer, **dict(zip(fields, texts, strict=True)))
        for field in empty or ():
            raise TiltError(
                f"The column {columns[field]!r} of {part} is empty in every row. Name a column "
                "that holds text."
            )

    def _label(self, cell: object, where: str) -> str:
        """Return a label as text, which is the same whether a file or a dataset held it."""
        if cell is None or (isinstance(cell, float) and math.isnan(cell)):
            return ""
        if not isinstance(cell, str | int | float):
            raise TiltError(
                f"{where}: the label is {cell!r:.40}, but it must be a name or a number."
            )
        text = str(cell).strip()
        if self.has_scores and text:
            if not (is_number(text) and abs(float(text)) < 1e38):
                raise TiltError(
                    f"{where}: the label is {cell!r:.40}, but a regression needs a number such as "
                    "2.4. For classes, use the task classify."
                )
            return str(np.float32(text))
        if isinstance(cell, float):
            return str(int(cell)) if cell.is_integer() else str(np.float32(cell))
        return text

    def inspect(self, splits: Mapping[str, Rows[LabelledText]]) -> Json:
        """Return each split's label counts, the class names and facts about the input column.

        They are cached with the rows, so that a later run can use them offline.
        """
        options = self.source.options
        counts = {}
        for split, rows in splits.items():
            counts[split] = Counter(
                chain.from_iterable(block["label"].to_pylist() for block in rows.blocks())
            )
        classes = set(options.classes or ())
        unlabelled = [
            split
            for split, seen_labels in counts.items()
            if all(map(labels.is_no_label, seen_labels)) and not classes & seen_labels.keys()
        ]
        first = next(chain.from_iterable(self.source.parts.values()))
        return {
            "unlabelled": unlabelled,
            "labels": counts,
            "class_names": None
            if isinstance(first, Path)
            else first.class_names(options.label_column),
            "input_column": chosen_input(self.source),
            "has_second_input": _has_second_input(first, options),
        }


def labelled_splits(
    source: DataSource,
    purpose: Purpose,
    task: NilmTask | None = None,
    *,
    has_scores: bool = False,
    with_shots: bool = False,
    is_new: bool = True,
) -> Splits[LabelledText]:
    """Read and split a labelled table, drop the rows that have no class, and check the labels.

    Args:
        source: The table's files or splits.
        purpose: What the table is read for, which decides the splits.
        task: The built-in task that the table holds, such as `palindrome`, if any.
        has_scores: Whether the labels are numbers to regress on.
        with_shots: Whether to read the training split too, for few-shot examples, though nothing
            trains.
        is_new: Whether the run is new. The labels are not checked again for a run that has started.

    Raises:
        TiltError: If a column is missing, or some labels look like mistakes.
    """
    reader = LabelledReader.of(source, task, has_scores)

    def selection() -> Selection:
        if "train" not in source.parts:
            return source.for_scoring(held_out=purpose is Purpose.HELD_OUT)
        return source.for_training(needs_test=False)

    store = Store(
        reader, purpose, None, selection=selection if with_shots else None, inspect=reader.inspect
    )
    counts: Counter[str] = Counter()
    for split in store.facts["labels"].keys() & store.rows.keys() - set(store.facts["held_out"]):
        counts.update(store.facts["labels"][split])
    left_out: set[str] = set()
    if classes := source.options.classes:
        left_out = counts.keys() - set(classes)
    elif not has_scores:
        if is_new:
            labels.require_classes(counts, source.name)
        left_out = labels.missing_labels(counts, source.name, store.facts["class_names"], is_new)

    splits = _splits_without_labels(store, left_out)
    if has_scores:
        for split in store.facts["labels"].keys() & store.rows.keys():
            labels.require_no_total(store.facts["labels"][split], source.name)
        scores = sorted(counts, key=float)
        add_note(f"The scores run from {scores[0]} to {scores[-1]}.")
    else:
        class_counts = {name: counts[name] for name in labels.sort_labels(counts.keys() - left_out)}
        _check_classes(splits, class_counts, is_new)
    return splits


def _splits_without_labels(store: Store[LabelledText], left_out: set[str]) -> Splits[LabelledText]:
    """Return each split's rows in a reproducible order, except those with a label in `left_out`."""
    source = store.source

    def build(_: Path) -> Json:
        examples = in_fixed_order(store, LabelledText.content)
        unlabelled = 0
        for split, rows in examples.items() if left_out else ():
            examples[split] = rows[np.flatnonzero([row.label not in left_out for row in rows])]
            require(
                examples[split],
                f"No row in the {split} split of {source.name} has one of the classes. Check its "
                "labels, and the setting classes.",
            )
            if count := len(rows) - len(examples[split]):
                reason = "of other classes" if source.options.classes else "whose label is -1"
                add_note(f"Left out of {split}: {count:,} rows {reason}.")
                unlabelled += 0 if source.options.classes else count
        identity = data_identity(source.name, examples | store.unlabelled, LabelledText.content)
        identity |= {"unlabelled_rows": unlabelled} if unlabelled else {}
        if "train" in examples:
            identity["input_sha256"] = input_digest(examples)
        return {"identity": identity} | {split: rows.numbers for split, rows in examples.items()}

    key = [store.key, sorted(left_out)]
    values = cached_build("examples", key, build)[1]
    examples: LabelledSplits = {
        split: replace(rows, numbers=values[split]) for split, rows in store.rows.items()
    }
    sizes = {s: f"{len(rows):,} examples with no label" for s, rows in store.unlabelled.items()}
    store.describe(example_counts(examples) | sizes)
    identity = values["identity"]
    column = store.facts["input_column"]
    identity |= {"input_column": column} if column and "train" in examples else {}
    return Splits(examples, identity, source, store, key, dict(store.unlabelled))


def _check_classes(splits: Splits[LabelledText], counts: dict[str, int], is_new: bool) -> None:
    """Tell the user the classes of a table, and raise an error if some look like mistakes."""
    assert splits.source
    examples = splits.examples
    sizes = (f"{name!r} ({count:,})" for name, count in counts.items())
    add_note(f"The classes, with their examples: {join_names(sizes, 20)}.")
    if "train" in examples and len({rows[0].is_question() for rows in examples.values()}) > 1:
        add_note(
            "The texts of some splits are phrased as questions, and those of the others are not."
        )

    def first_text(suspect_labels: Collection[str]) -> str:
        return next(row.text for row in chain(*examples.values()) if row.label in suspect_labels)

    if is_new and not (splits.is_benchmark or splits.source.options.classes):
        labels.require_one_class_each(counts, splits.source.name)
        labels.require_no_stray_labels(counts, splits.source.name, first_text)


def input_digest(examples: Mapping[str, Sequence[LabelledText]]) -> str:
    """Return a digest of each example's `input`, or of its `text` if it has no `input`.

    It equals the digest of a JSON object with a list for each split, but is computed in batches.
    """
    digest = hashlib.sha256(b"{")
    for number, split in enumerate(sorted(examples)):
        digest.update(f'{", " * bool(number)}"{split}": ['.encode())
        for batch_number, batch in enumerate(
            batches_of_texts(map(LabelledText.problem, examples[split]))
        ):
            digest.update(f"{', ' * bool(batch_number)}{json.dumps(batch)[1:-1]}".encode())
        digest.update(b"]")
    digest.update(b"}")
    return digest.hexdigest()


def splits_to_audit(data: str, options: ReadOptions, task: NilmTask | None) -> LabelledSplits:
    """Return the splits that `audit` checks for flaws.

    A built-in task's splits are generated, a folder's splits are taken as they are, and a single
    file is split as it would be for training.
    """
    if is_task(data):
        return generated_splits(data).examples
    source = labelled_data(data, options)
    reader = LabelledReader.of(source, task)

    def read(split: str) -> list[LabelledText]:
        rows = [row for _, row in reader.read(source.parts[split], split)]
        rows = [row._replace(text=f"{row.text} {row.pair}") if row.pair else row for row in rows]
        return rows if rows[0].input else with_inputs(rows, task)

    if UNSPLIT not in source.parts:
        splits = {split: read(split) for split in source.parts}
        return {
            s: rows
            for s, rows in splits.items()
            if not all(labels.is_no_label(r.label) for r in rows)
        }
    rows = read(UNSPLIT)
    store = Store(LabelledReader.of(source, nilm_task_for(data)), Purpose.TRAINING, None)
    ordered = in_fixed_order(store, LabelledText.content)
    return {split: [rows[number] for number in part.numbers] for split, part in ordered.items()}


def generated_splits(name: str) -> Splits[LabelledText]:
    """Generate the splits of a built-in classification task, such as `palindrome`."""
    task = get_task(name)
    examples = dict(_generated(name, f"{task.sha256} {task.helpers_sha256}"))
    identity = data_identity(task.address or name, examples, LabelledText.content)
    return Splits(examples, identity | {"input_sha256": input_digest(examples)})


@lru_cache(maxsize=2)  # a learning curve asks for one task many times
def _generated(name: str, code_digest: str) -> LabelledSplits:
    examples = NilmExamples(name)
    return nilm_splits(examples, examples.sizes)


def nilm_splits(examples: NilmExamples, sizes: dict[str, int]) -> LabelledSplits:
    """Generate the first examples of each split of a built-in classification task."""
    return {
        split: [
            LabelledText(row["text"], str(row["label"]), row["input"])
            for row in examples.rows(split, 0, size)
        ]
        for split, size in sizes.items()
    }


def with_inputs(rows: list[LabelledText], task: NilmTask | None) -> list[LabelledText]:
    """Set each row's `input` to the bare problem: its text without the English question."""
    problems = bare_problems([row.text for row in rows], task) if rows else []
    return [row._replace(input=problem) for row, problem in zip(rows, problems, strict=True)]


def input_column(part: Part, options: ReadOptions) -> str | None:
    """Return the column that holds each problem without its English question, or None.

    Models that tilt_hf builds read that column in place of the text column. By default, a column
    named `input` is used only if its words mostly occur in the same row's text, as they do in a
    table that was saved from `load_nilm`.
    """
    if options.input_column or options.text_column != "text" or options.text_pair_column:
        return None if options.input_column == options.text_column else options.input_column
    if not has_columns(part, ["text", "input"], options):
        return None
    fits = []
    for _, cells in islice(table_rows(part, ["text", "input"], options), _PEEKED_ROWS):
        text, problem = (symbols_of(str(cell)) for cell in cells)
        fits.append(2 * sum(symbol in text for symbol in problem) >= len(problem) > 0)
    return "input" if sum(fits) > 0.9 * len(fits) else None


def _has_second_input(part: Part, options: ReadOptions) -> bool:
    """Return whether it is unclear if a table's column `text` or `input` is the model's input.

    That is so if the user named neither, and `input` holds varied texts that are not part of
    `text`.
    """
    uses_default_columns = options.input_column is None and options.text_column == "text"
    if uses_default_columns and not options.text_pair_column and not input_column(part, options):
        with suppress(MissingColumn), collecting_notes():
            rows = islice(table_rows(part, ["text", "input"], options), _PEEKED_ROWS)
            inputs = [str(cells[1]) for _, cells in rows]
            return 2 * len(set(inputs)) > len(inputs)
    return False


def chosen_input(source: DataSource) -> str | None:
    """Return the user's `input_column`, or None if the default would read the same column."""
    options = source.options
    if options.input_column is None:
        return None
    parts = chain.from_iterable(source.parts.values())
    default_options = replace(options, input_column=None)
    differs = any(
        input_column(part, default_options) != input_column(part, options) for part in parts
    )
    return options.input_column if differs else None


def class_names(
    data: str, splits: Splits[LabelledText], seen_labels: Iterable[str]
) -> dict[str, str]:
    """Map each label in the data to its class name, in the order of the model's outputs.

    If a dataset object has a `ClassLabel` column, all of that column's classes are used, so that
    the model numbers them as the dataset does. Otherwise the classes are the labels in
    `seen_labels`.
    """
    if splits.source is None:
        return {str(index): name for index, name in enumerate(get_task(data).classes)}
    names = splits.store.facts["class_names"] if splits.store and splits.source.tables else None
    if names and not splits.source.options.classes:
        return {str(index): name for index, name in enumerate(names)}
    return {name: name for name in labels.sort_labels(set(seen_labels))}


def positive_class(splits: Splits[LabelledText], classes: Mapping[str, str]) -> int | None:
    """Return the index of the class whose F1 is reported, or None unless there are two classes.

    It is class 1 of a `ClassLabel` column, or else the second class.
    """
    names = splits.store and splits.store.facts["class_names"]
    model_classes = list(classes.values())
    if len(model_classes) != 2:
        return None
    return model_classes.index(names[1]) if names and sorted(names) == sorted(model_classes) else 1


def can_spell(words: Container[str] | None, texts: Iterable[str]) -> bool:
    """Return whether a pretrained vocabulary covers `texts`, so that its embeddings can be kept.

    A number of several digits always makes the result false. If `words` is None, the vocabulary is
    taken to cover every other word.
    """
    return all(
        not (symbol.isdigit() and len(symbol) > 1) and (words is None or symbol in words)
        for text in texts
        for symbol in text.split()
    )
