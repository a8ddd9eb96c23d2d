"""Grows a small decoder into a larger one, whose first layers hold copies of it side by side.

Each copy has its own slice of the hidden size, its own heads and feed-forward units, and its own
random draw of the embeddings. The logits are the mean of the copies' logits. The weights that no
copy fills stay random, and are scaled to add little to the output at first.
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
from tilt_hf.training.bodies.parts import (
    is_norm,
    layer_of,
    outputs_first,
    projections,
    residual_projections,
)
from tilt_hf.training.bodies.weights import seeded_rng

_RANDOM_SCALE = 0.1  # the factor on the output of the weights that stay random
# The factor on the residual stream at a width of 128. The norms undo it, so no output changes, but
# the embeddings and the later layers then learn faster. Without it, training with AdamW loses the
# whole gain.
_RESIDUAL_SCALE = 0.566
_SIZE = re.compile(r"^(num_|n_(embd|head|layer|inner)|max_position)|_size$|ffn_dim")


def larger_adapter(
    small: ModelAdapter, large: PreTrainedConfig | str | os.PathLike[str]
) -> ModelAdapter:
    """Return the `ModelAdapter` for the config `large`, which copies of `small` are to initialise.

    Raise an error if the small model's weights cannot be copied into a model with that config.
    """
    if not isinstance(large, PreTrainedConfig):
        large = Checkpoint.open(os.fspath(large), weights=False).config
    adapter = adapter_for(language_model_of(large))
    kind = small.config.model_type
    require(
        adapter.config.model_type == kind,
        f"A {kind} model cannot grow into a {adapter.config.model_type} model.",
    )
    require(
        can_grow(adapter),
        f"A {kind} model cannot be grown, because copies of its layers cannot be placed side by "
        "side in a wider model. Leave out grow_into.",
    )
    small_values, large_values = (
        body_values(smallest_decoder(model_adapter))
        | {"head size": head_size(model_adapter.config)}
        for model_adapter in (small, adapter)
    )
    differing = [
        name
        for name in small_values
        if large_values.get(name, small_values[name]) != small_values[name]
        and not _SIZE.search(name)
    ]
    require(
        not differing,
        f"This {kind} model cannot grow into a config with a different {', '.join(differing)}. "
        "Give both models the same value for that.",
    )
    return adapter


def can_grow(adapter: ModelAdapter) -> bool:
    """Return whether a small model of this architecture can initialise a wider one.

    The test is whether a model of twice the width, filled with two equal copies of a small model
    side by side, gives the same logits as the small model.
    """
    if not adapter.can_warm_start:
        return False
    try:
        with seeded_rng(0, "growing"), quiet_transformers():
            words = adapter.with_ids_in_range({"vocab_size": 16})
            config = adapter_for(smallest_decoder(adapter)).with_overrides(**words)
            width = 2 * config.hidden_size
            heads = 2 * config.num_attention_heads
            wider = scale_config(config, width, config.num_hidden_layers, heads)
            small, large = (
                adapter_for(model_config).build_lm().eval() for model_config in (config, wider)
            )
            adapter_for(config).rescale(small, 0.1, 0.5)
            grow(lambda _: small, large)
            ids = torch.randint(16, (1, 8))
            return torch.allclose(small(ids).logits, large(ids).logits, atol=1e-2)
    except Exception:  # an architecture may raise any kind of error on an unusual config
        return False


@torch.no_grad()
def grow(
    draw: Callable[[int], PreTrainedModel], large: PreTrainedModel, slowdown: float = 1
) -> None:
    """Fill the randomly initialised model `large` with as many copies of a small model as fit.

    `draw(n)` returns copy number `n`. `slowdown` is the setting `layer_slowdown`.
    """
    small = draw(0)
    layout = _Layout(small, large)
    norms = {
        name: _Norm(module) for name, module in large.base_model.named_modules() if is_norm(module)
    }
    shrink = _embedding_scale(small) / _embedding_scale(large)
    for number in range(layout.copies):
        layout.insert_copy(number, draw(number) if number else small)
    filled = layout.copies * small.config.hidden_size
    stream = _RESIDUAL_SCALE * width_factor(large.config.hidden_size)
    words = large.get_input_embeddings()
    output = large.get_output_embeddings()
    for table in (m for m in large.modules() if isinstance(m, nn.Embedding)):
        table.weight.mul_(stream * (shrink if table is words else 1))
    if _is_tied(small):  # The two tables start equal, even in the width that no copy fills.
        output.weight.copy_(words.weight)
    else:
        output.weight.mul_(stream * shrink)

    _balance(large, norms, small.config, filled, stream)
    last = norms[str(final_norm(large))]
    last.scale(1 / (layout.copies * stream * shrink))
    last.scale(_RANDOM_SCALE**2, slice(filled, None))
    if slowdown != 1:
        layers = range(small.config.num_hidden_layers)
        _slow_down(
            large, [norm for name, norm in norms.items() if layer_of(name) in layers], slowdown
        )


class _Layout:
    """Says where each copy of a small model goes in the weight matrices of a larger model."""

    def __init__(self, small: PreTrainedModel, large: PreTrainedModel) -> None:
        self.large = large
        self.configs = (small.config, large.config)
        self.fused = [adapter_for(model.config).fused_parts(model) for model in (small, large)]
        self.residual_projections = residual_projections(large)
        require(
            _is_tied(small) or not _is_tied(large),
            "A model with an output layer of its own cannot grow into one with tied embeddings.",
        )
        large_parameters = dict(large.base_model.named_parameters())
        self.axes: dict[str, list[list[tuple[Tensor, Tensor]]]] = {}
        for name, tensor in small.base_model.named_parameters():
            require(
                name in large_parameters,
                f"The model to grow into has no parameter {name}. It needs at least the layers of "
                "the small model.",
            )
            self.axes[name] = list(self._axis_indices(name, tensor, large_parameters[name]))
        parts = (part for axes in self.axes.values() for axis in axes for part in axis)
        self.copies = min(
            len(large_indices) // len(small_indices) for small_indices, large_indices in parts
        )
        groups = [config.num_attention_heads // key_value_heads(config) for config in self.configs]
        require(
            self.copies > 0 and groups[0] <= groups[1],
            "The model to grow into is too narrow, or has too few attention heads, to hold a "
            "copy of the small model. Give grow_into a larger config.",
        )

    def _axis_indices(
        self, name: str, small: Tensor, large: Tensor
    ) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Yield the indices that map a small model's parameter into a larger model's, axis by axis.

        The output axis comes first. Each item is a list of (small indices, large indices) pairs. It
        has one pair, or several for a fused parameter, such as one each for queries, keys and
        values.
        """
        prefix = name.rpartition(".")[0]
        module = self.large.base_model.get_submodule(prefix)
        if is_norm(module) and small.shape == large.shape and self._is_in_attention(prefix):
            return  # all heads share this norm, so it does not grow
        small, large = (outputs_first(module, tensor) for tensor in (small, large))
        is_table = isinstance(module, nn.Embedding)
        for axis in range(1 if is_table else small.ndim):
            small_indices, large_indices = (
                [index[-1] for index in fused[name]]
                if axis == 0 and name in fused
                else [torch.arange(tensor.shape[axis])]
                for fused, tensor in zip(self.fused, (small, large), strict=True)
            )
            is_query = axis == 0 and prefix.endswith(("q_proj", "qkv_proj", "q_norm"))
            if is_query or (
                axis == 1 and prefix in self.residual_projections and self._is_in_attention(prefix)
            ):
                large_indices[0] = self._first_of_each_group(large_indices[0])
            yield list(zip(small_indices, large_indices, strict=True))

    def _is_in_attention(self, name: str) -> bool:
        parent = self.large.base_model.get_submodule(name.rpartition(".")[0])
        return "Attention" in type(parent).__name__

    def _first_of_each_group(self, indices: Tensor) -> Tensor:
        """Select the query heads of a large model into which a small model's heads are copied.

        In grouped-query attention, each key head serves a group of query heads. If the large
        model's groups are larger, only the first few heads of each group are selected from
        `indices`.
        """
        small, large = self.configs
        heads = indices.view(key_value_heads(large), -1, len(indices) // large.num_attention_heads)
        return heads[:, : small.num_attention_heads // key_value_heads(small)].flatten()

    def insert_copy(self, number: int, copy: PreTrainedModel) -> None:
        """Write the weights of the small model `copy` into slice `number` of the large model."""
        base = self.large.base_model
        width = copy.config.hidden_size
        for name, tensor in copy.base_model.named_parameters():
            module = base.get_submodule(name.rpartition(".")[0])
            source, target = (outputs_first(module, t) for t in (tensor, base.get_parameter(name)))
            indices = [_copy_indices(parts, number) for parts in self.axes[name]]
            if not indices:
                target.copy_(source)
            elif len(indices) == 2:
                target[indices[0]] = 0  # a copy reads only from itself
                target[indices[0][:, None], indices[1]] = source
            else:
                target[indices[0]] = source
        output = self.large.get_output_embeddings()
        copy_output = copy.get_output_embeddings()
        if not _is_tied(self.large):
            output.weight[:, number * width :][:, :width] = copy_output.weight
        if output.bias is not None:  # the mean of the copies so far
            output.bias.lerp_(copy_output.bias, 1 / (number + 1))


def _copy_indices(parts: list[tuple[Tensor, Tensor]], number: int) -> Tensor:
    indices = torch.empty(sum(len(small_indices) for small_indices, _ in parts), dtype=torch.long)
    for small_indices, large_indices in parts:
        indices[small_indices] = large_indices[number * len(small_indices) :][: len(small_indices)]
    return indices


class _Norm:
    """Rescales the output of a normalisation layer.

    It must be created while the layer's gain is still 1. That is how it detects norms such as
    Gemma's, which store their gain minus 1.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.offset = 1 - float(module.get_parameter("weight").mean())

    def scale(self, factor: float, dimensions: slice = slice(None)) -> None:
        for name, parameter in self.module.named_parameters():
            offset = self.offset if name == "weight" else 0
            parameter[dimensions] = (parameter[dimensions] + offset) * factor - offset


def _balance(
    large: PreTrainedModel,
    norms: dict[str, _Norm],
    small: PreTrainedConfig,
    filled: int,
    stream: float,
) -> None:
    """Rescale a large model whose first layers have just been filled with copies of a small one.

    This scales what each layer adds to the hidden state, and then corrects the norms in one pass
    over random tokens. They need it because a norm divides by the magnitude of the whole hidden
    state, whereas the copies expect that of only the `filled` dimensions that they occupy.
    """
    later = large.config.num_hidden_layers - small.num_hidden_layers
    written: list[Tensor] = []

    def is_later(name: str) -> bool:
        return (layer_of(name) or 0) >= small.num_hidden_layers

    def factor(name: str) -> float:
        return stream * (_RANDOM_SCALE * math.sqrt(2 / max(2, later)) if is_later(name) else 1)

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


def _slow_down(model: PreTrainedModel, norms: list[_Norm], factor: float) -> None:
    """Divide each norm by `factor`, and multiply the matrices that read its output by `factor`.

    The steps of Muon and AdamW have a fixed size, so they change a larger matrix less. That keeps
    the first steps on real text from erasing what the layers have learned. A norm is left as it is
    if anything else reads its output, as the residual stream does in a post-norm model.
    """
    ids = torch.arange(8)[None] % model.config.vocab_size
    outputs: dict[nn.Module, Tensor] = {}
    inputs: dict[nn.Module, Tensor] = {}

    def record(module: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        inputs[module] = arguments[0]
        outputs[module] = output

    def rescale(norm: _Norm, readers: list[nn.Module], factor: float) -> None:
        norm.scale(1 / factor)
        for reader in readers:
            reader.get_parameter("weight").mul_(factor)

    linear = list(projections(model).values())
    with evaluation_mode(model):
        with ExitStack() as hooks:
            for module in (*linear, *(norm.module for norm in norms)):
                hooks.enter_context(module.register_forward_hook(record))
            expected = model.base_model(input_ids=ids)[0]
        for norm in norms:
            readers = [module for module in linear if inputs.get(module) is outputs[norm.module]]
            if readers:
                rescale(norm, readers, factor)
                error = model.base_model(input_ids=ids)[0] - expected
                if error.norm() > 1e-3 * expected.norm():
                    rescale(norm, readers, 1 / factor)


def _is_tied(model: PreTrainedModel) -> bool:
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


def _embedding_scale(model: PreTrainedModel) -> float:
    """Return the factor by which a model scales its embeddings, such as Gemma's sqrt(width)."""
    table = model.get_input_embeddings()
    ids = torch.arange(min(8, len(table.weight)))
    return float(table(ids).norm() / table.weight[ids].norm())
