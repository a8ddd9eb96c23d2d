"""Starting and ending a run, in one process or in several that must agree."""

import importlib.util
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list

from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.runs.checkpoints import Checkpoints
from tilt_hf.runs.folder import RunFolder
from tilt_hf.settings.common import RunSettings
from tilt_hf.synthetic.registry import mixed_parts
from tilt_hf.training.hardware import bound_kernel_caches, process_count, uses_cpu
from tilt_hf.training.progress import without_library_bars
from tilt_hf.training.publishing import Publisher

logger = logging.getLogger(__name__)
Result = TypeVar("Result")

# Those that both `accelerate` and `Trainer` reach. Each is named after its package.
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
_OTHER_ENGINES = {"ACCELERATE_USE_FSDP": "FSDP", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}

# Set by whoever must stop a run of one process: it saves at its next step, and raises `Stopped`.
STOP = threading.Event()


class Stopped(Exception):
    pass


def _local_processes() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def check_launch(settings: RunSettings) -> None:
    """Refuse what cannot work, before any data is read."""
    Publisher(settings).check()
    for variable, name in _OTHER_ENGINES.items():
        require(
            os.environ.get(variable, "").lower() != "true",
            f"tilt_hf does not run under {name}. Use a profile of training_scripts/accelerate.",
        )
    processes = process_count()
    require(
        processes == 1 or uses_cpu(settings) or torch.cuda.device_count() >= _local_processes(),
        f"This launch has {_local_processes()} processes on a machine with "
        f"{torch.cuda.device_count()} GPUs. Lower --num_processes.",
    )
    require(
        settings.batch_size % (processes * settings.gradient_accumulation_steps) == 0,
        f"batch_size {settings.batch_size} is the whole batch of an update, so it must be a "
        f"multiple of processes ({processes}) times gradient_accumulation_steps "
        f"({settings.gradient_accumulation_steps}).",
    )


def trackers(settings: RunSettings) -> list[str]:
    names = [name for name in settings.report_to if name != "none"]
    for name in names:
        if name not in _TRACKERS:
            raise unknown_name("tracker", name, [*_TRACKERS, "none"])
        require(
            importlib.util.find_spec(name),
            f"report_to {name} needs its package. Install it with `pip install {name}`.",
        )
    return names


def on_main(work: Callable[[], Result]) -> Result:
    """Run `work` in the main process alone. Every process gets its result, or its refusal."""
    state = PartialState()
    if state.num_processes == 1:
        return work()
    outcome: list[Any] = [None]
    if state.is_main_process:
        try:
            outcome = [work()]
        except TiltError as error:
            outcome = [TiltError(str(error))]
    broadcast_object_list(outcome)
    if isinstance(outcome[0], TiltError):
        raise outcome[0]
    return outcome[0]


@contextmanager
def claimed(
    settings: RunSettings, identity: dict[str, Any], names: dict[str, str]
) -> Iterator[RunFolder]:
    """Connect this launch's processes and lock the run's folder. Push it afterwards, if asked.

    `names` are the public names of the settings that may be paths. Those that are get recorded in
    full, so that they work from any folder.
    """
    bound_kernel_caches()
    # Like `TrainingArguments`, start afresh: the last run may have had another device or precision.
    AcceleratorState._reset_state(reset_partial_state=process_count() == 1)
    PartialState(cpu=uses_cpu(settings))
    recorded = asdict(settings)
    del recorded["hub_token"]
    for key, name in names.items():
        if name.startswith("./") and len(mixed_parts(recorded[key])) == 1:
            recorded[key] = str(Path(recorded[key]).expanduser().resolve())
    folder, publisher = RunFolder(settings.output_dir), Publisher(settings)
    try:
        on_main(lambda: folder.claim(identity, recorded))
        on_main(publisher.prepare)
        with without_library_bars():
            yield folder
        if url := on_main(publisher.push):
            announce([f"Published at {url}"])
    finally:
        folder.release()


def announce(notes: list[str]) -> None:
    """Say now what the results will note."""
    if PartialState().is_main_process:
        for note in notes:
            logger.warning(note)


class Diverged(TiltError):
    def __init__(self, step: int, checkpoints: Checkpoints) -> None:
        last = on_main(checkpoints.resume_point)
        kept = f"The last good checkpoint is {last}." if last else "No checkpoint was saved."
        super().__init__(
            f"The loss or its gradient stopped being finite by step {step:,}, so the run has "
            f"stopped. {kept} Try a lower learning_rate in a new output_dir."
        )
