"""A linear classifier of whole sequences."""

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
    """Reads the mean of a bidirectional encoder's outputs, or the last output of a causal one.

    Args:
        config: The encoder's kind and shape, with `num_labels`. Its `problem_type` chooses the
            loss. If that is None, it follows from `num_labels` and the labels, as in BERT.

    Examples:
        >>> model = TiltForSequenceClassification(TiltConfig(num_labels=1))  # a regression
        >>> batch = tokenizer(["a b"], ["c"], return_tensors="pt")
        >>> loss = model(**batch, labels=torch.tensor([1.5])).loss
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
        """Classify each row. It takes the arguments of `TiltModel.forward`, and those below.

        Args:
            labels: [batch] of classes, where -100 is no label. For a regression, or for several
                labels a row, [batch, num_labels] of numbers.
            num_items_in_batch: The number of labels in the whole update, which `Trainer` passes.
            host_copy: The batch on the host, with which a step never waits for a GPU.

        Returns:
            `logits` as [batch, num_labels], and with labels the mean `loss`: the cross-entropy, the
            squared error or the binary cross-entropy.

        Raises:
            IndexError: If an id is beyond the config's `vocab_size`.
            TypeError: If an argument is not supported.
            ValueError: If the labels do not fit the `problem_type`, or a row has several sentences.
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
    """Return a mask up to each row's last token that is not padding, which GPT-2 also reads."""
    if pad_token_id is None:
        return None
    mask = (input_ids != pad_token_id).flip(1).cummax(1).values.flip(1)
    mask[:, 0] = True
    return mask
