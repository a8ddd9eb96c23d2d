"""The CPU's fast kernels give the losses and gradients of torch's own."""

import pytest
import torch
from torch.nn import functional
from transformers import LlamaConfig, LlamaForCausalLM

from tilt_hf.models import matmul
from tilt_hf.training.engine import kernels
from tilt_hf.training.engine.kernels import CpuKernels


@pytest.fixture
def everywhere(monkeypatch):
    """Take the fast paths on any processor, with whichever products it has."""
    monkeypatch.setattr(kernels, "prefers_onednn", lambda: True)
    monkeypatch.setattr(kernels, "onednn_doubles_speed", lambda: True)
    monkeypatch.setattr(kernels, "uses_onednn", lambda dtype: True)


def both(function, inputs, bf16=False):
    """Return the fast result's graph, and its outputs and gradients paired with float64 ones."""
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16), CpuKernels():
        fast = function(*inputs)
    twins = [tensor.detach().double().requires_grad_(tensor.requires_grad) for tensor in inputs]
    slow = function(*twins)
    direction = torch.randn(fast.shape)
    results = [
        (result, *torch.autograd.grad(result, [x for x in given if x.requires_grad], direction))
        for result, given in ((fast, inputs), (slow, twins))
    ]
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < (1e-2 if bf16 else 1e-6) * theirs.norm()
    return fast


def made_by(result):
    waiting = [result.grad_fn]
    names = set()
    while waiting:
        if (node := waiting.pop()) is not None:
            names.add(node.name())
            waiting += [before for before, _ in node.next_functions]
    return names


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_a_linear_layer_of_any_shape(everywhere, seed, bf16):
    torch.manual_seed(seed)
    rows, inputs, outputs = (int(size) for size in torch.randint(90, 300, (3,)))
    table = torch.randn(3, 128 if seed == 0 else rows, inputs, requires_grad=True)
    weight = torch.randn(outputs, inputs, requires_grad=seed != 1)
    given = [table, weight, torch.randn(outputs, requires_grad=seed != 1)][: 2 + (seed != 2)]
    result = both(lambda x, w, b=None: functional.linear(x, w, b).mul_(2), given, bf16)
    assert "_LinearBackward" in made_by(result)
    assert result.dtype == (torch.bfloat16 if bf16 else torch.float32)


@pytest.mark.parametrize(("length", "scale"), [(128, None), (129, 0.1), (200, None), (512, 0.3)])
def test_causal_attention(everywhere, length, scale):
    torch.manual_seed(length)
    inputs = [torch.randn(2, length, 3, 16).transpose(1, 2).requires_grad_() for _ in range(3)]
    options = {"attn_mask": None, "dropout_p": 0.0, "is_causal": True, "scale": scale}
    result = both(lambda *x: functional.scaled_dot_product_attention(*x, **options), inputs)
    assert "_CausalAttentionBackward" in made_by(result)
    assert result.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize(
    ("heads", "options"),
    [
        (4, {}),
        (4, {"attn_mask": torch.ones(128, 128, dtype=torch.bool).triu()}),
        (4, {"is_causal": True, "dropout_p": 0.5}),
        (2, {"is_causal": True, "enable_gqa": True}),
    ],
)
def test_any_other_attention_is_left_to_torch(everywhere, heads, options):
    query = torch.randn(1, 4, 128, 8, requires_grad=True)
    key = torch.randn(1, heads, 128, 8)
    with CpuKernels():
        result = functional.scaled_dot_product_attention(query, key, key, **options)
    assert "_CausalAttentionBackward" not in made_by(result)


def test_short_attention_under_bf16_is_computed_in_fp32(everywhere):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 2, 4, 20, 8)
    mask = torch.randn(20, 20)
    with torch.autocast("cpu", torch.bfloat16), CpuKernels():
        actual = functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)
    assert torch.equal(
        actual, functional.scaled_dot_product_attention(query, key, value, mask).bfloat16()
    )


@pytest.mark.parametrize("seed", range(8))
def test_fast_products_keep_every_bit_of_fp32_and_restore_the_setting(seed):
    torch.manual_seed(seed)
    rows, size = (int(n) for n in torch.randint(1, 700, (2,)))
    table = torch.randn(rows, size)
    before = torch.backends.mkldnn.matmul.fp32_precision
    with matmul.use_onednn_matmul():
        assert torch.equal(table @ torch.eye(size), table)
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_rounding_leaves_few_shapes_and_wastes_little():
    rounded = {rows: matmul.rounded_rows(rows) for rows in range(1024, 8192)}
    assert len(set(rounded.values())) <= 25
    assert all(rows <= size <= 1.125 * rows for rows, size in rounded.items())


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_stock_decoder_has_its_own_gradients(everywhere, checkpointing):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
    model = LlamaForCausalLM(LlamaConfig(**shape, num_attention_heads=2, use_cache=False)).train()
    ids = torch.randint(50, (3, 130))
    parameters = list(model.parameters())
    plain = torch.autograd.grad(model(ids, labels=ids).loss, parameters)
    if checkpointing:
        model.gradient_checkpointing_enable()
    with kernels.fast_kernels(model):
        loss = model(ids, labels=ids).loss
    assert ({"_LinearBackward", "_CausalAttentionBackward"} <= made_by(loss)) != checkpointing
    torch.testing.assert_close(torch.autograd.grad(loss, parameters), plain)


@pytest.mark.parametrize(
    ("width", "doubles", "used"), [(64, False, False), (64, True, True), (128, False, True)]
)
def test_a_narrow_model_keeps_torchs_kernels_unless_products_are_far_faster(
    monkeypatch, width, doubles, used
):
    monkeypatch.setattr(kernels, "onednn_doubles_speed", lambda: doubles)
    shape = {"hidden_size": width, "intermediate_size": 256, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(**shape, num_attention_heads=2, vocab_size=500))
    assert isinstance(kernels.fast_kernels(model), CpuKernels) == used
