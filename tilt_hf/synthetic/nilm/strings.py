"""The tasks about strings. Case counts."""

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
    name, description = "palindrome", "does it read the same backwards"
    question, is_cased = "Is {} a palindrome ?", True
    hard_lengths, long_lengths = range(4, 16), range(16, 31)
    fault = "two unlike symbols in one half swap"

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
    name, description = "tautonym", "are the two halves equal"
    question, is_cased = "Is {} a tautonym ?", True
    hard_lengths, long_lengths = range(3, 11), range(11, 21)
    fault = "two unlike symbols in one half swap"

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
    name, description = "anagram", "do the two sides have the same letters"
    question, is_cased = "Are {} and {} anagrams ?", True
    hard_lengths, long_lengths = range(4, 16), range(16, 31)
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
        places = [place for place, symbol in enumerate(symbols) if symbol != "-"]
        symbols[dice.pick(places)] = dice.pick(LETTERS)


class Isogram(NearMissTask):
    name, description = "isogram", "does no letter repeat"
    question, is_cased = "Is {} an isogram ?", True
    hard_lengths, long_lengths = range(4, 41), range(41, 53)
    fault = "one symbol becomes a copy of another"

    def solve(self, symbols: Symbols) -> int:
        return int(len(set(symbols)) == len(symbols))

    def make(self, label: int, dice: Dice) -> Symbols:
        length = dice.between(2 - label, 52)
        if label:
            return self.positive(length, dice)
        return self.until(0, lambda: dice.several(LETTERS, length))

    def evidence(self, folded: Symbols) -> Hashable:
        # A letter seen three times is surely a repeat. One seen twice may have been a and A.
        counts = Counter(folded)
        return max(counts.values()) > 2 or (len(folded), len(counts))

    def positive(self, length: int, dice: Dice) -> Symbols:
        return dice.distinct(LETTERS, length)

    def spoil(self, symbols: Symbols, dice: Dice) -> None:
        one, other = dice.distinct(range(len(symbols)), 2)
        symbols[one] = symbols[other]


class Length(NilmTask):
    name, description = "length", "how many letters it has"
    question, classes = "How long is the string {} ?", _ONE_TO_TEN

    def solve(self, symbols: Symbols) -> int:
        return len(symbols) - 1

    def make(self, label: int, dice: Dice) -> Symbols:
        return dice.several(ascii_lowercase, label + 1)


class UniqueCount(NilmTask):
    name, description = "unique_count", "how many different letters it has"
    question, classes = "How many different letters are in {} ?", _ONE_TO_TEN

    def solve(self, symbols: Symbols) -> int:
        return len(set(symbols)) - 1

    def make(self, label: int, dice: Dice) -> Symbols:
        letters = dice.distinct(_A_TO_J, label + 1)
        return dice.shuffled(letters + dice.several(letters, dice.between(10, 30) - len(letters)))


class Parity(NearMissTask):
    name, description = "parity", "are there as many ones as zeros"
    question = "Does {} have as many ones as zeros ?"
    hard_lengths, long_lengths = range(8, 21, 2), range(22, 41, 2)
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
        place = dice.between(0, len(symbols) - 1)
        symbols[place] = "1" if symbols[place] == "0" else "0"


class Vowels(NearMissTask):
    name, description = "vowels", "has it only a, e, i, o and u"
    question = "Does {} have only vowels ?"
    hard_lengths, long_lengths = range(5, 11), range(11, 21)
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
    name, description = "max_frequent", "the commonest of 5 to 30 letters"
    question, classes = "Which letter is the most frequent in {} ?", _A_TO_J
    lengths: ClassVar = (5, 30)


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
