"""What every artificial language is: settings, a vocabulary, and sentences by address."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilt_hf.errors import TiltError, checked_number, require, unknown_name
from tilt_hf.seeding import Categorical, Dice, Draws, Stream
from tilt_hf.storage import Json
from tilt_hf.synthetic import data_version
from tilt_hf.synthetic.lengths import MAX_LENGTH, Lengths, format_histogram, histogram
from tilt_hf.tokens import FIRST_WORD_ID, IGNORE, SPECIAL_TOKENS, SPLITS, Ints, Ragged

MAX_VOCABULARY = 10_000_000
_BLOCK_TOKENS = 2**19  # generated at once: enough to vectorise well, and still in the cache
_DICE_DRAWS = 256  # read at once for each sentence that is made with dice
_OPTIONAL = ("max_depth", "successors", "pack_length")  # recorded only where they are given

Sentence = Sequence[str] | tuple[Sequence[str], Sequence[int]]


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
    max_depth: int | None = None
    successors: int | None = None
    pack_length: int | None = None
    switches: str | None = None  # of a grammar, as in "010110"
    encoding: str | None = None  # of a grammar's file
    options: Mapping[str, Any] = field(default_factory=dict)  # those that a user's class declares

    def __post_init__(self) -> None:
        checked_number("vocab_size", self.vocab_size, int, 1, MAX_VOCABULARY)
        checked_number("zipf_exponent", self.zipf_exponent, float, 0, 20)
        checked_number("open_probability", self.open_probability, float, 0, 1)
        checked_number("seed", self.seed, int, 0, 2**63 - 1)
        for name in ("min_length", "max_length", *_OPTIONAL):
            if getattr(self, name) is not None:
                checked_number(name, getattr(self, name), int, 1, MAX_LENGTH)
        require(histogram(self.lengths), "lengths has no length with a count above zero.")

    @cached_property
    def length_counts(self) -> dict[int, int]:
        counts = histogram(self.lengths)
        low, high = self.min_length or 1, self.max_length or MAX_LENGTH
        kept = {length: count for length, count in counts.items() if low <= length <= high}
        require(
            kept,
            f"No length lies between min_length {low} and max_length {high}: the histogram runs "
            f"from {min(counts)} to {max(counts)}. Widen them, or set lengths, as in '2-5'.",
        )
        return kept

    def canonical(self) -> Json:
        """Plain values, in the one spelling that names these settings in caches and run folders."""
        return (
            {
                "vocab_size": int(self.vocab_size),
                "lengths": format_histogram(self.length_counts),
                "zipf_exponent": float(self.zipf_exponent),
                "open_probability": float(self.open_probability),
                "seed": int(self.seed),
            }
            | {name: int(getattr(self, name)) for name in _OPTIONAL if getattr(self, name)}
            | ({"options": dict(self.options)} if self.options else {})
        )


@dataclass(frozen=True)
class Sentences:
    """Token ids, without start and end tokens, and the position of each token's partner or -1.

    `labels` is what to predict in each token's place, or `IGNORE`. Without it, every token and the
    end token are targets.
    """

    ids: Ragged
    partner: Ints
    labels: Ints | None = None

    @classmethod
    def of(
        cls, words: Ints, offsets: NDArray[np.int64], partner: Ints | None = None
    ) -> "Sentences":
        """From indices into `Language.words`."""
        ids = Ragged((words + FIRST_WORD_ID).astype(np.int32, copy=False), offsets)
        return cls(ids, np.full(len(words), -1, np.int32) if partner is None else partner)

    @classmethod
    def concatenate(cls, parts: Sequence["Sentences"]) -> "Sentences":
        ids = Ragged.concatenate([part.ids for part in parts])
        partner = np.concatenate([part.partner for part in parts])
        if all(part.labels is None for part in parts):
            return cls(ids, partner)
        return cls(ids, partner, np.concatenate([part.targets.values for part in parts]))

    def renumbered(self, ids: Ints) -> "Sentences":
        """`ids` has the new id of each of the language's words."""
        table = np.concatenate([np.arange(FIRST_WORD_ID), ids]).astype(np.int32)
        labels = self.labels
        if labels is not None:
            labels = np.where(labels == IGNORE, IGNORE, table[labels.clip(0)])
        return Sentences(Ragged(table[self.ids.values], self.ids.offsets), self.partner, labels)

    @property
    def targets(self) -> Ragged:
        return self.ids if self.labels is None else Ragged(self.labels, self.ids.offsets)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def partners(self) -> Ragged:
        return Ragged(self.partner, self.ids.offsets)

    def take(self, rows: Ints) -> "Sentences":
        labels = None if self.labels is None else self.targets.take(rows).values
        return Sentences(self.ids.take(rows), self.partners.take(rows).values, labels)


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

    def dice(self) -> Iterator[Dice]:
        """An endless supply of draws for each sentence."""

        def supply(index: int, first: list[int]) -> Iterator[int]:
            yield from first
            alone = Span(self.seed, self.split, index, index + 1)
            for block in count(1):
                yield from alone.draws(f"dice {block}", _DICE_DRAWS)[0].tolist()

        for index, first in enumerate(self.draws("dice", _DICE_DRAWS), self.start):
            yield Dice(supply(index, first.tolist()))


class Language:
    """A made-up language. To add your own, give a subclass `words` and `sentence`.

    Sentence i of a split must be a pure function of the language, its settings, the split and i,
    which `check_contract` tests. A built-in language overrides `generate` instead, for speed.

    Attributes:
        words: The vocabulary, without special tokens. It may be a property that reads `settings`.
        settings: `vocab_size`, `seed` and the other settings of docs/languages.md.
        options: Settings of your own, with their defaults. Flags, studies and sweeps take them, and
            an instance has the chosen values here.
    """

    words: list[str]
    name = ""  # of its dataset config
    description = ""
    address = ""  # what `--source` takes, with no local folder in it
    sha256: str | None = None  # of the user's code or grammar, if it has any
    helpers_sha256: str | None = None  # of the modules that such code imports
    options: Mapping[str, Any] = {}
    has_labels = False  # whether it chooses its targets
    uses = frozenset({"zipf_exponent", "open_probability", "max_depth", "successors"})

    def __init__(self, settings: LanguageSettings) -> None:
        self.settings = settings
        self.options = settings.options or self.options

    def sentence(self, dice: Dice) -> Sentence:
        """A list of words, or that and the position of each word's partner, with -1 for none."""
        require(self.has_trees, f"{type(self).__name__} needs a method sentence(self, dice).")
        return list(self.tree(dice)[0])

    def tree(self, dice: Dice) -> tuple[Sequence[Any], ...]:
        """Instead of `sentence`: the words, their heads, and perhaps their relations.

        Heads count from 1, and 0 is the root.
        """
        raise TiltError(
            f"{self.address} has no dependency trees: it needs a method tree(self, dice)."
        )

    @property
    def has_trees(self) -> bool:
        return type(self).tree is not Language.tree

    def length(self, dice: Dice) -> int:
        """A length from the histogram of the settings."""
        counts = self.settings.length_counts
        return dice.weighted(list(counts), list(counts.values()))

    @property
    def longest(self) -> int:
        """No sentence has more words."""
        return max(self.settings.length_counts) + 2  # a bracketed language may round up by one pair

    @property
    def chance_level(self) -> float | None:
        """The accuracy of always giving the most frequent answer, or None if that is unknown.

        It is exact, counts scored positions only, and holds for the lengths in `settings`.
        """
        return None

    def identity(self) -> Json:
        """All but its name that decides the sentences."""
        return self.settings.canonical() | ({"sha256": self.sha256} if self.sha256 else {})

    def full_identity(self) -> Json:
        """That, and the code behind it: the user's helpers, and the version of our own."""
        helpers = {"helpers_sha256": self.helpers_sha256} if self.helpers_sha256 else {}
        return self.identity() | helpers | data_version()

    def generate(self, span: Span) -> Sentences:
        """The sentences of `span`, made from its draws and no other randomness."""
        made = [self._encoded(self.sentence(dice)) for dice in span.dice()]
        ids, partners = map(Ragged.from_rows, zip(*made, strict=True))
        return Sentences(ids, partners.values)

    def _encoded(self, made: Sentence) -> tuple[list[int], Sequence[int]]:
        who = f"{type(self).__name__}.sentence"
        require(isinstance(made, list | tuple), f"{who} must give a list of words, not {made!r}.")
        words: Any = made
        partner: Any = [-1] * len(made)
        if isinstance(made, tuple) and len(made) == 2 and not isinstance(made[0], str):
            words, partner = made
        if not 1 <= len(words) <= self.longest:
            raise TiltError(
                f"{who} gave {len(words):,} words, but a sentence has 1 to {self.longest:,}. Draw "
                "a length with self.length(dice), or set `longest` on the class."
            )
        require(len(partner) == len(words), f"{who} must give one partner for each word.")
        try:
            return [self._ids[word] for word in words], partner
        except (KeyError, TypeError) as error:
            raise TiltError(f"{who} gave a word that is not in its `words`: {error}.") from None

    @cached_property
    def _ids(self) -> dict[str, int]:
        who = f"{type(self).__name__}.words"
        require(getattr(self, "words", None), f"{who} must be a list of one or more words.")
        ids = {word: index for index, word in enumerate(self.words, FIRST_WORD_ID)}
        require(len(ids) == len(self.words), f"{who} has a word twice.")
        for word in ids:
            require(is_word(word), f"{who} has {word!r}, but {WORD_RULE}.")
        return ids

    def accepts(self, words: Sequence[str]) -> bool | None:
        """Whether this is a sentence, of whatever length and depth. None if it cannot tell."""
        return None

    def mistakes(
        self, words: list[str], partner: Sequence[int], dice: Dice
    ) -> dict[str, list[str]]:
        """Ways to spoil a sentence, by name. One that `accepts` still takes is drawn again."""
        if len(words) < 2:
            return {}
        first = dice.between(0, len(words) - 2)
        return {
            "swapped neighbours": swap_words(words, first, first + 1),
            "swapped words": swap_words(words, *dice.distinct(range(len(words)), 2)),
        }

    def log_probability_lower_bound(self, span: Span) -> NDArray[np.float64] | None:
        """A lower bound for each of these sentences, where `log_probability` is unknown."""
        return None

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
        block = math.ceil(_BLOCK_TOKENS / self.longest)
        spans = (
            Span(self.settings.seed, split, first, min(first + block, stop))
            for first in range(start, stop, block)
        )
        return Sentences.concatenate(list(map(self.generate, spans)))

    def rows(self, split: str, start: int, stop: int) -> list[Json]:
        """The same sentences as dataset rows."""
        sentences, words = self.sentences(split, start, stop), self.words
        columns = (sentences.ids, sentences.partners, sentences.targets)
        return [
            {
                "text": " ".join(words[token - FIRST_WORD_ID] for token in ids),
                "input_ids": ids,
                "partner": partner,
            }
            | ({"labels": labels} if self.has_labels else {})
            for ids, partner, labels in zip(*(part.tolist() for part in columns), strict=True)
        ]

    def as_line(self, row: Json) -> str:
        """Return one of `rows` as the line that `tilt-hf sample` prints."""
        return str(row["text"])

    def optimal_loss(self, sentences: Sentences) -> float | None:
        """The generator's own causal loss on `sentences`, in nats a target, end tokens counted."""
        log_probability = self.log_probability(sentences)
        if log_probability is None:
            return None
        return float(-log_probability.sum() / (len(sentences.ids.values) + len(sentences)))


def swap_words(words: list[str], one: int, other: int) -> list[str]:
    changed = list(words)
    changed[one], changed[other] = words[other], words[one]
    return changed


WORD_RULE = "a word is text without spaces, and not a special token"


def is_word(word: object) -> bool:
    return isinstance(word, str) and word.split() == [word] and word not in SPECIAL_TOKENS


def config_name(text: str) -> str:
    """`MyLanguage` or `my language` as `my_language`: safe in a path, a URL and a card."""
    words = re.findall("[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])", text)
    return "_".join(words).lower() or "language"
