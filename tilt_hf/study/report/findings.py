"""The top of a report: its findings in sentences, and where each source's gain comes from."""

from collections.abc import Iterable, Iterator
from statistics import fmean

from matplotlib.figure import Figure

from tilt_hf.config.controls import RANDOM
from tilt_hf.config.tasks import LANGUAGE, LM, METRICS, PACKED_LM
from tilt_hf.figures import COLOURS
from tilt_hf.study.analysis.gains import PARTS, Gain, split_gains
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.statistics import half_interval
from tilt_hf.study.analysis.verdicts import CONTRADICTED, INCONCLUSIVE, NOT_RUN, SUPPORTED, Verdict
from tilt_hf.study.plan import Arm
from tilt_hf.study.plot_style import PlotStyle
from tilt_hf.study.report.claim_section import what_it_would_take
from tilt_hf.study.report.formats import Block, Heading, Picture, Table, Text
from tilt_hf.study.report.wording import arm_name, number, seen, summary

_MOST_TARGETS = 6  # that each get a sentence
_NOTABLE = 0.001  # a share of the scored text that was seen in training
_FINDINGS = {
    SUPPORTED: "The evidence supports the claim {}.",
    CONTRADICTED: "The evidence is against the claim {}.",
    INCONCLUSIVE: "These runs cannot tell whether the claim {} is true.",
}


def findings(scores: Scores, verdicts: list[Verdict]) -> Iterator[Block]:
    blocks = [*_claims(scores, verdicts), *_leaders(scores)]
    for name, target in scores.plan.targets.items():
        if target.frees_readout_of and (gains := list(split_gains(scores, name))):
            arms = scores.arms(target.frees_readout_of)
            sources = sum(not arm.is_control and not arm.step for arm in arms)
            blocks += _split(gains, sources, scores.plan.look)
    return iter([Heading("Findings"), *blocks] if blocks else [])


def finding(verdict: Verdict) -> str:
    """The outcome comes first, so that a claim is never read as what was found."""
    says, name = verdict.claim.says.rstrip("."), verdict.claim.name
    return _FINDINGS[verdict.outcome].format(f"“{says}” ({name})" if says else name)


def _claims(scores: Scores, verdicts: list[Verdict]) -> Iterator[Block]:
    for verdict in verdicts:
        if verdict.outcome != NOT_RUN:
            more = what_it_would_take(scores, verdict) if verdict.outcome == INCONCLUSIVE else ""
            arms = [arm for one in verdict.claim.comparisons for arm in (one.first, one.second)]
            yield Text(f"{finding(verdict)}{more}{_seen(scores, arms)}")


def _leaders(scores: Scores) -> Iterator[Block]:
    targets = [name for name, target in scores.plan.targets.items() if not target.frees_readout_of]
    for name in targets if len(targets) <= _MOST_TARGETS else ():
        metric = scores.headline(name)
        if len(scores.like_arms(name)) > 1:
            differing = scores.unlike(scores.arms(name), metric)
            if scores.plan.targets[name].spec.data_format is not LANGUAGE:  # where it is expected
                yield Text(f"On {name}, the arms were scored with different {differing}.")
            continue
        means = {
            arm: mean
            for arm in scores.arms(name)
            if (mean := scores.sample(arm, metric).mean) is not None
        }
        ranked = sorted(means, key=lambda arm: -METRICS[metric].sign * means[arm])
        leaders = [
            next((arm for arm in ranked if arm.is_control == kind), None) for kind in (False, True)
        ]
        said = [
            f"the best {kind} is {arm_name(arm)} ({arm.encoder}), at "
            f"{summary(scores.sample(arm, metric), metric)}"
            for kind, arm in zip(("source", "control"), leaders, strict=True)
            if arm
        ]
        if said:
            label = scores.metric_label(name, metric)
            more = _seen(scores, means) + _unsplit(scores, name)
            yield Text(f"On {name}, by {label}, {', and '.join(said)}.{more}")


def _seen(scores: Scores, arms: Iterable[Arm]) -> str:
    rates = scores.seen_rates([*arms])
    return seen(rates, scores.plan.split) if max(rates, default=0) >= _NOTABLE else ""


def _unsplit(scores: Scores, name: str) -> str:
    """Much of a frozen language model's gain over random weights can be its readout's."""
    has_twin = any(other.frees_readout_of == name for other in scores.plan.targets.values())
    is_lm = scores.plan.targets[name].spec in (LM, PACKED_LM)
    if has_twin or not is_lm or not any(arm.source == RANDOM.name for arm in scores.arms(name)):
        return ""
    return (
        " A gain over random weights here includes the readout's, which `readout: true` splits off."
    )


def _shown(values: list[float], metric: str) -> str:
    half = half_interval(values)
    return number(fmean(values), metric, "+") + (
        "" if half is None else f" ± {number(half, metric)}"
    )


def _structure(gains: list[Gain], sources: int) -> str:
    """`sources` counts those that are not split too, once for each encoder."""
    best = max(gains, key=lambda gain: fmean(gain.parts["structure"]))
    structure, metric = best.parts["structure"], best.metric
    said = (
        f"On {best.arm.target}, structure makes up {_shown(structure, metric)} of the gain of "
        f"{best.arm.source} ({best.arm.encoder}) over random weights, which is "
        f"{_shown(best.total, metric)}."
    )
    half = half_interval(structure)
    if half is None:
        said += " One seed cannot tell that from noise."
    elif fmean(structure) <= half:
        said += " That is not clearly above zero."
    if len(gains) > 1:
        said += f" It is the largest mean of the {len(gains)} below."
    if len(gains) < sources:
        said += (
            f" The split covers {len(gains)} of {sources} pretrained arms: the others are not in "
            "shuffle, or lack runs."
        )
    return said


def _split(gains: list[Gain], sources: int, look: PlotStyle) -> list[Block]:
    target, metric = gains[0].arm.target, gains[0].metric
    caption = (
        f"{target}: gains over random weights, with 95% intervals over the seeds. The "
        "readout is what goes once every arm may train its final norm, or an LSTM's last linear "
        "map. The scale is what survives shuffling, and the structure is what does not."
    )
    rows = [
        [
            g.arm.encoder,
            g.arm.source,
            str(len(g.total)),
            *(_shown(v, metric) for v in (g.total, *g.parts.values())),
        ]
        for g in gains
    ]
    name, header = f"{target} gains", ["encoder", "source", "seeds", "gain", *PARTS]
    return [
        Text(_structure(gains, sources)),
        Picture(name, caption, gain_figure(gains, look)),
        Table(name, f"{target}: the same in numbers.", header, rows, 2),
    ]


def gain_figure(gains: list[Gain], look: PlotStyle) -> Figure:
    metric, several = METRICS[gains[0].metric], len({gain.arm.encoder for gain in gains}) > 1
    figure = Figure(figsize=(look.figure_width or 6.4, 1.3 + 0.4 * len(gains)))
    axes = figure.subplots()
    for place, (part, colour) in enumerate(
        zip(PARTS, ("#B0B0B0", COLOURS[5], COLOURS[0]), strict=True)
    ):
        values = [[metric.scale * value for value in gain.parts[part]] for gain in gains]
        rows = [row + 0.26 * (place - 1) for row in range(len(gains))]
        halves = [half_interval(own) or 0 for own in values]
        axes.barh(
            rows,
            list(map(fmean, values)),
            0.24,
            xerr=halves,
            color=colour,
            label=part,
            error_kw={"linewidth": 0.8},
        )
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set_yticks(
        range(len(gains)),
        [look.label(g.arm.source + f", {g.arm.encoder}" * several) for g in gains],
    )
    axes.set_ylim(len(gains) - 0.5, -0.5)
    axes.set_xlabel(f"improvement in {gains[0].metric_label}\nover random weights")
    axes.grid(axis="x")
    figure.legend(loc="outside lower center", ncols=len(PARTS))
    return figure
