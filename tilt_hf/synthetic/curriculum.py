"""Defines curricula, which train on several languages one after another.

A training example depends only on its stage (the period spent on one language), its step within
that stage, and its position in that step's batch.
"""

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

# A stage whose rows grow longer goes through this many different lengths.
_LEVELS = 8
# When a curriculum is read as a dataset, it uses this batch size for its longest rows.
_DATASET_BATCH = 5


@dataclass(frozen=True)
class Stage:
    """One stage of a `Curriculum`: a language, and how long to train on it.

    Args:
        source: The language to train on, as a name that `--source` accepts or as a class.
        steps: The number of training steps. If a run's `max_steps` differs from the total of all
            stages, every stage is scaled by the same factor.
        length: The number of tokens in a row. With two numbers, the rows grow from the first length
            to the second during the first half of the stage.
        lesson_share: The fraction of the stage, from its start, during which the model is trained
            on the language's own `labels`. After that it is trained to predict every token.
        until: The validation accuracy on the language's own labels that the model should reach.
            Before the learning rate decays, the stage is extended until the model reaches it, by at
            most three times `steps`.

    Raises:
        TiltError: If a number is out of range.

    Examples:
        >>> from tilt_hf import Stage
        >>> Stage("phrases", steps=900, length=(40, 256), lesson_share=0.7).lengths
        (40, 256)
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
        """The sequence length at the start and at the end of this stage of the curriculum."""
        return (self.length, self.length) if isinstance(self.length, int) else self.length


class Curriculum(Language):
    """Pretraining data that consists of several artificial languages, one after another.

    To write your own, define a subclass with `stages`. Words that are spelled the same in several
    stages share one id, and the setting `max_length` limits the length of all rows. When a
    curriculum is loaded as a dataset, the training split has the stages in order, followed by more
    rows of the last stage. The validation and test splits come from the last stage.

    Attributes:
        stages: The `Stage` objects, in the order of training.

    Raises:
        TiltError: If the subclass has no stages, or if the setting `pack_length` is given.

    Examples:
        >>> from tilt_hf import Curriculum, Stage
        >>> class BracketsThenRepeats(Curriculum):
        ...     stages = (Stage("dyck", 100, length=32), Stage("repeats", 600, length=40))
    """

    stages: ClassVar[Sequence[Stage]] = ()
    has_labels = True
    uses = frozenset()

    def __init__(self, settings: LanguageSettings) -> None:
        super().__init__(settings)
        require(
            self.stages,
            f"The curriculum {type(self).__name__} has no stages. Set its attribute `stages` to a "
            "list of Stage objects.",
        )
        require(
            not settings.pack_length,
            "pack_length cannot be used with a curriculum, because each stage sets the length of "
            "its rows. To limit that length, use max_length.",
        )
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
        length = max(max(stage.lengths) for stage in self.stages)
        return min(length, self.settings.max_length or length)

    def identity(self) -> Json:
        stages = [
            [part.address, part.full_identity(), *astuple(stage)[1:]]
            for part, stage in zip(self.parts, self.stages, strict=True)
        ]
        settings = {
            k: v for k, v in super().identity().items() if k in ("vocab_size", "seed", "sha256")
        }
        return settings | {"max_length": self.longest, "stages_sha256": value_digest(stages)}

    def row_length(self, stage: int, progress: float) -> int:
        """Return the sequence length when the fraction `progress` of a curriculum stage is over.

        If the length grows during the stage, it reaches its maximum halfway through.
        """
        first, last = self.stages[stage].lengths
        level = min(_LEVELS - 1, int(2 * progress * (_LEVELS - 1)))
        return min(self.longest, round(first * (last / first) ** (level / (_LEVELS - 1))))

    def rows_per_step(self, stage: int, progress: float, batch_size: int) -> int:
        """Return the batch size when the fraction `progress` of a curriculum stage is over.

        Shorter sequences come in larger batches, so that every step has about as many tokens.
        """
        return batch_size * max(1, round(self.longest / self.row_length(stage, progress)))

    def _language_at(self, stage: int, length: int) -> Language:
        from tilt_hf.synthetic.lessons import Lesson
        from tilt_hf.synthetic.registry import get_language

        source = self.stages[stage].source
        settings = {"vocab_size": self.settings.vocab_size, "seed": self.settings.seed}
        language = get_language(source, **settings)
        if isinstance(language, Lesson):
            return get_language(source, lengths=length, **settings)
        if isinstance(language, SequenceTask):
            return get_language(source, lengths=length - language.added_tokens, **settings)
        return get_language(source, pack_length=length, **settings)

    def step_rows(
        self, stage: int, progress: float, span: Span, *, lesson: bool = False
    ) -> Sentences:
        """Generate training sequences for when the fraction `progress` of a stage is over.

        `span` gives the indices of the sequences. A stage may start by training only on the labels
        that its language provides, and later switch to predicting every token. With `lesson=True`,
        the language's labels are kept even after that switch.
        """
        language = self._language(stage, self.row_length(stage, progress))
        sentences = language.generate(replace(span, split=f"{span.split} of stage {stage}"))
        if sentences.labels is None or not (lesson or progress < self.stages[stage].lesson_share):
            sentences = replace(sentences, labels=sentences.ids.values)
        return sentences.renumbered(np.array([self._word_ids[word] for word in language.words]))

    @cached_property
    def _steps(self) -> tuple[list[tuple[int, int]], list[int]]:
        """Return each training step's (stage, step in stage) and its first example's index."""
        steps = [(k, step) for k, stage in enumerate(self.stages) for step in range(stage.steps)]
        sizes = (self.rows_per_step(k, s / self.stages[k].steps, _DATASET_BATCH) for k, s in steps)
        return steps, [0, *accumulate(sizes)]

    def generate(self, span: Span) -> Sentences:
        steps, starts = self._steps
        last = len(self.stages) - 1
        parts = []
        if span.split != "train":
            return self.step_rows(last, 0.999, span)
        for index, group in groupby(
            range(span.start, span.stop), lambda row: bisect(starts, row) - 1
        ):
            rows = [row - starts[index] for row in group]
            stage, step = steps[index] if index < len(steps) else (last, self.stages[last].steps)
            step_span = Span(span.seed, f"train {step}", rows[0], rows[-1] + 1)
            parts.append(
                self.step_rows(stage, min(0.999, step / self.stages[stage].steps), step_span)
            )
        return Sentences.concatenate(parts)


class Copying(Curriculum):
    """A curriculum of three artificial languages that teach a model to copy from its context.

    `warm_start` pretrains on it.
    """

    description = "a curriculum that teaches copying from the context: the warm start's lessons"
    stages = (
        Stage("previous_word", 100, 32),
        Stage("repeats", 600, 40, until=0.6),
        Stage("phrases", 900, (40, 256), lesson_share=0.7),
    )
