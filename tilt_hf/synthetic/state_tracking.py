"""Tasks that test whether a model can track a state, as defined by Delétang et al. (2023).

An example is an input followed by the tokens `=` and `?`, and its only label is the final state, at
the `?`. The published tasks also score only that state. Scoring the state after every symbol would
inflate the accuracy on long inputs, because the early states are easy. Writing the states into the
sequence would let a model work out each one from the one before.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tilt_hf.errors import checked_number
from tilt_hf.seeding import integers_below
from tilt_hf.synthetic.language import LanguageSettings, Span
from tilt_hf.synthetic.sequence_task import UNSCORED, SequenceTask
from tilt_hf.tokens import Ints

_LARGEST_CYCLE = 10_000
# The time to compute the exact chance level grows with the cube of the modulus.
_LARGEST_MODULUS = 100


class StateTracking(SequenceTask):
    """A task whose answer is the state in which a finite automaton ends.

    The task decides its own vocabulary, so `vocab_size` has no effect. `lengths` counts the
    symbols of the input, without the two tokens that ask for the answer.
    """

    published_settings: ClassVar = {"lengths": "1-40"}
    added_tokens = 2

    def __init__(self, settings: LanguageSettings, states: list[str], symbols: list[str]) -> None:
        """Build the vocabulary with the `states` first, so that state i is word i."""
        self.words = [*states, *symbols, "=", "?"]
        super().__init__(replace(settings, vocab_size=len(self.words)))

    @abstractmethod
    def inputs(self, span: Span, lengths: Ints) -> tuple[Ints, Ints, Ints]:
        """Draw random inputs, and return their symbols, their lengths and their final states.

        The symbols are an array of shape [inputs, maximum length].
        """

    @abstractmethod
    def state_distributions(self) -> Iterator[NDArray[np.float64]]:
        """Yield the distribution of the final state for inputs of length 1, 2, 3 and so on."""

    def problems(self, span: Span, lengths: Ints) -> tuple[Ints, Ints, Ints]:
        words, lengths, states = self.inputs(span, lengths)
        rows = np.arange(len(lengths))
        words[rows, lengths] = len(self.words) - 2
        words[rows, lengths + 1] = len(self.words) - 1
        answers = np.full_like(words, UNSCORED)
        answers[rows, lengths + 1] = states
        return words, answers, lengths + self.added_tokens

    @cached_property
    def chance_level(self) -> float:
        counts = self.settings.length_counts
        by_length = enumerate(islice(self.state_distributions(), max(counts)), start=1)
        weighted = sum(counts.get(length, 0) * states for length, states in by_length)
        return float(np.max(weighted) / sum(counts.values()))


class CyclicSum(StateTracking):
    """A task whose state is the sum of random steps, modulo the number of states."""

    def __init__(
        self, settings: LanguageSettings, states: list[str], steps: Mapping[str, int]
    ) -> None:
        super().__init__(settings, states, list(steps))
        self._state_count = len(states)
        self._steps = np.array(list(steps.values()), np.int8)

    def inputs(self, span: Span, lengths: Ints) -> tuple[Ints, Ints, Ints]:
        chosen = integers_below(span.draws("steps", self.longest), len(self._steps))
        is_input = np.arange(self.longest) < lengths[:, None]
        totals = np.sum(self._steps[chosen] * is_input, axis=1)
        return self._state_count + chosen, lengths, totals % self._state_count

    def state_distributions(self) -> Iterator[NDArray[np.float64]]:
        states = np.zeros(self._state_count)
        states[0] = 1
        while True:
            states = np.mean([np.roll(states, step) for step in self._steps.tolist()], axis=0)
            yield states


class ParityCheck(CyclicSum):
    """The task of deciding whether a string of bits has an even or an odd number of ones."""

    name = "parity_check"
    description = "random bits; the target says whether the number of ones is even or odd"

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(settings, ["even", "odd"], {"0": 0, "1": 1})


class CycleNavigation(CyclicSum):
    """The task of giving the position on a cycle after steps of -1, 0 and +1 from position 0."""

    name = "cycle_navigation"
    description = "steps of -1, 0 and +1 around a cycle; the target is the final position"
    options: Mapping[str, Any] = {"cycle_length": 5}

    def __init__(self, settings: LanguageSettings) -> None:
        given = settings.options["cycle_length"]
        size = checked_number("cycle_length", given, int, 2, _LARGEST_CYCLE)
        positions = [str(position) for position in range(size)]
        super().__init__(settings, positions, {"-1": -1, "+0": 0, "+1": 1})


class ModularArithmetic(StateTracking):
    """The task of evaluating an expression of +, - and * without brackets, modulo a number.

    Multiplication is done first. An expression has an odd number of symbols, so an even length is
    rounded down.
    """

    name = "modular_arithmetic"
    description = "an expression of +, - and * without brackets; the target is its remainder"
    options: Mapping[str, Any] = {"modulus": 5}
    _OPERATORS = ("+", "-", "*")
    _MINUS = _OPERATORS.index("-")
    _TIMES = _OPERATORS.index("*")

    def __init__(self, settings: LanguageSettings) -> None:
        given = settings.options["modulus"]
        self._modulus = checked_number("modulus", given, int, 2, _LARGEST_MODULUS)
        numbers = [str(number) for number in range(self._modulus)]
        super().__init__(settings, numbers, list(self._OPERATORS))

    def _read(self, total: Ints, term: Ints, operator: Ints, number: Ints) -> tuple[Ints, Ints]:
        """Read an expression's next operator and number, and return the new `total` and `term`.

        `term` is the product that is being built, and `total` is the sum of the terms before it.
        """
        multiplies = operator == self._TIMES
        factor = np.where(multiplies, term, np.where(operator == self._MINUS, -1, 1))
        total = np.where(multiplies, total, total + term)
        return total % self._modulus, factor * number % self._modulus

    def inputs(self, span: Span, lengths: Ints) -> tuple[Ints, Ints, Ints]:
        operation_counts = (lengths - 1) // 2
        width = self.longest // 2 + 1
        numbers = integers_below(span.draws("numbers", width), self._modulus)
        operators = integers_below(span.draws("operators", width), len(self._OPERATORS))
        words = np.stack([numbers, self._modulus + operators], axis=2).reshape(len(lengths), -1)

        # Past the end of its expression, a row multiplies by one, which changes nothing.
        is_past_end = np.arange(width - 1) >= operation_counts[:, None]
        operations = zip(
            np.where(is_past_end, self._TIMES, operators[:, :-1]).T.astype(np.int16, order="C"),
            np.where(is_past_end, 1, numbers[:, 1:]).T.astype(np.int16, order="C"),
            strict=True,
        )
        total: Ints = np.zeros(len(lengths), np.int16)
        term: Ints = numbers[:, 0]
        for operator, number in operations:
            total, term = self._read(total, term, operator, number)
        return words, 2 * operation_counts + 1, (total + term) % self._modulus

    def state_distributions(self) -> Iterator[NDArray[np.float64]]:
        modulus = self._modulus
        operation_count = len(self._OPERATORS) * modulus
        grid = np.indices((modulus, modulus, len(self._OPERATORS), modulus))
        next_total, next_term = self._read(*grid)
        successors = (next_total * modulus + next_term).ravel()
        values = (np.add.outer(np.arange(modulus), np.arange(modulus)) % modulus).ravel()

        # This is the joint distribution of the sum of the finished terms and the current term.
        probabilities = np.zeros(modulus * modulus)
        probabilities[:modulus] = 1 / modulus
        while True:
            answers = np.bincount(values, probabilities).astype(np.float64)
            # An even length is rounded down, so it has the answers of the odd length before it.
            yield answers
            yield answers
            shares = np.repeat(probabilities / operation_count, operation_count)
            probabilities = np.bincount(successors, shares, len(probabilities)).astype(np.float64)
