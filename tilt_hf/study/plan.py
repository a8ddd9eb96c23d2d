"""What a study consists of, as `study.json` keeps it. It holds no local path."""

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
HOLM, CONJUNCTION = "holm", "partial conjunction"  # the rules that judge claims
PUBLISHED = "published"  # the source that stands for a checkpoint's own weights
MAX_RUNS = 200_000


class Arm(NamedTuple):
    """One cell of the table, over all its seeds. `source` may be a control."""

    source: str
    encoder: str
    target: str
    size: int | None = None  # training examples, where the target has a learning curve
    step: int | None = None  # of pretraining; None is its end

    @property
    def control(self) -> Control | None:
        return control_of(self.source)

    @property
    def origin(self) -> str | None:
        return origin_of(self.source)

    @property
    def is_control(self) -> bool:
        return self.control is not None

    @property
    def uses_published_weights(self) -> bool:
        return self.origin == PUBLISHED


def control_of(source: str) -> Control | None:
    """A control that needs a checkpoint is written before its source, as in `shuffled/dyck`."""
    name, slash, _ = source.partition("/")
    control = CONTROLS.get(name)
    return control if control and (control.needs_checkpoint or not slash) else None


def origin_of(source: str) -> str | None:
    """The source whose weights an arm starts from, if any."""
    return (source.partition("/")[2] or None) if control_of(source) else source


class Cell(NamedTuple):
    """One transfer. Several cells may share a run."""

    arm: Arm
    seed: int
    repeat: int
    variant: str  # its values of the swept settings
    run: str


class Comparison(NamedTuple):
    kind: str  # better or equivalent
    first: Arm
    second: Arm
    metric: str
    margin: float = 0
    is_relative: bool = False  # whether the margin is a share of the score
    offsets: tuple[int, ...] = ()  # of the probe, if not all

    @property
    def is_paired(self) -> bool:
        return self.first.uses_published_weights or self.second.uses_published_weights


class Claim(NamedTuple):
    name: str
    says: str
    join: str  # all, most or any
    comparisons: tuple[Comparison, ...]


@dataclass(frozen=True)
class Target:
    task: str
    sizes: list[int] = field(default_factory=list)
    goal: float | None = None  # the accuracy, or the validation loss, that an arm should reach
    members: list[str] = field(default_factory=list)  # the targets that it averages, if any
    of: str | None = None  # the target whose trained models it scores, if any
    frees_readout_of: str | None = None  # the target that it repeats with a readout that trains
    value_of: str | None = None  # the target that it is one swept value of, in a report
    higher_is_better: dict[str, bool] = field(default_factory=dict)  # of its `compute_metrics`

    @property
    def custom_metrics(self) -> tuple[Metric, ...]:
        """The metrics of the user's `compute_metrics` that the study has declared."""
        return tuple(
            Metric(name, name, is_higher, is_share=False, digits=3, in_table=True)
            for name, is_higher in self.higher_is_better.items()
        )

    @property
    def spec(self) -> TaskSpec:
        task = TASKS[self.task]
        own = self.custom_metrics
        return replace(task, metrics=(*task.metrics, *own)) if own else task

    @property
    def unit(self) -> str:
        """Of its sizes."""
        return "tokens" if self.spec.size_setting == "train_tokens" else "examples"

    @property
    def points(self) -> list[int | None]:
        """The `size` of each of its arms."""
        return [*self.sizes] or [None]


@dataclass(frozen=True)
class Plan:
    title: str
    question: str
    preset: str
    split: str
    sources: list[str]  # all that the file has, so that each keeps its colour in a part of it
    targets: dict[str, Target]
    claims: list[Claim]
    cells: list[Cell]
    needs: dict[str, str | None]  # every run, in order, and the run that makes its model
    versions: dict[str, str]  # of Hub datasets, and of the helpers behind some runs' names
    max_steps: int | None = None  # of every run, if the study is only being tried out
    rule: str = HOLM
    paired: bool = False  # whether every comparison is made seed by seed
    seed_groups: list[int] = field(default_factory=list)  # the counts at which claims are judged
    earlier_seeds: list[list[int]] = field(default_factory=list)  # before unplanned changes
    look: PlotStyle = field(default_factory=PlotStyle)
    pairing_changed: bool = False  # after the study had started
    time_stops: list[int] = field(default_factory=list)  # its whole seeds whenever time ran out
    old_rules: list[str] = field(default_factory=list)  # which only `migrations` reads
    extensions: Json = field(default_factory=dict)  # descriptions of users' tasks and controls
    # These two are not stored as they are.
    format_version: int = FORMAT_VERSION  # of the file that it was read from
    caveats: list[str] = field(default_factory=list)  # for the report

    def register(self) -> None:
        """Make the user's own tasks, controls and metrics of this study known by their names."""
        add_stored_extensions(self.extensions)
        for target in self.targets.values():
            add_metrics(target.custom_metrics)

    @property
    def seeds(self) -> list[int]:
        return list(dict.fromkeys(cell.seed for cell in self.cells))

    @property
    def names(self) -> set[str]:
        """All that a report's `PlotStyle` may name."""
        return {*CONTROLS, *self.targets, *(name for c in self.cells for name in c.arm[:2])}

    def ordered(self) -> "Plan":
        """With its targets, encoders and sources in the order of its `look`."""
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
        """One line for each cell, so that its changes are readable under version control."""
        values: Json = {"format_version": FORMAT_VERSION} | vars(self)
        values["format_version"] = FORMAT_VERSION
        del values["caveats"]
        values["targets"] = {name: asdict(target) for name, target in self.targets.items()}
        values["needs"], values["look"] = list(self.needs.items()), asdict(self.look)
        parts = []
        for key, value in values.items():
            text = json.dumps(value)
            if key in ("claims", "cells", "needs"):
                text = "[\n" + ",\n".join(map(json.dumps, value)) + "\n]"
            parts.append(f'"{key}": {text}')
        write_text(path, "{\n" + ",\n".join(parts) + "\n}\n")

    @classmethod
    def load(cls, path: Path) -> "Plan":
        values = read_versioned(path, FORMAT_VERSION)
        try:
            values["targets"] = {name: Target(**v) for name, v in values["targets"].items()}
            values["claims"] = [
                Claim(name, says, join, tuple(map(_comparison, comparisons)))
                for name, says, join, comparisons in values["claims"]
            ]
            values["cells"] = [Cell(Arm(*arm), *rest) for arm, *rest in values["cells"]]
            values["needs"], values["look"] = (
                dict(values["needs"]),
                PlotStyle(**values.get("look", {})),
            )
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
    """How to do a run on this machine. A transfer's model is the run that it `needs`, at `step`."""

    run: str
    kind: str  # pretrain or transfer
    settings: Json
    label: str
    needs: str | None = None
    step: int | None = None
    inputs: str | None = None  # the digest of what it reads, when it was planned

    def config(self, **changes: object) -> PretrainConfig | TransferConfig:
        """Resolved, but with no folder."""
        kind = PretrainConfig if self.kind == PretrainConfig.kind else TransferConfig
        return kind.preview(**self.settings | changes)
