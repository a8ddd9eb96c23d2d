"""Tests growing a small decoder into a larger one, and the n-gram cache."""

import json
import math

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from tests.helpers import MICRO_PRETRAIN, assert_same_weights, interrupted_after
from tests.stock_models import save_stock_model
from tests.text_tools import save_decoder, texts, write_documents
from tilt_hf import Study, TiltError, evaluate_run, pretrain, transfer, transplant, warm_start
from tilt_hf.adapters import adapter_for
from tilt_hf.adapters.scaling import body_values, smallest_decoder
from tilt_hf.tasks.count_cache import (
    cache_probabilities,
    fit_mixture_weights,
    mixture_log_probabilities,
)
from tilt_hf.training.bodies import growing
from tilt_hf.training.bodies.parts import is_norm, layer_of

GROUPED = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "phi3")


def config_of(kind, width, layers, heads, keys=None, **more):
    values = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    values |= {"vocab_size": 40, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    values |= {{"gpt2": "n_inner", "opt": "ffn_dim"}.get(kind, "intermediate_size"): 3 * width}
    values |= {"num_key_value_heads": keys or heads} if kind == "stablelm" else {}
    if kind in GROUPED:
        values |= {"num_key_value_heads": keys or heads, "head_dim": 8}
    return AutoConfig.for_model(kind, **values | {"tie_word_embeddings": True} | more)


def model_of(config, seed=0):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(config).eval()


def opinionated(config, seed=0):
    model = model_of(config, seed)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("kind", [*GROUPED, "gpt_neox", "gpt2", "opt", "phi", "stablelm"])
def test_equal_copies_compute_what_one_does(kind, tied, monkeypatch):
    monkeypatch.setattr(growing, "_RANDOM_SCALE", 1e-9)
    small = opinionated(config_of(kind, 16, 2, 2))
    heads = 12 if kind in GROUPED else 6  # two queries for each key, of which a copy takes one
    large = model_of(config_of(kind, 48, 4, heads, 6, tie_word_embeddings=tied))
    growing.grow(lambda _: small, large)
    ids = torch.randint(40, (2, 9))
    torch.testing.assert_close(large(ids).logits, small(ids).logits, atol=3e-3, rtol=3e-3)


@pytest.mark.parametrize(
    ("kind", "readers"),
    [
        ("llama", {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}),
        ("gemma3_text", {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}),
        ("gpt_neox", {"query_key_value", "dense_h_to_4h"}),
        ("gpt2", {"c_attn", "c_fc"}),
        ("phi", {"q_proj", "k_proj", "v_proj", "fc1"}),
        ("opt", {"q_proj", "k_proj", "v_proj", "fc1"}),
    ],
)
def test_a_slowdown_enlarges_the_pretrained_matrices_and_changes_no_output(kind, readers):
    small = opinionated(config_of(kind, 16, 2, 2))
    plain, slow = (model_of(config_of(kind, 32, 3, 4)) for _ in range(2))
    for model, slowdown in ((plain, 1), (slow, 3)):
        torch.manual_seed(0)
        growing.grow(lambda _: small, model, slowdown)
    ids = torch.randint(40, (2, 9))
    torch.testing.assert_close(slow(ids).logits, plain(ids).logits, atol=1e-4, rtol=1e-4)
    for name, matrix in slow.named_parameters():
        if matrix.ndim == 2:
            is_slowed = name.split(".")[-2] in readers and layer_of(name) < 2
            torch.testing.assert_close(matrix, plain.get_parameter(name) * (3 if is_slowed else 1))


def test_a_slowdown_leaves_a_norm_that_feeds_the_residual_stream():
    config = config_of("opt", 16, 2, 2, do_layer_norm_before=False)
    model, unchanged = opinionated(config), opinionated(config)
    with torch.no_grad():
        norms = [growing._Norm(module) for module in model.modules() if is_norm(module)]
        growing._slow_down(model, norms, 3)
    torch.testing.assert_close(model.state_dict(), unchanged.state_dict())


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt_neox"])
def test_width_that_no_copy_fills_changes_the_logits_little(kind):
    small, large = opinionated(config_of(kind, 64, 2, 8)), model_of(config_of(kind, 120, 3, 15))
    growing.grow(lambda _: small, large)
    ids = torch.randint(40, (4, 16))
    large_logits, small_logits = (model(ids).logits.detach().flatten() for model in (large, small))
    assert np.corrcoef(large_logits, small_logits)[0, 1] > 0.95
    assert large_logits.std() / small_logits.std() == pytest.approx(1, abs=0.1)
    large(ids, labels=ids).loss.backward()
    assert all(parameter.grad.any() for parameter in large.parameters())


def test_each_copy_has_its_own_embeddings_and_the_seed_decides_them():
    small, large = opinionated(config_of("llama", 16, 2, 2)), config_of("llama", 32, 3, 4)
    grown, again, other = (
        transplant(small, vocab_size=99, grow_into=large, embedding_init="source", seed=seed)
        for seed in (0, 0, 1)
    )
    table = grown.get_input_embeddings().weight
    assert table.shape == (99, 32)
    assert abs(np.corrcoef(*(half.detach().flatten() for half in table.chunk(2, 1)))[0, 1]) < 0.2
    torch.testing.assert_close(grown.state_dict(), again.state_dict(), rtol=0, atol=0)
    assert not torch.equal(table, other.get_input_embeddings().weight)


@pytest.mark.parametrize(
    ("large", "message"),
    [
        (config_of("mistral", 32, 2, 4), "llama.*mistral"),
        (config_of("llama", 32, 2, 2, head_dim=16), "head (size|dim)|head_dim"),
        (config_of("llama", 32, 2, 4, hidden_act="relu"), "hidden_act"),
        (config_of("llama", 8, 2, 1), "grow_into"),
        (config_of("llama", 32, 1, 4), r"layers\.1"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(large, message):
    with pytest.raises(TiltError, match=message):
        transplant(
            model_of(config_of("llama", 16, 2, 2)),
            vocab_size=9,
            grow_into=large,
            embedding_init="source",
        )


@pytest.mark.parametrize(
    ("kind", "grows"), [("gemma2", True), ("mixtral", False), ("mamba", False)]
)
def test_which_architectures_grow(kind, grows):
    assert growing.can_grow(adapter_for(AutoConfig.for_model(kind))) == grows


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gpt_neox", "gpt2"])
def test_every_size_of_a_family_has_the_same_student(kind):
    first, other = (
        body_values(smallest_decoder(adapter_for(config)))
        for config in (
            config_of(kind, 256, 4, 32),
            config_of(kind, 840, 30, 105, tie_word_embeddings=False),
        )
    )
    assert first == other


def test_warm_start_teaches_once_for_all_sizes(tmp_path, monkeypatch, brief_lessons):
    monkeypatch.setenv("TILT_HF_CACHE", str(tmp_path / "cache"))
    tokenizer = AutoTokenizer.from_pretrained(save_decoder("llama", tmp_path / "m", 128))
    warm_start(config_of("llama", 128, 3, 16), tokenizer, max_steps=4, quiet=True)
    monkeypatch.setattr("tilt_hf.warmstart.lessons.teach", None)
    config = config_of("llama", 272, 5, 34, tie_word_embeddings=False)
    model = warm_start(config, tokenizer, max_steps=4, quiet=True)
    assert body_values(model.config) == body_values(config)
    assert_separate_and_equal(model)


def assert_separate_and_equal(model):
    embeddings, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    assert embeddings.data_ptr() != output.data_ptr()
    assert torch.equal(embeddings, output)


def test_a_mixture_of_experts_takes_the_lessons_whole(tmp_path, brief_lessons):
    tokenizer = AutoTokenizer.from_pretrained(save_decoder("llama", tmp_path / "m", 128))
    config = config_of("mixtral", 16, 3, 2, num_key_value_heads=2, num_local_experts=2)
    config.tie_word_embeddings = False
    model = warm_start(config, tokenizer, max_steps=4, quiet=True)
    assert body_values(model.config) == body_values(config)
    assert_separate_and_equal(model)


def test_the_lessons_scale_with_the_width_and_fix_learned_positions(tmp_path):
    config_of("gpt2", 512, 1, 8).save_pretrained(tmp_path / "m")
    run = pretrain(
        "copying",
        tmp_path / "run",
        architecture=tmp_path / "m",
        max_steps=3,
        quiet=True,
        embedding_std=0.1,
        validation_sentences=2,
    )
    settings = run.results["settings"]
    assert (settings["learning_rate"], settings["embedding_std"]) == (2e-3, 0.1)
    model = AutoModelForCausalLM.from_pretrained(run.output_dir, attn_implementation="eager")
    [weights] = model(torch.randint(5, 128, (1, 600)), output_attentions=True).attentions
    assert (weights[0, 0].argmax(1)[1:] == torch.arange(599)).float().mean() > 0.95
    assert not model.transformer.h[0].mlp.c_fc.weight[:64].any()


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("growing")
    for name, width in (("small", 16), ("large", 512)):
        config_of("llama", width, 2, width // 8).save_pretrained(folder / name)
    config_of("llama", 32, 2, 4, tie_word_embeddings=False).save_pretrained(folder / "untied")
    pretrain("copying", folder / "run", architecture=folder / "small", max_steps=4, quiet=True)
    data = write_documents(folder / "text.jsonl", texts(60))
    options = {
        "data": data,
        "tokenizer": "bpe",
        "vocab_size": 280,
        "pack_length": 32,
        "max_steps": 2,
    }
    return folder, options | {"quiet": True}


def test_a_transfer_that_grows_takes_the_warm_starts_recipe(small, tmp_path):
    folder, settings = small
    run = transfer(
        folder / "run", tmp_path, grow_into=folder / "large", count_cache=True, **settings
    )
    used = {
        name: run.results["settings"][name]
        for name in ("optimizer", "learning_rate", "embedding_std", "freeze_encoder")
    }
    assert list(used.values()) == ["muon", 3.5e-3, 0.14, False]
    assert run.results["settings"]["embedding_init"] == "mixture"
    assert run.results["settings"]["layer_slowdown"] == 3
    assert run.results["body"]["hidden_size"] == 512
    assert "./large" in run.results["command"]
    for name in ("results.json", "README.md"):
        assert str(folder) not in (tmp_path / name).read_text()
    assert run.metrics["validation_cached_loss"] < run.metrics["validation_loss"]
    assert evaluate_run(run)["test_cached_loss"] == pytest.approx(run.metrics["test_cached_loss"])


@pytest.mark.parametrize(
    ("changes", "stays_tied"),
    [
        ({}, True),
        ({"optimizer": "adamw"}, True),
        ({"tie_embeddings": False}, False),
        ({"embedding_init": "source"}, False),
    ],
)
def test_a_grown_model_keeps_its_tables_together(changes, stays_tied, small, tmp_path):
    folder, settings = small
    transfer(folder / "run", tmp_path, grow_into=folder / "untied", **settings | changes)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not model.config.tie_word_embeddings
    assert torch.equal(model.lm_head.weight, model.model.embed_tokens.weight) == stays_tied


@pytest.mark.slow
def test_tying_is_refused_under_deepspeed_before_the_run_starts(small, tmp_path, monkeypatch):
    pytest.importorskip("deepspeed")
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    folder, settings = small
    settings = settings | {"optimizer": "adamw", "grow_into": folder / "untied"}
    with pytest.raises(TiltError, match="tie_embeddings.*DeepSpeed"):
        transfer(folder / "run", tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_run_with_tied_tables_resumes_exactly(small, tmp_path):
    folder, settings = small
    settings = settings | {"control": "scratch", "tie_embeddings": True, "max_steps": 4}
    settings |= {"save_steps": 2, "optimizer": "muon"}
    with interrupted_after(2):
        transfer(folder / "untied", tmp_path / "cut", **settings)
    cut, whole = (transfer(folder / "untied", tmp_path / n, **settings) for n in ("cut", "whole"))
    assert_same_weights(cut, whole)
    assert_separate_and_equal(AutoModelForCausalLM.from_pretrained(cut.output_dir))


def test_an_older_study_keeps_its_runs_and_its_embeddings(small, tmp_path, in_process):
    folder, settings = small
    target = {name: str(value) for name, value in settings.items() if name != "quiet"}

    def study(output_dir, **transfer):
        transfer["grow_into"] = str(folder / "untied")
        encoders = {"e": {"architecture": str(folder / "run"), "transfer": transfer}}
        design = {"sources": "published", "encoders": encoders, "targets": {"t": target}}
        return Study(design | {"seeds": 1, "controls": "scratch"}, output_dir)

    study(tmp_path, embedding_init="source").run(quiet=True)
    assert study(tmp_path).status()["left"] == 2
    plan = json.loads((tmp_path / "study.json").read_text())
    (tmp_path / "study.json").write_text(json.dumps(plan | {"format_version": 3}))
    assert study(tmp_path).status() == {"done": 2, "running": 0, "failed": 0, "left": 0}


def test_in_a_study_scratch_has_the_grown_shape_and_the_same_optimizer(small, tmp_path, in_process):
    folder, settings = small
    target = {name: str(value) for name, value in settings.items() if name != "quiet"}
    encoder = {
        "architecture": str(folder / "run"),
        "transfer": {"grow_into": str(folder / "large")},
    }
    study = Study(
        {
            "sources": "published",
            "encoders": {"e": encoder},
            "targets": {"t": target},
            "seeds": 1,
            "controls": "scratch",
        },
        tmp_path,
    )
    assert study.run(quiet=True)["done"] == 2
    runs = [
        json.loads((tmp_path / run / "results.json").read_text()) for run in study.results()["run"]
    ]
    assert {
        (r["body"]["hidden_size"], r["settings"]["optimizer"], r["settings"]["learning_rate"])
        for r in runs
    } == {(512, "muon", 3.5e-3)}
    assert {r["settings"]["control"]: r["settings"]["tie_embeddings"] for r in runs}["scratch"]


@pytest.mark.parametrize("kind", ["ours", "bert"])
def test_a_transplant_can_be_a_masked_model(kind, tmp_path):
    if kind == "ours":
        old = pretrain("zipf", tmp_path, objective="mlm", **MICRO_PRETRAIN).output_dir
    else:
        old = save_stock_model("bert", tmp_path / "m")
    new, ids = transplant(old, vocab_size=77, task="mlm").eval(), torch.tensor([[7, 8, 9]])
    assert type(new) is type(AutoModelForMaskedLM.from_config(new.config))
    first, second = (new(input_ids=row).logits for row in (ids, ids + torch.tensor([0, 0, 1])))
    assert first.shape == (1, 3, 77)
    assert not torch.equal(first[0, 0], second[0, 0])
    with pytest.raises(TiltError, match="--objective mlm"):
        transplant(model_of(config_of("llama", 16, 1, 2)), vocab_size=9, task="mlm")


def test_the_cache_counts_only_what_came_before():
    ids = np.random.default_rng(0).integers(4, size=60).tolist()
    for place, row in enumerate(cache_probabilities(ids, 5), 5):
        for order, probability in enumerate(row):
            last = ids[place - order : place]
            after = [ids[n] for n in range(order, place) if ids[n - order : n] == last]
            expected = after.count(ids[place]) / len(after) if after else math.nan
            assert probability == pytest.approx(expected, nan_ok=True)


def test_the_mixture_sums_to_one_and_gains_only_where_text_repeats():
    generator, gains = np.random.default_rng(0), []
    for ids in (generator.integers(50, size=400), np.tile(generator.integers(50, size=20), 20)):
        plain, cache = np.full(399, -math.log(50)), cache_probabilities(ids.tolist())
        weights = fit_mixture_weights(plain, cache)
        gains.append((mixture_log_probabilities(plain, cache, weights) - plain).mean())
        last = np.concatenate([cache_probabilities([*ids, word], 400) for word in range(50)])
        assert np.exp(mixture_log_probabilities(plain[:50], last, weights)).sum() == pytest.approx(
            1
        )
    assert gains[0] < 0.02
    assert gains[1] > 3
