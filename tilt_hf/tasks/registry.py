"""The targets by name."""

from tilt_hf.tasks.language_modelling import LanguageModelling
from tilt_hf.tasks.task import Task

TASK_CLASSES: dict[str, type[Task]] = {"lm": LanguageModelling}
