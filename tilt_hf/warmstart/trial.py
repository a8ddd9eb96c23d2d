"""Implements `tilt-hf warm-start`, which tests whether a warm start helps a model on a text.

A warm start is a short pretraining on made-up languages that teaches the model to copy. The test
has two phases. The first tunes hyperparameters on the validation split, both with a warm start and
from scratch. The second compares the tuned models on the test split, with new seeds.
"""

import json
import math
import shutil
import sys
from dataclasses import asdict, fields
from pathlib import Path

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from tilt_hf.adapters import adapter_for
from tilt_hf.config.data_options import DataOptions
from tilt_hf.config.identity import identity_differences
from tilt_hf.config.presets import EMBEDDING_EPSILON, Values, width_factor
from tilt_hf.config.tasks import LOSS
from tilt_hf.config.transfer import BPE, TransferConfig
from tilt_hf.errors import TiltError, checked_number, require
from tilt_hf.hub.pull import locate_checkpoint
from tilt_hf.measures import best_on_validation
from tilt_hf.runs import RunFolder
from tilt_hf.storage import read_versioned, value_digest, write_json, write_text, writing_to
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.folder import FAILED, StudyFolder
from tilt_hf.study.inputs import InputDigests
from tilt_hf.study.plan import PUBLISHED
from tilt_hf.study.report.wording import counted_noun
from tilt_hf.study.study import Study
from tilt_hf.tasks.retrieval import RUN_LENGTH
from tilt_hf.training.bodies.growing import can_grow
from tilt_hf.training.bodies.loading import Checkpoint, load_tokenizer
from tilt_hf.warmstart.budget import (
    BATCH_SIZE,
    CANDIDATES,
    LONG_CANDIDATES,
    VALIDATIONS,
    Budget,
    plan_budget,
    steps_with_equal_compute,
)
from tilt_hf.warmstart.lessons import cached_lessons
from tilt_hf.warmstart.verdict import ARMS, MORE_TEXT, UNDECIDED, draw_curves, judge_warm_start

FORMAT_VERSION = 3
PACK_LENGTH = 256
_OVERRUN = 1.2  # A plan may take this multiple of the time allowed, since timings vary.
_PLAN = "plan.json"
_VERDICT = "verdict.txt"
_TUNING_SEED = 100
# The values that each arm tries for the settings in `_TUNED`, for a model of width 128.
_GRIDS = {
    "warm": ((7e-3,), (4e-3,), (1.2e-2,)),
    "scratch": ((8e-3, 0.05, 0.04), (4e-3, 0.02, 0.02), (1.2e-2, 0.1, 0.04)),
}
_TUNED = ("learning_rate", "embedding_std", "initializer_range")
_REGULARISED = ({"dropout": 0.1, "weight_decay": 0.8}, {"dropout": 0.05, "weight_decay": 0.3})


def decoder_and_tokenizer(
    architecture: str, tokenizer: str | None
) -> tuple[Checkpoint, PreTrainedTokenizerBase | str]:
    """Return a checkpoint and its tokenizer, after checking that `warm_start` supports the model.

    `tokenizer="bpe"` asks for a tokenizer to be trained later on the user's text, so that string is
    returned in place of a tokenizer.
    """
    checkpoint = Checkpoint.open(architecture, weights=False)
    adapter = adapter_for(checkpoint.config)
    kind = checkpoint.config.model_type
    require(
        adapter.can_warm_start,
        f"warm-start needs a causal language model from transformers, and the model type {kind} "
        "is not one.",
    )
    require(
        (adapter.max_positions or PACK_LENGTH) > 2 * RUN_LENGTH,
        f"A warm start needs a context of more than {2 * RUN_LENGTH} positions, but "
        f"{architecture} has only {adapter.max_positions}.",
    )
    if tokenizer == BPE:
        return checkpoint, BPE
    if tokenizer:
        return checkpoint, load_tokenizer(locate_checkpoint(tokenizer, weights=False))
    try:
        return checkpoint, checkpoint.tokenizer()
    except TiltError as error:
        raise TiltError(
            f"{architecture} has no tokenizer. Name one with --tokenizer, or pass --tokenizer "
            f"{BPE} to train one on your text."
        ) from error


def try_warm_start(
    architecture: str,
    data: str,
    output_dir: str,
    *,
    tokenizer: str | None = None,
    minutes: float = 30,
    seeds: int = 3,
    workers: int | None = None,
    dry_run: bool = False,
    **reading: str,
) -> str:
    """Test whether `warm_start` beats training from scratch on `data`, and return the conclusion.

    The conclusion is text to print. An interrupted test in `output_dir` is resumed. `reading` holds
    the settings that say how to read the data, such as `text_column`.
    """
    checked_number("minutes", minutes, float, 0.01)
    checked_number("seeds", seeds, int, 2, _TUNING_SEED)
    folder = Path(output_dir).expanduser()
    checkpoint = decoder_and_tokenizer(architecture, tokenizer)[0]
    config = checkpoint.config
    text: Values = {
        "model": _absolute(architecture),
        "data": _absolute(data),
        "tokenizer": _absolute(tokenizer or architecture),
        "pack_length": min(PACK_LENGTH, adapter_for(config).max_positions or PACK_LENGTH),
        "batch_size": BATCH_SIZE,
        **reading,
    }
    text |= {"vocab_size": config.vocab_size} if tokenizer == BPE else {}
    text |= {"task": "lm", "freeze_encoder": False, "optimizer": "muon", "patience": 0}

    digest = InputDigests({}).data(TransferConfig.preview(**text)).digest
    request = {"asked": _trial_arguments(text, minutes, seeds), "text_sha256": value_digest(digest)}
    stored = _stored_plan(folder, request)
    if stored and (folder / _VERDICT).is_file():
        return _verdict_with_paths(folder)
    if stored.keys() == {field.name for field in fields(Budget)}:
        budget = Budget(**stored)
    else:
        _print_progress("Reading the text, and timing a few steps.")
        budget = plan_budget(config, text, minutes, seeds, workers)
    _print_progress(_announcement(budget, checkpoint.name, text, seeds))
    if budget.minutes > _OVERRUN * minutes:
        needed = math.ceil(budget.minutes)
        return (
            f"{UNDECIDED}: a comparison of {checkpoint.name} on this text needs about {needed:,} "
            f"minutes on this machine. Nothing was run. To run it, give --minutes {needed}."
        )
    if dry_run:
        return "Nothing was run. The same command without --dry_run starts it."
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        # Any earlier verdict was for a text that has since changed.
        (folder / _VERDICT).unlink(missing_ok=True)
        write_json(
            folder / _PLAN, {"format_version": FORMAT_VERSION, **request, "budget": asdict(budget)}
        )
    _Trial(folder, text, budget, workers).run(seeds, _caveats(budget))
    return _verdict_with_paths(folder)


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if name != BPE and path.exists() else name


def _print_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _trial_arguments(text: Values, minutes: float, seeds: int) -> Values:
    """Return the arguments of `tilt-hf warm-start` that must not change when it is resumed."""
    names = {
        key: text.get(key) for key in ("data", "tokenizer", "text_column", "encoding", "sample_by")
    }
    names |= {key: text[key] for key in DataOptions.model_fields if key in text}
    return names | {"architecture": text["model"], "minutes": minutes, "seeds": seeds}


def _stored_plan(folder: Path, request: Values) -> Values:
    """Return the step and token counts that an earlier `tilt-hf warm-start` saved in `folder`.

    A resumed command reuses them. The result is empty if none were saved, or if the training text
    has changed since.
    """
    if not (folder / _PLAN).is_file():
        require(
            not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
            f"{folder} is not empty. Use a new or empty output_dir.",
        )
        return {}
    stored = request | read_versioned(folder / _PLAN, FORMAT_VERSION)
    require(
        not stored["budget"].get("stand_in"),
        f"{folder} holds a trial from an earlier release, which tested a smaller model with a "
        "small vocabulary in place of yours. Its verdict does not apply to your model. Use "
        "another output_dir.",
    )
    changes = "; ".join(identity_differences(stored["asked"], request["asked"]))
    require(
        not changes,
        f"{folder} holds a warm-start trial with different arguments: {changes}. Use another "
        "output_dir.",
    )
    return stored["budget"] if stored["text_sha256"] == request["text_sha256"] else {}


def _caveats(budget: Budget) -> list[str]:
    """Return warnings about what the warm-start experiment leaves untested for lack of time."""
    caveats = []
    if budget.tokens < 0.95 * budget.all_tokens:
        caveats.append(
            f"The trial uses only {budget.tokens:,} of your {budget.all_tokens:,} training "
            "tokens. With more text, the difference between the warm start and training from "
            "scratch may change."
        )
    elif not budget.long_steps:
        caveats.append(
            "There is no time to try many epochs with dropout, which might help training from "
            "scratch more than it helps the warm start."
        )
    return caveats


def _announcement(budget: Budget, name: str, text: Values, seeds: int) -> str:
    """Return the text that `tilt-hf warm-start` prints first, which says what it will train."""
    epoch = budget.tokens / (BATCH_SIZE * text["pack_length"])
    longer = (
        f", and {LONG_CANDIDATES} more that train for {budget.long_steps / epoch:.1f} epochs with "
        "dropout and more weight decay"
    )
    lines = [
        f"The plan for {name}, in about {math.ceil(budget.minutes):,} minutes with "
        f"{counted_noun(budget.workers, 'worker')}:",
        f"Each run trains for {budget.steps:,} steps with the Muon optimizer. That is "
        f"{budget.steps / epoch:.1f} epochs over {budget.tokens:,} of your {budget.all_tokens:,} "
        "training tokens.",
        f"1. The warm start and training from scratch each try {CANDIDATES} sets of "
        f"hyperparameters{longer if budget.long_steps else ''}. Each keeps the set with the best "
        "validation loss.",
        f"2. Three setups are then compared on {seeds} new seeds: the warm start, training from "
        "scratch, and training from scratch with as much compute as the warm start uses in total.",
    ]
    return "\n  ".join([*lines, *_caveats(budget)])


def _verdict_with_paths(folder: Path) -> str:
    """Return the saved conclusion on whether the warm start helped, as text to print.

    It ends with the paths of the best model and of the plot of the learning curves.
    """
    arm = json.loads((folder / "verdict.json").read_bytes())["best_arm"]
    return (
        f"{(folder / _VERDICT).read_text('utf-8')}The model with the best validation loss is from "
        f"the setup '{arm}', and is in {folder / 'best_model'}. The learning curves are in "
        f"{folder / 'curves.png'}."
    )


class _Trial:
    """The experiment of `tilt-hf warm-start`, which compares a warm start with a random start.

    It tunes the hyperparameters of each, compares the two on new seeds, and saves the conclusion.
    """

    def __init__(self, folder: Path, text: Values, budget: Budget, workers: int | None) -> None:
        self.folder = folder
        self.budget = budget
        self.workers = workers
        self.model = text["model"]
        self.per_step = BATCH_SIZE * text["pack_length"]
        self.text = {name: value for name, value in text.items() if name != "model"}
        self.text |= {"num_examples": budget.held_out}
        self.text |= {"train_tokens": budget.tokens} if budget.tokens < budget.all_tokens else {}
        self.config: PreTrainedConfig = Checkpoint.open(self.model, weights=False).config
        self.lessons = RunFolder(cached_lessons(self.config, 0, {}))
        self.grows = can_grow(adapter_for(self.config))

    def run(self, seeds: int, caveats: list[str]) -> None:
        chosen = self._tune()
        _print_progress(
            "\n".join(
                f"Chosen for {arm}: {json.dumps(settings)}" for arm, settings in chosen.items()
            )
        )
        table = self._study("comparison", self._comparison(chosen, seeds)).results()
        verdict, facts = judge_warm_start(table, chosen["warm"]["max_steps"])

        trained = table[table["target"].isin(["text", MORE_TEXT])]
        best = trained.loc[trained["validation_loss"].idxmin()]
        runs = StudyFolder(self.folder / "comparison")
        shutil.copytree(runs.path / best["run"], self.folder / "best_model", dirs_exist_ok=True)
        for name in ("curves.png", "curves.pdf"):
            draw_curves(Scores(runs, runs.plan()), self.folder / name)
        arm = next(name for name, names in ARMS.items() if names[1] == best["encoder"])
        facts |= {"best_arm": arm}
        write_json(self.folder / "verdict.json", {"format_version": FORMAT_VERSION} | facts)
        warnings = (f"Warning: {warning}" for warning in self.lessons.result().results["warnings"])
        write_text(self.folder / _VERDICT, "\n".join([verdict, *caveats, *warnings, ""]))

    def _encoder(self, name: str, transfer: Values) -> Values:
        """Return one model's entry in the `encoders` section of a `Study` definition.

        The model is warm-started if `name` starts with "warm", and otherwise has random weights.
        `transfer` holds its training settings.
        """
        if not name.startswith("warm"):
            entry: Values = {"architecture": self.model, "sources": [], "controls": ["scratch"]}
            # Scratch gets everything in the warm start's recipe that needs no pretraining.
            shared = {"tie_embeddings": True, "embedding_epsilon": EMBEDDING_EPSILON}
            return entry | {"transfer": transfer | shared}
        transfer = transfer | {"embedding_init": "mixture"}
        transfer |= {"grow_into": self.model} if self.grows else {}
        return {"architecture": str(self.lessons.path), "controls": False, "transfer": transfer}

    def _study(self, name: str, definition: Values, may_diverge: bool = False) -> Study:
        study = Study(definition | {"preset": "small", "sources": [PUBLISHED]}, self.folder / name)
        failed = study.run(workers=self.workers)[FAILED]
        report = study.report()
        require(
            may_diverge or not failed,
            f"{failed} runs failed, so there is no verdict. The report at {report} says why.",
        )
        return study

    def _candidates(self, arm: str) -> list[Values]:
        """Return the sets of hyperparameters to try for `arm`, which is "warm" or "scratch".

        The learning rates and initial weight scales are adjusted to the model's width.
        """
        factor = width_factor(self.config.hidden_size)
        budget = self.budget
        standard = [
            {name: round(value * factor, 6) for name, value in zip(_TUNED, values, strict=False)}
            | {"max_steps": budget.steps}
            for values in _GRIDS[arm]
        ]
        long = [
            standard[0] | regularisation | {"max_steps": budget.long_steps}
            for regularisation in _REGULARISED
        ]
        return standard + (long if budget.long_steps else [])

    def _tune(self) -> dict[str, Values]:
        """Tune hyperparameters on the validation split, and return the best for each condition.

        The conditions are "warm" (warm-started), "scratch" (from random weights), and "longer"
        (from random weights, with extra steps that match the compute of the warm start's
        pretraining).
        """
        tried = {
            f"{arm} {number}": settings
            for arm in _GRIDS
            for number, settings in enumerate(self._candidates(arm), 1)
        }
        study = {
            "title": "Tuning the warm start and scratch",
            "split": "validation",
            "seeds": [_TUNING_SEED],
            "encoders": {
                name: self._encoder(name, settings | {"eval_steps": settings["max_steps"]})
                for name, settings in tried.items()
            },
            "targets": {"text": self.text},
        }
        table = self._study("tuning", study, may_diverge=True).results()
        table = table[table["state"] == "done"]

        def best(arm: str, steps: int | None = None) -> Values:
            names = [
                name
                for name in tried
                if name.startswith(arm) and steps in (None, tried[name]["max_steps"])
            ]
            rows = table[table["encoder"].isin(names)]
            require(
                len(rows),
                f"Every tuning run of the setup {arm} failed. Run `tilt-hf status "
                f"{self.folder / 'tuning'}` to see why.",
            )
            losses = rows.groupby("encoder")["validation_loss"].apply(list).to_dict()
            return tried[best_on_validation(losses, LOSS)]

        warm = best("warm")
        text_results = RunFolder(self.folder / "tuning" / table["run"].iloc[0]).result().results
        lesson_results = self.lessons.result().results
        steps = warm["max_steps"] + steps_with_equal_compute(
            lesson_results["compute"], text_results["compute"], self.per_step
        )
        longer = best("scratch", warm["max_steps"]) | {"max_steps": steps}
        return {"warm": warm, "scratch": best("scratch"), "longer": longer}

    def _comparison(self, chosen: dict[str, Values], seeds: int) -> Values:
        """Return a `Study` definition that compares three ways to train, with their tuned settings.

        They are a warm start, training from scratch, and training from scratch with as much compute
        as the warm start uses in total.
        """
        warm, *others = (
            {"source": source, "encoder": name, "target": MORE_TEXT if name == "longer" else "text"}
            for source, name in ARMS.values()
        )
        text = self.text | {"count_cache": True}
        tokens = chosen["longer"]["max_steps"] * self.per_step
        # The longer run gets more text if there is enough, and otherwise all of the text.
        more_text = {"train_tokens": tokens if tokens < self.budget.all_tokens else None}
        return {
            "title": "Does a warm start pay?",
            "seeds": seeds,
            "encoders": {
                name: self._encoder(
                    name, settings | {"eval_steps": -(-settings["max_steps"] // VALIDATIONS)}
                )
                for name, settings in chosen.items()
            },
            "targets": {
                "text": text | {"encoders": ["warm", "scratch"]},
                MORE_TEXT: text | more_text | {"encoders": ["longer"]},
                "retrieval": {"of": "text", "num_examples": 32},
                "retrieval after more text": {
                    "task": "retrieval",
                    "of": MORE_TEXT,
                    "num_examples": 32,
                },
            },
            "claims": {
                f"against {name}": {"all": {"better": warm, "than": other}}
                for name, other in zip(list(ARMS)[1:], others, strict=True)
            },
        }
