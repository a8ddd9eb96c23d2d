"""Defines the languages of Ri and Tsuruoka (2022): random words, alone or as bracket pairs."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tilt_hf.errors import require
from tilt_hf.seeding import Dice, bernoulli
from tilt_hf.synthetic.arrangements import Arrangement
from tilt_hf.synthetic.language import Language, LanguageSettings, Sentences, Span, swap_words
from tilt_hf.synthetic.samplers import Sampler
from tilt_hf.tokens import FIRST_WORD_ID, Ragged, offsets_of


class Unstructured(Language):
    """A language whose sentences are randomly sampled words, with no brackets or grammar."""

    def __init__(self, sampler: type[Sampler], settings: LanguageSettings) -> None:
        super().__init__(settings)
        self.sampler = sampler(settings.vocab_size, settings)
        self.uses = sampler.uses
        self.description = f"{sampler.description} words, no structure"

    @cached_property
    def words(self) -> list[str]:  # type: ignore[override]
        return [str(word) for word in range(self.sampler.size)]

    def generate(self, span: Span) -> Sentences:
        lengths = self.lengths(span.draws("length", 2)[:, 0])
        words = self.sampler.sample(span, lengths, max(self.settings.length_counts))
        return Sentences.of(words, offsets_of(lengths))

    def log_probability(self, sentences: Sentences) -> NDArray[np.float64] | None:
        ids = sentences.ids
        words = self.sampler.log_probability(ids.values - FIRST_WORD_ID)
        if words is None:
            return None
        length = np.log(self.lengths.probabilities[ids.lengths])
        return length + np.add.reduceat(words, ids.offsets[:-1])


class Bracketed(Language):
    """A language in which every word is one half of a pair that opens and closes like brackets.

    A pair is written `<7` and `7>` in the style `dependency`, and `7` and `7` in the style
    `parenthesis`.
    """

    def __init__(
        self,
        sampler: type[Sampler],
        arrangement: type[Arrangement],
        style: str,
        settings: LanguageSettings,
    ) -> None:
        super().__init__(settings)
        self.uses = sampler.uses | arrangement.uses
        self.two_sided = style == "dependency"
        pair = "<7 ... 7>" if self.two_sided else "7 ... 7"
        self.description = f"{sampler.description} pairs {pair}; {arrangement.description}"
        require(
            settings.vocab_size % 2 == 0,
            "vocab_size must be even for a language of bracket pairs, because each pair counts as "
            f"two words. It is {settings.vocab_size}.",
        )
        require(
            min(settings.length_counts) >= 2,
            "A language of bracket pairs needs sentences of at least 2 words, but the setting "
            "lengths allows sentences of 1. Set min_length to 2.",
        )
        self.sampler = sampler(settings.vocab_size // 2, settings)
        self.arrangement = arrangement(settings)
        self.max_pairs = max(settings.length_counts) // 2 + 1

    @cached_property
    def words(self) -> list[str]:  # type: ignore[override]
        spellings = ("<{}", "{}>") if self.two_sided else ("{}",)
        return [form.format(pair) for pair in range(self.sampler.size) for form in spellings]

    def generate(self, span: Span) -> Sentences:
        length_draws, coins = span.draws("length", 2).T
        pairs = self.lengths(length_draws) // 2 + bernoulli(coins, 0.5)
        types = self.sampler.sample(span, pairs, self.max_pairs)
        openings, closings = self.arrangement.arrange(
            pairs, span.draws("order", 2 * self.max_pairs)
        )

        offsets = offsets_of(2 * pairs)
        starts = np.repeat(offsets[:-1], pairs)
        words, partner = np.empty((2, offsets[-1]), np.int32)
        words[openings], words[closings] = (
            (2 * types, 2 * types + 1) if self.two_sided else (types, types)
        )
        partner[openings] = closings - starts
        partner[closings] = openings - starts
        return Sentences.of(words, offsets, partner)

    def accepts(self, words: Sequence[str]) -> bool | None:
        if not self.two_sided:
            return None
        waiting: list[str] = []
        has_closed = False
        for word in words:
            if word[0] == "<":
                waiting.append(word[1:])
                if has_closed and self.arrangement.opens_all_first:
                    return False
            elif word[:-1] in waiting[self.arrangement.may_close]:
                is_newest = self.arrangement.may_close.start == -1
                waiting.pop(-1 if is_newest else waiting.index(word[:-1]))
                has_closed = True
            else:
                return False
        return not waiting

    def mistakes(
        self, words: list[str], partner: Sequence[int], dice: Dice
    ) -> dict[str, list[str]]:
        opening = [position for position, other in enumerate(partner) if other > position]
        chosen = dice.pick(opening)
        variants = {"closed before it opens": swap_words(words, chosen, partner[chosen])}
        if len(opening) > 1:
            closing = sorted(partner[position] for position in opening)
            first = dice.between(0, len(closing) - 2)
            variants["swapped closers"] = swap_words(words, *dice.distinct(closing, 2))
            variants["swapped successive closers"] = swap_words(words, *closing[first : first + 2])
        return variants

    def log_probability(self, sentences: Sentences) -> NDArray[np.float64] | None:
        if not self.two_sided:
            # In the style `parenthesis`, a token does not show whether it opens or closes.
            return None
        ids = sentences.ids
        types, closes = np.divmod(ids.values - FIRST_WORD_ID, 2)
        opens = closes == 0
        chosen = self.sampler.log_probability(types[opens])
        if chosen is None:
            return None
        steps = np.log(self.arrangement.step_probability(Ragged(types, ids.offsets), opens))
        steps[opens] += chosen

        by_length = self.lengths.probabilities
        by_half = np.bincount(np.arange(len(by_length)) // 2, by_length)
        by_pairs = np.convolve(by_half, [0.5, 0.5])
        return np.log(by_pairs[ids.lengths // 2]) + np.add.reduceat(steps, ids.offsets[:-1])
