"""A stock decoder, pretrained on a language and handed back with the user's tokenizer."""

import math

import pytest
import torch
import transformers

from tests.helpers import MICRO, python
from tests.stock_models import SHAPE, save_stock_model
from tilt_hf import TiltError, pretrain, transfer, transplant
from tilt_hf.training.bodies.parts import select_tensors

LOAD = """
import json, sys
sys.modules["tilt_hf"] = None
import torch, transformers
ids, losses = torch.tensor([[7, 8, 9, 10]]), []
for folder in sys.argv[1:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    losses.append(model(ids, labels=ids).loss.item())
print(json.dumps(losses))
"""
DECODERS = ("gpt2", "gpt_neox", "llama")


@pytest.fixture(scope="module")
def warm(tmp_path_factory):
    """Return a pretraining run and the user's tokenizer for each kind of decoder."""
    root, runs = tmp_path_factory.mktemp("warm"), {}
    settings = MICRO | {"objective": "clm", "vocab_size": 12, "pack_length": 24, "max_steps": 40}
    settings |= {"word_tokenizer": True, "num_hidden_layers": 2, "validation_sentences": 16}
    for kind in DECODERS:
        stock = save_stock_model(kind, root / kind)
        run = pretrain("shuffle_dyck", root / f"warm-{kind}", architecture=stock, **settings)
        runs[kind] = run, transformers.AutoTokenizer.from_pretrained(stock)
    return runs


def carried(run, model):
    """Return the names of the tensors that `model` has taken unchanged from the run."""
    old = dict(transformers.AutoModelForCausalLM.from_pretrained(run.output_dir).named_parameters())
    return {name for name, new in model.named_parameters() if torch.equal(new, old[name])}


@pytest.mark.parametrize("kind", DECODERS)
def test_all_but_the_vocabulary_is_carried(kind, warm):
    run, tokenizer = warm[kind]
    assert run.metrics["validation_loss"] < math.log(5 + 12 + 1)  # which is chance
    model = transplant(run, tokenizer)
    assert type(model) is transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(model.config)]
    assert model.config.model_type == kind
    body = {name for name, value in model.named_parameters() if len(value) != len(tokenizer)}
    assert carried(run, model) == body
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    assert is_tied == (kind == "gpt2")


def test_the_models_load_without_tilt_hf(warm, tmp_path):
    ids, losses = torch.tensor([[7, 8, 9, 10]]), []
    for kind in DECODERS:
        model = transplant(*warm[kind]).eval()
        model.save_pretrained(tmp_path / kind)
        losses.append(model(ids, labels=ids).loss.item())
    assert not list(tmp_path.rglob("*.py"))
    assert python(LOAD, *(tmp_path / kind for kind in DECODERS)) == pytest.approx(losses)


@pytest.mark.parametrize("kind", DECODERS)
def test_chosen_parts_and_layers(kind, warm):
    run, tokenizer = warm[kind]
    everything = carried(run, transplant(run, tokenizer))
    norms = {name for name in everything if "norm" in name or "ln_" in name}
    attention = {name for name in everything - norms if ".att" in name or "attn" in name}
    feed_forward = {name for name in everything if ".mlp." in name}
    for choice, expected in (
        ({"parts": "attention"}, attention),
        ({"parts": ["norms", "feed_forward"]}, norms | feed_forward),
        ({"layers": [1]}, {name for name in everything if ".1." in name}),
        ({"parts": "attention", "layers": [0]}, {name for name in attention if ".0." in name}),
    ):
        assert expected
        assert carried(run, transplant(run, tokenizer, **choice)) == expected
    for choice, message in (({"parts": "atention"}, "attention"), ({"layers": [2]}, "0 to 1")):
        with pytest.raises(TiltError, match=message):
            transplant(run, tokenizer, **choice)


@pytest.mark.parametrize("control", [None, "shuffled", "scratch"])
def test_a_decoder_transfers_to_text_and_its_perplexity_is_the_stock_loss(
    control, warm, corpus, tmp_path
):
    settings = MICRO | {"data": corpus, "control": control}
    settings |= {} if control == "scratch" else {"freeze_encoder": False}
    result = transfer(warm["gpt_neox"][0].output_dir, tmp_path, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(tmp_path), 0, 0
    for line in (corpus / "test.txt").read_text().splitlines():
        ids = torch.tensor([[*tokenizer(line).input_ids, tokenizer.eos_token_id]])
        total += model(ids, labels=ids).loss.item() * (ids.numel() - 1)
        count += ids.numel() - 1
    assert result.metrics["test_tokens"] == count
    assert result.metrics["test_loss"] == pytest.approx(total / count, rel=1e-5)


def test_an_end_mark_that_also_pads_has_an_embedding(warm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(warm["llama"][0].output_dir)
    tokenizer.pad_token = tokenizer.eos_token
    embeddings = transplant(warm["llama"][0], tokenizer).get_input_embeddings()
    assert embeddings.padding_idx is None
    assert embeddings.weight[tokenizer.eos_token_id].all()


def test_experts_are_feed_forward():
    shape = SHAPE | {"num_key_value_heads": 2, "num_experts": 4, "vocab_size": 9}
    shape |= dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 8)
    base = transformers.Qwen2MoeModel(transformers.Qwen2MoeConfig(**shape))
    expected = {name for name, _ in base.named_parameters() if ".mlp." in name}
    assert select_tensors(base, ["feed_forward"], None) == expected


def test_a_table_that_is_only_looked_up_in_costs_no_flop(warm):
    for kind, looked_up in (("gpt_neox", 18 * 16), ("gpt2", 1024 * 16)):  # words; positions
        compute = warm[kind][0].results["compute"]
        assert compute["parameters"] - compute["multiplied_parameters"] == looked_up
