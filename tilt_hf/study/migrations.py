"""Upgrades a study folder that an older release wrote. `Study` calls this when it opens one.

Releases that wrote formats 1 and 2 followed other rules, for example for naming runs and for
shuffling weights. Such a folder keeps those old rules, so that its finished runs are still found.
If a run that is still to do would be affected by an old rule, the whole study switches to the new
rule and repeats the affected runs. Old and new results are therefore never mixed.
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

_ARMS = "arms"  # A gain was split only on request, and an LSTM had no `random_norm` control.
_SHUFFLE = "shuffle"  # The `shuffled` control mixed the gates or projections of one tensor.
_READING = "reading"  # Users' files were read and split, and models were scored, differently.
_NAMES = "names"  # Writing a default value in the study file changed a run's name.
_WHOLE = "whole corpus"  # The whole corpus was tokenized. New runs in the folder still do that.
_GROWING = "growing"  # `grow_into` took `embedding_init` "source". New runs in the folder still do.
# The architectures in which no tensor holds several gates or projections.
_UNFUSED = ("llama", "bert", "roberta")
# What has changed, for each rule that a remaining run can depend on.
_CHANGES = {
    _SHUFFLE: "the way that the shuffled control permutes weights has",
    _READING: "the way that data files are read and scored has",
}

Planned = tuple[Plan, dict[str, Job]]


def lift_plan(plan: Plan, folder: StudyFolder) -> Plan:
    """Return a study's plan, with a list of the older releases' behaviours that still apply.

    An example is the old way of naming runs. If an old behaviour makes a result misleading, a
    caveat for the report is added too.
    """
    rules = [_ARMS, _SHUFFLE, _READING, _NAMES] if plan.format_version < 3 else plan.old_rules
    rules = [*rules, _WHOLE, _GROWING] if plan.format_version < 4 else rules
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
        "The shuffled control was run by an earlier release of tilt_hf, which mixed the weights "
        "of different gates or projections that share a tensor. A gain that comes from their "
        "different scales is therefore counted as structure. To correct this, run the study in a "
        "new folder."
    )
    return replace(plan, old_rules=rules, caveats=[caveat] if is_mixed else [])


def lift_design(earlier: Plan | None, design: Design) -> Design:
    """Return `design` with the experimental conditions that the folder's older release gave it."""
    if earlier is None or _ARMS not in earlier.old_rules:
        return design
    encoders = {
        name: replace(
            entry, controls=[control for control in entry.controls if control != "random_norm"]
        )
        if entry.settings.get("encoder") == "lstm"
        else entry
        for name, entry in design.encoders.items()
    }
    return replace(design, encoders=encoders, readout=bool(design.readout))


def plan_runs(
    design: Design, earlier: Plan | None, folder: StudyFolder, expand: Callable[[Planner], Planned]
) -> Planned:
    """List a study's runs with `expand`, keeping an older release's behaviours where possible.

    They let finished runs be reused. One is dropped if it would change the result of a run that is
    still to do.
    """
    rules = earlier.old_rules if earlier else []
    if not rules:
        return expand(Planner(design, earlier))
    while True:
        planner = _OldPlanner(design, earlier, rules)
        plan, jobs = expand(planner)
        pending = folder.pending(jobs).values()
        dropped = sorted({rule for job in pending for rule in planner.rules_of(job)} & set(rules))
        if not dropped:
            return lift_plan(replace(plan, old_rules=rules), folder), jobs
        add_note(
            "This study was started by an earlier release of tilt_hf, and "
            f"{' and '.join(_CHANGES[rule] for rule in dropped)} changed since then. The affected "
            "runs will be repeated. Their old results stay in the folder, but are not used."
        )
        rules = [rule for rule in rules if rule not in dropped]


class _OldPlanner(Planner):
    """A planner that names runs as older releases did, under the given `rules`."""

    def __init__(self, design: Design, earlier: Plan | None, rules: list[str]) -> None:
        super().__init__(design, earlier)
        self.rules = rules

    def rules_of(self, job: Job) -> set[str]:
        """Return the behaviours of older releases that would affect the result of this run."""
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

    def _resolve_pretraining(self, source: str, encoder: str, target: str, index: int) -> Any:
        planned = super()._resolve_pretraining(source, encoder, target, index)
        is_whole = _WHOLE in self.rules and planned.content.choices is not None
        settings = {"whole_corpus": True} | planned.settings if is_whole else planned.settings
        return planned._replace(settings=settings)

    def _ignores_the_seed(self, arm: Arm, settings: Values) -> bool:
        return _READING not in self.rules and super()._ignores_the_seed(arm, settings)

    def _values(self, settings: RunConfig) -> Values:
        return planned_settings(settings) if _NAMES in self.rules else super()._values(settings)

    def _named(self, given: Values) -> set[str]:
        explicit = {name for name, value in given.items() if value is not None}
        return super()._named(given) | (explicit if _NAMES in self.rules else set())

    def _corpus_choices(self, choices: Values, given: Values) -> Values:
        return choices | {name: given[name] for name in self._named(given) & USUAL_LENGTHS.keys()}

    def _content_marks(self, content: Content) -> list[object]:
        return [] if _READING in self.rules else super()._content_marks(content)

    def _control_marks(self, arm: Arm) -> list[str]:
        return [] if _SHUFFLE in self.rules else super()._control_marks(arm)

    def _target_settings(self, given: Values, task: TaskSpec) -> Values:
        """Reproduce older releases' default for `grow_into`, and their `text_column: text`.

        That setting also chose a task's input column, so that tilt_hf's own encoders read the
        column `text` and not a column `input`.
        """
        if _GROWING in self.rules and given.get("grow_into"):
            given = {"embedding_init": "source"} | given
        is_implied = (
            given.get("text_column") == "text" and "input_column" in task.options.model_fields
        )
        return {"input_column": "text"} | given if is_implied and _NAMES in self.rules else given
