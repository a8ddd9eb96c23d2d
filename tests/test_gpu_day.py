"""What `python -m benchmarks.gpu` refuses, what it counts as a pass, and what its archive keeps."""

import gzip
import json
import math
import shutil
import sys
import time
import zipfile

import pytest

from benchmarks.gpu import __main__, requirements
from benchmarks.gpu.archive import Archive
from benchmarks.gpu.checks import run_checks
from benchmarks.gpu.pretokenize import pretokenize
from benchmarks.gpu.runner import Runner
from benchmarks.gpu.study import find_inputs
from tests.helpers import python, run
from tilt_hf import corpus_lengths

CASE = "import os, time, unittest\nclass Case(unittest.TestCase):\n"
GOOD = CASE + "    def test_good(self): pass\n"


@pytest.fixture
def runner(tmp_path):
    (tmp_path / "results").mkdir()
    return Runner(Archive(tmp_path / "gpu.zip", tmp_path / "results", tmp_path / "study"), math.inf)


@pytest.fixture
def checks(runner, tmp_path, monkeypatch):
    """A function that runs a package of checks, given the code of each of its modules."""

    def go(workers=1, runner=runner, **modules):
        (tmp_path / "made_up").mkdir(exist_ok=True)
        for name, code in modules.items():
            (tmp_path / f"made_up/test_{name}.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
        return run_checks(runner, workers, "made_up")

    return go


@pytest.mark.parametrize(
    "code",
    [
        "import no_such_module",
        "def (",
        "import unittest\nraise unittest.SkipTest('no')",
        "",
        CASE + "    def test_it(self): assert 1 == 2\n",
        CASE + "    def test_it(self):\n        with self.subTest(): assert 1 == 2\n",
        CASE + "    def test_it(self): os._exit(0)\n",
        CASE + "    def test_it(self): self.skipTest('needs a GPU')\n",
    ],
)
def test_a_check_that_is_lost_or_wrong_fails_and_the_others_still_run(code, checks):
    passed, [counts, failure] = checks(bad=code, good=GOOD)
    assert not passed
    assert counts.startswith("1 passed, 1 failed")
    assert "test_bad" in failure


def test_no_checks_at_all_is_no_pass(checks):
    assert not checks().passed


def test_checks_run_side_by_side_and_each_runs_once(checks, tmp_path):
    meeting = f"""
    def meet(self, mine, other):
        open({str(tmp_path)!r} + mine, "x")
        for _ in range(3000):
            if os.path.exists({str(tmp_path)!r} + other):
                return
            time.sleep(0.01)
        assert False
    def test_one(self): self.meet("/a", "/b")
    def test_two(self): self.meet("/b", "/a")
    def test_wide(self): self.skipTest("needs two GPUs")
"""
    passed, [counts, skip] = checks(2, meeting=CASE + meeting)
    assert (passed, counts) == (True, "2 passed, 0 failed, 1 skipped")
    assert "two GPUs" in skip


def test_checks_that_the_time_limit_cuts_off_fail_and_keep_their_log(checks, runner, monkeypatch):
    log = runner.path("checks/made_up.test_a.Case.test_endless.log")
    left = property(lambda _: 0 if log.is_file() and "begun" in log.read_text() else 1)
    monkeypatch.setattr(Runner, "seconds_left", left)
    endless = CASE + "    def test_endless(self): print('begun'); time.sleep(600)\n"
    passed, lines = checks(a=endless, b=GOOD)
    assert (passed, lines[0]) == (False, "0 passed, 2 failed, 0 skipped")
    runner.archive.write()
    assert b"begun" in zipfile.ZipFile(runner.archive.path).read(f"checks/{log.name}")


def test_every_missing_package_is_named_before_a_large_library_is_imported(tmp_path):
    code = """
import contextlib, io, json, sys
from benchmarks.gpu import __main__, requirements
declared = requirements.declared()
requirements.declared = lambda: ["absent-one>=1", *declared, "absent-two"]
with contextlib.redirect_stderr(io.StringIO()) as said:
    try:
        __main__.main()
    except SystemExit as exit:
        print(json.dumps([exit.code, said.getvalue(), list(sys.modules)]))
"""
    status, said, modules = python(code, f"--output_dir={tmp_path}/out", cold=True)
    assert status == 2
    assert "'absent-one>=1' absent-two" in said
    assert not {"torch", "numpy", "tilt_hf"} & set(modules)


def test_another_version_is_only_a_warning():
    findings = requirements.inspect(["pytest<1", "packaging"])
    assert not findings.missing
    [warning] = findings.warnings
    assert "pytest<1" in warning


def test_the_study_takes_the_texts_that_are_there(tmp_path):
    with pytest.raises(FileNotFoundError, match="ptb"):
        find_inputs(tmp_path, [])
    for folder in ("ptb", "wikipedia_en", "wikipedia_es"):
        (tmp_path / folder).mkdir()
    (tmp_path / "wikipedia_en.txt.gz").touch()
    inputs = find_inputs(tmp_path, ["lstm"])
    assert (inputs.left_out, inputs.extras) == (["japanese"], ["text"])
    assert inputs.data["wikipedia_en"].name == "wikipedia_en.txt.gz"
    assert {"lstm", "english", "spanish", "uniform"} <= set(inputs.only)
    assert find_inputs(tmp_path, ["zipf"]).only == ["zipf"]
    with pytest.raises(FileNotFoundError, match="wikipedia_ja"):
        find_inputs(tmp_path, ["japanese"])


@pytest.mark.parametrize("name", ["wikipedia_en", "wikipedia_ja"])
def test_a_pretokenized_corpus_gives_the_same_sentences(name, shared_data, tmp_path):
    with gzip.open(shared_data(name) / "articles.jsonl.gz") as articles:
        (tmp_path / "raw.jsonl").write_bytes(b"".join(next(articles) for _ in range(3)))
    stats = pretokenize(str(tmp_path / "raw.jsonl"), tmp_path / "text.txt.gz")
    assert stats.tokenization != "given"
    assert corpus_lengths(tmp_path / "text.txt.gz") == corpus_lengths(tmp_path / "raw.jsonl")
    again = pretokenize(str(tmp_path / "text.txt.gz"), tmp_path / "again.txt.gz")
    assert again.tokenization == "given"
    assert (tmp_path / "again.txt.gz").read_bytes() == (tmp_path / "text.txt.gz").read_bytes()


def test_a_command_that_runs_out_of_time_fails_and_leaves_its_archive(runner, capsys):
    late = Runner(runner.archive, time.monotonic())
    assert not __main__._run_part(late, "checks", lambda: pytest.fail("It was started."))
    assert b"checks FAILED" in zipfile.ZipFile(runner.archive.path).read("summary.txt")


@pytest.mark.slow
def test_the_rehearsal_passes_and_its_study_resumes_from_the_archive_alone(corpus, tmp_path):
    shutil.copytree(corpus, tmp_path / "data/ptb")
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--workers=1", "--seeds=1"]
    command += [f"--data={tmp_path / 'data'}", f"--output_dir={tmp_path / 'out'}"]
    command += [f"--work_dir={tmp_path / 'work'}", "--only", "transformer", "zipf"]
    run(*command)
    [path] = (tmp_path / "out").iterdir()
    with zipfile.ZipFile(path) as archive:
        first = {name: archive.read(name) for name in archive.namelist()}
    collected = json.loads(first["checks/collected.json"])["checks"]
    states = [json.loads(first[f"checks/{name}.json"])["state"] for name in collected]
    assert (states.count("passed"), states.count("skipped")) == (17, 8)
    for encoder in ("transformer", "lstm"):
        assert json.loads(first[f"step/{encoder}.json"])["steps_of_a_run"] == 100_000
        assert b"aten::" in first[f"step/{encoder}_profile.txt"]
    assert len(first["study/results.jsonl"].splitlines()) == 7
    assert b"zipf" in first["study/report/report.md"]

    shutil.rmtree(tmp_path / "work")
    run(*command[:3], "study", *command[3:], "uniform")
    with zipfile.ZipFile(path) as archive:
        assert b"4 of 11 runs to do" in archive.read("study.log")
        assert set(first) - {"study/report"} <= set(archive.namelist())
        assert archive.read("summary.txt").count(b" passed in ") == 4
