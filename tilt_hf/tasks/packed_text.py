"""Language modelling on whole documents: trained in packed rows, and scored in bits per byte."""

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

_LONGEST_CONTEXT = 4096  # by default, whatever the model allows
_PREVIEWED_ROWS, _PREVIEWED_CHARACTERS = 8, 500_000


class PackedText(CausalTask):
    """A training example is a row of the documents end to end. A held-out one is a document."""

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
        self.context = context or _context(settings.pack_length, adapter)
        splits = [s for s in documents.rows if s != LONG or "train" not in documents.rows]
        self.has_cache = settings.count_cache and "validation" in splits
        self._cache_weights: dict[tuple[float, ...], Floats] = {}  # by a model's norms
        identity = documents.identity | {"tokenizer_sha256": tokenizer_digest(tokenizer)}
        self.documents = documents = documents.at_most(settings.num_examples)
        most = settings.train_tokens
        shown = _PREVIEWED_ROWS * self.context if is_preview else None
        self.ids = {
            split: tokenize_documents(
                documents, split, tokenizer, (most if split == "train" else None) or shown
            )
            for split in splits
        }
        lengths: dict[str, Ints] = {split: ids.lengths - 1 for split, ids in self.ids.items()}
        if "train" in splits:
            self.stream = self.ids["train"].values[:most]
            require(
                len(self.stream) >= (most or 0),
                f"train_tokens is {most or 0:,}, but the training split has {len(self.stream):,}.",
            )
            starts = np.arange(0, len(self.stream) - 1, self.context)
            lengths["train"] = np.minimum(self.context, len(self.stream) - starts)
            if most:
                documents = documents.first("train", self._training_rows(tokenizer))
        super().__init__(tokenizer, identity, lengths)
        held_out = [split for split in splits if split != "train"]
        self.measures = {s: text_measure(documents, s, tokenizer, ends=False) for s in held_out}
        self.watch_documents(documents, splits)

    def _training_rows(self, tokenizer: PreTrainedTokenizerBase) -> int:
        """Count the documents, or the lines of running text, that `train_tokens` reaches."""
        offsets, rows = self.ids["train"].offsets, self.documents.rows["train"]
        last = int(np.searchsorted(offsets, len(self.stream))) - 1
        first = int(np.flatnonzero(self.documents.starts("train"))[last])
        tail = self.stream[offsets[last] + 1 :]
        parts = (tail[at : at + 2**16].tolist() for at in range(0, len(tail), 2**16))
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
        """Tokenize only the start of each split. Only `train_tokens` needs the run's own BPE."""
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
        places = rows[:, None] * self.context + np.arange(self.context)
        mask = torch.from_numpy(places < len(self.stream))
        ids = torch.from_numpy(self.stream[places.clip(max=len(self.stream) - 1)].astype(np.int64))
        labels = ids.masked_fill(~mask, IGNORE)
        labels[:, 0] = IGNORE
        return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}

    def metric_batches(self, split: str) -> list[Callable[[], Batch]]:
        """A held-out document is cut into rows of the context's length."""
        ids, collator = self.ids[split], DataCollatorForCausalLM(self.tokenizer)
        rows = [
            {"input_ids": ids.values[at : min(at + self.context, end)].tolist()}
            for start, end in pairwise(ids.offsets)
            for at in range(start, end - 1, self.context - 1)
        ]
        size = max(1, METRIC_TOKENS // self.context)
        return [partial(collator, rows[at : at + size]) for at in range(0, len(rows), size)]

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
        """The cache's weights are always those that suit this model on validation."""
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
        both = {
            "loss": plain,
            "cached_loss": mixture_log_probabilities(plain, cache, self._cache_weights[key]),
        }
        sums = {name: np.bincount(rows, -part, len(counts)).tolist() for name, part in both.items()}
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
    """The same scores of a model as it is. Every model gets the same text, in its own way."""

    @classmethod
    def load(
        cls,
        data: Store[Passage],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Task:
        trained = TrainingFormat.of(adapter.config)
        context = _context(settings.pack_length or trained.context, adapter)
        if trained.ends or is_word_level(tokenizer):
            return ScoredSentences(data.at_most(settings.num_examples), tokenizer, trained, context)
        return PackedText(data, tokenizer, adapter, settings, context)


def _context(asked: int | None, adapter: ModelAdapter) -> int:
    positions = adapter.max_positions
    if asked is None:
        return min(positions or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    require(
        asked <= (positions or math.inf),
        f"pack_length is {asked:,}, but this model has {positions or 0:,} positions.",
    )
    return asked
