"""This module checks classification data for flaws that would make its scores misleading.

One such flaw is a shortcut: a simple feature, such as the input's length, that predicts the label.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import SimpleNamespace
from typing import Unpack

from transformers import PreTrainedTokenizerBase

from tilt_hf.config.fields import with_config_signature
from tilt_hf.config.keywords import AuditKeywords
from tilt_hf.config.run import with_data_settings
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.labelled import LabelledSplits, LabelledText, splits_to_audit
from tilt_hf.data.nilm_files import as_input, nilm_task_for
from tilt_hf.errors import TiltError, collecting_notes, import_extra, unknown_name
from tilt_hf.storage import Json
from tilt_hf.synthetic.nilm.registry import NILM_TASKS
from tilt_hf.synthetic.nilm.task import NilmTask

Report = Json
_SYMBOLS = 200  # Shortcuts use this many of the most common symbols, and merge all the others.
_FEATURES: dict[str, Callable[[list[str]], dict[str, int]]] = {
    "length": lambda symbols: {"length": len(symbols)},
    "bag of symbols": Counter,
    "first symbol": lambda symbols: dict.fromkeys(symbols[:1], 1),
    "last symbol": lambda symbols: dict.fromkeys(symbols[-1:], 1),
}


@with_config_signature(TransferConfig)
def audit(
    data: str | os.PathLike[str],
    *,
    tokenizer: "PreTrainedTokenizerBase | str | os.PathLike[str] | None" = None,
    task: str | None = None,
    **reading: Unpack[AuditKeywords],
) -> Report:
    """Check a classification dataset for flaws that would make its scores misleading.

    The audit reports the class balance, the overlap between splits, and inputs with conflicting or
    wrong labels. It also reports the accuracy of shortcuts: classifiers that see only one feature
    of the input, such as its length.

    Args:
        data: The name of a built-in classification task such as `palindrome`, a folder of splits,
            or one table, which is split 80/10/10.
        tokenizer: A tokenizer, its folder or its Hub id. If it is given, the audit also reports
            what the tokenizer loses through unknown tokens, truncation or lowercasing.
        task: The built-in task against whose definition the labels are checked. By default it is
            the task that `data` names, or that the folder is named after.
        **reading: The settings for reading a table, such as its columns, files and encoding, as in
            `transfer`. `input_column` names the column that holds each problem without its
            question. By default that is the column `input`, if it holds the problems.

    Returns:
        A dict with the keys `task`, `splits`, `conflicting_inputs` and `shortcuts`, and `tokenizer`
        if one was given. Shares and accuracies are fractions between 0 and 1.

    Raises:
        TiltError: If the data cannot be read, or does not hold problems of `task`.

    Examples:
        >>> from tilt_hf import audit
        >>> report = audit("palindrome")
        >>> report["conflicting_inputs"]
        0
    """
    data = os.fspath(data)
    if task is not None and task not in NILM_TASKS:
        raise unknown_name("NILM task", task, NILM_TASKS)
    definition = nilm_task_for(task or data)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load_tokenizer(os.fspath(tokenizer))
    settings = with_data_settings({"data": data, **reading}, "data")
    options = ReadOptions.of(SimpleNamespace(**TransferConfig.checked(settings)))
    with collecting_notes():
        splits = splits_to_audit(data, options, definition)
    report = audit_splits(splits, definition)
    if tokenizer is not None:
        report["tokenizer"] = audit_tokenizer(
            [row for rows in splits.values() for row in rows], tokenizer, definition
        )
    return report


def audit_splits(splits: LabelledSplits, task: NilmTask | None) -> Report:
    """Report on each split, on inputs with conflicting labels, and on shortcuts.

    A shortcut is a simple feature, such as the input's length, that predicts the label.
    """

    def overlap(split: str, other: str) -> float | None:
        if split in ("train", other) or other not in splits:
            return None
        seen = {row.input for row in splits[other]}
        return _share(row.input in seen for row in splits[split])

    labels_by_input = defaultdict(set)
    split_reports = {}
    for split, rows in splits.items():
        for row in rows:
            labels_by_input[row.input].add(row.label)
        split_reports[split] = {
            "examples": len(rows),
            "classes": dict(sorted(Counter(row.label for row in rows).items())),
            "distinct_inputs": len({row.input for row in rows}),
            "also_in_train": overlap(split, "train"),
            "also_in_validation": overlap(split, "validation"),
            "wrong_labels": task and _share(_correct_label(row, task) != row.label for row in rows),
        }
    scored_rows = splits.get("test") or splits.get("validation")
    return {
        "task": task and task.name,
        "splits": split_reports,
        "conflicting_inputs": sum(len(labels) > 1 for labels in labels_by_input.values()),
        "shortcuts": shortcut_scores(splits["train"], scored_rows)
        if "train" in splits and scored_rows
        else {},
    }


def audit_tokenizer(
    rows: Sequence[LabelledText], tokenizer: PreTrainedTokenizerBase, task: NilmTask | None
) -> Report:
    """Report what a tokenizer loses through unknown tokens, truncation and lowercasing.

    The report includes the best accuracy that any classifier could reach on the tokenized rows.
    """
    ids = tokenizer([row.text for row in rows], verbose=False)["input_ids"]
    limit = tokenizer.model_max_length
    labels = [row.label for row in rows]
    by_tokens = best_accuracy((tuple(row[:limit]) for row in ids), labels)
    unknown = unknown_share(ids, tokenizer)
    ceiling = min(by_tokens, folding_ceiling(rows, tokenizer, task))
    return {
        "unknown_tokens": unknown,
        "longest": max(map(len, ids)),
        "truncated": _share(len(row) > limit for row in ids),
        "folds_case": folds_case(tokenizer),
        "accuracy_ceiling": None if unknown else ceiling,  # Unknown tokens could inflate it.
    }


def _correct_label(row: LabelledText, task: NilmTask) -> str:
    try:
        return str(task.solve(as_input(row.input.split(), task)))
    except (ValueError, LookupError, ZeroDivisionError):
        raise TiltError(
            f"The text {row.text!r:.80} is not a problem of the task {task.name}, so its label "
            "cannot be checked. Name the right NILM task with --task, or rename the folder so "
            "that it is not named after a task."
        ) from None


def _share(facts: Iterable[bool]) -> float:
    counts = Counter(facts)
    return counts[True] / max(1, counts.total())


def _load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise TiltError(
            f"Cannot load a tokenizer from {name}. Give a folder with its files, or a Hub id."
        ) from error


def unknown_share(ids: list[list[int]], tokenizer: PreTrainedTokenizerBase) -> float:
    """Return the share of the token ids that are the tokenizer's unknown token."""
    unknown = tokenizer.unk_token_id
    return sum(row.count(unknown) for row in ids) / max(1, sum(map(len, ids)))


def folding_ceiling(
    rows: Sequence[LabelledText], tokenizer: PreTrainedTokenizerBase, task: NilmTask | None
) -> float:
    """Return the best accuracy on a case-sensitive task that a lowercasing tokenizer allows.

    Two random strings rarely become equal when they are lowercased, so a classifier that memorized
    each string would seem to lose nothing. Rows are therefore compared only by the features that
    decide their label (`task.evidence`), computed after lowercasing.
    """
    if task is None or not task.is_cased or not folds_case(tokenizer):
        return 1.0
    try:
        seen = [task.evidence(as_input(row.input.lower().split(), task)) for row in rows]
    except ValueError:
        return 1.0  # The folder is named after the task, but holds other data.
    return best_accuracy(seen, [row.label for row in rows])


def folds_case(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Return whether a tokenizer gives upper-case and lower-case text the same ids."""
    lower, upper = (tokenizer(text, add_special_tokens=False).input_ids for text in ("a b", "A B"))
    return bool(lower == upper and tokenizer.unk_token_id not in lower)


def best_accuracy(seen: Iterable[Hashable], labels: list[str]) -> float:
    """Return the best accuracy that any classifier can reach if its only inputs are `seen`.

    Such a classifier gives each distinct input its most common label.
    """
    groups: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for key, label in zip(seen, labels, strict=True):
        groups[key][label] += 1
    return sum(max(counts.values()) for counts in groups.values()) / len(labels)


def shortcut_scores(
    train: Sequence[LabelledText], test: Sequence[LabelledText]
) -> dict[str, float]:
    """Return the test accuracies of baselines that do not solve the task.

    One always predicts the majority class. Each of the others is a random forest that sees one
    simple feature of the input, such as its length.
    """
    import_extra("sklearn", "nilm", "The audit")
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.feature_extraction import DictVectorizer

    labels = [row.label for row in train]
    answers = [row.label for row in test]
    counts = Counter(labels)
    scores = {
        "majority class": answers.count(max(sorted(counts), key=counts.__getitem__)) / len(test)
    }
    common = Counter(symbol for row in train for symbol in row.input.split()).most_common(_SYMBOLS)
    known = {symbol: symbol for symbol, _ in common}
    inputs = [
        [known.get(symbol, "rare symbol") for symbol in row.input.split()]
        for row in [*train, *test]
    ]
    for name, feature in _FEATURES.items():
        table = DictVectorizer(sparse=False).fit_transform(feature(row) | {"": 0} for row in inputs)
        forest = RandomForestClassifier(30, random_state=0).fit(table[: len(train)], labels)
        scores[name] = float(forest.score(table[len(train) :], answers))
    return scores
