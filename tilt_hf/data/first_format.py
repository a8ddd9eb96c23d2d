"""The data of a stored run of run folder 1, as the release that wrote it read and split it.

Each function returns today's types, so such a run resumes and is scored again like any other.
That release kept the order of a user's rows, cleaned and checked nothing, and held out other rows.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from tilt_hf.config.tasks import DOCUMENTS, PAIR_FILES, TABLE, TREEBANK
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.corpus import cache
from tilt_hf.data.corpus.sentences import SentenceOptions, sentences_of
from tilt_hf.data.documents.reading import Text
from tilt_hf.data.documents.store import CODE, SCORING, STREAMED, TRAINING, Documents
from tilt_hf.data.files import labelled
from tilt_hf.data.files.labelled import Labelled
from tilt_hf.data.files.layout import ALL_SPLITS, UNSPLIT
from tilt_hf.data.files.objects import DatasetObject
from tilt_hf.data.files.pairs import pairs_to_score, read_pairs
from tilt_hf.data.files.prose import Passage
from tilt_hf.data.files.resolve import DataSource, ReadOptions, Selection
from tilt_hf.data.files.splits import Splits
from tilt_hf.data.files.splitting import text_hash
from tilt_hf.data.files.tables import Part, as_text, has_columns, table_rows
from tilt_hf.data.files.treebank import Tree, treebank_data, treebank_reader
from tilt_hf.storage import cached_folder, file_digest

Example = TypeVar("Example")


def load_target(settings: TransferConfig) -> Splits | Documents:
    """Read the data of a transfer from a user's files, a named corpus or the Hub."""
    data, options, task = settings.data, ReadOptions.of(settings), settings.task_spec
    if task.data_format is PAIR_FILES:
        options = replace(options, pair_order=options.pair_order or "bad_first")
        source, pairs = read_pairs(data, options)
        return pairs_to_score(replace(source, is_benchmark=True), pairs, settings.num_examples)
    if task.data_format is TREEBANK:
        source = treebank_data(data, options)
        return _splits(source, settings, treebank_reader(source).read, Tree.text, Tree.content)
    if task.data_format is TABLE:
        source = labelled.labelled_data(data, options)
        splits = _splits(
            source, settings, lambda part: _rows(part, settings), Labelled.problem, Labelled.content
        )
        return labelled.with_input_digest(splits) if task.trains else splits
    text = _as_read_then(Text.find(data, options))
    if task.data_format is DOCUMENTS:
        return _documents(text, settings)

    def sentences(part: Part) -> list[str]:
        return sentences_of(_passages(text, [part]), settings, keep_markers=True)

    return _splits(text.dataset, settings, sentences, str, str)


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
        distinct = sorted(set(map(text, rows)), key=lambda one: text_hash(f"{one}\n".encode()))
        size = max(1, round(0.1 * len(distinct)))
        held_out = dict.fromkeys(distinct[:size], "test")
        held_out |= dict.fromkeys(distinct[size : 2 * size], "validation")
        for split in ("train", *selection.held_out):
            examples[split] = [row for row in rows if held_out.get(text(row), "train") == split]
        if "test" not in selection.held_out:
            examples["train"] += [row for row in rows if held_out.get(text(row)) == "test"]
    ordered = {split: examples[split] for split in ALL_SPLITS if split in examples}
    return Splits.of(source.name, ordered, content, replace(source, is_benchmark=True))


def _rows(part: Part, settings: TransferConfig) -> list[Labelled]:
    """Our encoders read any column `input`, unless the run named its column of text."""
    columns = [settings.text_column, settings.label_column]
    inputs = settings.input_column or ("input" if settings.text_column == "text" else None)
    has_inputs = inputs not in (None, settings.text_column) and has_columns(
        part, [*columns, str(inputs)], settings.encoding
    )
    rows = []
    for where, cells in table_rows(part, columns + [str(inputs)] * has_inputs, settings.encoding):
        text, label, *problem = cells
        label = int(label) if isinstance(label, float) and label.is_integer() else label
        problem = [as_text(cell, where) for cell in problem]
        rows.append(Labelled(as_text(text, where), str(label).strip(), *problem))
    task = labelled.definition_of(settings.data)
    return labelled.with_inputs(rows, task) if rows and task and not has_inputs else rows


def _as_read_then(text: Text) -> Text:
    """A line was a document, unless a split had several files."""
    source = text.dataset
    has_many_files = any(len(paths) > 1 for paths in source.files.values())
    sample_by = source.options.sample_by or ("document" if has_many_files else "line")
    return Text(replace(source, options=replace(source.options, sample_by=sample_by)))


def _passages(text: Text, parts: Sequence[Part]) -> Iterator[Passage]:
    """Wrapped lines were not joined."""
    return (passage._replace(margin=0) for _, passage in text.read(parts))


def _documents(text: Text, settings: TransferConfig) -> Documents:
    from datasets import Dataset

    source, trains = text.dataset, settings.task_spec.trains
    selection = _selection(source, settings)
    most = (settings.num_documents or STREAMED) if source.hub else None
    texts = {
        split: [passage.text for passage in islice(_passages(text, parts), most)]
        for split, parts in selection.parts.items()
    }
    if selection.held_out:
        rows = texts["train"]
        hashes = _hashes(rows)
        distinct = np.unique(hashes)
        size = min(max(1, round(0.1 * len(distinct))), 1000)
        places = 2 - np.searchsorted(distinct[: 2 * size][size - 1 :: size], hashes)
        for place, split in enumerate(ALL_SPLITS[:3]):
            texts[split] = [rows[row] for row in np.flatnonzero(places == place)]
    if trains:  # the training documents were those with the lowest hashes
        kept = np.sort(np.argsort(_hashes(texts["train"]), kind="stable")[: settings.num_documents])
        texts["train"] = [texts["train"][row] for row in kept]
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
    given = Text.find(DatasetObject.of(tables, name=source.name), ReadOptions(sample_by="line"))
    given = Text(replace(given.dataset, is_benchmark=True))
    documents = Documents(given, TRAINING if trains else SCORING).packed()
    documents.identity = identity
    return documents


def _hashes(texts: Sequence[str]) -> np.ndarray:
    return np.array([text_hash(text.encode()) for text in texts], np.uint64)


def load_corpus(
    text: Text, reading: SentenceOptions, vocab_size: int, held_out: int
) -> cache.Corpus:
    """Read a pretraining corpus. Its validation sentences were those with the lowest hashes."""
    text = _as_read_then(text)
    source = text.dataset

    def build(folder: Path) -> None:
        parts = source.parts.get(UNSPLIT) or source.for_training(needs_test=False).parts["train"]
        stats, seen = cache.write_sentences(source.name, _passages(text, parts), reading, folder)
        _hold_out_sentences(folder / cache.SENTENCES, folder / cache.HELD_OUT_SENTENCES, held_out)
        files, texts = text.file_digests(parts)
        facts = {"notes": [], "file_digests": files, "text_digests": texts, "seen_rate": None}
        cache.encode_sentences(source.name, folder, vocab_size, held_out, stats, seen, facts)

    code = [CODE, file_digest(Path(__file__)), file_digest(Path(cache.__file__))]
    key = [code, text.request(), source.version(), asdict(reading), vocab_size, held_out]
    return cache.open_corpus(cached_folder("corpora", key, build))


def _hold_out_sentences(train: Path, validation: Path, count: int) -> None:
    with train.open("rb") as file:
        digests = (hashlib.blake2b(line, digest_size=8).digest() for line in file)
        hashes = np.fromiter(map(int.from_bytes, digests), np.uint64)
    is_held_out = hashes <= np.sort(hashes)[min(count, max(1, len(hashes) // 10)) - 1]
    rest = train.with_name("rest")
    with train.open("rb") as file, rest.open("wb") as kept, validation.open("wb") as moved:
        for line, is_validation in zip(file, is_held_out, strict=True):
            (moved if is_validation else kept).write(line)
    rest.replace(train)
