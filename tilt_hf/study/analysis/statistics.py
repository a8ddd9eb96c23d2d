"""Intervals, tests and corrections. A sample here has one score for each independent unit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

ALPHA = 0.05
_NO_SPREAD = 1e-12


def half_interval(scores: Sequence[float]) -> float | None:
    """Half the width of the mean's 95% interval."""
    if len(scores) < 2:
        return None
    return float(stats.t.ppf(1 - ALPHA / 2, len(scores) - 1) * stats.sem(scores))


@dataclass(frozen=True)
class Difference:
    """The first sample's mean less the second's, with its standard error and degrees of freedom."""

    estimate: float
    error: float
    freedom: float

    @classmethod
    def welch(cls, first: Sequence[float], second: Sequence[float]) -> "Difference | None":
        """None where there is nothing to judge the noise by."""
        if min(len(first), len(second)) < 2 or max(np.ptp(first), np.ptp(second)) < _NO_SPREAD:
            return None
        errors = [np.var(side, ddof=1) / len(side) for side in (first, second)]
        freedom = sum(errors) ** 2 / (
            errors[0] ** 2 / (len(first) - 1) + errors[1] ** 2 / (len(second) - 1)
        )
        return cls(float(np.mean(first) - np.mean(second)), math.sqrt(sum(errors)), float(freedom))

    @classmethod
    def paired(cls, first: Sequence[float], second: Sequence[float]) -> "Difference | None":
        gaps = np.subtract(first, second)
        if len(gaps) < 2 or np.ptp(gaps) < _NO_SPREAD:
            return None
        return cls(float(gaps.mean()), float(stats.sem(gaps)), len(gaps) - 1)

    @property
    def interval(self) -> tuple[float, float]:
        low, high = stats.t.interval(1 - ALPHA, self.freedom, self.estimate, self.error)
        return float(low), float(high)

    def p_value(self, null: float = 0) -> float:
        """Two-sided, against a true difference of `null`."""
        return float(2 * stats.t.sf(abs(self.estimate - null) / self.error, self.freedom))

    def p_within(self, margin: float) -> float:
        """Two one-sided tests, against a true difference of `margin` or more either way."""
        return float(stats.t.sf((margin - abs(self.estimate)) / self.error, self.freedom))

    def p_beyond(self, margin: float) -> float:
        """Two-sided, against a true difference of `margin` or less."""
        return min(1.0, 2 * (1 - self.p_within(margin)))


def hedges_g(first: Sequence[float], second: Sequence[float]) -> float | None:
    """The difference in pooled standard deviations, corrected for small samples."""
    freedom = len(first) + len(second) - 2
    squares = sum(float(np.var(side)) * len(side) for side in (first, second) if len(side))
    if min(len(first), len(second)) < 2 or squares < _NO_SPREAD**2:
        return None
    correction = math.exp(math.lgamma(freedom / 2) - math.lgamma((freedom - 1) / 2)) / math.sqrt(
        freedom / 2
    )
    return correction * float(np.mean(first) - np.mean(second)) / math.sqrt(squares / freedom)


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted so that the chance of any false finding among them stays at the level."""
    order = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(order))
    steps = np.asarray(p_values, float)[order] * np.arange(len(order), 0, -1)
    adjusted[order] = np.minimum(1, np.maximum.accumulate(steps))
    return adjusted.tolist()


def area_under_curve(sizes: Sequence[int], scores: Sequence[float]) -> float:
    """The mean score over the logarithm of the training size."""
    if len(sizes) == 1:
        return scores[0]
    return float(np.trapezoid(scores, np.log(sizes)) / math.log(sizes[-1] / sizes[0]))


def first_reach(places: Sequence[float], scores: Sequence[float], goal: float) -> float | None:
    """Where a rising curve first reaches `goal`, by a straight line between its points."""
    for index, score in enumerate(scores):
        if score >= goal:
            if index == 0:
                return places[0]
            share = (goal - scores[index - 1]) / (score - scores[index - 1])
            return places[index - 1] + share * (places[index] - places[index - 1])
    return None
