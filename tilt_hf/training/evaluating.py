"""`evaluate_run`: score a saved run again, or any language model with no training."""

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

    Without `task`, `run` is scored on its own held-out data, or on `data`. Other data than the
    run's own is scored whole, unless it has splits. With `task`, every model gets the same text.
    No object that you pass is changed.

    Args:
        run: A finished run, its folder or its Hub id. With `task`, also a `transformers` language
            model, or its folder or Hub id.
        data: A name, a file, a folder, a Hub dataset, or a `Dataset` or `DatasetDict`.
        task: `"lm"`, `"pairs"`, `"answers"`, `"retrieval"` or `"prompt"`, or your own task that
            trains nothing.
        trust_code: Load the user's code that the run names or holds: a language, a layer, a
            model, a task or `compute_metrics`.
        dry_run: Score nothing, and return the splits and a few examples, to print.
        **settings: The flags of `tilt-hf evaluate`, such as `pack_length`, `shots` or
            `text_column`. `tokenizer` may be a tokenizer, and `compute_metrics` a function.

    Returns:
        The metrics, under names such as `test_perplexity`. Under `dry_run`, a preview.

    Raises:
        TiltError: If the run's own data has changed, if the model was trained on `data`, or if
            the model does not fit the task.

    Examples:
        >>> evaluate_run(model, dataset, task="pairs", tokenizer=tokenizer)["test_accuracy"]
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
        require(task, f"Say what to score this model on, with the task {', '.join(_scores())}.")
        return _scored(run, str(task), dry_run, given | {"data": data})
    folder = RunFolder(locate_checkpoint(os.fspath(run), given.get("revision")))
    run = run.output_dir if isinstance(run, RunResult) else run  # as messages name it
    own_task = folder.finished_results().get("settings", {}).get("task")
    asked = given.keys() & set(SCORE_SETTINGS)
    if task is not None and (
        task != own_task or (task in _scores() and (asked or data is not None))
    ):
        return _scored(run, task, dry_run, given | {"data": data})
    others = sorted(asked - set(READING_SETTINGS if data is not None else ()))
    require(not others, f"{', '.join(others)} needs a task: {', '.join(_scores())}.")
    require(
        folder.is_started or folder.is_finished or not _is_model(folder.path),
        f"{run} is a model, and not a run of tilt_hf. Say what to score it on, with the task "
        f"{', '.join(_scores())}.",
    )
    given.pop("revision", None)
    return _rescored(folder, run, data, trust_code, dry_run, given)


def _scores() -> dict[str, str]:
    """Return the tasks that train nothing, by the names that `evaluate_run` takes for them."""
    names = [task.name for task in TASKS.values() if not task.trains and task is not LM_SCORE]
    return {"lm": LM_SCORE.name} | {name: name for name in names}


def _is_model(folder: Path) -> bool:
    return any(folder.glob("*config.json")) or any(folder.glob("checkpoint-*"))


def score_settings(model: Model, name: str, given: Values) -> TransferConfig:
    """Return the settings that score `model` on the task `name` with no training."""
    if name not in _scores():
        raise unknown_name("task to score", name, _scores())
    data = given["data"]
    if data is None and given.keys() & set(SOURCE_SETTINGS):
        data = OWN_SOURCE
    is_name = isinstance(data, str | os.PathLike)
    task = task_for_data(_scores()[name], os.fspath(data) if is_name else "")
    return TransferConfig.preview(model=model, task=task, **given)


def _scored(model: Model, name: str, dry_run: bool, given: Values) -> Json | Preview:
    settings = score_settings(model, name, given)
    with collecting_notes() as notes:
        start = open_starting_point(settings)
        task = load_task(settings, start)
    if dry_run:
        return Preview.of_task(settings, notes, task)
    scored = start.pretrained.to("cuda" if usable_gpus() else "cpu")
    check_decoder(scored, start.adapter, task.longest)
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
    folder: RunFolder, run: Place, data: Data | None, trust_code: bool, dry_run: bool, given: Values
) -> Json | Preview:
    results = folder.result().results
    require_trusted(folder, trust_code, run)
    if results["kind"] == "pretrain":
        require(not dry_run, f"{run} is a pretraining run. See `tilt-hf pretrain --dry_run`.")
        require(
            data is None or is_label(results["source"]["name"]),
            f"{run} is a pretraining run, which is scored on its own source. Leave out the data, "
            "or transfer the encoder to it.",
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
    metrics = _metrics(task, model, notes)
    if is_own and results.get("scoring_rules"):
        name = f"test_{settings.task_spec.headline.name}"
        require(
            math.isclose(
                results["metrics"].get(name, 0), metrics.get(name, math.inf), rel_tol=1e-3
            ),
            f"{run} was scored by other rules than today's. Its scores are in its results.json. "
            "For today's, score it with --task and --data.",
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
    """Return a transfer's recorded settings, with the given data and ways to read it."""
    recorded = {"data": results["data"]["name"]} | results[
        "settings"
    ]  # all that a published run has
    recorded = folder.record()["settings"] if folder.is_started else recorded
    spec = task_for_settings(recorded)
    if spec.code and not spec.code.sha256:
        files = recorded.get("include") or []
        require(
            trust_code and files,
            f"The task {spec.name} is a user's own. Import its file, give that file as --include, "
            f"or pass --trust_code to run {', '.join(files) or 'the files that the run names'}.",
        )
        for file in files:
            load_file(file)
    functions = {name: given.pop(name, None) for name in FUNCTIONS}
    named = [recorded.get(name) for name in FUNCTIONS]
    if not functions["compute_metrics"] and trust_code and not any(map(is_label, named)):
        functions = dict(zip(FUNCTIONS, named, strict=True))

    changes = {name: results["columns"].get(name) for name in (*COLUMNS, *FORMAT_SETTINGS)}
    if given.get("text_column") not in (None, changes["text_column"]):  # which has the inputs too
        changes["input_column"] = given["text_column"]
    changes |= TransferConfig.checked(given) | functions
    if data is not None:
        require(
            spec.data_format or data == spec.default_data,
            f"The task {spec.name} makes its own data, so it cannot use other data. Leave it out.",
        )
        changes = dict.fromkeys(("encoding", *SPLIT_SETTINGS)) | changes
        changes["data"] = os.fspath(data) if isinstance(data, os.PathLike) else data
    return TransferConfig.unchecked(recorded).replaced(**changes)


def require_trusted(folder: RunFolder, trust_code: bool, name: object = "this run") -> None:
    """Refuse to load a class or a function that a run's data names, unless it is trusted."""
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
    """Open a pretraining run's source again. `source` is its dataset, if that was an object."""
    settings = recorded_settings(folder, results)
    if source is not None:
        settings = settings.replaced(
            source=os.fspath(source) if isinstance(source, os.PathLike) else source
        )
    made_ids = settings.tokenizer or (settings.architecture and not settings.word_tokenizer)
    opened = open_source(
        settings, tokenizer if made_ids and not settings.new_tokenizer else None, folder
    )
    require_unchanged(opened, results, settings.source)
    return build_pretraining_data(settings, opened, adapter, tokenizer)
