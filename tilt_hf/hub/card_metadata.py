"""The fields by which the Hub finds a model: its language, datasets, base model and licence."""

import re
from collections.abc import Sequence

from tilt_hf.config.transfer import task_for_settings
from tilt_hf.data.files.named import HUB_CORPORA, NAMED_DATA, NAMED_PAIRS, WIKIPEDIAS
from tilt_hf.errors import require
from tilt_hf.runs import Results
from tilt_hf.storage import Json

_NAME = r"\w[\w.-]*"
# For each field: the form of a value, and an example of one.
_FORMS = {
    "language": (r"[a-z]{2,3}|code|multilingual", "en"),
    "datasets": (rf"({_NAME}/)?{_NAME}", "wikimedia/wikipedia"),
    "base_model": (rf"({_NAME}/)?{_NAME}", "EleutherAI/pythia-14m"),
    "license": (r"[a-z0-9][a-z0-9.+-]*", "apache-2.0"),
}
_LANGUAGES = dict.fromkeys([*NAMED_DATA, *NAMED_PAIRS, *HUB_CORPORA], "en") | {"code": "code"}


def given_metadata(**fields: str | Sequence[str] | None) -> Json:
    """Check the fields that a user gave, and return them as the card's front matter has them."""
    metadata: Json = {}
    for name, value in fields.items():
        if value is None:
            continue
        values = [value] if isinstance(value, str) else list(value)
        form, example = _FORMS[name]
        for one in values:
            require(
                isinstance(one, str) and re.fullmatch(form, one),
                f"{name} must be one of the Hub's identifiers, such as {example}, not {one!r}.",
            )
        metadata[name] = values if name in ("language", "datasets") else value
    return metadata


def known_metadata(results: Results) -> Json:
    """Return the fields that follow from a run's results. A licence never does."""
    if results["kind"] == "pretrain":
        source, settings = results["source"], results["settings"]
        is_text = source["kind"] != "language"
        base = results["architecture"] if settings.get("keep_weights") else None
        data = [source["name"]] if is_text else []
        language = _language(source["name"], source) if is_text else None
        datasets = _hub_datasets(data)
    else:
        settings = results["settings"]
        base = None if settings["control"] else results["model"]
        earlier = known_metadata(results["pretraining"]) if base and results["pretraining"] else {}
        datasets, language = earlier.get("datasets", []), earlier.get("language", [None])[0]
        if task_for_settings(
            settings
        ).trains:  # then it reads the target's words, and not the source's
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
    """`choices` are the settings that the data was read with."""
    config = choices.get("source_config") or choices.get("data_config")
    chosen = choices.get("language")
    code = _LANGUAGES.get(data) if chosen in (None, "en") else chosen  # "en" is only the default
    if data in WIKIPEDIAS:  # whose configs are named as in 20231101.de
        code = re.split("[._]", config or data)[-1]
    return code if code and re.fullmatch(_FORMS["language"][0], code) else None


def _hub_datasets(names: list[str]) -> list[str]:
    """Return the Hub ids of those that came from the Hub. A local name starts with `./`."""
    repos = {name: corpus.repo for name, corpus in HUB_CORPORA.items()}
    repos |= dict.fromkeys(WIKIPEDIAS, "wikimedia/wikipedia")
    ids = (repos.get(name, name) for name in names)
    return [one for one in ids if re.fullmatch(f"{_NAME}/{_NAME}", one)]
