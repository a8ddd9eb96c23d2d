"""Reads pretraining data that is already tokenized, such as a dataset from `load_artlang`."""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np

from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.data.files.named import HUB_CORPORA, WIKIPEDIAS
from tilt_hf.data.files.objects import StreamLimit, TableSplit
from tilt_hf.data.files.resolve import DataSource, describe_splits
from tilt_hf.data.files.splitting import hold_out_texts
from tilt_hf.data.files.tables import Part
from tilt_hf.data.files.token_ids import IDS, columns_of, id_rows, require_in_vocabulary
from tilt_hf.data.overlap import MAX_SEEN_SHARE, HeldOutText, as_passages, fingerprints
from tilt_hf.data.pretraining.source import PretrainingSource
from tilt_hf.errors import require
from tilt_hf.seeding import epoch_order
from tilt_hf.storage import value_digest
from tilt_hf.synthetic.language import Sentences, is_word
from tilt_hf.tokens import (
    BOS_ID,
    EOS_ID,
    FIRST_WORD_ID,
    IGNORE,
    SPLITS,
    UNK_ID,
    Ints,
    Ragged,
    offsets_of,
)

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_PARTNER = "partner"
_LABELS = "labels"
_UNUSED = ("min_length", "max_length", "split_long", "tokenization", "language", "sample_by")


def holds_token_ids(source: DataSource, settings: PretrainConfig) -> bool:
    """Return whether to pretrain on a dataset's column `input_ids` rather than on its text.

    A column `text` is preferred, unless the dataset looks like the output of `load_artlang`: it has
    a column `labels`, or a column `partner` with the position of each token's matching token.
    """
    if "text_column" in settings.model_fields_set or source.name in (*WIKIPEDIAS, *HUB_CORPORA):
        return False
    # If the Hub cannot be reached, the only usable data is a text corpus in the cache.
    if source.version is None:
        return False
    columns = set(columns_of(source))
    return IDS in columns and bool("text" not in columns or columns & {_PARTNER, _LABELS})


class TokenIdSource(PretrainingSource):
    """A pretraining source that uses each row's `input_ids` unchanged as one sentence.

    No row is dropped because of its length. If the rows also have a text with one word for each id,
    those words become the vocabulary.
    """

    def __init__(
        self,
        dataset: DataSource,
        settings: PretrainConfig,
        tokenizer: "PreTrainedTokenizerBase | None",
        limit: StreamLimit,
    ) -> None:
        name = dataset.name
        for setting in settings.corpus_choices().keys() & set(_UNUSED):
            require(
                False,
                f"The setting {setting} applies only to text, but the dataset {name} is read from "
                f"its column input_ids. Leave {setting} unset, or read the text with "
                "--text_column text.",
            )
        selection = dataset.for_training(needs_test=False)
        rows = limit.rows if dataset.hub else None
        splits = {
            split: _read(dataset, parts, rows)
            for split, parts in selection.parts.items()
            if split in ("train", "validation")
        }
        known_words = _words_by_id(splits.values())
        self.holds_token_ids = tokenizer is not None and (
            not known_words
            or tokenizer.convert_tokens_to_ids(list(known_words.values())) == list(known_words)
        )
        ends: tuple[int | None, ...] = (BOS_ID, EOS_ID)
        if tokenizer is not None and self.holds_token_ids:
            ends = (tokenizer.bos_token_id, tokenizer.eos_token_id)
            ends += (tokenizer.cls_token_id, tokenizer.sep_token_id)
        sentences = {split: _without_ends(rows, ends, name) for split, (rows, _) in splits.items()}
        if selection.held_out:
            sentences = _split_by_hash(sentences["train"], name, selection.held_out)
        self._train = sentences["train"].take(
            np.arange(len(sentences["train"]))[: settings.num_sentences]
        )
        validation = sentences["validation"]
        self.validation = validation.take(
            np.arange(len(validation))[: settings.validation_sentences]
        )
        self._seed = settings.data_seed

        split_ids = [part.ids for part in sentences.values()]
        largest = max(int(ids.values.max()) for ids in split_ids)
        largest = max([largest, *(int(part.targets.values.max()) for part in sentences.values())])
        self.longest = max(int(ids.lengths.max()) for ids in split_ids)
        if tokenizer is not None and self.holds_token_ids:
            require_in_vocabulary(largest, tokenizer, name)
            self.words = tokenizer.convert_ids_to_tokens(range(FIRST_WORD_ID, len(tokenizer)))
            if not known_words:
                self._measure_overlap(tokenizer, name)
        else:
            self.words = _vocabulary(known_words, split_ids, largest, settings, name)

        digest = value_digest([self.words, _digest(self._train), _digest(self.validation)])
        self.identity = {
            "kind": "token_ids",
            "name": name,
            "sha256": digest,
            "words": len(self.words),
        }
        self.comparison_group = digest
        self.file_digests = []
        self.statistics = {"training_sentences": len(self._train)}
        sizes = {
            "train": f"{len(self._train):,} rows",
            "validation": f"{len(self.validation):,} rows",
        }
        passes = settings.max_steps * settings.batch_size / len(self._train)
        self.notes = [
            describe_splits(name, dataset.origins(selection), sizes, dataset.left_out(selection)),
            f"The model is trained on the column input_ids. The run makes {passes:.2f} passes "
            "over the training rows.",
        ]

    def training(self, start: int, stop: int) -> Ragged:
        return self._train.ids.take(self._rows(start, stop))

    def labels(self, start: int, stop: int) -> Ragged | None:
        if self._train.labels is None:
            return None
        return self._train.targets.take(self._rows(start, stop))

    def _rows(self, start: int, stop: int) -> Ints:
        return epoch_order(self._seed, len(self._train), start, stop)

    def _measure_overlap(self, tokenizer: "PreTrainedTokenizerBase", name: str) -> None:
        trained, scored = (
            as_passages(tokenizer.batch_decode(part.ids.tolist(), skip_special_tokens=True))
            for part in (self._train, self.validation)
        )
        self.fingerprints = fingerprints(trained)
        self.seen_rate = HeldOutText.of(scored).share_in(self.fingerprints)
        require(
            self.seen_rate <= MAX_SEEN_SHARE,
            f"{self.seen_rate:.0%} of the validation text of {name} also occurs in its training "
            "text. Remove the duplicates, or give only the training split, from which tilt_hf "
            "will hold out validation data.",
        )


def _read(
    dataset: DataSource, parts: Sequence[Part], limit: int | None
) -> tuple[Sentences, Sequence[str]]:
    """Return the sentences of a split, and their texts if the table has any."""
    present = columns_of(dataset)
    lists = [name for name in (IDS, _PARTNER, _LABELS) if name in present]
    table = parts[0].table if len(parts) == 1 and isinstance(parts[0], TableSplit) else None
    if table is not None and "attention_mask" not in present:
        columns = {name: _from_arrow(table, name, str(parts[0])) for name in lists}
        texts = table["text"] if "text" in present else ()
    else:
        others = [*lists[1:], *{"text"}.intersection(present)]
        rows_by_part = (id_rows(part, others, dataset.options) for part in parts)
        rows = list(islice(chain.from_iterable(rows_by_part), limit))
        columns = {name: Ragged.from_rows(row[name] for row in rows) for name in lists}
        texts = [row["text"] for row in rows if "text" in row]
    ids = columns[IDS]
    for name, column in columns.items():
        require(
            np.array_equal(column.offsets, ids.offsets),
            f"In the dataset {dataset.name}, the column {name} must have the same length as "
            "input_ids in every row.",
        )
    partner = columns[_PARTNER].values if _PARTNER in columns else np.full(len(ids.values), -1)
    labels = columns[_LABELS].values if _LABELS in columns else None
    return Sentences(ids, partner, labels), texts


def _from_arrow(table: object, column: str, where: str) -> Ragged:
    import pyarrow as pa
    from pyarrow import compute

    cells = table.select_columns(column).with_format("arrow")[:][column]  # type: ignore[attr-defined]
    item = getattr(cells.type, "value_type", None)
    require(
        item is not None and pa.types.is_integer(item) and not cells.null_count,
        f"{where}: the column {column} must hold a list of integers in every row.",
    )
    values = compute.list_flatten(cells).to_numpy().astype(np.int32)
    return Ragged(values, offsets_of(compute.list_value_length(cells).to_numpy()))


def _words_by_id(splits: Iterable[tuple[Sentences, Sequence[str]]]) -> dict[int, str]:
    """Return the word that each token id stands for, by aligning the ids with the rows' texts.

    The result is empty unless the words and the ids correspond one to one.
    """
    words: dict[int, str] = {}
    for sentences, texts in splits:
        if not len(texts):
            return {}
        ids = sentences.ids
        first_positions = np.unique(ids.values, return_index=True)[1]
        rows = np.unique(np.searchsorted(ids.offsets, first_positions, side="right") - 1)
        for row, row_ids in zip(rows.tolist(), ids.take(rows).tolist(), strict=True):
            row_words = texts[row].split()
            if len(row_words) != len(row_ids):
                return {}
            for token, word in zip(row_ids, row_words, strict=True):
                if words.setdefault(token, word) != word or not is_word(word):
                    return {}
    return words if len(set(words.values())) == len(words) else {}


def _without_ends(sentences: Sentences, ends: Sequence[int | None], name: str) -> Sentences:
    """Remove any start and end tokens from the rows, because pretraining adds its own."""
    ids = sentences.ids
    require(
        len(ids) and ids.lengths.min() > 0,
        f"The dataset {name} has an empty split, or a row whose input_ids is empty. Every row "
        "needs at least one token.",
    )
    is_kept = np.ones(len(ids.values), bool)
    special = [token for token in ends if token is not None]
    for positions in (ids.offsets[:-1], ids.offsets[1:] - 1):
        is_kept[positions] &= ~np.isin(ids.values[positions], special)
    lengths = np.add.reduceat(is_kept, ids.offsets[:-1], dtype=np.int64)
    require(
        lengths.min() > 0,
        f"A row of the dataset {name} has nothing but a start or an end token. Remove such rows.",
    )
    values = ids.values[is_kept]
    labels = None if sentences.labels is None else sentences.labels[is_kept]
    # Labels that equal the ids mean ordinary language modelling, which also predicts the end token.
    if labels is not None and np.array_equal(labels, values):
        labels = None
    require(
        labels is None or (labels != IGNORE).any(),
        f"The labels of the dataset {name} are all -100, so there is nothing to train on. Correct "
        "the column labels, or remove it to train on every token.",
    )
    return Sentences(Ragged(values, offsets_of(lengths)), sentences.partner[is_kept], labels)


def _split_by_hash(sentences: Sentences, name: str, splits: Sequence[str]) -> dict[str, Sentences]:
    """Divide rows into a training and a validation split by a hash of their token ids."""
    split_indices = hold_out_texts(
        [" ".join(map(str, row)) for row in sentences.ids.tolist()], name, splits
    )
    return {s: sentences.take(np.flatnonzero(split_indices == SPLITS.index(s))) for s in SPLITS[:2]}


def _vocabulary(
    known: dict[int, str], splits: list[Ragged], largest: int, settings: PretrainConfig, name: str
) -> list[str]:
    """Return a word for every token id above the special tokens.

    An id whose word is not in `known` gets a name that is made from its number.
    """
    smallest = min(int(ids.values[ids.values != UNK_ID].min(initial=largest)) for ids in splits)
    require(
        smallest >= FIRST_WORD_ID,
        f"The dataset {name} contains the token id {smallest}, but without a tokenizer the ids "
        f"below {FIRST_WORD_ID} are reserved for special tokens. Give the tokenizer that produced "
        "these ids, or treat each number as a word with --text_column input_ids.",
    )
    size = largest + 1 - FIRST_WORD_ID
    if "vocab_size" in settings.model_fields_set:
        require(
            size <= settings.vocab_size,
            f"vocab_size is {settings.vocab_size:,}, but the token ids of {name} need a "
            f"vocabulary of {size:,} words. Raise vocab_size, or leave it unset.",
        )
        size = settings.vocab_size
    ids = range(FIRST_WORD_ID, FIRST_WORD_ID + size)
    return [known.get(token, f"<unused_{token}>") if known else str(token) for token in ids]


def _digest(sentences: Sentences) -> str:
    digest = hashlib.sha256()
    arrays = (sentences.ids.offsets, sentences.ids.values, sentences.partner)
    for values in (*arrays, sentences.targets.values):
        digest.update(np.ascontiguousarray(values, "<i8").data)
    return digest.hexdigest()
