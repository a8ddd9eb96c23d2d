"""Samples sentences from a probabilistic context-free grammar.

A grammar may have numbered *switches*. Turning one on reverses the right side of the rules that
belong to it, which changes the word order.
"""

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

# These are the defaults of max_depth and max_length.
DEPTH = 100
LONGEST = 60
# At most this many symbols are expanded for one sentence, counting rejected derivations.
_EXPANSIONS = 2_000_000


class Grammar(Language):
    """A language whose sentences are sampled from a context-free grammar in a file.

    A derivation that is too deep, too long or too short is rejected, and another is drawn.
    """

    uses = frozenset({"max_depth", "switches"})

    def __init__(self, path: Path, settings: LanguageSettings) -> None:
        super().__init__(settings)
        if settings.lengths != "wikipedia":
            lengths = settings.length_counts
            require(
                re.fullmatch(r"\d+(-\d+)?", str(settings.lengths)),
                f"lengths={settings.lengths!r} cannot be used with a grammar, because its rules "
                "decide how likely each length is. Give one length or a range, such as 8-20.",
            )
            self.settings = settings = replace(
                settings, min_length=min(lengths), max_length=max(lengths)
            )
        self.rules = rules = read_grammar(path, settings.encoding)
        count = max(rule.switch for alternatives in rules.values() for rule in alternatives)
        self.switches = str(settings.switches or "")
        require(
            not self.switches or re.fullmatch(f"[01]{{{count}}}", self.switches),
            f"The grammar {path.stem} has {count or 'no'} word-order switches, but the setting "
            f"switches is {self.switches}. Give one 0 or 1 for each switch that the grammar has.",
        )
        self.path = path
        self.start = Symbol(next(iter(rules)), False)
        self.sides = {left: [rule.symbols[::-1] for rule in rules[left]] for left in rules}
        self.totals = {
            left: list(accumulate(r.weight or 1.0 for r in rules[left])) for left in rules
        }
        symbols = (s for left in rules for rule in rules[left] for s in rule.symbols)
        self.words = list(dict.fromkeys(symbol.text for symbol in symbols if symbol.is_word))
        require(
            self.words,
            f"The grammar {path} has no words (terminal symbols). Put each word in quotes, as in "
            "N -> 'cat'.",
        )
        self.name = config_name(path.stem)
        self.address = f"./{path.name}"
        self.description = f"a context-free grammar of {sum(map(len, rules.values())):,} rules"
        self.sha256 = value_digest([list(self.sides.items()), self.totals])
        self.shortest = settings.min_length or 1
        self.max_depth = settings.max_depth or DEPTH

    @property
    def longest(self) -> int:
        return self.settings.max_length or LONGEST

    def identity(self) -> Json:
        used = ("seed", "pack_length", "sha256")
        bounds: Json = {
            "min_length": self.shortest,
            "max_length": self.longest,
            "max_depth": self.max_depth,
        }
        # `sha256` covers the rules but not which switch each rule belongs to.
        if "1" in self.switches:
            numbers = [
                [rule.switch for rule in alternatives] for alternatives in self.rules.values()
            ]
            bounds |= {"switches": self.switches, "switches_sha256": value_digest(numbers)}
        return {key: value for key, value in super().identity().items() if key in used} | bounds

    def _is_reversed(self, rule: Rule) -> bool:
        return bool(rule.switch and self.switches) and self.switches[rule.switch - 1] == "1"

    def sentence(self, dice: Dice) -> list[str]:
        return self._derivation(dice)[0]

    def _derivation(self, dice: Dice) -> tuple[list[str], float]:
        """Sample a derivation, and return its words and its log-probability.

        The random choices do not depend on the word order that the setting `switches` selects, so a
        seed gives the same trees in every word order.
        """
        # Each word is stored with its path from the root, and sorting the paths orders the words.
        words: list[tuple[tuple[int, ...], str]] = []
        root: tuple[Symbol, tuple[int, ...]] = self.start, ()
        stack = [root]
        longest = self.longest
        total = 0.0
        for _ in range(_EXPANSIONS):
            (text, is_word), path = stack.pop()
            is_too_deep = not is_word and len(path) >= self.max_depth
            if is_word:
                words.append((path, text))
            elif not is_too_deep:
                children, log_probability = dice.by_totals(self._choices[text], self.totals[text])
                stack += [(symbol, (*path, order)) for symbol, order in children]
                total += log_probability
            is_rejected = len(words) > longest or is_too_deep
            if not (stack or is_rejected) and len(words) >= self.shortest:
                return [word for _, word in sorted(words)], total
            if is_rejected or not stack:
                words = []
                stack = [root]
                total = 0.0
        raise TiltError(
            f"The grammar {self.path} almost never gives a sentence of {self.shortest} to "
            f"{longest} words whose tree is at most {self.max_depth} levels deep. Give more "
            "weight to the rules that end a recursion, or change min_length, max_length or "
            "max_depth."
        )

    @cached_property
    def _choices(self) -> dict[str, list[tuple[list[tuple[Symbol, int]], float]]]:
        """Map each symbol to the children and the log-probability of each of its rules."""
        return {
            left: [
                (self._children(rule), math.log((rule.weight or 1.0) / self.totals[left][-1]))
                for rule in alternatives
            ]
            for left, alternatives in self.rules.items()
        }

    def _children(self, rule: Rule) -> list[tuple[Symbol, int]]:
        """Return the symbols on a rule's right side from last to first, each with a sort key.

        Sorting by that key puts the symbols in the chosen word order.
        """
        direction = -1 if self._is_reversed(rule) else 1
        return [(symbol, direction * index) for index, symbol in enumerate(rule.symbols)][::-1]

    def log_probability_lower_bound(self, span: Span) -> NDArray[np.float64]:
        """Return the log-probability of the derivation that was sampled for each sentence.

        This is a lower bound on the sentence's log-probability. The sentence may have other parses,
        and rejecting derivations that are too long, short or deep makes the rest more likely.
        """
        return np.array([self._derivation(dice)[1] for dice in span.dice()])

    def accepts(self, words: Sequence[str]) -> bool:
        return self._recogniser(words)

    @cached_property
    def _recogniser(self) -> Recogniser:
        sides = {
            left: [rule.symbols[:: -1 if self._is_reversed(rule) else 1] for rule in alternatives]
            for left, alternatives in self.rules.items()
        }
        return Recogniser(sides, self.start.text)
