"""This module tests a study's hypotheses (its claims) against the scores of its runs.

The verdict on each is supported, contradicted, inconclusive or not run.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilt_hf.config.tasks import METRICS
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.analysis.statistics import ALPHA, Difference, hedges_g, holm
from tilt_hf.study.plan import HOLM, Claim, Comparison

SUPPORTED = "supported"
CONTRADICTED = "contradicted"
INCONCLUSIVE = "inconclusive"
NOT_RUN = "not run"
NO_VARIANCE = "no spread"  # the `skip_reason` when the scores are the same for every seed


@dataclass(frozen=True)
class Evidence:
    """The scores and statistical tests that compare two experimental conditions (arms).

    Attributes:
        comparison: What is claimed about the two arms.
        first: The first arm's scores.
        second: The second arm's scores.
        welch: Welch's t-test, with one score for each seed.
        paired: The t-test that pairs the two arms' scores by seed.
        by_runs: The t-test as Ri & Tsuruoka's paper does it, which treats runs from the same
            pretrained model as independent.
        effect: The effect size, as Hedges' g.
        p: The uncorrected p-value of the comparison as it was claimed, including its margin (the
            size of difference that counts).
        direction: The outcome that the comparison has if its p-value is significant.
        skip_reason: Why the comparison could not be tested, or an empty string if it was tested.
        is_paired: Whether the paired test decides the outcome. Otherwise Welch's test does.
        deciding: The test that decides the outcome. For a margin in percent, it is a test of the
            logarithms of the scores.
        distance: How far the difference that `deciding` estimates is from the margin.
        p_holm: The p-value after Holm's correction.
        correction: The factor by which the claim multiplies `p`. If it is None, `p_holm` is used.
    """

    comparison: Comparison
    first: Sample
    second: Sample
    welch: Difference | None
    paired: Difference | None
    by_runs: Difference | None
    effect: float | None
    p: float | None
    direction: str
    skip_reason: str
    is_paired: bool
    deciding: Difference | None
    distance: float
    p_holm: float | None = None
    correction: int | None = None

    @property
    def p_corrected(self) -> float | None:
        return (
            self.p_holm
            if self.p is None or self.correction is None
            else min(1.0, self.p * self.correction)
        )

    @property
    def difference(self) -> Difference | None:
        return self.paired if self.is_paired else self.welch

    @property
    def outcome(self) -> str:
        if self.first.left or self.second.left:
            return NOT_RUN
        p = self.p_corrected
        return self.direction if p is not None and p < ALPHA else INCONCLUSIVE


@dataclass(frozen=True)
class Verdict:
    """A hypothesis of the study, with the statistical tests that decide whether it holds."""

    claim: Claim
    evidence: list[Evidence]

    def count(self, outcome: str) -> int:
        return sum(evidence.outcome == outcome for evidence in self.evidence)

    @property
    def needed(self) -> int:
        """Return how many of the hypothesis's comparisons must hold for it to be supported."""
        return _needed(self.claim.join, len(self.evidence))

    @property
    def outcome(self) -> str:
        total = len(self.evidence)
        needed = self.needed
        if self.count(SUPPORTED) >= needed:
            return SUPPORTED
        if total - self.count(CONTRADICTED) < needed:
            return CONTRADICTED
        return NOT_RUN if self.count(NOT_RUN) == total else INCONCLUSIVE


def judge(scores: Scores) -> list[Verdict]:
    """Test each of the study's hypotheses (claims), and return the outcomes.

    With `seed_groups`, such as `[5, 10, 20]`, a claim is tested at each of those numbers of seeds.
    The first test that supports or contradicts it is final.
    """
    plan = scores.plan
    counts = [count for count in plan.seed_groups if count < len(plan.seeds)]
    stages = [*(scores.of_seeds(set(plan.seeds[:count])) for count in counts), scores]
    verdicts = []
    for claim in plan.claims:
        for stage in stages:
            evidence = compare_all(stage, claim.comparisons)
            if plan.rule != HOLM:
                evidence = conjunction_corrected(evidence, claim.join, len(plan.seed_groups) or 1)
            if (verdict := Verdict(claim, evidence)).outcome in (SUPPORTED, CONTRADICTED):
                break
        verdicts.append(verdict)
    return verdicts


def _needed(join: str, total: int) -> int:
    return {"all": total, "most": total // 2 + 1, "any": 1}[join]


def conjunction_corrected(family: Sequence[Evidence], join: str, looks: int = 1) -> list[Evidence]:
    """Correct the p-values of a hypothesis (a claim) that needs r of its n comparisons to hold.

    This is Benjamini and Heller's partial conjunction test: r comparisons must each be significant
    at the significance level divided by n - r + 1. So a claim that needs all of its comparisons is
    supported without any correction (Berger's intersection-union test), and needs the full
    correction to be contradicted.

    Args:
        family: The claim's comparisons.
        join: Whether "all", "most" or "any" of the comparisons must hold.
        looks: How many times the claim is to be tested as seeds are added. The significance level
            is divided equally among those tests.
    """
    needed = _needed(join, len(family))
    factors = {SUPPORTED: len(family) - needed + 1, CONTRADICTED: needed, INCONCLUSIVE: 1}
    return [
        replace(evidence, correction=factors[evidence.direction] * looks) for evidence in family
    ]


def compare_all(scores: Scores, comparisons: Sequence[Comparison]) -> list[Evidence]:
    """Test each comparison, and apply Holm's correction to all of their p-values together."""
    return holm_corrected(
        [
            compare(
                comparison,
                scores.sample(comparison.first, comparison.metric, comparison.offsets),
                scores.sample(comparison.second, comparison.metric, comparison.offsets),
                scores.plan.paired,
                scores.measurement_mismatch(
                    [comparison.first, comparison.second], comparison.metric
                ),
            )
            for comparison in comparisons
        ]
    )


def holm_corrected(family: Sequence[Evidence]) -> list[Evidence]:
    """Apply Holm's correction to the p-values of several comparisons.

    A comparison that could not be tested yet counts with a p-value of 1. The correction therefore
    does not get stricter when its runs finish, and cannot undo an earlier finding.
    """
    adjusted = holm([1.0 if evidence.p is None else evidence.p for evidence in family])
    return [
        replace(evidence, p_holm=None if evidence.p is None else p)
        for evidence, p in zip(family, adjusted, strict=True)
    ]


def compare(
    comparison: Comparison, first: Sample, second: Sample, by_seed: bool = False, mismatch: str = ""
) -> Evidence:
    """Test one comparison of two experimental conditions (arms), with an uncorrected p-value.

    Args:
        comparison: What is claimed about the two arms.
        first: The first arm's scores.
        second: The second arm's scores.
        by_seed: Whether to pair the scores by seed.
        mismatch: What differs in how the two arms were scored, such as "vocabularies". If it is
            not empty, the scores are not comparable and no test is made.
    """
    is_paired = by_seed or comparison.is_paired
    units = ({}, {}) if mismatch else (first.units, second.units)
    welch, paired = _differences(*units)
    deciding = paired if is_paired else welch
    margin = comparison.margin
    sign = METRICS[comparison.metric].sign
    if comparison.is_relative:
        is_positive = all(score > 0 for side in units for score in side.values())
        logs = ({seed: math.log(v) for seed, v in side.items() if is_positive} for side in units)
        # "30% better" means 0.7 times the other arm's perplexity, or 1.3 times its accuracy.
        margin_sign = sign if comparison.kind == "better" else 1
        log_welch, log_paired = _differences(*logs)
        deciding = log_paired if is_paired else log_welch
        margin = margin_sign * math.log1p(margin_sign * margin)

    skip_reason = _skip_reason(first, second, deciding)
    p = None
    direction = INCONCLUSIVE
    if mismatch and not (first.left or second.left):
        skip_reason = f"unlike {mismatch}"
    if deciding and not skip_reason:
        if comparison.kind == "better":
            holds = sign * deciding.estimate > margin
            p = deciding.p_value(sign * margin)
        else:
            holds = abs(deciding.estimate) < margin
            p = deciding.p_within(margin) if holds else deciding.p_beyond(margin)
        direction = SUPPORTED if holds else CONTRADICTED
    by_runs = Difference.welch(list(first.runs.values()), list(second.runs.values()))
    effect = hedges_g(*(list(side.values()) for side in units))
    tests = welch, paired, None if mismatch else by_runs
    estimate = deciding.estimate if deciding else 0
    observed = sign * estimate if comparison.kind == "better" else abs(estimate)
    distance = abs(observed - margin)
    return Evidence(
        comparison,
        first,
        second,
        *tests,
        effect,
        p,
        direction,
        skip_reason,
        is_paired,
        deciding,
        distance,
    )


def _differences(
    first: dict[int, float], second: dict[int, float]
) -> tuple[Difference | None, ...]:
    shared_seeds = sorted(first.keys() & second.keys())
    return (
        Difference.welch(list(first.values()), list(second.values())),
        Difference.paired(
            [first[seed] for seed in shared_seeds], [second[seed] for seed in shared_seeds]
        ),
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
    return "" if difference else NO_VARIANCE
