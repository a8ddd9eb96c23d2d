"""Reconstructs the training data of a finished pretraining run from the run's saved files."""

from pathlib import Path

from tilt_hf.config.identity import without_unrecorded_digests
from tilt_hf.config.pretrain import CorpusOptions, PretrainConfig
from tilt_hf.config.task_options import SOURCE_SETTINGS
from tilt_hf.config.tasks import OWN_SOURCE
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.pretraining.source import PretrainingSource
from tilt_hf.errors import require
from tilt_hf.runs import RunFolder
from tilt_hf.storage import Json
from tilt_hf.synthetic.registry import get_language, is_language
from tilt_hf.user_code import refers_to_code


def recorded_settings(folder: RunFolder, results: Json) -> PretrainConfig:
    """Return the settings with which a finished pretraining run was trained.

    A run that was published to the Hub has no `run.json`. Its settings then come from its results,
    which hold names in place of local paths.
    """
    source = results["source"]
    parent = RunFolder(folder.path.parent)
    if folder.path == parent.snapshot(results["compute"]["steps"]) and parent.is_started:
        folder = parent
    names = {"source": source["name"], "architecture": (results["architecture"] or {}).get("name")}
    values = (
        folder.record()["settings"] if folder.is_started else source | names | results["settings"]
    )
    settings = PretrainConfig.unchecked(values)
    if source["kind"] == "token_ids":
        settings = settings.replaced(vocab_size=source["words"])
    # The results hold the histogram of lengths, so a corpus that it came from is not read again.
    if source["kind"] == "language":
        if settings.lengths_from:
            no_corpus = CorpusOptions.defaults() | {"lengths_from": None}
            settings = settings.replaced(**no_corpus, lengths=source["lengths"])
        if not folder.is_started:
            options = tuple(f"{name}={value}" for name, value in source.get("options", {}).items())
            settings = settings.replaced(language_options=options or None)
    return settings


def require_unchanged(source: PretrainingSource, results: Json, name: str) -> None:
    """Raise an error if the pretraining data, or the code that makes it, changed since a run."""
    recorded = results["source"]
    current = without_unrecorded_digests(source.identity, recorded)
    keys = current.keys() & {"sha256", "helpers_sha256", "perturb_sha256"}
    require(
        all(current[key] == recorded.get(key) for key in keys),
        f"The source {name} has changed since this run was trained, so the run cannot be scored "
        "on it again. Restore the original source, or pretrain a new model.",
    )


def source_to_score(
    settings: TransferConfig, model: Path | None
) -> tuple[PretrainConfig, Json | None]:
    """Return the settings of the pretraining data to score a model on, and the model's results.

    The settings are those of the model's own pretraining run, overridden by any that `settings`
    gives. The results are None if the model does not come from a pretraining run.
    """
    folder = RunFolder(model or settings.model)
    results: Json | None = folder.finished_results()
    if results and results["kind"] == "pretrain":
        base = recorded_settings(folder, results)
    else:
        require(
            settings.data != OWN_SOURCE,
            "This model is not the result of a pretraining run of tilt_hf, so it has no recorded "
            "source to be scored on. Name a language with --data.",
        )
        base = PretrainConfig.preview()
        results = None
    given = {name: getattr(settings, name) for name in (*SOURCE_SETTINGS, "vocab_size")}
    given = {name: value for name, value in given.items() if value is not None}
    if settings.data not in (OWN_SOURCE, base.source):
        uses = get_language(settings.data).uses
        defaults = base.defaults()
        shaping = ("zipf_exponent", "open_probability", "max_depth", "successors", "switches")
        dropped = {*shaping, "language_options", *CorpusOptions.model_fields} - uses
        dropped -= {"min_length", "max_length"} if is_language(base.source) else set()
        # A grammar has its own defaults for the lengths and the depth.
        dropped |= {"lengths", "max_depth"} if "switches" in uses else set()
        base = base.replaced(**{n: defaults[n] for n in dropped}, source=settings.data)
    named = (settings.data, base.source), (settings.perturb, base.perturb)
    for (requested, recorded), flag in zip(named, ("data", "perturb"), strict=True):
        require(
            requested == recorded
            or (flag == "perturb" and requested)
            or not refers_to_code(recorded or ""),
            f"Scoring this run would execute the Python code in {recorded}. If you trust that "
            f"code, confirm it by passing --{flag} {recorded}.",
        )
    given |= {"min_length": None, "max_length": None} if "lengths" in given else {}
    if "language_options" in given:
        given["language_options"] = (*(base.language_options or ()), *given["language_options"])
    given |= {"window": settings.window} if "perturb" in given else {}
    return base.replaced(**given, held_out_words=0), results
