"""This module handles hyperparameter sweeps in which validation scores cannot pick a best value.

A sweep over the vocabulary size is an example, because losses over different vocabularies are not
comparable. A report shows every value of such a sweep as if it were a separate task.
"""

import re
from dataclasses import replace
from itertools import chain, product

from tilt_hf.config.data_options import DataOptions
from tilt_hf.config.run import OptimizationOptions
from tilt_hf.config.tasks import LANGUAGE, LM
from tilt_hf.study.plan import Arm, Cell, Comparison, Plan, Target

# These settings change what a score is measured on, so the best score need not mean the best model.
_MEASUREMENT_SETTINGS = {
    *("tokenization", "language", "sample_by", "pack_length", "num_examples", "classes"),
    *("text_column", "label_column", "data_config", "text_pair_column"),
    *DataOptions.model_fields,
}
_OPTIMIZATION_SETTINGS = {
    f"pretrain.{name}" for name in (*OptimizationOptions.model_fields, "max_steps")
}


def split_incomparable_sweeps(plan: Plan) -> Plan:
    """Return a copy of the study's plan in which some sweeps become one target task per value.

    This applies where validation scores cannot pick the best value, as in a sweep over the
    vocabulary size. A hypothesis about the original task is tested again for each value.
    """
    labels: dict[str, dict[str, None]] = {name: {} for name in plan.targets}
    cells = []
    for cell in plan.cells:
        label = _incomparable_values(plan, cell)
        labels[cell.arm.target][label] = None
        cells.append(cell._replace(arm=_labelled_arm(cell.arm, label)))
    for name, target in plan.targets.items():
        labels[name] = labels[target.members[0]] if target.members else labels[name]
    if not any(map(any, labels.values())):
        return plan

    def split(comparison: Comparison) -> list[Comparison]:
        first = comparison.first
        second = comparison.second
        sides = [list(labels[arm.target]) or [""] for arm in (first, second)]
        pairs = zip(*sides, strict=True) if sides[0] == sides[1] else product(*sides)
        return [
            comparison._replace(
                first=_labelled_arm(first, first_label), second=_labelled_arm(second, second_label)
            )
            for first_label, second_label in pairs
        ]

    targets = {
        _labelled_name(name, label): _labelled_target(target, name, label)
        for name, target in plan.targets.items()
        for label in labels[name] or [""]
    }
    claims = [
        claim._replace(comparisons=tuple(chain.from_iterable(map(split, claim.comparisons))))
        for claim in plan.claims
    ]
    return replace(plan, cells=cells, targets=targets, claims=claims)


def _incomparable_values(plan: Plan, cell: Cell) -> str:
    """Return a run's swept hyperparameters for which validation scores cannot pick a best value.

    The result is a label such as `vocab_size=100`. A task that involves no training has no
    validation scores, so the label then has all of the swept hyperparameters.
    """
    target = plan.targets[cell.arm.target]
    task = plan.targets[target.of].spec if target.of else target.spec
    keys = _MEASUREMENT_SETTINGS | ({"vocab_size"} if task is LM else set())
    values = re.split(r", (?=[\w.]+=)", cell.variant)
    if task.data_format is LANGUAGE:
        # Any setting other than an optimisation setting may change the sentences that are scored.
        return ", ".join(
            setting for setting in values if setting.partition("=")[0] not in _OPTIMIZATION_SETTINGS
        )
    return ", ".join(
        setting for setting in values if not task.trains or setting.partition("=")[0] in keys
    )


def _labelled_name(name: str, label: str) -> str:
    return f"{name}, {label}" if label else name


def _labelled_arm(arm: Arm, label: str) -> Arm:
    return arm._replace(target=_labelled_name(arm.target, label))


def _labelled_target(target: Target, name: str, label: str) -> Target:
    return replace(
        target,
        members=[_labelled_name(member, label) for member in target.members],
        of=target.of and _labelled_name(target.of, label),
        frees_readout_of=target.frees_readout_of and _labelled_name(target.frees_readout_of, label),
        value_of=name if label else None,
    )
