"""This module writes the report's section on the study's hypotheses (claims) and their tests."""

import math
from collections.abc import Iterator

from tilt_hf.study.analysis.groups import distinct
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.statistics import ALPHA, MAX_SEEDS
from tilt_hf.study.analysis.verdicts import (
    CONTRADICTED,
    INCONCLUSIVE,
    NOT_RUN,
    SUPPORTED,
    Evidence,
    Verdict,
)
from tilt_hf.study.plan import HOLM, Arm, Comparison
from tilt_hf.study.report.formats import Block, Heading, Paragraph, Table
from tilt_hf.study.report.wording import (
    arm_name,
    counted_noun,
    describe_uncertainty,
    format_interval,
    format_number,
    format_p_value,
    format_range,
    format_score,
    format_skip_reason,
    join_sentences,
    join_with_and,
    without_unit,
)

_EVIDENCE_HEADER = [
    *("arm A", "is claimed to be", "arm B", "measured on", "outcome", "score of A", "score of B"),
    *("A minus B", "95% confidence interval", "Hedges' g", "corrected p-value"),
]


def claim_section(scores: Scores, verdicts: list[Verdict]) -> Iterator[Block]:
    """Yield a table of whether each hypothesis held, and then a table of each one's tests."""
    yield Heading("Claims")
    rows = [
        [
            verdict.claim.name,
            verdict.claim.says,
            verdict.outcome,
            _tally(verdict),
            _describe_size(scores, verdict),
        ]
        for verdict in verdicts
    ]
    header = ["claim", "statement", "verdict", "comparisons", "size of the experiment"]
    caption = (
        "The verdict on each claim, at a significance level of 0.05, with the outcomes of its "
        "comparisons and the size of the experiment."
    )
    yield Table("claims", caption, header, rows, labels=len(header))

    arms = [arm for verdict in verdicts for evidence in verdict.evidence for arm in _arms(evidence)]
    published = [run for arm in arms if arm.uses_published_weights for run in scores.results(arm)]
    if names := sorted({run["model"]["name"] for run in published}):
        yield Paragraph(
            f"A finding about published weights ({join_with_and(names)}) holds only for that "
            "checkpoint. The seeds vary the fine-tuning and the choice of training examples, but "
            "not the pretraining."
        )
    correction = "Holm's method" if scores.plan.rule == HOLM else "the partial conjunction test"
    for verdict in verdicts:
        claim = verdict.claim
        statement = f"“{claim.says.rstrip('.')}”" if claim.says else claim.name
        caption = join_sentences(
            f"Comparisons that test the claim {statement} (verdict: {verdict.outcome}).",
            describe_uncertainty(
                side for evidence in verdict.evidence for side in (evidence.first, evidence.second)
            ),
            f"Hedges' g is the effect size, and the p-values are corrected by {correction}."
            * any(evidence.p is not None for evidence in verdict.evidence),
        )
        rows = [_evidence_row(scores, evidence) for evidence in verdict.evidence]
        yield Table(f"claim {claim.name}", caption, _EVIDENCE_HEADER, rows, 5, is_detail=True)


def _arms(evidence: Evidence) -> tuple[Arm, Arm]:
    return evidence.comparison.first, evidence.comparison.second


def _undecided(verdict: Verdict) -> Iterator[tuple[Evidence, float]]:
    """Yield each comparison that was tested but is inconclusive, with its significance level."""
    for evidence in verdict.evidence:
        if evidence.outcome == INCONCLUSIVE and evidence.p is not None:
            yield evidence, ALPHA / (evidence.correction or len(verdict.evidence))


def seeds_needed(verdict: Verdict) -> tuple[int, str] | None:
    """Estimate how many seeds would settle an inconclusive hypothesis, and which way.

    The estimate assumes that each comparison's observed difference and variance are the true ones.
    Return None if more seeds alone would not settle it.
    """
    counts = [
        (evidence.direction, evidence.deciding.seeds_to_detect(evidence.distance, level))
        for evidence, level in _undecided(verdict)
        if evidence.deciding
    ]
    comparisons_needed = {
        SUPPORTED: verdict.needed,
        CONTRADICTED: len(verdict.evidence) - verdict.needed + 1,
    }
    options = []
    for outcome, comparisons in comparisons_needed.items():
        seeds = [0] * verdict.count(outcome) + [n for side, n in counts if side == outcome and n]
        if len(seeds) >= comparisons:
            options.append((sorted(seeds)[comparisons - 1], outcome))
    return min(options, default=None)


def describe_remedy(verdict: Verdict) -> str:
    """Return what an inconclusive hypothesis needs, such as `about 12 seeds to support it`."""
    if needed := seeds_needed(verdict):
        seeds, outcome = needed
        return f"about {seeds} seeds to {'support' if outcome == SUPPORTED else 'contradict'} it"
    if verdict.count(NOT_RUN):
        return "the runs that are still missing"
    if reasons := distinct(
        evidence.skip_reason for evidence in verdict.evidence if evidence.skip_reason
    ):
        explanations = ", ".join(map(format_skip_reason, reasons))
        return f"usable scores for the comparisons that could not be tested ({explanations})"
    return f"over {MAX_SEEDS:,} seeds to decide it"


def describe_power(scores: Scores, verdict: Verdict) -> str:
    """For an inconclusive hypothesis, state the smallest difference that its test could detect.

    Also say what would settle the hypothesis, such as more seeds.
    """
    undecided = list(_undecided(verdict))
    if not undecided:
        return ""
    comparison = undecided[0][0].comparison
    metric = scores.metric(comparison.first.target, comparison.metric)
    detectable = sorted(
        evidence.difference.minimum_detectable(level)
        for evidence, level in undecided
        if evidence.difference and evidence.comparison.metric == metric.name
    )
    still_needed = verdict.needed - verdict.count(SUPPORTED)
    difference = max(detectable[:still_needed], default=math.inf)
    scope = "" if len(undecided) >= still_needed else "In the comparisons that could be tested, "
    if difference >= (1 if metric.is_share else math.inf):
        power = f"there are too few seeds to detect any difference in {without_unit(metric)}."
    else:
        unit = " points" if metric.is_share else ""
        power = (
            f"the minimum detectable difference in {without_unit(metric)} is "
            f"{format_number(difference, metric)}{unit}."
        )
    remedy = describe_remedy(verdict)
    if seeds_needed(verdict) or not any(evidence.skip_reason for evidence in verdict.evidence):
        advice = f"If the observed differences are the true ones, it would take {remedy}."
    else:
        advice = f"Deciding the claim would take {remedy}."
    return join_sentences(scope + power, advice)


def _tally(verdict: Verdict) -> str:
    """Count a hypothesis's tests by outcome, as in `2 of 3 supported, 1 of 3 inconclusive`."""
    outcomes = (SUPPORTED, CONTRADICTED, INCONCLUSIVE, NOT_RUN)
    total = len(verdict.evidence)
    counts = ", ".join(
        f"{verdict.count(outcome)} of {total} {outcome}"
        for outcome in outcomes
        if verdict.count(outcome)
    )
    return counts if total == 1 else f"{counts}; the claim needs {verdict.needed} to be supported"


def _describe_size(scores: Scores, verdict: Verdict) -> str:
    """Describe the model sizes, the number of seeds and the data used to test a hypothesis."""
    tested = [evidence for evidence in verdict.evidence if evidence.outcome != NOT_RUN]
    runs = [run for evidence in tested for arm in _arms(evidence) for run in scores.results(arm)]
    if not runs:
        return ""
    seeds = [len(side.units) for evidence in tested for side in (evidence.first, evidence.second)]
    shapes = distinct(
        "{num_hidden_layers}-layer, {hidden_size}-wide".format(**run["body"]) for run in runs
    )
    sizes = {
        "pretraining tokens": [
            run["pretraining"]["compute"]["tokens"] for run in runs if run["pretraining"]
        ],
        "words in the target's vocabulary": [
            run["metrics"]["vocabulary_size"] for run in runs if "vocabulary_size" in run["metrics"]
        ],
        "training examples": [
            run["settings"]["train_size"] for run in runs if run["settings"]["train_size"]
        ],
    }
    trial = (
        f", with every run set to {scores.plan.max_steps:,} steps" if scores.plan.max_steps else ""
    )
    parts = [
        f"preset {scores.plan.preset}{trial}",
        f"{join_with_and(shapes)} models",
        counted_noun(seeds[0], "seed") if len(set(seeds)) == 1 else f"{format_range(seeds)} seeds",
        *(f"{format_range(values)} {name}" for name, values in sizes.items() if values),
    ]
    return "; ".join(parts)


def _evidence_row(scores: Scores, evidence: Evidence) -> list[str]:
    comparison = evidence.comparison
    difference = evidence.difference
    first, second = _arms(evidence)
    label = scores.plan.look.label
    metric = scores.metric(first.target, comparison.metric)
    differing = [field for field in Arm._fields if getattr(first, field) != getattr(second, field)]
    shared = arm_name(first, label, [field for field in Arm._fields if field not in differing])
    offsets = f" at offsets {', '.join(map(str, comparison.offsets))}" if comparison.offsets else ""
    return [
        arm_name(first, label, differing) or "the final checkpoint",
        _describe_relation(comparison),
        arm_name(second, label, differing) or "the final checkpoint",
        ": ".join(filter(None, (shared, metric.label + offsets))),
        evidence.outcome
        + (f" ({format_skip_reason(evidence.skip_reason)})" if evidence.skip_reason else ""),
        *(
            format_score(side, metric) if side.runs else ""
            for side in (evidence.first, evidence.second)
        ),
        format_number(difference.estimate if difference else None, metric, "+"),
        format_interval(difference.interval, metric) if difference else "",
        "" if evidence.effect is None else f"{evidence.effect:+.2f}",
        format_p_value(evidence.p_corrected),
    ]


def _describe_relation(comparison: Comparison) -> str:
    size = abs(comparison.margin)
    margin = (
        f"{100 * size:g}%" if comparison.is_relative else format_number(size, comparison.metric)
    )
    if comparison.kind == "equivalent":
        return f"within {margin} of"
    if comparison.margin == 0:
        return "better than"
    return f"over {margin} better than" if comparison.margin > 0 else f"at most {margin} worse than"
