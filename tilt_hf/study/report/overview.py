"""This module makes the main table that opens a report, and a figure of the same scores."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from tilt_hf.config.tasks import Metric
from tilt_hf.study.analysis.costs import SPEED, ParameterCounts, parameter_counts, training_speeds
from tilt_hf.study.analysis.groups import (
    ScoreGroup,
    chance_level,
    clear_leader,
    compares_architectures,
    distinct,
)
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.formats import Picture, Table
from tilt_hf.study.report.plots.dots import DotPanel, DotRow, dot_figure
from tilt_hf.study.report.plots.heat_map import heat_map
from tilt_hf.study.report.wording import (
    MISSING_RUN_NOTE,
    abridge_names,
    arm_name,
    best_as_shown,
    describe_controls,
    describe_direction,
    describe_free_readout,
    describe_missing_runs,
    describe_uncertainty,
    format_number,
    format_range,
    format_score,
    group_name,
    join_sentences,
)

MAIN_TABLE = "main"  # the base name of the main table's files
CLEAR_LEAD = "†"
# The table is transposed if it has more targets than this, and more targets than arms.
_MAX_COLUMNS = 5


@dataclass(frozen=True)
class _Scoreline:
    """One row or column of the main table, whose scores are ranked against each other."""

    name: str
    metric: Metric
    samples: dict[Arm, Sample]
    chance: float | None = None
    leader: Arm | None = None

    def chance_cell(self) -> str:
        """Format the chance level, with extra decimals if it would otherwise round to zero."""
        if self.chance is not None and 0 < self.chance < 0.001:
            return f"{100 * self.chance:.1g}"
        return format_number(self.chance, self.metric)

    def cell(self, arm: Arm) -> str:
        return format_score(self.samples[arm], self.metric) + (
            CLEAR_LEAD if arm == self.leader else ""
        )


class Overview:
    """A table and a figure of the main score of every experimental condition in a study.

    In a study that compares architectures, each architecture is a column and each task is a row. In
    any other study, each pair of an architecture and its pretraining data is a row, and each target
    task is a column.
    """

    def __init__(self, scores: Scores, groups: list[ScoreGroup]) -> None:
        self.scores = scores
        self.label = scores.plan.look.label
        self.of_architectures = compares_architectures(scores)
        self.groups = [
            group
            for group in groups
            if any(scores.sample(arm, group.metric.name).runs for arm in group.final_arms)
        ]
        arms = [arm for group in self.groups for arm in group.final_arms]
        if self.of_architectures:  # keep the rows of each source together
            sources = distinct(arm.source for arm in sorted(arms, key=lambda arm: arm.is_control))
            self.groups.sort(key=lambda group: sources.index(group.arms[0].source))
            self.fields = ["encoder"]
        else:
            self.fields = ["encoder", "source"] if len(scores.encoders) > 1 else ["source"]
        arms.sort(key=lambda arm: (scores.encoders.index(arm.encoder), arm.is_control))
        self.arm_by_key = {self._key(arm): arm for arm in arms}
        self.keys = list(self.arm_by_key)
        self.is_transposed = self.of_architectures or len(self.groups) > max(
            _MAX_COLUMNS, len(self.arm_by_key)
        )
        self.scorelines = list(map(self._scoreline, self.groups))
        self.speeds = list(self._speeds())

    def _key(self, arm: Arm) -> tuple[str, ...]:
        """Return the key of a condition's row in the main table, or of its column if transposed."""
        return tuple(getattr(arm, field) for field in self.fields)

    def _scoreline(self, group: ScoreGroup) -> _Scoreline:
        return _Scoreline(
            group_name(group, self.label),
            group.metric,
            {arm: self.scores.sample(arm, group.metric.name) for arm in group.final_arms},
            chance_level(self.scores, group),
            clear_leader(self.scores, group.final_arms, group.metric),
        )

    def _speeds(self) -> Iterator[_Scoreline]:
        if self.of_architectures and (speeds := training_speeds(self.scores, self.groups)):
            yield _Scoreline(group_name(speeds.group, self.label), SPEED, speeds.samples)

    def table(self) -> Table | None:
        """Return the main table, or None if no run has a score yet."""
        if not self.groups:
            return None
        lines = [*self.scorelines, *self.speeds]
        cells = [[""] * len(self.keys) for _ in lines]
        best = set()
        for index, line in enumerate(lines):
            for arm in line.samples:
                arm_index = self.keys.index(self._key(arm))
                cells[index][arm_index] = line.cell(arm)
                if arm in best_as_shown(line.samples, line.metric):
                    best.add((index, arm_index))
        make_table = self._with_arms_as_columns if self.is_transposed else self._with_arms_as_rows
        return make_table(lines, cells, best).without_empty_columns()

    def _with_arms_as_columns(
        self, lines: list[_Scoreline], cells: list[list[str]], best: set[tuple[int, int]]
    ) -> Table:
        arms = self.arm_by_key.values()
        names = [arm_name(arm, self.label, self.fields) for arm in arms]
        shows_metric = len({line.metric.label for line in lines}) > 1
        rows = [
            [line.name, line.metric.label * shows_metric, *row, line.chance_cell()]
            for line, row in zip(lines, cells, strict=True)
        ]
        if len(self.scores.encoders) > 1:
            rows.append(["parameters", "", *map(self._parameters, arms), ""])
        header = ["task" if self.of_architectures else "target", "metric", *names, "chance"]
        bold = frozenset((line, 2 + arm_index) for line, arm_index in best)
        return Table(MAIN_TABLE, self._caption(lines), header, rows, labels=2, bold=bold)

    def _with_arms_as_rows(
        self, lines: list[_Scoreline], cells: list[list[str]], best: set[tuple[int, int]]
    ) -> Table:
        arms = list(self.arm_by_key.values())
        first_arms = {arm.encoder: arm for arm in reversed(arms)}.values()
        counted = first_arms if len(self.scores.encoders) > 1 else ()
        rows = [
            [
                *(arm_name(arm, self.label, [field]) for field in self.fields),
                self._parameters(arm) if arm in counted else "",
                *(line[arm_index] for line in cells),
            ]
            for arm_index, arm in enumerate(arms)
        ]
        if any(line.chance is not None for line in lines):
            chances = (line.chance_cell() for line in lines)
            rows.append([*[""] * (len(self.fields) - 1), "chance", "", *chances])
        names = [f"{line.name}: {line.metric.label}" for line in lines]
        header = [*self.fields, "parameters", *names]
        bold = frozenset((arm_index, len(self.fields) + 1 + line) for line, arm_index in best)
        return Table(MAIN_TABLE, self._caption(lines), header, rows, len(self.fields), bold=bold)

    @cached_property
    def _counts(self) -> ParameterCounts:
        return parameter_counts(self.scores)

    def _parameters(self, arm: Arm) -> str:
        return format_range(self._counts.by_encoder[arm.encoder])

    def _caption(self, lines: list[_Scoreline]) -> str:
        labels = distinct(line.metric.label for line in self.scorelines)
        score_name = f"{self.scores.split_name()} {labels[0] if len(labels) == 1 else 'scores'}"
        subject = (
            "each architecture on each task" if self.of_architectures else "each pretraining source"
        )
        line_kind = "row" if self.is_transposed else "column"
        counted = "excluding" if self._counts.is_body_only else "including"
        if len(self.scores.encoders) > 1:
            parameters = f"Parameters are counted {counted} the embeddings and the output head."
        else:
            [encoder] = self.scores.encoders
            parameters = (
                f"The model ({self.label(encoder)}) has "
                f"{format_range(self._counts.by_encoder[encoder])} parameters, {counted} the "
                "embeddings and the output head."
            )
        if any(arm.is_control for arm in self.arm_by_key.values()) and not self.of_architectures:
            subject += " and control"
        arms = [arm for line in self.scorelines for arm in line.samples]
        has_best = any(best_as_shown(line.samples, line.metric) for line in lines)
        return join_sentences(
            f"{score_name} for {subject}.",
            describe_uncertainty(
                sample for line in self.scorelines for sample in line.samples.values()
            ),
            describe_direction(line.metric for line in lines),
            f"The best mean in each {line_kind} is in bold." * has_best,
            f"{CLEAR_LEAD} marks a significant lead over every other score in the {line_kind} (p "
            "< 0.05)." * any(line.leader for line in lines),
            "Chance is the accuracy of always giving the most frequent answer."
            * any(line.chance is not None for line in lines),
            "Speed is measured over the whole training run, including validation."
            * len(self.speeds),
            describe_controls(arms, self.label),
            describe_free_readout(self.scores, self.groups),
            parameters,
        )

    def picture(self) -> Picture | None:
        """Return a figure of all the main scores, or None if the report does not need one.

        If all the scores are on one task and comparable, that task's own section shows them
        instead.
        """
        if not self.groups or (len(self.groups) == 1 and not self.of_architectures):
            return None
        samples = [sample for line in self.scorelines for sample in line.samples.values()]
        missing = MISSING_RUN_NOTE * any(map(describe_missing_runs, samples))
        split = self.scores.split_name()
        if self.of_architectures:
            caption = join_sentences(
                f"{split} scores for each architecture on each task.",
                describe_uncertainty(samples, "lines"),
                missing,
            )
            return Picture("architectures", caption, dot_figure(self.scores, self._dot_panels()))
        targets_by_metric = defaultdict(list)
        for line in self.scorelines:
            targets_by_metric[line.metric.label].append(line.name)
        metrics = [
            f"{label} for {abridge_names(names)}" for label, names in targets_by_metric.items()
        ]
        score_name = "score" if len(metrics) > 1 else self.scorelines[0].metric.label
        caption = join_sentences(
            f"Mean {split} {score_name} for each pretraining source and control on each target "
            "task.",
            f"The score is {', and '.join(metrics)}." * (len(metrics) > 1),
            "Blue is better than the task's baseline, and red is worse. The baseline is the "
            "score with frozen random weights. If there is none, it is the score of training "
            "from scratch, or else the mean of all scores. Each task has a separate colour "
            "scale, and the colours do not show statistical significance.",
            describe_free_readout(self.scores, self.groups),
            missing,
        )
        return Picture("heat map", caption, heat_map(self.scores, self.groups, self._cells()))

    def _cells(self) -> dict[Arm, tuple[str, str]]:
        """Return the names of each experimental condition's row and column in the heat map.

        There are two layouts, and the one with fewer cells is used. One is the main table's layout.
        The other has a row for each pretraining source, and a column for each task and encoder.
        """
        as_in_table = {}
        side_by_side = {}
        for line in self.scorelines:
            for arm in sorted(line.samples, key=lambda arm: self.keys.index(self._key(arm))):
                name = arm_name(arm, self.label, self.fields)
                as_in_table[arm] = (line.name, name) if self.is_transposed else (name, line.name)
                column = f"{line.name}, {self.label(arm.encoder)}"
                side_by_side[arm] = arm_name(arm, self.label), column

        def size(cells: dict[Arm, tuple[str, str]]) -> int:
            return math.prod(len(set(names)) for names in zip(*cells.values(), strict=True))

        return min(as_in_table, side_by_side, key=size)

    def _dot_panels(self) -> list[DotPanel]:
        """Arrange the scores into panels, each of which has one horizontal axis.

        Tasks share a panel if they have the same metric and it is comparable across tasks, as
        accuracy is. Every other task gets a separate panel.
        """
        panels: dict[tuple[Metric, str], DotPanel] = {}
        for line in (*self.scorelines, *self.speeds):
            metric = line.metric
            axis_label = metric.label
            if metric is not SPEED:
                axis_label = f"{self.scores.split_name()} {axis_label}"
            if not metric.higher_is_better:
                axis_label += " (lower is better)"
            has_bars = metric.is_share or metric is SPEED
            key = metric, "" if metric.is_share or metric.is_across_texts else line.name
            panel = panels.setdefault(key, DotPanel(metric, axis_label, [], has_bars))
            panel.rows.append(DotRow(line.name, line.samples, line.chance))
        return list(panels.values())
