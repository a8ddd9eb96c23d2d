"""Lifts a study's folder from an older release. `Study` calls this as it opens the folder.

Study folders 1 and 2 had other arms, and named their runs in another way. Such a folder keeps those
rules, so that its file still names its finished runs. Once a run is due whose result turns on a
rule, that rule is dropped for all runs, so that old and new results never mix.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilt_hf.config.controls import SHUFFLED
from tilt_hf.config.identity import planned_settings
from tilt_hf.config.presets import Values
from tilt_hf.config.pretrain import USUAL_LENGTHS, PretrainConfig
from tilt_hf.config.run import RunConfig
from tilt_hf.config.tasks import TaskSpec
from tilt_hf.errors import add_note
from tilt_hf.study.design import Design
from tilt_hf.study.expansion import Planner
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.inputs import Content
from tilt_hf.study.plan import Arm, Job, Plan

_ARMS = "arms"  # a gain was split only on request, and an LSTM had no `random_norm`
_SHUFFLE = "shuffle"  # `shuffled` mixed the gates or projections that share a tensor
_READING = "reading"  # users' files were read and split, and models scored, by other rules
_NAMES = "names"  # a default that a study's file spelled out made another run
_WHOLE = "whole corpus"  # all of a corpus was tokenized, as new runs of the folder still do
_UNFUSED = ("llama", "bert", "roberta")  # which have no tensor with several parts

Planned = tuple[Plan, dict[str, Job]]


def lift_plan(plan: Plan, folder: StudyFolder) -> Plan:
    """Return a plan with the old rules that its folder keeps, and what its report must say."""
    rules = [_ARMS, _SHUFFLE, _READING, _NAMES] if plan.format_version < 3 else plan.old_rules
    rules = [*rules, _WHOLE] if plan.format_version < 4 else rules
    if _SHUFFLE not in rules:
        return replace(plan, old_rules=rules)
    records = folder.records(plan.needs)
    runs = (records[run].get("results") for run in plan.needs if run in records)
    is_mixed = any(
        run["settings"].get("control") == SHUFFLED.name
        and run["format_version"] == 1
        and run["body"]["encoder"] not in _UNFUSED
        for run in filter(None, runs)
    )
    caveat = (
        "An earlier release ran the control shuffled, and mixed the gates or projections that "
        "share a tensor. That counts their scales as structure. Run the study in a new folder."
    )
    return replace(plan, old_rules=rules, caveats=[caveat] if is_mixed else [])


def lift_design(earlier: Plan | None, design: Design) -> Design:
    """Return `design` with the arms that it had when its folder was begun."""
    if earlier is None or _ARMS not in earlier.old_rules:
        return design
    encoders = {
        name: replace(entry, controls=[one for one in entry.controls if one != "random_norm"])
        if entry.settings.get("encoder") == "lstm"
        else entry
        for name, entry in design.encoders.items()
    }
    return replace(design, encoders=encoders, readout=bool(design.readout))


def plan_runs(
    design: Design, earlier: Plan | None, folder: StudyFolder, expand: Callable[[Planner], Planned]
) -> Planned:
    """Plan a design with `expand`, under as many of its folder's old rules as still hold."""
    rules = earlier.old_rules if earlier else []
    if not rules:
        return expand(Planner(design, earlier))
    while True:
        planner = _OldPlanner(design, earlier, rules)
        plan, jobs = expand(planner)
        pending = folder.pending(jobs).values()
        due = sorted({rule for job in pending for rule in planner.rules_of(job)} & set(rules))
        if not due:
            return lift_plan(replace(plan, old_rules=rules), folder), jobs
        add_note(
            "An earlier release began this study. Its runs that turn on the "
            f"{' or the '.join(due)} are done again under today's rules, and the old ones stay "
            "in the folder unused."
        )
        rules = [rule for rule in rules if rule not in due]


class _OldPlanner(Planner):
    """Names runs as the releases did that had `rules`."""

    def __init__(self, design: Design, earlier: Plan | None, rules: list[str]) -> None:
        super().__init__(design, earlier)
        self.rules = rules

    def rules_of(self, job: Job) -> set[str]:
        """Return the rules that a run's result turns on."""
        settings = job.config()
        if isinstance(settings, PretrainConfig):
            content = self.inputs.source(settings)[1]
        else:
            content = self.inputs.data(settings)
        applies = {
            _SHUFFLE: job.settings.get("control") == SHUFFLED.name,
            _READING: content.reading is not None,
        }
        return {rule for rule in applies if applies[rule]}

    def _pretraining(self, source: str, encoder: str, target: str, index: int) -> Any:
        planned = super()._pretraining(source, encoder, target, index)
        is_whole = _WHOLE in self.rules and planned.content.choices is not None
        settings = {"whole_corpus": True} | planned.settings if is_whole else planned.settings
        return planned._replace(settings=settings)

    def _ignores_the_seed(self, arm: Arm, settings: Values) -> bool:
        return _READING not in self.rules and super()._ignores_the_seed(arm, settings)

    def _values(self, settings: RunConfig) -> Values:
        return planned_settings(settings) if _NAMES in self.rules else super()._values(settings)

    def _named(self, given: Values) -> set[str]:
        spelled = {name for name, value in given.items() if value is not None}
        return super()._named(given) | (spelled if _NAMES in self.rules else set())

    def _corpus_choices(self, choices: Values, given: Values) -> Values:
        return choices | {name: given[name] for name in self._named(given) & USUAL_LENGTHS.keys()}

    def _content_marks(self, content: Content) -> list[object]:
        return [] if _READING in self.rules else super()._content_marks(content)

    def _control_marks(self, arm: Arm) -> list[str]:
        return [] if _SHUFFLE in self.rules else super()._control_marks(arm)

    def _target_settings(self, given: Values, task: TaskSpec) -> Values:
        """Naming the column `text` used to turn our encoders away from a column `input`."""
        is_implied = (
            given.get("text_column") == "text" and "input_column" in task.options.model_fields
        )
        return {"input_column": "text"} | given if is_implied and _NAMES in self.rules else given
