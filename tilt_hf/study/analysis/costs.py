"""The size and the training speed of a study's architectures."""

from dataclasses import dataclass

from tilt_hf.config.tasks import DOCUMENTS, TEXT, Metric
from tilt_hf.runs import Results
from tilt_hf.study.analysis.groups import ScoreGroup
from tilt_hf.study.analysis.scores import Sample, Scores
from tilt_hf.study.folder import Record
from tilt_hf.study.plan import Arm

SPEED = Metric("speed", "training speed (tokens/s)", is_share=False, digits=0)
_SETUP = ("device", "processes", "threads", "mixed_precision")  # which change a run's speed


@dataclass(frozen=True)
class ParameterCounts:
    """Holds the parameter counts of each encoder's runs.

    Runs of an earlier release recorded only whole models, whose size depends on the vocabulary.
    """

    by_encoder: dict[str, list[int]]
    is_body_only: bool


@dataclass(frozen=True)
class Speeds:
    """Holds each architecture's tokens per second while it trained for one task."""

    group: ScoreGroup
    samples: dict[Arm, Sample]


def parameter_counts(scores: Scores) -> ParameterCounts:
    """Count the parameters without embeddings and heads, or with them if that is all we know."""
    computes: dict[str, list[Results]] = {encoder: [] for encoder in scores.encoders}
    for arm in scores.cells:
        computes[arm.encoder] += [run["compute"] for run in scores.results(arm)]
    is_body_only = all("body_parameters" in one for runs in computes.values() for one in runs)
    key = "body_parameters" if is_body_only else "parameters"
    by_encoder = {encoder: [one[key] for one in runs] for encoder, runs in computes.items()}
    return ParameterCounts(by_encoder, is_body_only)


def training_speeds(scores: Scores, groups: list[ScoreGroup]) -> Speeds | None:
    """Return the speeds on one task that every architecture trained for on the same setup.

    Speed depends on the task, so tasks are not averaged. Real text is preferred, if there is any.
    """

    def trained(record: Record) -> Results:
        """Return the results of the run that did the training behind this score."""
        is_trained_here = record["results"]["compute"].get("steps")
        source = record if is_trained_here else scores.model_record(record["run"])
        return dict(source.get("results", {}))

    def speed(record: Record) -> float | None:
        compute = trained(record).get("compute", {})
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
        runs = [trained(scores.records[run]) for one in samples.values() for run in one.folders]
        setups = {tuple(run.get("environment", {}).get(key) for key in _SETUP) for run in runs}
        if len(setups) == 1:
            return Speeds(group, samples)
    return None
