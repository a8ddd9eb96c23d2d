"""Reads and writes a study's folder: the list of its runs, their states and their results."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock, Timeout

from tilt_hf.errors import TiltError, require
from tilt_hf.runs import HISTORY, RESULTS, RunFolder, open_stored_results
from tilt_hf.storage import (
    Json,
    NewerFormatError,
    require_no_links_out,
    write_json,
    write_text,
    writing_to,
)
from tilt_hf.study.plan import Job, Plan
from tilt_hf.study.roles import rename_holdout_scores

FORMAT_VERSION = 1
PLAN = "study.json"
ARCHIVE = "results.jsonl"
RUNS = "runs"
REPORT = "report"
STATES = DONE, RUNNING, FAILED, LEFT = "done", "running", "failed", "left"

Record = Json  # A run's results and validation history, or the reason why it failed.


class StudyFolder:
    """The output directory of a study.

    It holds `study.json`, which lists the planned runs, a folder for each run under `runs/`, and
    `results.jsonl`, which has one line for each run that has ended.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

    @property
    def is_started(self) -> bool:
        """Return whether the folder has a `study.json`, the list of a study's planned runs."""
        return (self.path / PLAN).is_file()

    def plan(self) -> Plan:
        """Load the list of the study's runs and hypotheses from `study.json`."""
        require(
            self.is_started,
            f"{self.path} is not a study's folder: it has no {PLAN}. Give the output_dir of a "
            "study that has been run.",
        )
        return Plan.load(self.path / PLAN)

    def save_plan(self, plan: Plan) -> None:
        """Write `plan`, the list of the study's runs, to `study.json` in place of any earlier one.

        Earlier runs stay on disk, and are reused if the new plan has them too.
        """
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self.check_links()
            with self.lock():
                if not self.is_started:
                    for name in (ARCHIVE, RUNS, REPORT):
                        require(
                            not (self.path / name).exists(),
                            f"{self.path / name} already exists but does not belong to a study, "
                            "and the study would write over it. Use another output_dir.",
                        )
                plan.save(self.path / PLAN)
                (self.path / RUNS).mkdir(exist_ok=True)

    def check_links(self) -> None:
        """Raise an error if the study would write through a symlink that leaves its folder."""
        for pattern in (RUNS, f"{RUNS}/*", f"{RUNS}/*/*", REPORT, f"{REPORT}/**/*", ".lock"):
            require_no_links_out(self.path, pattern)

    def lock(self) -> FileLock:
        """Return the lock that a process holds briefly while it changes a file that runs share."""
        return FileLock(self.path / ".lock")

    def run(self, run: str) -> RunFolder:
        """Return the folder of the run with this name."""
        return RunFolder(self.path / RUNS / run)

    def sidecar(self, run: str, suffix: str) -> Path:
        """Return the path of a run's log, lock or failure file.

        These files are stored beside the run's folder, because that folder may not exist yet.
        """
        return self.path / RUNS / f"{run}.{suffix}"

    def run_lock(self, run: str, *, blocking: bool = False) -> FileLock:
        """Return the lock that a worker holds for as long as it is carrying out a run."""
        self.sidecar(run, "lock").parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self.sidecar(run, "lock"), blocking=blocking)

    def known_runs(self) -> list[str]:
        """Return the names of all runs that are planned, started or listed in `results.jsonl`."""
        if not self.is_started:
            return []
        started = (f"{path.parent.name}/{path.name}" for path in (self.path / RUNS).glob("*/*/"))
        return [*self.plan().needs, *started, *self.archive()]

    def has_finished(self, run: str) -> bool:
        return (self.path / RUNS / run / RESULTS).is_file()

    def fail(self, run: str, reason: str, *, is_final: bool = False) -> None:
        """Record why a run failed.

        Set `is_final` for a failure that would only happen again, such as divergence. Such a run is
        not retried.
        """
        self.sidecar(run, FAILED).parent.mkdir(parents=True, exist_ok=True)
        reason = reason.replace(f"{self.path}/", "")
        write_json(self.sidecar(run, FAILED), {"failed": reason, "is_final": is_final})

    def failure(self, run: str) -> Record | None:
        """Return the record of a run's failure, or None if it has not failed."""
        try:
            return json.loads(self.sidecar(run, FAILED).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def pending(self, jobs: dict[str, Job]) -> dict[str, Job]:
        """Return the jobs that still have to run.

        A pretraining run is included if a remaining run needs its weights and they are not on disk,
        even if `results.jsonl` already has its results.
        """
        archive = self.archive()

        def is_final(run: str | None) -> bool:
            """Return whether this run, or a run that it depends on, would only fail again."""
            if run is None:
                return False
            record = archive.get(run) or self.failure(run) or {}
            return bool(record.get("is_final")) or is_final(jobs[run].needs)

        remaining = {
            run
            for run, job in jobs.items()
            if job.kind == "transfer"
            and not (run in archive or self.has_finished(run) or is_final(run))
        }
        # In `jobs`, a run comes after the one that it needs.
        for run, job in reversed(jobs.items()):
            if run in remaining and job.needs and not self.has_finished(job.needs):
                remaining.add(job.needs)
        return {run: job for run, job in jobs.items() if run in remaining}

    def states(self, plan: Plan, archive: dict[str, Record] | None = None) -> dict[str, str]:
        """Return the state of each planned run: done, running, failed, or left (still to run)."""
        archive = self.archive() if archive is None else archive
        states: dict[str, str] = {}
        failed_prerequisites = {
            run for run in set(plan.needs.values()) if run and self.failure(run)
        }
        for run, needs in plan.needs.items():
            if run in archive:
                states[run] = FAILED if FAILED in archive[run] else DONE
            else:
                states[run] = self._state(run)
            # An archived pretraining run can still fail when it is repeated to rebuild its weights.
            if (
                states[run] == LEFT
                and needs
                and (states.get(needs) == FAILED or needs in failed_prerequisites)
            ):
                states[run] = FAILED
        return states

    def _state(self, run: str) -> str:
        if self.has_finished(run):
            return DONE
        if self.sidecar(run, "lock").exists():
            try:
                with self.run_lock(run):
                    pass
            except Timeout:
                return RUNNING
            except OSError:  # The folder is read-only.
                pass
        return FAILED if self.sidecar(run, FAILED).exists() else LEFT

    def failure_reasons(self, plan: Plan, states: dict[str, str]) -> dict[str, str]:
        """Return the error message of each failed run."""
        failed = [run for run, state in states.items() if state == FAILED]
        archive = self.archive() if failed else {}

        def reason(run: str) -> str:
            for record in (archive.get(run), self.failure(run)):
                if record and FAILED in record:
                    return str(record[FAILED])
            prerequisite = plan.needs.get(run)
            return (
                (f"The run that it starts from, {prerequisite}, failed. {reason(prerequisite)}")
                if prerequisite
                else ""
            )

        return {run: reason(run).strip() for run in failed}

    def archive(self) -> dict[str, Record]:
        """Read `results.jsonl`, and return each run's record by the run's name."""
        path = self.path / ARCHIVE
        records = {}
        for number, line in enumerate(path.read_bytes().splitlines() if path.is_file() else [], 1):
            try:
                record = json.loads(line)
                version = int(record["format_version"])
                records[record["run"]] = record
            except (ValueError, KeyError, TypeError, RecursionError):
                raise TiltError(
                    f"{path}, line {number} is damaged. Delete that line and run the study again, "
                    "which will recreate it."
                ) from None
            if version > FORMAT_VERSION:
                raise NewerFormatError(path, version, FORMAT_VERSION)
        return records

    def _stored_records(self, runs: Iterable[str]) -> dict[str, Record]:
        """Return the entries of `results.jsonl` by run, adding any of `runs` that it lacks.

        A run's entry is added from its own folder, and only if the run has ended.
        """
        records = self.archive()
        for run in runs:
            if run not in records and (record := self._record(run)):
                records[run] = {"format_version": FORMAT_VERSION, "run": run} | record
        return records

    def records(self, runs: Iterable[str]) -> dict[str, Record]:
        """Return the stored results of the runs that have ended, upgraded to the current format.

        They come from `results.jsonl`. Any of `runs` that it lacks is read from its own folder.
        """
        return {
            run: record | {"results": open_stored_results(record["results"])}
            if "results" in record
            else record
            for run, record in self._stored_records(runs).items()
        }

    def update_archive(self, runs: Iterable[str]) -> None:
        """Add the `runs` that have ended to `results.jsonl`.

        Afterwards that file and `study.json` are enough to write the report and to resume the
        study.
        """
        with self.lock():
            records = sorted(self._stored_records(runs).items())
            lines = (json.dumps(record, separators=(",", ":")) + "\n" for _, record in records)
            write_text(self.path / ARCHIVE, "".join(lines))

    def _record(self, run: str) -> Record | None:
        """Build a run's entry for `results.jsonl`, or return None if the run has not ended."""
        if not self.has_finished(run):
            failure = self.failure(run)
            return failure if failure and failure.get("is_final") else None
        results = self.run(run).result().results
        # The other details of pretraining are in the pretraining run's own record.
        if pretraining := results.get("pretraining"):
            results["pretraining"] = {key: pretraining[key] for key in ("source", "compute")}
        history = rename_holdout_scores(json.loads((self.run(run).path / HISTORY).read_bytes()))
        curve = [
            [entry["tokens"], entry["validation_loss"]]
            for entry in history
            if {"tokens", "validation_loss"} <= entry.keys()
        ]
        validations = [
            {
                name: value
                for name, value in entry.items()
                if name.startswith(("step", "tokens", "valid", "optimal"))
            }
            for entry in history
            if any(name.startswith("validation_") for name in entry)
        ]
        return {"results": results, "curve": curve, "validations": validations}


def count_states(states: dict[str, str]) -> dict[str, int]:
    """Return the number of runs in each state."""
    counts = Counter(states.values())
    return {state: counts[state] for state in STATES}
