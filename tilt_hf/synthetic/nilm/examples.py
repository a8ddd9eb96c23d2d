"""Generates the splits of a rule-based classification task, with balanced classes and no overlap.

Inputs are drawn in rounds, and each round has one new input for each class. The splits take turns
to receive a round, in a fixed order. A split's examples therefore do not depend on how many are
requested from any split, and asking for more only appends to them.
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
# The rounds are dealt to train, validation and test in the paper's ratio of 10 : 1 : 1.
_CYCLE = (*SPLITS, *["train"] * 9)
# After this many draws without a new input, a class is considered to have no inputs left.
_TRIES = 2000

# Such a function draws inputs, keyed by label. They are all accepted or all rejected.
Draw = Callable[[], dict[int, Symbols]]


class NilmExamples:
    """The examples of one rule-based classification task for one seed, generated on demand."""

    def __init__(self, name: str | type[NilmTask], seed: int = 0) -> None:
        name = str(import_path(name))
        self.task = get_task(name)
        self.requested_name = name
        self.seed = checked_number("seed", seed, int, 0)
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
        """Pickle only the task's name and the seed, from which a copy generates the same rows."""
        return type(self), (self.requested_name, self.seed)

    def rows(self, split: str, start: int, stop: int) -> list[Json]:
        """Return the examples of a split from index `start` up to `stop`.

        The examples come in groups that contain each class once. If a class has too few distinct
        inputs, its inputs are repeated.
        """
        if split not in self.sizes:
            raise unknown_name("split", split, self.sizes)
        require(
            stop <= MAX_EXAMPLES,
            f"A split of a NILM task may have at most {MAX_EXAMPLES:,} examples, but {stop:,} "
            "were requested.",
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
            require(
                pool,
                f"The task {self.name} has too few distinct inputs with the label {label}. It "
                "needs at least one for each of the training, validation and test splits.",
            )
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
        task = self.task
        dice = Dice.seeded(self.seed, self.name, LONG if is_long else "inputs")
        if not (self.name.endswith(HARD) and isinstance(task, NearMissTask)):

            def single(label: int) -> dict[int, Symbols]:
                symbols = task.make(label, dice)
                return {label: _validate_input(task, symbols, label) if task.address else symbols}

            return [partial(single, label) for label in range(len(task.classes))]

        def pair() -> dict[int, Symbols]:
            """Draw a negative and a positive input of the same length.

            Otherwise one class could run out of distinct short inputs before the other, and an
            input's length would give away its label.
            """
            length = dice.pick(task.long_lengths if is_long else task.hard_lengths)
            return {0: task.near_miss(length, dice), 1: task.positive(length, dice)}

        return [pair]


def _validate_input(task: NilmTask, symbols: Symbols, label: int) -> Symbols:
    """Return an input that a user's task generated, after checking its form and its label.

    Without this check, a wrongly labelled example would merely look like a hard one.
    """
    require(
        isinstance(symbols, list) and symbols and all(map(is_word, symbols)),
        f"The method make of the task {task.address} returned {symbols!r:.80}, but it must return "
        f"a non-empty list of words. {WORD_RULE.capitalize()}.",
    )
    require(
        (solved := task.solve(symbols)) == label,
        f"The method make of the task {task.address} returned {' '.join(symbols)!r:.80} for the "
        f"label {label}, but its method solve gives that input the label {solved!r}. The two must "
        "agree.",
    )
    return symbols
