"""This module logs to experiment trackers such as TensorBoard through `Trainer`'s integrations."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tilt_hf.config.run import RunConfig
from tilt_hf.errors import require, unknown_name

# Each tracker has the same name as its Python package.
_TRACKERS = (
    "tensorboard",
    "wandb",
    "mlflow",
    "comet_ml",
    "clearml",
    "dvclive",
    "swanlab",
    "trackio",
)
# Only trackio takes its project from `TrainingArguments`. The others read these variables.
_PROJECT_VARIABLES = (
    "WANDB_PROJECT",
    "MLFLOW_EXPERIMENT_NAME",
    "COMET_PROJECT_NAME",
    "CLEARML_PROJECT",
    "SWANLAB_PROJECT",
)


def tracker_names(settings: RunConfig) -> list[str]:
    """Return the trackers that `report_to` names, after checking that each one is installed."""
    names = [name for name in settings.report_to if name != "none"]
    for name in names:
        if name not in _TRACKERS:
            raise unknown_name("tracker", name, [*_TRACKERS, "none"])
        require(
            importlib.util.find_spec(name),
            f"report_to is {name}, but that package is not installed. Install it with "
            f"`pip install {name}`.",
        )
    return names


class TrackerGroup(TrainerCallback):
    """This callback forwards a run's logs to each of its experiment trackers.

    The trackers stay open after training, so that the test scores are logged to the same run. It
    must come after the user's callbacks, so that it receives what they add to a log entry.
    """

    def __init__(self, trackers: list[TrainerCallback]) -> None:
        self.trackers = trackers
        self._start_arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._start_arguments is None:
            self._start_arguments = (args, state, control), kwargs
            for tracker in self.trackers:
                tracker.on_train_begin(args, state, control, **kwargs)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.on_train_begin(
            args, state, control, **{k: v for k, v in kwargs.items() if k != "logs"}
        )
        for tracker in self.trackers:
            tracker.on_log(args, state, control, **kwargs)

    def close(self) -> None:
        """End the run in each tracker, if one was started."""
        if self._start_arguments is not None:
            arguments, keywords = self._start_arguments
            for tracker in self.trackers:
                tracker.on_train_end(*arguments, **keywords)


@contextmanager
def tracking(settings: RunConfig, suffix: str = "") -> Iterator[list[TrainerCallback]]:
    """Open a run's experiment trackers, and yield them as a list of callbacks to put last.

    `suffix` is appended to the run's name in the trackers.
    """
    from transformers.integrations import get_reporting_integration_callbacks

    folder = Path(settings.output_dir).expanduser().resolve()
    run_name = f"{settings.run_name or folder.name}{suffix}"
    defaults = {"TENSORBOARD_LOGGING_DIR": str(folder / settings.project / run_name)}
    projects = dict.fromkeys(_PROJECT_VARIABLES, settings.project)
    variables = {
        name: value for name, value in (defaults | projects).items() if name not in os.environ
    }
    variables |= projects if "project" in settings.model_fields_set else {}
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    trackers = TrackerGroup([])
    try:
        classes = get_reporting_integration_callbacks(tracker_names(settings))
        trackers.trackers = [tracker_class() for tracker_class in classes]
        yield [trackers]
    finally:
        trackers.close()
        for name, value in previous_values.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
