"""A source under an objective, in words or in a tokenizer's pieces: the batch of each step."""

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
_LONGEST = 4096  # pieces in a sentence, for a model that states no limit


class PretrainingData:
    """A batch is a pure function of the source, the settings and the step."""

    is_word_level = True  # whether the source's ids are the model's
    special_ids = SpecialIds()

    def __init__(self, source: PretrainingSource, settings: PretrainConfig) -> None:
        require(
            source.validation.labels is None
            or (self.is_word_level and settings.objective == "clm"),
            f"{source.identity['name']} chooses which words a causal model predicts. It needs the "
            "objective clm and, for a Hub architecture, word_tokenizer.",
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
        """The whole batch of update `step`, counted from 0."""
        start, stop = step * self.batch_size, (step + 1) * self.batch_size
        sentences, labels = self.source.training(start, stop), self.source.labels(start, stop)
        if labels is not None:
            return labelled_batch(sentences, labels, self.special_ids)
        return self._collate(sentences, "train", start)

    def validation(self) -> list[tuple[NDArray[np.int64], Batch]]:
        """Batches of similar length, each with the indices of its sentences."""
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
    """The source's ids are those of `tokenizer`, which also gives the special tokens."""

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
                tokenizer.mask_token_id is not None, "This tokenizer has no mask token for mlm."
            )
            ordinary = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
            ids = {"mask_id": tokenizer.mask_token_id, "special_ids": self.special_ids}
            self.masking = replace(self.masking, word_ids=ordinary, **ids)


class SubwordData(TokenizedData):
    """Each word is tokenised once, and a sentence is its words' pieces end to end."""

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
        most = source.longest * int(self.pieces.lengths.max())
        # ELMo's positions are words, so only a model of pieces has a limit.
        self.predicts_words = settings.objective == "bilm"
        self.longest = most if self.predicts_words else min(most, (positions or _LONGEST) - 2)
        self.vocab_size = FIRST_WORD_ID + min(settings.vocab_size, len(source.words))

        lengths = self._in_pieces(source.validation.ids).lengths
        if cut := int((lengths > self.longest).sum()):
            source.notes.append(
                f"{cut / len(lengths):.1%} of the validation sentences are cut to the model's "
                f"{self.longest} pieces, and training is cut alike. Lower max_length to avoid it."
            )

    def _in_pieces(self, sentences: Ragged) -> Ragged:
        words = self.pieces.take(sentences.values)
        return Ragged(words.values, words.offsets[sentences.offsets])

    def _collate(self, sentences: Ragged, split: str, start: int) -> Batch:
        pieces = self._in_pieces(sentences)
        if self.predicts_words:
            labels = np.full(len(pieces.values), IGNORE)
            last_pieces = np.cumsum(self.pieces.lengths[sentences.values]) - 1
            labels[last_pieces] = np.where(
                sentences.values < self.vocab_size, sentences.values, UNK_ID
            )
            targets = add_special_tokens(Ragged(labels, pieces.offsets), IGNORE, IGNORE, IGNORE)
            return input_batch(pieces, self.special_ids) | {"labels": targets}
        kept = pieces.values[pieces.positions < self.longest]
        pieces = Ragged(kept, offsets_of(np.minimum(pieces.lengths, self.longest)))
        return super()._collate(pieces, split, start)


def train_tokenizer(
    model: "PreTrainedTokenizerBase", source: PretrainingSource, size: int, run: Path
) -> "PreTrainedTokenizerBase":
    """A tokenizer of `model`'s kind, trained on the source.

    Training one breaks ties differently each time, so a run reuses its own, or else a cached one.
    """
    for folder in (run, *sorted(run.glob("checkpoint-*"))):
        if RunFolder(folder).is_finished or verify_manifest(folder):
            return read_tokenizer(folder)

    def train(folder: Path) -> None:
        model.train_new_from_iterator(_texts(source), size, show_progress=False).save_pretrained(
            folder
        )

    key = [model.backend_tokenizer.to_str(), source.identity, size]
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
