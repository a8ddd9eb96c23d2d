"""Scores a model on held-out sentences of its pretraining data, or of an artificial language.

The language may be generated with other settings than in pretraining, such as longer sentences.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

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
# These are the default numbers of sentences in each split, for the loss and for minimal pairs.
_SENTENCES = 2000
_PAIRED_SENTENCES = 500
_MIN_PAIRS = 10  # a length or depth with fewer pairs gets no accuracy of its own
_MAX_SHORTCUT_ACCURACY = 0.6


class _SentenceTask(Scoring):
    """Scores each sentence separately, with its end token if the model learned to predict one."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        adapter: ModelAdapter,
        name: str,
        texts: dict[str, list[list[str]]],
        comparison_group: str,
    ) -> None:
        """Tokenize `texts`, the sentences of each split.

        `comparison_group` is a hash that identifies this data. Two runs' scores can be compared
        only if it is the same for both.
        """
        trained = TrainingFormat.of(adapter.config)
        self.ends = bool(trained.ends) or is_word_level(tokenizer)
        space = "" if is_word_level(tokenizer) else " "
        ending = [tokenizer.eos_token_id] * self.ends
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
        identity = {
            "name": name,
            "sha256": comparison_group,
            "examples": {s: len(r) for s, r in texts.items()},
        }
        lengths = {split: np.array(list(map(len, ids))) - 1 for split, ids in self.ids.items()}
        super().__init__(tokenizer, identity, lengths)
        for split in texts:
            digest = value_digest([comparison_group, split, self.size(split)])
            self.measures[split] = Measure(digest, None, self.ends, tokenizer_digest(tokenizer))
        require(
            self.longest <= (adapter.max_positions or self.longest),
            f"A sentence has {self.longest:,} tokens, but this model accepts at most "
            f"{adapter.max_positions or 0:,}. Score it on shorter sentences.",
        )

    def size(self, split: str) -> int:
        """Return the number of sentences that were drawn for a split."""
        return len(self.ids[split])

    def examples(self, split: str, count: int) -> list[list[int]]:
        return self.ids[split][:count]

    def totals(self, model: PreTrainedModel, split: str) -> list[float]:
        """Return the total log-probability of each sentence in a split."""
        distinct = list(dict.fromkeys(map(tuple, self.ids[split])))
        scores = causal_scores(model, list(map(Query, distinct)))
        totals = {
            ids: float(token_scores.sum())
            for ids, token_scores in zip(distinct, scores, strict=True)
        }
        return [totals[tuple(ids)] for ids in self.ids[split]]


class SourceLoss(_SentenceTask):
    """Scores a model's loss on held-out sentences of a pretraining corpus or artificial language.

    Half of the sentences are the validation split, and half are the test split.
    """

    def __init__(
        self,
        data: ScoredSource,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        source_settings = data.settings
        results = data.results
        if is_language(source_settings.source):
            source_settings = source_settings.replaced(
                validation_sentences=2 * (settings.num_examples or _SENTENCES)
            )
        self.source = source = open_source(
            source_settings, run=RunFolder(data.model) if results and data.model else None
        )
        trained = results["source"] if results else {}
        self.is_as_trained = {**source.identity, "name": ""} == {**trained, "name": ""}
        require(
            source.validation.labels is None,
            f"{source_settings.source} is scored only at its marked answers, so it has no loss "
            "over whole sentences. Use the task 'answers' instead.",
        )
        if results and not is_language(source_settings.source) and not settings.perturb:
            require_unchanged(source, results, source_settings.source)
        words = [*SPECIAL_TOKENS, *source.words]
        rows = [[words[word] for word in row] for row in source.validation.ids.tolist()]
        half = len(rows) // 2
        require(
            half,
            f"{source_settings.source} has only one held-out sentence, but the validation and "
            "test splits need one each.",
        )
        count = min(half, settings.num_examples or half)
        self.rows = dict(zip(_SPLITS, (slice(count), slice(half, half + count)), strict=True))
        texts = {split: rows[part] for split, part in self.rows.items()}
        super().__init__(
            tokenizer, adapter, source.identity["name"], texts, source.comparison_group
        )

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        lengths = self.source.validation.ids.lengths[self.rows[split]].tolist()
        sentences = zip(self.totals(model, split), lengths, strict=True)
        return [{"loss": -total, "words": length + self.ends} for total, length in sentences]

    def metrics(self, split: str, records: list[Record]) -> Json:
        """Return the loss per word, not per token. A scored end token counts as a word."""
        source = self.source
        words = sum(record["words"] for record in records)
        metrics = loss_metrics((record["loss"] for record in records), words)
        if source.log_probabilities is not None and self.ends:
            optimal = -float(source.log_probabilities[self.rows[split]].sum()) / words
            exact = {"optimal_loss": optimal, "excess_loss": metrics["loss"] - optimal}
            metrics |= exact if source.is_exact else {"optimal_loss_bound": optimal}
        if source.seen_rate is not None:
            metrics["seen_in_training_rate"] = source.seen_rate
        return metrics

    def facts(self) -> Json:
        return {"is_as_trained": self.is_as_trained}


class SourcePairs(_SentenceTask):
    """Tests whether a model prefers valid to invalid sentences of an artificial language."""

    def __init__(
        self,
        data: ScoredSource,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        source_settings = data.settings
        language = language_for(source_settings)
        require(
            language and not (source_settings.perturb or source_settings.pack_length),
            "Minimal pairs can be generated only from an artificial language, without perturb or "
            "pack_length. For a model of a corpus, give a file of pairs as the data.",
        )
        assert language
        require(
            not language.has_labels,
            f"The language {language.address} has marked answers instead of minimal pairs. Use "
            "the task 'answers'.",
        )
        self.count = settings.num_examples or _PAIRED_SENTENCES
        self.pairs = {split: minimal_pairs(language, split, self.count) for split in _SPLITS}
        training_pairs = minimal_pairs(language, "train", self.count)
        self.shortcuts = {
            split: {
                name: shortcut_accuracy(shortcut, training_pairs, pairs)
                for name, shortcut in SHORTCUTS.items()
            }
            for split, pairs in self.pairs.items()
        }
        for name in ("length", "word_count"):
            accuracy = shortcut_accuracy(
                SHORTCUTS[name], training_pairs, self.pairs["validation"] + self.pairs["test"]
            )
            noise = 2 / math.sqrt(2 * self.count)
            require(
                accuracy <= _MAX_SHORTCUT_ACCURACY + noise,
                f"The {name.replace('_', ' ')} alone identifies the good sentence in "
                f"{accuracy:.0%} of the minimal pairs of {language.address}, so the pairs do not "
                "test grammar. The language must make each bad sentence with the same length and "
                "the same words as the good one.",
            )
        self.trained = trained_range(settings, data)
        texts = {
            split: [words for pair in pairs for words in pair[1:3]]
            for split, pairs in self.pairs.items()
        }
        super().__init__(
            tokenizer, adapter, language.address, texts, language_fingerprint(language)
        )
        self.identity["examples"] = {split: len(pairs) for split, pairs in self.pairs.items()}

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
        return metrics | {
            f"accuracy_by_{key}": _accuracy_by(records, key) for key in ("length", "depth")
        }

    def facts(self) -> Json:
        return self.trained


def _accuracy_by(records: Sequence[Record], key: str) -> dict[str, float]:
    hits = defaultdict(list)
    for record in records:
        hits[record[key]].append(record["outcome"] == "right")
    return {str(n): fmean(hits[n]) for n in sorted(hits) if n and len(hits[n]) >= _MIN_PAIRS}


def trained_range(settings: TransferConfig, data: ScoredSource) -> Json:
    """Return the range of lengths and nesting depths in a sample of a run's training sentences."""
    results = data.results
    if not (results and data.model) or results["source"]["kind"] != "language":
        return {}
    pretrain_settings = recorded_settings(RunFolder(data.model), results)
    if refers_to_code(pretrain_settings.source) and pretrain_settings.source != settings.data:
        return {}
    language = language_for(pretrain_settings)
    assert language
    count = min(_SENTENCES, results["compute"]["steps"] * pretrain_settings.batch_size)
    sentences = language.sentences("train", 0, count)
    samples = {"length": sentences.ids.lengths.tolist()}
    if not language.has_labels:
        samples["depth"] = list(map(depth_of, sentences.partners.tolist()))
    return {
        f"trained_{key}": {"min": min(values), "max": max(values)}
        for key, values in samples.items()
    }
