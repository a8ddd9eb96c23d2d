"""A source under an objective: the batch of each step, and the validation batches."""

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.batches import Batch, Masking, by_length, causal_batch
from tilt_hf.data.pretraining.sources import Source
from tilt_hf.seeding import Stream
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.tokens import FIRST_WORD_ID, Ragged


class PretrainingData:
    """A batch is a pure function of the source, the settings and the step."""

    is_word_level = True

    def __init__(self, source: Source, settings: PretrainSettings) -> None:
        self.source = source
        self.batch_size = settings.batch_size
        self.seed = settings.data_seed
        self.vocab_size = FIRST_WORD_ID + len(source.words)
        self.longest = source.longest
        self.rates = (
            settings.mlm_probability,
            settings.mask_replace_prob,
            settings.random_replace_prob,
        )
        words = np.arange(FIRST_WORD_ID, self.vocab_size)
        self.masking = Masking(words, *self.rates) if settings.objective == "mlm" else None

    def batch(self, step: int) -> Batch:
        """The whole batch of update `step`, counted from 0."""
        start = step * self.batch_size
        return self._collate(self.source.training(start, start + self.batch_size), "train", start)

    def validation(self) -> list[tuple[NDArray[np.int64], Batch]]:
        """Batches of similar length, each with the indices of its sentences."""
        whole = self._collate(self.source.validation.ids, "validation", 0)
        lengths = whole["attention_mask"].sum(1).numpy() - 2
        return [
            (rows, {name: table[rows, : lengths[rows].max() + 2] for name, table in whole.items()})
            for rows in by_length(
                lengths, 8192 if self.is_word_level else 2048
            )  # others hold all logits
        ]

    def _collate(self, sentences: Ragged, split: str, start: int) -> Batch:
        if self.masking is None:
            return causal_batch(sentences)
        stream = Stream(self.seed, split, "masking", width=2 * self.longest)
        return self.masking.batch(sentences, stream.rows(start, start + len(sentences)))
