"""This module checks the class labels of a table for misspellings and other mistakes."""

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
_MAX_FRACTIONAL_CLASSES = 10  # More fractional labels than this are scores, not classes.
_MAX_SUGGESTED_CLASSES = 100  # An error suggests no longer list for --classes.

Counts = Mapping[str, int]  # the number of rows that have each label


class LabelsAreScores(TiltError):
    """The labels of a table to classify are continuous scores, which call for regression."""


def is_no_label(label: str) -> bool:
    """Return whether a label is empty or -1, which is how `datasets` marks an unlabelled row."""
    return not label or (is_number(label) and float(label) == -1)


def sort_labels(labels: Iterable[str]) -> list[str]:
    """Sort labels: whole numbers by their values, and anything else alphabetically."""
    labels = sorted(labels)
    are_numbers = all(re.fullmatch("-?[0-9]+", label) for label in labels)
    return sorted(labels, key=int) if are_numbers else labels


def require_classes(counts: Counts, name: str) -> None:
    """Raise `LabelsAreScores` if the labels are many fractional numbers, such as 2.4."""
    are_many_numbers = len(counts) > _MAX_FRACTIONAL_CLASSES and all(map(is_number, counts))
    if are_many_numbers and not all(float(label).is_integer() for label in counts):
        raise LabelsAreScores(
            f"The labels of {name} are {len(counts):,} different scores, such as "
            f"{join_names(counts, 3)}, and not classes. Use the task regress."
        )


def require_no_total(counts: Counts, name: str) -> None:
    """Raise an error if one score is the sum of the others, like a spreadsheet's row of totals."""
    scores = sorted((float(label) for label in Counter(counts).elements() if label), key=abs)
    if len(scores) > _MAX_FRACTIONAL_CLASSES and abs(scores[-1]) > 2 * abs(scores[-2]):
        require(
            not math.isclose(scores[-1], sum(scores[:-1]), rel_tol=1e-3),
            f"The score {scores[-1]:g} in {name} is the sum of all the other scores, so its row "
            "looks like a row of totals. Delete that row.",
        )


def missing_labels(counts: Counts, name: str, has_class_names: bool, is_new: bool) -> set[str]:
    """Return the labels that mark a row as unlabelled. That includes -1, unless it is a class.

    Args:
        counts: The number of rows with each label, in the splits that have labels.
        name: The data's name, for the error message.
        has_class_names: Whether the column is a `ClassLabel`, in which -1 is never a class.
        is_new: Whether the run is new. A run that has already started treated a frequent -1 as a
            class, and keeps doing so.

    Raises:
        TiltError: If -1 is frequent beside 0, 1 and so on, so that it could be a class or
            could mean that a row has no label.
    """
    missing_markers = set(filter(is_no_label, counts))
    others = {label: count for label, count in counts.items() if label not in missing_markers}
    if not missing_markers or has_class_names or not all(map(is_number, others)):
        return missing_markers
    if len(others) < 2 or min(map(float, others)) < 0:  # as in -1 and 1, or -2 to 2
        return set()
    unlabelled_rows = sum(counts[marker] for marker in missing_markers)
    if 4 * unlabelled_rows < min(others.values()):
        return missing_markers
    if not is_new:
        return set()
    raise error_with_fix(
        f"{unlabelled_rows:,} of the {sum(counts.values()):,} rows of {name} have the label -1, "
        "which usually means that a row has no label. If -1 is a class here, pass --classes "
        f"{' '.join(sort_labels(counts))}. To leave those rows out, pass:",
        {"classes": sort_labels(others)},
    )


def spelling_key(name: str) -> str:
    """Return a key that the spellings of one label share, such as `Pos`, `pos.` and `"pos"`."""
    visible = "".join(
        c for c in unicodedata.normalize("NFKC", name) if unicodedata.category(c) != "Cf"
    )
    key = re.sub(r"(?<=\d)\.0+$", "", visible.casefold().strip())
    key = re.sub(r"(?<=[^\W_])[\s_-]+(?=[^\W\d_])", " ", key)
    return key.strip("\"'“”‘’ ").rstrip(".,;:。 ") or key


def find_misspellings(counts: Counts) -> dict[str, str]:
    """Map each less common spelling of a label to the most common spelling of that label."""
    spellings = defaultdict(list)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spellings[spelling_key(name)].append(name)
    return {other: usual for usual, *others in spellings.values() for other in others}


def describe_misspellings(misspellings: Mapping[str, str], counts: Counts) -> str:
    """List each misspelling beside the usual spelling and their row counts, for a message.

    Characters are escaped where the two would otherwise look the same.
    """

    def describe(misspelling: str, usual: str) -> str:
        is_plain = misspelling.isascii() and usual.isascii()
        show = repr if is_plain or misspelling.casefold() == usual.casefold() else ascii
        return " beside ".join(f"{show(name)} ({counts[name]:,})" for name in (misspelling, usual))

    return join_names(describe(misspelling, usual) for misspelling, usual in misspellings.items())


def require_one_class_each(counts: Counts, name: str) -> None:
    """Raise an error for multi-label values such as `4,27`, which list several other labels."""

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


def require_no_stray_labels(
    counts: Counts, name: str, first_text: Callable[[Collection[str]], str]
) -> None:
    """Raise an error if a label is a misspelling of another, or is suspiciously rare.

    The message quotes an example row. `first_text` takes the suspect labels, and returns the text
    of a row that has one of them.
    """
    misspellings = find_misspellings(counts)
    usual_count = median(counts.values())
    rare = [
        label
        for label, count in counts.items()
        if (count == 1 and usual_count >= 5)
        or (label.casefold() in _PLACEHOLDERS and 4 * count < usual_count)
    ]
    if not (misspellings or rare):
        return
    cause = f"are on so few rows that they look like mistakes: {join_names(map(repr, rare))}"
    if misspellings:
        cause = (
            f"look like other spellings of one class: {describe_misspellings(misspellings, counts)}"
        )
    real_classes = sort_labels(counts.keys() - {*misspellings, *rare})
    raise error_with_fix(
        f"These labels of {name} {cause}. One is on the row "
        f"{first_text(misspellings or rare)!r:.80}. Correct the table, or list the real classes "
        "with --classes, which leaves the other rows out"
        + (":" if len(real_classes) <= _MAX_SUGGESTED_CLASSES else "."),
        {"classes": real_classes} if len(real_classes) <= _MAX_SUGGESTED_CLASSES else None,
    )
