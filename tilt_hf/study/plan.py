"""Defines `Plan`, the list of a study's runs and hypotheses that is stored in `study.json`.

A plan contains no local paths, so it can be shared or kept under version control.
"""

import json
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from tilt_hf.config.controls import CONTROLS, Control
from tilt_hf.config.extensions import add_metrics, add_stored_extensions
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.tasks import TASKS, Metric, TaskSpec
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.errors import TiltError
from tilt_hf.storage import Json, read_versioned, write_text
from tilt_hf.study.plot_style import PlotStyle

FORMAT_VERSION = 4
HOLM = "holm"
CONJUNCTION = "partial conjunction"  # The corrections for multiple comparisons.
PUBLISHED = "published"  # The source that stands for a model's published weights.
MAX_RUNS = 200_000


class Arm(NamedTuple):
    """One experimental condition: a kind of starting weights, an architecture and a target task.

    `source` names the pretraining data, or a baseline (control) such as random weights.
    """

    source: str
    encoder: str
    target: str
    size: int | None = None  # The training-set size, if the target has a learning curve.
    step: int | None = None  # The pretraining step to transfer from. None means the last one.

    @property
    def control(self) -> Control | None:
        """Return the baseline that this condition is, such as random or shuffled weights.

        Return None if it uses pretrained weights unchanged.
        """
        return control_of(self.source)

    @property
    def origin(self) -> str | None:
        """Return the name of this condition's pretraining data, or None for random weights."""
        return origin_of(self.source)

    @property
    def is_control(self) -> bool:
        return self.control is not None

    @property
    def uses_published_weights(self) -> bool:
        """Return whether this condition starts from one published checkpoint under every seed."""
        return self.origin == PUBLISHED


def control_of(source: str) -> Control | None:
    """Return the baseline (control) that `source` names, or None if it names pretraining data.

    A baseline that is made from pretrained weights is written before the name of their pretraining
    data, as in `shuffled/dyck`.
    """
    name, slash, _ = source.partition("/")
    control = CONTROLS.get(name)
    return control if control and (control.needs_checkpoint or not slash) else None


def origin_of(source: str) -> str | None:
    """Return the pretraining data that `source` names: `dyck` for `dyck` or `shuffled/dyck`.

    Return None for a baseline that has no pretrained weights, such as `random`.
    """
    return (source.partition("/")[2] or None) if control_of(source) else source


class Cell(NamedTuple):
    """One point in a study's grid: an experimental condition with a seed and hyperparameters.

    Points with identical settings share the same run.
    """

    arm: Arm
    seed: int
    repeat: int
    variant: str  # The values of the swept settings, as text.
    run: str


class Comparison(NamedTuple):
    """A statement that one experimental condition beats another, or matches it, on one metric."""

    kind: str  # Either "better" or "equivalent".
    first: Arm
    second: Arm
    metric: str
    margin: float = 0
    is_relative: bool = False  # Whether the margin is a fraction of the score.
    offsets: tuple[int, ...] = ()  # The probe's offsets to average over. Empty means all of them.

    @property
    def is_paired(self) -> bool:
        """Return whether the two conditions must be compared seed by seed, with a paired test.

        They must if either starts from a published checkpoint.
        """
        return self.first.uses_published_weights or self.second.uses_published_weights


class Claim(NamedTuple):
    """A named hypothesis that holds if all, most or any of its comparisons do."""

    name: str
    says: str
    join: str  # How many comparisons must hold: "all", "most" or "any".
    comparisons: tuple[Comparison, ...]


@dataclass(frozen=True)
class Target:
    """What the analysis and the report need to know about one target (a downstream task).

    Attributes:
        task: The name of its task.
        sizes: The training-set sizes of its learning curve, if it has one.
        goal: The accuracy, or the validation loss, that a model should reach.
        members: For an average, the targets that are averaged.
        of: For a target that only evaluates, the target whose trained models it evaluates.
        frees_readout_of: The target that this one repeats with the model's final norm (its readout)
            unfrozen, if any.
        value_of: If this target stands for one value of a hyperparameter sweep, the target that was
            swept.
        higher_is_better: The direction of each metric that the user's `compute_metrics` returns.
    """

    task: str
    sizes: list[int] = field(default_factory=list)
    goal: float | None = None
    members: list[str] = field(default_factory=list)
    of: str | None = None
    frees_readout_of: str | None = None
    value_of: str | None = None
    higher_is_better: dict[str, bool] = field(default_factory=dict)

    @property
    def custom_metrics(self) -> tuple[Metric, ...]:
        """Return the metrics from the user's `compute_metrics` that the study file declares."""
        return tuple(
            Metric(name, name, is_higher, is_share=False, digits=3, in_table=True)
            for name, is_higher in self.higher_is_better.items()
        )

    @property
    def spec(self) -> TaskSpec:
        """Return the specification of the target's task, including the user's metrics."""
        task = TASKS[self.task]
        custom = self.custom_metrics
        return replace(task, metrics=(*task.metrics, *custom)) if custom else task

    @property
    def unit(self) -> str:
        """Return what the target's training-set sizes count: "tokens" or "examples"."""
        return "tokens" if self.spec.size_setting == "train_tokens" else "examples"

    @property
    def points(self) -> list[int | None]:
        """Return the training-set sizes to run, or `[None]` if the target has no learning curve."""
        return [*self.sizes] or [None]


@dataclass(frozen=True)
class Plan:
    """Everything that is needed to track and to analyse a study, apart from the runs' results."""

    title: str
    question: str
    preset: str
    split: str
    # Every source in the study file, so that a source keeps its colour when only some are run.
    sources: list[str]
    targets: dict[str, Target]
    claims: list[Claim]
    cells: list[Cell]
    needs: dict[str, str | None]  # Every run in order, mapped to the run that it starts from.
    # The commits of Hub datasets, and the digests of the modules that some runs' code imports.
    versions: dict[str, str]
    # The step limit of every run, if the study is only being tried out.
    max_steps: int | None = None
    rule: str = HOLM
    paired: bool = False  # Whether every comparison is made seed by seed.
    # The numbers of seeds at which the claims are judged.
    seed_groups: list[int] = field(default_factory=list)
    # The seeds that the study had before each unplanned change.
    earlier_seeds: list[list[int]] = field(default_factory=list)
    look: PlotStyle = field(default_factory=PlotStyle)
    pairing_changed: bool = False  # Whether `paired` was changed after the study had started.
    # The number of complete seeds at each stop for a time limit.
    time_stops: list[int] = field(default_factory=list)
    # The naming rules of older releases that still apply. Only `migrations` reads them.
    old_rules: list[str] = field(default_factory=list)
    extensions: Json = field(default_factory=dict)  # Descriptions of the user's tasks and controls.
    # The last two fields are set when a plan is read. `save` does not keep their values.
    format_version: int = FORMAT_VERSION  # The format of the file that the plan was read from.
    caveats: list[str] = field(default_factory=list)  # Warnings for the report to show.

    def register(self) -> None:
        """Register the user-defined tasks, baselines and metrics that this study refers to."""
        add_stored_extensions(self.extensions)
        for target in self.targets.values():
            add_metrics(target.custom_metrics)

    @property
    def seeds(self) -> list[int]:
        """Return the study's seeds, in the order in which they run."""
        return list(dict.fromkeys(cell.seed for cell in self.cells))

    @property
    def names(self) -> set[str]:
        """Return the names of the study's data sources, baselines, encoders and target tasks.

        A user can relabel or reorder these in a report.
        """
        return {*CONTROLS, *self.targets, *(name for c in self.cells for name in c.arm[:2])}

    def ordered(self) -> "Plan":
        """Return a copy with its targets, encoders and sources in the report's chosen order."""
        rank = self.look.rank
        if not self.look.order:
            return self
        encoders = sorted(dict.fromkeys(cell.arm.encoder for cell in self.cells), key=rank)
        cells = sorted(
            self.cells, key=lambda c: (encoders.index(c.arm.encoder), rank(c.arm.source))
        )
        targets = {name: self.targets[name] for name in sorted(self.targets, key=rank)}
        return replace(self, cells=cells, targets=targets)

    def save(self, path: Path) -> None:
        """Write the plan as JSON, with one grid point to a line so that its diffs are readable."""
        values: Json = {"format_version": FORMAT_VERSION} | vars(self)
        values["format_version"] = FORMAT_VERSION
        del values["caveats"]
        values["targets"] = {name: asdict(target) for name, target in self.targets.items()}
        values["needs"] = list(self.needs.items())
        values["look"] = asdict(self.look)
        parts = []
        for key, value in values.items():
            text = json.dumps(value)
            if key in ("claims", "cells", "needs"):
                text = "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
            parts.append(f'"{key}": {text}')
        write_text(path, "{\n" + ",\n".join(parts) + "\n}\n")

    @classmethod
    def load(cls, path: Path) -> "Plan":
        """Read a plan from `study.json`, and register its user-defined tasks and baselines."""
        values = read_versioned(path, FORMAT_VERSION)
        try:
            values["targets"] = {name: Target(**v) for name, v in values["targets"].items()}
            values["claims"] = [
                Claim(name, says, join, tuple(map(_comparison, comparisons)))
                for name, says, join, comparisons in values["claims"]
            ]
            values["cells"] = [Cell(Arm(*arm), *rest) for arm, *rest in values["cells"]]
            values["needs"] = dict(values["needs"])
            values["look"] = PlotStyle(**values.get("look", {}))
            for run in (*values["needs"], *(cell.run for cell in values["cells"])):
                if not re.fullmatch(r"[\w-]+/[\w-]+", run):
                    raise ValueError(f"{run!r:.60} is not the name of a run")
            plan = cls(**values)
            plan.register()
            return plan
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise TiltError(f"{path} is damaged ({error}). Run the study again.") from error


def _comparison(stored: list[Any]) -> Comparison:
    kind, first, second, metric, margin, is_relative, offsets = stored
    return Comparison(kind, Arm(*first), Arm(*second), metric, margin, is_relative, tuple(offsets))


class Job(NamedTuple):
    """The settings with which one run is carried out on this machine.

    Attributes:
        run: The run's folder, relative to the study's `runs/`.
        kind: Either "pretrain" or "transfer".
        settings: The keyword arguments for the run's config.
        label: A description of the run for progress lines.
        needs: The run that produces the model which this one starts from, if any.
        step: The pretraining step whose checkpoint is used, or None for the final weights.
        inputs: The hash of the run's data, models and code at the time when it was planned.
    """

    run: str
    kind: str
    settings: Json
    label: str
    needs: str | None = None
    step: int | None = None
    inputs: str | None = None

    def config(self, **changes: object) -> PretrainConfig | TransferConfig:
        """Return the run's resolved config, without an output directory."""
        kind = PretrainConfig if self.kind == PretrainConfig.kind else TransferConfig
        return kind.preview(**self.settings | changes)
