"""A file gives the same rows however it was saved, or else an error that names the cause."""

import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import MICRO, MICRO_PRETRAIN, MICRO_SHAPE
from tests.study.tools import micro_study, written
from tests.text_tools import texts_of
from tilt_hf import Study, TiltError, describe, evaluate_run, pretrain, transfer
from tilt_hf.data.files.tables import table_rows
from tilt_hf.data.files.treebank import read_trees
from tilt_hf.study.file.nodes import read_document

ROWS = [["café, très bon", "yes"], ["007", "no"], ["NA", "no"], [" 1e3 ", "yes"], ['a "b"', "no"]]
TREE = (
    "# text = café noir\n1\tcafé\t_\t_\t_\t_\t0\troot\t_\t_\n2\tnoir\t_\t_\t_\t_\t1\tamod\t_\t_\n"
)


def table(rows=ROWS, header=("text", "label"), **dialect):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return file.getvalue()


def cells(path):
    return [row for _, row in table_rows(path, ["text", "label"])]


READERS = {
    "txt": ("café noir\nNA 007\n", lambda path: list(filter(None, texts_of(path)))),
    "csv": (table(), cells),
    "tsv": (table(delimiter="\t"), cells),
    "jsonl": ("".join(json.dumps({"text": t, "label": k}) + "\n" for t, k in ROWS), cells),
    "conllu": (f"{TREE}\n{TREE}\n", lambda path: [tree.words for tree in read_trees(path)]),
    "yaml": (
        "title: café\nseeds: 2\n",
        lambda p: [n.value for n in read_document(p).value.values()],
    ),
}
SAVINGS = {
    "a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-le"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last line end": lambda text: text.rstrip("\n").encode(),
    "blank lines around": lambda text: f"\n\n{text}\n\n".encode(),
    "Ctrl-Z": lambda text: f"{text}\x1a".encode(),
    "gzip under a plain name": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("kind", READERS)
def test_every_reader_takes_every_saving(kind, saving, tmp_path):
    text, read = READERS[kind]
    clean = tmp_path / f"clean.{kind}"
    other = tmp_path / f"mes données (1).{kind.upper()}"
    clean.write_bytes(text.encode())
    other.write_bytes(SAVINGS[saving](text))
    assert read(other) == read(clean) != []


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(delimiter=";"),
        table(delimiter="|"),
        table(quoting=csv.QUOTE_ALL),
        "sep=;\n" + table(delimiter=";"),
        "Reviews, exported on Monday\n\n" + table(),
        table([row[::-1] for row in ROWS], ("Label", " TEXT ")),
        table([[index, *row] for index, row in enumerate(ROWS)], ("", "text", "label")),
        table([[*row, ""] for row in ROWS], ("text", "label", "")) + ",,\n",
    ],
    ids=range(9),
)
def test_a_table_is_never_retyped_or_trimmed(text, tmp_path):
    (tmp_path / "t.csv").write_text(text, "utf-8")
    assert cells(tmp_path / "t.csv") == ROWS


TURKISH = "akşam yemeği"


@pytest.mark.parametrize("kind", [*READERS, "pcfg"])
def test_every_command_takes_an_encoding(kind, tmp_path):
    """Without it, this would be read as akþam yemeði."""
    words = TURKISH.split()
    rows = [[f"{TURKISH} {n}", "ab"[n % 2]] for n in range(30)]
    contents = {
        "txt": "".join(f"{text}\n" for text, _ in rows),
        "csv": table(rows),
        "tsv": table(rows, delimiter="\t"),
        "jsonl": "".join(f'{{"text": "{t}", "label": "{k}"}}\n' for t, k in rows),
        "conllu": "".join(
            f"{TREE.replace('café', words[0]).replace('noir', t)}\n" for t, _ in rows
        ),
        "yaml": f"title: {TURKISH}\nsources: zipf\ntargets: probe\nseeds: 1",
        "pcfg": "S -> '{}' '{}'".format(*words),
    }
    path = tmp_path / f"mine.{kind}"
    encoding = {"encoding": "cp1254"}
    path.write_text(contents[kind], **encoding)
    if kind == "yaml":
        assert Study(path, tmp_path / "out", **encoding)._plan.title == TURKISH
        return
    assert describe(path, **encoding).examples[0][0][0] == words[0]
    if kind in ("txt", "pcfg"):
        shaping = {"min_length": 1, "tokenization": "given"} if kind == "txt" else {}
        run = pretrain(path, tmp_path / "run", **MICRO_PRETRAIN | shaping | encoding)
    else:
        task = {"conllu": "parse", "jsonl": "lm"}.get(kind, "classify")
        settings = MICRO | MICRO_SHAPE | {"task": task, "data": path, "max_steps": 1}
        run = transfer("scratch", tmp_path / "run", **settings | encoding)
        assert evaluate_run(run.output_dir, path, **encoding) == run.metrics
    assert words[0] in (run.output_dir / "tokenizer.json").read_text("utf-8")
    assert evaluate_run(run.output_dir) == run.metrics


def test_an_encoding_names_other_runs_of_the_users_files_alone(corpus, tmp_path):
    study = micro_study(corpus, targets={"text": str(corpus), "probe": None}, controls=False)
    plain, named = (Study(study, tmp_path, encoding=name).runs() for name in (None, "cp1254"))
    assert [label for run, label in named.items() if run not in plain] == [
        "zipf_nesting_dependency to text, transformer, seed 0"
    ]


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("klingon", "'klingon'"), ("utf-8", "line 1: .*utf-8")],
)
def test_a_wrong_encoding_is_refused(encoding, message, tmp_path):
    (tmp_path / "t.txt").write_text(TURKISH, "cp1254")
    with pytest.raises(TiltError, match=message):
        list(texts_of(tmp_path / "t.txt", encoding=encoding))


@pytest.mark.parametrize(
    "text",
    ["a", "GIF89a is a format", "a\x0cb\x1b[0m", "plain words\n" * 400_000 + "é"],
    ids=range(4),
)
def test_utf8_that_chardet_would_not_call_so_is_read(text, tmp_path):
    (tmp_path / "t.txt").write_text(text, "utf-8")
    assert "\n".join(texts_of(tmp_path / "t.txt")) == text


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1254", "Akşam yemeğinden sonra çocuklar bahçede oynadı ve güneşin batışını izledi."),
        ("cp1250", "Wczoraj poszliśmy nad rzekę, żeby zobaczyć łodzie i piękny zachód słońca."),
        ("iso8859-2", "Wczoraj poszliśmy nad rzekę, żeby zobaczyć łodzie i piękny zachód słońca."),
        ("cp1250", "Děti si večer hrály na zahradě a rodiče připravovali večeři pro přátele."),
        ("cp1257", "Vakare vaikai žaidė kieme, o tėvai ruošė vakarienę ir laukė svečių iš miesto."),
    ],
    ids=["Turkish", "Polish", "Polish in Latin-2", "Czech", "Lithuanian"],
)
def test_a_code_page_that_resembles_the_western_one_must_be_named(encoding, text, tmp_path):
    (tmp_path / "t.txt").write_text(text, encoding)
    with pytest.raises(TiltError, match=r"line 1: .*--encoding"):
        list(texts_of(tmp_path / "t.txt"))
    assert list(texts_of(tmp_path / "t.txt", encoding=encoding)) == [text]


@pytest.mark.parametrize(
    "text",
    [
        "Við fórum niður að ánni í gær til þess að sjá bátana og sólarlagið.",
        "Hier soir, les élèves sont allés à la rivière après le dîner.",
        "Mañana los niños irán al río, ¿verdad?",
    ],
    ids=["Icelandic", "French", "Spanish"],
)
def test_western_letters_that_other_code_pages_replace_are_read(text, tmp_path):
    (tmp_path / "t.txt").write_text(text, "cp1252")
    assert list(texts_of(tmp_path / "t.txt")) == [text]


def test_a_guess_and_a_skipped_title_are_noted(tmp_path, caplog):
    (tmp_path / "t.csv").write_text(f"A title\n{table()}", "cp1252")
    assert cells(tmp_path / "t.csv") == ROWS
    assert "--encoding" in caplog.text
    assert "1 line" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nпривет,no\n".encode("cp1251"), "line 2: .*--encoding"),
        ("text,label\nman\u2019s best friend,no\n".encode("cp950"), "line 2: .*--encoding"),
        ("text,label\n日本語です,no\n".encode("shift_jis"), "line 2: .*--encoding"),
        ("text,label\né,no\n".encode() + "é,no\n".encode("cp1252"), "line 2: .*UTF-8"),
        (b"text,label\na,no\n\0\0\0", "line 3: .*NUL"),
        (b"text,label\na, b,no\n", "line 2: .*3 cells"),
        (b"text,label\na\n", "line 2: .*1 cells"),
        (b'text,label\n"a,no\nb,no\n', "line 2: .*quotes"),
        (b"text,label\na,no\ntext,label\n", "line 3: .*header"),
        (b"text,text,label\na,b,no\n", "line 1 .*one column 'text'"),
        (b"a,no\n", "line 1 .*no column 'text'"),
        (b"label,text,\nno,good, but long\n", "line 2: .*3 cells"),
        (b"id,review\n1,fine\nlabel,text\n2,bad\n", "line 1 .*no column 'text'"),
    ],
    ids=range(13),
)
def test_what_is_ambiguous_is_refused_with_its_file_and_line(content, message, tmp_path):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(TiltError, match=f"t.csv, {message}"):
        cells(tmp_path / "t.csv")


@pytest.mark.parametrize(
    ("name", "text"), [("t.csv", "Dear Sir,"), ("t.csv", ","), ("t.tsv", '"two\nlines"')]
)
def test_one_column_loses_no_text(name, text, tmp_path):
    (tmp_path / name).write_text(f"text\n{text}\n")
    with pytest.raises(TiltError, match=f"{name}, line 2"):
        list(texts_of(tmp_path / name))


CELLS = st.text(st.sampled_from("ab ,;|\"\n'é日0."), min_size=1).filter(str.strip)


@given(rows=st.lists(st.lists(CELLS, min_size=2, max_size=2)), delimiter=st.sampled_from(",;|"))
def test_what_the_csv_module_writes_is_read_back(rows, delimiter, tmp_path_factory):
    path = tmp_path_factory.mktemp("csv") / "t.csv"
    path.write_text(table(rows, delimiter=delimiter), "utf-8")
    assert cells(path) == rows


SCRAPS = st.binary(max_size=3) | st.sampled_from([bytes([mark]) for mark in b'\n\t"[{:,-#&*!0 '])
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), SCRAPS), min_size=1, max_size=4)


def edited(text, edits):
    data = bytearray(text.encode())
    for place, dropped, added in edits:
        start = int(place * len(data))
        data[start : start + dropped] = added
    return data


@pytest.mark.parametrize("kind", READERS)
@given(edits=EDITS)
def test_a_damaged_file_is_read_or_refused_by_name(kind, edits, tmp_path_factory):
    text, read = READERS[kind]
    path = tmp_path_factory.mktemp("fuzz") / f"damaged.{kind}"
    path.write_bytes(edited(text, edits))
    try:
        (read_document if kind == "yaml" else read)(path)
        refusal = None
    except TiltError as error:
        refusal = str(error)
    assert refusal is None or path.name in refusal


STUDY = """
seeds: [0, 1]
sources: {a: zipf, b: {source: 2*dyck+copy, max_depth: 3}}
encoders: [lstm]
targets: {probe: {max_steps: 5}}
sweep: {learning_rate: [1e-3, 0.01]}
claims:
  c: {all: [{better: a, than: [b, random], margin: 2%, offsets: [-1]}]}
"""


@given(edits=EDITS)
def test_a_damaged_study_is_planned_or_refused_by_name(edits, tmp_path_factory):
    path = written(tmp_path_factory.mktemp("fuzz"), "")
    path.write_bytes(edited(STUDY, edits))
    try:
        outcome = Study(path, path.parent / "out").runs()
    except TiltError as error:
        outcome = str(error)
    assert path.name in outcome if isinstance(outcome, str) else outcome
