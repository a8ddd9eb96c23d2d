"""This module splits the gain from pretraining into three parts, according to its cause.

The gain is how much better frozen pretrained layers score than frozen random ones. It comes from
the final norm ("readout"), from the sizes of the weights ("scale"), and from which weight is in
which position ("structure").
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from tilt_hf.config.controls import RANDOM, SHUFFLED
from tilt_hf.config.tasks import Metric
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.statistics import confidence_half_width
from tilt_hf.study.plan import Arm

PARTS = ("readout", "scale", "structure")


@dataclass(frozen=True)
class Gain:
    """How much better a model scores with pretrained than with random weights, for each seed.

    Attributes:
        arm: The experimental condition that has the pretrained weights.
        metric: The metric in which the gain is measured. A gain above zero is an improvement.
        total: The whole gain for each seed.
        parts: For each seed, the gain that is due to the final norm ("readout"), to the sizes of
            the weights ("scale") and to their positions ("structure"). They add up to `total`.
        is_positive_control: Whether the model was pretrained on natural text. That is expected to
            transfer, so it shows whether the experiment can detect transfer at all.
    """

    arm: Arm
    metric: Metric
    total: list[float]
    parts: dict[str, list[float]]
    is_positive_control: bool

    @property
    def has_clear_structure(self) -> bool:
        """Return whether the pretrained weights clearly beat the same weights shuffled.

        They do if the confidence interval of the difference lies above zero.
        """
        half_width = confidence_half_width(self.parts["structure"])
        return half_width is not None and fmean(self.parts["structure"]) > half_width


def split_gains(scores: Scores, free_target: str) -> Iterator[Gain]:
    """Yield each pretraining source's gain over random weights, split into three parts.

    The "readout" part is the gain that disappears once every model may train its final norm (in an
    LSTM, its last linear layer). Of the gain that remains, the "scale" part survives shuffling the
    pretrained weights, and the "structure" part does not. A source is skipped if one of the runs
    for these comparisons is missing.

    Args:
        scores: The scores of the study.
        free_target: The name of the target task on which every model trains its final norm.
    """
    frozen_target = str(scores.plan.targets[free_target].frees_readout_of)
    metric = scores.metric(frozen_target, scores.headline(frozen_target))
    for free in scores.arms(free_target):
        if free.is_control or free.step:
            continue
        frozen = free._replace(target=frozen_target)
        arms = [
            frozen._replace(source=RANDOM.name),
            frozen,
            free._replace(source=RANDOM.name),
            free._replace(source=f"{SHUFFLED.name}/{free.source}"),
            free,
        ]
        samples = [scores.sample(arm, metric.name) for arm in arms]
        seeds = sorted(set.intersection(*(set(sample.units) for sample in samples)))
        has_failed = any(sample.failed for sample in samples)
        if not seeds or has_failed or scores.measurement_mismatch(arms, metric.name):
            continue
        rows = [[metric.sign * sample.units[seed] for sample in samples] for seed in seeds]
        total = [pretrained - random for random, pretrained, *_ in rows]
        scale = [shuffled - random for *_, random, shuffled, _ in rows]
        structure = [pretrained - shuffled for *_, shuffled, pretrained in rows]
        readout = [
            gain - scale_part - structure_part
            for gain, scale_part, structure_part in zip(total, scale, structure, strict=True)
        ]
        parts = dict(zip(PARTS, (readout, scale, structure), strict=True))
        yield Gain(frozen, metric, total, parts, scores.is_natural_text(frozen))
