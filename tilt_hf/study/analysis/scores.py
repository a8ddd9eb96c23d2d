"""This module turns a study's runs into a score for each experimental condition (arm).

An example of an arm is an LSTM that is pretrained on brackets and transferred to English. If an arm
was run with several values of a hyperparameter, the value with the best validation score is chosen.
Runs that failed are counted.
"""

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
from tilt_hf.study.analysis.swept import split_incomparable_sweeps
from tilt_hf.study.folder import DONE, FAILED, LEFT, Record, StudyFolder
from tilt_hf.study.plan import PUBLISHED, Arm, Cell, Plan
from tilt_hf.study.roles import original_name, rename_splits_by_role
from tilt_hf.study.seeds import count_whole_seeds
from tilt_hf.synthetic.nilm.registry import NILM_TASKS

_TOKEN_COUNTS = (TOKENS.name, ALL_TOKENS.name)
_ENDS = ("low", "high")


@dataclass(frozen=True)
class Sample:
    """The scores of one experimental condition, with counts of the runs that gave no score.

    Attributes:
        runs: Each run's score, keyed by its seed and by which repeat of the transfer it is.
        failed: The number of runs that failed.
        left: The number of runs that have not finished.
        unscored: The number of runs that finished without this metric, for example because they
            never reached the goal loss.
        folders: The folders of the finished runs.
        is_single: Whether the score does not depend on a seed, as when a published checkpoint is
            evaluated without training.
        bounds: For a score that does not depend on a seed, its 95% confidence interval over the
            examples.
    """

    runs: dict[tuple[int, int], float] = field(default_factory=dict)
    failed: int = 0
    left: int = 0
    unscored: int = 0
    folders: frozenset[str] = frozenset()
    is_single: bool = False
    bounds: tuple[float, float] | None = None

    @property
    def half_widths(self) -> tuple[float, float] | None:
        """Return how far the 95% confidence interval reaches below and above the mean."""
        if self.is_single and self.mean is not None:
            return self.bounds and (self.mean - self.bounds[0], self.bounds[1] - self.mean)
        half_width = confidence_half_width(list(self.units.values()))
        return None if half_width is None else (half_width, half_width)

    @property
    def units(self) -> dict[int, float]:
        """Return one score for each seed.

        Several runs may start from the model that one seed pretrained. Their scores are not
        independent, so they are averaged.
        """
        by_seed = defaultdict(list)
        for (seed, _), score in self.runs.items():
            by_seed[seed].append(score)
        return {seed: fmean(scores) for seed, scores in by_seed.items()}

    @property
    def mean(self) -> float | None:
        return fmean(self.units.values()) if self.runs else None


@dataclass(frozen=True)
class Choice:
    """The hyperparameter values that won a sweep on validation data, and the runs with them."""

    variant: str
    cells: list[Cell]  # only the runs that finished
    failed: int
    left: int


class Scores:
    """A view of a study's finished runs, which gives the score of any experimental condition.

    The study's folder is read once. If the study stopped at its time limit, only the seeds whose
    runs have all ended are scored, and `later_seeds` holds the other seeds. If no seed is complete,
    the first seed is scored as far as it has run.
    """

    def __init__(self, folder: StudyFolder, plan: Plan) -> None:
        self.plan = plan = split_incomparable_sweeps(plan)
        self.records: dict[str, Record] = {
            run: rename_splits_by_role(record) for run, record in folder.records(plan.needs).items()
        }
        # A run that ends between these two reads has no record yet, so it counts as unfinished.
        states = folder.states(plan, self.records)
        self.states = {
            run: LEFT if state == DONE and run not in self.records else state
            for run, state in states.items()
        }
        self.reasons = folder.failure_reasons(plan, self.states)
        self.whole_seeds = count_whole_seeds(plan, self.states)
        self.later_seeds = set(plan.seeds[max(1, self.whole_seeds) :] if plan.time_stops else ())
        # With `seed_groups`, later seeds stay in the plan as unfinished until their group ends.
        if not plan.seed_groups:
            cells = [cell for cell in plan.cells if cell.seed not in self.later_seeds]
            self.plan = replace(plan, cells=cells)
        self._index()

    def of_seeds(self, seeds: Container[int]) -> "Scores":
        """Return a copy of these scores that includes only the runs with the given seeds."""
        subset = copy.copy(self)
        subset.plan = replace(self.plan, cells=[c for c in self.plan.cells if c.seed in seeds])
        subset._index()
        return subset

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
        """Return the experimental conditions (arms) of a target task, or of an average of tasks.

        Conditions that differ only in the size of the training set are listed once.
        """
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
        """Return the stored results of the finished runs of one experimental condition, `arm`.

        In a hyperparameter sweep, only the runs with the best values count. If `arm` names no
        training-set size, the runs of every size count. If its target is an average of several
        tasks, the runs of all those tasks count.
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
        """Return the stored results of the run that trained the model from which `run` starts.

        The dict is empty if no run of this study trained that model.
        """
        return self.records.get(self.plan.needs[run] or "", {})

    def measurement_mismatch(self, arms: Sequence[Arm], metric: str) -> str:
        """Say what differs in how the experimental conditions were scored, as in "vocabularies".

        Such a difference means that their scores cannot be compared. Return an empty string if all
        the scores were measured in the same way.
        """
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

    def comparable_groups(self, target: str, metric: str | None = None) -> list[list[Arm]]:
        """Divide a task's experimental conditions into groups whose scores are comparable.

        `metric` defaults to the task's main metric. A condition that has no usable score joins the
        group of another with the same pretraining source, or else the last group.
        """
        metric = metric or self.headline(target)
        arms = self.arms(target)
        first_arms: list[Arm] = []
        group_numbers: dict[Arm, int] = {}
        for arm in arms:
            if self.results(arm) and not self.measurement_mismatch([arm], metric):
                matching_groups = (
                    n
                    for n, first_arm in enumerate(first_arms)
                    if not self.measurement_mismatch([first_arm, arm], metric)
                )
                group_numbers[arm] = next(matching_groups, len(first_arms))
                if group_numbers[arm] == len(first_arms):
                    first_arms.append(arm)
        by_source = {arm.source: number for arm, number in group_numbers.items()}
        last = max(0, len(first_arms) - 1)
        groups: dict[int, list[Arm]] = defaultdict(list)
        for arm in arms:
            groups[group_numbers.get(arm, by_source.get(arm.source, last))].append(arm)
        return list(groups.values())

    def split_name(self, *targets: str, role: str | None = None) -> str:
        """Return the name of the data split on which the target tasks are scored, for a caption.

        If no targets are given, all of the study's count. With `role`, such as "validation", return
        the name of the split that was used for that purpose.
        """
        role = role or self.plan.split
        members = {m for name in targets for m in self.plan.targets[name].members or [name]}
        cells = (cell for cell in self.plan.cells if not targets or cell.arm.target in members)
        runs = (self.records.get(cell.run, {}).get("results") for cell in cells)
        return " or ".join(sorted({original_name(run, role) for run in runs if run})) or role

    def overlap_rates(self, arms: Sequence[Arm]) -> list[float]:
        """Return each run's fraction of evaluation text that also occurs in its training text."""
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
        """Return the name of the main metric that a report shows for a target.

        If `arms` is given, the metric is chosen to suit those arms alone.
        """
        definition = self.plan.targets[target]
        if definition.spec in (SOURCE_LM, LM_SCORE):
            runs = [
                run["metrics"] for arm in arms or self.arms(target) for run in self.results(arm)
            ]
            # Losses on different languages are comparable only above each language's optimum.
            if runs and all(f"test_{EXCESS_LOSS.name}" in run for run in runs):
                return EXCESS_LOSS.name
            # A model with unknown words has no bits per byte, so perplexity is reported.
            if runs and not any(f"test_{definition.spec.headline.name}" in run for run in runs):
                return LM.headline.name
        has_area = definition.sizes and AREA in definition.spec.metrics
        return (AREA if has_area else definition.spec.headline).name

    def metric(self, target: str, name: str) -> Metric:
        """Return the named metric, with the label that a report shows for this target.

        With only one training size, the area under the learning curve is just the score at that
        size, so it takes that score's label.
        """
        definition = self.plan.targets[target]
        if name == AREA.name and len(definition.sizes) == 1:
            return replace(AREA, label=definition.spec.headline.label)
        return METRICS[name]

    def _choice(self, arm: Arm) -> Choice:
        """Choose the best values in a condition's hyperparameter sweep, by mean validation score.

        A seed is counted only once its runs for all of the values have finished or failed.
        """
        cells = self.cells.get(arm)
        if not cells:
            return Choice("", [], 0, 1)
        unfinished = [
            cell
            for cell in cells
            if self.states[cell.run] not in (DONE, FAILED) or cell.seed in self.later_seeds
        ]
        unfinished_repeats = {(cell.seed, cell.repeat) for cell in unfinished}
        by_variant = defaultdict(list)
        for cell in cells:
            if (cell.seed, cell.repeat) not in unfinished_repeats:
                by_variant[cell.variant].append(cell)
        metric = self.plan.targets[arm.target].spec.headline

        def validations(variant_cells: list[Cell]) -> list[float]:
            done = [
                self.records[cell.run] for cell in variant_cells if self.states[cell.run] == DONE
            ]
            values = (r["results"]["metrics"].get(f"validation_{metric.name}") for r in done)
            return [value for value in values if value is not None]

        candidates = {
            variant: validations(variant_cells) for variant, variant_cells in by_variant.items()
        }
        variant = best_on_validation(candidates or {"": []}, metric)
        # A target that evaluates another target's models follows the choice made for that target.
        if training_target := self.plan.targets[arm.target].of:
            trained = arm._replace(
                target=training_target, size=self.plan.targets[training_target].points[-1]
            )
            variant = self.choice(trained).variant if trained in self.cells else variant
        done = [cell for cell in by_variant[variant] if self.states[cell.run] == DONE]
        # A run that diverged shows that its swept value is bad, so it counts as a failure only if
        # that value was chosen. Any other failure leaves the best value unknown, and always counts.
        failed = [
            cell
            for cell in cells
            if self.states[cell.run] == FAILED
            and (cell.variant == variant or not self._diverged(cell.run))
        ]
        return Choice(variant, done, len(failed), len(unfinished))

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
        if metric in _TOKEN_COUNTS and not target.goal:
            # The goal is the worst final loss, so any unfinished run may still change it.
            rivals = product(self._arms_of(arm.target, arm.encoder), target.points)
            left = sum(self.choice(rival._replace(size=size)).left for rival, size in rivals)
            sample = replace(sample, left=left)
        runs = self.results(arm)
        if measure_differences(runs, self.plan.split, metric):
            # The runs were measured in different ways, so their mean would be meaningless.
            return replace(sample, runs={}, unscored=len(runs), is_single=False)
        if not sample.is_single:
            return sample
        low, high = (runs[0]["metrics"].get(f"{self.plan.split}_{metric}_{end}") for end in _ENDS)
        return replace(sample, bounds=None if low is None else (low, high))

    def chosen_at_largest_size(self, arm: Arm) -> Choice:
        """Return the runs of the experimental condition `arm` that have its best hyperparameters.

        If `arm` names no training-set size, the largest size is used.
        """
        return self.choice(arm._replace(size=arm.size or self.plan.targets[arm.target].points[-1]))

    def sample_of(self, arm: Arm, read: Callable[[Record], float | None]) -> Sample:
        """Collect one value from each run of an experimental condition, by calling `read`.

        `read` gets the run's stored results. In a sweep, only the runs with the best
        hyperparameters count.
        """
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
        """Return the validation loss to use for the metric "tokens needed to reach a loss".

        This is the target task's `goal` setting if it has one. Otherwise it is the worst final loss
        among the encoder's fine-tuned runs, so that every one of them reaches it.
        """
        arms = filter(self.is_tuned, self._arms_of(target, encoder))
        losses = [r["metrics"]["validation_loss"] for arm in arms for r in self.results(arm)]
        # A curve's best point and the final score of the same weights may differ in the last bit.
        return self.plan.targets[target].goal or max(losses, default=0.0) + 1e-9

    def _arms_of(self, target: str, encoder: str) -> list[Arm]:
        return [arm for arm in self.arms(target) if arm.encoder == encoder]

    def is_natural_text(self, arm: Arm) -> bool:
        """Return whether this condition's model was pretrained on real, unaltered text."""
        sources = [(run["pretraining"] or {}).get("source", {}) for run in self.results(arm)]
        return any(
            source.get("kind") == "corpus" and not source.get("perturb") for source in sources
        )

    def is_tuned(self, arm: Arm) -> bool:
        """Return whether this condition's layers were fine-tuned, as opposed to kept frozen."""
        return any(not results["settings"]["freeze_encoder"] for results in self.results(arm))


def _chance_level(run: Results, split: str) -> float | None:
    metrics = run["metrics"]
    for name in (f"{split}_chance_accuracy", "chance_accuracy", f"{split}_majority_accuracy"):
        if name in metrics:
            return float(metrics[name])
    if f"{split}_pairs" in metrics:
        return 0.5
    task = NILM_TASKS.get(run["data"]["name"])  # every NILM task has balanced classes
    return 1 / len(task.classes) if task else None


def _combined(parts: Sequence[Sample], combine: Callable[[list[float]], float]) -> Sample:
    """Combine the scores of several conditions into one score for each run, with `combine`.

    Runs are matched by seed and repeat, and one that any of the conditions lacks is left out.
    """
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
    """Return how many training tokens a run needed to reach a validation loss of `goal`.

    With `with_warm_start`, add the number of tokens that would have cost as many FLOP as the
    model's pretraining. Return None if the run never reached the goal, or had already reached it at
    its first validation.
    """
    curve = record["curve"]
    results = record["results"]
    if not curve or curve[0][1] <= goal:
        return None
    reached = first_crossing([tokens for tokens, _ in curve], [-loss for _, loss in curve], -goal)
    if reached is None or not (with_warm_start and results["pretraining"]):
        return reached
    pretraining = results["pretraining"]["compute"]
    flop = pretraining["tokens"] * flop_per_token(pretraining)
    return reached + flop / flop_per_token(results["compute"])
