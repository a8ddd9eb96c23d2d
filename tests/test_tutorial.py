"""docs/own.md from top to bottom, and the classes that break the contract."""

import random
import re
import runpy
import shlex

import pytest
from datasets import load_dataset

from tests.helpers import ROOT
from tilt_hf import Language, NilmTask, Study, TiltError, check_contract, load_artlang
from tilt_hf.cli.main import main


def test_the_tutorial(hub, in_process, tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs/own.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    for name, content in re.findall('```\\w+ title="(.*?)"\n(.*?)```', page, re.S):
        (tmp_path / name).write_text(content)
    runpy.run_path("try_it.py")
    assert re.search(r"\nIs [\d ]+ in order\?", capsys.readouterr().out)
    for command in re.findall("```sh\n(.*?)```", page, re.S)[-1].splitlines():
        assert main(shlex.split(command.replace("YOU", "ada"))[1:]) == 0

    assert Study.open("runs/my-study").status()["done"] == 3
    pushed = load_dataset("ada/my-languages", "agreement", split="train")
    assert (
        pushed.to_list() == load_artlang("mine.py:Agreement", "train", num_sentences=1000).to_list()
    )
    assert len(load_dataset("ada/my-tasks", "sorted", split="test")) == 50
    assert not any(str(tmp_path).encode() in data for data in hub_files(hub))

    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text().replace("1, 5", "1, 4"))
    assert main(["evaluate", "runs/mine", "--trust_code"]) == 2
    assert re.search("mine.py:Agreement.*changed", capsys.readouterr().err)


def hub_files(hub):
    return [data for repository in hub.repos.values() for data in repository.files().values()]


class Sound(Language):
    words = list("abc")  # noqa: RUF012

    def sentence(self, dice):
        return dice.several(self.words, 8)


class OwnRandomness(Sound):
    def sentence(self, dice):
        return random.choices(self.words, k=8)


class ByBatch(Sound):
    def generate(self, span):
        self.size = 1 + (span.stop - span.start) % 7
        return super().generate(span)

    def sentence(self, dice):
        return dice.several(self.words, self.size)


class Constant(Sound):
    def sentence(self, dice):
        return ["a"]


class StrayWord(Sound):
    def sentence(self, dice):
        return ["z"]


class OutOfRange(Sound):
    def generate(self, span):
        sentences = super().generate(span)
        sentences.ids.values[0] = 8
        return sentences


class OneSided(Sound):
    def sentence(self, dice):
        return dice.several(self.words, 2), [1, -1]


class Mislabelled(NilmTask):
    def solve(self, symbols):
        return 0

    def make(self, label, dice):
        return dice.several("abcdefgh", 9)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (OwnRandomness, "OwnRandomness.*deterministic"),
        (ByBatch, "ByBatch.*batch"),
        (Constant, "Constant.*seed"),
        (StrayWord, "StrayWord.*'z'"),
        (OutOfRange, "OutOfRange.*ids"),
        (OneSided, "OneSided.*partner"),
        (Mislabelled, "Mislabelled.*solve"),
    ],
)
def test_a_broken_contract_is_named(kind, message):
    check_contract(Sound)
    with pytest.raises(TiltError, match=message):
        check_contract(kind)


def test_the_cache_follows_the_class_in_memory(tmp_path, monkeypatch):
    def first():
        return load_artlang(Sound, "train", num_sentences=2, cache_dir=tmp_path)[0]["text"].split()

    assert len(first()) == 8
    monkeypatch.setattr(Sound, "sentence", lambda self, dice: dice.several(self.words, 3))
    assert len(first()) == 3

    class Inner(Sound):
        pass

    with pytest.raises(TiltError, match="top level of its file"):
        load_artlang(Inner)


def test_a_class_may_import_its_neighbour(tmp_path, capsys):
    (tmp_path / "my_lexicon.py").write_text("WORDS = ['hello']")
    code = "import my_lexicon, tilt_hf\nclass A(tilt_hf.Language):\n words = my_lexicon.WORDS"
    (tmp_path / "a.py").write_text(code + "\n def sentence(self, dice): return self.words")
    assert main(["sample", f"{tmp_path}/a.py:A", "-n1"]) == 0
    assert capsys.readouterr().out == "hello\n"
