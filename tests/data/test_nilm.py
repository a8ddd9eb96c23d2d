"""NILM as a dataset, and the audit."""

import csv
import json
import tarfile

import pytest
from datasets import load_dataset
from tokenizers import normalizers

from tests.helpers import python
from tests.oracles.nilm import SOLVERS
from tilt_hf import TiltError, audit, load_nilm
from tilt_hf.cli.main import main
from tilt_hf.data.audit import audit_splits, audit_tokenizer
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.labelled import (
    labelled_data,
    labelled_splits,
    splits_to_audit,
)
from tilt_hf.data.nilm_files import task_named_by
from tilt_hf.data.store import Purpose
from tilt_hf.data.tokenizers import word_tokenizer
from tilt_hf.synthetic.nilm.examples import NilmExamples
from tilt_hf.synthetic.nilm.registry import NILM_TASKS


@pytest.fixture(scope="module")
def released(shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(shared_data("nilm_released/nilm_released.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return folder / "data"


def test_the_literal_call_and_the_builder_agree(tmp_path):
    code = """
import json
from datasets import load_dataset
data = load_dataset("tilt_hf/nilm", "palindrome")
long = load_dataset("tilt_hf/nilm", "vowels_hard", split="test_long", streaming=True)
names = data["test"].features["label"].names
print(json.dumps([data.num_rows, names, list(data["test"]), list(long)]))
"""
    sizes, names, test, long = python(code, env={"HF_HOME": str(tmp_path)})
    assert (sizes, names) == ({"train": 10_000, "validation": 1000, "test": 1000}, ["no", "yes"])
    assert (
        test
        == list(load_nilm("palindrome", "test"))
        == NilmExamples("palindrome").rows("test", 0, 1000)
    )
    assert long == list(load_nilm("vowels_hard", "test_long", streaming=True))


def test_sizes_and_seed_are_settings():
    data = load_nilm("length", seed=2, num_examples=30, num_held_out=10)
    assert list(data["train"]) == NilmExamples("length", 2).rows("train", 0, 30)
    assert data["test"].features["label"].int2str(0) == "1"
    with pytest.raises(TiltError, match="'test_long'"):
        load_nilm("length", "test_long")
    with pytest.raises(TiltError, match=r"\bpalindrome\b"):
        load_nilm("palindrom")


def test_it_is_published_with_its_audit(hub, capsys):
    sizes = ["--num_sentences=40", "--num_held_out=20"]
    assert main(["push", "nilm", "ada/nilm", "--configs", "mean", "parity_hard", *sizes]) == 0
    assert "| bag of symbols |" in hub.repos["dataset", "ada/nilm"].files()["README.md"].decode()
    for name in ("mean", "parity_hard"):
        local = load_nilm(name, num_examples=40, num_held_out=20)
        for split, rows in load_dataset("ada/nilm", name).items():
            assert list(rows) == list(local.pop(split))
            assert rows.features["label"].names == list(NILM_TASKS[name].classes)
        assert not local
    assert main(["push", "artlang", "ada/nilm", *sizes]) == 2
    assert "another dataset" in capsys.readouterr().err


def test_the_second_solver_disputes_only_the_known_released_labels(released):
    disputed = {}
    for path in sorted(released.glob("*/*.csv")):
        if solve := SOLVERS.get(task_named_by(path.parent)):
            rows = list(csv.DictReader(path.read_text().splitlines()))
            if count := sum(solve(row["text"]) != int(row["label"]) for row in rows):
                disputed[path.stem] = count
    assert {name: count for name, count in disputed.items() if "unique" not in name} == {
        "anagram_train": 7,
        "anagram_dev": 3,
        "anagram_test": 1,
    }
    assert disputed["unique_test"] == 635


def test_the_released_folders_are_known_as_benchmarks(released):
    others = [
        p.name for p in released.iterdir() if not labelled_data(str(p), ReadOptions()).is_benchmark
    ]
    assert others == ["digits"]  # which is none of the paper's tasks


def test_the_audit_finds_what_is_wrong_with_the_released_files(released):
    def checked(name):
        splits = splits_to_audit(str(released / name), ReadOptions(), None)
        task = NILM_TASKS[task_named_by(released / name)]
        return audit_splits({"test": splits["test"]}, task)["splits"]["test"]["wrong_labels"]

    wrong = {path.name: checked(path.name) for path in released.iterdir() if path.name != "digits"}
    assert {name: share for name, share in wrong.items() if share} == {
        "unique": 0.635,
        "anagram": 0.001,
    }
    regex = splits_to_audit(str(released / "012Star02Star"), ReadOptions(), None)
    del regex["train"]
    assert audit_splits(regex, None)["splits"]["test"]["also_in_validation"] == 1
    parity = audit(released / "ones_zeros")
    assert parity["splits"]["test"]["also_in_train"] == pytest.approx(0.38, abs=0.005)
    assert parity["shortcuts"]["length"] == pytest.approx(0.73, abs=0.005)


@pytest.mark.parametrize("name", ["regex_abcde_hard", "palindrome_hard", "tautonym_hard"])
def test_no_bag_of_symbols_solves_a_task_made_by_swapping(name):
    scores = audit(name)["shortcuts"]
    assert scores["length"] == pytest.approx(0.5, abs=0.05)
    assert scores["bag of symbols"] == pytest.approx(0.5, abs=0.05)


def test_an_audit_by_hand(tmp_path, capsys):
    rows = {
        "train": [("Is x nan ?", "short"), ("Is y y y ?", "long")] * 9 + [("Is x nan ?", "long")],
        "test": [("x nan", "short"), ("z z z", "long"), ("w z", "long"), ("y w w", "long")],
    }
    for split, pairs in rows.items():
        (tmp_path / f"{split}.csv").write_text(
            "Class;text\n" + "".join(f"{b};{a}\n" for a, b in pairs)
        )
    assert main(["audit", str(tmp_path), "--label_column=class", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["splits"]["train"]["classes"] == {"long": 10, "short": 9}
    assert (report["splits"]["test"]["also_in_train"], report["conflicting_inputs"]) == (0.25, 1)
    assert (report["shortcuts"]["majority class"], report["shortcuts"]["length"]) == (0.75, 0.75)
    assert main(["audit", str(tmp_path), "--label_column=class"]) == 0
    assert "also in train       25.00%" in capsys.readouterr().out
    with pytest.raises(TiltError, match="'label'"):
        audit(tmp_path)
    with pytest.raises(TiltError, match=r"\bmean\b"):
        audit(tmp_path, task="mean", label_column="class")


def test_what_a_tokenizer_loses():
    rows = splits_to_audit("isogram_hard", ReadOptions(), None)["train"]
    words = sorted({word for row in rows for word in row.text.split()})
    cased, uncased = word_tokenizer(words), word_tokenizer([*words, "is"])
    uncased.backend_tokenizer.normalizer = normalizers.Lowercase()
    whole, folded = (
        audit_tokenizer(rows, tokenizer, NILM_TASKS["isogram"]) for tokenizer in (cased, uncased)
    )
    assert whole == {
        "unknown_tokens": 0,
        "longest": 45,
        "truncated": 0,
        "folds_case": False,
        "accuracy_ceiling": 1,
    }
    assert folded["folds_case"]
    assert 0.6 < folded["accuracy_ceiling"] < 0.9

    blind = word_tokenizer([])
    blind.model_max_length = 25
    lost = audit_tokenizer(rows, blind, None)
    assert lost["accuracy_ceiling"] is None
    assert lost["truncated"] == sum(len(row.input.split()) > 20 for row in rows) / len(rows)
    assert lost["unknown_tokens"] > 0.95


def test_our_own_files_pass_the_audit_with_or_without_their_inputs(tmp_path):
    sizes = ["--num_sentences=20", "--num_held_out=10", "--format=jsonl"]
    assert main(["export", "palindrome_hard", "--output_dir", str(tmp_path), *sizes]) == 0
    for keeps_inputs in (True, False):
        splits = audit(tmp_path, task="palindrome")["splits"]
        assert {name: facts["wrong_labels"] for name, facts in splits.items()} == dict.fromkeys(
            ("train", "validation", "test", "test_long"), 0
        ), keeps_inputs
        for path in tmp_path.glob("*.jsonl"):
            path.write_text(path.read_text().replace('"input"', '"other"'))


def test_the_audit_of_one_file_has_the_splits_that_training_has(tmp_path):
    path = tmp_path / "mine.csv"
    path.write_text("text,label\n" + "".join(f"Is {n}+1 odd?,{n % 2}\n" for n in range(200)))
    audited = splits_to_audit(str(path), ReadOptions(), None)
    trained = labelled_splits(labelled_data(str(path), ReadOptions()), Purpose.TRAINING).examples
    assert len(audited["test"]) == 20
    for split, rows in trained.items():
        assert [row.text for row in audited[split]] == [row.text for row in rows]
