"""This module has the pretraining loop, which is the same for every kind of training data."""

import json
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass

import torch
from accelerate import Accelerator
from transformers import (
    DefaultFlowCallback,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_callback import CallbackHandler

from tilt_hf.adapters import ModelAdapter, ModelInputs
from tilt_hf.adapters.shapes import BatchSize
from tilt_hf.data.batches import Batch
from tilt_hf.models.packing import to_device
from tilt_hf.runs import Checkpoints
from tilt_hf.storage import Json
from tilt_hf.tokens import IGNORE
from tilt_hf.training.engine.cycle import (
    DueActions,
    ProgressReporter,
    TrainingCycle,
    callback_states,
    restore_callbacks,
    step_kernels,
    to_trainer_metrics,
)
from tilt_hf.training.engine.distributed import DistributedModel
from tilt_hf.training.engine.hardware import should_prefetch
from tilt_hf.training.engine.kernels import fast_kernels
from tilt_hf.training.engine.launch import Callbacks
from tilt_hf.training.engine.prefetch import prefetched
from tilt_hf.training.pretrain.schedule import TrainingSchedule

_UPDATES_AHEAD = 2  # This many batches are prepared while one trains.
_SAMPLED_UPDATES = 128  # The padded shapes are chosen from this many batches.


@dataclass(frozen=True)
class Update:
    """This record holds the inputs of one optimizer step, prepared on the CPU.

    Attributes:
        parts: This process's micro-batches, one for each gradient accumulation step.
        targets: The number of predicted tokens in the whole batch, over all processes.
        tokens: The number of input tokens in the whole batch, over all processes.
    """

    parts: list[ModelInputs]
    targets: int
    tokens: int


class PretrainingLoop:
    """This loop pretrains a model with `accelerate`, and sends `Trainer`'s events to callbacks.

    Args:
        accelerator: The accelerator that runs the training.
        checkpoints: The run's checkpoint folders.
        distributed: The model and its optimizer.
        adapter: The `ModelAdapter` that builds this architecture's inputs and computes its loss.
        tokenizer: The tokenizer to save in each checkpoint.
        schedule: The source of each step's batch and learning rate.
        longest: The maximum number of tokens in a row of a batch.
        validate: A function that scores a model, and returns the metrics to log.
        args: The `TrainingArguments` that the callbacks receive.
        callbacks: The callbacks, which may ask the loop to log, validate, save or stop.
        title: The text that is printed when training starts.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        checkpoints: Checkpoints,
        distributed: DistributedModel,
        adapter: ModelAdapter,
        tokenizer: PreTrainedTokenizerBase,
        schedule: TrainingSchedule,
        longest: int,
        validate: Callable[[PreTrainedModel], Json],
        args: TrainingArguments,
        callbacks: Callbacks = (),
        title: str = "Pretraining",
    ) -> None:
        self.settings = schedule.settings
        self.accelerator = accelerator
        self.distributed = distributed
        self.model = distributed.model.train()
        self.adapter = adapter
        self.schedule = schedule
        self.validate = validate
        # A checkpoint needs only this state, the weights and the optimizer, because the batches and
        # the dropout masks are functions of the step.
        self.state: Json = {"step": 0, "tokens": 0, "seconds": 0.0, "history": []}
        if distributed.checkpoint:
            self.state = json.loads((distributed.checkpoint / "loop_state.json").read_bytes())
        # Choose the shapes before resuming, which may add steps to the schedule.
        self.shapes = adapter.shapes(
            self._sample(), longest, accelerator.device, self.settings.torch_compile
        )
        schedule.resume(self.state)
        self.wrapped, self.optimizer = accelerator.prepare(self.model, distributed.optimizer)
        distributed.begin(accelerator, self.wrapped)
        self.progress = ProgressReporter(
            title, schedule.steps, self.state["step"], quiet=self.settings.quiet
        )
        self.cycle = TrainingCycle(
            distributed, checkpoints, tokenizer, self.progress, self.settings.eval_steps, self.state
        )
        # This holds the loss and gradient norm of each step that is not yet logged, on the device.
        self._pending_values: list[torch.Tensor] = []

        self.is_solved = False
        self.args = args
        self.control = TrainerControl()
        self.trainer_state = TrainerState(
            global_step=self.state["step"],
            max_steps=schedule.steps,
            eval_steps=self.settings.eval_steps,
            epoch=0.0,
            best_metric=self.state.get("best_loss"),
            is_local_process_zero=accelerator.is_local_main_process,
            is_world_process_zero=accelerator.is_main_process,
        )
        self.handler = CallbackHandler(
            [DefaultFlowCallback, *callbacks], self.model, tokenizer, self.optimizer, None
        )
        restore_callbacks(self.handler.callbacks, self.state.get("callbacks", []))
        self._event("on_init_end")

    def run(self, save_snapshot: Callable[[Json], None]) -> Json:
        """Train until the run ends, and return the final validation metrics.

        At each step that the setting `keep_steps` lists, `save_snapshot` is called with that step's
        validation metrics.
        """
        self._event("on_train_begin")
        self._event("on_epoch_begin")
        with self.progress, closing(self._updates()) as updates:
            for update in updates:
                self.step(update)
                metrics = self._end_step(update)
                self.is_solved = self._has_solved(metrics)
                if self.control.should_training_stop or self.is_solved:
                    break
                if self.state["step"] in (self.settings.keep_steps or ()):
                    save_snapshot(metrics)
                if self.cycle.due.save:
                    self.state["callbacks"] = callback_states(self.handler.callbacks)
                    self.cycle.checkpoint(self.state["step"], loop_state=self.state)
                    self._event("on_save")
        self._event("on_epoch_end")
        self._event("on_train_end")
        return metrics

    def _has_solved(self, metrics: Json) -> bool:
        """Return whether the validation accuracy has reached the setting `stop_accuracy`.

        Only validations at multiples of `eval_steps` count, so that a callback that asks for an
        extra validation cannot change where the run ends.
        """
        goal = self.settings.stop_accuracy
        is_regular = self.state["step"] % self.settings.eval_steps == 0
        return bool(goal and is_regular and metrics["validation_accuracy"] >= goal)

    def _end_step(self, update: Update) -> Json:
        """Log and validate if that is due after a step, and return any validation metrics."""
        step = self.state["step"] = self.state["step"] + 1
        if step == self.schedule.next_check(step - 1) < self.schedule.steps:
            self.progress.say(self.schedule.evaluate(step, self.distributed.gather()) or "")
            self.progress.steps = self.trainer_state.max_steps = self.schedule.steps
        self.trainer_state.global_step = step
        self.trainer_state.epoch = step / self.schedule.steps
        self.cycle.end_step(step, update.tokens, validate=step in (self.settings.keep_steps or ()))
        if self._event("on_step_end").log:
            self._log_training(step)
        return self._log_validation(step) if self.cycle.due.validate else {}

    def _event(self, name: str, *arguments: object) -> DueActions:
        """Send an event to the callbacks, and return the actions that are then due."""
        handle = getattr(self.handler, name)
        self.control = handle(self.args, self.trainer_state, self.control, *arguments)
        return self.cycle.take_requests(self.state["step"], self.control)

    def _updates(self) -> Generator[Update, None, None]:
        """Yield the inputs of each remaining step, prepared ahead of time where that is faster."""
        device = self.accelerator.device
        while (done := self.state["step"]) < self.schedule.steps:
            steps = range(done, self.schedule.next_check(done))
            if should_prefetch(device):
                yield from prefetched(self.prepare, steps)
            elif device.type == "cpu":
                yield from self._updates_from_a_thread(steps)
            # A thread would compete for the interpreter lock with the launches of GPU kernels.
            else:
                yield from map(self.prepare, steps)

    def _updates_from_a_thread(self, steps: range) -> Iterator[Update]:
        with ThreadPoolExecutor(1) as pool:
            waiting: deque[Future[Update]] = deque()
            for step in steps:
                waiting.append(pool.submit(self.prepare, step))
                if len(waiting) > _UPDATES_AHEAD:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    def _parts(self, batch: Batch) -> list[Batch]:
        """Split a batch into micro-batches, ordered by accumulation step and then by process."""
        count = self.accelerator.num_processes * self.settings.gradient_accumulation_steps
        return [
            {name: tensor[first::count] for name, tensor in batch.items()} for first in range(count)
        ]

    def _sample(self) -> Iterator[BatchSize]:
        """Yield the sizes of a sample of the run's micro-batches.

        They are used to choose a few fixed shapes to which all batches are padded.
        """
        for step in range(
            0, self.schedule.steps, math.ceil(self.schedule.steps / _SAMPLED_UPDATES)
        ):
            yield from map(BatchSize.of, self._parts(self.schedule.batch(step)))

    def prepare(self, step: int) -> Update:
        """Return this process's inputs for a step.

        Every process builds the whole batch, so each knows the total number of targets, by which
        the loss is divided.
        """
        accelerator = self.accelerator
        batch = self.schedule.batch(step)
        parts = [
            self.adapter.lm_inputs(
                self.model, part, self.shapes.of(BatchSize.of(part)) if self.shapes else None
            )
            for part in self._parts(batch)[accelerator.process_index :: accelerator.num_processes]
        ]
        targets = int((batch["labels"] != IGNORE).sum())
        return Update(parts, targets, int(batch["attention_mask"].sum()))

    def step(self, update: Update) -> None:
        """Run the forward pass, the backward pass and the optimizer for one batch.

        No value is read back from the device, so the CPU never waits for the GPU.
        """
        accelerator = self.accelerator
        step = self.state["step"]
        device = self.accelerator.device
        ranks = accelerator.num_processes
        self.cycle.begin_step(step, accelerator.process_index)
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedule.rate(step)
        self._event("on_step_begin")

        loss = torch.zeros((), device=device)
        for part in update.parts:
            inputs = {
                name: to_device(value, device)
                if isinstance(value, torch.Tensor)
                else value.to(device)
                for name, value in part.items()
            }
            with (
                accelerator.accumulate(self.wrapped),
                step_kernels(self.model, self.settings, bool(self.shapes)),
            ):
                part_loss = self.adapter.lm_loss(self.model, self.wrapped, inputs, update.targets)
                # accelerate averages over processes and accumulation steps, but the sum is needed.
                accelerator.backward(part_loss * ranks * len(update.parts))
            loss += part_loss.detach()
        limit = self.settings.max_grad_norm or math.inf
        norm = torch.as_tensor(accelerator.clip_grad_norm_(self.model.parameters(), limit)).to(loss)
        self._event("on_pre_optimizer_step")
        self.optimizer.step()
        self._event("on_optimizer_step")
        self.optimizer.zero_grad()
        self._pending_values.append(torch.stack([loss, norm / ranks]))

    def _log_training(self, step: int) -> None:
        """Check that the losses since the last log entry are finite, and log their mean."""
        values = self.accelerator.reduce(torch.stack(self._pending_values), "sum").cpu()
        self._pending_values.clear()
        for earlier_step, (loss, norm) in enumerate(values.tolist(), step - len(values) + 1):
            self.cycle.require_finite(earlier_step, loss, grad_norm=norm)
        entry = {
            "loss": values[:, 0].mean().item(),
            # In fp16 a step whose gradient overflows is skipped, and its norm is logged as 0.
            "grad_norm": values[-1, 1].nan_to_num(0, 0).item(),
            "learning_rate": self.optimizer.param_groups[0]["lr"],
            "tokens_per_second": self.progress.tokens_per_second,
        }
        self.state["history"].append({"step": step} | entry)
        self._log(entry)
        self.progress.report(step, entry["loss"])

    def _log_validation(self, step: int) -> Json:
        """Score the model on the validation data, and log and return the metrics."""
        with fast_kernels(self.model):
            metrics = self.validate(self.distributed.gather())
        loss = metrics["validation_loss"]
        self.cycle.require_finite(step, loss)
        scores = {name: value for name, value in metrics.items() if isinstance(value, float)}
        self.state["history"].append({"step": step} | scores)
        self._log(to_trainer_metrics(metrics))
        self._event("on_evaluate", to_trainer_metrics(metrics))
        best = min(float(loss), self.state.get("best_loss", math.inf))
        self.state["best_loss"] = self.trainer_state.best_metric = best
        optimum = f" (optimum {metrics['optimal_loss']:.3f})" if "optimal_loss" in metrics else ""
        self.progress.say(f"step {step:,}: validation loss {loss:.3f}{optimum}")
        return metrics

    def _log(self, entry: dict[str, float]) -> None:
        self.trainer_state.log_history.append(entry | {"step": self.state["step"]})
        self._event("on_log", dict(entry))
