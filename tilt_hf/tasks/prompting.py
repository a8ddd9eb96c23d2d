"""The task `prompt` classifies a text by which answer a decoder finds likeliest after it."""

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

_ENDING = 2  # prompts that share this many last tokens tokenize their answers alike


class Prompting(Scoring):
    """Classifies texts by which answer a language model finds likeliest after a prompt.

    It scores the test split, or the validation split if no test split has labels.
    """

    def __init__(
        self,
        splits: Splits[LabelledText],
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> None:
        count = settings.num_examples
        name = splits.identity["name"]
        is_generated = not splits.source
        all_rows = {split: list(rows) for split, rows in splits.examples.items()}
        labels = (row.label for row in chain(*all_rows.values()))
        self.classes = class_names(settings.data, splits, labels)
        self.positive = positive_class(splits, self.classes)
        require(
            len(self.classes) > 1,
            f"All the examples of {name} have the same label. Classification needs at least two "
            "classes.",
        )
        first = "test" if "test" in all_rows else "validation"
        scored = [split for split in (first, LONG) if split in all_rows]
        shots = Shots(all_rows.get("train") or all_rows[scored[0]], settings, is_generated)
        examples: dict[str, Sequence[LabelledText]] = {}
        for split in scored:
            rows = all_rows[split]
            keys = text_keys(map(LabelledText.content, rows))
            indices = range(len(rows))[:count] if is_generated else sample_indices(keys, count)
            examples[split] = [rows[row] for row in indices]

        bare_ids = plain_ids(tokenizer, ["a"])[0]
        framed_ids = tokenizer("a").input_ids
        # Keep any start token that the tokenizer adds, but never an end token.
        start = framed_ids[: framed_ids.index(bare_ids[0])]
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
                    f"The prompt for the {split} example {row.text!r:.80}, or one of its answers, "
                    "has a token that is unknown to this model's tokenizer. Use a model whose "
                    "vocabulary covers the text.",
                )
                self.queries[split] += [Query(prompt + answer, len(prompt)) for answer in answers]
        lengths = {s: np.array([len(query.ids) - 1 for query in self.queries[s]]) for s in scored}
        sizes = {split: len(labels) for split, labels in self.labels.items()}
        super().__init__(tokenizer, splits.identity | {"examples": sizes}, lengths)
        examples |= {"train": all_rows["train"]} if "train" in all_rows else {}
        watched = Splits(examples, splits.identity, splits.source)
        self.watch_examples(watched, LabelledText.seen, LabelledText.content)
        require(
            self.longest <= (adapter.max_positions or self.longest),
            f"A prompt has {self.longest:,} tokens, but this model accepts at most "
            f"{adapter.max_positions or 0:,}. Use fewer shots.",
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
            f"{_question(shot)}{ANSWER} {self.classes[shot.label]}{BETWEEN_SHOTS}" for shot in shots
        )
        return "".join(solved) + _question(row) + ANSWER

    def examples(self, split: str, count: int) -> list[list[int]]:
        rows = enumerate(self.labels[split][:count])
        return [list(self.queries[split][n * len(self.classes) + label].ids) for n, label in rows]

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        queries = self.queries[split]
        width = len(self.classes)
        totals = np.reshape(
            [scores.sum() for scores in shared_prefix_scores(model, queries)], (-1, width)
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
        For each prompt, the ids that all its strings share, and the remaining ids of each string.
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
    """Chooses the solved examples, or shots, that come before each question in a few-shot prompt.

    Every question gets the same shots, except that a question is never its own shot. If the data is
    randomly generated, the shots are its first training examples, as in lm-evaluation-harness. For
    other data, a class-balanced sample is drawn.
    """

    def __init__(self, pool: list[LabelledText], settings: TransferConfig, is_drawn: bool) -> None:
        self.count = settings.shots
        self.seed = settings.seed
        self.is_drawn = is_drawn
        if not is_drawn:
            pool = sorted(
                {normalize_text(_question(row)): row for row in sorted(pool, key=repr)}.values(),
                key=repr,
            )
            order = balanced_sample([row.label for row in pool], len(pool), self.seed)
            pool = [pool[row] for row in order]
        self.pool = pool

    def before(self, row: LabelledText) -> list[LabelledText]:
        """Return the shots to show before the question in `row`."""
        others = self.pool[: self.count]
        if not self.is_drawn:
            question = normalize_text(_question(row))
            spare = (shot for shot in self.pool[self.count :] if shot.label == row.label)
            shots = (
                next(spare, None) if normalize_text(_question(shot)) == question else shot
                for shot in others
            )
            others = [shot for shot in shots if shot]
        require(
            len(others) == self.count,
            f"shots is {self.count:,}, but the data has too few examples to supply that many "
            "besides the question itself. Lower shots.",
        )
        if self.is_drawn or not others:
            return others
        # The shots were drawn from each class in turn. Shuffle them, or the model could simply
        # continue that pattern.
        order = permuted_indices(np.arange(self.count), self.count, stream_key(self.seed, "shots"))
        return [others[index] for index in order]


def exclusive_log_probabilities(
    log_probabilities: NDArray[np.float64], answers: list[tuple[int, ...]]
) -> NDArray[np.float64]:
    """Return the answers' log-probabilities, corrected for answers that are prefixes of others.

    The probability of the answer "1" includes that of "10", so "10" could never be the likeliest.
    This subtracts the probability of each longer answer from that of its prefix.
    """
    remaining = log_probabilities.copy()
    for index in sorted(range(len(answers)), key=lambda index: -len(answers[index])):
        prefix = answers[index]
        longer = [
            n
            for n, answer in enumerate(answers)
            if answer[: len(prefix)] == prefix and answer != prefix
        ]
        if longer:
            longer_share = np.exp(remaining[longer] - log_probabilities[index]).sum()
            remaining[index] += np.log(max(1 - longer_share, 1e-12))
    return remaining
