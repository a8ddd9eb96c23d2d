"""`muon_optimizer` and a callback train an output layer and the embeddings as one matrix."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

from tilt_hf import TiedEmbeddingsCallback, TiltError, muon_optimizer

ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(96).view(16, 6) * 7 % 23]


def llama(is_tied):
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(**shape, vocab_size=23, num_hidden_layers=1, tie_word_embeddings=is_tied)
    return AutoModelForCausalLM.from_config(config)


def with_equal_tables():
    model = llama(is_tied=False)
    model.load_state_dict(llama(is_tied=True).state_dict())
    return model


def train(model, folder, checkpoint=None, callback=None, **options):
    arguments = TrainingArguments(
        folder,
        max_steps=4,
        learning_rate=0.007,
        weight_decay=0.1,
        save_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        max_grad_norm=0,  # The norm of two gradients is not the norm of their sum.
        use_cpu=True,
        disable_tqdm=True,
    )
    if callback:
        parts = {"callbacks": [callback]}
    else:
        parts = {"optimizers": (muon_optimizer(model, **options), None)}
    Trainer(model, arguments, train_dataset=ROWS, **parts).train(checkpoint)
    return model.state_dict()


def are_equal(weights):
    return torch.equal(weights["lm_head.weight"], weights["model.embed_tokens.weight"])


@pytest.mark.parametrize("callback", [None, TiedEmbeddingsCallback()], ids=["muon", "callback"])
def test_equal_tables_train_as_a_tied_model_does_and_resume(callback, tmp_path):
    expected = train(llama(is_tied=True), tmp_path / "tied", callback=callback)
    weights = train(with_equal_tables(), tmp_path / "separate", callback=callback)
    assert are_equal(weights)
    assert_close(weights, expected, atol=1e-4, rtol=0)
    resumed = train(with_equal_tables(), tmp_path, tmp_path / "separate/checkpoint-2", callback)
    assert_close(resumed, weights, atol=0, rtol=0)


def test_the_callback_never_overwrites_an_output_layer_that_differs(tmp_path):
    model = llama(is_tied=False)
    with pytest.raises(TiltError, match="starts equal"):
        train(model, tmp_path, callback=TiedEmbeddingsCallback())
    assert_close(model.state_dict(), llama(is_tied=False).state_dict())


def test_tables_that_differ_stay_apart_unless_tying_is_asked_for(tmp_path):
    assert not are_equal(train(llama(is_tied=False), tmp_path))
    assert are_equal(train(llama(is_tied=False), tmp_path, tie_embeddings=True))


def test_resuming_a_run_whose_tables_differ_keeps_its_output_layer(tmp_path):
    apart = train(with_equal_tables(), tmp_path / "apart", tie_embeddings=False)
    assert not are_equal(apart)
    assert_close(train(with_equal_tables(), tmp_path, tmp_path / "apart/checkpoint-2"), apart)


def test_a_frozen_output_layer_is_never_changed(tmp_path):
    model = with_equal_tables()
    model.lm_head.requires_grad_(False)
    with pytest.raises(TiltError, match="tie_embeddings"):
        muon_optimizer(model, tie_embeddings=True)
    assert torch.equal(train(model, tmp_path)["lm_head.weight"], with_equal_tables().lm_head.weight)


@pytest.mark.parametrize("scale", [1.0, 1e-3])
@pytest.mark.parametrize(
    ("fraction", "rare_step"), [(0.25, 1e-3 / (1e-3 + 0.25 / 23**0.5)), (0, 1)]
)
def test_a_rare_token_takes_a_small_step_at_any_scale_of_gradient(scale, fraction, rare_step):
    model = llama(is_tied=True)
    table = model.lm_head.weight
    before = table.detach().clone()
    table.grad = torch.full_like(table, 1e-3 * scale)
    table.grad[0] = scale
    muon_optimizer(model, 0.1, 0, embedding_epsilon=fraction).step()
    steps = (before - table.detach())[:, 0] / 0.1
    assert steps[0] > 0.95
    assert steps[1].item() == pytest.approx(rare_step, rel=0.01)
