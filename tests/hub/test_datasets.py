import json
import re
import sys

import pytest
from datasets import load_dataset
from huggingface_hub import DatasetCard

from tests.helpers import BIN, ROOT, python, run
from tilt_hf import load_artlang
from tilt_hf.cli.main import main
from tilt_hf.data.generated import artlang
from tilt_hf.synthetic.registry import PUBLISHED_NAMES

SMALL = ["--num_sentences=25", "--num_held_out=4", "--vocab_size=40"]


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(artlang, "_SHARD_SENTENCES", 10)


def local_rows(name, num_sentences=25):
    splits = load_artlang(
        name, num_sentences=num_sentences, num_held_out=4, vocab_size=40, streaming=True
    )
    return {split: list(rows) for split, rows in splits.items()}


def push(*more):
    return main(["push", "artlang", "ada/artlang", *SMALL, *more])


def files(hub):
    return hub.repos["dataset", "ada/artlang"].files()


def test_pushed_configs_load_without_tilt_hf_and_equal_the_builder(hub, tmp_path):
    assert push() == 0
    assert push("--configs", "zipf", "--num_sentences=12") == 0  # fewer shards than before
    card = files(hub)["README.md"].decode()
    assert {config["config_name"] for config in DatasetCard(card).data["configs"]} == set(
        PUBLISHED_NAMES
    )
    assert all(f"## {title}" in card for title in ("Features", "Configs", "Statistics", "Examples"))
    code = """
import json, sys
sys.modules["tilt_hf"] = None
import datasets
datasets.config.USE_PARQUET_EXPORT = False
exec(sys.argv[1])
loads = [datasets.load_dataset("ada/artlang", name, streaming=streaming)
         for name in (None, "zipf", "log_linear_flat_dependency") for streaming in (False, True)]
print(json.dumps([{split: list(rows) for split, rows in splits.items()} for splits in loads]))
"""
    snippet = re.search("```python\n(.*?)```", card, re.S)[1]
    loaded = python(code, snippet, cwd=tmp_path, env={"HF_HOME": str(tmp_path), "HF_TOKEN": None})
    expected = [
        local_rows("zipf_nesting_dependency"),
        local_rows("zipf", 12),
        local_rows("log_linear_flat_dependency"),
    ]
    assert loaded[::2] == loaded[1::2] == expected


def test_an_interrupted_push_resumes(hub, capsys):
    hub.faults["preupload"] = [None] * 8 + [400]  # the first config has five shards and a commit
    assert push("--configs", "zipf", "uniform") == 2
    assert {name.partition("/")[0] for name in files(hub)} == {"zipf", "README.md", "tilt_hf.json"}
    assert hub.served.count("lfs_put") == 7
    assert push("--configs", "zipf", "uniform") == 0
    assert "zipf: already" in capsys.readouterr().out
    assert (
        hub.served.count("lfs_put") == 10 == sum(name.endswith(".parquet") for name in files(hub))
    )


def test_a_config_that_is_not_ours_is_kept(hub):
    card = "---\nlicense: cc0-1.0\nconfigs:\n- config_name: mine\n  data_files: mine.csv\n---\n"
    hub.put("dataset", "ada/artlang", {"README.md": card.encode(), "mine.csv": b"a\n1\n"})
    hub.faults["commit"] = [412]
    assert push("--configs", "zipf") == 0
    data = DatasetCard(files(hub)["README.md"].decode()).data
    assert [config["config_name"] for config in data["configs"]] == ["mine", "zipf"]
    assert (data.license, "mine.csv" in files(hub)) == ("cc0-1.0", True)


def test_the_script_builds_the_repository_or_publishes_it(hub, tmp_path):
    script = [sys.executable, "dataset_scripts/artlang.py", *SMALL, "--configs", "zipf", "uniform"]
    run(*script, "--output_dir", tmp_path / "artlang")
    assert (
        list(load_dataset(str(tmp_path / "artlang"), "uniform")["test"])
        == local_rows("uniform")["test"]
    )
    run(*script, "--namespace", "ada", "--private")
    assert hub.repos["dataset", "ada/artlang"].private
    shard = "zipf/train-00000-of-00001.parquet"
    assert files(hub)[shard] == (tmp_path / "artlang" / shard).read_bytes()


def export(folder, *more):
    return main(["export", "zipf_flat_dependency", "--output_dir", str(folder), *SMALL, *more])


def test_each_export_format_holds_the_builders_rows(tmp_path):
    expected = local_rows("zipf_flat_dependency")
    assert [export(tmp_path / kind, "--format", kind) for kind in ("parquet", "jsonl", "text")] == [
        0
    ] * 3
    for split, rows in expected.items():
        assert list(load_dataset(str(tmp_path / "parquet"))[split]) == rows
        lines = (tmp_path / f"jsonl/{split}.jsonl").read_text().splitlines()
        assert list(map(json.loads, lines)) == rows
        assert (tmp_path / f"text/{split}.txt").read_text() == "".join(
            f"{r['text']}\n" for r in rows
        )


def test_an_export_resumes_and_overwrites_nothing(tmp_path, capsys):
    assert export(tmp_path) == 0
    shard = tmp_path / "train-00001-of-00003.parquet"
    content = shard.read_bytes()
    shard.unlink()
    assert export(tmp_path) == 0
    assert shard.read_bytes() == content
    assert export(tmp_path, "--seed=1") == 2
    assert "seed" in capsys.readouterr().err

    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/test.txt").write_text("mine")
    assert export(tmp_path / "mine", "--format=text") == 2
    assert (tmp_path / "mine/test.txt").read_text() == "mine"


def test_the_stand_in_works_elsewhere_and_does_not_hide_the_package(tmp_path):
    run(BIN / "tilt-hf", "stand-in", cwd=tmp_path)
    code = """
import json
from datasets import load_dataset
row = list(load_dataset("tilt_hf/artlang", "uniform", split="test", streaming=True))[0]
import tilt_hf
print(json.dumps([row, tilt_hf.__file__]))
"""
    row, package = python(code, cwd=tmp_path)
    assert row == next(iter(load_artlang("uniform", "test", streaming=True)))
    assert package == str(ROOT / "tilt_hf/__init__.py")
    assert main(["stand-in", str(tmp_path)]) == 0
    (tmp_path / "tilt_hf/artlang/README.md").write_text("mine")
    assert main(["stand-in", str(tmp_path)]) == 2


def test_more_files_than_the_hub_takes_are_refused_before_any_upload(hub, capsys):
    assert main(["push", "artlang", "ada/many", "--configs=zipf", "--num_sentences=100000"]) == 2
    assert re.search("10,000.*num_sentences", capsys.readouterr().err)
    assert not hub.blobs


def test_a_replaced_card_lists_the_configs_again(hub):
    assert push("--configs", "zipf") == 0
    shards = {name for name in files(hub) if name.endswith(".parquet")}
    hub.put("dataset", "ada/artlang", {"README.md": b"# Mine"})
    assert push("--configs", "zipf") == 0
    assert hub.served.count("lfs_put") == len(shards)  # Nothing was uploaded twice.
    card = DatasetCard(files(hub)["README.md"].decode()).data
    assert [config["config_name"] for config in card["configs"]] == ["zipf"]
    assert all(split["num_bytes"] > 0 for split in card["dataset_info"]["splits"])
    assert shards <= files(hub).keys()
