"""Tests a user's own control and tasks, which the file `tests/extensions.py` registers."""

import json
import shutil

import pytest
from datasets import Dataset

from tests.helpers import MICRO, ROOT, cli, flags, forked, results, weights
from tests.study.tools import micro_study

RUN = """
import json, sys
import pytest
from tests.study.tools import run_in_process
from tilt_hf import Study
from tilt_hf.cli.main import main

run_in_process(pytest.MonkeyPatch())
study = Study(json.loads(sys.argv[1]), sys.argv[2], trust_code=True)
assert study.run(quiet=True)["done"] == len(study.runs()), study._folder.records(study.runs())
study.results().to_json(f"{sys.argv[2]}/table.json", orient="records")
main(["list"])
"""


@pytest.fixture(scope="module")
def table(corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "rows.jsonl"
    Dataset.from_dict({"text": (corpus / "train.txt").read_text().splitlines()}).to_json(path)
    return path


@pytest.fixture(scope="module")
def extended(corpus, table, tmp_path_factory):
    """Run a study in one process, and report it in another that has none of the user's code."""
    folder = tmp_path_factory.mktemp("extended")
    claim = {"better": "zipf", "than": "halved/zipf", "target": "is_long", "metric": "hits"}
    study = micro_study(
        corpus,
        include=str(ROOT / "tests/extensions.py"),
        seeds=2,
        sources=["zipf"],
        targets={"text": str(corpus), "is_long": {"data": str(table)}},
        controls=["halved", "random"],
        claims={"whole_is_better": {"all": claim}},
    )
    printed = forked(RUN, json.dumps(study), folder, cwd=ROOT).stdout
    cli("report", folder)
    rows = json.loads((folder / "table.json").read_text())
    runs = {(row["source"], row["target"]): folder / row["run"] for row in rows if not row["seed"]}
    return runs, (folder / "report/report.md").read_text("utf-8"), printed


@pytest.mark.parametrize("target", ["text", "is_long"])
def test_the_control_has_its_own_weights(target, extended):
    runs, report, printed = extended
    whole, halved = (weights(runs[source, target]) for source in ("zipf", "halved/zipf"))
    name = "tilt.encoder.layers.0.attention.query_key_value.weight"
    assert halved[name].equal(whole[name] / 2)
    assert "halved" in report
    assert "half of each pretrained weight" in printed
    assert "half of each pretrained" in (runs["halved/zipf", target] / "README.md").read_text(
        "utf-8"
    )


def test_the_tasks_metric_is_reported_and_judged(extended):
    runs, report, _ = extended
    run = runs["zipf", "is_long"]
    records = map(json.loads, (run / "test_predictions.jsonl").read_text().splitlines())
    hits = [record["prediction"] == record["label"] for record in records]
    assert results(run)["metrics"]["test_hits"] == pytest.approx(sum(hits) / len(hits))
    assert "right answers" in report
    assert "whole_is_better" in report.replace("\\", "")


def test_a_task_with_its_own_head_trains_and_rescores_on_the_command_line(
    pretrained, table, tmp_path
):
    file = shutil.copy(ROOT / "tests/extensions.py", tmp_path / "mine.py")
    settings = MICRO | {"model": pretrained().output_dir, "task": "tagging", "data": table}
    settings |= {"output_dir": tmp_path / "run", "max_steps": 40, "learning_rate": 0.02}
    command = ["transfer", *flags(settings), "--include", file]
    cli(*command)
    stored = results(tmp_path / "run")
    assert stored["metrics"]["test_accuracy"] > 0.9
    assert stored["command"][-2:] == ["--include", "./mine.py"]

    assert "trust_code" in cli("evaluate", tmp_path / "run", status=2).stderr
    rescored = json.loads(cli("evaluate", tmp_path / "run", "--trust_code").stdout)
    assert rescored["test_accuracy"] == stored["metrics"]["test_accuracy"]

    file.write_text(file.read_text().replace('startswith("<")', 'endswith(">")'))
    assert "code.task" in cli(*command, status=2).stderr
