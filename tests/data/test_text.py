"""These tests cover tokenizers, batches, and the reading of users' text."""

import gzip
import json
import threading
from dataclasses import replace
from functools import partial
from hashlib import sha256
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tests.text_tools import texts_of
from tilt_hf import TiltError
from tilt_hf.data.batches import Masking, batches_by_length, causal_batch
from tilt_hf.data.files.named import PTB
from tilt_hf.data.tokenizers import corpus_tokenizer, word_ids
from tilt_hf.seeding import Stream
from tilt_hf.tokens import MASK_ID, Ragged

PIECES = [
    "a",
    "é",
    "猫",
    "<s>",
    "<unk>",
    ".",
    " ",
    "\t",
    "\xa0",
    "\x1c",
    "\x85",
    "\u200b",
    "\u3000",
]
TEXTS = ["nan", "NA", "null", "007", 'a "b", c;', "=1+1", "né 猫"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_the_tokenizer_reads_text_as_training_does(text):
    assume(not text.startswith("<s>") and not text.endswith("</s>"))  # as trl attaches them
    tokenizer = corpus_tokenizer([text], 3)
    sentences = [" ".join(text.split())] if text.split() else []
    assert (
        tokenizer(text).input_ids[1:] == word_ids(tokenizer.get_vocab(), sentences).values.tolist()
    )


def test_a_saved_tokenizer_is_the_same_tokenizer(tmp_path):
    corpus_tokenizer(["b b a<s>b a<s>b c c c , , , d"], 3).save_pretrained(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert tokenizer.is_fast
    assert dict(tokenizer(", c a<s>b b")) == {
        "input_ids": [2, 5, 6, 7, 1],
        "attention_mask": [1] * 5,
    }


def test_a_causal_batch_by_hand():
    batch = {name: t.tolist() for name, t in causal_batch(Ragged.from_rows([[7], [8, 0]])).items()}
    assert batch == {
        "input_ids": [[2, 7, 3, 0], [2, 8, 0, 3]],
        "attention_mask": [[1, 1, 1, 0], [1, 1, 1, 1]],
        "labels": [[-100, 7, 3, -100], [-100, 8, 0, 3]],
    }


def test_masking_has_the_papers_rates_and_spares_the_marks():
    sentences = Ragged.from_rows([[9] * (20 + row % 30) for row in range(6000)])
    batch = Masking(np.arange(5, 5000), 0.15, 0.8, 0.1).batch(
        sentences, Stream(0, width=100).rows(0, 6000)
    )
    inputs = batch["input_ids"].numpy()
    labels = batch["labels"].numpy()
    picked = labels != -100
    original = causal_batch(sentences)["input_ids"].numpy()
    assert (original[picked] == 9).all()
    assert (labels[picked] == 9).all()
    assert np.array_equal(inputs[~picked], original[~picked])
    assert picked.sum() / len(sentences.values) == pytest.approx(0.15, abs=0.003)
    shares = [(inputs[picked] == token).mean() for token in (MASK_ID, 9)]
    assert shares == pytest.approx([0.8, 0.1], abs=0.008)
    assert inputs[picked].min() == MASK_ID


@given(st.lists(st.integers(1, 300), min_size=1))
def test_batches_by_length_hold_each_example_once(lengths):
    assert sorted(np.concatenate(batches_by_length(np.array(lengths), 200))) == list(
        range(len(lengths))
    )


@pytest.mark.parametrize(
    "write",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: gzip.compress(text.rstrip().encode()),
    ],
)
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a b é.txt", "".join(f"{text}\n" for text in TEXTS)),
        ("a.jsonl", "".join(json.dumps({"id": 1, "text": text}) + "\n\n" for text in TEXTS)),
        ("a.csv", "id;Text\n" + "".join(f'1;"{t.replace(chr(34), chr(34) * 2)}"\n' for t in TEXTS)),
        ("a.tsv", "\ntext\tid\n\t\n" + "".join(f"{text}\t1\n" for text in TEXTS)),
    ],
)
def test_text_stays_text_however_it_was_saved(name, content, write, tmp_path):
    (tmp_path / name).write_bytes(write(content))
    assert texts_of(tmp_path / name) == TEXTS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": TEXTS}), tmp_path / "a.parquet")
    assert texts_of(tmp_path / "a.parquet", text_column="body") == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "fine\nкофе\n".encode("koi8-r"), "line 2: .*--encoding"),
        ("a.txt", b"\x89PNG\0", "line 1: .*UTF-8"),
        ("a.txt.gz", gzip.compress(b"words " * 99, mtime=0)[:-9], "gzip"),
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "line 2: .*JSON"),
        ("a.jsonl", b'{"text": null}\n', "line 1: .*None"),
        ("a.jsonl", b'{"body": "a"}\n', "no column 'text'"),
        ("a.csv", b"id,text\n1,a\n2,b,c\n", "line 3: .*3 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2: .*quotes"),
        ("a.parquet", b"PAR1", "Parquet"),
        ("a.conllu", b"1\ta\n", "--task parse"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(TiltError, match=f"{name}.*{message}"):
        texts_of(tmp_path / name)


def write_files(folder, names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text(name)
    return folder


def test_a_sample_never_answers_to_the_full_corpus_name(tmp_path, monkeypatch):
    write_files(tmp_path / "ptb", PTB.sha256)
    monkeypatch.setenv("TILT_HF_DATA", str(tmp_path))
    with pytest.raises(TiltError, match="ptb.train.txt.*SHA-256"):
        PTB.files()


def test_named_data_is_downloaded_checked_and_cached(tmp_path, monkeypatch):
    monkeypatch.delenv("TILT_HF_DATA", raising=False)
    monkeypatch.setenv("TILT_HF_CACHE", str(tmp_path / "cache"))
    handler = partial(SimpleHTTPRequestHandler, directory=write_files(tmp_path / "site", "abc"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        digests = {name: sha256(name.encode()).hexdigest() for name in "abc"}
        data = replace(PTB, url=f"http://127.0.0.1:{server.server_port}/", sha256=digests)
        data.files()["test"][0].write_text("truncated")
        assert data.files()["test"][0].read_text() == "c"
        server.shutdown()
    assert data.files()["train"][0].read_text() == "a"
    with pytest.raises(TiltError, match="other.*TILT_HF_DATA"):
        replace(data, name="other").files()


def test_a_stray_quotation_mark_in_tsv_joins_no_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('id\ttext\n1\t"Hello\n2\t"a" b\n3\tend"\n4\t"a ""b"""\n')
    assert texts_of(tmp_path / "a.tsv") == ['"Hello', '"a" b', 'end"', 'a "b"']


def test_the_unknown_word_is_always_trained():
    def words(text, limit=None):
        return sorted(corpus_tokenizer([text], limit).get_vocab())[5:]

    assert words("a a b") == words("a a b", 9) == ["a"]
    assert words("a a b <unk>") == words("a a b c", 2) == ["a", "b"]
