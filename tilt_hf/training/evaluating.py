"""Defines `evaluate_run`, which scores a saved run again, or a language model without training."""

import logging
import math
import os
from pathlib import Path
from typing import Literal, TypeAlias, Unpack, overload

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from tilt_hf.adapters import ModelAdapter, adapter_for
from tilt_hf.config.data_options import FORMAT_SETTINGS, SPLIT_SETTINGS
from tilt_hf.config.fields import FUNCTIONS, is_label, with_config_signature
from tilt_hf.config.identity import identity_differences
from tilt_hf.config.keywords import DatasetLike, ScoreKeywords
from tilt_hf.config.presets import Values
from tilt_hf.config.run import with_data_settings
from tilt_hf.config.task_options import SOURCE_SETTINGS
from tilt_hf.config.tasks import LM_SCORE, OWN_SOURCE, TASKS
from tilt_hf.config.transfer import (
    COLUMNS,
    LOCATION_SETTINGS,
    READING_SETTINGS,
    SCORE_SETTINGS,
    TransferConfig,
    task_for_settings,
)
from tilt_hf.data.files.resolve import task_for_data
from tilt_hf.data.load import load_target, load_to_rescore, open_source
from tilt_hf.data.overlap import load_fingerprints
from tilt_hf.data.pretraining.objectives import PretrainingData
from tilt_hf.data.pretraining.recorded import recorded_settings, require_unchanged
from tilt_hf.errors import collecting_notes, require, unknown_name
from tilt_hf.hub.pull import locate_checkpoint
from tilt_hf.runs import RunFolder, RunResult
from tilt_hf.storage import Json
from tilt_hf.tasks.registry import TASK_CLASSES
from tilt_hf.tasks.task import SavedRun, Task
from tilt_hf.tasks.user_metrics import UserMetrics
from tilt_hf.training.bodies.checks import check_decoder
from tilt_hf.training.bodies.loading import load_for_inference
from tilt_hf.training.devices import usable_gpus
from tilt_hf.training.engine.kernels import fast_kernels
from tilt_hf.training.pretrain.setup import build_pretraining_data
from tilt_hf.training.pretrain.validation import SourceValidation
from tilt_hf.training.preview import Preview
from tilt_hf.training.transfer.start import load_task, open_starting_point
from tilt_hf.user_code import load_file, refers_to_code

Place = str | os.PathLike[str]
Model: TypeAlias = Place | PreTrainedModel
Data: TypeAlias = Place | DatasetLike


@overload
def evaluate_run(
    run: Model,
    data: Data | None = None,
    *,
    task: str | None = None,
    trust_code: bool = False,
    dry_run: Literal[False] = False,
    **settings: Unpack[ScoreKeywords],
) -> Json: ...


@overload
def evaluate_run(
    run: Model,
    data: Data | None = None,
    *,
    task: str | None = None,
    trust_code: bool = False,
    dry_run: Literal[True],
    **settings: Unpack[ScoreKeywords],
) -> Preview: ...


@with_config_signature(TransferConfig)
def evaluate_run(
    run: Model,
    data: Data | None = None,
    *,
    task: str | None = None,
    trust_code: bool = False,
    dry_run: bool = False,
    **settings: Unpack[ScoreKeywords],
) -> Json | Preview:
    """Score a finished run again, or score any language model with no training.

    Without `task`, `run` is scored on its own held-out data, or on `data` if that is given. New
    data is scored in full, unless it is divided into splits. With `task`, the model is scored on
    that task without training, and every model gets the same text. No object that you pass is
    changed.

    Args:
        run: A finished run, its folder or its Hub id. With `task`, also a `transformers` language
            model, or its folder or Hub id.
        data: A name, a file, a folder, a Hub dataset, or a `Dataset` or `DatasetDict`.
        task: `"lm"`, `"pairs"`, `"answers"`, `"retrieval"` or `"prompt"`, or your own task that
            trains nothing.
        trust_code: Load the user's code that the run names or holds: a language, a layer, a
            model, a task or `compute_metrics`.
        dry_run: Return a printable preview of the splits and a few examples instead of scores.
        **settings: The flags of `tilt-hf evaluate`, such as `pack_length`, `shots` or
            `text_column`. `tokenizer` may be a tokenizer, and `compute_metrics` a function.

    Returns:
        The metrics, under names such as `test_perplexity`. Under `dry_run`, a preview.

    Raises:
        TiltError: If the run's own data has changed, if the model was trained on `data`, or if
            the model does not fit the task.

    Examples:
        >>> from tilt_hf import evaluate_run
        >>> evaluate_run("runs/ptb")["test_perplexity"]
        >>> evaluate_run("openai-community/gpt2", "blimp", task="pairs")["test_accuracy"]
    """
    known = (*SCORE_SETTINGS, *LOCATION_SETTINGS, *FUNCTIONS, "include")
    for name in settings.keys() - set(known):
        raise unknown_name("setting of a score", name, known)
    given: Values = {name: value for name, value in settings.items() if value is not None}
    for file in TransferConfig.checked({"include": given.get("include")}).get("include", ()):
        load_file(file)
    if trust_code:
        given["trust_code"] = True
    given = with_data_settings(given | {"data": data}, "data")
    data = given.pop("data")
    if not isinstance(run, str | os.PathLike):
        require(
            task,
            "Scoring a model object needs a task. Set task to one of: "
            f"{', '.join(_scoring_tasks())}.",
        )
        return _score_model(run, str(task), dry_run, given | {"data": data})
    folder = RunFolder(locate_checkpoint(os.fspath(run), given.get("revision")))
    run = run.output_dir if isinstance(run, RunResult) else run  # as messages name it
    run_task = folder.finished_results().get("settings", {}).get("task")
    score_options = given.keys() & set(SCORE_SETTINGS)
    if task is not None and (
        task != run_task or (task in _scoring_tasks() and (score_options or data is not None))
    ):
        return _score_model(run, task, dry_run, given | {"data": data})
    needing_task = sorted(score_options - set(READING_SETTINGS if data is not None else ()))
    require(
        not needing_task,
        f"{', '.join(needing_task)} can be used only together with a task. Set task to one of: "
        f"{', '.join(_scoring_tasks())}.",
    )
    require(
        folder.is_started or folder.is_finished or not _is_model(folder.path),
        f"{run} is a model and not a tilt_hf run, so it has no task of its own to be scored on. "
        f"Set task to one of: {', '.join(_scoring_tasks())}.",
    )
    given.pop("revision", None)
    return _rescore_run(folder, run, data, trust_code, dry_run, given)


def _scoring_tasks() -> dict[str, str]:
    """Return the tasks that train nothing, by the names that `evaluate_run` takes for them."""
    names = [task.name for task in TASKS.values() if not task.trains and task is not LM_SCORE]
    return {"lm": LM_SCORE.name} | {name: name for name in names}


def _is_model(folder: Path) -> bool:
    return any(folder.glob("*config.json")) or any(folder.glob("checkpoint-*"))


def score_settings(model: Model, name: str, given: Values) -> TransferConfig:
    """Return the settings that score `model` on the task `name` with no training."""
    if name not in _scoring_tasks():
        raise unknown_name("task to score", name, _scoring_tasks())
    data = given["data"]
    if data is None and given.keys() & set(SOURCE_SETTINGS):
        data = OWN_SOURCE
    is_name = isinstance(data, str | os.PathLike)
    task = task_for_data(_scoring_tasks()[name], os.fspath(data) if is_name else "")
    return TransferConfig.preview(model=model, task=task, **given)


def _score_model(model: Model, name: str, dry_run: bool, given: Values) -> Json | Preview:
    settings = score_settings(model, name, given)
    with collecting_notes() as notes:
        start = open_starting_point(settings)
        task = load_task(settings, start)
    if dry_run:
        return Preview.of_task(settings, notes, task)
    pretrained = start.pretrained.to("cuda" if usable_gpus() else "cpu")
    check_decoder(pretrained, start.adapter, task.longest)
    return _score_splits(task, pretrained, notes)


def _score_splits(task: Task, model: PreTrainedModel, notes: list[str]) -> Json:
    for note in notes:
        logging.getLogger(__name__).warning(note)
    metrics: Json = {}
    for split in task.lengths:
        with fast_kernels(model):
            metrics |= task.score(model, split)[0]
    for warning in task.warnings(metrics):
        logging.getLogger(__name__).warning(warning)
    return metrics | task.facts()


def _rescore_run(
    folder: RunFolder, run: Place, data: Data | None, trust_code: bool, dry_run: bool, given: Values
) -> Json | Preview:
    results = folder.result().results
    require_trusted(folder, trust_code, run)
    if results["kind"] == "pretrain":
        require(
            not dry_run,
            f"{run} is a pretraining run, for which evaluate has no dry run. Use `tilt-hf "
            "pretrain --dry_run` instead.",
        )
        require(
            data is None or is_label(results["source"]["name"]),
            f"{run} is a pretraining run, which is scored on the data that it was pretrained on. "
            "Leave out the data, or transfer the model to that data.",
        )
        model, tokenizer = _load_checked(folder, trust_code)
        source = pretraining_data(folder, results, adapter_for(model.config), tokenizer, data)
        return SourceValidation(source)(model)

    settings = _transfer_settings(folder, results, trust_code, given, data)
    task_class = TASK_CLASSES[settings.task_spec.name]
    model, tokenizer = _load_checked(folder, trust_code, task_class.model_class)
    adapter = adapter_for(model.config)
    with collecting_notes() as notes:
        if settings.task_spec.trains:
            loaded, is_own = load_to_rescore(settings, tokenizer, folder, is_given=data is not None)
            if not is_own:  # the run's limit on its own held-out data does not apply to other data
                settings = settings.replaced(num_examples=None)
            task = task_class.restore(loaded, SavedRun(settings, adapter, tokenizer))
        else:
            to_score = load_target(settings, tokenizer, run=folder if data is None else None)
            task = task_class.restore(to_score, SavedRun(settings, adapter, tokenizer))
            is_own = not identity_differences(results["data"], task.identity)
            require(is_own or data is not None, folder.changed_data_message(settings.data))
    task.measure_overlap(load_fingerprints(folder.path))
    if not is_own:
        task.require_unseen(os.fspath(run))
    if settings.compute_metrics:
        UserMetrics.of(settings).add_to(task)
    if dry_run:
        return Preview.of_task(settings, notes, task)
    metrics = _score_splits(task, model, notes)
    if is_own and results.get("scoring_rules"):
        name = f"test_{settings.task_spec.headline.name}"
        require(
            math.isclose(
                results["metrics"].get(name, 0), metrics.get(name, math.inf), rel_tol=1e-3
            ),
            f"{run} was scored by an earlier version of tilt_hf under different rules, so its "
            "scores cannot be reproduced. They are in its results.json. To score it under the "
            "current rules, pass --task and --data.",
        )
    return metrics


def _load_checked(
    folder: RunFolder, trust_code: bool, head: type[PreTrainedModel] | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    model, tokenizer = load_for_inference(folder.path, head, trust_code)
    if model.can_generate():
        check_decoder(model, adapter_for(model.config))
    return model, tokenizer


def _transfer_settings(
    folder: RunFolder, results: Json, trust_code: bool, given: Values, data: Data | None
) -> TransferConfig:
    """Return a fine-tuning run's saved settings, updated with any new data and how to read it."""
    # A run from the Hub has only its results, without the record of all its settings.
    recorded = {"data": results["data"]["name"]} | results["settings"]
    recorded = folder.record()["settings"] if folder.is_started else recorded
    spec = task_for_settings(recorded)
    if spec.code and not spec.code.sha256:
        files = recorded.get("include") or []
        require(
            trust_code and files,
            f"The task {spec.name} is defined in a user's file, which has not been loaded. Import "
            "that file, give it as --include, or pass --trust_code to run "
            f"{', '.join(files) or 'the files that the run names'}.",
        )
        for file in files:
            load_file(file)
    functions = {name: given.pop(name, None) for name in FUNCTIONS}
    named = [recorded.get(name) for name in FUNCTIONS]
    if not functions["compute_metrics"] and trust_code and not any(map(is_label, named)):
        functions = dict(zip(FUNCTIONS, named, strict=True))

    changes = {name: results["columns"].get(name) for name in (*COLUMNS, *FORMAT_SETTINGS)}
    # A new text column replaces the run's input column too.
    if given.get("text_column") not in (None, changes["text_column"]):
        changes["input_column"] = given["text_column"]
    changes |= TransferConfig.checked(given) | functions
    if data is not None:
        require(
            spec.data_format or data == spec.default_data,
            f"The task {spec.name} generates its own data, so it cannot be scored on other data. "
            "Leave out the data.",
        )
        changes = dict.fromkeys(("encoding", *SPLIT_SETTINGS)) | changes
        changes["data"] = os.fspath(data) if isinstance(data, os.PathLike) else data
    return TransferConfig.unchecked(recorded).replaced(**changes)


def require_trusted(folder: RunFolder, trust_code: bool, name: object = "this run") -> None:
    """Raise an error if a run's data comes from a user's code and `trust_code` is not set."""
    results = folder.result().results
    recorded = folder.record()["settings"] if folder.is_started else {}
    for key in ("source", "data", "perturb"):
        described = results.get(key, {}).get("name")
        for code in (recorded.get(key), described, results["settings"].get(key)):
            require(
                trust_code or not refers_to_code(str(code)),
                f"Scoring {name} would run the code of {code}. If you trust it, pass --trust_code.",
            )


def pretraining_data(
    folder: RunFolder,
    results: Json,
    adapter: ModelAdapter,
    tokenizer: PreTrainedTokenizerBase,
    source: Data | None = None,
) -> PretrainingData:
    """Load a pretraining run's data again. If that was a `Dataset` object, pass it as `source`."""
    settings = recorded_settings(folder, results)
    if source is not None:
        settings = settings.replaced(
            source=os.fspath(source) if isinstance(source, os.PathLike) else source
        )
    used_given_tokenizer = settings.tokenizer or (
        settings.architecture and not settings.word_tokenizer
    )
    opened = open_source(
        settings, tokenizer if used_given_tokenizer and not settings.new_tokenizer else None, folder
    )
    require_unchanged(opened, results, settings.source)
    return build_pretraining_data(settings, opened, adapter, tokenizer)
