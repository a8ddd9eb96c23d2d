"""The source of a finished pretraining run, from what the run recorded."""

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
    """A published run has no `run.json`, and so names where it had paths."""
    source, parent = results["source"], RunFolder(folder.path.parent)
    if folder.path == parent.snapshot(results["compute"]["steps"]) and parent.is_started:
        folder = parent
    names = {"source": source["name"], "architecture": (results["architecture"] or {}).get("name")}
    known = (
        folder.record()["settings"] if folder.is_started else source | names | results["settings"]
    )
    settings = PretrainConfig.unchecked(known)
    if source["kind"] == "token_ids":
        settings = settings.replaced(vocab_size=source["words"])
    if source["kind"] == "language":  # the run knows the lengths, wherever they were taken from
        if settings.lengths_from:
            no_corpus = CorpusOptions.defaults() | {"lengths_from": None}
            settings = settings.replaced(**no_corpus, lengths=source["lengths"])
        if not folder.is_started:
            options = tuple(f"{name}={value}" for name, value in source.get("options", {}).items())
            settings = settings.replaced(language_options=options or None)
    return settings


def require_unchanged(source: PretrainingSource, results: Json, name: str) -> None:
    then = results["source"]
    now = without_unrecorded_digests(source.identity, then)
    keys = now.keys() & {"sha256", "helpers_sha256", "perturb_sha256"}
    require(
        all(now[key] == then.get(key) for key in keys),
        f"{name} has changed since this run, so it cannot be scored again.",
    )


def source_to_score(
    settings: TransferConfig, model: Path | None
) -> tuple[PretrainConfig, Json | None]:
    """Return the settings of the source that a model is scored on, and the model's own results.

    The settings are those of the run in `model`, except where `settings` gives others. The results
    are None unless that folder is a pretraining run.
    """
    folder = RunFolder(model or settings.model)
    results: Json | None = folder.finished_results()
    if results and results["kind"] == "pretrain":
        base = recorded_settings(folder, results)
    else:
        require(
            settings.data != OWN_SOURCE,
            "This model is no pretraining run, so it has no source. Name a language as the data.",
        )
        base, results = PretrainConfig.preview(), None
    given = {name: getattr(settings, name) for name in (*SOURCE_SETTINGS, "vocab_size")}
    given = {name: value for name, value in given.items() if value is not None}
    if settings.data not in (OWN_SOURCE, base.source):
        uses, usual = get_language(settings.data).uses, base.defaults()
        shaping = ("zipf_exponent", "open_probability", "max_depth", "successors", "switches")
        dropped = {*shaping, "language_options", *CorpusOptions.model_fields} - uses
        dropped -= {"min_length", "max_length"} if is_language(base.source) else set()
        dropped |= {"lengths", "max_depth"} if "switches" in uses else set()  # a grammar's differ
        base = base.replaced(**{n: usual[n] for n in dropped}, source=settings.data)
    named = (settings.data, base.source), (settings.perturb, base.perturb)
    for (asked, used), flag in zip(named, ("data", "perturb"), strict=True):
        require(
            asked == used or (flag == "perturb" and asked) or not refers_to_code(used or ""),
            f"Scoring this run would run the code of {used}. If you trust it, give it as --{flag}.",
        )
    given |= {"min_length": None, "max_length": None} if "lengths" in given else {}
    if "language_options" in given:
        given["language_options"] = (*(base.language_options or ()), *given["language_options"])
    given |= {"window": settings.window} if "perturb" in given else {}
    return base.replaced(**given, held_out_words=0), results
