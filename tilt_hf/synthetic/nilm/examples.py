"""Dividing a task's inputs among balanced splits that have none in common.

Inputs are drawn in rounds: one new problem for each class. Rounds go to the splits in a fixed
cycle, so no split's rows depend on any split's size, and a smaller split is a prefix of a larger.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from itertools import count

from tilt_hf.errors import checked_number, require, unknown_name
from tilt_hf.seeding import Dice
from tilt_hf.storage import Json
from tilt_hf.synthetic.language import WORD_RULE, is_word
from tilt_hf.synthetic.nilm.registry import HARD, NILM_TASKS, get_task
from tilt_hf.synthetic.nilm.task import NearMissTask, NilmTask, Symbols
from tilt_hf.tokens import LONG, SPLITS
from tilt_hf.user_code import import_path

MAX_EXAMPLES = 1_000_000
_CYCLE = (*SPLITS, *["train"] * 9)  # the paper's 10 : 1 : 1
_TRIES = 2000  # draws of nothing new, after which a class has no inputs left

Draw = Callable[[], dict[int, Symbols]]  # inputs by label, to be kept or rejected together


class NilmExamples:
    """One config of NILM under one seed."""

    def __init__(self, name: str | type[NilmTask], seed: int = 0) -> None:
        name = str(import_path(name))
        self.task = get_task(name)
        self.given, self.seed = name, checked_number("seed", seed, int, 0)
        self.name = name if name in NILM_TASKS else self.task.name
        self.sizes = {"train": 10_000, "validation": 1000, "test": self.task.test_size}
        if self.name.endswith(HARD):
            self.sizes[LONG] = self.task.test_size
        self._pools: dict[str, list[list[Symbols]]] = {
            split: [[] for _ in self.task.classes] for split in self.sizes
        }
        self._rounds = dict.fromkeys(self.sizes, 0)
        self._generators = dict.fromkeys(SPLITS, self._fill_pools(_CYCLE))
        self._generators[LONG] = self._fill_pools((LONG,))

    def __reduce__(self) -> tuple[object, ...]:
        """A copy for another process starts again from the name, and gives the same rows."""
        return type(self), (self.given, self.seed)

    def rows(self, split: str, start: int, stop: int) -> list[Json]:
        """Rows come in runs that hold each class once. A class with too few inputs repeats them."""
        if split not in self.sizes:
            raise unknown_name("split", split, self.sizes)
        require(
            stop <= MAX_EXAMPLES, f"A split of NILM may have at most {MAX_EXAMPLES:,} examples."
        )
        labels = range(len(self.task.classes))
        rounds = math.ceil(stop / len(labels))
        dice = Dice.seeded(self.seed, self.name, split, "order")
        while self._rounds[split] < rounds:
            next(self._generators[split])
        order = [(index, label) for index in range(rounds) for label in dice.shuffled(labels)]
        rows = []
        for index, label in order[start:stop]:
            pool = self._pools[split][label]
            require(pool, f"{self.name} has too few inputs of class {label} to fill three splits.")
            symbols = pool[index % len(pool)]
            rows.append(
                {"text": self.task.text(symbols), "input": " ".join(symbols), "label": label}
            )
        return rows

    def _fill_pools(self, cycle: tuple[str, ...]) -> Iterator[None]:
        seen: set[Hashable] = set()
        draws = self._draws(is_long=LONG in cycle)
        for index in count():
            split = cycle[index % len(cycle)]
            for draw in list(draws):
                for inputs in (draw() for _ in range(_TRIES)):
                    problems = set(map(self.task.problem, inputs.values()))
                    if seen.isdisjoint(problems):
                        seen |= problems
                        for label, symbols in inputs.items():
                            self._pools[split][label].append(symbols)
                        break
                else:
                    draws.remove(draw)
            self._rounds[split] += 1
            yield

    def _draws(self, *, is_long: bool) -> list[Draw]:
        task, dice = self.task, Dice.seeded(self.seed, self.name, LONG if is_long else "inputs")
        if not (self.name.endswith(HARD) and isinstance(task, NearMissTask)):

            def single(label: int) -> dict[int, Symbols]:
                symbols = task.make(label, dice)
                return {label: _checked(task, symbols, label) if task.address else symbols}

            return [partial(single, label) for label in range(len(task.classes))]

        def pair() -> dict[int, Symbols]:
            """Of one length, so the classes keep the same lengths as short inputs run out."""
            length = dice.pick(task.long_lengths if is_long else task.hard_lengths)
            return {0: task.near_miss(length, dice), 1: task.positive(length, dice)}

        return [pair]


def _checked(task: NilmTask, symbols: Symbols, label: int) -> Symbols:
    """What a user's task made. A wrong label would otherwise pass for a hard example."""
    require(
        isinstance(symbols, list) and symbols and all(map(is_word, symbols)),
        f"{task.address}: make gave {symbols!r:.80}, but an input is a list of words. "
        f"{WORD_RULE.capitalize()}.",
    )
    require(
        (solved := task.solve(symbols)) == label,
        f"{task.address}: make gave {' '.join(symbols)!r:.80} for the label {label}, but solve "
        f"says {solved!r}.",
    )
    return symbols
