"""Figures on how well each source is learned, how far that generalises, and what it is worth."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import spearmanr

from tilt_hf.config.tasks import EXCESS_LOSS, METRICS, SOURCE_LM, SOURCE_PAIRS
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.statistics import half_interval
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.formats import Block, Heading, Picture, Text
from tilt_hf.study.report.plots import Plots, distinct, error_bars

_FEWEST_RANKED = 5  # sources, for a rank correlation
Points = dict[int, list[float]]  # the seeds' values at each place


def learning_figures(
    scores: Scores, target: str, arms: list[Arm], metric: str
) -> Iterator[Picture]:
    arms, task = [arm for arm in arms if arm.step is None], scores.plan.targets[target].spec
    if task is SOURCE_PAIRS and arms:
        caption = (
            f"{target}: accuracy by the length and the depth of the good sentence, with 95% "
            "intervals over the seeds. The trained range is shaded."
        )
        yield Picture(f"{target} by length", caption, by_length_and_depth(scores, arms))
    is_own = task is SOURCE_LM and all(_is_as_trained(scores, arm) for arm in arms)
    if is_own and any(len(_curve(scores, arm, metric)) > 1 for arm in arms):
        caption = f"{target}: learning curves on validation, with 95% intervals over the seeds."
        yield Picture(f"{target} curves", caption, learning_curves(scores, arms, metric))


def _is_as_trained(scores: Scores, arm: Arm) -> bool:
    return all(run["metrics"].get("is_as_trained") for run in scores.results(arm))


def _curve(scores: Scores, arm: Arm, metric: str) -> Points:
    points: Points = {}
    for cell in scores.choice(arm).cells:
        record = scores.records.get(scores.plan.needs[cell.run] or "", {})
        for entry in record.get("validations", ()):
            best = entry.get("optimal_loss", np.nan) if metric == EXCESS_LOSS.name else 0
            points.setdefault(entry["step"], []).append(entry["validation_loss"] - best)
    return points


def _band(axes: Axes, points: Points, look: dict[str, object]) -> None:
    places = sorted(points)
    means = np.array([np.mean(points[place]) for place in places])
    halves = np.array([half_interval(points[place]) or 0 for place in places])
    axes.plot(places, means, **look | {"markersize": 3, "linewidth": 1.2})  # type: ignore[arg-type]
    axes.fill_between(places, means - halves, means + halves, color=look["color"], alpha=0.15, lw=0)
    axes.grid(True, axis="y")


def learning_curves(scores: Scores, arms: list[Arm], metric: str) -> Figure:
    plots = Plots(scores)
    figure, panels = plots.panels(distinct(arm.encoder for arm in arms), 4.6, 3.8, sharey=True)
    for arm in arms:
        _band(panels[arm.encoder], _curve(scores, arm, metric), plots.style(arm.source))
        panels[arm.encoder].set_xlabel("pretraining steps")
    return plots.finished(figure, arms, f"validation {METRICS[metric].label}")


def by_length_and_depth(scores: Scores, arms: list[Arm]) -> Figure:
    plots, split = Plots(scores), scores.plan.split
    runs = {arm: [run["metrics"] for run in scores.results(arm)] for arm in arms}
    keys = ["length", "depth"]
    keys = [k for k in keys if k == "length" or runs[arms[0]][0][f"{split}_accuracy_by_{k}"]]
    titles = {
        (encoder, key): f"{plots.label(encoder)}, by {key}"
        for key, encoder in product(keys, distinct(arm.encoder for arm in arms))
    }
    figure, panels = plots.panels(list(titles.values()), 2.6, 3, sharey=True)
    for arm, key in product(arms, keys):
        axes, points = panels[titles[arm.encoder, key]], dict[int, list[float]]()
        for metrics in runs[arm]:
            for place, accuracy in metrics[f"{split}_accuracy_by_{key}"].items():
                points.setdefault(int(place), []).append(100 * accuracy)
        whole = {place: own for place, own in points.items() if len(own) == len(runs[arm])}
        _band(axes, whole, plots.style(arm.source))
        if ranges := [one[f"trained_{key}"] for one in runs[arm] if f"trained_{key}" in one]:
            ends = min(one["min"] for one in ranges), max(one["max"] for one in ranges)
            axes.axvspan(*ends, color="#EEEEEE", zorder=0)
        axes.axhline(50, color="#888888", linewidth=0.8, linestyle=":")
        axes.set(xlabel=key, ylim=(min(45, axes.get_ylim()[0]), 102))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return plots.finished(figure, arms, f"{split} accuracy (%)")


def learning_against_transfer(scores: Scores) -> Iterator[Block]:
    """For a study that both scores its sources and transfers them."""
    targets = scores.plan.targets
    learned = [
        name
        for name, target in targets.items()
        if target.spec is SOURCE_LM and all(_is_as_trained(scores, a) for a in scores.arms(name))
    ]
    transferred = [n for n, t in targets.items() if t.spec.trains and not t.frees_readout_of]
    blocks: list[Block] = []
    for source, target in product(learned[:1], transferred):
        if groups := comparable_sources(scores, source, target):
            caption = (
                f"{target}: each source's transfer against how well it was learned, with 95% "
                "intervals. Sources share a panel if their losses compare."
            )
            figure = against_transfer(scores, groups, target)
            blocks += [Picture(f"{target} by learning", caption, figure)]
            blocks += [_ranked(scores, own, target) for own in groups if len(own) >= _FEWEST_RANKED]
    return iter([Heading("Learning and transfer"), *blocks] if blocks else [])


def comparable_sources(scores: Scores, source: str, target: str) -> list[list[Arm]]:
    """Arms of `source`, in groups of one encoder whose scores compare on both targets."""
    alike, groups = max(scores.like_arms(target), key=len, default=[]), []
    for arms in scores.like_arms(source):
        ran = [a for a in arms if a._replace(target=target) in alike and not a.step]
        ran = [a for a in ran if scores.results(a) and scores.results(a._replace(target=target))]
        groups += [[a for a in ran if a.encoder == e] for e in distinct(a.encoder for a in ran)]
    return [own for own in groups if len(own) > 1]


def against_transfer(scores: Scores, groups: list[list[Arm]], target: str) -> Figure:
    plots, split = Plots(scores), scores.plan.split
    across, up = (METRICS[scores.headline(name)] for name in (groups[0][0].target, target))
    titles = [f"{plots.label(own[0].encoder)}: like {plots.label(own[0].source)}" for own in groups]
    figure, panels = plots.panels(titles, 3.6, 3.9, sharey=True)
    for arms, axes in zip(groups, panels.values(), strict=True):
        for arm in arms:
            x, y = (
                scores.sample(arm, across.name),
                scores.sample(arm._replace(target=target), up.name),
            )
            if x.mean is not None and y.mean is not None:
                bars = error_bars([y], up.scale), error_bars([x], 1)
                axes.errorbar(
                    x.mean, y.mean * up.scale, *bars, **plots.style(arm.source, markersize=6)
                )
        axes.set_xlabel(f"{split} {across.label} on the source")
        axes.grid(True)
    label = f"{split} {scores.metric_label(target, up.name)} on {plots.label(target)}"
    return plots.finished(figure, [arm for arms in groups for arm in arms], label)


def _ranked(scores: Scores, arms: list[Arm], target: str) -> Text:
    sign = METRICS[scores.headline(target)].sign
    learned = [-(scores.sample(arm, scores.headline(arm.target)).mean or 0) for arm in arms]
    moved = (scores.sample(arm._replace(target=target), scores.headline(target)) for arm in arms)
    rank = spearmanr(learned, [sign * (sample.mean or 0) for sample in moved]).statistic
    return Text(
        f"Over {len(arms)} sources like {arms[0].source} ({arms[0].encoder}), the rank correlation "
        f"between learning a source well and transferring well to {target} is {rank:+.2f}."
    )
