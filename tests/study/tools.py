"""Builds small studies, and study folders whose scores are made up instead of trained."""

import json
import math
import textwrap
from itertools import chain

from tests.helpers import MICRO_SHAPE
from tilt_hf import Study
from tilt_hf.study.executors.worker import perform_run


def micro_study(corpus, **changes):
    """Return the definition of a study whose runs take only a few steps."""
    return {
        "preset": "tiny",
        "seeds": 1,
        "sources": ["zipf_nesting_dependency"],
        "targets": {"text": str(corpus)},
        "controls": ["random"],
        "readout": False,
        "pretrain": MICRO_SHAPE | {"vocab_size": 20, "validation_sentences": 20},
        "transfer": {"batch_size": 8},
        "max_steps": 4,
    } | changes


def run_in_process(monkeypatch):
    def run_here(folder, seeds, planned, workers, ended, deadline):
        for job in chain.from_iterable(seeds):
            if not deadline.has_passed:
                ended(job, perform_run(folder, job))

    monkeypatch.setattr("tilt_hf.study.executors.local.run_locally", run_here)


def written(folder, text, name="study.yaml"):
    (folder / name).write_text(textwrap.dedent(text).lstrip("\n"), "utf-8")
    return folder / name


def scored(definition, folder, score):
    """Create the study's folder, with `score(cell)` as each transfer's main metric.

    `score` may return a pair of validation and test scores. If it returns None the run is left
    undone, and if it returns a string the run fails with that message.
    """
    study = Study(definition, folder)
    plan = study._plan
    records = {}
    study._folder.save_plan(plan)
    for cell in plan.cells:
        value = score(cell)
        if isinstance(value, str):
            study._folder.fail(cell.run, value, is_final=value == "diverged")
        elif value is not None:
            pair = value if isinstance(value, tuple) else (value, value)
            records[cell.run] = _record(study._jobs[cell.run].settings, cell, *pair)
            if plan.needs[cell.run]:
                records[plan.needs[cell.run]] = records[cell.run]
    lines = (json.dumps({"format_version": 1, "run": run} | r) for run, r in records.items())
    (folder / "results.jsonl").write_text("".join(f"{line}\n" for line in lines))
    return study


def _record(settings, cell, validation, test):
    """Return the record of a made-up run.

    For the task `lm`, the loss falls linearly from 9 and reaches its final value at 1,000 tokens.
    """
    task = settings["task"]
    control = settings.get("control")
    metrics = {}
    curve = []
    for split, value in (("validation", validation), ("test", test)):
        names = {"lm": ["perplexity"], "parse": ["las", "uas"]}.get(task, ["accuracy"])
        metrics |= {f"{split}_{name}": value for name in names}
        if task == "lm":
            metrics |= {f"{split}_loss": math.log(value), f"{split}_unknown_rate": 0.1}
            metrics |= {"vocabulary_size": 10_000}
            curve = [[1, 9], [1000, math.log(validation)]]
        if task == "probe":
            metrics[f"{split}_accuracy_by_offset"] = {str(-k): value / (1 + k) for k in range(3)}
    compute = {"tokens": 1000, "parameters": 10 * settings.get("hidden_size", 1), "seconds": 1}
    spent = compute | {"steps": 10, "tokens": 100, "flop": 6000}
    pretraining = {"source": {"name": cell.arm.source}, "compute": spent}
    is_frozen = settings.get("freeze_encoder", task != "classify")
    results = {
        "format_version": 2,
        "kind": "transfer",
        "metrics": metrics,
        "compute": compute,
        "pretraining": None if control not in (None, "shuffled") else pretraining,
        "settings": {
            "control": control,
            "train_size": settings["train_size"],
            "freeze_encoder": control != "scratch" and is_frozen is not False,
        },
        "data": {"name": cell.arm.target, "examples": {"validation": 5, "test": 5}},
        "model": {"name": settings.get("model", "encoder")},
        "body": {
            "encoder": settings.get("encoder", "transformer"),
            "num_hidden_layers": 2,
            "hidden_size": 16,
        },
        "learning_rate": {"chosen": settings.get("learning_rate", 0.01)},
        "notes": [],
        "environment": {
            "device": "cpu",
            "threads": 1,
            "mixed_precision": "no",
            "versions": {"tilt_hf": "0", "torch": "0"},
        },
    }
    return {"results": results, "curve": curve}
