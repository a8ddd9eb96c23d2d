"""A control, a target and an encoder, each added by one registration in `tests/extensions.py`."""

import json

import pytest
from safetensors.torch import load_file

from tests.helpers import ROOT, forked, results, weights
from tests.study.tools import micro_study

RUN = """
import json, sys
import pytest
import tests.extensions
from tests.study.tools import run_in_process
from tilt_hf import Study
from tilt_hf.cli.main import main

run_in_process(pytest.MonkeyPatch())
study = Study(json.loads(sys.argv[1]), sys.argv[2])
assert study.run(quiet=True)["done"] == len(study.runs()), study._folder.records(study.runs())
study.report()
study.results().to_json(f"{sys.argv[2]}/table.json", orient="records")
main(["list"])
print(study.verdicts())
"""


@pytest.fixture(scope="module")
def extended(corpus, tmp_path_factory):
    """In a process of its own, so that no other test sees the registrations."""
    folder = tmp_path_factory.mktemp("extended")
    claim = {"better": "zipf", "than": "halved/zipf", "target": "surprise"}
    study = micro_study(
        corpus,
        seeds=2,
        sources=["zipf"],
        encoders=["mlp"],
        targets={"text": str(corpus), "surprise": {"data": str(corpus)}},
        controls=["halved", "random", "random_norm"],
        readout=None,
        claims={"whole_is_better": {"all": claim}},
    )
    printed = forked(RUN, json.dumps(study), folder, cwd=ROOT).stdout
    rows = json.loads((folder / "table.json").read_text())
    runs = {(row["source"], row["target"]): folder / row["run"] for row in rows if not row["seed"]}
    return runs, (folder / "report/report.md").read_text("utf-8"), printed


def test_each_gets_the_arms_that_fit_it(extended):
    runs, _, _ = extended
    trained = {("zipf", "text"), ("halved/zipf", "text"), ("random", "text")}
    assert runs.keys() == trained | {("zipf", "surprise"), ("halved/zipf", "surprise")}


@pytest.mark.parametrize("target", ["text", "surprise"])
def test_the_control_has_its_own_weights(target, extended):
    runs, report, printed = extended
    whole, halved = (weights(runs[source, target]) for source in ("zipf", "halved/zipf"))
    name = "tilt.encoder.layer.weight"
    assert halved[name].equal(whole[name] / 2)
    assert "zipf, halved" in report
    assert "minus halved" in report
    assert "half of each pretrained weight" in printed
    assert "the control halved" in (runs["halved/zipf", target] / "README.md").read_text("utf-8")


def test_the_target_scores_the_checkpoint_with_no_training(extended):
    runs, report, printed = extended
    run = runs["zipf", "surprise"]
    source, scored = load_file(run.parent / "pretrain/model.safetensors"), weights(run)
    assert all(scored[name].equal(tensor) for name, tensor in source.items())
    assert results(run)["compute"]["steps"] == 0
    both = [results(path)["metrics"]["test_bits"] for path in run.parents[1].glob("*/*-surprise-*")
            if path.is_dir() and not results(path)["settings"]["control"]]  # fmt: skip
    assert f"| zipf | 2 | {sum(both) / 2:.2f} ±" in report
    assert "bits a word" in report
    assert "whole_is_better" in printed
    assert "with no training" in (run / "README.md").read_text("utf-8")


def test_the_encoder_is_the_body_of_every_run(extended):
    runs, report, _ = extended
    body = {"encoder": "mlp", "hidden_size": 16, "num_hidden_layers": 2, "bidirectional": False}
    assert all(results(run)["body"] == body for run in runs.values())
    assert "# MLP transferred from zipf" in (runs["zipf", "text"] / "README.md").read_text("utf-8")
    assert "mlp, 2 × 16" in report
