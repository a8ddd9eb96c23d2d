"""The best accuracy that a tokenizer leaves a classifier."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

from tilt_hf.data.files.labelled import Labelled
from tilt_hf.data.files.nilm_release import as_input
from tilt_hf.synthetic.nilm.task import NilmTask


def unknown_share(ids: list[list[int]], tokenizer: Any) -> float:
    unknown = tokenizer.unk_token_id
    return sum(row.count(unknown) for row in ids) / max(1, sum(map(len, ids)))


def folding_ceiling(rows: list[Labelled], tokenizer: Any, task: NilmTask | None) -> float:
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


def folds_case(tokenizer: Any) -> bool:
    lower, upper = (tokenizer(text, add_special_tokens=False).input_ids for text in ("a b", "A B"))
    return bool(lower == upper and tokenizer.unk_token_id not in lower)


def best_accuracy(seen: Iterable[Hashable], labels: list[str]) -> float:
    """Of any classifier that is shown only `seen`: it gives each its majority label."""
    groups: dict[Hashable, Counter[str]] = defaultdict(Counter)
    for key, label in zip(seen, labels, strict=True):
        groups[key][label] += 1
    return sum(max(counts.values()) for counts in groups.values()) / len(labels)
