"""A study's figures. A source has one colour and one marker in all of them."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, NullLocator
from numpy.typing import ArrayLike

from tilt_hf.config.controls import BASELINES, SCRATCH
from tilt_hf.config.tasks import ACCURACY, METRICS
from tilt_hf.figures import COLOURS
from tilt_hf.storage import Json
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.plan import PUBLISHED, Arm, control_of, origin_of
from tilt_hf.study.report.papers import reported
from tilt_hf.study.report.wording import arm_name, gaps, large, number, source_name

_MARKERS = "osD^vP<X>p*h"
_COLUMNS, _NARROWEST = 4, 2  # of panels: how many side by side, and their width in inches
_WIDEST = 10  # columns of a heat map, beyond which it is turned on its side


Item = TypeVar("Item")


def distinct(values: Iterable[Item]) -> list[Item]:
    return list(dict.fromkeys(values))


class Plots:
    def __init__(self, scores: Scores) -> None:
        self.scores, self.plan, self.label = scores, scores.plan, scores.plan.look.label

    def style(self, source: str, **changes: Any) -> Json:
        """Controls are hollow and dashed. One with no colour of its own has its source's."""
        control, origin = control_of(source), origin_of(source)
        index = self.plan.sources.index(origin) if origin else 0
        colour, marker = COLOURS[index % len(COLOURS)], _MARKERS[index % len(_MARKERS)]
        if control and control.colour:
            colour, marker = control.colour, control.marker
        line, face = (control.line, "white") if control else ("-", colour)
        return {
            "color": colour,
            "marker": marker,
            "linestyle": line,
            "markerfacecolor": face,
            "markersize": 4.5,
        } | changes

    def by_source(self, arms: list[Arm], metric: str) -> Figure:
        """Every seed, the mean and its interval, in one panel for each encoder."""
        rows, encoders = distinct(map(arm_name, arms)), distinct(arm.encoder for arm in arms)
        figure, panels = self.panels(
            encoders, 3.4, 0.9 + 0.3 * len(rows), extra=1.6, sharex=True, sharey=True
        )
        scale, has_paper = METRICS[metric].scale, False
        for arm in arms:
            axes, row = panels[arm.encoder], rows.index(arm_name(arm))
            sample, look = self.scores.sample(arm, metric), self.style(arm.source, markersize=6)
            seeds = scale * np.array(list(sample.units.values()))
            axes.plot(
                seeds, np.full(len(seeds), row + 0.24), "|", color=look["color"], markersize=5
            )
            if len(seeds):
                axes.errorbar(seeds.mean(), row, xerr=error_bars([sample], scale), **look)
            if paper := reported(self.scores, arm):
                axes.plot(paper[0] * scale, row, "x", color="black")
                has_paper = True
            note = " ".join(filter(None, (number(sample.mean, metric), gaps(sample))))
            axes.text(1.02, row, note, transform=axes.get_yaxis_transform(), va="center", size=8)
        better = "higher" if METRICS[metric].higher_is_better else "lower"
        for axes in panels.values():
            axes.set_yticks(range(len(rows)), map(self.label, rows))
            axes.set(
                ylim=(len(rows) - 0.4, -0.6),
                xlabel=f"{self.plan.split} {METRICS[metric].label}\n({better} is better)",
            )
            axes.grid(axis="x")
        keys = {
            "mean and 95% interval": {"marker": "o"},
            "one seed": {"marker": "|", "linestyle": ""},
        }
        keys |= (
            {"the paper, at its own size": {"marker": "x", "linestyle": ""}} if has_paper else {}
        )
        _legend(figure, {name: {"color": "black"} | look for name, look in keys.items()})
        return figure

    def by_offset(self, arms: list[Arm]) -> Figure:
        arms = [arm for arm in arms if arm.step is None and self.scores.results(arm)]
        figure, panels = self.panels(distinct(arm.encoder for arm in arms), 4.6, 3.4, sharey=True)
        for arm in arms:
            offsets = list(
                map(int, self.scores.results(arm)[0]["metrics"]["validation_accuracy_by_offset"])
            )
            samples = [self.scores.sample(arm, "accuracy", (offset,)) for offset in offsets]
            self._line(panels[arm.encoder], arm.source, offsets, samples, "accuracy")
            panels[arm.encoder].set(
                xticks=offsets, xlabel="offset of the word to name", ylim=(0, 104)
            )
        return self.finished(figure, arms, f"{self.plan.split} {ACCURACY.label}")

    def learning_curves(self, arms: list[Arm]) -> Figure:
        """One encoder's, in one panel for each target."""
        targets = distinct(arm.target for arm in arms)
        figure, panels = self.panels(
            targets, *((2.6, 2.1) if len(targets) > 2 else (4.4, 3.2)), sharey=True
        )
        for arm in arms:
            axes, sizes = panels[arm.target], self.plan.targets[arm.target].sizes
            samples = [self.scores.sample(arm._replace(size=size), "accuracy") for size in sizes]
            self._line(axes, arm.source, sizes, samples, "accuracy")
            _log_axis(
                axes,
                sizes
                if len(sizes) < 6
                else [10**n for n in range(7) if sizes[0] <= 10**n <= sizes[-1]] or sizes[::3],
            )
            axes.set(ylim=(0, 104), xlabel="training examples")
        return self.finished(figure, arms, f"{self.plan.split} {ACCURACY.label}")

    def by_model_size(self, arms: list[Arm], metric: str) -> Figure:
        """`arms` are of one target, and differ in their encoder."""
        sizes = self.plan.targets[arms[0].target].points
        shown = (
            sizes
            if len(sizes) <= _COLUMNS
            else [sizes[round(i)] for i in np.linspace(0, len(sizes) - 1, _COLUMNS)]
        )
        titles = {size: f"{size:,} examples" if size else arms[0].target for size in shown}
        figure, panels = self.panels(list(titles.values()), 3.2, 3, sharey=True)
        weights = {arm: self.scores.results(arm)[0]["compute"]["parameters"] for arm in arms}
        for size, source in (
            (size, source) for size in shown for source in distinct(a.source for a in arms)
        ):
            own = sorted((arm for arm in arms if arm.source == source), key=weights.__getitem__)
            samples = [self.scores.sample(arm._replace(size=size), metric) for arm in own]
            self._line(panels[titles[size]], source, [weights[arm] for arm in own], samples, metric)
            _log_axis(
                panels[titles[size]],
                sorted({weights[arm] for arm in arms if arm.source == SCRATCH.name}),
            )
            panels[titles[size]].set_xlabel("parameters")
            panels[titles[size]].tick_params("x", labelrotation=45)
        return self.finished(figure, arms, f"{self.plan.split} {METRICS[metric].label}")

    def by_size(self, arms: list[Arm], metric: str) -> Figure:
        target = self.plan.targets[arms[0].target]
        figure, panels = self.panels(distinct(arm.encoder for arm in arms), 4.6, 3.4, sharey=True)
        for arm in (arm for arm in arms if arm.step is None):
            samples = [self.scores.sample(arm._replace(size=size), metric) for size in target.sizes]
            self._line(panels[arm.encoder], arm.source, target.sizes, samples, metric)
            _log_axis(panels[arm.encoder], target.sizes)
            panels[arm.encoder].set_xlabel(f"distinct training {target.unit}")
        return self.finished(figure, arms, f"{self.plan.split} {METRICS[metric].label}")

    def by_step(self, arms: list[Arm], metric: str) -> Figure:
        target = arms[0].target
        arms = [arm for arm in arms if arm.source != PUBLISHED and self.scores.results(arm)]
        figure, panels = self.panels(distinct(arm.encoder for arm in arms), 4.6, 3.4, sharey=True)
        for source, encoder in distinct(arm[:2] for arm in arms):
            own, axes = [arm for arm in arms if arm[:2] == (source, encoder)], panels[encoder]
            samples = [self.scores.sample(arm, metric) for arm in own]
            if not own[0].is_control:
                steps = [
                    self.scores.results(arm)[0]["pretraining"]["compute"]["steps"] for arm in own
                ]
                self._line(axes, source, steps, samples, metric)
            elif samples[0].mean is not None:
                axes.axhline(samples[0].mean * METRICS[metric].scale, **self.style(source))
            axes.set_xlabel("pretraining steps")
        label = self.scores.metric_label(target, metric)
        return self.finished(figure, arms, f"{self.plan.split} {label}")

    def by_tokens(self, arms: list[Arm]) -> Figure:
        arms = [arm for arm in arms if arm.step is None]
        figure, panels = self.panels(distinct(arm.encoder for arm in arms), 5.4, 3.6)
        for encoder, axes in panels.items():
            goal, ends = self.scores.goal(arms[0].target, encoder), []
            for arm in (arm for arm in arms if arm.encoder == encoder):
                for cell in self.scores.choice(arm).cells:
                    tokens, losses = zip(*self.scores.records[cell.run]["curve"], strict=True)
                    axes.plot(tokens, losses, **self.style(arm.source, marker="", linewidth=1))
                    ends += [min(losses), losses[min(1, len(losses) - 1)]]
            axes.axhline(goal, color="#BBBBBB", linewidth=1, zorder=0)
            axes.annotate(
                f"goal {goal:.3f}",
                (0.01, goal),
                xycoords=axes.get_yaxis_transform(),
                va="bottom",
                size=8,
            )
            axes.set(xlabel="real tokens", ylim=(min(*ends, goal) - 0.03, max(*ends, goal) + 0.03))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        return self.finished(figure, arms, "validation loss")

    def heat_map(self, arms: list[Arm]) -> Figure:
        """One encoder's. The colour is the gain over the target's baseline, as a share of it."""
        rows = distinct(map(arm_name, sorted(arms, key=lambda arm: arm.is_control)))
        targets = distinct(arm.target for arm in arms)
        gains = np.full((len(rows), len(targets)), np.nan)
        notes = {}
        alike = {
            target: max(self.scores.like_arms(target), key=lambda own: len({*own} & {*arms}))
            for target in targets
        }
        arms = [arm for arm in arms if arm in alike[arm.target]]
        for arm in arms:
            metric = self.scores.headline(arm.target)
            place = (rows.index(arm_name(arm)), targets.index(arm.target))
            sample = self.scores.sample(arm, metric)
            base = self._baseline([other for other in arms if other.target == arm.target], metric)
            if base and sample.mean is not None:
                gains[place] = 100 * (sample.mean / base - 1) * METRICS[metric].sign
            notes[place] = number(sample.mean, metric) + ("*" if gaps(sample) else "")
        columns = targets
        if len(targets) > max(_WIDEST, len(rows)):
            rows, columns, gains = targets, rows, gains.T
            notes = {(column, row): note for (row, column), note in notes.items()}
        rows, columns = list(map(self.label, rows)), list(map(self.label, columns))
        width = self.plan.look.figure_width or max(6, 3.6 + 0.62 * len(columns))
        figure = Figure(figsize=(width, max(3, 1.7 + 0.3 * len(rows))))
        axes = figure.subplots()
        reach = max(1.0, float(np.abs(np.nan_to_num(gains)).max()))
        image = axes.imshow(gains, cmap="RdBu", vmin=-reach, vmax=reach, aspect="auto")
        for (row, column), note in notes.items():
            ink = "white" if abs(gains[row, column]) > 0.6 * reach else "black"
            axes.text(column, row, note, ha="center", va="center", color=ink, size=8)
        axes.set_xticks(
            range(len(columns)), columns, rotation=40, ha="right", rotation_mode="anchor"
        )
        axes.set_yticks(range(len(rows)), rows)
        axes.set_title(self.label(arms[0].encoder))
        if np.isfinite(gains).any():
            figure.colorbar(image, label="gain over the baseline (%)")
        return figure

    def panels(
        self, titles: list[str], width: float, height: float, extra: float = 0.6, **shared: Any
    ) -> tuple[Figure, dict[str, Axes]]:
        columns, asked = min(len(titles), _COLUMNS), self.plan.look.figure_width
        if asked:
            columns = max(1, min(columns, int((asked - extra) / _NARROWEST)))
        rows = math.ceil(len(titles) / columns)
        figure = Figure(figsize=(asked or max(6, extra + width * columns), height * rows))
        grid = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
        for axes in grid[len(titles) :]:
            axes.remove()
        for title, axes in zip(titles, grid, strict=False):
            axes.set_title(self.label(title))
        return figure, dict(zip(titles, grid, strict=False))

    def _baseline(self, arms: list[Arm], metric: str) -> float | None:
        """`random`, or else `scratch`, or else the mean of all the arms. A lone arm has none."""
        samples = {arm: self.scores.sample(arm, metric) for arm in arms}
        means = {arm: one.mean for arm, one in samples.items() if one.mean is not None}
        controls = (mean for name in BASELINES for arm, mean in means.items() if arm.source == name)
        return next(controls, fmean(means.values())) if len(means) > 1 else None

    def _line(
        self, axes: Axes, source: str, places: Sequence[float], samples: list[Sample], metric: str
    ) -> None:
        scale, look = METRICS[metric].scale, self.style(source)
        means = [math.nan if sample.mean is None else scale * sample.mean for sample in samples]
        axes.errorbar(
            places, means, error_bars(samples, scale), linewidth=1.3, elinewidth=0.5, **look
        )
        for place, mean, sample in zip(places, means, samples, strict=True):
            if sample.failed and sample.runs:
                axes.annotate(f"{sample.failed} failed", (place, mean), size=7, color=look["color"])
        axes.grid(True, axis="y")

    def finished(self, figure: Figure, arms: list[Arm], label: str) -> Figure:
        for axes in figure.axes:
            if (place := axes.get_subplotspec()) and place.is_first_col():
                axes.set_ylabel(label)
        sources = distinct(arm.source for arm in sorted(arms, key=lambda arm: arm.is_control))
        _legend(figure, {self.label(source_name(one)): self.style(one) for one in sources})
        return figure


def error_bars(samples: list[Sample], scale: int) -> ArrayLike:
    return scale * np.array([sample.half_widths or (0, 0) for sample in samples]).reshape(-1, 2).T


def _legend(figure: Figure, looks: dict[str, Json]) -> None:
    """Below the panels, which keep their height however many names there are."""
    width, height = figure.get_size_inches()
    columns = max(1, min(len(looks), int(width / (0.65 + 0.066 * max(map(len, looks))))))
    figure.set_size_inches(width, height + 0.15 + 0.2 * math.ceil(len(looks) / columns))
    handles = [Line2D([], [], **look) for look in looks.values()]
    legend = figure.legend(
        handles, ["name"] * len(looks), loc="outside lower center", ncols=columns
    )
    for text, name in zip(legend.get_texts(), looks, strict=True):  # it would hide "_name"
        text.set_text(name)


def _log_axis(axes: Axes, ticks: Sequence[int]) -> None:
    axes.set_xscale("log")
    axes.set_xticks(ticks, list(map(large, ticks)))
    axes.xaxis.set_minor_locator(NullLocator())
