"""A `Trainer` for any target, whose batches and dropout are pure functions of the step."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, Trainer, TrainerControl, TrainingArguments

from tilt_hf.seeding import epoch_order, shuffled, stream_key
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.tasks.task import Task
from tilt_hf.tokens import Ints
from tilt_hf.training.hardware import uses_cpu
from tilt_hf.training.optimization import Schedule, build_optimizer

_WINDOW = 32  # batches that are ordered at once, and that trade examples to match lengths


def steps_per_epoch(task: Task, settings: TransferSettings) -> int:
    return math.ceil(len(task.lengths["train"]) / settings.batch_size)


def total_steps(task: Task, settings: TransferSettings) -> int:
    epochs = settings.num_train_epochs or 0
    return settings.max_steps or math.ceil(epochs * steps_per_epoch(task, settings))


class TrainingOrder(torch.utils.data.Dataset[int]):
    """Item i is the row of the i-th example that the run trains on, over all its epochs.

    Read in sequence, it gives each update the same examples under any number of processes.
    """

    def __init__(self, task: Task, settings: TransferSettings, steps: int) -> None:
        self.lengths, self.grouped = task.lengths["train"], task.groups_by_length
        self.seed, self.batch_size, self.steps = settings.seed, settings.batch_size, steps
        # A window within one epoch holds few copies of an example for sorting to bring together.
        self.batches = max(1, min(_WINDOW, len(self.lengths) // self.batch_size))
        self._window = lru_cache(maxsize=1)(self._build_window)

    def __len__(self) -> int:
        return self.steps * self.batch_size

    def __getitem__(self, index: int) -> int:
        window, offset = divmod(index, self.batches * self.batch_size)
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
    """Its callbacks decide when to evaluate and save. The task does the scoring."""

    control: TrainerControl

    def __init__(
        self,
        model: Any,
        task: Task,
        settings: TransferSettings,
        precision: str,
        report_to: list[str],
    ) -> None:
        steps = total_steps(task, settings)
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
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=False,
            disable_tqdm=True,
            report_to=report_to,
            bf16=precision == "bf16",
            fp16=precision == "fp16",
        )
        args.mixed_precision = precision  # or the launcher's would overrule "no"
        parts = args.world_size * args.gradient_accumulation_steps
        args.per_device_train_batch_size = settings.batch_size // parts
        self.task, self.schedule = task, Schedule.of(settings, steps)
        optimizer = build_optimizer(model.to(args.device), settings)
        super().__init__(
            model,
            args,
            data_collator=self._collate,
            train_dataset=TrainingOrder(task, settings, steps),
            compute_loss_func=task.loss_of,
            processing_class=task.tokenizer,
            optimizers=(
                optimizer,
                torch.optim.lr_scheduler.LambdaLR(optimizer, self.schedule.__call__),
            ),
        )
        self.remove_callback(PrinterCallback)

    def _collate(self, rows: Sequence[Any]) -> dict[str, torch.Tensor]:
        return self.task.collate("train", np.asarray(rows))

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Score the validation split in full precision, without gathering any logits."""
        scores = self.task.score(self.model, "validation")[0]
        metrics = {name: value for name, value in scores.items() if isinstance(value, float)}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics
