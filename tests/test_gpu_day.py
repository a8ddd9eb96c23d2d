import json
import sys

import pytest

from tests.helpers import run


@pytest.mark.slow
def test_every_stage_runs_shrunk_on_the_cpu_and_resumes(shared_data, tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_day", "--rehearse", "--seeds=1"]
    command += [f"--data={shared_data('ptb').parent}", f"--output_dir={tmp_path / 'out'}"]
    command += [f"--work_dir={tmp_path / 'work'}"]
    cut = run(*command, "--minutes=0.02", "--stages=1", status=3)
    assert "with checks, attention, paper, warm_start, claims, benchmarks left" in cut.stdout

    run(*command)
    checks = json.loads((tmp_path / "out/checks.json").read_text())
    for case in ("OurEncoders", "OtherArchitectures"):  # "OK" alone means that none was skipped
        assert checks[f"tests.gpu.test_runs.{case}"]["output"][-1] == "OK"
    report = (tmp_path / "out/paper/report.md").read_text()
    for arm in ("flat", "shuffled", "random", "scratch", "lstm"):
        assert arm in report
    assert "copying" in (tmp_path / "out/warm_start/report.md").read_text()
    assert sum(path.stat().st_size for path in (tmp_path / "out").rglob("*")) < 400_000
    assert "checks:" not in run(*command, "checks").stdout
