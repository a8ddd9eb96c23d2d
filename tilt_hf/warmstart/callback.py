"""This module defines the `Trainer` callbacks that go with a warm start."""

import inspect
import traceback
from typing import Any

from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from transformers import (
    PreTrainedTokenizerBase,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)
from transformers.trainer_callback import CallbackHandler

from tilt_hf.errors import require
from tilt_hf.tasks.retrieval import copy_gain, repeated_rows
from tilt_hf.training.engine.tied_tables import TiedTables, tied_tables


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


class TiedEmbeddingsCallback(TrainerCallback):
    """Keeps a model's separate output layer equal to its embeddings, under any optimizer.

    `warm_start` makes the two equal, and a model with a large vocabulary forgets how to copy if
    they drift apart. With this callback they train as one matrix, and the model's config does not
    change. You do not need it with `muon_optimizer`, which does the same.

    Examples:
        >>> from transformers import Trainer
        >>> from tilt_hf import TiedEmbeddingsCallback
        >>> trainer = Trainer(model, arguments, callbacks=[TiedEmbeddingsCallback()])
    """

    _tables: TiedTables | None = None

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Find the two matrices, and raise a `TiltError` unless they can be kept equal."""
        model = kwargs["model"]
        self._tables = None
        if model.get_output_embeddings().weight is model.get_input_embeddings().weight:
            return
        sharding = (DistributedType.DEEPSPEED, DistributedType.FSDP)
        require(
            AcceleratorState().distributed_type not in sharding,
            "TiedEmbeddingsCallback does not work under DeepSpeed or FSDP, which shard the "
            "embeddings. Launch with DDP, or set tie_word_embeddings=True in the model's config.",
        )
        self._tables = tied_tables(model, tie=None, relative_epsilon=0)
        require(
            self._tables is not None,
            "TiedEmbeddingsCallback needs an output layer that starts equal to the embeddings, as "
            "it does after warm_start, and both must train on the same device. To tie a model "
            "that trains from scratch, set tie_word_embeddings=True in its config.",
        )

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Add the output layer's gradient to that of the embeddings."""
        if self._tables:
            self._tables.before_step(kwargs["optimizer"].param_groups)

    def on_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Copy the updated embeddings to the output layer."""
        if self._tables:
            self._tables.copy_to_output()
