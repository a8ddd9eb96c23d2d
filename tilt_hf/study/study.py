"""`Study`: from a question to its runs, its results and its report."""

import html
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from tilt_hf.errors import require, unknown_name
from tilt_hf.notes import collecting_notes
from tilt_hf.study import migrations
from tilt_hf.study.executors import local, slurm
from tilt_hf.study.executors.estimate import Estimate, estimate
from tilt_hf.study.expansion import expand
from tilt_hf.study.file.layers import Given, StudyKeywords
from tilt_hf.study.file.parse import read_study
from tilt_hf.study.folder import FAILED, StudyFolder, counted
from tilt_hf.study.naming import named_after_arms
from tilt_hf.study.plan import Job, Plan
from tilt_hf.study.plot_style import PlotStyle
from tilt_hf.study.progress import ProgressLog
from tilt_hf.study.reading import read_data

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
        """The study that last ran in a folder, to read. It needs no file, data or weights."""
        study = cls.__new__(cls)
        study._folder, study._jobs = StudyFolder(Path(output_dir)), None
        study._plan = read_plan(study._folder)
        return study

    def runs(self) -> dict[str, str]:
        """What each run is, by its folder under `runs/`."""
        return {run: job.label for run, job in self._planned().items()}

    def splits(self) -> list[str]:
        """What each source and target takes for each split. It reads the data."""
        with collecting_notes() as notes:
            read_data(self._planned().values())
        return [said for said in notes if said.startswith(("In ", "Left out", "The validation"))]

    def estimate(self, workers: int | None = None) -> Estimate:
        """The `seconds` and `bytes` that the remaining runs will take on this machine."""
        return estimate(self._folder.pending(self._planned()), self._planned(), workers)

    def run(
        self, executor: str = "local", *, workers: int | None = None, quiet: bool = False
    ) -> dict[str, int]:
        """Do what is left, failed runs included, and return `status()`.

        `workers` is for the local executor. By default there is one for each core, or on each GPU
        as many as its memory allows.
        With `seed_groups`, it goes on to the next group while a claim is inconclusive.
        """
        while True:
            status = self._run_planned(executor, workers, quiet)
            later = [count for count in self._plan.seed_groups if count > len(self._plan.seeds)]
            is_unfinished = self._folder.pending(self._planned())  # a diverged run is finished
            if not later or is_unfinished or "inconclusive" not in self.verdicts().values():
                return status
            self._plan, self._jobs = self._expand(later[0], self._plan)

    def _run_planned(self, executor: str, workers: int | None, quiet: bool) -> dict[str, int]:
        folder, jobs = self._folder, self._planned()
        if executor not in EXECUTORS:
            raise unknown_name("executor", executor, EXECUTORS)
        if executor == "slurm":
            require(workers is None, "workers is for the executor local. Slurm has max_queued.")
            slurm.check_slurm(folder, self._slurm)
        folder.save_plan(self._plan)
        pending = folder.pending(jobs)
        for run in pending:
            folder.sidecar(run, FAILED).unlink(missing_ok=True)
        log = ProgressLog(folder, self._plan, pending, quiet)
        try:
            if executor == "slurm" or local.gpu_count():
                with (
                    collecting_notes()
                ):  # here, where there is a network and no GPU is kept waiting
                    read_data(pending.values())
            if pending and executor == "slurm":
                slurm.run_on_slurm(folder, pending, self._slurm, log.ended)
            elif pending:
                local.run_locally(folder, pending, jobs, workers, log.ended)
        finally:
            folder.update_archive(jobs)
        return self.status()

    def status(self) -> dict[str, int]:
        """How many runs are done, running, failed and left."""
        return counted(self._folder.states(self._plan))

    def results(self) -> "pd.DataFrame":
        """One row for each transfer or score, with its metrics and its source's settings."""
        from tilt_hf.study.analysis.scores import Scores
        from tilt_hf.study.analysis.tables import results_table

        return results_table(Scores(self._folder, self._registered_plan()))

    def curves(self) -> "pd.DataFrame":
        """One row for each run, step and metric of validation, in pretraining and in transfer."""
        from tilt_hf.study.analysis.scores import Scores
        from tilt_hf.study.analysis.tables import curves_table

        return curves_table(Scores(self._folder, self._registered_plan()))

    def verdicts(self) -> Mapping[str, str]:
        """By claim: supported, contradicted, inconclusive or not run."""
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
