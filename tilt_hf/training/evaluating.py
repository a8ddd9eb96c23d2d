"""`evaluate_run`: score a saved run again, or any language model with no training."""

import logging
import os
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any, TypeVar

from tilt_hf.data.pretraining.objectives import PretrainingData
from tilt_hf.errors import require, unknown_name
from tilt_hf.families import Family, family_of
from tilt_hf.hub.pull import locate
from tilt_hf.notes import collecting_notes
from tilt_hf.runs import RunFolder
from tilt_hf.settings.common import RunSettings
from tilt_hf.settings.identity import comparable
from tilt_hf.settings.pretraining import CorpusSettings, PretrainSettings
from tilt_hf.settings.tasks import LM_SCORE, TASKS
from tilt_hf.settings.transferring import TransferSettings
from tilt_hf.synthetic.language import LanguageSettings
from tilt_hf.synthetic.own_code import names_code
from tilt_hf.tasks.task import SavedRun, Task
from tilt_hf.training.bodies.checks import require_causal, require_length
from tilt_hf.training.bodies.loading import load_for_inference
from tilt_hf.training.devices import usable_gpus
from tilt_hf.training.engine.kernels import fast_kernels
from tilt_hf.training.pretrain.setup import data_for, source_of
from tilt_hf.training.pretrain.validation import SourceValidation
from tilt_hf.training.transfer.start import load_task, starting_point

Settings = TypeVar("Settings", bound=RunSettings)
_SCORE_SETTINGS = ("tokenizer", "pack_length", "shots", "num_examples", "num_documents")
SCORES = {"lm": LM_SCORE.name} | {
    t.name: t.name for t in TASKS.values() if not t.trains and t is not LM_SCORE
}


def evaluate_run(
    run: str | os.PathLike[str],
    data: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    text_column: str | None = None,
    label_column: str | None = None,
    encoding: str | None = None,
    trust_code: bool = False,
    task: str | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """The metrics of a finished run, on its own held-out data or on `data`.

    `data` is a name, a folder of splits, or a file. A file that the run has not seen is scored
    whole, as test data. The columns are for a table whose own are not named as the run's were.
    `encoding` is that of `data`, where it cannot be detected.
    A run on a user's own class loads that class only under `trust_code`.

    With `task`, which is `lm`, `pairs`, `retrieval` or `prompt`, `run` may be any language model: a
    run, a `transformers` folder or a Hub id. `settings` are then `tokenizer`, `pack_length`,
    `shots`, `num_examples` or `num_documents`.
    """
    for name in settings.keys() - set(_SCORE_SETTINGS):
        raise unknown_name("setting of a score", name, _SCORE_SETTINGS)
    folder = RunFolder(locate(os.fspath(run), revision))
    columns = {"text_column": text_column, "label_column": label_column, "encoding": encoding}
    own = folder.result().results["settings"].get("task") if folder.is_finished else None
    if task is not None and (task != own or settings):
        return _scored(run, task, data=data, revision=revision, **columns, **settings)
    require(not settings, f"{', '.join(settings)} needs a task: {', '.join(SCORES)}.")
    require(
        folder.is_started or folder.is_finished or not _is_model(folder.path),
        f"{run} is a model, and not a run of tilt_hf. Say what to score it on, with the task "
        f"{', '.join(SCORES)}.",
    )
    return _rescored(folder, run, data, trust_code, **columns)


def _is_model(folder: Path) -> bool:
    return any(folder.glob("*config.json")) or any(folder.glob("checkpoint-*"))


def _scored(model: str | os.PathLike[str], name: str, **given: Any) -> dict[str, Any]:
    if name not in SCORES:
        raise unknown_name("task to score", name, SCORES)
    settings = TransferSettings.preview(model=model, task=SCORES[name], **given)
    with collecting_notes() as notes:
        start = starting_point(settings)
        task = load_task(start)
    scored = start.pretrained.to("cuda" if usable_gpus() else "cpu")
    if start.family.needs_checking and not start.family.is_bidirectional:
        require_causal(scored)
        require_length(scored.eval(), task.longest)
    task.notes[:0] = notes
    return _metrics(task, scored)


def _metrics(task: Task, model: Any) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    for split in task.lengths:
        with fast_kernels(model):
            metrics |= task.score(model, split)[0]
    for note in task.notes + task.warnings(metrics):
        logging.getLogger(__name__).warning(note)
    return metrics | task.facts()


def _rescored(
    folder: RunFolder,
    run: str | os.PathLike[str],
    data: str | os.PathLike[str] | None,
    trust_code: bool,
    text_column: str | None,
    label_column: str | None,
    encoding: str | None,
) -> dict[str, Any]:
    results = folder.result().results
    require_trusted(folder, trust_code, run)
    model, tokenizer = load_for_inference(folder.path)
    family = family_of(model.config)
    if family.needs_checking and model.can_generate() and not family.is_bidirectional:
        require_causal(model)
    if results["kind"] == "pretrain":
        require(
            data is None,
            f"{run} is a pretraining run, which is scored on its own source. Leave out the data, "
            "or transfer the encoder to it.",
        )
        return SourceValidation(pretraining_data(folder, results, family, tokenizer))(model)

    settings = _settings(TransferSettings, folder, results, {"data": results["data"]["name"]})
    given: dict[str, Any] = {
        "text_column": text_column,
        "label_column": label_column,
        "input_column": text_column,
    }
    settings = replace(settings, **{k: v or results["columns"].get(k) for k, v in given.items()})
    if data is not None or encoding:
        settings = replace(settings, encoding=encoding)
    saved = SavedRun(folder.path, settings, results, family, tokenizer)
    task = settings.task_spec.load_class().restore(saved, None if data is None else os.fspath(data))
    return _metrics(task, model)


def require_trusted(folder: RunFolder, trust_code: bool, name: object = "this run") -> None:
    results = folder.result().results
    recorded = folder.record()["settings"] if folder.is_started else {}
    for key in ("source", "data"):
        described = results.get(key, {}).get("name")
        for code in (recorded.get(key), described, results["settings"].get(key)):
            require(
                trust_code or not names_code(str(code)),
                f"Scoring {name} would run the code of {code}. If you trust it, pass --trust_code.",
            )


def pretraining_data(
    folder: RunFolder, results: dict[str, Any], family: Family, tokenizer: Any
) -> PretrainingData:
    source = results["source"]
    names = {"source": source["name"], "architecture": (results["architecture"] or {}).get("name")}
    settings = _settings(PretrainSettings, folder, results, source | names)
    if source["kind"] == "language":  # the run knows the lengths, wherever they were taken from
        if settings.lengths_from:
            no_corpus: dict[str, Any] = asdict(CorpusSettings()) | {"lengths_from": None}
            settings = replace(settings, **no_corpus, lengths=source["lengths"])
        if not folder.is_started:  # its identity has every setting, and not only those in use
            options = tuple(f"{name}={value}" for name, value in source.get("options", {}).items())
            settings = replace(settings, **_unused(source), language_options=options or None)
    data = data_for(settings, source_of(settings), family, tokenizer)
    now = comparable(data.source.identity, source)
    require(
        all(now.get(key) == source.get(key) for key in ("sha256", "helpers_sha256") if key in now),
        f"{settings.source} has changed since this run, so it cannot be scored again.",
    )
    return data


def _unused(source: dict[str, Any]) -> dict[str, Any]:
    usual = LanguageSettings().canonical()
    return {k: None for k in ("zipf_exponent", "open_probability") if source.get(k) == usual[k]}


def _settings(
    kind: type[Settings], folder: RunFolder, results: dict[str, Any], fallback: dict[str, Any]
) -> Settings:
    """The run's settings. A published run has no `run.json`, and so names where it had paths."""
    known = folder.record()["settings"] if folder.is_started else fallback | results["settings"]
    return kind(**{field.name: known[field.name] for field in fields(kind) if field.name in known})
