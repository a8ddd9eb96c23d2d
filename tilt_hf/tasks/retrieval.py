"""The task `retrieval` measures how much better a model predicts tokens that it has just seen."""

from typing import Self

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.tokenizers import plain_ids, start_id
from tilt_hf.errors import add_note, require
from tilt_hf.measures import Measure
from tilt_hf.seeding import Dice, Stream, integers_below
from tilt_hf.storage import Json, value_digest
from tilt_hf.tasks.likelihood import Query, causal_scores
from tilt_hf.tasks.task import Record, Scoring
from tilt_hf.tokens import Ints

RUN_LENGTH = 32  # the length of the random sequence that is shown twice
_LISTS = 200
_LIST_LENGTH = 5
_FEWEST_NOUNS = 20
_BEFORE = "She wrote down a list of words:"
_BETWEEN = " After lunch she read the list again:"
_NOUNS = """
apple arm army baby bag ball bank basket beach bed bell bird boat bone book bottle box bread
bridge brother building bus cake camera captain car castle cat chair cheese church city clock
cloud coat coffee computer corner cow cup desk doctor dog door dress egg engine farm father field
finger fire fish flag floor flower forest garden gate glass gold grass hair hammer hat hill horse
hospital hotel house ice island key king kitchen knife lake lamp leaf letter library lion machine
map market milk mirror money moon mother mountain newspaper ocean office oil paper park pen piano
picture plane plant queen radio rain ring river road rock roof rope salt sand school sheep ship
shirt shoe snow soldier star station stone street sugar sun table teacher tower town train tree
valley village wall water wheel window wine wolf wood
"""


def repeated_rows(tokenizer: PreTrainedTokenizerBase, count: int) -> Ints:
    """Return `count` rows, each a start token and then a random sequence repeated twice.

    The sequence has `RUN_LENGTH` tokens, none of them special.
    """
    ordinary = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
    runs = ordinary[
        integers_below(Stream(0, "copy gain", width=RUN_LENGTH).rows(0, count), len(ordinary))
    ]
    return np.hstack([np.full((count, 1), start_id(tokenizer)), runs, runs])


def copy_losses(model: PreTrainedModel, rows: Ints) -> NDArray[np.float64]:
    """Return each row's mean loss on the first and on the second copy of its random sequence.

    The result has the shape [rows, 2]. The first token of each copy is left out.
    """
    scores = np.array(causal_scores(model, list(map(Query, rows.tolist()))))
    return -scores.reshape(len(rows), 2, RUN_LENGTH)[:, :, 1:].mean(2)


def copy_gain(model: PreTrainedModel, rows: Ints) -> float:
    """Return how far the mean loss falls from the first copy of a random sequence to the second."""
    first, second = copy_losses(model, rows).mean(0)
    return float(first - second)


def _continuations(tokenizer: PreTrainedTokenizerBase, texts: list[str]) -> list[list[int]]:
    """Return the ids that each text has when it follows a word.

    Tokenizing the text alone is not enough, because some tokenizers then put a space before it.
    """
    word, *joined = plain_ids(tokenizer, ["a", *(f"a{text}" for text in texts)])
    alone = plain_ids(tokenizer, texts)
    return [
        ids[len(word) :] if ids[: len(word)] == word and ids != word else alone_ids
        for ids, alone_ids in zip(joined, alone, strict=True)
    ]


class Retrieval(Scoring):
    """Scores a model on repeated random tokens and repeated lists of nouns.

    All models that share a tokenizer get the same inputs.
    """

    def __init__(
        self,
        name: str,
        tokenizer: PreTrainedTokenizerBase,
        count: int,
        positions: int | None = None,
    ) -> None:
        self.rows = repeated_rows(tokenizer, count)
        nouns = _NOUNS.split()
        pieces = _continuations(tokenizer, [f" {noun}" for noun in nouns])
        known = [ids for ids in pieces if tokenizer.unk_token_id not in ids]
        self.lists = []
        if len(known) >= _FEWEST_NOUNS:
            dice = Dice.seeded(0, "lists")
            self.lists = [dice.distinct(known, 2 * _LIST_LENGTH) for _ in range(count)]
        self.frame = plain_ids(tokenizer, [_BEFORE]) + _continuations(
            tokenizer, [_BETWEEN, ",", "."]
        )
        self.start = start_id(tokenizer)
        texts = (
            self._text(two_lists[:_LIST_LENGTH], second)[0]
            for two_lists in self.lists
            for second in (two_lists[:_LIST_LENGTH], two_lists[_LIST_LENGTH:])
        )
        lengths = np.array([self.rows.shape[1], *map(len, texts)])
        reason = "The tokenizer knows too few English nouns"
        if lengths.max() > (positions or lengths.max()):
            self.lists = []
            lengths = lengths[:1]
            reason = "The model's context is too short"
        super().__init__(tokenizer, {"name": name, "examples": {"test": count}}, {"test": lengths})
        self.measures["test"] = Measure(value_digest([RUN_LENGTH, count, _NOUNS]))
        if not self.lists:
            add_note(f"{reason}, so the test on repeated lists of nouns is skipped.")

    @classmethod
    def load(
        cls,
        data: None,
        settings: TransferConfig,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
    ) -> Self:
        task = cls(settings.data, tokenizer, settings.num_examples or _LISTS, adapter.max_positions)
        require(
            task.longest <= (adapter.max_positions or task.longest),
            f"The task 'retrieval' needs a context of {task.longest} tokens, but this model "
            f"accepts at most {adapter.max_positions}.",
        )
        return task

    def _text(self, *lists: list[list[int]]) -> tuple[list[int], list[list[int]]]:
        """Build a prompt with two comma-separated lists of nouns, each after an introduction.

        This returns the prompt's token ids and, for each list, the positions to score: those of all
        its nouns but the first.
        """
        *openings, comma, stop = self.frame
        ids = [self.start]
        positions = []
        for opening, nouns in zip(openings, lists, strict=True):
            ids += opening + nouns[0]
            noun_positions: list[int] = []
            for noun in nouns[1:]:
                noun_positions += range(len(ids + comma), len(ids + comma + noun))
                ids += comma + noun
            ids += stop
            positions.append(noun_positions)
        return ids, positions

    def examples(self, split: str, count: int) -> list[list[int]]:
        return self.rows[:count].tolist()

    def records(self, model: PreTrainedModel, split: str) -> list[Record]:
        records = [{"first": a, "second": b} for a, b in copy_losses(model, self.rows).tolist()]
        # As a control, the same second list follows a first list of other nouns.
        texts = [
            self._text(first, two_lists[:_LIST_LENGTH])
            for two_lists in self.lists
            for first in (two_lists[:_LIST_LENGTH], two_lists[_LIST_LENGTH:])
        ]
        scores = causal_scores(model, [Query(ids) for ids, _ in texts]) if texts else []
        losses = [
            [-float(row[np.array(noun_positions) - 1].sum()) for noun_positions in positions]
            for row, (_, positions) in zip(scores, texts, strict=True)
        ]
        for record, same, other in zip(records, losses[::2], losses[1::2], strict=False):
            record |= {"list": same[0], "repeated_list": same[1], "new_list": other[1]}
        return records

    def metrics(self, split: str, records: list[Record]) -> Json:
        means = {name: float(np.mean([record[name] for record in records])) for name in records[0]}
        metrics = {"copy_gain": means["first"] - means["second"]}
        if self.lists:
            metrics["repeat_loss"] = means["repeated_list"] / means["list"]
            metrics["control_loss"] = means["new_list"] / means["list"]
        return metrics
