"""Times a few steps to work out how much training fits in `tilt-hf warm-start`'s time limit."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from transformers import PreTrainedConfig

from tilt_hf import pretrain, transfer
from tilt_hf.config.presets import LESSONS, SOURCE_RECIPES, Values
from tilt_hf.data.files.refusals import error_with_fix
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.files.text import TextReader
from tilt_hf.data.store import Store
from tilt_hf.measures import flop_per_token
from tilt_hf.study.executors.estimate import as_a_worker
from tilt_hf.warmstart.lessons import has_lessons, lesson_model_config

# The numbers of ordinary and of longer candidate settings that each of the two arms tries.
CANDIDATES = 3
LONG_CANDIDATES = 2
BATCH_SIZE = 8  # The number of sequences in a batch.
FEWEST_STEPS = 100  # A comparison with fewer steps than this is not worth running.
# The steps that a warm start needs to get ahead. It was behind at 245 steps, and ahead at 980.
ENOUGH_STEPS = 900
MAX_EPOCHS = 4
_MAX_LONG_EPOCHS = 12
VALIDATIONS = 2  # The validations of each run in the comparison, for its learning curve.
_HELD_OUT_BYTES = 100_000  # The amount of each held-out split that is scored.
_TIMED_LESSONS = 32
_TIMED_STEPS = 6


@dataclass(frozen=True)
class Budget:
    """How much training the experiment of `tilt-hf warm-start` does, as saved in `plan.json`.

    Attributes:
        steps: The training steps of each run on the user's text.
        long_steps: The steps of the extra tuning runs that train for more epochs, or 0 if there is
            no time for them.
        tokens: The number of distinct training tokens that each run uses.
        all_tokens: The number of training tokens in the whole text.
        held_out: The number of documents that are scored in each held-out split.
        minutes: How long the experiment is expected to take.
        workers: The number of worker processes.
    """

    steps: int
    long_steps: int
    tokens: int
    all_tokens: int
    held_out: int
    minutes: float
    workers: int


def plan_budget(
    config: PreTrainedConfig, text: Values, minutes: float, seeds: int, workers: int | None
) -> Budget:
    """Decide how many steps and tokens `tilt-hf warm-start` can train on in `minutes`.

    If even the smallest useful experiment takes longer, the budget for that one is returned.
    """
    began = time.monotonic()
    options = ReadOptions.of(SimpleNamespace(**text))
    documents = Store(TextReader.find(text["data"], options)).packed()
    if "test" not in documents.rows:
        source = documents.source
        fix = source.fix_for({"train": source.parts["train"], "test": source.parts["validation"]})
        raise error_with_fix(
            f"A warm-start trial needs a test split, and {source.name} has none. To use its "
            "validation split for testing, pass:",
            fix,
        )
    sizes = documents.rows["test"].field("bytes")
    text = text | {"num_examples": math.ceil(_HELD_OUT_BYTES / sizes.mean())}
    with as_a_worker(workers) as (scratch, workers):
        lesson_compute = _timed_lessons(config, scratch / "lessons")
        timed = _timed_text(text, scratch / "text")
    spent = time.monotonic() - began + lesson_compute["seconds"]
    return _fit_budget(text, lesson_compute, *timed, spent, minutes, seeds, workers)


def _fit_budget(
    text: Values,
    lesson_compute: Values,
    text_compute: Values,
    overhead: float,
    spent: float,
    minutes: float,
    seeds: int,
    workers: int,
) -> Budget:
    """Choose how many steps each run of `tilt-hf warm-start` gets, so that all fit in `minutes`.

    `lesson_compute` times the pretraining on made-up languages, and `text_compute` times training
    on the user's text. `overhead` is the seconds that a run spends outside its training steps.
    `spent` is the seconds that this planning has taken, plus those that the pretraining will take.
    """
    tokens_per_step = BATCH_SIZE * text["pack_length"]
    step_seconds = text_compute["seconds"] / text_compute["steps"]
    tuning_runs = 2 * CANDIDATES
    comparison_runs = 3 * seeds
    fixed_seconds = seeds * steps_with_equal_compute(
        lesson_compute, text_compute, tokens_per_step
    ) * step_seconds + overhead * (tuning_runs + comparison_runs)
    # This is the number of steps that there is time for, summed over all runs.
    affordable_steps = ((60 * minutes - spent) * workers - fixed_seconds) / step_seconds
    available = text_compute["training_rows"] * text["pack_length"]
    epoch_steps = math.ceil(available / tokens_per_step)
    min_steps = max(FEWEST_STEPS, min(ENOUGH_STEPS, MAX_EPOCHS * epoch_steps))
    steps = max(
        min_steps, min(int(affordable_steps / (tuning_runs + comparison_runs)), epoch_steps)
    )
    long_runs = 2 * LONG_CANDIDATES + comparison_runs
    long_steps = min(
        int((affordable_steps - tuning_runs * steps) / long_runs), _MAX_LONG_EPOCHS * epoch_steps
    )
    if long_steps < 2 * steps:
        long_steps = 0
    total = tuning_runs * steps + (long_runs * long_steps or comparison_runs * steps)
    seconds = spent + (fixed_seconds + total * step_seconds) / workers
    tokens = min(available, steps * tokens_per_step)
    return Budget(steps, long_steps, tokens, available, text["num_examples"], seconds / 60, workers)


def steps_with_equal_compute(
    lesson_compute: Values, text_compute: Values, tokens_per_step: int
) -> int:
    """Return how many steps on the user's text cost as many FLOPs as a warm start's pretraining.

    `lesson_compute` is the `compute` section of that pretraining run's results, and `text_compute`
    is the same section for a run on the text.
    """
    flop = lesson_compute["tokens"] * flop_per_token(lesson_compute)
    return math.ceil(flop / flop_per_token(text_compute) / tokens_per_step)


def _timed_lessons(config: PreTrainedConfig, folder: Path) -> Values:
    """Estimate the tokens and seconds of a warm start's pretraining, by running a few of its steps.

    If the pretrained model is already cached on disk, the estimate is 0 seconds.
    """
    student = lesson_model_config(config)
    student.save_pretrained(folder / "model")
    short: Values = {"max_steps": _TIMED_LESSONS, "eval_steps": 10**6, "quiet": True}
    run = pretrain(LESSONS, folder / "run", architecture=folder / "model", **short)
    compute = run.results["compute"]
    # The timed run also repeats stages that it has not yet learned, so its own count of steps is
    # used.
    scale = SOURCE_RECIPES[LESSONS]["max_steps"] / compute["steps"]
    seconds = 0 if has_lessons(student, 0) else scale * compute["seconds"]
    return compute | {"tokens": scale * compute["tokens"], "seconds": seconds}


def _timed_text(text: Values, folder: Path) -> tuple[Values, float]:
    """Train for a few steps on the user's text, to measure the speed.

    It returns the `compute` section of the run's results, and the seconds spent outside training.
    """
    short: Values = text | {"quiet": True, "control": "scratch"}
    first: Values = short | {"num_examples": 1, "max_steps": 1}
    transfer(output_dir=folder / "first", **first)  # This run fills the caches.
    began = time.monotonic()
    run = transfer(output_dir=folder / "text", max_steps=_TIMED_STEPS, **short)
    compute = run.results["compute"]
    return compute, time.monotonic() - began - compute["seconds"]
