"""Training on two real CPU processes matches one process, under each shipped accelerate config."""

import importlib.util
import json
import os
import subprocess
import sys
from functools import cache
from itertools import product

import psutil
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

import tilt_hf
from tests.helpers import (
    MICRO,
    MICRO_PRETRAIN,
    ROOT,
    flags,
    free_port,
    history,
    interrupted_after,
    launcher,
    newest_step,
    results,
    run,
    wait_for,
    weights,
)
from tests.launched import train_on_objects
from tests.stock_models import save_stock_model

pytestmark = pytest.mark.slow

needs_deepspeed = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason="needs the extra deepspeed"
)
# Without an epsilon, Adam turns the rounding noise of a zero gradient into whole steps.
WATCHED = {"logging_steps": 1, "save_steps": 4, "adam_epsilon": 1e-4}
PRETRAININGS = [f"{e}-{o}" for e, o in product(("transformer", "lstm"), ("clm", "mlm"))]
RUNS = [*PRETRAININGS, "gpt2", "bert", "lm", "parse", "classify"]
# DDP and ZeRO-3 treat each kind of model in its own way, so they get every run. The other profiles
# differ from those only in how ranks start, or in how the optimizer is sharded.
PROFILES = {
    "several_gpus": [*RUNS, "muon"],
    "several_nodes": ["transformer-clm"],
    "zero1": ["transformer-clm", "parse"],
    "zero2": ["lstm-mlm", "transformer-clm", "lm"],
    "zero3": RUNS,
}
IN_BF16 = {"transformer-clm": {}, "lm": {"learning_rates": [2e-2, 1e-5]}}
ENDINGS = {}  # This maps each profile in KILLED to the result of `kill_a_rank`.
WITH_OBJECTS = ("several_gpus", "zero2")
KILLED = ("several_nodes", "zero3")


def cases(names):
    return [(profile, name) for profile, runs in PROFILES.items() for name in runs if name in names]


def start(profile, *arguments):
    """Start one launcher, or one for each simulated node, and return the processes."""
    port = free_port()
    is_zero = profile.startswith("zero")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    environment |= {} if is_zero else {"ACCELERATE_USE_CPU": "1"}
    nodes = [[f"--machine_rank={rank}"] for rank in (0, 1)] if profile == "several_nodes" else [[]]
    commands = ([*launcher(profile, port), *node, *arguments] for node in nodes)
    return [subprocess.Popen(command, cwd=ROOT, env=environment) for command in commands]


def statuses(launchers):
    try:
        return [process.wait(timeout=600) for process in launchers]
    finally:
        for process in launchers:
            process.terminate()


@pytest.fixture(scope="module")
def alone(pretrained, corpus, treebank, tmp_path_factory):
    """Return each run's command, its settings and its folder after training in one process."""
    root = tmp_path_factory.mktemp("alone")
    # The lengths are so unequal that the ranks' batches fall into different numbers of groups.
    source = MICRO_PRETRAIN | {"validation_sentences": 1001, "batch_size": 32}
    calls = {
        name: (
            "pretrain",
            source | dict(zip(("encoder", "objective"), name.split("-"), strict=True)),
        )
        for name in PRETRAININGS
    }
    gpt2, bert = (str(save_stock_model(kind, root / f"stock-{kind}")) for kind in ("gpt2", "bert"))
    for name, stock in (("gpt2", gpt2), ("bert", bert)):
        calls[name] = ("pretrain", MICRO_PRETRAIN | {"architecture": stock, "word_tokenizer": True})
    calls["muon"] = (
        "pretrain",
        source
        | {
            "source": "copying",
            "optimizer": "muon",
            "batch_size": 4,
            "max_length": 40,
            "learning_rate": 1e-4,
        },
    )
    targets = {
        "lm": {"model": str(pretrained().output_dir), "data": str(corpus), "eval_steps": 3},
        "parse": {"model": str(pretrained("lstm", "mlm").output_dir), "data": str(treebank)},
        "classify": {"model": bert, "data": "vowels", "train_size": 40, "learning_rate": 1e-3},
    }
    for task, settings in targets.items():
        calls[task] = ("transfer", MICRO | settings | {"task": task, "dropout": 0, "patience": 0})
    for name, (kind, settings) in calls.items():
        getattr(tilt_hf, kind)(output_dir=root / name, **settings | WATCHED)
    return {
        name: (kind, settings | WATCHED, root / name) for name, (kind, settings) in calls.items()
    }


@pytest.fixture(scope="module")
def launch(alone, tmp_path_factory):
    """Return a function that launches a profile once, and returns the folder of its runs.

    Two processes do each run twice. They do all of it, and they do steps 5 to 8 of a copy whose
    other steps are done by one process.
    """

    @cache
    def launched(profile):
        if profile.startswith("zero") and not importlib.util.find_spec("deepspeed"):
            pytest.skip("needs the extra deepspeed")
        root = tmp_path_factory.mktemp(profile)
        calls = []
        for name in PROFILES[profile]:
            kind, settings, _ = alone[name]
            with interrupted_after(4):
                getattr(tilt_hf, kind)(output_dir=root / f"{name}-relay", **settings)
            calls.append([kind, 8, settings | {"output_dir": str(root / f"{name}-relay")}])
            whole = {"output_dir": str(root / name), "gradient_accumulation_steps": 2}
            calls.append([kind, None, settings | whole])
            if name in IN_BF16:
                half = {"output_dir": str(root / f"{name}-bf16"), "mixed_precision": "bf16"}
                calls.append([kind, None, settings | half | IN_BF16[name]])
        if profile in WITH_OBJECTS:
            calls.append(["objects", None, WATCHED | {"root": str(root / "objects")}])
        if profile in KILLED:
            endless = {"max_steps": 10**6, "save_steps": 3, "output_dir": str(root / "endless")}
            calls.append(["pretrain", None, MICRO_PRETRAIN | endless])
        (root / "calls.json").write_text(json.dumps(calls))
        launchers = start(profile, "--module", "tests.launched", root / "calls.json")
        if profile in KILLED:
            ENDINGS[profile] = kill_a_rank(launchers, root / "endless")
        else:
            assert not any(statuses(launchers))
        return root

    return launched


def kill_a_rank(launchers, folder):
    """Kill one process, and return the launchers' exit statuses and the surviving processes."""
    try:
        wait_for(lambda: newest_step(folder), launchers[0], 900)
        ranks = [rank for process in launchers for rank in psutil.Process(process.pid).children()]
        next(rank for rank in ranks if rank.environ().get("RANK") == "1").kill()
    finally:
        ended = statuses(launchers)
    return ended, psutil.wait_procs(ranks, timeout=30)[1]


def assert_matches(folder, expected):
    for name in ("loss", "grad_norm", "learning_rate"):
        assert history(folder, name) == pytest.approx(history(expected, name), rel=2e-4), name
    # The metrics include the counts of tokens and examples.
    for name, value in results(expected)["metrics"].items():
        if not isinstance(value, dict):
            near = value if isinstance(value, str | bool) else pytest.approx(value, rel=1e-4)
            assert results(folder)["metrics"][name] == near, name
    torch.testing.assert_close(weights(folder), weights(expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("profile", "name"), cases(RUNS))
def test_two_ranks_with_accumulation_match_one_process(profile, name, launch, alone):
    root = launch(profile)
    used = results(root / name)["environment"]
    assert used["processes"] == 2
    assert used["zero_stage"] == (int(profile[-1]) if profile.startswith("zero") else None)
    assert_matches(root / name, alone[name][2])


@pytest.mark.parametrize(("profile", "name"), cases(RUNS))
def test_a_run_passes_from_one_process_to_two_and_back(profile, name, launch, alone):
    folder = launch(profile) / f"{name}-relay"
    (kind, settings, expected) = alone[name]
    assert newest_step(folder) == 8
    getattr(tilt_hf, kind)(output_dir=folder, **settings)
    assert_matches(folder, expected)


@pytest.mark.parametrize("profile", WITH_OBJECTS)
def test_objects_and_callbacks_on_two_ranks_match_one_process(profile, launch, tmp_path):
    train_on_objects(tmp_path, **WATCHED)
    for name in ("source", "target"):
        assert_matches(launch(profile) / "objects" / name, tmp_path / name)
    transferred = results(launch(profile) / "objects/target")
    assert (transferred["environment"]["processes"], transferred["compute"]["steps"]) == (2, 6)
    assert transferred["metrics"]["test_targets"] == transferred["metrics"]["test_tokens"]


def test_the_tying_callback_on_two_ranks_trains_as_a_tied_model_does(tmp_path):
    assert statuses(start("several_gpus", "--module", "tests.launched_tied_tables", tmp_path)) == [
        0
    ]
    for rank in (0, 1):
        separate, tied = (
            load_file(tmp_path / f"{name}-{rank}.safetensors") for name in ("separate", "tied")
        )
        assert torch.equal(separate["lm_head.weight"], separate["model.embed_tokens.weight"])
        torch.testing.assert_close(separate, tied, atol=1e-4, rtol=0)


@needs_deepspeed
def test_the_tying_callback_refuses_deepspeed_on_every_rank(tmp_path):
    assert statuses(start("zero2", "--module", "tests.launched_tied_tables", tmp_path)) == [0]
    for rank in (0, 1):
        assert "does not work under DeepSpeed" in (tmp_path / f"error-{rank}.txt").read_text()


@pytest.mark.parametrize(("profile", "name"), cases(PRETRAININGS))
def test_checkpoints_load_tied(profile, name, launch):
    auto = AutoModelForCausalLM if name.endswith("clm") else AutoModelForMaskedLM
    model = auto.from_pretrained(launch(profile) / name)
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize(("profile", "name"), cases(IN_BF16))
def test_mixed_precision_stays_close_and_saves_fp32(profile, name, launch, alone):
    folder = launch(profile) / f"{name}-bf16"
    expected = alone[name][2]
    assert results(folder)["environment"]["mixed_precision"] == "bf16"
    assert history(folder, "loss") != history(expected, "loss")
    assert history(folder, "loss") == pytest.approx(history(expected, "loss"), rel=0.02)
    assert {tensor.dtype for tensor in weights(folder).values()} == {torch.float32}


@pytest.mark.parametrize("profile", KILLED)
def test_a_killed_rank_ends_the_job(profile, launch):
    launch(profile)
    ended, survivors = ENDINGS[profile]
    assert all(ended)
    assert not survivors


@pytest.mark.skipif(sys.platform != "linux", reason="reads the names of threads")
@pytest.mark.parametrize("profile", ["several_gpus", pytest.param("zero3", marks=needs_deepspeed)])
def test_a_finished_job_ends_its_communication_threads(profile, tmp_path):
    assert statuses(start(profile, "tests/late_threads.py", tmp_path / "run")) == [0]


def test_muon_and_a_curriculum_under_ddp(launch, alone):
    """Muon orthogonalises in bf16, so rounding makes the runs differ more than under AdamW."""
    folder = launch("several_gpus")
    (_, settings, expected) = alone["muon"]
    tilt_hf.pretrain(output_dir=folder / "muon-relay", **settings)
    for name in ("muon", "muon-relay"):
        assert history(folder / name, "loss") == pytest.approx(history(expected, "loss"), rel=1e-3)
        torch.testing.assert_close(weights(folder / name), weights(expected), rtol=0, atol=5e-5)


def test_the_profile_for_one_device(corpus, tmp_path):
    settings = MICRO | {"model": "random", "data": corpus, "output_dir": tmp_path}
    run(*launcher("one_device", free_port()), "training_scripts/transfer.py", *flags(settings))
    assert results(tmp_path)["environment"]["processes"] == 1


@needs_deepspeed
@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"optimizer": {"type": "Adam"}}, {}, "'optimizer'"),
        ({"zero_optimization": {"stage": 0}}, {}, "stage 0"),
        (
            {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}},
            {},
            "offload_optimizer_device",
        ),
        ({}, {"torch_compile": True}, "ZeRO-3.*torch_compile"),
        ({}, {"architecture": "elmo", "num_attention_heads": None}, "ZeRO-3.*ELMo"),
    ],
)
def test_what_cannot_work_under_deepspeed_is_refused(
    config, settings, message, tmp_path, monkeypatch
):
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}} | config))
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_CONFIG_FILE", str(tmp_path / "ds.json"))
    with pytest.raises(tilt_hf.TiltError, match=message):
        tilt_hf.pretrain(output_dir=tmp_path / "run", **MICRO_PRETRAIN | settings)
    assert not (tmp_path / "run").exists()


@needs_deepspeed
def test_the_lock_of_a_killed_build_is_named(tmp_path, monkeypatch):
    lock = tmp_path / "extensions/deepspeed_shm_comm/lock"
    lock.parent.mkdir(parents=True)
    lock.touch()
    os.utime(lock, (0, 0))
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(tilt_hf.TiltError) as refusal:
        tilt_hf.pretrain(output_dir=tmp_path / "run", **MICRO_PRETRAIN)
    assert str(lock) in str(refusal.value)
