"""The studies in results/ open, and the manual and the cards quote them as they are."""

import re
import runpy
import shlex

import pytest

from tests.helpers import ROOT
from tilt_hf import Study
from tilt_hf.cli.main import build_parser

FOLDERS = sorted(path.parent for path in ROOT.glob("results/*/study.json"))
WITH_PERPLEXITIES = [folder for folder in FOLDERS if not folder.name.startswith("nilm")]
CARDS = sorted(ROOT.glob("model_cards/*-*.md"))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_no_run_failed(folder):
    status = Study.open(folder).status()
    assert status["done"]
    assert not status["failed"]


@pytest.mark.parametrize("folder", WITH_PERPLEXITIES, ids=lambda folder: folder.name)
def test_the_manual_has_each_perplexity(folder):
    page = (ROOT / "docs/results.md").read_text("utf-8")
    table = Study.open(folder).results().query("is_chosen")
    column = "test_perplexity" if "test_perplexity" in table else "validation_perplexity"
    means = table.groupby(["source", "encoder", "target"])[column].mean().dropna()
    assert len(means)
    assert not [arm for arm, mean in means.items() if f"{mean:.1f}" not in page]


def test_the_tables_and_the_cards_are_current():
    texts = runpy.run_path(str(ROOT / "results/render.py"))["texts"]()
    assert set(CARDS) < texts.keys()
    assert not [path.name for path, text in texts.items() if path.read_text("utf-8") != text]


def test_each_card_rebuilds_the_encoder_that_it_is_named_after():
    assert CARDS
    for card in CARDS:
        [command] = re.findall("^tilt-hf (pretrain .*)", card.read_text("utf-8"), re.M)
        given = vars(build_parser()[0].parse_args(shlex.split(command)))
        body = given.get("encoder") or "transformer", given.get("objective") or "clm"
        assert card.stem.startswith("-".join([given["source"], *body, ""]))


@pytest.mark.parametrize("name", ["language_search", "frugal"])
def test_a_study_would_run_again_as_it_ran(name, shared_data):
    """For `frugal`, this holds the preset to the recipe that was measured."""
    shared_data("ptb")
    folder = ROOT / "results" / name
    assert Study(folder / "study.yaml", folder).status() == Study.open(folder).status()
