"""These tests check which text is trained on and which is held out, for each task and layout."""

import json
import random
import tempfile
from pathlib import Path

import pytest
from datasets.data_files import get_data_patterns, resolve_pattern
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.layouts import SPLITS, TABLES, known_rows, layouts, write_rows
from tests.helpers import MICRO_SHAPE
from tests.text_tools import documents_of, save_decoder, texts, write_documents
from tilt_hf import TiltError, evaluate_run
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.files.layout import files_by_split, walk
from tilt_hf.data.files.splitting import hold_out_texts
from tilt_hf.data.load import open_source
from tilt_hf.errors import collecting_notes
from tilt_hf.tokens import SPECIAL_TOKENS
from tilt_hf.training.transfer.start import load_task, open_starting_point

TEXT = (*TABLES, ".txt", ".txt.gz", ".tokens")
FORMATS = {"pretrain": TEXT, "lm": TEXT, "packed": TEXT, "classify": TABLES, "parse": (".conllu",)}


def loaded(data, **given):
    given = {"model": "scratch", "data": data, "preset": "tiny"} | MICRO_SHAPE | given
    settings = TransferConfig.preview(**given)
    return load_task(settings, open_starting_point(settings))


def source_of(data, **given):
    return open_source(PretrainConfig.preview(source=data, tokenization="given", **given))


def read(reader, data, **given):
    """Return the task's texts by split, its tokenizer's vocabulary, and the notes."""
    with collecting_notes() as notes:
        if reader == "pretrain":
            source = source_of(data, **given)
            words = [*SPECIAL_TOKENS, *source.words]
            ids = source.training(0, source.statistics["training_sentences"]).tolist()
            by_split = {"train": [" ".join(words[i] for i in row) for row in ids]}
            return by_split | {"validation": len(source.validation)}, source.words, source.notes
        if reader == "packed":
            task = loaded(data, tokenizer="bpe", vocab_size=600, pack_length=16, **given)
            decoded = {
                s: task.tokenizer.batch_decode(i.tolist(), skip_special_tokens=True)
                for s, i in task.ids.items()
            }
            by_split = {s: "\n".join(split_texts).split("\n") for s, split_texts in decoded.items()}
            return (
                {s: list(filter(None, split_texts)) for s, split_texts in by_split.items()},
                task.tokenizer.get_vocab(),
                notes,
            )
        task = loaded(data, task=reader, **given)
    if reader == "parse":
        by_split = {s: [" ".join(tree.forms) for tree in trees] for s, trees in task.trees.items()}
    else:  # A held-out text's unique word is unknown, so only the split's size is checked.
        by_split = {split: len(lengths) for split, lengths in task.lengths.items()}
        rows = task.examples("train", 999)
        by_split["train"] = task.tokenizer.batch_decode(rows, skip_special_tokens=True)
    return by_split, task.tokenizer.get_vocab(), notes


def marks(split_texts):
    """Return the unique word with which each text starts."""
    return sorted(text.split()[0] for text in split_texts)


@pytest.mark.parametrize("reader", FORMATS)
@settings(max_examples=25)
@given(st.data())
def test_the_users_splits_are_kept_and_no_held_out_text_is_trained_on(reader, data):
    rows = known_rows(data.draw(st.integers(0, 3)))
    with tempfile.TemporaryDirectory() as root:
        clutter = data.draw(layouts(FORMATS[reader]))(Path(root), rows)
        by_split, vocabulary, notes = read(reader, root)
    for split, actual in by_split.items():
        expected = [row["text"] for row in rows[split]]
        assert (
            actual == len(expected) if isinstance(actual, int) else marks(actual) == marks(expected)
        )
    assert any("trq" in word for word in vocabulary)
    assert not any("vaq" in word or "teq" in word for word in vocabulary)
    assert all(name in " ".join(notes).partition("Left out: ")[2] for name in clutter)


@pytest.mark.parametrize("reader", FORMATS)
@settings(max_examples=8)
@given(st.data())
def test_one_file_is_split_alike_under_every_task_and_copies_stay_together(reader, data):
    suffix = data.draw(st.sampled_from(FORMATS[reader]))
    seed = data.draw(st.integers(0, 3))
    rows = known_rows(seed, (50, 0, 0))["train"]
    copies = [row | {"text": row["text"] + " "} for row in rows[5:]]
    with tempfile.TemporaryDirectory() as root:
        path = write_rows(Path(root, f"all{suffix}"), rows + copies)
        by_split, vocabulary, _ = read(reader, path)
    if suffix in (*TABLES, ".conllu"):
        places = hold_out_texts([row["text"] for row in rows], "")
    else:
        places = [0] * 40 + [1] * 5 + [2] * 5
    training = marks(row["text"] for row, place in zip(rows, places, strict=True) if not place)
    assert len(training) == 40
    assert sorted(set(marks(by_split["train"]))) == training
    held_out = set(marks(row["text"] for row in rows)) - set(training)
    assert not any(word.lstrip("Ġ") in held_out for word in vocabulary)


def written(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("".join(f"{name} {n}\n" for n in range(10)))
    return folder


def layout(folder):
    files = files_by_split(folder, walk(folder)[0])
    return {
        s: " ".join(p.relative_to(folder).as_posix() for p in paths) for s, paths in files.items()
    }


@pytest.mark.parametrize(
    "names",
    [
        "train/a.txt train/b.txt val/c.txt test/d.txt",
        "x_train.csv x_dev.csv x_eval.csv",
        "data/train-00000-of-00001.txt data/test-00000-of-00001.txt",
        "training_10M/a.txt evaluation/a.txt",
    ],
)
def test_the_convention_is_that_of_datasets(names, tmp_path):
    root = str(written(tmp_path, names))
    theirs = {
        str(split): sorted({Path(f).name for p in globs for f in matches(p, root)})
        for split, globs in get_data_patterns(root).items()
    }
    assert theirs == {
        s: [Path(n).name for n in paths.split()] for s, paths in layout(tmp_path).items()
    }


def matches(pattern, root):
    try:
        return resolve_pattern(pattern, root)
    except FileNotFoundError:
        return []


@pytest.mark.parametrize(
    "names",
    [
        "dracula.txt emma.txt the-acid-test.txt the-great-train-robbery.txt ulysses.txt",
        "constraints.txt invalid.csv latest.txt",
        "emma.txt testament.txt trains.txt",
        "model.py requirements-dev.txt test/test_a.py test.py train.py",
        "bnc.train childes.train",
        "train_test.txt",
        "emma.txt greatest_long_poems.txt",
    ],
)
def test_names_that_only_look_like_splits(names, tmp_path):
    assert layout(written(tmp_path, names)) == {"all": names}


@pytest.mark.parametrize(
    ("names", "others"),
    [
        ("train.txt val.txt test.txt", "latest.txt invalid.csv vocab.txt"),
        ("train/a.txt val.txt test/a.txt", "prepare.py"),
        ("a.train,b.train a.dev,b.dev a.test,b.test", ""),
        ("train_data.txt devdata.txt testdata.txt", ""),
        ("my_train.txt dev.txt final_test.txt", ""),
        ("a_train_b.txt a_dev_b.txt a_test_b.txt", "sizes/a_train_b_p1.txt sizes/a_test_b_p1.txt"),
        ("train.txt dev.txt test.txt", "original/train.txt original/dev.txt train_subsets/a.txt"),
        ("train.txt dev/a.txt test.txt", "old/dev/a.txt"),
        ("train/a.txt dev/a.txt test/a.txt", "folds/1/train/a.txt folds/1/test/a.txt"),
    ],
)
def test_names_that_are_splits(names, others, tmp_path):
    written(tmp_path, f"{names.replace(',', ' ')} {others}")
    assert layout(tmp_path) == {
        s: n.replace(",", " ") for s, n in zip(SPLITS, names.split(), strict=True)
    }


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("corpus.txt test.txt", "--train_file corpus.txt --test_file test.txt"),
        ("corpus.txt corpus_test.txt notes.txt", "--test_file corpus_test.txt"),
        ("all.txt held_out_test.txt", "--train_file all.txt"),
        ("emma.txt the-acid-test.txt the-great-train-robbery.txt", "--train_file the-great-train"),
        ("the-train.txt the-test.txt a.txt b.txt c.txt", None),
        ("train.en train.de test.en test.de", "--train_file train"),
        ("train.txt train_old.txt dev.txt test.txt", "--train_file train"),
        ("train_10M/a.txt train_100M/a.txt test/a.txt", "--train_file train_10M --test_file test"),
        ("train_p1.txt train_p4.txt test_p1.txt test_p4.txt", "train_p1.txt --test_file test_p1"),
        ("train_jump.txt train_left.txt test_jump.txt test_left.txt", "test_file test_jump.txt"),
        ("a/train.txt a/test.txt b/train.txt b/test.txt", "a/train.txt --test_file a/test.txt"),
        ("valid.txt test.txt", "--train_file valid.txt"),
    ],
)
def test_an_unclear_folder_is_refused_or_read_whole(names, message, tmp_path):
    if message is None:
        assert len(layout(written(tmp_path, names))["all"].split()) == 5
        return
    with pytest.raises(TiltError, match=message):
        documents_of(written(tmp_path, names))


def test_a_missing_or_copied_validation_split_comes_from_training(tmp_path):
    rows = known_rows(0)
    for name, split in (("train", "train"), ("test", "test"), ("dev", "test")):
        write_rows(tmp_path / f"{name}.jsonl", rows[split])
        if split == "test":
            documents = documents_of(tmp_path)
            assert documents.identity["examples"] == {"train": 36, "validation": 4, "test": 7}
            assert all(passage.text.startswith("tr") for passage in documents.rows["validation"])


def test_held_out_text_moves_with_no_limit(hub, tmp_path):
    path = write_documents(tmp_path / "a.jsonl", texts(300))
    hub.put("dataset", "ada/text", {"train.jsonl": path.read_bytes()})
    packed = {"tokenizer": "bpe", "vocab_size": 270}
    limits = ({}, {"num_documents": 100}, {"num_documents": 200}, {"train_tokens": 500})
    tasks = [loaded(data, **packed, **limit) for data in (path, "ada/text") for limit in limits]
    assert len({task.measures["test"].text_sha256 for task in tasks}) == 1
    assert [task.identity["examples"]["train"] for task in tasks[1:3]] == [100, 200]
    sources = (source_of(path, vocab_size=99, num_sentences=n) for n in (50, 200))
    assert len({source.validation.ids.offsets.tobytes() for source in sources}) == 1


@pytest.mark.parametrize("suffix", [".txt", ".jsonl"])
def test_a_corpus_and_its_reversal_hold_out_the_same_sentences(suffix, tmp_path):
    generator = random.Random(0)
    sentences = [generator.choices("abcdefghij", k=generator.randint(6, 30)) for _ in range(300)]
    held_out = []
    for step in (1, -1):
        rows = [{"text": " ".join(words[::step])} for words in sentences]
        documents = documents_of(write_rows(tmp_path / f"{step}{suffix}", rows))
        held_out.append(
            sorted(passage.text.split()[::step] for passage in documents.rows["validation"])
        )
    assert held_out[0] == held_out[1]


def test_anagrams_are_held_out_one_by_one():
    strings = [f"{n:010b}" for n in range(1024)]
    places = hold_out_texts(strings, "")
    fives = [place for text, place in zip(strings, places, strict=True) if text.count("1") == 5]
    assert [fives.count(place) for place in (1, 2)] == pytest.approx([25, 25], abs=6)


def test_a_hub_dataset_is_scored_on_its_test_split_and_serves_every_task(hub, tmp_path):
    rows = known_rows(0)
    files = {f"{s}.jsonl": write_rows(tmp_path / f"d/{s}.jsonl", rows[s]) for s in SPLITS}
    hub.put("dataset", "ada/rows", {name: path.read_bytes() for name, path in files.items()})
    model = save_decoder("gpt2", tmp_path / "model")
    assert evaluate_run(model, "ada/rows", task="lm") == evaluate_run(
        model, tmp_path / "d", task="lm"
    )
    for reader in ("pretrain", "lm", "classify"):
        streamed, local = (read(reader, data)[0] for data in ("ada/rows", tmp_path / "d"))
        if reader == "pretrain":  # a stream stays in its own order
            streamed["train"].sort()
            local["train"].sort()
        assert streamed == local


def test_rows_may_be_arrays_of_integers(tmp_path):
    rows = [[n, n + 1, 7] for n in range(20)]
    (tmp_path / "a.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (tmp_path / "a.json").write_text(json.dumps(rows))
    for name in ("a.jsonl", "a.json"):
        documents = documents_of(tmp_path / name)
        read_texts = {passage.text for split in SPLITS for passage in documents.rows[split]}
        assert read_texts == {" ".join(map(str, row)) for row in rows}
