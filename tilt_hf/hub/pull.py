"""This module finds the local folder of a model, and downloads it from the Hub if necessary."""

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

# The only code that is downloaded is that of a user's own class, which runs only with `trust_code`.
_SMALL = ["config.json", "results.json", "*token*.json", "vocab.*", "merges.txt", "*.model"]
_WEIGHTS = ("model*.safetensors*", "pytorch_model*.bin*")  # The first that matches is used.


def checkpoint_files(folder: Path, *, weights: bool) -> list[Path]:
    """Return the config and tokenizer files of a checkpoint, and optionally its weights files."""
    small_files = [
        path for pattern in _SMALL if pattern != "results.json" for path in folder.glob(pattern)
    ]
    weights_files = (list(folder.glob(pattern)) for pattern in _WEIGHTS if weights)
    return sorted({*small_files, *next(filter(None, weights_files), [])})


def locate_checkpoint(
    model: str, revision: str | None = None, token: str | None = None, *, weights: bool = True
) -> Path:
    """Return the local folder `model`, or else the downloaded Hub repository of that name."""
    path = Path(model).expanduser()
    if path.exists():
        require(path.is_dir(), f"{model} is a file. Give the folder of the checkpoint.")
        require(
            revision is None,
            f"{model} is a local folder, which has no revision {revision}. Leave revision out.",
        )
        return path
    missing = f"There is no folder {model}"
    if close := difflib.get_close_matches(model, BASELINES, n=1, cutoff=0.75):
        require("/" in model, f"{missing}. Did you mean {close[0]}?")
    try:
        validate_repo_id(model)
        fetch = partial(snapshot_download, _full_id(model, token), revision=revision, token=token)
        for pattern in _WEIGHTS:
            patterns = [*_SMALL, pattern, "adapter_*", "head.json"] if weights else _SMALL
            patterns = [*patterns, f"{CODE_FOLDER}/*.py"]
            folder = Path(fetch(allow_patterns=patterns))
            if damaged := [
                p.name for p in checkpoint_files(folder, weights=weights) if _is_damaged(p)
            ]:
                logger.warning(
                    "The cached %s of %s is damaged, so it is fetched again.", damaged[0], model
                )
                fetch(allow_patterns=damaged, force_download=True)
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
        reason = (
            "HF_HUB_OFFLINE is set"
            if constants.HF_HUB_OFFLINE
            else str(cause).strip().split("\n")[0]
        )
        raise TiltError(
            f"{missing}, and it is not in the cache and cannot be fetched from the Hub ({reason}). "
            f"Run `hf download {model}` where there is a network, or give a local folder."
        ) from error


def _full_id(model: str, token: str | None) -> str:
    """Return a Hub id with its owner, such as `openai-community/gpt2` for `gpt2`.

    Large files cannot always be downloaded under the short id. The Hub's client caches files by id,
    so the full id is saved for use offline.
    """
    if "/" in model or try_to_load_from_cache(model, "config.json"):
        return model
    remembered = cache_folder("hub_ids") / model
    with suppress(Exception):  # The download itself will report any problem.
        write_text(remembered, model_info(model, token=token, timeout=10).id)
    return remembered.read_text(encoding="utf-8") if remembered.is_file() else model


def _is_damaged(path: Path) -> bool:
    """Return whether a file in the Hub's download cache is truncated or otherwise damaged."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif path.suffix == ".bin":  # This is a zip file, unless torch before 1.6 wrote it.
            with path.open("rb") as file:
                return b"PK".startswith(file.read(2)) and not zipfile.is_zipfile(file)
        else:
            # A truncated vocabulary still parses, but the cache names each file by its digest.
            data = path.read_bytes()
            name = path.readlink().name if path.is_symlink() else ""
            digests = hashlib.sha1(b"blob %d\0" % len(data) + data), hashlib.sha256(data)
            return any(len(name) == 2 * d.digest_size and name != d.hexdigest() for d in digests)
    except (ValueError, SafetensorError):
        return True
    return False
