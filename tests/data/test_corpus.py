"""Natural sources."""

import gzip
import io
import json
import re
import tracemalloc
from collections import Counter

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from tests.helpers import MICRO, MICRO_PRETRAIN, interrupted_after
from tilt_hf import TiltError, corpus_lengths, evaluate_run, pretrain, transfer
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.data import load, tokenizers
from tilt_hf.data.load import open_source
from tilt_hf.data.text import segmenting
from tilt_hf.data.text.segmenting import Segmenter, guess_tokenization
from tilt_hf.tokens import SPECIAL_TOKENS

ENGLISH = 'Dr. Smith didn\'t pay $3.50, did he? "No & never," she said.'
JAPANESE = "猫が「はい。」と鳴いた。犬は走る"
LINES = [f"w{row % 7} w{row % 11} a b c n{row}" for row in range(100)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILT_HF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def source_of(path, **settings):
    return open_source(PretrainConfig(source=path, output_dir="unused", **settings))


def texts(source, ids):
    words = [*SPECIAL_TOKENS, *source.words]
    return [" ".join(words[token] for token in row) for row in ids.tolist()]


def written(path, lines=LINES):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines), "utf-8")
    return path


def parquet(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    return file.getvalue()


def test_the_three_tokenizations():
    assert Segmenter("moses")([ENGLISH]) == [
        ["Dr. Smith didn 't pay $ 3.50 , did he ?", '" No & never , " she said .']
    ]
    assert Segmenter("mecab")([JAPANESE]) == [["猫 が 「 はい 。 」 と 鳴い た 。", "犬 は 走る"]]
    assert Segmenter("given")(["a, <unk>  b.", "c"]) == [["a, <unk> b."], ["c"]]


def test_several_processes_give_the_sentences_of_one(monkeypatch):
    monkeypatch.setattr(segmenting, "_PARALLEL_CHARACTERS", 1)
    lines = [f"{number}. {ENGLISH}" for number in range(21)]
    assert Segmenter("moses").on_all_cores(lines) == Segmenter("moses")(lines)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (ENGLISH, "moses"),
        (JAPANESE, "mecab"),
        ("mr. <unk> is chairman of acme corp. in the u.s.", "given"),
        ("He said , and then left .", "given"),
        ("猫 が 鳴い た 。 犬 は 走る 。", "given"),
        ("C4 E4 G4 | C5", "given"),
    ],
)
def test_the_tokenization_is_guessed(text, expected):
    assert guess_tokenization([text]) == expected


def test_the_vocabulary_and_ids_equal_a_plain_count(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizers, "_BATCH_CHARACTERS", 70)
    lines = ["too short", "long " * 61, *["<mask> <s> a b c <unk>"] * 30, *LINES, *LINES]
    source = source_of(written(tmp_path / "a.txt", lines), vocab_size=1000)
    size = source.statistics["training_sentences"]
    train = texts(source, source.training(0, size))
    held_out = {line for line in LINES if line not in train}

    assert Counter(train) == dict.fromkeys(set(LINES) - held_out, 2) | {
        "<unk> <unk> a b c <unk>": 30
    }
    assert len(source.validation) == 20
    assert held_out == set(LINES[80:])
    counts = Counter(word for line in train for word in line.split() if word != "<unk>")
    assert source.words == sorted(counts, key=lambda word: (-counts[word], word))
    assert source_of(tmp_path / "a.txt", vocab_size=9).words == source.words[:9]
    counted = [source.statistics[name] for name in ("kept", "too_short", "too_long")]
    assert counted == [190, 1, 1]
    assert re.search(r"\b190\b.*\b1\b.*\b1\b", source.notes[1])
    second_epoch = texts(source, source.training(size, 2 * size))
    assert second_epoch != train
    assert sorted(second_epoch) == sorted(train)


def test_long_lines_can_be_split_instead_of_dropped(tmp_path):
    path = written(tmp_path / "a.txt", ["a " * 61, "a " * 180, "a " * 60])
    assert corpus_lengths(path) == {60: 1}
    assert corpus_lengths(path, split_long=True) == {30: 1, 31: 1, 60: 4}


def test_every_table_gives_the_same_corpus(tmp_path):
    rows = "".join(json.dumps({"body": line}) + "\n" for line in LINES)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(rows.encode()))
    (tmp_path / "a.parquet").write_bytes(parquet(body=LINES))
    written(tmp_path / "a.csv", ["body", *LINES])
    names = ("a.jsonl.gz", "a.parquet", "a.csv")
    digests = {source_of(tmp_path / name, text_column="body").identity["sha256"] for name in names}
    assert len(digests) == 1


def test_the_cache_follows_content_and_is_rebuilt_when_damaged(tmp_path, cache):
    first = source_of(written(tmp_path / "a.txt"))
    [ids] = cache.rglob("train.ids")
    built, expected = ids.stat().st_mtime_ns, first.training(0, 90).tolist()
    assert source_of(tmp_path / "a.txt").identity == first.identity
    assert ids.stat().st_mtime_ns == built
    ids.write_bytes(ids.read_bytes()[:-8])
    assert source_of(tmp_path / "a.txt").training(0, 90).tolist() == expected
    assert source_of(written(tmp_path / "a.txt", LINES[1:])).identity != first.identity


def test_memory_grows_by_a_few_numbers_for_each_line(tmp_path):
    def peak(size):
        lines = [f"a b c d {row % 300} {row // 300}" for row in range(size)]
        path = written(tmp_path / f"{size}.txt", lines)
        tracemalloc.start()
        source_of(path, vocab_size=50, validation_sentences=50).training(0, 128)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert peak(60_000) - peak(30_000) < 120 * 30_000


def test_wikipedia_and_any_hub_dataset_are_streamed(hub, tmp_path, monkeypatch):
    card = "---\nconfigs:\n- config_name: 20231101.es\n  data_files: 20231101.es/train-*\n---\n"
    articles = [
        " ".join(f"El Sr. Gato vio, sin duda, {n}{count} peces." for count in range(99))
        for n in "123"
    ]
    shard = {"20231101.es/train-00000-of-00001.parquet": parquet(text=articles)}
    hub.put("dataset", "wikimedia/wikipedia", {"README.md": card.encode()} | shard)
    written(tmp_path / "wikipedia_es/sample.txt")
    monkeypatch.setenv("TILT_HF_DATA", str(tmp_path))  # a sample there must not answer to the name
    source = source_of("wikipedia_es", max_steps=2, batch_size=8, validation_sentences=4)
    assert source.statistics["kept"] == 20
    assert texts(source, source.training(0, 1))[0].startswith("El Sr. Gato vio , sin duda ,")

    hub.put("dataset", "ada/notes", {"train.parquet": parquet(body=LINES)})
    online = source_of("ada/notes", text_column="body")
    local = source_of(written(tmp_path / "a.csv", ["text", *LINES]))
    assert online.identity["sha256"] == local.identity["sha256"]
    with pytest.raises(TiltError, match="--text_column body"):
        source_of("ada/notes")
    hub.faults["info"] = ["drop"] * 2  # once for each of the next two calls
    assert source_of("ada/notes", text_column="body").identity == online.identity
    with pytest.raises(TiltError, match=r"\bHub\b"):
        source_of("ada/notes", text_column="other")
    hub.put("dataset", "ada/notes", {"train.parquet": parquet(body=LINES[1:])})
    assert source_of("ada/notes", text_column="body").identity != online.identity


def test_only_the_sentences_that_a_run_needs_are_tokenized(tmp_path, monkeypatch):
    monkeypatch.setattr(load, "_MIN_SAMPLED_SENTENCES", 10)
    lines = [f"a b c d e n{row}" for row in range(500)]
    path, short = written(tmp_path / "a.txt", lines), {"max_steps": 5, "batch_size": 8}
    sampled, whole = source_of(path, **short), source_of(path, whole_corpus=True, **short)
    rows = [int(word[1:]) for word in sampled.words[5:]]
    assert len(rows) == sampled.identity["sampled_sentences"] == 40
    assert min(rows) < 100 < 300 < max(rows) < 400  # from all of the training text, and no other
    assert whole.statistics["training_sentences"] == 400
    assert whole.identity == source_of(path, max_steps=51, batch_size=8).identity
    assert whole.identity["sha256"] == source_of(path, num_sentences=999).identity["sha256"]


def test_a_run_that_began_on_a_whole_corpus_stays_on_it(tmp_path, monkeypatch):
    settings = MICRO_PRETRAIN | {"source": written(tmp_path / "a.txt"), "max_steps": 4}
    whole = pretrain(output_dir=tmp_path / "whole", **settings)
    with interrupted_after(2):
        pretrain(output_dir=tmp_path / "broken", save_steps=2, **settings)
    monkeypatch.setattr(load, "_MIN_SAMPLED_SENTENCES", 10)
    assert pretrain(output_dir=tmp_path / "broken", **settings).metrics == whole.metrics
    sampled = pretrain(output_dir=tmp_path / "sampled", **settings)
    assert sampled.results["corpus"]["training_sentences"] == 32
    for run in (whole, sampled):
        assert evaluate_run(run) == run.metrics


def test_a_dry_run_tokenizes_only_a_few_sentences(tmp_path, monkeypatch):
    monkeypatch.setattr("tilt_hf.data.pretraining.sources.PREVIEWED_SENTENCES", 7)
    assert re.search(r"\b7 sentences", str(pretrain(written(tmp_path / "a.txt"), dry_run=True)))


def test_a_language_takes_its_lengths_from_a_corpus(tmp_path):
    path = written(tmp_path / "a.txt", ["a " * 7, "b " * 7, "c " * 7, "d " * 80])
    source = source_of("zipf", lengths_from=path, max_length=90)
    assert source.identity["lengths"] == "7:3,80:1"
    assert np.unique(source.training(0, 99).lengths).tolist() == [7, 80]
    run = pretrain(
        "zipf", tmp_path / "run", lengths_from=path, tokenization="given", **MICRO_PRETRAIN
    )
    assert "--lengths 7:3" in " ".join(run.results["command"])
    path.unlink()
    assert evaluate_run(run.output_dir) == run.metrics


@pytest.mark.slow
def test_the_english_sample_has_its_published_histogram(shared_data):
    folder = shared_data("wikipedia_en")
    counts = json.loads((folder / "sentence_lengths.json").read_text())["counts"]
    assert corpus_lengths(folder) == {int(length): count for length, count in counts.items()}


@pytest.mark.parametrize(
    ("lines", "settings", "message"),
    [
        ([" "], {}, "a.txt.*empty"),
        ([*"abc"], {}, r"\b6 to 60\b.*\b0 sentences.*--min_length"),
        (["a " * 9] * 50, {}, r"a\.txt.* 1 "),
        (LINES, {"tokenization": "moses", "language": "xx"}, "'xx'.*--language"),
        (LINES, {"zipf_exponent": 2}, "zipf_exponent"),
        (LINES, {"source_split": "test"}, "split.*Hub"),
        (LINES, {"min_length": 70}, r"min_length\D*70.*max_length\D*60"),
    ],
)
def test_a_corpus_that_cannot_be_used(lines, settings, message, tmp_path):
    with pytest.raises(TiltError, match=message):
        source_of(written(tmp_path / "a.txt", lines), **settings)


def test_a_source_that_does_not_exist(hub):
    with pytest.raises(TiltError, match="ada/absent"):
        source_of("ada/absent")
    with pytest.raises(TiltError, match="wikipedia-en.*wikipedia_e"):
        source_of("wikipedia-en")


def test_a_transfer_is_never_scored_on_its_pretraining_text(corpus, tmp_path):
    settings = MICRO_PRETRAIN | {"min_length": 2}
    on_file = pretrain(corpus / "test.txt", tmp_path / "file", **settings)
    with pytest.raises(TiltError, match=r"\d%.*\btest\b|\btest\b.*\d%"):
        transfer(on_file, tmp_path / "leak", data=corpus, **MICRO)
    assert transfer(
        pretrain(corpus, tmp_path / "folder", **settings), tmp_path / "fine", data=corpus, **MICRO
    )
