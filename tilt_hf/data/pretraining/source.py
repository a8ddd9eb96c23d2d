"""What pretraining asks of any source."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.overlap import NO_FINGERPRINTS
from tilt_hf.storage import Json
from tilt_hf.synthetic.language import Sentences
from tilt_hf.tokens import Ragged


class PretrainingSource(ABC):
    """An endless stream of training sentences, addressed by position, and a validation set."""

    words: list[str]
    holds_token_ids = False  # whether its ids are a tokenizer's, and stand for no words
    longest: int  # no sentence has more words
    validation: Sentences
    identity: Json
    statistics: Json  # of a natural corpus: what was kept and what was not
    notes: list[str]
    file_digests: list[str]  # of the files that were read, so that no transfer is tested on them
    text_digests: Sequence[str] = ()  # of their text, for the same purpose
    fingerprints = NO_FINGERPRINTS  # of the real text that it trains on
    seen_rate: float | None = None  # the share of the validation text that is among that
    language_code: str | None = None  # whose rules cut a corpus into words
    comparison_group: (
        str  # the same for sources whose sentences are these in other orders, or another draw
    )
    log_probabilities: NDArray[np.float64] | None = None  # of `validation`, where they are known
    is_exact = True  # or else those are lower bounds

    @property
    def optimum(self) -> Json:
        """The best causal loss on `validation`, or a bound on it, under its name as a metric."""
        if self.log_probabilities is None:
            return {}
        targets = len(self.validation.ids.values) + len(self.validation)
        name = "optimal_loss" if self.is_exact else "optimal_loss_bound"
        return {name: float(-self.log_probabilities.sum() / targets)}

    @abstractmethod
    def training(self, start: int, stop: int) -> Ragged:
        """Sentences `start` to `stop` of the stream."""

    def labels(self, start: int, stop: int) -> Ragged | None:
        """Of the same sentences, if the source chooses its targets."""
        return None
