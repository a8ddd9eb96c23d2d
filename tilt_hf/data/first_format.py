"""This module reads and splits data as an earlier release of tilt_hf did, for its old runs.

That release wrote run folders in format 1. It kept the order of a user's rows, did not clean or
check them, and held out different rows. Each function here returns the same types as the current
code, so an old run can be resumed or scored again like any other.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from tilt_hf.config.tasks import DOCUMENTS, PAIR_FILES, TABLE, TREEBANK
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data import labelled
from tilt_hf.data.examples import data_identity
from tilt_hf.data.files.layout import ALL_SPLITS, UNSPLIT
from tilt_hf.data.files.objects import DatasetObject
from tilt_hf.data.files.resolve import DataSource, ReadOptions, Selection
from tilt_hf.data.files.tables import Part, as_text, has_columns, table_rows
from tilt_hf.data.files.text import Passage, TextReader
from tilt_hf.data.files.treebank import Tree, treebank_data, trees_of
from tilt_hf.data.labelled import LabelledText
from tilt_hf.data.nilm_files import nilm_task_for
from tilt_hf.data.pairs import pairs_to_score, read_pairs
from tilt_hf.data.store import MAX_STREAMED_ROWS, Purpose, Splits, Store, cached_build
from tilt_hf.data.text.corpus import Corpus, encode_corpus, read_sentences, write_sentences
from tilt_hf.data.text.segmenting import Segmenter
from tilt_hf.data.text.sentences import SentenceOptions, segment_passages
from tilt_hf.reading import short_hash
from tilt_hf.storage import Json

Example = TypeVar("Example")


def load_target(settings: TransferConfig) -> Splits | Store[Passage]:
    """Read a transfer run's data as the earlier release that wrote format 1 run folders did."""
    data = settings.data
    options = ReadOptions.of(settings)
    task = settings.task_spec
    if task.data_format is PAIR_FILES:
        options = replace(options, pair_order=options.pair_order or "bad_first")
        source, pairs = read_pairs(data, options)
        return pairs_to_score(replace(source, is_benchmark=True), pairs, settings.num_examples)
    if task.data_format is TREEBANK:
        source = treebank_data(data, options)
        return _splits(
            source, settings, lambda part: trees_of(part, options), Tree.text, Tree.content
        )
    if task.data_format is TABLE:
        source = labelled.labelled_data(data, options)
        splits = _splits(
            source,
            settings,
            lambda part: _rows(part, settings),
            LabelledText.problem,
            LabelledText.content,
        )
        if task.trains:
            splits.identity["input_sha256"] = labelled.input_digest(splits.examples)
            if column := labelled.chosen_input(source):
                splits.identity["input_column"] = column
        return splits
    text = _with_old_document_units(TextReader.find(data, options))
    if task.data_format is DOCUMENTS:
        return _documents(text, settings)

    def sentences(part: Part) -> list[str]:
        segmenter = Segmenter(settings.tokenization or "given", settings.language)
        return [
            sentence
            for _, passage_sentences in segment_passages(_passages(text, [part]), segmenter)
            for sentence in passage_sentences
        ]

    return _splits(text.source, settings, sentences, str, str)


def _selection(source: DataSource, settings: TransferConfig) -> Selection:
    has_shots = settings.task_spec.data_format is TABLE and "train" in source.parts
    if settings.task_spec.trains or has_shots:
        return source.for_training()
    return source.for_scoring(held_out=settings.held_out)


def _splits(
    source: DataSource,
    settings: TransferConfig,
    read: Callable[[Part], Iterable[Example]],
    text: Callable[[Example], str],
    content: Callable[[Example], str],
) -> Splits[Example]:
    selection = _selection(source, settings)
    examples: dict[str, list[Example]] = {
        split: list(chain.from_iterable(map(read, parts)))
        for split, parts in selection.parts.items()
    }
    if selection.held_out:
        rows = examples["train"]
        distinct = sorted(
            set(map(text, rows)), key=lambda row_text: short_hash(f"{row_text}\n".encode())
        )
        size = max(1, round(0.1 * len(distinct)))
        held_out = dict.fromkeys(distinct[:size], "test")
        held_out |= dict.fromkeys(distinct[size : 2 * size], "validation")
        for split in ("train", *selection.held_out):
            examples[split] = [row for row in rows if held_out.get(text(row), "train") == split]
        if "test" not in selection.held_out:
            examples["train"] += [row for row in rows if held_out.get(text(row)) == "test"]
    ordered: dict[str, Sequence[Example]] = {s: examples[s] for s in ALL_SPLITS if s in examples}
    identity = data_identity(source.name, ordered, content)
    return Splits(ordered, identity, replace(source, is_benchmark=True))


def _rows(part: Part, settings: TransferConfig) -> list[LabelledText]:
    """Read a table's texts and labels, and its column `input` unless the run set `text_column`.

    That column holds a shorter form of each text, without the question around the problem.
    """
    columns = [settings.text_column, settings.label_column]
    inputs = settings.input_column or ("input" if settings.text_column == "text" else None)
    table_format = ReadOptions.of(settings)
    has_inputs = inputs not in (None, settings.text_column) and has_columns(
        part, [*columns, str(inputs)], table_format
    )
    rows = []
    for where, cells in table_rows(part, columns + [str(inputs)] * has_inputs, table_format):
        text, label, *problem = cells
        label = int(label) if isinstance(label, float) and label.is_integer() else label
        problem = [as_text(cell, where) for cell in problem]
        rows.append(LabelledText(as_text(text, where), str(label).strip(), *problem))
    task = nilm_task_for(settings.data)
    return labelled.with_inputs(rows, task) if rows and task and not has_inputs else rows


def _with_old_document_units(text: TextReader) -> TextReader:
    """Return a reader for which each line is a document, or each file if a split has several."""
    source = text.source
    has_many_files = any(len(paths) > 1 for paths in source.files.values())
    sample_by = source.options.sample_by or ("document" if has_many_files else "line")
    return text.with_sample_by(sample_by)


def _passages(text: TextReader, parts: Sequence[Part]) -> Iterator[Passage]:
    """Yield the lines or documents of these files or tables, without joining wrapped lines."""
    return (passage._replace(margin=0) for _, passage in text.read(parts))


def _documents(text: TextReader, settings: TransferConfig) -> Store[Passage]:
    from datasets import Dataset

    source = text.source
    trains = settings.task_spec.trains
    selection = _selection(source, settings)
    max_rows = (settings.num_documents or MAX_STREAMED_ROWS) if source.hub else None
    texts = {
        split: [passage.text for passage in islice(_passages(text, parts), max_rows)]
        for split, parts in selection.parts.items()
    }
    if selection.held_out:
        rows = texts["train"]
        hashes = _hashes(rows)
        distinct = np.unique(hashes)
        size = min(max(1, round(0.1 * len(distinct))), 1000)
        split_indices = 2 - np.searchsorted(distinct[: 2 * size][size - 1 :: size], hashes)
        for split_index, split in enumerate(ALL_SPLITS[:3]):
            texts[split] = [rows[row] for row in np.flatnonzero(split_indices == split_index)]
    if trains:  # the training documents were those with the lowest hashes
        selected_rows = np.sort(
            np.argsort(_hashes(texts["train"]), kind="stable")[: settings.num_documents]
        )
        texts["train"] = [texts["train"][row] for row in selected_rows]
    else:
        count = settings.num_examples
        texts = {split: rows[:count] for split, rows in texts.items() if split != "train"}
    identity = {
        "name": source.name,
        "sha256": {s: hashlib.sha256(_hashes(rows).data).hexdigest() for s, rows in texts.items()},
        "examples": {split: len(rows) for split, rows in texts.items()},
    }
    tables = {
        split: Dataset.from_dict(
            {"text": rows if split == "train" else rows[: settings.num_examples]}
        )
        for split, rows in texts.items()
    }
    reader = TextReader.find(
        DatasetObject.of(tables, name=source.name), ReadOptions(sample_by="line")
    )
    reader = TextReader(replace(reader.source, is_benchmark=True))
    documents = Store(reader, Purpose.TRAINING if trains else Purpose.SCORING).packed()
    documents.identity = identity
    return documents


def _hashes(texts: Sequence[str]) -> np.ndarray:
    return np.array([short_hash(text.encode()) for text in texts], np.uint64)


def load_corpus(
    text: TextReader, reading: SentenceOptions, vocab_size: int, validation_sentences: int
) -> Corpus:
    """Read a pretraining corpus, holding out the sentences with the lowest hashes."""
    text = _with_old_document_units(text)
    source = text.source

    def build(folder: Path) -> Json:
        parts = source.parts.get(UNSPLIT) or source.for_training(needs_test=False).parts["train"]
        stats, seen, _ = write_sentences(source.name, _passages(text, parts), reading, folder)
        lines = (f"{sentence}\n".encode() for sentence in read_sentences(folder))
        digests = (hashlib.blake2b(line, digest_size=8).digest() for line in lines)
        hashes = np.fromiter(map(int.from_bytes, digests), np.uint64)
        count = min(validation_sentences, max(1, len(hashes) // 10))
        is_held_out = hashes <= np.sort(hashes)[count - 1]
        validation = islice(compress(read_sentences(folder), is_held_out), validation_sentences)
        values = encode_corpus(
            source.name, folder, list(validation), vocab_size, stats, seen, is_training=~is_held_out
        )
        files, texts = text.file_digests(parts)
        return values | {"file_digests": files, "text_digests": texts, "seen_rate": None}

    key = [source.request(), source.version, asdict(reading), vocab_size, validation_sentences]
    return Corpus.open(*cached_build("corpora", key, build))
