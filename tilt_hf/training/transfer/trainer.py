"""A `Trainer` for any target, whose batches and dropout are pure functions of the step."""

import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import PrinterCallback, Trainer, TrainerControl, TrainingArguments

from tilt_hf.models.language_models import TiltLanguageModel
from tilt_hf.runs.checkpoints import step_of
from tilt_hf.seeding import epoch_order, shuffled, stream_key
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.tasks.task import Task
from tilt_hf.tokens import Ints
from tilt_hf.training.engine import zero
from tilt_hf.training.engine.hardware import uses_cpu
from tilt_hf.training.engine.optimization import Schedule

_WINDOW = 32  # batches that are ordered at once, and that trade examples to match lengths


def steps_per_epoch(task: Task, settings: TransferSettings) -> int:
    return math.ceil(len(task.lengths["train"]) / settings.batch_size)


def total_steps(task: Task, settings: TransferSettings) -> int:
    epochs = settings.num_train_epochs or 0
    return settings.max_steps or math.ceil(epochs * steps_per_epoch(task, settings))


class TrainingOrder(torch.utils.data.Dataset[int]):
    """Item i is the row of the i-th example that the run trains on, over all its epochs.

    Read in sequence, it gives each update the same examples under any number of processes. It
    starts after the `done` updates of a resumed run.
    """

    def __init__(self, task: Task, settings: TransferSettings, steps: int, done: int = 0) -> None:
        self.skipped = done * settings.batch_size
        self.lengths, self.grouped = task.lengths["train"], task.groups_by_length
        self.seed, self.batch_size, self.steps = settings.seed, settings.batch_size, steps
        # A window within one epoch holds few copies of an example for sorting to bring together.
        self.batches = max(1, min(_WINDOW, len(self.lengths) // self.batch_size))
        self._window = lru_cache(maxsize=1)(self._build_window)

    def __len__(self) -> int:
        return self.steps * self.batch_size - self.skipped

    def __getitem__(self, index: int) -> int:
        window, offset = divmod(self.skipped + index, self.batches * self.batch_size)
        return int(self._window(window)[offset])

    def _build_window(self, window: int) -> Ints:
        size = self.batches * self.batch_size
        rows = epoch_order(self.seed, len(self.lengths), window * size, (window + 1) * size)
        if not self.grouped:
            return rows
        batches = rows[np.argsort(self.lengths[rows], kind="stable")].reshape(self.batches, -1)
        key = stream_key(self.seed, "batch order", window)
        return batches[shuffled(np.arange(self.batches), self.batches, key)].ravel()


class _OneDeviceArguments(TrainingArguments):
    """A process trains on one GPU. Otherwise `DataParallel` would cut every input by its rows."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)


class TransferTrainer(Trainer):
    """Its callbacks decide when to evaluate and save. The task does the scoring.

    `Replica` saves and resumes, since `Trainer`'s own checkpoints are tied to one launch's shards.
    """

    control: TrainerControl

    def __init__(
        self,
        model: Any,
        task: Task,
        settings: TransferSettings,
        precision: str,
        report_to: list[str],
        checkpoint: Path | None,
    ) -> None:
        steps, self.done = total_steps(task, settings), step_of(checkpoint) if checkpoint else 0
        args = _OneDeviceArguments(
            output_dir=settings.output_dir,
            max_steps=steps,
            gradient_accumulation_steps=settings.gradient_accumulation_steps,
            learning_rate=settings.learning_rate,
            max_grad_norm=settings.max_grad_norm,
            seed=settings.seed,
            use_cpu=uses_cpu(settings),
            train_sampling_strategy="sequential",
            logging_steps=settings.logging_steps,
            logging_nan_inf_filter=False,
            save_strategy="no",
            remove_unused_columns=False,
            dataloader_pin_memory=not uses_cpu(settings),
            accelerator_config={"non_blocking": not uses_cpu(settings)},
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
            report_to=report_to,
            bf16=precision == "bf16",
            fp16=precision == "fp16",
        )
        args.mixed_precision = precision  # or the launcher's would overrule "no"
        parts = args.world_size * args.gradient_accumulation_steps
        args.per_device_train_batch_size = settings.batch_size // parts
        if args.deepspeed_plugin:
            zero.configure(args.deepspeed_plugin, settings, precision)
        self.task, self.schedule = task, Schedule.of(settings, steps)
        self.replica = zero.replica_class()(model, settings, args.device, checkpoint)
        self._losses: list[torch.Tensor] = []  # since the last log entry
        super().__init__(
            model,
            args,
            data_collator=self._collate,
            train_dataset=TrainingOrder(task, settings, steps, self.done),
            compute_loss_func=task.loss_of,
            processing_class=task.tokenizer,
        )
        self.remove_callback(PrinterCallback)

    def _collate(self, rows: Sequence[Any]) -> dict[str, Any]:
        batch: dict[str, Any] = self.task.collate("train", np.asarray(rows))
        if isinstance(self.model, TiltLanguageModel):
            batch["targets"] = self.model.targets(batch["attention_mask"], batch["labels"])
        return batch

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        self.optimizer = self.replica.optimizer
        return self.optimizer

    def create_scheduler(self, *args: Any, **kwargs: Any) -> LambdaLR:
        self.lr_scheduler = LambdaLR(self.replica.optimizer, lambda i: self.schedule(self.done + i))
        return self.lr_scheduler

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self._losses.append(super().training_step(*args, **kwargs))
        return self._losses[-1]

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:  # `Trainer` would spread it over the steps before a resumption too
            mean = torch.stack(self._losses).mean() * self.args.gradient_accumulation_steps
            logs["loss"], self._losses = self.accelerator.reduce(mean, "mean").item(), []
        super().log(logs, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Score the validation split in full precision, without gathering any logits."""
        scores = self.task.score(self.replica.whole(), "validation")[0]
        metrics = {name: value for name, value in scores.items() if isinstance(value, float)}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics
