"""This module defines `TransferTrainer`, a `Trainer` that can keep pretrained layers frozen."""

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
    """This `Trainer` trains new embeddings and a new head around a pretrained body.

    The body is the whole model except its embeddings and head. The trainer can freeze it, and then
    checks after training that it has not changed. It also tokenizes a `text` column, supplies the
    task's collator and metrics, and uses the same fast loss as `transfer`. Checkpoints, resuming,
    the optimizer and the schedule follow `TrainingArguments` as usual.

    For a language model, `eval_loss` is the mean over all tokens, and `eval_perplexity` is reported
    too. With your own collator, label smoothing or `compute_loss_func`, the trainer uses the
    ordinary loss of `Trainer`.

    Args:
        model: A model with a head, such as `transplant` returns, which is trained in place. It may
            also be a `RunResult`, a folder or a Hub id, whose body then gets new embeddings and a
            new head.
        args: The usual `TrainingArguments`.
        data_collator: The collator. The default depends on the task: `DataCollatorForCausalLM`,
            `DataCollatorForClassification` or `DataCollatorForDependencyParsing`.
        train_dataset: A dataset, streamed or not, with the column `text` or `input_ids`.
            Classification and regression also need `label`, in which the class -1 means "no label",
            and take the second text of a pair from `text_pair`. Parsing needs the rows that
            `read_conllu` returns. The dataset is not modified.
        eval_dataset: A dataset with the same columns, or a dict of such datasets.
        processing_class: The tokenizer for the datasets.
        compute_loss_func: A custom loss function, as in `Trainer`.
        compute_metrics: A function that computes metrics, as in `Trainer`. The default computes the
            scores that `transfer` reports.
        callbacks: A list of callbacks, as in `Trainer`.
        task: `"lm"`, `"classify"`, `"regress"` or `"parse"`. By default it follows from the model's
            head, and is `"lm"` if `model` is a folder or a Hub id.
        freeze_encoder: Whether to freeze the body. By default it is frozen for `lm` and `parse`.
        trainable: The parts of a frozen body that still train, as for `FrozenEncoderCallback`.
        kwargs: The other arguments of `Trainer`, such as `optimizers`.

    Raises:
        TiltError: If the model does not fit the task, or a dataset lacks the task's columns.

    Examples:
        >>> from transformers import TrainingArguments
        >>> from tilt_hf import TransferTrainer, language_tokenizer, load_artlang, pretrain
        >>> model = pretrain("dyck", "runs/dyck", preset="tiny", max_steps=20)
        >>> data = load_artlang("markov", vocab_size=50, num_sentences=500, num_held_out=50)
        >>> trainer = TransferTrainer(
        ...     model,
        ...     TrainingArguments("runs/markov-trainer", learning_rate=1e-2, max_steps=20),
        ...     train_dataset=data["train"],
        ...     eval_dataset=data["validation"],
        ...     processing_class=language_tokenizer("markov", vocab_size=50),
        ... )
        >>> output = trainer.train()
        >>> perplexity = trainer.evaluate()["eval_perplexity"]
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
            args.remove_unused_columns = False  # The collator picks the columns that it needs.
        self._tokenize = self._build_tokenize_function(processing_class, model.config)

        if TASKS[self.task_name].frozen if freeze_encoder is None else freeze_encoder:
            self.freezer: FrozenEncoderCallback | None = FrozenEncoderCallback(trainable)
            callbacks = [self.freezer, *(callbacks or ())]
        else:
            require(
                not trainable,
                "trainable names the parts of a frozen body that should still train, but the "
                "body is not frozen. Pass freeze_encoder=True, or remove trainable.",
            )
            self.freezer = None

        self.has_fast_loss = (
            has_plain_batches
            and not (compute_loss_func or args.label_smoothing_factor or args.n_gpu > 1)
            and self._can_compute_loss(model, args)
        )
        if self.has_fast_loss:
            self.adapter = adapter_for(model.config, self._capabilities(model))
        # Each tensor holds the summed loss and the number of targets of each row in a batch.
        self._eval_sums: list[torch.Tensor] = []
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
            # This makes `Trainer` count the targets of each optimizer step.
            self.model_accepts_loss_kwargs = True

    # `RunTrainer` knows more about its data and model, so it overrides the next seven methods.

    def _supports_fast_loss(self, data_collator: object) -> bool:
        """Return whether tilt_hf's faster loss can replace the model's own with this collator.

        That is so only for the default collator, since the batches of another may have any format.
        """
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
        """Collate the rows, and add the inputs that tilt_hf's own, faster loss function needs."""
        batch = collate(rows)
        shape = self._padded_shape(batch)
        return self.task_class.training_inputs(self.adapter, self.model, batch, shape)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Return `Trainer`'s data loader, with extra inputs for tilt_hf's own loss function."""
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
        """Return the batch's summed loss, divided by the number of labels in the optimizer step."""
        if not (self.has_fast_loss and model.training) or num_items_in_batch is None:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss = self.task_class.loss(self.adapter, self.model, model, inputs, num_items_in_batch)
        # DDP averages the gradient over processes, but the target count already covers all of them.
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
            if prediction_loss_only:  # The loss is already recorded, so no logits are needed.
                return None, None, None
        return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)

    def evaluation_loop(
        self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any
    ) -> EvalLoopOutput:
        """Evaluate as `Trainer` does, but average a language model's loss over tokens.

        `Trainer` averages the losses of the batches, so its result depends on the batch size.
        """
        self._eval_sums = []
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **kwargs)
        if self._eval_sums:
            losses, counts = torch.cat(self._eval_sums).double().T
            scores = loss_metrics(losses.tolist(), int(counts.sum()))
            for name in ("loss", "perplexity"):
                output.metrics[f"{metric_key_prefix}_{name}"] = scores[name]
        return output
