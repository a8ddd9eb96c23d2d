"""This module writes the report's section on why pretrained weights beat random ones.

The gain is split into what is due to the final norm ("readout"), to the sizes of the weights
("scale"), and to which weight is in which position ("structure").
"""

from collections.abc import Iterator
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tilt_hf.figures import COLOURS
from tilt_hf.study.analysis.gains import PARTS, Gain, split_gains
from tilt_hf.study.analysis.groups import distinct
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.analysis.statistics import confidence_half_width
from tilt_hf.study.plot_style import PlotStyle
from tilt_hf.study.report.formats import Block, Paragraph, Picture, Table
from tilt_hf.study.report.plots.layout import SMALL, add_legend, text_width, wrap_text
from tilt_hf.study.report.wording import (
    describe_uncertainty,
    format_score,
    join_sentences,
    join_with_and,
    without_unit,
)

_PART_COLOURS = dict(zip(PARTS, ("#B0B0B0", COLOURS[5], COLOURS[0]), strict=True))
_DEFINITIONS = (
    "The readout part is the gain that disappears once every model may train its final norm (in "
    "an LSTM, its last linear layer). Of the remaining gain, the scale part survives shuffling "
    "the pretrained weights, and the structure part does not."
)


def gain_section(scores: Scores, free_target: str) -> Iterator[Block]:
    """Yield a finding, a figure and a table on why pretrained weights beat random ones.

    They split the gain into what is due to the final norm, to the sizes of the weights, and to
    their positions. `free_target` names the target task on which every model trains its final norm.
    """
    gains = list(split_gains(scores, free_target))
    if not gains:
        return
    look = scores.plan.look
    target = gains[0].arm.target
    pretrained = sum(not arm.is_control and not arm.step for arm in scores.arms(target))
    yield Paragraph(_finding(gains, pretrained, look))
    if caveat := positive_control_caveat(gains, look):
        yield Paragraph(caveat, is_warning=True)

    subject = (
        f"Improvement in {scores.split_name(target)} {gains[0].metric.label} on "
        f"{look.label(target)} over "
        "frozen random weights, split into three parts."
    )
    samples = [_as_sample(gain.total) for gain in gains]
    controls = _positive_control_note(gains, look)
    interval_note = describe_uncertainty(samples, "lines", "Bars")
    name = f"{target} gains"
    caption = join_sentences(subject, _DEFINITIONS, interval_note, controls)
    yield Picture(name, caption, gain_figure(gains, look))
    caption = join_sentences(subject, _DEFINITIONS, describe_uncertainty(samples), controls)
    rows = [
        [
            look.label(gain.arm.encoder),
            look.label(gain.arm.source),
            str(len(gain.total)),
            *(_summary(gain, values) for values in (gain.total, *gain.parts.values())),
        ]
        for gain in gains
    ]
    yield Table(name, caption, ["encoder", "source", "seeds", "gain", *PARTS], rows, labels=2)


def _as_sample(values: list[float]) -> Sample:
    return Sample({(seed, 0): value for seed, value in enumerate(values)})


def _summary(gain: Gain, values: list[float]) -> str:
    return format_score(_as_sample(values), gain.metric, "+")


def _name(gain: Gain, gains: list[Gain], look: PlotStyle) -> str:
    has_encoders = len({other.arm.encoder for other in gains}) > 1
    encoder = f" ({look.label(gain.arm.encoder)})" if has_encoders else ""
    return look.label(gain.arm.source) + encoder


def _finding(gains: list[Gain], pretrained: int, look: PlotStyle) -> str:
    """Say for which pretraining data the weights clearly beat the same weights shuffled.

    `pretrained` is the number of pretrained conditions, including those that `gains` leaves out for
    lack of a run. `look` holds the display labels.
    """
    clear = [
        f"{_name(gain, gains, look)} ({_summary(gain, gain.parts['structure'])} of a gain of "
        f"{_summary(gain, gain.total)})"
        for gain in gains
        if gain.has_clear_structure
    ]
    start = (
        f"On {look.label(gains[0].arm.target)}, the part of the gain in "
        f"{without_unit(gains[0].metric)} that is due to structure"
    )
    if max(len(gain.total) for gain in gains) == 1:
        text = f"{start} comes from one seed, and cannot be distinguished from noise."
    elif not clear:
        text = f"{start} is not clearly above zero for any source."
    else:
        text = f"{start} is clearly above zero for {join_with_and(clear)}"
        text += "." if len(clear) == len(gains) else ", and for no other source."
        if len(gains) > 1:
            text += f" The confidence intervals are not corrected for the {len(gains)} comparisons."
    if len(gains) < pretrained:
        text += (
            f" The gain could be split for only {len(gains)} of {pretrained} pretrained arms. The "
            "others have no control with shuffled weights, or have missing runs."
        )
    return text


def _encoders_without_control(gains: list[Gain], look: PlotStyle) -> str | None:
    """Return a phrase such as " for lstm" that names the encoders not pretrained on real text.

    Return None if every encoder has a run on real text (a positive control), and an empty string if
    none has.
    """
    encoders = distinct(gain.arm.encoder for gain in gains)
    controlled = {gain.arm.encoder for gain in gains if gain.is_positive_control}
    lacking = [look.label(encoder) for encoder in encoders if encoder not in controlled]
    if not lacking:
        return None
    return f" for {join_with_and(lacking)}" if controlled else ""


def positive_control_caveat(gains: list[Gain], look: PlotStyle) -> str:
    """Return a warning that the experiment may be too insensitive to detect transfer.

    Return an empty string if every encoder was also pretrained on natural text (a positive
    control), and each such model clearly beats a copy of itself with shuffled weights.
    """
    parts = []
    if (lacking := _encoders_without_control(gains, look)) is not None:
        parts.append(
            f"This split of the gain has no positive control{lacking}: it includes no model that "
            "was pretrained on natural language, whose structure is known to be useful."
        )
    controls = [gain for gain in gains if gain.is_positive_control]
    unclear = [
        f"{_name(gain, gains, look)} ({_summary(gain, gain.parts['structure'])})"
        for gain in controls
        if not gain.has_clear_structure
    ]
    if unclear:
        shows = "shows" if len(unclear) == 1 else "show"
        others = [_name(gain, gains, look) for gain in controls if gain.has_clear_structure]
        contrast = f", unlike {join_with_and(others)}" if others else ""
        parts.append(
            "Pretraining on natural language is the positive control, because its structure is "
            f"known to be useful. But {join_with_and(unclear)} {shows} no clear structure "
            f"part{contrast}."
        )
    if not parts:
        return ""
    return join_sentences(
        *parts,
        "So a structure part near zero may mean only that this experiment cannot detect structure.",
    )


def _positive_control_note(gains: list[Gain], look: PlotStyle) -> str:
    """Say in a caption whether weights pretrained on real text clearly beat a shuffled copy."""
    controls = [gain for gain in gains if gain.is_positive_control]
    unclear = [_name(gain, gains, look) for gain in controls if not gain.has_clear_structure]
    lacking = _encoders_without_control(gains, look)
    parts = (
        []
        if lacking is None
        else [f"There is no natural-language source as a positive control{lacking}."]
    )
    if controls:
        names = join_with_and(distinct(look.label(gain.arm.source) for gain in controls))
        ending = f", with no clear structure for {join_with_and(unclear)}." if unclear else "."
        parts.append(f"Natural language ({names}) is the positive control{ending}")
    return " ".join(parts)


def gain_figure(gains: list[Gain], look: PlotStyle) -> Figure:
    """Draw a bar chart of each pretrained model's gain over random weights, split by cause.

    The causes are the final norm, the sizes of the weights, and their positions.
    """
    metric = gains[0].metric
    width = look.figure_width or 6.4
    names = [
        wrap_text(_name(gain, gains, look), 0.4 * width, SMALL)
        + "\n(positive control)" * gain.is_positive_control
        for gain in gains
    ]
    plot_width = width - 0.2 - max(text_width(name, SMALL) for name in names)
    row_height = max(0.4, *(0.05 + 0.14 * (1 + name.count("\n")) for name in names))
    figure = Figure(figsize=(width, 0.8 + row_height * len(gains)))
    axes = figure.subplots()
    for index, (part, colour) in enumerate(_PART_COLOURS.items()):
        values = [[metric.scale * value for value in gain.parts[part]] for gain in gains]
        axes.barh(
            [row + 0.26 * (index - 1) for row in range(len(gains))],
            list(map(fmean, values)),
            height=0.24,
            xerr=[confidence_half_width(seeds) or 0 for seeds in values],
            color=colour,
            error_kw={"linewidth": 0.8},
        )
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(gains)), names)
    axes.set_ylim(len(gains) - 0.5, -0.5)
    axes.set_xlabel(wrap_text(f"improvement in {metric.label} over random weights", plot_width, 9))
    axes.xaxis.set_major_locator(
        MaxNLocator(max(2, min(8, int(plot_width / 0.45))), steps=[1, 2, 5, 10])
    )
    axes.tick_params(labelsize=SMALL)
    axes.grid(axis="x")
    bar = {"linewidth": 6, "solid_capstyle": "butt"}
    add_legend(figure, {part: bar | {"color": colour} for part, colour in _PART_COLOURS.items()})
    return figure
