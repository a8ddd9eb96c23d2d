"""A study's folder: its plan, its runs and their states, and the archive of their results."""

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
PLAN, ARCHIVE, RUNS, REPORT = "study.json", "results.jsonl", "runs", "report"
STATES = DONE, RUNNING, FAILED, LEFT = "done", "running", "failed", "left"

Record = Json  # of a run: its results and validations, or why it failed


class StudyFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()

    @property
    def is_started(self) -> bool:
        return (self.path / PLAN).is_file()

    def plan(self) -> Plan:
        require(self.is_started, f"{self.path} is not a study's folder: it has no {PLAN}.")
        return Plan.load(self.path / PLAN)

    def save_plan(self, plan: Plan) -> None:
        """Make `plan` the folder's. Earlier runs stay, and count where it has them too."""
        with writing_to(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            self.check_links()
            with self.lock():
                if not self.is_started:
                    for name in (ARCHIVE, RUNS, REPORT):
                        require(
                            not (self.path / name).exists(),
                            f"{self.path / name} is not a study's. Use another output_dir.",
                        )
                plan.save(self.path / PLAN)
                (self.path / RUNS).mkdir(exist_ok=True)

    def check_links(self) -> None:
        for pattern in (RUNS, f"{RUNS}/*", f"{RUNS}/*/*", REPORT, f"{REPORT}/**/*", ".lock"):
            require_no_links_out(self.path, pattern)

    def lock(self) -> FileLock:
        """Held briefly, by whoever changes a file that all runs share."""
        return FileLock(self.path / ".lock")

    def run(self, run: str) -> RunFolder:
        return RunFolder(self.path / RUNS / run)

    def sidecar(self, run: str, suffix: str) -> Path:
        """A run's log, lock or failure. They lie beside its folder, which may not exist."""
        return self.path / RUNS / f"{run}.{suffix}"

    def run_lock(self, run: str, *, blocking: bool = False) -> FileLock:
        self.sidecar(run, "lock").parent.mkdir(parents=True, exist_ok=True)
        return FileLock(self.sidecar(run, "lock"), blocking=blocking)

    def known_runs(self) -> list[str]:
        """All that it has planned or done, under this plan or an earlier one."""
        if not self.is_started:
            return []
        begun = (f"{path.parent.name}/{path.name}" for path in (self.path / RUNS).glob("*/*/"))
        return [*self.plan().needs, *begun, *self.archive()]

    def has_finished(self, run: str) -> bool:
        return (self.path / RUNS / run / RESULTS).is_file()

    def fail(self, run: str, reason: str, *, is_final: bool = False) -> None:
        """A failure that `is_final` would only happen again, so the run is not tried again."""
        self.sidecar(run, FAILED).parent.mkdir(parents=True, exist_ok=True)
        reason = reason.replace(f"{self.path}/", "")
        write_json(self.sidecar(run, FAILED), {"failed": reason, "is_final": is_final})

    def failure(self, run: str) -> Record | None:
        try:
            return json.loads(self.sidecar(run, FAILED).read_bytes())
        except (FileNotFoundError, ValueError):
            return None

    def pending(self, jobs: dict[str, Job]) -> dict[str, Job]:
        """What is left to do. An encoder is among it if its weights are wanted but not here."""
        archive = self.archive()

        def is_final(run: str | None) -> bool:
            """Whether it, or a run that it needs, would only fail again."""
            if run is None:
                return False
            record = archive.get(run) or self.failure(run) or {}
            return bool(record.get("is_final")) or is_final(jobs[run].needs)

        wanted = {
            run
            for run, job in jobs.items()
            if job.kind == "transfer"
            and not (run in archive or self.has_finished(run) or is_final(run))
        }
        for run, job in reversed(jobs.items()):  # a run comes after the one that it needs
            if run in wanted and job.needs and not self.has_finished(job.needs):
                wanted.add(job.needs)
        return {run: job for run, job in jobs.items() if run in wanted}

    def states(self, plan: Plan, archive: dict[str, Record] | None = None) -> dict[str, str]:
        archive = self.archive() if archive is None else archive
        states: dict[str, str] = {}
        broken = {run for run in set(plan.needs.values()) if run and self.failure(run)}
        for run, needs in plan.needs.items():
            if run in archive:
                states[run] = FAILED if FAILED in archive[run] else DONE
            else:
                states[run] = self._state(run)
            # An encoder that the archive has may still fail when its weights are made again.
            if states[run] == LEFT and needs and (states.get(needs) == FAILED or needs in broken):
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
            except OSError:  # a folder that we may only read
                pass
        return FAILED if self.sidecar(run, FAILED).exists() else LEFT

    def failure_reasons(self, plan: Plan, states: dict[str, str]) -> dict[str, str]:
        """Why each failed run failed."""
        failed = [run for run, state in states.items() if state == FAILED]
        archive = self.archive() if failed else {}

        def reason(run: str) -> str:
            for record in (archive.get(run), self.failure(run)):
                if record and FAILED in record:
                    return str(record[FAILED])
            encoder = plan.needs.get(run)
            return f"Its encoder {encoder} failed. {reason(encoder)}" if encoder else ""

        return {run: reason(run).strip() for run in failed}

    def archive(self) -> dict[str, Record]:
        path, records = self.path / ARCHIVE, {}
        for number, line in enumerate(path.read_bytes().splitlines() if path.is_file() else [], 1):
            try:
                record = json.loads(line)
                version, records[record["run"]] = int(record["format_version"]), record
            except (ValueError, KeyError, TypeError, RecursionError):
                raise TiltError(
                    f"{path}, line {number} is damaged. Delete that line: it is made again."
                ) from None
            if version > FORMAT_VERSION:
                raise NewerFormatError(path, version, FORMAT_VERSION)
        return records

    def _stored_records(self, runs: Iterable[str]) -> dict[str, Record]:
        """The archive, and those of `runs` that have ended since it was written."""
        records = self.archive()
        for run in runs:
            if run not in records and (record := self._record(run)):
                records[run] = {"format_version": FORMAT_VERSION, "run": run} | record
        return records

    def records(self, runs: Iterable[str]) -> dict[str, Record]:
        """Return the records of the archive and of `runs`, with results in today's form."""
        return {
            run: record | {"results": open_stored_results(record["results"])}
            if "results" in record
            else record
            for run, record in self._stored_records(runs).items()
        }

    def update_archive(self, runs: Iterable[str]) -> None:
        """After this, `study.json` and the archive alone give the report, and resume the study."""
        with self.lock():
            records = sorted(self._stored_records(runs).items())
            lines = (json.dumps(record, separators=(",", ":")) + "\n" for _, record in records)
            write_text(self.path / ARCHIVE, "".join(lines))

    def _record(self, run: str) -> Record | None:
        if not self.has_finished(run):
            failure = self.failure(run)
            return failure if failure and failure.get("is_final") else None
        results = self.run(run).result().results
        if made := results.get("pretraining"):  # the rest is in the encoder's own record
            results["pretraining"] = {key: made[key] for key in ("source", "compute")}
        history = rename_holdout_scores(json.loads((self.run(run).path / HISTORY).read_bytes()))
        curve = [
            [e["tokens"], e["validation_loss"]]
            for e in history
            if {"tokens", "validation_loss"} <= e.keys()
        ]
        validations = [
            {
                name: v
                for name, v in e.items()
                if name.startswith(("step", "tokens", "valid", "optimal"))
            }
            for e in history
            if any(name.startswith("validation_") for name in e)
        ]
        return {"results": results, "curve": curve, "validations": validations}


def count_states(states: dict[str, str]) -> dict[str, int]:
    counts = Counter(states.values())
    return {state: counts[state] for state in STATES}
