"""Loading the data of a run. A dataset object, a name and a path all come this way."""

import json
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from tilt_hf.config.fields import is_label
from tilt_hf.config.perturbations import HOPS
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import RunConfig
from tilt_hf.config.tasks import DOCUMENTS, LANGUAGE, PAIR_FILES, ROWS, TABLE, TEXT, TREEBANK
from tilt_hf.config.transfer import BPE, TransferConfig
from tilt_hf.data import first_format
from tilt_hf.data.corpus.sentences import sentences_of
from tilt_hf.data.documents.reading import Text
from tilt_hf.data.documents.store import HELD_OUT, SCORING, STREAMED, TRAINING, Documents
from tilt_hf.data.files import labelled
from tilt_hf.data.files.objects import DatasetObject, StreamLimit
from tilt_hf.data.files.pairs import pairs_to_score, read_pairs
from tilt_hf.data.files.resolve import Data, DataSource, ReadOptions, resolve
from tilt_hf.data.files.splits import Reader, Splits
from tilt_hf.data.files.tables import Part, column_names, table_rows
from tilt_hf.data.files.token_ids import Decoder
from tilt_hf.data.files.treebank import treebank_data, treebank_reader
from tilt_hf.data.pretraining import sources
from tilt_hf.data.pretraining.hops import HopSource
from tilt_hf.data.pretraining.id_source import TokenIdSource, holds_token_ids
from tilt_hf.data.pretraining.recorded import source_to_score
from tilt_hf.data.pretraining.source import Source
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import collecting_notes
from tilt_hf.reading import is_table
from tilt_hf.runs import RunFolder
from tilt_hf.storage import Json
from tilt_hf.synthetic.nilm.registry import is_task
from tilt_hf.tokens import SPLITS

_HELD_OUT_MARGIN = 1.25  # a fifth of a stream with no splits is held out
_STREAMED_CHARACTERS, _CHARACTERS_A_SENTENCE = 10**8, 500


@dataclass
class SentenceSplits(Splits[str]):
    """The sentences of a text, and the documents that they were found in."""

    documents: Documents | None = None


@dataclass(frozen=True)
class ScoredSource:
    """The source that a model is scored on, and the results of that model's pretraining."""

    settings: PretrainConfig
    model: Path | None
    results: Json | None


TargetData = Splits[Any] | Documents | ScoredSource | None


def given_data(settings: RunConfig, name: str, limit: StreamLimit | None = None) -> Data:
    """Return the setting `data` or `source` as a name, a path or a wrapped dataset object."""
    if name in settings.object_settings:
        return DatasetObject.of(settings.value_of(name), limit)
    value = getattr(settings, name)
    require(
        not is_label(value),
        f"This run's {name} was the Python object {value}, which its folder does not hold. Pass "
        "that object again, as in evaluate_run(run, dataset).",
    )
    return value


def locate_target(settings: TransferConfig) -> DataSource | None:
    """Find the files or splits of a transfer's data. Return None if the task generates its data."""
    task, options = settings.task_spec, ReadOptions.of(settings)
    if task.data_format in (None, LANGUAGE) or (
        task.data_format is TABLE and is_task(settings.data)
    ):
        return None
    is_text = task.data_format in (TEXT, DOCUMENTS)
    rows = max(STREAMED, round(_HELD_OUT_MARGIN * (settings.num_documents or 0)))
    data = given_data(settings, "data", StreamLimit(rows) if is_text and task.trains else None)
    if is_text:
        return Text.find(data, options).dataset
    if task.data_format is TREEBANK:
        return treebank_data(data, options)
    if task.data_format is TABLE:
        return labelled.labelled_data(data, options)
    return resolve(data, options, lambda files: list(filter(is_table, files)))


def load_target(
    settings: TransferConfig,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    run: RunFolder | None = None,
    model: Path | None = None,
    to_score: bool = False,
) -> TargetData:
    """Read and split the data of a transfer, in the form that its task takes.

    Args:
        settings: The transfer's settings, which hold or name the data.
        tokenizer: The tokenizer that made the data's ids, if it has ids and no text.
        run: The run's folder. A run that has begun keeps the splits that it began with.
        model: The folder of the model, for a task that scores it on its own source.
        to_score: Read the data for a model that is trained already, though the task trains.
    """
    task = settings.task_spec
    if task.data_format is None:
        return None
    if task.data_format is LANGUAGE:
        source, results = source_to_score(settings, model)
        return ScoredSource(source, model, results)
    if task.data_format is TABLE and is_task(settings.data):
        return labelled.generated_splits(settings.data)
    if run is not None and run.format_version == 1:
        return first_format.load_target(settings)
    if task.data_format is PAIR_FILES:
        pairs = read_pairs(given_data(settings, "data"), ReadOptions.of(settings))
        return pairs_to_score(*pairs, settings.num_examples)
    dataset = locate_target(settings)
    assert dataset is not None
    trains = task.trains and not to_score
    is_tabular = all(is_table(part) for parts in dataset.parts.values() for part in parts)
    if is_tabular and task.data_format in (TEXT, DOCUMENTS, TABLE):
        dataset = Decoder(tokenizer, task.data_format is TABLE).with_text(dataset)
    return _LOADERS[task.data_format](dataset, settings, trains)


def _load_sentences(dataset: DataSource, settings: TransferConfig, trains: bool) -> SentenceSplits:
    documents = Documents(Text(dataset), TRAINING if trains else SCORING)
    splits = [split for split in documents.rows if split in SPLITS]
    sentences = {split: sentences_of(documents.read(split), settings) for split in splits}
    loaded = SentenceSplits.of(dataset.name, sentences, str)
    loaded.documents = documents
    return loaded


def _load_documents(dataset: DataSource, settings: TransferConfig, trains: bool) -> Documents:
    most = settings.num_documents
    if trains:
        return Documents(Text(dataset), TRAINING, most or STREAMED).packed().first("train", most)
    if settings.task_spec.trains:  # other data than the run's own is scored whole
        return Documents(Text(dataset), SCORING).packed()
    documents = Documents(Text(dataset), HELD_OUT if settings.held_out else SCORING, 0).packed()
    return documents.at_most(None if settings.held_out else most).without_training()


def _load_labelled(dataset: DataSource, settings: TransferConfig, trains: bool) -> Splits[Any]:
    task = labelled.definition_of(settings.data)
    if trains:
        return labelled.splits_to_train(dataset, task)
    if settings.task_spec.trains:
        return labelled.labelled_reader(dataset, task).for_scoring()
    return labelled.splits_to_prompt(dataset, task, settings.held_out)


def _load_trees(dataset: DataSource, settings: TransferConfig, trains: bool) -> Splits[Any]:
    reader = treebank_reader(dataset)
    return reader.for_training() if trains else reader.for_scoring()


def _load_rows(dataset: DataSource, settings: TransferConfig, trains: bool) -> Splits[Any]:
    """Read all the columns of a table, for a user's own task."""

    def read(part: Part) -> list[Json]:
        names = column_names(part, settings.encoding)
        rows = table_rows(part, names, settings.encoding)
        return [dict(zip(names, cells, strict=True)) for _, cells in rows]

    reader = Reader(dataset, read, lambda row: row_text(row, settings.text_column), row_content)
    return reader.for_training() if trains else reader.for_scoring()


def row_content(row: Json) -> str:
    """Return all of a row as one string, for its split's digest."""
    return json.dumps(row, sort_keys=True, ensure_ascii=False, default=str)


def row_text(row: Json, column: str) -> str:
    """Return what makes two rows copies of each other: their text, or else all their columns."""
    return str(row[column]) if column in row else row_content(row)


_LOADERS: dict[object, Callable[[DataSource, TransferConfig, bool], TargetData]] = {
    TEXT: _load_sentences,
    DOCUMENTS: _load_documents,
    TABLE: _load_labelled,
    TREEBANK: _load_trees,
    ROWS: _load_rows,
}


def load_to_rescore(
    settings: TransferConfig, tokenizer: PreTrainedTokenizerBase, run: RunFolder, is_given: bool
) -> tuple[Splits[Any] | Documents | None, bool]:
    """Load the held-out data on which to score a trained run again.

    The run's own data, under any name, gives the splits that the run held out. Other data is
    scored only if `is_given`, which means that the user has asked for it.

    Returns:
        The data without a training split, and whether it is the run's own.
    """
    if settings.task_spec.data_format is None:
        return None, True
    if settings.tokenizer in (None, BPE) and settings.task_spec.data_format is not TABLE:
        tokenizer = None  # the run made its tokenizer, so no ids in its data came from that
    recorded, data = run.result().results["data"]["sha256"], None
    with suppress(TiltError) if is_given else nullcontext(), collecting_notes():
        data = load_target(settings, tokenizer, run=run)
    is_own = isinstance(data, Splits | Documents) and data.identity["sha256"] == recorded
    if not is_own:
        require(is_given, run.changed_data_message(settings.data))
        data = load_target(settings, tokenizer, to_score=True)
    assert isinstance(data, Splits | Documents)
    return data.without_training(), is_own


def open_source(
    settings: PretrainConfig,
    tokenizer: PreTrainedTokenizerBase | None = None,
    run: RunFolder | None = None,
) -> Source:
    """Open what a pretraining run trains on: a language, a corpus, or rows of token ids.

    Args:
        settings: The run's settings, which hold or name the source.
        tokenizer: The tokenizer that made the source's ids, if it has ids.
        run: The run's folder. A run that has begun keeps the reading that it began with.
    """
    source: Source
    if language := sources.language_of(settings):
        source = sources.LanguageSource(language, settings.validation_sentences)
        source.words = sources.with_held_out_words(settings, language)
    else:
        require(not settings.held_out_words, "held_out_words is for a language, not a corpus.")
        needed = settings.num_sentences or settings.max_steps * settings.batch_size
        limit = StreamLimit(
            max(STREAMED, round(_HELD_OUT_MARGIN * needed)),
            max(_STREAMED_CHARACTERS, _CHARACTERS_A_SENTENCE * needed),
        )
        data = given_data(settings, "source", limit)
        if settings.perturb in HOPS:
            return HopSource(data, settings)
        source = _open_corpus(
            Text.find(data, ReadOptions.of(settings)), settings, tokenizer, run, limit
        )
    return sources.PerturbedSource(source, settings) if settings.perturb else source


def _open_corpus(
    text: Text,
    settings: PretrainConfig,
    tokenizer: PreTrainedTokenizerBase | None,
    run: RunFolder | None,
    limit: StreamLimit,
) -> Source:
    if run is not None and run.format_version == 1:
        return sources.CorpusSource(text, settings, first_format.load_corpus)
    began_with = run.source_kind if run else None
    if began_with == "token_ids" or (not began_with and holds_token_ids(text.dataset, settings)):
        require(
            not settings.perturb,
            f"{text.dataset.name} is read from its column input_ids, which cannot be perturbed. "
            "Name the language as the source, or read the text with --text_column text.",
        )
        return TokenIdSource(text.dataset, settings, tokenizer, limit)
    return sources.CorpusSource(text, settings)
