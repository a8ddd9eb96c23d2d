"""The report's part on claims: each verdict, its evidence, and the scale that it was tested at."""

import math
from collections.abc import Iterator

from tilt_hf.config.tasks import METRICS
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
from tilt_hf.study.report.formats import Block, Heading, Table, Text
from tilt_hf.study.report.wording import arm_name, interval, number, p_value, span, summary


def claim_summary(scores: Scores, verdicts: list[Verdict]) -> Iterator[Block]:
    yield Heading("Claims")
    rows = [[v.claim.name, v.claim.says, v.outcome, stats(v), scale(scores, v)] for v in verdicts]
    header = ["claim", "says", "verdict", "its comparisons", "tested at"]
    yield Table("claims", "Each claim's verdict.", header, rows, labels=len(header))
    arms = [arm for v in verdicts for one in v.evidence for arm in one.comparison[1:3]]
    names = {r["model"]["name"] for a in arms if a.is_one_checkpoint for r in scores.results(a)}
    if names:
        yield Text(
            f"A finding about published weights is about that one checkpoint: "
            f"{', '.join(sorted(names))}. Its seeds vary the fine-tuning and the training subset, "
            "and not the pretraining."
        )
    for verdict in verdicts:
        claim = verdict.claim
        caption = (
            f"{claim.name} is {verdict.outcome}: the evidence for {claim.join} of its comparisons."
        )
        rows = [_row(scores, one) for one in verdict.evidence]
        yield Table(f"claim {claim.name}", caption, _HEADER, rows, labels=5, is_detail=True)


def _undecided(verdict: Verdict) -> Iterator[tuple[Evidence, float]]:
    """Its inconclusive comparisons that have a test, each with the level that it must pass."""
    for one in verdict.evidence:
        if one.outcome == INCONCLUSIVE and one.p is not None:
            yield one, ALPHA / (one.correction or len(verdict.evidence))


def remedy(verdict: Verdict) -> str:
    """What an inconclusive claim would take, if each comparison keeps the gap that it has now."""
    counts = [
        (one.direction, one.deciding.seeds_to_find(one.distance, level))
        for one, level in _undecided(verdict)
        if one.deciding
    ]
    ways = []
    for side, verb, wanted in (
        (SUPPORTED, "support", verdict.needed),
        (CONTRADICTED, "contradict", len(verdict.evidence) - verdict.needed + 1),
    ):
        own = sorted([0] * verdict.count(side) + [n for way, n in counts if way == side and n])
        ways += [(seeds, verb) for seeds in own[wanted - 1 : wanted]]
    if ways:
        return "about {} seeds to {} it".format(*min(ways))
    if verdict.count(NOT_RUN):
        return "the missing runs"
    if reasons := dict.fromkeys(one.skip_reason for one in verdict.evidence if one.skip_reason):
        return f"a test of the comparisons that have none ({', '.join(reasons)})"
    return f"over {MOST_SEEDS:,} seeds"


def what_it_would_take(scores: Scores, verdict: Verdict) -> str:
    """The gap that enough of an inconclusive claim's comparisons could see, and its remedy."""
    undecided = list(_undecided(verdict))
    if not undecided:
        return ""
    comparison = undecided[0][0].comparison
    metric = METRICS[comparison.metric]
    gaps = sorted(
        one.difference.detectable(level)
        for one, level in undecided
        if one.difference and one.comparison.metric == metric.name
    )
    wanted = verdict.needed - verdict.count(SUPPORTED)
    gap = max(gaps[:wanted], default=math.inf)
    subject = "It" if len(undecided) >= wanted else "The part that has been tested"
    seen = (
        f"{subject} had too few seeds to be likely to see any gap"
        if gap >= (1 if metric.is_share else math.inf)
        else f"{subject} could have seen a gap of {number(gap, metric.name)}"
    )
    label = scores.metric_label(comparison.first.target, metric.name)
    return (
        f" {seen} in {label}. If the gaps seen so far are the true ones, it would take "
        f"{remedy(verdict)}."
    )


def stats(verdict: Verdict) -> str:
    outcomes = (SUPPORTED, CONTRADICTED, INCONCLUSIVE, NOT_RUN)
    counts = ", ".join(f"{verdict.count(one)} {one}" for one in outcomes if verdict.count(one))
    return f"needs {verdict.claim.join}: {counts}"


def scale(scores: Scores, verdict: Verdict) -> str:
    tested = [one for one in verdict.evidence if one.outcome != NOT_RUN]
    runs = [run for one in tested for arm in one.comparison[1:3] for run in scores.results(arm)]
    if not runs:
        return ""
    seeds = span(len(side.units) for one in tested for side in (one.first, one.second))
    shapes = dict.fromkeys(
        "{num_hidden_layers} × {hidden_size}".format(**run["body"]) for run in runs
    )
    facts = {
        "pretraining tokens": [
            r["pretraining"]["compute"]["tokens"] for r in runs if r["pretraining"]
        ],
        "target words": [
            r["metrics"]["vocabulary_size"] for r in runs if "vocabulary_size" in r["metrics"]
        ],
        "examples": [r["settings"]["train_size"] for r in runs if r["settings"]["train_size"]],
    }
    trial = f", but {scores.plan.max_steps:,} steps a run" if scores.plan.max_steps else ""
    parts = [
        scores.plan.preset + trial,
        " and ".join(shapes),
        f"{seeds} seed{'s' if seeds != '1' else ''}",
    ]
    return "; ".join(parts + [f"{span(values)} {name}" for name, values in facts.items() if values])


_HEADER = [
    *("first", "claimed to be", "second", "on", "outcome", "first's score", "second's score"),
    *("difference", "95% interval", "Hedges' g", "p"),
]


def _row(scores: Scores, evidence: Evidence) -> list[str]:
    comparison, difference = evidence.comparison, evidence.difference
    first, second, metric = comparison.first, comparison.second, comparison.metric
    own = [field for field in Arm._fields if getattr(first, field) != getattr(second, field)]
    shared = arm_name(first, [field for field in Arm._fields if field not in own])
    offsets = f" at offsets {', '.join(map(str, comparison.offsets))}" if comparison.offsets else ""
    label = scores.metric_label(first.target, metric) + offsets
    return [
        arm_name(first, own) or "the end",
        _relation(comparison),
        arm_name(second, own) or "the end",
        f"{shared}: {label}" if shared else label,
        evidence.outcome + (f" ({evidence.skip_reason})" if evidence.skip_reason else ""),
        *(summary(side, metric) if side.runs else "" for side in (evidence.first, evidence.second)),
        number(difference.estimate if difference else None, metric, "+"),
        interval(difference.interval, metric) if difference else "",
        "" if evidence.effect is None else f"{evidence.effect:+.2f}",
        p_value(evidence.p_corrected),
    ]


def _relation(comparison: Comparison) -> str:
    size = abs(comparison.margin)
    margin = f"{100 * size:g}%" if comparison.is_relative else number(size, comparison.metric)
    if comparison.kind == "equivalent":
        return f"within {margin} of"
    if comparison.margin == 0:
        return "better than"
    return f"over {margin} better than" if comparison.margin > 0 else f"at most {margin} worse than"
