"""Studies with no targets, and a language as data."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import MICRO_PRETRAIN, MICRO_SHAPE
from tests.study.tools import written
from tilt_hf import Study, TiltError, evaluate_run, pretrain
from tilt_hf.cli.main import main
from tilt_hf.synthetic.minimal_pairs import minimal_pairs
from tilt_hf.synthetic.registry import get_language

DYCK = {"vocab_size": 8, "lengths": "2-8", "max_depth": 2}
SMALL = MICRO_SHAPE | {"max_steps": 6, "eval_steps": 3, "batch_size": 8, "validation_sentences": 20}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    settings = MICRO_PRETRAIN | DYCK | {"held_out_words": 4, "seed": 3}
    return pretrain("dyck", tmp_path_factory.mktemp("dyck"), **settings)


def plain_scorer(run):
    model, tokenizer = (
        a.from_pretrained(run.output_dir) for a in (AutoModelForCausalLM, AutoTokenizer)
    )

    def loss(words):
        ids = torch.tensor([[*tokenizer(" ".join(words)).input_ids, tokenizer.eos_token_id]])
        return model(ids, labels=ids).loss.item() * (len(words) + 1)

    return loss


def test_unset_settings_are_the_runs(run):
    scores = evaluate_run(run, "dyck", task="lm", num_examples=51)
    assert scores["validation_loss"] == pytest.approx(run.metrics["validation_loss"], rel=1e-5)
    assert scores["validation_optimal_loss"] == pytest.approx(run.metrics["optimal_loss"])
    assert scores["test_excess_loss"] == pytest.approx(
        scores["test_loss"] - scores["test_optimal_loss"]
    )
    assert scores["test_loss"] != scores["validation_loss"]


def test_longer_deeper_and_with_held_out_words(run, capsys):
    changes = {"lengths": "20", "max_depth": 6, "vocab_size": 12}
    flags = [f"--{name}={value}" for name, value in changes.items()]
    assert (
        main(
            [
                "evaluate",
                str(run.output_dir),
                "--task=lm",
                "--data=dyck",
                "--num_examples=9",
                *flags,
            ]
        )
        == 0
    )
    scores = json.loads(capsys.readouterr().out)
    rows = [
        row["text"].split()
        for row in get_language("dyck", seed=3, **changes).rows("validation", 9, 18)
    ]
    assert any("<5" in row for row in rows)
    expected = sum(map(plain_scorer(run), rows)) / sum(len(row) + 1 for row in rows)
    assert scores["test_loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(TiltError, match="held_out_words"):
        evaluate_run(run, "dyck", task="lm", vocab_size=14)
    with pytest.raises(TiltError, match="no embedding"):
        evaluate_run(run, "word_order", task="lm", num_examples=5)


def test_a_languages_own_pairs(run):
    scores = evaluate_run(run, "dyck", task="pairs", max_depth=4, num_examples=60)
    pairs = minimal_pairs(get_language("dyck", seed=3, **DYCK | {"max_depth": 4}), "test", 60)
    loss = plain_scorer(run)
    hits = [loss(pair.good) < loss(pair.bad) for pair in pairs if pair.depth == 2]
    assert scores["test_accuracy_by_depth"]["2"] == pytest.approx(sum(hits) / len(hits))
    assert (scores["trained_depth"], scores["test_word_count_accuracy"]) == (
        {"min": 1, "max": 2},
        0.5,
    )
    with pytest.raises(TiltError, match="zipf.*accepts"):
        evaluate_run(run, "zipf", task="pairs")


USER_CODE = """
from tilt_hf import Language

class Own(Language):
    words = ["a", "b", "c"]
    def sentence(self, dice): return ["a", "b"] * dice.between(1, 3)
    def accepts(self, words): return "c" not in words
    def mistakes(self, words, partner, dice): return {"c": ["c", *words[1:]]}

def turn(words, dice): return words[::-1]
"""


def test_a_users_code_runs_only_if_it_is_named_and_its_mistakes_must_be_fair(tmp_path):
    name = f"{written(tmp_path, USER_CODE, 'own.py')}:Own"
    run = pretrain(name, tmp_path / "run", **MICRO_PRETRAIN)
    with pytest.raises(TiltError, match="--data .*own.py:Own"):
        evaluate_run(run, "source", task="lm")
    with pytest.raises(TiltError, match="word count alone"):
        evaluate_run(run, name, task="pairs", num_examples=40)


def test_a_study_of_a_users_language_and_function(tmp_path, in_process):
    written(tmp_path, USER_CODE, "own.py")
    text = f"seeds: 1\npretrain: {SMALL}\n"
    text += "sources: {turned: {source: 'own.py:Own', perturb: 'own.py:turn'}}"
    with pytest.raises(TiltError, match="trust_code"):
        Study(written(tmp_path, text), tmp_path / "out")
    study = Study(tmp_path / "study.yaml", tmp_path / "out", trust_code=True)
    assert study.run(quiet=True)["done"] == 2
    assert str(tmp_path) not in (tmp_path / "out/results.jsonl").read_text()
    written(tmp_path, USER_CODE.replace("words[::-1]", "sorted(words)"), "own.py")
    assert Study(tmp_path / "study.yaml", tmp_path / "out", trust_code=True).status()["left"] == 2


def test_a_study_with_no_targets(tmp_path, in_process):
    described = {"sources": {"word_order": {"switches": "00000?"}}, "pretrain": SMALL, "seeds": 2}
    described |= {"paired": True, "sweep": {"pretrain.learning_rate": [1e-9, 1e-2]}}
    described |= {
        "claims": {"same": {"all": {"equivalent": "000000", "to": "000001", "margin": "20%"}}}
    }
    study = Study(described | {"targets": {"source": {"num_examples": 20}}}, tmp_path)
    assert len(Study(described, tmp_path).runs()) == len(study.runs()) == 16
    assert study.run(quiet=True)["done"] == 16
    assert study.verdicts() == {"same": "supported"}
    table, curves = study.results(), study.curves()
    assert set(table[table["is_chosen"]]["variant"]) == {"pretrain.learning_rate=0.01"}
    assert set(table[table["source"] == "000001"]["source_switches"]) == {"000001"}
    assert set(table["pretraining_steps"]) == {6}
    assert set(table.groupby("seed")["test_optimal_loss_bound"].nunique()) == {1}
    losses = curves[curves["metric"] == "validation_loss"]
    assert (len(losses), set(losses["step"])) == (16, {3, 6})
    last = losses[losses["step"] == 6]["value"]
    assert sorted(last) == pytest.approx(sorted(table["validation_loss"]), rel=1e-5)
    study.report()
    assert (tmp_path / "report/figures/source-curves.png").is_file()


def test_only_losses_of_one_family_compare_and_transfer_is_drawn_against_them(
    corpus, tmp_path, in_process
):
    kinds = {"plain": None, "shuffled_words": "shuffle", "marked": "reverse_control"}
    described = {
        "sources": {
            name: {"source": str(corpus), "min_length": 1, "perturb": kind}
            for name, kind in kinds.items()
        },
        "targets": {"source": {}, "probe": {"max_steps": 2}},
        "claims": {
            name: {"all": {"better": "plain", "than": name, "target": "source"}}
            for name in list(kinds)[1:]
        },
    }
    study = Study(
        described | {"pretrain": SMALL, "seeds": 2, "controls": False, "preset": "tiny"}, tmp_path
    )
    assert not study.run(quiet=True)["failed"]
    study.report()
    rows = (tmp_path / "report/comparisons.csv").read_text().splitlines()[1:]
    assert ["test data" in row for row in rows] == [False, True]
    assert (tmp_path / "report/figures/probe-by-learning.png").is_file()


def test_different_languages_compare_above_their_optima(tmp_path, in_process):
    described = {
        "sources": ["dyck", "copy"],
        "pretrain": SMALL | {"vocab_size": 8, "lengths": "2-8"},
        "seeds": 2,
    }
    described["targets"] = {
        "source": {"num_examples": 20},
        "longer": {"task": "pairs", "lengths": "2-12", "num_examples": 60},
    }
    claim = {"equivalent": "dyck", "to": "copy", "margin": 5, "target": "source"}
    described["claims"] = {m: {"all": claim | {"metric": m}} for m in ("loss", "excess_loss")}
    study = Study(described, tmp_path)
    assert not study.run(quiet=True)["failed"]
    assert [verdict == "supported" for verdict in study.verdicts().values()] == [False, True]
    assert "by loss above the optimum" in study.report().read_text()
    assert (tmp_path / "report/figures/longer-by-length.png").is_file()
