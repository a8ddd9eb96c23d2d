"""This module defines the base class of tilt_hf's language models, and `TiltForMaskedLM`."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_outputs import MaskedLMOutput
from transformers.utils import ModelOutput, can_return_tuple

from .arguments import (
    read_extra_arguments,
    require_counted_targets,
    require_right_padding,
    require_sentence_marks,
    select_input,
)
from .caching import CACHE_NAME
from .configuration_tilt import TiltConfig
from .encoder import OutputRecorder, TiltModel, TiltPreTrainedModel
from .layers import is_unmodified
from .loss import (
    divide_by_item_count,
    head_loss,
    head_scores,
    is_plain_head,
    summed_cross_entropy,
    weighted_mean_loss,
)
from .matmul import linear_of_few_rows
from .outputs import DeferredLogits, TrainingOutput
from .packing import IGNORE, Packing, PaddedShape, pad_targets, require_in_vocabulary, to_device


@dataclass(frozen=True)
class PreparedTargets:
    """The indices that say which token of a batch predicts which label.

    They are computed in advance on the CPU, so that a training step never waits for the GPU.
    `predictors` holds the tokens' indices and `words` holds the labels. Both may end in padding
    entries, which the loss ignores.
    """

    packing: Packing
    predictors: Tensor  # [padded targets] the packed token that predicts each label
    label_indices: Tensor  # [targets] the packed token that each label belongs to
    words: Tensor  # [padded targets] the labels

    def to(self, device: torch.device, non_blocking: bool = True) -> "PreparedTargets":
        device = torch.device(device)
        tensors = (self.predictors, self.label_indices, self.words)
        return PreparedTargets(
            self.packing.to(device), *(to_device(part, device) for part in tensors)
        )


class TiltLanguageModel(TiltPreTrainedModel):
    """The base class of the causal and masked language models, which adds a tied output layer.

    A training step takes a fast path, which skips the padding and never holds all the logits in
    memory. That path reads the output layer's weights directly. If the layer has a LoRA adapter or
    a hook, or the call is not a training step, the modules are called in the ordinary way.
    """

    _tied_weights_keys: ClassVar = {"lm_head.weight": "tilt.embeddings.weight"}
    accepts_loss_kwargs = True
    output_class: type[ModelOutput]
    shifts_labels: ClassVar[bool]  # whether a label is predicted by the token before it

    def __init__(self, config: TiltConfig) -> None:
        super().__init__(config)
        self.tilt = TiltModel(config)
        self.tilt.feeds_output_layer = True
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def targets(
        self, attention_mask: Tensor | None, labels: Tensor, shape: PaddedShape | None = None
    ) -> PreparedTargets:
        """Compute on the CPU which token predicts each label, as the `targets` of `forward`.

        Args:
            attention_mask: A [batch, length] mask with 0 on padding, or None if there is none.
            labels: The labels, as in `forward`.
            shape: The fixed sizes to pad the batch to, if any.

        Returns:
            The value to pass to `forward` as `targets`.

        Raises:
            IndexError: If a label is not below the config's `vocab_size`.
            ValueError: If the mask and the labels have different shapes.
        """
        packing = Packing.of(labels, attention_mask, None, shape, self.device)
        return self._targets(packing, labels, self.shifts_labels, shape.targets if shape else 0)

    def _targets(
        self, packing: Packing, labels: Tensor, shifts: bool, min_count: int = 0
    ) -> PreparedTargets:
        if labels.shape != packing.shape:
            raise ValueError(
                f"labels must have the same shape as the input, which is {list(packing.shape)}, "
                f"but its shape is {list(labels.shape)}."
            )
        labels = packing.pack(labels.cpu()).long()
        predictors, label_indices = (
            packing.neighbours() if shifts else [torch.arange(len(labels))] * 2
        )
        words = labels.index_select(0, label_indices)
        chosen = (words != IGNORE).nonzero().squeeze(1)
        predictors, label_indices, words = (
            part.index_select(0, chosen) for part in (predictors, label_indices, words)
        )
        size = getattr(self.lm_head, "out_features", self.config.vocab_size)
        require_in_vocabulary(words, size, "labels")
        predictors, words = pad_targets(predictors, words, min_count)
        return PreparedTargets(packing, predictors, label_indices, words)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: Tensor | int | None = None,
        targets: PreparedTargets | None = None,
        position_ids: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Compute the logits, and the loss if there are labels.

        It takes the arguments of `TiltModel.forward`, and the following ones.

        Args:
            labels: The word ids to predict, as [batch, length], with -100 where there is no target.
                Padding is never a target.
            logits_to_keep: The number of final positions to compute logits for, or a tensor of the
                positions' indices. 0 means all positions.
            num_items_in_batch: The number of targets in all the batches of this optimizer step.
                `Trainer` passes it.
            targets: The result of the `targets` method for this batch. With it, a training step
                never waits for the GPU, and returns no logits.
            kwargs: These may include `shift_labels`, which are labels that are already shifted to
                the position of the token that predicts them.

        Returns:
            An output with `logits` of the shape [batch, length, vocabulary]. If there are labels,
            it also has `loss`, the mean cross-entropy.

        Raises:
            IndexError: If a token id or a label is not below the config's `vocab_size`.
            TypeError: If an argument is not supported.
            ValueError: If the shapes disagree, or a cache cannot be used with this input. Under
                `Trainer`, also if the batch has no start or end token, or if `Trainer` would count
                its padding in the loss.
        """
        inputs = select_input(input_ids, inputs_embeds)
        shift_labels = kwargs.pop("shift_labels", None)
        position_ids = read_extra_arguments(self, inputs, position_ids, kwargs)
        cache = past_key_values if cache is None else cache
        logit_positions = (
            slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep
        )

        is_prepared = targets is not None
        counted_labels = None
        labels = labels if shift_labels is None else shift_labels
        if targets is None and labels is not None:
            shifts = self.shifts_labels and shift_labels is None
            mask = attention_mask
            if cache is not None and mask is not None:
                mask = mask[:, -inputs.shape[1] :]
            packing = Packing.of(inputs, mask, position_ids)
            targets = self._targets(packing, labels, shifts).to(inputs.device)
            counted_labels = labels[:, int(shifts) :]
        if isinstance(num_items_in_batch, Tensor) and not is_prepared:  # `Trainer` is the caller.
            require_sentence_marks(self.config, input_ids)
            if targets is not None and counted_labels is not None:
                require_counted_targets(counted_labels, len(targets.words), num_items_in_batch)
            elif self.shifts_labels:
                require_right_padding(attention_mask)

        is_step = self.training and cache is None and not use_cache
        if targets is not None and is_step and self._can_skip_logits(is_prepared):
            recorder = OutputRecorder(self.config, output_attentions, output_hidden_states)
            packing = targets.packing
            vectors = self.tilt.embed(packing, input_ids, inputs_embeds, check_ids=not is_prepared)
            tokens = self.tilt.encode(vectors, packing, recorder.trace, is_prepared)
            predicting = tokens.index_select(0, targets.predictors)
            total = head_loss(self.lm_head, predicting, targets.words)
            loss = _mean_loss(total, targets, counted_labels, num_items_in_batch)
            deferred = (
                None
                if is_prepared
                else DeferredLogits(tokens, packing, self.lm_head, logit_positions)
            )
            return TrainingOutput(loss, deferred, **recorder.outputs(tokens, packing))

        if cache is None and use_cache is None and targets is None:
            cache = self._default_cache()
        output = self.tilt(
            input_ids,
            attention_mask,
            inputs_embeds,
            output_attentions,
            output_hidden_states,
            position_ids=position_ids,
            use_cache=use_cache or None,  # False would mark this as a call from a trainer.
            cache=cache,
            return_dict=True,
        )
        fields = dict(output)
        states = fields.pop("last_hidden_state")
        if targets is None:
            if use_cache and CACHE_NAME in fields and is_plain_head(self.lm_head):
                logits = linear_of_few_rows(
                    states[:, logit_positions], self.lm_head.weight, self.lm_head.bias
                )
            else:
                logits = self.lm_head(states[:, logit_positions])
            return self.output_class(logits=logits, **fields)
        logits = self.lm_head(states)
        predicting = logits.flatten(0, 1).index_select(0, targets.packing.cells[targets.predictors])
        total = summed_cross_entropy(predicting, targets.words)
        loss = _mean_loss(total, targets, counted_labels, num_items_in_batch)
        return self.output_class(loss=loss, logits=logits[:, logit_positions], **fields)

    def _can_skip_logits(self, is_prepared: bool) -> bool:
        """Return whether this call may compute its loss in chunks, never holding all the logits."""
        if not (is_unmodified(self.tilt, TiltModel) and is_plain_head(self.lm_head)):
            return False
        # Neither the compiler nor `DataParallel` can handle logits that are computed later.
        is_wrapped = torch.compiler.is_compiling() or getattr(self, "_is_replica", False)
        return is_prepared or not is_wrapped

    def _default_cache(self) -> Cache | None:
        """Return the key-value cache to use if the caller passes neither one nor `use_cache`."""
        return None

    @torch.no_grad()
    def score_tokens(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute each label's loss, without holding all the logits in memory.

        Args:
            input_ids: The token ids, as [batch, length].
            attention_mask: A [batch, length] mask with 0 on padding.
            labels: The word ids to predict, as in `forward`.

        Returns:
            Each label's loss, and whether the model ranked it first. Both are [batch, length], with
            each value at its label's position, and zero where there is no target.
        """
        targets = self.targets(attention_mask, labels).to(self.device)
        packing = targets.packing
        if is_unmodified(self.tilt, TiltModel):
            tokens = self.tilt.encode(self.tilt.embed(packing, input_ids), packing)
        else:
            tokens = packing.pack(self.tilt(input_ids, attention_mask)[0])
        scores = head_scores(self.lm_head, tokens[targets.predictors], targets.words)
        losses, correct = (
            packing.unpack(part.new_zeros(len(tokens)).index_copy_(0, targets.label_indices, part))
            for part in scores
        )
        return losses, correct


def _mean_loss(
    total: Tensor,
    targets: PreparedTargets,
    labels: Tensor | None,
    num_items_in_batch: Tensor | int | None,
) -> Tensor:
    """Turn a batch's summed loss into its share of the mean loss under gradient accumulation.

    `num_items_in_batch` is the number of labels in all the batches of the optimizer step. Pass this
    batch's `labels` if `Trainer` counted that number, because it may count labels that the loss
    ignores. Pass None if one of tilt_hf's own training loops counted it.
    """
    if labels is None:
        return divide_by_item_count(total, len(targets.label_indices), num_items_in_batch)
    return weighted_mean_loss(total, len(targets.label_indices), labels, num_items_in_batch)


class TiltForMaskedLM(TiltLanguageModel):
    """A language model that predicts masked tokens with a bidirectional tilt_hf encoder.

    Args:
        config: The encoder's type and sizes, with `bidirectional=True`.

    Raises:
        ValueError: If the encoder is causal.

    Examples:
        >>> import torch
        >>> from tilt_hf import TiltConfig, TiltForMaskedLM
        >>> model = TiltForMaskedLM(TiltConfig(vocab_size=105, hidden_size=32, bidirectional=True))
        >>> model(torch.tensor([[2, 7, 4, 3]])).logits.shape  # 4 is the id of <mask>
        torch.Size([1, 4, 105])
    """

    output_class = MaskedLMOutput
    shifts_labels = False
    remote_classes: ClassVar = {"AutoModelForMaskedLM": "TiltForMaskedLM"}

    def __init__(self, config: TiltConfig) -> None:
        if not config.bidirectional:
            raise ValueError(
                "A masked language model needs a bidirectional encoder. Use "
                "TiltConfig(bidirectional=True), or an encoder pretrained with the objective mlm."
            )
        super().__init__(config)
