"""Defines the language `word_order`, a grammar in which verbs agree with their subjects.

As in White and Cotterell (2021), six on/off options (switches) each reverse the word order of one
kind of phrase.
"""

from collections.abc import Sequence
from pathlib import Path

from tilt_hf.seeding import Dice
from tilt_hf.synthetic.grammar import Grammar
from tilt_hf.synthetic.language import LanguageSettings

_VERBS = ("Intransitive", "Transitive", "Saying")


class WordOrder(Grammar):
    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(Path(__file__).with_suffix(".gr"), settings)
        self.description = "a grammar with agreement, whose six switches give 64 word orders"
        self.other_number: dict[str, str] = {}
        for kind in _VERBS:
            for (singular,), (plural,) in zip(
                *(self.sides[kind + n] for n in ("Sg", "Pl")), strict=True
            ):
                self.other_number |= {singular.text: plural.text, plural.text: singular.text}

    def mistakes(
        self, words: list[str], partner: Sequence[int], dice: Dice
    ) -> dict[str, list[str]]:
        position = dice.pick([n for n, word in enumerate(words) if word in self.other_number])
        wrong = [*words[:position], self.other_number[words[position]], *words[position + 1 :]]
        return super().mistakes(words, partner, dice) | {"agreement": wrong}
