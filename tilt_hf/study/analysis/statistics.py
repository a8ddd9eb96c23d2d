"""Intervals, tests and corrections. A sample here has one score for each independent unit."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from scipy import special, stats

ALPHA = 0.05
_POWER = 0.8
MOST_SEEDS = 1000
_NO_SPREAD = 1e-12


def confidence_half_width(scores: Sequence[float]) -> float | None:
    """Return half the width of the mean's 95% confidence interval, or None for one score."""
    if len(scores) < 2:
        return None
    return float(stats.t.ppf(1 - ALPHA / 2, len(scores) - 1) * stats.sem(scores))


@dataclass(frozen=True)
class Difference:
    """Tests the first sample's mean minus the second's, by Welch's or the paired t-test."""

    first: Sequence[float]
    second: Sequence[float]
    test: Callable[..., Any]

    @classmethod
    def welch(cls, first: Sequence[float], second: Sequence[float]) -> "Difference | None":
        """Return Welch's test, or None where there is no variance to judge the noise by."""
        if min(len(first), len(second)) < 2 or max(np.ptp(first), np.ptp(second)) < _NO_SPREAD:
            return None
        return cls(first, second, partial(stats.ttest_ind, equal_var=False))

    @classmethod
    def paired(cls, first: Sequence[float], second: Sequence[float]) -> "Difference | None":
        """Return the paired test, or None where the differences have no variance."""
        has_spread = len(first) > 1 and np.ptp(np.subtract(first, second)) >= _NO_SPREAD
        return cls(first, second, stats.ttest_rel) if has_spread else None

    @property
    def estimate(self) -> float:
        return float(np.mean(self.first) - np.mean(self.second))

    @property
    def interval(self) -> tuple[float, float]:
        low, high = self._against(0).confidence_interval(1 - ALPHA)
        return float(low), float(high)

    def p_value(self, null: float = 0, alternative: str = "two-sided") -> float:
        """Return the p-value against a true difference of `null`."""
        return float(self._against(null, alternative).pvalue)

    def p_within(self, margin: float) -> float:
        """Return the p-value of two one-sided tests that the difference is within `margin`."""
        return max(self.p_value(-margin, "greater"), self.p_value(margin, "less"))

    def p_beyond(self, margin: float) -> float:
        """Return the two-sided p-value against a true difference of `margin` or less."""
        return min(1.0, 2 * (1 - self.p_within(margin)))

    def minimum_detectable(self, level: float, seeds: int | None = None) -> float:
        """Return the minimum detectable difference at 80% power, given the variance seen."""
        now = min(len(self.first), len(self.second))
        seeds = seeds or now
        low, high = self.interval
        df = float(self._against(0).df)
        error = (high - low) / 2 / stats.t.ppf(1 - ALPHA / 2, df) * math.sqrt(now / seeds)
        df *= (seeds - 1) / (now - 1)
        noncentrality = special.nctdtrinc(df, 1 - _POWER, stats.t.ppf(1 - level / 2, df))
        return float(noncentrality * error)

    def seeds_to_detect(self, gap: float, level: float) -> int | None:
        """Return how many seeds would detect `gap`, or None if `MOST_SEEDS` would not."""
        counts = range(min(len(self.first), len(self.second)), MOST_SEEDS + 1)
        place = bisect_left(
            counts, True, key=lambda seeds: self.minimum_detectable(level, seeds) <= gap
        )
        return counts[place] if place < len(counts) else None

    def _against(self, null: float, alternative: str = "two-sided") -> Any:
        with warnings.catch_warnings(action="ignore"):  # of a sample that is constant
            return self.test(np.subtract(self.first, null), self.second, alternative=alternative)


def hedges_g(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Return the difference in pooled standard deviations, corrected for small samples."""
    df = len(first) + len(second) - 2
    squares = sum(float(np.var(side)) * len(side) for side in (first, second) if len(side))
    if min(len(first), len(second)) < 2 or squares < _NO_SPREAD**2:
        return None
    correction = math.exp(math.lgamma(df / 2) - math.lgamma((df - 1) / 2)) / math.sqrt(df / 2)
    return correction * float(np.mean(first) - np.mean(second)) / math.sqrt(squares / df)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjust p-values so that the chance of any false finding among them stays at the level."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    steps = np.asarray(p_values, float)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(steps))
    return adjusted.tolist()


def area_under_curve(sizes: Sequence[int], scores: Sequence[float]) -> float:
    """Return the mean score over the logarithm of the training size."""
    if len(sizes) == 1:
        return scores[0]
    return float(np.trapezoid(scores, np.log(sizes)) / math.log(sizes[-1] / sizes[0]))


def first_crossing(places: Sequence[float], scores: Sequence[float], goal: float) -> float | None:
    """Return where a rising curve first reaches `goal`, interpolating linearly, or None."""
    for index, score in enumerate(scores):
        if score >= goal:
            if index == 0:
                return places[0]
            share = (goal - scores[index - 1]) / (score - scores[index - 1])
            return places[index - 1] + share * (places[index] - places[index - 1])
    return None
