"""What both training loops do around an update: log, validate, save, stop, and catch divergence."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, Self

import torch
from accelerate import PartialState
from rich import progress
from rich.console import Console
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback, TrainerControl
from transformers.trainer_callback import ExportableState

from tilt_hf.config.run import RunConfig
from tilt_hf.errors import TiltError
from tilt_hf.runs import Checkpoints
from tilt_hf.seeding import derive_seed
from tilt_hf.storage import Json
from tilt_hf.training.engine.compiling import compiling
from tilt_hf.training.engine.distributed import DistributedModel, run_on_main_process
from tilt_hf.training.engine.hardware import uses_deepspeed
from tilt_hf.training.engine.kernels import training_kernels
from tilt_hf.training.engine.trackers import tracking
from tilt_hf.training.engine.zero import ShardedModel

# Set this to stop a run of one process: it saves after its next step, and raises `Stopped`.
STOP = threading.Event()
_INITIAL_LOSS_SCALE = 2**16  # of torch's `GradScaler`
_MAX_SKIPPED_STEPS = 17  # by then the gradient overflows with no scale at all


class Stopped(Exception):
    pass


class Diverged(TiltError):
    pass


def require_not_diverged(loss: float, words: int, untrained: Callable[[], float]) -> None:
    """A finite loss has diverged too if it is worse than a blind guess, and than at the start."""
    if loss > math.log(words) + 1 and loss > (start := untrained()):
        raise Diverged(
            f"The run has diverged: its validation loss is {loss:,.1f}, against {start:,.1f} "
            "before training. Try a lower learning_rate in a new output_dir."
        )


def build_distributed_model(
    model: PreTrainedModel,
    settings: RunConfig,
    device: torch.device,
    checkpoint: Path | None,
    learning_rate: float,
) -> DistributedModel:
    """Give `model` its optimizer and the weights of `checkpoint`, in the form of this launch."""
    kind = ShardedModel if uses_deepspeed() else DistributedModel
    return kind(model, settings, device, checkpoint, learning_rate)


def step_kernels(
    model: PreTrainedModel, settings: RunConfig, has_few_shapes: bool
) -> AbstractContextManager[object]:
    """Return the context for the forward and the backward pass of a training batch."""
    if settings.torch_compile:
        return compiling(model, settings, has_few_shapes=has_few_shapes)
    return training_kernels(model, has_few_shapes=has_few_shapes)


def open_trackers(
    settings: RunConfig, suffix: str = ""
) -> AbstractContextManager[list[TrainerCallback]]:
    """Open the trackers of `report_to`, as callbacks that go after all others."""
    return tracking(settings, suffix) if settings.report_to else nullcontext([])


def to_trainer_metrics(
    metrics: Mapping[str, object], split: str = "validation"
) -> dict[str, float]:
    """Return the scores under `Trainer`'s names, in which the split that selects is `eval`."""
    return {
        name if name.startswith("test_") else f"eval_{name.removeprefix(f'{split}_')}": value
        for name, value in metrics.items()
        if isinstance(value, float)
    }


def callback_states(callbacks: Iterable[TrainerCallback]) -> list[Json]:
    """Return what a checkpoint keeps of callbacks such as `EarlyStoppingCallback`."""
    return [
        {"name": type(callback).__name__, "attributes": callback.state()["attributes"]}
        for callback in callbacks
        if isinstance(callback, ExportableState)
    ]


def restore_callbacks(callbacks: Iterable[TrainerCallback], states: list[Json]) -> None:
    left = list(states)
    for callback in callbacks:
        if state := next((one for one in left if one["name"] == type(callback).__name__), None):
            left.remove(state)
            vars(callback).update(state["attributes"])


class DueActions(NamedTuple):
    log: bool = False
    validate: bool = False
    save: bool = False
    stop: bool = False


class ProgressReporter:
    """A live bar on a terminal, and plain lines anywhere else."""

    def __init__(self, title: str, steps: int, done: int, *, quiet: bool) -> None:
        silent = quiet or not PartialState().is_main_process
        self.title, self.steps = title, steps
        self.console = Console(stderr=True, quiet=silent, markup=False, highlight=False)
        self._live = self.console.is_terminal and not silent
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=16),
            progress.TextColumn("{task.description}", markup=False),
            console=self.console,
            transient=True,
            disable=not self._live,
        )
        self._task = self._bar.add_task("starting", total=steps, completed=done)
        self._first, self._tokens, self._began = done, 0, time.monotonic()

    def __enter__(self) -> Self:
        resumed = f", resumed after step {self._first:,}" if self._first else ""
        self.say(f"{self.title}: {self.steps:,} steps{resumed}")
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / self.seconds

    def advance(self, step: int, tokens: int) -> None:
        self._tokens += tokens
        self._bar.update(self._task, completed=step, total=self.steps)

    def report(self, step: int, loss: float) -> None:
        left = self.seconds / max(1, step - self._first) * (self.steps - step)
        status = (
            f"step {step:,}/{self.steps:,}  loss {loss:.3f}  "
            f"{self.tokens_per_second:,.0f} tokens/s  {timedelta(seconds=round(left))} left"
        )
        if self._live:
            self._bar.update(self._task, description=status)
        else:
            self.say(status)

    def say(self, message: str) -> None:
        self.console.print(message, soft_wrap=True, emoji=False)


class TrainingCycle:
    """A loop calls `begin_step` and `end_step`, does what is `due`, and then calls `checkpoint`.

    `spent` holds the tokens and the seconds of training, over all of the run's stints.
    """

    def __init__(
        self,
        distributed: DistributedModel,
        checkpoints: Checkpoints,
        tokenizer: PreTrainedTokenizerBase,
        progress: ProgressReporter,
        eval_steps: int,
        spent: Json,
    ) -> None:
        self.distributed, self.checkpoints, self.tokenizer = distributed, checkpoints, tokenizer
        self.settings, self.progress, self.eval_steps = distributed.settings, progress, eval_steps
        self.spent, self._earlier_seconds, self.due = spent, spent["seconds"], DueActions()

    def begin_step(self, done: int, rank: int) -> None:
        """Give the update its own dropout stream, so that resuming needs no saved random state."""
        # `torch.manual_seed` would format a traceback for each kind of device that is not in use.
        stream = derive_seed(self.settings.seed, "dropout", done, rank)
        torch.default_generator.manual_seed(stream)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(stream)

    def end_step(self, step: int, tokens: int, *, validate: bool = False) -> DueActions:
        self.progress.advance(step, tokens)
        self.spent["tokens"] += tokens
        self.spent["seconds"] = self._earlier_seconds + self.progress.seconds
        goes_on = step < self.progress.steps
        stop = goes_on and STOP.is_set()
        save = stop or (goes_on and step % self.settings.save_steps == 0)
        validate = validate or not goes_on or step % self.eval_steps == 0
        # Logging checks the loss, so no checkpoint holds weights that have diverged.
        log = validate or save or step % self.settings.logging_steps == 0
        self.due = DueActions(log, validate, save, stop)
        if log and self.distributed.scaler is not None:
            self._require_updates(step, self.distributed.scaler.get_scale())
        return self.due

    def take_requests(self, step: int, control: TrainerControl) -> DueActions:
        """Add what callbacks have asked for to what is due. A run that they stop is validated."""
        goes_on = step < self.progress.steps and not control.should_training_stop
        save = goes_on and (self.due.save or control.should_save)
        validate = self.due.validate or control.should_evaluate or not goes_on
        log = self.due.log or control.should_log or validate or save
        control.should_save = False  # `checkpoint` saves, in our format and not in `Trainer`'s
        self.due = DueActions(log, validate, save, self.due.stop and goes_on)
        return self.due

    def _require_updates(self, step: int, scale: float) -> None:
        """fp16 skips a step whose gradient overflows, and halves the scale of the loss."""
        skipped = round(math.log2(_INITIAL_LOSS_SCALE / scale)) if scale else step
        if skipped >= min(_MAX_SKIPPED_STEPS, self.progress.steps):
            raise Diverged(
                f"The gradient overflowed in fp16 in at least {skipped:,} of {step:,} steps, which "
                "were skipped, so the run has stopped. Use --mixed_precision bf16 or no."
            )

    def require_finite(self, step: int, *values: float, grad_norm: float = 0) -> None:
        skips_overflow = self.distributed.precision == "fp16"
        if all(map(math.isfinite, values)) and (skips_overflow or math.isfinite(grad_norm)):
            return
        last = run_on_main_process(self.checkpoints.resume_point)
        kept = f"The last good checkpoint is {last}." if last else "No checkpoint was saved."
        raise Diverged(
            f"The loss or its gradient stopped being finite by step {step:,}, so the run has "
            f"stopped. {kept} Try a lower learning_rate in a new output_dir."
        )

    def checkpoint(self, step: int, **files: object) -> None:
        """Save the step that is due to be saved, with `files`, and stop if that was asked for."""
        self.distributed.save(self.checkpoints, step, self.tokenizer, **files)
        if self.due.stop:
            raise Stopped
