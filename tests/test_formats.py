"""What a release promises: its names, its flags, its sentences, and the files that it stored.

A failure here is a broken promise. Add to the records; never change what is in them.
"""

import json
import re
import shutil

import pytest

import tilt_hf
from tests.helpers import ROOT
from tilt_hf.cli.main import build_parser
from tilt_hf.runs.files import value_digest
from tilt_hf.synthetic.nilm.examples import NilmExamples
from tilt_hf.synthetic.nilm.registry import NILM_TASKS
from tilt_hf.synthetic.registry import LANGUAGES, get_language

RELEASED = ROOT / "tests/released"
RECORD = json.loads((RELEASED / "record.json").read_text())


def test_every_public_name_and_flag_is_recorded_and_still_there():
    assert sorted(tilt_hf.__all__) == RECORD["names"]
    assert all(getattr(tilt_hf, name).__doc__ for name in tilt_hf.__all__)
    flags = {name: " ".join(sorted(parser.flags)) for name, parser in build_parser()[1].items()}
    assert flags == RECORD["flags"]


@pytest.mark.parametrize("name", LANGUAGES)
def test_the_same_address_gives_the_same_sentences(name):
    # A rare token of log_linear may differ between processors, so fewer of its tokens are held.
    count, settings = (
        (5, {"vocab_size": 100}) if re.search("log_linear|topics", name) else (300, {})
    )
    rows = [
        get_language(name, seed=seed, **settings).rows(split, start, start + count)
        for seed, split, start in ((0, "train", 0), (7, "validation", 10**7), (0, "test", 0))
    ]
    assert value_digest(rows)[:16] == RECORD["sentences"][name]


@pytest.mark.parametrize("name", NILM_TASKS)
def test_the_same_seed_gives_the_same_examples(name):
    rows = [NilmExamples(name, 3).rows(split, 0, 60) for split in NilmExamples(name).sizes]
    assert value_digest(rows)[:16] == RECORD["examples"][name]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED / "v1", tmp_path / "v1"))
    return RECORD["runs"]


@pytest.mark.parametrize("name", RECORD["runs"])
def test_a_stored_run_opens_and_scores_the_same(name, stored):
    function = tilt_hf.transfer if "model" in stored[name] else tilt_hf.pretrain
    finished = function(output_dir=name, **stored[name])
    rescored = tilt_hf.evaluate_run(name, stored[name].get("data"))
    scalars = {key: value for key, value in finished.metrics.items() if not isinstance(value, dict)}
    assert {key: rescored[key] for key in scalars} == pytest.approx(scalars, rel=1e-4)


@pytest.mark.parametrize(
    ("folder", "name"), [("unfinished", "transformer"), ("unfinished_transfer", "lm")]
)
def test_a_stored_checkpoint_resumes(folder, name, stored, capsys):
    function = tilt_hf.transfer if name == "lm" else tilt_hf.pretrain
    resumed = function(output_dir=folder, **stored[name] | {"quiet": False})
    assert "resumed after step 2" in capsys.readouterr().err
    expected = json.loads((RELEASED / f"v1/{name}/results.json").read_text())["metrics"]
    assert resumed.metrics["validation_loss"] == pytest.approx(
        expected["validation_loss"], rel=1e-4
    )
