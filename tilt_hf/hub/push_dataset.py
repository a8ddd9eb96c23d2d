"""This module builds a dataset repository with its card, in a local folder or on the Hub."""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import datasets
from datasets import SplitDict, SplitInfo
from datasets.info import DatasetInfosDict
from huggingface_hub import (
    CommitOperation,
    CommitOperationAdd,
    CommitOperationDelete,
    DatasetCard,
    DatasetCardData,
)

from tilt_hf.config.identity import without_unrecorded_digests
from tilt_hf.data.generated.config import GeneratedConfig, Shard
from tilt_hf.errors import require
from tilt_hf.hub.export import export, parquet_bytes, parquet_files
from tilt_hf.hub.markdown import CITATIONS, document, escape, fenced, table
from tilt_hf.hub.model_card import CARD
from tilt_hf.hub.repo import Repo
from tilt_hf.storage import Json, read_versioned, write_json, write_text

FORMAT_VERSION = 1
INDEX = "tilt_hf.json"  # This file has an entry for each config. The card is rendered from it.
_MAX_FILES = 10_000
Entry = Json


def build_dataset(
    configs: Sequence[GeneratedConfig], folder: Path, report: Callable[[str], None]
) -> None:
    """Write the dataset repository to a local folder that `load_dataset(folder, config)` reads."""
    is_ours = (folder / INDEX).is_file()
    require(
        is_ours or not (folder / CARD).exists(),
        f"{folder} has a {CARD} already. Use another folder.",
    )
    entries = _entries(folder / INDEX) if is_ours else {}
    for data in configs:
        files = export(data, folder / data.name)
        entries[data.name] = _index_entry(data, sum(path.stat().st_size for path in files))
        write_json(folder / INDEX, {"format_version": FORMAT_VERSION, "configs": entries})
        write_text(folder / CARD, render_dataset_card(type(data), folder.resolve().name, entries))
        report(f"{data.name}: built")


def push_dataset(
    configs: Sequence[GeneratedConfig], repo: Repo, report: Callable[[str], None]
) -> None:
    """Upload generated datasets to a Hub repository, each as one config for `load_dataset`.

    A config's files and the updated dataset card go in one commit, so the repository loads at every
    commit. A second call after an interruption skips the finished configs, and does not upload
    shards that the Hub already has.
    """
    for data in configs:
        files = {f"{data.name}/{name}": shard for name, shard in parquet_files(data).items()}
        require(
            len(files) <= _MAX_FILES,
            f"{data.name} would need {len(files):,} files, but a folder on the Hub holds "
            f"{_MAX_FILES:,} at most. Lower num_sentences.",
        )
        _, present, entries = repo.retrying(partial(_state, repo))
        require(
            all(entry["identity"]["dataset"] == data.repo for entry in entries.values()),
            f"{repo.id} holds another dataset of tilt_hf. Give {data.repo} its own repository.",
        )
        stored = entries.get(data.name, {}).get("identity", {})
        if (
            stored == without_unrecorded_digests(data.identity(), stored)
            and files.keys() <= present
        ):
            is_listed = repo.retrying(partial(_is_listed, repo, data.name))
            if not is_listed:
                repo.retrying(partial(_commit, repo, data, entries[data.name], None))
            report(f"{data.name}: {'already there' if is_listed else 'listed in the card again'}")
            continue
        additions = []
        for path, shard in files.items():
            additions.append(CommitOperationAdd(path, parquet_bytes(data.table(shard))))
            repo.retrying(partial(repo.upload_ahead, additions[-1]))
        entry = _index_entry(data, sum(addition.upload_info.size for addition in additions))
        repo.retrying(partial(_commit, repo, data, entry, additions))
        report(f"{data.name}: pushed")


def _entries(index: Path) -> dict[str, Entry]:
    return read_versioned(index, FORMAT_VERSION)["configs"]


def _state(repo: Repo) -> tuple[str, set[str], dict[str, Entry]]:
    """Return a dataset repository's newest commit, its file names and its configs.

    Each config is given as its entry in the repository's index file, `tilt_hf.json`.
    """
    head, files = repo.head()
    return head, files, _entries(Path(repo.download(INDEX, head))) if INDEX in files else {}


def _is_listed(repo: Repo, name: str) -> bool:
    """Return whether the dataset card's YAML header lists the config `name` for `load_dataset`."""
    head, files = repo.head()
    card = Path(repo.download(CARD, head)).read_text("utf-8") if CARD in files else ""
    configs = DatasetCard(card, ignore_metadata_errors=True).data.get("configs") if card else None
    return any(config.get("config_name") == name for config in configs or [])


def _commit(
    repo: Repo, data: GeneratedConfig, entry: Entry, additions: list[CommitOperationAdd] | None
) -> None:
    """Commit one dataset config's files, with the updated dataset card and `tilt_hf.json`.

    `entry` describes the config in that JSON file. If `additions` is None, the config's data files
    stay as they are.
    """
    name = data.name
    head, present, entries = _state(repo)
    entries[name] = entry
    old_card = Path(repo.download(CARD, head)).read_text("utf-8") if CARD in present else None
    index = json.dumps({"format_version": FORMAT_VERSION, "configs": entries}, indent=2)
    old_shards = {
        path for path in present if path.startswith(f"{name}/") and path.endswith(".parquet")
    }
    current_shards = old_shards if additions is None else {part.path_in_repo for part in additions}
    operations: list[CommitOperation] = [
        *(additions or []),
        *map(CommitOperationDelete, sorted(old_shards - current_shards)),
        CommitOperationAdd(INDEX, index.encode()),
        CommitOperationAdd(
            CARD, render_dataset_card(type(data), repo.id, entries, old_card).encode()
        ),
    ]
    repo.commit(operations, f"Publish {name}", parent=head)


def _index_entry(data: GeneratedConfig, download_size: int) -> Entry:
    """Return what the dataset card needs to know about one config, to store in `tilt_hf.json`."""
    sample = data.table(Shard("train", 0, min(50, data.sizes["train"])))
    texts = sample["text"].to_pylist()
    return {
        "identity": data.identity(),
        "description": data.description,
        "features": data.features.to_dict(),
        "download_size": download_size,
        # This estimate gives the size of each split, which `datasets` requires.
        "row_bytes": round(sample.nbytes / len(sample)),
        "settings": data.settings(),
        "example": min(texts, key=lambda text: abs(len(text) - 50)),
        "statistics": data.statistics(),
    }


def render_dataset_card(
    kind: type[GeneratedConfig], repo_id: str, entries: dict[str, Entry], old: str | None = None
) -> str:
    """Return the text of the dataset card.

    `old` is the card that this one replaces. If the user added dataset configs to its YAML header
    by hand, the new card lists them too.
    """
    positions = {name: index for index, name in enumerate(kind.names)}
    entries = dict(sorted(entries.items(), key=lambda item: positions.get(item[0], len(positions))))
    first = next(iter(entries))
    usage = f"from datasets import load_dataset\n\ndata = load_dataset({repo_id!r}, {first!r})"
    configs = {
        name: {"description": entry["description"]}
        | entry["identity"]["sizes"]
        | {"MB": entry["download_size"] / 1e6}
        | entry["settings"]
        for name, entry in entries.items()
    }
    body = document(
        f"# {kind.about['title']}",
        f"{kind.about['summary']} The rows were generated by tilt_hf, which always gives the same "
        "rows for the same settings.",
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


def _by_config(rows: dict[str, Json]) -> str:
    columns = list(dict.fromkeys(key for row in rows.values() for key in row))
    cells = (
        [name, *("" if row.get(key) is None else row[key] for key in columns)]
        for name, row in rows.items()
    )
    return table(["config", *columns], cells)


def _metadata(
    kind: type[GeneratedConfig], entries: dict[str, Entry], old: str | None
) -> DatasetCardData:
    earlier = DatasetCard(old).data.to_dict() if old else {}

    configs = [item for item in earlier.get("configs") or [] if item["config_name"] not in entries]
    infos = DatasetInfosDict()
    has_default = any(c.get("default") or c["config_name"] == "default" for c in configs)
    for index, (name, entry) in enumerate(entries.items()):
        sizes = entry["identity"]["sizes"]
        files = [{"split": split, "path": f"{name}/{split}-*.parquet"} for split in sizes]
        default = {"default": True} if index == 0 and not has_default else {}
        configs.append({"config_name": name, **default, "data_files": files})
        features = datasets.Features.from_dict(entry["features"])
        row = entry.get("row_bytes") or entry["download_size"] / sum(sizes.values())
        splits = SplitDict({s: SplitInfo(s, math.ceil(row * n), n) for s, n in sizes.items()})
        infos[name] = datasets.DatasetInfo(features=features, splits=splits, config_name=name)
    defaults: Json = {
        "license": "mit",
        "pretty_name": kind.about["title"],
        "task_categories": kind.about["tasks"],
        "tags": ["tilt_hf", "synthetic"],
    }
    values: Json = defaults | earlier | {"configs": configs}
    infos.to_dataset_card_data(data := DatasetCardData(**values))
    return data
