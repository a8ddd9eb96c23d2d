"""The task `pairs` tests whether a model prefers the grammatical sentence of a minimal pair."""

from collections import Counter, defaultdict
from dataclasses import replace
from statistics import NormalDist, fmean
from typing import Self

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter
from tilt_hf.adapters.training_format import TrainingFormat
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.files.resolve import DataSource
from tilt_hf.data.overlap import as_passages
from tilt_hf.data.pairs import Pair
from tilt_hf.data.store import Splits
from tilt_hf.data.text.subwords import require_nothing_lost
from tilt_hf.data.tokenizers import plain_ids, start_id
from tilt_hf.errors import add_note, require
from tilt_hf.storage import Json, value_digest
from tilt_hf.tasks.likelihood import Query, pseudo_scores, shared_prefix_scores
from tilt_hf.tasks.sentence_scores import sentences_as_trained
from tilt_hf.tasks.task import Record, Scoring

# The largest share of pairs that the tokenizer may fail on. Each such pair counts as wrong, so more
# of them would distort the accuracy.
_MAX_UNREADABLE = 0.05


class MinimalPairs(Scoring):
    """Scores minimal pairs. A pair is right if its good sentence is strictly the likelier one."""

    def __init__(
        self,
        dataset: DataSource,
        pairs: list[Pair],
        tokenizer: PreTrainedTokenizerBase,
        adapter: ModelAdapter,
        known_only: bool,
    ) -> None:
        name = dataset.name
        trained = TrainingFormat.of(adapter.config)
        texts = [sentence for pair in pairs for sentence in pair[1:]]
        if trained.ends:
            texts = list(
                map(" ".join, sentences_as_trained(as_passages(texts), trained, tokenizer))
            )
        require_nothing_lost(tokenizer, texts, name)
        rows = plain_ids(tokenizer, texts)
        ids = list(zip(map(tuple, rows[::2]), map(tuple, rows[1::2]), strict=True))
        # GPT-2's unknown token is also its end token, but plain text never produces that token.
        unreadable = [
            not (good and bad)
            or tokenizer.unk_token_id in good + bad
            or (good == bad and pair.good != pair.bad)
            for (good, bad), pair in zip(ids, pairs, strict=True)
        ]
        if any(unreadable):
            first = pairs[unreadable.index(True)]
            are_few = fmean(unreadable) <= _MAX_UNREADABLE
            advice = (
                ""
                if all(unreadable)
                else " To score only the other pairs, pass --known_words_only."
            )
            require(
                not all(unreadable) and (known_only or are_few),
                f"The tokenizer cannot read {sum(unreadable):,} of the {len(pairs):,} pairs of "
                f"{name}, such as {first.good!r:.80}. Either a word is unknown to it, or it gives "
                f"both sentences the same tokens.{advice}",
            )
        if known_only:
            add_note(
                f"{sum(unreadable):,} pairs are left out, because the tokenizer cannot read them."
            )
        scored_rows = [row for row in range(len(pairs)) if not (known_only and unreadable[row])]
        self.pairs = [pairs[row] for row in scored_rows]
        self.ids = [ids[row] for row in scored_rows]
        self.is_unknown = [unreadable[row] for row in scored_rows]
        self.is_masked = adapter.is_bidirectional
        self.start = [start_id(tokenizer)]
        self.end = [tokenizer.eos_token_id] if trained.ends else []
        if self.is_masked:
            require(
                tokenizer.mask_token_id is not None,
                "Scoring pairs with a masked language model needs a mask token, but this "
                "tokenizer has none.",
            )
            opening, *_, last = tokenizer(self.pairs[0].good).input_ids
            self.start, self.end = (
                [i] if i in tokenizer.all_special_ids else [] for i in (opening, last)
            )
        lengths = np.array([max(map(len, pair_ids)) for pair_ids in self.ids]) + len(
            self.start + self.end
        )
        identity = {
            "name": name,
            "sha256": {"test": value_digest(self.pairs)},
            "examples": {"test": len(self.pairs)},
        }
        super().__init__(tokenizer, identity, {"test": lengths})
        splits = Splits({"test": self.pairs}, identity, dataset)
        self.watch_examples(splits, lambda pair: pair.good, "\0".join)
        self.measures["test"] = replace(
            self.measures["test"],
            bytes=sum(len((pair.good + pair.bad).encode()) for pair in self.pairs),
            ends_scored=bool(self.end) and not self.is_masked,
        )
        require(
            self.longest <= (adapter.max_positions or self.longest),
            f"The pair with the sentence {self.pairs[int(lengths.argmax())].good!r:.60} needs "
            f"{self.longest:,} tokens, but this model accepts at most "
            f"{adapter.max_positions or 0:,}. Remove that pair.",
        )

    @classmethod
    def load(
        cls,
        data: Splits[Pair],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        assert data.source is not None
        return cls(
            data.source, list(data.examples["test"]), tokenizer, adapter, settings.known_words_only
        )

    def examples(self, split: str, count: int) -> list[list[int]]:
        return [[*self.start, *ids, *self.end] for pair_ids in self.ids[:count] for ids in pair_ids]

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        known = (
            pair_ids
            for pair_ids, unknown in zip(self.ids, self.is_unknown, strict=True)
            if not unknown
        )
        sentences = list(dict.fromkeys(ids for pair_ids in known for ids in pair_ids))
        rows = [[*self.start, *ids, *self.end] for ids in sentences]
        if self.is_masked:
            queries = [
                (row, list(range(len(self.start), len(row) - len(self.end)))) for row in rows
            ]
            scores = pseudo_scores(model, queries, self.tokenizer.mask_token_id)
        else:
            scores = shared_prefix_scores(model, list(map(Query, rows)))
        totals = {ids: float(part.sum()) for ids, part in zip(sentences, scores, strict=True)}
        records = []
        for pair, pair_ids, is_unknown in zip(self.pairs, self.ids, self.is_unknown, strict=True):
            good, bad = (None, None) if is_unknown else (totals[ids] for ids in pair_ids)
            outcome = outcome_of(good, bad)
            records.append(
                {"paradigm": pair.paradigm, "good": good, "bad": bad, "outcome": outcome}
            )
        return records

    def metrics(self, split: str, records: list[Record]) -> Json:
        return pair_metrics(records)


def outcome_of(good: float | None, bad: float | None) -> str:
    """Say whether a model prefers a grammatical sentence to an ungrammatical one.

    `good` and `bad` are their log-probabilities. The result is "right", "wrong" or "tie", or
    "unknown" if either is None.
    """
    if good is None or bad is None:
        return "unknown"
    return "tie" if good == bad else "right" if good > bad else "wrong"


def pair_metrics(records: list[Record]) -> Json:
    """Return the accuracy on each subtest (paradigm), and their plain mean with a 95% interval."""
    by_paradigm = defaultdict(list)
    for record in records:
        by_paradigm[record["paradigm"]].append(record["outcome"] == "right")
    accuracies = {paradigm: fmean(hits) for paradigm, hits in by_paradigm.items()}
    outcomes = Counter(record["outcome"] for record in records)
    accuracy = fmean(accuracies.values())
    # Every paradigm has equal weight whatever its size, so the interval uses the effective number
    # of pairs.
    count = len(by_paradigm) ** 2 / sum(1 / len(hits) for hits in by_paradigm.values())
    low, high = wilson_interval(accuracy, count)
    return {
        "accuracy": accuracy,
        "accuracy_low": low,
        "accuracy_high": high,
        "pairs": len(records),
        "ties": outcomes["tie"],
        "pairs_with_unknown_words": outcomes["unknown"],
        "accuracy_by_paradigm": accuracies,
    }


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """Return the 95% Wilson interval of a proportion. Unlike in SciPy, `count` may be a float."""
    spread = NormalDist().inv_cdf(0.975) ** 2 / count
    half = (spread * share * (1 - share) + spread**2 / 4) ** 0.5
    return (share + spread / 2 - half) / (1 + spread), (share + spread / 2 + half) / (1 + spread)
