"""`evaluate_run`: score a saved run again, or any language model with no training."""

import logging
import os
from pathlib import Path
from typing import Literal, Unpack, overload

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.config.fields import showing
from tilt_hf.config.keywords import ScoreKeywords
from tilt_hf.config.presets import Values
from tilt_hf.config.task_options import SOURCE_SETTINGS
from tilt_hf.config.tasks import LM_SCORE, ON_A_LANGUAGE, OWN_SOURCE, TASKS
from tilt_hf.config.transfer import (
    COLUMNS,
    READING_SETTINGS,
    SCORE_SETTINGS,
    WHERE_SETTINGS,
    TransferConfig,
)
from tilt_hf.data.overlap import load_fingerprints
from tilt_hf.data.pretraining.objectives import PretrainingData
from tilt_hf.data.pretraining.recorded import recorded_settings, require_unchanged
from tilt_hf.data.pretraining.sources import open_source
from tilt_hf.errors import require, unknown_name
from tilt_hf.families import Family, family_of
from tilt_hf.hub.pull import locate
from tilt_hf.migrations import require_same_score
from tilt_hf.notes import collecting_notes
from tilt_hf.own_code import names_code
from tilt_hf.runs import RunFolder, RunResult
from tilt_hf.storage import Json
from tilt_hf.synthetic.registry import is_language
from tilt_hf.tasks.task import SavedRun, Task
from tilt_hf.training.bodies.checks import check_decoder
from tilt_hf.training.bodies.loading import load_for_inference
from tilt_hf.training.devices import usable_gpus
from tilt_hf.training.engine.kernels import fast_kernels
from tilt_hf.training.pretrain.setup import data_for
from tilt_hf.training.pretrain.validation import SourceValidation
from tilt_hf.training.preview import Preview
from tilt_hf.training.transfer.start import load_task, starting_point

SCORES = {"lm": LM_SCORE.name} | {
    t.name: t.name for t in TASKS.values() if not t.trains and t is not LM_SCORE
}


Place = str | os.PathLike[str]


@overload
def evaluate_run(
    run: Place,
    data: Place | None = None,
    *,
    task: str | None = None,
    trust_code: bool = False,
    dry_run: Literal[False] = False,
    **settings: Unpack[ScoreKeywords],
) -> Json: ...


@overload
def evaluate_run(
    run: Place,
    data: Place | None = None,
    *,
    task: str | None = None,
    trust_code: bool = False,
    dry_run: Literal[True],
    **settings: Unpack[ScoreKeywords],
) -> Preview: ...


@showing(TransferConfig)
def evaluate_run(
    run: Place,
    data: Place | None = None,
    *,
    task: str | None = None,
    trust_code: bool = False,
    dry_run: bool = False,
    **settings: Unpack[ScoreKeywords],
) -> Json | Preview:
    """The metrics of a finished run, on its own held-out data or on `data`.

    `data` is a name, a file, a folder or a Hub dataset. Other data than the run's own is scored
    whole, unless it has splits. The columns are for a table whose own are not named as the run's
    were. `encoding` is that of `data`, where it cannot be detected.
    A run on a user's own class loads that class only under `trust_code`.

    With `task`, which is `lm`, `pairs`, `retrieval` or `prompt`, `run` may be any language model: a
    run, a `transformers` folder or a Hub id. Every model then gets the same text, and `settings`
    are the flags of `tilt-hf evaluate`, such as `pack_length`, `shots` or `num_examples`.

    With `dry_run` it scores nothing, and returns the splits and a few examples, to print.
    """
    for name in settings.keys() - {*SCORE_SETTINGS, *WHERE_SETTINGS}:
        raise unknown_name("setting of a score", name, (*SCORE_SETTINGS, *WHERE_SETTINGS))
    folder = RunFolder(locate(os.fspath(run), settings.get("revision")))
    run = run.output_dir if isinstance(run, RunResult) else run  # as messages name it
    own = folder.finished_results().get("settings", {}).get("task")
    asked = settings.keys() & set(SCORE_SETTINGS)
    if task is not None and (task != own or asked or data):
        return _scored(run, task, dry_run, {**settings, "data": data})
    others = sorted(asked - set(READING_SETTINGS if data else ()))
    require(not others, f"{', '.join(others)} needs a task: {', '.join(SCORES)}.")
    require(
        folder.is_started or folder.is_finished or not _is_model(folder.path),
        f"{run} is a model, and not a run of tilt_hf. Say what to score it on, with the task "
        f"{', '.join(SCORES)}.",
    )
    return _rescored(folder, run, data, trust_code, dry_run, {**settings, "revision": None})


def _is_model(folder: Path) -> bool:
    return any(folder.glob("*config.json")) or any(folder.glob("checkpoint-*"))


def score_settings(model: Place, name: str, given: Values) -> TransferConfig:
    if name not in SCORES:
        raise unknown_name("task to score", name, SCORES)
    data = given["data"] or (OWN_SOURCE if given.keys() & set(SOURCE_SETTINGS) else "")
    if name in ON_A_LANGUAGE and (data == OWN_SOURCE or is_language(os.fspath(data))):
        name = ON_A_LANGUAGE[name].name
    return TransferConfig.preview(model=model, task=SCORES[name], **given)


def _scored(model: Place, name: str, dry_run: bool, given: Values) -> Json | Preview:
    settings = score_settings(model, name, given)
    with collecting_notes() as notes:
        start = starting_point(settings)
        task = load_task(start)
    if dry_run:
        return Preview.of_task(settings, notes, task)
    scored = start.pretrained.to("cuda" if usable_gpus() else "cpu")
    check_decoder(scored, start.family, task.longest)
    return _metrics(task, scored, notes)


def _metrics(task: Task, model: PreTrainedModel, notes: list[str]) -> Json:
    for note in notes:
        logging.getLogger(__name__).warning(note)
    metrics: Json = {}
    for split in task.lengths:
        with fast_kernels(model):
            metrics |= task.score(model, split)[0]
    for warning in task.warnings(metrics):
        logging.getLogger(__name__).warning(warning)
    return metrics | task.facts()


def _rescored(
    folder: RunFolder,
    run: Place,
    data: Place | None,
    trust_code: bool,
    dry_run: bool,
    reading: Values,
) -> Json | Preview:
    results = folder.result().results
    require_trusted(folder, trust_code, run)
    model, tokenizer = load_for_inference(folder.path)
    family = family_of(model.config)
    if model.can_generate():
        check_decoder(model, family)
    if results["kind"] == "pretrain":
        require(
            data is None,
            f"{run} is a pretraining run, which is scored on its own source. Leave out the data, "
            "or transfer the encoder to it.",
        )
        require(not dry_run, f"{run} is a pretraining run. See `tilt-hf pretrain --dry_run`.")
        return SourceValidation(pretraining_data(folder, results, family, tokenizer))(model)

    given = {name: results["columns"].get(name) for name in COLUMNS}
    if reading.get("text_column") not in (None, given["text_column"]):  # which has the inputs too
        given["input_column"] = reading["text_column"]
    given |= TransferConfig.checked(reading)
    if data is not None:
        given["encoding"] = reading.get("encoding")
    known = {"data": results["data"]["name"]} | results["settings"]  # all that a published run has
    known = folder.record()["settings"] if folder.is_started else known
    settings = TransferConfig.unchecked(known).replaced(folder.rules, **given)
    saved = SavedRun(folder.path, settings, results, family, tokenizer)
    with collecting_notes() as notes:
        task = settings.task_spec.load_class().restore(saved, os.fspath(data) if data else None)
    task.measure_overlap(load_fingerprints(folder.path))
    is_own = task.identity.get("sha256") == results["data"].get("sha256")
    if not is_own:
        task.require_unseen(os.fspath(run))
    if dry_run:
        return Preview.of_task(settings, notes, task)
    metrics = _metrics(task, model, notes)
    if is_own and not settings.task_spec.trains:
        require_same_score(results, metrics, f"test_{settings.task_spec.headline.name}", run)
    return metrics


def require_trusted(folder: RunFolder, trust_code: bool, name: object = "this run") -> None:
    results = folder.result().results
    recorded = folder.record()["settings"] if folder.is_started else {}
    for key in ("source", "data", "perturb"):
        described = results.get(key, {}).get("name")
        for code in (recorded.get(key), described, results["settings"].get(key)):
            require(
                trust_code or not names_code(str(code)),
                f"Scoring {name} would run the code of {code}. If you trust it, pass --trust_code.",
            )


def pretraining_data(
    folder: RunFolder, results: Json, family: Family, tokenizer: PreTrainedTokenizerBase
) -> PretrainingData:
    settings = recorded_settings(folder, results)
    data = data_for(settings, open_source(settings), family, tokenizer)
    require_unchanged(data.source, results, settings.source)
    return data
