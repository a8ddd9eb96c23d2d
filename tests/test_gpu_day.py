import json
import shutil
import sys

import pytest

from tests.helpers import run
from tests.text_tools import texts, write_documents


@pytest.mark.slow
def test_the_checks_and_studies_run_shrunk_on_the_cpu_and_resume(corpus, tmp_path):
    """`claims` runs the arms of `paper` too, and test_benchmarks.py runs the benchmarks."""
    data = tmp_path / "data"
    shutil.copytree(corpus, data / "ptb")
    (data / "wikipedia_en_large").mkdir()
    write_documents(data / "wikipedia_en_large/articles.jsonl", texts(300))
    command = [sys.executable, "-m", "benchmarks.gpu_day", "--rehearse", "--seeds=1"]
    command += [f"--data={data}", f"--output_dir={tmp_path / 'out'}"]
    command += [f"--work_dir={tmp_path / 'work'}"]
    cut = run(*command, "--minutes=0.02", "--stages=1", status=3)
    assert "with checks, attention, paper, warm_start, claims, benchmarks left" in cut.stdout

    run(*command, "checks", "warm_start", "claims")
    checks = json.loads((tmp_path / "out/checks.json").read_text())
    # "OK" alone means that none was skipped.
    for case in ("OurEncoders", "OtherArchitectures", "WarmStartAndScores"):
        assert checks[f"tests.gpu.test_runs.{case}"]["output"][-1] == "OK"
    report = (tmp_path / "out/paper/report.md").read_text()
    for arm in ("nesting", "flat", "shuffled", "random", "scratch", "lstm"):
        assert arm in report
    assert "copying" in (tmp_path / "out/warm_start/report.md").read_text()
    assert sum(path.stat().st_size for path in (tmp_path / "out").rglob("*")) < 400_000
    assert "checks:" not in run(*command, "checks").stdout
