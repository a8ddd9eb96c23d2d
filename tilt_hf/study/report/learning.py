"""This module plots each model's downstream score against its loss on its pretraining data."""

from collections.abc import Iterator

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import spearmanr

from tilt_hf.config.tasks import SOURCE_LM, Metric
from tilt_hf.study.analysis.groups import distinct
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.formats import Block, Paragraph, Picture
from tilt_hf.study.report.plots.curves import label_axes, panel_grid
from tilt_hf.study.report.plots.layout import Styles, add_legend, clip_to_range, mean_and_interval
from tilt_hf.study.report.target_figures import is_as_trained
from tilt_hf.study.report.wording import (
    abridge_names,
    describe_uncertainty,
    join_sentences,
    source_name,
)

_MIN_SOURCES = 5  # a rank correlation is reported only for at least this many sources


def learning_against_transfer(scores: Scores) -> Iterator[Block]:
    """Yield a plot of transfer score against pretraining loss for each transfer target.

    Nothing is yielded unless the study also scores each model on its pretraining source.
    """
    targets = scores.plan.targets
    learned = [
        name
        for name, target in targets.items()
        if target.spec is SOURCE_LM and all(is_as_trained(scores, a) for a in scores.arms(name))
    ]
    for name, target in targets.items():
        if not learned or not target.spec.trains or target.frees_readout_of:
            continue
        if groups := comparable_sources(scores, learned[0], name):
            samples = [_scores_of(scores, arm, name)[1] for arms in groups for arm in arms]
            caption = join_sentences(
                f"Score after transfer to {scores.plan.look.label(name)}, against each model's "
                "loss on its pretraining source. Sources share a panel if their losses are "
                "comparable.",
                describe_uncertainty(samples, "lines"),
            )
            yield Picture(f"{name} by learning", caption, against_transfer(scores, groups, name))
            for arms in groups:
                if len(arms) >= _MIN_SOURCES:
                    yield _rank_correlation(scores, arms, name)


def comparable_sources(scores: Scores, source_target: str, target: str) -> list[list[Arm]]:
    """Group the experimental conditions that can share a plot of transfer against pretraining.

    They must have the same encoder, and comparable scores on two tasks: `source_target`, which
    scores each model on its pretraining data, and the downstream task `target`.
    """
    transferred = max(scores.comparable_groups(target), key=len, default=[])
    groups = []
    for arms in scores.comparable_groups(source_target):
        shown = [
            arm
            for arm in arms
            if arm._replace(target=target) in transferred and not arm.step
            if all(sample.runs for sample in _scores_of(scores, arm, target))
        ]
        for encoder in distinct(arm.encoder for arm in shown):
            groups.append([arm for arm in shown if arm.encoder == encoder])
    return [arms for arms in groups if len(arms) > 1]


def _headline(scores: Scores, target: str) -> Metric:
    return scores.metric(target, scores.headline(target))


def _scores_of(scores: Scores, arm: Arm, target: str) -> tuple[Sample, Sample]:
    """Return a condition's scores on its pretraining data and on the downstream task `target`."""
    on_source = scores.sample(arm, scores.headline(arm.target))
    return on_source, scores.sample(arm._replace(target=target), scores.headline(target))


def _group_name(scores: Scores, arms: list[Arm]) -> str:
    label = scores.plan.look.label
    encoder = f" ({label(arms[0].encoder)})" if len(scores.encoders) > 1 else ""
    return abridge_names([label(source_name(arm.source)) for arm in arms]) + encoder


def against_transfer(scores: Scores, groups: list[list[Arm]], target: str) -> Figure:
    """Draw downstream score against pretraining loss, with a point for each pretraining dataset.

    Each group from `comparable_sources` gets a separate panel.
    """
    split = scores.split_name(target)
    loss = _headline(scores, groups[0][0].target)
    transfer = _headline(scores, target)
    styles = Styles(scores, False, ("source",))
    figure, grid = panel_grid(scores, [_group_name(scores, arms) for arms in groups], share_y=True)
    for arms, axes in zip(groups, grid, strict=True):
        for arm in arms:
            on_source, on_target = _scores_of(scores, arm, target)
            x, *x_interval = mean_and_interval(on_source, loss)
            y, *y_interval = mean_and_interval(on_target, transfer)
            style = styles.of(arm, markersize=5)
            axes.plot(x_interval, [y, y], [x, x], y_interval, color=style["color"], linewidth=1)
            axes.plot(x, y, **style)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.grid(True)
    grid[0].set_ylim(clip_to_range(grid[0].get_ylim(), transfer))
    y_label = f"{split} {transfer.label} on {scores.plan.look.label(target)}"
    label_axes(figure, [f"{split} {loss.label} on the source"] * len(groups), y_label)
    add_legend(figure, styles.legend_entries(arm for arms in groups for arm in arms))
    return figure


def _rank_correlation(scores: Scores, arms: list[Arm], target: str) -> Paragraph:
    pairs = [_scores_of(scores, arm, target) for arm in arms]
    learned = [-(on_source.mean or 0) for on_source, _ in pairs]
    transferred = [_headline(scores, target).sign * (on_target.mean or 0) for _, on_target in pairs]
    return Paragraph(
        f"Across the sources {_group_name(scores, arms)}, Spearman's rank correlation between a "
        f"low pretraining loss and a good score on {scores.plan.look.label(target)} is "
        f"{spearmanr(learned, transferred).statistic:+.2f}."
    )
