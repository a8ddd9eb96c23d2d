"""The pretraining loop. It takes plain batches, and knows nothing of where they come from."""

import json
import math
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from accelerate import Accelerator
from torch.nn.functional import cross_entropy
from transformers import PreTrainedTokenizerBase

from tilt_hf.data.batches import Batch
from tilt_hf.models.language_models import TiltLanguageModel
from tilt_hf.models.packing import send
from tilt_hf.models.saving import ModelWithCode
from tilt_hf.runs.checkpoints import Checkpoints
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.tasks.token_scores import causal_losses, labelled_places, masked_logits
from tilt_hf.tokens import IGNORE
from tilt_hf.training.bodies.seeds import seed_step
from tilt_hf.training.engine.optimization import Schedule
from tilt_hf.training.engine.progress import Progress
from tilt_hf.training.engine.replica import Replica
from tilt_hf.training.engine.stopping import STOP, Diverged, Stopped

_AHEAD = 2  # updates whose batches are being made while one trains


@dataclass(frozen=True)
class Update:
    """This process's parts of a batch, on the host, and the counts of the whole batch."""

    parts: list[dict[str, Any]]
    targets: int
    tokens: int


@dataclass
class LoopState:
    """All that a checkpoint holds besides weights and moments: data and dropout follow the step."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)


class Loop:
    """`batch_of(step)` is a whole update's batch. `validate(model)` gives metrics to log."""

    def __init__(
        self,
        settings: PretrainSettings,
        accelerator: Accelerator,
        checkpoints: Checkpoints,
        replica: Replica,
        tokenizer: PreTrainedTokenizerBase,
        batch_of: Callable[[int], Batch],
        validate: Callable[[Any], dict[str, Any]],
    ) -> None:
        self.settings, self.accelerator, self.checkpoints = settings, accelerator, checkpoints
        self.replica, self.model, self.tokenizer = replica, replica.model.train(), tokenizer
        self.batch_of, self.validate = batch_of, validate
        self.schedule = Schedule.of(settings, settings.max_steps)
        self.state = LoopState()
        if replica.checkpoint:
            self.state = LoopState(
                **json.loads((replica.checkpoint / "loop_state.json").read_bytes())
            )
        self.wrapped, self.optimizer = accelerator.prepare(self.model, replica.optimizer)
        replica.begin(accelerator, self.wrapped)
        self._unread: list[torch.Tensor] = []  # each step's loss and gradient norm, on the device

    def run(self, title: str) -> Iterator[dict[str, Any]]:
        """Train to the last step. Yields the validation there, and at each of `keep_steps`."""
        settings, state = self.settings, self.state
        silent = settings.quiet or not self.accelerator.is_main_process
        earlier, kept = state.seconds, {*(settings.keep_steps or ()), settings.max_steps}
        progress = Progress(title, settings.max_steps, state.step, silent=silent)
        with progress, closing(self._updates()) as updates:
            for update in updates:
                self.step(update)
                state.step, state.tokens = state.step + 1, state.tokens + update.tokens
                state.seconds = earlier + progress.seconds
                progress.advance(state.step, update.tokens)

                goes_on = state.step < settings.max_steps
                stops = goes_on and STOP.is_set()
                evaluates = state.step in kept or state.step % settings.eval_steps == 0
                saves = stops or (goes_on and state.step % settings.save_steps == 0)
                if evaluates or saves or state.step % settings.logging_steps == 0:
                    self._log_training(progress)
                if evaluates:
                    metrics = self._log_validation(progress)
                if state.step in kept:
                    yield metrics
                if saves:
                    self.replica.save(
                        self.checkpoints, state.step, self.tokenizer, loop_state=asdict(state)
                    )
                if stops:
                    raise Stopped

    def _updates(self) -> Generator[Update, None, None]:
        with ThreadPoolExecutor(1) as maker:
            waiting: deque[Any] = deque()
            for step in range(self.state.step, self.settings.max_steps):
                waiting.append(maker.submit(self.prepare, step))
                if len(waiting) > _AHEAD:
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    def prepare(self, step: int) -> Update:
        """Every process builds the whole batch, so each knows the count that divides the loss."""
        accelerator, batch = self.accelerator, self.batch_of(step)
        every = accelerator.num_processes * self.settings.gradient_accumulation_steps
        parts: list[dict[str, Any]] = [
            {name: table[first::every] for name, table in batch.items()}
            for first in range(accelerator.process_index, every, accelerator.num_processes)
        ]
        if isinstance(self.model, TiltLanguageModel):
            for part in parts:
                part["targets"] = self.model.targets(part.pop("attention_mask"), part.pop("labels"))
        elif self.settings.objective == "mlm":
            for part in parts:
                part["places"] = labelled_places(part["labels"])
        targets = int((batch["labels"] != IGNORE).sum())
        return Update(parts, targets, int(batch["attention_mask"].sum()))

    def step(self, update: Update) -> None:
        """It reads nothing back from the device, so the host runs ahead of it."""
        accelerator, step, device = self.accelerator, self.state.step, self.accelerator.device
        ranks = accelerator.num_processes
        seed_step(self.settings.seed, step, accelerator.process_index)
        for group in self.optimizer.param_groups:
            group["lr"] = self.settings.learning_rate * self.schedule(step)

        loss = torch.zeros((), device=device)
        for part in update.parts:
            inputs = {
                name: send(value, device) if isinstance(value, torch.Tensor) else value.to(device)
                for name, value in part.items()
            }
            with accelerator.accumulate(self.wrapped):
                share = self._loss(inputs, update.targets)
                accelerator.backward(share * ranks * len(update.parts))  # it averages over both
            loss += share.detach()
        limit = self.settings.max_grad_norm or math.inf
        norm = torch.as_tensor(accelerator.clip_grad_norm_(self.model.parameters(), limit)).to(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._unread.append(torch.stack([loss, norm / ranks]))

    def _loss(self, inputs: Batch, targets: int) -> torch.Tensor:
        """Summed over these inputs, and divided by the targets of the whole update."""
        if isinstance(self.model, ModelWithCode):
            return self.wrapped(**inputs, num_items_in_batch=targets).loss
        labels = inputs.pop("labels")
        if self.settings.objective == "clm":
            return causal_losses(self.wrapped(**inputs).logits, labels).sum() / max(targets, 1)
        places = inputs.pop("places")
        logits = masked_logits(self.model, self.wrapped, inputs, places)
        return cross_entropy(logits, labels.take(places), reduction="sum") / max(targets, 1)

    def _log_training(self, progress: Progress) -> None:
        """Read the steps since the last entry. This always comes before a save."""
        losses, norms = self.accelerator.reduce(torch.stack(self._unread), "sum").cpu().T
        self._unread.clear()
        if (
            self.accelerator.mixed_precision == "fp16"
        ):  # it skips an update whose gradient overflows
            norms = norms.nan_to_num(0, 0)
        broken = (~(losses + norms).isfinite()).nonzero()
        if len(broken):
            raise Diverged(self.state.step - len(losses) + int(broken[0]) + 1, self.checkpoints)
        entry = {
            "loss": losses.mean().item(),
            "grad_norm": norms[-1].item(),
            "learning_rate": self.optimizer.param_groups[0]["lr"],
            "tokens_per_second": progress.tokens_per_second,
        }
        self._record(entry)
        progress.report(self.state.step, entry["loss"])

    def _log_validation(self, progress: Progress) -> dict[str, Any]:
        metrics = self.validate(self.replica.whole())
        if not math.isfinite(metrics["validation_loss"]):
            raise Diverged(self.state.step, self.checkpoints)
        self._record({name: value for name, value in metrics.items() if isinstance(value, float)})
        optimum = f" (optimum {metrics['optimal_loss']:.3f})" if "optimal_loss" in metrics else ""
        progress.say(
            f"step {self.state.step:,}: validation loss {metrics['validation_loss']:.3f}{optimum}"
        )
        return metrics

    def _record(self, entry: dict[str, float]) -> None:
        self.state.history.append({"step": self.state.step} | entry)
        self.accelerator.log(entry, step=self.state.step)
