"""Counts the extra arithmetic that a GPU does when batches are padded to a few fixed shapes."""

from collections.abc import Iterator

import numpy as np
import torch

from benchmarks.measure import Options, Ratio
from tilt_hf import TiltConfig
from tilt_hf.adapters import adapter_for
from tilt_hf.adapters.shapes import BatchSize
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.load import load_target
from tilt_hf.tasks.language_modelling import LanguageModelling
from tilt_hf.tasks.parsing import Parsing
from tilt_hf.training.transfer.run_trainer import TrainingOrder, batch_sizes

TASKS, STEPS = {"lm": LanguageModelling, "parse": Parsing}, 5000


def run(options: Options) -> Iterator[Ratio]:
    for name, kind in TASKS.items():
        settings = TransferConfig(model="scratch", output_dir="unused", task=name, preset="paper")
        task = kind.load(
            load_target(settings),
            settings,
            adapter_for(TiltConfig(bidirectional=not kind.is_lm)),
            None,
        )
        order = TrainingOrder(task, settings, STEPS)
        rows = np.reshape([order[index] for index in range(len(order))], (STEPS, -1))
        batches = task.lengths["train"][rows] + task.added_tokens
        sizes = [BatchSize(batch, (batch.sum() - len(batch)) * kind.is_lm) for batch in batches]
        for encoder in ("transformer", "lstm"):
            adapter = adapter_for(TiltConfig(encoder=encoder, vocab_size=len(task.tokenizer)))
            sample = batch_sizes(task, settings, STEPS, settings.batch_size)
            shapes = adapter.shapes(sample, task.longest, torch.device("cuda"), False)
            padded = [shapes.of(size) for size in sizes]
            unpadded = [(len(b), b.max(), b.sum(), targets) for b, targets in sizes]
            costs = (shapes.cost(np.array(each)).mean() for each in (padded, unpadded))
            work = f"{name}, {encoder}, in {len(set(padded))} shapes"
            yield Ratio(work, "each batch in its own shape", *costs, "tokens' work", 1 / 0.9, True)
