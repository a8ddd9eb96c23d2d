"""This module records what a score was measured on, and decides which scores are comparable.

It also picks the winner of a hyperparameter search, and estimates the cost of training.
"""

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
    "scoring_rules": "scoring rules (of different releases)",
}


@dataclass(frozen=True)
class Measure:
    """A record of the text and vocabulary that a split was scored with.

    It is used to check that two runs' scores can be compared. Each value is stored among the run's
    metrics, under a key such as `test_text_sha256`.
    """

    text_sha256: str  # This digest depends on neither the order of the examples nor the model.
    bytes: int | None = None
    ends_scored: bool | None = None  # Whether the model is scored on predicting sentence ends.
    vocabulary_sha256: str | None = None  # This is set for scores that are per token.

    def metrics(self) -> Json:
        return {name: value for name, value in vars(self).items() if value is not None}


def measure_differences(runs: Sequence[Json], split: str, metric: str) -> str:
    """Return a phrase for what makes the runs' scores incomparable, or "" if nothing does.

    For example, the phrase is "contexts" if the runs were scored with different context lengths.
    """
    if METRICS[metric].is_across_texts:
        return ""
    if all(f"{split}_text_sha256" in run["metrics"] for run in runs):
        measures = [_measure_of(run, split) for run in runs]
    else:
        measures = [_data_of(run, split) for run in runs]
    keys = [key for key in _MEANINGS if key != "vocabulary_sha256" or METRICS[metric].is_per_token]
    differing = (
        key for key in keys if any(other.get(key) != measures[0].get(key) for other in measures)
    )
    return " and ".join(_MEANINGS[key] for key in differing)


def _measure_of(run: Json, split: str) -> Json:
    metrics = run["metrics"]
    return {key: metrics.get(f"{split}_{key}", metrics.get(key)) for key in _MEANINGS}


def _data_of(run: Json, split: str) -> Json:
    """Return the hashes and settings that show which data a run's `split` was scored on.

    This is the fallback for runs whose metrics do not include a hash of the scored text.
    """
    data = run["data"]
    metrics = run["metrics"]
    return {
        "text_sha256": [data.get("sha256", {}).get(split), run["settings"].get("num_examples")],
        "context_length": metrics.get("context_length"),
        "scoring_rules": run.get("scoring_rules"),
        "vocabulary_sha256": [data.get("tokenizer_sha256"), metrics.get("vocabulary_size")],
    }


def describe_measure(metrics: Json, split: str) -> str:
    """Return a sentence on the text and context length used to score `split`, or "" if unknown."""
    if not (digest := metrics.get(f"{split}_text_sha256")):
        return ""
    size = f"{metrics[f'{split}_bytes']:,} bytes and " if f"{split}_bytes" in metrics else ""
    parts = [f"The {split} data has {size}the digest {digest[:12]}"]
    if "context_length" in metrics:
        parts.append(f"the context is {metrics['context_length']:,} tokens")
    if (ends := metrics.get(f"{split}_ends_scored")) is not None:
        parts.append(f"end-of-sentence tokens are {'scored' if ends else 'not scored'}")
    return "; ".join(parts) + "."


def best_on_validation(scores: Mapping[Candidate, Sequence[float]], metric: Metric) -> Candidate:
    """Return the winner of a hyperparameter search, given each candidate's validation scores.

    The candidate with the most finished runs wins, and among those the one with the best mean
    score. A tie goes to the earliest candidate. All of tilt_hf's searches use this rule.
    """

    def rank(candidate: Candidate) -> tuple[int, float]:
        values = scores[candidate]
        return len(values), metric.sign * fmean(values or [0])

    return max(scores, key=rank)


def flop_per_token(compute: Json) -> int:
    """Estimate the training FLOP per token as 6 times the parameters, without embedding lookups."""
    return 6 * (compute.get("multiplied_parameters") or compute["parameters"])


def scalar_metrics(metrics: Json) -> dict[str, int | float]:
    """Return the metrics that are plain numbers, leaving out tables, digests and booleans."""
    return {name: value for name, value in metrics.items() if type(value) in (int, float)}
