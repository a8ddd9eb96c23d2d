"""The callback that decides when a transfer validates, saves and stops, and what it keeps."""

import json
import math
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tilt_hf.runs.checkpoints import Checkpoints
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.training.bodies.seeds import seed_step
from tilt_hf.training.engine.progress import Progress
from tilt_hf.training.engine.stopping import STOP, Diverged, Stopped
from tilt_hf.training.transfer.trainer import TrainingOrder, TransferTrainer, steps_per_epoch


class Supervisor(TrainerCallback):
    """Keeps the weights of the best validation, and stops once patience runs out."""

    def __init__(
        self,
        trainer: TransferTrainer,
        settings: TransferSettings,
        checkpoints: Checkpoints,
        progress: Progress,
    ) -> None:
        self.settings, self.checkpoints, self.progress = settings, checkpoints, progress
        self.trainer, self.task, self.replica = trainer, trainer.task, trainer.replica
        self.order = TrainingOrder(self.task, settings, trainer.args.max_steps)
        self.grace = max(trainer.schedule.warmup, self.task.grace_steps)
        self.eval_steps = settings.eval_steps or steps_per_epoch(self.task, settings)
        self.metric = f"validation_{self.task.selects_on}"
        self.best: dict[str, torch.Tensor] = {}
        self.state: dict[str, Any] = {
            "best": None,
            "step": 0,
            "stale": 0,
            "tokens": 0,
            "seconds": 0,
        }
        self._history: list[dict[str, Any]] = []
        if checkpoint := self.replica.checkpoint:
            self.state = json.loads((checkpoint / "supervisor_state.json").read_bytes())
            self.best = {
                n: t.clone() for n, t in load_file(checkpoint / "best.safetensors").items()
            }
            self._history = json.loads((checkpoint / "trainer_state.json").read_bytes())[
                "log_history"
            ]
        self._earlier, self._saves, self._stops = self.state["seconds"], False, False

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        state.global_step, state.log_history = self.trainer.done, self._history
        self.replica.begin(self.trainer.accelerator, self.trainer.model_wrapped)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Save the step before: by now it is checked and validated, and the run goes on."""
        if self._saves:
            self.replica.save(
                self.checkpoints,
                state.global_step,
                self.task.tokenizer,
                best=self.best,
                supervisor_state=self.state,
                trainer_state={"log_history": finite_entries(state.log_history)},
            )
        if self._stops:
            raise Stopped
        seed_step(self.settings.seed, state.global_step, args.process_index)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        step, size = state.global_step, self.settings.batch_size
        rows = [self.order[index] for index in range((step - 1) * size, step * size)]
        tokens = int(self.task.lengths["train"][rows].sum()) + self.task.marks * size
        self.progress.advance(step, tokens)
        self.state["tokens"] += tokens
        self.state["seconds"] = self._earlier + self.progress.seconds

        self._stops = STOP.is_set()
        self._saves = self._stops or step % self.settings.save_steps == 0
        control.should_evaluate = step >= state.max_steps or step % self.eval_steps == 0
        control.should_log |= control.should_evaluate or self._saves  # which checks the loss

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        logs = kwargs["logs"]
        # fp16 skips an update whose gradient overflows.
        checked = [value for name, value in logs.items() if name != "grad_norm" or not args.fp16]
        if not all(map(math.isfinite, checked)):
            raise Diverged(state.global_step, self.checkpoints)
        if "loss" in logs:
            self.progress.report(state.global_step, logs["loss"])

    def on_evaluate(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        metrics, step = kwargs["metrics"], state.global_step
        state.log_history[-1]["tokens"] = self.state["tokens"]
        value, best = metrics[self.metric], self.state["best"]
        is_best = best is None or (value > best if self.task.higher_is_better else value < best)
        if is_best:
            self.state |= {"best": value, "step": step, "stale": 0}
            self.best = {
                name: parameter.detach().to("cpu", copy=True)
                for name, parameter in self.replica.whole().named_parameters()
                if parameter.requires_grad
            }
        elif step > self.grace:
            self.state["stale"] += 1
        shown = [
            name for name in metrics if not name.endswith(("_rate", "_no_punct", "_low", "_high"))
        ]
        scores = ", ".join(f"{name.replace('_', ' ')} {metrics[name]:.4g}" for name in shown)
        self.progress.say(f"step {step:,}: {scores}{' (best so far)' if is_best else ''}")
        if 0 < self.settings.patience <= self.state["stale"]:
            self.progress.say(f"Stopping: no gain since step {self.state['step']:,}.")
            control.should_training_stop = True

    def best_model(self) -> Any:
        model = self.replica.whole()
        parameters = dict(model.named_parameters())
        with torch.no_grad():
            for name, value in self.best.items():
                parameters[name].copy_(value)
        return model


def finite_entries(log: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The log without `Trainer`'s closing summary and its "epoch", which here is the whole run."""
    return [
        {name: value for name, value in entry.items() if name != "epoch" and math.isfinite(value)}
        for entry in log
        if "train_runtime" not in entry
    ]
