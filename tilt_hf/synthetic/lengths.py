"""Parses and formats the histograms from which a language draws its sentence lengths."""

import re
from collections.abc import Mapping

from tilt_hf.errors import TiltError, require

MAX_LENGTH = 10_000

# Ri & Tsuruoka's counts of the lengths 6 to 60 in 10,000 sentences of English Wikipedia.
_WIKIPEDIA_COUNTS = """
303 303 342 308 275 310 337 356 340 309 321 358 319 331 343 310 310 350 284 284 307 252 246 255
209 207 177 168 165 128 149 133 109 123 102 99 81 81 73 60 61 44 43 43 52 39 26 30 29 24 34 18 8
17 15
"""
WIKIPEDIA = dict(enumerate(map(int, _WIKIPEDIA_COUNTS.split()), start=6))

Lengths = str | int | Mapping[int, int]


def histogram(lengths: Lengths) -> dict[int, int]:
    """Parse the setting `lengths` into a count for each sentence length.

    The setting is `"wikipedia"`, one length (`12`), a range (`"8-20"`), or lengths with counts
    (`"8:3,12:1"` or `{8: 3, 12: 1}`).
    """
    if lengths == "wikipedia":
        return dict(WIKIPEDIA)
    if isinstance(lengths, Mapping):
        lengths = ",".join(f"{length}:{count}" for length, count in lengths.items())
    counts: dict[int, int] = {}
    for part in str(lengths).split(","):
        match = re.fullmatch(r"\s*(\d{1,9})(?:-(\d{1,9}))?(?::(\d{1,15}))?\s*", part)
        if match is None:
            raise TiltError(
                f"Cannot read {part!r} in the setting lengths. Give 'wikipedia', one sentence "
                "length (12), a range (8-20), or lengths with integer counts (8:3,12:1)."
            )
        low = int(match[1])
        high = int(match[2] or match[1])
        require(
            1 <= low <= high <= MAX_LENGTH,
            f"{part.strip()!r} is not valid in the setting lengths. A sentence length must be "
            f"between 1 and {MAX_LENGTH:,}, and a range must have its smaller number first.",
        )
        for length in range(low, high + 1):
            counts[length] = counts.get(length, 0) + int(match[3] or 1)
    return {length: count for length, count in sorted(counts.items()) if count}


def format_histogram(counts: Mapping[int, int]) -> str:
    """Format a histogram of lengths as the canonical string that `histogram` can parse."""
    if counts == WIKIPEDIA:
        return "wikipedia"
    low = min(counts)
    high = max(counts)
    if set(counts.values()) == {1} and len(counts) == high - low + 1:
        return f"{low}-{high}"
    return ",".join(f"{length}:{count}" for length, count in sorted(counts.items()))
