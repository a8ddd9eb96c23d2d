"""These tests cover what a first run on a GPU or a cluster needs, as far as a CPU can show it."""

import fsspec
import pyarrow.parquet
import pytest

from tests.helpers import MICRO_PRETRAIN, cli, flags
from tests.study.tools import micro_study
from tilt_hf import Study, corpus_lengths, pretrain
from tilt_hf.data.text import segmenting, sentences
from tilt_hf.errors import TiltError
from tilt_hf.hub.repo import Repo
from tilt_hf.storage import cache_folder
from tilt_hf.training.devices import gpu_problem

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.mark.parametrize(
    ("cards", "built_for", "torch_warning", "expected"),
    [
        ([("V100", (7, 0))], CUDA_13, "", "V100 (sm_70)"),
        ([("B200", (10, 0))], ["sm_80", "sm_90a"], "", "for a newer CUDA"),
        ([], [], "The NVIDIA driver on your system is too old", "driver"),
        ([("L4", (8, 9))], CUDA_13, "", None),
        ([("next", (13, 0))], CUDA_13, "", None),
        ([("MI300", (9, 4))], ["gfx942"], "", None),
    ],
)
def test_a_card_that_torch_cannot_use(cards, built_for, torch_warning, expected):
    problem = gpu_problem(1, cards, built_for, torch_warning)
    assert problem is None if expected is None else expected in problem


def test_a_run_names_its_device_and_precision(tmp_path):
    settings = flags(MICRO_PRETRAIN | {"quiet": False, "use_cpu": True, "output_dir": tmp_path})
    assert "on the CPU in fp32: 12 steps" in cli("pretrain", *settings).stderr


def test_an_interrupted_corpus_goes_on_where_it_was(tmp_path, corpus, monkeypatch):
    settings = MICRO_PRETRAIN | {"tokenization": "moses"}
    expected = pretrain(corpus, tmp_path / "whole", **settings).results
    monkeypatch.setenv("TILT_HF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(sentences, "_FIRST_CHUNK", 300)
    segment = segmenting.Segmenter.__call__
    chunks = []

    def counted(self, lines):
        chunks.append(tuple(lines))
        if len(chunks) == 4:
            raise KeyboardInterrupt
        return segment(self, lines)

    monkeypatch.setattr(segmenting.Segmenter, "__call__", counted)
    with pytest.raises(KeyboardInterrupt):
        pretrain(corpus, tmp_path / "run", **settings)
    resumed = pretrain(corpus, tmp_path / "run", **settings).results
    assert (resumed["source"], resumed["corpus"]) == (expected["source"], expected["corpus"])
    assert [chunks.count(chunk) for chunk in chunks[:4]] == [1, 1, 1, 2]
    assert sum(corpus_lengths(corpus, num_sentences=7).values()) == 7


def test_corpora_are_built_before_any_job_is_queued(tmp_path, corpus, monkeypatch):
    monkeypatch.setenv("TILT_HF_CACHE", str(tmp_path / "cache"))
    built = []
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(
        "tilt_hf.study.executors.slurm.run_on_slurm",
        lambda *_: built.extend(cache_folder("corpora").glob("*/train.ids")),
    )
    study = micro_study(corpus, sources={"text": corpus}, slurm={"gpus_per_node": "a100:1"})
    Study(study, tmp_path / "study").run("slurm", quiet=True)
    assert len(built) == 1


def test_a_refusal_by_xet_is_named_and_not_retried(hub):
    tries = []

    def upload():
        tries.append(1)
        raise ConnectionError("Request error: HTTP status client error (403 Forbidden), domain: x")

    with pytest.raises(TiltError, match="no permission"):
        Repo("ada/model", "model", private=None, revision=None, token=None).retrying(upload)
    assert len(tries) == 1


def test_arrow_reads_a_generated_file_without_python():
    """Otherwise a half-read stream may abort the process, which `benchmarks.exits` measures."""
    with fsspec.open("tilt://v1/nilm/parity/test-00000.parquet") as file:
        assert isinstance(file, pyarrow.BufferReader)
        assert pyarrow.parquet.read_table(file).num_rows == 1000
