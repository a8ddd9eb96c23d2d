"""Logging to TensorBoard and the other trackers, through the integrations of `Trainer`."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tilt_hf.config.run import RunConfig
from tilt_hf.errors import require, unknown_name

# Each is named after its package.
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
    """Return the trackers of `report_to`, once each is known to be installed."""
    names = [name for name in settings.report_to if name != "none"]
    for name in names:
        if name not in _TRACKERS:
            raise unknown_name("tracker", name, [*_TRACKERS, "none"])
        require(
            importlib.util.find_spec(name),
            f"report_to {name} needs its package. Install it with `pip install {name}`.",
        )
    return names


class TrackerGroup(TrainerCallback):
    """One run in each tracker. It stays open after training, so that the test scores join it.

    It goes after the user's callbacks, so that it gets what they add to a log entry.
    """

    def __init__(self, trackers: list[TrainerCallback]) -> None:
        self.trackers = trackers
        self._begun_with: tuple[tuple[Any, ...], dict[str, Any]] | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._begun_with is None:
            self._begun_with = (args, state, control), kwargs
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
        if self._begun_with is not None:
            arguments, keywords = self._begun_with
            for tracker in self.trackers:
                tracker.on_train_end(*arguments, **keywords)


@contextmanager
def tracking(settings: RunConfig, suffix: str = "") -> Iterator[list[TrainerCallback]]:
    """Open the run's trackers, as a list of callbacks to put last. `suffix` ends the run's name."""
    from transformers.integrations import get_reporting_integration_callbacks

    folder = Path(settings.output_dir).expanduser().resolve()
    run_name = f"{settings.run_name or folder.name}{suffix}"
    usual = {"TENSORBOARD_LOGGING_DIR": str(folder / settings.project / run_name)}
    projects = dict.fromkeys(_PROJECT_VARIABLES, settings.project)
    variables = {name: v for name, v in (usual | projects).items() if name not in os.environ}
    variables |= projects if "project" in settings.model_fields_set else {}
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    trackers = TrackerGroup([])
    try:
        classes = get_reporting_integration_callbacks(tracker_names(settings))
        trackers.trackers = [tracker_class() for tracker_class in classes]
        yield [trackers]
    finally:
        trackers.close()
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
