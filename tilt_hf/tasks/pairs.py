"""The target `pairs`: whether a model prefers the good sentence of a minimal pair."""

from collections import Counter, defaultdict
from statistics import fmean
from typing import Any, Self

import numpy as np

from tilt_hf.data.documents.subwords import plain_ids, start_id
from tilt_hf.data.files.pairs import Pair, read_pairs
from tilt_hf.errors import require
from tilt_hf.families import Family
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.storage import value_digest
from tilt_hf.tasks.likelihood import Query, pseudo_scores, shared_prefix_scores
from tilt_hf.tasks.scoring import Scoring
from tilt_hf.tasks.task import Record

_MANY_UNDECIDED = 0.05


class MinimalPairs(Scoring):
    def __init__(self, name: str, pairs: list[Pair], tokenizer: Any, family: Family) -> None:
        self.pairs, self.is_masked = pairs, family.is_bidirectional
        rows = plain_ids(tokenizer, [sentence for pair in pairs for sentence in pair[1:]])
        self.ids = list(zip(map(tuple, rows[::2]), map(tuple, rows[1::2]), strict=True))
        self.start, self.end = [start_id(tokenizer)], []
        if self.is_masked:
            require(tokenizer.mask_token_id is not None, "This tokenizer has no mask token.")
            first, *_, last = tokenizer(pairs[0].good).input_ids
            self.start, self.end = ([i] * (i in tokenizer.all_special_ids) for i in (first, last))
        lengths = np.array([max(map(len, two)) for two in self.ids]) + len(self.start + self.end)
        identity = {
            "name": name,
            "sha256": {"test": value_digest(pairs)},
            "examples": {"test": len(pairs)},
        }
        super().__init__(tokenizer, identity, {"test": lengths})

        # GPT-2 calls its end token the unknown one, but plain text never gives that.
        self.is_unknown = [not (a and b) or tokenizer.unk_token_id in a + b for a, b in self.ids]
        require(
            not all(self.is_unknown),
            f"The tokenizer cannot spell any pair of {name}, starting with {pairs[0].good!r:.80}.",
        )
        require(
            self.longest <= (family.max_positions or self.longest),
            f"{pairs[int(lengths.argmax())].good!r:.60} has {self.longest:,} tokens, but this "
            "model "
            f"has {family.max_positions or 0:,} positions.",
        )

    @classmethod
    def load(cls, settings: TransferSettings, family: Family, tokenizer: Any) -> Self:
        name, pairs = read_pairs(str(settings.data), settings.encoding)
        seen: Counter[str] = Counter()
        kept = []
        for pair in pairs:
            seen[pair.paradigm] += 1
            kept += [pair] * (seen[pair.paradigm] <= (settings.num_examples or len(pairs)))
        return cls(name, kept, tokenizer, family)

    def records(self, model: Any, split: str) -> list[Record]:
        known = (two for two, unknown in zip(self.ids, self.is_unknown, strict=True) if not unknown)
        sentences = list(dict.fromkeys(ids for two in known for ids in two))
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
        for pair, two, is_unknown in zip(self.pairs, self.ids, self.is_unknown, strict=True):
            good, bad = (None, None) if is_unknown else (totals[ids] for ids in two)
            outcome = (
                "unknown"
                if good is None or bad is None
                else "tie"
                if good == bad
                else "right"
                if good > bad
                else "wrong"
            )
            records.append(
                {"paradigm": pair.paradigm, "good": good, "bad": bad, "outcome": outcome}
            )
        return records

    def metrics(self, split: str, records: list[Record]) -> dict[str, Any]:
        by_paradigm = defaultdict(list)
        for record in records:
            by_paradigm[record["paradigm"]].append(record["outcome"] == "right")
        accuracies = {paradigm: fmean(hits) for paradigm, hits in by_paradigm.items()}
        outcomes = Counter(record["outcome"] for record in records)
        return {
            "accuracy": fmean(accuracies.values()),
            "pairs": len(records),
            "ties": outcomes["tie"],
            "pairs_with_unknown_words": outcomes["unknown"],
            "accuracy_by_paradigm": accuracies,
        }

    def warnings(self, metrics: dict[str, Any]) -> list[str]:
        share = (metrics["test_ties"] + metrics["test_pairs_with_unknown_words"]) / len(self.pairs)
        warning = f"{share:.0%} of the pairs are ties or have unknown words. They count as wrong."
        return [warning] * (share > _MANY_UNDECIDED)
