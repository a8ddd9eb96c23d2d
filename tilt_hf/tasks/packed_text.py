"""Language modelling on whole documents: trained in packed rows, and scored in bits per byte."""

import math
from contextlib import nullcontext, suppress
from typing import Self

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.config.transfer import BPE, TransferConfig
from tilt_hf.data.batches import Batch
from tilt_hf.data.documents.reading import Text
from tilt_hf.data.documents.store import HELD_OUT, SCORING, STREAMED, TRAINING, Documents
from tilt_hf.data.documents.subwords import tokenized, tokenizer_digest, trained_bpe
from tilt_hf.data.files.resolve import ReadOptions, changed_since
from tilt_hf.data.tokenizers import is_word_level
from tilt_hf.errors import TiltError, require
from tilt_hf.families import Family
from tilt_hf.families.training_format import TrainingFormat
from tilt_hf.notes import collecting_notes
from tilt_hf.reading import ReadingRules
from tilt_hf.storage import Json
from tilt_hf.tasks.count_cache import Floats, cache_probabilities, fitted_weights, mixed
from tilt_hf.tasks.language_modelling import CausalTask
from tilt_hf.tasks.likelihood import sequence_losses, token_scores
from tilt_hf.tasks.scoring import Scoring
from tilt_hf.tasks.sentence_scores import ScoredSentences
from tilt_hf.tasks.task import Record, SavedRun, Task, text_measure
from tilt_hf.tokens import IGNORE, SPLITS, Ints

_LONGEST_CONTEXT = 4096  # by default, whatever the model allows


class PackedText(CausalTask):
    """A training example is a row of the documents end to end. A held-out one is a document."""

    added_tokens = 0

    def __init__(
        self,
        documents: Documents,
        splits: list[str],
        tokenizer: PreTrainedTokenizerBase,
        family: Family,
        settings: TransferConfig,
    ) -> None:
        self.family, self.context = family, _context(settings.pack_length, family)
        self.has_cache = settings.count_cache and "validation" in splits
        self._cache_weights: dict[tuple[float, ...], Floats] = {}  # by a model's norms
        identity = documents.identity | {"tokenizer_sha256": tokenizer_digest(tokenizer)}
        self.documents = documents = documents.at_most(settings.num_examples)
        most = settings.train_tokens
        self.ids = {
            s: tokenized(documents, s, tokenizer, most if s == "train" else None) for s in splits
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
            documents = documents.first("train", self._training_rows(tokenizer))
        super().__init__(tokenizer, identity, lengths)
        held_out = [split for split in splits if split != "train"]
        self.measures = {s: text_measure(documents, s, tokenizer, ends=False) for s in held_out}
        self.watch_documents(documents, splits)

    def _training_rows(self, tokenizer: PreTrainedTokenizerBase) -> int:
        """The documents, or the lines of running text, that `train_tokens` reaches."""
        offsets, rows = self.ids["train"].offsets, self.documents.rows["train"]
        last = int(np.searchsorted(offsets, len(self.stream))) - 1
        first = int(np.flatnonzero(self.documents.starts("train"))[last])
        tail = self.stream[offsets[last] + 1 :]
        parts = (tail[at : at + 2**16].tolist() for at in range(0, len(tail), 2**16))
        size = sum(len(tokenizer.decode(part, skip_special_tokens=True).encode()) for part in parts)
        return first + 1 + int(np.searchsorted(rows["bytes"][first:].cumsum(), size))

    @property
    def longest(self) -> int:
        return self.context

    @property
    def training_format(self) -> TrainingFormat:
        return TrainingFormat(self.context)

    @classmethod
    def load(
        cls, settings: TransferConfig, family: Family, tokenizer: PreTrainedTokenizerBase
    ) -> Self:
        documents = training_documents(settings)
        if settings.tokenizer == BPE:
            tokenizer = trained_bpe(documents, int(settings.vocab_size or 0))
        return cls(documents, list(SPLITS), tokenizer, family, settings)

    @classmethod
    def restore(cls, run: SavedRun, data: str | None) -> Self:
        settings, documents = run.settings.replaced(data=data or run.settings.data), None
        with suppress(TiltError) if data else nullcontext(), collecting_notes():
            documents = training_documents(settings)  # it may be the run's own, under another name
        if documents is None or documents.identity["sha256"] != run.results["data"]["sha256"]:
            require(data, changed_since(_text(settings).dataset))
            settings = settings.replaced(ReadingRules(), num_examples=None)
            documents = Documents(_text(settings), SCORING).packed()
        return cls(documents, _held_out(documents), run.tokenizer, run.family, settings)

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

    def spent(self, tokens: int) -> dict[str, int]:
        distinct = min(tokens, len(self.stream))  # an epoch visits every row before any repeats
        counts = {"distinct_tokens": distinct, "repeated_tokens": tokens - distinct}
        return counts | {"training_rows": len(self.lengths["train"])}

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        columns = {"bytes": self.documents.bytes(split).tolist()}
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
        if split == "validation":
            self._cache_weights[key] = fitted_weights(plain, cache)
        elif key not in self._cache_weights:
            self._cached_losses(model, "validation")
        counts = self.lengths[split]
        rows = np.repeat(np.arange(len(counts)), counts)
        both = {"loss": plain, "cached_loss": mixed(plain, cache, self._cache_weights[key])}
        sums = {name: np.bincount(rows, -own, len(counts)).tolist() for name, own in both.items()}
        return sums | {"tokens": counts.tolist()}

    def metrics(self, split: str, records: list[Record]) -> Json:
        nats = math.fsum(record["loss"] for record in records)
        tokens, size = (sum(record[name] for record in records) for name in ("tokens", "bytes"))
        metrics = {
            "bits_per_byte": nats / math.log(2) / size,
            "loss": nats / tokens,
            "perplexity": math.inf if nats / tokens > 700 else math.exp(nats / tokens),
            "tokens": tokens,
        }
        if self.has_cache:
            nats = math.fsum(record["cached_loss"] for record in records)
            metrics["cached_loss"] = nats / tokens
            metrics["cached_bits_per_byte"] = nats / math.log(2) / size
        return metrics

    def facts(self) -> Json:
        return {"tokenizer_size": len(self.tokenizer), "context_length": self.context}


class ScoredText(Scoring):
    """The same scores of a model as it is. Every model gets the same text, in its own way."""

    @classmethod
    def load(
        cls, settings: TransferConfig, family: Family, tokenizer: PreTrainedTokenizerBase
    ) -> Task:
        trained = TrainingFormat.of(family.config)
        documents = Documents(_text(settings), HELD_OUT if settings.held_out else SCORING, 0)
        documents = documents.packed().at_most(
            None if settings.held_out else settings.num_documents
        )
        context = _context(settings.pack_length or trained.context, family)
        if trained.ends or is_word_level(tokenizer):
            documents = documents.at_most(settings.num_examples)
            return ScoredSentences(documents, tokenizer, trained, context)
        settings = settings.replaced(pack_length=context)
        return PackedText(documents, _held_out(documents), tokenizer, family, settings)


def training_documents(settings: TransferConfig) -> Documents:
    most = settings.num_documents
    return Documents(_text(settings), TRAINING, most or STREAMED).packed().first("train", most)


def _text(settings: TransferConfig) -> Text:
    return Text.find(settings.data, ReadOptions.of(settings))


def _held_out(documents: Documents) -> list[str]:
    return [split for split in documents.rows if split != "train"]


def _context(asked: int | None, family: Family) -> int:
    positions = family.max_positions
    if asked is None:
        return min(positions or _LONGEST_CONTEXT, _LONGEST_CONTEXT)
    require(
        asked <= (positions or math.inf),
        f"pack_length is {asked:,}, but this model has {positions or 0:,} positions.",
    )
    return asked
