"""This module computes confidence intervals, t-tests, effect sizes and p-value corrections.

Every function expects independent scores, which in a study means one score for each seed.
"""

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
MAX_SEEDS = 1000
_MIN_SPREAD = 1e-12


def confidence_half_width(scores: Sequence[float]) -> float | None:
    """Return half the width of the mean's 95% confidence interval, or None for one score."""
    if len(scores) < 2:
        return None
    return float(stats.t.ppf(1 - ALPHA / 2, len(scores) - 1) * stats.sem(scores))


@dataclass(frozen=True)
class Difference:
    """A t-test of the difference between two samples' means, taken as first minus second.

    Create one with `Difference.welch` or `Difference.paired`.
    """

    first: Sequence[float]
    second: Sequence[float]
    test: Callable[..., Any]

    @classmethod
    def welch(cls, first: Sequence[float], second: Sequence[float]) -> "Difference | None":
        """Return Welch's t-test, or None if a sample has one score or both are constant."""
        if min(len(first), len(second)) < 2 or max(np.ptp(first), np.ptp(second)) < _MIN_SPREAD:
            return None
        return cls(first, second, partial(stats.ttest_ind, equal_var=False))

    @classmethod
    def paired(cls, first: Sequence[float], second: Sequence[float]) -> "Difference | None":
        """Return the paired t-test, or None if the paired differences have no variance."""
        has_spread = len(first) > 1 and np.ptp(np.subtract(first, second)) >= _MIN_SPREAD
        return cls(first, second, stats.ttest_rel) if has_spread else None

    @property
    def estimate(self) -> float:
        return float(np.mean(self.first) - np.mean(self.second))

    @property
    def interval(self) -> tuple[float, float]:
        """Return the 95% confidence interval of the difference between the means."""
        low, high = self._run_test(0).confidence_interval(1 - ALPHA)
        return float(low), float(high)

    def p_value(self, null: float = 0, alternative: str = "two-sided") -> float:
        """Return the p-value for the null hypothesis that the true difference equals `null`."""
        return float(self._run_test(null, alternative).pvalue)

    def p_within(self, margin: float) -> float:
        """Return the p-value of an equivalence test (two one-sided tests).

        A small value is evidence that the true difference lies between `-margin` and `margin`.
        """
        return max(self.p_value(-margin, "greater"), self.p_value(margin, "less"))

    def p_beyond(self, margin: float) -> float:
        """Return the p-value for the null hypothesis that the means are at most `margin` apart."""
        return min(1.0, 2 * (1 - self.p_within(margin)))

    def minimum_detectable(self, level: float, seeds: int | None = None) -> float:
        """Return the smallest true difference that this test would detect 80% of the time.

        Args:
            level: The significance level of the test.
            seeds: The number of scores in each sample. By default it is the present number. The
                variance is assumed to stay as it was observed.
        """
        current_seeds = min(len(self.first), len(self.second))
        seeds = seeds or current_seeds
        low, high = self.interval
        df = float(self._run_test(0).df)
        standard_error = (
            (high - low) / 2 / stats.t.ppf(1 - ALPHA / 2, df) * math.sqrt(current_seeds / seeds)
        )
        df *= (seeds - 1) / (current_seeds - 1)
        noncentrality = special.nctdtrinc(df, 1 - _POWER, stats.t.ppf(1 - level / 2, df))
        return float(noncentrality * standard_error)

    def seeds_to_detect(self, gap: float, level: float) -> int | None:
        """Return how many seeds would detect a true difference of `gap` with 80% power.

        Return None if that would take more than `MAX_SEEDS`.
        """
        counts = range(min(len(self.first), len(self.second)), MAX_SEEDS + 1)
        index = bisect_left(
            counts, True, key=lambda seeds: self.minimum_detectable(level, seeds) <= gap
        )
        return counts[index] if index < len(counts) else None

    def _run_test(self, null: float, alternative: str = "two-sided") -> Any:
        with warnings.catch_warnings(action="ignore"):  # SciPy warns if a sample is constant
            return self.test(np.subtract(self.first, null), self.second, alternative=alternative)


def hedges_g(first: Sequence[float], second: Sequence[float]) -> float | None:
    """Return Hedges' g, or None if the samples are too small or have no variance.

    Hedges' g is the difference between the means in pooled standard deviations, with a correction
    for small samples.
    """
    df = len(first) + len(second) - 2
    squares = sum(float(np.var(side)) * len(side) for side in (first, second) if len(side))
    if min(len(first), len(second)) < 2 or squares < _MIN_SPREAD**2:
        return None
    correction = math.exp(math.lgamma(df / 2) - math.lgamma((df - 1) / 2)) / math.sqrt(df / 2)
    return correction * float(np.mean(first) - np.mean(second)) / math.sqrt(squares / df)


def holm(p_values: Sequence[float]) -> list[float]:
    """Return the p-values adjusted for multiple comparisons by the Holm-Bonferroni method."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    steps = np.asarray(p_values, float)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(steps))
    return adjusted.tolist()


def area_under_curve(sizes: Sequence[int], scores: Sequence[float]) -> float:
    """Return a learning curve's mean score, averaged over the logarithm of the training size."""
    if len(sizes) == 1:
        return scores[0]
    return float(np.trapezoid(scores, np.log(sizes)) / math.log(sizes[-1] / sizes[0]))


def first_crossing(x_values: Sequence[float], scores: Sequence[float], goal: float) -> float | None:
    """Return the x value at which a curve first reaches `goal`, or None if it never does.

    The curve is interpolated linearly between its points.
    """
    for index, score in enumerate(scores):
        if score >= goal:
            if index == 0:
                return x_values[0]
            fraction = (goal - scores[index - 1]) / (score - scores[index - 1])
            return x_values[index - 1] + fraction * (x_values[index] - x_values[index - 1])
    return None
