"""`transfer`: from settings to a finished run folder."""

import os
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Literal, Unpack, overload

import numpy as np
from accelerate import PartialState

from tilt_hf.config.fields import showing
from tilt_hf.config.identity import run_identity
from tilt_hf.config.keywords import TransferKeywords
from tilt_hf.config.run import command_for
from tilt_hf.config.transfer import COLUMNS, TransferConfig
from tilt_hf.data.files.resolve import label
from tilt_hf.data.overlap import NOTHING, save_fingerprints
from tilt_hf.errors import require
from tilt_hf.families import family_of
from tilt_hf.migrations import caveats
from tilt_hf.notes import collecting_notes, note
from tilt_hf.runs import RunFolder, RunResult
from tilt_hf.storage import Json
from tilt_hf.training.bodies.adapters import add_lora, save_model
from tilt_hf.training.bodies.weights import seeded
from tilt_hf.training.engine.hardware import (
    check_fits,
    checked_precision,
    choose_precision,
    environment,
    explaining_limits,
    where,
)
from tilt_hf.training.engine.kernels import fast_kernels, prepare_process
from tilt_hf.training.engine.launch import (
    announce,
    check_launch,
    finalize_run,
    lock_run,
    on_main,
    trackers,
)
from tilt_hf.training.engine.zero import check_deepspeed
from tilt_hf.training.preview import Preview
from tilt_hf.training.transfer.start import Start, freezer_for, load_task, starting_point
from tilt_hf.training.transfer.trials import Trials

Model = str | os.PathLike[str] | TransferConfig


@overload
def transfer(
    model: Model,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    dry_run: Literal[False] = False,
    **settings: Unpack[TransferKeywords],
) -> RunResult: ...


@overload
def transfer(
    model: Model,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    dry_run: Literal[True],
    **settings: Unpack[TransferKeywords],
) -> Preview: ...


@overload
def transfer(model: TransferConfig, *, dry_run: bool) -> RunResult | Preview: ...


@showing(TransferConfig)
def transfer(
    model: Model,
    output_dir: str | os.PathLike[str] | None = None,
    *,
    dry_run: bool = False,
    **settings: Unpack[TransferKeywords],
) -> RunResult | Preview:
    """Train new embeddings and a head on a target, around the body of `model`, and score them.

    `model` is a run, its folder, a Hub id, `"random"`, `"scratch"` or a whole `TransferConfig`.
    `settings` are the flags of `tilt-hf transfer`, such as `data="ptb"` or `control="shuffled"`.
    The same call again resumes an unfinished run, and only reads a finished one. With `dry_run` it
    trains nothing, and returns the settings, the splits and a few examples, to print.
    """
    if isinstance(model, TransferConfig):
        config = model.model_copy(update={**settings, "output_dir": output_dir or model.output_dir})
    else:
        output_dir = output_dir or ("unused" if dry_run else None)
        config = TransferConfig(model=model, output_dir=output_dir, **settings)
    if not dry_run:
        return run_transfer(config)
    with collecting_notes() as notes:
        start = starting_point(config.replaced(RunFolder(config.output_dir).rules))
        task = load_task(start)
    return Preview.of_task(start.settings, notes, task)


def run_transfer(settings: TransferConfig, check: Callable[[], None] | None = None) -> RunResult:
    """`check` is called once the inputs are read, and before anything is written."""
    with explaining_limits(settings.output_dir):
        return _transfer(settings.replaced(RunFolder(settings.output_dir).rules), check)


def _transfer(resolved: TransferConfig, check: Callable[[], None] | None) -> RunResult:
    report_to = trackers(resolved)
    check_launch(resolved)
    prepare_process()
    with collecting_notes() as read:
        start = starting_point(resolved)
        resolved = start.settings
        check_deepspeed(resolved, start.family)
        choose_precision(resolved, start.family)  # refuses before the data is read
        task = load_task(start)
        if start.shares_vocabulary and resolved.task_spec.trains:
            task.keeps_embeddings = True
            note("This is the model's own tokenizer, so its embeddings are kept.")
        if resolved.task_spec.trains:
            tokens = float(task.lengths["train"].mean())
            check_fits(resolved, partial(start.build, task, random=True), tokens)
        untrained = start.build(task)
        precision = checked_precision(
            resolved, start.family, partial(deepcopy, untrained), task.longest, is_lm=task.is_lm
        )
    task.tokenizer = family_of(untrained.config).tokenizer_to_save(task.tokenizer)
    if resolved.lora:
        require(
            start.family.can_take_lora,
            "LoRA is for a Hub model. The encoders of tilt_hf are small enough to tune whole.",
        )
        is_local = Path(resolved.model).expanduser().is_dir()
        base = str(start.folder.resolve()) if start.folder and is_local else resolved.model
        with seeded(resolved.seed, "adapter"):
            add_lora(untrained, start.pretrained, base, resolved.revision)
    freezer = freezer_for(resolved)
    if freezer is not None:
        freezer.freeze(untrained)

    body = start.family.describe_body()
    arm = f"{resolved.control or 'pretrained'} {body['encoder']}"
    title = f"Transferring the {arm} to {task.identity['name']} ({resolved.task})"
    title += f", {where(resolved, precision)}"
    trials = Trials(
        resolved,
        start.family.with_config(untrained.config),
        task,
        lambda: deepcopy(untrained),
        freezer,
        precision,
        report_to,
        title,
    )
    identity = run_identity(resolved, model=start.identity, body=body, data=task.identity)
    identity |= {"checkpoint_sha256": start.digest} if start.digest else {}
    if check:
        check()
    names = {"model": start.name, "data": task.identity["name"]}
    with lock_run(resolved, identity, names) as folder:
        if not on_main(lambda: folder.is_finished):
            _train(trials, folder, start, read)
        else:
            announce(caveats(folder.result().results))
        announce(folder.result().results.get("warnings", []))
        return folder.result()


def _train(trials: Trials, folder: RunFolder, start: Start, notes: list[str]) -> None:
    settings, task, state = trials.settings, trials.task, PartialState()
    announce(notes)
    best, by_rate = trials.best(folder)
    model = best.model.to(state.device)
    known = {"validation": best.validation}
    with fast_kernels(model):
        scores = {
            split: known.get(split) or task.score(model, split)
            for split in task.lengths
            if split != "train"
        }

    def finish() -> None:
        if trained := task.training_format:
            trained.record_in(model.config)
        save_model(model, folder.path)
        task.tokenizer.save_pretrained(folder.path)
        own = task.trained_on if settings.task_spec.trains else NOTHING
        save_fingerprints(folder.path, np.union1d(own, start.trained_on))
        metrics: Json = {}
        for split, (scored, records) in scores.items():
            task.save_predictions(folder.path, split, records)
            metrics |= scored
        public = {
            "model": start.name,
            "data": task.identity["name"],
            "mixed_precision": trials.precision,
        }
        for name in ("tokenizer", "grow_into"):
            if (given := getattr(settings, name)) and Path(given).expanduser().exists():
                public[name] = label(Path(given).expanduser())
        compute = best.facts["compute"]
        outcome = {
            "metrics": metrics | task.facts(),
            "learning_rate": {"chosen": best.facts["learning_rate"], "validation": by_rate},
            "compute": compute | (task.spent(compute["tokens"]) if compute["steps"] else {}),
            "environment": environment(state.device, trials.precision, state.num_processes),
            "notes": notes,
            "warnings": (start.pretraining or {}).get("warnings", []) + task.warnings(metrics),
            "embeddings": "kept" if task.keeps_embeddings else "new",
            "columns": {name: getattr(settings, name) for name in COLUMNS},
            "pretraining": start.pretraining,
            "command": command_for(settings, **public),
        }
        finalize_run(folder, outcome, best.facts["history"])

    on_main(finish)
