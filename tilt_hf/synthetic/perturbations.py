"""Defines perturbations, which shuffle, reverse or replace the words of each sentence.

They include the "impossible languages" of Kallini et al. (2024).
"""

from functools import cache
from itertools import product
from string import ascii_lowercase

import numpy as np
from numpy.typing import NDArray

from tilt_hf import user_code
from tilt_hf.config.perturbations import (
    HOPS,
    PERTURBATIONS,
    REVERSALS,
    SHUFFLES,
    check_perturbation,
)
from tilt_hf.errors import TiltError, require
from tilt_hf.seeding import Categorical, Dice, Stream, integers_below
from tilt_hf.storage import Json
from tilt_hf.synthetic.language import WORD_RULE, Language, Sentences, Span, is_word
from tilt_hf.tokens import FIRST_WORD_ID, SPECIAL_TOKENS, Ints, Ragged, offsets_of

MARKER = "<rev>"
WINDOW = 3
_SALAD_WORDS = 30_000
_ZIPF_SHIFT = 2.7
_ONE_TO_ONE = ("even_odd", "fixed_shuffle", "local_shuffle")


class Perturbation:
    """A transformation, such as a shuffle, that is applied to each sentence of a text or language.

    The random choices for a sentence depend only on the seed, the split and the sentence's index.
    """

    def __init__(
        self, kind: str, window: int | None, seed: int, words: list[str], longest: int
    ) -> None:
        check_perturbation(kind, window)
        require(
            kind not in HOPS,
            f"The perturbation {kind} needs text that is annotated with lemmas and verb features. "
            "Give a treebank in CoNLL-U format as the source.",
        )
        self.kind = kind
        self.window = window or WINDOW
        self.seed = seed
        self.words = words
        self.longest = longest
        self._width = longest
        self.identity: Json = {"perturb": kind}
        # Losses under two perturbations are comparable only if this string is the same for both.
        self.comparison_group = "" if kind in SHUFFLES else kind
        if user_code.is_import_path(kind):
            self._load(kind)
        elif kind == "local_shuffle":
            self.identity["window"] = self.window
        elif kind in REVERSALS:
            require(
                MARKER not in words,
                f"The perturbation {kind} inserts the marker {MARKER}, but the source already has "
                "that word. Remove or rename the word in the source.",
            )
            self.words = [*words, MARKER]
            self.longest = longest + 1
            self.comparison_group = "marked"
        elif kind == "three_letter":
            self.words = ["".join(letters) for letters in product(ascii_lowercase, repeat=3)]
        elif kind.endswith("salad"):
            # The vocabulary of a corpus is sorted by frequency, so these are its commonest words.
            self.words = words[:_SALAD_WORDS]
        ranks = np.arange(1, len(self.words) + 1)
        self._salad = Categorical(
            1 / (ranks + _ZIPF_SHIFT) if kind == "zipf_salad" else np.ones(len(ranks))
        )
        self._spellings = [*SPECIAL_TOKENS, *self.words]
        self._ids = {word: number for number, word in enumerate(self._spellings)}
        folded = [(word.casefold(), word) for word in self._spellings]
        self._alphabetical = np.argsort(sorted(range(len(folded)), key=folded.__getitem__))

    def _load(self, address: str) -> None:
        loaded = user_code.load_function(address)
        self._function = loaded.kind
        added = list(getattr(loaded.kind, "words", ()))
        for word in added:
            require(
                is_word(word),
                f"The attribute `words` of the perturbation {loaded.address} contains {word!r}, "
                f"but {WORD_RULE}.",
            )
        self.words = list(dict.fromkeys([*self.words, *added]))
        self.longest *= 2 if added else 1
        self.comparison_group = loaded.sha256 if added else ""
        self.identity = {"perturb": loaded.address, "perturb_sha256": loaded.digest}

    def log_probability_change(self, lengths: Ints) -> NDArray[np.float64] | None:
        """Return how much the perturbation changes each sentence's log-probability, or None.

        `lengths` are the sentences' lengths before the perturbation. The result is None if the
        change is unknown.
        """
        if self.kind in REVERSALS:
            # The marker is equally likely to be at each of length + 1 positions.
            return -np.log(lengths + 1.0)
        return np.zeros(len(lengths)) if self.kind in _ONE_TO_ONE else None

    def __call__(self, sentences: Ragged, split: str, start: int) -> Ragged:
        if self.kind not in PERTURBATIONS:
            return self._apply_user_function(
                sentences, Span(self.seed, f"{split} perturbation", start, start + len(sentences))
            )
        stream = Stream(self.seed, split, "perturbation", width=self._width)
        table = stream.rows(start, start + len(sentences))
        if self.kind in REVERSALS:
            return self._insert_marker_and_reverse(
                sentences, integers_below(table[:, 0], sentences.lengths + 1)
            )
        draws = table[sentences.rows, sentences.positions]
        if self.kind.endswith(("salad", "letter")):
            return Ragged(FIRST_WORD_ID + self._salad(draws), sentences.offsets)
        return _sort_each_row(
            sentences, draws if self.kind == "shuffle" else self._sort_keys(sentences)
        )

    def _sort_keys(self, sentences: Ragged) -> Ints:
        if self.kind == "sort":
            return self._alphabetical[sentences.values]
        if self.kind == "even_odd":
            return sentences.positions % 2
        window = self.window if self.kind == "local_shuffle" else self.longest
        return np.concatenate(
            [_fixed_permutation(self.seed, n, window) for n in sentences.lengths.tolist()]
        )

    def _insert_marker_and_reverse(self, sentences: Ragged, marker_positions: Ints) -> Ragged:
        values = np.insert(
            sentences.values, sentences.offsets[:-1] + marker_positions, self._ids[MARKER]
        )
        marked = Ragged(values, offsets_of(sentences.lengths + 1))
        if self.kind == "partial_reverse":
            is_reversed = marked.positions > marker_positions[marked.rows]
        else:
            is_reversed = np.full(len(values), self.kind == "reverse")
        return _sort_each_row(marked, np.where(is_reversed, 2 * self.longest - marked.positions, 0))

    def _apply_user_function(self, sentences: Ragged, span: Span) -> Ragged:
        rows = []
        name = self.identity["perturb"]
        for row, dice in zip(sentences.tolist(), span.dice(), strict=True):
            result = self._function([self._spellings[word] for word in row], dice)
            require(
                isinstance(result, list | tuple),
                f"The perturbation {name} must return a list of words, but it returned "
                f"{result!r:.40}.",
            )
            try:
                rows.append([self._ids[word] for word in result])
            except (KeyError, TypeError) as error:
                raise TiltError(
                    f"The perturbation {name} returned the word {error}, which is not in the "
                    "source's vocabulary. List any new words in an attribute `words` on the "
                    "function."
                ) from None
            is_allowed = sorted(rows[-1]) == sorted(row) or (
                self.comparison_group and 0 < len(result) <= 2 * len(row)
            )
            require(
                is_allowed,
                f"The perturbation {name} must reorder the words of a sentence without adding or "
                "removing any. To change the words, give the function an attribute `words` that "
                "lists the new ones. Its result may then have from one word to twice as many as "
                "the sentence.",
            )
        return Ragged.from_rows(rows)


def _sort_each_row(sentences: Ragged, keys: Ints) -> Ragged:
    return Ragged(sentences.values[np.lexsort((keys, sentences.rows))], sentences.offsets)


@cache
def _fixed_permutation(seed: int, length: int, window: int) -> Ints:
    """Return the new position of each word when a sentence is shuffled within fixed windows.

    All windows of the same length use the same permutation. It always changes the order, unless the
    window has only one word.
    """
    if length > window:
        return np.concatenate(
            [
                _fixed_permutation(seed, window, window),
                window + _fixed_permutation(seed, length - window, window),
            ]
        )
    dice = Dice.seeded(seed, "permutation", length)
    original = list(range(length))
    while (order := dice.shuffled(original)) == original and length > 1:
        pass
    return np.array(order)


class Perturbed(Language):
    """A language made by changing another language's sentences, such as by shuffling them."""

    def __init__(self, language: Language, kind: str, window: int | None) -> None:
        super().__init__(language.settings)
        require_no_labels(language.has_labels, language.address)
        self.language = language
        self.uses = language.uses
        self.perturbation = Perturbation(
            kind, window, self.settings.seed, language.words, language.longest
        )
        self.words = self.perturbation.words
        self.name = language.name
        self.address = language.address
        self.helpers_sha256 = language.helpers_sha256
        self.description = (
            f"{language.description}; perturbed by {self.perturbation.identity['perturb']}"
        )

    @property
    def longest(self) -> int:
        return self.perturbation.longest

    def identity(self) -> Json:
        return self.language.identity() | self.perturbation.identity

    def generate(self, span: Span) -> Sentences:
        ids = self.perturbation(self.language.generate(span).ids, span.split, span.start)
        return Sentences(ids, np.full(len(ids.values), -1, np.int32))


def require_no_labels(has_labels: bool, name: str) -> None:
    require(
        not has_labels,
        f"perturb cannot be used with {name}, because its rows have their own labels, which a "
        "perturbation would discard. Leave perturb unset.",
    )
