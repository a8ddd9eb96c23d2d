"""Defines `Study`, which takes a question to its runs, its results and its report."""

import html
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from tilt_hf.errors import checked_number, collecting_notes, require, unknown_name
from tilt_hf.study import migrations
from tilt_hf.study.executors import local, slurm
from tilt_hf.study.executors.estimate import Estimate, estimate
from tilt_hf.study.expansion import expand
from tilt_hf.study.file.layers import Given, StudyKeywords
from tilt_hf.study.file.parse import read_study
from tilt_hf.study.folder import FAILED, StudyFolder, count_states
from tilt_hf.study.naming import named_after_arms
from tilt_hf.study.plan import Job, Plan
from tilt_hf.study.plot_style import PlotStyle
from tilt_hf.study.progress import ProgressLog
from tilt_hf.study.reading import read_data
from tilt_hf.study.seeds import count_whole_seeds, runs_by_seed

if TYPE_CHECKING:
    import pandas as pd

EXECUTORS = ("local", "slurm")


def read_plan(folder: StudyFolder) -> Plan:
    """Return the plan that a folder holds, in the current format."""
    return migrations.lift_plan(folder.plan(), folder)


class Study:
    """A grid of sources, encoders, targets and seeds, and the claims that it tests.

    Making one checks the whole file and plans its runs. It writes nothing until `run`.

    Args:
        study: A YAML file, a built-in study of `tilt-hf list`, or such a file's content as a dict.
        output_dir: Its folder. Runs that are there already are not done again.
        trust_code: Load the user's own classes that the study names.
        options: Keys that replace the file's, such as `preset`, `seeds`, `only` or `data`.
    """

    def __init__(
        self,
        study: Given,
        output_dir: str | os.PathLike[str],
        *,
        trust_code: bool = False,
        **options: Unpack[StudyKeywords],
    ) -> None:
        self._folder = StudyFolder(Path(output_dir))
        earlier = read_plan(self._folder) if self._folder.is_started else None
        design = read_study(
            study, {**options}, trust_code, partial(migrations.lift_design, earlier)
        )
        self._design, self._slurm = design, design.slurm
        count = design.seed_groups[0] if design.seed_groups else len(design.seeds)
        if earlier and earlier.seed_groups == design.seed_groups != []:
            count = len(earlier.seeds)
        self._plan, jobs = self._expand(count, earlier)
        self._jobs: dict[str, Job] | None = jobs

    def _expand(self, seeds: int, earlier: Plan | None) -> tuple[Plan, dict[str, Job]]:
        design = replace(self._design, seeds=self._design.seeds[:seeds])
        known = self._folder.known_runs()
        return migrations.plan_runs(
            design, earlier, self._folder, lambda planner: named_after_arms(*expand(planner), known)
        )

    @classmethod
    def open(cls, output_dir: str | os.PathLike[str]) -> "Study":
        """Open the study that last ran in a folder, to read it without its data or weights."""
        study = cls.__new__(cls)
        study._folder, study._jobs = StudyFolder(Path(output_dir)), None
        study._plan = read_plan(study._folder)
        return study

    def runs(self) -> dict[str, str]:
        """Return a description of each run, by its folder under `runs/`."""
        return {run: job.label for run, job in self._planned().items()}

    def splits(self) -> list[str]:
        """Read the data, and say what each source and target takes for each split."""
        with collecting_notes() as notes:
            read_data(self._planned().values())
        return [said for said in notes if said.startswith(("In ", "Left out", "The validation"))]

    def estimate(self, workers: int | None = None) -> Estimate:
        """Estimate the `seconds` and `bytes` that the remaining runs will take on this machine."""
        return estimate(self._folder.pending(self._planned()), self._planned(), workers)

    def run(
        self,
        executor: str = "local",
        *,
        workers: int | None = None,
        minutes: float | None = None,
        quiet: bool = False,
    ) -> dict[str, int]:
        """Do the runs that are left, and try again those that failed.

        With `seed_groups`, it goes on to the next group while a claim is inconclusive.

        Args:
            executor: `"local"` for worker processes on this machine, or `"slurm"`.
            workers: The number of local workers. By default it is as many as the cores, the memory
                and the GPUs' memory allow.
            minutes: A time limit for the local executor. The runs save and stop early enough for a
                report to be written within it. Until the study is finished, its scores and verdicts
                then use only its whole seeds. Calling `run` again carries on.
            quiet: Whether to leave out the line for each run.

        Returns:
            The number of runs that are done, running, failed and left, as `status` gives it.

        Raises:
            TiltError: If an argument does not fit the executor, or the folder cannot be written.

        Examples:
            >>> study = Study("tilt", "runs/tilt")
            >>> study.run(minutes=30)
            >>> study.report()
        """
        if executor not in EXECUTORS:
            raise unknown_name("executor", executor, EXECUTORS)
        if minutes is not None:
            checked_number("minutes", minutes, float, 0)
        if executor == "slurm":
            require(workers is None, "workers is for the executor local. Slurm has max_queued.")
            require(minutes is None, "minutes is for the executor local. Slurm has time.")
            slurm.check_slurm(self._folder, self._slurm)
        deadline = local.Deadline.after(minutes)
        while True:
            status = self._run_planned(executor, workers, deadline, quiet)
            later = [count for count in self._plan.seed_groups if count > len(self._plan.seeds)]
            is_unfinished = self._folder.pending(self._planned())  # a diverged run is finished
            if not later or is_unfinished or "inconclusive" not in self.verdicts().values():
                return status
            self._plan, self._jobs = self._expand(later[0], self._plan)

    def _run_planned(
        self, executor: str, workers: int | None, deadline: local.Deadline, quiet: bool
    ) -> dict[str, int]:
        folder, jobs = self._folder, self._planned()
        folder.save_plan(self._plan)
        pending = folder.pending(jobs)
        for run in pending:
            folder.sidecar(run, FAILED).unlink(missing_ok=True)
        log = ProgressLog(folder, self._plan, pending, quiet)
        try:
            if pending and executor == "slurm":
                with collecting_notes():  # this node has a network, and keeps no GPU waiting
                    read_data(pending.values())
                slurm.run_on_slurm(folder, pending, self._slurm, log.ended)
            elif pending:
                seeds = [
                    [pending[run] for run in runs if run in pending]
                    for runs in runs_by_seed(self._plan)
                ]
                local.run_locally(folder, seeds, jobs, workers, log.ended, deadline)
        finally:
            folder.update_archive(jobs)
        if deadline.has_passed:
            self._record_time_stop(log)
        return self.status()

    def _record_time_stop(self, log: ProgressLog) -> None:
        """Note in the plan how many seeds were whole, unless all of them were."""
        whole = count_whole_seeds(self._plan, self._folder.states(self._plan))
        if whole < len(self._plan.seeds):
            self._plan = replace(self._plan, time_stops=sorted({*self._plan.time_stops, whole}))
            self._folder.save_plan(self._plan)
            log.stopped(whole)

    def status(self) -> dict[str, int]:
        """Return how many runs are done, running, failed and left."""
        return count_states(self._folder.states(self._plan))

    def results(self) -> "pd.DataFrame":
        """Return a row for each transfer or score, with its metrics and its source's settings."""
        from tilt_hf.study.analysis.scores import Scores
        from tilt_hf.study.analysis.tables import results_table

        return results_table(Scores(self._folder, self._registered_plan()))

    def curves(self) -> "pd.DataFrame":
        """Return a row for each run, step and validation metric, in pretraining and transfer."""
        from tilt_hf.study.analysis.scores import Scores
        from tilt_hf.study.analysis.tables import curves_table

        return curves_table(Scores(self._folder, self._registered_plan()))

    def verdicts(self) -> Mapping[str, str]:
        """Return each claim's verdict: supported, contradicted, inconclusive or not run."""
        from tilt_hf.study.analysis.scores import Scores
        from tilt_hf.study.analysis.verdicts import judge

        return {
            one.claim.name: one.outcome
            for one in judge(Scores(self._folder, self._registered_plan()))
        }

    def report(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        order: Sequence[str] | None = None,
        figure_width: float | None = None,
    ) -> Path:
        """Write the report of what has run so far, and return the path of its page.

        The arguments take the place of those under `report` in the study's file.
        """
        from tilt_hf.study.report.writing import write_report

        require(self._folder.is_started, f"No study has run in {self._folder.path}.")
        usual = self._plan.look
        look = PlotStyle(
            usual.labels | dict(labels or {}),
            list(order or usual.order),
            usual.figure_width if figure_width is None else figure_width,
        )
        look.check({*self._plan.names, *usual.labels, *usual.order})
        return write_report(self._folder, replace(self._registered_plan(), look=look).ordered())

    def _repr_html_(self) -> str | None:
        """In a notebook, a study that has run shows as its report."""
        if not self._folder.is_started:
            return None
        page = html.escape(self.report().read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" width="100%" height="720"></iframe>'

    def _registered_plan(self) -> Plan:
        """Return the plan, whose metrics another study in this process may have declared anew."""
        self._plan.register()
        return self._plan

    def _planned(self) -> dict[str, Job]:
        require(self._jobs, "An opened study can only be read. Give Study its file to run it.")
        return self._jobs or {}
