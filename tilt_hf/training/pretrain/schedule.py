"""What each step of pretraining trains on, at what rate, and when the run ends."""

from collections.abc import Callable
from itertools import accumulate, pairwise

from transformers import PreTrainedModel

from tilt_hf.adapters import adapter_for
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.data.batches import Batch, labelled_batch
from tilt_hf.data.pretraining.objectives import PretrainingData
from tilt_hf.storage import Json
from tilt_hf.synthetic.curriculum import Curriculum
from tilt_hf.synthetic.language import Span
from tilt_hf.tasks.task import evaluation_mode
from tilt_hf.tokens import IGNORE
from tilt_hf.training.engine.optimization import DECAY_FRACTION, LearningRateSchedule

_EXTENSION_POINT = (
    1 - DECAY_FRACTION
)  # of a stage's steps, where a trapezoid's rate would begin to fall
_CHECKS_PER_STAGE, _MAX_EXTENSION = (
    12,
    3,
)  # checks in a stage's own length, and how many such lengths
_CHECKED_TOKENS = 8192


def training_schedule(settings: PretrainConfig, data: PretrainingData) -> "TrainingSchedule":
    language = getattr(data.source, "language", None)
    if isinstance(language, Curriculum):
        return StagedSchedule(settings, language)
    return TrainingSchedule(settings, data.batch)


class TrainingSchedule:
    """One schedule over one stream of batches."""

    def __init__(self, settings: PretrainConfig, batch: Callable[[int], Batch]) -> None:
        self.settings, self.batch = settings, batch
        self.lr_schedule = LearningRateSchedule.from_settings(settings, settings.max_steps)

    def resume(self, state: Json) -> None:
        """`state` is the loop's, which a checkpoint keeps."""

    @property
    def steps(self) -> int:
        return self.settings.max_steps

    def rate(self, step: int) -> float:
        return self.settings.learning_rate * self.lr_schedule(step)

    def next_check(self, done: int) -> int:
        """Batches may be made ahead up to this step, after which `review` may change the course."""
        return self.steps

    def evaluate(self, done: int, model: PreTrainedModel) -> str | None:
        """Returns what to tell the user, if anything."""
        return None

    def outcome(self, done: int, model: PreTrainedModel) -> Json:
        """For the results of the run, or of its snapshot after `done` steps."""
        return {}


class StagedSchedule(TrainingSchedule):
    """Each stage has a schedule of its own, which stands still while it waits for its lesson."""

    def __init__(self, settings: PretrainConfig, curriculum: Curriculum) -> None:
        super().__init__(settings, self._batch)
        self.curriculum, self.stages = curriculum, curriculum.stages
        totals = [0, *accumulate(stage.steps for stage in self.stages)]
        ends = [round(settings.max_steps * total / totals[-1]) for total in totals]
        self.planned = [stop - start for start, stop in pairwise(ends)]
        self.waited = [0] * len(self.stages)

    def resume(self, state: Json) -> None:
        self.waited = state.setdefault("waited", self.waited)

    @property
    def steps(self) -> int:
        return sum(self.planned) + sum(self.waited)

    def _locate(self, step: int) -> tuple[int, int, int]:
        """A step's stage, its number there, and its number on that stage's schedule."""
        for stage, (planned, waited) in enumerate(zip(self.planned, self.waited, strict=True)):
            if step < planned + waited:
                return stage, step, max(min(step, int(_EXTENSION_POINT * planned)), step - waited)
            step -= planned + waited
        raise IndexError(step)

    def _batch(self, step: int) -> Batch:
        stage, own, scheduled = self._locate(step)
        progress = scheduled / self.planned[stage]
        rows = self.curriculum.rows_per_step(stage, progress, self.settings.batch_size)
        span = Span(self.settings.data_seed, f"train {own}", 0, rows)
        made = self.curriculum.step_rows(stage, progress, span)
        return labelled_batch(made.ids, made.targets)

    def rate(self, step: int) -> float:
        stage, _, scheduled = self._locate(step)
        return self.settings.learning_rate * LearningRateSchedule.from_settings(
            self.settings, self.planned[stage]
        )(scheduled)

    def _next_checks(self) -> dict[int, int]:
        """The stages that may wait, by the step after which each is next checked."""
        starts = [0, *accumulate(map(sum, zip(self.planned, self.waited, strict=True)))]
        return {
            starts[k] + int(_EXTENSION_POINT * self.planned[k]) + self.waited[k]: k
            for k, stage in enumerate(self.stages)
            if stage.until and self.planned[k] >= _CHECKS_PER_STAGE
        }

    def next_check(self, done: int) -> int:
        return min([step for step in self._next_checks() if step > done], default=self.steps)

    def evaluate(self, done: int, model: PreTrainedModel) -> str | None:
        if (k := self._next_checks().get(done)) is None:
            return None
        accuracy, name = self._accuracy(k, model), self.curriculum.parts[k].name
        waits = (
            accuracy < (self.stages[k].until or 0)
            and self.waited[k] < _MAX_EXTENSION * self.planned[k]
        )
        self.waited[k] += self.planned[k] // _CHECKS_PER_STAGE if waits else 0
        return f"step {done:,}: {name} is {accuracy:.0%} right{', so it goes on' if waits else ''}"

    def _accuracy(self, stage: int, model: PreTrainedModel) -> float:
        rows = max(1, _CHECKED_TOKENS // self.curriculum.row_length(stage, _EXTENSION_POINT))
        span = Span(self.settings.data_seed, "validation", 0, rows)
        made = self.curriculum.step_rows(stage, _EXTENSION_POINT, span, lesson=True)
        batch = labelled_batch(made.ids, made.targets)
        with evaluation_mode(model):
            hits = adapter_for(model.config).score_tokens(model, batch)[1]
        return float(hits[batch["labels"] != IGNORE].float().mean())

    def outcome(self, done: int, model: PreTrainedModel) -> Json:
        stages, warnings = [], []
        for k, (stage, part) in enumerate(zip(self.stages, self.curriculum.parts, strict=True)):
            steps, accuracy = min(done, self.planned[k] + self.waited[k]), self._accuracy(k, model)
            is_over, done = steps == self.planned[k] + self.waited[k], done - steps
            stages.append({"source": part.address, "steps": steps, "final_accuracy": accuracy})
            gave_up = (
                self.waited[k] >= _MAX_EXTENSION * self.planned[k]
                or self.planned[k] < _CHECKS_PER_STAGE
            )
            if stage.until and is_over and gave_up and accuracy < stage.until:
                warnings.append(
                    f"The model never learned the lesson {part.name}: it is {accuracy:.0%} right, "
                    f"short of {stage.until:.0%}. Try more steps, or another learning_rate."
                )
        return {"stages": stages, "warnings": warnings}
