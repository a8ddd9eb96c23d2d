"""These tests cover a full or read-only disk, and two processes that write to one folder."""

import os
import shutil
import subprocess
from functools import partial

import pytest

from tests.faults.processes import Command
from tests.helpers import (
    MICRO,
    MICRO_PRETRAIN,
    assert_same_weights,
    flags,
    newest_step,
    results,
    run,
    wait_for,
)
from tilt_hf.runs import Checkpoints
from tilt_hf.storage import verify_manifest

pytestmark = pytest.mark.slow


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]
    if not shutil.which("mount") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    run("umount", disk)


def after_the_first_save(mishap):
    commit = Checkpoints.commit

    def commit_then(self, folder, step):
        commit(self, folder, step)
        mishap(self.run)

    Checkpoints.commit = commit_then


def fill(spare, folder):
    (folder.parent / "ballast").write_bytes(bytes(shutil.disk_usage(folder).free - spare))


def lock_out(folder):
    folder.chmod(0o555)
    if os.geteuid() == 0:  # File permissions do not stop root.
        os.seteuid(65534)


@pytest.fixture(params=["pretrain", "transfer"])
def words(request, pretrained, corpus, tmp_path):
    """Return a command without its output folder, after running it once in the folder `whole`."""
    target = MICRO | {"model": pretrained().output_dir, "data": corpus}
    settings = MICRO_PRETRAIN if request.param == "pretrain" else target
    words = [request.param, *flags(settings), "--save_steps=4", "--output_dir"]
    Command(*words, tmp_path / "whole").ends(0)
    return words


def test_a_full_disk_leaves_the_last_checkpoint(words, small_disk, tmp_path):
    for spare in (0, 16_000, 110_000):  # Each amount makes a different writer run out of space.
        folder = small_disk / "run"
        filling = partial(after_the_first_save, partial(fill, spare))
        assert "save_steps" in Command(*words, folder, before=filling).ends(2)
        assert verify_manifest(folder / "checkpoint-4")
        (small_disk / "ballast").unlink()
        Command(*words, folder).ends(0)
        assert_same_weights(folder, tmp_path / "whole")
        shutil.rmtree(folder)


def test_a_folder_that_turns_read_only_leaves_the_last_checkpoint(words, tmp_path):
    folder = tmp_path / "run"
    stderr = Command(*words, folder, before=partial(after_the_first_save, lock_out)).ends(2)
    assert "read-only" in stderr
    folder.chmod(0o755)
    assert verify_manifest(folder / "checkpoint-4")
    Command(*words, folder).ends(0)
    assert_same_weights(folder, tmp_path / "whole")


def test_what_cannot_fit_or_be_written_is_refused(small_disk, corpus):
    large = ["pretrain", "--preset=paper", "--output_dir", small_disk / "run"]
    assert "hidden_size" in Command(*large).ends(2)
    export = ["export", "zipf", "--output_dir", small_disk / "export"]
    assert "No space left" in Command(*export).ends(2)
    assert not list(small_disk.glob("export/*.parquet"))

    fill(0, small_disk / "export")
    cached = ["pretrain", "--source", corpus, "--output_dir", small_disk.parent / "run"]
    assert "save_steps" in Command(*cached, TILT_HF_CACHE=str(small_disk)).ends(2)
    (small_disk / "ballast").unlink()
    run("mount", "-o", "remount,ro", small_disk)
    for words in (["pretrain", "--preset=tiny"], ["export", "zipf"], ["quickstart"]):
        assert "Cannot write to" in Command(*words, "--output_dir", small_disk / "new").ends(2)


def test_two_processes_fill_one_cache(corpus, tmp_path):
    words = ["pretrain", *flags(MICRO_PRETRAIN), "--source", corpus, "--output_dir"]
    cache = {"TILT_HF_CACHE": str(tmp_path / "cache")}
    for command in [Command(*words, tmp_path / name, **cache) for name in "ab"]:
        command.ends(0)
    assert_same_weights(tmp_path / "a", tmp_path / "b")
    assert len(list(tmp_path.glob("cache/corpora/*/train.ids"))) == 1


def test_two_processes_given_one_folder(tmp_path):
    words = ["pretrain", *flags(MICRO_PRETRAIN), "--max_steps=500", "--save_steps=50"]
    first = Command(*words, "--output_dir", tmp_path / "run")
    wait_for(lambda: newest_step(tmp_path / "run"), first)
    assert "Another process" in Command(*words, "--output_dir", tmp_path / "run").ends(2)
    first.ends(0)
    assert results(tmp_path / "run")["compute"]["steps"] == 500

    words = ["export", "zipf", "--num_sentences=20000", "--format=text", "--output_dir", tmp_path]
    for command in [Command(*words), Command(*words)]:
        command.ends(0)
    assert len((tmp_path / "train.txt").read_text().splitlines()) == 20_000
