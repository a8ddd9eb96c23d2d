"""The targets by name."""

from tilt_hf.tasks.classification import Classification
from tilt_hf.tasks.language_modelling import LanguageModelling
from tilt_hf.tasks.parsing import Parsing
from tilt_hf.tasks.probing import Probing
from tilt_hf.tasks.task import Task

TASK_CLASSES: dict[str, type[Task]] = {
    "lm": LanguageModelling,
    "parse": Parsing,
    "probe": Probing,
    "classify": Classification,
}
