"""Languages in stages. A row's address is its stage, its step there, and its place in the step."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property
from itertools import accumulate, groupby
from typing import ClassVar

import numpy as np

from tilt_hf.errors import checked_number, require
from tilt_hf.storage import Json, value_digest
from tilt_hf.synthetic.language import Language, LanguageSettings, Sentences, Span
from tilt_hf.synthetic.sequence_task import SequenceTask
from tilt_hf.tokens import FIRST_WORD_ID

_LEVELS = 8  # of length, in a stage whose rows grow
_DATASET_BATCH = 5  # rows of the longest kind in a step, when it is read as a dataset


@dataclass(frozen=True)
class Stage:
    """One stage of a `Curriculum`.

    Args:
        source: A language, as `--source` names it, or its class.
        steps: Its steps. A run of another length scales those of all stages alike.
        length: The tokens of a row, or two numbers for rows that grow from one to the other.
        lesson_share: For this first share of the stage the targets are the language's own choice,
            and after it every token. With 0, they always are every token.
        until: The accuracy on its own targets to reach. The stage waits for it, before its
            learning rate falls, for at most three times its steps.
    """

    source: str | type[Language]
    steps: int
    length: int | tuple[int, int]
    lesson_share: float = 1.0
    until: float | None = None

    def __post_init__(self) -> None:
        checked_number("A stage's steps", self.steps, int, 1)
        checked_number("A stage's lesson_share", self.lesson_share, float, 0, 1)
        checked_number("A stage's until", self.until or 0, float, 0, 1)
        for length in self.lengths:
            checked_number("A stage's length", length, int, 2)

    @property
    def lengths(self) -> tuple[int, int]:
        return (self.length, self.length) if isinstance(self.length, int) else self.length


class Curriculum(Language):
    """Languages in order. To add your own, give a subclass `stages`.

    Stages share the words that they spell alike. `max_length` caps their rows. As a dataset, the
    training split is the stages in order and then more of the last, and the others are the last.
    """

    stages: ClassVar[Sequence[Stage]] = ()
    has_labels = True
    uses = frozenset()

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(settings)
        require(self.stages, f"{type(self).__name__} needs a list of stages.")
        require(not settings.pack_length, "A curriculum sets its own lengths. Use max_length.")
        self._language = cache(self._language_at)
        self.parts = [self._language(k, self.row_length(k, 1)) for k in range(len(self.stages))]
        self.words = list(dict.fromkeys(word for part in self.parts for word in part.words))
        self._word_ids = {word: index for index, word in enumerate(self.words, FIRST_WORD_ID)}

    def __reduce__(self) -> tuple[object, ...]:
        return (
            type(self),
            (self.settings,),
            {k: v for k, v in vars(self).items() if k != "_language"},
        )

    @property
    def longest(self) -> int:
        most = max(max(stage.lengths) for stage in self.stages)
        return min(most, self.settings.max_length or most)

    def identity(self) -> Json:
        stages = [
            [part.address, part.full_identity(), *astuple(stage)[1:]]
            for part, stage in zip(self.parts, self.stages, strict=True)
        ]
        kept = {
            k: v for k, v in super().identity().items() if k in ("vocab_size", "seed", "sha256")
        }
        return kept | {"max_length": self.longest, "stages_sha256": value_digest(stages)}

    def row_length(self, stage: int, progress: float) -> int:
        """Rows reach their full length when half of the stage is over."""
        first, last = self.stages[stage].lengths
        level = min(_LEVELS - 1, int(2 * progress * (_LEVELS - 1)))
        return min(self.longest, round(first * (last / first) ** (level / (_LEVELS - 1))))

    def rows_per_step(self, stage: int, progress: float, batch_size: int) -> int:
        """Shorter rows come in larger batches, of about as many tokens."""
        return batch_size * max(1, round(self.longest / self.row_length(stage, progress)))

    def _language_at(self, stage: int, length: int) -> Language:
        from tilt_hf.synthetic.lessons import Lesson
        from tilt_hf.synthetic.registry import get_language

        source = self.stages[stage].source
        given = {"vocab_size": self.settings.vocab_size, "seed": self.settings.seed}
        language = get_language(source, **given)
        if isinstance(language, Lesson):
            return get_language(source, lengths=length, **given)
        if isinstance(language, SequenceTask):
            return get_language(source, lengths=length - language.added_tokens, **given)
        return get_language(source, pack_length=length, **given)

    def step_rows(
        self, stage: int, progress: float, span: Span, *, lesson: bool = False
    ) -> Sentences:
        """The rows of `span` at that point of a stage. `lesson` keeps its own targets."""
        language = self._language(stage, self.row_length(stage, progress))
        made = language.generate(replace(span, split=f"{span.split} of stage {stage}"))
        if made.labels is None or not (lesson or progress < self.stages[stage].lesson_share):
            made = replace(made, labels=made.ids.values)
        return made.renumbered(np.array([self._word_ids[word] for word in language.words]))

    @cached_property
    def _steps(self) -> tuple[list[tuple[int, int]], list[int]]:
        """Each step's stage and number there, and the dataset's row at which it starts."""
        steps = [(k, step) for k, stage in enumerate(self.stages) for step in range(stage.steps)]
        sizes = (self.rows_per_step(k, s / self.stages[k].steps, _DATASET_BATCH) for k, s in steps)
        return steps, [0, *accumulate(sizes)]

    def generate(self, span: Span) -> Sentences:
        (steps, starts), last, parts = self._steps, len(self.stages) - 1, []
        if span.split != "train":
            return self.step_rows(last, 0.999, span)
        for index, group in groupby(
            range(span.start, span.stop), lambda row: bisect(starts, row) - 1
        ):
            rows = [row - starts[index] for row in group]
            stage, step = steps[index] if index < len(steps) else (last, self.stages[last].steps)
            own = Span(span.seed, f"train {step}", rows[0], rows[-1] + 1)
            parts.append(self.step_rows(stage, min(0.999, step / self.stages[stage].steps), own))
        return Sentences.concatenate(parts)


class Copying(Curriculum):
    description = "a curriculum that teaches copying from the context: the warm start's lessons"
    stages = (
        Stage("previous_word", 100, 32),
        Stage("repeats", 600, 40, until=0.6),
        Stage("phrases", 900, (40, 256), lesson_share=0.7),
    )
