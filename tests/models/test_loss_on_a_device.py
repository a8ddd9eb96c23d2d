"""These tests cover `generate` on an accelerator, and the loss's accelerator-only branches."""

import pytest
import torch

from tests.helpers import python

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13")
TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2, "float16": 3e-3}


@pytest.fixture(scope="module")
def results():
    return python("from tests.models.device_loss import main; main()")


@pytest.mark.parametrize("loss", ["summed_loss", "unchunked_loss"])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_products_are_aligned_and_the_result_is_unchanged(loss, dtype, results):
    result = results[f"{loss} {dtype}"]
    assert result["error"] < TOLERANCES[dtype]
    assert 128 in result["sizes"]  # for 101 words
    assert all(size % 8 == 0 for size in result["sizes"])
    assert result["waits"] == 0


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_logits_are_read_four_times(dtype, results):
    """They are read for the maximum, for the softmax, and for each of the two gradients."""
    assert len(results[f"summed_loss {dtype}"]["readers"]) == 4


def test_scores_and_generated_tokens_are_the_cpus(results):
    assert results["agrees"] == [True] * 3
