"""Trains a language model on documents packed into rows, and scores it in bits per byte."""

import math
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter
from tilt_hf.adapters.training_format import TrainingFormat
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch
from tilt_hf.data.collators import DataCollatorForCausalLM
from tilt_hf.data.files.text import Passage
from tilt_hf.data.store import Store
from tilt_hf.data.text.subwords import BPE_SAMPLE, tokenize_documents, train_bpe
from tilt_hf.data.tokenizers import is_word_level, tokenizer_digest
from tilt_hf.errors import require
from tilt_hf.storage import Json
from tilt_hf.tasks.count_cache import (
    Floats,
    cache_probabilities,
    fit_mixture_weights,
    mixture_log_probabilities,
)
from tilt_hf.tasks.language_modelling import CausalTask
from tilt_hf.tasks.likelihood import loss_metrics, sequence_losses, token_scores
from tilt_hf.tasks.sentence_scores import ScoredSentences
from tilt_hf.tasks.task import METRIC_TOKENS, Record, Scoring, Task, text_measure
from tilt_hf.tokens import IGNORE, LONG, Ints

_LONGEST_CONTEXT = 4096  # the default context is no longer than this, whatever the model allows
_PREVIEWED_ROWS = 8
_PREVIEWED_CHARACTERS = 500_000


class PackedText(CausalTask):
    """A task that trains a language model on whole documents.

    For training, the documents are concatenated and cut into rows of the context length. For
    evaluation, each held-out document is one example.
    """

    added_tokens = 0

    def __init__(
        self,
        documents: Store[Passage],
        tokenizer: PreTrainedTokenizerBase,
        adapter: ModelAdapter,
        settings: TransferConfig,
        context: int | None = None,
        is_preview: bool = False,
    ) -> None:
        self.context = context or _context_length(settings.pack_length, adapter)
        splits = [s for s in documents.rows if s != LONG or "train" not in documents.rows]
        self.has_cache = settings.count_cache and "validation" in splits
        # The cache's mixture weights are kept for each model, which is recognised by the norms of
        # its parameters.
        self._cache_weights: dict[tuple[float, ...], Floats] = {}
        identity = documents.identity | {"tokenizer_sha256": tokenizer_digest(tokenizer)}
        self.documents = documents = documents.at_most(settings.num_examples)
        train_tokens = settings.train_tokens
        preview_tokens = _PREVIEWED_ROWS * self.context if is_preview else None
        self.ids = {
            split: tokenize_documents(
                documents,
                split,
                tokenizer,
                (train_tokens if split == "train" else None) or preview_tokens,
            )
            for split in splits
        }
        lengths: dict[str, Ints] = {split: ids.lengths - 1 for split, ids in self.ids.items()}
        if "train" in splits:
            self.stream = self.ids["train"].values[:train_tokens]
            require(
                len(self.stream) >= (train_tokens or 0),
                f"train_tokens is {train_tokens or 0:,}, but the training split has only "
                f"{len(self.stream):,} tokens. Lower train_tokens, or use more text.",
            )
            starts = np.arange(0, len(self.stream) - 1, self.context)
            lengths["train"] = np.minimum(self.context, len(self.stream) - starts)
            if train_tokens:
                documents = documents.first("train", self._training_rows(tokenizer))
        super().__init__(tokenizer, identity, lengths)
        held_out = [split for split in splits if split != "train"]
        self.measures = {s: text_measure(documents, s, tokenizer, ends=False) for s in held_out}
        self.watch_documents(documents, splits)

    def _training_rows(self, tokenizer: PreTrainedTokenizerBase) -> int:
        """Return how many rows of the training data it takes to supply `train_tokens` tokens.

        A row is a document, or one line if a document spans several lines of a text file.
        """
        offsets = self.ids["train"].offsets
        rows = self.documents.rows["train"]
        last = int(np.searchsorted(offsets, len(self.stream))) - 1
        first = int(np.flatnonzero(self.documents.starts("train"))[last])
        tail = self.stream[offsets[last] + 1 :]
        parts = (tail[start : start + 2**16].tolist() for start in range(0, len(tail), 2**16))
        size = sum(len(tokenizer.decode(part, skip_special_tokens=True).encode()) for part in parts)
        return first + 1 + int(np.searchsorted(rows.field("bytes")[first:].cumsum(), size))

    @property
    def longest(self) -> int:
        return self.context

    @property
    def training_format(self) -> TrainingFormat:
        return TrainingFormat(self.context)

    @classmethod
    def load(
        cls,
        data: Store[Passage],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        if tokenizer is None:
            tokenizer = train_bpe(data, int(settings.vocab_size or 0))
        return cls(data, tokenizer, adapter, settings)

    @classmethod
    def preview(
        cls,
        data: Store[Passage],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        """Load the task for a dry run, tokenizing only the start of each split.

        If no tokenizer is given, a BPE tokenizer is trained on a small sample, for speed. If
        `train_tokens` limits the data, the real run's sample is used, so that the tokens are
        counted as in that run.
        """
        if tokenizer is None:
            sample = BPE_SAMPLE if settings.train_tokens else _PREVIEWED_CHARACTERS
            tokenizer = train_bpe(data, int(settings.vocab_size or 0), sample)
        return cls(data, tokenizer, adapter, settings, is_preview=True)

    def examples(self, split: str, count: int) -> list[list[int]]:
        if split == "train":
            return super().examples(split, count)
        ids = self.ids[split]
        ends = np.minimum(ids.offsets[1:], ids.offsets[:-1] + self.context + 1)[:count]
        return [
            ids.values[start:end].tolist() for start, end in zip(ids.offsets, ends, strict=False)
        ]

    def collate(self, split: str, rows: Ints) -> Batch:
        positions = rows[:, None] * self.context + np.arange(self.context)
        mask = torch.from_numpy(positions < len(self.stream))
        ids = torch.from_numpy(
            self.stream[positions.clip(max=len(self.stream) - 1)].astype(np.int64)
        )
        labels = ids.masked_fill(~mask, IGNORE)
        labels[:, 0] = IGNORE
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    def metric_batches(self, split: str) -> list[Callable[[], Batch]]:
        """Return one function for each batch of a split, which collates it for `compute_metrics`.

        Each document is cut to the context length.
        """
        ids = self.ids[split]
        collator = DataCollatorForCausalLM(self.tokenizer)
        rows = [
            {"input_ids": ids.values[offset : min(offset + self.context, end)].tolist()}
            for start, end in pairwise(ids.offsets)
            for offset in range(start, end - 1, self.context - 1)
        ]
        size = max(1, METRIC_TOKENS // self.context)
        return [
            partial(collator, rows[offset : offset + size]) for offset in range(0, len(rows), size)
        ]

    def token_counts(self, tokens: int) -> dict[str, int]:
        distinct = min(tokens, len(self.stream))  # an epoch visits every row before any repeats
        counts = {"distinct_tokens": distinct, "repeated_tokens": tokens - distinct}
        return counts | {"training_rows": len(self.lengths["train"])}

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        columns = {"bytes": self.documents.document_bytes(split).tolist()}
        if self.has_cache:
            columns = self._cached_losses(model, split) | columns
        else:
            losses, counts = sequence_losses(model, self.ids[split], self.context)
            columns = {"loss": losses, "tokens": counts} | columns
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def _cached_losses(self, model: PreTrainedModel, split: str) -> Json:
        """Return each document's loss, with and without n-gram counts mixed in, and its length.

        The counts come from the preceding tokens. Whichever split is scored, the weights of the mix
        are fitted on the validation data.
        """
        queries, scores = token_scores(model, self.ids[split], self.context)
        plain = np.concatenate(scores)
        cache = np.concatenate([cache_probabilities(*query) for query in queries])
        key = tuple(torch.stack([p.detach().norm() for p in model.parameters()]).tolist())
        if split == self.selection_split:
            self._cache_weights[key] = fit_mixture_weights(plain, cache)
        elif key not in self._cache_weights:
            self._cached_losses(model, self.selection_split)
        counts = self.lengths[split]
        rows = np.repeat(np.arange(len(counts)), counts)
        token_scores_by_name = {
            "loss": plain,
            "cached_loss": mixture_log_probabilities(plain, cache, self._cache_weights[key]),
        }
        sums = {
            name: np.bincount(rows, -part, len(counts)).tolist()
            for name, part in token_scores_by_name.items()
        }
        return sums | {"tokens": counts.tolist()}

    def metrics(self, split: str, records: list[Record]) -> Json:
        tokens, size = (sum(record[name] for record in records) for name in ("tokens", "bytes"))
        metrics = loss_metrics((record["loss"] for record in records), tokens, size)
        if self.has_cache:
            cached = loss_metrics((record["cached_loss"] for record in records), tokens, size)
            metrics |= {f"cached_{name}": cached[name] for name in ("loss", "bits_per_byte")}
        return metrics

    def facts(self) -> Json:
        return {"tokenizer_size": len(self.tokenizer), "context_length": self.context}


class ScoredText(Scoring):
    """A task that reports a language model's perplexity and bits per byte, without training it.

    Every model gets the same text, formatted as in that model's training: as documents or as single
    sentences.
    """

    @classmethod
    def load(
        cls,
        data: Store[Passage],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Task:
        trained = TrainingFormat.of(adapter.config)
        context = _context_length(settings.pack_length or trained.context, adapter)
        if trained.ends or is_word_level(tokenizer):
            return ScoredSentences(data.at_most(settings.num_examples), tokenizer, trained, context)
        return PackedText(data, tokenizer, adapter, settings, context)


def _context_length(pack_length: int | None, adapter: ModelAdapter) -> int:
    positions = adapter.max_positions
    if pack_length is None:
        return min(positions or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    require(
        pack_length <= (positions or math.inf),
        f"pack_length is {pack_length:,}, but this model accepts at most {positions or 0:,} "
        "tokens. Lower pack_length.",
    )
    return pack_length
