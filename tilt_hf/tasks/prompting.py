"""The target `prompt`: classifying with a decoder, by the likeliest answer after a prompt."""

from collections.abc import Iterator
from itertools import chain
from os.path import commonprefix
from typing import Self

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.documents.subwords import require_nothing_lost
from tilt_hf.data.files.labelled import Labelled, class_names
from tilt_hf.data.files.splits import Splits
from tilt_hf.data.files.splitting import plain, sample, table_of
from tilt_hf.data.tokenizers import plain_ids
from tilt_hf.errors import require
from tilt_hf.families import Family
from tilt_hf.seeding import shuffled, stream_key
from tilt_hf.storage import Json
from tilt_hf.tasks.classification import accuracy_of, accuracy_warnings, balanced_sample
from tilt_hf.tasks.likelihood import Query, shared_prefix_scores
from tilt_hf.tasks.task import Record, Scoring
from tilt_hf.tokens import ANSWER, BETWEEN_SHOTS, LONG

_ENDING = 2  # tokens


class Prompting(Scoring):
    def __init__(
        self,
        splits: Splits[Labelled],
        settings: TransferConfig,
        family: Family,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        count = settings.num_examples
        examples, name = splits.examples, splits.identity["name"]
        self.classes = class_names(settings.data, splits, chain(*examples.values()))
        require(len(self.classes) > 1, f"The examples of {name} all have one label.")
        shots = Shots(examples.get("train") or examples["test"], settings, splits.dataset is None)
        for split in examples.keys() - {"train"}:
            rows = examples.pop(split)
            if split in ("test", LONG):
                keys = table_of(map(Labelled.content, rows))["key"]
                chosen = sample(keys, count) if splits.dataset else range(len(rows))[:count]
                examples[split] = [rows[row] for row in chosen]
        plain_a, usual = plain_ids(tokenizer, ["a"])[0], tokenizer("a").input_ids
        start = usual[: usual.index(plain_a[0])]  # its own start token, but never an end token
        self.queries: dict[str, list[Query]] = {}
        self.labels: dict[str, list[int]] = {}
        for split in [split for split in ("test", LONG) if split in examples]:
            prompts = [self._prompt(shots.before(row), row) for row in examples[split]]
            require_nothing_lost(tokenizer, [*prompts, *self.classes.values()], name)
            self.labels[split] = [list(self.classes).index(row.label) for row in examples[split]]
            self.queries[split] = []
            encoded = with_answers(tokenizer, prompts, list(self.classes.values()))
            for (ids, answers), row in zip(encoded, examples[split], strict=True):
                prompt = start + ids
                require(
                    not any(tokenizer.unk_token_id in own for own in (prompt[1:], *answers)),
                    f"The tokenizer cannot spell the prompt of the {split} example "
                    f"{row.text!r:.80}.",
                )
                self.queries[split] += [Query(prompt + own, len(prompt)) for own in answers]
        lengths = {s: np.array([len(q.ids) - 1 for q in own]) for s, own in self.queries.items()}
        sizes = {split: len(labels) for split, labels in self.labels.items()}
        super().__init__(tokenizer, splits.identity | {"examples": sizes}, lengths)
        self.watch_examples(splits, Labelled.problem, Labelled.content)
        require(
            self.longest <= (family.max_positions or self.longest),
            f"A prompt has {self.longest:,} tokens, but this model has "
            f"{family.max_positions or 0:,} positions. Use fewer shots.",
        )

    @classmethod
    def load(
        cls,
        data: Splits[Labelled],
        settings: TransferConfig,
        family: Family,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        return cls(data, settings, family, tokenizer)

    def _prompt(self, shots: list[Labelled], row: Labelled) -> str:
        solved = (f"{one.text}{ANSWER} {self.classes[one.label]}{BETWEEN_SHOTS}" for one in shots)
        return "".join(solved) + row.text + ANSWER

    def examples(self, split: str, count: int) -> list[list[int]]:
        rows = enumerate(self.labels[split][:count])
        return [list(self.queries[split][n * len(self.classes) + own].ids) for n, own in rows]

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        queries, width = self.queries[split], len(self.classes)
        totals = np.reshape(
            [one.sum() for one in shared_prefix_scores(model, queries)], (-1, width)
        )
        records = []
        for number, (row, label) in enumerate(zip(totals, self.labels[split], strict=True)):
            answers = [tuple(q.ids[q.first :]) for q in queries[number * width :][:width]]
            row = exclusive(row, answers)
            records.append(
                {"prediction": int(row.argmax()), "label": label, "log_probabilities": row.tolist()}
            )
        return records

    def metrics(self, split: str, records: list[Record]) -> Json:
        return accuracy_of(records)

    def warnings(self, metrics: Json) -> list[str]:
        return accuracy_warnings(metrics, "test", len(self.classes))


def with_answers(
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

    def __init__(self, pool: list[Labelled], settings: TransferConfig, is_drawn: bool) -> None:
        self.count, self.seed, self.is_drawn = settings.shots, settings.seed, is_drawn
        if not is_drawn:
            pool = sorted(
                {plain(row.text): row for row in sorted(pool, key=repr)}.values(), key=repr
            )
            order = balanced_sample([row.label for row in pool], len(pool), self.seed)
            pool = [pool[row] for row in order]
        self.pool = pool

    def before(self, row: Labelled) -> list[Labelled]:
        others = self.pool[: self.count]
        if not self.is_drawn:
            own = plain(row.text)
            spare = (one for one in self.pool[self.count :] if one.label == row.label)
            found = (one if plain(one.text) != own else next(spare, None) for one in others)
            others = [one for one in found if one]
        require(
            len(others) == self.count,
            f"shots is {self.count:,}, but there are too few other examples.",
        )
        if self.is_drawn or not others:
            return others
        # They are drawn class by class in turn, a pattern that the model would carry on.
        order = shuffled(np.arange(self.count), self.count, stream_key(self.seed, "shots"))
        return [others[place] for place in order]


def exclusive(
    log_probabilities: NDArray[np.float64], answers: list[tuple[int, ...]]
) -> NDArray[np.float64]:
    """An answer's probability includes that of each longer one that starts with it, as 1 does 10's.

    This takes those off, or the longer answer could never win.
    """
    own = log_probabilities.copy()
    for index in sorted(range(len(answers)), key=lambda index: -len(answers[index])):
        start = answers[index]
        longer = [n for n, one in enumerate(answers) if one[: len(start)] == start and one != start]
        if longer:
            taken = np.exp(own[longer] - log_probabilities[index]).sum()
            own[index] += np.log(max(1 - taken, 1e-12))
    return own
