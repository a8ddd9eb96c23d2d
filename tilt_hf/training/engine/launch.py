"""This module starts and finishes a run, in one process or in several."""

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
# torch and accelerate import these modules late, and each would then keep a reference to the
# process group in a default argument.
_HOLDING_THE_GROUP = ("torch.distributed.nn", "torch.distributed.optim", "deepspeed")
# Other processes wait while a Hub request is retried, and NCCL gives up after ten minutes.
_MAX_RETRY_SECONDS = 30

logger = logging.getLogger(__name__)
Callbacks = Sequence[TrainerCallback | type[TrainerCallback]]


def print_notes(notes: list[str]) -> None:
    """Print notes or warnings for the user, from the main process only."""
    if PartialState().is_main_process:
        for note in notes:
            logger.warning(note)


def check_launch(settings: RunConfig, callbacks: Callbacks = ()) -> None:
    """Raise an error if the settings, callbacks or launcher cannot work. It reads no data."""
    require(
        isinstance(callbacks, list | tuple) and all(map(_is_callback, callbacks)),
        "callbacks must be a list of transformers.TrainerCallback objects or classes, but it "
        f"is {callbacks!r}.",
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
            f"tilt_hf does not run under {name}. Launch it with one of the accelerate configs "
            "in training_scripts/accelerate/, which use DDP or DeepSpeed.",
        )
    processes = process_count()
    local_processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    require(
        processes == 1 or uses_cpu(settings) or torch.cuda.device_count() >= local_processes,
        f"The launcher started {local_processes} processes on a machine with "
        f"{torch.cuda.device_count()} GPUs, but each process needs its own GPU. Lower "
        "--num_processes.",
    )
    require(
        settings.batch_size % (processes * settings.gradient_accumulation_steps) == 0,
        f"batch_size {settings.batch_size} is the total over all processes and accumulation "
        f"steps, so it must be a multiple of the number of processes ({processes}) times "
        f"gradient_accumulation_steps ({settings.gradient_accumulation_steps}).",
    )


def check_engine(settings: RunConfig, adapter: ModelAdapter) -> None:
    """Raise an error if DeepSpeed, the precision or compilation cannot work with this model."""
    if uses_deepspeed():
        zero.check_deepspeed(settings, adapter)
    choose_precision(settings, adapter)


def _is_callback(value: object) -> bool:
    value_class = value if isinstance(value, type) else type(value)
    return issubclass(value_class, TrainerCallback)


def training_arguments(
    settings: RunConfig,
    precision: str,
    steps: int,
    eval_steps: int,
    metric: Metric,
    output_dir: Path,
) -> TrainingArguments:
    """Return the `TrainingArguments` that describe a run to `Trainer`, callbacks and trackers.

    They turn logging and saving off, because `TrainingCycle` decides when those happen.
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
    args.mixed_precision = precision  # Without this, the launcher's precision would override "no".
    parts = args.world_size * args.gradient_accumulation_steps
    args.per_device_train_batch_size = settings.batch_size // parts
    if args.deepspeed_plugin:
        zero.configure_deepspeed(args.deepspeed_plugin, settings, precision)
    return args


class _OneDeviceArguments(TrainingArguments):
    """These training arguments limit each process to one GPU.

    Otherwise `Trainer` would use `DataParallel`, which splits every input along its first
    dimension.
    """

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
    """Lock a run's folder, train the run unless it has already finished, and return its results.

    Args:
        settings: The run's settings.
        identity: The settings and input digests that an existing run in the folder must match.
        names: For each setting that may be a path, the name that is shown for it in the results.
        callbacks: The user's callbacks. An unfinished run may resume with different ones. Different
            callbacks for a finished run are an error, because they would never be called.
        train: A function that trains and saves the run. It receives the folder and extra entries
            for the results.
    """
    callback_records = [
        {
            "name": getattr(callback, "__name__", type(callback).__name__),
            "sha256": code_digest(callback),
        }
        for callback in callbacks
    ]
    with _locked_run_folder(settings, identity, names) as folder:
        if run_on_main_process(lambda: folder.is_finished):
            _require_same_callbacks(folder, callback_records)
            print_notes(folder.result().results.get("caveats", []))
        else:
            print_notes(_notes_on_objects(settings))
            train(folder, {"callbacks": callback_records} if callback_records else {})
        result = folder.result()
        print_notes(result.results.get("warnings", []))
        return result


def _require_same_callbacks(folder: RunFolder, given: list[Json]) -> None:
    """Raise an error if callbacks are given that differ from those that a finished run used."""
    stored = folder.result().results.get("callbacks", [])
    names = ", ".join(callback["name"] for callback in stored)
    description = f"other callbacks ({names})" if stored else "no callbacks"
    require(
        not given or given == stored,
        f"The run in {folder.path} has already finished with {description}, so the callbacks "
        "that you passed would never be called. Use another output_dir to train with them, or "
        "omit callbacks to read the finished run.",
    )
    if stored and not given:
        print_notes([f"This run has already finished. It was trained with the callbacks {names}."])


def _notes_on_objects(settings: RunConfig) -> list[str]:
    """Return a note on how to resume the run, if any of its settings is a Python object."""
    if not settings.object_settings:
        return []
    return [
        f"The Python objects passed as {' and '.join(settings.object_settings)} are not saved "
        "in the run's folder. To resume this run, call the function again from Python with "
        "objects of the same content. It cannot be resumed from the command line."
    ]


@contextmanager
def _locked_run_folder(
    settings: RunConfig, identity: Json, names: dict[str, str]
) -> Iterator[RunFolder]:
    """Connect the processes, lock the run's folder, and afterwards push it to the Hub if asked.

    `names` has the displayed name of each setting that may be a path. Settings that are local paths
    are recorded as absolute paths, so that they work from any working directory.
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
        if settings.push_to_hub:  # Find out before training whether the push will be allowed.
            run_on_main_process(
                lambda: (
                    Repo(
                        kind="model", longest_wait=_MAX_RETRY_SECONDS, **_hub_arguments(settings)
                    ).url
                )
            )
        with quiet_transformers(warnings=True), torch.enable_grad():
            yield folder
        # The other processes do not wait for the push.
        if settings.push_to_hub and PartialState().is_main_process:
            print_notes([f"Published at {_push(folder.path, settings)}"])
    finally:
        folder.unlock()


def _disconnect() -> None:
    """Destroy the process group, so that torch's communication threads end before Python does.

    The threads end once nothing refers to the group. They need the GIL to free the tensors of the
    last collective operation. A thread that asks for the GIL while Python shuts down aborts the
    process, so a finished job would count as failed.
    """
    if not is_distributed():
        return
    AcceleratorState._reset_state(reset_partial_state=True)
    communication = importlib.import_module("deepspeed.comm") if uses_deepspeed() else None
    group = torch.distributed.group.WORLD
    (communication or torch.distributed).destroy_process_group()
    # DDP and DeepSpeed's engine refer to the group through reference cycles.
    gc.collect()
    # This reference must be the last to go. If DDP's were, it would hold the GIL while it waits for
    # the threads, and would hang.
    del group


def finalize_run(folder: RunFolder, outcome: Json, history: list[Json]) -> None:
    """Write a run's model card, history and results, which marks the run as finished."""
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
            f"{error} Training has finished, and the complete run is saved in {folder}. Run "
            "the same command again to retry the push without training again."
        ) from error
