"""This module turns sentences of token ids into the padded tensors that a model takes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray

from tilt_hf.seeding import Draws, bernoulli, integers_below
from tilt_hf.tokens import BOS_ID, EOS_ID, IGNORE, MASK_ID, PAD_ID, Ints, Ragged

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Batch = dict[str, torch.Tensor]


def add_special_tokens(sentences: Ragged, start: int, end: int, padding: int) -> torch.Tensor:
    """Put `start` and `end` around each sentence, and pad the rows on the right.

    Returns:
        A tensor of shape [sentences, longest sentence + 2].
    """
    lengths = sentences.lengths
    table = np.full((len(lengths), lengths.max() + 2), padding, np.int64)
    table[:, 1:][np.arange(table.shape[1] - 1) < lengths[:, None]] = sentences.values
    table[:, 0] = start
    table[np.arange(len(lengths)), lengths + 1] = end
    return torch.from_numpy(table)


@dataclass(frozen=True)
class SpecialIds:
    """The ids that start, end and pad a sentence."""

    start: int = BOS_ID
    end: int = EOS_ID
    padding: int = PAD_ID

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "SpecialIds":
        def first(*names: str) -> int:
            ids = (getattr(tokenizer, f"{name}_token_id") for name in names)
            return next(token_id for token_id in ids if token_id is not None)

        return cls(first("cls", "bos", "eos"), first("sep", "eos"), first("pad", "eos"))


_DEFAULT_IDS = SpecialIds()


def input_batch(sentences: Ragged, special_ids: SpecialIds = _DEFAULT_IDS) -> Batch:
    """Return `input_ids` and `attention_mask` for sentences, with start and end tokens added."""
    input_ids = add_special_tokens(
        sentences, special_ids.start, special_ids.end, special_ids.padding
    )
    mask = torch.arange(input_ids.shape[1]) < torch.from_numpy(sentences.lengths + 2)[:, None]
    return {"input_ids": input_ids, "attention_mask": mask.long()}


def causal_batch(sentences: Ragged, special_ids: SpecialIds = _DEFAULT_IDS) -> Batch:
    """Return a batch for a causal model, in which every word and the end token is a target."""
    return input_batch(sentences, special_ids) | {
        "labels": add_special_tokens(sentences, IGNORE, special_ids.end, IGNORE)
    }


@dataclass(frozen=True)
class Masking:
    """The rule that picks and corrupts target words for masked language modelling.

    Attributes:
        word_ids: The ids from which a random replacement is drawn.
        probability: The probability that a word is picked as a target.
        masked: The share of the picked words that become the mask token.
        random: The share of the picked words that become a random word. The others stay unchanged.
    """

    word_ids: Ints
    probability: float
    masked: float
    random: float
    mask_id: int = MASK_ID
    special_ids: SpecialIds = _DEFAULT_IDS

    def batch(self, sentences: Ragged, draws: Draws) -> Batch:
        """Return a batch of `sentences` for masked language modelling.

        `draws` holds two random numbers for each position. The first decides whether the word is a
        target and how it is corrupted, and the second picks a random replacement. Its shape is
        [sentences, at least twice the longest sentence].
        """
        rows = sentences.rows
        columns = 2 * sentences.positions
        action_draws = draws[rows, columns]
        word_draws = draws[rows, columns + 1]

        inputs = sentences.values.copy()
        changed = bernoulli(action_draws, self.probability * (self.masked + self.random))
        random_words = self.word_ids[integers_below(word_draws, len(self.word_ids))]
        inputs[changed] = random_words[changed]
        inputs[bernoulli(action_draws, self.probability * self.masked)] = self.mask_id
        labels = np.where(bernoulli(action_draws, self.probability), sentences.values, IGNORE)
        return input_batch(Ragged(inputs, sentences.offsets), self.special_ids) | {
            "labels": add_special_tokens(Ragged(labels, sentences.offsets), IGNORE, IGNORE, IGNORE)
        }


def batches_by_length(lengths: Ints, budget: int = 8192) -> list[NDArray[np.int64]]:
    """Group the indices of examples into batches of similar length and about `budget` tokens."""
    order = np.argsort(-lengths, kind="stable")
    batches = []
    start = 0
    while start < len(order):
        size = max(1, budget // (int(lengths[order[start]]) + 2))
        batches.append(order[start : start + size])
        start += size
    return batches


def labelled_batch(
    sentences: Ragged, labels: Ragged, special_ids: SpecialIds = _DEFAULT_IDS
) -> Batch:
    """Return a batch whose targets are the given `labels`. The end token is not a target."""
    targets = add_special_tokens(labels, IGNORE, IGNORE, IGNORE)
    return input_batch(sentences, special_ids) | {"labels": targets}
