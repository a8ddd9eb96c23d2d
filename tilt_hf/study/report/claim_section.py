"""The part of a report on claims: each verdict, its evidence, and the scale it was tested at."""

import math
from collections.abc import Iterator

from tilt_hf.study.analysis.groups import distinct
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.statistics import ALPHA, MOST_SEEDS
from tilt_hf.study.analysis.verdicts import (
    CONTRADICTED,
    INCONCLUSIVE,
    NOT_RUN,
    SUPPORTED,
    Evidence,
    Verdict,
)
from tilt_hf.study.plan import Arm, Comparison
from tilt_hf.study.report.formats import Block, Heading, Paragraph, Table
from tilt_hf.study.report.wording import (
    arm_name,
    counted_noun,
    format_interval,
    format_number,
    format_score,
    joined,
    p_value,
    sentences,
    span,
    uncertainty,
    without_unit,
)

_EVIDENCE_HEADER = [
    *("arm A", "is claimed to be", "arm B", "on", "outcome", "A", "B"),
    *("A minus B", "95% confidence interval", "Hedges' g", "corrected p"),
]


def claim_section(scores: Scores, verdicts: list[Verdict]) -> Iterator[Block]:
    """Yield a table of all verdicts, and then a table of each claim's comparisons."""
    yield Heading("Claims")
    rows = [
        [one.claim.name, one.claim.says, one.outcome, _tally(one), _scale(scores, one)]
        for one in verdicts
    ]
    header = ["claim", "statement", "verdict", "comparisons", "tested with"]
    caption = (
        "The verdict on each claim, at a significance level of 0.05, with the outcomes of its "
        "comparisons and the size of the experiment."
    )
    yield Table("claims", caption, header, rows, labels=len(header))

    arms = [arm for verdict in verdicts for one in verdict.evidence for arm in _arms(one)]
    published = [run for arm in arms if arm.uses_published_weights for run in scores.results(arm)]
    if names := sorted({run["model"]["name"] for run in published}):
        yield Paragraph(
            f"A finding about published weights ({joined(names)}) holds for that one checkpoint. "
            "Its seeds vary the fine-tuning and the training subset, and not the pretraining."
        )
    for verdict in verdicts:
        claim = verdict.claim
        statement = f"“{claim.says.rstrip('.')}”" if claim.says else claim.name
        caption = sentences(
            f"The comparisons behind the claim {statement}, which is {verdict.outcome}.",
            uncertainty(side for one in verdict.evidence for side in (one.first, one.second)),
        )
        rows = [_evidence_row(scores, one) for one in verdict.evidence]
        yield Table(f"claim {claim.name}", caption, _EVIDENCE_HEADER, rows, 5, is_detail=True)


def _arms(evidence: Evidence) -> tuple[Arm, Arm]:
    return evidence.comparison.first, evidence.comparison.second


def _undecided(verdict: Verdict) -> Iterator[tuple[Evidence, float]]:
    """Yield each inconclusive comparison that has a test, with the level that it must pass."""
    for one in verdict.evidence:
        if one.outcome == INCONCLUSIVE and one.p is not None:
            yield one, ALPHA / (one.correction or len(verdict.evidence))


def seeds_needed(verdict: Verdict) -> tuple[int, str] | None:
    """Return the fewest seeds that would decide an inconclusive claim, and the verdict then.

    This takes each comparison's observed difference and variance to be the true ones.
    """
    counts = [
        (one.direction, one.deciding.seeds_to_detect(one.distance, level))
        for one, level in _undecided(verdict)
        if one.deciding
    ]
    wanted = {SUPPORTED: verdict.needed, CONTRADICTED: len(verdict.evidence) - verdict.needed + 1}
    ways = []
    for outcome, comparisons in wanted.items():
        seeds = [0] * verdict.count(outcome) + [n for side, n in counts if side == outcome and n]
        if len(seeds) >= comparisons:
            ways.append((sorted(seeds)[comparisons - 1], outcome))
    return min(ways, default=None)


def describe_remedy(verdict: Verdict) -> str:
    """Say what it would take to decide an inconclusive claim."""
    if needed := seeds_needed(verdict):
        seeds, outcome = needed
        return f"about {seeds} seeds to {'support' if outcome == SUPPORTED else 'contradict'} it"
    if verdict.count(NOT_RUN):
        return "the missing runs"
    if reasons := distinct(one.skip_reason for one in verdict.evidence if one.skip_reason):
        return f"a test of the comparisons that have none ({', '.join(reasons)})"
    return f"over {MOST_SEEDS:,} seeds"


def describe_power(scores: Scores, verdict: Verdict) -> str:
    """Give an inconclusive claim's minimum detectable difference, and its remedy."""
    undecided = list(_undecided(verdict))
    if not undecided:
        return ""
    comparison = undecided[0][0].comparison
    metric = scores.metric(comparison.first.target, comparison.metric)
    detectable = sorted(
        one.difference.minimum_detectable(level)
        for one, level in undecided
        if one.difference and one.comparison.metric == metric.name
    )
    wanted = verdict.needed - verdict.count(SUPPORTED)
    difference = max(detectable[:wanted], default=math.inf)
    scope = "" if len(undecided) >= wanted else "In the comparisons that could be tested, "
    if difference >= (1 if metric.is_share else math.inf):
        power = f"there are too few seeds to detect any difference in {without_unit(metric)}."
    else:
        unit = " points" if metric.is_share else ""
        power = (
            f"the minimum detectable difference in {without_unit(metric)} is "
            f"{format_number(difference, metric)}{unit}."
        )
    return sentences(
        scope + power,
        f"If the observed differences are the true ones, it would take {describe_remedy(verdict)}.",
    )


def _tally(verdict: Verdict) -> str:
    """Count the comparisons by outcome, as in `2 supported, 1 inconclusive; 3 must hold`."""
    outcomes = (SUPPORTED, CONTRADICTED, INCONCLUSIVE, NOT_RUN)
    counts = ", ".join(f"{verdict.count(one)} {one}" for one in outcomes if verdict.count(one))
    total = len(verdict.evidence)
    return counts if total == 1 else f"{counts}; {verdict.needed} of {total} must hold"


def _scale(scores: Scores, verdict: Verdict) -> str:
    """Describe the models, the seeds and the data behind a claim."""
    tested = [one for one in verdict.evidence if one.outcome != NOT_RUN]
    runs = [run for one in tested for arm in _arms(one) for run in scores.results(arm)]
    if not runs:
        return ""
    seeds = [len(side.units) for one in tested for side in (one.first, one.second)]
    shapes = distinct("{num_hidden_layers} × {hidden_size}".format(**run["body"]) for run in runs)
    sizes = {
        "pretraining tokens": [
            run["pretraining"]["compute"]["tokens"] for run in runs if run["pretraining"]
        ],
        "target words": [
            run["metrics"]["vocabulary_size"] for run in runs if "vocabulary_size" in run["metrics"]
        ],
        "examples": [
            run["settings"]["train_size"] for run in runs if run["settings"]["train_size"]
        ],
    }
    trial = f", but {scores.plan.max_steps:,} steps a run" if scores.plan.max_steps else ""
    parts = [
        f"preset {scores.plan.preset}{trial}",
        f"layers × width {joined(shapes)}",
        counted_noun(seeds[0], "seed") if len(set(seeds)) == 1 else f"{span(seeds)} seeds",
        *(f"{span(values)} {name}" for name, values in sizes.items() if values),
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
        arm_name(first, label, differing) or "the end of pretraining",
        _relation(comparison),
        arm_name(second, label, differing) or "the end of pretraining",
        ": ".join(filter(None, (shared, metric.label + offsets))),
        evidence.outcome + (f" ({evidence.skip_reason})" if evidence.skip_reason else ""),
        *(
            format_score(side, metric) if side.runs else ""
            for side in (evidence.first, evidence.second)
        ),
        format_number(difference.estimate if difference else None, metric, "+"),
        format_interval(difference.interval, metric) if difference else "",
        "" if evidence.effect is None else f"{evidence.effect:+.2f}",
        p_value(evidence.p_corrected),
    ]


def _relation(comparison: Comparison) -> str:
    size = abs(comparison.margin)
    margin = (
        f"{100 * size:g}%" if comparison.is_relative else format_number(size, comparison.metric)
    )
    if comparison.kind == "equivalent":
        return f"within {margin} of"
    if comparison.margin == 0:
        return "better than"
    return f"over {margin} better than" if comparison.margin > 0 else f"at most {margin} worse than"
