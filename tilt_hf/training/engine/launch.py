"""Starting and ending a run, in one process or in several that must agree."""

import atexit
import gc
import importlib.util
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate import PartialState
from accelerate.state import AcceleratorState
from transformers import PreTrainedModel, TrainerCallback, TrainingArguments

from tilt_hf.adapters import ModelAdapter
from tilt_hf.adapters.base import is_distributed
from tilt_hf.config.run import RunConfig
from tilt_hf.config.tasks import Metric
from tilt_hf.errors import TiltError, require
from tilt_hf.hub.model_card import CARD, render_model_card, transfers_near
from tilt_hf.hub.push_model import push_to_hub
from tilt_hf.hub.repo import Repo, check_can_push
from tilt_hf.runs import RunFolder, RunResult
from tilt_hf.storage import Json, write_text
from tilt_hf.synthetic.registry import split_mixture
from tilt_hf.training.bodies.loading import quiet_transformers, require_as_configured
from tilt_hf.training.bodies.lora import has_lora
from tilt_hf.training.engine import zero
from tilt_hf.training.engine.distributed import run_on_main_process
from tilt_hf.training.engine.hardware import (
    choose_precision,
    process_count,
    uses_cpu,
    uses_deepspeed,
)
from tilt_hf.training.engine.trackers import tracker_names
from tilt_hf.user_code import code_digest

_OTHER_ENGINES = {"ACCELERATE_USE_FSDP": "FSDP", "ACCELERATE_USE_MEGATRON_LM": "Megatron-LM"}
# torch and accelerate import these late, and each would keep the group as a default argument.
_HOLDING_THE_GROUP = ("torch.distributed.nn", "torch.distributed.optim", "deepspeed")
_MAX_RETRY_SECONDS = (
    30  # seconds before a retry while other processes wait. NCCL gives up at ten minutes
)

logger = logging.getLogger(__name__)
Callbacks = Sequence[TrainerCallback | type[TrainerCallback]]


def print_notes(notes: list[str]) -> None:
    """Print the notes that will also be in the results."""
    if PartialState().is_main_process:
        for note in notes:
            logger.warning(note)


def check_launch(settings: RunConfig, callbacks: Callbacks = ()) -> None:
    """Refuse what cannot work, before any data is read."""
    require(
        isinstance(callbacks, list | tuple) and all(map(_is_callback, callbacks)),
        "callbacks must be a list of TrainerCallbacks.",
    )
    for name in settings.object_settings:
        if isinstance(model := settings.value_of(name), PreTrainedModel) and not has_lora(model):
            require_as_configured(model)
    if settings.report_to:
        tracker_names(settings)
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


def check_engine(settings: RunConfig, adapter: ModelAdapter) -> None:
    """Refuse a model that this launch or these settings cannot train, before any data is read."""
    if uses_deepspeed():
        zero.check_deepspeed(settings, adapter)
    choose_precision(settings, adapter)


def _is_callback(value: object) -> bool:
    kind = value if isinstance(value, type) else type(value)
    return issubclass(kind, TrainerCallback)


def training_arguments(
    settings: RunConfig,
    precision: str,
    steps: int,
    eval_steps: int,
    metric: Metric,
    output_dir: Path,
) -> TrainingArguments:
    """Describe a run as `Trainer`, its callbacks and the trackers expect.

    Logging and saving are off here, because `TrainingCycle` decides when they happen.
    """
    on_cpu = uses_cpu(settings)
    args = _OneDeviceArguments(
        output_dir=str(output_dir),
        max_steps=steps,
        gradient_accumulation_steps=settings.gradient_accumulation_steps,
        learning_rate=settings.learning_rate or 0.0,
        weight_decay=settings.weight_decay,
        warmup_steps=settings.warmup_steps
        if settings.warmup_steps < 1
        else int(settings.warmup_steps),
        adam_beta1=settings.adam_beta1,
        adam_beta2=settings.adam_beta2,
        adam_epsilon=settings.adam_epsilon,
        max_grad_norm=settings.max_grad_norm,
        seed=settings.seed,
        use_cpu=on_cpu,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        train_sampling_strategy="sequential",
        logging_strategy="no",
        logging_nan_inf_filter=False,
        save_strategy="no",
        eval_strategy="steps",
        eval_steps=eval_steps,
        metric_for_best_model=metric.name,
        greater_is_better=metric.higher_is_better,
        remove_unused_columns=False,
        dataloader_pin_memory=not on_cpu,
        accelerator_config={"non_blocking": not on_cpu},
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=[],
        project=settings.project,
        run_name=settings.run_name or Path(settings.output_dir).expanduser().resolve().name,
    )
    args.mixed_precision = precision  # or the launcher's would overrule "no"
    parts = args.world_size * args.gradient_accumulation_steps
    args.per_device_train_batch_size = settings.batch_size // parts
    if args.deepspeed_plugin:
        zero.configure_deepspeed(args.deepspeed_plugin, settings, precision)
    return args


class _OneDeviceArguments(TrainingArguments):
    """A process trains on one GPU. Otherwise `DataParallel` would cut every input by its rows."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)


def run_once(
    settings: RunConfig,
    identity: Json,
    names: dict[str, str],
    callbacks: Callbacks,
    train: Callable[[RunFolder, Json], None],
) -> RunResult:
    """Train the run in its locked folder, unless it is finished there, and return its results.

    Args:
        settings: The run's settings.
        identity: What the folder's run must be.
        names: The public names of those settings that may be paths.
        callbacks: The user's callbacks. They are no part of the identity, so a run may resume with
            others. But a finished run is not passed off as one that new callbacks took part in.
        train: Trains and finishes the run. It also gets the entries to add to its results.
    """
    used = [
        {"name": getattr(one, "__name__", type(one).__name__), "sha256": code_digest(one)}
        for one in callbacks
    ]
    with _locked_run_folder(settings, identity, names) as folder:
        if run_on_main_process(lambda: folder.is_finished):
            _require_same_callbacks(folder, used)
            print_notes(folder.result().results.get("caveats", []))
        else:
            print_notes(_notes_on_objects(settings))
            train(folder, {"callbacks": used} if used else {})
        result = folder.result()
        print_notes(result.results.get("warnings", []))
        return result


def _require_same_callbacks(folder: RunFolder, given: list[Json]) -> None:
    stored = folder.result().results.get("callbacks", [])
    names = ", ".join(callback["name"] for callback in stored)
    had = f"other callbacks ({names})" if stored else "no callbacks"
    require(
        not given or given == stored,
        f"The run in {folder.path} finished with {had}, so these would never be called. Use "
        "another output_dir, or leave callbacks out to read it.",
    )
    if stored and not given:
        print_notes([f"This run is finished, and was trained with the callbacks {names}."])


def _notes_on_objects(settings: RunConfig) -> list[str]:
    if not settings.object_settings:
        return []
    return [
        f"The run's folder does not hold the Python objects given as "
        f"{' and '.join(settings.object_settings)}. To resume the run, pass objects with the same "
        "content again. No command line can do that."
    ]


@contextmanager
def _locked_run_folder(
    settings: RunConfig, identity: Json, names: dict[str, str]
) -> Iterator[RunFolder]:
    """Connect this launch's processes and lock the run's folder. Push it afterwards, if asked.

    `names` are the public names of the settings that may be paths. Those that are get recorded in
    full, so that they work from any folder.
    """
    # Like `TrainingArguments`, start afresh: the last run may have had another device or precision.
    AcceleratorState._reset_state(reset_partial_state=process_count() == 1)
    if process_count() > 1 and not is_distributed():
        for name in filter(importlib.util.find_spec, _HOLDING_THE_GROUP):
            importlib.import_module(name)
        atexit.register(_disconnect)
    PartialState(cpu=uses_cpu(settings))
    recorded = settings.model_dump()
    for key, name in names.items():
        if name.startswith("./") and (key != "source" or len(split_mixture(recorded[key])) == 1):
            recorded[key] = str(Path(recorded[key]).expanduser().resolve())
    recorded["include"] = [
        str(Path(file).expanduser().resolve()) for file in settings.included_files
    ]
    folder = RunFolder(settings.output_dir)
    try:
        run_on_main_process(lambda: folder.lock(identity, recorded))
        if settings.push_to_hub:  # find out before training whether the push will be allowed
            run_on_main_process(
                lambda: (
                    Repo(
                        kind="model", longest_wait=_MAX_RETRY_SECONDS, **_hub_arguments(settings)
                    ).url
                )
            )
        with quiet_transformers(warnings=True), torch.enable_grad():
            yield folder
        if settings.push_to_hub and PartialState().is_main_process:  # no other waits for it
            print_notes([f"Published at {_push(folder.path, settings)}"])
    finally:
        folder.unlock()


def _disconnect() -> None:
    """End torch's communication threads, which happens once nothing holds their process group.

    They need the GIL to free the tensors of the last collective. One that asks for it while Python
    shuts down aborts the process, so a finished job would count as failed.
    """
    if not is_distributed():
        return
    AcceleratorState._reset_state(reset_partial_state=True)
    communication = importlib.import_module("deepspeed.comm") if uses_deepspeed() else None
    group = torch.distributed.group.WORLD
    (communication or torch.distributed).destroy_process_group()
    gc.collect()  # DDP and DeepSpeed's engine hold it in cycles
    del group  # last, since DDP would keep the GIL while it waits for the threads, and so hang


def finalize_run(folder: RunFolder, outcome: Json, history: list[Json]) -> None:
    results = folder.build_results(outcome)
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
