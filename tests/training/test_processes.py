"""Real ranks and real kills."""

import json
import random
import subprocess
import time

import pytest

from tests.helpers import (
    BIN,
    MICRO,
    MICRO_PRETRAIN,
    assert_same_weights,
    flags,
    history,
    interrupted_after,
    run,
    two_ranks,
)
from tests.stock_models import save_stock_model
from tilt_hf import pretrain, transfer

pytestmark = pytest.mark.slow


def assert_two_ranks_match(alone, folder):
    results = json.loads((folder / "results.json").read_text())
    assert results["environment"]["processes"] == 2
    for name in ("loss", "grad_norm", "learning_rate"):
        assert history(folder, name) == pytest.approx(history(alone.output_dir, name), rel=1e-4)
    for name, value in alone.metrics.items():
        if not isinstance(value, dict):
            assert results["metrics"][name] == pytest.approx(value, rel=1e-4)


@pytest.mark.parametrize(("encoder", "objective"), [("transformer", "clm"), ("lstm", "mlm")])
def test_two_ranks_pretrain_like_one(encoder, objective, tmp_path):
    settings = MICRO_PRETRAIN | {"encoder": encoder, "objective": objective, "logging_steps": 1}
    settings |= {"save_steps": 5, "validation_sentences": 1001}
    alone = pretrain(output_dir=tmp_path / "one", **settings)
    with interrupted_after(5):  # saved by one process, resumed by two
        pretrain(output_dir=tmp_path / "two", **settings)
    two_ranks(
        "pretrain", settings | {"output_dir": tmp_path / "two", "gradient_accumulation_steps": 2}
    )
    assert_two_ranks_match(alone, tmp_path / "two")


def test_two_ranks_transfer_like_one(pretrained, corpus, tmp_path):
    settings = MICRO | {"model": pretrained().output_dir, "data": corpus}
    settings |= {"logging_steps": 1, "save_steps": 5}
    alone = transfer(output_dir=tmp_path / "one", **settings)
    with interrupted_after(5):
        transfer(output_dir=tmp_path / "two", **settings)
    two_ranks("transfer", settings | {"output_dir": tmp_path / "two"})
    assert_two_ranks_match(alone, tmp_path / "two")


def newest_step(folder):
    return max((int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*")), default=0)


@pytest.mark.parametrize("command", ["pretrain", "transfer"])
def test_a_run_killed_again_and_again_ends_like_an_unbroken_one(
    command, pretrained, corpus, tmp_path
):
    settings = MICRO_PRETRAIN if command == "pretrain" else MICRO | {"data": corpus, "patience": 0}
    settings = settings | {"max_steps": 250, "dropout": 0.1}
    if command == "transfer":
        settings["model"] = pretrained().output_dir
    whole = {"pretrain": pretrain, "transfer": transfer}[command](
        output_dir=tmp_path / "a", **settings
    )

    # Saving takes most of each step here, so most kills land inside a save.
    folder, moments = tmp_path / "b", random.Random(0)
    arguments = [
        BIN / "tilt-hf",
        command,
        *flags(settings | {"output_dir": folder, "save_steps": 1}),
    ]
    for _ in range(5):
        reached = newest_step(folder)
        with subprocess.Popen(arguments) as process:
            while newest_step(folder) <= reached + 1:
                assert process.poll() is None
                time.sleep(0.002)
            time.sleep(moments.uniform(0, 0.1))
            process.kill()
        assert not (folder / "results.json").exists()
    run(*arguments)
    assert_same_weights(whole.output_dir, folder)
    assert json.loads((folder / "results.json").read_text())["metrics"] == whole.metrics


def test_two_ranks_classify_with_a_stock_model_like_one(tmp_path):
    settings = MICRO | {"model": save_stock_model("bert", tmp_path / "bert"), "task": "classify"}
    settings |= {
        "data": "vowels",
        "train_size": 40,
        "dropout": 0,
        "logging_steps": 1,
        "save_steps": 5,
    }
    alone = transfer(output_dir=tmp_path / "one", **settings)
    two_ranks("transfer", settings | {"output_dir": tmp_path / "two"})
    assert_two_ranks_match(alone, tmp_path / "two")
