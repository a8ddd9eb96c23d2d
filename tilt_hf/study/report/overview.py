"""The top of a report: the main table, and one figure of the same scores."""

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
    abridged,
    arm_name,
    best_as_shown,
    direction,
    format_number,
    format_score,
    group_name,
    missing_runs,
    sentences,
    span,
    uncertainty,
)

MAIN_TABLE = "main"  # the name of its files
CLEAR_LEAD = "†"
_MOST_COLUMNS = 5  # of targets. With more, and with fewer arms, the table is turned on its side


@dataclass(frozen=True)
class _Scoreline:
    """Holds the scores that the main table ranks together, as one of its rows or columns."""

    name: str
    metric: Metric
    samples: dict[Arm, Sample]
    chance: float | None = None
    leader: Arm | None = None

    def chance_cell(self) -> str:
        """Write the chance level, with more decimals if it would round to zero."""
        if self.chance is not None and 0 < self.chance < 0.001:
            return f"{100 * self.chance:.1g}"
        return format_number(self.chance, self.metric)

    def cell(self, arm: Arm) -> str:
        return format_score(self.samples[arm], self.metric) + (
            CLEAR_LEAD if arm == self.leader else ""
        )


class Overview:
    """Lays out every target's main score for every arm, as a table and as a figure.

    In a study that compares architectures, they are the columns and each task is a row. Otherwise
    each pair of an encoder and a source is a row, and each target a column.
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
        if self.of_architectures:  # the targets of one source belong together
            sources = distinct(arm.source for arm in sorted(arms, key=lambda arm: arm.is_control))
            self.groups.sort(key=lambda group: sources.index(group.arms[0].source))
            self.fields = ["encoder"]
        else:
            self.fields = ["encoder", "source"] if len(scores.encoders) > 1 else ["source"]
        arms.sort(key=lambda arm: (scores.encoders.index(arm.encoder), arm.is_control))
        self.arm_by_key = {self._key(arm): arm for arm in arms}
        self.keys = list(self.arm_by_key)
        self.is_transposed = self.of_architectures or len(self.groups) > max(
            _MOST_COLUMNS, len(self.arm_by_key)
        )
        self.scorelines = list(map(self._scoreline, self.groups))
        self.speeds = list(self._speeds())

    def _key(self, arm: Arm) -> tuple[str, ...]:
        """Return what the arms in one row of the table, or in one column if it is turned, share."""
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
                place = self.keys.index(self._key(arm))
                cells[index][place] = line.cell(arm)
                if arm in best_as_shown(line.samples, line.metric):
                    best.add((index, place))
        lay_out = self._with_arms_as_columns if self.is_transposed else self._with_arms_as_rows
        return lay_out(lines, cells, best).without_empty_columns()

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
        bold = frozenset((line, 2 + place) for line, place in best)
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
                *(line[place] for line in cells),
            ]
            for place, arm in enumerate(arms)
        ]
        if any(line.chance is not None for line in lines):
            chances = (line.chance_cell() for line in lines)
            rows.append([*[""] * (len(self.fields) - 1), "chance", "", *chances])
        names = [f"{line.name}: {line.metric.label}" for line in lines]
        header = [*self.fields, "parameters", *names]
        bold = frozenset((place, len(self.fields) + 1 + line) for line, place in best)
        return Table(MAIN_TABLE, self._caption(lines), header, rows, len(self.fields), bold=bold)

    @cached_property
    def _counts(self) -> ParameterCounts:
        return parameter_counts(self.scores)

    def _parameters(self, arm: Arm) -> str:
        return span(self._counts.by_encoder[arm.encoder])

    def _caption(self, lines: list[_Scoreline]) -> str:
        labels = distinct(line.metric.label for line in self.scorelines)
        what = f"{self.scores.split_name()} {labels[0] if len(labels) == 1 else 'scores'}"
        subject = "each architecture on each task" if self.of_architectures else "each source"
        way = "row" if self.is_transposed else "column"
        counted = "without" if self._counts.is_body_only else "with"
        if len(self.scores.encoders) > 1:
            parameters = f"Parameters are counted {counted} embeddings and task heads."
        else:
            [encoder] = self.scores.encoders
            parameters = (
                f"The encoder, {self.label(encoder)}, has {span(self._counts.by_encoder[encoder])} "
                f"parameters {counted} embeddings and task heads."
            )
        if any(arm.is_control for arm in self.arm_by_key.values()) and not self.of_architectures:
            subject += " and control"
        has_best = any(best_as_shown(line.samples, line.metric) for line in lines)
        return sentences(
            f"{what} of {subject}.",
            uncertainty(sample for line in self.scorelines for sample in line.samples.values()),
            direction(line.metric for line in lines),
            f"The best mean in each {way} is in bold." * has_best,
            f"{CLEAR_LEAD} marks a significant lead over every other score in the {way} (p < 0.05)."
            * any(line.leader for line in lines),
            "Chance is the accuracy of always giving the most frequent answer."
            * any(line.chance is not None for line in lines),
            "Speed is measured over the whole of training, validation included." * len(self.speeds),
            parameters,
        )

    def picture(self) -> Picture | None:
        """Return the figure of all scores, or None if one target's own figure shows them all."""
        if not self.groups or (len(self.groups) == 1 and not self.of_architectures):
            return None
        samples = [sample for line in self.scorelines for sample in line.samples.values()]
        missing = "A star marks a mean that lacks a run." * any(map(missing_runs, samples))
        split = self.scores.split_name()
        if self.of_architectures:
            caption = sentences(
                f"{split} scores of each architecture on each task.",
                uncertainty(samples, "lines"),
                missing,
            )
            return Picture("architectures", caption, dot_figure(self.scores, self._dot_panels()))
        targets_by_metric = defaultdict(list)
        for line in self.scorelines:
            targets_by_metric[line.metric.label].append(line.name)
        metrics = [f"{label} for {abridged(names)}" for label, names in targets_by_metric.items()]
        what = "score" if len(metrics) > 1 else self.scorelines[0].metric.label
        caption = sentences(
            f"Mean {split} {what} of each source and control on each target.",
            f"The score is {'; '.join(metrics)}." * (len(metrics) > 1),
            "Blue is better than the target's baseline, and red is worse. The baseline is the mean "
            "of frozen random weights, or else of training from scratch, or else of all scores. "
            "Each target has its own colour scale, which does not show significance.",
            missing,
        )
        return Picture("heat map", caption, heat_map(self.scores, self.groups, self._cells()))

    def _cells(self) -> dict[Arm, tuple[str, str]]:
        """Name each arm's row and column in the heat map, in the layout that has fewer cells.

        One layout is the main table's. The other puts the encoders side by side for each target.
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
        """Put all rows of one share on an axis from 0 to 100%, and other rows on their own."""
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
