"""Defines a `Trainer` callback that logs whether a model still copies from its context."""

import inspect
import traceback
from typing import Any

from transformers import (
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_callback import CallbackHandler

from tilt_hf.tasks.retrieval import copy_gain, repeated_rows


class CopyGainCallback(TrainerCallback):
    """Adds `copy_gain` to each entry of a `Trainer`'s log, and so to TensorBoard or any tracker.

    The model is shown a sequence of 32 random tokens twice. The copy gain is how much lower its
    loss is, in nats, the second time. It is several nats after `warm_start`, and near 0 for a model
    that has never learned to copy or has forgotten how.

    Args:
        tokenizer: The model's tokenizer. The random tokens are drawn from its vocabulary, leaving
            out the special tokens.
        rows: The number of random sequences that are scored for each log entry.

    Examples:
        >>> from transformers import Trainer
        >>> from tilt_hf import CopyGainCallback
        >>> trainer = Trainer(model, arguments, callbacks=[CopyGainCallback(tokenizer)])
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, rows: int = 16) -> None:
        self.rows = repeated_rows(tokenizer, rows)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Move this callback ahead of trackers such as TensorBoard, so they log `copy_gain` too.

        `Trainer` puts its trackers first, and does not give a callback the list of callbacks. So
        the list is taken from the handler that is calling this method.
        """
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            handler = frame.f_locals.get("self")
            if isinstance(handler, CallbackHandler):
                handler.callbacks.sort(key=lambda callback: callback is not self)
                return

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Add `copy_gain` to the current log entry and to `state.log_history`.

        It is how much lower the model's loss is on random tokens when it sees them a second time.
        """
        gain = copy_gain(kwargs["model"], self.rows)
        for entry in (kwargs["logs"], *state.log_history[-1:]):
            entry["copy_gain"] = gain
