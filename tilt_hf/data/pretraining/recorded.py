"""The source of a finished pretraining run, from what the run recorded."""

from tilt_hf.config.pretrain import CorpusOptions, PretrainConfig
from tilt_hf.data.pretraining.source import Source
from tilt_hf.errors import require
from tilt_hf.migrations import comparable
from tilt_hf.runs import RunFolder
from tilt_hf.storage import Json


def recorded_settings(folder: RunFolder, results: Json) -> PretrainConfig:
    """A published run has no `run.json`, and so names where it had paths."""
    source, parent = results["source"], RunFolder(folder.path.parent)
    if folder.path == parent.snapshot(results["compute"]["steps"]) and parent.is_started:
        folder = parent
    names = {"source": source["name"], "architecture": (results["architecture"] or {}).get("name")}
    known = (
        folder.record()["settings"] if folder.is_started else source | names | results["settings"]
    )
    settings = PretrainConfig.unchecked(known).replaced(folder.rules)
    if source["kind"] == "language":  # the run knows the lengths, wherever they were taken from
        if settings.lengths_from:
            no_corpus = CorpusOptions.defaults() | {"lengths_from": None}
            settings = settings.replaced(None, **no_corpus, lengths=source["lengths"])
        if not folder.is_started:
            options = tuple(f"{name}={value}" for name, value in source.get("options", {}).items())
            settings = settings.replaced(language_options=options or None)
    return settings


def require_unchanged(source: Source, results: Json, name: str) -> None:
    then = results["source"]
    now = comparable(source.identity, then)
    keys = now.keys() & {"sha256", "helpers_sha256", "perturb_sha256"}
    require(
        all(now[key] == then.get(key) for key in keys),
        f"{name} has changed since this run, so it cannot be scored again.",
    )
