"""Turns a study's runs into the scores of its arms, choosing swept values and counting failures."""

import copy
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import product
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
    Metric,
)
from tilt_hf.measures import best_on_validation, flop_per_token, measure_differences
from tilt_hf.runs import Results
from tilt_hf.study.analysis.statistics import (
    area_under_curve,
    confidence_half_width,
    first_crossing,
)
from tilt_hf.study.analysis.swept import with_every_value
from tilt_hf.study.folder import DONE, FAILED, LEFT, Record, StudyFolder
from tilt_hf.study.plan import PUBLISHED, Arm, Cell, Plan
from tilt_hf.study.roles import original_name, rename_splits_by_role
from tilt_hf.study.seeds import count_whole_seeds
from tilt_hf.synthetic.nilm.registry import NILM_TASKS

_TOKEN_COUNTS = (TOKENS.name, ALL_TOKENS.name)
_ENDS = ("low", "high")


@dataclass(frozen=True)
class Sample:
    """Holds an arm's scores by seed and transfer, and counts its runs that have no score."""

    runs: dict[tuple[int, int], float] = field(default_factory=dict)
    failed: int = 0
    left: int = 0
    unscored: int = 0  # finished without this metric, for example by never reaching the goal
    folders: frozenset[str] = frozenset()  # of the runs
    is_single: bool = False  # whether it is one computation, which no seed changes
    bounds: tuple[float, float] | None = None  # its 95% confidence interval over the examples

    @property
    def half_widths(self) -> tuple[float, float] | None:
        """Return how far the 95% confidence interval reaches below and above the mean."""
        if self.is_single and self.mean is not None:
            return self.bounds and (self.mean - self.bounds[0], self.bounds[1] - self.mean)
        half = confidence_half_width(list(self.units.values()))
        return None if half is None else (half, half)

    @property
    def units(self) -> dict[int, float]:
        """Return one score for each seed, averaging its transfers, which are not independent."""
        by_seed = defaultdict(list)
        for (seed, _), score in self.runs.items():
            by_seed[seed].append(score)
        return {seed: fmean(scores) for seed, scores in by_seed.items()}

    @property
    def mean(self) -> float | None:
        return fmean(self.units.values()) if self.runs else None


@dataclass(frozen=True)
class Choice:
    """Holds the swept values that validation chose for an arm, and the runs that used them."""

    variant: str
    cells: list[Cell]  # those that are done
    failed: int
    left: int


class Scores:
    """Reads a study's folder once, and answers questions about its arms.

    A study that has stopped for time is scored on its whole seeds alone. `later_seeds` are the
    seeds that this leaves out. If no seed is whole, the first is scored as far as it has run.
    """

    def __init__(self, folder: StudyFolder, plan: Plan) -> None:
        self.plan = plan = with_every_value(plan)
        self.records: dict[str, Record] = {
            run: rename_splits_by_role(record) for run, record in folder.records(plan.needs).items()
        }
        # A run that ends between these two reads has no record yet, so it counts as left.
        states = folder.states(plan, self.records)
        self.states = {
            run: LEFT if state == DONE and run not in self.records else state
            for run, state in states.items()
        }
        self.reasons = folder.failure_reasons(plan, self.states)
        self.whole_seeds = count_whole_seeds(plan, self.states)
        self.later_seeds = set(plan.seeds[max(1, self.whole_seeds) :] if plan.time_stops else ())
        if not plan.seed_groups:  # with groups, the seeds stay open until their group is whole
            cells = [cell for cell in plan.cells if cell.seed not in self.later_seeds]
            self.plan = replace(plan, cells=cells)
        self._index()

    def of_seeds(self, seeds: Container[int]) -> "Scores":
        """Return the scores as they stood when only these seeds had run."""
        part = copy.copy(self)
        part.plan = replace(self.plan, cells=[c for c in self.plan.cells if c.seed in seeds])
        part._index()
        return part

    def _index(self) -> None:
        self.cells: dict[Arm, list[Cell]] = defaultdict(list)
        for cell in self.plan.cells:
            self.cells[cell.arm].append(cell)
        self.choice = cache(self._choice)
        self.sample = cache(self._sample)
        self.goal = cache(self._goal)

    @property
    def encoders(self) -> list[str]:
        return list(dict.fromkeys(arm.encoder for arm in self.cells))

    def arms(self, target: str) -> list[Arm]:
        """Return the arms of a target or of an average, without their training sizes."""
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
        """Return the records of the arm's chosen runs that have finished.

        An arm without a size has the runs of every size, and an average has those of its members.
        """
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

    def model_record(self, run: str) -> Record:
        """Return the record of the run that made this run's model, or {} if there is none."""
        return self.records.get(self.plan.needs[run] or "", {})

    def unlike(self, arms: Sequence[Arm], metric: str) -> str:
        """Name what the arms' scores differ in, such as `contexts`, or "" if they compare."""
        parts = [
            [arm._replace(target=m) for m in self.plan.targets[arm.target].members or [arm.target]]
            for arm in arms
        ]
        if len(set(map(len, parts))) > 1:
            return "test data"
        for member_arms in zip(*parts, strict=True):
            runs = [run for arm in member_arms for run in self.results(arm)]
            if differences := measure_differences(runs, self.plan.split, metric):
                return differences
        return ""

    def like_arms(self, target: str, metric: str | None = None) -> list[list[Arm]]:
        """Divide the target's arms into groups whose scores compare, by default on its headline.

        An arm that has no usable score joins another arm of its source, or else the last group.
        """
        metric = metric or self.headline(target)
        arms = self.arms(target)
        first_arms: list[Arm] = []
        numbers: dict[Arm, int] = {}
        for arm in arms:
            if self.results(arm) and not self.unlike([arm], metric):
                fits = (
                    n for n, one in enumerate(first_arms) if not self.unlike([one, arm], metric)
                )
                numbers[arm] = next(fits, len(first_arms))
                if numbers[arm] == len(first_arms):
                    first_arms.append(arm)
        by_source = {arm.source: number for arm, number in numbers.items()}
        last = max(0, len(first_arms) - 1)
        groups: dict[int, list[Arm]] = defaultdict(list)
        for arm in arms:
            groups[numbers.get(arm, by_source.get(arm.source, last))].append(arm)
        return list(groups.values())

    def split_name(self, *targets: str, role: str | None = None) -> str:
        """Name the split that these targets, or all, are scored on, or that plays `role`."""
        role = role or self.plan.split
        members = {m for name in targets for m in self.plan.targets[name].members or [name]}
        cells = (cell for cell in self.plan.cells if not targets or cell.arm.target in members)
        runs = (self.records.get(cell.run, {}).get("results") for cell in cells)
        return " or ".join(sorted({original_name(run, role) for run in runs if run})) or role

    def seen_rates(self, arms: Sequence[Arm]) -> list[float]:
        """Return the share of the scored text that was in the training text, where it is known."""
        name = f"{self.plan.split}_seen_in_training_rate"
        return [
            r["metrics"][name] for arm in arms for r in self.results(arm) if name in r["metrics"]
        ]

    def chance_level(self, arm: Arm, split: str | None = None) -> float | None:
        """Return the accuracy of always giving the most frequent answer, if that is known."""
        levels = [_chance_level(run, split or self.plan.split) for run in self.results(arm)]
        known = [level for level in levels if level is not None]
        return fmean(known) if known and len(known) == len(levels) else None

    def headline(self, target: str, arms: Sequence[Arm] | None = None) -> str:
        """Name the metric by which a target is reported, for all of its arms or for these."""
        described = self.plan.targets[target]
        if described.spec in (SOURCE_LM, LM_SCORE):
            runs = [
                run["metrics"] for arm in arms or self.arms(target) for run in self.results(arm)
            ]
            # Different languages compare only by how far a loss lies above the optimum.
            if runs and all(f"test_{EXCESS_LOSS.name}" in run for run in runs):
                return EXCESS_LOSS.name
            # A model with unknown words has no bits per byte, so it goes by its perplexity.
            if runs and not any(f"test_{described.spec.headline.name}" in run for run in runs):
                return LM.headline.name
        has_area = described.sizes and AREA in described.spec.metrics
        return (AREA if has_area else described.spec.headline).name

    def metric(self, target: str, name: str) -> Metric:
        """Return the metric as reports show it. The area under a single point is its score."""
        described = self.plan.targets[target]
        if name == AREA.name and len(described.sizes) == 1:
            return replace(AREA, label=described.spec.headline.label)
        return METRICS[name]

    def _choice(self, arm: Arm) -> Choice:
        """Choose the swept value with the best validation mean, over the seeds that tried all."""
        cells = self.cells.get(arm)
        if not cells:
            return Choice("", [], 0, 1)
        unended = [
            cell
            for cell in cells
            if self.states[cell.run] not in (DONE, FAILED) or cell.seed in self.later_seeds
        ]
        open_units = {(cell.seed, cell.repeat) for cell in unended}
        by_variant = defaultdict(list)
        for cell in cells:
            if (cell.seed, cell.repeat) not in open_units:
                by_variant[cell.variant].append(cell)
        metric = self.plan.targets[arm.target].spec.headline

        def validations(tried: list[Cell]) -> list[float]:
            done = [self.records[cell.run] for cell in tried if self.states[cell.run] == DONE]
            values = (r["results"]["metrics"].get(f"validation_{metric.name}") for r in done)
            return [value for value in values if value is not None]

        candidates = {variant: validations(tried) for variant, tried in by_variant.items()}
        variant = best_on_validation(candidates or {"": []}, metric)
        if of := self.plan.targets[arm.target].of:  # it scores the models that were chosen there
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

        sample = self.sample_of(arm, lambda record: self._score(record, arm, metric, offsets))
        if metric in _TOKEN_COUNTS and not target.goal:  # any run yet to end may move the goal
            rivals = product(self._arms_of(arm.target, arm.encoder), target.points)
            left = sum(self.choice(rival._replace(size=size)).left for rival, size in rivals)
            sample = replace(sample, left=left)
        runs = self.results(arm)
        if measure_differences(
            runs, self.plan.split, metric
        ):  # their mean would be of no one experiment
            return replace(sample, runs={}, unscored=len(runs), is_single=False)
        if not sample.is_single:
            return sample
        low, high = (runs[0]["metrics"].get(f"{self.plan.split}_{metric}_{end}") for end in _ENDS)
        return replace(sample, bounds=None if low is None else (low, high))

    def chosen_at_largest_size(self, arm: Arm) -> Choice:
        """Return the arm's chosen runs. An arm without a size stands for its largest one."""
        return self.choice(arm._replace(size=arm.size or self.plan.targets[arm.target].points[-1]))

    def sample_of(self, arm: Arm, read: Callable[[Record], float | None]) -> Sample:
        """Collect any value from the records of the arm's chosen runs."""
        choice = self.chosen_at_largest_size(arm)
        values = {(cell.seed, cell.repeat): read(self.records[cell.run]) for cell in choice.cells}
        known = {key: value for key, value in values.items() if value is not None}
        is_fixed = arm.source == PUBLISHED and not self.plan.targets[arm.target].spec.trains
        return Sample(
            known,
            failed=choice.failed,
            left=choice.left,
            unscored=len(values) - len(known),
            folders=frozenset(cell.run for cell in choice.cells),
            is_single=is_fixed and len(set(known.values())) == 1,
        )

    def _score(
        self, record: Record, arm: Arm, metric: str, offsets: tuple[int, ...]
    ) -> float | None:
        results = record["results"]
        split = self.plan.split
        if metric in _TOKEN_COUNTS:
            return _tokens(record, self.goal(arm.target, arm.encoder), metric != TOKENS.name)
        if not offsets:
            return results["metrics"].get(f"{split}_{metric}")
        by_offset = results["metrics"][f"{split}_accuracy_by_offset"]
        has_all = all(str(offset) in by_offset for offset in offsets)
        return fmean(by_offset[str(offset)] for offset in offsets) if has_all else None

    def _goal(self, target: str, encoder: str) -> float:
        """Return the target's goal, or the lowest validation loss that all these runs reach."""
        arms = filter(self.is_tuned, self._arms_of(target, encoder))
        losses = [r["metrics"]["validation_loss"] for arm in arms for r in self.results(arm)]
        # A curve's best point and the final score of the same weights may differ in the last bit.
        return self.plan.targets[target].goal or max(losses, default=0.0) + 1e-9

    def _arms_of(self, target: str, encoder: str) -> list[Arm]:
        return [arm for arm in self.arms(target) if arm.encoder == encoder]

    def is_natural_text(self, arm: Arm) -> bool:
        """Return whether the arm was pretrained on a corpus whose text was left as it is."""
        sources = [(run["pretraining"] or {}).get("source", {}) for run in self.results(arm)]
        return any(one.get("kind") == "corpus" and not one.get("perturb") for one in sources)

    def is_tuned(self, arm: Arm) -> bool:
        """Return whether the arm's body was trained on the target, and not frozen."""
        return any(not results["settings"]["freeze_encoder"] for results in self.results(arm))


def _chance_level(run: Results, split: str) -> float | None:
    metrics = run["metrics"]
    for name in (f"{split}_chance_accuracy", "chance_accuracy", f"{split}_majority_accuracy"):
        if name in metrics:
            return float(metrics[name])
    if f"{split}_pairs" in metrics:
        return 0.5
    task = NILM_TASKS.get(run["data"]["name"])  # its classes are balanced
    return 1 / len(task.classes) if task else None


def _combined(parts: Sequence[Sample], combine: Callable[[list[float]], float]) -> Sample:
    """Combine the parts' scores run by run, for the seeds and transfers that all of them have."""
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
    """Count real tokens until the loss is `goal`. Pretraining counts as those its FLOP buy."""
    curve = record["curve"]
    results = record["results"]
    if not curve or curve[0][1] <= goal:  # it got there at some unknown time before
        return None
    reached = first_crossing([tokens for tokens, _ in curve], [-loss for _, loss in curve], -goal)
    if reached is None or not (with_warm_start and results["pretraining"]):
        return reached
    pretraining = results["pretraining"]["compute"]
    flop = pretraining["tokens"] * flop_per_token(pretraining)
    return reached + flop / flop_per_token(results["compute"])
