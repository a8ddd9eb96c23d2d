"""The studies in results/ open, and the manual quotes them as they are."""

import pytest

from tests.helpers import ROOT
from tilt_hf import Study

FOLDERS = sorted(path.parent for path in ROOT.glob("results/*/study.json"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_manual_has_each_mean(folder):
    study, page = Study.open(folder), (ROOT / "docs/results.md").read_text("utf-8")
    assert study.status()["done"] == sum(study.status().values())
    table = study.results().query("is_chosen")
    column = "test_perplexity" if "test_perplexity" in table else "validation_perplexity"
    for mean in table.groupby(["source", "target"])[column].mean():
        assert f"{mean:.1f}" in page


def test_the_search_would_run_again_as_it_ran(shared_data):
    shared_data("ptb")
    folder = ROOT / "results/language_search"
    assert Study(folder / "study.yaml", folder).status() == Study.open(folder).status()
