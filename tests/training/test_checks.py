"""Tests the checks that find out how a `transformers` architecture behaves."""

import json
import runpy

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

from tests.helpers import MICRO, ROOT, interrupted_after, weights
from tests.stock_models import save_stock_model
from tilt_hf import Study, TiltError, pretrain, transfer, transplant
from tilt_hf.adapters import adapter_for
from tilt_hf.adapters.transformers_model import TransformersAdapter
from tilt_hf.data.tokenizers import word_tokenizer

SWEEP = ROOT / "results/checks/architectures"
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 100}
DECODER = SMALL | {"intermediate_size": 32, "num_key_value_heads": 2}
WORDS = MICRO | {"vocab_size": 20, "validation_sentences": 10, "word_tokenizer": True}
DOZEN = "gpt2 gpt_neox llama qwen2 qwen3_moe gemma2 gemma3 mistral phi opt bert roberta".split()  # noqa: SIM905


def saved(folder, kind, **values):
    AutoConfig.for_model(kind, **values).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", DOZEN)
def test_pretrain_transplant_and_transfer(kind, tmp_path):
    runpy.run_path(str(SWEEP / "sweep.py"))["take_through"](kind, tmp_path)
    assert json.loads((tmp_path / "target/config.json").read_text())["model_type"].startswith(kind)


def test_the_sweep_has_no_traceback_and_the_manual_has_its_counts():
    outcomes = json.loads((SWEEP / "outcomes.json").read_text())["outcomes"]
    kinds = [outcome.partition(":")[0] for outcome in outcomes.values()]
    assert set(kinds) <= {"works", "refused", "untested"}
    page = " ".join((ROOT / "docs/models.md").read_text().split())
    assert f"{len(kinds)} causal and masked model types" in page
    assert f"{kinds.count('works')} work" in page


def test_a_decoder_that_sees_ahead_is_refused(tmp_path, corpus):
    model = saved(
        tmp_path / "m", "gemma3_text", use_bidirectional_attention=True, head_dim=8, **DECODER
    )
    with pytest.raises(TiltError, match="not causal"):
        transfer(model, tmp_path / "run", control="scratch", data=corpus, **MICRO)
    with pytest.raises(TiltError, match="not causal"):
        pretrain("zipf", tmp_path / "run", architecture=model, **WORDS)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("trust", [False, True])
def test_qwen_keeps_the_saved_tokenizer(trust, tmp_path):
    run = pretrain(
        "zipf", tmp_path / "run", architecture=saved(tmp_path / "m", "qwen2", **DECODER), **WORDS
    )
    later = transfer(run, tmp_path / "later", task="classify", data="parity", train_size=8, **MICRO)
    for folder in (run.output_dir, later.output_dir):
        assert AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)("10 3").input_ids == [
            2,
            15,
            8,
        ]


def test_a_reshaped_model_has_that_shape_and_its_kinds_of_layer():
    shape = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    opt = adapter_for(AutoConfig.for_model("opt", vocab_size=25)).reshape(shape)
    assert AutoModelForCausalLM.from_config(opt).num_parameters() == 232_896
    kinds = ["conv", "full_attention"]
    lfm = AutoConfig.for_model("lfm2", layer_types=kinds, **DECODER)
    assert adapter_for(lfm).reshape({"hidden_size": 64}).layer_types == kinds
    gemma = adapter_for(AutoConfig.for_model("gemma3_text")).reshape(shape)
    assert (gemma.layer_types, gemma.head_dim) == (["sliding_attention", "full_attention"], 16)
    with pytest.raises(TiltError, match=r"no JambaAttention.*more layers"):
        adapter_for(AutoConfig.for_model("jamba")).reshape(shape)


def test_a_run_resumes_in_the_shape_that_it_began_in(tmp_path, monkeypatch):
    model = saved(tmp_path / "m", "opt", ffn_dim=64, **SMALL)
    settings = WORDS | {"architecture": model, "hidden_size": 8, "save_steps": 4}
    with monkeypatch.context() as patch, interrupted_after(4):
        patch.setattr(
            "tilt_hf.adapters.reshaping._scale_widths", lambda *_: {"word_embed_proj_dim": 8}
        )
        pretrain("zipf", tmp_path / "run", **settings)
    run = pretrain("zipf", tmp_path / "run", **settings)
    assert AutoModelForCausalLM.from_pretrained(run.output_dir).config.ffn_dim == 64


def test_the_longest_input_must_run(tmp_path, monkeypatch):
    model = save_stock_model("roberta", tmp_path / "m")
    for name, changes in (
        ("config", {"pad_token_id": 1}),
        ("tokenizer_config", {"model_max_length": 999, "pad_token": "[UNK]"}),
    ):
        path = model / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    (tmp_path / "t.csv").write_text(
        "text,label\n" + "".join(f"{'a ' * n},{n % 2}\n" for n in (*range(1, 30), 511))
    )
    settings = MICRO | {"task": "classify", "data": tmp_path / "t.csv"}
    with pytest.raises(TiltError, match="--max_length 512"):
        transfer(model, tmp_path / "run", **settings)
    monkeypatch.setattr(
        TransformersAdapter, "max_positions", 514
    )  # as for a model that hides its limit
    with pytest.raises(TiltError, match="512.*max_length"):
        transfer(model, tmp_path / "run", **settings)


@pytest.mark.parametrize("pad", ["<pad>", "</s>", "w290"])
def test_robertas_positions_follow_its_pad_id(pad):
    old = AutoModel.from_config(
        AutoConfig.for_model("roberta", intermediate_size=8, **SMALL)
    ).eval()
    tokenizer = word_tokenizer([f"w{n}" for n in range(300)])
    tokenizer.pad_token = pad
    new = transplant(old, tokenizer, task="classify").eval()
    vectors = torch.randn(1, 400, 16)
    torch.testing.assert_close(
        new.base_model(inputs_embeds=vectors)[0], old(inputs_embeds=vectors)[0]
    )


def test_a_transplant_has_the_users_config_but_for_the_vocabulary(tmp_path):
    gpt2 = AutoConfig.for_model("gpt2", **SMALL, bos_token_id=3, eos_token_id=99)
    config = transplant(gpt2, vocab_size=50, weights="random").config
    assert (config.bos_token_id, config.eos_token_id) == (3, None)
    gemma = AutoConfig.for_model("gemma3", text_config=DECODER | {"head_dim": 8})
    assert (
        transplant(gemma, vocab_size=50, weights="random").get_input_embeddings().num_embeddings
        == 50
    )

    model = saved(tmp_path / "m", "llama", attention_dropout=0.0, **DECODER)
    run = pretrain("zipf", tmp_path / "run", architecture=model, dropout=0.1, **WORDS)
    theirs, ours = (
        AutoConfig.from_pretrained(model).to_dict(),
        transplant(run, vocab_size=100).config.to_dict(),
    )
    differing = {name for name in theirs if theirs[name] != ours[name] and "token_id" not in name}
    assert differing <= {"_name_or_path", "architectures", "dtype"}


@pytest.mark.parametrize("command", ["pretrain", "transfer"])
def test_the_models_own_loss_terms_are_trained(command, tmp_path, corpus):
    trained = []
    for weight in (0.0, 1e-4, 10.0):
        router = {
            "output_router_logits": True,
            "router_aux_loss_coef": weight,
            "num_local_experts": 4,
        }
        model, folder = (
            saved(tmp_path / f"m{weight}", "mixtral", **DECODER, **router),
            tmp_path / str(weight),
        )
        if command == "pretrain":
            pretrain("zipf", folder, architecture=model, adam_epsilon=1e-3, **WORDS)
        else:
            transfer(model, folder, control="scratch", data=corpus, adam_epsilon=1e-3, **MICRO)
        trained.append(torch.cat([tensor.flatten() for tensor in weights(folder).values()]))
    assert (trained[0] - trained[1]).abs().max() < 0.05 * (trained[0] - trained[2]).abs().max()


def test_auto_picks_a_precision_that_works(tmp_path, monkeypatch):
    settings = WORDS | {"architecture": save_stock_model("deberta", tmp_path / "m")}
    with pytest.raises(TiltError, match="bf16"):
        pretrain("zipf", tmp_path / "run", mixed_precision="bf16", **settings)
    monkeypatch.setattr("tilt_hf.training.engine.hardware.choose_precision", lambda *_: "bf16")
    results = pretrain("zipf", tmp_path / "run", **settings).results
    assert results["environment"]["mixed_precision"] == "no"
    assert "fp32" in str(results["notes"])


def test_a_study_refuses_a_shape_once(tmp_path, corpus):
    model = saved(tmp_path / "m", "gpt_neox", hidden_size=48, num_attention_heads=6)
    encoders = {"narrow": {"architecture": str(model), "hidden_size": 64}}
    with pytest.raises(TiltError, match=r"\b6 .*heads"):
        Study({"sources": "dyck", "encoders": encoders, "targets": str(corpus)}, tmp_path / "study")
