"""Tests `transplant` and `FrozenEncoderCallback` in a user's own `Trainer`."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from tests.models.tools import encoders, small_model
from tests.stock_models import SHAPE
from tilt_hf import FrozenEncoderCallback, TiltError, transplant
from tilt_hf.config.controls import CONTROLS
from tilt_hf.training.bodies.freezing import encoder_module


@encoders
def test_embeddings_are_fresh_even_at_the_same_size(encoder):
    old = small_model(encoder)
    new = transplant(old, vocab_size=37, dropout=0.3)
    assert_close(new.tilt.encoder.state_dict(), old.tilt.encoder.state_dict(), rtol=0, atol=0)
    assert new.lm_head.weight is new.tilt.embeddings.weight
    assert not torch.isclose(new.lm_head.weight, old.lm_head.weight).any()
    assert not new.lm_head.bias.any()
    assert not {p.data_ptr() for p in new.parameters()} & {p.data_ptr() for p in old.parameters()}
    assert (new.tilt.encoder.dropout.p, old.config.dropout) == (0.3, 0)


def test_shuffling_keeps_each_tensors_values_and_seeds_decide_the_rest():
    old, state = small_model(), torch.get_rng_state()
    original, again, other = (
        transplant(old, vocab_size=9, weights="shuffled", seed=s) for s in (0, 0, 1)
    )
    assert torch.equal(state, torch.get_rng_state())
    assert_close(original.state_dict(), again.state_dict(), rtol=0, atol=0)
    for name, tensor in old.tilt.encoder.state_dict().items():
        first, second = (model.tilt.encoder.state_dict()[name] for model in (original, other))
        assert torch.equal(first.flatten().sort()[0], tensor.flatten().sort()[0])
        assert not torch.equal(first, tensor)
        assert not torch.equal(first, second)
    assert torch.equal(original.lm_head.weight, transplant(old, vocab_size=9).lm_head.weight)


def test_llama_4_carries_its_body_though_transformers_misnames_it(tmp_path):
    sizes = {"intermediate_size": 8, "intermediate_size_mlp": 8, "head_dim": 8, "vocab_size": 20}
    sizes |= {"num_local_experts": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model("llama4_text", **SHAPE, **sizes)
    old = transformers.AutoModelForCausalLM.from_config(config)
    old.save_pretrained(tmp_path)
    for model in (tmp_path, old):
        new = FrozenEncoderCallback().freeze(transplant(model, vocab_size=9))
        assert_close(new.model.layers.state_dict(), old.model.layers.state_dict(), rtol=0, atol=0)
        assert new.lm_head.weight.requires_grad


def test_a_weight_that_the_new_body_has_no_place_for_is_not_dropped():
    old = transformers.AutoModel.from_config(transformers.AutoConfig.for_model("gpt2", **SHAPE))
    old.added_weight = torch.nn.Parameter(torch.ones(2))
    with pytest.raises(TiltError, match="added_weight"):
        transplant(old, vocab_size=9)
    old.added_module = torch.nn.Linear(2, 2)
    with pytest.raises(TiltError, match="added_module"):
        transplant(old, vocab_size=9)


def test_a_transplant_cannot_change_the_body():
    with pytest.raises(TiltError, match="num_attention_heads"):
        transplant(small_model(), vocab_size=9, num_attention_heads=2)
    with pytest.raises(TiltError, match="weights='random'"):
        transplant(small_model().config, vocab_size=9)


def trainer_for(tmp_path, callbacks, **model):
    ids = torch.arange(64).view(8, 8) % 30 + 5
    ids[:, 0] = 2  # the start token
    args = transformers.TrainingArguments(
        str(tmp_path),
        max_steps=3,
        weight_decay=0.1,
        learning_rate=0.01,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    data = [{"input_ids": row, "labels": row} for row in ids]
    return transformers.Trainer(**model, args=args, train_dataset=data, callbacks=callbacks)


def moved(before, after):
    start = dict(before.named_parameters())
    return {name for name, value in after.named_parameters() if not torch.equal(value, start[name])}


@encoders
@pytest.mark.parametrize("way", ["model", "model_init", "add_callback"])
def test_the_body_stays_bit_equal_however_the_trainer_is_built(encoder, way, tmp_path):
    start, callback = small_model(encoder), FrozenEncoderCallback()
    model = (
        {"model_init": lambda: copy.deepcopy(start)}
        if way == "model_init"
        else {"model": copy.deepcopy(start)}
    )
    trainer = trainer_for(tmp_path, [] if way == "add_callback" else [callback], **model)
    if way == "add_callback":
        trainer.add_callback(callback)
    trainer.train()
    assert moved(start, trainer.model) == {"tilt.embeddings.weight", "lm_head.bias"}
    assert callback.verified == list(start.tilt.encoder.state_dict())


def test_it_freezes_a_stock_decoder_but_for_its_embeddings_and_named_parts(tmp_path):
    config = transformers.GPT2Config(
        vocab_size=40, n_embd=8, n_layer=1, n_head=2, eos_token_id=0, bos_token_id=0
    )
    start = transformers.GPT2LMHeadModel(config)
    trainer = trainer_for(tmp_path, [FrozenEncoderCallback("ln_f")], model=copy.deepcopy(start))
    trainer.train()
    parts = ("wte.weight", "wpe.weight", "ln_f.weight", "ln_f.bias")
    assert moved(start, trainer.model) == {f"transformer.{part}" for part in parts}


def test_the_proof_can_fail(tmp_path):
    class Meddler(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            bias = model.tilt.encoder.final_norm.bias.data
            bias[0] = bias[0].nextafter(torch.tensor(9.0))

    trainer = trainer_for(tmp_path, [FrozenEncoderCallback(), Meddler()], model=small_model())
    with pytest.raises(RuntimeError, match=r": final_norm\.bias\."):
        trainer.train()


@pytest.mark.parametrize(
    ("kind", "more", "norm"),
    [
        ("gpt2", {}, "ln_f"),
        ("llama", {"intermediate_size": 8}, "norm"),
        ("opt", {"ffn_dim": 8}, "decoder.final_layer_norm"),
        ("bert", {"intermediate_size": 8}, "layer.LAST.output.LayerNorm"),
        (
            "deberta-v2",
            {"relative_attention": True, "norm_rel_ebd": "layer_norm"},
            "layer.LAST.output.LayerNorm",
        ),
    ],
)
def test_random_norm_trains_the_last_norm_alone(kind, more, norm):
    config = transformers.AutoConfig.for_model(kind, **SHAPE, **more)
    model = transformers.AutoModel.from_config(config)
    freezer = FrozenEncoderCallback(CONTROLS["random_norm"].trainable)
    body = encoder_module(freezer.freeze(model))
    training = {
        name
        for name, module in body.named_modules()
        if not isinstance(module, torch.nn.Embedding)
        and any(weights.requires_grad for weights in module.parameters(recurse=False))
    }
    assert training == {norm.replace("LAST", str(config.num_hidden_layers - 1))}


def parts_of(kind, weight):
    """Split a fused weight of width 16 with 2 heads into its gates or projections."""
    return {
        "gpt2": lambda: weight.chunk(3, 1),
        "gpt_neox": lambda: weight.unflatten(0, (2, 3, 8)).unbind(1),
        "phi3": lambda: weight.split([16, 8, 8]),
        "mixtral": lambda: [half for expert in weight for half in expert.chunk(2)],
        "transformer": lambda: weight.chunk(3),
        "lstm": lambda: weight.chunk(4),
    }[kind]()


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("transformer", "query_key_value.weight"),
        ("lstm", "weight_hh"),
        ("lstm", "bias_ih"),
        ("gpt2", "c_attn.weight"),
        ("gpt_neox", "query_key_value.weight"),
        ("phi3", "qkv_proj.weight"),
        ("mixtral", "gate_up_proj"),
    ],
)
def test_shuffling_stays_within_each_gate_and_projection(kind, name):
    if kind in ("transformer", "lstm"):
        old = small_model(kind)
    else:
        shape = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
        shape |= {"intermediate_size": 8, "vocab_size": 20, "pad_token_id": 0}
        shape |= {"num_key_value_heads": 1} if kind in ("phi3", "mixtral") else {}
        config = transformers.AutoConfig.for_model(kind, **shape)
        old = transformers.AutoModelForCausalLM.from_config(config)
    new = transplant(old, vocab_size=20, weights="shuffled")
    full = next(path for path, _ in old.named_parameters() if name in path)
    before, after = (parts_of(kind, model.get_parameter(full)) for model in (old, new))
    for original, other in zip(before, after, strict=True):
        assert not torch.equal(original, other)
        assert torch.equal(original.flatten().sort().values, other.flatten().sort().values)
