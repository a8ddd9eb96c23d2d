"""Sentences of ids to the padded tensors that a model takes."""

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
    """Each row between `start` and `end`, padded on the right to [sentences, longest + 2]."""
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
            return next(found for found in ids if found is not None)

        return cls(first("cls", "bos", "eos"), first("sep", "eos"), first("pad", "eos"))


_OURS = SpecialIds()


def input_batch(sentences: Ragged, special_ids: SpecialIds = _OURS) -> Batch:
    """`input_ids` and `attention_mask` of whole sentences, between their start and end tokens."""
    input_ids = add_special_tokens(
        sentences, special_ids.start, special_ids.end, special_ids.padding
    )
    mask = torch.arange(input_ids.shape[1]) < torch.from_numpy(sentences.lengths + 2)[:, None]
    return {"input_ids": input_ids, "attention_mask": mask.long()}


def causal_batch(sentences: Ragged, special_ids: SpecialIds = _OURS) -> Batch:
    """Every word and the end token is a target."""
    return input_batch(sentences, special_ids) | {
        "labels": add_special_tokens(sentences, IGNORE, special_ids.end, IGNORE)
    }


@dataclass(frozen=True)
class Masking:
    """Picks `probability` of the words. Of those, some are masked, some random, the rest kept."""

    word_ids: Ints  # from which a random word is drawn
    probability: float
    masked: float
    random: float
    mask_id: int = MASK_ID
    special_ids: SpecialIds = _OURS

    def batch(self, sentences: Ragged, draws: Draws) -> Batch:
        """`draws` is [sentences, at least twice the longest]: two draws for each position."""
        rows = sentences.rows
        columns = 2 * sentences.positions
        fate, replacement = draws[rows, columns], draws[rows, columns + 1]

        inputs = sentences.values.copy()
        changed = bernoulli(fate, self.probability * (self.masked + self.random))
        random_words = self.word_ids[integers_below(replacement, len(self.word_ids))]
        inputs[changed] = random_words[changed]
        inputs[bernoulli(fate, self.probability * self.masked)] = self.mask_id
        labels = np.where(bernoulli(fate, self.probability), sentences.values, IGNORE)
        return input_batch(Ragged(inputs, sentences.offsets), self.special_ids) | {
            "labels": add_special_tokens(Ragged(labels, sentences.offsets), IGNORE, IGNORE, IGNORE)
        }


def batches_by_length(lengths: Ints, budget: int = 8192) -> list[NDArray[np.int64]]:
    """Every index once, in batches of similar length that pad to about `budget` tokens."""
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        size = max(1, budget // (int(lengths[order[start]]) + 2))
        batches.append(order[start : start + size])
        start += size
    return batches


def labelled_batch(sentences: Ragged, labels: Ragged, special_ids: SpecialIds = _OURS) -> Batch:
    """Only `labels` are targets, and the end token is not."""
    targets = add_special_tokens(labels, IGNORE, IGNORE, IGNORE)
    return input_batch(sentences, special_ids) | {"labels": targets}
