"""The language of a user's probabilistic context-free grammar."""

from itertools import accumulate
from pathlib import Path
from typing import Any

from tilt_hf.errors import TiltError, require
from tilt_hf.storage.files import value_digest
from tilt_hf.synthetic.dice import Dice
from tilt_hf.synthetic.grammar_file import Symbol, read_grammar
from tilt_hf.synthetic.language import Language, LanguageSettings, config_name

SUFFIX = ".pcfg"
DEPTH, LONGEST = 100, 60  # unless max_depth and max_length say otherwise
_EXPANSIONS = 2_000_000  # for one sentence, over all the derivations that are drawn and dropped


class Grammar(Language):
    """A derivation that is too deep, too long or too short is dropped, and another is drawn."""

    uses = frozenset({"max_depth"})

    def __init__(self, path: Path, settings: LanguageSettings) -> None:
        super().__init__(settings)
        require(settings.lengths == "wikipedia", "A grammar decides its lengths: leave them unset.")
        rules = read_grammar(path)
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

    def identity(self) -> dict[str, Any]:
        used = ("seed", "pack_length", "sha256")
        bounds = {
            "min_length": self.shortest,
            "max_length": self.longest,
            "max_depth": self.deepest,
        }
        return {key: value for key, value in super().identity().items() if key in used} | bounds

    def sentence(self, dice: Dice) -> list[str]:
        words: list[str] = []
        stack, longest = [(self.start, 1)], self.longest
        for _ in range(_EXPANSIONS):
            (text, is_word), depth = stack.pop()
            if is_word:
                words.append(text)
            elif depth <= self.deepest:
                side = dice.by_totals(self.sides[text], self.totals[text])
                stack += [(symbol, depth + 1) for symbol in side]
            is_spoilt = len(words) > longest or (not is_word and depth > self.deepest)
            if not (stack or is_spoilt) and len(words) >= self.shortest:
                return words
            if is_spoilt or not stack:
                words, stack = [], [(self.start, 1)]
        raise TiltError(
            f"{self.path} hardly ever gives a sentence of {self.shortest} to {longest} words that "
            f"is at most {self.deepest} deep. Give more weight to the rules that end a recursion, "
            "or change min_length, max_length or max_depth."
        )
