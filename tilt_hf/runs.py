"""This module manages a run's output folder: its lock, settings, checkpoints and results."""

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

_KEPT_CHECKPOINTS = 2  # A run keeps its newest checkpoint, and one to fall back on.
FORMAT_VERSION = 2
RECORD = "run.json"
RESULTS = "results.json"
HISTORY = "history.json"
MOMENTS = "optimizer.safetensors"
_LOCK = ".lock"
WEIGHTS = "weights_sha256"
_OTHER_READING = (
    " If the data has not changed, then the release that started the run read it differently. "
    "CHANGELOG.md lists the flags that restore the earlier behaviour."
)

Results = Json  # This is the content of results.json.


class Checkpoints:
    """This class manages a run's `checkpoint-N/` folders.

    A checkpoint is used only if its files match the digests in its manifest.
    """

    def __init__(self, run: Path) -> None:
        self.run = run

    def path(self, step: int) -> Path:
        return self.run / f"checkpoint-{step}"

    @contextmanager
    def writing(self, step: int) -> Iterator[Path]:
        """Yield an empty folder, which becomes the checkpoint of `step` if the block succeeds."""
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
        """Turn `folder` into the checkpoint of `step`, and delete the older checkpoints."""
        write_manifest(folder)
        folder.rename(self.path(step))
        for old in self._newest_first()[_KEPT_CHECKPOINTS:]:
            self._remove(old)

    def resume_point(self) -> Path | None:
        """Return the newest intact checkpoint, if any, and delete damaged ones that are newer."""
        for folder in self._newest_first():
            if verify_manifest(folder):
                return folder
            logger.warning(
                "%s is incomplete or damaged, so the run goes back to an earlier checkpoint, or "
                "starts again if there is none.",
                folder,
            )
            self._remove(folder)
        return None

    def clear(self) -> None:
        for folder in self._newest_first():
            self._remove(folder)

    def _remove(self, folder: Path) -> None:
        trash = self._staging()
        folder.rename(trash / "old")  # Renaming is atomic, while deleting may be interrupted.
        shutil.rmtree(trash)

    def _newest_first(self) -> list[Path]:
        folders = [
            path for path in self.run.iterdir() if re.fullmatch(r"checkpoint-\d+", path.name)
        ]
        return sorted(folders, key=checkpoint_step, reverse=True)


def checkpoint_step(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("checkpoint-"))


def saved_moments(
    checkpoint: Path, parameters: Iterable[tuple[str, "Tensor"]]
) -> dict[str, "Tensor"]:
    """Return a checkpoint's optimizer state, under keys such as `PARAMETER_NAME:exp_avg`."""
    from safetensors.torch import load_file

    if (checkpoint / MOMENTS).is_file():
        return load_file(checkpoint / MOMENTS)
    return migrations.lift_moments(checkpoint, parameters)


def open_stored_results(stored: Json) -> Results:
    """Upgrade saved results to the current format, and register the user's tasks that they use.

    User-defined baselines (controls) are registered too. Only their saved descriptions are
    registered, and none of the user's code is loaded.
    """
    if descriptions := stored.get("extensions"):
        add_stored_extensions(descriptions)
    return migrations.lift_results(stored) if stored["format_version"] == 1 else stored


@dataclass(frozen=True)
class RunResult:
    """A `RunResult` is a finished run, as `pretrain` and `transfer` return it.

    It is path-like, so you can pass it wherever its folder is accepted. Printing it shows its
    scores.

    Attributes:
        output_dir: The run folder, which holds the trained model.
        results: The content of the run's `results.json`, with its settings, inputs and scores.

    Examples:
        >>> from tilt_hf import pretrain
        >>> run = pretrain("zipf", "runs/zipf", preset="tiny", max_steps=10, quiet=True)
        >>> loss = run.metrics["validation_loss"]
    """

    output_dir: Path
    results: Json

    @property
    def metrics(self) -> Json:
        """Return the run's scores by name, such as `validation_loss` or `test_perplexity`."""
        return self.results["metrics"]

    def curves(self) -> "pd.DataFrame":
        """Return the losses, learning rates and validation scores that the run logged.

        Returns:
            A table that is indexed by step, with a column for each logged quantity. A cell is NaN
            where that quantity was not logged at that step.

        Raises:
            TiltError: If the run logged no training, as when it only scored a model.

        Examples:
            >>> from tilt_hf import pretrain
            >>> run = pretrain("zipf", "runs/zipf", preset="tiny", max_steps=10, quiet=True)
            >>> losses = run.curves()["validation_loss"].dropna()
        """
        import pandas as pd

        path = self.output_dir / HISTORY
        history = json.loads(path.read_bytes()) if path.is_file() else []
        require(history, f"{self.output_dir} has no curves: no training was logged there.")
        return pd.DataFrame(history).groupby("step").first()

    def __str__(self) -> str:
        scores = scalar_metrics(self.metrics)
        width = max(map(len, scores), default=0)
        lines = []
        for name, value in scores.items():
            number_format = "," if isinstance(value, int) else ".4f"
            lines.append(f"{name:{width}}  {value:{number_format}}")
        lines += filter(None, [describe_measure(self.metrics, "test")])
        return "\n".join([*lines, f"The finished run is in {self.output_dir}"])

    def __fspath__(self) -> str:
        """Return the run folder's path, so that the result can be used in place of it."""
        return str(self.output_dir.absolute())


class RunFolder:
    """A `RunFolder` reads, locks and finishes the `output_dir` of one run."""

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
        """Return the format version of the stored run, or the current one for a new folder."""
        return self._stored().get("format_version", FORMAT_VERSION)

    @property
    def stored_data(self) -> Json | None:
        """Return the saved description of the data that the run in this folder used, if any."""
        identity = self._stored().get("identity", self._stored())
        return identity.get("source") or identity.get("data")

    @property
    def stored_task(self) -> str | None:
        """Return the downstream task of the run in this folder, if it has one."""
        return self._stored().get("identity", self._stored()).get("settings", {}).get("task")

    def _stored(self) -> Json:
        for file in filter(Path.is_file, (self.path / RECORD, self.path / RESULTS)):
            with suppress(TiltError):  # The next reader of the file reports the problem.
                return read_versioned(file, FORMAT_VERSION)
        return {}

    def changed_data_message(self, name: str) -> str:
        caveat = self.record().get("caveat", _OTHER_READING) if self.is_started else ""
        return (
            f"{name} has changed since this run.{caveat} Restore the original data, or give other "
            "data with --data."
        )

    def require_intact(self) -> None:
        """Refuse weights files that no longer match the digests in the run's results.

        A damaged file could otherwise load without an error and give different scores.
        """
        stored = self.finished_results().get(WEIGHTS, {})
        for path in self.path.glob("*.safetensors"):
            require(
                path.name not in stored or file_digest(path) == stored[path.name],
                f"{path} is damaged or has been replaced: it is not the file that this run saved. "
                "Restore it, or run again in a new output_dir.",
            )

    def finished_results(self) -> Results:
        """Return the results of the finished run here, or an empty dictionary if there is none.

        The folder of some other model may hold another tool's `results.json`, which is ignored.
        """
        if not self.is_finished:
            return {}
        is_ours = self.is_started or b'"format_version"' in (self.path / RESULTS).read_bytes()[:99]
        return self.result().results if is_ours else {}

    def record(self) -> Json:
        """Return `run.json`, which has the run's input hashes and settings, with local paths."""
        record = read_versioned(self.path / RECORD, FORMAT_VERSION)
        return migrations.lift_record(record) if record["format_version"] == 1 else record

    def result(self) -> RunResult:
        require(self.path.is_dir(), f"There is no folder {self.path}.")
        if not self.is_finished:
            cause = (
                "is unfinished. Run its command again to finish it"
                if self.is_started
                else "is not a run folder. Give the output_dir of a finished run"
            )
            raise TiltError(f"{self.path} has no {RESULTS}, so it {cause}.")
        return RunResult(
            self.path, open_stored_results(read_versioned(self.path / RESULTS, FORMAT_VERSION))
        )

    def lock(self, identity: Json, settings: Json) -> None:
        """Check that the folder is empty or holds a run with the same settings and inputs.

        Unless that run has finished, also lock the folder against other processes.
        """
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
        self._check_identity(identity)  # Another process may have started before we got the lock.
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
        """Return the content of `results.json` for the model saved in this folder.

        If the model was saved elsewhere, `model` is its folder.
        """
        record = self.record()
        files = sorted((model or self.path).glob("*.safetensors"))
        results = {"format_version": record["format_version"]} | record["identity"] | outcome
        results[WEIGHTS] = {path.name: file_digest(path) for path in files}
        return json.loads(json.dumps(results))

    def finish(self, results: Json, history: list[Json]) -> None:
        """Flush the run's files, write `results.json` to mark it finished, and clean up."""
        write_json(self.path / HISTORY, history)
        for path in self.path.iterdir():
            if path.suffix in (".safetensors", ".json"):
                sync_to_disk(path)
        write_json(self.path / RESULTS, results)
        self.checkpoints.clear()
        for index in takewhile(lambda index: self.trial(index).is_dir(), count()):
            Checkpoints(self.trial(index)).clear()
            shutil.rmtree(self.trial(index) / "done", ignore_errors=True)
            with suppress(OSError):  # An experiment tracker may have left files there.
                self.trial(index).rmdir()

    def any_checkpoint(self) -> Path | None:
        """Return any intact checkpoint, including one from the run's learning rate search."""
        folders = (*self.path.glob("checkpoint-*"), *self.path.glob("trial-*/checkpoint-*"))
        return next(filter(verify_manifest, sorted(folders)), None)

    def snapshot(self, step: int) -> Path:
        """Return the folder for the copy of the model at `step`, which `keep_steps` asks for.

        That folder has the layout of a finished run.
        """
        return self.path / f"step-{step}"

    def trial(self, index: int) -> Path:
        """Return the subfolder for training with candidate number `index` of `learning_rates`."""
        return self.path / f"trial-{index}"

    def _check_identity(self, identity: Json) -> None:
        if self.is_started:
            stored, current = map(with_defaults, (self.record()["identity"], identity))
            changes = "; ".join(identity_differences(stored, current))
            default_caveat = _OTHER_READING if re.search(r"(data|source)\.sha256", changes) else ""
            caveat = self.record().get("caveat", default_caveat) if "sha256" in changes else ""
            require(
                not changes,
                f"{self.path} holds a run with other settings: {changes}.{caveat} Use another "
                "output_dir, or give the settings of the run that is stored there.",
            )
        elif self.path.exists():
            require(self.path.is_dir(), f"output_dir {self.path} is a file, not a folder.")
            names = [path.name for path in self.path.iterdir()]
            require(
                all(name == _LOCK or name.endswith(PARTIAL) for name in names),
                f"{self.path} is not empty and is not a run folder. Use a new or empty output_dir.",
            )
