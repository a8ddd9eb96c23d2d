"""`audit`: what is wrong with classification data, and what scores without solving it."""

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
_SYMBOLS = 200  # the commonest; all others count as one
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
    """Measure class balance, overlap, conflicting and wrong labels, and what shortcuts score.

    Args:
        data: A NILM config, a folder of splits, or one table, which is split 80/10/10.
        tokenizer: A tokenizer, its folder or its Hub id, to see what it loses of the text.
        task: The NILM task whose definition the labels should follow. By default the config's, or
            the one that the folder is named after.
        **reading: How to read a table, as for `transfer`: its columns, its files and its encoding.
            `input_column` holds the bare problem. By default it is `input`, if that does.

    Returns:
        The entries that docs/nilm.md explains. Shares are fractions of 1.

    Raises:
        TiltError: If the data cannot be read, or does not hold problems of `task`.

    Examples:
        >>> audit("palindrome")["shortcuts"]["bag of symbols"]
    """
    data = os.fspath(data)
    if task is not None and task not in NILM_TASKS:
        raise unknown_name("NILM task", task, NILM_TASKS)
    definition = nilm_task_for(task or data)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = _load_tokenizer(os.fspath(tokenizer))
    given = with_data_settings({"data": data, **reading}, "data")
    options = ReadOptions.of(SimpleNamespace(**TransferConfig.checked(given)))
    with collecting_notes():
        splits = splits_to_audit(data, options, definition)
    report = audit_splits(splits, definition)
    if tokenizer is not None:
        report["tokenizer"] = audit_tokenizer(
            [row for rows in splits.values() for row in rows], tokenizer, definition
        )
    return report


def audit_splits(splits: LabelledSplits, task: NilmTask | None) -> Report:
    def overlap(split: str, other: str) -> float | None:
        if split in ("train", other) or other not in splits:
            return None
        seen = {row.input for row in splits[other]}
        return _share(row.input in seen for row in splits[split])

    labels_of = defaultdict(set)
    described = {}
    for split, rows in splits.items():
        for row in rows:
            labels_of[row.input].add(row.label)
        described[split] = {
            "examples": len(rows),
            "classes": dict(sorted(Counter(row.label for row in rows).items())),
            "distinct_inputs": len({row.input for row in rows}),
            "also_in_train": overlap(split, "train"),
            "also_in_validation": overlap(split, "validation"),
            "wrong_labels": task and _share(_solved(row, task) != row.label for row in rows),
        }
    scored = splits.get("test") or splits.get("validation")
    return {
        "task": task and task.name,
        "splits": described,
        "conflicting_inputs": sum(len(labels) > 1 for labels in labels_of.values()),
        "shortcuts": shortcut_scores(splits["train"], scored)
        if "train" in splits and scored
        else {},
    }


def audit_tokenizer(
    rows: Sequence[LabelledText], tokenizer: PreTrainedTokenizerBase, task: NilmTask | None
) -> Report:
    ids = tokenizer([row.text for row in rows], verbose=False)["input_ids"]
    limit, labels = tokenizer.model_max_length, [row.label for row in rows]
    by_tokens = best_accuracy((tuple(row[:limit]) for row in ids), labels)
    unknown = unknown_share(ids, tokenizer)
    ceiling = min(by_tokens, folding_ceiling(rows, tokenizer, task))
    return {
        "unknown_tokens": unknown,
        "longest": max(map(len, ids)),
        "truncated": _share(len(row) > limit for row in ids),
        "folds_case": folds_case(tokenizer),
        "accuracy_ceiling": None if unknown else ceiling,  # it could be far too high
    }


def _solved(row: LabelledText, task: NilmTask) -> str:
    try:
        return str(task.solve(as_input(row.input.split(), task)))
    except (ValueError, LookupError, ZeroDivisionError):
        raise TiltError(
            f"{row.text!r:.80} is not a problem of the task {task.name}. Name the right one with "
            "--task, or give the folder a name that is not a task's."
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
    unknown = tokenizer.unk_token_id
    return sum(row.count(unknown) for row in ids) / max(1, sum(map(len, ids)))


def folding_ceiling(
    rows: Sequence[LabelledText], tokenizer: PreTrainedTokenizerBase, task: NilmTask | None
) -> float:
    """The best accuracy on a task in which case counts, if the tokenizer folds case.

    Few random strings collide once folded, so comparing their tokens would hide what was lost.
    """
    if task is None or not task.is_cased or not folds_case(tokenizer):
        return 1.0
    try:
        seen = [task.evidence(as_input(row.input.lower().split(), task)) for row in rows]
    except ValueError:
        return 1.0  # the data only shares its folder's name with the task
    return best_accuracy(seen, [row.label for row in rows])


def folds_case(tokenizer: PreTrainedTokenizerBase) -> bool:
    lower, upper = (tokenizer(text, add_special_tokens=False).input_ids for text in ("a b", "A B"))
    return bool(lower == upper and tokenizer.unk_token_id not in lower)


def best_accuracy(seen: Iterable[Hashable], labels: list[str]) -> float:
    """Of any classifier that is shown only `seen`: it gives each its majority label."""
    groups: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for key, label in zip(seen, labels, strict=True):
        groups[key][label] += 1
    return sum(max(counts.values()) for counts in groups.values()) / len(labels)


def shortcut_scores(
    train: Sequence[LabelledText], test: Sequence[LabelledText]
) -> dict[str, float]:
    """Test accuracy of the majority class, and of a random forest on each feature."""
    import_extra("sklearn", "nilm", "The audit")
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.feature_extraction import DictVectorizer

    labels, answers = [row.label for row in train], [row.label for row in test]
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
