"""`torch_compile` traces the body and the loss once each, and trains as the plain run does."""

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoConfig

import tilt_hf
from tests.helpers import MICRO, MICRO_PRETRAIN, history, weights
from tests.stock_models import SHAPE
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.models.layers import Dropout
from tilt_hf.training.engine.compiling import uses_cuda_graphs

WATCHED = {"logging_steps": 1, "eval_steps": 5, "adam_epsilon": 1e-4}
DECODERS = {
    "llama": {"intermediate_size": 32},
    "opt": {"ffn_dim": 32},  # OPT's head calls a part of its base model.
    "llama4_text": {"intermediate_size": 32, "intermediate_size_mlp": 32, "head_dim": 8}
    | {"num_local_experts": 2, "num_key_value_heads": 2},  # its base model has a wrong name
}


@pytest.fixture
def compare(tmp_path):
    """Return a function that compares a run with and without compiling, and counts its graphs."""
    torch.compiler.reset()

    def run(command, name, backend="aot_eager", **settings):
        """By default only trace, which is what our code affects. Inductor adds half a minute."""
        plain = command(output_dir=tmp_path / name, **settings | WATCHED).output_dir
        counters.clear()
        with torch.compiler.set_stance(force_backend=backend):
            fast = command(output_dir=f"{plain} compiled", torch_compile=True, **settings | WATCHED)
        for score in ("loss", "grad_norm"):
            assert history(fast.output_dir, score) == pytest.approx(history(plain, score), rel=2e-4)
        torch.testing.assert_close(weights(fast.output_dir), weights(plain), rtol=0, atol=1e-4)
        assert not counters["graph_break"]
        return counters["stats"]["unique_graphs"]

    return run


@pytest.mark.slow
def test_a_study_of_runs_compiles_each_kind_of_step_once(compare):
    assert compare(tilt_hf.pretrain, "first", None, **MICRO_PRETRAIN) == 2
    other = {"source": "uniform", "lengths": "4-30", "seed": 1}
    assert compare(tilt_hf.pretrain, "second", None, **MICRO_PRETRAIN | other) == 0


@pytest.mark.slow
def test_transfers_share_a_compiled_body(compare, pretrained, treebank):
    masked = MICRO | {"model": pretrained(objective="mlm"), "learning_rate": 1e-3}
    assert compare(tilt_hf.transfer, "parse", task="parse", data=treebank, **masked) == 1
    assert compare(tilt_hf.transfer, "again", task="parse", data=treebank, seed=1, **masked) == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", DECODERS)
def test_a_hub_decoder_compiles_once(kind, compare, tmp_path):
    AutoConfig.for_model(kind, **SHAPE, **DECODERS[kind]).save_pretrained(tmp_path / "stock")
    stock = {"architecture": tmp_path / "stock", "word_tokenizer": True}
    settings = {name: value for name, value in MICRO_PRETRAIN.items() if "_heads" not in name}
    assert compare(tilt_hf.pretrain, kind, **settings | stock) == 2


@pytest.mark.slow
def test_a_missing_compiler_is_named_and_the_run_goes_on_without_it(tmp_path):
    torch.compiler.reset()
    missing = {"cpp.cxx": (None, "no-such-compiler"), "force_disable_caches": True}
    with (
        torch._inductor.config.patch(missing),
        pytest.raises(tilt_hf.TiltError, match=r"torch_compile.*C\+\+ compiler"),
    ):
        tilt_hf.pretrain(output_dir=tmp_path, torch_compile=True, **MICRO_PRETRAIN)
    assert tilt_hf.pretrain(output_dir=tmp_path, **MICRO_PRETRAIN).metrics


@pytest.mark.slow
def test_compiled_dropout_drops_independently_at_its_rate():
    dropout = torch.compile(Dropout(0.1), backend="aot_eager", fullgraph=True)
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(100_000, 6)) for _ in range(2))
    assert first.mean(0).tolist() == pytest.approx([1] * 6, abs=0.005)
    assert (first == 0).float().mean() == pytest.approx(0.1, abs=0.002)
    assert (first + second == 0).float().mean() == pytest.approx(0.01, abs=0.001)
    assert (first[:, 1:] + first[:, :-1] == 0).float().mean() == pytest.approx(0.01, abs=0.001)


def test_cuda_graphs_need_few_shapes_and_gradients_that_do_not_accumulate(monkeypatch):
    def uses(device="cuda", has_few_shapes=True, **settings):
        config = PretrainConfig.preview(**settings)
        return uses_cuda_graphs(torch.device(device), config, has_few_shapes=has_few_shapes)

    assert not uses(has_few_shapes=False)
    assert [uses(), uses("cpu"), uses(gradient_accumulation_steps=2)] == [True, False, False]
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert not uses()
