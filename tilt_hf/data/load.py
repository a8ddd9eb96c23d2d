"""This module loads the data of a run, whether it is a dataset object, a name or a path."""

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from tilt_hf.config.data_options import NO_SEPARATOR, SPLIT_SETTINGS
from tilt_hf.config.fields import is_label
from tilt_hf.config.perturbations import HOPS
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.run import RunConfig
from tilt_hf.config.tasks import DOCUMENTS, LANGUAGE, PAIR_FILES, REGRESS, TABLE, TEXT, TREEBANK
from tilt_hf.config.transfer import BPE, TransferConfig
from tilt_hf.data import first_format
from tilt_hf.data.examples import row_splits, tree_splits
from tilt_hf.data.files.objects import DatasetObject, StreamLimit
from tilt_hf.data.files.refusals import error_with_fix, format_rows
from tilt_hf.data.files.resolve import Data, DataSource, ReadOptions, resolve
from tilt_hf.data.files.text import Passage, TextReader
from tilt_hf.data.files.token_ids import TokenIdDecoder
from tilt_hf.data.files.treebank import treebank_data
from tilt_hf.data.labelled import LabelledText, generated_splits, labelled_data, labelled_splits
from tilt_hf.data.nilm_files import nilm_task_for
from tilt_hf.data.pairs import pairs_to_score, read_pairs
from tilt_hf.data.pretraining import sources
from tilt_hf.data.pretraining.hops import HopSource
from tilt_hf.data.pretraining.id_source import TokenIdSource, holds_token_ids
from tilt_hf.data.pretraining.recorded import source_to_score
from tilt_hf.data.pretraining.source import PretrainingSource
from tilt_hf.data.store import MAX_STREAMED_ROWS, Purpose, Splits, Store
from tilt_hf.data.text.segmenting import Segmenter
from tilt_hf.data.text.sentences import segment_passages
from tilt_hf.data.tokenizers import without_markers
from tilt_hf.errors import TiltError, collecting_notes, require
from tilt_hf.reading import digest_texts, is_table
from tilt_hf.runs import RunFolder
from tilt_hf.storage import Json
from tilt_hf.synthetic.nilm.registry import is_task
from tilt_hf.tokens import LONG

MAX_WORDS = 10_000  # the most words in one sentence of a transfer's data
_HELD_OUT_MARGIN = 1.25  # A fifth of a stream with no splits is held out, so more is read.
_STREAMED_CHARACTERS = 10**8
_CHARACTERS_PER_SENTENCE = 500
_MIN_SAMPLED_SENTENCES = 50_000  # Even a short run needs this many for a good vocabulary.


@dataclass(frozen=True)
class ScoredSource:
    """The settings of the pretraining data to score a model on, and the model's saved results."""

    settings: PretrainConfig
    model: Path | None
    results: Json | None


TargetData = Splits[Any] | Store[Passage] | ScoredSource | None


def given_data(settings: RunConfig, name: str, limit: StreamLimit | None = None) -> Data:
    """Return the data that the setting `name` holds: a name, a path or a `DatasetObject`.

    `name` is `"data"` for a transfer run, and `"source"` for a pretraining run.
    """
    if name in settings.object_settings:
        training = getattr(settings, "train_split_name", None)
        return DatasetObject.of(settings.value_of(name), limit, training=training)
    value = getattr(settings, name)
    require(
        not is_label(value),
        f"This run's {name} was the Python object {value}, which is not stored in the run folder. "
        "Pass that object again, as in evaluate_run(run, dataset).",
    )
    return value


def _read_options(settings: RunConfig, stored_data: Json | None) -> ReadOptions:
    """Return the options for reading the data.

    `stored_data` is the description of its data that a run saved when it started. Such a run keeps
    reading its data as it did then, even if the defaults have changed.
    """
    options = ReadOptions.of(settings)
    if stored_data is None:
        return options
    if "document_separator" not in stored_data and not options.document_separator:
        options = replace(options, document_separator=NO_SEPARATOR)
    if stored_data.get("name") == "code" and "configs" not in stored_data:
        options = replace(options, data_config=options.data_config or "all")
    return options


def locate_target(settings: TransferConfig, stored_data: Json | None = None) -> DataSource | None:
    """Find the files or splits of a transfer run's data, or return None if it is generated."""
    task = settings.task_spec
    if task.data_format in (None, LANGUAGE) or (
        task.data_format is TABLE and is_task(settings.data)
    ):
        return None
    is_text = task.data_format in (TEXT, DOCUMENTS)
    rows = max(MAX_STREAMED_ROWS, round(_HELD_OUT_MARGIN * (settings.num_documents or 0)))
    data = given_data(settings, "data", StreamLimit(rows) if is_text and task.trains else None)
    if is_text:
        return TextReader.find(data, _read_options(settings, stored_data)).source
    options = ReadOptions.of(settings)
    if task.data_format is TREEBANK:
        return treebank_data(data, options)
    if task.data_format is TABLE:
        return labelled_data(data, options)
    return resolve(data, options, lambda files: list(filter(is_table, files)))


def load_target(
    settings: TransferConfig,
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    run: RunFolder | None = None,
    model: Path | None = None,
    to_score: bool = False,
) -> TargetData:
    """Read and split the data of a transfer run, in the form that its task takes.

    Args:
        settings: The transfer's settings, which hold or name the data.
        tokenizer: The tokenizer that made the data's token ids, if it has ids and no text.
        run: The run's folder. A run that has started keeps the splits that it started with.
        model: The model's folder, for a task that scores a model on its own pretraining data.
        to_score: Whether the data is only for scoring a trained model, though the task trains.
    """
    task = settings.task_spec
    if task.data_format is None:
        return None
    if task.data_format is LANGUAGE:
        scored, results = source_to_score(settings, model)
        return ScoredSource(scored, model, results)
    if task.data_format is TABLE and is_task(settings.data):
        require(
            task is not REGRESS,
            f"{settings.data} has classes and not scores, so the task regress does not fit it. "
            "Use the task classify.",
        )
        return generated_splits(settings.data)
    if run is not None and run.format_version == 1:
        return first_format.load_target(settings)
    if task.data_format is PAIR_FILES:
        pairs = read_pairs(given_data(settings, "data"), ReadOptions.of(settings))
        return pairs_to_score(*pairs, settings.num_examples)

    source = locate_target(settings, run.stored_data if run else None)
    assert source is not None
    if task.data_format in (TEXT, DOCUMENTS, TABLE) and source.version is not None:
        parts = (part for parts in source.parts.values() for part in parts)
        if all(map(is_table, parts)):
            source = TokenIdDecoder(tokenizer, task.data_format is TABLE).with_text(source)
    purpose = Purpose.TRAINING if task.trains and not to_score else Purpose.SCORING
    purpose = Purpose.HELD_OUT if settings.held_out else purpose
    if task.data_format is TEXT:
        return _load_sentences(TextReader(source), purpose, settings)
    if task.data_format is DOCUMENTS:
        return _load_documents(TextReader(source), purpose, settings)
    if task.data_format is TABLE:
        is_new = not to_score and (run is None or run.stored_task != task.name)
        return _load_labelled(source, purpose, settings, is_new)
    return (tree_splits if task.data_format is TREEBANK else row_splits)(source, purpose)


def _load_sentences(text: TextReader, purpose: Purpose, settings: TransferConfig) -> Splits[str]:
    store = Store(text, purpose)
    sentences: dict[str, Sequence[str]] = {
        split: _sentences(rows, settings) for split, rows in store.rows.items() if split != LONG
    }
    sizes = {
        split: f"{len(rows):,} sentences, {sum(len(row.encode()) + 1 for row in rows):,} bytes"
        for split, rows in sentences.items()
    }
    store.describe(sizes)
    identity = {
        "name": text.source.name,
        "sha256": {split: digest_texts(rows) for split, rows in sentences.items()},
        "examples": {split: len(rows) for split, rows in sentences.items()},
    }
    return Splits(sentences, identity | text.choices, text.source, store)


def _sentences(passages: Iterable[Passage], settings: TransferConfig) -> list[str]:
    """Return the sentences of a transfer run's text, with single spaces between their words."""
    if settings.tokenization:
        by_passage = segment_passages(passages, Segmenter(settings.tokenization, settings.language))
    else:
        by_passage = (
            (passage, [" ".join(line.split()) for line in passage.lines()]) for passage in passages
        )
    all_sentences: list[str] = []
    for passage, sentences in by_passage:
        if passage.margin > 1 and not (settings.tokenization or settings.sample_by):
            raise error_with_fix(
                f"{passage.where}: this task expects one sentence on each line, but these lines "
                "look like prose that is wrapped at a "
                f"margin:{format_rows([[line] for line in passage.text.splitlines()], ['line'])}If "
                "each line is a sentence after all, pass --sample_by line. To train on whole "
                "documents, pass --tokenizer bpe. To split the prose into sentences, pass:",
                {"tokenization": "moses"},
            )
        for sentence in sentences:
            if sentence.count(" ") >= MAX_WORDS:
                raise TiltError(
                    f"{passage.where} has {sentence.count(' ') + 1:,} words, starting "
                    f"{sentence!r:.40}. A sentence may have {MAX_WORDS:,} words at most, and is "
                    "never truncated. Put one sentence on each line, or set tokenization so that "
                    "lines are split into sentences."
                )
        all_sentences += filter(None, map(without_markers, sentences))
    return all_sentences


def _load_documents(text: TextReader, purpose: Purpose, settings: TransferConfig) -> Store[Passage]:
    max_documents = settings.num_documents
    scored = settings.num_examples
    if purpose is Purpose.TRAINING:
        store = (
            Store(text, purpose, max_documents or MAX_STREAMED_ROWS)
            .packed()
            .first("train", max_documents)
        )
    elif settings.task_spec.trains:  # New data for a trained run is scored in full.
        store = Store(text, purpose).packed()
        scored = None
    else:
        store = (
            Store(text, purpose, 0).packed().at_most(None if settings.held_out else max_documents)
        )
    store.choices = text.choices
    if not settings.task_spec.trains:
        store = store.without_training()
    store.describe(store.at_most(scored).text_sizes())
    return store


def _load_labelled(
    source: DataSource, purpose: Purpose, settings: TransferConfig, is_new: bool
) -> Splits[LabelledText]:
    task = settings.task_spec
    return labelled_splits(
        source,
        purpose,
        nilm_task_for(settings.data),
        has_scores=task is REGRESS,
        with_shots=not task.trains,
        is_new=is_new,
    )


def load_to_rescore(
    settings: TransferConfig, tokenizer: PreTrainedTokenizerBase, run: RunFolder, is_given: bool
) -> tuple[Splits[Any] | Store[Passage] | None, bool]:
    """Load the held-out data on which to score a trained run again.

    If the data is what the run trained on, under any name, this gives the splits that the run held
    out. Other data is accepted only if `is_given` is true, which means that the user passed it.

    Returns:
        The data without a training split, and whether it is the data that the run trained on.
    """
    if settings.task_spec.data_format is None:
        return None, True
    if settings.tokenizer in (None, BPE) and settings.task_spec.data_format is not TABLE:
        tokenizer = None  # The run built this tokenizer, so it did not make any ids in the data.
    attempts = [settings]
    if is_given and run.is_started and not any(getattr(settings, n) for n in SPLIT_SETTINGS):
        recorded = {name: run.record()["settings"].get(name) for name in SPLIT_SETTINGS}
        if any(recorded.values()):
            attempts.append(settings.replaced(**recorded))
    digests = run.result().results["data"]["sha256"]
    for attempt in attempts:
        with suppress(TiltError) if is_given else nullcontext(), collecting_notes():
            data = load_target(attempt, tokenizer, run=run)
            if isinstance(data, Splits | Store) and data.identity["sha256"] == digests:
                return data.without_training(), True
    require(is_given, run.changed_data_message(settings.data))
    data = load_target(settings, tokenizer, to_score=True)
    assert isinstance(data, Splits | Store)
    return data.without_training(), False


def open_source(
    settings: PretrainConfig,
    tokenizer: PreTrainedTokenizerBase | None = None,
    run: RunFolder | None = None,
    *,
    is_preview: bool = False,
) -> PretrainingSource:
    """Open the data of a pretraining run: an artificial language, a corpus, or rows of token ids.

    Args:
        settings: The run's settings, which hold or name the source.
        tokenizer: The tokenizer that made the source's token ids, if it has ids.
        run: The run's folder. A run that has started keeps reading its source in the same way.
        is_preview: Whether to tokenize only as much of a corpus as a dry run shows.
    """
    source: PretrainingSource
    if language := sources.language_for(settings):
        source = sources.LanguageSource(language, settings.validation_sentences)
        source.words = sources.with_held_out_words(settings, language)
    else:
        require(
            not settings.held_out_words,
            "held_out_words is for a language that tilt_hf generates, but this source is a "
            "corpus. Leave the setting out.",
        )
        needed = settings.num_sentences or settings.max_steps * settings.batch_size
        limit = StreamLimit(
            max(MAX_STREAMED_ROWS, round(_HELD_OUT_MARGIN * needed)),
            max(_STREAMED_CHARACTERS, _CHARACTERS_PER_SENTENCE * needed),
        )
        data = given_data(settings, "source", limit)
        if settings.perturb in HOPS:
            return HopSource(data, settings)
        source = _open_corpus(data, settings, tokenizer, run, limit, is_preview)
    return sources.PerturbedSource(source, settings) if settings.perturb else source


def _open_corpus(
    data: Data,
    settings: PretrainConfig,
    tokenizer: PreTrainedTokenizerBase | None,
    run: RunFolder | None,
    limit: StreamLimit,
    is_preview: bool,
) -> PretrainingSource:
    stored_data = run.stored_data if run else None
    text = TextReader.find(data, _read_options(settings, stored_data))
    if run is not None and run.format_version == 1:
        return sources.CorpusSource(text, settings, load=first_format.load_corpus)
    if stored_data:
        has_token_ids = stored_data["kind"] == "token_ids"
    else:
        has_token_ids = holds_token_ids(text.source, settings)
    if has_token_ids:
        require(
            not settings.perturb,
            f"{text.source.name} is read from its column input_ids, and the setting perturb needs "
            "text. Give the language's name as the source, or read the text with --text_column "
            "text.",
        )
        return TokenIdSource(text.source, settings, tokenizer, limit)
    needed = max(_MIN_SAMPLED_SENTENCES, settings.max_steps * settings.batch_size)
    sample = stored_data.get(sources.SAMPLED) if stored_data else needed
    if settings.whole_corpus:
        sample = None
    return sources.CorpusSource(text, settings, sample, is_preview)
