"""This module defines tilt_hf's pre-norm Transformer encoder."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.modeling_layers import GradientCheckpointingLayer

from .caching import Continuation
from .configuration_tilt import TiltConfig
from .layers import Dropout, Trace, sinusoids
from .packing import Packing, SentenceGroup

# Up to this many tokens in a sentence, a CPU is faster without torch's fused attention.
SHORT_SENTENCE_LENGTH = 96
# A function that builds the attention module, or its replacement, for the layer with that index.
BuildMixer = Callable[[TiltConfig, int], nn.Module]


class SelfAttention(nn.Module):
    """Multi-head self-attention in which a token sees only its own sentence.

    `index` is the layer's index in the generation cache.
    """

    runs_per_group = True  # see `Packing`

    def __init__(self, config: TiltConfig, index: int) -> None:
        super().__init__()
        self.index = index
        self.heads = config.num_attention_heads
        self.causal = not config.bidirectional
        self.query_key_value = nn.Linear(config.hidden_size, 3 * config.hidden_size)
        self.output = nn.Linear(config.hidden_size, config.hidden_size)
        self.dropout = Dropout(config.dropout)

    def forward(
        self, tokens: Tensor, layout: Packing | Continuation, trace: Trace | None
    ) -> Tensor:
        projected = self.query_key_value(tokens)
        # These small products may change shape at every step, which makes bf16 slow on a CPU.
        with torch.autocast("cpu", enabled=False):
            if tokens.device.type == "cpu":
                projected = projected.to(tokens.dtype)
            if isinstance(layout, Continuation):
                mixed = self._attend_to_cache(projected, layout, trace)
            elif tokens.ndim == 3:  # a padded batch
                mixed = layout.unpack(self._attend(layout.pack(projected), layout, trace))
            else:
                mixed = self._attend(projected, layout, trace)
        return self.output(mixed)

    def _attend_to_cache(
        self, projected: Tensor, step: Continuation, trace: Trace | None
    ) -> Tensor:
        # each [batch, heads, new, head width]
        query, key, value = projected.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        key, value = (part.to(query.dtype) for part in step.append(self.index, key, value))
        if trace is not None and trace.wants_attentions:
            scores = (query * query.shape[-1] ** -0.5) @ key.mT
            if step.visible is not None:
                scores = scores.where(step.visible, -torch.inf)
            weights = scores.softmax(-1)
            real = step.new_mask
            trace.attentions.append(weights if real is None else weights * real[:, None, :, None])
            values = self.dropout(weights) @ value
        else:
            rate = self.dropout.p if self.dropout.training else 0.0
            values = functional.scaled_dot_product_attention(query, key, value, step.visible, rate)
        return values.transpose(1, 2).flatten(2)

    def _attend(self, projected: Tensor, packing: Packing, trace: Trace | None) -> Tensor:
        wants_weights = trace is not None and trace.wants_attentions
        rate = self.dropout.p if self.dropout.training else 0.0
        # torch's fused kernel does not return the attention weights. On a CPU it also lacks
        # dropout, and has a high fixed cost.
        is_eager = wants_weights or packing.groups[0].sentences is not None
        if projected.is_cpu and not is_eager:
            is_eager = (
                rate > 0
                or torch.compiler.is_compiling()
                or packing.longest <= SHORT_SENTENCE_LENGTH
            )
        mixed = []
        weights = []
        for group, part in packing.split(projected):
            # each [rows, heads, length, head width]
            heads = group.pad(part).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            query, key, value = heads.contiguous() if is_eager else heads
            if is_eager:
                weights.append(self._weights(query, key, group))
                values = self.dropout(weights[-1]) @ value
            else:
                # Under a causal mask no real token sees padding, which is on the right.
                mask = None if self.causal else group.visible()
                values = functional.scaled_dot_product_attention(
                    query, key, value, mask, dropout_p=rate, is_causal=self.causal
                )
            mixed.append(group.unpad(values.transpose(1, 2).flatten(2)))
        if trace is not None and wants_weights:
            trace.attentions.append(packing.unpack_attention(weights))
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

    def _weights(self, query: Tensor, key: Tensor, group: SentenceGroup) -> Tensor:
        length = query.shape[2]
        bias = query.new_zeros(())
        if self.causal:
            bias = query.new_full((length, length), -torch.inf).triu(1)
        if not self.causal or group.sentences is not None:
            bias = bias.where(group.visible(), -torch.inf)
        return ((query * query.shape[-1] ** -0.5) @ key.mT).add_(bias).softmax(-1)


class TransformerLayer(GradientCheckpointingLayer):
    """A pre-norm Transformer layer, with attention followed by a feed-forward block."""

    def __init__(self, config: TiltConfig, attention: nn.Module) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.hidden_size)
        self.attention = attention
        self.feed_forward_norm = nn.LayerNorm(config.hidden_size)
        self.feed_forward = nn.Sequential(
            nn.Linear(config.hidden_size, config.intermediate_size),
            nn.ReLU(),
            nn.Linear(config.intermediate_size, config.hidden_size),
        )
        self.dropout = Dropout(config.dropout)

    def forward(
        self, tokens: Tensor, layout: Packing | Continuation, trace: Trace | None
    ) -> Tensor:
        tokens = tokens + self.dropout(self.attention(self.attention_norm(tokens), layout, trace))
        return tokens + self.dropout(self.feed_forward(self.feed_forward_norm(tokens)))


class TransformerEncoder(nn.Module):
    """A stack of Transformer layers, with sinusoidal positions and a final LayerNorm.

    It maps a batch's tokens, with the padding removed, from [tokens, width] to the same shape.
    """

    def __init__(self, config: TiltConfig, build_mixer: BuildMixer = SelfAttention) -> None:
        super().__init__()
        self.use_positions = config.use_positions is not False
        self.dropout = Dropout(config.dropout)
        self.layers = nn.ModuleList(
            TransformerLayer(config, build_mixer(config, index))
            for index in range(config.num_hidden_layers)
        )
        self.final_norm = nn.LayerNorm(config.hidden_size)

    def forward(
        self, tokens: Tensor, layout: Packing | Continuation, trace: Trace | None = None
    ) -> Tensor:
        if self.use_positions:
            tokens = tokens + _position_vectors(tokens, layout)
        tokens = self.dropout(tokens)
        for layer in self.layers:
            if trace is not None:
                trace.hidden_states.append(tokens)
            tokens = layer(tokens, layout, trace)
        return self.final_norm(tokens)


def _position_vectors(tokens: Tensor, layout: Packing | Continuation) -> Tensor:
    width = tokens.shape[-1]
    if isinstance(layout, Continuation) or layout.has_given_positions:
        positions = sinusoids(layout.positions, width).to(tokens.dtype)
    else:  # many tokens share each row of a small table
        table = sinusoids(torch.arange(layout.longest, device=tokens.device), width)
        positions = table.to(tokens.dtype)[layout.positions]
    if isinstance(layout, Packing) and tokens.ndim == 3:
        positions = layout.unpack(positions)
    return positions
