"""How a report writes scores, arms and p-values."""

from collections.abc import Iterable

from tilt_hf.study.analysis.scores import LOWER_IS_BETTER, Sample
from tilt_hf.study.analysis.statistics import half_interval
from tilt_hf.study.plan import SHUFFLED, Arm

_NAMES = {
    "las": "LAS (%)",
    "uas": "UAS (%)",
    "accuracy": "accuracy (%)",
    "long_accuracy": "accuracy on longer inputs (%)",
    "area": "area under the curve (%)",
    "tokens": "real tokens to the goal",
    "tokens_with_warm_start": "tokens to the goal, with the warm start",
}


def metric_name(metric: str) -> str:
    return _NAMES.get(metric, metric)


def scale_of(metric: str) -> int:
    """Shares are shown in percent."""
    return 1 if metric in LOWER_IS_BETTER else 100


def number(value: float | None, metric: str, sign: str = "") -> str:
    digits = 3 if metric == "loss" else 0 if metric.startswith("tokens") else 1
    return "" if value is None else f"{value * scale_of(metric):{sign},.{digits}f}"


def interval(bounds: tuple[float, float], metric: str) -> str:
    return "{} to {}".format(*(number(bound, metric, "+") for bound in bounds))


def summary(sample: Sample, metric: str) -> str:
    """The mean and its 95% interval, and never without what is missing from it."""
    half = half_interval(list(sample.units.values()))
    text = number(sample.mean, metric) + ("" if half is None else f" ± {number(half, metric)}")
    return " ".join(filter(None, (text, f"({gaps(sample)})" if gaps(sample) else "")))


def gaps(sample: Sample) -> str:
    counts = {"failed": sample.failed, "left": sample.left, "unscored": sample.unscored}
    return ", ".join(f"{count} {state}" for state, count in counts.items() if count)


def p_value(p: float | None) -> str:
    return "" if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def source_name(source: str) -> str:
    return f"{source.removeprefix(SHUFFLED)}, shuffled" if source.startswith(SHUFFLED) else source


def arm_name(arm: Arm, fields: Iterable[str] = ("source", "step")) -> str:
    words = {
        "source": source_name(arm.source),
        "encoder": arm.encoder,
        "target": arm.target,
        "size": arm.size and f"{arm.size:,} examples",
        "step": arm.step and f"step {arm.step:,}",
    }
    return ", ".join(str(words[field]) for field in fields if words[field])


def span(values: Iterable[float]) -> str:
    low, *_, high = sorted([*values] * 2)
    return large(low) if large(low) == large(high) else f"{large(low)} to {large(high)}"


def large(value: float) -> str:
    return f"{value / 1e6:,.1f}M" if value >= 1e6 else f"{value:,.0f}"
