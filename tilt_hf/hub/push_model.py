"""This module publishes a finished run on the Hugging Face Hub."""

import json
import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, ModelCard

import tilt_hf
from tilt_hf.config.tasks import TASKS
from tilt_hf.errors import require
from tilt_hf.hub.card_metadata import given_metadata
from tilt_hf.hub.model_card import CARD, is_edited, renamed, render_model_card, transfers_near
from tilt_hf.hub.repo import Repo
from tilt_hf.models.user_classes import CODE_FOLDER, stored_files
from tilt_hf.runs import HISTORY, RESULTS, Results, RunFolder, RunResult
from tilt_hf.storage import Json

logger = logging.getLogger(__name__)

# Only these files are published. That excludes run.json, which has local paths, predictions, which
# may quote the data, and anything that the user has put in the folder.
_REQUIRED = ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json", RESULTS)
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors", "head.json")
_OPTIONAL = ("generation_config.json", "tokenization_saved.py", HISTORY)


def push_to_hub(
    run: str | os.PathLike[str] | RunResult,
    repo_id: str,
    *,
    private: bool | None = None,
    revision: str | None = None,
    token: str | None = None,
    controls: Iterable[str | os.PathLike[str]] = (),
    language: str | Sequence[str] | None = None,
    datasets: str | Sequence[str] | None = None,
    base_model: str | None = None,
    license: str | None = None,
    include_code: bool = False,
    dry_run: bool = False,
) -> str:
    """Publish a run's config, weights, tokenizer, code, results and card, and return its URL.

    The run folder is only read. A card that you have edited there is published with your edits.

    Args:
        run: A finished run of `pretrain` or `transfer`, or its folder.
        repo_id: The repository to push to, as `owner/name`. It is created if it is missing.
        private: Whether to create a private repository. If True, a push to an existing public
            repository is refused.
        revision: The branch to push to. It is created if it is missing.
        token: A write token, instead of `HF_TOKEN` or the one that `hf auth login` stored.
        controls: More folders to search for runs to compare in the model card, such as baselines
            with random weights. The folders beside the run are always searched.
        language: For the card, the ISO 639 codes of the model's languages, such as `"en"`.
        datasets: For the card, the Hub ids of the data that it was trained on.
        base_model: For the card, the Hub id of the model that it started from. By default,
            `language`, `datasets` and `base_model` come from the run's results where possible.
        license: For the card, the Hub's name of a licence, such as `"apache-2.0"`.
        include_code: Also publish the code of your own layer or model class, and the modules of
            yours that it imports. Without it, only those who have that code can load the model.
        dry_run: Return the list of files and the card without pushing. This needs no token and
            no network.

    Returns:
        The repository's URL, or the text of a dry run.

    Raises:
        TiltError: If the run is unfinished or damaged, a field of the card is malformed, or the Hub
            refuses the push.

    Examples:
        >>> from tilt_hf import push_to_hub
        >>> url = push_to_hub("runs/nesting", "YOU/nesting", license="mit", private=True)
    """
    metadata = given_metadata(
        language=language, datasets=datasets, base_model=base_model, license=license
    )
    folder = run.output_dir if isinstance(run, RunResult) else Path(run).expanduser()
    results = RunFolder(folder).result().results
    RunFolder(folder).require_intact()
    required: tuple[str, ...] = _REQUIRED
    if results["settings"].get("lora"):
        require(
            not results["model"]["name"].startswith("./"),
            f"The LoRA adapter in {folder} was trained on a local model, so nobody else could "
            "load it. Push that model first, and then train the LoRA adapter on its Hub id.",
        )
        required = (*_ADAPTER, *_REQUIRED[2:])
    for name in required:
        require(
            (folder / name).is_file(),
            f"{folder} is missing the file {name}, so it cannot be published.",
        )
    nearby = transfers_near(folder, [Path(path).expanduser() for path in controls])
    optional = {*_OPTIONAL, *(task.card.figure[1] for task in TASKS.values() if task.card.figure)}
    paths = {name: folder / name for name in (*required, *sorted(optional))}
    files: dict[str, Path | bytes] = {name: path for name, path in paths.items() if path.is_file()}
    files |= _code(folder)
    user_code = {f"{CODE_FOLDER}/{name}": content for name, content in stored_files(folder).items()}
    require(
        user_code or not include_code,
        f"include_code is set, but {folder} holds no code of your own. Leave include_code out.",
    )
    if include_code:
        files |= user_code
    elif user_code:
        logger.warning(
            "Your code in %s is not published. To add it, pass --include_code.", CODE_FOLDER
        )

    if dry_run:
        sizes = {n: len(f) if isinstance(f, bytes) else f.stat().st_size for n, f in files.items()}
        lines = [
            f"Nothing was pushed. {repo_id} would get these files (sizes in bytes):",
            *(f"{size:>14,}  {name}" for name, size in sizes.items()),
            f"It would also get this model card, as {CARD}:",
        ]
        return "\n".join([*lines, "", _card(folder, results, repo_id, nearby, metadata)])
    repo = Repo(repo_id, "model", private=private, revision=revision, token=token)
    files[CARD] = _card(folder, results, repo.id, nearby, metadata).encode()
    model_modules = {
        path.name for path in Path(tilt_hf.__file__).with_name("models").glob("[!_]*.py")
    }

    def commit() -> None:
        published = repo.head()[1]
        earlier_code = {name for name in published if name.startswith(f"{CODE_FOLDER}/")}
        stale = (
            published
            & {*optional, *model_modules, *earlier_code, "modeling_tilt.py"} - files.keys()
        )
        operations: list[CommitOperation] = [
            *(CommitOperationAdd(name, content) for name, content in files.items()),
            *map(CommitOperationDelete, sorted(stale)),
        ]
        repo.commit(operations, f"Publish a {results['kind']} run of tilt_hf")

    repo.retrying(commit)
    return repo.url


def _code(folder: Path) -> dict[str, bytes]:
    """Return the source files to upload with the checkpoint in `folder`, by file name.

    There are none unless it is one of tilt_hf's own models. They come from the installed tilt_hf,
    because the copies in `folder` may be older, or may include files that this model does not need.
    """
    path = folder / "config.json"
    config = json.loads(path.read_bytes()) if path.is_file() else {}
    if not config.get("auto_map", {}).get("AutoConfig", "").startswith("modeling_tilt."):
        return {}
    from tilt_hf.models.saving import model_code

    return {name: text.encode() for name, text in model_code(config).items()}


def _card(
    folder: Path, results: Results, repo_id: str, nearby: list[Results], metadata: Json
) -> str:
    card = (folder / CARD).read_text(encoding="utf-8") if (folder / CARD).is_file() else None
    if card is None or not is_edited(card):
        return render_model_card(results, repo_id, nearby, metadata)
    logger.warning(
        "%s was edited, so it is published with your edits, and its table of controls is not "
        "updated.",
        folder / CARD,
    )
    if not metadata:
        return renamed(card, repo_id)
    edited = ModelCard(renamed(card, repo_id))
    for name, value in metadata.items():
        edited.data[name] = value
    return edited.content
