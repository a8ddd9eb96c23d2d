"""Defines generated classification tasks about strings, all of which are case-sensitive."""

import re
from collections import Counter
from collections.abc import Hashable
from string import ascii_letters as LETTERS
from string import ascii_lowercase
from typing import ClassVar

from tilt_hf.seeding import Dice
from tilt_hf.synthetic.nilm.numbers import Mode
from tilt_hf.synthetic.nilm.task import NearMissTask, NilmTask, Symbols, swap_two

_VOWELS = "aeiou"
_CONSONANTS = [letter for letter in ascii_lowercase if letter not in _VOWELS]
_A_TO_J = tuple("abcdefghij")
_ONE_TO_TEN = tuple(map(str, range(1, 11)))


def _sides(symbols: Symbols) -> tuple[Symbols, Symbols]:
    dash = symbols.index("-")
    return symbols[:dash], symbols[dash + 1 :]


def _two_random_sides(length: int, dice: Dice) -> Symbols:
    return [*dice.several(LETTERS, length), "-", *dice.several(LETTERS, length)]


class Palindrome(NearMissTask):
    name = "palindrome"
    description = "does it read the same backwards"
    question = "Is {} a palindrome ?"
    is_cased = True
    hard_lengths = range(4, 16)
    long_lengths = range(16, 31)
    fault = "two different symbols in one half are swapped"

    def solve(self, symbols: Symbols) -> int:
        return int(symbols == symbols[::-1])

    def make(self, label: int, dice: Dice) -> Symbols:
        if label:
            return self.positive(dice.between(1, 15), dice)
        return self.until(0, lambda: dice.several(LETTERS, dice.between(2, 15)))

    def positive(self, length: int, dice: Dice) -> Symbols:
        half = dice.several(LETTERS, length // 2)
        return half + dice.several(LETTERS, length % 2) + half[::-1]

    def spoil(self, symbols: Symbols, dice: Dice) -> None:
        half = len(symbols) // 2
        swap_two(symbols, dice.pick((range(half), range(-half, 0))), dice)


class Tautonym(NearMissTask):
    name = "tautonym"
    description = "are the two halves equal"
    question = "Is {} a tautonym ?"
    is_cased = True
    hard_lengths = range(3, 11)
    long_lengths = range(11, 21)
    fault = "two different symbols in one half are swapped"

    def solve(self, symbols: Symbols) -> int:
        left, right = _sides(symbols)
        return int(left == right)

    def make(self, label: int, dice: Dice) -> Symbols:
        length = dice.between(1, 10)
        if label:
            return self.positive(length, dice)
        return self.until(0, lambda: _two_random_sides(length, dice))

    def positive(self, length: int, dice: Dice) -> Symbols:
        half = dice.several(LETTERS, length)
        return [*half, "-", *half]

    spoil = Palindrome.spoil


class Anagram(NearMissTask):
    name = "anagram"
    description = "do the two sides have the same letters"
    question = "Are {} and {} anagrams ?"
    is_cased = True
    hard_lengths = range(4, 16)
    long_lengths = range(16, 31)
    fault = "one symbol is replaced"

    def solve(self, symbols: Symbols) -> int:
        left, right = _sides(symbols)
        return int(sorted(left) == sorted(right))

    def make(self, label: int, dice: Dice) -> Symbols:
        length = dice.between(2, 15)
        if label:
            return self.positive(length, dice)
        return self.until(0, lambda: _two_random_sides(length, dice))

    def text(self, symbols: Symbols) -> str:
        return self.question.format(*map(" ".join, _sides(symbols)))

    def positive(self, length: int, dice: Dice) -> Symbols:
        left = dice.several(LETTERS, length)
        return [*left, "-", *dice.shuffled(left)]

    def spoil(self, symbols: Symbols, dice: Dice) -> None:
        positions = [position for position, symbol in enumerate(symbols) if symbol != "-"]
        symbols[dice.pick(positions)] = dice.pick(LETTERS)


class Isogram(NearMissTask):
    name = "isogram"
    description = "does no letter repeat"
    question = "Is {} an isogram ?"
    is_cased = True
    hard_lengths = range(4, 41)
    long_lengths = range(41, 53)
    fault = "one symbol becomes a copy of another"

    def solve(self, symbols: Symbols) -> int:
        return int(len(set(symbols)) == len(symbols))

    def make(self, label: int, dice: Dice) -> Symbols:
        length = dice.between(2 - label, 52)
        if label:
            return self.positive(length, dice)
        return self.until(0, lambda: dice.several(LETTERS, length))

    def evidence(self, folded: Symbols) -> Hashable:
        # After lowercasing, a letter that occurs three times was certainly repeated. A letter that
        # occurs twice may have been "a" and "A".
        counts = Counter(folded)
        return max(counts.values()) > 2 or (len(folded), len(counts))

    def positive(self, length: int, dice: Dice) -> Symbols:
        return dice.distinct(LETTERS, length)

    def spoil(self, symbols: Symbols, dice: Dice) -> None:
        target, source = dice.distinct(range(len(symbols)), 2)
        symbols[target] = symbols[source]


class Length(NilmTask):
    name = "length"
    description = "how many letters it has"
    question = "How long is the string {} ?"
    classes = _ONE_TO_TEN

    def solve(self, symbols: Symbols) -> int:
        return len(symbols) - 1

    def make(self, label: int, dice: Dice) -> Symbols:
        return dice.several(ascii_lowercase, label + 1)


class UniqueCount(NilmTask):
    name = "unique_count"
    description = "how many different letters it has"
    question = "How many different letters are in {} ?"
    classes = _ONE_TO_TEN

    def solve(self, symbols: Symbols) -> int:
        return len(set(symbols)) - 1

    def make(self, label: int, dice: Dice) -> Symbols:
        letters = dice.distinct(_A_TO_J, label + 1)
        return dice.shuffled(letters + dice.several(letters, dice.between(10, 30) - len(letters)))


class Parity(NearMissTask):
    name = "parity"
    description = "are there as many ones as zeros"
    question = "Does {} have as many ones as zeros ?"
    hard_lengths = range(8, 21, 2)
    long_lengths = range(22, 41, 2)
    fault = "one bit flips"

    def solve(self, symbols: Symbols) -> int:
        return int(symbols.count("1") == symbols.count("0"))

    def make(self, label: int, dice: Dice) -> Symbols:
        if label:
            return self.positive(2 * dice.between(1, 10), dice)
        length = dice.between(1, 20)
        return self.until(0, lambda: dice.several("01", length))

    def positive(self, length: int, dice: Dice) -> Symbols:
        return dice.shuffled("01" * (length // 2))

    def spoil(self, symbols: Symbols, dice: Dice) -> None:
        position = dice.between(0, len(symbols) - 1)
        symbols[position] = "1" if symbols[position] == "0" else "0"


class Vowels(NearMissTask):
    name = "vowels"
    description = "has it only a, e, i, o and u"
    question = "Does {} have only vowels ?"
    hard_lengths = range(5, 11)
    long_lengths = range(11, 21)
    fault = "one vowel becomes a consonant"

    def solve(self, symbols: Symbols) -> int:
        return int(set(symbols) <= set(_VOWELS))

    def make(self, label: int, dice: Dice) -> Symbols:
        length = dice.between(3, 10)
        return self.until(
            label, lambda: dice.several(_VOWELS if label else ascii_lowercase, length)
        )

    def positive(self, length: int, dice: Dice) -> Symbols:
        return dice.several(_VOWELS, length)

    def spoil(self, symbols: Symbols, dice: Dice) -> None:
        symbols[dice.between(0, len(symbols) - 1)] = dice.pick(_CONSONANTS)


class MaxFrequent(Mode):
    name = "max_frequent"
    description = "the commonest of 5 to 30 letters"
    question = "Which letter is the most frequent in {} ?"
    classes = _A_TO_J
    lengths: ClassVar = (5, 30)


class Regex012(NearMissTask):
    name = "regex_012"
    description = "does it match [012]*02*"
    question = "Does {} end in a zero and then only twos ?"
    test_size = 2000
    hard_lengths = range(6, 21)
    long_lengths = range(21, 41)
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
    name = "regex_abcde"
    description = "does it match a+b+c+d+e+"
    question = "Is {} a run of each of the first five letters , in order ?"
    test_size = 2000
    hard_lengths = range(10, 31)
    long_lengths = range(31, 61)
    fault = "two different neighbouring symbols are swapped"

    def solve(self, symbols: Symbols) -> int:
        return int(bool(re.fullmatch("a+b+c+d+e+", "".join(symbols))))

    def make(self, label: int, dice: Dice) -> Symbols:
        length = dice.between(5, 30)
        if label:
            return self.positive(length, dice)
        return self.until(0, lambda: dice.several("abcde", length))

    def positive(self, length: int, dice: Dice) -> Symbols:
        cuts = dice.distinct(range(1, length), 4)
        return ["abcde"[sum(cut <= position for cut in cuts)] for position in range(length)]

    def spoil(self, symbols: Symbols, dice: Dice) -> None:
        position = symbols.index(dice.pick("bcde"))
        symbols[position - 1], symbols[position] = symbols[position], symbols[position - 1]
