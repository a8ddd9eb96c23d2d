"""This module formats the scores, names, p-values and caption sentences of a study's report."""

from collections.abc import Callable, Iterable, Sequence

from tilt_hf.config.controls import CONTROLS
from tilt_hf.config.tasks import METRICS, OWN_SOURCE, Metric
from tilt_hf.study.analysis.groups import ScoreGroup, best_first
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.analysis.verdicts import NO_VARIANCE
from tilt_hf.study.plan import Arm, control_of, origin_of

Label = Callable[[str], str]  # maps a name in the study file to the text that the report shows
MISSING_RUN_NOTE = "An asterisk marks a mean for which some runs gave no score."
_OWN_SOURCE_NAME = "the pretraining source"
_SKIP_REASONS = {
    NO_VARIANCE: "the scores do not vary between seeds",
    "one seed": "only one seed",
    "the same runs": "both arms are the same runs",
}


def format_number(value: float | None, metric: Metric | str, sign: str = "") -> str:
    """Format a score in its metric's unit and precision, or return "" for None.

    With `sign="+"`, a positive score gets a plus sign.
    """
    shown = METRICS[metric] if isinstance(metric, str) else metric
    return "" if value is None else f"{value * shown.scale:{sign}z,.{shown.digits}f}"


def format_interval(bounds: tuple[float, float], metric: Metric | str) -> str:
    """Format the confidence interval of a difference, as in `-0.2 to +1.0`."""
    return "{} to {}".format(*(format_number(bound, metric, "+") for bound in bounds))


def format_score(sample: Sample, metric: Metric | str, sign: str = "") -> str:
    """Format a mean score with its 95% confidence interval, as in `71.5 ± 1.5`.

    If some runs gave no score, their count follows in parentheses.
    """
    text = format_number(sample.mean, metric, sign)
    if sample.bounds:
        text += " ({} to {})".format(*(format_number(bound, metric) for bound in sample.bounds))
    elif half_widths := sample.half_widths:
        text += f" ± {format_number(half_widths[0], metric)}"
    missing = describe_missing_runs(sample)
    return f"{text} ({missing})".strip() if missing else text


def describe_missing_runs(sample: Sample) -> str:
    """Describe the runs that gave no score, as in `1 failed, 2 unfinished`."""
    counts = {"failed": sample.failed, "unfinished": sample.left, "unscored": sample.unscored}
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)


def describe_uncertainty(
    samples: Iterable[Sample], shown_as: str = "", marks: str = "Points"
) -> str:
    """Return the sentences of a caption that explain the means and confidence intervals.

    Args:
        samples: The scores that the table or figure shows.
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
            f"{marks} are means over {format_range(counts)} seeds, and {shown_as} are 95% "
            "confidence "
            "intervals."
        )
    elif counts:
        parts.append(
            f"Scores are means over {format_range(counts)} seeds, with 95% confidence intervals."
        )
    if any(sample.bounds for sample in scored):
        parts.append(
            "The score of a published checkpoint does not depend on a seed, so its 95% "
            "confidence interval is over the examples."
        )
    return " ".join(parts)


def describe_direction(metrics: Iterable[Metric]) -> str:
    """Return a sentence for a caption that says whether higher or lower scores are better."""
    by_name = {without_unit(metric): metric for metric in metrics}
    lower = [name for name, metric in by_name.items() if not metric.higher_is_better]
    if len(lower) in (0, len(by_name)):
        return "Lower is better." if lower else "Higher is better."
    return (
        f"Lower is better for {join_with_and(lower)}, and higher is better for the other metrics."
    )


def without_unit(metric: Metric) -> str:
    """Return a metric's label without its percent sign, such as `accuracy` for `accuracy (%)`."""
    return metric.label.removesuffix(" (%)")


def best_as_shown(samples: dict[Arm, Sample], metric: Metric) -> list[Arm]:
    """Return the experimental conditions to print in bold: the best, and any that tie with it.

    Ties are judged on the means as they are printed. If fewer than two conditions have a score,
    none is returned.
    """
    ranked = best_first(samples, metric)
    shown = {arm: format_number(samples[arm].mean, metric) for arm in ranked}
    return [arm for arm in ranked if shown[arm] == shown[ranked[0]]] if len(ranked) > 1 else []


def format_p_value(p: float | None) -> str:
    if p is None:
        return ""
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def format_skip_reason(reason: str) -> str:
    """Spell out why a comparison was not tested, given the short form in comparisons.csv."""
    return _SKIP_REASONS.get(reason, reason.replace("unlike ", "scored with different "))


def describe_controls(arms: Iterable[Arm], label: Label) -> str:
    """Return a sentence that defines each baseline among these conditions, or "" if none is one."""
    used = {arm.control for arm in arms}
    definitions = [
        f"“{label(name)}” ({control.description})"
        for name, control in CONTROLS.items()
        if control in used
    ]
    if not definitions:
        return ""
    subject = "The control is" if len(definitions) == 1 else "The controls are"
    return f"{subject} {join_with_and(definitions)}."


def describe_free_readout(scores: Scores, groups: Iterable[ScoreGroup]) -> str:
    """Return a caption's sentence that explains "free readout": the final norm is trained too.

    Return "" if none of the groups of scores comes from such runs.
    """
    if not any(scores.plan.targets[group.target].frees_readout_of for group in groups):
        return ""
    return (
        "With a free readout, the model's final norm (in an LSTM, its last linear layer) is "
        "trained too, while the other layers stay frozen."
    )


def source_name(source: str) -> str:
    """Return the display name of pretraining data or a baseline.

    For example, `shuffled/dyck` is shown as `dyck, shuffled`.
    """
    control = control_of(source)
    origin = origin_of(source)
    return f"{origin}, {control.name}" if control and origin else source


def arm_name(arm: Arm, label: Label, fields: Iterable[str] = ("source", "step")) -> str:
    """Return an experimental condition's display name, such as `dyck, step 1,000`.

    It joins the labels of those `fields` that are set in the condition.
    """
    words = {
        "source": label(source_name(arm.source)),
        "encoder": label(arm.encoder),
        "target": label(arm.target),
        "size": arm.size and f"size {arm.size:,}",
        "step": arm.step and f"step {arm.step:,}",
    }
    return ", ".join(str(words[field]) for field in fields if words[field])


def varying_fields(arms: Iterable[Arm]) -> list[str]:
    """Return the fields, such as `encoder`, that tell these conditions on one task apart."""
    arms = list(arms)
    fields = ("encoder", "source", "step")
    return [name for name in fields if len({getattr(arm, name) for arm in arms}) > 1] or ["source"]


def target_name(target: str, label: Label) -> str:
    """Return a target task's display name.

    The default task, `source`, scores a model on its own pretraining data. It gets a longer name
    that says so.
    """
    return _OWN_SOURCE_NAME if label(target) == OWN_SOURCE else label(target)


def group_name(group: ScoreGroup, label: Label) -> str:
    """Return the display name of a group of scores, such as `ptb` or `dyck (longer)`."""
    sources = [label(source_name(source)) for source in group.sources]
    subject = target_name(group.target, label)
    details = [abridge_names(sources), abridge_names(list(map(label, group.encoders)))]
    if group.is_on_language and len(sources) == 1:
        details[0] = "" if subject == _OWN_SOURCE_NAME else subject
        subject = sources[0]
    detail = "; ".join(filter(None, details))
    return f"{subject} ({detail})" if detail else subject


def file_name(group: ScoreGroup) -> str:
    """Return the base name of the table and figure files for a group of scores.

    The display labels that a user chooses do not change it.
    """
    return " ".join([group.target, *group.sources[:1], *group.encoders[:1]])


def abridge_names(names: Sequence[str]) -> str:
    """Join one or two names, and shorten a longer list to the form `a and 3 others`."""
    return join_with_and(names) if len(names) <= 2 else f"{names[0]} and {len(names) - 1} others"


def join_with_and(names: Sequence[str]) -> str:
    """Join names into an English list, as in `a, b and c`."""
    comma = "; " if any(", " in name for name in names) else ", "
    return " and ".join(filter(None, (comma.join(names[:-1]), *names[-1:])))


def join_sentences(*parts: str) -> str:
    """Join the non-empty sentences with spaces, and capitalise the first letter."""
    text = " ".join(filter(None, parts))
    return text[:1].upper() + text[1:]


def counted_noun(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_range(values: Iterable[float]) -> str:
    """Format the range of some counts as `3 to 5`, or as one number if both ends are equal."""
    values = list(values)
    if not values:
        return ""
    low = format_count(min(values))
    high = format_count(max(values))
    return low if low == high else f"{low} to {high}"


def format_count(value: float) -> str:
    return f"{value / 1e6:,.1f}M" if value >= 1e6 else f"{value:,.0f}"
