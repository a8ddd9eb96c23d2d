"""`TransferTrainer`: a `Trainer` that trains around a frozen body, on ordinary datasets."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import (
    EvalPrediction,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_utils import EvalLoopOutput

from tilt_hf.adapters import Capabilities, ModelInputs, adapter_for
from tilt_hf.config.tasks import TASKS
from tilt_hf.data.batches import Batch
from tilt_hf.errors import require
from tilt_hf.models.packing import PaddedShape
from tilt_hf.tasks.likelihood import loss_metrics
from tilt_hf.tasks.registry import TASK_CLASSES
from tilt_hf.tokens import IGNORE
from tilt_hf.training.bodies.freezing import FrozenEncoderCallback
from tilt_hf.training.engine.kernels import training_kernels
from tilt_hf.training.transfer import defaults


class TransferTrainer(Trainer):
    """Train new embeddings and a head around a pretrained body, as `Trainer` trains any model.

    It freezes the body and checks afterwards that it has not changed. It tokenizes a column `text`,
    brings a collator and metrics for the task, and uses the fast loss of `transfer`, which is built
    on it. A language model's `eval_loss` is the mean over its tokens, and has an `eval_perplexity`.
    Checkpoints, resuming, the optimizer and the schedule are those of `TrainingArguments`.

    With a collator of your own, label smoothing or `compute_loss_func`, the loss is `Trainer`'s.

    Args:
        model: A model with its head, such as `transplant` returns, which is trained in place. Or a
            run, a folder or a Hub id, whose body is then transplanted under new embeddings.
        args: The usual `TrainingArguments`.
        data_collator: By default the task's: `DataCollatorForCausalLM`,
            `DataCollatorForClassification` or `DataCollatorForDependencyParsing`.
        train_dataset: Rows with `text` or `input_ids`, and a `label` to classify or to regress on.
            A pair's second text is in `text_pair`, and -1 is no class. To parse, the rows of
            `read_conllu`. It may be streamed. It is not changed.
        eval_dataset: The same, or a dict of such datasets.
        processing_class: The target's tokenizer.
        compute_loss_func: As in `Trainer`.
        compute_metrics: As in `Trainer`. By default, the scores that `transfer` reports.
        callbacks: As in `Trainer`.
        task: `"lm"`, `"classify"`, `"regress"` or `"parse"`. By default that of the model's head,
            or `"lm"`.
        freeze_encoder: Whether to freeze the body. By default it is frozen for `lm` and `parse`.
        trainable: Parts of a frozen body that still train, as for `FrozenEncoderCallback`.
        kwargs: The other arguments of `Trainer`, such as `optimizers`.

    Raises:
        TiltError: If the model does not fit the task, or a dataset lacks the task's columns.

    Examples:
        >>> trainer = TransferTrainer(
        ...     "runs/nesting",
        ...     TrainingArguments("runs/english", learning_rate=1e-2),
        ...     train_dataset=dataset["train"],
        ...     eval_dataset=dataset["validation"],
        ...     processing_class=tokenizer,
        ... )
        >>> trainer.train()
        >>> trainer.evaluate()["eval_perplexity"]
    """

    data_collator: Callable[[list[Any]], Any]

    def __init__(
        self,
        model: PreTrainedModel | str | os.PathLike[str],
        args: TrainingArguments | None = None,
        data_collator: Callable[[list[Any]], Batch] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        compute_loss_func: Callable[..., torch.Tensor] | None = None,
        compute_metrics: Callable[[EvalPrediction], Mapping[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        *,
        task: str | None = None,
        freeze_encoder: bool | None = None,
        trainable: str | Iterable[str] = (),
        **kwargs: Any,
    ) -> None:
        args = copy.copy(args or TrainingArguments())
        if isinstance(model, str | os.PathLike):
            task = task or "lm"
            model = defaults.transplant_saved_model(
                model, task, processing_class, train_dataset, args.seed
            )
        self.task_name = task or defaults.infer_task(model)
        self.task_class = TASK_CLASSES[self.task_name]

        has_plain_batches = self._supports_fast_loss(data_collator)
        if data_collator is None:
            processing_class = defaults.add_pair_separator_if_needed(
                processing_class, train_dataset, eval_dataset
            )
            data_collator = defaults.default_collator(
                self.task_name, processing_class, model.config
            )
            compute_metrics = compute_metrics or defaults.default_metrics(
                self.task_name, data_collator, model.config
            )
            args.remove_unused_columns = False  # the collator picks its own
        self._tokenize = self._build_tokenize_function(processing_class, model.config)

        if TASKS[self.task_name].frozen if freeze_encoder is None else freeze_encoder:
            self.freezer: FrozenEncoderCallback | None = FrozenEncoderCallback(trainable)
            callbacks = [self.freezer, *(callbacks or ())]
        else:
            require(not trainable, "trainable names parts of a frozen body, but none is frozen.")
            self.freezer = None

        self.has_fast_loss = (
            has_plain_batches
            and not (compute_loss_func or args.label_smoothing_factor or args.n_gpu > 1)
            and self._can_compute_loss(model, args)
        )
        if self.has_fast_loss:
            self.adapter = adapter_for(model.config, self._capabilities(model))
        self._eval_sums: list[torch.Tensor] = []  # of each row: its loss and its targets
        super().__init__(
            model,
            args,
            data_collator=data_collator,
            train_dataset=self._tokenize(train_dataset),
            eval_dataset=self._tokenize(eval_dataset),
            processing_class=processing_class,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            callbacks=callbacks,
            **kwargs,
        )
        if self.has_fast_loss:
            self.model_accepts_loss_kwargs = True  # so that it counts the targets of each update

    # `transfer` knows more about its data and its model, and so overrides the next seven methods.

    def _supports_fast_loss(self, data_collator: object) -> bool:
        """Return whether the collator's batches hold only what the fast loss reads."""
        return data_collator is None

    def _build_tokenize_function(
        self, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
    ) -> Callable[[Any], Any]:
        return lambda rows: defaults.tokenize_dataset(rows, self.task_name, tokenizer, config)

    def _can_compute_loss(self, model: PreTrainedModel, args: TrainingArguments) -> bool:
        return defaults.has_plain_loss(model, self.task_name, args)

    def _capabilities(self, model: PreTrainedModel) -> Capabilities:
        return defaults.probe_capabilities(model, self.task_class.is_lm)

    def _padded_shape(self, batch: Batch) -> PaddedShape | None:
        """Return the shape to pad a training batch to, if any."""
        return None

    def _kernels(self) -> AbstractContextManager[object]:
        return training_kernels(self.model, has_few_shapes=False)

    def _training_inputs(
        self, collate: Callable[[list[Any]], Batch], rows: list[Any]
    ) -> ModelInputs:
        """Return the batch of these rows, with what the fast loss needs."""
        batch = collate(rows)
        shape = self._padded_shape(batch)
        return self.task_class.training_inputs(self.adapter, self.model, batch, shape)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return the usual loader, whose batches also have what the fast loss needs."""
        if not self.has_fast_loss:
            return super().get_train_dataloader()
        collate = self.data_collator
        self.data_collator = partial(self._training_inputs, collate)
        try:
            return super().get_train_dataloader()
        finally:
            self.data_collator = collate

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader[Any]:
        return super().get_eval_dataloader(self._tokenize(eval_dataset))

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader[Any]:
        return super().get_test_dataloader(self._tokenize(test_dataset))

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if not self.has_fast_loss:
            return super().training_step(*args, **kwargs)
        with self._kernels():
            return super().training_step(*args, **kwargs)

    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: ModelInputs,
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> Any:
        """Return the loss summed over the batch, divided by the targets of the whole update."""
        if not (self.has_fast_loss and model.training) or num_items_in_batch is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss = self.task_class.loss(self.adapter, self.model, model, inputs, num_items_in_batch)
        # The gradient is averaged over the processes, though the count is already that of all.
        return loss * (self.args.world_size if self.args.average_tokens_across_devices else 1)

    def prediction_step(
        self,
        model: torch.nn.Module,
        inputs: Batch,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Any, Any, Any]:
        if self.has_fast_loss and self.task_class.is_lm:
            batch = {name: tensor.cpu() for name, tensor in inputs.items()}
            with torch.no_grad():
                losses = self.adapter.score_tokens(self.model, batch)[0].sum(1)
            sums = torch.stack([losses, (batch["labels"] != IGNORE).sum(1)], dim=1).float()
            self._eval_sums.append(
                self.accelerator.gather_for_metrics(sums.to(self.args.device)).cpu()
            )
            if prediction_loss_only:  # which needs no logits
                return None, None, None
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def evaluation_loop(
        self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        """Replace a language model's mean of the batches' losses by the mean over tokens."""
        self._eval_sums = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._eval_sums:
            losses, counts = torch.cat(self._eval_sums).double().T
            scores = loss_metrics(losses.tolist(), int(counts.sum()))
            for name in ("loss", "perplexity"):
                output.metrics[f"{metric_key_prefix}_{name}"] = scores[name]
        return output
