"""This module speeds up memory allocation, linear layers and causal attention on a CPU."""

import ctypes
import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from tilt_hf.adapters import adapter_for
from tilt_hf.models.matmul import (
    onednn_doubles_speed,
    prefers_onednn,
    product_dtype,
    rounded_rows,
    use_onednn_matmul,
    uses_onednn,
)
from tilt_hf.storage import Json
from tilt_hf.training.engine.hardware import uses_deepspeed

# These option numbers come from malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
# An older glibc rejects a threshold above 32 MB, and then keeps the previous value.
_MALLOC_OPTIONS = ((_TRIM_THRESHOLD, 2**30), (_MMAP_THRESHOLD, 2**25), (_MMAP_THRESHOLD, 2**27))
_MIN_ROWS = 256  # With fewer rows, the padding costs more time than it saves.
# In a narrower model the extra calls cost more than they save, unless oneDNN is far faster.
_MIN_WIDTH = 128
_QUERY_BLOCK = 64  # Causal attention processes this many queries at a time.
_BLOCKED_LENGTHS = range(128, 513)  # Longer sequences would keep too many weights in memory.


def prepare_process() -> None:
    """Limit the size of torch's kernel caches, and make glibc keep freed memory for reuse.

    The caches grow by about 1 GB when batch shapes vary. They read their limits at the first matrix
    multiplication, so this must be called before that. By default, glibc returns large freed blocks
    to the system, so each step would take a page fault for every 4 kB of activations.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "256")
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        for option, size in _MALLOC_OPTIONS:
            ctypes.CDLL(None).mallopt(option, size)


def training_kernels(
    model: PreTrainedModel, *, has_few_shapes: bool
) -> AbstractContextManager[object]:
    """Return the context manager that selects fast kernels for an uncompiled training step."""
    is_built_in_on_cpu = (
        model.device.type == "cpu" and not adapter_for(model.config).fuses_attention
    )
    if has_few_shapes and is_built_in_on_cpu:
        # With only a few batch shapes, oneDNN needs no further padding.
        return use_onednn_matmul()
    return fast_kernels(model)


def fast_kernels(model: PreTrainedModel) -> AbstractContextManager[object]:
    """Return a context manager that runs forward passes with `CpuKernels`, where that is faster.

    It does nothing on a GPU, under DeepSpeed, which has its own kernels, or with gradient
    checkpointing, which would repeat the forward pass outside the context.
    """
    repeats_forward = any(
        getattr(module, "gradient_checkpointing", False) for module in model.modules()
    )
    if repeats_forward or uses_deepspeed() or model.device.type != "cpu":
        return nullcontext()
    widths = (min(weight.shape) for weight in model.parameters() if weight.ndim == 2)
    is_faster = onednn_doubles_speed() or any(width >= _MIN_WIDTH for width in widths)
    return CpuKernels() if is_faster else nullcontext()


def _padded(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """Convert a matrix to `dtype`, and pad it with rows of zeros to one of a few standard heights.

    oneDNN compiles a kernel for each new shape, so fewer shapes are faster.
    """
    rows = len(matrix)
    if rows == rounded_rows(rows):
        return matrix.to(dtype)
    padded = matrix.new_empty(rounded_rows(rows), matrix.shape[1], dtype=dtype)
    padded[:rows] = matrix
    padded[rows:] = 0
    return padded


class _Linear(torch.autograd.Function):
    """This function computes a linear layer with oneDNN, which compiles a kernel for each shape.

    To keep the shapes few, the input is padded with rows of zeros to one of a few standard heights.
    The padding is removed from the output and from the gradient.
    """

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype = product_dtype(weight)
        ctx.rows = len(inputs)
        inputs = _padded(inputs, dtype)
        weight = weight.to(dtype)
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        with use_onednn_matmul():
            output = inputs @ weight.T
        output.resize_(ctx.rows, len(weight))
        return output if bias is None else output.add_(bias.to(dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight) = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad
        padded = _padded(gradient, weight.dtype)
        with use_onednn_matmul():
            input_grad = (padded @ weight)[: ctx.rows] if needs_grad[0] else None
            weight_grad = None
            # oneDNN copies the transposed matrix, so the narrower matrix is the one to transpose.
            if needs_grad[1]:
                is_wide = padded.shape[1] > inputs.shape[1]
                weight_grad = (inputs.T @ padded).T if is_wide else padded.T @ inputs
        return input_grad, weight_grad, gradient.sum(0) if needs_grad[2] else None


class _CausalAttention(torch.autograd.Function):
    """This function computes causal attention on tensors of shape [heads, length, width].

    It processes the queries in blocks. Each block is multiplied only with the keys up to its last
    position, which skips most of the masked half of the attention matrix.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        future_mask = query.new_full((_QUERY_BLOCK, _QUERY_BLOCK), -torch.inf).triu(1)
        weights: list[Tensor] = []
        outputs = []
        with use_onednn_matmul():
            for block in query.split(_QUERY_BLOCK, 1):
                start = len(weights) * _QUERY_BLOCK
                size = block.shape[1]
                scores = block @ key[:, : start + size].mT
                scores[:, :, start:] += future_mask[:size, :size]
                weights.append(torch.softmax(scores, 2, out=scores))
                outputs.append(scores @ value[:, : start + size])
        output = torch.cat(outputs, 1)
        ctx.save_for_backward(query, key, value, output, *weights)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        query, key, value, output, *weights = ctx.saved_tensors
        # This is the mean of each query's score gradients, weighted by its attention weights.
        means = (gradient * output).sum(2, keepdim=True)
        query_grads = []
        key_grad = torch.zeros_like(key)
        value_grad = torch.zeros_like(value)
        blocks = (tensor.split(_QUERY_BLOCK, 1) for tensor in (query, gradient, means))
        with use_onednn_matmul():
            for weight, queries, output_grad, mean in zip(weights, *blocks, strict=True):
                visible = slice(weight.shape[2])
                score_grad = (output_grad @ value[:, visible].mT).sub_(mean).mul_(weight)
                query_grads.append(score_grad @ key[:, visible])
                key_grad[:, visible] += score_grad.mT @ queries
                value_grad[:, visible] += weight.mT @ output_grad
        return torch.cat(query_grads, 1), key_grad, value_grad


class CpuKernels(TorchFunctionMode):
    """This context manager replaces linear layers and attention with faster CPU implementations.

    It only has to surround the forward pass. The backward pass is then fast too, but it does not
    support second derivatives.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear and len(args) == 3 and _is_large(*args[:2]):
            inputs, weight, bias = args
            return _Linear.apply(inputs.flatten(0, -2), weight, bias).unflatten(
                0, inputs.shape[:-1]
            )
        if function is functional.scaled_dot_product_attention and _is_plain(args, kwargs or {}):
            query, key, value = args
            scale = kwargs.get("scale") or query.shape[-1] ** -0.5
            with torch.autocast("cpu", enabled=False):
                parts = (part.float().flatten(0, 1) for part in (query.float() * scale, key, value))
                output = _CausalAttention.apply(*parts)
            # Give the result the memory layout that torch's own attention returns.
            by_token = output.unflatten(0, query.shape[:2]).transpose(1, 2)
            return by_token.contiguous().to(product_dtype(value)).transpose(1, 2)
        if function is functional.scaled_dot_product_attention and _is_short_bf16(args):
            with torch.autocast("cpu", enabled=False):
                options = {name: _to_float32(value) for name, value in (kwargs or {}).items()}
                return function(*map(_to_float32, args), **options).bfloat16()
        return function(*args, **kwargs or {})


def _is_short_bf16(args: tuple[Tensor, ...]) -> bool:
    """Return whether these are short bf16 sequences, whose attention is much faster in fp32."""
    is_short = len(args) >= 3 and args[1].shape[-2] < _BLOCKED_LENGTHS.start
    return is_short and product_dtype(args[2]) == torch.bfloat16 and prefers_onednn()


def _to_float32(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _is_large(inputs: Tensor, weight: Tensor) -> bool:
    """Return whether a linear layer's input has enough rows to be faster with oneDNN."""
    is_matrix = weight.ndim == 2 and inputs.shape[:-1].numel() >= _MIN_ROWS
    return is_matrix and uses_onednn(product_dtype(weight))


def _is_plain(args: tuple[Tensor, ...], options: Json) -> bool:
    """Return whether `_CausalAttention` supports this attention call and is faster than torch.

    The call must be causal, with no mask, no dropout and equal shapes for queries, keys and values.
    """
    used_options = {name for name, value in options.items() if torch.is_tensor(value) or value}
    if (
        used_options - {"scale"} != {"is_causal"}
        or len(args) != 3
        or args[0].dtype == torch.float64
    ):
        return False
    shape = args[0].shape
    has_equal_shapes = len(shape) == 4 and shape == args[1].shape == args[2].shape
    return has_equal_shapes and shape[2] in _BLOCKED_LENGTHS and prefers_onednn()


def set_gradient_checkpointing(model: PreTrainedModel, enabled: bool) -> None:
    """Turn gradient checkpointing on or off, in a way that also works when layers are frozen."""
    # Later releases of `transformers` 5 use the new name.
    is_renamed = hasattr(model, "activation_checkpointing_enable")
    name = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
    if enabled:
        getattr(model, f"{name}_enable")({"use_reentrant": False})
    else:
        getattr(model, f"{name}_disable")()
