"""Switches, perturbations, recognisers and minimal pairs."""

import itertools
import json
import math

import numpy as np
import pytest

from tilt_hf import Language, PretrainConfig, TiltError, load_artlang
from tilt_hf.cli.main import main
from tilt_hf.data.files.treebank import read_trees
from tilt_hf.data.load import open_source
from tilt_hf.data.pretraining.hops import apply_hop
from tilt_hf.synthetic.language import Span
from tilt_hf.synthetic.minimal_pairs import (
    SHORTCUTS,
    LanguagePair,
    minimal_pairs,
    shortcut_accuracy,
)
from tilt_hf.synthetic.registry import get_language
from tilt_hf.tokens import SPECIAL_TOKENS


def sentences(name, count=60, **settings):
    return [row["text"].split() for row in get_language(name, **settings).rows("train", 0, count)]


def grammar(tmp_path, text, name="g.pcfg"):
    (tmp_path / name).write_text(text)
    return str(tmp_path / name)


def source_rows(count=40, **settings):
    source = open_source(PretrainConfig.preview(**settings))
    words = [*SPECIAL_TOKENS, *source.words]
    return [[words[word] for word in row] for row in source.training(0, count).tolist()]


@pytest.mark.parametrize(
    ("switches", "expected"), [("00", "a b c"), ("10", "b c a"), ("01", "a c b"), ("11", "c b a")]
)
def test_a_switch_reverses_its_rules_in_both_notations(switches, expected, tmp_path):
    arrows = grammar(tmp_path, "S -> 'a' X @1\nX -> 'b' 'c' [1] @2")
    tabs = grammar(tmp_path, "1\tROOT\ta X\t1\n1\tX\tb c\t2\n", "g.gr")
    assert [sentences(path, 1, switches=switches) for path in (arrows, tabs)] == [
        [expected.split()]
    ] * 2


@pytest.mark.parametrize("switches", ["01", "0000000", "00000a"])
def test_switches_must_fit_the_grammar(switches):
    with pytest.raises(TiltError, match=rf"\b6\b.*{switches}"):
        get_language("word_order", switches=switches)
    with pytest.raises(TiltError, match="switches.*dyck"):
        get_language("dyck", switches=switches)


def test_the_64_orders_differ_and_are_parallel():
    orders = ["".join(digits) for digits in itertools.product("01", repeat=6)]
    corpora = [sentences("word_order", 30, switches=switches) for switches in orders]
    assert len({str(corpus) for corpus in corpora}) == 64
    assert len({str(list(map(sorted, corpus))) for corpus in corpora}) == 1
    assert corpora[0] == sentences("word_order", 30)


def test_white_and_cotterells_grammar(shared_data):
    path = str(shared_data("grammars") / "base-grammar.gr")
    plain, turned = (sentences(path, 30, switches=switches) for switches in ("000000", "111111"))
    assert plain != turned
    assert list(map(sorted, plain)) == list(map(sorted, turned))
    language = get_language(path, switches="111111")
    assert all(map(language.accepts, turned))
    assert not all(map(language.accepts, plain))


def test_a_grammars_bound_is_exact_with_one_parse_and_low_with_two(tmp_path):
    for rules, exact in (
        ("S -> 'a' [1] | 'b' [3]", True),
        ("S -> 'a' [1] | 'b' [2] | 'b' [1]", False),
    ):
        language = get_language(grammar(tmp_path, rules))
        true = [math.log(0.25 if row == ["a"] else 0.75) for row in sentences(str(language.path))]
        bound = language.log_probability_lower_bound(Span(0, "train", 0, 60))
        assert (bound <= np.array(true) + 1e-12).all()
        assert np.allclose(bound, true) == exact


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *(
            (name, {"vocab_size": 4})
            for name in (
                "dyck",
                "shuffle_dyck",
                "cross_serial",
                "zipf_queue_dependency",
                "uniform_flat_dependency",
            )
        ),
        *((name, {"vocab_size": 3}) for name in ("copy", "reverse")),
        ("markov", {"vocab_size": 3, "successors": 2}),
    ],
)
def test_a_recogniser_accepts_just_what_its_language_makes(name, settings):
    language = get_language(name, lengths=4, **settings)
    length = 5 if name in ("copy", "reverse") else 4
    generated = {
        tuple(row) for row in sentences(name, 3000, lengths=4, **settings) if len(row) == length
    }
    accepted = set(filter(language.accepts, itertools.product(language.words, repeat=length)))
    if name == "markov":  # a rare first word may not have come up
        accepted = {row for row in accepted if row[0] in {sentence[0] for sentence in generated}}
    assert accepted == generated


def test_so_does_a_grammars_with_left_recursion_and_empty_rules(tmp_path):
    path = grammar(tmp_path, "S -> S 'a' E | E E 'b' | 'b' S 'b'\nE -> | 'c'")
    generated = {tuple(row) for row in sentences(path, 4000, max_length=4) if len(row) == 4}
    assert set(filter(get_language(path).accepts, itertools.product("abc", repeat=4))) == generated


@pytest.mark.parametrize("name", ["dyck", "cross_serial", "copy", "markov", "word_order"])
def test_no_length_or_word_count_gives_a_pair_away(name):
    language = get_language(name, vocab_size=40)
    fitted, pairs = (minimal_pairs(language, split, 150) for split in ("train", "test"))
    assert all(language.accepts(p.good) and not language.accepts(p.bad) for p in pairs)
    assert len({pair.paradigm for pair in pairs}) > 1
    for shortcut in ("length", "word_count"):
        assert shortcut_accuracy(SHORTCUTS[shortcut], fitted, pairs) == pytest.approx(0.5, abs=0.04)


def test_a_shortcut_is_found_where_there_is_one():
    pairs = [LanguagePair("x", ["a", "b"], ["a", "c", "c"], 0)] * 3
    assert [shortcut_accuracy(features, pairs, pairs) for features in SHORTCUTS.values()] == [
        1,
        1,
        1,
    ]


class Counting(Language):
    words = list("abcdefghijkl")  # noqa: RUF012

    def sentence(self, dice):
        return self.words[: dice.between(1, 10)]

    longest = 10


def test_each_perturbation_is_as_kallini_defines_it():
    plain = sentences(Counting)
    perturbed = {
        kind: sentences(Counting, perturb=kind)
        for kind in (
            "even_odd",
            "fixed_shuffle",
            "local_shuffle",
            "shuffle",
            "reverse",
            "partial_reverse",
            "reverse_control",
        )
    }
    assert perturbed["even_odd"] == [row[::2] + row[1::2] for row in plain]
    by_length = {
        kind: {tuple(row) for row in perturbed[kind] if len(row) == 7} for kind in perturbed
    }
    assert [len(by_length[kind]) > 1 for kind in ("fixed_shuffle", "local_shuffle", "shuffle")] == [
        False,
        False,
        True,
    ]
    [local], [fixed] = by_length["local_shuffle"], by_length["fixed_shuffle"]
    assert sorted(fixed) == list("abcdefg") != list(fixed)
    assert sorted(local[:3]) == list("abc") != list(local[:3])
    assert [ord(b) - ord(a) for a, b in zip(local[:3], local[3:6], strict=True)] == [3] * 3
    marker_cases = set()
    for row, control, partial, whole in zip(
        plain,
        perturbed["reverse_control"],
        perturbed["partial_reverse"],
        perturbed["reverse"],
        strict=True,
    ):
        position = control.index("<rev>")
        assert control == [*row[:position], "<rev>", *row[position:]] == whole[::-1]
        assert partial == [*row[:position], "<rev>", *row[position:][::-1]]
        marker_cases.add((position == 0, position == len(row)))
    assert len(marker_cases) == 3


@pytest.mark.parametrize("kind", ["local_shuffle", "partial_reverse", "shuffle"])
def test_the_dataset_the_sample_and_pretraining_have_the_same_sentences(kind, capsys):
    settings = {"vocab_size": 8, "lengths": "4-12", "perturb": kind}
    trained = [" ".join(row) for row in source_rows(5, source="dyck", **settings)]
    assert main(["sample", "dyck", *(f"--{name}={value}" for name, value in settings.items())]) == 0
    assert capsys.readouterr().out.splitlines() == trained
    rows = load_artlang("dyck", streaming=True, **settings)["train"].take(5)
    assert [row["text"] for row in rows] == trained


def test_word_order_loads_as_a_dataset():
    rows = load_artlang("word_order", streaming=True, switches="010110")["train"].take(4)
    assert [row["text"].split() for row in rows] == sentences("word_order", 4, switches="010110")


def test_the_optimum_follows_a_perturbation_that_loses_nothing():
    def total(perturb):
        source = open_source(
            PretrainConfig.preview(
                source="copy", lengths=4, perturb=perturb, validation_sentences=9
            )
        )
        return None if source.log_probabilities is None else source.log_probabilities.sum()

    assert total("even_odd") == total(None)
    assert total("reverse") == pytest.approx(total(None) - 9 * math.log(6))
    assert total("shuffle") is None


def test_a_users_function(tmp_path):
    (tmp_path / "own.py").write_text(
        "def turn(words, dice): return words[1:] + words[:1]\n"
        "def lose(words, dice): return words[:1]\n"
        "def mark(words, dice): return [*words, 'X']\n"
        "def new(words, dice): return [*words, 'Y']\n"
        "mark.words = ['X']\n"
    )
    plain = sentences(Counting)
    assert sentences(Counting, perturb=f"{tmp_path}/own.py:turn") == [r[1:] + r[:1] for r in plain]
    assert sentences(Counting, perturb=f"{tmp_path}/own.py:mark") == [[*r, "X"] for r in plain]
    for name, message in (("lose", ":lose .*`words`"), ("new", "'Y'"), ("tun", "turn")):
        with pytest.raises(TiltError, match=message):
            sentences(Counting, perturb=f"{tmp_path}/own.py:{name}")


def test_hops(tmp_path):
    present = "Tense=Pres|VerbForm=Fin"
    special = {
        "cleans": f"clean VERB Number=Sing|Person=3|{present}",
        "clean": f"clean VERB {present}",
    }
    special |= {
        ",": ", PUNCT _",
        "They": "they PRON Number=Plur|Person=3",
        "We": "we PRON Number=Plur|Person=1",
    }

    def made(text, kind):
        rows = []
        for number, word in enumerate(text.split(), 1):
            lemma, tag, features = special.get(word, f"{word} X _").split()
            head = ("2", "nsubj") if number == 1 else ("_", "_")
            rows.append("\t".join([str(number), word, lemma, tag, "_", features, *head, "_", "_"]))
        (tmp_path / "t.conllu").write_text("\n".join(rows) + "\n\n")
        [tree] = read_trees(tmp_path / "t.conllu", annotated=False)
        return " ".join(apply_hop(tree, kind, 4) or ["none"])

    text = "He cleans his big , messy shelf now"
    assert made(text, "hop_control") == "He clean <sing> his big , messy shelf now"
    assert made(text, "token_hop") == "He clean his big , messy <sing> shelf now"
    assert made(text, "hop") == "He clean his big , messy shelf <sing> now"
    assert made("They clean a b c d", "hop") == "They clean a b c d <plur>"
    assert made("We clean a b c d", "hop") == "We clean a b c d"
    assert made("He cleans a b , c", "hop_control") == "none"


def test_the_hop_languages_of_a_treebank_are_parallel(shared_data):
    path = str(shared_data("ud_es_gsd") / "es_gsd-ud-test.conllu.gz")
    hopped, control = (source_rows(source=path, perturb=kind) for kind in ("hop", "hop_control"))
    assert hopped != control
    assert list(map(sorted, hopped)) == list(map(sorted, control))


def test_an_emergent_language_keeps_its_short_messages(tmp_path):
    generator = np.random.default_rng(0)
    messages = [generator.integers(9, size=n % 4 + 1).tolist() for n in range(2000)]
    (tmp_path / "corpus.jsonl").write_text("".join(json.dumps(row) + "\n" for row in messages))
    rows = source_rows(200, source=str(tmp_path / "corpus.jsonl"))
    assert set(map(len, rows)) == {1, 2, 3, 4}
    assert {tuple(map(int, row)) for row in rows} <= set(map(tuple, messages))


@pytest.mark.parametrize("cell", ["2.0", "2 verbs", "2\tverbs"])
def test_a_mistyped_switch_is_not_read_as_words(cell, tmp_path):
    (tmp_path / "g.gr").write_text(f"1\tROOT\ta B\t1\n1\tB\tb c\t{cell}\n")
    with pytest.raises(TiltError, match="line 2: .*column"):
        get_language(str(tmp_path / "g.gr"))
