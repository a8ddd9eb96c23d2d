"""The lessons, the published sources and curricula, each against a plain recogniser or oracle."""

import math
import pickle
import re
from itertools import product

import numpy as np
import pytest

from tests.helpers import MICRO_PRETRAIN, cli, results
from tests.study.tools import micro_study
from tilt_hf import (
    Curriculum,
    Language,
    Stage,
    Study,
    TiltError,
    check_contract,
    describe,
    evaluate_run,
    load_artlang,
    pretrain,
)
from tilt_hf.data.files.treebank import read_trees
from tilt_hf.seeding import integers_below
from tilt_hf.synthetic.dynamics import rnn_weights
from tilt_hf.synthetic.language import Span
from tilt_hf.synthetic.procedural import PROCEDURES
from tilt_hf.synthetic.registry import LANGUAGES, PUBLISHED_NAMES, get_language


def rows(name, count=60, **settings):
    return get_language(name, **{"vocab_size": 30} | settings).rows("train", 0, count)


@pytest.mark.parametrize(
    "name", [name for name in LANGUAGES if name not in (*PUBLISHED_NAMES, "cellular_automata")]
)
def test_the_contract(name):
    check_contract(name, vocab_size=30)


def test_previous_word():
    for row in rows("previous_word"):
        assert row["labels"] == [-100, -100, *row["input_ids"][:-2]]


def test_repeats():
    periods = set()
    for row in rows("repeats", 300, lengths=40):
        period, ids = row["labels"].count(-100) - 1, row["input_ids"]
        assert ids == (ids[:period] * 40)[:40]
        assert row["labels"][period + 1 :] == ids[period + 1 :]
        periods.add(period)
    assert periods == set(range(3, 20))


def test_each_target_of_phrases_can_be_copied():
    targets = []
    for row in rows("phrases", vocab_size=10**6, lengths=200):
        ids = row["input_ids"]
        for place, label in enumerate(row["labels"]):
            first = ids.index(ids[place - 1]) if place else 0
            assert label == -100 or (first < place - 1 and label == ids[first + 1] == ids[place])
            targets.append(label != -100)
    assert np.mean(targets) == pytest.approx(0.6 * 2.5 / 3.5, abs=0.04)


def test_recurring_is_built_one_piece_at_a_time():
    span, length = Span(0, "train", 0, 40), 70
    purposes = ("words", "kind", "size", "distance")
    draws = np.stack([span.draws(purpose, length) / 2**32 for purpose in purposes], 2)
    for row, pieces in zip(rows("recurring", 40, lengths=length), draws, strict=True):
        words = []
        for _, kind, size, distance in pieces:
            if len(words) >= length:
                break
            if words and kind < 0.33:
                back = 1 + int(distance * len(words))
                for _ in range(2 + int(3 * size) if kind < 0.04 else 1):
                    words.append(words[-back])
            else:
                words.append(str(int(30 * pieces[len(words), 0])))
        assert row["text"].split() == words[:length]
        assert row["labels"] == row["input_ids"]


@pytest.mark.parametrize(("order", "in_wikipedia"), [(1, 0.379), (2, 0.088), (3, 0.031)])
def test_recurring_repeats_itself_as_often_as_real_text(order, in_wikipedia):
    """The shares are those of English Wikipedia, in rows of 256 under a BPE of 16,384."""
    shares = []
    for row in rows("recurring", 200, vocab_size=32_000, lengths=256):
        ids = row["input_ids"]
        grams = [tuple(ids[start : start + order]) for start in range(257 - order)]
        shares.append(1 - len(set(grams)) / len(grams))
    assert np.mean(shares) == pytest.approx(in_wikipedia, abs=0.012)


def solved(name, given):
    if name == "stack":
        stack = []
        for step in given:
            assert step not in stack
            stack = stack[:-1] if step == "pop" else [*stack, step]
        return stack[::-1]
    if name == "delete":
        words = given[:-2]
        words.remove(given[-1])
        return words
    words = [word for word in given if word != "#"]
    firsts = [word for place, word in enumerate(words) if word not in words[:place]]
    return {"identity": words, "reverse": words[::-1], "sort": sorted(words, key=int)}.get(
        name, firsts
    )


@pytest.mark.parametrize("name", PROCEDURES)
def test_a_procedures_targets_are_its_output(name):
    for row in rows(f"procedural_{name}", lengths="6-40"):
        words, start = row["text"].split(), row["labels"].count(-100)
        assert words[start - 1] == "#"
        assert words[start:] == solved(name, words[: start - 1])
        assert row["labels"][start:] == row["input_ids"][start:]


def test_each_frame_of_an_automaton_follows_from_the_one_before():
    language = get_language("cellular_automata", lengths=114)
    assert language.rows("train", 0, 3)[2] == language.rows("train", 2, 3)[0]
    for index, row in enumerate(language.rows("train", 0, 3)):
        (conv, hidden, out), _ = language.row(Span(0, "train", index, index + 1), 3)
        frames = np.reshape(row["text"].split(), (3, 38))
        assert [label == -100 for label in row["labels"]] == [w in "[]" for w in frames.ravel()]
        assert len(set(frames[:2, 1:-1].ravel())) > 36

        def state(frame, y, x):
            return int(frame[1 + y % 12 // 2 * 6 + x % 12 // 2][y % 2 * 2 + x % 2])

        for step, y, x in product(range(2), range(12), range(12)):
            around = enumerate(product((-1, 0, 1), repeat=2))
            channels = sum(conv[k, state(frames[step], y + dy, x + dx)] for k, (dy, dx) in around)
            assert state(frames[step + 1], y, x) == np.argmax(
                np.maximum(channels @ hidden, 0) @ out
            )


def test_an_rnns_rows_are_as_surprising_as_it_expects():
    chosen = integers_below(Span(0, "train", 0, 100).draws("rnn", 1)[:, 0], 1000)
    surprise, entropy = [], []
    for number, row in zip(chosen, rows("random_rnns", 100, vocab_size=8, lengths=60), strict=True):
        recurrent, inputs, outputs = rnn_weights(0, 8, int(number))
        assert np.abs(np.linalg.eigvals(recurrent)).max() == pytest.approx(0.9, abs=1e-3)
        state = np.zeros(64)
        for word in map(int, row["text"].split()):
            p = np.exp(outputs @ state) / np.exp(outputs @ state).sum()
            surprise.append(-math.log(p[word]))
            entropy.append(-(p * np.log(p)).sum())
            state = recurrent @ state + inputs[word]
    assert np.mean(surprise) == pytest.approx(np.mean(entropy), abs=0.02)
    assert np.mean(entropy) < math.log(8) - 0.08


class Growing(Curriculum):
    stages = (Stage("dyck", 2, 8), Stage("repeats", 20, (8, 16), lesson_share=0.5))


def test_a_curriculum_is_a_dataset_of_its_stages_in_order():
    check_contract(Growing, vocab_size=10)
    data = load_artlang(Growing, "train", num_sentences=200, vocab_size=10)
    lengths = list(map(len, data["input_ids"]))
    assert (lengths[0], lengths[-1], lengths) == (8, 16, sorted(lengths))
    assert ["<" in text for text in data["text"]] == [True] * 20 + [False] * 180
    assert [-100 in data[row]["labels"] for row in (0, 20, 199)] == [False, True, False]
    stream = load_artlang("copying", "train", streaming=True, vocab_size=10)
    assert next(iter(pickle.loads(pickle.dumps(stream)))) == next(iter(stream))


OWN = """
from tilt_hf import Language

class Chain(Language):
    words = ["a", "b"]
    options = {"size": 3, "bias": 0.5}

    def tree(self, dice):
        size, bias = self.options["size"], self.options["bias"]
        words = ["a" if dice.chance(bias) else "b" for _ in range(size)]
        return words, range(len(words))
"""


def test_a_language_declares_its_own_settings(tmp_path, corpus, in_process):
    (tmp_path / "mine.py").write_text(OWN)
    source = f"{tmp_path}/mine.py:Chain"
    assert cli("sample", source, "-n", 1, "--size", 4, "--bias=1").stdout == "a a a a\n"
    assert re.search(r"sise.*\bsize\b", cli("sample", source, "--sise", 4, status=2).stderr)
    with pytest.raises(TiltError, match="size.*'many'"):
        get_language(source, size="many")
    run = pretrain(source, tmp_path / "run", size=5, **MICRO_PRETRAIN)
    assert run.metrics["validation_tokens"] == 51 * 6
    assert "--language_options size=5" in " ".join(run.results["command"])

    sources = {"own": {"source": source, "bias": 0.9}, "zipf": None}
    described = micro_study(
        corpus, sources=sources, controls=False, sweep={"pretrain.size": [2, 4]}
    )
    study = Study(described, tmp_path / "study", trust_code=True)
    assert study.run(quiet=True)["done"] == 6
    chosen = [
        results(tmp_path / "study" / r)["pretraining"]["source"].get("options")
        for r in study.results()["run"]
    ]
    assert chosen == [{"size": 2, "bias": 0.9}, {"size": 4, "bias": 0.9}, None, None]


def test_a_language_gives_trees(tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    source, sizes = f"{tmp_path}/mine.py:Chain", ["--num_sentences=9", "--num_held_out=3"]
    cli("export", source, "--format=conllu", "--output_dir", tmp_path / "trees", *sizes)
    trees = list(read_trees(tmp_path / "trees/train.conllu"))
    assert [" ".join(tree.forms) for tree in trees] == [row["text"] for row in rows(source, 9)]
    assert (trees[0].heads, trees[0].relations) == ([0, 1, 2], ["root", "dep", "dep"])
    assert (
        "no dependency trees"
        in cli("export", "dyck", "--format=conllu", "--output_dir", tmp_path, status=2).stderr
    )


def test_a_language_from_a_notebook(tmp_path):
    def cell(rare):
        scope = {"__name__": "a_notebook", "Language": Language, "RARE": rare}
        exec(
            "class L(Language):\n words = ['a', 'b']\n def sentence(self, dice): return ['a', "
            "'ab'[dice.chance(RARE)]]",
            scope,
        )
        return scope["L"]

    assert describe(cell(1e-9)) is not None
    run = pretrain(cell(1e-9), tmp_path / "run", **MICRO_PRETRAIN)
    assert evaluate_run(run, trust_code=True) == run.metrics
    assert pretrain(cell(1e-9), tmp_path / "run", **MICRO_PRETRAIN) == run
    with pytest.raises(TiltError, match="sha256"):
        pretrain(cell(2e-9), tmp_path / "run", **MICRO_PRETRAIN)
