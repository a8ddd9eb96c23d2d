"""The dataset repository: built in a folder, or pushed to the Hub one config at a time."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete

from tilt_hf.data.generated.config import Config
from tilt_hf.errors import require
from tilt_hf.hub.dataset_card import Entry, entry_of, render_dataset_card
from tilt_hf.hub.export import export, parquet_bytes, parquet_files
from tilt_hf.hub.model_card import CARD
from tilt_hf.hub.repo import Repo
from tilt_hf.storage.files import read_versioned, write_json, write_text

FORMAT_VERSION = 1
INDEX = "tilt_hf.json"  # the entry of each config, from which the card is rendered
_MOST_FILES = 10_000


def build_dataset(configs: Sequence[Config], folder: Path, say: Callable[[str], None]) -> None:
    """The repository as local files, which `load_dataset(folder, config)` reads."""
    is_ours = (folder / INDEX).is_file()
    require(
        is_ours or not (folder / CARD).exists(),
        f"{folder} has a {CARD} already. Use another folder.",
    )
    entries = _entries(folder / INDEX) if is_ours else {}
    for data in configs:
        files = export(data, folder / data.name)
        entries[data.name] = entry_of(data, sum(path.stat().st_size for path in files))
        write_json(folder / INDEX, {"format_version": FORMAT_VERSION, "configs": entries})
        write_text(folder / CARD, render_dataset_card(type(data), folder.resolve().name, entries))
        say(f"{data.name}: built")


def push_dataset(configs: Sequence[Config], repo: Repo, say: Callable[[str], None]) -> None:
    """Each config lands in one commit with the card, so the repository always loads.

    Run again after an interruption, it skips the finished configs, and the Hub keeps the shards
    that it already has.
    """
    for data in configs:
        files = {f"{data.name}/{name}": shard for name, shard in parquet_files(data).items()}
        require(
            len(files) <= _MOST_FILES,
            f"{data.name} would be {len(files):,} files, but a folder on the Hub holds "
            f"{_MOST_FILES:,}. Lower num_sentences.",
        )
        _, present, entries = repo.retrying(partial(_state, repo))
        require(
            all(entry["identity"]["dataset"] == data.repo for entry in entries.values()),
            f"{repo.id} holds another dataset of tilt_hf. Give {data.repo} its own repository.",
        )
        if (
            entries.get(data.name, {}).get("identity") == data.identity()
            and files.keys() <= present
        ):
            say(f"{data.name}: already there")
            continue
        additions = []
        for path, shard in files.items():
            additions.append(CommitOperationAdd(path, parquet_bytes(data.table(shard))))
            repo.retrying(partial(repo.upload_ahead, additions[-1]))
        entry = entry_of(data, sum(addition.upload_info.size for addition in additions))
        repo.retrying(partial(_commit, repo, data, entry, additions))
        say(f"{data.name}: pushed")


def _entries(index: Path) -> dict[str, Entry]:
    return read_versioned(index, FORMAT_VERSION)["configs"]


def _state(repo: Repo) -> tuple[str, set[str], dict[str, Entry]]:
    head, files = repo.head()
    return head, files, _entries(Path(repo.download(INDEX, head))) if INDEX in files else {}


def _commit(repo: Repo, data: Config, entry: Entry, additions: list[CommitOperationAdd]) -> None:
    name, (head, present, entries) = data.name, _state(repo)
    entries[name] = entry
    old_card = Path(repo.download(CARD, head)).read_text("utf-8") if CARD in present else None
    index = json.dumps({"format_version": FORMAT_VERSION, "configs": entries}, indent=2)
    old_shards = {
        path for path in present if path.startswith(f"{name}/") and path.endswith(".parquet")
    }
    operations = [
        *additions,
        *map(CommitOperationDelete, sorted(old_shards - {part.path_in_repo for part in additions})),
        CommitOperationAdd(INDEX, index.encode()),
        CommitOperationAdd(
            CARD, render_dataset_card(type(data), repo.id, entries, old_card).encode()
        ),
    ]
    repo.commit(operations, f"Publish {name}", parent=head)
