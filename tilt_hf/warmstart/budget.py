"""How much training fits in the time that the user has, from a few timed steps of each kind."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

from transformers import PreTrainedConfig

from tilt_hf import pretrain, transfer
from tilt_hf.config.presets import LESSONS, SOURCE_RECIPES, Values
from tilt_hf.config.transfer import BPE
from tilt_hf.data.documents.reading import Text
from tilt_hf.data.documents.store import Documents
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.families import family_of
from tilt_hf.families.scaling import scaled
from tilt_hf.measures import flop_per_token
from tilt_hf.study.executors.estimate import as_a_worker
from tilt_hf.training.bodies.growing import can_grow
from tilt_hf.warmstart.lessons import has_lessons, student_of

CANDIDATES, LONG_CANDIDATES = 3, 2  # settings that each of the two arms tries
ROWS = 8  # in a batch
FEWEST_STEPS = 100  # below which no comparison is worth running
ENOUGH_STEPS = 900  # for a warm start to get ahead. It loses at 245, and wins at 980
MOST_EPOCHS, _MOST_LONG_EPOCHS = 4, 12
VALIDATIONS = 2  # of each run in the comparison, for its curve
STAND_IN_TOKENS = 4096
_STAND_INS = ((128, 2), (256, 4), (512, 8))  # widths and layers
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
    stand_in: tuple[int, int] | None = None  # the shape that runs in place of the user's model

    def lacks_time(self, per_step: int) -> bool:
        return self.steps < min(ENOUGH_STEPS, MOST_EPOCHS * self.all_tokens // per_step)


def with_stand_in(
    config: PreTrainedConfig, text: Values, shape: tuple[int, int], folder: Path
) -> Values:
    """The settings of a run on a smaller model of the family, whose config goes in `folder`."""
    small = scaled(config, *shape)
    small.update(family_of(small).with_ids_in_range({"vocab_size": STAND_IN_TOKENS}))
    small.save_pretrained(folder)
    return text | {"model": str(folder), "tokenizer": BPE, "vocab_size": STAND_IN_TOKENS}


def plan_budget(
    config: PreTrainedConfig, text: Values, minutes: float, seeds: int, workers: int | None
) -> Budget:
    """For the largest model that gets enough steps, or else the smallest. `text` is a run on it."""
    began = time.monotonic()
    options = ReadOptions.of(SimpleNamespace(**text))
    sizes = Documents(Text.find(text["data"], options)).packed().rows["test"]["bytes"]
    text = text | {"num_examples": math.ceil(_HELD_OUT_BYTES / sizes.mean())}
    budgets: list[Budget] = []
    with as_a_worker(workers) as (scratch, workers):
        taught = _timed_lessons(config, scratch / "lessons")
        for number, shape in enumerate([*_stand_ins(config), None]):
            folder = scratch / str(number)
            own = with_stand_in(config, text, shape, folder / "model") if shape else text
            timed = _timed_text(own, folder)
            spent = time.monotonic() - began + taught["seconds"]
            budget = _fitted(own, taught, *timed, spent, minutes, seeds, workers)
            is_short = budget.lacks_time(ROWS * text["pack_length"])
            if not (is_short and budgets):
                budgets.append(replace(budget, stand_in=shape))
            if is_short:
                break
    return budgets[-1]


def _stand_ins(config: PreTrainedConfig) -> list[tuple[int, int]]:
    def size(one: PreTrainedConfig, words: int) -> int:
        return one.hidden_size * (8 * one.hidden_size * one.num_hidden_layers + words)

    if not can_grow(family_of(config)):
        return []
    return [
        (width, layers)
        for width, layers in _STAND_INS
        if width <= config.hidden_size
        and layers <= config.num_hidden_layers
        and 2 * size(scaled(config, width, layers), STAND_IN_TOKENS)
        < size(config, config.vocab_size)
    ]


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
    wanted = max(epoch, min(ENOUGH_STEPS, MOST_EPOCHS * epoch))
    steps = max(FEWEST_STEPS, min(int(room / (tuned + compared)), wanted))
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
