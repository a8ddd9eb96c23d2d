"""These tests cover truncated files and a missing network, except for checkpoints and corpora."""

import re
import shutil

import pyarrow as pa
import pytest
import torch

from tests.helpers import MICRO, cli, flags, free_port, weights
from tilt_hf import TiltError, evaluate_run, load_artlang, push_to_hub, transplant
from tilt_hf.cli.main import main
from tilt_hf.hub.pull import locate_checkpoint


def cut(path, size=None):
    path.write_bytes(path.read_bytes()[: size or path.stat().st_size // 2])


def at_a_batchs_end(path):
    """Truncate an Arrow file so that it is still valid but has too few rows."""
    with pa.OSFile(str(path)) as file:
        pa.ipc.open_stream(file).schema  # noqa: B018
        size = file.tell()
    cut(path, size)


@pytest.mark.parametrize(
    ("pattern", "damage"), [("*.arrow", cut), ("*.arrow", at_a_batchs_end), ("*info.json", cut)]
)
def test_a_cut_dataset_cache_is_rebuilt(pattern, damage, tmp_path, caplog):
    def rows():
        return load_artlang("zipf", "train", num_sentences=300, cache_dir=tmp_path).to_list()

    whole = rows()
    damage(*tmp_path.rglob(pattern))
    assert rows() == whole
    assert "damaged" in caplog.text


@pytest.mark.parametrize(
    "name", ["model.safetensors", "pytorch_model.bin", "config.json", "vocab.txt"]
)
def test_a_cut_download_is_fetched_again(name, hub, pretrained, tmp_path, caplog):
    folder = shutil.copytree(pretrained().output_dir, tmp_path / "model")
    torch.save(weights(folder), folder / "pytorch_model.bin")
    (folder / "vocab.txt").write_text("some\nwords\n")
    hub.put("model", f"ada/{name}", {name: (folder / name).read_bytes()})
    assert locate_checkpoint(f"ada/{name}") == locate_checkpoint(f"ada/{name}")
    assert "fetched again" not in caplog.text
    cut(locate_checkpoint(f"ada/{name}") / name)
    assert (locate_checkpoint(f"ada/{name}") / name).read_bytes() == (folder / name).read_bytes()
    assert "fetched again" in caplog.text


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "results.json"]
)
def test_a_cut_file_of_a_finished_run_is_never_used(name, pretrained, tmp_path):
    folder = shutil.copytree(pretrained().output_dir, tmp_path / "run")
    cut(folder / name)
    with pytest.raises(TiltError, match=str(folder)):
        evaluate_run(folder)


def test_a_cut_export_is_named_and_left(tmp_path, capsys):
    command = ["export", "zipf", "--num_sentences=50", "--format=text", f"--output_dir={tmp_path}"]
    assert main(command) == 0
    whole = (tmp_path / "train.txt").read_text()
    cut(tmp_path / "train.txt")
    assert main(command) == 2
    assert "train.txt" in capsys.readouterr().err
    (tmp_path / "train.txt").rename(tmp_path / "mine.txt")
    assert main(command) == 0
    assert (tmp_path / "train.txt").read_text() == whole


@pytest.mark.slow
def test_with_no_network_the_cache_works_and_the_rest_says_what_to_fetch(
    hub, pretrained, corpus, tmp_path
):
    """Every connection goes to a closed port of this machine."""
    push_to_hub(pretrained(), "ada/cached")
    assert transplant("ada/cached", vocab_size=9)
    closed = f"http://127.0.0.1:{free_port()}"
    cut_off = {"HF_ENDPOINT": closed, "TILT_HF_DATA": None, "no_proxy": "", "NO_PROXY": ""}
    cut_off |= {"https_proxy": closed, "HTTPS_PROXY": closed}

    def stderr_of(*words, status=2):
        command = [*words, f"--output_dir={tmp_path / 'run'}", *flags(MICRO)]
        return cli(*command, env=cut_off, status=status).stderr

    assert "hf download ada/other" in stderr_of("transfer", "--model=ada/other")
    assert "ptb.train.txt" in stderr_of("transfer", "--model=random", "--data=ptb")
    assert re.search("snli .* Hub", stderr_of("pretrain", "--source=snli"))
    stderr_of("transfer", "--model=ada/cached", f"--data={corpus}", status=0)
    assert weights(tmp_path / "run")


def test_an_export_with_one_more_setting_is_another_export(tmp_path, capsys):
    command = [
        "export",
        "dyck",
        "--num_sentences=5",
        "--num_held_out=1",
        f"--output_dir={tmp_path}",
    ]
    assert (main([*command, "--pack_length=12"]), main(command)) == (0, 2)
    assert "pack_length" in capsys.readouterr().err
