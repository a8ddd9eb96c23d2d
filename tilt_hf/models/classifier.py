"""This module defines the sequence classifier for tilt_hf's encoders."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.cache_utils import Cache
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils import can_return_tuple

from .arguments import read_extra_arguments, select_input
from .configuration_tilt import TiltConfig
from .encoder import OutputRecorder, TiltModel, TiltPreTrainedModel
from .layers import Dropout
from .loss import classification_loss, resolve_problem_type
from .packing import NO_COPY, HostCopy


class TiltForSequenceClassification(TiltPreTrainedModel):
    """A tilt_hf encoder with a linear head that classifies a text or predicts a number from it.

    The head reads the mean of a bidirectional encoder's outputs, or the last output of a causal
    one.

    Args:
        config: The encoder's type and sizes, and `num_labels`. Its `problem_type` chooses the loss.
            If that is None, it is inferred from `num_labels` and the labels, as in BERT.

    Examples:
        >>> import torch
        >>> from tilt_hf import TiltConfig, TiltForSequenceClassification
        >>> config = TiltConfig(vocab_size=105, hidden_size=32, num_labels=3)
        >>> model = TiltForSequenceClassification(config)
        >>> model(torch.tensor([[2, 7, 8]]), labels=torch.tensor([1])).logits.shape
        torch.Size([1, 3])
    """

    accepts_loss_kwargs = True
    remote_classes: ClassVar = {
        "AutoModelForSequenceClassification": "TiltForSequenceClassification"
    }

    def __init__(self, config: TiltConfig) -> None:
        super().__init__(config)
        self.tilt = TiltModel(config)
        self.dropout = Dropout(config.dropout)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        num_items_in_batch: Tensor | int | None = None,
        host_copy: HostCopy = NO_COPY,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        """Classify each row of a batch.

        It takes the arguments of `TiltModel.forward`, and the following ones.

        Args:
            labels: The class ids as [batch], with -100 for a row that has no label. For regression
                or multi-label classification, floats of the shape [batch, num_labels].
            num_items_in_batch: The number of labels in all the batches of this optimizer step.
                `Trainer` passes it.
            host_copy: A CPU copy of the batch. tilt_hf's training loops pass it, so that a step
                never has to wait for the GPU.

        Returns:
            An output with `logits` of the shape [batch, num_labels]. If there are labels, it also
                has the mean `loss`: the cross-entropy, the squared error or the binary
                cross-entropy.

        Raises:
            IndexError: If a token id is not below the config's `vocab_size`.
            TypeError: If an argument is not supported.
            ValueError: If the labels do not fit the `problem_type`, or a row packs several
                examples.
        """
        inputs = select_input(input_ids, inputs_embeds)
        cache = past_key_values if cache is None else cache
        is_unmasked = attention_mask is None and cache is None
        if is_unmasked and input_ids is not None and not self.config.bidirectional:
            attention_mask = _without_final_padding(input_ids, self.config.pad_token_id)
        tokens, packing, recorded = self._encode_rows(
            OutputRecorder(self.config, output_attentions, output_hidden_states),
            host_copy,
            input_ids=input_ids,
            attention_mask=attention_mask,
            inputs_embeds=inputs_embeds,
            cache=cache,
            position_ids=read_extra_arguments(self, inputs, position_ids, kwargs),
        )
        ones = tokens.new_ones(len(tokens), 1)
        if self.config.bidirectional:
            pooled = packing.unpack(tokens).sum(1) / packing.unpack(ones).sum(1).clamp(min=1)
        else:
            last_tokens = tokens * ones.index_fill_(0, packing.followed, 0)
            pooled = tokens.new_zeros(len(inputs), tokens.shape[1])
            pooled.index_add_(0, packing.rows, last_tokens)
        logits = self.classifier(self.dropout(pooled))
        loss = None
        if labels is not None:
            problem_type = resolve_problem_type(self.config, labels)
            loss = classification_loss(logits, labels, num_items_in_batch, problem_type)
        return SequenceClassifierOutput(loss=loss, logits=logits, **recorded)


def _without_final_padding(input_ids: Tensor, pad_token_id: int | None) -> Tensor | None:
    """Return an attention mask that hides each row's trailing pad tokens.

    The classifier then reads the last token that is not padding, as GPT-2's classifier does.
    """
    if pad_token_id is None:
        return None
    mask = (input_ids != pad_token_id).flip(1).cummax(1).values.flip(1)
    mask[:, 0] = True
    return mask
