"""This module collects the parameter counts and the training speeds of a study's architectures."""

from dataclasses import dataclass

from tilt_hf.config.tasks import DOCUMENTS, TEXT, Metric
from tilt_hf.runs import Results
from tilt_hf.study.analysis.groups import ScoreGroup
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.folder import Record
from tilt_hf.study.plan import Arm

SPEED = Metric("speed", "training speed (tokens/s)", is_share=False, digits=0)
# Two runs' speeds can be compared only if these parts of their environments are equal.
_SPEED_SETTINGS = ("device", "processes", "threads", "mixed_precision")


@dataclass(frozen=True)
class ParameterCounts:
    """The parameter count of every run in a study, grouped by the model's architecture (encoder).

    `is_body_only` says whether the counts leave out the embeddings and the output head. An earlier
    release recorded only the size of the whole model, which depends on the vocabulary.
    """

    by_encoder: dict[str, list[int]]
    is_body_only: bool


@dataclass(frozen=True)
class Speeds:
    """A record of each architecture's training speed on one task, in tokens per second."""

    group: ScoreGroup
    samples: dict[Arm, Sample]


def parameter_counts(scores: Scores) -> ParameterCounts:
    """Count the parameters of each encoder in the study.

    The counts leave out the embeddings and the output head, unless some run recorded only the size
    of its whole model.
    """
    computes: dict[str, list[Results]] = {encoder: [] for encoder in scores.encoders}
    for arm in scores.cells:
        computes[arm.encoder] += [run["compute"] for run in scores.results(arm)]
    is_body_only = all(
        "body_parameters" in compute for runs in computes.values() for compute in runs
    )
    key = "body_parameters" if is_body_only else "parameters"
    by_encoder = {encoder: [compute[key] for compute in runs] for encoder, runs in computes.items()}
    return ParameterCounts(by_encoder, is_body_only)


def training_speeds(scores: Scores, groups: list[ScoreGroup]) -> Speeds | None:
    """Return every architecture's training speed on one task, or None if no task qualifies.

    A task qualifies if all the architectures trained on it with the same device, processes, threads
    and precision. Speed depends on the task, so tasks are not averaged. A task with real text is
    preferred.
    """

    def training_results(record: Record) -> Results:
        """Return the results of the run that trained the model behind `record`.

        `record` is one run's entry in `results.jsonl`. That run may only have evaluated the model.
        """
        is_trained_here = record["results"]["compute"].get("steps")
        source = record if is_trained_here else scores.model_record(record["run"])
        return dict(source.get("results", {}))

    def speed(record: Record) -> float | None:
        compute = training_results(record).get("compute", {})
        return compute["tokens"] / compute["seconds"] if compute.get("seconds") else None

    def is_real_text(group: ScoreGroup) -> bool:
        if group.is_on_language:
            return scores.is_natural_text(group.arms[0])
        return scores.plan.targets[group.target].spec.data_format in (TEXT, DOCUMENTS)

    for group in sorted(groups, key=is_real_text, reverse=True):
        target = scores.plan.targets[group.target]
        if target.of or target.members:
            continue
        samples = {arm: scores.sample_of(arm, speed) for arm in group.final_arms}
        if {arm.encoder for arm, sample in samples.items() if sample.runs} != set(scores.encoders):
            continue
        runs = [
            training_results(scores.records[run])
            for sample in samples.values()
            for run in sample.folders
        ]
        setups = {
            tuple(run.get("environment", {}).get(key) for key in _SPEED_SETTINGS) for run in runs
        }
        if len(setups) == 1:
            return Speeds(group, samples)
    return None
