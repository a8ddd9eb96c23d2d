"""The tasks about numbers."""

import re
import statistics
from collections import Counter
from collections.abc import Hashable
from fractions import Fraction
from functools import cache
from typing import ClassVar

from tilt_hf.seeding import Dice
from tilt_hf.synthetic.nilm.task import DIGITS, NilmTask, Symbols

_LARGEST_OPERAND, _REACH = 10_000, 15


class Odd(NilmTask):
    name, description = "odd", "is the number odd"
    question = "Is {} an odd number ?"

    def solve(self, symbols: Symbols) -> int:
        return int(symbols[0]) % 2

    def make(self, label: int, dice: Dice) -> Symbols:
        return self.until(label, lambda: [str(dice.between(1, 20_000))])


class Even(Odd):
    name, description = "even", "is the number even"
    question = "Is {} an even number ?"

    def solve(self, symbols: Symbols) -> int:
        return 1 - super().solve(symbols)


class OddEven(NilmTask):
    name, description = "odd_even", "does the word, odd or even, fit the number"
    question = "Is {} an {} number ?"

    def solve(self, symbols: Symbols) -> int:
        return int(("even", "odd")[int(symbols[0]) % 2] == symbols[-1])

    def make(self, label: int, dice: Dice) -> Symbols:
        return self.until(label, lambda: [str(dice.between(1, 20_000)), dice.pick(("odd", "even"))])

    def text(self, symbols: Symbols) -> str:
        return self.question.format(*symbols)

    def problem(self, symbols: Symbols) -> Hashable:
        return symbols[0]


class DecimalOperation(NilmTask):
    name, description = "decimal_operation", "the result of a subtraction or a division"
    question, classes = "What is {} ?", DIGITS

    def solve(self, symbols: Symbols) -> int:
        left, sign, right = self.problem(symbols)
        return _whole(left - right if sign == "-" else Fraction(left, right))

    def make(self, label: int, dice: Dice) -> Symbols:
        if label and dice.between(0, 1):  # no quotient is 0
            right = dice.between(1, _LARGEST_OPERAND // label)
            return [str(right * label), "/", str(right)]
        right = dice.between(1, _LARGEST_OPERAND - label)
        return [str(right + label), "-", str(right)]

    def text(self, symbols: Symbols) -> str:
        return super().text([{"-": "minus", "/": "divided by"}.get(s, s) for s in symbols])

    def problem(self, symbols: Symbols) -> tuple[int, str, int]:
        left, sign, right = re.split(" ([-/]) ", " ".join(symbols))
        return _value(left), sign, _value(right)


class DecimalWordOperation(DecimalOperation):
    name, description = "decimal_word_operation", "the same, with one or both operands in words"

    def make(self, label: int, dice: Dice) -> Symbols:
        symbols = super().make(label, dice)
        for place in dice.pick(((0,), (2,), (0, 2))):
            symbols[place] = _in_words()[int(symbols[place])]
        return " ".join(symbols).split()


class Mean(NilmTask):
    name, description = "mean", "the mean of up to 9 numbers"
    question, classes = "What is the mean of {} ?", DIGITS

    def solve(self, symbols: Symbols) -> int:
        return _whole(Fraction(sum(map(int, symbols)), len(symbols)))

    def make(self, label: int, dice: Dice) -> Symbols:
        # Drawing until the mean fits would give large means short lists. So start at the mean, and
        # keep redrawing two numbers under their sum.
        numbers = [label] * dice.between(2, 9)
        for step in range(4 * len(numbers)):
            one = step % len(numbers)
            other = (one + dice.between(1, len(numbers) - 1)) % len(numbers)
            total = numbers[one] + numbers[other]
            numbers[one] = dice.between(max(-_REACH, total - _REACH), min(_REACH, total + _REACH))
            numbers[other] = total - numbers[one]
        return list(map(str, numbers))

    def text(self, symbols: Symbols) -> str:
        return self.question.format(" , ".join(symbols))


class Median(Mean):
    name, description = "median", "the median of 5 to 19 numbers"
    question = "What is the median of {} ?"

    def solve(self, symbols: Symbols) -> int:
        return _whole(statistics.median(map(Fraction, symbols)))

    def make(self, label: int, dice: Dice) -> Symbols:
        half = dice.between(2, 9)
        below, above = range(-_REACH, label + 1), range(label, _REACH + 1)
        numbers = [label, *dice.several(below, half), *dice.several(above, half)]
        return list(map(str, dice.shuffled(numbers)))


class Mode(NilmTask):
    name, description = "mode", "the commonest of 3 to 20 digits"
    question, classes = "What is the mode of {} ?", DIGITS
    lengths: ClassVar = (3, 20)

    def solve(self, symbols: Symbols) -> int:
        (winner, most), *others = Counter(symbols).most_common(2)
        return -1 if others and others[0][1] == most else self.classes.index(winner)

    def make(self, label: int, dice: Dice) -> Symbols:
        length = dice.between(*self.lengths)
        while (winner := self.solve(symbols := dice.several(self.classes, length))) < 0:
            pass
        one, other = self.classes[winner], self.classes[label]
        return [{one: other, other: one}.get(symbol, symbol) for symbol in symbols]


def _whole(value: Fraction | int) -> int:
    """A result as a label, or -1, which no class has."""
    return int(value) if value == int(value) else -1


@cache
def _in_words() -> list[str]:
    from num2words import num2words

    return [re.sub("-|, ", " ", num2words(number)) for number in range(_LARGEST_OPERAND + 1)]


@cache
def _from_words() -> dict[str, int]:
    return {words: number for number, words in enumerate(_in_words())}


def _value(operand: str) -> int:
    return int(operand) if operand.isdigit() else _from_words()[operand]
