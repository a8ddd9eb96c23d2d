"""The target `prompt`: classifying with a decoder, by the likeliest answer after a prompt."""

from typing import Any, Self

import numpy as np

from tilt_hf.data.documents.subwords import plain_ids
from tilt_hf.data.files.labelled import TableOptions, class_names, splits_to_prompt
from tilt_hf.errors import require
from tilt_hf.families import Family
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.tasks.classification import accuracy_of, accuracy_warnings
from tilt_hf.tasks.likelihood import Query, shared_prefix_scores
from tilt_hf.tasks.scoring import Scoring
from tilt_hf.tasks.task import Record
from tilt_hf.tokens import ANSWER, BETWEEN_SHOTS, LONG


class Prompting(Scoring):
    """The shots are the first training examples, and are the same for every question."""

    def __init__(self, settings: TransferSettings, family: Family, tokenizer: Any) -> None:
        shots = settings.shots or 0
        splits, notes = splits_to_prompt(str(settings.data), TableOptions.of(settings), shots)
        train = splits.examples["train"]
        require(shots <= len(train), f"shots is {shots:,}, but there are {len(train):,} examples.")
        self.classes = class_names(
            str(settings.data), [r for rows in splits.examples.values() for r in rows]
        )
        solved = "".join(
            f"{r.text}{ANSWER} {self.classes[r.label]}{BETWEEN_SHOTS}" for r in train[:shots]
        )
        plain, usual = plain_ids(tokenizer, ["a"])[0], tokenizer("a").input_ids
        start = usual[: usual.index(plain[0])]  # its own start token, but never an end token
        self.queries: dict[str, list[Query]] = {}
        self.labels: dict[str, list[int]] = {}
        for split in [split for split in ("test", LONG) if split in splits.examples]:
            rows = splits.examples[split][: settings.num_examples]
            self.labels[split] = [list(self.classes).index(row.label) for row in rows]
            self.queries[split] = []
            for number, row in enumerate(rows, 1):
                texts = [
                    solved + row.text + ANSWER + end
                    for end in ("", *(f" {c}" for c in self.classes.values()))
                ]
                prompt, *answered = (start + ids for ids in plain_ids(tokenizer, texts))
                require(
                    not any(tokenizer.unk_token_id in ids[1:] for ids in answered),
                    f"The tokenizer cannot spell the prompt of {split} example {number}, "
                    f"{row.text!r:.80}.",
                )
                self.queries[split] += [
                    Query(prompt + ids[len(prompt) :], len(prompt)) for ids in answered
                ]
        lengths = {s: np.array([len(q.ids) - 1 for q in own]) for s, own in self.queries.items()}
        sizes = {split: len(labels) for split, labels in self.labels.items()}
        super().__init__(tokenizer, splits.identity | {"examples": sizes}, lengths)
        self.notes += notes
        for what, seen in (
            ("shots", [row.label for row in train[:shots]]),
            ("scored examples", self.labels["test"]),
        ):
            if len(seen) > 1 and len(set(seen)) == 1:
                self.notes.append(
                    f"All the {what} are of one class. They are the first rows, so shuffle a "
                    "sorted table."
                )
        require(
            self.longest <= (family.max_positions or self.longest),
            f"A prompt has {self.longest:,} tokens, but this model has "
            f"{family.max_positions or 0:,} "
            "positions. Use fewer shots.",
        )

    @classmethod
    def load(cls, settings: TransferSettings, family: Family, tokenizer: Any) -> Self:
        return cls(settings, family, tokenizer)

    def records(self, model: Any, split: str) -> list[Record]:
        totals = [part.sum() for part in shared_prefix_scores(model, self.queries[split])]
        table = np.reshape(totals, (-1, len(self.classes)))
        return [
            {"prediction": int(row.argmax()), "label": label, "log_probabilities": row.tolist()}
            for row, label in zip(table, self.labels[split], strict=True)
        ]

    def metrics(self, split: str, records: list[Record]) -> dict[str, Any]:
        return accuracy_of(records)

    def warnings(self, metrics: dict[str, Any]) -> list[str]:
        return accuracy_warnings(metrics, "test", len(self.classes))
