"""Perturbations of any sentences, among them the impossible languages of Kallini et al. (2024)."""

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

MARKER, WINDOW = "<rev>", 3
_SALAD_WORDS, _ZIPF_SHIFT = 30_000, 2.7
_ONE_TO_ONE = ("even_odd", "fixed_shuffle", "local_shuffle")


class Perturbation:
    """Of sentences over `words`. Its randomness follows a sentence's position in its split."""

    def __init__(
        self, kind: str, window: int | None, seed: int, words: list[str], longest: int
    ) -> None:
        check_perturbation(kind, window)
        require(kind not in HOPS, f"{kind} needs tagged text. Give a treebank in CoNLL-U.")
        self.kind, self.window, self.seed = kind, window or WINDOW, seed
        self.words, self.longest, self._width = words, longest, longest
        self.identity: Json = {"perturb": kind}
        self.comparison_group = "" if kind in SHUFFLES else kind  # within which losses compare
        if user_code.is_import_path(kind):
            self._load(kind)
        elif kind == "local_shuffle":
            self.identity["window"] = self.window
        elif kind in REVERSALS:
            require(MARKER not in words, f"The source has the word {MARKER}, which {kind} needs.")
            self.words, self.longest, self.comparison_group = (
                [*words, MARKER],
                longest + 1,
                "marked",
            )
        elif kind == "three_letter":
            self.words = ["".join(letters) for letters in product(ascii_lowercase, repeat=3)]
        elif kind.endswith("salad"):
            self.words = words[:_SALAD_WORDS]  # a corpus has its commonest first
        ranks = np.arange(1, len(self.words) + 1)
        self._salad = Categorical(
            1 / (ranks + _ZIPF_SHIFT) if kind == "zipf_salad" else np.ones(len(ranks))
        )
        self._spellings = [*SPECIAL_TOKENS, *self.words]
        self._ids = {word: number for number, word in enumerate(self._spellings)}
        folded = [(word.casefold(), word) for word in self._spellings]
        self._alphabetical = np.argsort(sorted(range(len(folded)), key=folded.__getitem__))

    def _load(self, address: str) -> None:
        own = user_code.load_function(address)
        self._function, added = own.kind, list(getattr(own.kind, "words", ()))
        for word in added:
            require(is_word(word), f"{own.address} adds {word!r}, but {WORD_RULE}.")
        self.words = list(dict.fromkeys([*self.words, *added]))
        self.longest *= 2 if added else 1
        self.comparison_group = own.sha256 if added else ""
        self.identity = {"perturb": own.address, "perturb_sha256": own.digest}

    def log_probability_change(self, lengths: Ints) -> NDArray[np.float64] | None:
        """For sentences of these lengths before it. None where that is not known."""
        if self.kind in REVERSALS:
            return -np.log(lengths + 1.0)  # the marker's place
        return np.zeros(len(lengths)) if self.kind in _ONE_TO_ONE else None

    def __call__(self, sentences: Ragged, split: str, start: int) -> Ragged:
        if self.kind not in PERTURBATIONS:
            return self._own(
                sentences, Span(self.seed, f"{split} perturbation", start, start + len(sentences))
            )
        stream = Stream(self.seed, split, "perturbation", width=self._width)
        table = stream.rows(start, start + len(sentences))
        if self.kind in REVERSALS:
            return self._reversed(sentences, integers_below(table[:, 0], sentences.lengths + 1))
        draws = table[sentences.rows, sentences.positions]
        if self.kind.endswith(("salad", "letter")):
            return Ragged(FIRST_WORD_ID + self._salad(draws), sentences.offsets)
        return _sorted(sentences, draws if self.kind == "shuffle" else self._keys(sentences))

    def _keys(self, sentences: Ragged) -> Ints:
        if self.kind == "sort":
            return self._alphabetical[sentences.values]
        if self.kind == "even_odd":
            return sentences.positions % 2
        window = self.window if self.kind == "local_shuffle" else self.longest
        return np.concatenate([_places(self.seed, n, window) for n in sentences.lengths.tolist()])

    def _reversed(self, sentences: Ragged, places: Ints) -> Ragged:
        values = np.insert(sentences.values, sentences.offsets[:-1] + places, self._ids[MARKER])
        marked = Ragged(values, offsets_of(sentences.lengths + 1))
        if self.kind == "partial_reverse":
            is_turned = marked.positions > places[marked.rows]
        else:
            is_turned = np.full(len(values), self.kind == "reverse")
        return _sorted(marked, np.where(is_turned, 2 * self.longest - marked.positions, 0))

    def _own(self, sentences: Ragged, span: Span) -> Ragged:
        rows, name = [], self.identity["perturb"]
        for row, dice in zip(sentences.tolist(), span.dice(), strict=True):
            made = self._function([self._spellings[word] for word in row], dice)
            require(isinstance(made, list | tuple), f"{name} must give a list, not {made!r:.40}.")
            try:
                rows.append([self._ids[word] for word in made])
            except (KeyError, TypeError) as error:
                raise TiltError(
                    f"{name} gave {error}, which the source lacks. List the words that it adds in "
                    "the function's attribute `words`."
                ) from None
            is_fair = sorted(rows[-1]) == sorted(row) or (
                self.comparison_group and 0 < len(made) <= 2 * len(row)
            )
            require(
                is_fair,
                f"{name} must reorder a sentence's words. If it has the attribute `words`, it may "
                "also change them, up to twice the length.",
            )
        return Ragged.from_rows(rows)


def _sorted(sentences: Ragged, keys: Ints) -> Ragged:
    return Ragged(sentences.values[np.lexsort((keys, sentences.rows))], sentences.offsets)


@cache
def _places(seed: int, length: int, window: int) -> Ints:
    """Where each word goes. Each length of window has one permutation, and never the identity."""
    if length > window:
        return np.concatenate(
            [_places(seed, window, window), window + _places(seed, length - window, window)]
        )
    dice, usual = Dice.seeded(seed, "permutation", length), list(range(length))
    while (order := dice.shuffled(usual)) == usual and length > 1:
        pass
    return np.array(order)


class Perturbed(Language):
    """A language's sentences as pretraining with `perturb` gets them."""

    def __init__(self, language: Language, kind: str, window: int | None) -> None:
        super().__init__(language.settings)
        require_no_labels(language.has_labels, language.address)
        self.language, self.uses = language, language.uses
        self.change = Perturbation(
            kind, window, self.settings.seed, language.words, language.longest
        )
        self.words, self.name, self.address = self.change.words, language.name, language.address
        self.helpers_sha256 = language.helpers_sha256
        self.description = f"{language.description}; under {self.change.identity['perturb']}"

    @property
    def longest(self) -> int:
        return self.change.longest

    def identity(self) -> Json:
        return self.language.identity() | self.change.identity

    def generate(self, span: Span) -> Sentences:
        ids = self.change(self.language.generate(span).ids, span.split, span.start)
        return Sentences(ids, np.full(len(ids.values), -1, np.int32))


def require_no_labels(has_labels: bool, name: str) -> None:
    require(
        not has_labels, f"{name} chooses its own targets, which perturb would lose. Leave it unset."
    )
