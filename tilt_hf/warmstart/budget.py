"""How much training fits in the time that the user has, from a few timed steps of each kind."""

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
from tilt_hf.warmstart.lessons import has_lessons, student_of

CANDIDATES, LONG_CANDIDATES = 3, 2  # settings that each of the two arms tries
ROWS = 8  # in a batch
FEWEST_STEPS = 100  # below which no comparison is worth running
ENOUGH_STEPS = 900  # for a warm start to get ahead. It loses at 245, and wins at 980
MOST_EPOCHS, _MOST_LONG_EPOCHS = 4, 12
VALIDATIONS = 2  # of each run in the comparison, for its curve
_HELD_OUT_BYTES = 100_000  # that are scored, of each split
_TIMED_LESSONS, _TIMED_STEPS = 32, 6


@dataclass(frozen=True)
class Budget:
    steps: int  # of each run on the text
    long_steps: int  # of the candidates that make more passes, or 0 if there is no time for them
    tokens: int  # distinct ones that each run trains on
    all_tokens: int
    held_out: int  # documents that are scored
    minutes: float  # that it should take
    workers: int


def plan_budget(
    config: PreTrainedConfig, text: Values, minutes: float, seeds: int, workers: int | None
) -> Budget:
    """Return the largest trial that fits `minutes`, or else the smallest that gives a verdict."""
    began = time.monotonic()
    options = ReadOptions.of(SimpleNamespace(**text))
    documents = Store(TextReader.find(text["data"], options)).packed()
    if "test" not in documents.rows:
        source = documents.source
        fix = source.fix_for({"train": source.parts["train"], "test": source.parts["validation"]})
        raise error_with_fix(f"A trial needs a test split, and {source.name} has none. Pass:", fix)
    sizes = documents.rows["test"].field("bytes")
    text = text | {"num_examples": math.ceil(_HELD_OUT_BYTES / sizes.mean())}
    with as_a_worker(workers) as (scratch, workers):
        taught = _timed_lessons(config, scratch / "lessons")
        timed = _timed_text(text, scratch / "text")
    spent = time.monotonic() - began + taught["seconds"]
    return _fitted(text, taught, *timed, spent, minutes, seeds, workers)


def _fitted(
    text: Values,
    taught: Values,
    trained: Values,
    overhead: float,
    spent: float,
    minutes: float,
    seeds: int,
    workers: int,
) -> Budget:
    per_step, step = ROWS * text["pack_length"], trained["seconds"] / trained["steps"]
    tuned, compared = 2 * CANDIDATES, 3 * seeds
    fixed = seeds * steps_bought(taught, trained, per_step) * step + overhead * (tuned + compared)
    room = ((60 * minutes - spent) * workers - fixed) / step  # in steps, over all runs
    available = trained["training_rows"] * text["pack_length"]
    epoch = math.ceil(available / per_step)
    needed = max(FEWEST_STEPS, min(ENOUGH_STEPS, MOST_EPOCHS * epoch))
    steps = max(needed, min(int(room / (tuned + compared)), epoch))
    long_runs = 2 * LONG_CANDIDATES + compared
    long_steps = min(int((room - tuned * steps) / long_runs), _MOST_LONG_EPOCHS * epoch)
    long_steps *= long_steps >= 2 * steps
    total = tuned * steps + (long_runs * long_steps or compared * steps)
    seconds = spent + (fixed + total * step) / workers
    tokens = min(available, steps * per_step)
    return Budget(steps, long_steps, tokens, available, text["num_examples"], seconds / 60, workers)


def steps_bought(taught: Values, trained: Values, per_step: int) -> int:
    """The steps on the text that cost as many FLOP as the lessons, from each run's `compute`."""
    flop = taught["tokens"] * flop_per_token(taught)
    return math.ceil(flop / flop_per_token(trained) / per_step)


def _timed_lessons(config: PreTrainedConfig, folder: Path) -> Values:
    """The compute of whole lessons, from a few steps. Cached ones take no time."""
    student = student_of(config)
    student.save_pretrained(folder / "model")
    short: Values = {"max_steps": _TIMED_LESSONS, "eval_steps": 10**6, "quiet": True}
    run = pretrain(LESSONS, folder / "run", architecture=folder / "model", **short)
    compute = run.results["compute"]
    scale = SOURCE_RECIPES[LESSONS]["max_steps"] / compute["steps"]  # the timed run waits too
    seconds = 0 if has_lessons(student, 0) else scale * compute["seconds"]
    return compute | {"tokens": scale * compute["tokens"], "seconds": seconds}


def _timed_text(text: Values, folder: Path) -> tuple[Values, float]:
    """The compute of a short run, and its seconds outside the steps."""
    short: Values = text | {"quiet": True, "control": "scratch"}
    first: Values = short | {"num_examples": 1, "max_steps": 1}
    transfer(output_dir=folder / "first", **first)  # fills the caches
    began = time.monotonic()
    run = transfer(output_dir=folder / "text", max_steps=_TIMED_STEPS, **short)
    compute = run.results["compute"]
    return compute, time.monotonic() - began - compute["seconds"]
