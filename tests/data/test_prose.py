"""A text file is running text, and a file that holds something else is not taken for it."""

import random
import re
import textwrap
import tracemalloc

import pytest
from transformers import AutoTokenizer

from tests.data.layouts import SPLITS
from tests.data.test_splits import loaded
from tests.text_tools import documents_of, save_decoder, write_documents
from tilt_hf import TiltError, corpus_lengths, pretrain, reading, transfer
from tilt_hf.data.files.text import read_passages
from tilt_hf.data.overlap import HeldOutText, fingerprints
from tilt_hf.data.store import Purpose
from tilt_hf.data.text import subwords

WORDS = "the old sailor looked across water and said nothing while evening came down".split()  # noqa: SIM905


def paragraphs(count=60):
    generator = random.Random(0)

    def sentence():
        return " ".join(generator.choices(WORDS, k=generator.randint(6, 25))).capitalize() + "."

    return [" ".join(sentence() for _ in range(generator.randint(1, 6))) for _ in range(count)]


@pytest.fixture
def book(tmp_path):
    text = "\n\n".join(textwrap.fill(paragraph, 72) for paragraph in paragraphs()) + "\n"
    (tmp_path / "book.txt").write_text(text)
    return tmp_path / "book.txt"


def test_a_book_stays_in_its_order_and_its_end_is_held_out(book):
    task = loaded(book, tokenizer="bpe", vocab_size=300)
    parts = [task.tokenizer.decode(task.ids[split].values[1:].tolist()) for split in SPLITS]
    assert "".join(parts) == book.read_text()
    assert [len(part.strip().split("\n\n")) for part in parts] == [48, 6, 6]


@pytest.mark.parametrize(("sample_by", "count"), [("paragraph", 60), ("document", 1), ("line", 0)])
def test_sample_by(sample_by, count, book):
    count = count or sum(map(bool, book.read_text().splitlines()))
    assert (
        len(documents_of(book, Purpose.SCORING, sample_by=sample_by).document_bytes("test"))
        == count
    )


def test_a_wrapped_book_gives_the_sentences_of_the_unwrapped_one(book, tmp_path):
    (tmp_path / "plain.txt").write_text("\n".join(paragraphs()))
    assert corpus_lengths(book) == corpus_lengths(tmp_path / "plain.txt")
    assert corpus_lengths(
        write_documents(tmp_path / "b.jsonl", [book.read_text()])
    ) == corpus_lengths(book)
    assert corpus_lengths(book, sample_by="line") != corpus_lengths(book)
    tasks = [loaded(path, tokenization="moses") for path in (book, tmp_path / "plain.txt")]
    assert tasks[0].identity["sha256"] == tasks[1].identity["sha256"]
    with pytest.raises(TiltError, match="--tokenization moses"):
        loaded(book)


@pytest.mark.parametrize("trained", [None, "line", "paragraph", "document"])
@pytest.mark.parametrize("scored", [None, "line", "paragraph", "document"])
def test_a_wrapped_book_is_seen_however_either_side_reads_it(trained, scored, book):
    seen = fingerprints(read_passages(book, None, trained))
    assert HeldOutText.of(read_passages(book, None, scored)).share_in(seen) > 0.99


def test_a_text_on_one_line_has_its_end_held_out(tmp_path):
    text = " ".join(paragraphs(200)) + "\n"
    (tmp_path / "a.txt").write_text(text)
    documents = documents_of(tmp_path / "a.txt")
    parts = ["".join(passage.text for passage in documents.rows[split]) for split in SPLITS]
    assert "".join(parts) == text
    assert parts[0].endswith(".")
    assert len(parts[2]) == pytest.approx(len(text) / 10, rel=0.2)


def test_a_dialogue_is_not_a_table(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"*CHI:\tI see {n} cats.\n" for n in range(30)))
    assert len(documents_of(tmp_path / "a.txt").rows["train"]) == 24


def test_lines_of_one_length_are_not_taken_for_wrapped_prose(tmp_path):
    generator = random.Random(0)
    lines = [" ".join(generator.choices("abcdef", k=30)) for _ in range(50)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    assert corpus_lengths(tmp_path / "a.txt") == {30: 50}


def test_a_book_that_is_in_its_file_twice_is_not_its_own_test(book):
    once = {split: documents_of(book).digest(split) for split in SPLITS}
    book.write_text(book.read_text() + "\n" + book.read_text())
    task = loaded(book, tokenizer="bpe", vocab_size=300)
    assert task.seen_rates == {"validation": 0, "test": 0}
    assert once["validation"] != task.identity["sha256"]["validation"]  # it has both copies


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("g.pcfg", "S{0} -> NP 'w{0}' [0.5]", "cfg.*grammar"),
        ("g.txt", "S{0} -> NP 'w{0}' [0.5]", "g.txt.*grammar"),
        ("g.fcfg", "S{0}[N=?n, T=?t] -> 'w{0}'", "cfg.*grammar"),
        ("g.txt", "S{0}[N=?n, T=?t] -> 'w{0}'", "g.txt.*grammar"),
        ("g.txt", "1\tS{0}\tNP VP", "g.txt.*grammar"),
        ("a.txt", '{{"text": "w{0}"}}', "JSON Lines"),
        ("a.txt", "the cat {0} sleeps\tthe cat {0} sleep", "table"),
        ("a.txt", "{0}\tcat\t_\tX\t_\t_\t0\troot\t_\t_", "treebank"),
        ("a.txt", "cat{0} NN B-NP", "tagged"),
    ],
)
def test_what_is_not_prose_is_refused_unless_asked_for(name, line, message, tmp_path):
    (tmp_path / name).write_text("".join(f"{line.format(n)}\n" for n in range(30)))
    with pytest.raises(TiltError, match=message):
        loaded(tmp_path / name)
    assert len(documents_of(tmp_path / name, sample_by="line").rows["train"]) == 24


def test_a_corpus_that_would_mostly_be_dropped_is_refused(tmp_path):
    lines = [f"w{n} " * (8 if n % 2 else 80) for n in range(40)]
    (tmp_path / "a.txt").write_text("\n".join(lines))
    with pytest.raises(TiltError, match=r"\b6 to 60\b.*--split_long"):
        pretrain(tmp_path / "a.txt", dry_run=True)
    assert "16 long" in str(pretrain(tmp_path / "a.txt", dry_run=True, split_long=True))


def test_a_long_document_gets_the_ids_of_the_whole_in_bounded_memory(tmp_path, monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(save_decoder("gpt2", tmp_path / "model"))
    monkeypatch.setattr(reading, "PIECE", 1000)
    monkeypatch.setattr(subwords, "_BATCH", 5000)
    text = "\n\n".join(paragraphs(1500))
    documents = documents_of(write_documents(tmp_path / "one.jsonl", [text]), Purpose.SCORING)
    tracemalloc.start()
    ids = subwords.tokenize_documents(documents, "test", tokenizer)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert ids.tolist() == [[0, *tokenizer(text).input_ids]]
    assert peak < 6 * len(text)  # a list of all its ids would take 8 bytes for each, and more


def test_a_dry_run_shows_the_splits_and_writes_nothing(book, tmp_path):
    shown = str(transfer("scratch", tmp_path / "run", data=book, tokenizer="bpe", dry_run=True))
    assert re.search(r"train.*start.*book\.txt", shown)
    assert f"<|endoftext|>{book.read_text()[:20]}" in shown
    assert "pack_length=256" in shown
    assert not (tmp_path / "run").exists()
