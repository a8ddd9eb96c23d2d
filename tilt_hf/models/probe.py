"""This module defines a linear probe that predicts nearby words from a token's hidden state."""

from typing import Any, ClassVar, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_outputs import TokenClassifierOutput
from transformers.utils import can_return_tuple

from .arguments import refuse_unsupported
from .configuration_tilt import TiltConfig
from .encoder import TiltModel, TiltPreTrainedModel
from .loss import divide_by_item_count
from .packing import IGNORE, NO_COPY, HostCopy


class TiltForProbing(TiltPreTrainedModel):
    """An encoder with linear classifiers that predict nearby words from one token's vector.

    There is one classifier for each relative position in `config.probe_offsets`.
    """

    accepts_loss_kwargs = True
    remote_classes: ClassVar = {"AutoModel": "TiltForProbing"}

    def __init__(self, config: TiltConfig) -> None:
        if not config.probe_offsets:
            raise ValueError("A probe needs probe_offsets in its config, such as [-1, 0].")
        super().__init__(config)
        self.tilt = TiltModel(config)
        self.classifiers = nn.Linear(
            config.hidden_size, len(config.probe_offsets) * config.vocab_size
        )
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        columns: Tensor,
        labels: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        host_copy: HostCopy = NO_COPY,
        **kwargs: Any,
    ) -> TokenClassifierOutput:
        """Predict the words near one token in each row, and return the loss if there are labels.

        `columns` is [batch] and gives that token's position. `labels` is [batch, offsets], with the
        id of the word at each relative position in `config.probe_offsets`.
        """
        refuse_unsupported(self, kwargs)
        logits = self.score_neighbours(input_ids, attention_mask, columns, host_copy)
        loss = None
        if labels is not None:
            total = functional.cross_entropy(
                logits.flatten(0, 1), labels.flatten(), reduction="sum"
            )
            loss = divide_by_item_count(total, (labels != IGNORE).sum(), num_items_in_batch)
        return TokenClassifierOutput(loss=loss, logits=logits)

    def score_neighbours(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        columns: Tensor,
        host_copy: HostCopy = NO_COPY,
    ) -> Tensor:
        """Return logits for the words near one token in each row, as [batch, offsets, vocabulary].

        `columns` gives that token's position, and the offsets are relative to it. Unlike `forward`,
        this method is never wrapped in mixed precision by a trainer.
        """
        tokens, packing, _ = self._encode_rows(
            host_copy=host_copy, input_ids=input_ids, attention_mask=attention_mask
        )
        vectors = packing.unpack(tokens)[torch.arange(len(columns), device=columns.device), columns]
        return self.classifiers(vectors).unflatten(1, (-1, self.config.vocab_size)).float()

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise `NotImplementedError`, because the probe's classifiers have a fixed vocabulary."""
        raise NotImplementedError("A probe does not support resize_token_embeddings.")
