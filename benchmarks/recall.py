"""Times training to 99% on MQAR with 64 tokens and 4 pairs, against a GPT-2 in `Trainer`.

Each side uses the best recipe that we found for it on seed 0, out of four for ours and eight for
GPT-2. With its default initialisation, GPT-2 did not learn the task under any of them. Our time
includes generating the rows, and GPT-2's does not. The rounds use the seeds 1, 2 and 3.

GPT-2 can take half an hour, so it is stopped once it has run for `TIME_LIMIT` times as long as our
model. Its time is then a lower bound, and the row says so.
"""

import math
import statistics
import sys
import time
from collections.abc import Iterator
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import (
    EvalPrediction,
    GPT2Config,
    GPT2LMHeadModel,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from benchmarks.measure import Options, Ratio
from tilt_hf import DataCollatorForArtlang, language_tokenizer, load_artlang, pretrain

GOAL, MOST_STEPS, EVAL_STEPS, VALIDATION_ROWS, MOST_SEEDS = 0.99, 6000, 100, 500, 3
TIME_LIMIT = 3
TASK: dict[str, Any] = {"vocab_size": 8192, "lengths": 64}
SHARED: dict[str, Any] = {"lr_scheduler_type": "constant", "warmup_steps": 50, "max_grad_norm": 1.0}
OURS: dict[str, Any] = {"batch_size": 64, "learning_rate": 6e-3}
THEIRS: dict[str, Any] = {"batch_size": 64, "learning_rate": 3e-3, "initializer_range": 0.05}


def ours(seed: int, folder: str) -> tuple[float, float]:
    """Return the seconds that `pretrain` takes, and its last accuracy."""
    began = time.perf_counter()
    run = pretrain(
        "mqar",
        folder,
        preset="tiny",
        seed=seed,
        optimizer="muon",
        weight_decay=0.1,
        stop_accuracy=GOAL,
        max_steps=MOST_STEPS,
        eval_steps=EVAL_STEPS,
        validation_sentences=VALIDATION_ROWS,
        quiet=True,
        **TASK | SHARED | OURS,
    )
    return time.perf_counter() - began, run.metrics["validation_accuracy"]


class StopAtGoal(TrainerCallback):
    """Stops a `Trainer` at the first validation that reaches the goal or follows the deadline."""

    accuracy = 0.0
    deadline = math.inf

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.accuracy = kwargs["metrics"]["eval_accuracy"]
        control.should_training_stop |= self.accuracy >= GOAL or time.perf_counter() > self.deadline


def accuracy(prediction: EvalPrediction) -> dict[str, float]:
    guesses, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": float((guesses == labels)[labels != -100].mean())}


def theirs(seed: int, folder: str, max_seconds: float) -> tuple[float, float]:
    """Return the seconds that a stock GPT-2 of the same shape trains, and its last accuracy."""
    tokenizer = language_tokenizer("mqar", **TASK)
    sizes = {"num_sentences": MOST_STEPS * THEIRS["batch_size"], "num_held_out": VALIDATION_ROWS}
    rows = load_artlang("mqar", seed=seed, **sizes, **TASK).select_columns(["input_ids", "labels"])
    torch.manual_seed(seed)
    shape = {"n_layer": 2, "n_embd": 64, "n_head": 4, "n_inner": 128, "n_positions": 66}
    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    scale = {"initializer_range": THEIRS["initializer_range"]}
    config = GPT2Config(vocab_size=len(tokenizer), **shape, **no_dropout, **ends, **scale)
    model = GPT2LMHeadModel(config)
    arguments = TrainingArguments(
        folder,
        max_steps=MOST_STEPS,
        learning_rate=THEIRS["learning_rate"],
        weight_decay=0.1,
        per_device_train_batch_size=THEIRS["batch_size"],
        per_device_eval_batch_size=THEIRS["batch_size"],
        eval_strategy="steps",
        eval_steps=EVAL_STEPS,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        seed=seed,
        **SHARED | {"lr_scheduler_type": "constant_with_warmup"},
    )
    stop = StopAtGoal()
    trainer = Trainer(
        model,
        arguments,
        DataCollatorForArtlang(tokenizer),
        rows["train"],
        rows["validation"],
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        callbacks=[stop],
    )
    trainer.remove_callback(PrinterCallback)
    began = time.perf_counter()
    stop.deadline = began + max_seconds
    trainer.train()
    return time.perf_counter() - began, stop.accuracy


def run(options: Options) -> Iterator[Ratio]:
    seconds: dict[str, list[float]] = {"ours": [], "theirs": []}
    missed = dict.fromkeys(seconds, 0)
    for seed in range(1, 1 + min(options.rounds, MOST_SEEDS)):
        with TemporaryDirectory() as folder:
            outcomes = {"ours": ours(seed, f"{folder}/ours")}
            outcomes["theirs"] = theirs(seed, f"{folder}/theirs", TIME_LIMIT * outcomes["ours"][0])
        for name, (spent, reached) in outcomes.items():
            print(f"Seed {seed}, {name}: {reached:.1%} after {spent:.0f} s", file=sys.stderr)
            seconds[name].append(spent)
            missed[name] += reached < GOAL
    notes = {
        name: f", stopped short of it on {count} seeds" if count else ""
        for name, count in missed.items()
    }
    yield Ratio(
        f"MQAR to {GOAL:.0%}{notes['ours']}",
        f"GPT-2 in Trainer{notes['theirs']}",
        *map(statistics.median, seconds.values()),
        "seconds",
        0.5,
        lower_is_better=True,
    )
