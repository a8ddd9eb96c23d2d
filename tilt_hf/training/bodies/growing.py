"""Growing: copies of a small decoder, side by side in the first layers of a larger one.

Each copy has its own slice of the width, its own heads and feed-forward units, and its own draw of
the embeddings. The logits are the mean of the copies'. What no copy fills stays random, and adds
little to the output at first.
"""

import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from tilt_hf.adapters import ModelAdapter, adapter_for, language_model_of
from tilt_hf.adapters.scaling import (
    body_values,
    head_size,
    key_value_heads,
    scale_config,
    smallest_decoder,
)
from tilt_hf.config.presets import width_factor
from tilt_hf.errors import require
from tilt_hf.tasks.task import evaluation_mode
from tilt_hf.training.bodies.freezing import final_norm
from tilt_hf.training.bodies.loading import Checkpoint, quiet_transformers
from tilt_hf.training.bodies.parts import is_norm, layer_of, outputs_first, residual_projections
from tilt_hf.training.bodies.weights import seeded_rng

_QUIET = 0.1  # of its usual output, for what is random
# Of the residual stream's size, at width 128. The norms undo it, so no output changes, but the
# embeddings and the later layers then move faster. At its full size AdamW loses the whole gain.
_STREAM = 0.566
_SIZE = re.compile(r"^(num_|n_(embd|head|layer|inner)|max_position)|_size$|ffn_dim")


def larger_adapter(
    small: ModelAdapter, large: PreTrainedConfig | str | os.PathLike[str]
) -> ModelAdapter:
    """The family of `large`, once it is clear that `small` can grow into it."""
    if not isinstance(large, PreTrainedConfig):
        large = Checkpoint.open(os.fspath(large), weights=False).config
    adapter, kind = adapter_for(language_model_of(large)), small.config.model_type
    require(
        adapter.config.model_type == kind,
        f"A {kind} model cannot grow into a {adapter.config.model_type} model.",
    )
    require(can_grow(adapter), f"A {kind} model has parts that cannot be laid side by side.")
    ours, theirs = (
        body_values(smallest_decoder(one)) | {"head size": head_size(one.config)}
        for one in (small, adapter)
    )
    differing = [n for n in ours if theirs.get(n, ours[n]) != ours[n] and not _SIZE.search(n)]
    require(
        not differing,
        f"This {kind} model cannot grow into one with another {', '.join(differing)}.",
    )
    return adapter


def can_grow(adapter: ModelAdapter) -> bool:
    """Whether two equal copies, in a model of twice the width, compute what one does."""
    if not adapter.can_warm_start:
        return False
    try:
        with seeded_rng(0, "growing"), quiet_transformers():
            words = adapter.with_ids_in_range({"vocab_size": 16})
            config = adapter_for(smallest_decoder(adapter)).with_overrides(**words)
            width, heads = 2 * config.hidden_size, 2 * config.num_attention_heads
            wider = scale_config(config, width, config.num_hidden_layers, heads)
            small, large = (adapter_for(one).build_lm().eval() for one in (config, wider))
            adapter_for(config).rescale(small, 0.1, 0.5)
            grow(lambda _: small, large)
            ids = torch.randint(16, (1, 8))
            return torch.allclose(small(ids).logits, large(ids).logits, atol=1e-2)
    except Exception:  # an architecture may fail in any way on a config that it dislikes
        return False


@torch.no_grad()
def grow(draw: Callable[[int], PreTrainedModel], large: PreTrainedModel) -> None:
    """Lay as many copies as fit into `large`, which has random weights. `draw(n)` is copy n."""
    small = draw(0)
    layout = _Layout(small, large)
    norms = {
        name: _Norm(module) for name, module in large.base_model.named_modules() if is_norm(module)
    }
    shrink = _embedding_scale(small) / _embedding_scale(large)
    for number in range(layout.copies):
        layout.lay(number, draw(number) if number else small)
    filled = layout.copies * small.config.hidden_size
    stream = _STREAM * width_factor(large.config.hidden_size)
    words, output = large.get_input_embeddings(), large.get_output_embeddings()
    for table in (m for m in large.modules() if isinstance(m, nn.Embedding)):
        table.weight.mul_(stream * (shrink if table is words else 1))
    if not _is_tied(large):
        output.weight.mul_(stream * shrink)

    _balance(large, norms, small.config, filled, stream)
    last = norms[str(final_norm(large))]
    last.scale(1 / (layout.copies * stream * shrink))
    last.scale(_QUIET**2, slice(filled, None))


class _Layout:
    """Where each copy's rows and columns go in the large model's parameters."""

    def __init__(self, small: PreTrainedModel, large: PreTrainedModel) -> None:
        self.large, self.configs = large, (small.config, large.config)
        self.fused = [adapter_for(one.config).fused_parts(one) for one in (small, large)]
        self.writers = residual_projections(large)
        require(
            _is_tied(small) or not _is_tied(large),
            "A model with an output layer of its own cannot grow into one with tied embeddings.",
        )
        own = dict(large.base_model.named_parameters())
        self.axes: dict[str, list[list[tuple[Tensor, Tensor]]]] = {}
        for name, tensor in small.base_model.named_parameters():
            require(name in own, f"The model to grow into has no {name}.")
            self.axes[name] = list(self._parts(name, tensor, own[name]))
        parts = (part for axes in self.axes.values() for axis in axes for part in axis)
        self.copies = min(len(theirs) // len(ours) for ours, theirs in parts)
        groups = [one.num_attention_heads // key_value_heads(one) for one in self.configs]
        require(
            self.copies > 0 and groups[0] <= groups[1],
            "The model to grow into is too narrow, or has too few heads.",
        )

    def _parts(
        self, name: str, small: Tensor, large: Tensor
    ) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """For each axis that grows, outputs first: each projection's places in both models."""
        prefix = name.rpartition(".")[0]
        module = self.large.base_model.get_submodule(prefix)
        if is_norm(module) and small.shape == large.shape and self._is_in_attention(prefix):
            return  # all heads share it
        small, large = (outputs_first(module, tensor) for tensor in (small, large))
        is_table = isinstance(module, nn.Embedding)
        for axis in range(1 if is_table else small.ndim):
            ours, theirs = (
                [index[-1] for index in fused[name]]
                if axis == 0 and name in fused
                else [torch.arange(tensor.shape[axis])]
                for fused, tensor in zip(self.fused, (small, large), strict=True)
            )
            is_query = axis == 0 and prefix.endswith(("q_proj", "qkv_proj", "q_norm"))
            if is_query or (axis == 1 and prefix in self.writers and self._is_in_attention(prefix)):
                theirs[0] = self._first_of_each_group(theirs[0])
            yield list(zip(ours, theirs, strict=True))

    def _is_in_attention(self, name: str) -> bool:
        parent = self.large.base_model.get_submodule(name.rpartition(".")[0])
        return "Attention" in type(parent).__name__

    def _first_of_each_group(self, places: Tensor) -> Tensor:
        """A key serves a group of queries. Of a larger group, a copy takes the first few."""
        small, large = self.configs
        heads = places.view(key_value_heads(large), -1, len(places) // large.num_attention_heads)
        return heads[:, : small.num_attention_heads // key_value_heads(small)].flatten()

    def lay(self, number: int, copy: PreTrainedModel) -> None:
        base, width = self.large.base_model, copy.config.hidden_size
        for name, tensor in copy.base_model.named_parameters():
            module = base.get_submodule(name.rpartition(".")[0])
            source, target = (outputs_first(module, t) for t in (tensor, base.get_parameter(name)))
            places = [_places(parts, number) for parts in self.axes[name]]
            if not places:
                target.copy_(source)
            elif len(places) == 2:
                target[places[0]] = 0  # a copy reads only from itself
                target[places[0][:, None], places[1]] = source
            else:
                target[places[0]] = source
        output, own = self.large.get_output_embeddings(), copy.get_output_embeddings()
        if not _is_tied(self.large):
            output.weight[:, number * width :][:, :width] = own.weight
        if output.bias is not None:  # the mean of the copies so far
            output.bias.lerp_(own.bias, 1 / (number + 1))


def _places(parts: list[tuple[Tensor, Tensor]], number: int) -> Tensor:
    places = torch.empty(sum(len(ours) for ours, _ in parts), dtype=torch.long)
    for ours, theirs in parts:
        places[ours] = theirs[number * len(ours) :][: len(ours)]
    return places


class _Norm:
    """Made while its gain is still 1. Gemma's norms store their gain less 1."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.offset = module, 1 - float(module.get_parameter("weight").mean())

    def scale(self, factor: float, places: slice = slice(None)) -> None:
        for name, parameter in self.module.named_parameters():
            offset = self.offset if name == "weight" else 0
            parameter[places] = (parameter[places] + offset) * factor - offset


def _balance(
    large: PreTrainedModel,
    norms: dict[str, _Norm],
    small: PreTrainedConfig,
    filled: int,
    stream: float,
) -> None:
    """Scale what each layer adds, and correct the norms, in one pass over random tokens.

    A norm divides by the size of the whole width, and the copies expect the size of their own part.
    """
    later = large.config.num_hidden_layers - small.num_hidden_layers
    written: list[Tensor] = []

    def is_later(name: str) -> bool:
        return (layer_of(name) or 0) >= small.num_hidden_layers

    def factor(name: str) -> float:
        return stream * (_QUIET * math.sqrt(2 / max(2, later)) if is_later(name) else 1)

    def remember(module: nn.Module, inputs: object, output: Tensor) -> None:
        written[:] = [output]

    def correct(name: str, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        [states] = inputs
        if written and states is written[0]:  # then this norm sets the size of what is added
            norms[name].scale(factor(name))
        if not is_later(name) and states.shape[-1] == large.config.hidden_size > filled:
            ratios = states.square().mean(-1) / states[..., :filled].square().mean(-1)
            norms[name].scale(float(ratios.sqrt().median()), slice(filled))

    with ExitStack() as hooks, evaluation_mode(large):
        for name, writer in residual_projections(large).items():
            for parameter in writer.parameters():
                parameter.mul_(factor(name))
            hooks.enter_context(writer.register_forward_hook(remember))
        for name, norm in norms.items():
            hooks.enter_context(norm.module.register_forward_pre_hook(partial(correct, name)))
        large.base_model(input_ids=torch.randint(large.config.vocab_size, (1, 32)).repeat(1, 2))


def _is_tied(model: PreTrainedModel) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def _embedding_scale(model: PreTrainedModel) -> float:
    """Gemma multiplies its embeddings by the root of its width."""
    table = model.get_input_embeddings()
    ids = torch.arange(min(8, len(table.weight)))
    return float(table(ids).norm() / table.weight[ids].norm())
