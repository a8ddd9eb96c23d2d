"""This module writes files atomically, reads versioned JSON, and computes digests and manifests."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from tilt_hf.errors import TiltError, require

Json = dict[str, Any]  # This is a JSON object, as `json` reads and writes it.

PARTIAL = ".partial"
MANIFEST = "seal.json"
CHECKPOINT_VERSION = 2  # In version 1, a transfer kept its state in the files of `Trainer`.


class NewerFormatError(TiltError):
    """This error means that a later release of tilt_hf wrote a file, in a newer format."""

    def __init__(self, where: object, version: int, newest: int) -> None:
        super().__init__(
            f"{where} has format version {version}, but this tilt_hf reads versions up to "
            f"{newest}. Upgrade tilt_hf."
        )


@contextmanager
def writing_to(path: Path) -> Iterator[None]:
    """Convert an `OSError` in the block into a `TiltError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise TiltError(f"Cannot write to {path}: {error.strerror}.") from error


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, then flush that file and rename it to `path`."""
    temporary = path.with_name(f".{path.name}{PARTIAL}")
    temporary.unlink(missing_ok=True)  # A symbolic link here would redirect the write.
    try:
        yield temporary
        sync_to_disk(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def sync_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def write_bytes(path: Path, data: bytes) -> None:
    with atomic_path(path) as temporary:
        temporary.write_bytes(data)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode(errors="backslashreplace"))


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def require_no_links_out(folder: Path, pattern: str = "**/*") -> None:
    """Refuse a folder that contains a symbolic link to somewhere outside it.

    Otherwise a folder from an untrusted source could make a run write or delete files elsewhere.
    """
    inside = folder.resolve()
    for path in folder.glob(pattern):
        require(
            not path.is_symlink() or Path(os.path.realpath(path)).is_relative_to(inside),
            f"{path} is a link that leads out of {folder}. Remove it, or use another output_dir.",
        )


def read_versioned(path: Path, newest: int) -> Json:
    """Read a JSON file that tilt_hf wrote, and refuse a format version above `newest`."""
    try:
        value = json.loads(path.read_text(encoding="utf-8"))
        is_newer = value["format_version"] > newest
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise TiltError(f"{path} is damaged, or tilt_hf did not write it ({error}).") from error
    if is_newer:
        raise NewerFormatError(path, value["format_version"], newest)
    return value


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def code_digests(folder: Path, *patterns: str) -> list[str]:
    """Hash the matching source files, so that cached data is rebuilt when one of them is edited."""
    return [file_digest(path) for pattern in patterns for path in sorted(folder.glob(pattern))]


def value_digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def cache_folder(*parts: str) -> Path:
    """Create and return a subfolder of tilt_hf's cache on disk.

    The cache is `TILT_HF_CACHE` if that is set, and otherwise `tilt_hf` in the Hugging Face home.
    """
    xdg = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    home = os.environ.get("HF_HOME") or f"{xdg}/huggingface"
    folder = (
        Path(os.environ.get("TILT_HF_CACHE") or f"{home}/tilt_hf").expanduser().joinpath(*parts)
    )
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def write_manifest(folder: Path) -> None:
    """Flush a folder's files to disk and record their digests, so that damage can be detected."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:
        sync_to_disk(path)
    digests = {path.relative_to(folder).as_posix(): file_digest(path) for path in files}
    write_json(folder / MANIFEST, {"format_version": CHECKPOINT_VERSION, "sha256": digests})


def verify_manifest(folder: Path) -> bool:
    """Return whether a folder's files match the digests in its manifest.

    A manifest from a later release raises an error, so that its folder is not treated as damaged.
    """
    try:
        digests = read_versioned(folder / MANIFEST, CHECKPOINT_VERSION)["sha256"]
        return all(
            ".." not in name and name[0] != "/" and file_digest(folder / name) == digest
            for name, digest in digests.items()
        )
    except NewerFormatError:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, AttributeError):
        return False


def cached_folder(kind: str, key: object, build: Callable[[Path], None]) -> Path:
    """Return the cache folder for `key`, calling `build` to fill it if it is missing or damaged."""
    folder = cache_folder(kind) / value_digest(key)[:32]
    with FileLock(folder.with_suffix(".lock")):
        if not verify_manifest(folder):
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            try:
                build(folder)
                write_manifest(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
    return folder
