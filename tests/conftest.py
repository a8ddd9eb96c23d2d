import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

# Before torch or any Hugging Face library reads them. Subprocesses inherit them.
_CACHE = tempfile.TemporaryDirectory(prefix="tilt_hf-tests-")
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HOME"] = _CACHE.name
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
for _name in ("TILT_HF_CACHE", "HF_TOKEN", "HF_DATASETS_CACHE", "HF_HUB_CACHE"):
    os.environ.pop(_name, None)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.helpers")


@pytest.fixture(scope="session")
def shared_data():
    """A function from a name to that file or folder under TILT_HF_DATA."""

    def find(name):
        root = os.environ.get("TILT_HF_DATA")
        if not root or not (Path(root) / name).exists():
            pytest.skip(f"needs {name} in the folder that TILT_HF_DATA names")
        return Path(root) / name

    return find


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """A folder of three small text files, in a language with something to learn."""
    from tilt_hf.synthetic.registry import get_language

    language = get_language("zipf_nesting_dependency", vocab_size=30, lengths="2-14", seed=9)
    folder = tmp_path_factory.mktemp("corpus")
    for split, size in (("train", 200), ("validation", 31), ("test", 37)):
        lines = [row["text"] for row in language.rows(split, 0, size)]
        (folder / f"{split}.txt").write_text("\n".join(lines) + "\n")
    return folder


@pytest.fixture(scope="session")
def pretrained(tmp_path_factory):
    """A function from an encoder and an objective to a finished run of a few steps."""
    from tests.helpers import MICRO_PRETRAIN
    from tilt_hf import pretrain

    root = tmp_path_factory.mktemp("pretrained")

    def run(encoder="transformer", objective="clm"):
        folder = root / f"{encoder}-{objective}"
        return pretrain(output_dir=folder, encoder=encoder, objective=objective, **MICRO_PRETRAIN)

    return run
