"""What a causal model keeps between the calls of `generate`.

Everything is kept in a stock `Cache`, as keys and values with one entry for each position. So the
stock code can reorder it for beam search, and crop it for assisted decoding.

| encoder | keys | values |
| --- | --- | --- |
| Transformer | attention's keys | attention's values |
| LSTM | each position's output | each position's cells |
| one with no cache of its own | the input vectors, which it reads again | their positions |
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer
from transformers.generation.utils import ALL_CACHE_NAMES

CACHE_NAME = ALL_CACHE_NAMES[0]  # `past_key_values` or `cache`, by the version of `transformers`
_SPARE_POSITIONS = 64


class InputCache(DynamicCache):
    """Holds only the inputs so far. It costs nothing to fill, and each later call rereads them."""


class GrowingLayer(DynamicLayer):
    """A cache layer with room to spare, so that adding a position does not copy all the others."""

    keys: Tensor
    values: Tensor
    _buffers: tuple[Tensor, Tensor] | None = None  # `keys` and `values` are views of their starts

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if torch.is_grad_enabled() or not self.get_seq_length():
            return super().update(key_states, value_states, *args, **kwargs)
        start = self.keys.shape[2]
        stop = start + key_states.shape[2]
        if self._buffers is None or not self._has_room(self._buffers[0], stop):
            size = stop + max(_SPARE_POSITIONS, stop // 2)
            self._buffers = _enlarged(self.keys, size), _enlarged(self.values, size)
        keys, values = self._buffers
        keys[:, :, start:stop] = key_states
        values[:, :, start:stop] = value_states
        self.keys, self.values = keys[:, :, :stop], values[:, :, :stop]
        return self.keys, self.values

    def _has_room(self, buffer: Tensor, length: int) -> bool:
        """Beam search replaces `keys` by a copy, which is then no view of the buffer."""
        is_view = self.keys.data_ptr() == buffer.data_ptr() and len(self.keys) == len(buffer)
        return is_view and length <= buffer.shape[2]


def _enlarged(states: Tensor, length: int) -> Tensor:
    batch, heads, filled, width = states.shape
    buffer = states.new_empty(batch, heads, length, width)
    buffer[:, :, :filled] = states
    return buffer


@dataclass(frozen=True)
class Continuation:
    """New tokens that follow those in a cache. It takes the place of a `Packing`.

    The tokens keep their padding, so an encoder gets them as [batch, new, width].
    """

    cache: Cache
    past: int  # the number of positions in the cache before this call
    positions: Tensor  # [batch or 1, new]
    mask: Tensor | None  # [batch, past and new] false on padding, or None if there is none

    @classmethod
    def of(
        cls, cache: Cache, inputs: Tensor, mask: Tensor | None, position_ids: Tensor | None
    ) -> "Continuation":
        """Read the arguments of `forward`. Positions count the real tokens, unless given."""
        if not isinstance(cache, Cache):
            raise TypeError(f"{CACHE_NAME} must be a Cache, not a {type(cache).__name__}.")
        batch, new = inputs.shape[:2]
        past = int(cache.get_seq_length())
        if not past and type(cache) is DynamicCache and not cache.offloading:
            cache.layers, cache.layer_class_to_replicate = [], GrowingLayer
        if mask is not None and mask.shape != (batch, past + new):
            raise ValueError(
                f"attention_mask must cover the {past} cached positions and the {new} new ones, as "
                f"{[batch, past + new]}, but it is {list(mask.shape)}."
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
        """Return the mask of the new tokens alone, as [batch, new]."""
        return None if self.mask is None else self.mask[:, self.past :]

    @cached_property
    def visible(self) -> Tensor | None:
        """Return [batch or 1, 1, new, past and new]: which keys each query sees. None is all."""
        new = self.positions.shape[1]
        if new == 1 and self.mask is None:
            return None
        keys = torch.arange(self.past + new, device=self.positions.device)
        queries = keys[self.past :, None]
        if self.mask is None:
            return (keys <= queries)[None, None]
        # Padding sees itself, since a softmax over nothing is not a number.
        return (keys < queries) & self.mask[:, None, None, :] | (keys == queries)

    def append(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Add [batch, heads, new, width] to a layer's cache, and return all that it then holds."""
        length = self.past + keys.shape[2]
        keys, values = self.cache.update(keys, values, layer)
        if keys.shape[2] == length:
            return keys, values
        return keys[:, :, :length], values[:, :, :length]  # a static cache has more room

    def stored(self, layer: int, width: int) -> tuple[Tensor, Tensor]:
        """Return the past of a layer that is not attention, as two of [batch, past, width]."""
        held = self.cache.layers[layer]
        if (held.keys.shape[1], held.keys.shape[3]) != (1, width):
            raise ValueError(
                "This encoder has no attention to use the keys and values in the cache, such as "
                "those of prefix tuning. Prompt tuning works."
            )
        return held.keys[:, 0, : self.past], held.values[:, 0, : self.past]

    def pack(self, padded: Tensor) -> Tensor:
        """Return [batch, new, ...] with zeros on padding, whatever it held there."""
        mask = self.new_mask
        if mask is None:
            return padded
        return padded.where(mask if padded.ndim == 2 else mask[..., None], 0)

    unpack = pack
