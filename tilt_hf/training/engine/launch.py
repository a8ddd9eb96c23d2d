"""Starting and ending a run, in one process or in several that must agree."""

import atexit
import gc
import importlib.util
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from accelerate.utils import broadcast_object_list

from tilt_hf.config.run import RunConfig
from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.families.base import is_connected
from tilt_hf.hub.model_card import CARD, render_model_card, transfers_near
from tilt_hf.hub.push_model import push_to_hub
from tilt_hf.hub.repo import Repo, check_can_push
from tilt_hf.runs import RunFolder
from tilt_hf.storage import Json, write_text
from tilt_hf.synthetic.registry import mixed_parts
from tilt_hf.training.bodies.loading import quiet_transformers
from tilt_hf.training.engine.hardware import process_count, uses_cpu, uses_deepspeed

# Those that both `accelerate` and `Trainer` support. Each is named after its package.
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
# torch and accelerate import these late, and each would keep the group as a default argument.
_HOLDING_THE_GROUP = ("torch.distributed.nn", "torch.distributed.optim", "deepspeed")
_WAIT = 30  # seconds before a retry while other processes wait. NCCL gives up at ten minutes

logger = logging.getLogger(__name__)
Result = TypeVar("Result")


def on_main(work: Callable[[], Result]) -> Result:
    """Run `work` in the main process alone. Every process gets its result, or its refusal."""
    state = PartialState()
    if state.num_processes == 1:
        return work()
    outcome: list[Result | TiltError] = [TiltError()]
    if state.is_main_process:
        try:
            outcome = [work()]
        except TiltError as error:
            outcome = [TiltError(str(error))]
    broadcast_object_list(outcome)
    if isinstance(outcome[0], TiltError):
        raise outcome[0]
    return outcome[0]


def announce(notes: list[str]) -> None:
    """Print the notes that will also be in the results."""
    if PartialState().is_main_process:
        for note in notes:
            logger.warning(note)


def check_launch(settings: RunConfig) -> None:
    """Refuse what cannot work, before any data is read."""
    if settings.push_to_hub:
        check_can_push(_hub_arguments(settings)["repo_id"], settings.hub_token)
    for variable, name in _OTHER_ENGINES.items():
        require(
            os.environ.get(variable, "").lower() != "true",
            f"tilt_hf does not run under {name}. Use a profile of training_scripts/accelerate.",
        )
    processes, local = process_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    require(
        processes == 1 or uses_cpu(settings) or torch.cuda.device_count() >= local,
        f"This launch has {local} processes on a machine with "
        f"{torch.cuda.device_count()} GPUs. Lower --num_processes.",
    )
    require(
        settings.batch_size % (processes * settings.gradient_accumulation_steps) == 0,
        f"batch_size {settings.batch_size} is the whole batch of an update, so it must be a "
        f"multiple of processes ({processes}) times gradient_accumulation_steps "
        f"({settings.gradient_accumulation_steps}).",
    )


def trackers(settings: RunConfig) -> list[str]:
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
def lock_run(settings: RunConfig, identity: Json, names: dict[str, str]) -> Iterator[RunFolder]:
    """Connect this launch's processes and lock the run's folder. Push it afterwards, if asked.

    `names` are the public names of the settings that may be paths. Those that are get recorded in
    full, so that they work from any folder.
    """
    # Like `TrainingArguments`, start afresh: the last run may have had another device or precision.
    AcceleratorState._reset_state(reset_partial_state=process_count() == 1)
    if process_count() > 1 and not is_connected():
        for name in filter(importlib.util.find_spec, _HOLDING_THE_GROUP):
            importlib.import_module(name)
        atexit.register(_disconnect)
    PartialState(cpu=uses_cpu(settings))
    recorded = settings.model_dump()
    for key, name in names.items():
        if name.startswith("./") and len(mixed_parts(recorded[key])) == 1:
            recorded[key] = str(Path(recorded[key]).expanduser().resolve())
    folder = RunFolder(settings.output_dir)
    try:
        on_main(lambda: folder.lock(identity, recorded))
        if settings.push_to_hub:  # find out before training whether the push will be allowed
            on_main(lambda: Repo(kind="model", longest_wait=_WAIT, **_hub_arguments(settings)).url)
        with quiet_transformers(warnings=True):
            yield folder
        if settings.push_to_hub and PartialState().is_main_process:  # no other waits for it
            announce([f"Published at {_push(folder.path, settings)}"])
    finally:
        folder.unlock()


def _disconnect() -> None:
    """End torch's communication threads, which happens once nothing holds their process group.

    They need the GIL to free the tensors of the last collective. One that asks for it while Python
    shuts down aborts the process, so a finished job would count as failed.
    """
    if not is_connected():
        return
    AcceleratorState._reset_state(reset_partial_state=True)
    communication = importlib.import_module("deepspeed.comm") if uses_deepspeed() else None
    group = torch.distributed.group.WORLD
    (communication or torch.distributed).destroy_process_group()
    gc.collect()  # DDP and DeepSpeed's engine hold it in cycles
    del group  # last, since DDP would keep the GIL while it waits for the threads, and so hang


def finalize_run(folder: RunFolder, outcome: Json, history: list[Json]) -> None:
    results = folder.results_of(outcome)
    card = render_model_card(results, nearby=transfers_near(folder.path))
    write_text(folder.path / CARD, card)
    folder.finish(results, history)


def _hub_arguments(settings: RunConfig) -> Json:
    return {
        "repo_id": settings.hub_model_id or Path(settings.output_dir).expanduser().resolve().name,
        "private": settings.hub_private_repo or None,
        "revision": settings.hub_revision,
        "token": settings.hub_token,
    }


def _push(folder: Path, settings: RunConfig) -> str:
    try:
        return push_to_hub(folder, **_hub_arguments(settings))
    except TiltError as error:
        raise TiltError(
            f"{error} The run is finished and whole in {folder}. The same command again only "
            "pushes it."
        ) from error
