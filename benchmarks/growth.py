"""Measures time and memory, once each, at ten times the vocabulary, the corpus and the steps."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import Options, Ratio, Work, alone
from benchmarks.pretraining import update
from tilt_hf import pretrain
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.data.load import open_source
from tilt_hf.synthetic.registry import get_language

SENTENCES = 128_000  # what the default preset trains on
WORDS, STEPS = 32_000, 1000


def vocabulary(folder: Path, times: int) -> Work:
    return update("Transformer", "ours", words=WORDS * times)


def corpus(folder: Path, times: int) -> Work:
    os.environ["TILT_HF_CACHE"] = str(folder)
    given = {"source": folder / f"{times}.txt", "tokenization": "given", "vocab_size": 32_000}
    settings = PretrainConfig.preview(**given)
    return lambda _: len(open_source(settings).words)


def steps(folder: Path, times: int) -> Work:
    """Return a pretraining run with small batches, in which a memory leak would be visible."""
    settings = {"preset": "tiny", "max_steps": STEPS * times, "batch_size": 2, "quiet": True}
    settings |= {"validation_sentences": 100, "use_cpu": True}
    return lambda _: len(pretrain(output_dir=folder / f"run{times}", **settings).metrics)


def run(options: Options) -> Iterator[Ratio]:
    language = get_language("zipf")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for times in (1, 10):
            with (folder / f"{times}.txt").open("w") as file:
                for start in range(0, SENTENCES * times, SENTENCES // 8):
                    rows = language.rows("train", start, start + SENTENCES // 8)
                    file.writelines(row["text"] + "\n" for row in rows)
        for build, work, usual, rounds in (
            (vocabulary, "an update over 320,000 words", "32,000", 2),
            (corpus, "reading 1,280,000 sentences", "128,000", 1),
            (steps, "a run of 10,000 steps", "1,000", 1),
        ):
            large, small = (alone(build, folder, times, rounds=rounds) for times in (10, 1))
            for unit, *figures in zip(("s", "MB"), large, small, strict=True):
                yield Ratio(work, usual, *figures, unit, 10, lower_is_better=True)
