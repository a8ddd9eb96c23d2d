"""Equivalent settings give the same run, and adding a new setting renames no run."""

import inspect
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from tests.helpers import MICRO, MICRO_PRETRAIN, ROOT
from tests.study.tools import micro_study
from tilt_hf import PretrainConfig, Study, TiltError, TransferConfig, pretrain, transfer
from tilt_hf.cli.main import main
from tilt_hf.config import identity
from tilt_hf.config.fields import setting
from tilt_hf.runs import RunFolder
from tilt_hf.study.folder import StudyFolder


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        (PretrainConfig, {}),
        *((TransferConfig, {"task": task}) for task in ("lm", "parse", "probe", "pairs")),
        (TransferConfig, {"task": "classify", "data": "parity"}),
    ],
)
def test_spelling_out_every_default_changes_nothing(kind, given):
    plain = kind.preview(**given)
    resolved = {name: getattr(plain, name) for name in kind.model_fields.keys() - {"output_dir"}}
    assert kind.preview(**resolved) == plain


def test_a_study_names_a_run_alike_with_its_defaults_spelled_out(corpus, tmp_path):
    plain = micro_study(corpus)
    spelled = {key: plain[key] | {"optimizer": "adamw"} for key in ("pretrain", "transfer")}
    spelled["transfer"] |= {"lora": False, "shots": 0, "embedding_init": "random"}
    assert Study(plain | spelled, tmp_path).runs() == Study(plain, tmp_path).runs()


def test_an_old_study_keeps_the_names_of_what_it_spelled_out(corpus, tmp_path):
    plain = micro_study(corpus)
    spelled = plain | {"pretrain": plain["pretrain"] | {"optimizer": "adamw"}}
    folder = StudyFolder(tmp_path)
    folder.save_plan(replace(Study(plain, tmp_path)._plan, old_rules=["names"]))
    assert Study(plain, tmp_path).runs().keys() == folder.plan().needs.keys()
    assert Study(spelled, tmp_path).runs().keys() != folder.plan().needs.keys()


def planned_digest(settings):
    return identity.planned_digest(settings, identity.planned_settings(settings), ())


def test_a_new_setting_with_a_real_default_is_one_field(tmp_path, monkeypatch):
    class Later(PretrainConfig):
        label_smoothing: float = setting("a share of each target", 0.0)

    before = planned_digest(PretrainConfig.preview())
    assert planned_digest(Later.preview()) == before
    assert planned_digest(Later.preview(label_smoothing=0.1)) != before

    folder = RunFolder(shutil.copytree(ROOT / "tests/released/v2/corpus", tmp_path / "run"))
    stored = folder.record()
    known = {k: v for k, v in stored["settings"].items() if v is not None}
    monkeypatch.setattr(identity, "PretrainConfig", Later)

    def lock(**given):
        settings = Later.unchecked(known | given).identifying_values()
        folder.lock(stored["identity"] | {"settings": settings}, {})

    lock()
    with pytest.raises(TiltError, match=r"label_smoothing.*0\.0.*0\.1"):
        lock(label_smoothing=0.1)


def test_a_config_is_whole_and_a_copy_follows_its_changes():
    config = TransferConfig(model="scratch", output_dir="a", seed=np.int64(3), hub_token="secret")
    assert (config.data, config.body_seed, config.objective) == ("ptb", 3, "clm")
    assert TransferConfig.model_validate_json(config.model_dump_json()).shape() == config.shape()
    assert "secret" not in repr(config) + config.model_dump_json()
    other = config.model_copy(update={"seed": 4, "preset": "tiny"})
    assert other == TransferConfig(
        model="scratch", output_dir="a", seed=4, preset="tiny", hub_token="secret"
    )
    assert other.hidden_size < config.hidden_size
    with pytest.raises(TiltError, match="shots.*prompt"):
        config.model_copy(update={"shots": 2})
    schema = PretrainConfig.model_json_schema()["properties"]
    assert schema["optimizer"]["enum"] == ["adamw", "muon"]
    assert schema.keys() == PretrainConfig.model_fields.keys()


@pytest.mark.parametrize(
    ("given", "pattern"),
    [
        ({"max_steps": 2.5}, r"max_steps.*integer.*2\.5"),
        ({"max_steps": True}, "max_steps.*integer.*True"),
        ({"dropout": "0.1"}, r"dropout.*number.*'0\.1'"),
        ({"dropout": float("nan")}, "dropout.*number.*nan"),
        ({"dropout": 1}, r"dropout.* 0\.99\b.* 1\b"),
        ({"vocab_size": 10**8}, "vocab_size.*10,000,000.*100000000"),
        ({"keep_steps": [1, 0]}, r"keep_steps.* 1\b.* 0\b"),
        ({"keep_steps": {1: 2}}, "keep_steps.*list.*{1: 2}"),
        ({"quiet": 1}, r"quiet.*true.*false.* 1\b"),
        ({"source": ""}, "source.*string.*''"),
        ({"optimizer": "muom"}, "optimizer.*'muom'.*muon"),
    ],
)
def test_an_error_names_the_setting_the_requirement_and_the_value(given, pattern):
    with pytest.raises(TiltError, match=pattern):
        PretrainConfig(output_dir="a", **given)


def test_a_run_is_the_same_however_it_is_spelled(corpus, tmp_path):
    config = PretrainConfig(source=corpus, output_dir=tmp_path / "a", **MICRO_PRETRAIN)
    run = pretrain(config)
    spelled = {"min_length": 6, "max_length": 60, "zipf_exponent": 1, "data_seed": 0}
    spelled["intermediate_size"] = 2 * config.hidden_size
    assert pretrain(corpus, tmp_path / "a", **MICRO_PRETRAIN | spelled) == run
    studies = [micro_study(corpus, sources={"text": {"source": corpus}}) for _ in range(2)]
    studies[1]["sources"]["text"] |= {"min_length": 6, "max_length": 60}
    assert Study(studies[0], tmp_path / "s").runs() == Study(studies[1], tmp_path / "s").runs()

    config = TransferConfig(model="random", output_dir=tmp_path / "b", data=corpus, **MICRO)
    spelled = {"body_seed": 0, "objective": "clm", "text_column": "text", "lora": False}
    assert transfer(config) == transfer(config, **spelled)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"tokenizer": "bpe"}, {"task": "packed_lm"}),
        ({"trainable": ["norms", "layers.0"]}, {"trainable": ["layers.0", "norms"]}),
        ({"learning_rate": 0.03}, {"learning_rates": [0.03]}),
    ],
)
def test_two_spellings_share_a_folder_and_a_name(first, second, corpus, tmp_path):
    common = MICRO | {"model": "random", "data": corpus, "max_steps": 1}
    configs = [
        TransferConfig(output_dir=tmp_path, **common, **spelling) for spelling in (first, second)
    ]
    assert transfer(configs[0]) == transfer(configs[1])
    planned = [identity.planned_settings(config) for config in configs]
    assert planned[0] != planned[1]
    digests = {
        identity.planned_digest(config, identity.canonical_settings(values), ())
        for config, values in zip(configs, planned, strict=True)
    }
    assert len(digests) == 1


def test_a_run_gives_its_curves(corpus, tmp_path):
    run = pretrain("zipf", tmp_path / "a", **MICRO_PRETRAIN | {"max_steps": 4, "logging_steps": 2})
    curves = run.curves()
    assert list(curves.index[curves["loss"].notna()]) == [2, 4]
    assert curves["validation_loss"][4] == run.metrics["validation_loss"]
    target = transfer(run, tmp_path / "b", data=corpus, **MICRO)
    assert target.curves()["validation_loss"].min() == pytest.approx(
        target.metrics["validation_loss"]
    )


@pytest.mark.parametrize(
    ("name", "our_name"),
    [
        ("bf16", "mixed_precision"),
        ("per_device_train_batch_size", "batch_size"),
        ("model_name_or_path", "model"),
    ],
)
def test_a_name_of_trainers_is_answered_with_ours(name, our_name, corpus, tmp_path, capsys):
    with pytest.raises(TiltError, match=rf"{name}.* {our_name}\b"):
        transfer("random", tmp_path, **{name: 1})
    assert main(["transfer", f"--{name.replace('_', '-')}", "1"]) == 2
    assert re.search(rf"--{our_name}\b(?!-)", capsys.readouterr().err)
    if our_name != "model":  # which a study decides
        with pytest.raises(TiltError, match=rf"{name}.* {our_name}\b"):
            Study(micro_study(corpus, transfer={name: 1}), tmp_path)


def test_help_shows_every_setting():
    for function, kind in ((pretrain, PretrainConfig), (transfer, TransferConfig)):
        shown = inspect.signature(function).parameters
        assert shown.keys() == {*kind.model_fields, "callbacks", "dry_run"}
        assert shown["optimizer"].default == "adamw"


def test_the_reference_and_the_keywords_are_current():
    texts = runpy.run_path(str(ROOT / "docs/reference.py"))["texts"]()
    assert not [path.name for path, text in texts.items() if path.read_text("utf-8") != text]


SCRIPT = """\
from pathlib import Path
import tilt_hf
run = tilt_hf.pretrain("zipf", Path("runs/a"), preset="tiny", keep_steps=[1, 2], lengths=12)
done: tilt_hf.RunResult = tilt_hf.transfer(run, "b", data=Path("text"), learning_rate=1)
print(tilt_hf.transfer(run, dry_run=True).examples, tilt_hf.evaluate_run(done)["test_loss"])
tilt_hf.transfer(run, "b", learnign_rate=0.1)  # wrong
tilt_hf.pretrain("zipf", "a", max_steps="many")  # wrong
tilt_hf.evaluate_run(done, task="prompt", max_steps=3)  # wrong
tilt_hf.warm_start("model", "tokenizer", qiuet=True)  # wrong
tilt_hf.load_artlang("zipf", vocab=100)  # wrong
tilt_hf.transfer(tilt_hf.TransferConfig(model=run, output_dir="b", learning_rates=[1e-3]))
print(tilt_hf.PretrainConfig(source="zipf", output_dir=Path("a")).max_steps + 1)
tilt_hf.TransferConfig(model=run, shots="two")  # wrong
tilt_hf.Study("tilt", "a", sedes=3)  # wrong
tilt_hf.describe("zipf", vocab_size="many")  # wrong
print(run.metrcs)  # wrong
"""


@pytest.mark.slow
def test_mypy_rejects_the_mistakes_in_a_users_script(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", str(tmp_path / "script.py")]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False).stdout
    wrong = {n for n, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"script.py:(\d+): error", output))) == wrong
