"""From what a user gave as a model to a folder on this machine."""

import difflib
import hashlib
import json
import logging
import zipfile
from contextlib import suppress
from functools import partial
from pathlib import Path

from huggingface_hub import constants, model_info, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import validate_repo_id
from safetensors import SafetensorError, safe_open

from tilt_hf.config.controls import BASELINES
from tilt_hf.errors import TiltError, require
from tilt_hf.models.user_classes import CODE_FOLDER
from tilt_hf.storage import cache_folder, write_text

logger = logging.getLogger(__name__)

# No code is fetched but that of a user's own class, which is run only under `trust_code`.
_SMALL = ["config.json", "results.json", "*token*.json", "vocab.*", "merges.txt", "*.model"]
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")  # the first of these that is there


def checkpoint_files(folder: Path, *, weights: bool) -> list[Path]:
    """The files that decide what a run gets from this checkpoint."""
    found = [
        path for pattern in _SMALL if pattern != "results.json" for path in folder.glob(pattern)
    ]
    stored = (list(folder.glob(pattern)) for pattern in _WEIGHTS if weights)
    return sorted({*found, *next(filter(None, stored), [])})


def locate_checkpoint(
    model: str, revision: str | None = None, token: str | None = None, *, weights: bool = True
) -> Path:
    """A local folder, or else the cached snapshot of the Hub repository of that name."""
    path = Path(model).expanduser()
    if path.exists():
        require(path.is_dir(), f"{model} is a file. Give the folder of the checkpoint.")
        require(revision is None, f"{model} is a local folder, which has no revision {revision}.")
        return path
    missing = f"There is no folder {model}"
    if close := difflib.get_close_matches(model, BASELINES, n=1, cutoff=0.75):
        require("/" in model, f"{missing}. Did you mean {close[0]}?")
    try:
        validate_repo_id(model)
        fetch = partial(snapshot_download, _full_id(model, token), revision=revision, token=token)
        for pattern in _WEIGHTS:
            wanted = [*_SMALL, pattern, "adapter_*", "head.json"] if weights else _SMALL
            wanted = [*wanted, f"{CODE_FOLDER}/*.py"]
            folder = Path(fetch(allow_patterns=wanted))
            if cut := [p.name for p in checkpoint_files(folder, weights=weights) if _is_cut(p)]:
                logger.warning(
                    "The cached %s of %s is damaged, so it is fetched again.", cut[0], model
                )
                fetch(allow_patterns=cut, force_download=True)
            if not weights or any(folder.glob(pattern)):
                break
        return folder
    except HFValidationError:
        raise TiltError(f"{missing}.") from None
    except RevisionNotFoundError as error:
        raise TiltError(f"{model} has no branch, tag or commit {revision} on the Hub.") from error
    except RepositoryNotFoundError as error:
        raise TiltError(
            f"{missing}, and no such model on the Hub. If it is private or gated, run "
            "`hf auth login` or set HF_TOKEN."
        ) from error
    except (HfHubHTTPError, OSError, ValueError) as error:
        cause = error.__cause__ or error
        why = (
            "HF_HUB_OFFLINE is set"
            if constants.HF_HUB_OFFLINE
            else str(cause).strip().split("\n")[0]
        )
        raise TiltError(
            f"{missing}, and it is not in the cache and cannot be fetched from the Hub ({why}). "
            f"Run `hf download {model}` where there is a network, or give a local folder."
        ) from error


def _full_id(model: str, token: str | None) -> str:
    """With its owner. Large files of an old id such as `gpt2` cannot always be fetched under it.

    The Hub's client caches by id, so the answer is kept for use offline.
    """
    if "/" in model or try_to_load_from_cache(model, "config.json"):
        return model
    remembered = cache_folder("hub_ids") / model
    with suppress(Exception):  # fetching it will say what is wrong
        write_text(remembered, model_info(model, token=token, timeout=10).id)
    return remembered.read_text(encoding="utf-8") if remembered.is_file() else model


def _is_cut(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif path.suffix == ".bin":  # a zip, unless torch was older than 1.6
            with path.open("rb") as file:
                return b"PK".startswith(file.read(2)) and not zipfile.is_zipfile(file)
        else:  # a vocabulary is still one when it is cut, but the cache names it by its digest
            data, name = path.read_bytes(), path.readlink().name if path.is_symlink() else ""
            digests = hashlib.sha1(b"blob %d\0" % len(data) + data), hashlib.sha256(data)
            return any(len(name) == 2 * d.digest_size and name != d.hexdigest() for d in digests)
    except (ValueError, SafetensorError):
        return True
    return False
