from collections import Counter
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilt_hf import TiltError, check_contract
from tilt_hf.synthetic.registry import get_language

GRAMMAR = """# a comment
S -> NP 'rió' | NP "saw" NP
NP -> 'the' N [3] | NP 'of' NP [1]   # left recursion
N -> 'cat' [0.9]
   | '#' [0.1]
"""
RULES = {
    "S": [("NP", "rió"), ("NP", "saw", "NP")],
    "NP": [("the", "N"), ("NP", "of", "NP")],
    "N": [("cat",), ("#",)],
}


@cache
def derives(symbols, words):
    """By trying every cut. No rule here is empty."""
    if len(symbols) > 1:
        return any(
            derives(symbols[:1], words[:cut]) and derives(symbols[1:], words[cut:])
            for cut in range(1, len(words))
        )
    if symbols[0] in RULES:
        return any(derives(side, words) for side in RULES[symbols[0]])
    return symbols == words


def language(folder, text, **settings):
    (folder / "a grammar.pcfg").write_bytes(text if isinstance(text, bytes) else text.encode())
    return get_language(str(folder / "a grammar.pcfg"), **settings)


def texts(grammar, count=2000):
    return [row["text"] for row in grammar.rows("train", 0, count)]


def test_sentences_are_derivable_and_follow_the_weights(tmp_path):
    sentences = texts(language(tmp_path, GRAMMAR))
    assert all(derives(("S",), tuple(text.split())) for text in sentences)
    assert not derives(("S",), ("the", "cat", "saw"))
    assert Counter(sentences)["the cat rió"] / 2000 == pytest.approx(0.5 * 0.75 * 0.9, abs=0.03)
    check_contract(str(tmp_path / "a grammar.pcfg"))


def test_depth_and_length_are_bounded(tmp_path):
    chain = "S -> 'a' S [9] | 'a' [1]"
    for bounds in ({"max_depth": 4}, {"max_length": 4}):
        sentences = texts(language(tmp_path, chain, min_length=2, **bounds), 200)
        assert {len(text.split()) for text in sentences} == {2, 3, 4}


@pytest.mark.parametrize(
    "saved",
    [
        GRAMMAR.encode("utf-16"),
        GRAMMAR.encode("cp1252"),
        GRAMMAR.replace("\n", " \r\n\r\n").encode("utf-8-sig"),
        GRAMMAR.replace("->", "→").replace("'cat'", "‘cat’").replace(" | ", "\t|").encode(),
    ],
    ids=range(4),
)
def test_another_way_to_save_it_is_the_same_language(saved, tmp_path):
    assert language(tmp_path, saved).identity() == language(tmp_path, GRAMMAR).identity()
    assert language(tmp_path, saved).sha256 != language(tmp_path, GRAMMAR + "N -> 'x' [1]").sha256


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"grammar\.pcfg.*empty"),
        ("S -> 'a'\nS 'b'", "line 2: .*->"),
        ("S -> Noun\nNouns -> 'a'", "line 1: .*'Noun'.*Nouns"),
        ("S -> 'a' [0,5]", r"line 1: .*\[0,5\]"),
        ("S -> 'a' [1]\nS -> 'b'", r"line 2: .*\bS\b.*weight"),
        ("S -> '<s>'", "line 1: .*'<s>'"),
        ("S -> 'a' [0]", r"line 1: .*\bS\b.*\b0\b"),
        ("%start T\nS -> 'a'", r"\bT\b.*%start"),
        ("S -> 'a", 'line 1: "\'"'),
        ("S -> S", r"grammar\.pcfg.*quotes"),
    ],
)
def test_a_fault_is_named_with_its_line(text, message, tmp_path):
    with pytest.raises(TiltError, match=message):
        language(tmp_path, text)


PIECES = [
    "S",
    "A",
    "->",
    "|",
    "'a'",
    '"b"',
    "[1]",
    "[0]",
    "[",
    "'",
    "#",
    "\n",
    "\nA -> ",
    "é",
    "\0",
]


@given(pieces=st.lists(st.sampled_from(PIECES), max_size=12))
def test_any_text_is_a_grammar_or_is_refused_by_name(pieces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    try:
        outcome = set(language(folder, " ".join(["S -> 'a' |", *pieces])).words)
    except TiltError as error:
        outcome = str(error)
    assert "a" in outcome if isinstance(outcome, set) else "a grammar.pcfg" in outcome


def test_all_that_nltk_reads(tmp_path):
    text = """
    N -> 'cat' [1] | 'never' [0]
    % start S^<VP>
    S^<VP> -> 'the old' N \\
        End  # this comment goes no further \\
    End -> '' | "."
    """
    rows = language(tmp_path, text).rows("train", 0, 50)
    assert {row["text"] for row in rows} == {"the old cat", "the old cat ."}


def test_weighted_rules_as_eisner_and_white_and_cotterell_write_them(tmp_path):
    text = "# a comment\n1\tN\tcat\n0 N dog\n\n1\tROOT\tN V\t2\n2\tV\tsees 7  # a verb\n"
    (tmp_path / "g.gr").write_text(text)
    rows = get_language(str(tmp_path / "g.gr")).rows("train", 0, 9)
    assert {row["text"] for row in rows} == {"cat sees 7"}


def test_a_feature_grammar_is_refused(tmp_path):
    (tmp_path / "g.fcfg").write_text("S -> NP[NUM=?n] VP[NUM=?n]\n")
    with pytest.raises(TiltError, match=r"g\.fcfg.*\.cfg"):
        get_language(str(tmp_path / "g.fcfg"))
