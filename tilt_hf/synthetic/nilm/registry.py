"""Looks up generated classification tasks by name, and loads the task classes that users write."""

from itertools import cycle, islice

from tilt_hf import user_code
from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.seeding import Dice
from tilt_hf.storage import value_digest
from tilt_hf.synthetic.language import config_name
from tilt_hf.synthetic.nilm import numbers, strings
from tilt_hf.synthetic.nilm.task import NearMissTask, NilmTask

HARD = "_hard"
_TASKS: list[NilmTask] = [
    numbers.Odd(),
    numbers.Even(),
    numbers.OddEven(),
    numbers.DecimalOperation(),
    numbers.DecimalWordOperation(),
    numbers.Mean(),
    numbers.Median(),
    numbers.Mode(),
    strings.Regex012(),
    strings.RegexAbcde(),
    strings.Palindrome(),
    strings.Anagram(),
    strings.Isogram(),
    strings.Tautonym(),
    strings.Length(),
    strings.UniqueCount(),
    strings.Parity(),
    strings.Vowels(),
    strings.MaxFrequent(),
]
NILM_TASKS = {task.name: task for task in _TASKS} | {
    task.name + HARD: task for task in _TASKS if isinstance(task, NearMissTask)
}


def is_task(name: str) -> bool:
    """Return whether `name` is a generated classification task rather than a dataset's files.

    This does not run any user's code.
    """
    return name in NILM_TASKS or user_code.is_import_path(name)


def get_task(name: str) -> NilmTask:
    if name in NILM_TASKS:
        return NILM_TASKS[name]
    if not user_code.is_import_path(name):
        raise unknown_name("NILM task", name, NILM_TASKS)
    loaded = user_code.load_class(name)
    require(issubclass(loaded.kind, NilmTask), f"{name} is not a subclass of tilt_hf.NilmTask.")
    try:
        task = loaded.kind()
    except TypeError as error:
        raise TiltError(
            f"The task {name} could not be created: {error}. A NilmTask needs the methods solve "
            "and make, and a constructor without arguments."
        ) from error
    task.name = config_name(task.name or loaded.kind.__name__).removesuffix(HARD)
    task.description = task.description or loaded.summary
    dice = Dice.seeded(0, "digest")
    labels = islice(cycle(range(len(task.classes))), user_code.SAMPLE)
    sample = [task.text(task.make(label, dice)) for label in labels]
    task.address = loaded.address
    task.sha256 = value_digest([loaded.sha256, task.classes, sample])
    task.helpers_sha256 = loaded.helpers_sha256
    return task


def describe_task(name: str, task: NilmTask) -> str:
    if name.endswith(HARD) and isinstance(task, NearMissTask):
        return f"{task.name}, where a negative is a positive in which {task.fault}"
    return task.description
