"""The pretraining loop. It takes plain batches, and knows nothing of where they come from."""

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

_UPDATES_AHEAD = 2  # updates whose batches are being made while one trains
_SAMPLED_UPDATES = 128  # updates that the shapes are chosen from


@dataclass(frozen=True)
class Update:
    """This process's parts of a batch, on the host, and the counts of the whole batch."""

    parts: list[ModelInputs]
    targets: int
    tokens: int


class PretrainingLoop:
    """`course` gives each update's batch and rate. `validate(model)` gives metrics to log.

    No row of a batch has more than `longest` tokens. `callbacks` get the events of `Trainer`, with
    `args`, and their requests to log, validate, save or stop are followed.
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
        self.settings, self.accelerator = schedule.settings, accelerator
        self.distributed = distributed
        self.model, self.adapter = distributed.model.train(), adapter
        self.schedule, self.validate = schedule, validate
        # All that a checkpoint holds besides weights and moments: data and dropout follow the step.
        self.state: Json = {"step": 0, "tokens": 0, "seconds": 0.0, "history": []}
        if distributed.checkpoint:
            self.state = json.loads((distributed.checkpoint / "loop_state.json").read_bytes())
        # Before resuming, which may lengthen the course.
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
        self._pending_values: list[
            torch.Tensor
        ] = []  # each step's loss and gradient norm, on the device

        self.is_solved = False
        self.args, self.control = args, TrainerControl()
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

    def run(self, keep: Callable[[Json], None]) -> Json:
        """Train to the last step, and return its validation.

        `keep` gets the validation of each step of `keep_steps`, while the model is at that step.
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
                    keep(metrics)
                if self.cycle.due.save:
                    self.state["callbacks"] = callback_states(self.handler.callbacks)
                    self.cycle.checkpoint(self.state["step"], loop_state=self.state)
                    self._event("on_save")
        self._event("on_epoch_end")
        self._event("on_train_end")
        return metrics

    def _has_solved(self, metrics: Json) -> bool:
        """Only a regular validation counts, so that no callback changes where the run ends."""
        goal, is_regular = (
            self.settings.stop_accuracy,
            not self.state["step"] % self.settings.eval_steps,
        )
        return bool(goal and is_regular and metrics["validation_accuracy"] >= goal)

    def _end_step(self, update: Update) -> Json:
        """Do what is due after an update, and return its validation if it has one."""
        step = self.state["step"] = self.state["step"] + 1
        if step == self.schedule.next_check(step - 1) < self.schedule.steps:
            self.progress.say(self.schedule.evaluate(step, self.distributed.gather()) or "")
            self.progress.steps = self.trainer_state.max_steps = self.schedule.steps
        self.trainer_state.global_step, self.trainer_state.epoch = step, step / self.schedule.steps
        self.cycle.end_step(step, update.tokens, validate=step in (self.settings.keep_steps or ()))
        if self._event("on_step_end").log:
            self._log_training(step)
        return self._log_validation(step) if self.cycle.due.validate else {}

    def _event(self, name: str, *arguments: object) -> DueActions:
        """Call the callbacks, and add their requests to what is due."""
        handle = getattr(self.handler, name)
        self.control = handle(self.args, self.trainer_state, self.control, *arguments)
        return self.cycle.take_requests(self.state["step"], self.control)

    def _updates(self) -> Generator[Update, None, None]:
        device = self.accelerator.device
        while (done := self.state["step"]) < self.schedule.steps:
            steps = range(done, self.schedule.next_check(done))
            if should_prefetch(device):
                yield from prefetched(self.prepare, steps)
            elif device.type == "cpu":
                yield from self._updates_from_a_thread(steps)
            else:  # a thread would only take the interpreter lock from the kernels' launches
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
        """For each process in turn, and again for each accumulation step."""
        every = self.accelerator.num_processes * self.settings.gradient_accumulation_steps
        return [{name: t[first::every] for name, t in batch.items()} for first in range(every)]

    def _sample(self) -> Iterator[BatchSize]:
        for step in range(
            0, self.schedule.steps, math.ceil(self.schedule.steps / _SAMPLED_UPDATES)
        ):
            yield from map(BatchSize.of, self._parts(self.schedule.batch(step)))

    def prepare(self, step: int) -> Update:
        """Every process builds the whole batch, so each knows the count that divides the loss."""
        accelerator, batch = self.accelerator, self.schedule.batch(step)
        parts = [
            self.adapter.lm_inputs(
                self.model, part, self.shapes.of(BatchSize.of(part)) if self.shapes else None
            )
            for part in self._parts(batch)[accelerator.process_index :: accelerator.num_processes]
        ]
        targets = int((batch["labels"] != IGNORE).sum())
        return Update(parts, targets, int(batch["attention_mask"].sum()))

    def step(self, update: Update) -> None:
        """It reads nothing back from the device, so the host runs ahead of it."""
        accelerator, step, device = self.accelerator, self.state["step"], self.accelerator.device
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
                share = self.adapter.lm_loss(self.model, self.wrapped, inputs, update.targets)
                accelerator.backward(share * ranks * len(update.parts))  # it averages over both
            loss += share.detach()
        limit = self.settings.max_grad_norm or math.inf
        norm = torch.as_tensor(accelerator.clip_grad_norm_(self.model.parameters(), limit)).to(loss)
        self._event("on_pre_optimizer_step")
        self.optimizer.step()
        self._event("on_optimizer_step")
        self.optimizer.zero_grad()
        self._pending_values.append(torch.stack([loss, norm / ranks]))

    def _log_training(self, step: int) -> None:
        """Read the steps since the last entry back from the device."""
        unread = self.accelerator.reduce(torch.stack(self._pending_values), "sum").cpu()
        self._pending_values.clear()
        for at, (loss, norm) in enumerate(unread.tolist(), step - len(unread) + 1):
            self.cycle.require_finite(at, loss, grad_norm=norm)
        entry = {
            "loss": unread[:, 0].mean().item(),
            "grad_norm": unread[-1, 1].nan_to_num(0, 0).item(),  # fp16 skips an overflow
            "learning_rate": self.optimizer.param_groups[0]["lr"],
            "tokens_per_second": self.progress.tokens_per_second,
        }
        self.state["history"].append({"step": step} | entry)
        self._log(entry)
        self.progress.report(step, entry["loss"])

    def _log_validation(self, step: int) -> Json:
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
