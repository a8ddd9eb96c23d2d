"""Two studies in one folder: each arm is tuned on validation, and then compared on new seeds."""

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
from tilt_hf.config.presets import Values, width_factor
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
from tilt_hf.study.study import Study
from tilt_hf.tasks.retrieval import RUN_LENGTH
from tilt_hf.training.bodies.growing import can_grow
from tilt_hf.training.bodies.loading import Checkpoint, load_tokenizer
from tilt_hf.warmstart.budget import (
    CANDIDATES,
    LONG_CANDIDATES,
    ROWS,
    VALIDATIONS,
    Budget,
    plan_budget,
    steps_bought,
)
from tilt_hf.warmstart.lessons import cached_lessons
from tilt_hf.warmstart.verdict import ARMS, MORE_TEXT, UNDECIDED, draw_curves, judge_warm_start

FORMAT_VERSION = 3
PACK_LENGTH = 256
_OVERRUN = 1.2  # A plan may take this multiple of the time allowed, since timings vary.
_PLAN, _VERDICT, _TUNING_SEED = "plan.json", "verdict.txt", 100
# At width 128: the rate, and the deviations of new embeddings and of new matrices.
_GRIDS = {
    "warm": ((7e-3,), (4e-3,), (1.2e-2,)),
    "scratch": ((8e-3, 0.05, 0.04), (4e-3, 0.02, 0.02), (1.2e-2, 0.1, 0.04)),
}
_TUNED = ("learning_rate", "embedding_std", "initializer_range")
_REGULARISED = ({"dropout": 0.1, "weight_decay": 0.8}, {"dropout": 0.05, "weight_decay": 0.3})


def decoder_and_tokenizer(
    architecture: str, tokenizer: str | None
) -> tuple[Checkpoint, PreTrainedTokenizerBase | str]:
    """Once it is clear that it can take the lessons. A tokenizer yet to be trained stays `BPE`."""
    checkpoint = Checkpoint.open(architecture, weights=False)
    adapter, kind = adapter_for(checkpoint.config), checkpoint.config.model_type
    require(
        adapter.can_warm_start,
        f"warm-start is for the causal models of transformers, and {kind} is not one.",
    )
    require(
        (adapter.max_positions or PACK_LENGTH) > 2 * RUN_LENGTH,
        f"The lessons and their check need over {2 * RUN_LENGTH} positions, but {architecture} has "
        f"{adapter.max_positions}.",
    )
    if tokenizer == BPE:
        return checkpoint, BPE
    if tokenizer:
        return checkpoint, load_tokenizer(locate_checkpoint(tokenizer, weights=False))
    try:
        return checkpoint, checkpoint.tokenizer()
    except TiltError as error:
        raise TiltError(
            f"{architecture} has no tokenizer. Name one with --tokenizer, or give "
            f"--tokenizer {BPE}."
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
    """Returns the verdict. `reading` says how to read the data, as `text_column` does."""
    checked_number("minutes", minutes, float, 0.01)
    checked_number("seeds", seeds, int, 2, _TUNING_SEED)
    folder, checkpoint = (
        Path(output_dir).expanduser(),
        decoder_and_tokenizer(architecture, tokenizer)[0],
    )
    config = checkpoint.config
    text: Values = {
        "model": _absolute(architecture),
        "data": _absolute(data),
        "tokenizer": _absolute(tokenizer or architecture),
        "pack_length": min(PACK_LENGTH, adapter_for(config).max_positions or PACK_LENGTH),
        "batch_size": ROWS,
        **reading,
    }
    text |= {"vocab_size": config.vocab_size} if tokenizer == BPE else {}
    text |= {"task": "lm", "freeze_encoder": False, "optimizer": "muon", "patience": 0}

    digest = InputDigests({}).data(TransferConfig.preview(**text)).digest
    asked = {"asked": _asked(text, minutes, seeds), "text_sha256": value_digest(digest)}
    stored = _stored_plan(folder, asked)
    if stored and (folder / _VERDICT).is_file():
        return _with_places(folder)
    if stored.keys() == {field.name for field in fields(Budget)}:
        budget = Budget(**stored)
    else:
        _say("Reading the text, and timing a few steps.")
        budget = plan_budget(config, text, minutes, seeds, workers)
    _say(_announcement(budget, checkpoint.name, text, seeds))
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
        (folder / _VERDICT).unlink(missing_ok=True)  # it is of a text that has changed
        write_json(
            folder / _PLAN, {"format_version": FORMAT_VERSION, **asked, "budget": asdict(budget)}
        )
    _Trial(folder, text, budget, workers).run(seeds, _caveats(budget))
    return _with_places(folder)


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if name != BPE and path.exists() else name


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _asked(text: Values, minutes: float, seeds: int) -> Values:
    names = {
        key: text.get(key) for key in ("data", "tokenizer", "text_column", "encoding", "sample_by")
    }
    names |= {key: text[key] for key in DataOptions.model_fields if key in text}
    return names | {"architecture": text["model"], "minutes": minutes, "seeds": seeds}


def _stored_plan(folder: Path, wanted: Values) -> Values:
    """Its budget, so that the same command goes on with the same runs. Empty for a new text."""
    if not (folder / _PLAN).is_file():
        require(
            not folder.exists() or (folder.is_dir() and not any(folder.iterdir())),
            f"{folder} is not empty. Use a new or empty output_dir.",
        )
        return {}
    stored = wanted | read_versioned(folder / _PLAN, FORMAT_VERSION)
    require(
        not stored["budget"].get("stand_in"),
        f"{folder} holds a trial of a smaller model with a small vocabulary, and its verdict does "
        "not hold for yours. Use another output_dir.",
    )
    changes = "; ".join(identity_differences(stored["asked"], wanted["asked"]))
    require(not changes, f"{folder} holds another comparison: {changes}. Use another output_dir.")
    return stored["budget"] if stored["text_sha256"] == wanted["text_sha256"] else {}


def _caveats(budget: Budget) -> list[str]:
    said = []
    if budget.tokens < budget.all_tokens:
        said.append(
            f"This holds for {budget.tokens:,} of your {budget.all_tokens:,} tokens. With more "
            "text the gap may change."
        )
    elif not budget.long_steps:
        said.append(
            "There is no time to try many passes with dropout, which may help scratch more."
        )
    return said


def _announcement(budget: Budget, name: str, text: Values, seeds: int) -> str:
    epoch = budget.tokens / (ROWS * text["pack_length"])
    longer = (
        f", and {LONG_CANDIDATES} of {budget.long_steps / epoch:.1f} passes with dropout and decay"
    )
    lines = [
        f"The plan for {name}, in about {budget.minutes:.0f} minutes with {budget.workers} "
        "workers:",
        f"Each run trains for {budget.steps:,} steps under Muon: {budget.steps / epoch:.1f} passes "
        f"over {budget.tokens:,} of your {budget.all_tokens:,} training tokens.",
        f"1. The warm start and scratch each try {CANDIDATES} settings"
        f"{longer if budget.long_steps else ''}. Each keeps the best on validation.",
        f"2. With {seeds} new seeds each: the warm start, scratch, and scratch for the same total "
        "compute, the lessons included.",
    ]
    return "\n  ".join([*lines, *_caveats(budget)])


def _with_places(folder: Path) -> str:
    arm = json.loads((folder / "verdict.json").read_bytes())["best_arm"]
    return (
        f"{(folder / _VERDICT).read_text('utf-8')}The best model on validation, of the arm {arm}, "
        f"is in {folder / 'best_model'}. The curves are in {folder / 'curves.png'}."
    )


class _Trial:
    def __init__(self, folder: Path, text: Values, budget: Budget, workers: int | None) -> None:
        self.folder, self.budget, self.workers = folder, budget, workers
        self.model, self.per_step = text["model"], ROWS * text["pack_length"]
        self.text = {name: value for name, value in text.items() if name != "model"}
        self.text |= {"num_examples": budget.held_out}
        self.text |= {"train_tokens": budget.tokens} if budget.tokens < budget.all_tokens else {}
        self.config: PreTrainedConfig = Checkpoint.open(self.model, weights=False).config
        self.lessons = RunFolder(cached_lessons(self.config, 0, {}))
        self.grows = can_grow(adapter_for(self.config))

    def run(self, seeds: int, caveats: list[str]) -> None:
        chosen = self._tune()
        _say("\n".join(f"Chosen for {arm}: {json.dumps(own)}" for arm, own in chosen.items()))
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
        warnings = (f"Warning: {said}" for said in self.lessons.result().results["warnings"])
        write_text(self.folder / _VERDICT, "\n".join([verdict, *caveats, *warnings, ""]))

    def _encoder(self, name: str, transfer: Values) -> Values:
        if not name.startswith("warm"):
            own: Values = {"architecture": self.model, "sources": [], "controls": ["scratch"]}
            return own | {"transfer": transfer}
        transfer = transfer | {"embedding_init": "source"}
        transfer |= {"grow_into": self.model} if self.grows else {}
        return {"architecture": str(self.lessons.path), "controls": False, "transfer": transfer}

    def _study(self, name: str, described: Values, may_diverge: bool = False) -> Study:
        study = Study(described | {"preset": "small", "sources": [PUBLISHED]}, self.folder / name)
        failed = study.run(workers=self.workers)[FAILED]
        report = study.report()
        require(
            may_diverge or not failed,
            f"{failed} runs failed, so there is no verdict. {report} says why.",
        )
        return study

    def _candidates(self, arm: str) -> list[Values]:
        factor, budget = width_factor(self.config.hidden_size), self.budget
        usual = [
            {name: round(value * factor, 6) for name, value in zip(_TUNED, values, strict=False)}
            | {"max_steps": budget.steps}
            for values in _GRIDS[arm]
        ]
        long = [usual[0] | own | {"max_steps": budget.long_steps} for own in _REGULARISED]
        return usual + (long if budget.long_steps else [])

    def _tune(self) -> dict[str, Values]:
        """The settings of each encoder in `ARMS`."""
        tried = {
            f"{arm} {number}": own
            for arm in _GRIDS
            for number, own in enumerate(self._candidates(arm), 1)
        }
        described = {
            "title": "Tuning the warm start and scratch",
            "split": "validation",
            "seeds": [_TUNING_SEED],
            "encoders": {
                name: self._encoder(name, own | {"eval_steps": own["max_steps"]})
                for name, own in tried.items()
            },
            "targets": {"text": self.text},
        }
        table = self._study("tuning", described, may_diverge=True).results()
        table = table[table["state"] == "done"]

        def best(arm: str, steps: int | None = None) -> Values:
            fits = [
                n for n in tried if n.startswith(arm) and steps in (None, tried[n]["max_steps"])
            ]
            own = table[table["encoder"].isin(fits)]
            require(len(own), f"Every {arm} run failed. {self.folder / 'tuning'} says why.")
            losses = own.groupby("encoder")["validation_loss"].apply(list).to_dict()
            return tried[best_on_validation(losses, LOSS)]

        warm = best("warm")
        trained = RunFolder(self.folder / "tuning" / table["run"].iloc[0]).result().results
        taught = self.lessons.result().results
        steps = warm["max_steps"] + steps_bought(
            taught["compute"], trained["compute"], self.per_step
        )
        longer = best("scratch", warm["max_steps"]) | {"max_steps": steps}
        return {"warm": warm, "scratch": best("scratch"), "longer": longer}

    def _comparison(self, chosen: dict[str, Values], seeds: int) -> Values:
        warm, *others = (
            {"source": source, "encoder": name, "target": MORE_TEXT if name == "longer" else "text"}
            for source, name in ARMS.values()
        )
        text, tokens = (
            self.text | {"count_cache": True},
            chosen["longer"]["max_steps"] * self.per_step,
        )
        more = {
            "train_tokens": tokens if tokens < self.budget.all_tokens else None
        }  # if it is there
        return {
            "title": "Does a warm start pay?",
            "seeds": seeds,
            "encoders": {
                name: self._encoder(name, own | {"eval_steps": -(-own["max_steps"] // VALIDATIONS)})
                for name, own in chosen.items()
            },
            "targets": {
                "text": text | {"encoders": ["warm", "scratch"]},
                MORE_TEXT: text | more | {"encoders": ["longer"]},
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
