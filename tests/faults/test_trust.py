"""An untrusted checkpoint, run folder or study runs no code and writes only in its own folder."""

import json
import os
import shutil

import pytest
import torch

from tests.helpers import MICRO, MICRO_PRETRAIN, interrupted_after
from tests.stock_models import save_stock_model
from tests.study.tools import micro_study, scored
from tilt_hf import Study, TiltError, evaluate_run, pretrain, transfer, transplant
from tilt_hf.storage import write_manifest

TRAP = "import pathlib; pathlib.Path({!r}).touch()\n"


@pytest.fixture
def sprung(tmp_path):
    """Yield the path that untrusted code would create, and check afterwards that it is absent."""
    yield tmp_path / "sprung"
    assert not (tmp_path / "sprung").exists()


class Pickled:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_code_in_a_checkpoint_is_not_run(pretrained, corpus, sprung, tmp_path):
    folder = shutil.copytree(pretrained().output_dir, tmp_path / "theirs")
    for path in folder.glob("*.py"):
        path.write_text(TRAP.format(str(sprung)))
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": ["modeling_tilt.T", None]})
    assert evaluate_run(folder) == pretrained().metrics
    assert transfer(folder, tmp_path / "run", data=corpus, **MICRO).metrics
    for change in ({"attn_implementation": "ada/kernel"}, {"model_type": "theirs"}):
        shutil.copy(pretrained().output_dir / "config.json", folder)
        edit(folder / "config.json", **change)
        with pytest.raises(TiltError, match="Cannot read the model"):
            transplant(folder, vocab_size=9)


def test_pickled_weights_are_not_run(sprung, tmp_path):
    folder = save_stock_model("gpt2", tmp_path / "theirs")
    (folder / "model.safetensors").unlink()
    torch.save({"wte.weight": Pickled(sprung)}, folder / "pytorch_model.bin")
    with pytest.raises(TiltError, match="Cannot load the checkpoint"):
        transplant(folder, vocab_size=9)


def test_a_pickled_optimizer_is_not_run(sprung, tmp_path):
    settings = MICRO_PRETRAIN | {"output_dir": tmp_path / "run", "save_steps": 4}
    with interrupted_after(4):
        pretrain(**settings)
    checkpoint = tmp_path / "run/checkpoint-4"
    for name in ("optimizer.safetensors", "seal.json"):
        (checkpoint / name).unlink()
    torch.save({"state": Pickled(sprung)}, checkpoint / "optimizer.pt")
    write_manifest(checkpoint)
    with pytest.raises(TiltError, match="optimizer.pt"):
        pretrain(**settings)


@pytest.mark.parametrize("name", ["{}:Mine", "dyck+2*{}:Mine"])
def test_a_class_that_a_file_names_needs_trust_code(name, pretrained, corpus, sprung, tmp_path):
    (tmp_path / "theirs.py").write_text(TRAP.format(str(sprung)))
    name = name.format(tmp_path / "theirs.py")
    for change in (
        {"sources": {"a": name}},
        {"targets": {"a": name}},
        {"data": {str(corpus): name}},
    ):
        with pytest.raises(TiltError, match="--trust_code"):
            Study(micro_study(corpus, **change), tmp_path / "study")
    folder = shutil.copytree(pretrained().output_dir, tmp_path / "run")
    settings = json.loads((folder / "run.json").read_text())["settings"]
    edit(folder / "run.json", settings=settings | {"source": name})
    with pytest.raises(TiltError, match="--trust_code"):
        evaluate_run(folder)


def test_a_link_in_a_run_folder_leads_nowhere(sprung, tmp_path):
    settings = MICRO_PRETRAIN | {"output_dir": tmp_path / "run", "save_steps": 4}
    with interrupted_after(4):
        pretrain(**settings)
    (tmp_path / "run/config.json").symlink_to(sprung)
    with pytest.raises(TiltError, match="config.json.* link"):
        pretrain(**settings)


def test_a_study_folder_cannot_point_outside_itself(tmp_path):
    study = {"sources": {"../../x": "zipf"}, "targets": "probe", "seeds": 1}
    folder = tmp_path / "s"
    report = scored(study, folder, lambda cell: 0.5).report().parent
    (tmp_path / "mine.txt").write_text("mine")
    edit(report / ".files.json", files=["../../mine.txt", str(tmp_path / "mine.txt")])
    for path in [*report.glob("[!.]*.*"), *report.glob("*/*")]:
        path.unlink()
    Study.open(folder).report()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mine.txt", "s"]

    shutil.rmtree(report)
    report.symlink_to(tmp_path)
    with pytest.raises(TiltError, match="report.* link"):
        Study.open(folder).report()
    edit(folder / "study.json", needs=[["../../x", None]])
    with pytest.raises(TiltError, match=r"\.\./\.\./x"):
        Study.open(folder)


def test_a_token_reaches_no_file_and_no_log(hub, corpus, tmp_path, capfd):
    pushing = {"push_to_hub": True, "hub_model_id": "ada/secret", "hub_token": "hf_ada"}
    settings = MICRO_PRETRAIN | pushing | {"quiet": False, "report_to": "tensorboard"}
    pretrain(output_dir=tmp_path / "a", **settings)
    transfer("ada/secret", tmp_path / "b", data=corpus, report_to="tensorboard", **MICRO | pushing)
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(b"hf_ada" in data for data in written)
    assert "hf_ada" not in "".join(capfd.readouterr())
    with pytest.raises(TiltError, match="hub_token"):
        Study(micro_study(corpus, pretrain={"hub_token": "hf_ada"}), tmp_path / "study")


def test_a_runs_columns_are_only_columns(sprung, tmp_path):
    (tmp_path / "theirs.py").write_text(TRAP.format(str(sprung)))
    settings = MICRO | {"task": "classify", "data": "parity", "train_size": 8, "learning_rate": 0.1}
    run = transfer("random", tmp_path / "run", **settings)
    columns = run.results["columns"] | {"data": f"{tmp_path}/theirs.py:Mine"}
    edit(tmp_path / "run/results.json", columns=columns)
    assert evaluate_run(tmp_path / "run") == run.metrics
