"""Defines the procedural tasks of Jiang and colleagues, such as sorting or simulating a stack.

A row has an input, the separator `#`, and the output. Only the output is trained on.
"""

from collections.abc import Callable

import numpy as np

from tilt_hf.seeding import Dice
from tilt_hf.synthetic.language import LanguageSettings, Sentences, Span
from tilt_hf.synthetic.lessons import Lesson
from tilt_hf.tokens import FIRST_WORD_ID, IGNORE, Ragged

# These are the indices of the words `#` and `pop`, counted from the end of the vocabulary.
MARK = -2
POP = -1
# A problem is an input and its output.
Problem = tuple[list[int], list[int]]
# A procedure draws a problem, given the words that it may use and the length of the input.
Procedure = Callable[[Dice, range, int], Problem]


def _function_of_words(solve: Callable[[list[int]], list[int]]) -> Procedure:
    def procedure(dice: Dice, words: range, size: int) -> Problem:
        drawn = dice.several(words, size)
        return drawn, solve(drawn)

    return procedure


def _union(dice: Dice, words: range, size: int) -> Problem:
    first, second = (dice.several(words, (size - 1) // 2) for _ in range(2))
    return [*first, MARK, *second], list(dict.fromkeys(first + second))


def _delete(dice: Dice, words: range, size: int) -> Problem:
    drawn = dice.several(words, max(2, size - 2))
    position = drawn.index(dice.pick(drawn))
    return [*drawn, MARK, drawn[position]], drawn[:position] + drawn[position + 1 :]


def _stack(dice: Dice, words: range, size: int) -> Problem:
    steps: list[int] = []
    stack: list[int] = []
    unused = dice.distinct(words, min(size, len(words)))
    for step in range(size):
        pushes = dice.chance(0.75 if 3 * step < 2 * size else 0.25)
        if unused and (pushes or not stack):
            stack.append(unused.pop())
            steps.append(stack[-1])
        elif stack:
            stack.pop()
            steps.append(POP)
    return steps, stack[::-1]


PROCEDURES: dict[str, tuple[str, Procedure]] = {
    "identity": ("the same words", _function_of_words(list)),
    "reverse": ("the words backwards", _function_of_words(lambda words: words[::-1])),
    "sort": ("the words in order", _function_of_words(sorted)),
    "set": ("each word's first occurrence", _function_of_words(lambda w: list(dict.fromkeys(w)))),
    "union": ("the union of two lists", _union),
    "delete": ("the words without the first occurrence of a given word", _delete),
    "stack": ("what pushes and pops leave on a stack, top first", _stack),
}


class Procedural(Lesson):
    """A language whose rows are the input and the output of a simple procedure, such as sorting.

    A row length of 2n + 1 gives an input of n tokens. The output may be shorter than the input.
    """

    shortest = 6

    def __init__(self, name: str, settings: LanguageSettings) -> None:
        super().__init__(settings)
        output, self.procedure = PROCEDURES[name]
        self.description = f"an input, #, and the targets, which are {output}"
        self.words += ["#", "pop"]

    @property
    def longest(self) -> int:
        return max(super().longest, 7)

    def generate(self, span: Span) -> Sentences:
        rows = []
        labels = []
        lengths = self.lengths(span.draws("length", 1)[:, 0]).tolist()
        for dice, length in zip(span.dice(), lengths, strict=True):
            inputs, output = self.procedure(
                dice, range(len(self.words) - 2), max(3, (length - 1) // 2)
            )
            rows.append(
                [FIRST_WORD_ID + word % len(self.words) for word in (*inputs, MARK, *output)]
            )
            labels += [IGNORE] * (len(inputs) + 1) + rows[-1][len(inputs) + 1 :]
        return Sentences(
            Ragged.from_rows(rows), np.full(len(labels), -1, np.int32), np.array(labels, np.int32)
        )
