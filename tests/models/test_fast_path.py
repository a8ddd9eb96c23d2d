"""These tests compare the unpadded encoders and the chunked loss with plain torch code."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from tests.models.tools import directions, encoders, gradients, random_batch, small_model
from tests.oracles.models import plain_loss, plain_states
from tilt_hf.models import matmul
from tilt_hf.models.layers import Dropout
from tilt_hf.models.loss import summed_loss, token_losses
from tilt_hf.models.packing import Packing

MANY_LENGTHS = [60, 55, *range(1, 25), *range(3, 9), 41]


@encoders
@directions
@pytest.mark.parametrize("side", ["left", "right"])
def test_loss_and_gradients_equal_the_plain_computation(encoder, bidirectional, side):
    model = small_model(encoder, bidirectional).train()
    batch = random_batch(MANY_LENGTHS, side)
    assert len(Packing(batch["attention_mask"], model.device).groups) > 1
    output = model(**batch)
    plain = plain_loss(model, batch)
    assert_close(output.loss, plain)
    assert_close(gradients(model, output.loss), gradients(model, plain), rtol=1e-4, atol=1e-6)


@encoders
@directions
def test_logits_equal_the_plain_computation_under_any_mask(encoder, bidirectional):
    model = small_model(encoder, bidirectional)
    batch = random_batch()
    batch["attention_mask"][3, 5:9] = 0
    batch["attention_mask"][2] = 0
    logits = model(**batch).logits
    for row in (0, 1, 3, 4):
        real = batch["attention_mask"][row].bool()
        plain = model.lm_head(plain_states(model, batch["input_ids"][row, real]))
        assert_close(logits[row, real], plain, rtol=1e-4, atol=1e-5)
    assert logits.isfinite().all()


@directions
def test_attention_by_hand_equals_the_fused_kernel(bidirectional):
    model = small_model("transformer", bidirectional)
    batch = random_batch(MANY_LENGTHS)
    by_hand = model(**batch, output_attentions=True).loss
    fused = model(**batch).loss
    assert_close(by_hand, fused)
    assert_close(gradients(model, by_hand), gradients(model, fused), rtol=1e-4, atol=1e-6)


@encoders
@directions
def test_splitting_a_batch_changes_nothing(encoder, bidirectional):
    model = small_model(encoder, bidirectional).train()
    batch = random_batch()
    targets = int((model.score_tokens(**batch)[0] > 0).sum())
    parts = [{name: table[rows] for name, table in batch.items()} for rows in ([0, 1, 2], [3, 4])]
    whole = model(**batch).loss
    split = sum(model(**p, num_items_in_batch=targets).loss for p in parts)
    assert_close(split, whole)
    assert_close(gradients(model, split), gradients(model, whole), rtol=1e-4, atol=1e-6)


def test_padding_costs_the_dense_layers_and_the_loss_nothing():
    model = small_model().train()

    def dense_flop(lengths):
        batch = random_batch(lengths)
        with FlopCounterMode(display=False) as counter:
            model(**batch | {"labels": batch["input_ids"]}).loss.backward()
        counts = counter.get_flop_counts()["Global"]
        return counts[torch.ops.aten.mm] + counts[torch.ops.aten.addmm]  # attention's are bmm

    assert dense_flop([34, 2, 2, 2]) == dense_flop([10, 10, 10, 10]) > 0


def output_layer(tokens, words, dtype=torch.float64):
    torch.manual_seed(0)
    shapes = ((tokens, 8), (words, 8), (words,))
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return inputs, torch.randint(words, (tokens,))


@pytest.mark.parametrize("tokens", [0, 1, 512, 1100])
def test_the_chunked_loss_is_exact(tokens):
    inputs, targets = output_layer(tokens, 50)
    logits = functional.linear(*inputs)
    fast = summed_loss(*inputs, targets)
    plain = functional.cross_entropy(logits, targets, reduction="none")
    assert_close(fast, plain.sum())
    assert_close(
        torch.autograd.grad(3 * fast, inputs), torch.autograd.grad(3 * plain.sum(), inputs)
    )
    assert_close(token_losses(*inputs, targets), (plain, logits.argmax(1) == targets))


def test_a_hopeless_target_has_a_finite_loss():
    (hidden, weight, bias), targets = output_layer(20, 50, torch.float32)
    plain = functional.cross_entropy(
        functional.linear(100 * hidden, weight, bias), targets, reduction="sum"
    )
    assert plain > 20 * 200
    assert_close(summed_loss(100 * hidden, weight, bias, targets), plain)


@encoders
def test_bf16_stays_close_to_fp32(encoder):
    model = small_model(encoder).train()
    batch = random_batch(MANY_LENGTHS)
    exact = model(**batch).loss
    with torch.autocast("cpu", torch.bfloat16):
        rounded = model(**batch).loss
    assert rounded.dtype == torch.float32
    assert_close(rounded, exact, rtol=5e-3, atol=0)
    exact_gradient, rounded_gradient = (
        torch.cat([g.flatten() for g in gradients(model, x).values()]) for x in (exact, rounded)
    )
    assert (exact_gradient - rounded_gradient).norm() < 0.05 * exact_gradient.norm()


def test_a_batch_with_no_target_has_zero_loss_and_gradients():
    model = small_model(bidirectional=True).train()
    batch = random_batch()
    loss = model(**batch | {"labels": torch.full_like(batch["labels"], -100)}).loss
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients(model, loss).values())


def test_dropout_drops_independently_at_its_rate():
    torch.manual_seed(0)
    output = Dropout(0.1)(torch.ones(250_001, 4))
    dropped = (output == 0).double()
    assert dropped.mean(0).tolist() == pytest.approx([0.1] * 4, abs=0.002)
    assert output.mean() == pytest.approx(1, abs=0.002)
    assert_close(torch.corrcoef(dropped.T), torch.eye(4).double(), atol=0.01, rtol=0)
    assert Dropout(0.1).eval()(torch.ones(99)).all()


def test_bf16_has_the_gradient_of_confident_tokens():
    weight = torch.eye(16)
    targets = torch.arange(16)
    hidden = (10 * weight).requires_grad_()  # each target has a probability of 0.9993
    with torch.autocast("cpu", torch.bfloat16):
        rounded = summed_loss(hidden, weight, torch.zeros(16), targets)
    plain = functional.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    assert_close(*(torch.autograd.grad(x, hidden) for x in (rounded, plain)), rtol=0.02, atol=0)


@pytest.mark.parametrize("words", [5, 64, 65])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_padding_the_vocabulary_changes_nothing(words, dtype):
    """The targets include hopeless and ignored ones, which take the branch that a GPU takes."""
    (hidden, weight, bias), targets = output_layer(30, words, torch.float32)
    targets[::7] = -100
    inputs = [(20 * hidden).to(dtype), weight.to(dtype), (bias - 50).to(dtype)]
    fast = summed_loss(*inputs, targets)
    logits = functional.linear(*inputs).float()
    plain = functional.cross_entropy(logits, targets, reduction="sum")
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    assert_close(fast, plain, rtol=tolerance, atol=0)
    for ours, theirs in zip(*(torch.autograd.grad(x, inputs) for x in (fast, plain)), strict=True):
        assert (ours - theirs).float().norm() < 10 * tolerance * theirs.float().norm()


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_the_product_of_few_rows_is_the_stock_one(rows, monkeypatch):
    monkeypatch.setattr(matmul, "_LARGE_WEIGHT", 1)
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(matmul, "use_onednn_matmul", nullcontext)
    (hidden, weight, bias), _ = output_layer(rows, 150, torch.float32)
    with torch.no_grad():
        logits = matmul.linear_of_few_rows(hidden[:, None], weight, bias)
    assert logits.is_contiguous()  # or sampling would pair its random numbers with other words
    assert_close(logits, functional.linear(hidden[:, None], weight, bias))
