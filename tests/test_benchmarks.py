"""The benchmarks compare like with like. Nothing here is timed."""

import importlib

import pytest
import torch

from benchmarks import __main__, loss, pretraining
from tilt_hf import TiltConfig


@pytest.mark.parametrize("suite", __main__.SUITES)
def test_each_suite_imports(suite):
    assert callable(importlib.import_module(f"benchmarks.{suite}").run)


@pytest.mark.parametrize("kind", pretraining.MODELS)
def test_each_stock_model_has_our_size(kind):
    shape, *builders = pretraining.MODELS[kind]
    with torch.device("meta"):
        ours, theirs = (build(TiltConfig(**shape)).parameters() for build in builders)
    assert sum(map(torch.numel, theirs)) == pytest.approx(sum(map(torch.numel, ours)), rel=0.015)


def test_each_rival_loss_is_the_same_loss():
    torch.manual_seed(0)
    inputs = torch.randn(9, 4), torch.randn(7, 4), torch.randn(7), torch.randint(7, (9,))
    for rival in loss.rivals("cpu").values():
        torch.testing.assert_close(rival(*inputs), loss.summed_loss(*inputs))
