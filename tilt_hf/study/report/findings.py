"""This module writes a report's findings: which hypotheses held, what scored best, and caveats."""

from collections import defaultdict
from collections.abc import Iterator

from tilt_hf.config.controls import RANDOM
from tilt_hf.config.tasks import LM, PACKED_LM
from tilt_hf.study.analysis.groups import (
    ScoreGroup,
    best_first,
    clear_leader,
    compares_architectures,
    distinct,
)
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.verdicts import CONTRADICTED, INCONCLUSIVE, NOT_RUN, SUPPORTED, Verdict
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.claim_section import describe_power
from tilt_hf.study.report.formats import Block, Paragraph
from tilt_hf.study.report.gain_section import gain_section
from tilt_hf.study.report.wording import (
    arm_name,
    format_score,
    group_name,
    join_sentences,
    join_with_and,
    target_name,
    varying_fields,
)

# Each group of scores gets a paragraph, up to this many. Beyond that, the main table is clearer.
_MAX_GROUPS = 6
_NOTABLE_OVERLAP = 0.001  # as a fraction of the evaluation text
_FINDINGS = {
    SUPPORTED: "The evidence supports the claim {}.",
    CONTRADICTED: "The evidence is against the claim {}.",
    INCONCLUSIVE: "These runs cannot tell whether the claim {} is true.",
}


def findings(scores: Scores, verdicts: list[Verdict], groups: list[ScoreGroup]) -> Iterator[Block]:
    """Yield the paragraphs, tables and figures of a report's Findings section."""
    for verdict in verdicts:
        if verdict.outcome != NOT_RUN:
            details = describe_power(scores, verdict) if verdict.outcome == INCONCLUSIVE else ""
            yield Paragraph(join_sentences(describe_verdict(verdict), details))
    targets = scores.plan.targets
    groups = [group for group in groups if not targets[group.target].frees_readout_of]
    if compares_architectures(scores):
        yield from _leading_architectures(scores, groups)
    elif len(groups) <= _MAX_GROUPS:
        yield from (Paragraph(text) for group in groups if (text := _leading_arms(scores, group)))
    yield from _unsplit_gains(scores)
    for name, target in targets.items():
        if target.frees_readout_of:
            yield from gain_section(scores, name)
    notable = [name for name in targets if _has_notable_overlap(scores, name)]
    if overlap := _overlap(scores, notable):
        yield Paragraph(overlap)


def describe_verdict(verdict: Verdict) -> str:
    """Return a sentence that says whether a hypothesis was supported, contradicted or neither.

    The outcome comes before the hypothesis, so that a reader cannot mistake the hypothesis for the
    result.
    """
    says = verdict.claim.says.rstrip(".")
    name = verdict.claim.name
    return _FINDINGS[verdict.outcome].format(f"“{says}” ({name})" if says else name)


def _leading_architectures(scores: Scores, groups: list[ScoreGroup]) -> Iterator[Paragraph]:
    label = scores.plan.look.label
    tasks_led: dict[str | None, list[str]] = {encoder: [] for encoder in (*scores.encoders, None)}
    for group in groups:
        if sum(bool(scores.sample(arm, group.metric.name).runs) for arm in group.final_arms) > 1:
            leader = clear_leader(scores, group.final_arms, group.metric)
            tasks_led[leader.encoder if leader else None].append(group_name(group, label))
    for encoder, tasks in tasks_led.items():
        if tasks and encoder:
            yield Paragraph(f"The best architecture on {join_with_and(tasks)} is {label(encoder)}.")
        elif tasks:
            yield Paragraph(f"No architecture is clearly ahead on {join_with_and(tasks)}.")


def _leading_arms(scores: Scores, group: ScoreGroup) -> str:
    """Say which pretraining data scores best in a group, and then which baseline does."""
    parts = []
    for is_control in (False, True):
        arms = [arm for arm in group.final_arms if arm.is_control == is_control]
        parts.append(_standing(scores, group, arms, "control" if is_control else "source"))
    if not any(parts):
        return ""
    first, *rest = filter(None, parts)
    name = group_name(group, scores.plan.look.label)
    return join_sentences(
        f"On {name}, measured by {group.metric.label}, {first}", *map(join_sentences, rest)
    )


def _standing(scores: Scores, group: ScoreGroup, arms: list[Arm], kind: str) -> str:
    """Name the best experimental condition if it is clearly ahead, or give the range of scores."""
    samples = {arm: scores.sample(arm, group.metric.name) for arm in arms}
    ranked = best_first(samples, group.metric)
    if not ranked:
        return ""
    label = scores.plan.look.label
    has_encoders = "encoder" in varying_fields(group.final_arms)
    differ_by_encoder = varying_fields(arms) == ["encoder"]
    if differ_by_encoder:
        kind = f"encoder with the {kind} “{arm_name(arms[0], label)}”"

    def name(arm: Arm) -> str:
        if differ_by_encoder:
            return f"“{label(arm.encoder)}”"
        source = arm_name(arm, label)
        encoder = label(arm.encoder)
        return f"“{source}” ({encoder})" if has_encoders and encoder != source else f"“{source}”"

    def score(arm: Arm) -> str:
        return format_score(samples[arm], group.metric)

    best = ranked[0]
    if len(ranked) == 1:
        return f"the {kind} {name(best)} scores {score(best)}."
    if clear_leader(scores, arms, group.metric):
        return f"the best {kind} is {name(best)}, at {score(best)}."
    reason = f"no {kind} is clearly ahead of all the others"
    if all(len(sample.units) < 2 and not sample.is_single for sample in samples.values()):
        reason = f"one seed cannot show which {kind} is ahead"
    return (
        f"{reason}. The scores range from {score(best)} for {name(best)} to {score(ranked[-1])} "
        f"for {name(ranked[-1])}."
    )


def _unsplit_gains(scores: Scores) -> Iterator[Paragraph]:
    """Yield a caveat if the study does not test why frozen pretrained layers beat random ones.

    Much of their gain over random weights can come from the final norm alone. Measuring that takes
    extra runs in which the norm trains.
    """
    targets = scores.plan.targets
    split = {target.frees_readout_of for target in targets.values()}
    unsplit = [
        scores.plan.look.label(name)
        for name, target in targets.items()
        if target.spec in (LM, PACKED_LM) and name not in split and not target.frees_readout_of
        if any(arm.source == RANDOM.name and scores.results(arm) for arm in scores.arms(name))
    ]
    if unsplit:
        yield Paragraph(
            f"On {join_with_and(unsplit)}, part of any gain over random weights may come from the "
            "final norm alone. A frozen random model cannot rescale its output, whereas almost "
            "any pretraining learns a suitable scale. To measure that part separately, set "
            "readout to true in the study file."
        )


def _has_notable_overlap(scores: Scores, target: str) -> bool:
    return max(scores.overlap_rates(scores.arms(target)), default=0) >= _NOTABLE_OVERLAP


def minor_overlap(scores: Scores, target: str) -> str:
    """State a target's train-test overlap, if it is too small to appear among the findings."""
    return "" if _has_notable_overlap(scores, target) else _overlap(scores, [target])


def _overlap(scores: Scores, targets: list[str]) -> str:
    """Say how much of each target's evaluation text also occurs in its training text."""
    targets_by_share = defaultdict(list)
    for name in targets:
        rates = scores.overlap_rates(scores.arms(name))
        if rates and not scores.plan.targets[name].frees_readout_of:
            share = " to ".join(distinct(f"{rate:.1%}" for rate in (min(rates), max(rates))))
            targets_by_share[share].append(target_name(name, scores.plan.look.label))
    shares = [f"{share} for {join_with_and(names)}" for share, names in targets_by_share.items()]
    if not shares:
        return ""
    return (
        f"The proportion of the {scores.split_name()} text that also occurs in the training text "
        "is "
        f"{', and '.join(shares)}."
    )
