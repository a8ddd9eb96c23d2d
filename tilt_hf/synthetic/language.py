"""What every artificial language is: settings, a vocabulary, and sentences by address."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilt_hf.errors import require, unknown_name
from tilt_hf.seeding import Categorical, Draws, Stream
from tilt_hf.synthetic.lengths import MAX_LENGTH, Lengths, histogram, spelled
from tilt_hf.tokens import FIRST_WORD_ID, SPLITS, Ints, Ragged

MAX_VOCABULARY = 10_000_000
_BLOCK_TOKENS = 2**19  # generated at once: enough to vectorise well, and still in the cache


@dataclass(frozen=True)
class LanguageSettings:
    """The defaults are the paper's. `min_length` and `max_length` cut the histogram `lengths`."""

    vocab_size: int = 32_000
    lengths: Lengths = "wikipedia"
    min_length: int | None = None
    max_length: int | None = None
    zipf_exponent: float = 1.0
    open_probability: float = 0.4
    seed: int = 0

    def __post_init__(self) -> None:
        _within("vocab_size", self.vocab_size, Integral, 1, MAX_VOCABULARY)
        _within("zipf_exponent", self.zipf_exponent, Real, 0, 20)
        _within("open_probability", self.open_probability, Real, 0, 1)
        _within("seed", self.seed, Integral, 0, 2**63 - 1)
        for name in ("min_length", "max_length"):
            if getattr(self, name) is not None:
                _within(name, getattr(self, name), Integral, 1, MAX_LENGTH)
        require(self.length_counts, "lengths has no length with a count above zero.")

    @cached_property
    def length_counts(self) -> dict[int, int]:
        counts = histogram(self.lengths)
        if not counts:
            return counts
        low, high = self.min_length or 1, self.max_length or MAX_LENGTH
        kept = {length: count for length, count in counts.items() if low <= length <= high}
        require(
            kept,
            f"No length lies between min_length {low} and max_length {high}: the histogram runs "
            f"from {min(counts)} to {max(counts)}. Widen them, or set lengths, as in '2-5'.",
        )
        return kept

    def canonical(self) -> dict[str, Any]:
        """Plain values, in the one spelling that names these settings in caches and run folders."""
        return {
            "vocab_size": int(self.vocab_size),
            "lengths": spelled(self.length_counts),
            "zipf_exponent": float(self.zipf_exponent),
            "open_probability": float(self.open_probability),
            "seed": int(self.seed),
        }


def _within(name: str, value: Any, kind: type, low: float, high: float) -> None:
    noun = "a whole number" if kind is Integral else "a number"
    is_number = isinstance(value, kind) and not isinstance(value, bool)
    require(
        is_number and low <= value <= high,
        f"{name} must be {noun} from {low:,} to {high:,}, not {value!r}.",
    )


@dataclass(frozen=True)
class Sentences:
    """Token ids, without start and end marks, and the position of each token's partner or -1."""

    ids: Ragged
    partner: Ints

    @classmethod
    def of(
        cls, words: Ints, offsets: NDArray[np.int64], partner: Ints | None = None
    ) -> "Sentences":
        """From indices into `Language.words`."""
        ids = Ragged((words + FIRST_WORD_ID).astype(np.int32, copy=False), offsets)
        return cls(ids, np.full(len(words), -1, np.int32) if partner is None else partner)

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Span:
    """A run of sentences in one split: the address from which all their randomness is read."""

    seed: int
    split: str
    start: int
    stop: int

    def draws(self, purpose: str, width: int) -> Draws:
        """`width` draws for each sentence, as [sentences, width]. Purposes are independent."""
        return Stream(self.seed, self.split, purpose, width=width).rows(self.start, self.stop)


class Language(ABC):
    """Sentence i of a split is a pure function of the language, its settings, the split and i."""

    name: str
    description: str

    def __init__(self, settings: LanguageSettings) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def words(self) -> list[str]:
        """The vocabulary, without special tokens."""

    @abstractmethod
    def generate(self, span: Span) -> Sentences:
        """The sentences of `span`, made from `span.draws` and no other randomness."""

    def log_probability(self, sentences: Sentences) -> NDArray[np.float64] | None:
        """Each sentence's exact log-probability, its end included, or None if that is unknown."""
        return None

    @cached_property
    def lengths(self) -> Categorical:
        """The distribution of sentence lengths."""
        weights = np.zeros(max(self.settings.length_counts) + 1)
        weights[list(self.settings.length_counts)] = list(self.settings.length_counts.values())
        return Categorical(weights)

    def sentences(self, split: str, start: int, stop: int) -> Sentences:
        if split not in SPLITS:
            raise unknown_name("split", split, SPLITS)
        require(0 <= start < stop, f"There are no sentences from {start} to {stop}.")
        block = math.ceil(_BLOCK_TOKENS / max(self.settings.length_counts))
        parts = [
            self.generate(Span(self.settings.seed, split, first, min(first + block, stop)))
            for first in range(start, stop, block)
        ]
        ids = Ragged.concatenate([part.ids for part in parts])
        return Sentences(ids, np.concatenate([part.partner for part in parts]))

    def rows(self, split: str, start: int, stop: int) -> list[dict[str, Any]]:
        """The same sentences as dataset rows."""
        sentences, words = self.sentences(split, start, stop), self.words
        partners = Ragged(sentences.partner, sentences.ids.offsets)
        return [
            {
                "text": " ".join(words[token - FIRST_WORD_ID] for token in ids),
                "input_ids": ids,
                "partner": partner,
            }
            for ids, partner in zip(sentences.ids.tolist(), partners.tolist(), strict=True)
        ]

    def optimal_loss(self, sentences: Sentences) -> float | None:
        """The generator's own causal loss on `sentences`, in nats a target, end marks counted."""
        log_probability = self.log_probability(sentences)
        if log_probability is None:
            return None
        return float(-log_probability.sum() / (len(sentences.ids.values) + len(sentences)))
