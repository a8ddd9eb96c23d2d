"""The card of a published dataset, rendered from one entry for each of its configs."""

from typing import Any

import datasets
from huggingface_hub import DatasetCard, DatasetCardData

from tilt_hf.data.generated.config import Config, Shard
from tilt_hf.hub.markdown import CITATIONS, document, escape, fenced, table

Entry = dict[str, Any]


def entry_of(data: Config, download_size: int) -> Entry:
    """What the card says of one config."""
    texts = data.table(Shard("train", 0, min(50, data.sizes["train"])))["text"].to_pylist()
    return {
        "identity": data.identity(),
        "description": data.description,
        "features": data.features.to_dict(),
        "download_size": download_size,
        "settings": data.settings(),
        "example": min(texts, key=lambda text: abs(len(text) - 50)),
        "statistics": data.statistics(),
    }


def render_dataset_card(
    kind: type[Config], repo_id: str, entries: dict[str, Entry], old: str | None = None
) -> str:
    """`old` is the card that this replaces. Configs in it that are not ours stay listed."""
    place = {name: index for index, name in enumerate(kind.names)}
    entries = dict(sorted(entries.items(), key=lambda item: place.get(item[0], len(place))))
    first = next(iter(entries))
    usage = f"from datasets import load_dataset\n\ndata = load_dataset({repo_id!r}, {first!r})"
    configs = {
        name: {"what it is": entry["description"]}
        | entry["identity"]["sizes"]
        | {"MB": entry["download_size"] / 1e6}
        | entry["settings"]
        for name, entry in entries.items()
    }
    body = document(
        f"# {kind.about['title']}",
        f"{kind.about['summary']} tilt_hf made the rows, and makes the same for the same settings.",
        fenced(usage + '\nprint(data["train"][0])', "python"),
        "## Features",
        table(["column", "meaning"], kind.about["columns"].items()),
        "## Configs",
        _by_config(configs),
        "## Statistics",
        kind.about["method"],
        _by_config({name: entry["statistics"] for name, entry in entries.items()}),
        "## Examples",
        *(
            f"{escape(name)}:\n\n{fenced(entry['example'], 'text')}"
            for name, entry in entries.items()
        ),
        "## References",
        CITATIONS,
    )
    return DatasetCard(f"---\n{_metadata(kind, entries, old).to_yaml()}\n---\n\n{body}").content


def _by_config(rows: dict[str, dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    cells = (
        [name, *("" if row.get(key) is None else row[key] for key in columns)]
        for name, row in rows.items()
    )
    return table(["config", *columns], cells)


def _metadata(kind: type[Config], entries: dict[str, Entry], old: str | None) -> DatasetCardData:
    earlier = DatasetCard(old).data.to_dict() if old else {}

    def others(key: str) -> list[Entry]:
        listed = earlier.get(key) or []
        listed = [listed] if isinstance(listed, dict) else listed
        return [item for item in listed if item.get("config_name") not in entries]

    configs, infos = others("configs"), others("dataset_info")
    has_default = any(c.get("default") or c["config_name"] == "default" for c in configs)
    for index, (name, entry) in enumerate(entries.items()):
        sizes = entry["identity"]["sizes"]
        files = [{"split": split, "path": f"{name}/{split}-*.parquet"} for split in sizes]
        default = {"default": True} if index == 0 and not has_default else {}
        configs.append({"config_name": name, **default, "data_files": files})
        features = datasets.Features.from_dict(entry["features"])
        splits = [{"name": split, "num_examples": size} for split, size in sizes.items()]
        columns = [_card_feature(*column) for column in features.items()]
        infos.append({"config_name": name, "features": columns, "splits": splits})
    defaults: dict[str, Any] = {
        "license": "mit",
        "pretty_name": kind.about["title"],
        "task_categories": kind.about["tasks"],
        "tags": ["tilt_hf", "synthetic"],
    }
    values: dict[str, Any] = defaults | earlier | {"configs": configs, "dataset_info": infos}
    return DatasetCardData(**values)


def _card_feature(name: str, feature: Any) -> dict[str, Any]:
    if isinstance(feature, datasets.ClassLabel):
        names = {str(index): label for index, label in enumerate(feature.names)}
        return {"name": name, "dtype": {"class_label": {"names": names}}}
    if isinstance(feature, datasets.List):
        return {"name": name, "list": feature.feature.dtype}
    return {"name": name, "dtype": feature.dtype}
