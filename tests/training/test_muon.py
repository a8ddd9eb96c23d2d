"""Muon agrees with its formula and with torch's optimizers."""

import copy
import weakref

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tilt_hf import muon_optimizer
from tilt_hf.training.engine import muon


@pytest.fixture
def in_fp32(monkeypatch):
    monkeypatch.setattr(muon, "cpu_has_bf16", lambda: False)


def small_model(**values):
    shape = {"hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt_neox", num_attention_heads=2, **shape | values)
    return AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("columns", [24, 30, 96])
@pytest.mark.parametrize("rank", [0, 2, 24])
def test_orthogonalising_applies_the_quintic_to_each_singular_value(columns, rank):
    torch.manual_seed(0)
    matrices = torch.randn(3, 24, rank) @ torch.randn(3, rank, columns)
    left, values, right = torch.linalg.svd(matrices.double(), full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = left @ values.diag_embed() @ right
    torch.testing.assert_close(muon.orthogonalise(matrices).double(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("has_bf16", [True, False])
def test_muon_makes_the_updates_of_torchs_two_optimizers(has_bf16, monkeypatch):
    """torch's Muon rounds to bf16, so the updates agree only to a few parts in a hundred."""
    monkeypatch.setattr(muon, "cpu_has_bf16", lambda: has_bf16)
    monkeypatch.setitem(muon._VALUES_IN_A_BATCH, "cpu", 3 * 16 * 48)  # The last batch is smaller.
    first = small_model()
    ours = copy.deepcopy(first)
    theirs = copy.deepcopy(first)
    is_matrix = {n: ".layers." in n and p.ndim == 2 for n, p in first.named_parameters()}
    matrices = [p for name, p in theirs.named_parameters() if is_matrix[name]]
    others = [
        {"params": [p], "weight_decay": 0.1 * (p.ndim > 1)}
        for name, p in theirs.named_parameters()
        if not is_matrix[name]
    ]
    references = [
        torch.optim.Muon(matrices, 7e-3, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, 7e-3, (0.9, 0.98), 1e-9),
    ]
    optimizer = muon_optimizer(ours, 7e-3)
    for _ in range(3):
        for parameter, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            parameter.grad = torch.randn_like(parameter)
            other.grad = parameter.grad.clone()
        for each in (optimizer, *references):
            each.step()
        state = optimizer.state_dict()
        optimizer = muon_optimizer(ours, 7e-3)
        optimizer.load_state_dict(state)
    for name, before in first.named_parameters():
        expected = theirs.get_parameter(name) - before
        error = ours.get_parameter(name) - before - expected
        assert error.norm() <= (0.04 if is_matrix[name] else 1e-4) * expected.norm()


def test_a_processor_without_bf16_instructions_multiplies_in_fp32(in_fp32):
    model = small_model()
    ids = torch.randint(50, (2, 9))
    model(ids, labels=ids).loss.backward()
    with torch.profiler.profile(record_shapes=True) as profile:
        muon_optimizer(model).step()
    products = [event for event in profile.events() if event.name == "aten::bmm"]
    assert {event.input_dtypes[0] for event in products} == {"float"}


def test_the_gradients_are_freed_by_zero_grad():
    model = small_model()
    optimizer = muon_optimizer(model)
    ids = torch.randint(50, (2, 9))
    model(ids, labels=ids).loss.backward()
    gradients = [weakref.ref(parameter.grad) for parameter in model.parameters()]
    optimizer.step()
    optimizer.zero_grad()
    assert [gradient() for gradient in gradients] == [None] * len(gradients)


def test_muons_rate_falls_with_the_width():
    for width, rate in ((32, 7e-3), (512, 3.5e-3)):
        config = AutoConfig.for_model("gpt2", n_embd=width, n_head=2, n_layer=1, vocab_size=9)
        optimizer = muon_optimizer(AutoModelForCausalLM.from_config(config))
        assert {group["lr"] for group in optimizer.param_groups} == {rate}


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "mamba"])
def test_muon_takes_every_matrix_and_each_expert_alone(kind, in_fp32):
    shape = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "vocab_size": 9}
    shape |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
    shape |= {"num_local_experts": 3, "num_experts_per_tok": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape))
    optimizer = muon_optimizer(model, 0.01)
    taken = {id(p) for group in optimizer.param_groups if group["muon"] for p in group["params"]}
    named = {n: p for n, p in model.named_parameters() if id(p) in taken}
    others = ("embed", "lm_head", "bias", "norm", "A_log", "conv1d", ".D", "sinks")
    assert named.keys() == {
        n for n, _ in model.named_parameters() if not any(w in n for w in others)
    }

    stacks = [p.detach().view(-1, *p.shape[-2:]) for p in named.values()]
    twins = [matrix.clone() for stack in stacks for matrix in stack]
    alone = muon.Muon([{"params": twins, "weight_decay": 0.1, "muon": True}], 0.01)
    for _ in range(2):
        for parameter in named.values():
            parameter.grad = torch.randn_like(parameter)
        gradients = (g for p in named.values() for g in p.grad.view(-1, *p.shape[-2:]))
        for twin, gradient in zip(twins, gradients, strict=True):
            twin.grad = gradient.clone()
        optimizer.step()
        alone.step()
    torch.testing.assert_close([matrix for stack in stacks for matrix in stack], twins)
