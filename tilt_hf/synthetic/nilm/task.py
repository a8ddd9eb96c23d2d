"""What every NILM task is: a rule that labels an input, and a way to make an input for a label."""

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
    """A classification task. To add your own, give a subclass `solve` and `make`.

    An input is a list of symbols without spaces. `classes` names the labels, from 0 up.
    """

    name = ""
    description = ""
    address = ""  # of a user's class, with no local folder in it
    sha256: str | None = None  # of its code
    helpers_sha256: str | None = None  # of the modules that its code imports
    question: ClassVar[str] = "{}"  # with {} for the input
    classes: ClassVar[tuple[str, ...]] = NO_YES
    is_cased: ClassVar[bool] = False  # whether its inputs mix upper and lower case
    test_size: ClassVar[int] = 1000

    @abstractmethod
    def solve(self, symbols: Symbols) -> int:
        """The label that the task's definition gives."""

    @abstractmethod
    def make(self, label: int, dice: Dice) -> Symbols:
        """A random input that has this label."""

    def text(self, symbols: Symbols) -> str:
        return self.question.format(" ".join(symbols))

    def problem(self, symbols: Symbols) -> Hashable:
        """What no two splits may share: the input, or what several inputs are spellings of."""
        return tuple(symbols)

    def evidence(self, folded: Symbols) -> Hashable:
        """All that the input still says about its label once its case is lost."""
        return self.solve(folded)

    def until(self, label: int, draw: Callable[[], Symbols]) -> Symbols:
        """The first draw that has this label."""
        for _ in range(_MOST_DRAWS):
            if self.solve(symbols := draw()) == label:
                return symbols
        raise TiltError(f"{self.name}: none of {_MOST_DRAWS:,} draws had the label {label}.")


class NearMissTask(NilmTask):
    """A yes/no task with a `_hard` twin, whose negatives are positives with one small fault."""

    hard_lengths: ClassVar[Sequence[int]]
    long_lengths: ClassVar[Sequence[int]]  # of `test_long`
    fault: ClassVar[str]

    @abstractmethod
    def positive(self, length: int, dice: Dice) -> Symbols: ...

    @abstractmethod
    def spoil(self, symbols: Symbols, dice: Dice) -> None:
        """Put the fault into a positive. It may miss, as when it swaps two equal symbols."""

    def near_miss(self, length: int, dice: Dice) -> Symbols:
        def spoiled() -> Symbols:
            symbols = self.positive(length, dice)
            self.spoil(symbols, dice)
            return symbols

        return self.until(0, spoiled)


def swap_two(symbols: Symbols, places: Sequence[int], dice: Dice) -> None:
    one, other = dice.distinct(places, 2)
    symbols[one], symbols[other] = symbols[other], symbols[one]
