"""These tests read minimal pairs in the layouts that their authors publish."""

import pytest

from tests.data.layouts import write_rows
from tilt_hf import TiltError
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.pairs import read_pairs

PAIRS = [(f"the {noun} sleeps .", f"the {noun} sleep .") for noun in ("cat", "elephant", "old dog")]


def read(path, **options):
    return read_pairs(str(path), ReadOptions(**options))[1]


def written(path, line, header=""):
    path.write_text(header + "".join(line.format(*pair) + "\n" for pair in PAIRS))
    return path


@pytest.mark.parametrize(
    ("name", "line", "header", "options"),
    [
        ("p.txt", "{0}\t{1}", "good\tbad\n", {}),
        ("p.txt", "7\t{1}\t{0}", "id\tUngrammatical\tGrammatical\n", {}),
        ("p.txt", "{0}\t{1}", "", {"pair_order": "good_first"}),
        ("p.txt", "{1}\n{0}\n", "", {"pair_order": "bad_first"}),
        ("p.txt", "{0}\n*{1}", "", {}),
        ("p.txt", "True\t{0}\nFalse\t{1}", "", {}),
        ("p.txt", "TRUE\t{0}\nFALSE\t{1}", "", {}),
        ("irregular-verb.txt", "{1}\n{0}", "", {}),
        ("p.csv", "{0} ;{1}", "good_sentence;bad_sentence\n", {}),
        ("p.csv", "{1},{0}", "b,a\n", {"good_column": "a", "bad_column": "b"}),
    ],
)
def test_each_layout_gives_the_same_pairs(name, line, header, options, tmp_path):
    assert [pair[1:] for pair in read(written(tmp_path / name, line, header), **options)] == PAIRS


@pytest.mark.parametrize(
    ("name", "line", "header", "message"),
    [
        ("p.txt", "{0}\t{1}", "", "--pair_order"),
        ("p.txt", "{1}\n{0}", "", "--pair_order"),
        ("p.txt", "{1}\n{0}", "A title\n", "p.txt, line 7"),
        ("p.txt", "{0}\t{1}\t3", "", "--good_column 0 --bad_column 1"),
        ("p.csv", "{0},{1}", "one,other\n", "--good_column one --bad_column other"),
    ],
)
def test_two_readings_are_refused(name, line, header, message, tmp_path):
    with pytest.raises(TiltError, match=message):
        read(written(tmp_path / name, line, header))


def test_a_no_break_space_is_a_space(tmp_path):
    (tmp_path / "p.csv").write_text("good,bad\nthe cat sleeps,the\xa0cat  sleep\n", "utf-8")
    assert read(tmp_path / "p.csv")[0].bad == "the cat sleep"


def test_a_header_alone_is_no_pairs(tmp_path):
    (tmp_path / "p.csv").write_text("good_sentence,bad_sentence\n")
    with pytest.raises(TiltError, match="p.csv is empty"):
        read(tmp_path / "p.csv")


def test_lines_that_are_off_by_one_are_not_pairs(tmp_path):
    path = written(tmp_path / "p.txt", "{1}\n{0}", "the first line .\n")
    path.write_text(path.read_text() + "the last line .\n")
    with pytest.raises(TiltError, match=r"(?s)p\.txt.*the first line"):
        read(path, pair_order="bad_first")


def test_tables_in_subfolders_beside_scores(tmp_path):
    for n, name in enumerate(("agreement/a.csv", "binding/a.csv", "binding/b.csv")):
        rows = [{"sentence_good": f"{n} {a}", "sentence_bad": f"{n} {b}"} for a, b in PAIRS]
        write_rows(tmp_path / name, rows)
    write_rows(tmp_path / "scores.csv", [{"model": "gpt2"}])
    assert {pair.paradigm for pair in read(tmp_path)} == {"agreement/a.csv", "binding/a.csv", "b"}


def test_the_paradigm_is_the_column_that_groups(tmp_path):
    def paradigms(options=None, **columns):
        rows = [
            {"sentence_good": good, "sentence_bad": bad} | {k: v[n] for k, v in columns.items()}
            for n, (good, bad) in enumerate(PAIRS)
        ]
        return [p.paradigm for p in read(write_rows(tmp_path / "p.csv", rows), **options or {})]

    assert paradigms(uid="123", paradigm=["a", "A ", "b"]) == ["A", "A", "b"]
    assert paradigms(uid="123") == ["p"] * 3
    assert paradigms({"paradigm_column": "UID"}, UID="xyy", paradigm="aab") == list("xyy")
    with pytest.raises(TiltError, match="--paradigm_column"):
        paradigms(UID="xyy", paradigm="aab")
