"""Scores on a model's own source, or on a language under other settings than it was trained on."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Self

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter
from tilt_hf.adapters.training_format import TrainingFormat
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.load import ScoredSource, open_source
from tilt_hf.data.pretraining.recorded import recorded_settings, require_unchanged
from tilt_hf.data.pretraining.sources import language_fingerprint, language_for
from tilt_hf.data.tokenizers import is_word_level, plain_ids, start_id, tokenizer_digest
from tilt_hf.errors import require
from tilt_hf.measures import Measure
from tilt_hf.runs import RunFolder
from tilt_hf.storage import Json, value_digest
from tilt_hf.synthetic.minimal_pairs import SHORTCUTS, depth_of, minimal_pairs, shortcut_accuracy
from tilt_hf.synthetic.registry import is_language
from tilt_hf.tasks.likelihood import Query, causal_scores, loss_metrics
from tilt_hf.tasks.pairs import outcome_of, pair_metrics
from tilt_hf.tasks.task import Record, Scoring
from tilt_hf.tokens import SPECIAL_TOKENS, UNK_ID
from tilt_hf.user_code import refers_to_code

_SPLITS = ("validation", "test")
_SENTENCES, _PAIRED_SENTENCES = 2000, 500  # of each split
_FEWEST = 10  # pairs of one length or depth, for it to have an accuracy
_MOST_SHORTCUT = 0.6


class _OfSentences(Scoring):
    """Each sentence is scored alone, with its end if the model was trained to predict that."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        adapter: ModelAdapter,
        name: str,
        texts: dict[str, list[list[str]]],
        kin: str,
    ) -> None:
        """`kin` is the same for sentences whose scores compare."""
        trained = TrainingFormat.of(adapter.config)
        self.ends = bool(trained.ends) or is_word_level(tokenizer)
        space, ending = (
            "" if is_word_level(tokenizer) else " ",
            [tokenizer.eos_token_id] * self.ends,
        )
        self.ids = {}
        for split, rows in texts.items():
            ids = plain_ids(tokenizer, [space + " ".join(words) for words in rows])
            for words, row in zip(rows, ids, strict=True):
                require(
                    row.count(tokenizer.unk_token_id) <= words.count(SPECIAL_TOKENS[UNK_ID]),
                    f"This model has no embedding for a word of {' '.join(words)!r:.80}. To score "
                    "it on new words, pretrain it with held_out_words.",
                )
            self.ids[split] = [[start_id(tokenizer), *row, *ending] for row in ids]
        identity = {"name": name, "sha256": kin, "examples": {s: len(r) for s, r in texts.items()}}
        lengths = {split: np.array(list(map(len, ids))) - 1 for split, ids in self.ids.items()}
        super().__init__(tokenizer, identity, lengths)
        for split in texts:
            digest = value_digest([kin, split, self.size(split)])
            self.measures[split] = Measure(digest, None, self.ends, tokenizer_digest(tokenizer))
        require(
            self.longest <= (adapter.max_positions or self.longest),
            f"A sentence has {self.longest:,} tokens, but this model has "
            f"{adapter.max_positions or 0:,} positions.",
        )

    def size(self, split: str) -> int:
        """How many sentences were drawn."""
        return len(self.ids[split])

    def examples(self, split: str, count: int) -> list[list[int]]:
        return self.ids[split][:count]

    def totals(self, model: PreTrainedModel, split: str) -> list[float]:
        distinct = list(dict.fromkeys(map(tuple, self.ids[split])))
        scores = causal_scores(model, list(map(Query, distinct)))
        totals = {ids: float(own.sum()) for ids, own in zip(distinct, scores, strict=True)}
        return [totals[tuple(ids)] for ids in self.ids[split]]


class SourceLoss(_OfSentences):
    """Half of the source's held-out sentences are for validation, and half for test."""

    def __init__(
        self,
        data: ScoredSource,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        own, results = data.settings, data.results
        if is_language(own.source):
            own = own.replaced(validation_sentences=2 * (settings.num_examples or _SENTENCES))
        self.source = source = open_source(
            own, run=RunFolder(data.model) if results and data.model else None
        )
        trained = results["source"] if results else {}
        self.is_as_trained = {**source.identity, "name": ""} == {**trained, "name": ""}
        require(
            source.validation.labels is None,
            f"{own.source} chooses its own targets, so it has no loss over whole sentences. Use "
            "the task answers.",
        )
        if results and not is_language(own.source) and not settings.perturb:
            require_unchanged(source, results, own.source)
        words = [*SPECIAL_TOKENS, *source.words]
        rows = [[words[word] for word in row] for row in source.validation.ids.tolist()]
        half = len(rows) // 2
        require(half, f"{own.source} has one held-out sentence, and validation and test need two.")
        count = min(half, settings.num_examples or half)
        self.rows = dict(zip(_SPLITS, (slice(count), slice(half, half + count)), strict=True))
        texts = {split: rows[part] for split, part in self.rows.items()}
        super().__init__(
            tokenizer, adapter, source.identity["name"], texts, source.comparison_group
        )

    @classmethod
    def load(
        cls,
        data: ScoredSource,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        return cls(data, settings, adapter, tokenizer)

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        lengths = self.source.validation.ids.lengths[self.rows[split]].tolist()
        both = zip(self.totals(model, split), lengths, strict=True)
        return [{"loss": -total, "words": length + self.ends} for total, length in both]

    def metrics(self, split: str, records: list[Record]) -> Json:
        """For each word and end, however the model cuts them up."""
        source, words = self.source, sum(record["words"] for record in records)
        metrics = loss_metrics((record["loss"] for record in records), words)
        if source.log_probabilities is not None and self.ends:
            best = -float(source.log_probabilities[self.rows[split]].sum()) / words
            exact = {"optimal_loss": best, "excess_loss": metrics["loss"] - best}
            metrics |= exact if source.is_exact else {"optimal_loss_bound": best}
        if source.seen_rate is not None:
            metrics["seen_in_training_rate"] = source.seen_rate
        return metrics

    def facts(self) -> Json:
        return {"is_as_trained": self.is_as_trained}


class SourcePairs(_OfSentences):
    def __init__(
        self,
        data: ScoredSource,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        own = data.settings
        language = language_for(own)
        require(
            language and not (own.perturb or own.pack_length),
            "Minimal pairs come from a language as it is, and not from a corpus or under perturb "
            "or pack_length.",
        )
        assert language
        require(
            not language.has_labels,
            f"{language.address} has answers, and no minimal pairs. Use the task answers.",
        )
        self.count = settings.num_examples or _PAIRED_SENTENCES
        self.pairs = {split: minimal_pairs(language, split, self.count) for split in _SPLITS}
        fitted = minimal_pairs(language, "train", self.count)
        self.shortcuts = {
            split: {name: shortcut_accuracy(one, fitted, pairs) for name, one in SHORTCUTS.items()}
            for split, pairs in self.pairs.items()
        }
        for name in ("length", "word_count"):
            found = shortcut_accuracy(
                SHORTCUTS[name], fitted, self.pairs["validation"] + self.pairs["test"]
            )
            noise = 2 / math.sqrt(2 * self.count)
            require(
                found <= _MOST_SHORTCUT + noise,
                f"The {name.replace('_', ' ')} alone picks the good sentence in {found:.0%} of the "
                f"pairs of {language.address}. Its mistakes must keep the length and the words.",
            )
        self.trained = trained_range(settings, data)
        texts = {s: [words for pair in own for words in pair[1:3]] for s, own in self.pairs.items()}
        super().__init__(
            tokenizer, adapter, language.address, texts, language_fingerprint(language)
        )
        self.identity["examples"] = {split: len(pairs) for split, pairs in self.pairs.items()}

    @classmethod
    def load(
        cls,
        data: ScoredSource,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        return cls(data, settings, adapter, tokenizer)

    def size(self, split: str) -> int:
        return self.count

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        totals = self.totals(model, split)
        return [
            {"paradigm": pair.paradigm, "length": len(pair.good), "depth": pair.depth}
            | {"good": good, "bad": bad, "outcome": outcome_of(good, bad)}
            for pair, good, bad in zip(self.pairs[split], totals[::2], totals[1::2], strict=True)
        ]

    def metrics(self, split: str, records: list[Record]) -> Json:
        metrics = pair_metrics(records)
        metrics |= {f"{name}_accuracy": value for name, value in self.shortcuts[split].items()}
        return metrics | {f"accuracy_by_{key}": _by(records, key) for key in ("length", "depth")}

    def facts(self) -> Json:
        return self.trained


def _by(records: Sequence[Record], key: str) -> dict[str, float]:
    hits = defaultdict(list)
    for record in records:
        hits[record[key]].append(record["outcome"] == "right")
    return {str(n): fmean(hits[n]) for n in sorted(hits) if n and len(hits[n]) >= _FEWEST}


def trained_range(settings: TransferConfig, data: ScoredSource) -> Json:
    """Return the lengths and depths in a sample of the run's training sentences."""
    results = data.results
    if not (results and data.model) or results["source"]["kind"] != "language":
        return {}
    own = recorded_settings(RunFolder(data.model), results)
    if refers_to_code(own.source) and own.source != settings.data:
        return {}
    language = language_for(own)
    assert language
    count = min(_SENTENCES, results["compute"]["steps"] * own.batch_size)
    sentences = language.sentences("train", 0, count)
    found = {"length": sentences.ids.lengths.tolist()}
    if not language.has_labels:
        found["depth"] = list(map(depth_of, sentences.partners.tolist()))
    return {f"trained_{key}": {"min": min(own), "max": max(own)} for key, own in found.items()}
