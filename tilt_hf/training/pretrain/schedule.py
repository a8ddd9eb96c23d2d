"""This module decides each pretraining step's batch and learning rate, and when the run ends."""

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

# A stage is extended at this fraction of its steps, where a trapezoid schedule starts to decay.
_EXTENSION_POINT = 1 - DECAY_FRACTION
_CHECKS_PER_STAGE = 12  # A failed check adds the stage's planned steps divided by this number.
_MAX_EXTENSION = 3  # A stage stops growing once its extra steps are this multiple of its plan.
_CHECKED_TOKENS = 8192


def training_schedule(settings: PretrainConfig, data: PretrainingData) -> "TrainingSchedule":
    """Return a `StagedSchedule` if the data is a curriculum, or else a `TrainingSchedule`."""
    language = getattr(data.source, "language", None)
    if isinstance(language, Curriculum):
        return StagedSchedule(settings, language)
    return TrainingSchedule(settings, data.batch)


class TrainingSchedule:
    """This schedule runs `max_steps` steps on one stream of batches, with one warm-up and decay."""

    def __init__(self, settings: PretrainConfig, batch: Callable[[int], Batch]) -> None:
        self.settings = settings
        self.batch = batch
        self.lr_schedule = LearningRateSchedule.from_settings(settings, settings.max_steps)

    def resume(self, state: Json) -> None:
        """Restore the schedule from the training loop's state, which each checkpoint saves."""

    @property
    def steps(self) -> int:
        return self.settings.max_steps

    def rate(self, step: int) -> float:
        """Return the learning rate of a step."""
        return self.settings.learning_rate * self.lr_schedule(step)

    def next_check(self, done: int) -> int:
        """Return the next step after `done` at which `evaluate` may change the schedule.

        A change would alter the batches that follow, so they may be prefetched only up to that
        step.
        """
        return self.steps

    def evaluate(self, done: int, model: PreTrainedModel) -> str | None:
        """Do nothing. A curriculum overrides this to test the model after `done` steps.

        It may then return a progress message to print.
        """
        return None

    def outcome(self, done: int, model: PreTrainedModel) -> Json:
        """Return extra entries for `results.json`, for the model saved after `done` steps."""
        return {}


class StagedSchedule(TrainingSchedule):
    """This schedule runs the stages of a curriculum in turn, each with its own warm-up and decay.

    A stage may have a target accuracy. If the model has not reached it when the learning rate would
    start to decay, the stage gets extra steps, during which the learning rate does not change.
    """

    def __init__(self, settings: PretrainConfig, curriculum: Curriculum) -> None:
        super().__init__(settings, self._batch)
        self.curriculum = curriculum
        self.stages = curriculum.stages
        totals = [0, *accumulate(stage.steps for stage in self.stages)]
        ends = [round(settings.max_steps * total / totals[-1]) for total in totals]
        self.planned = [stop - start for start, stop in pairwise(ends)]
        self.extra_steps = [0] * len(self.stages)

    def resume(self, state: Json) -> None:
        self.extra_steps = state.setdefault("waited", self.extra_steps)

    @property
    def steps(self) -> int:
        return sum(self.planned) + sum(self.extra_steps)

    def _locate(self, step: int) -> tuple[int, int, int]:
        """Find which stage of the curriculum a step of the whole run belongs to.

        The result is the index of the stage, the step within that stage, and the step on the
        stage's learning rate schedule. The last of these leaves out any steps that were added
        because the model had not reached the stage's target accuracy.
        """
        for stage, (planned, extra) in enumerate(zip(self.planned, self.extra_steps, strict=True)):
            if step < planned + extra:
                return stage, step, max(min(step, int(_EXTENSION_POINT * planned)), step - extra)
            step -= planned + extra
        raise IndexError(step)

    def _batch(self, step: int) -> Batch:
        stage, stage_step, scheduled = self._locate(step)
        progress = scheduled / self.planned[stage]
        rows = self.curriculum.rows_per_step(stage, progress, self.settings.batch_size)
        span = Span(self.settings.data_seed, f"train {stage_step}", 0, rows)
        examples = self.curriculum.step_rows(stage, progress, span)
        return labelled_batch(examples.ids, examples.targets)

    def rate(self, step: int) -> float:
        stage, _, scheduled = self._locate(step)
        lr_schedule = LearningRateSchedule.from_settings(self.settings, self.planned[stage])
        return self.settings.learning_rate * lr_schedule(scheduled)

    def _next_checks(self) -> dict[int, int]:
        """Map the step of each upcoming accuracy test to the index of its curriculum stage."""
        starts = [0, *accumulate(map(sum, zip(self.planned, self.extra_steps, strict=True)))]
        checks = {}
        for index, stage in enumerate(self.stages):
            if stage.until and self.planned[index] >= _CHECKS_PER_STAGE:
                first_check = starts[index] + int(_EXTENSION_POINT * self.planned[index])
                checks[first_check + self.extra_steps[index]] = index
        return checks

    def next_check(self, done: int) -> int:
        return min([step for step in self._next_checks() if step > done], default=self.steps)

    def evaluate(self, done: int, model: PreTrainedModel) -> str | None:
        """Test the model on a curriculum stage when due, and add steps if its accuracy is low."""
        if (index := self._next_checks().get(done)) is None:
            return None
        accuracy = self._accuracy(index, model)
        name = self.curriculum.parts[index].name
        is_extended = (
            accuracy < (self.stages[index].until or 0)
            and self.extra_steps[index] < _MAX_EXTENSION * self.planned[index]
        )
        self.extra_steps[index] += self.planned[index] // _CHECKS_PER_STAGE if is_extended else 0
        decision = ", so that stage is extended" if is_extended else ""
        return f"step {done:,}: the accuracy on {name} is {accuracy:.0%}{decision}"

    def _accuracy(self, stage: int, model: PreTrainedModel) -> float:
        """Return the model's accuracy on the validation examples of one stage of the curriculum."""
        rows = max(1, _CHECKED_TOKENS // self.curriculum.row_length(stage, _EXTENSION_POINT))
        span = Span(self.settings.data_seed, "validation", 0, rows)
        examples = self.curriculum.step_rows(stage, _EXTENSION_POINT, span, lesson=True)
        batch = labelled_batch(examples.ids, examples.targets)
        with evaluation_mode(model):
            hits = adapter_for(model.config).score_tokens(model, batch)[1]
        return float(hits[batch["labels"] != IGNORE].float().mean())

    def outcome(self, done: int, model: PreTrainedModel) -> Json:
        """Return each curriculum stage's steps and accuracy, and warnings of too low accuracy."""
        stages = []
        warnings = []
        for index, (stage, part) in enumerate(zip(self.stages, self.curriculum.parts, strict=True)):
            steps = min(done, self.planned[index] + self.extra_steps[index])
            accuracy = self._accuracy(index, model)
            is_over = steps == self.planned[index] + self.extra_steps[index]
            done -= steps
            stages.append({"source": part.address, "steps": steps, "final_accuracy": accuracy})
            gave_up = (
                self.extra_steps[index] >= _MAX_EXTENSION * self.planned[index]
                or self.planned[index] < _CHECKS_PER_STAGE
            )
            if stage.until and is_over and gave_up and accuracy < stage.until:
                warnings.append(
                    f"The model never learned the lesson {part.name}, a stage of the "
                    f"curriculum: its accuracy is {accuracy:.0%}, below the target of "
                    f"{stage.until:.0%}. Raise max_steps, or try another learning_rate."
                )
        return {"stages": stages, "warnings": warnings}
