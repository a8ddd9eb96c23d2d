"""The two regular expressions."""

import re

from tilt_hf.synthetic.dice import Dice
from tilt_hf.synthetic.nilm.task import NearMissTask, Symbols


class Regex012(NearMissTask):
    name, description = "regex_012", "does it match [012]*02*"
    question, test_size = "Does {} end in a zero and then only twos ?", 2000
    hard_lengths, long_lengths = range(6, 21), range(21, 41)
    fault = "one symbol of the final 02* becomes 1"

    def solve(self, symbols: Symbols) -> int:
        return int(bool(re.fullmatch("[012]*02*", "".join(symbols))))

    def make(self, label: int, dice: Dice) -> Symbols:
        length = dice.between(1, 20)
        return self.until(label, lambda: dice.several("012", length))

    def positive(self, length: int, dice: Dice) -> Symbols:
        return self.until(1, lambda: dice.several("012", length))

    def spoil(self, symbols: Symbols, dice: Dice) -> None:
        symbols[dice.between("".join(symbols).rindex("0"), len(symbols) - 1)] = "1"


class RegexAbcde(NearMissTask):
    name, description = "regex_abcde", "does it match a+b+c+d+e+"
    question, test_size = "Is {} a run of each of the first five letters , in order ?", 2000
    hard_lengths, long_lengths = range(10, 31), range(31, 61)
    fault = "two unlike neighbours swap"

    def solve(self, symbols: Symbols) -> int:
        return int(bool(re.fullmatch("a+b+c+d+e+", "".join(symbols))))

    def make(self, label: int, dice: Dice) -> Symbols:
        length = dice.between(5, 30)
        if label:
            return self.positive(length, dice)
        return self.until(0, lambda: dice.several("abcde", length))

    def positive(self, length: int, dice: Dice) -> Symbols:
        cuts = dice.distinct(range(1, length), 4)
        return ["abcde"[sum(cut <= place for cut in cuts)] for place in range(length)]

    def spoil(self, symbols: Symbols, dice: Dice) -> None:
        place = symbols.index(dice.pick("bcde"))
        symbols[place - 1], symbols[place] = symbols[place], symbols[place - 1]
