"""Defines the base class of artificial languages, their settings and batches of sentences."""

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
# This many tokens are generated at once: enough to vectorise well, but few enough for the CPU's
# cache.
_BLOCK_TOKENS = 2**19
# This many random integers are read at once for each sentence's `Dice`.
_DICE_DRAWS = 256
# These settings enter a language's identity only when they are set.
_OPTIONAL = ("max_depth", "successors", "pack_length")

Sentence = Sequence[str] | tuple[Sequence[str], Sequence[int]]


@dataclass(frozen=True)
class LanguageSettings:
    """The settings of all artificial languages, with the defaults of Ri and Tsuruoka (2022).

    `lengths` is the histogram of sentence lengths, and `min_length` and `max_length` cut off its
    ends. docs/languages.md describes every setting.
    """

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
    # This says which word-order switches of a grammar are on, as in "010110".
    switches: str | None = None
    # This is the text encoding of a grammar's file.
    encoding: str | None = None
    # These are the values of the additional settings that the language's class declares.
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        checked_number("vocab_size", self.vocab_size, int, 1, MAX_VOCABULARY)
        checked_number("zipf_exponent", self.zipf_exponent, float, 0, 20)
        checked_number("open_probability", self.open_probability, float, 0, 1)
        checked_number("seed", self.seed, int, 0, 2**63 - 1)
        for name in ("min_length", "max_length", *_OPTIONAL):
            if getattr(self, name) is not None:
                checked_number(name, getattr(self, name), int, 1, MAX_LENGTH)
        require(
            histogram(self.lengths),
            "The setting lengths gives every sentence length a count of 0. Give at least one "
            "length a positive count.",
        )

    @cached_property
    def length_counts(self) -> dict[int, int]:
        """The histogram of sentence lengths, restricted to `min_length` and `max_length`."""
        counts = histogram(self.lengths)
        low = self.min_length or 1
        high = self.max_length or MAX_LENGTH
        counts_in_range = {
            length: count for length, count in counts.items() if low <= length <= high
        }
        require(
            counts_in_range,
            f"No sentence length lies between min_length {low} and max_length {high}, because the "
            f"setting lengths covers only {min(counts)} to {max(counts)}. Change those limits, or "
            "set lengths to a range between them, written as in '2-5'.",
        )
        return counts_in_range

    def canonical(self) -> Json:
        """Return the settings as JSON values, in the form that caches and run folders record."""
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
    """A batch of sentences, as token ids without start and end tokens.

    Attributes:
        ids: The token ids of each sentence.
        partner: For each token, the position in its sentence of the token that it is paired with,
            such as the matching bracket, or -1 if there is none.
        labels: For each token, the id that a model must predict at that position, or `IGNORE`. If
            this is None, a model must predict every token and the end token.
    """

    ids: Ragged
    partner: Ints
    labels: Ints | None = None

    @classmethod
    def of(
        cls, words: Ints, offsets: NDArray[np.int64], partner: Ints | None = None
    ) -> "Sentences":
        """Build a batch from indices into `Language.words`, by converting them to token ids."""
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
        """Return these sentences in another vocabulary, in which word i has the id `ids[i]`."""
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
    """A range of sentence indices in one split, which provides those sentences' random numbers."""

    seed: int
    split: str
    start: int
    stop: int

    def draws(self, purpose: str, width: int) -> Draws:
        """Return `width` random 32-bit integers for each sentence, as [sentences, width].

        Different values of `purpose` give independent numbers.
        """
        return Stream(self.seed, self.split, purpose, width=width).rows(self.start, self.stop)

    def dice(self) -> Iterator[Dice]:
        """Yield a separate random generator for each sentence of the range."""

        def supply(index: int, first: list[int]) -> Iterator[int]:
            yield from first
            alone = Span(self.seed, self.split, index, index + 1)
            for block in count(1):
                yield from alone.draws(f"dice {block}", _DICE_DRAWS)[0].tolist()

        for index, first in enumerate(self.draws("dice", _DICE_DRAWS), self.start):
            yield Dice(supply(index, first.tolist()))


class Language:
    """The base class of artificial languages, which generate sentences for pretraining.

    To write your own, define a subclass with `words` and `sentence`. A sentence must depend only on
    the language, its settings, the split and the sentence's index, which `check_contract` tests.
    The built-in languages override `generate` instead of `sentence`, because that is faster.

    Args:
        settings: The language's settings. tilt_hf passes them when it creates the language.

    Attributes:
        words: The vocabulary, without special tokens. It may be a property that reads `settings`.
        settings: `vocab_size`, `seed` and the other settings that docs/languages.md describes.
        options: Your own additional settings, as a dict from each name to its default. They can be
            set by flags, in study files and in sweeps. On an instance, this holds the chosen
            values.

    Examples:
        >>> from tilt_hf import Language
        >>> class Mirror(Language):
        ...     words = ["a", "b", "c"]
        ...
        ...     def sentence(self, dice):
        ...         half = dice.several(self.words, dice.between(1, 5))
        ...         return half + half[::-1]
    """

    words: list[str]
    # The language's dataset config has this name.
    name = ""
    description = ""
    # This string selects the language as `--source`. It contains no local folder.
    address = ""
    # These are the digests of a user's code or grammar, and of the modules that the code imports.
    sha256: str | None = None
    helpers_sha256: str | None = None
    options: Mapping[str, Any] = {}
    # If this is true, the rows have `labels` that say what to predict instead of every next token.
    has_labels = False
    # These optional settings affect the language.
    uses = frozenset({"zipf_exponent", "open_probability", "max_depth", "successors"})

    def __init__(self, settings: LanguageSettings) -> None:
        self.settings = settings
        self.options = settings.options or self.options

    def sentence(self, dice: Dice) -> Sentence:
        """Generate one random sentence. A subclass overrides either this method or `tree`.

        Args:
            dice: The random generator for this sentence. Use no other source of randomness.

        Returns:
            A list of words. To mark pairs of words, such as matching brackets, return a tuple of
            that list and the position of each word's partner, with -1 for a word that has none.

        Raises:
            TiltError: If the subclass overrides neither this method nor `tree`.

        Examples:
            >>> def sentence(self, dice):
            ...     return ["(", dice.pick(["a", "b"]), ")"], [2, -1, 0]
        """
        require(
            self.has_trees,
            f"The language {type(self).__name__} cannot generate sentences. Give it a method "
            "sentence(self, dice).",
        )
        return list(self.tree(dice)[0])

    def tree(self, dice: Dice) -> tuple[Sequence[Any], ...]:
        """Generate one random sentence with its dependency tree, as an alternative to `sentence`.

        Args:
            dice: The random generator for this sentence. Use no other source of randomness.

        Returns:
            A tuple of the words, the head of each word, and optionally the relation of each word.
            Heads are counted from 1, and the root has the head 0.

        Raises:
            TiltError: If the subclass does not override this method.

        Examples:
            >>> def tree(self, dice):
            ...     return [dice.pick(["cats", "owls"]), "sleep"], [2, 0], ["nsubj", "root"]
        """
        raise TiltError(
            f"The language {self.address} has no dependency trees. Only a Language class with a "
            "method tree(self, dice) generates them."
        )

    @property
    def has_trees(self) -> bool:
        return type(self).tree is not Language.tree

    def length(self, dice: Dice) -> int:
        """Draw a sentence length from the histogram in the setting `lengths`.

        Args:
            dice: The random generator for this sentence.

        Returns:
            A number of words.

        Examples:
            >>> def sentence(self, dice):
            ...     return dice.several(self.words, self.length(dice))
        """
        counts = self.settings.length_counts
        return dice.weighted(list(counts), list(counts.values()))

    @property
    def longest(self) -> int:
        """The maximum number of words in a sentence."""
        # A language of bracket pairs may round a length up by one pair.
        return max(self.settings.length_counts) + 2

    @property
    def chance_level(self) -> float | None:
        """The accuracy of always giving the most frequent answer, or None if that is unknown.

        The value is exact for the lengths in `settings`, and counts only positions with a label.
        """
        return None

    def identity(self) -> Json:
        """Return the settings and code hash that determine this language's sentences.

        The language's name is not included.
        """
        return self.settings.canonical() | ({"sha256": self.sha256} if self.sha256 else {})

    def full_identity(self) -> Json:
        """Return everything that determines the sentences, apart from the language's name.

        This adds two things to the settings in `identity()`: the version of tilt_hf's data
        generators, and a hash of the user's own modules that the language imports.
        """
        helpers = {"helpers_sha256": self.helpers_sha256} if self.helpers_sha256 else {}
        return self.identity() | helpers | data_version()

    def generate(self, span: Span) -> Sentences:
        """Generate the sentences in the index range `span`, using only its random numbers."""
        encoded = [self._encode_sentence(self.sentence(dice)) for dice in span.dice()]
        ids, partners = map(Ragged.from_rows, zip(*encoded, strict=True))
        return Sentences(ids, partners.values)

    def _encode_sentence(self, sentence: Sentence) -> tuple[list[int], Sequence[int]]:
        """Validate what the method `sentence` returned, and convert it to token ids.

        Also return the position of each token's partner, such as its matching bracket.
        """
        method = f"{type(self).__name__}.sentence"
        require(
            isinstance(sentence, list | tuple),
            f"{method} must return a list of words, but it returned {sentence!r}.",
        )
        words: Any = sentence
        partner: Any = [-1] * len(sentence)
        if isinstance(sentence, tuple) and len(sentence) == 2 and not isinstance(sentence[0], str):
            words, partner = sentence
        if not 1 <= len(words) <= self.longest:
            raise TiltError(
                f"{method} returned {len(words):,} words, but a sentence must have 1 to "
                f"{self.longest:,}. Draw a length with self.length(dice), or set `longest` on the "
                "class to allow more words."
            )
        require(
            len(partner) == len(words),
            f"{method} returned {len(words):,} words and {len(partner):,} partner positions. "
            "Return one position for each word, with -1 for a word without a partner.",
        )
        try:
            return [self._ids[word] for word in words], partner
        except (KeyError, TypeError) as error:
            raise TiltError(
                f"{method} returned a word that is not in its `words`: {error}. Add the word to "
                "that list."
            ) from None

    @cached_property
    def _ids(self) -> dict[str, int]:
        attribute = f"{type(self).__name__}.words"
        require(getattr(self, "words", None), f"{attribute} must be a list of one or more words.")
        ids = {word: index for index, word in enumerate(self.words, FIRST_WORD_ID)}
        require(
            len(ids) == len(self.words),
            f"{attribute} contains the same word twice. List each word once.",
        )
        for word in ids:
            require(is_word(word), f"{attribute} contains {word!r}, but {WORD_RULE}.")
        return ids

    def accepts(self, words: Sequence[str]) -> bool | None:
        """Return whether the words form a grammatical sentence, or None if that cannot be decided.

        The settings that limit length and depth are ignored.
        """
        return None

    def mistakes(
        self, words: list[str], partner: Sequence[int], dice: Dice
    ) -> dict[str, list[str]]:
        """Return copies of a sentence that each have a grammatical mistake, keyed by its kind.

        They become the bad sentences of minimal pairs. If a copy turns out to be still grammatical,
        the caller asks for another one.
        """
        if len(words) < 2:
            return {}
        first = dice.between(0, len(words) - 2)
        return {
            "swapped neighbours": swap_words(words, first, first + 1),
            "swapped words": swap_words(words, *dice.distinct(range(len(words)), 2)),
        }

    def log_probability_lower_bound(self, span: Span) -> NDArray[np.float64] | None:
        """Return a lower bound on each sentence's log-probability, or None if none is known.

        `span` gives the indices of the sentences. The bound is used for languages whose exact
        `log_probability` is unknown.
        """
        return None

    def log_probability(self, sentences: Sentences) -> NDArray[np.float64] | None:
        """Return each sentence's exact log-probability, end token included, or None if unknown."""
        return None

    @cached_property
    def lengths(self) -> Categorical:
        """The distribution of sentence lengths."""
        weights = np.zeros(max(self.settings.length_counts) + 1)
        weights[list(self.settings.length_counts)] = list(self.settings.length_counts.values())
        return Categorical(weights)

    def sentences(self, split: str, start: int, stop: int) -> Sentences:
        """Generate the sentences of a split from index `start` up to `stop`."""
        if split not in SPLITS:
            raise unknown_name("split", split, SPLITS)
        require(
            0 <= start < stop,
            f"Cannot generate the sentences from index {start} up to {stop}. The start must be at "
            "least 0 and less than the stop.",
        )
        block = math.ceil(_BLOCK_TOKENS / self.longest)
        spans = (
            Span(self.settings.seed, split, first, min(first + block, stop))
            for first in range(start, stop, block)
        )
        return Sentences.concatenate(list(map(self.generate, spans)))

    def rows(self, split: str, start: int, stop: int) -> list[Json]:
        """Generate the sentences of a split from index `start` up to `stop`, as dataset rows."""
        sentences = self.sentences(split, start, stop)
        words = self.words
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
        """Format a dataset row as the line that `tilt-hf sample` prints."""
        return str(row["text"])

    def optimal_loss(self, sentences: Sentences) -> float | None:
        """Return the loss on `sentences` of a causal model that knows the language perfectly.

        The loss is in nats per token, and end tokens count. It is None if the probabilities of the
        sentences are unknown.
        """
        log_probability = self.log_probability(sentences)
        if log_probability is None:
            return None
        return float(-log_probability.sum() / (len(sentences.ids.values) + len(sentences)))


def swap_words(words: list[str], first: int, second: int) -> list[str]:
    changed = list(words)
    changed[first] = words[second]
    changed[second] = words[first]
    return changed


WORD_RULE = "a word must be a string without spaces, and must not be a special token such as <s>"


def is_word(word: object) -> bool:
    return isinstance(word, str) and word.split() == [word] and word not in SPECIAL_TOKENS


def config_name(text: str) -> str:
    """Convert a name such as `MyLanguage` to `my_language`, which is safe in paths and URLs."""
    words = re.findall("[A-Z]?[a-z0-9]+|[A-Z]+(?![a-z])", text)
    return "_".join(words).lower() or "language"
