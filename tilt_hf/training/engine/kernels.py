"""A faster training step on a CPU: its memory, `nn.Linear` layers and causal attention."""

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

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # as in malloc.h
# An older glibc refuses a threshold above 32 MB, and keeps the one before.
_MALLOC_OPTIONS = ((_TRIM_THRESHOLD, 2**30), (_MMAP_THRESHOLD, 2**25), (_MMAP_THRESHOLD, 2**27))
_MIN_ROWS = 256  # below which the padding costs more than it saves
_MIN_WIDTH = 128  # below which the calls cost more than they save, unless products are far faster
_QUERY_BLOCK, _BLOCKED_LENGTHS = (
    64,
    range(128, 513),
)  # queries at a time. Longer rows would keep too much


def prepare_process() -> None:
    """Bound torch's caches of kernels, and keep freed memory for the next step.

    Those caches grow by about 1 GB when shapes vary, and read their bounds at the first product.
    And glibc hands large blocks back to the system, so each step would take a page fault for every
    4 kB of its activations.
    """
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "256")
    if platform.libc_ver()[0] == "glibc" and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        for option, size in _MALLOC_OPTIONS:
            ctypes.CDLL(None).mallopt(option, size)


def training_kernels(
    model: PreTrainedModel, *, has_few_shapes: bool
) -> AbstractContextManager[object]:
    """Return the context for the forward and the backward pass of a step that is not compiled."""
    is_ours_on_cpu = model.device.type == "cpu" and not adapter_for(model.config).fuses_attention
    if has_few_shapes and is_ours_on_cpu:
        return use_onednn_matmul()  # with few shapes, oneDNN can take every product as it is
    return fast_kernels(model)


def fast_kernels(model: PreTrainedModel) -> AbstractContextManager[object]:
    """For scoring, or a training step's forward pass.

    DeepSpeed brings its own, and checkpointing would repeat the pass without these.
    """
    repeats = any(getattr(module, "gradient_checkpointing", False) for module in model.modules())
    if repeats or uses_deepspeed() or model.device.type != "cpu":
        return nullcontext()
    widths = (min(weight.shape) for weight in model.parameters() if weight.ndim == 2)
    pays = onednn_doubles_speed() or any(width >= _MIN_WIDTH for width in widths)
    return CpuKernels() if pays else nullcontext()


def _padded(table: Tensor, dtype: torch.dtype) -> Tensor:
    rows = len(table)
    if rows == rounded_rows(rows):
        return table.to(dtype)
    padded = table.new_empty(rounded_rows(rows), table.shape[1], dtype=dtype)
    padded[:rows], padded[rows:] = table, 0
    return padded


class _Linear(torch.autograd.Function):
    """Rows of zeros are added for the products, and cut from their results."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        dtype, ctx.rows = product_dtype(weight), len(table)
        table, weight = _padded(table, dtype), weight.to(dtype)
        ctx.save_for_backward(table if ctx.needs_input_grad[1] else None, weight)
        with use_onednn_matmul():
            output = table @ weight.T
        output.resize_(ctx.rows, len(weight))
        return output if bias is None else output.add_(bias.to(dtype))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (table, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        padded = _padded(gradient, weight.dtype)
        with use_onednn_matmul():
            to_table = (padded @ weight)[: ctx.rows] if needs[0] else None
            to_weight = None
            if needs[1]:  # oneDNN first copies the transposed factor, so that is the narrower one
                is_wide = padded.shape[1] > table.shape[1]
                to_weight = (table.T @ padded).T if is_wide else padded.T @ table
        return to_table, to_weight, gradient.sum(0) if needs[2] else None


class _CausalAttention(torch.autograd.Function):
    """Of [heads, length, width]. Each block of queries meets only the keys up to its end."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        future = query.new_full((_QUERY_BLOCK, _QUERY_BLOCK), -torch.inf).triu(1)
        weights: list[Tensor] = []
        mixed = []
        with use_onednn_matmul():
            for block in query.split(_QUERY_BLOCK, 1):
                start, size = len(weights) * _QUERY_BLOCK, block.shape[1]
                scores = block @ key[:, : start + size].mT
                scores[:, :, start:] += future[:size, :size]
                weights.append(torch.softmax(scores, 2, out=scores))
                mixed.append(scores @ value[:, : start + size])
        output = torch.cat(mixed, 1)
        ctx.save_for_backward(query, key, value, output, *weights)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        query, key, value, output, *weights = ctx.saved_tensors
        means = (gradient * output).sum(2, keepdim=True)  # of each row's gradient, by its weights
        to_query, to_key, to_value = [], torch.zeros_like(key), torch.zeros_like(value)
        blocks = (whole.split(_QUERY_BLOCK, 1) for whole in (query, gradient, means))
        with use_onednn_matmul():
            for weight, queries, given, mean in zip(weights, *blocks, strict=True):
                seen = slice(weight.shape[2])
                to_scores = (given @ value[:, seen].mT).sub_(mean).mul_(weight)
                to_query.append(to_scores @ key[:, seen])
                to_key[:, seen] += to_scores.mT @ queries
                to_value[:, seen] += weight.mT @ given
        return torch.cat(to_query, 1), to_key, to_value


class CpuKernels(TorchFunctionMode):
    """Around a forward pass. Its backward pass is fast too, and has no second derivative."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is functional.linear and len(args) == 3 and _is_large(*args[:2]):
            table, weight, bias = args
            return _Linear.apply(table.flatten(0, -2), weight, bias).unflatten(0, table.shape[:-1])
        if function is functional.scaled_dot_product_attention and _is_plain(args, kwargs or {}):
            query, key, value = args
            scale = kwargs.get("scale") or query.shape[-1] ** -0.5
            with torch.autocast("cpu", enabled=False):
                parts = (part.float().flatten(0, 1) for part in (query.float() * scale, key, value))
                mixed = _CausalAttention.apply(*parts)
            by_token = mixed.unflatten(0, query.shape[:2]).transpose(1, 2)  # as torch lays it out
            return by_token.contiguous().to(product_dtype(value)).transpose(1, 2)
        if function is functional.scaled_dot_product_attention and _is_short_bf16(args):
            with torch.autocast("cpu", enabled=False):
                options = {name: _widened(value) for name, value in (kwargs or {}).items()}
                return function(*map(_widened, args), **options).bfloat16()
        return function(*args, **kwargs or {})


def _is_short_bf16(args: tuple[Tensor, ...]) -> bool:
    """Whether torch's attention is several times faster in fp32."""
    is_short = len(args) >= 3 and args[1].shape[-2] < _BLOCKED_LENGTHS.start
    return is_short and product_dtype(args[2]) == torch.bfloat16 and prefers_onednn()


def _widened(value: object) -> object:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _is_large(table: Tensor, weight: Tensor) -> bool:
    is_matrix = weight.ndim == 2 and table.shape[:-1].numel() >= _MIN_ROWS
    return is_matrix and uses_onednn(product_dtype(weight))


def _is_plain(args: tuple[Tensor, ...], options: Json) -> bool:
    """Whether attention is causal and nothing more, where oneDNN beats torch's own kernel."""
    asked = {name for name, value in options.items() if torch.is_tensor(value) or value}
    if asked - {"scale"} != {"is_causal"} or len(args) != 3 or args[0].dtype == torch.float64:
        return False
    shape = args[0].shape
    is_alike = len(shape) == 4 and shape == args[1].shape == args[2].shape
    return is_alike and shape[2] in _BLOCKED_LENGTHS and prefers_onednn()


def set_gradient_checkpointing(model: PreTrainedModel, enabled: bool) -> None:
    """Turn gradient checkpointing on or off, in the form that also works for a frozen body."""
    is_renamed = hasattr(model, "activation_checkpointing_enable")  # in later `transformers` 5
    name = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
    if enabled:
        getattr(model, f"{name}_enable")({"use_reentrant": False})
    else:
        getattr(model, f"{name}_disable")()
