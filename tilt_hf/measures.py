"""What a score was measured on, which scores compare, which one wins, and what it cost."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TypeVar

from tilt_hf.config.tasks import METRICS, Metric
from tilt_hf.storage import Json

Candidate = TypeVar("Candidate")
_MEANINGS = {
    "text_sha256": "test data",
    "context_length": "contexts",
    "ends_scored": "ways to treat the end of a sentence",
    "vocabulary_sha256": "vocabularies",
    "scoring_rules": "releases' rules of scoring",
}


@dataclass(frozen=True)
class Measure:
    """Of one split. Each value stands among the metrics, as `test_text_sha256` does."""

    text_sha256: str  # the same in any order of the examples, and under any model
    bytes: int | None = None
    ends_scored: bool | None = None  # whether the end of a sentence is a target
    vocabulary_sha256: str | None = None  # where a score is for each token

    def metrics(self) -> Json:
        return {name: value for name, value in vars(self).items() if value is not None}


def measure_differences(runs: Sequence[Json], split: str, metric: str) -> str:
    """What the runs' scores differ in, such as `contexts`. Empty if they compare."""
    if METRICS[metric].is_across_texts:
        return ""
    if all(f"{split}_text_sha256" in run["metrics"] for run in runs):
        found = [_measure_of(run, split) for run in runs]
    else:
        found = [_data_of(run, split) for run in runs]
    keys = [key for key in _MEANINGS if key != "vocabulary_sha256" or METRICS[metric].is_per_token]
    differing = (key for key in keys if any(one.get(key) != found[0].get(key) for one in found))
    return " and ".join(_MEANINGS[key] for key in differing)


def _measure_of(run: Json, split: str) -> Json:
    metrics = run["metrics"]
    return {key: metrics.get(f"{split}_{key}", metrics.get(key)) for key in _MEANINGS}


def _data_of(run: Json, split: str) -> Json:
    """Describe a score by its run's data, for runs that do not all record a `Measure`."""
    data, metrics = run["data"], run["metrics"]
    return {
        "text_sha256": [data.get("sha256", {}).get(split), run["settings"].get("num_examples")],
        "context_length": metrics.get("context_length"),
        "scoring_rules": run.get("scoring_rules"),
        "vocabulary_sha256": [data.get("tokenizer_sha256"), metrics.get("vocabulary_size")],
    }


def describe_measure(metrics: Json, split: str) -> str:
    """A sentence on what the scores of `split` were measured on. Empty if that is not known."""
    if not (digest := metrics.get(f"{split}_text_sha256")):
        return ""
    size = f"{metrics[f'{split}_bytes']:,} bytes and " if f"{split}_bytes" in metrics else ""
    parts = [f"The {split} data has {size}the digest {digest[:12]}"]
    if "context_length" in metrics:
        parts.append(f"the context is {metrics['context_length']:,} tokens")
    if (ends := metrics.get(f"{split}_ends_scored")) is not None:
        parts.append(f"end tokens {'count' if ends else 'do not count'}")
    return "; ".join(parts) + "."


def best_on_validation(scores: Mapping[Candidate, Sequence[float]], metric: Metric) -> Candidate:
    """How every search chooses: by the most runs that finished, then their mean, then its order."""

    def rank(candidate: Candidate) -> tuple[int, float]:
        own = scores[candidate]
        return len(own), metric.sign * fmean(own or [0])

    return max(scores, key=rank)


def flop_per_token(compute: Json) -> int:
    """Of training: 6 for each parameter, but for tables that are only looked up in."""
    return 6 * (compute.get("multiplied_parameters") or compute["parameters"])


def scalar_metrics(metrics: Json) -> dict[str, int | float]:
    """The scores and counts, without tables and without what `describe_measure` says."""
    return {name: value for name, value in metrics.items() if type(value) in (int, float)}
