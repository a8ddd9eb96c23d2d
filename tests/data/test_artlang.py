import json
import shutil

import pytest
from datasets import load_dataset

from tests.helpers import ROOT, python
from tilt_hf import TiltError, load_artlang
from tilt_hf.data.filesystem import TiltFileSystem
from tilt_hf.data.generated.artlang import LanguageConfig
from tilt_hf.data.generated.stand_in import local_card
from tilt_hf.data.tokenizers import word_tokenizer
from tilt_hf.synthetic.registry import LANGUAGES, get_language


def test_the_literal_call_works_in_a_process_that_imported_only_datasets(tmp_path):
    code = """
import json
from datasets import load_dataset
name = "zipf_nesting_dependency"
streamed = list(load_dataset("tilt_hf/artlang", name, streaming=True)["test"])
stored = load_dataset("tilt_hf/artlang", name)
rows = [streamed[0], stored["test"][0], stored["train"][-1]]
print(json.dumps([stored.num_rows, rows]))
"""
    sizes, (streamed, stored, last) = python(code, env={"HF_HOME": str(tmp_path)})
    language = get_language("zipf_nesting_dependency")
    assert sizes == {"train": 1_280_000, "validation": 10_000, "test": 10_000}
    assert [streamed] == [stored] == language.rows("test", 0, 1)
    assert [last] == language.rows("train", 1_279_999, 1_280_000)


def test_a_full_config_has_the_papers_size():
    stream = load_dataset(str(ROOT / "tilt_hf/artlang"), "zipf_full", split="train", streaming=True)
    last_shard = stream.shard(stream.num_shards, stream.num_shards - 1)
    assert [next(iter(last_shard))] == get_language("zipf").rows("train", 12_736_000, 12_736_001)


def test_the_first_row_of_a_shuffled_stream_generates_few_others(monkeypatch):
    generated, table = [], LanguageConfig.table

    def counted(self, shard):
        generated.append(shard.stop - shard.start)
        return table(self, shard)

    monkeypatch.setattr(LanguageConfig, "table", counted)
    by_card = load_dataset(str(ROOT / "tilt_hf/artlang"), "zipf", split="train", streaming=True)
    for stream in (by_card, load_artlang("zipf", "train", streaming=True)):
        generated.clear()
        assert next(iter(stream.shuffle(seed=0)))["text"]
        assert 1000 <= sum(generated) < 30_000


def test_a_card_that_names_parquet_files_gives_the_same_rows():
    files = "tilt://v1/artlang/zipf/test-*.parquet"
    stream = load_dataset("parquet", data_files=files, split="train", streaming=True)
    assert list(stream.take(3)) == get_language("zipf").rows("test", 0, 3)


@pytest.mark.parametrize("repo", ["artlang", "nilm"])
def test_the_packaged_card_is_current(repo):
    assert (ROOT / f"tilt_hf/{repo}/README.md").read_text() == local_card(repo)


def test_the_filesystem_refuses_what_it_cannot_make():
    with pytest.raises(TiltError, match=r"\bv0\b"):
        TiltFileSystem().info("tilt://v0/artlang/zipf/train-00000.parquet")
    assert not TiltFileSystem().exists("tilt://v1/artlang/zipf/train-00020.parquet")


@pytest.mark.parametrize("name", LANGUAGES)
def test_rows_are_the_languages_and_ids_are_its_tokenizers(name):
    settings = {"vocab_size": 50, "seed": 4}
    language = get_language(name, **settings)
    rows = list(load_artlang(name, "train", num_sentences=20, streaming=True, **settings))
    assert rows == language.rows("train", 0, 20)
    tokenizer = word_tokenizer(language.words)
    for row in rows:
        assert tokenizer(row["text"], add_special_tokens=False).input_ids == row["input_ids"]
        assert tokenizer.decode([2, *row["input_ids"]]) == "<s> " + row["text"]


def test_a_changed_setting_never_meets_a_stale_cache(tmp_path):
    changes = [
        {},
        {"seed": 1},
        {"vocab_size": 10},
        {"lengths": 4},
        {"max_length": 9},
        {"zipf_exponent": 2},
        {"open_probability": 0.9},
        {"num_sentences": 6},
    ]
    loaded = [
        load_artlang(
            "zipf_nesting_dependency", "train", cache_dir=tmp_path, **{"num_sentences": 5} | c
        )
        for c in changes
    ]
    assert len({json.dumps(list(dataset)) for dataset in loaded}) == len(changes)


def test_a_changed_generator_never_meets_a_stale_cache(tmp_path):
    shutil.copytree(ROOT / "tilt_hf", tmp_path / "tilt_hf")
    code = "from tilt_hf import load_artlang as f; print(f('uniform', 'test')[0]['input_ids'])"
    before = python(code, cwd=tmp_path)
    samplers = tmp_path / "tilt_hf/synthetic/samplers.py"
    samplers.write_text(samplers.read_text().replace("below(draws, self.size)", "below(draws, 2)"))
    assert max(before) > 6 >= max(python(code, cwd=tmp_path))


def test_splits_slices_and_workers(tmp_path):
    options = {"num_sentences": 70_000, "num_held_out": 7, "lengths": 2, "cache_dir": tmp_path}
    every = load_artlang("zipf", num_proc=2, **options)
    assert every.num_rows == {"train": 70_000, "validation": 7, "test": 7}
    assert [every["train"][-1]] == get_language("zipf", lengths=2).rows("train", 69_999, 70_000)
    assert list(load_artlang("zipf", "test[2:4]", **options)) == list(every["test"])[2:4]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "zipff"}, r"'zipff'.*\bzipf\b"),
        ({"name": "zipf", "split": "valid"}, "'valid'.*validation"),
        ({"name": "zipf", "num_sentences": 0}, "num_sentences"),
        ({"name": "zipf", "sead": 0}, "'sead'.*seed"),
    ],
)
def test_mistakes(arguments, message):
    with pytest.raises(TiltError, match=message):
        load_artlang(**arguments)
