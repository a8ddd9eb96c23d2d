"""What an encoder is pretrained on."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.synthetic.language import Language, Sentences
from tilt_hf.synthetic.registry import get_language
from tilt_hf.tokens import Ragged


class Source(ABC):
    """An endless stream of training sentences, addressed by position, and a validation set."""

    words: list[str]
    longest: int  # no sentence has more words
    validation: Sentences
    identity: dict[str, Any]
    optimal_loss: float | None = None  # the best causal loss on `validation`, where it is known

    @abstractmethod
    def training(self, start: int, stop: int) -> Ragged:
        """Sentences `start` to `stop` of the stream."""


class LanguageSource(Source):
    """An artificial language, generated as it is needed, a few batches ahead."""

    _AHEAD = 4096

    def __init__(self, language: Language, validation_sentences: int) -> None:
        self.language = language
        self.words = language.words
        self.longest = max(language.settings.length_counts) + 2  # a coin may add a pair
        self.validation = language.sentences("validation", 0, validation_sentences)
        self.optimal_loss = language.optimal_loss(self.validation)
        self.identity = {"kind": "language", "name": language.name} | language.settings.canonical()
        self._start, self._ready = 0, Ragged.from_rows([])

    def training(self, start: int, stop: int) -> Ragged:
        if not self._start <= start <= stop <= self._start + len(self._ready):
            self._start = start
            self._ready = self.language.sentences("train", start, stop + self._AHEAD).ids
        return self._ready.take(np.arange(start, stop) - self._start)


def open_source(settings: PretrainSettings) -> Source:
    language = get_language(
        settings.source,
        vocab_size=settings.vocab_size,
        lengths=settings.lengths,
        min_length=settings.min_length,
        max_length=settings.max_length,
        zipf_exponent=settings.zipf_exponent,
        open_probability=settings.open_probability,
        seed=settings.data_seed,
    )
    return LanguageSource(language, settings.validation_sentences)
