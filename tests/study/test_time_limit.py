"""A study that stops for time: the order of its runs, its report, and carrying on."""

import json
import math
import re
import threading
import time
from itertools import chain

import pytest

from tests.helpers import assert_same_weights, newest_step
from tests.study.tools import micro_study, run_in_process, scored
from tilt_hf import Study, TiltError
from tilt_hf.cli.main import main
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.executors.local import Deadline
from tilt_hf.study.plan import Arm
from tilt_hf.study.report.content import status_paragraphs
from tilt_hf.study.seeds import runs_by_seed

CLAIM = {"c": {"all": {"better": "zipf", "than": "random"}}}


def stopped(described, folder, is_done):
    """Return a study that ran out of time. Its later seeds score so badly that they would show."""

    def score(cell):
        gap = 0 if cell.arm.is_control else 20 + cell.seed % 2
        return 100 + cell.seed - gap + 1000 * (cell.seed > 2) if is_done(cell) else None

    scored(described, folder, score)
    study = Study(described, folder)
    study.run(minutes=0, quiet=True)
    return Study.open(folder)


def means(study):
    scores = Scores(study._folder, study._plan)
    arms = (Arm(source, "transformer", "text") for source in ("zipf", "random"))
    return [scores.sample(arm, "perplexity").mean for arm in arms]


def warnings(study):
    return [text.text for text in status_paragraphs(Scores(study._folder, study._plan))][1:]


@pytest.fixture
def described(corpus):
    return micro_study(corpus, sources=["zipf"], seeds=6, claims=CLAIM)


def test_each_seed_comes_whole_and_each_encoder_before_all_its_transfers(corpus, tmp_path):
    described = micro_study(corpus, sources=["zipf", "dyck"], seeds=[7, 3], readout=True)
    study = Study(described, tmp_path)
    seeds = runs_by_seed(study._plan)
    assert sorted(chain(*seeds)) == sorted(study.runs())
    for seed, runs in zip((7, 3), seeds, strict=True):
        assert all(f"-seed{seed}/" in run for run in runs)
        assert [study._plan.needs[run] for run in runs[:8]] == [
            *(None, *[runs[0]] * 3),
            *(None, *[runs[4]] * 3),
        ]


def test_only_the_leading_whole_seeds_are_scored_and_judged(described, tmp_path):
    """Seed 3 has only its control, and seed 4 is whole but comes after it."""
    study = stopped(
        described,
        tmp_path,
        lambda cell: cell.seed in (0, 1, 2, 4) or (cell.seed == 3 and cell.arm.is_control),
    )
    assert means(study) == pytest.approx([101 - 61 / 3, 101])
    assert study.verdicts() == {"c": "supported"}
    assert set(study.results()["seed"]) == {0, 1, 2}
    assert study.status() == {"done": 13, "running": 0, "failed": 0, "left": 5}
    [warning] = warnings(study)
    assert re.search(r"3\D+6", warning)
    assert warning in (study.report().parent / "report.md").read_text()


def test_a_study_that_goes_on_uses_all_seeds_and_discloses_the_earlier_look(described, tmp_path):
    stopped(described, tmp_path, lambda cell: cell.seed < 3)
    study = stopped(described, tmp_path, lambda cell: True)
    assert set(study.results()["seed"]) == set(range(6))
    [warning] = warnings(study)
    assert "3 seeds" in warning


def test_with_no_whole_seed_the_arms_are_not_scored_on_different_seeds(described, tmp_path):
    study = stopped(described, tmp_path, lambda cell: cell.arm.is_control or cell.seed == 4)
    assert means(study) == [None, 100]
    assert study.verdicts() == {"c": "not run"}
    assert study.report().is_file()


def test_a_stop_between_seed_groups_adds_no_verdict(described, tmp_path):
    described |= {"seeds": None, "seed_groups": [5, 10]}
    study = stopped(described, tmp_path, lambda cell: cell.seed < 3 or cell.arm.is_control)
    assert means(study) == pytest.approx([101 - 61 / 3, 101])
    assert study.verdicts() == {"c": "not run"}


def test_a_limit_leaves_time_to_save_and_to_report(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 1000)
    assert Deadline.after(10) == (1555, 1570)
    assert Deadline.after(1) == (1051, 1054)
    assert not Deadline.after(None).has_passed


@pytest.mark.parametrize("minutes", [-1, math.nan, "ten"])
def test_a_bad_limit_is_refused_before_anything_is_written(described, tmp_path, minutes):
    with pytest.raises(TiltError, match="minutes"):
        Study(described, tmp_path).run(minutes=minutes)
    with pytest.raises(TiltError, match="minutes"):
        Study(described, tmp_path).run("slurm", minutes=5)
    assert not list(tmp_path.iterdir())


def test_the_command_reports_when_no_time_is_left(described, tmp_path):
    (tmp_path / "study.yaml").write_text(json.dumps(described))
    assert main(["run", f"{tmp_path}/study.yaml", f"--output_dir={tmp_path}", "--minutes=0"]) == 0
    assert (tmp_path / "report/index.html").is_file()
    assert Study.open(tmp_path).status()["left"] == 18


@pytest.mark.slow
def test_a_real_worker_saves_at_the_deadline_and_the_run_resumes_exactly(
    corpus, tmp_path, monkeypatch
):
    described = micro_study(corpus, controls=False, max_steps=400)
    described["pretrain"] |= {"batch_size": 8, "save_steps": 1000}
    described["transfer"] |= {"save_steps": 1000}
    study = Study(described, tmp_path / "stopped")
    encoder = next(iter(study.runs()))
    log = tmp_path / f"stopped/runs/{encoder}.log"
    threads = threading.active_count()
    with monkeypatch.context() as patch:
        patch.setattr("tilt_hf.study.executors.local._PAUSE", 0.01)
        is_training = property(lambda _: log.is_file() and "400 steps" in log.read_text())
        patch.setattr(Deadline, "has_passed", is_training)
        assert study.run(workers=1, minutes=60) == {"done": 0, "running": 0, "failed": 0, "left": 2}
    assert threading.active_count() <= threads
    assert 0 < newest_step(log.with_suffix("")) < 400

    run_in_process(monkeypatch)
    unbroken = Study(described, tmp_path / "unbroken")
    assert study.run() == unbroken.run()
    for run in study.runs():
        assert_same_weights(tmp_path / "stopped/runs" / run, tmp_path / "unbroken/runs" / run)
