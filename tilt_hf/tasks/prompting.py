"""The target `prompt`: classifying with a decoder, by the likeliest answer after a prompt."""

from collections.abc import Iterator, Sequence
from itertools import chain
from os.path import commonprefix
from typing import Self

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.files.splitting import sample_indices, text_keys
from tilt_hf.data.labelled import LabelledText, class_names, positive_class
from tilt_hf.data.store import Splits
from tilt_hf.data.text.subwords import require_nothing_lost
from tilt_hf.data.tokenizers import plain_ids
from tilt_hf.errors import require
from tilt_hf.reading import normalize_text
from tilt_hf.seeding import permuted_indices, stream_key
from tilt_hf.storage import Json
from tilt_hf.tasks.classification import accuracy_warnings, balanced_sample, class_scores
from tilt_hf.tasks.likelihood import Query, shared_prefix_scores
from tilt_hf.tasks.task import Record, Scoring
from tilt_hf.tokens import ANSWER, BETWEEN_SHOTS, LONG

_ENDING = 2  # tokens


class Prompting(Scoring):
    """Scores the test split, or the validation split where there is no labelled test split."""

    def __init__(
        self,
        splits: Splits[LabelledText],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        count, name, is_generated = (
            settings.num_examples,
            splits.identity["name"],
            not splits.source,
        )
        everything = {split: list(rows) for split, rows in splits.examples.items()}
        labels = (row.label for row in chain(*everything.values()))
        self.classes = class_names(settings.data, splits, labels)
        self.positive = positive_class(splits, self.classes)
        require(len(self.classes) > 1, f"The examples of {name} all have one label.")
        first = "test" if "test" in everything else "validation"
        scored = [split for split in (first, LONG) if split in everything]
        shots = Shots(everything.get("train") or everything[scored[0]], settings, is_generated)
        examples: dict[str, Sequence[LabelledText]] = {}
        for split in scored:
            rows = everything[split]
            keys = text_keys(map(LabelledText.content, rows))
            chosen = range(len(rows))[:count] if is_generated else sample_indices(keys, count)
            examples[split] = [rows[row] for row in chosen]

        plain_a, usual = plain_ids(tokenizer, ["a"])[0], tokenizer("a").input_ids
        start = usual[: usual.index(plain_a[0])]  # its own start token, but never an end token
        self.queries: dict[str, list[Query]] = {}
        self.labels: dict[str, list[int]] = {}
        for split in scored:
            prompts = [self._prompt(shots.before(row), row) for row in examples[split]]
            require_nothing_lost(tokenizer, [*prompts, *self.classes.values()], name)
            self.labels[split] = [list(self.classes).index(row.label) for row in examples[split]]
            self.queries[split] = []
            encoded = encode_with_answers(tokenizer, prompts, list(self.classes.values()))
            for (ids, answers), row in zip(encoded, examples[split], strict=True):
                prompt = start + ids
                require(
                    not any(tokenizer.unk_token_id in part for part in (prompt[1:], *answers)),
                    f"The tokenizer cannot spell the prompt of the {split} example "
                    f"{row.text!r:.80}.",
                )
                self.queries[split] += [Query(prompt + answer, len(prompt)) for answer in answers]
        lengths = {s: np.array([len(query.ids) - 1 for query in self.queries[s]]) for s in scored}
        sizes = {split: len(labels) for split, labels in self.labels.items()}
        super().__init__(tokenizer, splits.identity | {"examples": sizes}, lengths)
        examples |= {"train": everything["train"]} if "train" in everything else {}
        watched = Splits(examples, splits.identity, splits.source)
        self.watch_examples(watched, LabelledText.seen, LabelledText.content)
        require(
            self.longest <= (adapter.max_positions or self.longest),
            f"A prompt has {self.longest:,} tokens, but this model has "
            f"{adapter.max_positions or 0:,} positions. Use fewer shots.",
        )

    @classmethod
    def load(
        cls,
        data: Splits[LabelledText],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        return cls(data, settings, adapter, tokenizer)

    def _prompt(self, shots: list[LabelledText], row: LabelledText) -> str:
        solved = (
            f"{_question(one)}{ANSWER} {self.classes[one.label]}{BETWEEN_SHOTS}" for one in shots
        )
        return "".join(solved) + _question(row) + ANSWER

    def examples(self, split: str, count: int) -> list[list[int]]:
        rows = enumerate(self.labels[split][:count])
        return [list(self.queries[split][n * len(self.classes) + label].ids) for n, label in rows]

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        queries, width = self.queries[split], len(self.classes)
        totals = np.reshape(
            [one.sum() for one in shared_prefix_scores(model, queries)], (-1, width)
        )
        records = []
        for number, (row, label) in enumerate(zip(totals, self.labels[split], strict=True)):
            answers = [tuple(q.ids[q.first :]) for q in queries[number * width :][:width]]
            row = exclusive_log_probabilities(row, answers)
            records.append(
                {"prediction": int(row.argmax()), "label": label, "log_probabilities": row.tolist()}
            )
        return records

    def metrics(self, split: str, records: list[Record]) -> Json:
        return class_scores(records, self.positive)

    def warnings(self, metrics: Json) -> list[str]:
        return accuracy_warnings(metrics, len(self.classes))


def _question(row: LabelledText) -> str:
    return f"{row.text}\n{row.pair}" if row.pair else row.text


def encode_with_answers(
    tokenizer: PreTrainedTokenizerBase, prompts: list[str], answers: list[str]
) -> Iterator[tuple[list[int], list[list[int]]]]:
    """Tokenize each prompt with each answer, as whole strings.

    A token may span the end of the prompt and the start of an answer. It then counts as part of
    every answer, so that the answers' probabilities compare as those of the whole strings do.

    Yields:
        For each prompt, the ids that all its strings start with, and the rest of each string.
    """
    answers_after: dict[tuple[int, ...], list[list[int]]] = {}  # by the last tokens of a prompt
    for text, ids in zip(prompts, plain_ids(tokenizer, prompts), strict=True):
        ending = tuple(ids[-_ENDING:])
        if ending in answers_after:
            yield ids, answers_after[ending]
            continue
        strings = plain_ids(tokenizer, [f"{text} {answer}" for answer in answers])
        shared = len(commonprefix([ids, *strings]))  # noqa: RUF071, since these are not paths
        rests = [string[shared:] for string in strings]
        if shared == len(ids):
            answers_after[ending] = rests
        yield ids[:shared], rests


class Shots:
    """The solved examples before a question. They are the same for all but those among them.

    A generated task's are its first, as in lm-evaluation-harness: they are a random draw already.
    """

    def __init__(self, pool: list[LabelledText], settings: TransferConfig, is_drawn: bool) -> None:
        self.count, self.seed, self.is_drawn = settings.shots, settings.seed, is_drawn
        if not is_drawn:
            pool = sorted(
                {normalize_text(_question(row)): row for row in sorted(pool, key=repr)}.values(),
                key=repr,
            )
            order = balanced_sample([row.label for row in pool], len(pool), self.seed)
            pool = [pool[row] for row in order]
        self.pool = pool

    def before(self, row: LabelledText) -> list[LabelledText]:
        others = self.pool[: self.count]
        if not self.is_drawn:
            question = normalize_text(_question(row))
            spare = (one for one in self.pool[self.count :] if one.label == row.label)
            shots = (
                next(spare, None) if normalize_text(_question(one)) == question else one
                for one in others
            )
            others = [one for one in shots if one]
        require(
            len(others) == self.count,
            f"shots is {self.count:,}, but there are too few other examples.",
        )
        if self.is_drawn or not others:
            return others
        # They are drawn class by class in turn, a pattern that the model would carry on.
        order = permuted_indices(np.arange(self.count), self.count, stream_key(self.seed, "shots"))
        return [others[place] for place in order]


def exclusive_log_probabilities(
    log_probabilities: NDArray[np.float64], answers: list[tuple[int, ...]]
) -> NDArray[np.float64]:
    """An answer's probability includes that of each longer one that starts with it, as 1 does 10's.

    This takes those off, or the longer answer could never win.
    """
    remaining = log_probabilities.copy()
    for index in sorted(range(len(answers)), key=lambda index: -len(answers[index])):
        start = answers[index]
        longer = [n for n, one in enumerate(answers) if one[: len(start)] == start and one != start]
        if longer:
            taken = np.exp(remaining[longer] - log_probabilities[index]).sum()
            remaining[index] += np.log(max(1 - taken, 1e-12))
    return remaining
