"""The encoder with its embeddings, and what every head builds on."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import can_return_tuple

from .characters import CharacterEncoder
from .configuration_tilt import TiltConfig
from .encoders import ENCODERS
from .layers import Trace, ZeroLinear
from .packing import NO_COPY, HostCopy, Packing, Shape
from .saving import ModelWithCode


class TiltPreTrainedModel(ModelWithCode):
    config_class = TiltConfig
    config: TiltConfig
    base_model_prefix = "tilt"
    _supports_sdpa = True
    base_classes: ClassVar = {"AutoConfig": "TiltConfig", "AutoModel": "TiltModel"}

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=module.embedding_dim**-0.5)
        elif isinstance(module, nn.LayerNorm):
            init.ones_(module.weight)
            init.zeros_(module.bias)
        elif isinstance(module, ZeroLinear):
            init.zeros_(module.weight)
            init.zeros_(module.bias)
        elif isinstance(module, nn.Linear | nn.LSTM):
            for parameter in module.parameters():
                (init.xavier_uniform_ if parameter.ndim == 2 else init.zeros_)(parameter)


class TiltModel(TiltPreTrainedModel):
    """Word embeddings under `encoder`, the body that transfers. Padding comes out as zeros."""

    def __init__(self, config: TiltConfig) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(
            config.vocab_size, config.hidden_size - config.character_size
        )
        self.characters = CharacterEncoder(config) if config.character_size else None
        self.encoder = ENCODERS[config.encoder].build(config)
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
        spellings: Tensor | None = None,
        spelling_ids: Tensor | None = None,
        trace: Trace | None = None,
        packing: Packing | None = None,
        host_copy: HostCopy = NO_COPY,
    ) -> tuple[Tensor, Packing]:
        """The output at the real tokens alone, as [tokens, width], and where they came from."""
        inputs = inputs_embeds if input_ids is None else input_ids
        if inputs is None or (input_ids is not None and inputs_embeds is not None):
            raise ValueError("Pass exactly one of input_ids and inputs_embeds.")
        if packing is None:
            mask = host_copy.tensors.get("attention_mask", attention_mask)
            packing = packing_of(inputs, mask, inputs.device, host_copy.shape).to(inputs.device)
        if packing.shape != inputs.shape[:2]:
            raise ValueError(f"Expected labels of the inputs' {list(inputs.shape[:2])}.")
        tokens = packing.pack(inputs)
        if input_ids is not None:
            tokens = self.embeddings(tokens)
        tokens = tokens * math.sqrt(tokens.shape[-1])
        if self.characters is not None:
            if spellings is None or spelling_ids is None:
                raise ValueError(
                    "This model reads characters too: pass spellings and spelling_ids."
                )
            distinct = self.characters(host_copy.get("spellings", spellings))
            spelled = distinct.index_select(0, packing.pack(spelling_ids))
            tokens = torch.cat([tokens, spelled], dim=-1)
        if spare := len(packing.positions) - len(tokens):
            padded = nn.functional.pad(tokens, (0, 0, 0, spare))
            return self.encoder(padded, packing, trace)[: len(tokens)], packing
        return self.encoder(tokens, packing, trace), packing

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_attentions: bool | None = None,
        output_hidden_states: bool | None = None,
        spellings: Tensor | None = None,
        spelling_ids: Tensor | None = None,
    ) -> BaseModelOutput:
        """A parser's encoder also takes `spellings` [words, characters] of the batch's distinct
        words, and `spelling_ids` [batch, length] into them."""
        recorder = Recorder(self.config, output_attentions, output_hidden_states)
        tokens, packing = self.encode(
            input_ids, attention_mask, inputs_embeds, spellings, spelling_ids, recorder.trace
        )
        return BaseModelOutput(packing.unpack(tokens), **recorder.outputs(tokens, packing))


def packing_of(
    inputs: Tensor, mask: Tensor | None, device: torch.device, shape: Shape | None = None
) -> Packing:
    if mask is None:
        mask = torch.ones(inputs.shape[:2], dtype=torch.bool)
    if mask.ndim != 2 or mask.shape != inputs.shape[:2]:
        raise ValueError(
            f"Expected inputs and an attention_mask of the same [batch, length], but got "
            f"{list(inputs.shape)} and {list(mask.shape)}."
        )
    return Packing(mask, device, shape)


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
