import gc
import os
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.hub_server import Hub
from tilt_hf.errors import _PRINTED

# Set these before torch or a Hugging Face library reads them. Subprocesses inherit them.
_CACHE = tempfile.TemporaryDirectory(prefix="tilt_hf-tests-")
_HUB = Hub()
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HOME"] = _CACHE.name
os.environ["HF_ENDPOINT"] = _HUB.url  # No test may reach the real Hub.
os.environ["HF_HUB_DISABLE_XET"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
for _name in ("TILT_HF_CACHE", "HF_TOKEN", "HF_DATASETS_CACHE", "HF_HUB_CACHE", "HF_HUB_OFFLINE"):
    os.environ.pop(_name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.helpers")


def pytest_collection_modifyitems(items):
    """Start the slowest test files first, so that no worker is left to finish alone."""
    longest = ("test_launches.py", "test_gpu_day.py", "test_drivers.py", "test_installed.py")
    items.sort(key=lambda item: (*longest, item.path.name).index(item.path.name))


def pytest_runtest_setup():
    """Freeze existing objects, so that each `Trainer`'s garbage collection skips the libraries."""
    gc.freeze()
    _PRINTED.clear()


@pytest.fixture(scope="session")
def shared_data():
    """Return a function that finds a file or folder under TILT_HF_DATA, or skips the test."""

    def find(name):
        root = os.environ.get("TILT_HF_DATA")
        if not root or not (Path(root) / name).exists():
            pytest.skip(f"needs {name} in the folder that TILT_HF_DATA names")
        return Path(root) / name

    return find


@pytest.fixture
def hub(monkeypatch):
    """Return the local stand-in for the Hub, emptied, with the test user `ada` logged in."""
    for state in (_HUB.repos, _HUB.blobs, _HUB.faults, _HUB.served):
        state.clear()
    monkeypatch.setenv("HF_TOKEN", "hf_ada")
    # The Parquet export would send a request to another host.
    monkeypatch.setattr("datasets.config.USE_PARQUET_EXPORT", False)
    return _HUB


@pytest.fixture
def in_process(monkeypatch):
    """Make studies do their runs in this process, for tests that are not about workers."""
    from tests.study.tools import run_in_process

    run_in_process(monkeypatch)


@pytest.fixture
def brief_lessons(monkeypatch):
    """Make `warm_start` pretrain in this process, and accept a model that cannot copy yet."""
    from tilt_hf import pretrain

    monkeypatch.setattr("tilt_hf.warmstart.lessons.teach", pretrain)
    monkeypatch.setattr("tilt_hf.warmstart.lessons.LEAST_COPY_GAIN", -1)


@pytest.fixture(scope="session")
def treebank(tmp_path_factory):
    """Return a folder of CoNLL-U files with simple trees that a tiny parser can learn."""
    generator = random.Random(0)
    folder = tmp_path_factory.mktemp("treebank")

    def phrase(start, head, relation):
        words = [generator.choice(["the", "a"])] + ["big"] * generator.randrange(3)
        noun = start + len(words)
        rows = [
            (word, "ADJ", noun, "amod") if word == "big" else (word, "DET", noun, "det")
            for word in words
        ]
        return [*rows, (generator.choice(["cat", "Dog", "café", "owl"]), "NOUN", head, relation)]

    def sentence(number):
        rows = phrase(1, None, "nsubj:pass")
        verb = len(rows) + 1
        rows[-1] = (*rows[-1][:2], verb, rows[-1][3])
        rows += [(generator.choice(["sees", "likes"]), "VERB", 0, "root")]
        rows += [*phrase(verb + 1, verb, "obj"), (".", "PUNCT", verb, "punct")]
        lines = [f"# sent_id = {number}", f"# text = {' '.join(row[0] for row in rows)}"]
        lines += [
            "{}\t{}\t_\t{}\t_\t_\t{}\t{}\t_\t_".format(i, *row) for i, row in enumerate(rows, 1)
        ]
        return "\n".join(lines) + "\n\n"

    for split, size in (("train", 96), ("dev", 21), ("test", 23)):
        (folder / f"{split}.conllu").write_text("".join(map(sentence, range(size))), "utf-8")
    return folder


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """Return a folder with three small text files, one for each split, of nested brackets."""
    from tilt_hf.synthetic.registry import get_language

    language = get_language("zipf_nesting_dependency", vocab_size=30, lengths="2-14", seed=9)
    folder = tmp_path_factory.mktemp("corpus")
    for split, size in (("train", 200), ("validation", 31), ("test", 37)):
        lines = [row["text"] for row in language.rows(split, 0, size)]
        (folder / f"{split}.txt").write_text("\n".join(lines) + "\n")
    return folder


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """Return a function that gives a short pretraining run for an encoder and an objective."""
    from tests.helpers import MICRO_PRETRAIN
    from tilt_hf import pretrain

    root = tmp_path_factory.mktemp("pretrained")

    def run(encoder="transformer", objective="clm"):
        folder = root / f"{encoder}-{objective}"
        return pretrain(output_dir=folder, encoder=encoder, objective=objective, **MICRO_PRETRAIN)

    return run
