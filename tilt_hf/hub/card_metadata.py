"""This module fills in a model card's metadata: its language, datasets, base model and licence."""

import re
from collections.abc import Sequence

from tilt_hf.config.transfer import task_for_settings
from tilt_hf.data.files.named import HUB_CORPORA, NAMED_DATA, NAMED_PAIRS, WIKIPEDIAS
from tilt_hf.errors import require
from tilt_hf.runs import Results
from tilt_hf.storage import Json

_NAME = r"\w[\w.-]*"
# This maps each field to a regular expression for its values, and to an example.
_FORMS = {
    "language": (r"[a-z]{2,3}|code|multilingual", "en"),
    "datasets": (rf"({_NAME}/)?{_NAME}", "wikimedia/wikipedia"),
    "base_model": (rf"({_NAME}/)?{_NAME}", "EleutherAI/pythia-14m"),
    "license": (r"[a-z0-9][a-z0-9.+-]*", "apache-2.0"),
}
_LANGUAGES = dict.fromkeys([*NAMED_DATA, *NAMED_PAIRS, *HUB_CORPORA], "en") | {"code": "code"}


def given_metadata(**fields: str | Sequence[str] | None) -> Json:
    """Check a user's model card fields, such as `license`, and return them for its YAML header."""
    metadata: Json = {}
    for name, value in fields.items():
        if value is None:
            continue
        values = [value] if isinstance(value, str) else list(value)
        pattern, example = _FORMS[name]
        for item in values:
            require(
                isinstance(item, str) and re.fullmatch(pattern, item),
                f"{name} must be one of the Hub's identifiers, such as {example}, not {item!r}.",
            )
        metadata[name] = values if name in ("language", "datasets") else value
    return metadata


def known_metadata(results: Results) -> Json:
    """Return a model card's language, datasets and base model, as a training run recorded them.

    The licence is never included.
    """
    if results["kind"] == "pretrain":
        source = results["source"]
        settings = results["settings"]
        is_text = source["kind"] != "language"
        base = results["architecture"] if settings.get("keep_weights") else None
        data = [source["name"]] if is_text else []
        language = _language(source["name"], source) if is_text else None
        datasets = _hub_datasets(data)
    else:
        settings = results["settings"]
        base = None if settings["control"] else results["model"]
        earlier = known_metadata(results["pretraining"]) if base and results["pretraining"] else {}
        datasets = earlier.get("datasets", [])
        language = earlier.get("language", [None])[0]
        # After training on the target, the model reads the target's language and not the source's.
        if task_for_settings(settings).trains:
            datasets += _hub_datasets([results["data"]["name"]])
            language = _language(results["data"]["name"], settings)
    is_published = base and re.fullmatch(_FORMS["base_model"][0], base["name"])
    fields = {
        "language": [language] if language else None,
        "datasets": list(dict.fromkeys(datasets)),
        "base_model": base["name"] if base and is_published else None,
    }
    return {name: value for name, value in fields.items() if value}


def _language(data: str, choices: Json) -> str | None:
    """Return the language code, such as `en`, of the dataset named `data`, if it is known.

    `choices` are the settings that the dataset was loaded with, which may name a language.
    """
    config = choices.get("source_config") or choices.get("data_config")
    chosen = choices.get("language")
    code = _LANGUAGES.get(data) if chosen in (None, "en") else chosen  # "en" may be a default.
    if data in WIKIPEDIAS:  # Their configs end in the language code, as in 20231101.de.
        code = re.split("[._]", config or data)[-1]
    return code if code and re.fullmatch(_FORMS["language"][0], code) else None


def _hub_datasets(names: list[str]) -> list[str]:
    """Return the Hub ids of the named datasets that are on the Hub, skipping local ones."""
    repos = {name: corpus.repo for name, corpus in HUB_CORPORA.items()}
    repos |= dict.fromkeys(WIKIPEDIAS, "wikimedia/wikipedia")
    ids = (repos.get(name, name) for name in names)
    return [repo_id for repo_id in ids if re.fullmatch(f"{_NAME}/{_NAME}", repo_id)]
