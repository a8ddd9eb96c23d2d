"""Times reading a user's files into token ids, against `datasets` with `tokenizers`.

Ours is all that a run does with its data before the first step, so it includes the digests and the
check for overlap. Theirs loads, splits and tokenizes. Times are CPU time on one thread. Each
reading has a new process, which first reads a small file so that no import is timed.
"""

import csv
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from benchmarks.measure import Options, Ratio, in_new_process, peak_megabytes
from tilt_hf import PretrainConfig, TransferConfig, load_artlang
from tilt_hf.data.load import open_source
from tilt_hf.errors import collecting_notes
from tilt_hf.training.transfer.start import load_task, open_starting_point

MODEL = "google/bert_uncased_L-2_H-128_A-2"
ROWS, CHARACTERS = 10_000, 7_000_000  # at the usual size
VOCABULARY, STREAMED = 8192, 128_000
_LANGUAGE = "zipf_nesting_dependency"

Reading = Callable[[Path], object]
Builder = Callable[[str], Reading]  # opens the model, which is not timed


def sentences(seed: int = 0) -> Iterator[str]:
    """Yield tokenized sentences of made-up words, with the lengths and frequencies of prose."""
    generator = np.random.default_rng(seed)
    syllables = [first + second for first in "bcdfghklmnprstvw" for second in "aeiou"]
    lengths = np.log10(np.arange(10, 50_010)).astype(int)
    words = np.array(["".join(generator.choice(syllables, length)) for length in lengths], object)
    weights = 1 / np.arange(1, len(words) + 1)
    while True:
        drawn = iter(generator.choice(words, 40_000, p=weights / weights.sum()))
        for length in generator.integers(8, 40, 1000):
            yield " ".join(islice(drawn, length)).capitalize() + " ."


def write_table(path: Path, size: float) -> None:
    with path.open("w", newline="") as file:
        rows = enumerate(islice(sentences(), round(ROWS * size)))
        csv.writer(file).writerows([("text", "label"), *((text, n % 2) for n, text in rows)])


def write_lines(sentences_a_line: int, path: Path, size: float) -> None:
    remaining = sentences()
    with path.open("w") as file:
        written = 0
        while written < CHARACTERS * size:
            written += file.write(" ".join(islice(remaining, sentences_a_line)) + "\n")


def our_target(model: str, **settings: Any) -> Reading:
    start = open_starting_point(TransferConfig.preview(model=model, **settings | {"data": "."}))
    return lambda path: load_task(TransferConfig.preview(model=model, data=path, **settings), start)


def our_table(model: str) -> Reading:
    return our_target(model, task="classify")


def our_subwords(_: str) -> Reading:
    return our_target("scratch", tokenizer="bpe", vocab_size=VOCABULARY)


def our_words(_: str) -> Reading:
    settings = {"tokenization": "given", "vocab_size": VOCABULARY, "whole_corpus": True}
    return lambda path: open_source(PretrainConfig.preview(source=path, **settings))


def _loaded(kind: str, path: Path) -> datasets.DatasetDict:
    cache = os.environ["TILT_HF_CACHE"]
    rows = datasets.load_dataset(kind, data_files=str(path), split="train", cache_dir=cache)
    return rows.train_test_split(0.2, seed=0)


def _with_ids(splits: datasets.DatasetDict, tokenizer: PreTrainedTokenizerFast) -> object:
    only_ids = {"return_attention_mask": False, "return_token_type_ids": False}
    return splits.map(lambda rows: tokenizer(rows["text"], **only_ids), batched=True)


def stock_table(model: str) -> Reading:
    tokenizer = AutoTokenizer.from_pretrained(model)
    return lambda path: _with_ids(_loaded("csv", path), tokenizer)


def _stock_text(tokenizer: Tokenizer, trainer: trainers.Trainer, path: Path) -> object:
    splits = _loaded("text", path)
    tokenizer.train_from_iterator((rows["text"] for rows in splits["train"].iter(1000)), trainer)
    return _with_ids(splits, PreTrainedTokenizerFast(tokenizer_object=tokenizer))


def stock_subwords(_: str) -> Reading:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options: Any = {"vocab_size": VOCABULARY, "initial_alphabet": alphabet, "show_progress": False}
    return lambda path: _stock_text(tokenizer, trainers.BpeTrainer(**options), path)


def stock_words(_: str) -> Reading:
    tokenizer = Tokenizer(models.WordLevel(unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    options: Any = {"vocab_size": VOCABULARY, "special_tokens": ["<unk>"], "show_progress": False}
    return lambda path: _stock_text(tokenizer, trainers.WordLevelTrainer(**options), path)


def _timed(build: Builder, model: str, path: Path, cache: str) -> tuple[float, float]:
    """Return the CPU seconds of reading `path`, and the megabytes that it adds to the peak."""
    os.environ |= {"TILT_HF_CACHE": cache, "TOKENIZERS_PARALLELISM": "false"}
    pa.set_cpu_count(1)
    datasets.disable_progress_bars()
    read = build(model)
    with collecting_notes():
        read(path.with_stem("small"))
        began, peak = time.process_time(), peak_megabytes()
        read(path)
    return time.process_time() - began, max(1, peak_megabytes() - peak)


def _compared(
    work: str, path: Path, ours: Builder, theirs: Builder, rounds: int
) -> Iterator[Ratio]:
    figures = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            turns = (ours, theirs, ours)  # our second reading comes from the cache
            figures.append([in_new_process(_timed, one, MODEL, path, cache) for one in turns])
    first, stock, repeat = np.median(figures, axis=0)
    ratio = partial(Ratio, against="datasets with tokenizers", lower_is_better=True)
    yield ratio(work, ours=first[0], theirs=stock[0], unit="s", target=1.2)
    yield ratio(work, ours=first[1], theirs=stock[1], unit="MB", target=1.2)
    yield ratio(f"{work}, from the cache", ours=repeat[0], theirs=stock[0], unit="s", target=0.1)


def _first_shuffled_row(folder: Path, rounds: int) -> Ratio:
    for number, shard in enumerate(
        load_artlang(_LANGUAGE, "train", num_sentences=STREAMED).iter(64_000)
    ):
        datasets.Dataset.from_dict(shard).to_parquet(folder / f"{number}.parquet", batch_size=8000)
    files = str(folder / "*.parquet")
    streams = (
        partial(load_artlang, _LANGUAGE, "train", streaming=True),
        partial(datasets.load_dataset, "parquet", data_files=files, split="train", streaming=True),
    )

    def seconds(stream: datasets.IterableDataset, seed: int) -> float:
        began = time.process_time()
        next(iter(stream.shuffle(seed=seed)))
        return time.process_time() - began

    times = [[seconds(stream(), seed) for stream in streams] for seed in range(rounds + 1)]
    ours, theirs = map(statistics.median, zip(*times[1:], strict=True))
    return Ratio("the first row of a shuffled stream", "local Parquet", ours, theirs, "s", 2, True)


def run(options: Options) -> Iterator[Ratio]:
    works = (
        ("a CSV of {rows:,} labelled rows", "csv", write_table, our_table, stock_table),
        ("{mb} MB with a new BPE", "txt", partial(write_lines, 5), our_subwords, stock_subwords),
        ("{mb} MB as a source of words", "txt", partial(write_lines, 1), our_words, stock_words),
    )
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for work, suffix, write, ours, theirs in works:
            write(folder / f"small.{suffix}", max(0.02, 50 / ROWS))
            for size, rounds in ((1, options.rounds), (10, 1 + options.rounds // 3)):
                write(path := folder / f"data.{suffix}", size)
                named = work.format(rows=ROWS * size, mb=CHARACTERS * size // 10**6)
                yield from _compared(named, path, ours, theirs, rounds)
        yield _first_shuffled_row(folder, options.rounds)
