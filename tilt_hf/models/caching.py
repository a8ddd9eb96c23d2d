"""This module defines the cache that a causal model keeps between the steps of `generate`.

Every encoder stores its state in an ordinary `transformers` `Cache`, as keys and values with one
entry for each position. `generate` can therefore reorder the cache for beam search, and crop it for
assisted decoding.

| encoder | keys | values |
| --- | --- | --- |
| Transformer | attention's keys | attention's values |
| LSTM | each position's output | each position's cells |
| any other | the input vectors, which are encoded again at each step | their positions |
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer
from transformers.generation.utils import ALL_CACHE_NAMES

# This is `past_key_values` or `cache`, depending on the version of `transformers`.
CACHE_NAME = ALL_CACHE_NAMES[0]
_SPARE_POSITIONS = 64


class InputCache(DynamicCache):
    """A stand-in for a key-value cache that stores only the input embeddings.

    Filling it costs nothing, but each later call has to encode all the stored inputs again.
    """


class GrowingLayer(DynamicLayer):
    """One layer's key-value cache, with spare room so that adding a token does not copy it."""

    keys: Tensor
    values: Tensor
    # `keys` and `values` are views of the filled part of these two buffers.
    _buffers: tuple[Tensor, Tensor] | None = None

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() or not self.get_seq_length():
            return super().update(key_states, value_states, *args, **kwargs)
        start = self.keys.shape[2]
        stop = start + key_states.shape[2]
        if self._buffers is None or not self._has_room(self._buffers[0], stop):
            size = stop + max(_SPARE_POSITIONS, stop // 2)
            self._buffers = _enlarge(self.keys, size), _enlarge(self.values, size)
        keys, values = self._buffers
        keys[:, :, start:stop] = key_states
        values[:, :, start:stop] = value_states
        self.keys = keys[:, :, :stop]
        self.values = values[:, :, :stop]
        return self.keys, self.values

    def _has_room(self, buffer: Tensor, length: int) -> bool:
        """Return whether `keys` is still a view of `buffer`, and `buffer` fits `length` positions.

        Beam search replaces `keys` with a copy, which is no longer a view.
        """
        is_view = self.keys.data_ptr() == buffer.data_ptr() and len(self.keys) == len(buffer)
        return is_view and length <= buffer.shape[2]


def _enlarge(states: Tensor, length: int) -> Tensor:
    batch, heads, filled, width = states.shape
    buffer = states.new_empty(batch, heads, length, width)
    buffer[:, :, :filled] = states
    return buffer


@dataclass(frozen=True)
class Continuation:
    """The mask and positions of the new tokens in a generation step, with the key-value cache.

    An encoder receives it when it runs with a cache, in place of the `Packing` that strips a
    batch's padding. The new tokens keep their padding, so they are [batch, new tokens, width].
    """

    cache: Cache
    past: int  # the number of positions in the cache before this call
    positions: Tensor  # [batch or 1, new]
    mask: Tensor | None  # [batch, past + new], false on padding; None if there is no padding

    @classmethod
    def of(
        cls, cache: Cache, inputs: Tensor, mask: Tensor | None, position_ids: Tensor | None
    ) -> "Continuation":
        """Build a `Continuation` from the arguments of `forward`.

        Without `position_ids`, a token's position is the number of real tokens before it.
        """
        if not isinstance(cache, Cache):
            raise TypeError(f"{CACHE_NAME} must be a Cache, not a {type(cache).__name__}.")
        batch, new = inputs.shape[:2]
        past = int(cache.get_seq_length())
        if not past and type(cache) is DynamicCache and not cache.offloading:
            cache.layers = []
            cache.layer_class_to_replicate = GrowingLayer
        if mask is not None and mask.shape != (batch, past + new):
            raise ValueError(
                f"attention_mask must cover the {past} cached positions and the {new} new ones, "
                f"so its shape must be {[batch, past + new]}, but it is {list(mask.shape)}."
            )
        mask = None if mask is None else mask.bool()
        if position_ids is not None:
            positions = position_ids[:, -new:]
        elif mask is None:
            positions = torch.arange(past, past + new, device=inputs.device)[None]
        else:
            positions = (mask.cumsum(1)[:, past:] - 1).clamp_(min=0)
        return cls(cache, past, positions, mask)

    @property
    def new_mask(self) -> Tensor | None:
        """Return the attention mask of the tokens that are not yet cached: [batch, new tokens]."""
        return None if self.mask is None else self.mask[:, self.past :]

    @cached_property
    def visible(self) -> Tensor | None:
        """Return a mask of the keys that each new token may attend to, or None if it sees them all.

        The shape is [batch or 1, 1, new, past + new].
        """
        new = self.positions.shape[1]
        if new == 1 and self.mask is None:
            return None
        keys = torch.arange(self.past + new, device=self.positions.device)
        queries = keys[self.past :, None]
        if self.mask is None:
            return (keys <= queries)[None, None]
        # A padding token attends to itself, because a softmax over no keys would be NaN.
        return (keys < queries) & self.mask[:, None, None, :] | (keys == queries)

    def append(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Append keys and values to a layer's cache, and return all its keys and values so far.

        The arguments have the shape [batch, heads, new, width].
        """
        length = self.past + keys.shape[2]
        keys, values = self.cache.update(keys, values, layer)
        if keys.shape[2] == length:
            return keys, values
        return keys[:, :, :length], values[:, :, :length]  # a static cache has more room

    def stored(self, layer: int, width: int) -> tuple[Tensor, Tensor]:
        """Return the two tensors that a layer without attention keeps in the key-value cache.

        An LSTM layer stores its outputs as the keys and its cell states as the values. Both have
        the shape [batch, cached tokens, width].
        """
        cache_layer = self.cache.layers[layer]
        if (cache_layer.keys.shape[1], cache_layer.keys.shape[3]) != (1, width):
            raise ValueError(
                "The cache holds attention keys and values, as prefix tuning creates, but this "
                "encoder cannot attend to them. Use prompt tuning instead."
            )
        return cache_layer.keys[:, 0, : self.past], cache_layer.values[:, 0, : self.past]

    def pack(self, padded: Tensor) -> Tensor:
        """Return a [batch, new, ...] tensor with its padding positions set to zero."""
        mask = self.new_mask
        if mask is None:
            return padded
        return padded.where(mask if padded.ndim == 2 else mask[..., None], 0)

    unpack = pack
