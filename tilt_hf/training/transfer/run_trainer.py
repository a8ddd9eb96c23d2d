"""This module has the `Trainer` that `transfer` uses, which can resume a run exactly.

Its batches and its dropout masks depend only on the seed and the step.
"""

import json
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch.optim.lr_scheduler import LambdaLR
from transformers import (
    PreTrainedModel,
    PrinterCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from tilt_hf.adapters import Capabilities, ModelInputs
from tilt_hf.adapters.shapes import BatchSize
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.batches import Batch
from tilt_hf.models.packing import PaddedShape
from tilt_hf.runs import Checkpoints, checkpoint_step
from tilt_hf.seeding import epoch_order, permuted_indices, stream_key
from tilt_hf.storage import Json
from tilt_hf.tasks.task import Scored, Task
from tilt_hf.tokens import Ints
from tilt_hf.training.bodies.loading import model_to_resume
from tilt_hf.training.bodies.weights import parameter_counts, saved_buffers
from tilt_hf.training.engine.cycle import (
    ProgressReporter,
    TrainingCycle,
    build_distributed_model,
    callback_states,
    restore_callbacks,
    step_kernels,
    to_trainer_metrics,
)
from tilt_hf.training.engine.distributed import run_on_main_process
from tilt_hf.training.engine.hardware import should_prefetch
from tilt_hf.training.engine.kernels import fast_kernels, set_gradient_checkpointing
from tilt_hf.training.engine.launch import Callbacks, training_arguments
from tilt_hf.training.engine.optimization import LearningRateSchedule
from tilt_hf.training.engine.prefetch import prefetched
from tilt_hf.training.transfer.trainer import TransferTrainer

_BATCHES_PER_WINDOW = 32  # Grouping by length sorts the examples within this many batches.
_SAMPLED_WINDOWS = 16  # The padded shapes are chosen from this many windows.


def steps_per_epoch(task: Task, settings: TransferConfig) -> int:
    return math.ceil(len(task.lengths["train"]) / settings.batch_size)


def total_steps(task: Task, settings: TransferConfig) -> int:
    epochs = settings.num_train_epochs or 0
    return settings.max_steps or math.ceil(epochs * steps_per_epoch(task, settings))


class TrainingOrder(torch.utils.data.Dataset[int]):
    """This dataset lists the row indices of the training data in the order in which they train.

    It covers all epochs. When it is read in sequence, each step gets the same examples under any
    number of processes. For a resumed run, it skips the first `done` steps.
    """

    def __init__(self, task: Task, settings: TransferConfig, steps: int, done: int = 0) -> None:
        self.skipped = done * settings.batch_size
        self.lengths = task.lengths["train"]
        self.grouped = task.groups_by_length
        self.seed = settings.seed
        self.batch_size = settings.batch_size
        self.steps = steps
        # A window longer than an epoch would sort the copies of an example into one batch.
        self.batches = max(1, min(_BATCHES_PER_WINDOW, len(self.lengths) // self.batch_size))
        self._window = lru_cache(maxsize=1)(self._build_window)

    def __len__(self) -> int:
        return self.steps * self.batch_size - self.skipped

    def __getitem__(self, index: int) -> int:
        window, offset = divmod(self.skipped + index, self.batches * self.batch_size)
        return int(self._window(window)[offset])

    def _build_window(self, window: int) -> Ints:
        """Return the row indices of one window, which is a group of consecutive batches.

        If the task groups by length, each batch gets examples of similar length, and the batches
        are shuffled within the window.
        """
        size = self.batches * self.batch_size
        rows = epoch_order(self.seed, len(self.lengths), window * size, (window + 1) * size)
        if not self.grouped:
            return rows
        batches = rows[np.argsort(self.lengths[rows], kind="stable")].reshape(self.batches, -1)
        key = stream_key(self.seed, "batch order", window)
        return batches[permuted_indices(np.arange(self.batches), self.batches, key)].ravel()


def batch_sizes(task: Task, settings: TransferConfig, steps: int, size: int) -> Iterator[BatchSize]:
    """Yield the sizes of a run's first batches, and of one batch with the longest example.

    Each batch has `size` examples. The caller uses this sample to choose a few fixed shapes to
    which all batches are padded.
    """
    order = TrainingOrder(task, settings, steps)
    lengths = task.lengths["train"] + task.added_tokens
    rows = [
        order[index]
        for index in range(min(steps, _SAMPLED_WINDOWS * _BATCHES_PER_WINDOW) * settings.batch_size)
    ]
    for batch in lengths[[*rows, int(lengths.argmax()), *rows[: size - 1]]].reshape(-1, size):
        yield BatchSize(batch, int(batch.sum()) - size if task.is_lm else 0)


@dataclass(frozen=True)
class Trial:
    """This record holds a model that has been trained at one learning rate.

    Attributes:
        model: The model, with the weights that had the best validation score.
        summary: A dict with the keys `learning_rate`, `score`, `compute` and `history`.
        validation: The validation scores and predictions of those weights, if they were also the
            last weights. Otherwise it is None.
    """

    model: PreTrainedModel
    summary: Json
    validation: Scored | None = None


class RunTrainer(TransferTrainer):
    """This trainer trains or resumes a transfer in a folder, and keeps its best weights.

    The best weights are those with the best validation score, which the task computes.
    `DistributedModel` saves and restores the checkpoints, because those of `Trainer` only work with
    the number of processes and the backend that wrote them.
    """

    control: TrainerControl

    def __init__(
        self,
        model: PreTrainedModel,
        task: Task,
        settings: TransferConfig,
        *,
        capabilities: Capabilities,
        precision: str,
        learning_rate: float,
        folder: Path,
        title: str,
        callbacks: Callbacks = (),
    ) -> None:
        checkpoints = Checkpoints(folder)
        checkpoint = run_on_main_process(checkpoints.resume_point)
        model = model_to_resume(model, checkpoint)
        self.task = task
        self.settings = settings
        self.capabilities = capabilities
        self.done = checkpoint_step(checkpoint) if checkpoint else 0
        steps = total_steps(task, settings)
        eval_steps = settings.eval_steps or steps_per_epoch(task, settings)
        metric = settings.selection_metric
        args = training_arguments(settings, precision, steps, eval_steps, metric, folder)
        args.learning_rate = learning_rate
        args.run_name += f"-{learning_rate:g}" if settings.learning_rates else ""
        had_cache_setting = hasattr(model.config, "use_cache")
        args.use_cache = getattr(model.config, "use_cache", False)
        super().__init__(
            model,
            args,
            data_collator=lambda rows: task.collate("train", np.asarray(rows)),
            train_dataset=TrainingOrder(task, settings, args.max_steps, self.done),
            eval_dataset=range(len(task.lengths[task.selection_split])),
            processing_class=task.tokenizer,
            callbacks=[_BeforeUserCallbacks(self), *callbacks, _AfterUserCallbacks(self)],
            task=settings.task_spec.name,
            freeze_encoder=settings.freeze_encoder,
            trainable=settings.trainable_parts,
        )
        self.remove_callback(PrinterCallback)
        # `Trainer` has added `use_cache` to the config, and it must not be saved.
        if not had_cache_setting:
            vars(model.config).pop("use_cache", None)

        if settings.gradient_checkpointing:
            set_gradient_checkpointing(model, True)
        self.schedule = LearningRateSchedule.from_settings(settings, args.max_steps)
        self.distributed = build_distributed_model(
            model, settings, args.device, checkpoint, learning_rate
        )
        sample = batch_sizes(task, settings, args.max_steps, args.per_device_train_batch_size)
        self.shapes = self.adapter.shapes(sample, task.longest, args.device, settings.torch_compile)
        self.progress = ProgressReporter(title, args.max_steps, self.done, quiet=settings.quiet)
        self.best = _BestValidation(self, checkpoint)
        self.cycle = TrainingCycle(
            self.distributed,
            checkpoints,
            task.tokenizer,
            self.progress,
            args.eval_steps,
            self.best.state,
        )
        self.last_validation: Scored | None = None
        self._losses: list[torch.Tensor] = []  # These are the losses since the last log entry.
        # A user's collator may draw random numbers, which must come from the step's seed.
        self._prefetches = should_prefetch(args.device) and not settings.user_code
        self._prefetched = prefetched(self._prepare, self._rows_of_this_process())

    def run(self) -> Trial:
        """Train until the run ends, and return the model with its best validation weights."""
        with self.progress, closing(self._prefetched):
            self.train()
        model = self.best.model()
        state = self.best.state
        self.distributed.end()
        if self.settings.gradient_checkpointing:
            set_gradient_checkpointing(model, False)
        compute = {
            "steps": self.state.global_step,
            "best_step": state["step"],
            "tokens": state["tokens"],
            **parameter_counts(model),
            "trainable_parameters": model.num_parameters(only_trainable=True),
            "frozen_tensors_verified": len(self.freezer.verified) if self.freezer else 0,
            "seconds": round(state["seconds"], 3),
        }
        summary = {
            "learning_rate": self.args.learning_rate,
            "score": state["best"],
            "compute": compute,
        }
        summary["history"] = _to_history(self.state.log_history, self.task.selection_split)
        ends_at_best = compute["best_step"] == compute["steps"]
        return Trial(model, summary, self.last_validation if ends_at_best else None)

    def _supports_fast_loss(self, data_collator: object) -> bool:
        return True

    def _build_tokenize_function(self, *arguments: object) -> Callable[[Any], Any]:
        return lambda rows: rows

    def _can_compute_loss(self, *arguments: object) -> bool:
        return True

    def _capabilities(self, model: PreTrainedModel) -> Capabilities:
        return self.capabilities

    def _padded_shape(self, batch: Batch) -> PaddedShape | None:
        return self.shapes.of(BatchSize.of(batch, self.task.is_lm)) if self.shapes else None

    def _kernels(self) -> AbstractContextManager[object]:
        return step_kernels(self.model, self.settings, bool(self.shapes))

    def _rows_of_this_process(self) -> Iterator[list[int]]:
        """Yield the row indices of this process's batches, in the order that the loader uses."""
        order = self.train_dataset
        size = self.args.per_device_train_batch_size
        for start in range(self.args.process_index * size, len(order), self.args.world_size * size):
            yield [order[index] for index in range(start, start + size)]

    def _prepare(self, rows: list[int]) -> tuple[list[int], ModelInputs]:
        return rows, super()._training_inputs(self.data_collator, rows)

    def _training_inputs(
        self, collate: Callable[[list[Any]], Batch], rows: list[Any]
    ) -> ModelInputs:
        if not self._prefetches:
            return super()._training_inputs(collate, rows)
        prepared_rows, inputs = next(self._prefetched)
        assert prepared_rows == rows
        return inputs

    def floating_point_ops(self, inputs: ModelInputs) -> int:
        """Return 0, so that `Trainer` does not count the parameters again at every step."""
        return 0

    def create_optimizer(self, *args: object, **kwargs: Any) -> torch.optim.Optimizer:
        self.optimizer = self.distributed.optimizer
        return self.optimizer

    def create_scheduler(self, *args: object, **kwargs: Any) -> LambdaLR:
        self.lr_scheduler = LambdaLR(
            self.distributed.optimizer, lambda step: self.schedule(self.done + step)
        )
        return self.lr_scheduler

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._losses.append(super().training_step(*args, **kwargs))
        return self._losses[-1]

    def log(self, logs: dict[str, float], *args: object, **kwargs: Any) -> None:
        """Log an entry with the mean loss since the last one, after checking that it is finite."""
        # `Trainer`'s final summary covers only the steps since the run was last resumed.
        if "train_runtime" in logs:
            return
        # `Trainer` would divide the loss by a count that includes the steps before resuming.
        if "loss" in logs:
            mean = torch.stack(self._losses).mean() * self.args.gradient_accumulation_steps
            logs["loss"] = self.accelerator.reduce(mean, "mean").item()
            logs["tokens_per_second"] = self.progress.tokens_per_second
            self._losses = []
            step = self.state.global_step
            self.cycle.require_finite(step, logs["loss"], grad_norm=logs.get("grad_norm", 0))
            self.progress.report(step, logs["loss"])
        super().log(logs, *args, **kwargs)

    def evaluate(self, *args: object, **kwargs: Any) -> dict[str, float]:
        """Score the validation split in full precision, without gathering any logits."""
        split = self.task.selection_split
        with fast_kernels(self.model):
            self.last_validation = self.task.score(self.distributed.gather(), split)
        metrics = to_trainer_metrics(self.last_validation[0], split)
        self.cycle.require_finite(self.state.global_step, *metrics.values())
        self.log(dict(metrics))
        self.state.log_history[-1]["tokens"] = self.best.state["tokens"]
        self.best.update(metrics, self.control)
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics


class _BestValidation:
    """This class keeps the weights with the best validation score, and stops the run early.

    The run stops after `patience` validations without an improvement.
    """

    def __init__(self, trainer: RunTrainer, checkpoint: Path | None) -> None:
        self.trainer = trainer
        self.weights: dict[str, torch.Tensor] = {}
        self.state: Json = {"best": None, "step": 0, "stale": 0, "tokens": 0, "seconds": 0}
        if checkpoint:
            self.state = json.loads((checkpoint / "supervisor_state.json").read_bytes())
            saved = load_file(checkpoint / "best.safetensors")
            self.weights = {name: tensor.clone() for name, tensor in saved.items()}

    def update(self, metrics: dict[str, float], control: TrainerControl) -> None:
        """Record a validation, keep the weights if it is the best, and apply early stopping."""
        trainer = self.trainer
        state = self.state
        step = trainer.state.global_step
        metric = trainer.settings.selection_metric
        value = metrics[f"eval_{metric.name}"]
        is_best = state["best"] is None or metric.sign * (value - state["best"]) > 0
        if is_best:
            state.update(best=value, step=step, stale=0)
            model = trainer.distributed.gather()
            trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
            self.weights = {
                name: tensor.detach().to("cpu", copy=True)
                for name, tensor in (trained | saved_buffers(model)).items()
            }
        elif step > max(trainer.schedule.warmup, trainer.task.grace_steps):
            state["stale"] += 1
        split = trainer.task.selection_split
        scores = ", ".join(
            f"{split} {name.removeprefix('eval_').replace('_', ' ')} {score:.4g}"
            for name, score in metrics.items()
            if not name.endswith(("_rate", "_no_punct", "_low", "_high"))
        )
        trainer.progress.say(f"step {step:,}: {scores}{' (best so far)' if is_best else ''}")
        if 0 < trainer.settings.patience <= state["stale"]:
            trainer.progress.say(
                "Stopping early, because the validation score has not improved since step "
                f"{state['step']:,}."
            )
            control.should_training_stop = True

    def model(self) -> PreTrainedModel:
        """Load the best weights into the model, and return it."""
        model = self.trainer.distributed.gather()
        with torch.no_grad():
            for name, value in self.weights.items():
                model.get_parameter_or_buffer(name).copy_(value)
        return model


class _BeforeUserCallbacks(TrainerCallback):
    """This callback runs before the user's, to restore and save checkpoints and count epochs."""

    def __init__(self, trainer: RunTrainer) -> None:
        self.trainer = trainer

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        trainer = self.trainer
        state.global_step = trainer.done
        state.best_metric = trainer.best.state["best"]
        if checkpoint := trainer.distributed.checkpoint:
            saved = json.loads((checkpoint / "trainer_state.json").read_bytes())
            state.log_history = _replace_prefix(saved["log_history"], "validation_", "eval_")
            restore_callbacks(trainer.callback_handler.callbacks, saved.get("callbacks", []))
        trainer.distributed.begin(trainer.accelerator, trainer.model_wrapped)
        self.order = TrainingOrder(trainer.task, trainer.settings, args.max_steps)
        self.epoch_steps = steps_per_epoch(trainer.task, trainer.settings)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Save a checkpoint of the previous step, if one is due.

        This waits until the next step begins, so that the previous step's loss has been checked and
        any validation has run.
        """
        trainer = self.trainer
        done = state.global_step
        handler = trainer.callback_handler
        # `Trainer` sees the whole run as one epoch, so the real epochs are announced here.
        if done > trainer.done and done % self.epoch_steps == 0:
            handler.on_epoch_end(args, state, control)
            handler.on_epoch_begin(args, state, control)
        if trainer.cycle.due.save:
            saved = {"log_history": _to_history(state.log_history, "validation")}
            saved["callbacks"] = callback_states(handler.callbacks)
            trainer.cycle.checkpoint(
                done,
                best=trainer.best.weights,
                supervisor_state=trainer.best.state,
                trainer_state=saved,
            )
            handler.on_save(args, state, control)
        trainer.cycle.begin_step(done, args.process_index)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        task = self.trainer.task
        size = self.trainer.settings.batch_size
        step = state.global_step
        rows = [self.order[index] for index in range((step - 1) * size, step * size)]
        tokens = int(task.lengths["train"][rows].sum()) + task.added_tokens * size
        state.epoch = step / self.epoch_steps
        due = self.trainer.cycle.end_step(step, tokens)
        control.should_log = due.log
        control.should_evaluate = due.validate


class _AfterUserCallbacks(TrainerCallback):
    """This callback runs after the user's, and applies their requests to log, validate or save."""

    def __init__(self, trainer: RunTrainer) -> None:
        self.trainer = trainer

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        due = self.trainer.cycle.take_requests(state.global_step, control)
        control.should_log = due.log
        control.should_evaluate = due.validate

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        due = self.trainer.cycle.take_requests(state.global_step, control)
        if "loss" in kwargs["logs"]:  # `Trainer` validates after it has logged the training loss.
            control.should_evaluate = due.validate

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.trainer.cycle.take_requests(state.global_step, control)

    on_epoch_end = on_evaluate


def _to_history(log: list[Json], split: str) -> list[Json]:
    """Convert `Trainer`'s log to the format of `history.json`, keeping only finite numbers."""
    numbers = [
        {
            name: value
            for name, value in entry.items()
            if name != "epoch" and isinstance(value, int | float) and math.isfinite(value)
        }
        for entry in log
    ]
    return _replace_prefix(numbers, "eval_", f"{split}_")


def _replace_prefix(log: list[Json], old: str, new: str) -> list[Json]:
    """Return the log with the prefix `old` replaced by `new` in each key that has it."""
    return [
        {
            new + name.removeprefix(old) if name.startswith(old) else name: value
            for name, value in entry.items()
        }
        for entry in log
    ]
