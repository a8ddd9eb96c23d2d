"""This module saves and restores descriptions of the tasks and baselines that users register.

A run stores these descriptions, so that its model card and the report of an experiment (a study)
can be written without the user's code. The code calls a baseline a control.
"""

from collections.abc import Iterable
from dataclasses import asdict

from tilt_hf.config.controls import CONTROLS, Control
from tilt_hf.config.presets import PRESETS, Values
from tilt_hf.config.task_options import TokenizerOptions
from tilt_hf.config.tasks import METRICS, ROWS, TASKS, CardText, Metric, TaskSpec
from tilt_hf.errors import require
from tilt_hf.user_code import UserCode

_DEFAULT_RECIPE = {"num_train_epochs": 3, "learning_rate": 1e-3}


def add_task(description: Values, code: UserCode) -> None:
    """Add a user's task to the registry, in place of an earlier version of it."""
    name = description["name"]
    require(
        name not in TASKS or TASKS[name].code,
        f"{name} is a built-in task. Register your task under another name.",
    )
    metrics = tuple(Metric(**values) for values in description["metrics"])
    require(metrics, f"The task {name} needs at least one metric.")
    add_metrics(metrics)
    TASKS[name] = TaskSpec(
        name=name,
        description=description["description"],
        metrics=metrics,
        card=CardText(
            hub_task="feature-extraction",
            metrics=tuple(f"test_{metric.name}" for metric in metrics),
        ),
        data_format=ROWS,
        objectives=tuple(description["objectives"]),
        trains=description["trains"],
        options=TokenizerOptions,
        presets=dict.fromkeys(PRESETS, _DEFAULT_RECIPE) if description["trains"] else {},
        code=code,
    )


def add_metrics(metrics: Iterable[Metric]) -> None:
    """Register a user's metrics by name, and refuse one that contradicts a built-in metric."""
    built_in_tasks = [task for task in TASKS.values() if not task.code]
    built_in = {metric.name: metric for task in built_in_tasks for metric in task.metrics}
    for metric in metrics:
        registered = built_in.get(metric.name, metric)
        require(
            (registered.sign, registered.is_share) == (metric.sign, metric.is_share),
            f"{metric.name} is a built-in metric with "
            f"higher_is_better={registered.higher_is_better} and is_share={registered.is_share}. "
            "Give your metric the same values, or another name.",
        )
        METRICS[metric.name] = registered


def add_control(description: Values, code: UserCode) -> None:
    """Register a user's baseline (control), replacing any earlier version of it."""
    name = description["name"]
    is_free = name not in CONTROLS or CONTROLS[name].code
    require(
        is_free and name != "pretrained",
        f"The name {name} is built in. Register your control under another name.",
    )
    CONTROLS[name] = Control(**description, needs_checkpoint=True, code=code)


def describe_extensions(tasks: Iterable[TaskSpec], controls: Iterable[Control | None]) -> Values:
    """Return descriptions of those `tasks` and `controls` (baselines) that a user defined."""
    task_fields = ("name", "description", "objectives", "trains")
    descriptions = {
        "tasks": [
            {name: getattr(task, name) for name in task_fields}
            | {"metrics": list(map(asdict, task.metrics))}
            for task in {task.name: task for task in tasks}.values()
            if task.code
        ],
        "controls": [
            {"name": control.name, "description": control.description}
            for control in dict.fromkeys(controls)
            if control and control.code
        ],
    }
    return {kind: entries for kind, entries in descriptions.items() if entries}


def add_stored_extensions(descriptions: Values) -> None:
    """Register the user-defined tasks and baselines that saved results describe.

    This lets the results be read without the user's code. Names that are already registered are
    skipped.
    """
    for task in descriptions.get("tasks", ()):
        if task["name"] not in TASKS:
            add_task(task, UserCode())
    for control in descriptions.get("controls", ()):
        if control["name"] not in CONTROLS:
            add_control(control, UserCode())
