"""Starting and ending a run, in one process or in several that must agree."""

import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState

from tilt_hf.errors import require, unknown_name
from tilt_hf.runs.folder import RunFolder
from tilt_hf.settings.common import RunSettings
from tilt_hf.synthetic.registry import mixed_parts
from tilt_hf.training.bodies.quiet import without_library_bars
from tilt_hf.training.engine.hardware import bound_kernel_caches, process_count, uses_cpu
from tilt_hf.training.engine.processes import announce, on_main
from tilt_hf.training.engine.publishing import Publisher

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
