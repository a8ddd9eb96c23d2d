"""The `checkpoint-N/` folders of a run.

A checkpoint counts only once it is sealed, so one that a kill, a full disk or later damage left
incomplete is never resumed from.
"""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tilt_hf.storage.files import PARTIAL
from tilt_hf.storage.sealing import is_whole, seal

logger = logging.getLogger(__name__)

_KEPT = 2  # the newest, and one to fall back on


class Checkpoints:
    def __init__(self, run: Path) -> None:
        self.run = run

    def path(self, step: int) -> Path:
        return self.run / f"checkpoint-{step}"

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """A folder to fill, which becomes the checkpoint of `step` if nothing goes wrong."""
        folder = self._staging()
        try:
            yield folder
            self.commit(folder, step)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _staging(self) -> Path:
        folder = self.run / f".checkpoint{PARTIAL}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder

    def commit(self, folder: Path, step: int) -> None:
        """Seal `folder`, give it its name, and drop the older checkpoints."""
        seal(folder)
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
        doomed = self._staging()
        folder.rename(doomed / "old")  # it vanishes at once, however long deleting takes
        shutil.rmtree(doomed)

    def _newest_first(self) -> list[Path]:
        found = [path for path in self.run.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))
