"""A run that is interrupted and resumed ends bit for bit like one that was never interrupted.

`CASES` has a row for each kind of run. Real kills are tested in tests/faults/test_kills.py, and
resuming under several processes in test_launches.py.
"""

import json
import multiprocessing
import shutil
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
from transformers import EarlyStoppingCallback

from tests.helpers import (
    MICRO,
    MICRO_PRETRAIN,
    MICRO_SHAPE,
    history,
    interrupted_after,
    prefetching,
)
from tests.stock_models import save_stock_model
from tests.text_tools import texts, write_documents
from tilt_hf import evaluate_run, pretrain, transfer

SAVED_FILES = ("model.safetensors", "config.json", "generation_config.json", "tokenizer.json")


@dataclass(frozen=True)
class Case:
    """A kind of run, and the steps after which it is interrupted.

    Attributes:
        base: The name of the function in the fixture `base_settings` that gives its model and data.
        settings: The settings that it adds to those.
        stops: The steps after which the run is interrupted, one after another.
        save_steps: How often the run saves a checkpoint.
        always_saves: Whether the uninterrupted run and the last resumption have `save_steps` too.
        prefetches: Whether the interrupted run, and only that one, prefetches its batches.
        loses_cache: Whether the cache is deleted before the last resumption.
        callbacks: A function that returns new callbacks for each call.
        check: A function that checks the uninterrupted run.
    """

    base: str
    settings: dict
    stops: tuple[int, ...]
    save_steps: int
    always_saves: bool = True
    prefetches: bool = False
    loses_cache: bool = False
    callbacks: Callable = list
    check: Callable | None = None


def early_stopping():
    return [EarlyStoppingCallback(early_stopping_patience=3, early_stopping_threshold=100)]


def check_stopped_early(run):
    assert run.results["compute"]["steps"] == 8


def check_corpus_scores(run):
    assert evaluate_run(run.output_dir) == run.metrics
    assert "optimal_loss" not in run.metrics


def check_new_tokenizer(run):
    assert run.results["body"]["vocab_size"] == 60
    assert "w1" in json.loads((run.output_dir / "tokenizer.json").read_text())["model"]["vocab"]


DROPOUT = {"dropout": 0.2}
ACCUMULATING = {"dropout": 0.1, "gradient_accumulation_steps": 2}
EARLY_STOPPING = {"callbacks": early_stopping, "check": check_stopped_early}
CASES = {
    **{
        f"pretrain-{encoder}-{objective}": Case(
            "language", DROPOUT | {"encoder": encoder, "objective": objective}, (3, 9), 3
        )
        for encoder in ("transformer", "lstm")
        for objective in ("clm", "mlm")
    },
    **{
        f"pretrain-corpus-{objective}": Case(
            "text", {"objective": objective}, (5,), 5, always_saves=False, check=check_corpus_scores
        )
        for objective in ("clm", "mlm")
    },
    "pretrain-new-tokenizer": Case(
        "bert",
        {"new_tokenizer": True},
        (3,),
        3,
        always_saves=False,
        loses_cache=True,
        check=check_new_tokenizer,
    ),
    "pretrain-early-stopping": Case("language", {"eval_steps": 2}, (4,), 4, **EARLY_STOPPING),
    "pretrain-prefetching": Case(
        "language", ACCUMULATING | {"objective": "mlm"}, (5,), 5, prefetches=True
    ),
    "lm-transformer": Case("lm", DROPOUT | {"max_steps": 40}, (9, 27), 9),
    "lm-lstm": Case("lstm_lm", DROPOUT | {"max_steps": 40}, (9, 27), 9),
    "lm-early-stopping": Case("lm", {"eval_steps": 2}, (4,), 4, **EARLY_STOPPING),
    "lm-prefetching": Case("lm", ACCUMULATING, (5,), 5, prefetches=True),
    "lm-learning-rates": Case("random_lm", {"learning_rates": [2e-2, 1e-5]}, (4, 8), 4),
    "packed-adamw": Case("packed", {"optimizer": "adamw"}, (5,), 5),
    "packed-muon": Case("packed", {"optimizer": "muon"}, (5,), 5),
    "parse": Case("parse", DROPOUT | {"max_steps": 20, "logging_steps": 1}, (14,), 7),
    "parse-prefetching": Case("parse", ACCUMULATING, (5,), 5, prefetches=True),
}


@pytest.fixture
def base_settings(pretrained, corpus, treebank, tmp_path):
    """Return functions, by name, that prepare a model and data, and return the run's settings."""

    def text_file():
        path = tmp_path / "text.txt"
        path.write_text("".join(f"w{row % 7} w{row % 11} a b c n{row}\n" for row in range(100)))
        return path

    def bert():
        sizes = {"vocab_size": 60, "validation_sentences": 21, "max_length": 12, "max_steps": 6}
        architecture = save_stock_model("bert", tmp_path / "bert")
        return MICRO | sizes | {"architecture": architecture, "source": text_file()}

    def packed():
        data = write_documents(tmp_path / "documents.jsonl", texts(50))
        packing = {"tokenizer": "bpe", "vocab_size": 280, "pack_length": 16}
        return MICRO | MICRO_SHAPE | packing | {"model": "scratch", "data": data}

    def parse():
        return MICRO | {"model": pretrained(objective="mlm"), "task": "parse", "data": treebank}

    return {
        "language": lambda: MICRO_PRETRAIN,
        "text": lambda: MICRO_PRETRAIN | {"source": text_file()},
        "bert": bert,
        "lm": lambda: MICRO | {"model": pretrained(), "data": corpus},
        "lstm_lm": lambda: MICRO | {"model": pretrained("lstm"), "data": corpus},
        "random_lm": lambda: MICRO | {"model": "random", "data": corpus},
        "packed": packed,
        "parse": parse,
    }


def saved_files(run):
    paths = (run.output_dir / name for name in SAVED_FILES)
    return {path.name: path.read_bytes() for path in paths if path.exists()}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_resumed_run_equals_an_uninterrupted_one(case, base_settings, tmp_path, monkeypatch):
    if case.loses_cache:
        monkeypatch.setenv("TILT_HF_CACHE", str(tmp_path / "cache"))
    settings = base_settings[case.base]() | case.settings
    command = transfer if "model" in settings else pretrain

    def train(name, saves):
        saving = {"save_steps": case.save_steps} if saves else {}
        return command(output_dir=tmp_path / name, callbacks=case.callbacks(), **settings | saving)

    whole = train("whole", case.always_saves)
    if case.check:
        case.check(whole)

    threads = threading.active_count()
    with prefetching() if case.prefetches else nullcontext():
        for step in case.stops:
            with interrupted_after(step):
                train("resumed", True)
            assert not multiprocessing.active_children()
        if case.loses_cache:
            shutil.rmtree(tmp_path / "cache")
        resumed = train("resumed", case.always_saves)
    if case.prefetches:
        assert (multiprocessing.active_children(), threading.active_count()) == ([], threads)

    assert "model.safetensors" in saved_files(whole)
    assert saved_files(resumed) == saved_files(whole)
    assert resumed.metrics == whole.metrics
    for name in ("steps", "tokens"):
        assert resumed.results["compute"][name] == whole.results["compute"][name]
    if case.always_saves:  # Each checkpoint adds an entry to the log.
        assert history(resumed.output_dir, "loss") == history(whole.output_dir, "loss")
    assert not list(resumed.output_dir.glob("*checkpoint*"))
