"""A `Trainer` callback that logs whether a warm model still copies from its context."""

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

    The copy gain is the fall in loss, in nats, on a second showing of 32 random tokens. It is near
    0 for a model that has lost its lessons, or has never had them.

    Args:
        tokenizer: The model's tokenizer, from whose ordinary tokens the rows are drawn.
        rows: The number of rows that are scored for each entry.

    Examples:
        >>> trainer = Trainer(model, arguments, callbacks=[CopyGainCallback(tokenizer)])
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, rows: int = 16) -> None:
        self.rows = repeated_rows(tokenizer, rows)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Move ahead of the trackers, which would otherwise write each entry before it is whole.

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
        """Score the rows, and add the copy gain to the entry and to its copy in the history."""
        gain = copy_gain(kwargs["model"], self.rows)
        for entry in (kwargs["logs"], *state.log_history[-1:]):
            entry["copy_gain"] = gain
