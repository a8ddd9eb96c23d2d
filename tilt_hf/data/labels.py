"""Checking the labels of a table and the paradigms of minimal pairs, however they were named."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from statistics import median

from tilt_hf.data.files.csv_tables import is_number
from tilt_hf.data.files.refusals import error_with_fix
from tilt_hf.errors import TiltError, join_names, require

_PLACEHOLDERS = ("?", "-", "n/a", "#n/a", "nan")  # what people write where they have no label
_MOST_FRACTIONAL_CLASSES = 10  # such as half stars; more are scores
_MOST_SUGGESTED = 100  # classes in a fix

Counts = Mapping[str, int]  # of the rows that have each label


class LabelsAreScores(TiltError):
    """The labels of a table to classify are numbers on a scale, which is a regression."""


def is_no_label(label: str) -> bool:
    """Return whether a label is empty or is -1, with which `datasets` marks a row that has none."""
    return not label or (is_number(label) and float(label) == -1)


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Sort labels: whole numbers by their values, and anything else alphabetically."""
    labels = sorted(labels)
    are_numbers = all(re.fullmatch("-?[0-9]+", label) for label in labels)
    return sorted(labels, key=int) if are_numbers else labels


def require_classes(counts: Counts, name: str) -> None:
    """Refuse to take scores such as 2.4 for classes."""
    are_many_numbers = len(counts) > _MOST_FRACTIONAL_CLASSES and all(map(is_number, counts))
    if are_many_numbers and not all(float(label).is_integer() for label in counts):
        raise LabelsAreScores(
            f"The labels of {name} are {len(counts):,} different scores, such as "
            f"{join_names(counts, 3)}, and not classes. Use the task regress."
        )


def require_no_total(counts: Counts, name: str) -> None:
    """Refuse a score that is the sum of all the others, as a spreadsheet's last row may be."""
    scores = sorted((float(label) for label in Counter(counts).elements() if label), key=abs)
    if len(scores) > _MOST_FRACTIONAL_CLASSES and abs(scores[-1]) > 2 * abs(scores[-2]):
        require(
            not math.isclose(scores[-1], sum(scores[:-1]), rel_tol=1e-3),
            f"The score {scores[-1]:g} of {name} is the sum of all the others. Delete that row.",
        )


def missing_labels(counts: Counts, name: str, has_class_names: bool, is_new: bool) -> set[str]:
    """Return the labels that mark a row as having none, which is -1 unless it is a class.

    Args:
        counts: The labels of the splits that have any.
        name: The data's name.
        has_class_names: Whether the column is a `ClassLabel`, in which -1 is never a class.
        is_new: Whether the run is new. One that has begun took a frequent -1 for a class.

    Raises:
        TiltError: If -1 is frequent beside 0, 1 and so on, so that it may mean either.
    """
    marks = set(filter(is_no_label, counts))
    others = {label: count for label, count in counts.items() if label not in marks}
    if not marks or has_class_names or not all(map(is_number, others)):
        return marks
    if len(others) < 2 or min(map(float, others)) < 0:  # as in -1 and 1, or -2 to 2
        return set()
    marked = sum(counts[mark] for mark in marks)
    if 4 * marked < min(others.values()):
        return marks
    if not is_new:
        return set()
    raise error_with_fix(
        f"{marked:,} of the {sum(counts.values()):,} rows of {name} have the label -1, which "
        "usually means no label. If it is a class here, pass "
        f"--classes {' '.join(sort_labels(counts))}"
        ". To leave those rows out, pass:",
        {"classes": sort_labels(others)},
    )


def spelling_key(name: str) -> str:
    """Return what the spellings of one name share, such as `Pos`, `pos.` and `"pos"`."""
    visible = "".join(
        c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c) != "Cf"
    )
    key = re.sub(r"(?<=\d)\.0+$", "", visible.casefold().strip())
    key = re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W\d_])", " ", key)
    return key.strip("\"'“”‘’ ").rstrip(".,;:。 ") or key


def find_misspellings(counts: Counts) -> dict[str, str]:
    """Return the commonest spelling for each name that has a commoner one."""
    spellings = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings[spelling_key(name)].append(name)
    return {other: usual for usual, *others in spellings.values() for other in others}


def describe_misspellings(slips: Mapping[str, str], counts: Counts) -> str:
    """List each slip beside its usual spelling, with escapes where the two would look the same."""

    def shown(slip: str, usual: str) -> str:
        is_plain = slip.isascii() and usual.isascii()
        show = repr if is_plain or slip.casefold() == usual.casefold() else ascii
        return f"{show(slip)} ({counts[slip]:,}) beside {show(usual)} ({counts[usual]:,})"

    return join_names(shown(slip, usual) for slip, usual in slips.items())


def require_one_class_each(counts: Counts, name: str) -> None:
    """Refuse labels such as `4,27`, which list several of the other labels."""

    def is_list(label: str) -> bool:
        parts = re.split(r"[,;|] ?", label)
        return len(parts) > 1 and all(part in counts for part in parts)

    if lists := list(filter(is_list, counts)):
        singles = [label for label in counts if not re.search("[,;|]", label)]
        raise error_with_fix(
            f"The labels {join_names(map(repr, lists), 3)} of {name} each list several classes, "
            "but a row can have only one. If they are classes of their own, name all the classes "
            "with --classes. To keep only the rows that have one class, pass:",
            {"classes": sort_labels(singles)},
        )


def require_no_slips(
    counts: Counts, name: str, first_text: Callable[[Collection[str]], str]
) -> None:
    """Refuse labels that look like mistakes. `first_text` finds a row that has one of them."""
    slips, usual_count = find_misspellings(counts), median(counts.values())
    rare = [
        label
        for label, count in counts.items()
        if (count == 1 and usual_count >= 5)
        or (label.casefold() in _PLACEHOLDERS and 4 * count < usual_count)
    ]
    if not (slips or rare):
        return
    cause = f"are on so few rows that they look like mistakes: {join_names(map(repr, rare))}"
    if slips:
        cause = f"look like other spellings of one class: {describe_misspellings(slips, counts)}"
    real = sort_labels(counts.keys() - {*slips, *rare})
    raise error_with_fix(
        f"These labels of {name} {cause}. One is on the row {first_text(slips or rare)!r:.80}. "
        "Mend the table, or name the real classes with --classes, which leaves other rows out"
        + (":" if len(real) <= _MOST_SUGGESTED else "."),
        {"classes": real} if len(real) <= _MOST_SUGGESTED else None,
    )
