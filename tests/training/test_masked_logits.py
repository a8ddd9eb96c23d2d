"""Tests that computing a masked model's logits only at the masked positions changes no result."""

import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from tests.helpers import history
from tests.stock_models import SHAPE, save_stock_model
from tilt_hf import pretrain
from tilt_hf.adapters import adapter_for
from tilt_hf.adapters.transformers_model import masked_logits
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.training.bodies.weights import seeded_rng
from tilt_hf.training.pretrain.setup import prepare_pretraining

# MobileBERT multiplies by its output layer's weights, and DeBERTa's second head by its embeddings.
HEADS = {
    "bert": {},
    "roberta": {},
    "deberta": {},
    "deberta-v2": {"legacy": False},
    "electra": {},
    "mobilebert": {"embedding_size": 8, "intra_bottleneck_size": 8},
}


def model_and_batch(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=7, intermediate_size=16, initializer_range=0.5, **SHAPE, **HEADS[kind]
    )
    ids, labels = torch.randint(2, 7, (5, 9)), torch.arange(45).view(5, 9) % 7
    mask = torch.arange(9) < torch.tensor([[9], [4], [7], [1], [9]])
    labels[~mask | (torch.rand(5, 9) < 0.3)] = -100
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    return transformers.AutoModelForMaskedLM.from_config(config).double().eval(), inputs, labels


@pytest.mark.parametrize("kind", HEADS)
def test_scores_and_gradients_are_those_of_whole_logits(kind):
    model, inputs, labels = model_and_batch(kind)
    adapter, is_target = adapter_for(model.config), labels != -100
    losses, hits = adapter.score_tokens(model, inputs | {"labels": labels})
    at_targets = adapter.logits_at(model, inputs, is_target.flatten().nonzero()[:, 0]).float()
    logits = model(**inputs).logits.float()  # second, so that a hook left behind would show
    expected = cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    torch.testing.assert_close(losses.float(), expected)
    assert hits.any()
    assert hits.equal(logits.argmax(-1) == labels)
    ours, theirs = (
        torch.autograd.grad(table.sum(), list(model.parameters()), materialize_grads=True)
        for table in (cross_entropy(at_targets, labels[is_target], reduction="none"), expected)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("is_masked", [True, False])
def test_the_output_layer_gets_the_masked_positions_alone(is_masked):
    model, inputs, labels = model_and_batch("bert")
    labels, rows = labels if is_masked else torch.full_like(labels, -100), []
    model.get_output_embeddings().register_forward_hook(lambda *call: rows.append(call[2].shape[1]))
    logits = masked_logits(model, model, inputs, (labels.flatten() != -100).nonzero()[:, 0])
    assert rows == [len(logits)] == [(labels != -100).sum()]


def test_the_loop_logs_the_stock_loss(tmp_path):
    settings = {"architecture": save_stock_model("bert", tmp_path / "bert"), "dropout": 0}
    settings |= {"max_length": 12, "batch_size": 4, "max_steps": 1, "validation_sentences": 9}
    run = pretrain(output_dir=tmp_path / "run", **settings)
    setup = prepare_pretraining(PretrainConfig(output_dir="unused", **settings))
    with seeded_rng(0, "pretraining weights"):
        model = setup.build()
    expected = model(**setup.data.batch(0)).loss.item()
    assert history(run.output_dir, "loss") == pytest.approx([expected])
