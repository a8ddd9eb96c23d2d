"""A `Trainer` for any target, whose batches and dropout are pure functions of the step."""

import json
import math
from collections.abc import Iterator, Sequence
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
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from tilt_hf.config.transfer import TransferConfig
from tilt_hf.families import Family, Inputs
from tilt_hf.families.shapes import BatchSize
from tilt_hf.runs import Checkpoints, step_of
from tilt_hf.seeding import epoch_order, shuffled, stream_key
from tilt_hf.storage import Json
from tilt_hf.tasks.task import Scored, Task
from tilt_hf.tokens import Ints
from tilt_hf.training.engine import zero
from tilt_hf.training.engine.compiling import training_kernels
from tilt_hf.training.engine.cycle import Progress, TrainingCycle
from tilt_hf.training.engine.hardware import uses_cpu
from tilt_hf.training.engine.kernels import fast_kernels
from tilt_hf.training.engine.optimization import Schedule

_WINDOW = 32  # batches that are ordered at once. Grouping by length sorts within them
_SAMPLED = 16  # windows that the shapes are chosen from


def steps_per_epoch(task: Task, settings: TransferConfig) -> int:
    return math.ceil(len(task.lengths["train"]) / settings.batch_size)


def total_steps(task: Task, settings: TransferConfig) -> int:
    epochs = settings.num_train_epochs or 0
    return settings.max_steps or math.ceil(epochs * steps_per_epoch(task, settings))


class TrainingOrder(torch.utils.data.Dataset[int]):
    """Item i is the row of the i-th example that the run trains on, over all its epochs.

    Read in sequence, it gives each update the same examples under any number of processes. It
    starts after the `done` updates of a resumed run.
    """

    def __init__(self, task: Task, settings: TransferConfig, steps: int, done: int = 0) -> None:
        self.skipped = done * settings.batch_size
        self.lengths, self.grouped = task.lengths["train"], task.groups_by_length
        self.seed, self.batch_size, self.steps = settings.seed, settings.batch_size, steps
        # A window longer than an epoch would sort the copies of an example into one batch.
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


def batch_sizes(task: Task, settings: TransferConfig, steps: int, size: int) -> Iterator[BatchSize]:
    """Of the first batches of `size` examples, and of one that has the longest example."""
    order, lengths = TrainingOrder(task, settings, steps), task.lengths["train"] + task.added_tokens
    rows = [order[index] for index in range(min(steps, _SAMPLED * _WINDOW) * settings.batch_size)]
    for batch in lengths[[*rows, int(lengths.argmax()), *rows[: size - 1]]].reshape(-1, size):
        yield BatchSize(batch, int(batch.sum()) - size if task.is_lm else 0)


class _OneDeviceArguments(TrainingArguments):
    """A process trains on one GPU. Otherwise `DataParallel` would cut every input by its rows."""

    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)


class TransferTrainer(Trainer):
    """Its callbacks decide when to evaluate and save. The task does the scoring.

    `DistributedModel` saves and resumes, since `Trainer`'s checkpoints fit only one launch.
    """

    control: TrainerControl

    def __init__(
        self,
        model: PreTrainedModel,
        family: Family,
        task: Task,
        settings: TransferConfig,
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
            logging_strategy="no",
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
        self.task, self.settings, self.schedule = task, settings, Schedule.of(settings, steps)
        self.distributed = zero.distributed_class()(model, settings, args.device, checkpoint)
        sample = batch_sizes(task, settings, steps, args.per_device_train_batch_size)
        self.shapes = family.shapes(sample, task.longest, args.device, settings.torch_compile)
        self._losses: list[torch.Tensor] = []  # since the last log entry
        self.last_validation: Scored | None = None
        args.use_cache = getattr(model.config, "use_cache", False)  # or the saved config loses it
        super().__init__(
            model,
            args,
            data_collator=self._collate,
            train_dataset=TrainingOrder(task, settings, steps, self.done),
            processing_class=task.tokenizer,
        )
        self.model_accepts_loss_kwargs = True  # so that it counts the targets of each update
        self.remove_callback(PrinterCallback)

    def _collate(self, rows: Sequence[int]) -> Inputs:
        batch = self.task.collate("train", np.asarray(rows))
        shape = self.shapes.of(BatchSize.of(batch, self.task.is_lm)) if self.shapes else None
        return self.task.training_batch(self.model, batch, shape)

    def floating_point_ops(self, inputs: Inputs) -> int:
        """`Trainer` would count the parameters again at every step, for a figure that we drop."""
        return 0

    def compute_loss(
        self, model: PreTrainedModel, inputs: Inputs, *args: object, **kwargs: Any
    ) -> torch.Tensor:
        loss = self.task.loss(self.model, model, inputs, kwargs["num_items_in_batch"])
        return loss * self.args.world_size  # the gradient is averaged over the processes

    def create_optimizer(self, *args: object, **kwargs: Any) -> torch.optim.Optimizer:
        self.optimizer = self.distributed.optimizer
        return self.optimizer

    def create_scheduler(self, *args: object, **kwargs: Any) -> LambdaLR:
        self.lr_scheduler = LambdaLR(
            self.distributed.optimizer, lambda i: self.schedule(self.done + i)
        )
        return self.lr_scheduler

    def training_step(self, *args: object, **kwargs: Any) -> torch.Tensor:
        with training_kernels(self.model, self.settings, self.shapes):
            self._losses.append(super().training_step(*args, **kwargs))
        return self._losses[-1]

    def log(self, logs: dict[str, float], *args: object, **kwargs: Any) -> None:
        if "loss" in logs:  # `Trainer` would spread it over the steps before a resumption too
            mean = torch.stack(self._losses).mean() * self.args.gradient_accumulation_steps
            logs["loss"], self._losses = self.accelerator.reduce(mean, "mean").item(), []
        super().log(logs, *args, **kwargs)

    def evaluate(self, *args: object, **kwargs: Any) -> dict[str, float]:
        """Score the validation split in full precision, without gathering any logits."""
        with fast_kernels(self.model):
            self.last_validation = self.task.score(self.distributed.gather(), "validation")
        scores = self.last_validation[0]
        metrics = {name: value for name, value in scores.items() if isinstance(value, float)}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(
            self.args, self.state, self.control, metrics
        )
        return metrics


class BestValidationCallback(TrainerCallback):
    """Keeps the weights of the best validation, and stops once patience runs out."""

    def __init__(self, trainer: TransferTrainer, checkpoints: Checkpoints, bar: Progress) -> None:
        self.trainer, self.task, self.distributed = trainer, trainer.task, trainer.distributed
        self.settings, self.progress = trainer.settings, bar
        self.order = TrainingOrder(self.task, self.settings, trainer.args.max_steps)
        self.grace = max(trainer.schedule.warmup, self.task.grace_steps)
        self.metric = self.settings.task_spec.selection_metric
        self.best: dict[str, torch.Tensor] = {}
        self.state: Json = dict(best=None, step=0, stale=0, tokens=0, seconds=0)  # noqa: C408
        self._history: list[Json] = []
        if saved := self.distributed.checkpoint:
            self.state = json.loads((saved / "supervisor_state.json").read_bytes())
            self.best = {n: t.clone() for n, t in load_file(saved / "best.safetensors").items()}
            self._history = json.loads((saved / "trainer_state.json").read_bytes())["log_history"]
        eval_steps = self.settings.eval_steps or steps_per_epoch(self.task, self.settings)
        self.cycle = TrainingCycle(
            self.distributed, checkpoints, self.task.tokenizer, bar, eval_steps, self.state
        )

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        state.global_step, state.log_history = self.trainer.done, self._history
        self.distributed.begin(self.trainer.accelerator, self.trainer.model_wrapped)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Save the step before: by now it is checked and validated, and the run goes on."""
        if self.cycle.due.save:
            self.cycle.checkpoint(
                state.global_step,
                best=self.best,
                supervisor_state=self.state,
                trainer_state={"log_history": finite_entries(state.log_history)},
            )
        self.cycle.begin_step(state.global_step, args.process_index)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        step, size = state.global_step, self.settings.batch_size
        rows = [self.order[index] for index in range((step - 1) * size, step * size)]
        tokens = int(self.task.lengths["train"][rows].sum()) + self.task.added_tokens * size
        due = self.cycle.end_step(step, tokens)
        control.should_log, control.should_evaluate = due.log, due.validate

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = dict(kwargs["logs"])
        norm = logs.pop("grad_norm", 0)
        self.cycle.require_finite(state.global_step, *logs.values(), grad_norm=norm)
        if "loss" in logs:
            self.progress.report(state.global_step, logs["loss"])

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        metrics, step = kwargs["metrics"], state.global_step
        state.log_history[-1]["tokens"] = self.state["tokens"]
        value, best = metrics[f"validation_{self.metric.name}"], self.state["best"]
        is_best = best is None or self.metric.sign * (value - best) > 0
        if is_best:
            self.state |= {"best": value, "step": step, "stale": 0}
            self.best = {
                name: parameter.detach().to("cpu", copy=True)
                for name, parameter in self.distributed.gather().named_parameters()
                if parameter.requires_grad
            }
        elif step > self.grace:
            self.state["stale"] += 1
        shown = [n for n in metrics if not n.endswith(("_rate", "_no_punct", "_low", "_high"))]
        scores = ", ".join(f"{name.replace('_', ' ')} {metrics[name]:.4g}" for name in shown)
        self.progress.say(f"step {step:,}: {scores}{' (best so far)' if is_best else ''}")
        if 0 < self.settings.patience <= self.state["stale"]:
            self.progress.say(f"Stopping: no gain since step {self.state['step']:,}.")
            control.should_training_stop = True

    def best_model(self) -> PreTrainedModel:
        model = self.distributed.gather()
        with torch.no_grad():
            for name, value in self.best.items():
                model.get_parameter(name).copy_(value)
        return model


def finite_entries(log: list[Json]) -> list[Json]:
    """The log without `Trainer`'s closing summary and its "epoch", which here is the whole run."""
    return [
        {name: value for name, value in entry.items() if name != "epoch" and math.isfinite(value)}
        for entry in log
        if "train_runtime" not in entry
    ]
