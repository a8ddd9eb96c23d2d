"""The tasks by name."""

from tilt_hf.synthetic.nilm import numbers, patterns, strings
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
    patterns.Regex012(),
    patterns.RegexAbcde(),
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


def describe_task(name: str) -> str:
    task = NILM_TASKS[name]
    if name.endswith(HARD) and isinstance(task, NearMissTask):
        return f"{task.name}, where a negative is a positive in which {task.fault}"
    return task.description
