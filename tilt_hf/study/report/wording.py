"""Writes scores, arms and p-values the way that every part of a report shows them."""

from collections.abc import Callable, Iterable, Sequence

from tilt_hf.config.tasks import METRICS, OWN_SOURCE, Metric
from tilt_hf.study.analysis.groups import ScoreGroup, best_first
from tilt_hf.study.analysis.scores import Sample
from tilt_hf.study.plan import Arm, control_of, origin_of

Label = Callable[[str], str]  # gives the label under which a study's name is shown
_OWN_SOURCE_NAME = "the pretraining source"


def format_number(value: float | None, metric: Metric | str, sign: str = "") -> str:
    """Write a score in its metric's unit and precision. With `sign="+"` it always has a sign."""
    shown = METRICS[metric] if isinstance(metric, str) else metric
    return "" if value is None else f"{value * shown.scale:{sign}z,.{shown.digits}f}"


def format_interval(bounds: tuple[float, float], metric: Metric | str) -> str:
    """Write the confidence interval of a difference."""
    return "{} to {}".format(*(format_number(bound, metric, "+") for bound in bounds))


def format_score(sample: Sample, metric: Metric | str, sign: str = "") -> str:
    """Write the mean, its 95% confidence interval, and any runs that the mean lacks."""
    text = format_number(sample.mean, metric, sign)
    if sample.bounds:
        text += " ({} to {})".format(*(format_number(bound, metric) for bound in sample.bounds))
    elif half_widths := sample.half_widths:
        text += f" ± {format_number(half_widths[0], metric)}"
    missing = missing_runs(sample)
    return f"{text} ({missing})".strip() if missing else text


def missing_runs(sample: Sample) -> str:
    """Count the runs that have no score, by cause, as in `1 failed, 2 unfinished`."""
    counts = {"failed": sample.failed, "unfinished": sample.left, "unscored": sample.unscored}
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)


def uncertainty(samples: Iterable[Sample], shown_as: str = "", marks: str = "Points") -> str:
    """Say what the scores and their intervals are, in a sentence or two for a caption.

    Args:
        samples: Those that the table or figure shows.
        shown_as: How a figure draws the intervals, such as `bands`. A table leaves it empty.
        marks: How a figure draws the means.
    """
    scored = [sample for sample in samples if sample.runs]
    counts = [len(sample.units) for sample in scored if not sample.is_single]
    parts = []
    if counts and max(counts) == 1:
        parts.append("Scores are from one seed, so they have no confidence intervals.")
    elif counts and shown_as:
        parts.append(
            f"{marks} are means over {span(counts)} seeds, and {shown_as} are 95% confidence "
            "intervals."
        )
    elif counts:
        parts.append(f"Scores are means over {span(counts)} seeds, with 95% confidence intervals.")
    if any(sample.bounds for sample in scored):
        parts.append(
            "For a published checkpoint, which no seed changes, the 95% confidence interval is "
            "over the examples."
        )
    return " ".join(parts)


def direction(metrics: Iterable[Metric]) -> str:
    """Say whether a higher or a lower score is better."""
    by_name = {without_unit(metric): metric for metric in metrics}
    lower = [name for name, metric in by_name.items() if not metric.higher_is_better]
    if len(lower) in (0, len(by_name)):
        return "Lower is better." if lower else "Higher is better."
    return f"Lower is better for {joined(lower)}, and higher otherwise."


def without_unit(metric: Metric) -> str:
    """Return the metric's label for use in a sentence, as `LAS` for `LAS (%)`."""
    return metric.label.removesuffix(" (%)")


def best_as_shown(samples: dict[Arm, Sample], metric: Metric) -> list[Arm]:
    """Return the arm with the best of several means, and any that ties with it once rounded."""
    ranked = best_first(samples, metric)
    shown = {arm: format_number(samples[arm].mean, metric) for arm in ranked}
    return [arm for arm in ranked if shown[arm] == shown[ranked[0]]] if len(ranked) > 1 else []


def p_value(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def source_name(source: str) -> str:
    """Name a source, or a control of one, as `dyck, shuffled` for `shuffled/dyck`."""
    control = control_of(source)
    origin = origin_of(source)
    return f"{origin}, {control.name}" if control and origin else source


def arm_name(arm: Arm, label: Label, fields: Iterable[str] = ("source", "step")) -> str:
    """Name an arm by those of these fields that it has."""
    words = {
        "source": label(source_name(arm.source)),
        "encoder": label(arm.encoder),
        "target": label(arm.target),
        "size": arm.size and f"size {arm.size:,}",
        "step": arm.step and f"step {arm.step:,}",
    }
    return ", ".join(str(words[field]) for field in fields if words[field])


def varying_fields(arms: Iterable[Arm]) -> list[str]:
    """Return the fields that are needed to tell these arms of one target apart."""
    arms = list(arms)
    fields = ("encoder", "source", "step")
    return [name for name in fields if len({getattr(arm, name) for arm in arms}) > 1] or ["source"]


def target_name(target: str, label: Label) -> str:
    """Name a target. The default one, `source`, would not be understood by its name alone."""
    return _OWN_SOURCE_NAME if label(target) == OWN_SOURCE else label(target)


def group_name(group: ScoreGroup, label: Label) -> str:
    """Name a group of scores, as `ptb`, `ptb (scratch)` or `dyck (longer)`."""
    sources = [label(source_name(source)) for source in group.sources]
    subject = target_name(group.target, label)
    details = [abridged(sources), abridged(list(map(label, group.encoders)))]
    if group.is_on_language and len(sources) == 1:
        details[0] = "" if subject == _OWN_SOURCE_NAME else subject
        subject = sources[0]
    detail = "; ".join(filter(None, details))
    return f"{subject} ({detail})" if detail else subject


def file_name(group: ScoreGroup) -> str:
    """Name the files of a group's tables and figures, whatever the report's labels are."""
    return " ".join([group.target, *group.sources[:1], *group.encoders[:1]])


def abridged(names: Sequence[str]) -> str:
    """List one or two names, and of more only the first."""
    return joined(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} others"


def joined(names: Sequence[str]) -> str:
    """List names as a sentence would, as in `a, b and c`."""
    comma = "; " if any(", " in name for name in names) else ", "
    return " and ".join(filter(None, (comma.join(names[:-1]), *names[-1:])))


def sentences(*parts: str) -> str:
    """Join the parts that are not empty, and start the first with a capital."""
    text = " ".join(filter(None, parts))
    return text[:1].upper() + text[1:]


def counted_noun(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def span(values: Iterable[float]) -> str:
    """Write the range of some counts, or one count if they all round to it."""
    values = list(values)
    if not values:
        return ""
    low = large(min(values))
    high = large(max(values))
    return low if low == high else f"{low} to {high}"


def large(value: float) -> str:
    return f"{value / 1e6:,.1f}M" if value >= 1e6 else f"{value:,.0f}"
