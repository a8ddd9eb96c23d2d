"""This module groups experimental conditions with comparable scores, and finds a clear winner."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from typing import TypeVar

from tilt_hf.config.tasks import ACCURACY, AREA, LANGUAGE, Metric
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.analysis.statistics import ALPHA
from tilt_hf.study.analysis.verdicts import NO_VARIANCE, SUPPORTED, Evidence, compare_all
from tilt_hf.study.plan import Arm, Comparison

Item = TypeVar("Item")


def distinct(values: Iterable[Item]) -> list[Item]:
    """Return the values without duplicates, in the order of their first occurrence."""
    return list(dict.fromkeys(values))


@dataclass(frozen=True)
class ScoreGroup:
    """Experimental conditions (arms) that were scored alike on one task, and so can be ranked.

    Attributes:
        sources: The pretraining sources that distinguish this group from other groups on the same
            target task. The list is empty if the target's name is enough.
        encoders: The encoders that distinguish this group, where its sources are not enough.
        is_on_language: Whether the pretrained models are scored directly on an artificial language
            or on their pretraining data, with no further training.
    """

    target: str
    arms: list[Arm]
    metric: Metric
    sources: list[str]
    encoders: list[str]
    is_on_language: bool

    @property
    def final_arms(self) -> list[Arm]:
        """Return the conditions that use the final pretrained model, not an earlier checkpoint."""
        return [arm for arm in self.arms if arm.step is None]


def compares_architectures(scores: Scores) -> bool:
    """Return whether the study compares architectures, as opposed to kinds of pretraining data.

    It does if at least one task was run with several architectures, and no task ranks models with
    different pretraining data against each other. Models that are each scored on their own
    pretraining data are not ranked against each other.
    """
    for name, target in scores.plan.targets.items():
        groups = [scores.arms(name)]
        if target.spec.data_format is LANGUAGE:
            groups = scores.comparable_groups(name, target.spec.headline.name)
            groups = [[arm for arm in arms if scores.results(arm)] for arms in groups]
        if any(len({arm.source for arm in arms}) > 1 for arms in groups):
            return False
    encoders_by_task = defaultdict(set)
    for arm in scores.cells:
        encoders_by_task[arm.source, arm.target].add(arm.encoder)
    return any(len(encoders) > 1 for encoders in encoders_by_task.values())


def score_groups(scores: Scores) -> list[ScoreGroup]:
    """Divide each task's experimental conditions into groups whose scores can be ranked.

    In a study that compares architectures, all the models in a group have the same pretraining
    data.
    """
    by_source = compares_architectures(scores)
    groups = []
    for name, target in scores.plan.targets.items():
        parts = scores.comparable_groups(name)
        if by_source:
            parts = [
                [arm for arm in arms if arm.source == source]
                for arms in parts
                for source in distinct(arm.source for arm in arms)
            ]
        source_lists = [distinct(arm.source for arm in arms) for arms in parts]
        for arms, sources in zip(parts, source_lists, strict=True):
            is_ambiguous = source_lists.count(sources) > 1
            groups.append(
                ScoreGroup(
                    target=name,
                    arms=arms,
                    metric=scores.metric(name, scores.headline(name, arms)),
                    sources=sources if by_source or len(parts) > 1 else [],
                    encoders=distinct(arm.encoder for arm in arms) if is_ambiguous else [],
                    is_on_language=target.spec.data_format is LANGUAGE,
                )
            )
    return groups


def chance_level(scores: Scores, group: ScoreGroup) -> float | None:
    """Return the accuracy that guessing would get on the group's task.

    Return None if that is unknown, or if the task is not scored by accuracy.
    """
    if group.metric.name not in (ACCURACY.name, AREA.name):
        return None
    levels = (scores.chance_level(arm) for arm in group.arms)
    return max((level for level in levels if level is not None), default=None)


def against_controls(scores: Scores, group: ScoreGroup) -> list[Evidence]:
    """Test each pretrained model in the group against each baseline of the same architecture.

    The baselines (controls) have, for example, random weights. The p-values get Holm's correction
    over all of these tests.
    """
    comparisons = [
        Comparison("better", arm, control, group.metric.name)
        for arm, control in product(group.arms, group.arms)
        if control.is_control and not arm.is_control
        if control.encoder == arm.encoder and control.origin in (None, arm.source)
    ]
    return compare_all(scores, comparisons)


def best_first(samples: dict[Arm, Sample], metric: Metric) -> list[Arm]:
    """Return the experimental conditions that have a score, from the best mean to the worst."""
    means = {arm: sample.mean for arm, sample in samples.items() if sample.mean is not None}
    return sorted(means, key=lambda arm: -metric.sign * means[arm])


def clear_leader(scores: Scores, arms: list[Arm], metric: Metric) -> Arm | None:
    """Return the experimental condition that significantly beats each of the others, or None.

    The leader has to win every test, so the p-values need no correction for multiple comparisons.
    The tests are two-sided, because the leader is picked after the scores have been seen.
    """
    ranked = best_first({arm: scores.sample(arm, metric.name) for arm in arms}, metric)
    if len(arms) < 2 or not ranked:
        return None
    leader = ranked[0]
    comparisons = [Comparison("better", leader, arm, metric.name) for arm in arms if arm != leader]
    return leader if all(map(_is_ahead, compare_all(scores, comparisons))) else None


def _is_ahead(evidence: Evidence) -> bool:
    """Return whether the first of two compared conditions is significantly better.

    The caller ensures that the first one's mean is at least as good as the second's.
    """
    first = evidence.first
    second = evidence.second
    if first.is_single and second.is_single:
        # Neither score depends on a seed, so their intervals over the examples must not overlap.
        if not (first.bounds and second.bounds):
            return False
        return max(first.bounds[0], second.bounds[0]) > min(first.bounds[1], second.bounds[1])
    if evidence.skip_reason == NO_VARIANCE:
        return first.mean != second.mean
    return evidence.direction == SUPPORTED and evidence.p is not None and evidence.p < ALPHA
