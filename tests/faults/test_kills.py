"""These tests kill runs and exports at random moments. test_drivers.py does so for a study."""

import random
import time

import pytest

from tests.faults.processes import Command
from tests.helpers import (
    MICRO,
    MICRO_PRETRAIN,
    assert_same_weights,
    flags,
    history,
    newest_step,
    results,
    wait_for,
)

pytestmark = pytest.mark.slow


def kill_again_and_again(words, progress, kills, longest_pause):
    """Start the command, wait for progress and kill it after a random pause, `kills` times."""
    moments = random.Random(0)
    for _ in range(kills):
        reached = progress()
        command = Command(*words)
        wait_for(lambda reached=reached: progress() > reached, command)
        time.sleep(moments.uniform(0, longest_pause))
        command.kill()
        command.ends(-9)


@pytest.mark.parametrize("kind", ["pretrain", "transfer"])
def test_a_run_killed_nine_times_ends_like_an_unbroken_one(kind, pretrained, corpus, tmp_path):
    target = MICRO | {"model": pretrained().output_dir, "data": corpus, "patience": 0}
    settings = (MICRO_PRETRAIN if kind == "pretrain" else target) | {"max_steps": 200}
    # Saving takes most of each step here, so most kills land inside a save.
    words = [kind, *flags(settings | {"dropout": 0.1, "save_steps": 1})]
    whole = tmp_path / "whole"
    broken = tmp_path / "broken"
    Command(*words, "--output_dir", whole, "--save_steps=500", "--logging_steps=1").ends(0)
    kill_again_and_again([*words, "--output_dir", broken], lambda: newest_step(broken), 9, 0.08)
    Command(*words, "--output_dir", broken, "--save_steps=500", "--logging_steps=1").ends(0)
    assert_same_weights(whole, broken)
    assert results(broken)["metrics"] == results(whole)["metrics"]
    assert history(broken, "loss") == history(whole, "loss")
    assert {path.name for path in broken.iterdir()} == {path.name for path in whole.iterdir()}


def test_an_export_killed_seven_times_ends_like_an_unbroken_one(tmp_path):
    words = ["export", "zipf", "--lengths=2-3", "--vocab_size=9", "--num_sentences=2000000"]
    whole = tmp_path / "whole"
    broken = tmp_path / "broken"
    Command(*words, "--output_dir", whole).ends(0)
    words += ["--output_dir", broken]
    kill_again_and_again(words, lambda: len(list(broken.glob("*.parquet"))), 7, 0.03)
    Command(*words).ends(0)
    for path in whole.glob("*.parquet"):
        assert path.read_bytes() == (broken / path.name).read_bytes()
    assert {path.name for path in broken.iterdir()} == {path.name for path in whole.iterdir()}
