"""Recognises the files of NILM, a benchmark of non-linguistic classification tasks.

Each of its texts wraps a problem, such as a string that may be a palindrome, in an English
question. This module also strips that question off.
"""

from collections.abc import Sequence
from itertools import chain
from os.path import commonprefix
from pathlib import Path

from tilt_hf.data.files.named import NILM_RELEASED
from tilt_hf.data.files.resolve import DataSource
from tilt_hf.data.tokenizers import symbols_of
from tilt_hf.errors import collecting_notes
from tilt_hf.reading import file_suffix, read_lines, text_digest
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
    """Return the task name that a folder's name stands for, such as `parity` for `ones_zeros`.

    The NILM benchmark's authors named some folders differently from the built-in tasks. Any other
    folder's name is returned unchanged.
    """
    name = path.resolve().name
    return _TASK_BY_FOLDER.get(name, name)


def nilm_task_for(data: str) -> NilmTask | None:
    """Return the built-in classification task that `data` or its folder's name names, or None."""
    return get_task(data) if is_task(data) else NILM_TASKS.get(task_named_by(Path(data)))


def is_released(source: DataSource) -> bool:
    """Return whether these are exactly the published files of one task of the NILM benchmark."""
    files = [
        path for path in chain.from_iterable(source.files.values()) if file_suffix(path) == ".csv"
    ]
    with collecting_notes():
        texts = (line for path in files for _, line in read_lines(path, source.options.encoding))
        return text_digest(texts)[:16] in NILM_RELEASED


def bare_problems(texts: Sequence[str], task: NilmTask | None) -> list[str]:
    """Return each text without the English question around the string that is to be classified.

    If the task's question is unknown, the words that all the texts start and end with are removed.
    """
    rows = list(map(symbols_of, texts))
    opening, *_, closing = (task.question if task else "{}").split("{}")
    if task and all(text.startswith(opening) and text.endswith(closing) for text in texts):
        start = len(opening.split())
        end = len(closing.split())
    else:
        start = _question_length(rows)
        end = _question_length([symbols[start:][::-1] for symbols in rows])
    return [" ".join(symbols[start : len(symbols) - end]) for symbols in rows]


def _question_length(texts: list[list[str]]) -> int:
    """Return the length, in symbols, of the English question that all the texts start with.

    This is their common prefix, up to its last word or "?". A single letter does not count as a
    word, because it belongs to the string that is to be classified.
    """
    shared = commonprefix(texts)  # noqa: RUF071, since these are lists and not paths
    is_question = [symbol == "?" or (symbol.isalpha() and len(symbol) > 1) for symbol in shared]
    are_identical = len(shared) == max(map(len, texts))
    return (
        0 if are_identical or not any(is_question) else len(shared) - is_question[::-1].index(True)
    )


def as_input(symbols: Symbols, task: NilmTask) -> Symbols:
    """Rewrite a problem from the NILM benchmark's files as the built-in task would write it.

    For example, `minus` becomes `-`, and commas are dropped.
    """
    spelled = _OPERATORS | ({"and": "-"} if task.name == "anagram" else {})
    return [spelled.get(symbol, symbol) for symbol in symbols if symbol not in _FILLERS]
