"""This module defines `TiltModel`, which has no head, and the base class of models with one."""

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

from .arguments import read_extra_arguments, require_sentence_marks, select_input
from .caching import CACHE_NAME, Continuation, InputCache
from .configuration_tilt import TiltConfig
from .encoders import get_encoder_spec
from .layers import Trace, ZeroLinear, has_hooks, is_unmodified
from .packing import NO_COPY, HostCopy, Packing, require_in_vocabulary, sentence_starts
from .saving import ModelWithCode


class OutputRecorder:
    """A helper that collects the attention weights and hidden states that a caller asked for."""

    def __init__(self, config: TiltConfig, attentions: bool | None, states: bool | None) -> None:
        self.attentions = bool(config.output_attentions if attentions is None else attentions)
        self.states = bool(config.output_hidden_states if states is None else states)
        self.trace = Trace(self.attentions) if self.attentions or self.states else None

    def outputs(self, tokens: Tensor, layout: Packing | Continuation) -> dict[str, Any]:
        """Return the requested `hidden_states` and `attentions`, given the encoder's output."""
        if self.trace is None:
            return {}
        fields = {}
        if self.states:
            fields["hidden_states"] = tuple(map(layout.unpack, (*self.trace.hidden_states, tokens)))
        if self.trace.attentions:  # an LSTM has none
            fields["attentions"] = tuple(self.trace.attentions)
        return fields


class TiltPreTrainedModel(ModelWithCode):
    """The base class of `TiltModel` and of every model that puts a head on it.

    It initialises the weights, and makes `save_pretrained` write the model's code beside them. Do
    not instantiate it directly.

    Args:
        config: The encoder's type and sizes, as a `TiltConfig`.

    Examples:
        >>> from tilt_hf import TiltForCausalLM, TiltPreTrainedModel
        >>> issubclass(TiltForCausalLM, TiltPreTrainedModel)
        True
    """

    config_class = TiltConfig
    config: TiltConfig
    base_model_prefix = "tilt"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    base_classes: ClassVar = {"AutoConfig": "TiltConfig", "AutoModel": "TiltModel"}

    def _init_weights(self, module: nn.Module) -> None:
        if (buffers := getattr(module, "initial_buffers", None)) is not None:
            # A user's layer keeps its own initialisation. Only its non-persistent buffers are
            # restored here, because no checkpoint holds them.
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
        """Run the base model for a head that expects one example in each row, such as a classifier.

        Returns:
            The encoder's output for the real tokens as [tokens, width], the `Packing` that maps
                them back to the batch, and the hidden states and attentions that were asked for.
        """
        recorder = recorder or OutputRecorder(self.config, False, False)
        ids_or_embeds = select_input(inputs.get("input_ids"), inputs.get("inputs_embeds"))
        mask = host_copy.tensors.get("attention_mask", inputs.get("attention_mask"))
        has_cache = inputs.get("cache") is not None
        if has_cache and mask is not None:
            mask = mask[:, -ids_or_embeds.shape[1] :]
        packing = Packing.of(ids_or_embeds, mask, inputs.get("position_ids"), host_copy.shape)
        if packing.is_packed:
            raise ValueError(
                f"{type(self).__name__} needs one example in each row, but position_ids restart "
                "within a row, as in a packed batch. Use a collator that pads instead of packing."
            )
        packing = packing.to(ids_or_embeds.device)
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
    """Word embeddings followed by one of tilt_hf's encoders, with no head.

    Its `encoder` attribute holds the layers that are reused when the model is transferred to a new
    task. The output is zero on padding.

    Args:
        config: The encoder's type and sizes.

    Examples:
        >>> import torch
        >>> from tilt_hf import TiltConfig, TiltModel
        >>> model = TiltModel(TiltConfig(vocab_size=105, hidden_size=32))
        >>> model(torch.tensor([[2, 7, 8]])).last_hidden_state.shape
        torch.Size([1, 3, 32])
    """

    # This is true inside a language model. trl's trainers bypass that model's `forward`, and call
    # this one with `use_cache=False`, so their batches must be checked here.
    feeds_output_layer = False

    def __init__(self, config: TiltConfig) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(
            config.vocab_size, config.hidden_size - config.character_size
        )
        self.characters = None
        if config.character_size:
            # This import is lazy, so that only checkpoints that read characters need the file.
            module = importlib.import_module(".characters", __package__)
            self.characters = module.CharacterEncoder(config)
        self.encoder = get_encoder_spec(config.encoder).build(config)
        layers = (part for part in self.modules() if isinstance(part, GradientCheckpointingLayer))
        self._no_split_modules = sorted({type(layer).__name__ for layer in layers})
        self._tied_weights_keys = _shared_tensors(self.encoder, "encoder.")
        self.post_init()

    def get_expanded_tied_weights_keys(self, all_submodels: bool = False) -> dict[str, str]:
        """Return the weights that are tied inside a user's layer. `transformers` calls this.

        They stay tied whatever `tie_word_embeddings` says.

        Args:
            all_submodels: It has no effect, because this model contains no other model.

        Returns:
            A dictionary from each duplicate name of a tensor to its first name.
        """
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
        """Encode a batch of token sequences.

        Args:
            input_ids: The token ids, as [batch, length].
            attention_mask: A [batch, length] mask with 0 on padding, which may be anywhere in a
                row. With a cache, it covers the cached positions too.
            inputs_embeds: Embeddings of the shape [batch, length, width], instead of `input_ids`.
            output_attentions: Whether to return each layer's attention weights.
            output_hidden_states: Whether to return each layer's input, and the final output.
            spellings: For a parser, the character ids of the batch's distinct words, as [words,
                characters].
            spelling_ids: For a parser, each token's row in `spellings`, as [batch, length].
            position_ids: The positions, as [batch or 1, length]. By default they count the real
                tokens. Wherever a position does not increase, a new sentence starts, which cannot
                see the other sentences in its row.
            use_cache: Whether a causal model creates a cache if it is given none.
            cache: The cache from earlier calls, which this call extends.
            past_key_values: The name of `cache` in earlier versions of `transformers`.
            kwargs: Other inputs that collators add, such as `token_type_ids` and `seq_idx`.

        Returns:
            An output with `last_hidden_state` of the shape [batch, length, width], and with the
                hidden states, attention weights and cache if they were asked for.

        Raises:
            IndexError: If a token id is not below the config's `vocab_size`.
            TypeError: If an argument is not supported.
            ValueError: If the shapes disagree, a cache cannot be used with this input, or a batch
                from one of trl's trainers has no start or end token.
        """
        inputs = select_input(input_ids, inputs_embeds)
        position_ids = read_extra_arguments(self, inputs, position_ids, kwargs)
        if self.feeds_output_layer and use_cache is False:
            require_sentence_marks(self.config, input_ids)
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
            raise ValueError(
                "A bidirectional encoder cannot use a cache, so it does not support "
                "past_key_values or prefix tuning. Call it without a cache, or use prompt tuning."
            )
        step = Continuation.of(cache, inputs, attention_mask, position_ids)
        vectors = self.embed(step, *words)
        if isinstance(cache, InputCache) or not get_encoder_spec(self.config.encoder).has_cache:
            states, fields = self._encode_from_start(vectors, step, recorder)
        else:
            if self._repeats_layers():
                raise ValueError(
                    "gradient_checkpointing cannot be combined with training on a cache, as in "
                    "prefix tuning, because each layer would write to the cache twice. Turn it "
                    "off."
                )
            if position_ids is not None and inputs.shape[1] > 1:
                _require_one_sentence(step)
            states = self.encoder(vectors, step, recorder.trace)
            fields = recorder.outputs(states, step)
            states = step.unpack(states)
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
        """Compute the encoder's input vectors. The heads call this, and most users call `forward`.

        Args:
            layout: Where the batch's real tokens are. It is a `Packing`, which strips the padding,
                or a `Continuation` when generating with a key-value cache.
            input_ids: The token ids, as [batch, length].
            inputs_embeds: Embeddings to use instead of `input_ids`.
            spellings: For a parser, the character ids of the batch's distinct words.
            spelling_ids: For a parser, each token's row in `spellings`.
            check_ids: Whether to check that the ids are in the vocabulary. The check waits for the
                GPU.

        Returns:
            The scaled embeddings, as [tokens, width] for a `Packing`, or as [batch, new tokens,
                width] for a `Continuation`.

        Raises:
            IndexError: If a token id is not below the config's `vocab_size`.
            ValueError: If the model reads characters, and the spellings are missing.
        """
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
            raise ValueError(
                "This model also reads each word's characters, so it needs the arguments "
                "spellings and spelling_ids. DataCollatorForDependencyParsing provides them."
            )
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
        """Run the encoder on a batch's real tokens, without computing anything for its padding.

        Hooks on the encoder's layers, which some peft methods use, expect a padded batch. If there
        are any, the encoder is run with the padding, unless `is_prepared` is true.

        Args:
            vectors: The input vectors from `embed`, as [tokens, width].
            packing: The description of where those tokens are in the padded batch.
            trace: An object that collects the hidden states and attention weights, if they are
                needed.
            is_prepared: Whether one of tilt_hf's own training loops prepared the batch.

        Returns:
            The encoder's output, as [tokens, width].
        """
        may_pad = not is_prepared and get_encoder_spec(self.config.encoder).takes_padded
        if may_pad and any(map(has_hooks, self.encoder.modules())):
            states = self.encoder(packing.unpack(vectors), packing, trace)
            if trace is not None:
                trace.hidden_states = list(map(packing.pack, trace.hidden_states))
            return packing.pack(states)
        if filler_count := len(packing.positions) - len(vectors):
            padded = nn.functional.pad(vectors, (0, 0, 0, filler_count))
            return self.encoder(padded, packing, trace)[: len(vectors)]
        return self.encoder(vectors, packing, trace)

    def _repeats_layers(self) -> bool:
        """Return whether gradient checkpointing would run the layers of this call a second time."""
        if not (self.training and torch.is_grad_enabled()):
            return False
        return any(getattr(module, "gradient_checkpointing", False) for module in self.modules())

    def _encode_from_start(
        self, vectors: Tensor, step: Continuation, recorder: OutputRecorder
    ) -> tuple[Tensor, dict[str, Any]]:
        """Run one generation step for an encoder that cannot cache its own state.

        It appends the new input vectors to the cached ones, encodes the whole sequence again, and
        returns the outputs of the new tokens.
        """
        if step.past:
            step.stored(0, vectors.shape[-1])  # This checks that the cache holds input vectors.
        positions = step.positions.expand(vectors.shape[:2])
        if step.new_mask is not None:
            positions = positions.masked_fill(~step.new_mask, -1)
        cached = step.append(0, vectors[:, None], positions[:, None, :, None].float())
        vectors = cached[0][:, 0]
        positions = cached[1][:, 0, :, 0].long()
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
    """Find a module's tied weights, and map each later name of a tensor to its first name."""
    tensors = module.state_dict(prefix=prefix, keep_vars=True)
    first = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: first[id(t)] for name, t in tensors.items() if first[id(t)] != name}


def _require_one_sentence(step: Continuation) -> None:
    mask = step.new_mask
    mask = torch.ones_like(step.positions, dtype=torch.bool) if mask is None else mask
    rows = mask.nonzero()[:, 0]
    if sentence_starts(rows, step.positions.expand_as(mask)[mask]).sum() > mask.any(1).sum():
        raise ValueError(
            "position_ids restart within a row, as in a packed batch, but a cache cannot keep "
            "packed sentences apart. Pass use_cache=False."
        )
