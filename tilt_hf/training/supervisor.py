"""The callback that decides when a transfer validates, saves and stops, and what it keeps."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from tilt_hf.runs.checkpoints import Checkpoints
from tilt_hf.runs.files import write_json
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.training.launch import Diverged, on_main
from tilt_hf.training.optimization import seed_step
from tilt_hf.training.progress import Progress
from tilt_hf.training.trainer import TransferTrainer, steps_per_epoch

_STATE, _BEST = "supervisor_state.json", "best.safetensors"


class Supervisor(TrainerCallback):
    """Keeps the weights of the best validation, and stops once patience runs out."""

    def __init__(
        self,
        trainer: TransferTrainer,
        settings: TransferSettings,
        checkpoints: Checkpoints,
        progress: Progress,
        checkpoint: Path | None,
    ) -> None:
        self.settings, self.checkpoints, self.progress = settings, checkpoints, progress
        self.task, self.order = trainer.task, trainer.train_dataset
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
        if checkpoint is not None:
            self.state = json.loads((checkpoint / _STATE).read_text(encoding="utf-8"))
            self.best = {name: t.clone() for name, t in load_file(checkpoint / _BEST).items()}
        self._earlier = self.state["seconds"]

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        seed_step(self.settings.seed, state.global_step, args.process_index)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        step, size = state.global_step, self.settings.batch_size
        rows = [self.order[index] for index in range((step - 1) * size, step * size)]
        tokens = int(self.task.lengths["train"][rows].sum()) + 2 * size
        self.progress.advance(step, tokens)
        self.state["tokens"] += tokens
        self.state["seconds"] = self._earlier + self.progress.seconds

        is_last = step >= state.max_steps
        control.should_evaluate = is_last or step % self.eval_steps == 0
        control.should_save = not is_last and step % self.settings.save_steps == 0
        # Logging comes first and checks the loss, so broken weights are never saved.
        control.should_log |= control.should_evaluate or control.should_save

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
        value, best = metrics[self.metric], self.state["best"]
        is_best = best is None or (value > best if self.task.higher_is_better else value < best)
        if is_best:
            self.state |= {"best": value, "step": step, "stale": 0}
            self.best = {
                name: parameter.detach().to("cpu", copy=True)
                for name, parameter in kwargs["model"].named_parameters()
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
            # A checkpoint here would let a resumed run carry on past the stop.
            control.should_training_stop, control.should_save = True, False

    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        def commit() -> None:
            checkpoint = self.checkpoints.path(state.global_step)
            save_file(self.best, checkpoint / _BEST)
            write_json(checkpoint / _STATE, self.state)
            self.checkpoints.commit(checkpoint, state.global_step)

        if args.world_size > 1:
            torch.distributed.barrier()  # each process writes a file of its own
        on_main(commit)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        parameters = dict(kwargs["model"].named_parameters())
        with torch.no_grad():
            for name, value in self.best.items():
                parameters[name].copy_(value)
