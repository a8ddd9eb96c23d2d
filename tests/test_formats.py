"""These tests check what a release promises: its names, flags, sentences and stored files.

A failure here is a broken promise. Add to the records, but never change what is in them.
"""

import inspect
import json
import re
import shutil
from pathlib import Path

import pytest

import tilt_hf
from tests.helpers import ROOT, weights
from tilt_hf.cli.main import main
from tilt_hf.measures import measure_differences
from tilt_hf.runs import RunFolder
from tilt_hf.storage import value_digest
from tilt_hf.synthetic.nilm.examples import NilmExamples
from tilt_hf.synthetic.nilm.registry import NILM_TASKS
from tilt_hf.synthetic.registry import LANGUAGES, get_language

RELEASED = ROOT / "tests/released"
RECORD = json.loads((RELEASED / "record.json").read_text())
SENTENCES = RECORD["sentences"] | json.loads((RELEASED / "lessons.json").read_text())
SENTENCES |= json.loads((RELEASED / "sequence_tasks.json").read_text())
SENTENCES |= json.loads((RELEASED / "recurring.json").read_text())
ORDERS = json.loads((RELEASED / "orders.json").read_text())
SENTENCES["word_order"] = ORDERS.pop("word_order")


@pytest.mark.parametrize("name", tilt_hf.__all__)
def test_every_public_name_documents_its_arguments_and_has_an_example(name):
    public = getattr(tilt_hf, name)
    assert ">>> " in public.__doc__
    if inspect.isfunction(public):
        assert not [
            arg for arg in inspect.getargs(public.__code__).args if f"{arg}:" not in public.__doc__
        ]
        assert "Returns:" in public.__doc__ or public.__annotations__["return"] is None


@pytest.mark.parametrize("name", LANGUAGES)
def test_the_same_address_gives_the_same_sentences(name):
    # A rare token of log_linear may differ between processors, so fewer of its tokens are held.
    count, settings = (
        (5, {"vocab_size": 100})
        if re.search("log_linear|topics|rnns|automata", name)
        else (300, {})
    )
    rows = [
        get_language(name, seed=seed, **settings).rows(split, start, start + count)
        for seed, split, start in ((0, "train", 0), (7, "validation", 10**7), (0, "test", 0))
    ]
    assert value_digest(rows)[:16] == SENTENCES[name]


@pytest.mark.parametrize("setting", ORDERS)
def test_the_same_switches_or_perturbation_give_the_same_sentences(setting):
    language = get_language("word_order", seed=7, **dict([setting.split("=")]))
    assert value_digest(language.rows("train", 50, 150))[:16] == ORDERS[setting]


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
    ("folder", "name"),
    [("unfinished", "transformer"), ("unfinished_transfer", "lm"), ("unfinished_transfer_2", "lm")],
)
def test_a_stored_checkpoint_resumes(folder, name, stored, capsys):
    function = tilt_hf.transfer if name == "lm" else tilt_hf.pretrain
    resumed = function(output_dir=folder, **stored[name] | {"quiet": False})
    assert re.search(r"(?i)resum.* step 2\b", capsys.readouterr().err)
    expected = json.loads((RELEASED / f"v1/{name}/results.json").read_text())["metrics"]
    assert resumed.metrics["validation_loss"] == pytest.approx(
        expected["validation_loss"], rel=1e-4
    )


def test_a_stored_study_opens_and_its_file_names_the_same_runs(stored):
    study = tilt_hf.Study("study.yaml", "study")
    assert study.status() == tilt_hf.Study.open("study").status()
    assert study.status() == {"done": 10, "running": 0, "failed": 0, "left": 0}
    assert study.verdicts() == RECORD["verdicts"]
    assert study.report().is_file()


def test_a_stored_export_is_whole_and_would_be_written_the_same(stored):
    command = ["export", "copy", "--num_sentences=3", "--num_held_out=1", "--format=text"]
    for folder in ("export", "again"):
        assert main([*command, f"--output_dir={folder}"]) == 0
    assert Path("export/train.txt").read_text() == Path("again/train.txt").read_text()


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("transformer/config.json", "evaluate transformer"),
        ("transformer/results.json", "evaluate transformer"),
        ("study/study.json", "status study"),
        ("export/.tilt_hf.json", "export copy --output_dir export"),
    ],
)
def test_a_newer_version_is_refused_by_name(file, command, stored, capsys):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"format_version": 99}))
    assert main(command.split()) == 2
    assert re.search(r"version 99\b", capsys.readouterr().err)


def test_a_newer_checkpoint_is_refused_and_kept(stored):
    Path("unfinished/checkpoint-2/seal.json").write_text('{"format_version": 99}')
    with pytest.raises(tilt_hf.TiltError, match="seal.json.* 99"):
        tilt_hf.pretrain(output_dir="unfinished", **stored["transformer"])
    assert Path("unfinished/checkpoint-2/model.safetensors").exists()


def test_a_name_is_the_language_and_a_path_is_the_file(stored):
    Path("text.txt").rename("copy")
    for source in ("copy", "./copy"):
        preview = tilt_hf.pretrain(source, dry_run=True, min_length=2, **stored["transformer"])
        assert any("./copy" in note for note in preview.notes) == (source == "./copy")


RUNS_2 = json.loads((RELEASED / "v2/runs.json").read_text())
RUNS_2 |= json.loads((RELEASED / "v2/untidy_runs.json").read_text())


@pytest.fixture
def second(tmp_path, monkeypatch):
    """Copy the files of the last release that wrote run format 1 and study format 2."""
    monkeypatch.chdir(shutil.copytree(RELEASED / "v2", tmp_path / "v2"))
    return lambda name: json.loads((RELEASED / "v2" / name / "results.json").read_text())["metrics"]


@pytest.mark.parametrize("name", RUNS_2)
def test_a_run_of_an_earlier_reading_keeps_its_scores_and_its_split(name, second):
    function = tilt_hf.transfer if "model" in RUNS_2[name] else tilt_hf.pretrain
    stored = {key: value for key, value in second(name).items() if not isinstance(value, dict)}
    assert function(output_dir=name, **RUNS_2[name]).metrics == second(name)
    if name == "pairs":  # it was scored without the ends of its sentences
        today = tilt_hf.evaluate_run("corpus", "pairs.csv", task="pairs")
        assert today["test_ends_scored"]
        return
    rescored = tilt_hf.evaluate_run(name)
    assert {key: rescored[key] for key in stored} == pytest.approx(stored, rel=1e-4)


@pytest.mark.parametrize("name", ["corpus", "packed", "markers_lm"])
def test_it_resumes_on_its_own_old_split(name, second):
    function = tilt_hf.transfer if "model" in RUNS_2[name] else tilt_hf.pretrain
    resumed = function(output_dir=f"unfinished_{name}", **RUNS_2[name])
    expected = second(name)["validation_loss"]
    assert resumed.metrics["validation_loss"] == pytest.approx(expected, rel=1e-4)
    assert tilt_hf.evaluate_run(resumed)["validation_loss"] == pytest.approx(expected, rel=1e-4)
    fresh = function(output_dir="fresh", **RUNS_2[name])
    assert fresh.metrics["validation_loss"] != pytest.approx(expected, rel=1e-4)


def test_a_table_that_is_refused_today_resumes_as_it_was_read_then(second):
    tilt_hf.transfer(output_dir="unfinished_untidy", **RUNS_2["untidy"])
    resumed, unbroken = (
        weights(run)["classifier.weight"] for run in ("unfinished_untidy", "untidy")
    )
    assert resumed.flatten().tolist() == pytest.approx(unbroken.flatten().tolist(), abs=1e-5)
    with pytest.raises(tilt_hf.TiltError, match="'Cat'"):
        tilt_hf.transfer(output_dir="fresh", **RUNS_2["untidy"])


def test_an_old_runs_training_text_is_still_known(second):
    for run, data in (("packed", "documents.jsonl"), ("shuffled", "text.txt")):
        with pytest.raises(tilt_hf.TiltError, match="trained on"):
            tilt_hf.evaluate_run(run, data, task="lm")
    with pytest.raises(
        tilt_hf.TiltError, match="pretrained on.*source.txt|source.txt.*pretrained on"
    ):
        tilt_hf.transfer("corpus", data="source.txt", dry_run=True)
    later = tilt_hf.transfer(output_dir="later", **RUNS_2["shuffled"] | {"control": None})
    for task in (None, "lm"):
        with pytest.raises(
            tilt_hf.TiltError, match="pretrained on.*source.txt|source.txt.*pretrained on"
        ):
            tilt_hf.evaluate_run(later, "source.txt", task=task)


def test_an_old_packed_runs_lines_are_found_in_running_text(second):
    rows = Path("documents.jsonl").read_text().splitlines()
    Path("same.txt").write_text("".join(f"{json.loads(row)['text']}\n" for row in rows))
    with pytest.raises(tilt_hf.TiltError, match="trained on"):
        tilt_hf.evaluate_run("packed", "same.txt", task="lm")


def test_scores_with_and_without_ends_do_not_compare(second):
    today = tilt_hf.transfer(output_dir="today", **RUNS_2["pairs"]).results
    old = RunFolder("pairs").result().results
    assert not measure_differences([old, old], "test", "accuracy")
    assert measure_differences([old, today], "test", "accuracy")


def test_a_study_keeps_its_old_rules_until_it_has_more_to_run(second):
    study = tilt_hf.Study("study.yaml", "study")
    assert study.status() == {"done": 20, "running": 0, "failed": 0, "left": 0}
    page = study.report().read_text()
    [caveat] = study._plan.caveats
    assert "shuffled" in caveat
    assert caveat in page
    assert all(f"pairs, pretrain.learning_rate={rate}" in page for rate in (1e-5, 3e-3))
    assert tilt_hf.Study("study.yaml", "study", seeds=3).status()["done"] == 0


RUNS_3 = json.loads((RELEASED / "v3/runs.json").read_text())


@pytest.fixture
def third(tmp_path, monkeypatch):
    """Copy the files of the first release that wrote run format 2 and study format 3."""
    monkeypatch.chdir(shutil.copytree(RELEASED / "v3", tmp_path / "v3"))


def run_again(name, output_dir, **changes):
    function = tilt_hf.transfer if "model" in RUNS_3[name] else tilt_hf.pretrain
    return function(output_dir=output_dir, **RUNS_3[name] | changes)


def assert_stored_scores(metrics, name):
    stored = json.loads((RELEASED / "v3" / name / "results.json").read_text())["metrics"]
    for key, value in stored.items():
        if isinstance(value, float):
            assert metrics[key] == pytest.approx(value, rel=1e-4), key
        elif not isinstance(value, dict):
            assert metrics[key] == value, key


@pytest.mark.parametrize("name", RUNS_3)
def test_a_run_of_folder_2_is_read_and_rescored(name, third):
    assert_stored_scores(run_again(name, name).metrics, name)
    assert_stored_scores(tilt_hf.evaluate_run(name), name)


@pytest.mark.parametrize("name", [name for name in RUNS_3 if name != "exported"])
def test_the_same_call_gives_the_scores_that_it_gave_in_that_release(name, third):
    assert_stored_scores(run_again(name, "fresh").metrics, name)


@pytest.mark.parametrize("name", ["corpus", "words", "packed", "classify"])
def test_an_unfinished_run_of_folder_2_resumes(name, third, capsys):
    resumed = run_again(name, f"unfinished_{name}", quiet=False)
    assert re.search(r"(?i)resum.* step 2\b", capsys.readouterr().err)
    assert_stored_scores(resumed.metrics, name)


def test_a_study_of_folder_3_names_the_same_runs_and_takes_more_seeds(third):
    study = tilt_hf.Study("study.yaml", "study")
    assert study.status() == {"done": 42, "running": 0, "failed": 0, "left": 0}
    assert study.verdicts() == {"text_helps": "inconclusive"}
    assert study.report().is_file()
    assert tilt_hf.Study("study.yaml", "study", seeds=3).status()["done"] == 42
