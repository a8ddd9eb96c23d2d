"""Padding batches to a few shapes changes no loss or gradient, and adds few tokens."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close
from transformers import AutoConfig

from tests.helpers import probed
from tests.models.tools import directions, encoders, gradients, random_batch, small_model
from tests.oracles.models import plain_loss
from tests.stock_models import save_stock_model
from tests.text_tools import OWN, save_decoder
from tilt_hf import TiltConfig
from tilt_hf.adapters import adapter_for
from tilt_hf.adapters.shapes import MAX_SHAPES, BatchShapes, BatchSize, StepCost
from tilt_hf.models.loss import summed_loss
from tilt_hf.models.packing import IGNORE, PaddedShape
from tilt_hf.synthetic.registry import get_language

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 50}
LENGTHS = [19, 2, 11, 7, 3, 12, 5]
GPU = torch.device("cuda")
CPU = torch.device("cpu")
DRAWS = {
    "the paper's": lambda draw, size: draw.integers(8, 63, size),
    "a long tail": lambda draw, size: draw.lognormal(3, 0.6, size).astype(int).clip(3, 400),
    "two kinds": lambda draw, size: draw.choice([5, 120], size, p=[0.7, 0.3]),
    "all alike": lambda draw, size: np.full(size, 128),
}


def assert_same(model, loss, expected):
    assert_close(loss, expected)
    assert_close(gradients(model, loss), gradients(model, expected), rtol=1e-4, atol=1e-6)


@encoders
@directions
@pytest.mark.parametrize("side", ["left", "right"])
def test_spare_tokens_and_targets_change_nothing(encoder, bidirectional, side):
    model = small_model(encoder, bidirectional).train()
    batch = random_batch(LENGTHS, side)
    shapes = [PaddedShape(7, 19, 59, 59), PaddedShape(7, 25, 80, 70)]
    if encoder == "transformer":  # A Transformer can put several sentences in one row.
        shapes += [PaddedShape(3, 24, 72, 64), PaddedShape(1, 64, 60, 60)]
    for shape in shapes:
        targets = model.targets(batch["attention_mask"], batch["labels"], shape)
        [group] = targets.packing.groups
        assert (*group.real.shape, len(group.cells), len(targets.words)) == shape
        loss = model(batch["input_ids"], targets=targets).loss
        assert_same(model, loss, plain_loss(model, batch))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_a_hub_architecture_has_the_same_loss_in_any_shape(kind, tmp_path):
    adapter = adapter_for(AutoConfig.from_pretrained(save_stock_model(kind, tmp_path)))
    adapter = probed(adapter, 30)
    assert adapter.capabilities.ignores_padding
    model = adapter.build_lm().eval()
    batch = random_batch(LENGTHS)
    batch["labels"][batch["attention_mask"] == 0] = IGNORE
    padded = adapter.lm_inputs(model, batch, PaddedShape(9, 24, 59, 70))
    assert (*padded["input_ids"].shape, len(padded["words"])) == (9, 24, 70)
    losses = (
        adapter.lm_loss(model, model, x, 50) for x in (padded, adapter.lm_inputs(model, batch))
    )
    assert_same(model, *losses)


@pytest.mark.parametrize("kind", OWN)
def test_a_decoder_shares_rows_only_if_that_changes_nothing(kind, tmp_path):
    adapter = adapter_for(AutoConfig.from_pretrained(save_decoder(kind, tmp_path / kind)))
    adapter = probed(adapter, 30)
    model = adapter.build_lm().eval()
    batch = random_batch(LENGTHS)
    batch["labels"][batch["attention_mask"] == 0] = IGNORE
    shared, plain = (adapter.lm_inputs(model, batch, s) for s in (PaddedShape(3, 24, 59, 70), None))
    assert shared["input_ids"].shape == (3, 24)
    losses = [adapter.lm_loss(model, model, inputs, 50) for inputs in (shared, plain)]
    assert adapter.capabilities.can_share_rows == torch.allclose(*losses, rtol=1e-5, atol=0)
    assert adapter.capabilities.can_share_rows or kind not in (
        "llama",
        "gpt_neox",
        "gpt2",
        "mistral",
    )
    if adapter.capabilities.can_share_rows:
        assert_close(*(gradients(model, loss) for loss in losses), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("kind", ["fnet", "mobilebert"])
def test_a_model_that_reads_its_padding_gets_no_more_of_it(kind):
    """MobileBERT reads the next token's embedding, which for padding is zero only at first."""
    adapter = adapter_for(AutoConfig.for_model(kind, embedding_size=8, **SIZES))
    adapter = probed(adapter, 30)
    assert adapter.shapes([BatchSize(np.array(LENGTHS), 9)], 30, GPU, False) is None


def test_padding_does_not_switch_longrope_to_its_long_frequencies():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    values = {"original_max_position_embeddings": 20, "num_attention_heads": 2, "pad_token_id": 0}
    values |= {"rope_parameters": rope, "initializer_range": 0.5, "eos_token_id": 1}
    adapter = adapter_for(AutoConfig.for_model("phi3", **values, **SIZES))
    model = adapter.build_lm().eval()
    batch = random_batch(LENGTHS)
    batch["labels"][batch["attention_mask"] == 0] = IGNORE
    inputs = (
        adapter.lm_inputs(model, batch, shape) for shape in (PaddedShape(7, 24, 59, 70), None)
    )
    assert_close(*(adapter.lm_loss(model, model, given, 50) for given in inputs))


def test_a_curriculum_has_no_shape_far_larger_than_its_batches():
    curriculum = get_language("copying")
    draw = np.random.default_rng(0)
    sizes = []
    for stage, described in enumerate(curriculum.stages):
        for progress in np.arange(described.steps) / described.steps:
            rows = curriculum.rows_per_step(stage, progress, 5)
            lengths = np.full(rows, curriculum.row_length(stage, progress) + 2)
            sizes.append(BatchSize(lengths, int(lengths.sum() * draw.uniform(0.35, 0.45))))
    shapes = BatchShapes(
        sizes[::13], StepCost(1 / 768, 0.05, reads_padding=True), curriculum.longest + 2
    )
    taken = [shapes.of(size) for size in sizes]
    assert len(set(taken)) <= MAX_SHAPES
    cells = np.array([shape.rows * shape.length for shape in taken])
    tokens = np.array([size.lengths.sum() for size in sizes])
    assert cells.max() < 1.5 * tokens.max()
    assert tokens.sum() > 0.9 * cells.sum()


def test_the_chunked_loss_ignores_spare_targets():
    torch.manual_seed(0)
    words = 50
    inputs = [torch.randn(size).requires_grad_() for size in ((600, 8), (words, 8), (words,))]
    targets = torch.randint(words, (600,)).masked_fill(torch.rand(600) < 0.3, IGNORE)
    plain = functional.cross_entropy(functional.linear(*inputs), targets, reduction="sum")
    actual, expected = (
        torch.autograd.grad(x, inputs) for x in (summed_loss(*inputs, targets), plain)
    )
    assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert_close(summed_loss(*inputs, targets), plain)


@pytest.mark.parametrize("lengths", DRAWS)
@pytest.mark.parametrize("device", [GPU, CPU], ids=str)
def test_batches_that_were_not_sampled_take_few_shapes_and_little_padding(lengths, device):
    drawn = DRAWS[lengths](np.random.default_rng(0), (1128, 128))
    sizes = [BatchSize(batch, batch.sum() - len(batch)) for batch in drawn]
    shapes = adapter_for(TiltConfig()).shapes(sizes[:128], drawn.max(), device, True)
    taken = [shapes.of(size) for size in sizes[128:]]
    assert len(set(taken)) <= MAX_SHAPES
    for shape, size in zip(taken, sizes[128:], strict=True):
        assert shape.rows * shape.length >= shape.tokens >= size.lengths.sum()
        assert shape.length >= size.lengths.max()
        assert shape.targets >= size.targets
    assert drawn[128:].sum() > 0.9 * sum(shape.tokens for shape in taken)


def test_dropout_on_a_cpu_keeps_its_masks():
    sample = [BatchSize(np.array(LENGTHS), 9)]
    assert adapter_for(TiltConfig(dropout=0.1)).shapes(sample, 19, CPU, False) is None
