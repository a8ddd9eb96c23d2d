"""The language of a probabilistic context-free grammar, under any setting of its switches."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tilt_hf.errors import TiltError, require
from tilt_hf.seeding import Dice
from tilt_hf.storage import Json, value_digest
from tilt_hf.synthetic.grammar_files import Rule, Symbol, read_grammar
from tilt_hf.synthetic.language import Language, LanguageSettings, Span, config_name
from tilt_hf.synthetic.recognising import Recogniser

DEPTH, LONGEST = 100, 60  # unless max_depth and max_length say otherwise
_EXPANSIONS = 2_000_000  # for one sentence, over all the derivations that are drawn and dropped


class Grammar(Language):
    """A derivation that is too deep, too long or too short is dropped, and another is drawn."""

    uses = frozenset({"max_depth", "switches"})

    def __init__(self, path: Path, settings: LanguageSettings) -> None:
        super().__init__(settings)
        if settings.lengths != "wikipedia":
            lengths = settings.length_counts
            require(
                re.fullmatch(r"\d+(-\d+)?", str(settings.lengths)),
                "A grammar decides how likely each length is. Give a range, such as 8-20.",
            )
            self.settings = settings = replace(
                settings, min_length=min(lengths), max_length=max(lengths)
            )
        self.rules = rules = read_grammar(path, settings.encoding)
        count = max(rule.switch for own in rules.values() for rule in own)
        self.switches = str(settings.switches or "")
        require(
            not self.switches or re.fullmatch(f"[01]{{{count}}}", self.switches),
            f"{path.stem} has {count or 'no'} switches, so switches cannot be {self.switches}. "
            "Give a 0 or a 1 for each.",
        )
        self.path, self.start = path, Symbol(next(iter(rules)), False)
        self.sides = {left: [rule.symbols[::-1] for rule in rules[left]] for left in rules}
        self.totals = {
            left: list(accumulate(r.weight or 1.0 for r in rules[left])) for left in rules
        }
        symbols = (s for left in rules for rule in rules[left] for s in rule.symbols)
        self.words = list(dict.fromkeys(symbol.text for symbol in symbols if symbol.is_word))
        require(self.words, f"{path} has no words. Put each one in quotes.")
        self.name, self.address = config_name(path.stem), f"./{path.name}"
        self.description = f"a context-free grammar of {sum(map(len, rules.values())):,} rules"
        self.sha256 = value_digest([list(self.sides.items()), self.totals])
        self.shortest, self.deepest = settings.min_length or 1, settings.max_depth or DEPTH

    @property
    def longest(self) -> int:
        return self.settings.max_length or LONGEST

    def identity(self) -> Json:
        used = ("seed", "pack_length", "sha256")
        bounds: Json = {
            "min_length": self.shortest,
            "max_length": self.longest,
            "max_depth": self.deepest,
        }
        if "1" in self.switches:  # `sha256` is of the rules alone, whichever switch they are on
            numbers = [[rule.switch for rule in own] for own in self.rules.values()]
            bounds |= {"switches": self.switches, "switches_sha256": value_digest(numbers)}
        return {key: value for key, value in super().identity().items() if key in used} | bounds

    def _is_reversed(self, rule: Rule) -> bool:
        return bool(rule.switch and self.switches) and self.switches[rule.switch - 1] == "1"

    def sentence(self, dice: Dice) -> list[str]:
        return self._derivation(dice)[0]

    def _derivation(self, dice: Dice) -> tuple[list[str], float]:
        """Its words and its log-probability. The draws are the same whatever the switches."""
        words: list[tuple[tuple[int, ...], str]] = []  # each after its path from the root
        root: tuple[Symbol, tuple[int, ...]] = self.start, ()
        stack, longest, total = [root], self.longest, 0.0
        for _ in range(_EXPANSIONS):
            (text, is_word), path = stack.pop()
            is_too_deep = not is_word and len(path) >= self.deepest
            if is_word:
                words.append((path, text))
            elif not is_too_deep:
                children, log_probability = dice.by_totals(self._choices[text], self.totals[text])
                stack += [(symbol, (*path, place)) for symbol, place in children]
                total += log_probability
            is_rejected = len(words) > longest or is_too_deep
            if not (stack or is_rejected) and len(words) >= self.shortest:
                return [word for _, word in sorted(words)], total
            if is_rejected or not stack:
                words, stack, total = [], [root], 0.0
        raise TiltError(
            f"{self.path} hardly ever gives a sentence of {self.shortest} to {longest} words that "
            f"is at most {self.deepest} deep. Give more weight to the rules that end a recursion, "
            "or change min_length, max_length or max_depth."
        )

    @cached_property
    def _choices(self) -> dict[str, list[tuple[list[tuple[Symbol, int]], float]]]:
        """Of each rule: its children and their places, the last first, and its log-probability."""
        return {
            left: [
                (
                    [(s, -n if self._is_reversed(rule) else n) for n, s in enumerate(rule.symbols)][
                        ::-1
                    ],
                    math.log((rule.weight or 1.0) / self.totals[left][-1]),
                )
                for rule in own
            ]
            for left, own in self.rules.items()
        }

    def log_probability_lower_bound(self, span: Span) -> NDArray[np.float64]:
        """That of the derivation that was drawn. Other parses, and rejection, only add to it."""
        return np.array([self._derivation(dice)[1] for dice in span.dice()])

    def accepts(self, words: Sequence[str]) -> bool:
        return self._recogniser(words)

    @cached_property
    def _recogniser(self) -> Recogniser:
        sides = {
            left: [rule.symbols[:: -1 if self._is_reversed(rule) else 1] for rule in own]
            for left, own in self.rules.items()
        }
        return Recogniser(sides, self.start.text)
