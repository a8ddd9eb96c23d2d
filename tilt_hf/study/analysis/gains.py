"""Splits a source's gain over random weights into readout, scale and structure."""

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
    """Holds one source's gain and its parts, with one value for each seed.

    The parts add up to `total`, and a value above zero is an improvement. A positive control is
    a source of natural text, which is known to have structure that a split should be able to see.
    """

    arm: Arm
    metric: Metric
    total: list[float]
    parts: dict[str, list[float]]
    is_positive_control: bool

    @property
    def has_clear_structure(self) -> bool:
        """Return whether the confidence interval of the structure part lies above zero."""
        half_width = confidence_half_width(self.parts["structure"])
        return half_width is not None and fmean(self.parts["structure"]) > half_width


def split_gains(scores: Scores, free_target: str) -> Iterator[Gain]:
    """Split the gain of each source that has all the runs for it.

    The readout's part is the gain that disappears once every arm may train its readout, as it does
    on `free_target`. Of the rest, the scale survives shuffling the weights, and the structure does
    not.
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
        if not seeds or has_failed or scores.unlike(arms, metric.name):
            continue
        rows = [[metric.sign * sample.units[seed] for sample in samples] for seed in seeds]
        total = [pretrained - random for random, pretrained, *_ in rows]
        scale = [shuffled - random for *_, random, shuffled, _ in rows]
        structure = [pretrained - shuffled for *_, shuffled, pretrained in rows]
        readout = [whole - a - b for whole, a, b in zip(total, scale, structure, strict=True)]
        parts = dict(zip(PARTS, (readout, scale, structure), strict=True))
        yield Gain(frozen, metric, total, parts, scores.is_natural_text(frozen))
