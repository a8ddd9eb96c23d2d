"""A run's identity changes whenever the data, the model or the code that it reads changes."""

import gzip
import json
import shutil

import pytest
import torch

from tests.helpers import (
    MICRO,
    MICRO_PRETRAIN,
    MICRO_SHAPE,
    forked,
    interrupted_after,
    results,
    weights,
)
from tests.stock_models import save_stock_model
from tests.study.tools import micro_study, written
from tilt_hf import Study, TiltError, evaluate_run, load_artlang, pretrain, transfer
from tilt_hf.study.executors.worker import perform_run
from tilt_hf.synthetic.registry import get_language

LANGUAGE = """
from tilt_hf import Language
import knobs

class L(Language):
    words = list("abcdefgh")

    def sentence(self, dice):
        return [self.words[dice.between(0, knobs.K - 1)] for _ in range(6)]
"""


def write_language(folder, knobs):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(LANGUAGE)
    (folder / "knobs.py").write_text(knobs)
    return f"{folder}/mine.py:L"


def words_used(address):
    return len(set(get_language(address).sentences("train", 0, 50).ids.values))


def test_each_file_gets_its_own_helpers_and_sees_an_edit(tmp_path):
    first, second = (write_language(tmp_path / f"v{k}", f"K = {k}") for k in (2, 8))
    assert [words_used(address) for address in (first, second, first)] == [2, 8, 2]
    (tmp_path / "v2/knobs.py").write_text("K = 3")
    assert words_used(first) == 3
    assert len(set(" ".join(load_artlang(first, "train", num_sentences=50)["text"]).split())) == 3


def test_an_edit_that_no_sample_shows_is_another_run(tmp_path, corpus, in_process):
    address = write_language(tmp_path / "code", "from deeper import K")
    (tmp_path / "code/deeper.py").write_text("K = 2\nRARE = 1")
    study = micro_study(corpus, sources={"own": address}, controls=False)
    before = Study(study, tmp_path / "study", trust_code=True)
    assert before.run(quiet=True)["done"] == 2
    assert Study(study, tmp_path / "study", trust_code=True).runs() == before.runs()
    pretrain(address, tmp_path / "run", **MICRO_PRETRAIN)

    (tmp_path / "code/deeper.py").write_text("K = 2\nRARE = 2")
    after = Study(study, tmp_path / "study", trust_code=True, seeds=2)
    assert not after.runs().keys() & before.runs().keys()
    with pytest.raises(TiltError, match="helpers_sha256"):
        pretrain(address, tmp_path / "run", **MICRO_PRETRAIN)


ARCHITECTURE = """
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers import GPT2Config, GPT2LMHeadModel, GPT2Model

class MyConfig(GPT2Config):
    model_type = "mine"

class MyModel(GPT2Model):
    config_class = MyConfig

class MyForCausalLM(GPT2LMHeadModel):
    config_class = MyConfig

    def __init__(self, config):
        super().__init__(config)
        self.transformer.ln_f.eps = EPSILON

AutoConfig.register("mine", MyConfig)
AutoModel.register(MyConfig, MyModel)
AutoModelForCausalLM.register(MyConfig, MyForCausalLM)
"""
PRETRAIN_MINE = f"""
import sys
sys.path.insert(0, ".")
import mine, tilt_hf
config = mine.MyConfig(n_layer=1, n_embd=16, n_head=2)
tilt_hf.pretrain("zipf", "run", architecture=config, **{MICRO_PRETRAIN!r})
"""


def test_an_edit_to_a_registered_architecture_is_another_run(tmp_path):
    (tmp_path / "mine.py").write_text(ARCHITECTURE.replace("EPSILON", "1e-5"))
    for _ in range(2):  # The second call finds the same run.
        forked(PRETRAIN_MINE, cwd=tmp_path)
    (tmp_path / "mine.py").write_text(ARCHITECTURE.replace("EPSILON", "0.125"))
    assert "model_code_sha256" in forked(PRETRAIN_MINE, cwd=tmp_path, status=1).stderr


def test_a_study_that_was_named_without_helpers_keeps_its_runs(tmp_path, corpus, monkeypatch):
    study = micro_study(corpus, sources={"own": write_language(tmp_path / "code", "K = 2")})
    with monkeypatch.context() as patch:
        patch.setattr("tilt_hf.study.expansion.Planner._with_helpers", lambda _, name, __: name)
        old = Study(study, tmp_path / "study", trust_code=True)
    old._folder.save_plan(old._plan)
    now = Study(study, tmp_path / "study", trust_code=True)
    assert now.runs() == old.runs()
    now._folder.save_plan(now._plan)
    (tmp_path / "code/knobs.py").write_text("K = 2  # edited")
    assert Study(study, tmp_path / "study", trust_code=True).runs() != old.runs()


def table(path, inputs):
    rows = [f"text text w{n},{n % 2},{inputs[n % 2]} w{n}" for n in range(60)]
    path.write_text("text,label,input\n" + "\n".join(rows))
    return {"task": "classify", "data": path, "learning_rate": 1e-2, **MICRO, **MICRO_SHAPE}


def test_the_input_column_counts_unless_another_is_named(tmp_path):
    settings = table(tmp_path / "table.csv", ["up", "down"])
    run = transfer("scratch", tmp_path / "run", **settings)
    assert "read the column 'input'" in str(run.results["notes"])
    with pytest.raises(TiltError, match="input_column"):
        transfer("scratch", tmp_path / "run", input_column="text", **settings)
    table(tmp_path / "table.csv", ["left", "right"])
    with pytest.raises(TiltError, match="input_sha256"):
        transfer("scratch", tmp_path / "run", **settings)
    table(tmp_path / "table.csv", ["far left of", "far right of"])
    with pytest.raises(TiltError, match="--input_column text"):
        transfer("scratch", tmp_path / "unclear", **settings)
    named = transfer("scratch", tmp_path / "named", input_column="text", **settings)
    tokenizer = (named.output_dir / "tokenizer.json").read_text()
    assert ('"text"' in tokenizer, '"left"' in tokenizer) == (True, False)


def test_a_checkpoints_config_counts(tmp_path, corpus):
    model = save_stock_model("llama", tmp_path / "llama")
    transfer(model, tmp_path / "run", data=corpus, **MICRO)
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"hidden_act": "relu"}))
    with pytest.raises(TiltError, match="checkpoint_sha256"):
        transfer(model, tmp_path / "run", data=corpus, **MICRO)


@pytest.mark.parametrize("axis", ["sources", "targets"])
def test_a_worker_refuses_a_file_that_changed(axis, tmp_path, corpus, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "studies").mkdir()
    shutil.copy(corpus / "train.txt", "text.txt")
    described = micro_study(corpus, seeds=2, controls=False) | {axis: {"mine": "text.txt"}}
    study = Study(written(tmp_path / "studies", json.dumps(described)), "out")
    study._folder.save_plan(study._plan)
    jobs = list(study._jobs.values())
    assert [perform_run(study._folder, job) for job in jobs[:2]] == ["done"] * 2
    shutil.copy(corpus / "test.txt", "text.txt")
    assert [perform_run(study._folder, job) for job in jobs[2:]][-1] == "failed"
    assert "has changed since the study was planned" in str(
        study._folder.failure_reasons(study._plan, study._folder.states(study._plan))
    )


@pytest.mark.parametrize("target", ["text", "probe"])
def test_a_new_data_version_gives_new_runs(target, tmp_path, corpus, monkeypatch):
    study = micro_study(corpus, **({"targets": ["probe"]} if target == "probe" else {}))
    before = Study(study, tmp_path).runs()
    monkeypatch.setattr("tilt_hf.synthetic.DATA_VERSION", "v2")
    unchanged_runs = [before[run] for run in before.keys() & Study(study, tmp_path).runs().keys()]
    assert unchanged_runs == (["random to text, transformer, seed 0"] if target == "text" else [])


def test_the_output_may_lie_in_the_data(tmp_path, corpus, monkeypatch, in_process):
    monkeypatch.chdir(shutil.copytree(corpus, tmp_path / "here"))
    settings = MICRO_PRETRAIN | {"save_steps": 4}
    with interrupted_after(4):
        pretrain(".", "runs/one", **settings)
    assert "Left out: runs" in str(pretrain(".", "runs/one", **settings).results["notes"])
    study = micro_study(corpus, targets={"mine": "."}, sources={"text": "."})
    for seeds in (1, 2):
        assert Study(study, "out", seeds=seeds).run(quiet=True)["done"] == 3 * seeds


@pytest.mark.parametrize("name", ["copy.txt.gz", "copy.jsonl", "windows.txt"])
def test_a_copy_of_the_pretraining_file_is_split_alike_or_refused(name, tmp_path, corpus):
    text = (corpus / "train.txt").read_text()
    copies = {
        "copy.txt.gz": gzip.compress(text.encode()),
        "copy.jsonl": "\n".join(json.dumps({"text": x}) for x in text.splitlines()).encode(),
        "windows.txt": text.replace("\n", "\r\n").encode("utf-16"),
    }
    (tmp_path / name).write_bytes(copies[name])
    run = pretrain(corpus / "train.txt", tmp_path / "run", **MICRO_PRETRAIN)
    if name == "copy.jsonl":  # A table is split in another way.
        with pytest.raises(TiltError, match="was trained on .* of the test text"):
            transfer(run, tmp_path / "target", data=tmp_path / name, **MICRO)
    else:
        transferred = transfer(run, tmp_path / "target", data=tmp_path / name, **MICRO)
        assert transferred.metrics["test_seen_in_training_rate"] == 0
    # A model from the Hub has no such file.
    (tmp_path / "run/training_fingerprints.bin").unlink()
    with pytest.raises(TiltError, match="was pretrained on the file"):
        evaluate_run(run, tmp_path / name, task="lm")
    with pytest.raises(TiltError, match="was pretrained on the file"):
        transfer(run, tmp_path / "pulled", data=tmp_path / name, **MICRO)


def test_every_arm_keeps_one_body_for_a_seed(tmp_path, corpus, in_process):
    study = Study(micro_study(corpus, transfers=2, controls=["random", "shuffled"]), tmp_path)
    study.run(quiet=True)
    for _, runs in study.results().groupby("source"):
        first, second = (weights(tmp_path / run) for run in runs["run"])
        same = {name for name in first if torch.equal(first[name], second[name])}
        assert same == {name for name in first if ".encoder." in name}


def test_a_target_has_one_protocol(tmp_path, in_process):
    changes = {"sources": ["zipf", "zipf_nesting_dependency"], "targets": ["parity"]}
    study = Study(micro_study(".", **changes, train_size=[16], controls=False), tmp_path)
    study.run(quiet=True)
    assert [results(tmp_path / run)["embeddings"] for run in study.results()["run"]] == ["new"] * 2
    mixed = micro_study(".", **changes, train_size=[16], controls=False)
    mixed["transfer"]["fresh_embeddings"] = False
    study = Study(mixed, tmp_path)
    study.run(quiet=True)
    [warning] = (
        line
        for line in study.report().read_text().splitlines()
        if "fresh_embeddings" in line and "zipf" in line
    )
    assert "zipf_nesting_dependency" not in warning
