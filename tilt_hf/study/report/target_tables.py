"""This module makes one task's tables: scores, differences from baselines, and tokens saved."""

import math
from collections.abc import Iterator
from dataclasses import replace
from statistics import fmean

from tilt_hf.config.controls import CONTROLS, SCRATCH
from tilt_hf.config.tasks import ACCURACY, ALL_TOKENS, AREA, METRICS, TOKENS, Metric
from tilt_hf.study.analysis.groups import ScoreGroup, against_controls, distinct
from tilt_hf.study.analysis.phenomena import phenomena_of
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.analysis.statistics import Difference, first_crossing
from tilt_hf.study.analysis.verdicts import Evidence
from tilt_hf.study.folder import Record
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.formats import Table
from tilt_hf.study.report.papers import published_score
from tilt_hf.study.report.wording import (
    arm_name,
    best_as_shown,
    describe_controls,
    describe_direction,
    describe_free_readout,
    describe_missing_runs,
    describe_uncertainty,
    file_name,
    format_count,
    format_number,
    format_p_value,
    format_score,
    format_skip_reason,
    group_name,
    join_sentences,
    varying_fields,
)

GOAL_ACCURACY = 0.9  # used unless the target sets `goal`
_ARM_HEADER = ("encoder", "source")
_CHOSEN = "chosen on validation"
_LONG_ACCURACY = "long_accuracy"


def arms_with_token_counts(scores: Scores, group: ScoreGroup) -> list[Arm]:
    """Return the conditions for which the report counts the tokens needed to reach a given loss.

    They are the group's conditions that train the whole model, provided that at least one of them
    starts from pretrained weights.
    """
    target = scores.plan.targets[group.target]
    if TOKENS not in target.spec.metrics or len(target.sizes) > 1 or target.members:
        return []
    tuned = [arm._replace(size=target.points[0]) for arm in group.arms if scores.is_tuned(arm)]
    return tuned if any(not arm.is_control for arm in tuned) else []


def examples_needed(sizes: list[int], means: list[float], goal: float) -> str:
    """Format the number of training examples at which the mean accuracy first reaches `goal`.

    The learning curve is interpolated on a logarithmic scale of training sizes.
    """
    log_size = first_crossing([math.log(size) for size in sizes], means, goal)
    if log_size is None:
        return f"over {sizes[-1]:,}"
    return f"{sizes[0]:,} or fewer" if means[0] >= goal else format_count(math.exp(log_size))


class TargetTables:
    """A builder of the report's tables for conditions with comparable scores on one task."""

    def __init__(self, scores: Scores, group: ScoreGroup) -> None:
        self.scores = scores
        self.group = group
        self.target = scores.plan.targets[group.target]
        self.split = scores.split_name(group.target)
        self.label = scores.plan.look.label
        self.name = file_name(group)
        self.title = group_name(group, self.label)
        self.finished = [arm for arm in group.arms if scores.results(arm)]

    def tables(self) -> Iterator[Table]:
        has_curve = AREA in self.target.spec.metrics and self.target.sizes
        yield self._by_training_size() if has_curve else self._scores()
        yield from self._by_phenomenon()
        evidence = against_controls(self.scores, self.group)
        if any(test.p is not None for test in evidence):
            yield self._against_controls(evidence)
        if tuned := arms_with_token_counts(self.scores, self.group):
            yield self._tokens_to_goal(tuned)

    def _arm_cells(self, arm: Arm) -> list[str]:
        source = arm_name(arm, self.label)
        if arm.size and len(self.target.sizes) > 1:
            source += f", {arm.size:,} {self.target.unit}"
        return [self.label(arm.encoder), source]

    def _shown_metrics(self) -> list[Metric]:
        """Return the main metric, followed by the task's secondary metrics that have scores."""
        spec = self.target.spec
        others = [metric for metric in spec.metrics if metric.in_table or metric is spec.headline]
        return [self.group.metric] + [
            metric
            for metric in others
            if metric.name != self.group.metric.name
            and any(self.scores.sample(arm, metric.name).runs for arm in self.finished)
        ]

    def _scores(self) -> Table:
        scores = self.scores
        metrics = self._shown_metrics()
        has_choices = self.target.spec.trains or self.group.is_on_language or self.target.of
        has_uneven_overlap = len({round(r, 3) for r in scores.overlap_rates(self.finished)}) > 1
        arms = [arm._replace(size=size) for size in self.target.points for arm in self.group.arms]
        rows = []
        for arm in arms:
            samples = [scores.sample(arm, metric.name) for metric in metrics]
            paper = published_score(scores, arm)
            overlaps = scores.overlap_rates([arm])
            rows.append(
                [
                    *self._arm_cells(arm),
                    scores.choice(arm).variant if has_choices else "",
                    "1" if samples[0].is_single else str(len(samples[0].units)),
                    *map(format_score, samples, metrics),
                    f"{100 * max(overlaps):.1f}" if overlaps and has_uneven_overlap else "",
                    f"{paper[0]} ± {paper[1]}" if paper else "",
                ]
            )
        header = [*_ARM_HEADER, _CHOSEN, "seeds", *(metric.label for metric in metrics)]
        header += ["text seen in training (%)", "published score"]
        caption = join_sentences(
            f"{self.split} {metrics[0].label} on {self.title}.",
            describe_uncertainty(scores.sample(arm, metrics[0].name) for arm in arms),
            describe_direction(metrics[:1]),
            describe_controls(arms, self.label),
            describe_free_readout(scores, [self.group]),
            "Published scores are from Ri & Tsuruoka (2022). They are means with standard "
            "deviations, for that paper's model size." * any(row[-1] for row in rows),
        )
        return Table(self.name, caption, header, rows, labels=3)

    def _by_training_size(self) -> Table:
        scores = self.scores
        sizes = self.target.sizes
        goal = self.target.goal or GOAL_ACCURACY
        rows = []
        shown: list[Sample] = []
        for arm in self.group.arms:
            sized = [arm._replace(size=size) for size in sizes]
            samples = [scores.sample(sized_arm, ACCURACY.name) for sized_arm in sized]
            on_longer = scores.sample(sized[-1], _LONG_ACCURACY)
            means = [sample.mean for sample in samples if sample.mean is not None]
            chosen = [scores.choice(sized_arm).variant for sized_arm in sized]
            shown += samples
            rows.append(
                [
                    *self._arm_cells(arm),
                    "; ".join(chosen if len(set(chosen)) > 1 else chosen[:1]),
                    *(format_score(sample, ACCURACY) for sample in samples),
                    format_score(scores.sample(arm, AREA.name), AREA) if len(sizes) > 1 else "",
                    examples_needed(sizes, means, goal) if len(means) == len(sizes) > 1 else "",
                    format_score(on_longer, METRICS[_LONG_ACCURACY]) if on_longer.runs else "",
                ]
            )
            papers = [published_score(scores, sized_arm) for sized_arm in sized]
            if any(papers):
                numbers = (f"{100 * paper[0]:.0f}" if paper else "" for paper in papers)
                name = (
                    f"{arm_name(arm, self.label)}, base-sized model in Madasu & Srivastava (2022)"
                )
                rows.append(["", name, "", *numbers, "", "", ""])
        header = [*_ARM_HEADER, _CHOSEN, *(f"{size:,}" for size in sizes), "area under the curve"]
        header += [f"examples to reach {goal:.0%}", "on longer inputs"]
        caption = join_sentences(
            f"{self.split} {ACCURACY.label} on {self.title}, by the number of training examples.",
            describe_uncertainty(shown),
            "The area under the curve is the accuracy averaged over the logarithm of the number "
            "of examples." * (len(sizes) > 1),
            describe_controls(self.group.arms, self.label),
        )
        return Table(self.name, caption, header, rows, labels=3)

    def _by_phenomenon(self) -> Iterator[Table]:
        """Yield tables of accuracy on a grammar benchmark such as BLiMP, for each of its subtests.

        If the linguistic phenomenon of each subtest is known, accuracy is given by phenomenon too.
        """
        key = f"{self.split}_accuracy_by_paradigm"
        arms = [arm for arm in self.finished if arm.step is None]
        if not arms or self.target.members:
            return
        run = self.scores.results(arms[0])[0]
        paradigms = list(run["metrics"].get(key, ()))
        if len(paradigms) < 2:
            return
        if phenomena := phenomena_of(run["data"]["name"], paradigms):
            yield self._breakdown(arms, "phenomenon", phenomena | {"all paradigms": paradigms})
        by_paradigm = {paradigm: [paradigm] for paradigm in sorted(paradigms)}
        yield replace(self._breakdown(arms, "paradigm", by_paradigm), is_detail=True)

    def _breakdown(self, arms: list[Arm], unit: str, parts: dict[str, list[str]]) -> Table:
        """Make a table of a benchmark's accuracies, with a column for each experimental condition.

        `parts` maps the name of each row to the benchmark's subtests that the row averages.
        """

        def sample(arm: Arm, paradigms: list[str]) -> Sample:
            def mean_accuracy(record: Record) -> float | None:
                accuracies = record["results"]["metrics"][f"{self.split}_accuracy_by_paradigm"]
                has_all = accuracies.keys() >= set(paradigms)
                return fmean(accuracies[name] for name in paradigms) if has_all else None

            return self.scores.sample_of(arm, mean_accuracy)

        rows: list[list[str]] = []
        bold = set()
        shown: list[Sample] = []
        for name, paradigms in parts.items():
            samples = {arm: sample(arm, paradigms) for arm in arms}
            bold |= {(len(rows), 1 + arms.index(arm)) for arm in best_as_shown(samples, ACCURACY)}
            rows.append([name, *(format_score(score, ACCURACY) for score in samples.values())])
            shown += samples.values()
        fields = varying_fields(arms)
        header = [unit, *(arm_name(arm, self.label, fields) for arm in arms)]
        caption = join_sentences(
            f"{self.split} {ACCURACY.label} on {self.title}, by {unit}.",
            "The score of a phenomenon is the mean of its paradigms." * (unit == "phenomenon"),
            describe_uncertainty(shown),
            "The best mean in each row is in bold." * bool(bold),
            "Chance is 50%.",
        )
        return Table(f"{self.name} by {unit}", caption, header, rows, bold=frozenset(bold))

    def _against_controls(self, evidence: list[Evidence]) -> Table:
        metric = self.group.metric

        def cell(test: Evidence) -> str:
            if test.p_holm is None or test.difference is None:
                return format_skip_reason(test.skip_reason)
            difference = format_number(test.difference.estimate, metric, "+")
            return f"{difference} ({format_p_value(test.p_holm)})"

        cells = {
            (test.comparison.first, test.comparison.second.control): cell(test) for test in evidence
        }
        rows = [
            [
                *self._arm_cells(arm),
                *(cells.get((arm, control), "") for control in CONTROLS.values()),
            ]
            for arm in distinct(arm for arm, _ in cells)
        ]
        caption = join_sentences(
            f"Difference in {self.split} {metric.label} on {self.title}: each pretraining "
            "source's score minus each control's.",
            describe_direction([metric]),
            "The numbers in parentheses are p-values, with Holm's correction for all the "
            "comparisons in this table.",
            describe_controls(self.group.arms, self.label),
        )
        header = [*_ARM_HEADER, *(f"minus {self.label(name)}" for name in CONTROLS)]
        return Table(f"{self.name} controls", caption, header, rows, labels=2, is_detail=True)

    def _tokens_to_goal(self, arms: list[Arm]) -> Table:
        rows = []
        shown = []
        for arm in arms:
            row = [*self._arm_cells(arm), f"{self.scores.goal(arm.target, arm.encoder):.3f}"]
            for metric in (TOKENS, ALL_TOKENS):
                shown.append(self.scores.sample(arm, metric.name))
                row += [format_score(shown[-1], metric), self._saving(arm, metric)]
            rows.append(row)
        header = [*_ARM_HEADER, "goal loss", "real tokens", "saving"]
        header += ["tokens including pretraining", "saving including pretraining"]
        caption = join_sentences(
            "Number of tokens of real text needed to reach the goal validation loss on "
            f"{self.title}.",
            "The saving is relative to training from scratch." * any(row[4] for row in rows),
            "Where pretraining is included, it counts as the number of real tokens that would "
            "cost the same compute.",
            describe_uncertainty(shown),
            "A run is unscored if it never reached the goal, or had reached it by its first "
            "validation." * any(sample.unscored for sample in shown),
        )
        return Table(f"{self.name} tokens", caption, header, rows, labels=2)

    def _saving(self, arm: Arm, metric: Metric) -> str:
        """Format the percentage of tokens that a condition saves over training from scratch.

        The saving and its confidence interval are computed from the logarithms of the token counts.
        """
        scratch = arm._replace(source=SCRATCH.name, step=None)
        samples = [self.scores.sample(side, metric.name) for side in (arm, scratch)]
        if arm.source == SCRATCH.name or any(
            not sample.runs or describe_missing_runs(sample) for sample in samples
        ):
            return ""
        logs, scratch_logs = ([math.log(n) for n in sample.units.values()] for sample in samples)
        text = f"{-math.expm1(fmean(logs) - fmean(scratch_logs)):.0%}"
        is_paired = self.scores.plan.paired or arm.uses_published_weights
        if difference := (Difference.paired if is_paired else Difference.welch)(logs, scratch_logs):
            high, low = (-math.expm1(bound) for bound in difference.interval)
            text += f" ({low:.0%} to {high:.0%})"
        return text
