"""Matrix products on a CPU, by the kernel that the processor is fast at."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LARGE_WEIGHT = 2**21  # values, beyond which reading a weight takes longer than multiplying by it
_BLOCK_ROWS = 64  # of a weight, which stay in the fastest cache
_FEWEST_FOR_ONEDNN, _MOST_FEW_ROWS = 5, 64


@contextmanager
def _through_onednn() -> Iterator[None]:
    """This setting permits oneDNN to round to bf16. It only does so with AMX."""
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, setting.fp32_precision = setting.fp32_precision, "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


def cpu_capabilities() -> dict[str, Any]:
    return getattr(torch.cpu, "get_capabilities", dict)()


@cache
def prefers_onednn() -> bool:
    """Whether oneDNN multiplies in fp32 faster than torch's default, MKL, and as exactly.

    MKL leaves AVX-512 unused on AMD's processors. The choice is not made by timing, so that a
    machine gives the same result every time.
    """
    processor = cpu_capabilities()
    is_amd = str(processor.get("cpu_name")).startswith("AMD")
    if not (is_amd and processor.get("avx512_bf16") and torch.backends.mkl.is_available()):
        return False
    fine = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    with _through_onednn(), torch.autocast("cpu", enabled=False):
        return torch.equal(fine @ torch.eye(256, dtype=torch.float32, device="cpu"), fine)


@cache
def onednn_doubles_speed() -> bool:
    """From Zen 5 on, which brought VP2INTERSECT. Zen 4 runs AVX-512 in two halves."""
    return prefers_onednn() and bool(cpu_capabilities().get("avx512_vp2intersect"))


@contextmanager
def use_onednn_matmul() -> Iterator[None]:
    """Keep it to large products: it slows the many small ones inside torch's attention."""
    if prefers_onednn():
        with _through_onednn():
            yield
    else:
        yield


def linear_of_few_rows(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `functional.linear` for a step of `generate`, which has few rows and a large weight.

    On AMD's processors, the stock product takes two to three times as long as reading the weight
    does. With the weight as the left factor, in small blocks or under oneDNN, it comes close.
    """
    rows = inputs.flatten(0, -2)
    is_plain = weight.is_cpu and product_dtype(weight) == torch.float32
    gains = weight.numel() >= _LARGE_WEIGHT and len(rows) <= _MOST_FEW_ROWS
    if torch.is_grad_enabled() or not (is_plain and gains and prefers_onednn()):
        return functional.linear(inputs, weight, bias)
    products = rows.new_empty(len(weight), len(rows))
    if len(rows) >= _FEWEST_FOR_ONEDNN:
        with use_onednn_matmul():
            torch.mm(weight, rows.T.contiguous(), out=products)
    else:
        whole = len(weight) // _BLOCK_ROWS * _BLOCK_ROWS
        blocks = weight[:whole].unflatten(0, (-1, _BLOCK_ROWS))
        factor = rows.T.expand(len(blocks), -1, -1)
        torch.bmm(blocks, factor, out=products[:whole].unflatten(0, (-1, _BLOCK_ROWS)))
        torch.mm(weight[whole:], rows.T, out=products[whole:])
    outputs = torch.add(products.T, bias, out=rows.new_empty(len(rows), len(weight)))
    return outputs.unflatten(0, inputs.shape[:-1])


def uses_onednn(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 or (dtype == torch.float32 and prefers_onednn())


def product_dtype(weight: Tensor) -> torch.dtype:
    """The type in which a product with `weight` is computed, under autocast or not."""
    device = weight.device.type
    is_cast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else weight.dtype


def rounded_rows(rows: int) -> int:
    """oneDNN compiles a kernel for each new shape, in about 1 ms, so it is given few shapes."""
    step = max(128, 2 ** rows.bit_length() // 16)
    return -(-rows // step) * step
