"""Maps each task's name to the class that implements it, and lets users register their own."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import TypeVar

from tilt_hf.config import tasks
from tilt_hf.config.extensions import add_task
from tilt_hf.config.tasks import Metric
from tilt_hf.errors import require
from tilt_hf.tasks.answers import Answers
from tilt_hf.tasks.classification import Classification
from tilt_hf.tasks.custom import CustomTask
from tilt_hf.tasks.language_modelling import LanguageModelling
from tilt_hf.tasks.packed_text import PackedText, ScoredText
from tilt_hf.tasks.pairs import MinimalPairs
from tilt_hf.tasks.parsing import Parsing
from tilt_hf.tasks.pretraining_source import SourceLoss, SourcePairs
from tilt_hf.tasks.probing import Probing
from tilt_hf.tasks.prompting import Prompting
from tilt_hf.tasks.regression import Regression
from tilt_hf.tasks.retrieval import Retrieval
from tilt_hf.tasks.task import Task
from tilt_hf.user_code import UserCode

TaskClass = TypeVar("TaskClass", bound=type[CustomTask])

TASK_CLASSES: dict[str, type[Task]] = {
    tasks.LM.name: LanguageModelling,
    tasks.PACKED_LM.name: PackedText,
    tasks.PARSE.name: Parsing,
    tasks.PROBE.name: Probing,
    tasks.CLASSIFY.name: Classification,
    tasks.REGRESS.name: Regression,
    tasks.LM_SCORE.name: ScoredText,
    tasks.PAIRS.name: MinimalPairs,
    tasks.SOURCE_LM.name: SourceLoss,
    tasks.SOURCE_PAIRS.name: SourcePairs,
    tasks.ANSWERS.name: Answers,
    tasks.RETRIEVAL.name: Retrieval,
    tasks.PROMPT.name: Prompting,
}


def register_task(
    name: str,
    *,
    metrics: Sequence[Metric],
    objectives: Sequence[str] | None = None,
    trains: bool = True,
) -> Callable[[TaskClass], TaskClass]:
    """Return a decorator that makes a subclass of `CustomTask` available as `task=name`.

    The task works once its file has been imported. On the command line and in an experiment's YAML
    file, name that Python file under `include`. A run records a hash of the task's code, so a
    changed task counts as a different run.

    Args:
        name: The task's name. The first line of the class's docstring describes it in reports.
        metrics: The scores that reports show. The first one selects a run's best checkpoint.
        objectives: The pretraining objectives that fit it. A study pretrains with the first. The
            default is `["clm"]` for a language model's head, and otherwise `["mlm", "clm"]`.
        trains: Whether the task trains a new head. If not, it only scores a language model.

    Returns:
        The decorator, which returns the class unchanged.

    Raises:
        TiltError: If the name is that of a built-in task, or the class is not a `CustomTask`.

    Examples:
        >>> from tilt_hf import CustomTask, Metric, register_task
        >>> @register_task("tagging", metrics=[Metric("accuracy", "accuracy (%)")])
        ... class Tagging(CustomTask): ...
    """

    def register(task_class: TaskClass) -> TaskClass:
        require(
            isinstance(task_class, type) and issubclass(task_class, CustomTask),
            f"The task {name} must be a subclass of CustomTask.",
        )
        description = {
            "name": name,
            "description": (task_class.__doc__ or name).strip().splitlines()[0].rstrip("."),
            "metrics": list(map(asdict, metrics)),
            "objectives": objectives or (["clm"] if task_class.is_lm else ["mlm", "clm"]),
            "trains": trains,
        }
        add_task(description, UserCode.of(task_class))
        TASK_CLASSES[name] = task_class
        return task_class

    return register
