"""This module logs, validates, saves, stops and detects divergence, in pretraining and transfer."""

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

# Set this event to stop a single-process run. It saves after its next step and raises `Stopped`.
STOP = threading.Event()
_INITIAL_LOSS_SCALE = 2**16  # This is the default of torch's `GradScaler`.
_MAX_SKIPPED_STEPS = 17  # After this many halvings, the gradient overflows even without scaling.


class Stopped(Exception):
    """This is raised when a run has saved a checkpoint and stopped early on request.

    The request is made by setting the event `STOP`, as a handler of SIGTERM does.
    """

    pass


class Diverged(TiltError):
    """This error is raised when a run's loss or gradient shows that training has diverged."""

    pass


def require_not_diverged(loss: float, vocab_size: int, untrained_loss: Callable[[], float]) -> None:
    """Raise `Diverged` if the loss is worse than both uniform guessing and the untrained model.

    Args:
        loss: The validation loss after training.
        vocab_size: The size of the vocabulary. Uniform guessing has a loss of its logarithm.
        untrained_loss: A function that computes the validation loss before training. It is called
            only if `loss` is more than one nat worse than uniform guessing.
    """
    if loss > math.log(vocab_size) + 1 and loss > (initial_loss := untrained_loss()):
        raise Diverged(
            f"The run has diverged: its validation loss is {loss:,.1f} after training, but was "
            f"{initial_loss:,.1f} before. Train again with a lower learning_rate and a new "
            "output_dir."
        )


def build_distributed_model(
    model: PreTrainedModel,
    settings: RunConfig,
    device: torch.device,
    checkpoint: Path | None,
    learning_rate: float,
) -> DistributedModel:
    """Wrap a model with its optimizer for DeepSpeed or DDP, and load any checkpoint's weights."""
    wrapper_class = ShardedModel if uses_deepspeed() else DistributedModel
    return wrapper_class(model, settings, device, checkpoint, learning_rate)


def step_kernels(
    model: PreTrainedModel, settings: RunConfig, has_few_shapes: bool
) -> AbstractContextManager[object]:
    """Return a context manager that runs one training step with compiled code or fast kernels."""
    if settings.torch_compile:
        return compiling(model, settings, has_few_shapes=has_few_shapes)
    return training_kernels(model, has_few_shapes=has_few_shapes)


def open_trackers(
    settings: RunConfig, suffix: str = ""
) -> AbstractContextManager[list[TrainerCallback]]:
    """Open the experiment trackers that `report_to` names, as callbacks to put after all others."""
    return tracking(settings, suffix) if settings.report_to else nullcontext([])


def to_trainer_metrics(
    metrics: Mapping[str, object], split: str = "validation"
) -> dict[str, float]:
    """Rename scores as `Trainer` names them: those of `split` get the prefix `eval_`.

    Test scores keep their names, and values that are not floats are dropped.
    """
    return {
        name if name.startswith("test_") else f"eval_{name.removeprefix(f'{split}_')}": value
        for name, value in metrics.items()
        if isinstance(value, float)
    }


def callback_states(callbacks: Iterable[TrainerCallback]) -> list[Json]:
    """Return the states of callbacks such as `EarlyStoppingCallback`, to save in a checkpoint."""
    return [
        {"name": type(callback).__name__, "attributes": callback.state()["attributes"]}
        for callback in callbacks
        if isinstance(callback, ExportableState)
    ]


def restore_callbacks(callbacks: Iterable[TrainerCallback], states: list[Json]) -> None:
    """Give each callback the state that `callback_states` saved for a callback of its class."""
    unused_states = list(states)
    for callback in callbacks:
        name = type(callback).__name__
        if state := next((saved for saved in unused_states if saved["name"] == name), None):
            unused_states.remove(state)
            vars(callback).update(state["attributes"])


class DueActions(NamedTuple):
    """These flags say what the training loop must do after the current step."""

    log: bool = False
    validate: bool = False
    save: bool = False
    stop: bool = False


class ProgressReporter:
    """This class shows training progress as a live bar on a terminal, or else as plain lines."""

    def __init__(self, title: str, steps: int, done: int, *, quiet: bool) -> None:
        silent = quiet or not PartialState().is_main_process
        self.title = title
        self.steps = steps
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
        self._first_step = done
        self._tokens = 0
        self._start_time = time.monotonic()

    def __enter__(self) -> Self:
        resumed = f", resumed after step {self._first_step:,}" if self._first_step else ""
        self.say(f"{self.title}: {self.steps:,} steps{resumed}")
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._bar.stop()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start_time

    @property
    def tokens_per_second(self) -> float:
        return self._tokens / self.seconds

    def advance(self, step: int, tokens: int) -> None:
        """Record that `step` has finished, and that it trained on `tokens` tokens."""
        self._tokens += tokens
        self._bar.update(self._task, completed=step, total=self.steps)

    def report(self, step: int, loss: float) -> None:
        """Show the step, the loss, the speed and the estimated time left."""
        seconds_left = self.seconds / max(1, step - self._first_step) * (self.steps - step)
        status = (
            f"step {step:,}/{self.steps:,}  loss {loss:.3f}  "
            f"{self.tokens_per_second:,.0f} tokens/s  "
            f"{timedelta(seconds=round(seconds_left))} left"
        )
        if self._live:
            self._bar.update(self._task, description=status)
        else:
            self.say(status)

    def say(self, message: str) -> None:
        self.console.print(message, soft_wrap=True, emoji=False)


class TrainingCycle:
    """This class decides when a training loop logs, validates, saves a checkpoint and stops.

    In each step, the loop calls `begin_step` and `end_step`, logs and validates as the attribute
    `due` says, and then calls `checkpoint` if a checkpoint is due. The dict `totals` counts the
    tokens and seconds of training, including those from before the run was resumed.
    """

    def __init__(
        self,
        distributed: DistributedModel,
        checkpoints: Checkpoints,
        tokenizer: PreTrainedTokenizerBase,
        progress: ProgressReporter,
        eval_steps: int,
        totals: Json,
    ) -> None:
        self.distributed = distributed
        self.checkpoints = checkpoints
        self.tokenizer = tokenizer
        self.settings = distributed.settings
        self.progress = progress
        self.eval_steps = eval_steps
        self.totals = totals
        self._earlier_seconds = totals["seconds"]
        self.due = DueActions()

    def begin_step(self, done: int, rank: int) -> None:
        """Seed dropout from the step number, so that resuming needs no saved random state."""
        # `torch.manual_seed` would format a traceback for each kind of device that is not in use.
        seed = derive_seed(self.settings.seed, "dropout", done, rank)
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)

    def end_step(self, step: int, tokens: int, *, validate: bool = False) -> DueActions:
        """Add a finished step to the totals, and return the actions that are due after it."""
        self.progress.advance(step, tokens)
        self.totals["tokens"] += tokens
        self.totals["seconds"] = self._earlier_seconds + self.progress.seconds
        continues = step < self.progress.steps
        stop = continues and STOP.is_set()
        save = stop or (continues and step % self.settings.save_steps == 0)
        validate = validate or not continues or step % self.eval_steps == 0
        # Logging checks the loss, so no checkpoint holds weights that have diverged.
        log = validate or save or step % self.settings.logging_steps == 0
        self.due = DueActions(log, validate, save, stop)
        if log and self.distributed.scaler is not None:
            self._require_updates(step, self.distributed.scaler.get_scale())
        return self.due

    def take_requests(self, step: int, control: TrainerControl) -> DueActions:
        """Add the actions that callbacks have requested to those that are due after this step.

        If a callback stops the run, the model is validated one last time.
        """
        continues = step < self.progress.steps and not control.should_training_stop
        save = continues and (self.due.save or control.should_save)
        validate = self.due.validate or control.should_evaluate or not continues
        log = self.due.log or control.should_log or validate or save
        # The method `checkpoint` saves in the format of tilt_hf, so `Trainer` must not save too.
        control.should_save = False
        self.due = DueActions(log, validate, save, self.due.stop and continues)
        return self.due

    def _require_updates(self, step: int, scale: float) -> None:
        """Raise `Diverged` if fp16 training has skipped too many steps.

        The gradient scaler skips a step whose gradient overflows and halves its loss scale, so the
        current scale shows how many steps it has skipped at least.
        """
        skipped = round(math.log2(_INITIAL_LOSS_SCALE / scale)) if scale else step
        if skipped >= min(_MAX_SKIPPED_STEPS, self.progress.steps):
            raise Diverged(
                f"The gradient overflowed in fp16 in at least {skipped:,} of {step:,} steps. "
                "Those steps were skipped, so the model is not learning and the run has "
                "stopped. Use --mixed_precision bf16, or --mixed_precision no to train in "
                "fp32."
            )

    def require_finite(self, step: int, *values: float, grad_norm: float = 0) -> None:
        """Raise `Diverged` if one of the values or the gradient norm is NaN or infinite.

        The norm is not checked in fp16, where a step with an overflowing gradient is skipped.
        """
        skips_overflow = self.distributed.precision == "fp16"
        if all(map(math.isfinite, values)) and (skips_overflow or math.isfinite(grad_norm)):
            return
        last = run_on_main_process(self.checkpoints.resume_point)
        checkpoint_note = (
            f"The last good checkpoint is {last}." if last else "No checkpoint was saved."
        )
        raise Diverged(
            "The loss or its gradient stopped being finite (it is NaN or infinite) by step "
            f"{step:,}, so the run has stopped. {checkpoint_note} Train again with a lower "
            "learning_rate and a new output_dir."
        )

    def checkpoint(self, step: int, **files: object) -> None:
        """Save a checkpoint with the extra `files`, and raise `Stopped` if a stop was requested."""
        self.distributed.save(self.checkpoints, step, self.tokenizer, **files)
        if self.due.stop:
            raise Stopped
