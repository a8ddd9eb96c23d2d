"""The part of a report that splits each source's gain into readout, scale and structure."""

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
from tilt_hf.study.report.plots.layout import SMALL, add_legend, text_width, wrapped
from tilt_hf.study.report.wording import format_score, joined, sentences, uncertainty, without_unit

_PART_COLOURS = dict(zip(PARTS, ("#B0B0B0", COLOURS[5], COLOURS[0]), strict=True))
_DEFINITIONS = (
    "The readout part is the gain that disappears once every model may train its final norm, or an "
    "LSTM's last linear map. Of the rest, the scale part survives shuffling the pretrained "
    "weights, and the structure part does not."
)


def gain_section(scores: Scores, free_target: str) -> Iterator[Block]:
    """Yield the finding, the figure and the table for a target that has a free readout."""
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
    spread = uncertainty(samples, "lines", "Bars")
    name = f"{target} gains"
    caption = sentences(subject, _DEFINITIONS, spread, controls)
    yield Picture(name, caption, gain_figure(gains, look))
    caption = sentences(subject, _DEFINITIONS, uncertainty(samples), controls)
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
    has_encoders = len({one.arm.encoder for one in gains}) > 1
    encoder = f" ({look.label(gain.arm.encoder)})" if has_encoders else ""
    return look.label(gain.arm.source) + encoder


def _finding(gains: list[Gain], pretrained: int, look: PlotStyle) -> str:
    """Name the sources with clear structure. `pretrained` also counts those that are not split."""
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
        text = f"{start} comes from one seed, and cannot be told from noise."
    elif not clear:
        text = f"{start} is not clearly above zero for any source."
    else:
        text = f"{start} is clearly above zero for {joined(clear)}"
        text += "." if len(clear) == len(gains) else ", and for no other source."
        if len(gains) > 1:
            text += f" The confidence intervals are not corrected for the {len(gains)} comparisons."
    if len(gains) < pretrained:
        text += (
            f" The split covers {len(gains)} of {pretrained} pretrained arms. The others have no "
            "shuffled control, or lack runs."
        )
    return text


def _encoders_without_control(gains: list[Gain], look: PlotStyle) -> str | None:
    """Return "" if no encoder has a positive control, None if all do, or else name those."""
    encoders = distinct(gain.arm.encoder for gain in gains)
    controlled = {gain.arm.encoder for gain in gains if gain.is_positive_control}
    lacking = [look.label(encoder) for encoder in encoders if encoder not in controlled]
    if not lacking:
        return None
    return f" for {joined(lacking)}" if controlled else ""


def positive_control_caveat(gains: list[Gain], look: PlotStyle) -> str:
    """Explain why a split cannot rule structure out, or return "" if its controls show some."""
    parts = []
    if (lacking := _encoders_without_control(gains, look)) is not None:
        parts.append(
            f"This split has no positive control{lacking}, that is, no source of natural language."
        )
    controls = [gain for gain in gains if gain.is_positive_control]
    silent = [
        f"{_name(gain, gains, look)} ({_summary(gain, gain.parts['structure'])})"
        for gain in controls
        if not gain.has_clear_structure
    ]
    if silent:
        shows = "shows" if len(silent) == 1 else "show"
        others = [_name(gain, gains, look) for gain in controls if gain.has_clear_structure]
        unlike = f", unlike {joined(others)}" if others else ""
        parts.append(
            f"Natural language is the positive control here, and {joined(silent)} {shows} no "
            f"clear structure{unlike}."
        )
    if not parts:
        return ""
    return sentences(
        *parts,
        "So a structure part near zero may mean only that this experiment cannot detect structure.",
    )


def _positive_control_note(gains: list[Gain], look: PlotStyle) -> str:
    """Say in a few words for a caption which positive controls there are, and what they show."""
    controls = [gain for gain in gains if gain.is_positive_control]
    silent = [_name(gain, gains, look) for gain in controls if not gain.has_clear_structure]
    lacking = _encoders_without_control(gains, look)
    parts = [] if lacking is None else [f"There is no positive control{lacking}."]
    if controls:
        names = joined(distinct(look.label(gain.arm.source) for gain in controls))
        ending = f", with no clear structure for {joined(silent)}." if silent else "."
        parts.append(f"Natural language ({names}) is the positive control{ending}")
    return " ".join(parts)


def gain_figure(gains: list[Gain], look: PlotStyle) -> Figure:
    """Draw the three parts of each source's gain as bars."""
    metric = gains[0].metric
    width = look.figure_width or 6.4
    names = [
        wrapped(_name(gain, gains, look), 0.4 * width, SMALL)
        + "\n(positive control)" * gain.is_positive_control
        for gain in gains
    ]
    room = width - 0.2 - max(text_width(name, SMALL) for name in names)
    row_height = max(0.4, *(0.05 + 0.14 * (1 + name.count("\n")) for name in names))
    figure = Figure(figsize=(width, 0.8 + row_height * len(gains)))
    axes = figure.subplots()
    for place, (part, colour) in enumerate(_PART_COLOURS.items()):
        values = [[metric.scale * value for value in gain.parts[part]] for gain in gains]
        axes.barh(
            [row + 0.26 * (place - 1) for row in range(len(gains))],
            list(map(fmean, values)),
            height=0.24,
            xerr=[confidence_half_width(seeds) or 0 for seeds in values],
            color=colour,
            error_kw={"linewidth": 0.8},
        )
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(range(len(gains)), names)
    axes.set_ylim(len(gains) - 0.5, -0.5)
    axes.set_xlabel(wrapped(f"improvement in {metric.label} over random weights", room, 9))
    axes.xaxis.set_major_locator(MaxNLocator(max(2, min(8, int(room / 0.45))), steps=[1, 2, 5, 10]))
    axes.tick_params(labelsize=SMALL)
    axes.grid(axis="x")
    bar = {"linewidth": 6, "solid_capstyle": "butt"}
    add_legend(figure, {part: bar | {"color": colour} for part, colour in _PART_COLOURS.items()})
    return figure
