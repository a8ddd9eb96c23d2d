"""From two arms' scores to evidence, and from a claim's evidence to its verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilt_hf.settings.tasks import METRICS
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.analysis.statistics import ALPHA, Difference, hedges_g, holm
from tilt_hf.study.plan import Claim, Comparison

SUPPORTED, CONTRADICTED, INCONCLUSIVE, NOT_RUN = (
    "supported",
    "contradicted",
    "inconclusive",
    "not run",
)


@dataclass(frozen=True)
class Evidence:
    comparison: Comparison
    first: Sample
    second: Sample
    welch: Difference | None
    paired: Difference | None
    by_runs: Difference | None  # as Ri & Tsuruoka test, with every transfer taken as independent
    effect: float | None
    p: float | None  # of the comparison's own question, before Holm's correction
    direction: str  # its outcome if that is significant
    skip_reason: str  # why it can have no outcome
    p_holm: float | None = None

    @property
    def difference(self) -> Difference | None:
        return self.paired if self.comparison.is_paired else self.welch

    @property
    def outcome(self) -> str:
        if self.first.left or self.second.left:
            return NOT_RUN
        return self.direction if self.p_holm is not None and self.p_holm < ALPHA else INCONCLUSIVE


@dataclass(frozen=True)
class Verdict:
    claim: Claim
    evidence: list[Evidence]

    def count(self, outcome: str) -> int:
        return sum(one.outcome == outcome for one in self.evidence)

    @property
    def outcome(self) -> str:
        total = len(self.evidence)
        needed = {"all": total, "most": total // 2 + 1, "any": 1}[self.claim.join]
        if self.count(SUPPORTED) >= needed:
            return SUPPORTED
        if total - self.count(CONTRADICTED) < needed:
            return CONTRADICTED
        return NOT_RUN if self.count(NOT_RUN) == total else INCONCLUSIVE


def judge(scores: Scores) -> list[Verdict]:
    return [Verdict(claim, compare_all(scores, claim.comparisons)) for claim in scores.plan.claims]


def compare_all(scores: Scores, comparisons: Sequence[Comparison]) -> list[Evidence]:
    return holm_corrected(
        [
            compare(c, *(scores.sample(arm, c.metric, c.offsets) for arm in (c.first, c.second)))
            for c in comparisons
        ]
    )


def holm_corrected(family: Sequence[Evidence]) -> list[Evidence]:
    """One that has no test still counts, so finishing a study never weakens what it showed."""
    adjusted = holm([1.0 if one.p is None else one.p for one in family])
    return [
        replace(one, p_holm=None if one.p is None else p)
        for one, p in zip(family, adjusted, strict=True)
    ]


def compare(comparison: Comparison, first: Sample, second: Sample) -> Evidence:
    is_paired, units = comparison.is_paired, (first.units, second.units)
    welch, paired = _differences(*units)
    deciding, margin = paired if is_paired else welch, comparison.margin
    sign = METRICS[comparison.metric].sign
    if comparison.is_relative:
        is_positive = all(score > 0 for side in units for score in side.values())
        logs = ({seed: math.log(v) for seed, v in side.items() if is_positive} for side in units)
        # "30% better" is 0.7 of the other's perplexity, or 1.3 of its accuracy.
        way = sign if comparison.kind == "better" else 1
        deciding, margin = _differences(*logs)[is_paired], way * math.log1p(way * margin)

    skip_reason, p, direction = _skip_reason(first, second, deciding), None, INCONCLUSIVE
    if deciding and not skip_reason:
        if comparison.kind == "better":
            holds, p = sign * deciding.estimate > margin, deciding.p_value(sign * margin)
        else:
            holds = abs(deciding.estimate) < margin
            p = deciding.p_within(margin) if holds else deciding.p_beyond(margin)
        direction = SUPPORTED if holds else CONTRADICTED
    by_runs = Difference.welch(list(first.runs.values()), list(second.runs.values()))
    effect = hedges_g(*(list(side.values()) for side in units))
    tests = welch, paired, by_runs
    return Evidence(comparison, first, second, *tests, effect, p, direction, skip_reason)


def _differences(one: dict[int, float], other: dict[int, float]) -> tuple[Difference | None, ...]:
    both = sorted(one.keys() & other.keys())
    return (
        Difference.welch(list(one.values()), list(other.values())),
        Difference.paired([one[seed] for seed in both], [other[seed] for seed in both]),
    )


def _skip_reason(first: Sample, second: Sample, difference: Difference | None) -> str:
    if first.left or second.left:
        return "unfinished" if first.runs and second.runs else "no runs"
    if first.folders & second.folders:
        return "the same runs"
    if failed := first.failed + second.failed:
        return f"{failed} failed"
    if unscored := first.unscored + second.unscored:
        return f"{unscored} without this score"
    if min(len(first.units), len(second.units)) < 2:
        return "one seed"
    return "" if difference else "no spread"
