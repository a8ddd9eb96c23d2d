"""A study's runs as the scores of its arms: one swept value chosen, and no failure hidden."""

import copy
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from statistics import fmean

from tilt_hf.config.tasks import (
    ALL_TOKENS,
    AREA,
    EXCESS_LOSS,
    LM,
    LM_SCORE,
    METRICS,
    SOURCE_LM,
    TOKENS,
)
from tilt_hf.measures import best_on_validation, flop_per_token, unlike
from tilt_hf.runs import Results
from tilt_hf.study.analysis.statistics import area_under_curve, first_reach, half_interval
from tilt_hf.study.analysis.swept import with_every_value
from tilt_hf.study.folder import DONE, FAILED, LEFT, Record, StudyFolder
from tilt_hf.study.plan import PUBLISHED, Arm, Cell, Plan

_TOKEN_COUNTS = (TOKENS.name, ALL_TOKENS.name)
_ENDS = ("low", "high")


@dataclass(frozen=True)
class Sample:
    """An arm's scores by seed and transfer, and how many of its runs have none."""

    runs: dict[tuple[int, int], float] = field(default_factory=dict)
    failed: int = 0
    left: int = 0
    unscored: int = 0  # finished, but without this metric: they never reached the goal, say
    folders: frozenset[str] = frozenset()  # of the runs
    is_single: bool = False  # whether it is one computation, which no seed changes
    bounds: tuple[float, float] | None = None  # of that one, at 95% over the examples

    @property
    def half_widths(self) -> tuple[float, float] | None:
        """Of its 95% interval, below and above the mean."""
        if self.is_single and self.mean is not None:
            return self.bounds and (self.mean - self.bounds[0], self.bounds[1] - self.mean)
        half = half_interval(list(self.units.values()))
        return None if half is None else (half, half)

    @property
    def units(self) -> dict[int, float]:
        """By seed: an encoder's transfers are averaged, since they are not independent."""
        by_seed = defaultdict(list)
        for (seed, _), score in self.runs.items():
            by_seed[seed].append(score)
        return {seed: fmean(scores) for seed, scores in by_seed.items()}

    @property
    def mean(self) -> float | None:
        return fmean(self.units.values()) if self.runs else None


@dataclass(frozen=True)
class Choice:
    """The runs that stand for an arm."""

    variant: str
    cells: list[Cell]  # those that are done
    failed: int
    left: int


class Scores:
    def __init__(self, folder: StudyFolder, plan: Plan) -> None:
        self.plan = plan = with_every_value(plan)
        self.records: dict[str, Record] = folder.records(plan.needs)
        # A run that ends between these two reads has no record yet, so it counts as left.
        states = folder.states(plan, self.records)
        self.states = {
            r: LEFT if s == DONE and r not in self.records else s for r, s in states.items()
        }
        self.reasons = folder.reasons(plan, self.states)
        self._index()

    def of_seeds(self, seeds: Container[int]) -> "Scores":
        """As they stood when only these seeds had run."""
        part = copy.copy(self)
        part.plan = replace(self.plan, cells=[c for c in self.plan.cells if c.seed in seeds])
        part._index()
        return part

    def _index(self) -> None:
        self.cells: dict[Arm, list[Cell]] = defaultdict(list)
        for cell in self.plan.cells:
            self.cells[cell.arm].append(cell)
        self.choice, self.sample = cache(self._choice), cache(self._sample)
        self.goal = cache(self._goal)

    def arms(self, target: str) -> list[Arm]:
        """Those of a target or an average, without their sizes."""
        members = self.plan.targets[target].members or [target]
        planned = dict.fromkeys(
            arm._replace(size=None) for arm in self.cells if arm.target in members
        )
        return [
            arm._replace(target=target)
            for arm in planned
            if arm.target == members[0] and all(arm._replace(target=m) in planned for m in members)
        ]

    def records_of(self, arm: Arm) -> list[Record]:
        """Of the arm's finished runs: at every size if it has none, and on an average's members."""
        target = self.plan.targets[arm.target]
        sizes = target.points if arm.size is None else [arm.size]
        parts = [
            arm._replace(target=m, size=size)
            for m in target.members or [arm.target]
            for size in sizes
        ]
        return [self.records[cell.run] for part in parts for cell in self.choice(part).cells]

    def results(self, arm: Arm) -> list[Results]:
        return [record["results"] for record in self.records_of(arm)]

    def unlike(self, arms: Sequence[Arm], metric: str) -> str:
        """What the arms' scores differ in, such as `contexts`. Empty if they compare."""
        parts = [
            [arm._replace(target=m) for m in self.plan.targets[arm.target].members or [arm.target]]
            for arm in arms
        ]
        if len(set(map(len, parts))) > 1:
            return "test data"
        runs = (
            [run for arm in own for run in self.results(arm)] for own in zip(*parts, strict=True)
        )
        return next(filter(None, (unlike(own, self.plan.split, metric) for own in runs)), "")

    def like_arms(self, target: str) -> list[list[Arm]]:
        """The target's arms, in groups whose scores compare."""
        groups: dict[int, list[Arm]] = defaultdict(list)
        leaders: list[Arm] = []
        metric = self.headline(target)
        for arm in self.arms(target):
            if self.results(arm) and not self.unlike([arm], metric):
                fits = (n for n, one in enumerate(leaders) if not self.unlike([one, arm], metric))
                place = next(fits, len(leaders))
                if place == len(leaders):
                    leaders.append(arm)
            else:
                place = max(0, len(leaders) - 1)
            groups[place].append(arm)
        return list(groups.values())

    def seen_rates(self, arms: Sequence[Arm]) -> list[float]:
        """For each run that knows it, the share of the scored text that it was trained on."""
        name = f"{self.plan.split}_seen_in_training_rate"
        return [
            r["metrics"][name] for arm in arms for r in self.results(arm) if name in r["metrics"]
        ]

    def headline(self, target: str) -> str:
        """A model with unknown words has no bits per byte, so it goes by its perplexity."""
        described = self.plan.targets[target]
        if described.spec is SOURCE_LM:  # different languages compare only above their optima
            arms = self.arms(target)
            runs = [run["metrics"] for arm in arms for run in self.results(arm)]
            if runs and all(f"test_{EXCESS_LOSS.name}" in run for run in runs):
                return EXCESS_LOSS.name
        if described.spec is LM_SCORE:
            runs = [run["metrics"] for arm in self.arms(target) for run in self.results(arm)]
            if runs and not any(f"test_{LM_SCORE.headline.name}" in run for run in runs):
                return LM.headline.name
        return (
            AREA if described.sizes and AREA in described.spec.metrics else described.spec.headline
        ).name

    def metric_label(self, target: str, metric: str) -> str:
        """A curve of one training size has no area but its score, so it goes by that name."""
        described = self.plan.targets[target]
        is_one_point = metric == AREA.name and len(described.sizes) == 1
        return (described.spec.headline if is_one_point else METRICS[metric]).label

    def _choice(self, arm: Arm) -> Choice:
        """The swept value with the best mean on validation, over the seeds that have tried all."""
        cells = self.cells.get(arm)
        if not cells:
            return Choice("", [], 0, 1)
        unended = [cell for cell in cells if self.states[cell.run] not in (DONE, FAILED)]
        open_units = {(cell.seed, cell.repeat) for cell in unended}
        by_variant = defaultdict(list)
        for cell in cells:
            if (cell.seed, cell.repeat) not in open_units:
                by_variant[cell.variant].append(cell)
        metric = self.plan.targets[arm.target].spec.headline

        def validations(own: list[Cell]) -> list[float]:
            done = [self.records[cell.run] for cell in own if self.states[cell.run] == DONE]
            found = (r["results"]["metrics"].get(f"validation_{metric.name}") for r in done)
            return [score for score in found if score is not None]

        tried = {variant: validations(own) for variant, own in by_variant.items()}
        variant = best_on_validation(tried or {"": []}, metric)
        if of := self.plan.targets[arm.target].of:  # a score chooses nothing
            trained = arm._replace(target=of, size=self.plan.targets[of].points[-1])
            variant = self.choice(trained).variant if trained in self.cells else variant
        done = [cell for cell in by_variant[variant] if self.states[cell.run] == DONE]
        # Divergence says that a value is bad. Any other failure leaves the choice unknown.
        failed = [
            cell
            for cell in cells
            if self.states[cell.run] == FAILED
            and (cell.variant == variant or not self._diverged(cell.run))
        ]
        return Choice(variant, done, len(failed), len(unended))

    def _diverged(self, run: str) -> bool:
        return any(
            self.records.get(r or "", {}).get("is_final") for r in (run, self.plan.needs[run])
        )

    def _sample(self, arm: Arm, metric: str, offsets: tuple[int, ...] = ()) -> Sample:
        target = self.plan.targets[arm.target]
        if target.members:
            parts = [self.sample(arm._replace(target=m), metric, offsets) for m in target.members]
            return _combined(parts, fmean)
        if metric == AREA.name:
            headline = target.spec.headline.name
            parts = [self.sample(arm._replace(size=size), headline) for size in target.sizes]
            return _combined(parts, partial(area_under_curve, target.sizes))
        if target.sizes and arm.size is None:
            return self.sample(arm._replace(size=target.sizes[-1]), metric, offsets)
        choice = self.choice(arm)
        scores = {
            (cell.seed, cell.repeat): self._score(self.records[cell.run], arm, metric, offsets)
            for cell in choice.cells
        }
        found = {key: score for key, score in scores.items() if score is not None}
        left = choice.left
        if metric in _TOKEN_COUNTS and not target.goal:  # any run yet to end may move the goal
            left = sum(self.choice(one).left for one in self._arms_of(arm.target, arm.encoder))
        runs = [self.records[cell.run]["results"] for cell in choice.cells]
        if unlike(runs, self.plan.split, metric):  # their mean would be of no one experiment
            found = {}
        folders = frozenset(cell.run for cell in choice.cells)
        sample = Sample(found, choice.failed, left, len(scores) - len(found), folders)
        is_fixed = arm.source == PUBLISHED and not target.spec.trains
        if not is_fixed or len(set(found.values())) != 1:
            return sample
        low, high = (runs[0]["metrics"].get(f"{self.plan.split}_{metric}_{end}") for end in _ENDS)
        return replace(sample, is_single=True, bounds=None if low is None else (low, high))

    def _score(
        self, record: Record, arm: Arm, metric: str, offsets: tuple[int, ...]
    ) -> float | None:
        results, split = record["results"], self.plan.split
        if metric in _TOKEN_COUNTS:
            return _tokens(record, self.goal(arm.target, arm.encoder), metric != TOKENS.name)
        if not offsets:
            return results["metrics"].get(f"{split}_{metric}")
        by_offset = results["metrics"][f"{split}_accuracy_by_offset"]
        has_all = all(str(offset) in by_offset for offset in offsets)
        return fmean(by_offset[str(offset)] for offset in offsets) if has_all else None

    def _goal(self, target: str, encoder: str) -> float:
        """The target's own, or the lowest validation loss that every run of the encoder reaches."""
        arms = filter(self.is_tuned, self._arms_of(target, encoder))
        losses = [r["metrics"]["validation_loss"] for arm in arms for r in self.results(arm)]
        # A curve's best point and the final score of the same weights may differ in the last bit.
        return self.plan.targets[target].goal or max(losses, default=0.0) + 1e-9

    def _arms_of(self, target: str, encoder: str) -> list[Arm]:
        return [arm for arm in self.arms(target) if arm.encoder == encoder]

    def is_tuned(self, arm: Arm) -> bool:
        return any(not results["settings"]["freeze_encoder"] for results in self.results(arm))


def _combined(parts: Sequence[Sample], combine: Callable[[list[float]], float]) -> Sample:
    keys = [key for key in parts[0].runs if all(key in part.runs for part in parts)]
    return Sample(
        {key: combine([part.runs[key] for part in parts]) for key in keys},
        sum(part.failed for part in parts),
        sum(part.left for part in parts),
        sum(part.unscored for part in parts),
        frozenset().union(*(part.folders for part in parts)),
        all(part.is_single for part in parts),
    )


def _tokens(record: Record, goal: float, with_warm_start: bool) -> float | None:
    """Real tokens until the loss is `goal`. A warm start counts as those its FLOP would buy."""
    curve, results = record["curve"], record["results"]
    if not curve or curve[0][1] <= goal:  # it got there at some unknown time before
        return None
    reached = first_reach([tokens for tokens, _ in curve], [-loss for _, loss in curve], -goal)
    if reached is None or not (with_warm_start and results["pretraining"]):
        return reached
    warm, own = results["pretraining"]["compute"], results["compute"]
    return reached + warm["tokens"] * flop_per_token(warm) / flop_per_token(own)
