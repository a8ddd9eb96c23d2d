"""This module chooses the faster library, MKL or oneDNN, for matrix products on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# A weight matrix with this many values takes longer to read from memory than to multiply by.
_LARGE_WEIGHT = 2**21
_BLOCK_ROWS = 64  # This many rows of a weight matrix fit in the processor's fastest cache.
_MIN_ROWS_FOR_ONEDNN = 5
_MAX_FEW_ROWS = 64


@contextmanager
def _through_onednn() -> Iterator[None]:
    """Make torch use the oneDNN library for fp32 matrix products while the context is active.

    The torch flag that does this also lets oneDNN round to bf16, which it does only on processors
    with Intel's AMX instructions.
    """
    setting = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = setting.fp32_precision
    setting.fp32_precision = "bf16"
    try:
        yield
    finally:
        setting.fp32_precision = before


def cpu_capabilities() -> dict[str, Any]:
    return getattr(torch.cpu, "get_capabilities", dict)()


@cache
def prefers_onednn() -> bool:
    """Return whether this CPU multiplies fp32 matrices faster with oneDNN than with MKL.

    oneDNN must also be as precise. MKL is torch's default library, but it does not use AVX-512 on
    AMD's processors. The answer is not found by timing them, so that a machine always picks the
    same library and gives the same results.
    """
    processor = cpu_capabilities()
    is_amd = str(processor.get("cpu_name")).startswith("AMD")
    if not (is_amd and processor.get("avx512_bf16") and torch.backends.mkl.is_available()):
        return False
    precise_values = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    with _through_onednn(), torch.autocast("cpu", enabled=False):
        return torch.equal(
            precise_values @ torch.eye(256, dtype=torch.float32, device="cpu"), precise_values
        )


@cache
def onednn_doubles_speed() -> bool:
    """Return whether oneDNN is about twice as fast as MKL here, as it is from AMD's Zen 5 on.

    Zen 5 is recognised by its VP2INTERSECT instruction. Zen 4 gains less, because it runs each
    AVX-512 instruction in two halves.
    """
    return prefers_onednn() and bool(cpu_capabilities().get("avx512_vp2intersect"))


@contextmanager
def use_onednn_matmul() -> Iterator[None]:
    """Use oneDNN for fp32 matrix products inside this context, if it is faster on this CPU.

    Wrap only large products in it, because it slows the many small ones inside torch's attention.
    """
    if prefers_onednn():
        with _through_onednn():
            yield
    else:
        yield


def linear_of_few_rows(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `functional.linear` quickly for few rows and a large weight, as in `generate`.

    Such a product should take about as long as reading the weight from memory, but on AMD's
    processors torch takes two to three times as long. Computing `weight @ inputs.T` instead, in
    small blocks or with the oneDNN library, takes little longer than the read.
    """
    rows = inputs.flatten(0, -2)
    is_plain = weight.is_cpu and product_dtype(weight) == torch.float32
    is_faster = weight.numel() >= _LARGE_WEIGHT and len(rows) <= _MAX_FEW_ROWS
    if torch.is_grad_enabled() or not (is_plain and is_faster and prefers_onednn()):
        return functional.linear(inputs, weight, bias)
    products = rows.new_empty(len(weight), len(rows))
    if len(rows) >= _MIN_ROWS_FOR_ONEDNN:
        with use_onednn_matmul():
            torch.mm(weight, rows.T.contiguous(), out=products)
    else:
        rows_in_blocks = len(weight) // _BLOCK_ROWS * _BLOCK_ROWS
        blocks = weight[:rows_in_blocks].unflatten(0, (-1, _BLOCK_ROWS))
        factor = rows.T.expand(len(blocks), -1, -1)
        torch.bmm(blocks, factor, out=products[:rows_in_blocks].unflatten(0, (-1, _BLOCK_ROWS)))
        torch.mm(weight[rows_in_blocks:], rows.T, out=products[rows_in_blocks:])
    outputs = torch.add(products.T, bias, out=rows.new_empty(len(rows), len(weight)))
    return outputs.unflatten(0, inputs.shape[:-1])


def uses_onednn(dtype: torch.dtype) -> bool:
    """Return whether this CPU's matrix products in `dtype` are computed by oneDNN."""
    return dtype == torch.bfloat16 or (dtype == torch.float32 and prefers_onednn())


def product_dtype(weight: Tensor) -> torch.dtype:
    """Return the dtype in which a product with `weight` is computed, allowing for autocast."""
    device = weight.device.type
    is_cast = torch.is_autocast_enabled(device) and weight.dtype != torch.float64
    return torch.get_autocast_dtype(device) if is_cast else weight.dtype


def rounded_rows(rows: int) -> int:
    """Round a matrix's number of rows up to a multiple of 128, or of a larger power of two.

    The larger step is for large matrices, and adds at most an eighth. Rounding leaves few distinct
    shapes, which matters because the oneDNN library takes about 1 ms to compile a kernel for each.
    """
    step = max(128, 2 ** rows.bit_length() // 16)
    return -(-rows // step) * step
