"""Gives each value of a swept setting a target of its own, where validation cannot choose one."""

import re
from dataclasses import replace
from itertools import product

from tilt_hf.config.data_options import DataOptions
from tilt_hf.config.run import OptimizationOptions
from tilt_hf.config.tasks import LANGUAGE, LM
from tilt_hf.study.plan import Arm, Cell, Comparison, Plan, Target

# These change what a score is measured on, so the lowest loss need not be the best model's.
_MEASURING = {
    *("tokenization", "language", "sample_by", "pack_length", "num_examples", "classes"),
    *("text_column", "label_column", "data_config", "text_pair_column"),
    *DataOptions.model_fields,
}
_WAYS_TO_TRAIN = {f"pretrain.{name}" for name in (*OptimizationOptions.model_fields, "max_steps")}


def with_every_value(plan: Plan) -> Plan:
    """Return the plan with its targets and claims repeated for each value that is not chosen."""
    labels: dict[str, dict[str, None]] = {name: {} for name in plan.targets}
    cells = []
    for cell in plan.cells:
        label = _unchosen(plan, cell)
        labels[cell.arm.target][label] = None
        cells.append(cell._replace(arm=_renamed(cell.arm, label)))
    for name, target in plan.targets.items():
        labels[name] = labels[target.members[0]] if target.members else labels[name]
    if not any(map(any, labels.values())):
        return plan

    def split(comparison: Comparison) -> list[Comparison]:
        first, second = comparison.first, comparison.second
        sides = [list(labels[arm.target]) or [""] for arm in (first, second)]
        pairs = zip(*sides, strict=True) if sides[0] == sides[1] else product(*sides)
        return [
            comparison._replace(first=_renamed(first, one), second=_renamed(second, other))
            for one, other in pairs
        ]

    targets = {
        _name(name, label): _of_value(target, name, label)
        for name, target in plan.targets.items()
        for label in labels[name] or [""]
    }
    claims = [
        claim._replace(comparisons=tuple(one for c in claim.comparisons for one in split(c)))
        for claim in plan.claims
    ]
    return replace(plan, cells=cells, targets=targets, claims=claims)


def _unchosen(plan: Plan, cell: Cell) -> str:
    """Return the cell's swept values that validation cannot choose among.

    A target that trains nothing has no validation, so that is all of its values.
    """
    target = plan.targets[cell.arm.target]
    task = plan.targets[target.of].spec if target.of else target.spec
    keys = _MEASURING | ({"vocab_size"} if task is LM else set())
    values = re.split(r", (?=[\w.]+=)", cell.variant)
    if task.data_format is LANGUAGE:  # only a way to train leaves its sentences as they are
        return ", ".join(one for one in values if one.partition("=")[0] not in _WAYS_TO_TRAIN)
    return ", ".join(one for one in values if not task.trains or one.partition("=")[0] in keys)


def _name(name: str, label: str) -> str:
    return f"{name}, {label}" if label else name


def _renamed(arm: Arm, label: str) -> Arm:
    return arm._replace(target=_name(arm.target, label))


def _of_value(target: Target, name: str, label: str) -> Target:
    return replace(
        target,
        members=[_name(member, label) for member in target.members],
        of=target.of and _name(target.of, label),
        frees_readout_of=target.frees_readout_of and _name(target.frees_readout_of, label),
        value_of=name if label else None,
    )
