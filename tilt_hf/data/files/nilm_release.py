"""The files that NILM's authors released: which task each is, and how its wording differs."""

from pathlib import Path

from tilt_hf.synthetic.nilm.registry import NILM_TASKS, get_task, is_task
from tilt_hf.synthetic.nilm.task import NilmTask, Symbols

_TASK_BY_FOLDER = {
    "012Star02Star": "regex_012",
    "AAstarBBstarCCstarDDstarEEstar": "regex_abcde",
    "arthnum": "decimal_operation",
    "arthnumwords": "decimal_word_operation",
    "arthwords": "decimal_word_operation",
    "frequent": "max_frequent",
    "ones_zeros": "parity",
    "unique": "unique_count",
}
_OPERATORS = {"minus": "-", "divided": "/"}
_FILLERS = {",", "by", "an"}


def task_named_by(path: Path) -> str:
    """The name that a released folder's task has here. For any other folder, its own name."""
    name = path.resolve().name
    return _TASK_BY_FOLDER.get(name, name)


def definition_of(data: str) -> NilmTask | None:
    """The task of a config, or of a folder that is named after one."""
    return get_task(data) if is_task(data) else NILM_TASKS.get(task_named_by(Path(data)))


def as_input(symbols: Symbols, task: NilmTask) -> Symbols:
    """The symbols of a question, spelled as the task's own inputs are."""
    spelled = _OPERATORS | ({"and": "-"} if task.name == "anagram" else {})
    return [spelled.get(symbol, symbol) for symbol in symbols if symbol not in _FILLERS]
