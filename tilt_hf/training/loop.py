"""The pretraining loop. It takes plain batches, and knows nothing of where they come from."""

import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.data.batches import Batch
from tilt_hf.models.saving import ModelWithCode
from tilt_hf.runs.files import write_json
from tilt_hf.runs.folder import RunFolder
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.tokens import IGNORE
from tilt_hf.training.launch import Diverged, on_main
from tilt_hf.training.optimization import Schedule, build_optimizer, seed_step
from tilt_hf.training.progress import Progress
from tilt_hf.training.stock import label_losses

_STATE, _OPTIMIZER = "loop_state.json", "optimizer.safetensors"


@dataclass
class LoopState:
    """All that a checkpoint holds besides weights and moments: data and dropout follow the step."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)


class Loop:
    """`batch_of(step)` is a whole update's batch. `validate()` gives metrics to log."""

    def __init__(
        self,
        settings: PretrainSettings,
        accelerator: Accelerator,
        folder: RunFolder,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        batch_of: Callable[[int], Batch],
        validate: Callable[[], dict[str, Any]],
    ) -> None:
        self.settings, self.accelerator, self.folder = settings, accelerator, folder
        self.model, self.tokenizer = model.to(accelerator.device).train(), tokenizer
        self.batch_of, self.validate = batch_of, validate
        self.schedule = Schedule.of(settings, settings.max_steps)
        self.state = LoopState()
        self.optimizer = build_optimizer(model, settings)
        if checkpoint := on_main(folder.checkpoints.resume_point):
            self._restore(checkpoint)
        self.wrapped, self.optimizer = accelerator.prepare(model, self.optimizer)
        self._unread: list[torch.Tensor] = []  # each step's loss and gradient norm, on the device

    def run(self, title: str) -> dict[str, Any]:
        """Train to the last step, and return the last validation."""
        settings, state = self.settings, self.state
        silent = settings.quiet or not self.accelerator.is_main_process
        earlier = state.seconds
        with Progress(title, settings.max_steps, state.step, silent=silent) as progress:
            while True:
                tokens = self._update()
                state.step, state.tokens = state.step + 1, state.tokens + tokens
                state.seconds = earlier + progress.seconds
                progress.advance(state.step, tokens)

                is_last = state.step == settings.max_steps
                evaluates = is_last or state.step % settings.eval_steps == 0
                saves = state.step % settings.save_steps == 0
                if evaluates or saves or state.step % settings.logging_steps == 0:
                    self._log_training(progress)
                if evaluates:
                    metrics = self._log_validation(progress)
                if is_last:
                    return metrics
                if saves:
                    on_main(self._save)

    def _update(self) -> int:
        """One update. Returns the number of tokens that it read."""
        accelerator, step = self.accelerator, self.state.step
        ranks, parts = accelerator.num_processes, accelerator.gradient_accumulation_steps
        seed_step(self.settings.seed, step, accelerator.process_index)
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.learning_rate * self.schedule(step)

        # Every process builds the whole batch, so each knows the count that divides the loss.
        batch = self.batch_of(step)
        targets = int((batch["labels"] != IGNORE).sum())
        loss = torch.zeros((), device=accelerator.device)
        for part in range(accelerator.process_index, ranks * parts, ranks):
            rows = slice(part, None, ranks * parts)
            inputs = {name: table[rows].to(accelerator.device) for name, table in batch.items()}
            with accelerator.accumulate(self.wrapped):
                share = self._loss(inputs, targets)
                accelerator.backward(share * ranks * parts)  # accelerate averages over both
            loss += share.detach()
        limit = self.settings.max_grad_norm or math.inf
        norm = accelerator.clip_grad_norm_(self.model.parameters(), limit)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._unread.append(torch.stack([loss, norm / ranks]))
        return int(batch["attention_mask"].sum())

    def _loss(self, inputs: Batch, targets: int) -> torch.Tensor:
        """Summed over these inputs, and divided by the targets of the whole update."""
        if isinstance(self.model, ModelWithCode):
            return self.wrapped(**inputs, num_items_in_batch=targets).loss
        return label_losses(self.wrapped, self.model.config, inputs)[0].sum() / max(targets, 1)

    def _log_training(self, progress: Progress) -> None:
        """Read the steps since the last entry. This always comes before a save."""
        losses, norms = self.accelerator.reduce(torch.stack(self._unread), "sum").cpu().T
        self._unread.clear()
        if self.accelerator.scaler is not None:  # fp16 skips an update whose gradient overflows
            norms = norms.nan_to_num(0, 0)
        broken = (~(losses + norms).isfinite()).nonzero()
        if len(broken):
            raise Diverged(
                self.state.step - len(losses) + int(broken[0]) + 1, self.folder.checkpoints
            )
        entry = {
            "loss": losses.mean().item(),
            "grad_norm": norms[-1].item(),
            "learning_rate": self.optimizer.param_groups[0]["lr"],
            "tokens_per_second": progress.tokens_per_second,
        }
        self._record(entry)
        progress.report(self.state.step, entry["loss"])

    def _log_validation(self, progress: Progress) -> dict[str, Any]:
        metrics = self.validate()
        if not math.isfinite(metrics["validation_loss"]):
            raise Diverged(self.state.step, self.folder.checkpoints)
        self._record({name: value for name, value in metrics.items() if isinstance(value, float)})
        optimum = f" (optimum {metrics['optimal_loss']:.3f})" if "optimal_loss" in metrics else ""
        progress.say(
            f"step {self.state.step:,}: validation loss {metrics['validation_loss']:.3f}{optimum}"
        )
        return metrics

    def _record(self, entry: dict[str, float]) -> None:
        self.state.history.append({"step": self.state.step} | entry)
        self.accelerator.log(entry, step=self.state.step)

    def _save(self) -> None:
        """No pickle, and nothing that belongs to one process: any number of them can resume."""
        staging = self.folder.checkpoints.staging()
        self.model.save_pretrained(staging)
        self.tokenizer.save_pretrained(staging)
        moments = {
            f"{name}:{kind}": value.contiguous()
            for name, parameter in self.model.named_parameters()
            for kind, value in self.optimizer.state.get(parameter, {}).items()
        }
        save_file(moments, staging / _OPTIMIZER)
        write_json(staging / _STATE, asdict(self.state))
        self.folder.checkpoints.commit(staging, self.state.step)

    def _restore(self, checkpoint: Path) -> None:
        self.state = LoopState(**json.loads((checkpoint / _STATE).read_text(encoding="utf-8")))
        saved = type(self.model).from_pretrained(checkpoint)
        self.model.load_state_dict(saved.state_dict())
        parameters = dict(self.model.named_parameters())
        for key, value in load_file(checkpoint / _OPTIMIZER).items():
            name, kind = key.split(":")
            self.optimizer.state[parameters[name]][kind] = value.to(
                self.accelerator.device, copy=True
            )
