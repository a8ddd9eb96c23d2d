"""A run warns when its score is meaningless, and names every file that it reads or skips."""

import json
import pickle
import random
import shutil

import pytest
import torch

from tests.helpers import MICRO, MICRO_PRETRAIN, MICRO_SHAPE, cli, flags
from tests.stock_models import save_stock_model
from tests.study.tools import micro_study, scored
from tilt_hf import (
    Language,
    Study,
    TiltError,
    evaluate_run,
    load_nilm,
    pretrain,
    transfer,
    transplant,
)
from tilt_hf.data.tokenizers import symbols_of
from tilt_hf.tasks.metrics import Accuracy

CLASSIFY = MICRO | MICRO_SHAPE | {"task": "classify", "learning_rate": 1e-2}


def saved(path, rows):
    path.write_text("\n".join(json.dumps({"text": t, "label": y}) for t, y in rows), "utf-8")
    return path


def test_mostly_unknown_words_are_refused(tmp_path, corpus):
    generator = random.Random(0)
    lines = ("".join(generator.choices("猫が魚を食べる犬は走った", k=12)) for _ in range(200))
    (tmp_path / "ja.txt").write_text("\n".join(lines), "utf-8")
    with pytest.raises(TiltError, match="--tokenization mecab"):
        transfer("random", tmp_path / "ja", data=tmp_path / "ja.txt", **MICRO, **MICRO_SHAPE)
    with pytest.raises(TiltError, match="vocab_size"):
        transfer("random", tmp_path / "few", data=corpus, vocab_size=3, **MICRO, **MICRO_SHAPE)


def test_the_baselines_of_an_accuracy():
    scores = Accuracy(keep_in_memory=True).compute(
        predictions=[0] * 99 + [2], references=[0] * 98 + [2] * 2
    )
    assert (scores["accuracy"], scores["majority_accuracy"], scores["balanced_accuracy"]) == (
        0.99,
        0.98,
        0.75,
    )


def test_one_large_class_is_said_everywhere(tmp_path, in_process):
    data = saved(tmp_path / "data.jsonl", [(f"item {n}", n % 20 == 0) for n in range(400)])
    process = cli(
        "transfer",
        "--model=scratch",
        f"--data={data}",
        f"--output_dir={tmp_path / 'run'}",
        *flags(CLASSIFY),
    )
    study = Study(
        micro_study(".", targets={"t": {"task": "classify", "data": data}}), tmp_path / "study"
    )
    study.run(quiet=True)
    files = (tmp_path / "run/README.md", tmp_path / "run/results.json", study.report())
    for text in (process.stderr, *(path.read_text() for path in files)):
        assert "that always giving the commonest class scores" in text
    assert "test_majority_accuracy" in process.stdout


@pytest.mark.parametrize(
    "words", [("good", "bad", "story"), ("अच्छी", "बुरी", "कहानी"), ("好", "坏", "故事")]
)
def test_any_script_is_classified_as_english_is(words, tmp_path):
    space = "" if words[0] == "好" else " "
    rows = [
        (space.join([words[2]] * (1 + n // 2 % 9) + [words[n % 2]] + [words[2]] * (n // 18)), n % 2)
        for n in range(162)
    ]
    run = transfer(
        "scratch",
        tmp_path / "run",
        data=saved(tmp_path / "d.jsonl", rows),
        **CLASSIFY | {"max_steps": 120},
    )
    assert run.metrics["test_accuracy"] == 1
    assert "unknown" not in str(run.results["notes"])


def test_symbols():
    assert symbols_of("यह अच्छी, a猫が-12 b_c") == ["यह", "अच्छी", ",", "a", "猫", "が", "-12", "b_c"]


def test_classes_shards_and_other_files_are_named(tmp_path):
    (tmp_path / "data").mkdir()
    for name in ("train_1", "train_2", "valid", "test"):
        rows = [(f"w {name} {n}", ["pos", 1.0, "pos", 1][n % 4]) for n in range(20)]
        saved(tmp_path / f"data/{name}.jsonl", [(f"w w w w {text}", y) for text, y in rows])
    (tmp_path / "data/extra.jsonl").touch()
    notes = str(transfer("scratch", data=tmp_path / "data", dry_run=True, **CLASSIFY))
    for part in ("'1' (40), 'pos' (40)", "train_1.jsonl, train_2.jsonl", "out: extra.jsonl."):
        assert part in notes


def test_a_corpus_names_its_files_and_guesses_from_the_cache_too(tmp_path, corpus):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/a.txt").write_bytes(
        (corpus / "train.txt").read_bytes() + "un café très noir\n".encode("cp1252")
    )
    (tmp_path / "text/linked").symlink_to(corpus)
    for name in ("built", "cached"):
        notes = str(pretrain(tmp_path / "text", tmp_path / name, **MICRO_PRETRAIN).results["notes"])
        assert "train is the start of a.txt" in notes
        assert "Left out: linked." in notes
        assert "a.txt is not UTF-8" in notes


@pytest.mark.parametrize("name", ["ROOT", "pred"])
def test_only_the_root_gets_the_roots_relation(name, tmp_path, treebank):
    for path in shutil.copytree(treebank, tmp_path / "trees").iterdir():
        path.write_text(path.read_text("utf-8").replace("\troot\t", f"\t{name}\t"), "utf-8")
    settings = MICRO | MICRO_SHAPE | {"task": "parse", "max_steps": 1, "data": tmp_path / "trees"}
    run = transfer("random", tmp_path / "run", **settings)
    lines = (run.output_dir / "test_predictions.conllu").read_text("utf-8").splitlines()
    arcs = [line.split("\t")[6:8] for line in lines if "\t" in line]
    assert {(head == "0", relation == name) for head, relation in arcs} == {
        (True, True),
        (False, False),
    }


class Mine(Language):
    words = ("a", "b")

    def sentence(self, dice):
        return ["a", "b"]


def test_values_that_their_neighbours_take(tmp_path, corpus):
    run = pretrain("zipf", tmp_path / "run", lengths=12, keep_steps=3, **MICRO_PRETRAIN)
    assert run.results["source"]["lengths"] == "12-12"
    assert evaluate_run(run) == run.metrics
    assert transplant(run, save_stock_model("gpt2", tmp_path / "gpt2")).config.vocab_size == 87
    assert (
        len(
            Study(
                micro_study(corpus, sources={"own": Mine}), tmp_path / "s", trust_code=True
            ).runs()
        )
        == 3
    )
    with pytest.raises(TiltError, match="is a trained model"):
        Study(micro_study(corpus, sources={"old": run}), tmp_path / "s")
    stream = load_nilm("parity", "train", streaming=True)
    assert next(iter(pickle.loads(pickle.dumps(stream)))) == next(iter(stream))


def test_the_report_of_a_tuned_target_without_controls(tmp_path, corpus):
    study = micro_study(corpus, controls=False, seeds=2, transfer={"freeze_encoder": False})
    assert (
        "real tokens" in scored(study, tmp_path, lambda cell: 20 + cell.seed).report().read_text()
    )


def test_several_rates_for_an_lstm_whose_weights_share_a_buffer(tmp_path, corpus, monkeypatch):
    """cuDNN stores all the weights of an LSTM in one buffer."""
    from tilt_hf.training.transfer.run_trainer import _BestValidation

    best_model = _BestValidation.model

    def flattened(self):
        model = best_model(self)
        parameters = list(model.tilt.encoder.parameters())
        torch.nn.utils.vector_to_parameters(
            torch.nn.utils.parameters_to_vector(parameters), parameters
        )
        return model

    monkeypatch.setattr(_BestValidation, "model", flattened)
    settings = MICRO | MICRO_SHAPE | {"learning_rates": [1e-3, 1e-2], "save_steps": 5}
    run = transfer("random", tmp_path, encoder="lstm", data=corpus, **settings)
    assert evaluate_run(run)["test_loss"] == pytest.approx(run.metrics["test_loss"])
