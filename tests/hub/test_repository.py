"""A published checkpoint has the code that it needs, and the fields by which the Hub finds it."""

import copy
import re
import shutil

import pytest
from huggingface_hub import ModelCard

from tests.helpers import MICRO, ROOT
from tests.hub.test_models import card_of, published
from tests.models.heads import Case, heads
from tilt_hf import TiltError, push_to_hub, transfer
from tilt_hf.cli.main import main
from tilt_hf.hub.model_card import render_model_card

FIELDS = ("language", "datasets", "base_model", "license")
# The modules that only some models need, and the encoders and heads that do.
NEEDED_BY = {
    "transformer": {"transformer"},
    "lstm": {"lstm", "parser"},
    "elmo": {"elmo"},
    "elmo_layers": {"elmo"},
    "encoder": {"transformer", "lstm"},
    "causal_lm": {"causal"},
    "language_models": {"causal", "masked"},
    "characters": {"parser"},
    "spanning_tree": {"parser"},
    "probe": {"probe"},
}


def fields_of(card):
    return {name: v for name, v in ModelCard(card).data.to_dict().items() if name in FIELDS}


@heads()
def test_a_checkpoint_has_the_code_of_its_model_alone(name, tmp_path):
    Case(name).model().save_pretrained(tmp_path)
    saved = {path.stem: path.read_text() for path in tmp_path.glob("*.py")}
    expected = {module for module, parts in NEEDED_BY.items() if parts & {*name.split("-")}}
    assert saved.keys() & NEEDED_BY.keys() == expected
    assert set(re.findall(r"from \.(\w+) import", "".join(saved.values()))) <= saved.keys()


def test_saving_with_a_push_sends_the_code(hub, tmp_path):
    Case("lstm-causal").model().save_pretrained(tmp_path, push_to_hub=True, repo_id="ada/model")
    assert {path.name for path in tmp_path.iterdir()} <= published(hub).keys()


def test_a_push_of_a_stored_run_replaces_code_that_it_does_not_need(hub):
    hub.put("model", "ada/model", {"elmo.py": b"earlier", "mine.py": b"kept"})
    push_to_hub(ROOT / "tests/released/v1/lm", "ada/model")
    files = published(hub)
    assert ("elmo.py" in files, files["mine.py"]) == (False, b"kept")
    assert files["causal_lm.py"] == (ROOT / "tilt_hf/models/causal_lm.py").read_bytes()


@pytest.mark.parametrize("is_edited", [False, True])
def test_given_fields_reach_the_card(is_edited, hub, pretrained, tmp_path):
    folder = shutil.copytree(pretrained().output_dir, tmp_path / "run")
    assert fields_of((folder / "README.md").read_text()) == {}
    if is_edited:
        (folder / "README.md").write_text((folder / "README.md").read_text() + "\nMine.\n")
    given = "--language no de --datasets ada/artlang --base_model ada/base --license cc-by-4.0"
    assert main(["push", str(folder), "ada/model", *given.split()]) == 0
    assert fields_of(card_of(hub)) == {
        "language": ["no", "de"],
        "datasets": ["ada/artlang"],
        "base_model": "ada/base",
        "license": "cc-by-4.0",
    }
    assert ("Mine." in card_of(hub)) == is_edited


@pytest.mark.parametrize(
    "field", [{"language": "English"}, {"license": "MIT License"}, {"datasets": ["./mine"]}]
)
def test_a_malformed_field_is_refused_before_the_push(field, hub, pretrained):
    with pytest.raises(TiltError, match=next(iter(field))):
        push_to_hub(pretrained(), "ada/model", **field)
    assert not hub.repos


def test_known_fields_follow_from_the_run(hub, pretrained, corpus, tmp_path):
    push_to_hub(pretrained(), "ada/model")
    run = transfer("ada/model", tmp_path / "run", data=corpus, **MICRO)
    assert fields_of((run.output_dir / "README.md").read_text()) == {"base_model": "ada/model"}

    results = copy.deepcopy(run.results)
    results["pretraining"]["source"] = {"kind": "corpus", "name": "wikipedia_es"}
    assert fields_of(render_model_card(results["pretraining"])) == {
        "language": ["es"],
        "datasets": ["wikimedia/wikipedia"],
    }
    results["data"]["name"], results["model"]["name"] = "snli", "./local"
    assert fields_of(render_model_card(results)) == {
        "language": ["en"],
        "datasets": ["wikimedia/wikipedia", "stanfordnlp/snli"],
    }
    results["settings"]["control"], results["model"]["name"] = "random", "ada/model"
    results["data"]["name"] = "bob/text"
    assert fields_of(render_model_card(results)) == {"datasets": ["bob/text"]}
