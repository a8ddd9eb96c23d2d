"""The encoder with its embeddings, and the two language-modelling heads."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput, MaskedLMOutput
from transformers.utils import can_return_tuple

from .configuration_tilt import TiltConfig
from .layers import Trace
from .loss import IGNORE, per_item, summed_loss, token_losses
from .lstm import LstmEncoder
from .packing import Packing
from .transformer import TransformerEncoder


class TiltPreTrainedModel(PreTrainedModel):
    config_class = TiltConfig
    config: TiltConfig
    base_model_prefix = "tilt"
    _supports_sdpa = True

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=module.embedding_dim**-0.5)
        elif isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
            init.zeros_(module.bias)
        elif isinstance(module, nn.Linear | nn.LSTM):
            for parameter in module.parameters():
                (init.xavier_uniform_ if parameter.ndim == 2 else init.zeros_)(parameter)

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Also lets `AutoModel` find the bare encoder of any head, where tilt_hf is absent."""
        self.config.auto_map = {"AutoModel": "modeling_tilt.TiltModel"}
        super().save_pretrained(*args, **kwargs)


class TiltModel(TiltPreTrainedModel):
    """Word embeddings under `encoder`, the body that transfers. Padding comes out as zeros."""

    def __init__(self, config: TiltConfig) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.encoder = build_encoder(config)
        self.post_init()

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embeddings = value

    def encode(
        self,
        input_ids: Tensor | None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        trace: Trace | None = None,
    ) -> tuple[Tensor, Packing]:
        """The output at the real tokens alone, as [tokens, width], and where they came from."""
        inputs = inputs_embeds if input_ids is None else input_ids
        if inputs is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        if attention_mask is None:
            attention_mask = torch.ones(inputs.shape[:2], dtype=torch.bool)
        if attention_mask.ndim != 2 or attention_mask.shape != inputs.shape[:2]:
            raise ValueError(
                f"Expected inputs and an attention_mask of the same [batch, length], but got "
                f"{list(inputs.shape)} and {list(attention_mask.shape)}."
            )
        packing = Packing(attention_mask, inputs.device)
        tokens = packing.pack(inputs)
        if input_ids is not None:
            tokens = self.embeddings(tokens)
        return self.encoder(tokens * math.sqrt(self.config.hidden_size), packing, trace), packing

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
    ) -> BaseModelOutput:
        recorder = Recorder(self.config, output_attentions, output_hidden_states)
        tokens, packing = self.encode(input_ids, attention_mask, inputs_embeds, recorder.trace)
        return BaseModelOutput(packing.unpack(tokens), **recorder.outputs(tokens, packing))


def build_encoder(config: TiltConfig) -> nn.Module:
    return LstmEncoder(config) if config.encoder == "lstm" else TransformerEncoder(config)


class Recorder:
    """Turns `output_attentions` and `output_hidden_states` into the fields of a model's output."""

    def __init__(self, config: TiltConfig, attentions: bool | None, states: bool | None) -> None:
        attentions = config.output_attentions if attentions is None else attentions
        self.states = config.output_hidden_states if states is None else states
        self.trace = Trace(bool(attentions)) if attentions or self.states else None

    def outputs(self, tokens: Tensor, packing: Packing) -> dict[str, Any]:
        if self.trace is None:
            return {}
        states = (*self.trace.hidden_states, tokens)
        return {
            "hidden_states": tuple(map(packing.unpack, states)) if self.states else None,
            "attentions": tuple(self.trace.attentions) or None,  # an LSTM has none
        }


class TiltLanguageModel(TiltPreTrainedModel):
    """An output layer tied to the embeddings. A subclass says which token predicts which label."""

    _tied_weights_keys = {"lm_head.weight": "tilt.embeddings.weight"}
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
    ) -> CausalLMOutput | MaskedLMOutput:
        """`labels` is [batch, length], lined up with the input, and -100 where there is no target.

        Padding is never a target. In training mode with labels, the logits are never formed, and
        `.logits` is None.
        """
        recorder = Recorder(self.config, output_attentions, output_hidden_states)
        tokens, packing = self.tilt.encode(input_ids, attention_mask, inputs_embeds, recorder.trace)
        loss = logits = None
        if labels is not None:
            labels = packing.pack(labels)
            predictors, targets = self._predictors(labels, packing)
            hidden, head = tokens.index_select(0, predictors), self.lm_head
            total = summed_loss(hidden, head.weight, head.bias, labels[targets])
            loss = per_item(total, len(targets), num_items_in_batch)
        if labels is None or not self.training:
            logits = self.lm_head(packing.unpack(tokens)[:, -logits_to_keep:])
        return self.output_class(loss=loss, logits=logits, **recorder.outputs(tokens, packing))

    @torch.no_grad()
    def score_tokens(
        self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each label's loss, and whether it was the likeliest word, without holding the logits.

        Both are [batch, length], at the label's own position, and zero where there is no target.
        """
        tokens, packing = self.tilt.encode(input_ids, attention_mask)
        labels = packing.pack(labels)
        predictors, targets = self._predictors(labels, packing)
        head = self.lm_head
        scores = token_losses(tokens[predictors], head.weight, head.bias, labels[targets])
        losses, correct = (
            packing.unpack(part.new_zeros(len(labels)).index_copy_(0, targets, part))
            for part in scores
        )
        return losses, correct


class TiltForCausalLM(TiltLanguageModel, GenerationMixin):
    """Predicts each next token. Labels are shifted inside, as in every `transformers` model."""

    output_class = CausalLMOutput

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

    def __init__(self, config: TiltConfig) -> None:
        if not config.bidirectional:
            raise ValueError(
                "A masked language model needs an encoder that sees both sides. "
                "Use TiltConfig(bidirectional=True), or an encoder pretrained with the objective mlm."
            )
        super().__init__(config)

    def _predictors(self, labels: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        masked = (labels != IGNORE).nonzero().squeeze(1)
        return masked, masked
