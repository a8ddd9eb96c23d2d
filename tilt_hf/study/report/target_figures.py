"""This module draws one task's figures: its scores, and curves by size, steps, tokens or length."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tilt_hf.config.controls import SCRATCH
from tilt_hf.config.tasks import ACCURACY, AREA, EXCESS_LOSS, LOSS, Metric
from tilt_hf.study.analysis.groups import ScoreGroup, chance_level, distinct
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.folder import Record
from tilt_hf.study.plan import PUBLISHED, Arm
from tilt_hf.study.report.formats import Picture
from tilt_hf.study.report.papers import published_score
from tilt_hf.study.report.plots.curves import Curve, CurvePanel, curve_figure, split_by_encoder
from tilt_hf.study.report.plots.dots import DotPanel, DotRow, dot_figure
from tilt_hf.study.report.plots.layout import Styles
from tilt_hf.study.report.target_tables import arms_with_token_counts
from tilt_hf.study.report.wording import (
    MISSING_RUN_NOTE,
    arm_name,
    describe_controls,
    describe_direction,
    describe_free_readout,
    describe_missing_runs,
    describe_uncertainty,
    file_name,
    group_name,
    join_sentences,
    join_with_and,
    varying_fields,
)

Points = Sequence[Sequence[float]]  # one run's (x, y) pair at each of its validations
PanelMaker = Callable[[ScoreGroup, str, list[Arm]], CurvePanel]  # takes a title and the arms
_MAX_NAMED = 3  # a caption names at most this many groups
_MAX_SIZES = 4  # the figure by model size has panels for at most this many training sizes


def mean_curves(
    scores: Scores, arms: list[Arm], read: Callable[[Record], Points]
) -> tuple[dict[Arm, Curve], bool]:
    """Interpolate the runs' curves at common x values, to average them within each condition.

    A run that stopped early keeps its last value. Dropping it would leave only the slower runs in
    the average.

    Returns:
        The curve of each experimental condition that has one, and whether any run stopped earlier
        than the other runs of its condition.
    """
    by_arm = {}
    has_early_stop = False
    for arm in arms:
        cells = scores.chosen_at_largest_size(arm).cells
        curves = {cell.run: np.transpose(read(scores.records[cell.run])) for cell in cells}
        if not curves or not all(curve.size for curve in curves.values()):
            continue
        has_early_stop |= len({curve.size for curve in curves.values()}) > 1
        start = max(curve[0, 0] for curve in curves.values())
        longest = max(curves.values(), key=lambda curve: curve[0, -1])
        by_arm[arm] = {
            x: scores.sample_of(arm, partial(_value_at, curves, x))
            for x in np.maximum(longest[0], start).tolist()
        }
    return by_arm, has_early_stop


def _value_at(curves: dict[str, NDArray[np.float64]], x: float, record: Record) -> float:
    x_values, values = curves[record["run"]]
    return float(np.interp(x, x_values, values))


def is_as_trained(scores: Scores, arm: Arm) -> bool:
    """Return whether a condition's models are evaluated on data just like their pretraining data.

    It must come from the same source with the same settings, and so not have longer sentences, for
    example.
    """
    return all(run["metrics"].get("is_as_trained") for run in scores.results(arm))


class TargetFigures:
    """A builder of the report's figures for one target task.

    A figure of curves has a panel for each group of conditions whose scores are comparable.
    """

    def __init__(self, scores: Scores, groups: list[ScoreGroup]) -> None:
        self.scores = scores
        self.groups = groups
        self.name = groups[0].target
        self.target = scores.plan.targets[self.name]
        self.split = scores.split_name(self.name)
        self.label = scores.plan.look.label

    def score_pictures(self) -> Iterator[Picture]:
        """Yield a dot plot for each group of comparable scores that no figure of curves shows."""
        if self.target.spec.has_offsets or len(self.target.sizes) > 1:
            return
        for group in self.groups:
            rows = self._dot_rows(group)
            samples = [sample for row in rows for sample in row.samples.values()]
            if not any(sample.runs for sample in samples):
                continue
            axis_label = f"{self.split} {group.metric.label}"
            caption = join_sentences(
                f"{axis_label} on {group_name(group, self.label)}.",
                describe_direction([group.metric]),
                describe_uncertainty(samples, "lines"),
                MISSING_RUN_NOTE * any(map(describe_missing_runs, samples)),
                describe_controls(group.arms, self.label),
                describe_free_readout(self.scores, [group]),
                "Crosses mark the scores of Ri & Tsuruoka (2022), for that paper's model size."
                * any(row.papers for row in rows),
            )
            figure = dot_figure(self.scores, [DotPanel(group.metric, axis_label, rows)])
            yield Picture(file_name(group), caption, figure)

    def _dot_rows(self, group: ScoreGroup) -> list[DotRow]:
        """Make a dot plot's rows, one for each pretraining source.

        If there is only one source, make a row for each encoder instead.
        """
        fields = varying_fields(group.arms)
        fields = fields if fields == ["encoder"] else ["source", "step"]
        chance = chance_level(self.scores, group)
        rows: dict[str, DotRow] = {}
        for arm in sorted(group.arms, key=lambda arm: arm.is_control):
            name = arm_name(arm, self.label, fields)
            row = rows.setdefault(name, DotRow(name, {}, chance))
            row.samples[arm] = self.scores.sample(arm, group.metric.name)
            if paper := published_score(self.scores, arm._replace(size=self.target.points[-1])):
                row.papers[arm] = paper[0]
        return list(rows.values())

    def curve_pictures(self) -> Iterator[Picture]:
        """Yield every figure of curves for which the runs recorded the necessary data."""
        pictures = (
            self.by_offset(),
            self.by_training_size(),
            self.by_length_and_depth(),
            *self.pretraining_curves(),
            self.by_pretraining_step(),
            self.by_tokens(),
            self.by_model_size(),
        )
        return filter(None, pictures)

    def _finished(self, group: ScoreGroup) -> list[Arm]:
        return [arm for arm in group.final_arms if self.scores.results(arm)]

    def _picture(
        self,
        suffix: str,
        caption: str,
        metric: Metric,
        y_label: str,
        parts: list[tuple[ScoreGroup, list[Arm]]],
        makers: Sequence[PanelMaker],
    ) -> Picture | None:
        """Draw a figure of curves, or return None if there are no scores to draw.

        Each function in `makers` draws one panel for each group of comparable scores in `parts`. A
        panel is split by encoder if colours alone cannot distinguish its curves.
        """
        parts = [(group, arms) for group, arms in parts if arms]
        styles = Styles.for_panels(self.scores, (arms for _, arms in parts))
        panels = []
        for group, arms in parts:
            name = group_name(group, self.label) if group.sources else ""
            for make in makers:
                titled = split_by_encoder(styles, arms, name).items()
                panels += [make(group, title, shown) for title, shown in titled]
        panels = [panel for panel in panels if any(sample.runs for sample in panel.samples)]
        if not panels:
            return None
        share_y = metric.is_share or len(parts) == 1
        figure = curve_figure(styles, panels, metric, y_label, share_y)
        names = [group_name(group, self.label) for group, _ in parts]
        subject = join_with_and(names) if len(names) <= _MAX_NAMED else "each panel's task"
        caption = curve_caption(f"{y_label} on {subject}, {caption}", panels)
        return Picture(f"{self.name} {suffix}", caption, figure)

    def _all_finished(self) -> list[tuple[ScoreGroup, list[Arm]]]:
        return [(group, self._finished(group)) for group in self.groups]

    def by_offset(self) -> Picture | None:
        """Draw how accurately a probe predicts nearby words from a token's hidden state.

        The x axis is the predicted word's distance (offset) from the token.
        """
        if not self.target.spec.has_offsets:
            return None

        def curve(arm: Arm) -> Curve:
            offsets = self.scores.results(arm)[0]["metrics"]["validation_accuracy_by_offset"]
            return {n: self.scores.sample(arm, ACCURACY.name, (n,)) for n in map(int, offsets)}

        def panel(group: ScoreGroup, title: str, arms: list[Arm]) -> CurvePanel:
            return CurvePanel(title, "offset of the predicted word", {a: curve(a) for a in arms})

        caption = "by the offset of the word that is predicted from a token's hidden state."
        y_label = f"{self.split} {ACCURACY.label}"
        return self._picture("", caption, ACCURACY, y_label, self._all_finished(), [panel])

    def by_training_size(self) -> Picture | None:
        """Draw a language model's score against the size of its training text."""
        if len(self.target.sizes) < 2 or AREA in self.target.spec.metrics:
            return None
        metric = self.groups[0].metric

        def panel(group: ScoreGroup, title: str, arms: list[Arm]) -> CurvePanel:
            curves = {arm: size_curve(self.scores, arm, metric) for arm in arms}
            x_label = f"distinct training {self.target.unit}"
            return CurvePanel(title, x_label, curves, is_logarithmic=True)

        caption = f"by the distinct {self.target.unit} of training text."
        y_label = f"{self.split} {metric.label}"
        return self._picture("", caption, metric, y_label, self._all_finished(), [panel])

    def by_length_and_depth(self) -> Picture | None:
        """Draw accuracy against the input's length and nesting depth, if runs recorded those."""

        def curve(arm: Arm, key: str) -> Curve:
            name = f"{self.split}_accuracy_by_{key}"
            tables = [run["metrics"].get(name, {}) for run in self.scores.results(arm)]
            x_values = set.intersection(*map(set, tables))  # keep the values that every seed has
            if len(x_values) < 2:  # a single point would only repeat the table
                return {}
            return {
                int(x): self.scores.sample_of(arm, partial(_table_value, name, x)) for x in x_values
            }

        def panel(key: str, group: ScoreGroup, title: str, arms: list[Arm]) -> CurvePanel:
            metrics = [run["metrics"] for arm in arms for run in self.scores.results(arm)]
            ranges = [run[f"trained_{key}"] for run in metrics if f"trained_{key}" in run]
            ends = [bounds[end] for bounds in ranges for end in ("min", "max")]
            return CurvePanel(
                title,
                key,
                {arm: curve(arm, key) for arm in arms},
                chance=chance_level(self.scores, group),
                trained_range=(min(ends), max(ends)) if ends else None,
            )

        if self.target.members:
            return None
        parts = self._all_finished()
        keys = [
            k for k in ("length", "depth") if any(curve(a, k) for _, arms in parts for a in arms)
        ]
        caption = f"by the {' and the '.join(keys)} of the input."
        y_label = f"{self.split} {ACCURACY.label}"
        makers = [partial(panel, key) for key in keys]
        return self._picture("by length", caption, ACCURACY, y_label, parts, makers)

    def pretraining_curves(self) -> Iterator[Picture | None]:
        """Draw the target's metric during pretraining, if pretraining's validation recorded it."""

        def points(metric: Metric, record: Record) -> Points:
            entries = self.scores.model_record(record["run"]).get("validations", ())
            if metric is EXCESS_LOSS:
                known = (entry for entry in entries if "optimal_loss" in entry)
                return [
                    (entry["step"], entry["validation_loss"] - entry["optimal_loss"])
                    for entry in known
                ]
            key = f"validation_{metric.name}"
            return [(entry["step"], entry[key]) for entry in entries if key in entry]

        def panel(group: ScoreGroup, title: str, arms: list[Arm]) -> CurvePanel:
            curves, has_early_stop = mean_curves(self.scores, arms, partial(points, group.metric))
            curves = {arm: curve for arm, curve in curves.items() if len(curve) > 1}
            chance = chance_level(self.scores, group)
            return CurvePanel(
                title, "pretraining steps", curves, chance=chance, has_early_stop=has_early_stop
            )

        for metric in distinct(group.metric for group in self.groups if group.is_on_language):
            parts = [
                (group, [arm for arm in arms if is_as_trained(self.scores, arm)])
                for group, arms in self._all_finished()
                if group.metric == metric
            ]
            parts = [(group, [arm for arm in arms if not arm.is_control]) for group, arms in parts]
            y_label = f"{self.scores.split_name(self.name, role='validation')} {metric.label}"
            yield self._picture("curves", "during pretraining.", metric, y_label, parts, [panel])

    def by_pretraining_step(self) -> Picture | None:
        """Draw the transfer score against the pretraining step of the transferred checkpoint."""
        if not any(arm.step for group in self.groups for arm in group.arms):
            return None
        metric = self.groups[0].metric

        def panel(group: ScoreGroup, title: str, arms: list[Arm]) -> CurvePanel:
            curves: dict[Arm, Curve] = defaultdict(dict)
            levels = {}
            for arm in arms:
                sample = self.scores.sample(arm, metric.name)
                if not arm.is_control:
                    steps = self.scores.results(arm)[0]["pretraining"]["compute"]["steps"]
                    curves[arm._replace(step=None)][steps] = sample
                elif sample.runs and arm.step is None:
                    levels[arm] = sample
            return CurvePanel(title, "pretraining steps", dict(curves), levels)

        parts = [
            (group, [a for a in group.arms if a.source != PUBLISHED and self.scores.results(a)])
            for group in self.groups
        ]
        caption = "by the number of pretraining steps."
        y_label = f"{self.split} {metric.label}"
        return self._picture("by step", caption, metric, y_label, parts, [panel])

    def by_tokens(self) -> Picture | None:
        """Draw the validation loss of fine-tuned language models against their training tokens."""

        def panel(group: ScoreGroup, title: str, arms: list[Arm]) -> CurvePanel:
            curves, has_early_stop = mean_curves(self.scores, arms, lambda record: record["curve"])
            goals = {self.scores.goal(self.name, arm.encoder) for arm in arms}
            # The first validation is often far above the rest, so the y axis ignores it.
            later = [list(curve.values())[len(curve) > 3 :] for curve in curves.values()]
            means = [sample.mean or 0 for samples in later for sample in samples]
            top = max([*means, *goals])
            goal = goals.pop() if len(goals) == 1 else None
            return CurvePanel(
                title,
                "training tokens of real text",
                curves,
                goal=goal,
                top=top,
                has_early_stop=has_early_stop,
            )

        parts = [
            (group, [a for a in arms_with_token_counts(self.scores, group) if a.step is None])
            for group in self.groups
        ]
        caption = "by the number of training tokens of real text."
        return self._picture("by tokens", caption, LOSS, "validation loss", parts, [panel])

    def by_model_size(self) -> Picture | None:
        """Draw the score against the parameter count, if one architecture has several sizes."""
        scores = self.scores
        arms = self._finished(self.groups[0])
        parameters = {arm: scores.results(arm)[0]["compute"]["parameters"] for arm in arms}
        scratch = [arm for arm in arms if arm.source == SCRATCH.name]
        architectures = {scores.results(arm)[0]["body"]["encoder"] for arm in scratch}
        is_averaged = any(self.name in other.members for other in scores.plan.targets.values())
        if is_averaged or len(architectures) != 1 or len({parameters[arm] for arm in scratch}) < 2:
            return None

        metric = self.target.spec.headline
        sizes = self.target.points
        picks = np.linspace(0, len(sizes) - 1, min(len(sizes), _MAX_SIZES)).round().astype(int)
        panels = []
        for size in (sizes[pick] for pick in picks):
            curves: dict[Arm, Curve] = defaultdict(dict)
            for arm in arms:
                sample = scores.sample(arm._replace(size=size), metric.name)
                line = arm._replace(encoder="")
                is_taken = parameters[arm] in curves[line]  # by another encoder of the same size
                curves[arm if is_taken else line][parameters[arm]] = sample
            title = f"{size:,} {self.target.unit}" if size else ""
            panels.append(CurvePanel(title, "parameters", dict(curves), is_logarithmic=True))
        y_label = f"{self.split} {metric.label}"
        figure = curve_figure(Styles(scores, False, ("source",)), panels, metric, y_label)
        caption = f"{y_label} on {self.label(self.name)}, by the size of the model."
        return Picture(f"{self.name} by model size", curve_caption(caption, panels), figure)


def _table_value(name: str, key: str, record: Record) -> float:
    return float(record["results"]["metrics"][name][key])


def size_curve(scores: Scores, arm: Arm, metric: Metric) -> Curve:
    """Return an experimental condition's score at each size of the training set."""
    sizes = scores.plan.targets[arm.target].sizes
    return {size: scores.sample(arm._replace(size=size), metric.name) for size in sizes}


def curve_caption(subject: str, panels: list[CurvePanel]) -> str:
    samples = [sample for panel in panels for sample in panel.samples]
    has_failures = any(sample.failed and sample.runs for sample in samples)
    return join_sentences(
        subject,
        describe_uncertainty(samples, "bands", "Lines"),
        "The curve of a run that stopped early is extended with its last value."
        * any(panel.has_early_stop for panel in panels),
        "An asterisk marks a mean that leaves out a failed run." * has_failures,
    )


def learning_curves(scores: Scores, groups: list[ScoreGroup]) -> Iterator[Picture]:
    """Yield figures of accuracy against training-set size, with a panel for each task.

    If colours cannot distinguish both the encoders and their pretraining data, each encoder gets a
    figure.
    """
    label = scores.plan.look.label
    parts = [
        (group, [arm for arm in group.final_arms if scores.results(arm)])
        for group in groups
        if group.metric is AREA
    ]
    styles = Styles.for_panels(scores, (arms for _, arms in parts))
    all_arms = [arm for _, arms in parts for arm in arms]
    for encoder, shown in split_by_encoder(styles, all_arms).items():
        panels = [
            CurvePanel(
                group_name(group, label),
                "training examples",
                {arm: size_curve(scores, arm, ACCURACY) for arm in arms if arm in shown},
                is_logarithmic=True,
                chance=chance_level(scores, group),
            )
            for group, arms in parts
        ]
        if panels := [panel for panel in panels if panel.curves]:
            y_label = f"{scores.split_name()} {ACCURACY.label}"
            of_encoder = f" of {encoder}" if encoder else ""
            subject = f"{y_label}{of_encoder} on each target, by the number of training examples."
            figure = curve_figure(styles, panels, ACCURACY, y_label)
            yield Picture(f"curves {encoder}", curve_caption(subject, panels), figure)
