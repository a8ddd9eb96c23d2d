"""Defines generated classification tasks about numbers: parity, arithmetic and averages."""

import re
import statistics
from collections import Counter
from collections.abc import Hashable
from fractions import Fraction
from functools import cache
from typing import ClassVar

from tilt_hf.seeding import Dice
from tilt_hf.synthetic.nilm.task import DIGITS, NilmTask, Symbols

_LARGEST_OPERAND = 10_000
_MAX_MAGNITUDE = 15


class Odd(NilmTask):
    name = "odd"
    description = "is the number odd"
    question = "Is {} an odd number ?"

    def solve(self, symbols: Symbols) -> int:
        return int(symbols[0]) % 2

    def make(self, label: int, dice: Dice) -> Symbols:
        return self.until(label, lambda: [str(dice.between(1, 20_000))])


class Even(Odd):
    name = "even"
    description = "is the number even"
    question = "Is {} an even number ?"

    def solve(self, symbols: Symbols) -> int:
        return 1 - super().solve(symbols)


class OddEven(NilmTask):
    name = "odd_even"
    description = "does the word, odd or even, fit the number"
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
    name = "decimal_operation"
    description = "the result of a subtraction or a division"
    question = "What is {} ?"
    classes = DIGITS

    def solve(self, symbols: Symbols) -> int:
        left, sign, right = self.problem(symbols)
        return _as_label(left - right if sign == "-" else Fraction(left, right))

    def make(self, label: int, dice: Dice) -> Symbols:
        # A quotient is never 0, so the label 0 always comes from a subtraction.
        if label and dice.between(0, 1):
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
    name = "decimal_word_operation"
    description = "the result of a subtraction or a division, with one or both operands in words"

    def make(self, label: int, dice: Dice) -> Symbols:
        symbols = super().make(label, dice)
        for position in dice.pick(((0,), (2,), (0, 2))):
            symbols[position] = _in_words()[int(symbols[position])]
        return " ".join(symbols).split()


class Mean(NilmTask):
    name = "mean"
    description = "the mean of up to 9 numbers"
    question = "What is the mean of {} ?"
    classes = DIGITS

    def solve(self, symbols: Symbols) -> int:
        return _as_label(Fraction(sum(map(int, symbols)), len(symbols)))

    def make(self, label: int, dice: Dice) -> Symbols:
        # Drawing lists until one has the right mean would give large means only to short lists. So
        # start with every number equal to the mean, and repeatedly redraw two of the numbers
        # without changing their sum.
        numbers = [label] * dice.between(2, 9)
        for step in range(4 * len(numbers)):
            first = step % len(numbers)
            second = (first + dice.between(1, len(numbers) - 1)) % len(numbers)
            total = numbers[first] + numbers[second]
            numbers[first] = dice.between(
                max(-_MAX_MAGNITUDE, total - _MAX_MAGNITUDE),
                min(_MAX_MAGNITUDE, total + _MAX_MAGNITUDE),
            )
            numbers[second] = total - numbers[first]
        return list(map(str, numbers))

    def text(self, symbols: Symbols) -> str:
        return self.question.format(" , ".join(symbols))


class Median(Mean):
    name = "median"
    description = "the median of 5 to 19 numbers"
    question = "What is the median of {} ?"

    def solve(self, symbols: Symbols) -> int:
        return _as_label(statistics.median(map(Fraction, symbols)))

    def make(self, label: int, dice: Dice) -> Symbols:
        half = dice.between(2, 9)
        below = range(-_MAX_MAGNITUDE, label + 1)
        above = range(label, _MAX_MAGNITUDE + 1)
        numbers = [label, *dice.several(below, half), *dice.several(above, half)]
        return list(map(str, dice.shuffled(numbers)))


class Mode(NilmTask):
    name = "mode"
    description = "the commonest of 3 to 20 digits"
    question = "What is the mode of {} ?"
    classes = DIGITS
    lengths: ClassVar = (3, 20)

    def solve(self, symbols: Symbols) -> int:
        (winner, top_count), *others = Counter(symbols).most_common(2)
        return -1 if others and others[0][1] == top_count else self.classes.index(winner)

    def make(self, label: int, dice: Dice) -> Symbols:
        length = dice.between(*self.lengths)
        while (winner := self.solve(symbols := dice.several(self.classes, length))) < 0:
            pass
        # Exchange the most frequent symbol with the one that the label asks for.
        swaps = {
            self.classes[winner]: self.classes[label],
            self.classes[label]: self.classes[winner],
        }
        return [swaps.get(symbol, symbol) for symbol in symbols]


def _as_label(value: Fraction | int) -> int:
    """Return a computed number as a class label, or -1 (no class) if it is not an integer."""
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
