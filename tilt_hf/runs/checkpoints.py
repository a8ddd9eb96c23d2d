"""The `checkpoint-N/` folders of a run.

A checkpoint counts only once it is sealed: its last file lists the digests of all the others. So
one that a kill, a full disk or later damage left incomplete is never resumed from.
"""

import json
import logging
import re
import shutil
from pathlib import Path

from tilt_hf.runs.files import PARTIAL, file_digest, flush, write_json

logger = logging.getLogger(__name__)

SEAL = "seal.json"
FORMAT_VERSION = 1
_KEPT = 2  # the newest, and one to fall back on


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.run = run

    def path(self, step: int) -> Path:
        return self.run / f"checkpoint-{step}"

    def staging(self) -> Path:
        """An empty folder in which to write the next checkpoint."""
        folder = self.run / f".checkpoint{PARTIAL}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder

    def commit(self, folder: Path, step: int) -> None:
        """Seal `folder`, give it its name, and drop the older checkpoints."""
        seal(folder)
        if folder != self.path(step):
            folder.rename(self.path(step))
        for old in self._newest_first()[_KEPT:]:
            self._remove(old)

    def resume_point(self) -> Path | None:
        """The newest whole checkpoint. Broken ones after it are removed."""
        for folder in self._newest_first():
            if is_whole(folder):
                return folder
            logger.warning("%s is incomplete or damaged, so the run goes back further.", folder)
            self._remove(folder)
        return None

    def clear(self) -> None:
        for folder in self._newest_first():
            self._remove(folder)

    def _remove(self, folder: Path) -> None:
        doomed = self.staging()
        folder.rename(doomed / "old")  # it vanishes at once, however long deleting takes
        shutil.rmtree(doomed)

    def _newest_first(self) -> list[Path]:
        found = [path for path in self.run.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def seal(folder: Path) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    for path in files:
        flush(path)
    digests = {path.relative_to(folder).as_posix(): file_digest(path) for path in files}
    write_json(folder / SEAL, {"format_version": FORMAT_VERSION, "sha256": digests})


def is_whole(folder: Path) -> bool:
    try:
        digests = json.loads((folder / SEAL).read_text(encoding="utf-8"))["sha256"]
        return all(file_digest(folder / name) == digest for name, digest in digests.items())
    except (FileNotFoundError, ValueError, KeyError):
        return False
