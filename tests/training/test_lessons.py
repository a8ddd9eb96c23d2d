"""Curricula in the loop, the scales of initialisation, and `warm_start`."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from tests.helpers import (
    MICRO_PRETRAIN,
    MICRO_SHAPE,
    assert_same_weights,
    history,
    interrupted_after,
    python,
    weights,
)
from tests.text_tools import save_decoder, texts, write_documents
from tilt_hf import (
    CopyGainCallback,
    Curriculum,
    Stage,
    TiltError,
    evaluate_run,
    muon_optimizer,
    pretrain,
    transplant,
    warm_start,
)
from tilt_hf.cli.main import main
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.runs import RunFolder
from tilt_hf.tokens import FIRST_WORD_ID
from tilt_hf.warmstart.teaching import teach
from tilt_hf.warmstart.verdict import _CACHE, _COMPUTE, ARMS, UNDECIDED, judge_warm_start


class Waiting(Curriculum):
    stages = (Stage("repeats", 24, 8, until=0.99), Stage("phrases", 6, (8, 16)))


class Easy(Curriculum):
    stages = (Stage("previous_word", 60, 8, until=0.95), Stage("phrases", 1, 8))


def test_a_stage_waits_resumes_and_says_that_it_never_learned(tmp_path):
    settings = MICRO_PRETRAIN | {
        "max_steps": 30,
        "save_steps": 20,
        "logging_steps": 1,
        "optimizer": "muon",
    }
    with interrupted_after(40):
        pretrain(Waiting, tmp_path / "cut", **settings)
    cut, whole = (pretrain(Waiting, tmp_path / name, **settings) for name in ("cut", "whole"))
    assert_same_weights(cut, whole)
    assert [stage["steps"] for stage in whole.results["stages"]] == [96, 6]
    assert "never learned the lesson repeats" in whole.results["warnings"][0]
    rates = history(whole, "learning_rate")
    assert len(set(rates[14:87])) == 1
    assert rates[95] < rates[96] / 5
    assert evaluate_run(whole, trust_code=True) == whole.metrics


def test_a_stage_goes_on_only_until_it_is_learned(tmp_path):
    settings = MICRO_PRETRAIN | {
        "max_steps": 61,
        "hidden_size": 32,
        "vocab_size": 4,
        "learning_rate": 3e-3,
    }
    results = pretrain(Easy, tmp_path, lr_scheduler_type="trapezoid", **settings).results
    assert 60 < results["stages"][0]["steps"] < 240
    assert (results["stages"][0]["final_accuracy"] > 0.9, results["warnings"]) == (True, [])


def test_a_lesson_needs_a_causal_model(tmp_path):
    with pytest.raises(TiltError, match="repeats.*objective.*clm"):
        pretrain("repeats", tmp_path, objective="mlm", **MICRO_PRETRAIN)


@pytest.mark.parametrize("source", ["repeats", "copying"])
def test_a_lesson_cannot_be_perturbed(source, tmp_path):
    with pytest.raises(TiltError, match=f"perturb.*{source}"):
        pretrain(source, tmp_path, perturb="shuffle", **MICRO_PRETRAIN)


def test_a_snapshot_counts_the_steps_that_its_stages_have_had(tmp_path):
    pretrain(Waiting, tmp_path, **MICRO_PRETRAIN | {"max_steps": 30, "keep_steps": [10]})
    early = RunFolder(RunFolder(tmp_path).snapshot(10)).result().results
    assert ([stage["steps"] for stage in early["stages"]], early["warnings"]) == ([10, 0], [])


def test_only_random_weights_are_rescaled():
    config = AutoConfig.for_model("mamba", hidden_size=16, num_hidden_layers=1)
    usual, scaled = (
        transplant(config, vocab_size=9, weights="random", **scale).backbone.layers[0].mixer
        for scale in ({}, {"initializer_range": 2 * config.initializer_range})
    )
    assert torch.equal(scaled.A_log, usual.A_log)
    assert torch.equal(scaled.in_proj.weight, 2 * usual.in_proj.weight)


@pytest.mark.parametrize("kind", ["ours", "llama"])
def test_the_scales_of_initialisation(kind, tmp_path):
    shape = (
        MICRO_SHAPE
        if kind == "ours"
        else {"architecture": save_decoder(kind, tmp_path / "m", 128), "word_tokenizer": True}
    )
    scales = {"initializer_range": 0.05, "embedding_std": 0.5}
    settings = MICRO_PRETRAIN | shape | scales | {"learning_rate": 1e-9, "vocab_size": 200}
    run = pretrain("zipf", tmp_path / "run", **settings)
    new = transplant(run, vocab_size=300, weights="random", **scales)
    for name, tensor in (*weights(run).items(), *new.named_parameters()):
        if tensor.ndim == 2:
            assert tensor.std().item() == pytest.approx(0.5 if "embed" in name else 0.05, rel=0.15)


def test_a_new_word_starts_near_one_source_word_in_both_tables(tmp_path):
    folder = save_decoder("gpt_neox", tmp_path / "m")
    old = AutoModelForCausalLM.from_pretrained(folder)
    tables = [old.get_input_embeddings().weight, old.get_output_embeddings().weight]
    with torch.no_grad():
        for table in tables:  # four source words, far apart
            table.copy_(torch.randn(4, 16).repeat(70, 1))
    new = transplant(old, vocab_size=2000, embedding_init="source", seed=1)
    new_tables = [new.get_input_embeddings().weight, new.get_output_embeddings().weight]
    words = torch.cdist(new_tables[0], 0.8**0.5 * tables[0][:4]).argmin(1)
    for table, rows in zip(tables, new_tables, strict=True):
        assert (rows - 0.8**0.5 * table[words]).std().item() == pytest.approx(
            0.2**0.5 * table.std().item(), rel=0.05
        )
    shuffled = transplant(old, vocab_size=2000, embedding_init="source", seed=1, weights="shuffled")
    assert torch.equal(shuffled.get_input_embeddings().weight, new_tables[0])


def test_mixed_embeddings_have_the_mean_and_covariance_of_both_tables(tmp_path):
    def words(model):
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        return torch.cat([layer.weight.detach()[FIRST_WORD_ID:] for layer in layers], 1)

    old = AutoModelForCausalLM.from_pretrained(save_decoder("gpt_neox", tmp_path / "m"))
    with torch.no_grad():
        old.get_input_embeddings().weight.normal_(2, 1)
        old.get_output_embeddings().weight.copy_(-0.5 * old.get_input_embeddings().weight)
    new = transplant(old, vocab_size=20_000, embedding_init="mixture")
    torch.testing.assert_close(words(new).mean(0), words(old).mean(0), atol=0.05, rtol=0)
    torch.testing.assert_close(words(new).T.cov(), words(old).T.cov(), atol=0.05, rtol=0)
    assert len(words(new).unique(dim=0)) == len(words(new))


def test_warm_start_is_their_model_and_is_cached_pushed_and_pulled(
    tmp_path, hub, monkeypatch, brief_lessons
):
    folder = save_decoder("gpt2", tmp_path / "m", 128)
    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model = warm_start(config, tokenizer, max_steps=16, quiet=True, push_to="ada/lessons")
    assert (type(model).__name__, model.config.to_dict(), model.training) == (
        "GPT2LMHeadModel",
        config.to_dict(),
        True,
    )

    monkeypatch.setattr("tilt_hf.warmstart.lessons.teach", None)
    for again in (
        warm_start(folder, folder, max_steps=16),
        warm_start(model, tokenizer, lessons="ada/lessons"),
    ):
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)
    with pytest.raises(TiltError, match="lessons.*max_steps"):
        warm_start(config, tokenizer, lessons="ada/lessons", max_steps=99)
    config.activation_function = "relu"
    with pytest.raises(TiltError, match="activation_function"):
        warm_start(config, tokenizer, lessons="ada/lessons")

    arguments = TrainingArguments(tmp_path / "out", max_steps=2, logging_steps=1, save_steps=1)
    rows = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 2
    trainer = Trainer(
        model,
        arguments,
        train_dataset=rows,
        optimizers=(muon_optimizer(model), None),
        callbacks=[CopyGainCallback(tokenizer)],
    )
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    scores = evaluate_run(tmp_path / "saved", task="retrieval", tokenizer=folder, num_examples=16)
    assert trainer.state.log_history[1]["copy_gain"] == pytest.approx(
        scores["test_copy_gain"], abs=1e-5
    )


@pytest.mark.parametrize(
    ("warm", "others", "answer", "saves", "standings"),
    [
        ([1.90, 1.91, 1.92], (2.0, 2.0), "Yes", ["text", "compute"], ("better", "better")),
        ([1.90, 1.91, 1.92], (2.0, 1.8), "Yes", ["text"], ("worse", "better")),
        ([1.90, 1.91, 1.92], (1.95, 1.89), "Yes", ["text"], ("no better", "unclear")),
        ([1.90, 1.91, 1.92], (1.8, 2.0), "Yes", ["compute"], None),
        ([2.05, 2.06, 2.07], (2.0, 2.0), "No", [], None),
        ([1.90, 2.00, 2.05], (2.0, 2.0), UNDECIDED, [], None),
    ],
)
def test_the_verdict(warm, others, answer, saves, standings):
    """`standings` says how the warm start fares at equal compute, and with a cache on both arms."""
    scores = [warm, *([mean - 0.01, mean, mean + 0.01] for mean in others)]
    table = pd.DataFrame(
        {
            "source": source,
            "encoder": encoder,
            "test_bits_per_byte": score,
            "test_cached_bits_per_byte": score - 0.04 * (source == "scratch"),
            "test_copy_gain": 0.0,
            "test_seen_in_training_rate": 0.012,
        }
        for (source, encoder), arm_scores in zip(ARMS.values(), scores, strict=True)
        for score in arm_scores
    )
    verdict, facts = judge_warm_start(table, 1000)
    assert (facts["answer"], facts["saves"]) == (answer, saves)
    sentence = verdict.splitlines()[0]
    assert sentence.startswith(answer)
    assert ("--seeds" in sentence) == (answer == UNDECIDED)
    if standings:
        assert _COMPUTE[standings[0]] in sentence
        assert sentence.endswith(_CACHE[standings[1]])
    assert "1.2%" in verdict
    after_few_steps = UNDECIDED if answer == "No" else answer
    assert judge_warm_start(table, 488)[1]["answer"] == after_few_steps


def test_the_command(tmp_path, monkeypatch, in_process, capsys, brief_lessons):
    from tilt_hf.config.presets import SOURCE_RECIPES

    monkeypatch.setitem(SOURCE_RECIPES["copying"], "max_steps", 32)  # enough for a stage to wait
    monkeypatch.setattr("tilt_hf.warmstart.budget.FEWEST_STEPS", 4)
    model, data = (
        save_decoder("llama", tmp_path / "m", 128),
        write_documents(tmp_path / "t.jsonl", texts(25)),
    )
    command = [
        "warm-start",
        f"--architecture={model}",
        f"--data={data}",
        f"--output_dir={tmp_path / 'out'}",
        "--seeds=2",
    ]
    assert main([*command, "--minutes=0.01"]) == 0
    assert "--minutes" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()

    assert main(command) == 0
    printed = capsys.readouterr()
    assert "never learned the lesson" in (tmp_path / "out/verdict.txt").read_text()
    assert printed.err.index("The plan for ./m") < printed.err.index("runs to do")
    assert (
        len(
            json.loads((tmp_path / "out/verdict.json").read_text())["arms"]["scratch"][
                "test_bits_per_byte"
            ]
        )
        == 2
    )
    runs = (
        json.loads(p.read_text())
        for p in tmp_path.glob("out/comparison/runs/*/*text-*/results.json")
    )
    costs = {}
    for run in (run for run in runs if run["compute"].get("steps")):
        parts = [run["compute"], *([run["pretraining"]["compute"]] if run["pretraining"] else [])]
        total = sum(part["tokens"] * part["multiplied_parameters"] for part in parts)
        costs[bool(run["pretraining"]), run["compute"]["steps"]] = total
    [warm] = (cost for (is_warm, _), cost in costs.items() if is_warm)
    assert warm == pytest.approx(min(costs.values(), key=lambda c: abs(c - warm) or warm), rel=0.1)
    assert json.loads((tmp_path / "out/plan.json").read_text())["budget"]["long_steps"]
    best = tmp_path / "out/best_model"
    assert (
        AutoTokenizer.from_pretrained(best).get_vocab()
        == AutoTokenizer.from_pretrained(model).get_vocab()
    )
    assert (
        AutoModelForCausalLM.from_pretrained(best).num_parameters()
        == AutoModelForCausalLM.from_pretrained(model).num_parameters()
    )
    assert main(command) == 0
    assert capsys.readouterr().out == printed.out
    assert main([*command, "--minutes=9"]) == 2
    write_documents(data, texts(60))
    assert main([*command, "--dry_run"]) == 0
    tokens = (
        re.search(r"of your ([\d,]+) training", output.err)[1]
        for output in (printed, capsys.readouterr())
    )
    assert len(set(tokens)) == 2


def test_a_model_that_does_not_fit_the_time_gets_no_verdict_but_the_time_that_it_needs(
    tmp_path, monkeypatch, capsys
):
    def timed(text, folder):
        compute = {"seconds": 2, "steps": 1, "parameters": 10**9}
        return compute | {"training_rows": 9000}, 1.0

    monkeypatch.setattr("tilt_hf.warmstart.budget._timed_text", timed)
    AutoConfig.for_model("gpt_neox", hidden_size=1024, num_attention_heads=16).save_pretrained(
        tmp_path / "m"
    )
    data = write_documents(tmp_path / "t.jsonl", texts(25))
    command = [
        "warm-start",
        f"--architecture={tmp_path / 'm'}",
        f"--data={data}",
        "--tokenizer=bpe",
    ]
    command += [f"--output_dir={tmp_path / 'out'}", "--workers=1"]
    assert main([*command, "--minutes=40"]) == 0
    needed = int(re.search(r"--minutes (\d+)", capsys.readouterr().out)[1])
    assert needed == pytest.approx(15 * 900 * 2 / 60, rel=0.1)  # 15 runs of 900 steps of 2 seconds
    assert not (tmp_path / "out").exists()
    assert main([*command, f"--minutes={needed}", "--dry_run"]) == 0
    assert "--minutes" not in capsys.readouterr().out


def test_the_stored_verdict_of_a_smaller_model_is_not_given_for_the_users_own(tmp_path, capsys):
    model = save_decoder("llama", tmp_path / "m", 128)
    data = write_documents(tmp_path / "t.jsonl", texts(25))
    folder = tmp_path / "out"
    folder.mkdir()
    plan = {"format_version": 2, "budget": {"stand_in": [128, 2]}}
    (folder / "plan.json").write_text(json.dumps(plan))
    (folder / "verdict.txt").write_text("Yes")
    command = ["warm-start", f"--architecture={model}", f"--data={data}", f"--output_dir={folder}"]
    assert main(command) == 2
    assert "output_dir" in capsys.readouterr().err
    assert (folder / "verdict.txt").read_text() == "Yes"


def test_the_copy_gain_reaches_tensorboard(tmp_path):
    folder = save_decoder("llama", tmp_path / "m", 128)
    trainer = Trainer(
        AutoModelForCausalLM.from_pretrained(folder),
        TrainingArguments(tmp_path / "out", max_steps=2, logging_steps=1, report_to="tensorboard"),
        train_dataset=[{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 2,
        callbacks=[CopyGainCallback(AutoTokenizer.from_pretrained(folder))],
    )
    trainer.train()
    [path] = tmp_path.glob("out/**/events.*")
    written = EventAccumulator(str(path)).Reload().Scalars("train/copy_gain")
    logged = [entry["copy_gain"] for entry in trainer.state.log_history]
    assert [event.value for event in written] == pytest.approx(logged)
    assert [event.step for event in written] == [1, 2, 2]


def test_damaged_lessons_are_taught_again(tmp_path, monkeypatch, brief_lessons):
    monkeypatch.setenv("TILT_HF_CACHE", str(tmp_path / "cache"))
    folder = save_decoder("gpt2", tmp_path / "m", 128)
    first = warm_start(folder, folder, max_steps=16, quiet=True)
    [path] = (tmp_path / "cache/lessons").rglob("model.safetensors")
    path.write_bytes(path.read_bytes()[:-4000] + bytes(4000))
    again = warm_start(folder, folder, max_steps=16, quiet=True)
    torch.testing.assert_close(again.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_a_second_teacher_waits_for_one_whose_caller_was_killed(tmp_path):
    folder = save_decoder("llama", tmp_path / "m", 128)
    settings = {"architecture": folder, "max_steps": 200, "quiet": True}
    config = PretrainConfig(source="copying", output_dir=tmp_path / "run", **settings)
    with ThreadPoolExecutor() as pool:  # Neither has the lock that a living caller would hold.
        list(pool.map(teach, [config] * 2))
    assert RunFolder(tmp_path / "run").is_finished


CALLER = """
import json, os, sys, torch
from accelerate import Accelerator
import tilt_hf

accelerator = Accelerator(mixed_precision="bf16", cpu=True)
os.environ |= {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}  # as in a launch of several
before, state = dict(os.environ), torch.get_rng_state()
try:
    tilt_hf.warm_start(sys.argv[1], sys.argv[1], max_steps=16, quiet=True)
except tilt_hf.TiltError as error:
    is_same = os.environ == before and state.equal(torch.get_rng_state())
    print(json.dumps([str(error), accelerator.mixed_precision, is_same]))
"""


def test_lessons_that_were_not_learned_are_refused_and_leave_the_caller_as_it_was(tmp_path):
    folder = save_decoder("llama", tmp_path / "m", 128)
    error, *caller_state = python(CALLER, folder, env={"TILT_HF_CACHE": str(tmp_path / "cache")})
    assert "max_steps" in error
    assert caller_state == ["bf16", True]


def test_a_warm_model_takes_its_ends_from_a_tokenizer_of_the_same_size(tmp_path, brief_lessons):
    folder = save_decoder("llama", tmp_path / "m", 128)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.eos_token = tokenizer.pad_token = tokenizer.convert_ids_to_tokens(70)
    model = warm_start(folder, tokenizer, max_steps=16, quiet=True)
    assert (model.config.eos_token_id, model.generation_config.eos_token_id) == (70, 70)
    assert model.get_input_embeddings().padding_idx is None


@pytest.mark.parametrize("is_tied", [True, False])
def test_warm_start_says_what_a_separate_output_layer_needs(
    is_tied, tmp_path, brief_lessons, caplog
):
    folder = save_decoder("llama", tmp_path / "m", 128)
    config = AutoConfig.from_pretrained(folder, tie_word_embeddings=is_tied)
    warm_start(config, folder, max_steps=16, quiet=True)
    assert ("TiedEmbeddingsCallback" in caplog.text) != is_tied


REGISTERED = """
import json, sys, accelerate, transformers as hf, tilt_hf

class Config(hf.LlamaConfig):
    model_type = "mine"

class Model(hf.LlamaForCausalLM):
    config_class = Config

hf.AutoConfig.register("mine", Config)
hf.AutoModelForCausalLM.register(Config, Model)
config = Config(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
if sys.argv[2:]:
    accelerate.Accelerator(mixed_precision=sys.argv[2], cpu=True)
try:
    tilt_hf.warm_start(config, sys.argv[1], max_steps=16, quiet=True)
except tilt_hf.TiltError as error:
    print(json.dumps(str(error)))
"""


def test_an_architecture_that_the_caller_registered_gets_its_lessons(tmp_path):
    tokenizer = save_decoder("llama", tmp_path / "m", 128)
    assert "Accelerator" in python(REGISTERED, tokenizer, "bf16")
    assert re.search(r"\bmine\b.*max_steps", python(REGISTERED, tokenizer))
