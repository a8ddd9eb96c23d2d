"""A run folder: who may write to it, which run it belongs to, and its results."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tilt_hf.errors import TiltError, require
from tilt_hf.runs.checkpoints import Checkpoints
from tilt_hf.storage.files import (
    PARTIAL,
    flush,
    read_versioned,
    require_no_links_out,
    write_json,
    writing_to,
)

FORMAT_VERSION = 1
RECORD, RESULTS, HISTORY = "run.json", "results.json", "history.json"
_LOCK = ".lock"

Results = dict[str, Any]  # the content of results.json


@dataclass(frozen=True)
class RunResult:
    """A finished run. `results` is its `results.json`."""

    output_dir: Path
    results: dict[str, Any]

    @property
    def metrics(self) -> dict[str, Any]:
        return self.results["metrics"]


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path)
        self._lock = FileLock(self.path / _LOCK, blocking=False)

    @property
    def is_started(self) -> bool:
        return (self.path / RECORD).is_file()

    @property
    def is_finished(self) -> bool:
        return (self.path / RESULTS).is_file()

    def record(self) -> dict[str, Any]:
        """`run.json`: the identity, and every setting as it was given, local paths included."""
        return read_versioned(self.path / RECORD, FORMAT_VERSION)

    def result(self) -> RunResult:
        require(self.path.is_dir(), f"There is no folder {self.path}.")
        if not self.is_finished:
            cause = "is unfinished: run its command again" if self.is_started else "is not a run"
            raise TiltError(f"{self.path} has no {RESULTS}, so it {cause}.")
        return RunResult(self.path, read_versioned(self.path / RESULTS, FORMAT_VERSION))

    def claim(self, identity: dict[str, Any], settings: dict[str, Any]) -> None:
        """Check that the folder is free or holds this very run. Lock it unless that is finished."""
        identity = json.loads(json.dumps(identity))
        self._check_belongs(identity)
        if self.is_finished:
            return
        require_no_links_out(self.path)
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise TiltError(
                    f"Another process is training in {self.path}. Wait, or use another output_dir."
                ) from None
        self._check_belongs(identity)  # another process may have got in before the lock
        record = {"format_version": FORMAT_VERSION, "identity": identity, "settings": settings}
        write_json(self.path / RECORD, record)

    def release(self) -> None:
        self._lock.release()

    def results_of(self, outcome: dict[str, Any]) -> dict[str, Any]:
        """The run's identity with `outcome`, as they will be read back from `results.json`."""
        results = {"format_version": FORMAT_VERSION} | self.record()["identity"] | outcome
        return json.loads(json.dumps(results))

    def finish(self, results: dict[str, Any], history: list[dict[str, Any]]) -> None:
        """Write `results.json`, which marks the run as finished, once all else is on disk."""
        write_json(self.path / HISTORY, history)
        for path in self.path.iterdir():
            if path.suffix in (".safetensors", ".json"):
                flush(path)
        write_json(self.path / RESULTS, results)
        self.checkpoints.clear()
        for index in takewhile(lambda index: self.trial(index).is_dir(), count()):
            Checkpoints(self.trial(index)).clear()
            shutil.rmtree(self.trial(index) / "done", ignore_errors=True)
            with suppress(OSError):  # a tracker may have left its files there
                self.trial(index).rmdir()

    def snapshot(self, step: int) -> Path:
        """Where `keep_steps` keeps a step's model, as a finished run of its own."""
        return self.path / f"step-{step}"

    def trial(self, index: int) -> Path:
        """Where one of several learning rates trains."""
        return self.path / f"trial-{index}"

    def _check_belongs(self, identity: dict[str, Any]) -> None:
        if self.is_started:
            changes = "; ".join(_differences(self.record()["identity"], identity))
            require(
                not changes,
                f"{self.path} holds a run with other settings: {changes}. "
                "Use another output_dir, or that run's settings.",
            )
        elif self.path.exists():
            require(self.path.is_dir(), f"output_dir {self.path} is a file, not a folder.")
            names = [path.name for path in self.path.iterdir()]
            require(
                all(name == _LOCK or name.endswith(PARTIAL) for name in names),
                f"{self.path} is not empty and is not a run folder. Use a new or empty output_dir.",
            )


def _differences(stored: dict[str, Any], wanted: dict[str, Any], prefix: str = "") -> list[str]:
    """How two identities differ. A `name` only labels what a digest beside it identifies."""
    if stored.get("kind") != wanted.get("kind"):
        return [f"{prefix}kind is {stored.get('kind')} there and {wanted.get('kind')} here"]
    found = []
    for key in stored | wanted:
        there, here = stored.get(key), wanted.get(key)
        if isinstance(there, dict) and isinstance(here, dict):
            found += _differences(there, here, prefix if key == "settings" else f"{prefix}{key}.")
        elif there != here and not (key == "name" and "sha256" in wanted):
            found.append(f"{prefix}{key} is {_brief(there)} there and {_brief(here)} here")
    return found


def _brief(value: Any) -> str:
    text = "unset" if value is None else str(value)
    return text if len(text) <= 40 else f"{text[:12]}…"
