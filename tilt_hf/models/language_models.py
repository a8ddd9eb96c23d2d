"""The causal and the masked language-modelling head."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin
from transformers.modeling_outputs import CausalLMOutput, MaskedLMOutput
from transformers.utils import can_return_tuple

from .configuration_tilt import TiltConfig
from .encoder import Recorder, TiltModel, TiltPreTrainedModel, packing_of
from .loss import IGNORE, padded_targets, per_item, summed_loss, token_losses
from .packing import Packing, Shape, send


@dataclass(frozen=True)
class Targets:
    """Which token predicts which word. Made ahead on the host, it spares a step every wait."""

    packing: Packing
    predictors: Tensor  # [targets and spare ones] among the packed tokens
    places: Tensor  # [targets] the packed token that each label belongs to
    words: Tensor  # [targets and spare ones]

    def to(self, device: torch.device, non_blocking: bool = True) -> "Targets":
        device = torch.device(device)
        tensors = (self.predictors, self.places, self.words)
        return Targets(self.packing.to(device), *(send(part, device) for part in tensors))


class TiltLanguageModel(TiltPreTrainedModel):
    """An output layer tied to the embeddings. A subclass says which token predicts which label."""

    _tied_weights_keys: ClassVar = {"lm_head.weight": "tilt.embeddings.weight"}
    accepts_loss_kwargs = True
    output_class: type[CausalLMOutput | MaskedLMOutput]

    def __init__(self, config: TiltConfig) -> None:
        super().__init__(config)
        self.tilt = TiltModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size)
        self.post_init()

    def _predictors(self, labels: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        """The packed tokens that predict, and the packed tokens whose labels they predict."""
        raise NotImplementedError

    def targets(
        self, attention_mask: Tensor | None, labels: Tensor, shape: Shape | None = None
    ) -> Targets:
        """The batch's `targets` for `forward`, on the host."""
        packing = packing_of(labels, attention_mask, self.device, shape)
        labels = packing.pack(labels.cpu())
        predictors, places = self._predictors(labels, packing)
        predictors, words = padded_targets(
            predictors, labels[places], shape.targets if shape else 0
        )
        return Targets(packing, predictors, places, words)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        logits_to_keep: int = 0,
        num_items_in_batch: Tensor | int | None = None,
        targets: Targets | None = None,
    ) -> CausalLMOutput | MaskedLMOutput:
        """`labels` is [batch, length], lined up with the input, and -100 where there is no target.

        Padding is never a target. In training mode with labels, the logits are never formed, and
        `.logits` is None. `targets`, if it was made ahead, stands for the mask and the labels.
        """
        if targets is None and labels is not None:
            targets = self.targets(attention_mask, labels).to(self.device)
        recorder = Recorder(self.config, output_attentions, output_hidden_states)
        tokens, packing = self.tilt.encode(
            input_ids,
            attention_mask,
            inputs_embeds,
            trace=recorder.trace,
            packing=targets.packing if targets else None,
        )
        loss = logits = None
        if targets is not None:
            hidden, head = tokens.index_select(0, targets.predictors), self.lm_head
            total = summed_loss(hidden, head.weight, head.bias, targets.words)
            loss = per_item(total, len(targets.places), num_items_in_batch)
        if targets is None or not self.training:
            logits = self.lm_head(packing.unpack(tokens)[:, -logits_to_keep:])
        return self.output_class(loss=loss, logits=logits, **recorder.outputs(tokens, packing))

    @torch.no_grad()
    def score_tokens(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each label's loss, and whether it was the likeliest word, without holding the logits.

        Both are [batch, length], at the label's own position, and zero where there is no target.
        """
        targets, head = self.targets(attention_mask, labels).to(self.device), self.lm_head
        tokens, packing = self.tilt.encode(input_ids, packing=targets.packing)
        scores = token_losses(tokens[targets.predictors], head.weight, head.bias, targets.words)
        losses, correct = (
            packing.unpack(part.new_zeros(len(tokens)).index_copy_(0, targets.places, part))
            for part in scores
        )
        return losses, correct


class TiltForCausalLM(TiltLanguageModel, GenerationMixin):
    """Predicts each next token. Labels are shifted inside, as in every `transformers` model."""

    output_class = CausalLMOutput
    remote_classes: ClassVar = {"AutoModelForCausalLM": "TiltForCausalLM"}

    def __init__(self, config: TiltConfig) -> None:
        if config.bidirectional:
            raise ValueError(
                "A bidirectional encoder sees the word that it should predict, so it cannot be a "
                "causal language model. Use an encoder pretrained with the objective clm."
            )
        super().__init__(config)

    def _predictors(self, labels: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        predictors = packing.followed[labels[packing.followed + 1] != IGNORE]
        return predictors, predictors + 1

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        """There is no cache: each step reads the whole prefix, whatever `use_cache` says."""
        asked = ("output_attentions", "output_hidden_states")
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask, "logits_to_keep": 1}
        return inputs | {name: kwargs.get(name) for name in asked}


class TiltForMaskedLM(TiltLanguageModel):
    """Predicts the labelled positions. Only those reach the output layer."""

    output_class = MaskedLMOutput
    remote_classes: ClassVar = {"AutoModelForMaskedLM": "TiltForMaskedLM"}

    def __init__(self, config: TiltConfig) -> None:
        if not config.bidirectional:
            raise ValueError(
                "A masked language model needs an encoder that sees both sides. Use "
                "TiltConfig(bidirectional=True), or an encoder pretrained with the objective mlm."
            )
        super().__init__(config)

    def _predictors(self, labels: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        masked = (labels != IGNORE).nonzero().squeeze(1)
        return masked, masked
