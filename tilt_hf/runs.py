"""A run folder: who may write to it, which run it belongs to, its checkpoints and its results."""

import json
import logging
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from tilt_hf import migrations
from tilt_hf.config.extensions import add_stored_extensions
from tilt_hf.config.identity import identity_differences, with_defaults
from tilt_hf.errors import TiltError, require
from tilt_hf.measures import describe_measure, scalar_metrics
from tilt_hf.storage import (
    PARTIAL,
    Json,
    file_digest,
    read_versioned,
    require_no_links_out,
    sync_to_disk,
    verify_manifest,
    write_json,
    write_manifest,
    writing_to,
)

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

logger = logging.getLogger(__name__)

_KEPT = 2  # the newest, and one to fall back on
FORMAT_VERSION = 2
RECORD, RESULTS, HISTORY = "run.json", "results.json", "history.json"
MOMENTS = "optimizer.safetensors"
_LOCK, WEIGHTS = ".lock", "weights_sha256"
_OTHER_READING = (
    " If the data is the same, the release that began the run read it in another way. CHANGELOG.md "
    "says which flags give that reading."
)

Results = Json  # the content of results.json


class Checkpoints:
    """The `checkpoint-N/` folders. One counts only if its manifest matches its files."""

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
        """Write the manifest of `folder`, give it its name, and drop the older checkpoints."""
        write_manifest(folder)
        folder.rename(self.path(step))
        for old in self._newest_first()[_KEPT:]:
            self._remove(old)

    def resume_point(self) -> Path | None:
        """The newest intact checkpoint. Broken ones after it are removed."""
        for folder in self._newest_first():
            if verify_manifest(folder):
                return folder
            logger.warning("%s is incomplete or damaged, so the run goes back further.", folder)
            self._remove(folder)
        return None

    def clear(self) -> None:
        for folder in self._newest_first():
            self._remove(folder)

    def _remove(self, folder: Path) -> None:
        trash = self._staging()
        folder.rename(trash / "old")  # it vanishes at once, however long deleting takes
        shutil.rmtree(trash)

    def _newest_first(self) -> list[Path]:
        found = [path for path in self.run.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)]
        return sorted(found, key=checkpoint_step, reverse=True)


def checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def saved_moments(
    checkpoint: Path, parameters: Iterable[tuple[str, "Tensor"]]
) -> dict[str, "Tensor"]:
    """Return a checkpoint's optimizer moments, under keys of the form `parameter:kind`."""
    from safetensors.torch import load_file

    if (checkpoint / MOMENTS).is_file():
        return load_file(checkpoint / MOMENTS)
    return migrations.lift_moments(checkpoint, parameters)


def open_stored_results(stored: Json) -> Results:
    """Return a run's stored results in today's form, and make its own tasks and controls known."""
    if descriptions := stored.get("extensions"):
        add_stored_extensions(descriptions)
    return migrations.lift_results(stored) if stored["format_version"] == 1 else stored


@dataclass(frozen=True)
class RunResult:
    """A finished run. `results` is its `results.json`."""

    output_dir: Path
    results: Json

    @property
    def metrics(self) -> Json:
        return self.results["metrics"]

    def curves(self) -> "pd.DataFrame":
        """The logged losses, learning rates and validation scores, by step."""
        import pandas as pd

        path = self.output_dir / HISTORY
        history = json.loads(path.read_bytes()) if path.is_file() else []
        require(history, f"{self.output_dir} has no curves: no training was logged there.")
        return pd.DataFrame(history).groupby("step").first()

    def __str__(self) -> str:
        scores = scalar_metrics(self.metrics)
        width = max(map(len, scores), default=0)
        lines = [
            f"{n:{width}}  {v:{',' if isinstance(v, int) else '.4f'}}" for n, v in scores.items()
        ]
        lines += filter(None, [describe_measure(self.metrics, "test")])
        return "\n".join([*lines, f"The finished run is in {self.output_dir}"])

    def __fspath__(self) -> str:
        """So that a result serves wherever its folder does."""
        return str(self.output_dir.absolute())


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

    @property
    def format_version(self) -> int:
        """The version of the run in this folder, or today's if there is none yet."""
        return self._stored().get("format_version", FORMAT_VERSION)

    @property
    def stored_data(self) -> Json | None:
        """The identity of the source or the data of the run in this folder, if there is a run."""
        identity = self._stored().get("identity", self._stored())
        return identity.get("source") or identity.get("data")

    @property
    def stored_task(self) -> str | None:
        """The task of the transfer in this folder, if there is one."""
        return self._stored().get("identity", self._stored()).get("settings", {}).get("task")

    def _stored(self) -> Json:
        for file in filter(Path.is_file, (self.path / RECORD, self.path / RESULTS)):
            with suppress(TiltError):  # whatever reads it next says what is wrong
                return read_versioned(file, FORMAT_VERSION)
        return {}

    def changed_data_message(self, name: str) -> str:
        caveat = self.record().get("caveat", _OTHER_READING) if self.is_started else ""
        return f"{name} has changed since this run.{caveat} Restore it, or give other --data."

    def require_intact(self) -> None:
        """Damage inside a weights file would otherwise load, and give other scores."""
        stored = self.finished_results().get(WEIGHTS, {})
        for path in self.path.glob("*.safetensors"):
            require(
                path.name not in stored or file_digest(path) == stored[path.name],
                f"{path} is damaged or has been replaced: it is not the file that this run saved. "
                "Restore it, or run again in a new output_dir.",
            )

    def finished_results(self) -> Results:
        """Empty for any other model, whose folder may hold another tool's results.json."""
        if not self.is_finished:
            return {}
        is_ours = self.is_started or b'"format_version"' in (self.path / RESULTS).read_bytes()[:99]
        return self.result().results if is_ours else {}

    def record(self) -> Json:
        """`run.json`: the identity, and every setting as it was given, local paths included."""
        record = read_versioned(self.path / RECORD, FORMAT_VERSION)
        return migrations.lift_record(record) if record["format_version"] == 1 else record

    def result(self) -> RunResult:
        require(self.path.is_dir(), f"There is no folder {self.path}.")
        if not self.is_finished:
            cause = "is unfinished: run its command again" if self.is_started else "is not a run"
            raise TiltError(f"{self.path} has no {RESULTS}, so it {cause}.")
        return RunResult(
            self.path, open_stored_results(read_versioned(self.path / RESULTS, FORMAT_VERSION))
        )

    def lock(self, identity: Json, settings: Json) -> None:
        """Check that the folder is free or holds this very run. Lock it unless that is finished."""
        identity = json.loads(json.dumps(identity))
        self._check_identity(identity)
        if self.is_finished:
            self.require_intact()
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
        self._check_identity(identity)  # another process may have got in before the lock
        require(
            not (self.is_started and self.record().get("cannot_resume")),
            f"An earlier release started the run in {self.path}, under rules that have changed "
            "since. Run it again in a new output_dir.",
        )
        record = {"format_version": self.format_version, "identity": identity, "settings": settings}
        write_json(self.path / RECORD, record)

    def unlock(self) -> None:
        self._lock.release()

    def build_results(self, outcome: Json, model: Path | None = None) -> Json:
        """The content of `results.json`, for the model that is saved here or in `model`."""
        record, files = self.record(), sorted((model or self.path).glob("*.safetensors"))
        results = {"format_version": record["format_version"]} | record["identity"] | outcome
        results[WEIGHTS] = {path.name: file_digest(path) for path in files}
        return json.loads(json.dumps(results))

    def finish(self, results: Json, history: list[Json]) -> None:
        """Write `results.json`, which marks the run as finished, once all else is on disk."""
        write_json(self.path / HISTORY, history)
        for path in self.path.iterdir():
            if path.suffix in (".safetensors", ".json"):
                sync_to_disk(path)
        write_json(self.path / RESULTS, results)
        self.checkpoints.clear()
        for index in takewhile(lambda index: self.trial(index).is_dir(), count()):
            Checkpoints(self.trial(index)).clear()
            shutil.rmtree(self.trial(index) / "done", ignore_errors=True)
            with suppress(OSError):  # a tracker may have left its files there
                self.trial(index).rmdir()

    def any_checkpoint(self) -> Path | None:
        """An intact one, of the run or of any of its learning rates."""
        found = (*self.path.glob("checkpoint-*"), *self.path.glob("trial-*/checkpoint-*"))
        return next(filter(verify_manifest, sorted(found)), None)

    def snapshot(self, step: int) -> Path:
        """Where `keep_steps` keeps a step's model, as a finished run of its own."""
        return self.path / f"step-{step}"

    def trial(self, index: int) -> Path:
        """Where one of several learning rates trains."""
        return self.path / f"trial-{index}"

    def _check_identity(self, identity: Json) -> None:
        if self.is_started:
            stored, wanted = map(with_defaults, (self.record()["identity"], identity))
            changes = "; ".join(identity_differences(stored, wanted))
            usual = _OTHER_READING if re.search(r"(data|source)\.sha256", changes) else ""
            caveat = self.record().get("caveat", usual) if "sha256" in changes else ""
            require(
                not changes,
                f"{self.path} holds a run with other settings: {changes}.{caveat} Use another "
                "output_dir, or that run's settings.",
            )
        elif self.path.exists():
            require(self.path.is_dir(), f"output_dir {self.path} is a file, not a folder.")
            names = [path.name for path in self.path.iterdir()]
            require(
                all(name == _LOCK or name.endswith(PARTIAL) for name in names),
                f"{self.path} is not empty and is not a run folder. Use a new or empty output_dir.",
            )
