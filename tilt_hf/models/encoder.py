"""The encoder with its embeddings, and what every head builds on."""

import importlib
import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import initialization as init
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils import can_return_tuple

from .arguments import read_extra_arguments, select_input
from .caching import CACHE_NAME, Continuation, InputCache
from .configuration_tilt import TiltConfig
from .encoders import get_encoder_spec
from .layers import Trace, ZeroLinear, has_hooks, is_unmodified
from .packing import NO_COPY, HostCopy, Packing, require_in_vocabulary, sentence_starts
from .saving import ModelWithCode


class OutputRecorder:
    """Turns `output_attentions` and `output_hidden_states` into the fields of a model's output."""

    def __init__(self, config: TiltConfig, attentions: bool | None, states: bool | None) -> None:
        self.attentions = bool(config.output_attentions if attentions is None else attentions)
        self.states = bool(config.output_hidden_states if states is None else states)
        self.trace = Trace(self.attentions) if self.attentions or self.states else None

    def outputs(self, tokens: Tensor, layout: Packing | Continuation) -> dict[str, Any]:
        """Return the fields that were asked for. `tokens` is the encoder's output."""
        if self.trace is None:
            return {}
        fields = {}
        if self.states:
            fields["hidden_states"] = tuple(map(layout.unpack, (*self.trace.hidden_states, tokens)))
        if self.trace.attentions:  # an LSTM has none
            fields["attentions"] = tuple(self.trace.attentions)
        return fields


class TiltPreTrainedModel(ModelWithCode):
    """The base of the bare model and of every head on it."""

    config_class = TiltConfig
    config: TiltConfig
    base_model_prefix = "tilt"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    base_classes: ClassVar = {"AutoConfig": "TiltConfig", "AutoModel": "TiltModel"}

    def _init_weights(self, module: nn.Module) -> None:
        if (buffers := getattr(module, "initial_buffers", None)) is not None:
            # A user's layer keeps its own initialisation, and gets back the buffers that no
            # checkpoint holds.
            for name, value in buffers.items():
                setattr(module, name, value.to(getattr(module, name).device, copy=True))
        elif isinstance(module, nn.Embedding):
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

    def _encode_rows(
        self,
        recorder: OutputRecorder | None = None,
        host_copy: HostCopy = NO_COPY,
        **inputs: Any,
    ) -> tuple[Tensor, Packing, dict[str, Any]]:
        """Run the bare model for a head that takes one example in each row.

        Returns:
            The output at the real tokens as [tokens, width], where they came from, and the
            recorded fields of the head's output.
        """
        recorder = recorder or OutputRecorder(self.config, False, False)
        given = select_input(inputs.get("input_ids"), inputs.get("inputs_embeds"))
        mask = host_copy.tensors.get("attention_mask", inputs.get("attention_mask"))
        has_cache = inputs.get("cache") is not None
        if has_cache and mask is not None:
            mask = mask[:, -given.shape[1] :]
        packing = Packing.of(given, mask, inputs.get("position_ids"), host_copy.shape)
        if packing.is_packed:
            raise ValueError(
                f"{type(self).__name__} reads one example in each row, but position_ids start "
                "again within a row. Use a collator that pads."
            )
        packing = packing.to(given.device)
        if has_cache or not is_unmodified(self.tilt, TiltModel):
            output = self.tilt(
                **inputs,
                output_attentions=recorder.attentions,
                output_hidden_states=recorder.states,
                return_dict=True,
            )
            recorded = {"hidden_states": output.hidden_states, "attentions": output.attentions}
            return packing.pack(output.last_hidden_state), packing, recorded
        spellings = host_copy.tensors.get("spellings", inputs.get("spellings"))
        vectors = self.tilt.embed(
            packing,
            inputs.get("input_ids"),
            inputs.get("inputs_embeds"),
            spellings,
            inputs.get("spelling_ids"),
            check_ids=not host_copy.tensors,
        )
        tokens = self.tilt.encode(vectors, packing, recorder.trace, bool(host_copy.tensors))
        return tokens, packing, recorder.outputs(tokens, packing)


class TiltModel(TiltPreTrainedModel):
    """Word embeddings under `encoder`, the body that transfers. Padding comes out as zeros.

    Args:
        config: The encoder's kind and shape.

    Examples:
        >>> model = TiltModel(TiltConfig(vocab_size=105, hidden_size=32))
        >>> model(torch.tensor([[2, 7, 8]])).last_hidden_state.shape
        torch.Size([1, 3, 32])
    """

    def __init__(self, config: TiltConfig) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(
            config.vocab_size, config.hidden_size - config.character_size
        )
        self.characters = None
        if config.character_size:  # imported here, so that only such a checkpoint needs the file
            module = importlib.import_module(".characters", __package__)
            self.characters = module.CharacterEncoder(config)
        self.encoder = get_encoder_spec(config.encoder).build(config)
        layers = (one for one in self.modules() if isinstance(one, GradientCheckpointingLayer))
        self._no_split_modules = sorted({type(layer).__name__ for layer in layers})
        self._tied_weights_keys = _shared_tensors(self.encoder, "encoder.")
        self.post_init()

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        """Return the tensors that a user's layer shares, whatever `tie_word_embeddings` says."""
        return dict(self._tied_weights_keys)

    def get_input_embeddings(self) -> nn.Embedding:
        return self.embeddings

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.embeddings = value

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
        position_ids: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Cache | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        """Encode a batch.

        Args:
            input_ids: [batch, length].
            attention_mask: [batch, length], with 0 on padding, which may be anywhere. With a cache
                it covers the cached positions too.
            inputs_embeds: [batch, length, width], in place of `input_ids`.
            output_attentions: Whether to return each layer's attention weights.
            output_hidden_states: Whether to return each layer's input, and the last output.
            spellings: For a parser's encoder, [words, characters] of the batch's distinct words.
            spelling_ids: For a parser's encoder, [batch, length] of indices into `spellings`.
            position_ids: [batch or 1, length]. By default they count the real tokens. Where they do
                not rise, a new sentence starts, which sees none of the others in its row.
            use_cache: Whether a causal model starts a cache, if it is given none.
            cache: The cache of earlier calls, which this call extends.
            past_key_values: The name of `cache` in earlier versions of `transformers`.
            kwargs: What stock collators add, such as `token_type_ids` and `seq_idx`.

        Returns:
            `last_hidden_state` as [batch, length, width], and whatever else was asked for.

        Raises:
            IndexError: If an id is beyond the config's `vocab_size`.
            TypeError: If an argument is not supported.
            ValueError: If the shapes disagree, or a cache cannot be used with this input.
        """
        inputs = select_input(input_ids, inputs_embeds)
        position_ids = read_extra_arguments(self, inputs, position_ids, kwargs)
        recorder = OutputRecorder(self.config, output_attentions, output_hidden_states)
        cache = past_key_values if cache is None else cache
        if cache is None and use_cache and not self.config.bidirectional:
            cache = InputCache() if self._repeats_layers() else DynamicCache()
        words = input_ids, inputs_embeds, spellings, spelling_ids
        if cache is None:
            packing = Packing.of(inputs, attention_mask, position_ids).to(inputs.device)
            tokens = self.encode(self.embed(packing, *words), packing, recorder.trace)
            fields = recorder.outputs(tokens, packing)
            return BaseModelOutputWithPast(packing.unpack(tokens), **fields)

        if self.config.bidirectional:
            raise ValueError("A bidirectional encoder has no cache, which prefix tuning needs too.")
        step = Continuation.of(cache, inputs, attention_mask, position_ids)
        vectors = self.embed(step, *words)
        if isinstance(cache, InputCache) or not get_encoder_spec(self.config.encoder).has_cache:
            states, fields = self._reread(vectors, step, recorder)
        else:
            if self._repeats_layers():
                raise ValueError(
                    "gradient_checkpointing cannot be used while training with a cache, as prefix "
                    "tuning does: it would write to the cache twice."
                )
            if position_ids is not None and inputs.shape[1] > 1:
                _require_one_sentence(step)
            states = self.encoder(vectors, step, recorder.trace)
            states, fields = step.unpack(states), recorder.outputs(states, step)
        return BaseModelOutputWithPast(states, **fields, **{CACHE_NAME: cache})

    def embed(
        self,
        layout: Packing | Continuation,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None = None,
        spellings: Tensor | None = None,
        spelling_ids: Tensor | None = None,
        check_ids: bool = True,
    ) -> Tensor:
        """Return the encoder's input, in the layout's form. Checking the ids makes a GPU wait."""
        vectors = layout.pack(select_input(input_ids, inputs_embeds))
        if input_ids is not None:
            ids = vectors
            if check_ids:
                size = getattr(self.embeddings, "num_embeddings", self.config.vocab_size)
                require_in_vocabulary(ids, size, "input_ids")
            if isinstance(layout, Continuation) or is_unmodified(self.embeddings, nn.Embedding):
                vectors = self.embeddings(ids)
            else:  # a hook such as NEFTune's expects [batch, length, width]
                vectors = layout.pack(self.embeddings(layout.unpack(ids)))
        vectors = vectors * math.sqrt(vectors.shape[-1])
        if self.characters is None:
            return vectors
        if spellings is None or spelling_ids is None:
            raise ValueError("This model reads characters too: pass spellings and spelling_ids.")
        words = layout.pack(spelling_ids)
        spelled = self.characters(spellings).index_select(0, words.flatten())
        return torch.cat([vectors, spelled.unflatten(0, words.shape)], dim=-1)

    def encode(
        self,
        vectors: Tensor,
        packing: Packing,
        trace: Trace | None = None,
        is_prepared: bool = False,
    ) -> Tensor:
        """Run the encoder on the real tokens alone, from [tokens, width] to the same.

        Hooks on its layers, which some adapters use too, expect a batch with its padding. They get
        one, except in a batch that one of our own loops has prepared.
        """
        may_pad = not is_prepared and get_encoder_spec(self.config.encoder).takes_padded
        if may_pad and any(map(has_hooks, self.encoder.modules())):
            states = self.encoder(packing.unpack(vectors), packing, trace)
            if trace is not None:
                trace.hidden_states = list(map(packing.pack, trace.hidden_states))
            return packing.pack(states)
        if spare := len(packing.positions) - len(vectors):
            padded = nn.functional.pad(vectors, (0, 0, 0, spare))
            return self.encoder(padded, packing, trace)[: len(vectors)]
        return self.encoder(vectors, packing, trace)

    def _repeats_layers(self) -> bool:
        """Return whether gradient checkpointing would run the layers of this call a second time."""
        if not (self.training and torch.is_grad_enabled()):
            return False
        return any(getattr(module, "gradient_checkpointing", False) for module in self.modules())

    def _reread(
        self, vectors: Tensor, step: Continuation, recorder: OutputRecorder
    ) -> tuple[Tensor, dict[str, Any]]:
        """Add the new inputs to those in the cache, encode them all, and return the new outputs."""
        if step.past:
            step.stored(0, vectors.shape[-1])  # which checks that the cache holds inputs
        positions = step.positions.expand(vectors.shape[:2])
        if step.new_mask is not None:
            positions = positions.masked_fill(~step.new_mask, -1)
        held = step.append(0, vectors[:, None], positions[:, None, :, None].float())
        vectors, positions = held[0][:, 0], held[1][:, 0, :, 0].long()
        mask = positions >= 0 if step.mask is None else (positions >= 0) & step.mask
        packing = Packing.of(vectors, mask, positions).to(vectors.device)
        tokens = self.encode(packing.pack(vectors), packing, recorder.trace)
        # Both hidden states and attention weights have their queries on the axis before the last.
        fields = {
            name: tuple(layer[..., step.past :, :] for layer in layers)
            for name, layers in recorder.outputs(tokens, packing).items()
        }
        return packing.unpack(tokens)[:, step.past :], fields


def _shared_tensors(module: nn.Module, prefix: str) -> dict[str, str]:
    """Map each further name of a saved tensor to its first name."""
    tensors = module.state_dict(prefix=prefix, keep_vars=True)
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: first[id(t)] for name, t in tensors.items() if first[id(t)] != name}


def _require_one_sentence(step: Continuation) -> None:
    mask = step.new_mask
    mask = torch.ones_like(step.positions, dtype=torch.bool) if mask is None else mask
    rows = mask.nonzero()[:, 0]
    if sentence_starts(rows, step.positions.expand_as(mask)[mask]).sum() > mask.any(1).sum():
        raise ValueError(
            "position_ids start again within a row, and a cache cannot keep such sentences apart. "
            "Pass use_cache=False."
        )
