"""The tasks by name."""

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
    """Whether `name` stands for a generated task, and not for files. No code is run to find out."""
    return name in NILM_TASKS or user_code.is_import_path(name)


def get_task(name: str) -> NilmTask:
    if name in NILM_TASKS:
        return NILM_TASKS[name]
    if not user_code.is_import_path(name):
        raise unknown_name("NILM task", name, NILM_TASKS)
    own = user_code.load_class(name)
    require(issubclass(own.kind, NilmTask), f"{name} is not a subclass of tilt_hf.NilmTask.")
    try:
        task = own.kind()
    except TypeError as error:
        raise TiltError(f"{name} needs the methods solve and make ({error}).") from error
    task.name = config_name(task.name or own.kind.__name__).removesuffix(HARD)
    task.description = task.description or own.summary
    dice = Dice.seeded(0, "digest")
    labels = islice(cycle(range(len(task.classes))), user_code.SAMPLE)
    sample = [task.text(task.make(label, dice)) for label in labels]
    task.address, task.sha256 = own.address, value_digest([own.sha256, task.classes, sample])
    task.helpers_sha256 = own.helpers_sha256
    return task


def describe_task(name: str, task: NilmTask) -> str:
    if name.endswith(HARD) and isinstance(task, NearMissTask):
        return f"{task.name}, where a negative is a positive in which {task.fault}"
    return task.description
