"""Builds artificial languages from others, by mixing them or by concatenating their sentences."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from tilt_hf.seeding import Categorical
from tilt_hf.storage import Json, value_digest
from tilt_hf.synthetic.language import Language, LanguageSettings, Sentences, Span
from tilt_hf.tokens import FIRST_WORD_ID, IGNORE, Ragged, offsets_of


class Mixture(Language):
    """A language that takes each sentence from one of several languages, chosen by weight.

    Words that are spelled the same in several of those languages share one id.
    """

    def __init__(self, parts: Sequence[tuple[float, Language]], settings: LanguageSettings) -> None:
        super().__init__(settings)
        weights = np.array([weight for weight, _ in parts])
        self.parts = [part for _, part in parts]
        self.choice = Categorical(weights)
        self.words = list(dict.fromkeys(word for part in self.parts for word in part.words))
        ids = {word: index for index, word in enumerate(self.words, FIRST_WORD_ID)}
        self._renumbered = [np.array([ids[w] for w in part.words], np.int32) for part in self.parts]

        self.uses = frozenset().union(*(part.uses for part in self.parts))
        self.has_labels = any(part.has_labels for part in self.parts)
        self.name = "_and_".join(part.name for part in self.parts)
        self.address = "+".join(
            part.address if weight == 1 else f"{weight!r}".removesuffix(".0") + f"*{part.address}"
            for weight, part in parts
        )
        shares = zip(weights / weights.sum(), self.parts, strict=True)
        self.description = "a mixture: " + ", ".join(f"{s:.0%} {part.name}" for s, part in shares)
        self.sha256 = value_digest(
            [[weight, part.sha256 or part.address, part.identity()] for weight, part in parts]
        )
        if helpers := sorted({part.helpers_sha256 or "" for part in self.parts} - {""}):
            self.helpers_sha256 = helpers[0] if len(helpers) == 1 else value_digest(helpers)

    @property
    def longest(self) -> int:
        return max(part.longest for part in self.parts)

    def generate(self, span: Span) -> Sentences:
        chosen = self.choice(span.draws("mixture", 1)[:, 0])
        candidates = [part.generate(span) for part in self.parts]
        renumbered = list(map(Sentences.renumbered, candidates, self._renumbered))
        return Sentences.concatenate(renumbered).take(chosen * len(chosen) + np.arange(len(chosen)))


class Packed(Language):
    """A language that concatenates another language's sentences into rows of `length` tokens.

    A separator follows each sentence, and the last sentence of a row is cut off where the row ends.
    """

    def __init__(self, language: Language, length: int) -> None:
        super().__init__(language.settings)
        self.language = language
        self._length = length
        marks = ("|" * size for size in count(1))
        self.words = [*language.words, next(mark for mark in marks if mark not in language.words)]
        self.name = language.name
        self.address = language.address
        self.uses = language.uses
        self.helpers_sha256 = language.helpers_sha256
        self.has_labels = language.has_labels
        self.description = f"{language.description}; packed to {length} tokens"

    @property
    def longest(self) -> int:
        return self._length

    def identity(self) -> Json:
        return self.language.identity()

    def generate(self, span: Span) -> Sentences:
        shape = (span.stop - span.start, self._length)
        ids = np.full(shape, FIRST_WORD_ID + len(self.words) - 1, np.int32)
        partner = np.full(shape, -1, np.int32)
        filled = np.zeros(shape[0], np.int64)
        labels = np.full(shape, IGNORE, np.int32)
        # Each iteration adds one more sentence to every row.
        for slot in count():
            if filled.min() >= self._length:
                break
            part = self.language.generate(replace(span, split=f"{span.split} {slot}"))
            rows = part.ids.rows
            columns = filled[rows] + part.ids.positions
            partner_columns = filled[rows] + part.partner
            partner_columns[(part.partner < 0) | (partner_columns >= self._length)] = -1
            fits = columns < self._length
            ids[rows[fits], columns[fits]] = part.ids.values[fits]
            partner[rows[fits], columns[fits]] = partner_columns[fits]
            labels[rows[fits], columns[fits]] = part.targets.values[fits]
            filled += part.ids.lengths + 1
        packed = Ragged(ids.ravel(), offsets_of([shape[1]] * shape[0]))
        return Sentences(packed, partner.ravel(), labels.ravel() if self.has_labels else None)
