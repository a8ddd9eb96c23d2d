"""Defines the base classes of classification tasks whose examples are generated from a rule."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar

from tilt_hf.errors import TiltError
from tilt_hf.seeding import Dice

Symbols = list[str]
NO_YES = ("no", "yes")
DIGITS = tuple("0123456789")
_MOST_DRAWS = 1_000_000


class NilmTask(ABC):
    """The base class of classification tasks whose examples are generated from a rule.

    To write your own, define a subclass with `solve` and `make`. An input is a list of symbols,
    which are strings without spaces. tilt_hf balances the classes and keeps the splits disjoint.

    Attributes:
        classes: The names of the labels 0, 1 and so on. The default is `("no", "yes")`.
        question: The template for the column `text`, with `{}` where the input goes.
        is_cased: Whether the inputs mix upper and lower case.
        test_size: The default number of test examples.

    Examples:
        >>> from tilt_hf import NilmTask
        >>> class SameEnds(NilmTask):
        ...     def solve(self, symbols):
        ...         return int(symbols[0] == symbols[-1])
        ...
        ...     def make(self, label, dice):
        ...         return self.until(label, lambda: dice.several("abcd", 10))
    """

    name = ""
    description = ""
    # For a user's class, this is the string that names it, without any local folder.
    address = ""
    # These are the digests of a user's code, and of the modules that the code imports.
    sha256: str | None = None
    helpers_sha256: str | None = None
    question: ClassVar[str] = "{}"
    classes: ClassVar[tuple[str, ...]] = NO_YES
    is_cased: ClassVar[bool] = False
    test_size: ClassVar[int] = 1000

    @abstractmethod
    def solve(self, symbols: Symbols) -> int:
        """Compute the correct label of an input. This method defines the task.

        Args:
            symbols: The input, as a list of strings.

        Returns:
            The label, as an index into `classes`.

        Examples:
            >>> def solve(self, symbols):
            ...     return int(symbols == sorted(symbols))
        """

    @abstractmethod
    def make(self, label: int, dice: Dice) -> Symbols:
        """Generate a random input that has the given label.

        Args:
            label: The label that `solve` must give to the input.
            dice: The random generator. Use no other source of randomness.

        Returns:
            The input, as a list of strings without spaces.

        Examples:
            >>> def make(self, label, dice):
            ...     return self.until(label, lambda: dice.several("0123456789", 4))
        """

    def text(self, symbols: Symbols) -> str:
        """Format an input as the English question in the column `text`."""
        return self.question.format(" ".join(symbols))

    def problem(self, symbols: Symbols) -> Hashable:
        """Return a key that is equal for duplicate inputs, so that no two splits share an input.

        By default the key is the input itself. A task overrides this if one problem can be written
        in several ways.
        """
        return tuple(symbols)

    def evidence(self, folded: Symbols) -> Hashable:
        """Return the features of a lowercased input (`folded`) that can still predict its label.

        `tilt-hf audit` uses this to estimate the best accuracy under a tokenizer that ignores case.
        """
        return self.solve(folded)

    def until(self, label: int, draw: Callable[[], Symbols]) -> Symbols:
        """Call `draw` repeatedly until it returns an input that has the given label.

        Args:
            label: The label that `solve` must give to the input.
            draw: A function without arguments that returns a random input.

        Returns:
            The first input that has the label.

        Raises:
            TiltError: If none of a million inputs has the label.

        Examples:
            >>> def make(self, label, dice):
            ...     return self.until(label, lambda: dice.several("01", 8))
        """
        for _ in range(_MOST_DRAWS):
            if self.solve(symbols := draw()) == label:
                return symbols
        raise TiltError(
            f"The task {self.name} drew {_MOST_DRAWS:,} random inputs, and none had the label "
            f"{label}. Change its method make so that it produces this label more often."
        )


class NearMissTask(NilmTask):
    """A yes/no task that also has a harder variant, whose name ends in `_hard`.

    In that variant, each negative example is a positive example with one small change.

    Attributes:
        hard_lengths: The input lengths of the harder variant.
        long_lengths: The input lengths of that variant's split `test_long`.
        fault: A description of the change that turns a positive example into a negative one.
    """

    hard_lengths: ClassVar[Sequence[int]]
    long_lengths: ClassVar[Sequence[int]]
    fault: ClassVar[str]

    @abstractmethod
    def positive(self, length: int, dice: Dice) -> Symbols: ...

    @abstractmethod
    def spoil(self, symbols: Symbols, dice: Dice) -> None:
        """Make one small change to a positive input, in place, to turn it into a negative one.

        The input may stay positive, for example if two equal symbols are swapped.
        """

    def near_miss(self, length: int, dice: Dice) -> Symbols:
        def spoiled() -> Symbols:
            symbols = self.positive(length, dice)
            self.spoil(symbols, dice)
            return symbols

        return self.until(0, spoiled)


def swap_two(symbols: Symbols, positions: Sequence[int], dice: Dice) -> None:
    first, second = dice.distinct(positions, 2)
    symbols[first], symbols[second] = symbols[second], symbols[first]
