"""This module solves each NILM task from its English question, sharing no code with tilt_hf.

The same functions read our `text` and the questions in the files that the authors released.
"""

import re

SMALL = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
fifteen sixteen seventeen eighteen nineteen"""
TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
WORDS = {word: value for value, word in enumerate(SMALL.split())}
WORDS |= {word: 20 + 10 * index for index, word in enumerate(TENS.split())}


def numbers(text):
    return [int(number) for number in re.findall(r"-?\d+", text)]


def letters(text):
    """Return the longest run of space-separated single characters, without the spaces."""
    return max(re.findall(r"(?:(?<!\S)[\w-](?!\S) *)+", text), key=len).replace(" ", "")


def operand(text):
    total = part = 0
    for word in text.split():
        if word == "thousand":
            total = total + 1000 * part
            part = 0
        elif word == "hundred":
            part *= 100
        else:
            part += int(word) if word.isdigit() else WORDS.get(word, 0)
    return total + part


def operation(text):
    left, sign, right = re.split("(minus|divided by)", text)
    return operand(left) - operand(right) if sign == "minus" else operand(left) / operand(right)


def fits(text):
    return (str(numbers(text)[0])[-1] in "13579") == ("odd" in text)


def winner(items, kinds):
    counts = [items.count(kind) for kind in kinds]
    return counts.index(max(counts)) if counts.count(max(counts)) == 1 else None


def middle(values):
    values = list(values)
    while len(values) > 2:
        values.remove(max(values))
        values.remove(min(values))
    return sum(values) / len(values)


def runs_in_order(string):
    return [letter for at, letter in enumerate(string) if letter != string[at - 1 : at]] == list(
        "abcde"
    )


def anagram(text):
    left, right = (letters(side) for side in text.split(" and "))
    return all(left.count(letter) == right.count(letter) for letter in left + right)


def palindrome(text):
    string = letters(text.replace(" a palindrome ?", ""))
    return all(string[at] == string[-1 - at] for at in range(len(string)))


def tautonym(text):
    return bool(re.fullmatch(r"(\w+)-\1", letters(text.replace(" a tautonym", ""))))


SOLVERS = {
    "odd": fits,
    "even": fits,
    "odd_even": fits,
    "decimal_operation": operation,
    "decimal_word_operation": operation,
    "mean": lambda text: sum(numbers(text)) / len(numbers(text)),
    "median": lambda text: middle(numbers(text)),
    "mode": lambda text: winner(numbers(text), range(10)),
    "regex_012": lambda text: letters(text).rstrip("2").endswith("0"),
    "regex_abcde": lambda text: runs_in_order(letters(text.replace(" a run of", ""))),
    "palindrome": palindrome,
    "anagram": anagram,
    "isogram": lambda text: not re.search(r"(.).*\1", letters(text)),
    "tautonym": tautonym,
    "length": lambda text: len(letters(text)) - 1,
    "unique_count": lambda text: sum(letter in letters(text) for letter in "abcdefghij") - 1,
    "parity": lambda text: 2 * sum(numbers(text)) == len(numbers(text)),
    "vowels": lambda text: not re.search("[^aeiou]", letters(text)),
    "max_frequent": lambda text: winner(letters(text), "abcdefghij"),
}
