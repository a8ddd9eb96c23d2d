"""A sealed folder's last file lists the digests of all the others, so damage shows."""

from pathlib import Path

from tilt_hf.storage.files import NewerFormat, file_digest, flush, read_versioned, write_json

SEAL = "seal.json"
FORMAT_VERSION = 2  # in 1, a transfer kept its state in the files of `Trainer`


def seal(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:
        flush(path)
    digests = {path.relative_to(folder).as_posix(): file_digest(path) for path in files}
    write_json(folder / SEAL, {"format_version": FORMAT_VERSION, "sha256": digests})


def is_whole(folder: Path) -> bool:
    """A seal of a later release is an error, so that its folder is not taken for a broken one."""
    try:
        digests = read_versioned(folder / SEAL, FORMAT_VERSION)["sha256"]
        return all(
            ".." not in name and name[0] != "/" and file_digest(folder / name) == digest
            for name, digest in digests.items()
        )
    except NewerFormat:
        raise
    except (FileNotFoundError, NotADirectoryError, ValueError, LookupError, AttributeError):
        return False
