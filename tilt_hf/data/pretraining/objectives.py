"""Builds the batches for pretraining, at the level of words or of a tokenizer's subwords."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.data.batches import (
    Batch,
    Masking,
    SpecialIds,
    add_special_tokens,
    batches_by_length,
    causal_batch,
    input_batch,
    labelled_batch,
)
from tilt_hf.data.pretraining.source import PretrainingSource
from tilt_hf.data.tokenizers import read_tokenizer
from tilt_hf.errors import require
from tilt_hf.runs import RunFolder
from tilt_hf.seeding import Stream
from tilt_hf.storage import (
    cached_folder,
    verify_manifest,
)
from tilt_hf.tokens import FIRST_WORD_ID, IGNORE, SPECIAL_TOKENS, UNK_ID, Ragged, offsets_of

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TOKENIZER_SENTENCES = 200_000
# A sentence has at most this many subwords if the model does not state a maximum length.
_LONGEST = 4096


class PretrainingData:
    """The training and validation batches of a pretraining run that has one token for each word.

    A batch depends only on the source, the settings and the step number.
    """

    # This says whether the model reads the source's token ids as they are, without splitting words.
    is_word_level = True
    special_ids = SpecialIds()

    def __init__(self, source: PretrainingSource, settings: PretrainConfig) -> None:
        require(
            source.validation.labels is None
            or (self.is_word_level and settings.objective == "clm"),
            f"The source {source.identity['name']} has its own labels, which only a causal model "
            "with one token for each word can be trained on. Set objective to clm and, for an "
            "architecture from the Hub, also set word_tokenizer.",
        )
        self.source = source
        self.batch_size = settings.batch_size
        self.seed = settings.data_seed
        self.vocab_size = FIRST_WORD_ID + len(source.words)
        self.longest = source.longest
        rates = settings.mlm_probability, settings.mask_replace_prob, settings.random_replace_prob
        words = np.arange(FIRST_WORD_ID, self.vocab_size)
        self.masking = Masking(words, *rates) if settings.objective == "mlm" else None

    def batch(self, step: int) -> Batch:
        """Return the batch of training step `step`, counted from 0, for all devices together."""
        start = step * self.batch_size
        stop = (step + 1) * self.batch_size
        sentences = self.source.training(start, stop)
        labels = self.source.labels(start, stop)
        if labels is not None:
            return labelled_batch(sentences, labels, self.special_ids)
        return self._collate(sentences, "train", start)

    def validation(self) -> list[tuple[NDArray[np.int64], Batch]]:
        """Return the validation batches, each with the indices of the sentences that it holds.

        Sentences of similar length are batched together.
        """
        held_out = self.source.validation
        whole = self._collate(held_out.ids, "validation", 0)
        if held_out.labels is not None:
            whole = labelled_batch(held_out.ids, held_out.targets, self.special_ids)
        lengths = whole["attention_mask"].sum(1).numpy() - 2
        return [
            (rows, {name: table[rows, : lengths[rows].max() + 2] for name, table in whole.items()})
            for rows in batches_by_length(lengths, 8192 if self.is_word_level else 2048)
        ]

    def _collate(self, sentences: Ragged, split: str, start: int) -> Batch:
        if self.masking is None:
            return causal_batch(sentences, self.special_ids)
        stream = Stream(self.seed, split, "masking", width=2 * self.longest)
        return self.masking.batch(sentences, stream.rows(start, start + len(sentences)))


class TokenizedData(PretrainingData):
    """The batches of a pretraining run whose data already holds the token ids of `tokenizer`.

    The special tokens are the tokenizer's too.
    """

    def __init__(
        self,
        source: PretrainingSource,
        settings: PretrainConfig,
        tokenizer: "PreTrainedTokenizerBase",
    ) -> None:
        super().__init__(source, settings)
        self.special_ids = SpecialIds.of(tokenizer)
        if self.masking is not None:
            require(
                tokenizer.mask_token_id is not None,
                "The objective mlm needs a mask token, and this tokenizer has none. Use another "
                "tokenizer, or the objective clm.",
            )
            ordinary = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
            ids = {"mask_id": tokenizer.mask_token_id, "special_ids": self.special_ids}
            self.masking = replace(self.masking, word_ids=ordinary, **ids)


class SubwordData(TokenizedData):
    """The batches of a pretraining run whose model splits the data's words into subwords.

    Each word of the vocabulary is tokenized once, and a sentence is the concatenation of its words'
    subwords.
    """

    is_word_level = False

    def __init__(
        self,
        source: PretrainingSource,
        settings: PretrainConfig,
        tokenizer: "PreTrainedTokenizerBase",
        positions: int | None,
    ) -> None:
        super().__init__(source, settings, tokenizer)
        spaced = [f" {word}" for word in (*SPECIAL_TOKENS, *source.words)]
        pieces = tokenizer(spaced, add_special_tokens=False, split_special_tokens=True)["input_ids"]
        if tokenizer.unk_token_id is not None:
            pieces[UNK_ID] = [tokenizer.unk_token_id]
        self.pieces = Ragged.from_rows(pieces)
        max_pieces = source.longest * int(self.pieces.lengths.max())
        # ELMo (the objective bilm) counts positions in words, so its sentences are not truncated.
        self.predicts_words = settings.objective == "bilm"
        self.longest = (
            max_pieces if self.predicts_words else min(max_pieces, (positions or _LONGEST) - 2)
        )
        self.vocab_size = FIRST_WORD_ID + min(settings.vocab_size, len(source.words))

        lengths = self._to_subwords(source.validation.ids).lengths
        if truncated_count := int((lengths > self.longest).sum()):
            source.notes.append(
                f"{truncated_count / len(lengths):.1%} of the validation sentences are longer "
                f"than the model's limit of {self.longest} tokens and are truncated, as long "
                "training sentences are too. Lower max_length to avoid this."
            )

    def _to_subwords(self, sentences: Ragged) -> Ragged:
        words = self.pieces.take(sentences.values)
        return Ragged(words.values, words.offsets[sentences.offsets])

    def _collate(self, sentences: Ragged, split: str, start: int) -> Batch:
        pieces = self._to_subwords(sentences)
        if self.predicts_words:
            labels = np.full(len(pieces.values), IGNORE)
            last_pieces = np.cumsum(self.pieces.lengths[sentences.values]) - 1
            labels[last_pieces] = np.where(
                sentences.values < self.vocab_size, sentences.values, UNK_ID
            )
            targets = add_special_tokens(Ragged(labels, pieces.offsets), IGNORE, IGNORE, IGNORE)
            return input_batch(pieces, self.special_ids) | {"labels": targets}
        truncated = pieces.values[pieces.positions < self.longest]
        pieces = Ragged(truncated, offsets_of(np.minimum(pieces.lengths, self.longest)))
        return super()._collate(pieces, split, start)


def train_tokenizer(
    template: "PreTrainedTokenizerBase", source: PretrainingSource, size: int, run: Path
) -> "PreTrainedTokenizerBase":
    """Train a tokenizer of the same kind as `template` on the pretraining data.

    It has `size` tokens. Tokenizer training breaks ties differently each time, so repeating it
    could change the ids. A run that has already saved a tokenizer therefore reuses it, and
    otherwise a cached one is used if there is one.
    """
    for folder in (run, *sorted(run.glob("checkpoint-*"))):
        if RunFolder(folder).is_finished or verify_manifest(folder):
            return read_tokenizer(folder)

    def train(folder: Path) -> None:
        template.train_new_from_iterator(_texts(source), size, show_progress=False).save_pretrained(
            folder
        )

    key = [template.backend_tokenizer.to_str(), source.identity, size]
    return read_tokenizer(cached_folder("tokenizers", key, train))


def _texts(source: PretrainingSource) -> Iterator[list[str]]:
    count = min(
        _TOKENIZER_SENTENCES, source.statistics.get("training_sentences", _TOKENIZER_SENTENCES)
    )
    for start in range(0, count, 10_000):
        rows = source.training(start, min(start + 10_000, count)).tolist()
        yield [
            " ".join(source.words[i - FIRST_WORD_ID] for i in row if i != UNK_ID) for row in rows
        ]
