"""Defines the interface that every source of pretraining data implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.overlap import NO_FINGERPRINTS
from tilt_hf.storage import Json
from tilt_hf.synthetic.language import Sentences
from tilt_hf.tokens import Ragged


class PretrainingSource(ABC):
    """The data that a model is pretrained on: endless training sentences and a validation set.

    Training sentences are read by their position in the stream, so a run can resume at any step.

    Attributes:
        words: The vocabulary, without special tokens.
        holds_token_ids: Whether the ids are those of a tokenizer, and not indices of words.
        longest: The maximum number of words in a sentence.
        validation: The validation sentences.
        identity: The settings and digests that determine the sentences.
        statistics: For a corpus of real text, how many sentences were kept and dropped.
        notes: Messages that tell the user how the source was read.
        file_digests: The digests of the training files. They are recorded so that a transfer is
            never tested on the same files.
        text_digests: The digests of the text in those files, recorded for the same reason.
        fingerprints: Hashes of the real training text, for detecting overlap with other text.
        seen_rate: The share of the validation text that also occurs in the training text.
        language_code: The natural language whose rules were used to split a corpus into words.
        comparison_group: A string that is equal for sources whose losses are comparable, because
            they differ only in word order or in their seed.
        log_probabilities: The true log-probability of each validation sentence, if it is known.
        is_exact: Whether `log_probabilities` holds exact values rather than lower bounds.
    """

    words: list[str]
    holds_token_ids = False
    longest: int
    validation: Sentences
    identity: Json
    statistics: Json
    notes: list[str]
    file_digests: list[str]
    text_digests: Sequence[str] = ()
    fingerprints = NO_FINGERPRINTS
    seen_rate: float | None = None
    language_code: str | None = None
    comparison_group: str
    log_probabilities: NDArray[np.float64] | None = None
    is_exact = True

    @property
    def optimum(self) -> Json:
        """The validation loss of an ideal causal model, which knows the data's true probabilities.

        The result is a dict whose key is `optimal_loss`, or `optimal_loss_bound` if only an upper
        bound is known. It is empty if neither is known.
        """
        if self.log_probabilities is None:
            return {}
        targets = len(self.validation.ids.values) + len(self.validation)
        name = "optimal_loss" if self.is_exact else "optimal_loss_bound"
        return {name: float(-self.log_probabilities.sum() / targets)}

    @abstractmethod
    def training(self, start: int, stop: int) -> Ragged:
        """Return the training sentences at the positions from `start` up to `stop`."""

    def labels(self, start: int, stop: int) -> Ragged | None:
        """Return the labels of the training sentences from `start` up to `stop`.

        The result is None if the source has no labels of its own, so that every token is predicted.
        """
        return None
