"""Studies of a few real steps, on the local executor."""

import json
import shutil

import pytest
import yaml

import tilt_hf
from tests.helpers import results
from tests.study.tools import micro_study
from tilt_hf import Study, TiltError
from tilt_hf.cli.main import main


@pytest.fixture(scope="module")
def finished(corpus, tmp_path_factory):
    """Run a study that sweeps two learning rates, one of which diverges, from two checkpoints."""
    sweep = {"learning_rate": [0.01, 1e30]}
    study = micro_study(corpus, sweep=sweep, checkpoints=[2], controls=["shuffled", "random"])
    folder = tmp_path_factory.mktemp("finished") / "a study é"
    assert Study(study, folder).run(workers=1) == {"done": 5, "running": 0, "failed": 4, "left": 0}
    return study, folder


def test_a_studys_run_is_the_plain_run(finished, corpus, tmp_path):
    study, folder = finished
    plain = {"preset": "tiny", "max_steps": 4, "quiet": True}
    encoder = tilt_hf.pretrain(output_dir=tmp_path / "a", **plain, **study["pretrain"])
    plain |= {"data": corpus, "batch_size": 8, "learning_rate": 0.01}
    alone = tilt_hf.transfer(encoder.output_dir, tmp_path / "b", **plain)
    table = Study.open(folder).results().query("is_chosen and not is_control")
    early, last = table.itertuples()
    assert last.test_perplexity == alone.metrics["test_perplexity"] != early.test_perplexity
    steps = [results(folder / row.run)["pretraining"]["compute"]["steps"] for row in (early, last)]
    assert steps == [2, 4]


def test_status_shows_each_failure_and_its_cause(finished, capsys):
    assert main(["status", str(finished[1])]) == 0
    out = capsys.readouterr().out
    assert out.startswith("5 done, 0 running, 4 failed, 0 left")
    assert out.count("stopped being finite") == 4


def test_another_seed_runs_only_what_is_new(finished, in_process, tmp_path, capsys):
    study = finished[0]
    folder = shutil.copytree(finished[1], tmp_path / "moved")
    before = {path: path.stat().st_mtime_ns for path in folder.glob("runs/*/*/*")}
    more = Study(study | {"sweep": {"learning_rate": 0.01}}, folder, seeds=2)
    assert more.run(workers=1)["done"] == 10
    assert "5 of 10 runs to do" in capsys.readouterr().err
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_two_small_files_are_enough_to_report_and_to_resume(finished, tmp_path, capsys):
    study, folder = finished
    for name in ("study.json", "results.jsonl"):
        assert str(folder.parents[1]) not in (folder / name).read_text()
        shutil.copy(folder / name, tmp_path)
    assert Study.open(tmp_path).results().equals(Study.open(folder).results())
    Study(study, tmp_path).run()
    assert "0 of 9 runs to do" in capsys.readouterr().err
    assert "every run was set to 4 steps" in Study.open(tmp_path).report().read_text()
    assert (tmp_path / "report/figures/text-by-step.png").exists()


def test_a_dry_run_lists_and_estimates_and_writes_nothing(corpus, tmp_path, capsys):
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(micro_study(corpus, seeds=2)))
    assert main(["run", str(tmp_path / "s.yaml"), f"--output_dir={tmp_path}/out", "--dry_run"]) == 0
    out = capsys.readouterr().out
    assert "random to text, transformer, seed 1" in out
    assert "6 runs are left. They take about" in out
    assert not (tmp_path / "out").exists()


def test_a_folder_that_is_not_a_studys_is_left_alone(corpus, tmp_path):
    (tmp_path / "results.jsonl").write_text("mine")
    with pytest.raises(TiltError, match="results.jsonl.*output_dir"):
        Study(micro_study(corpus), tmp_path).run()
    assert (tmp_path / "results.jsonl").read_text() == "mine"


@pytest.mark.parametrize("name", ["study.json", "results.jsonl"])
def test_a_newer_or_damaged_folder_is_refused_by_name(name, finished, tmp_path):
    for filename in ("study.json", "results.jsonl"):
        shutil.copy(finished[1] / filename, tmp_path)
    text = (tmp_path / name).read_text()
    newer = json.dumps({"format_version": 9, "run": "a/b"})
    for content, message in ((newer, "version 9"), (text[:-20], "damaged")):
        (tmp_path / name).write_text(content)
        with pytest.raises(TiltError, match=f"{name}.* {message}"):
            Study.open(tmp_path).status()


def test_a_file_that_changes_after_planning_fails_its_runs(corpus, in_process, tmp_path):
    text = shutil.copy(corpus / "train.txt", tmp_path / "source.txt")
    study = Study(micro_study(corpus, sources={"mine": text}, controls=False), tmp_path / "out")
    text.write_text(text.read_text() * 2)
    assert study.run(workers=1)["failed"] == 2
    assert "source.txt" in next(tmp_path.glob("out/runs/*/*.failed")).read_text()


def test_an_encoder_that_fails_when_it_is_made_again_is_shown(finished, tmp_path, capsys):
    shutil.copy(finished[1] / "results.jsonl", tmp_path)
    shutil.copy(finished[1] / "study.json", tmp_path)
    study = Study(finished[0] | {"sweep": {"learning_rate": 0.02}}, tmp_path)
    study._folder.save_plan(study._plan)
    study._folder.fail(next(iter(study.runs())), "The disk broke.")
    assert main(["status", str(tmp_path)]) == 0
    assert capsys.readouterr().out.count("The disk broke.") == study.status()["failed"] == 3
