"""From two arms' scores to evidence, and from a claim's evidence to its verdict."""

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
NO_VARIANCE = "no spread"  # why a comparison of scores that no seed changes has no test


@dataclass(frozen=True)
class Evidence:
    """Holds the scores and the tests of one comparison between two arms."""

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
    is_paired: bool
    deciding: Difference | None  # of the logarithms, for a margin in percent
    distance: float  # from that to the margin
    p_holm: float | None = None
    correction: int | None = None  # by which its claim multiplies `p`. Without one, Holm's decides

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
    """Holds a claim and the evidence from which its outcome follows."""

    claim: Claim
    evidence: list[Evidence]

    def count(self, outcome: str) -> int:
        return sum(one.outcome == outcome for one in self.evidence)

    @property
    def needed(self) -> int:
        return _needed(self.claim.join, len(self.evidence))

    @property
    def outcome(self) -> str:
        total, needed = len(self.evidence), self.needed
        if self.count(SUPPORTED) >= needed:
            return SUPPORTED
        if total - self.count(CONTRADICTED) < needed:
            return CONTRADICTED
        return NOT_RUN if self.count(NOT_RUN) == total else INCONCLUSIVE


def judge(scores: Scores) -> list[Verdict]:
    """Judge each claim. With `seed_groups`, the first group of seeds that decides it counts."""
    plan = scores.plan
    counts = [count for count in plan.seed_groups if count < len(plan.seeds)]
    looks = [*(scores.of_seeds(set(plan.seeds[:count])) for count in counts), scores]
    verdicts = []
    for claim in plan.claims:
        for look in looks:
            evidence = compare_all(look, claim.comparisons)
            if plan.rule != HOLM:
                evidence = conjunction_corrected(evidence, claim.join, len(plan.seed_groups) or 1)
            if (verdict := Verdict(claim, evidence)).outcome in (SUPPORTED, CONTRADICTED):
                break
        verdicts.append(verdict)
    return verdicts


def _needed(join: str, total: int) -> int:
    return {"all": total, "most": total // 2 + 1, "any": 1}[join]


def conjunction_corrected(family: Sequence[Evidence], join: str, looks: int = 1) -> list[Evidence]:
    """Apply Benjamini and Heller's test that r of n comparisons hold.

    It needs r of them to pass at the level divided by n - r + 1.
    So `all` needs no correction to be supported (Berger's intersection-union test), and the full
    one to be contradicted. The level is shared equally among the planned `looks`.
    """
    needed = _needed(join, len(family))
    factors = {SUPPORTED: len(family) - needed + 1, CONTRADICTED: needed, INCONCLUSIVE: 1}
    return [replace(one, correction=factors[one.direction] * looks) for one in family]


def compare_all(scores: Scores, comparisons: Sequence[Comparison]) -> list[Evidence]:
    """Test each comparison, with Holm's correction over all of them."""
    return holm_corrected(
        [
            compare(
                c,
                scores.sample(c.first, c.metric, c.offsets),
                scores.sample(c.second, c.metric, c.offsets),
                scores.plan.paired,
                scores.unlike([c.first, c.second], c.metric),
            )
            for c in comparisons
        ]
    )


def holm_corrected(family: Sequence[Evidence]) -> list[Evidence]:
    """Apply Holm's correction. Untested comparisons count, so finishing weakens no finding."""
    adjusted = holm([1.0 if one.p is None else one.p for one in family])
    return [
        replace(one, p_holm=None if one.p is None else p)
        for one, p in zip(family, adjusted, strict=True)
    ]


def compare(
    comparison: Comparison, first: Sample, second: Sample, by_seed: bool = False, unlike: str = ""
) -> Evidence:
    """Test one comparison. `unlike` names what keeps the two scores from being comparable."""
    is_paired = by_seed or comparison.is_paired
    units = ({}, {}) if unlike else (first.units, second.units)
    welch, paired = _differences(*units)
    deciding = paired if is_paired else welch
    margin = comparison.margin
    sign = METRICS[comparison.metric].sign
    if comparison.is_relative:
        is_positive = all(score > 0 for side in units for score in side.values())
        logs = ({seed: math.log(v) for seed, v in side.items() if is_positive} for side in units)
        # "30% better" is 0.7 of the other's perplexity, or 1.3 of its accuracy.
        way = sign if comparison.kind == "better" else 1
        deciding = _differences(*logs)[is_paired]
        margin = way * math.log1p(way * margin)

    skip_reason = _skip_reason(first, second, deciding)
    p = None
    direction = INCONCLUSIVE
    if unlike and not (first.left or second.left):
        skip_reason = f"unlike {unlike}"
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
    tests = welch, paired, None if unlike else by_runs
    estimate = deciding.estimate if deciding else 0
    distance = abs((sign * estimate if comparison.kind == "better" else abs(estimate)) - margin)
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
    return "" if difference else NO_VARIANCE
