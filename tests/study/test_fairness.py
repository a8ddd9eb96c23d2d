"""These tests check that controls are fair, and that only comparable scores are compared."""

import pandas as pd
import pytest

from tests.data.layouts import known_rows, write_rows
from tests.study.tools import micro_study, scored
from tests.tasks.test_measures import pair_rows
from tests.text_tools import save_decoder
from tilt_hf import Study


def arms(corpus, folder, **changes):
    study = micro_study(corpus, sources=["zipf"], readout=None) | changes
    table = Study(study, folder).results()
    return set(zip(table.source, table.target, strict=True))


def test_a_frozen_language_models_gain_is_split_unless_the_study_turns_that_off(corpus, tmp_path):
    plain = {("zipf", "text"), ("random", "text")}
    twins = {(source, "text, free readout") for source in ("zipf", "shuffled/zipf", "random")}
    assert arms(corpus, tmp_path) == plain | twins
    assert arms(corpus, tmp_path, readout=False) == plain
    assert arms(corpus, tmp_path, shuffle=[], controls=["random", "shuffled"]) == plain
    assert ("random_norm", "text") in arms(corpus, tmp_path, encoders="lstm", controls=True)
    page = scored(micro_study(corpus), tmp_path, lambda cell: 100).report().read_text()
    assert "readout" in page  # the setting that would split the gain


def test_a_sweep_that_validation_cannot_decide_shows_every_value(corpus, tmp_path, in_process):
    pairs = write_rows(tmp_path / "p.csv", [{"good": "<1 1>", "bad": "1> <1"}])
    targets = {
        "pairs": {"data": str(pairs), "sweep": {"pretrain.learning_rate": [1e-5, 3e-3]}},
        "text": {"data": str(corpus), "sweep": {"vocab_size": [15, 25], "dropout": [0, 0.5]}},
    }
    claims = {
        "c": {"all": {"better": "zipf_nesting_dependency", "than": "random", "target": "text"}}
    }
    study = Study(micro_study(corpus, targets=targets, claims=claims), tmp_path / "s")
    study.run(quiet=True)
    chosen = study.results().query("is_chosen and not is_control")
    assert list(chosen.target) == ["pairs", "pairs", "text", "text"]
    assert set(chosen.vocabulary_size.dropna()) == {17, 27}
    page = study.report().with_name("report.md").read_text().replace("\\", "")
    for name in (
        "pairs, pretrain.learning_rate=1e-05",
        "text, vocab_size=15",
        "text, vocab_size=25",
    ):
        assert f"### {name}\n" in page


@pytest.fixture
def published(tmp_path):
    models = {
        f"m{n}": {"architecture": str(save_decoder("gpt2", tmp_path / f"m{n}", n))}
        for n in (64, 128)
    }
    return {"seeds": 3, "sources": ["published"], "encoders": models, "controls": False}


def test_a_published_model_is_scored_once_with_an_interval_over_the_examples(
    published, tmp_path, in_process
):
    pairs = write_rows(tmp_path / "p.csv", pair_rows())
    study = Study(published | {"targets": {"pairs": {"data": str(pairs)}}}, tmp_path / "s")
    assert study.run(quiet=True)["done"] == 2
    row = study.results().iloc[0]
    page = study.report().read_text()
    figures = (100 * row[f"test_accuracy{end}"] for end in ("", "_low", "_high"))
    assert "{:.1f} ({:.1f} to {:.1f})".format(*figures) in page
    assert "± 0.0" not in page


def test_unlike_scores_are_in_separate_tables_and_decide_no_claim(published, tmp_path, in_process):
    data = str(write_rows(tmp_path / "d.jsonl", known_rows(0)["test"]))
    sides = [{"source": "published", "encoder": name} for name in published["encoders"]]
    study = published | {
        "claims": {"c": {"all": dict(zip(("better", "than"), sides, strict=True))}}
    }
    for context, tables in ((None, 2), (32, 1)):
        target = {"task": "lm_score", "data": data, "pack_length": context}
        finished = Study(study | {"targets": {"text": target}}, tmp_path / str(context))
        finished.run(quiet=True)
        page = finished.report().with_name("report.md").read_text()
        assert page.count("| seeds |") == tables
        comparisons = pd.read_csv(tmp_path / str(context) / "report/comparisons.csv")
        assert ("context" in str(comparisons["obstacle"][0])) == (context is None)
        assert f"{context or 128} tokens" in page
