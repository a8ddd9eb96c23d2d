"""Defines `Study`, the public class that plans a study, runs it and reports its results."""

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
    """Return the list of runs and hypotheses in a study's folder, in the current format."""
    return migrations.lift_plan(folder.plan(), folder)


class Study:
    """An experiment that combines pretraining data, architectures, target tasks and seeds.

    It runs the combinations, and tests the hypotheses (claims) that its study file states. Creating
    a `Study` validates the whole study file and plans its runs. Nothing is written to disk until
    you call `run`.

    Args:
        study: The path of a YAML study file, the name of a built-in study (see `tilt-hf list`), or
            the contents of a study file as a dict.
        output_dir: The folder for the runs and the report. Runs that have already finished there
            are not repeated.
        trust_code: Whether to run the Python code that the study names, such as your own language
            or layer.
        **options: Keys of the study file to override, such as `preset`, `seeds`, `only` or `data`.

    Raises:
        TiltError: If the study is not valid, its data or models cannot be found, or `output_dir`
            holds a damaged study or one from a newer release.

    Examples:
        >>> from tilt_hf import Study
        >>> grid = {"sources": ["dyck", "zipf"], "preset": "tiny", "seeds": 2}
        >>> study = Study(grid, "runs/example")
        >>> study.status()
        {'done': 0, 'running': 0, 'failed': 0, 'left': 8}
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
        self._design = design
        self._slurm = design.slurm
        count = design.seed_groups[0] if design.seed_groups else len(design.seeds)
        if earlier and earlier.seed_groups == design.seed_groups != []:
            count = len(earlier.seeds)
        self._plan, jobs = self._expand(count, earlier)
        self._jobs: dict[str, Job] | None = jobs

    def _expand(self, seeds: int, earlier: Plan | None) -> tuple[Plan, dict[str, Job]]:
        """Return the plan and the jobs for the first `seeds` seeds of the study."""
        design = replace(self._design, seeds=self._design.seeds[:seeds])
        known = self._folder.known_runs()
        return migrations.plan_runs(
            design, earlier, self._folder, lambda planner: named_after_arms(*expand(planner), known)
        )

    @classmethod
    def open(cls, output_dir: str | os.PathLike[str]) -> "Study":
        """Open an existing study folder for reading, without needing its data or its weights.

        Args:
            output_dir: The folder in which the study ran.

        Returns:
            A study that can give its status, results, curves, verdicts and report, but cannot be
            run.

        Raises:
            TiltError: If the folder holds no study, a damaged one, or one from a newer release.

        Examples:
            >>> from tilt_hf import Study
            >>> table = Study.open("runs/example").results()
        """
        study = cls.__new__(cls)
        study._folder = StudyFolder(Path(output_dir))
        study._jobs = None
        study._plan = read_plan(study._folder)
        return study

    def runs(self) -> dict[str, str]:
        """List every run of the study.

        Returns:
            A dict from each run's folder under `runs/` to a short description of the run.

        Raises:
            TiltError: If the study came from `Study.open`.

        Examples:
            >>> from tilt_hf import Study
            >>> study = Study({"sources": "dyck", "seeds": 1}, "runs/example")
            >>> list(study.runs().values())
            ['pretrain dyck, transformer, clm, seed 0', 'dyck to source, transformer, seed 0']
        """
        return {run: job.label for run, job in self._planned().items()}

    def splits(self) -> list[str]:
        """Read the study's datasets, and describe how each one is divided into splits.

        Returns:
            Sentences that say which data is used for training, validation and testing, what is
            left out, and what was guessed while reading.

        Raises:
            TiltError: If the study came from `Study.open`.

        Examples:
            >>> from tilt_hf import Study
            >>> study = Study({"sources": "dyck", "targets": "my_text.txt"}, "runs/mine")
            >>> notes = study.splits()
        """
        with collecting_notes() as notes:
            read_data(self._planned().values())
        return notes

    def estimate(self, workers: int | None = None) -> Estimate:
        """Estimate the time and the disk space that the remaining runs need on this machine.

        It trains each kind of run for a few steps in a temporary folder, and assumes that no run
        stops early.

        Args:
            workers: The number of local worker processes. By default there is one for each GPU, or
                without a GPU one for each core that the memory allows.

        Returns:
            An object with the attributes `seconds`, `bytes`, `workers` and `seconds_by_run`.

        Raises:
            TiltError: If the study came from `Study.open`, or one of the timed runs fails.

        Examples:
            >>> from tilt_hf import Study
            >>> study = Study({"sources": "dyck", "preset": "tiny"}, "runs/example")
            >>> minutes = study.estimate().seconds / 60
        """
        return estimate(self._folder.pending(self._planned()), self._planned(), workers)

    def run(
        self,
        executor: str = "local",
        *,
        workers: int | None = None,
        minutes: float | None = None,
        quiet: bool = False,
    ) -> dict[str, int]:
        """Carry out the runs that have not finished, and retry those that failed.

        A run that diverged is not retried. If the study has `seed_groups`, such as `[5, 10, 20]`,
        it moves on to the next number of seeds for as long as one of its hypotheses is
        inconclusive.

        Args:
            executor: `"local"` for worker processes on this machine, or `"slurm"` for Slurm jobs.
            workers: The number of local worker processes. By default it is as many as the cores,
                the main memory and the GPUs' memory allow.
            minutes: A time limit for the local executor. The runs save and stop early enough for a
                report to be written within it. Until the study is finished, its scores and verdicts
                then use only the seeds whose runs have all ended. Call `run` again to continue.
            quiet: Whether to suppress the progress line that is printed as each run ends.

        Returns:
            The number of runs that are done, running, failed and left, as `status` gives it. A run
            that fails is counted here, and does not raise an error.

        Raises:
            TiltError: If an argument does not apply to the executor, the folder cannot be written,
                or the study came from `Study.open`.

        Examples:
            >>> from tilt_hf import Study
            >>> study = Study("tilt", "runs/tilt")
            >>> counts = study.run(minutes=30)
            >>> page = study.report()
        """
        if executor not in EXECUTORS:
            raise unknown_name("executor", executor, EXECUTORS)
        if minutes is not None:
            checked_number("minutes", minutes, float, 0)
        if executor == "slurm":
            require(
                workers is None,
                "The argument workers applies only to the local executor. To limit the number of "
                "Slurm jobs, use the Slurm setting max_queued.",
            )
            require(
                minutes is None,
                "The argument minutes applies only to the local executor. To limit the length of "
                "each Slurm job, use the Slurm setting time.",
            )
            slurm.check_slurm(self._folder, self._slurm)
        deadline = local.Deadline.after(minutes)
        while True:
            status = self._run_planned(executor, workers, deadline, quiet)
            later_groups = [
                count for count in self._plan.seed_groups if count > len(self._plan.seeds)
            ]
            # A run that diverged counts as finished.
            is_unfinished = self._folder.pending(self._planned())
            if not later_groups or is_unfinished or "inconclusive" not in self.verdicts().values():
                return status
            self._plan, self._jobs = self._expand(later_groups[0], self._plan)

    def _run_planned(
        self, executor: str, workers: int | None, deadline: local.Deadline, quiet: bool
    ) -> dict[str, int]:
        folder = self._folder
        jobs = self._planned()
        folder.save_plan(self._plan)
        pending = folder.pending(jobs)
        for run in pending:
            folder.sidecar(run, FAILED).unlink(missing_ok=True)
        log = ProgressLog(folder, self._plan, pending, quiet)
        try:
            if pending and executor == "slurm":
                # Read the data here, where there is network access and no GPU is kept waiting.
                with collecting_notes():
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
        """Save in `study.json` how many seeds were complete at the time limit, unless all were."""
        whole = count_whole_seeds(self._plan, self._folder.states(self._plan))
        if whole < len(self._plan.seeds):
            self._plan = replace(self._plan, time_stops=sorted({*self._plan.time_stops, whole}))
            self._folder.save_plan(self._plan)
            log.stopped(whole)

    def status(self) -> dict[str, int]:
        """Count the study's runs by their state.

        Returns:
            A dict with the number of runs that are `done`, `running`, `failed` and `left`.

        Examples:
            >>> from tilt_hf import Study
            >>> failures = Study.open("runs/example").status()["failed"]
        """
        return count_states(self._folder.states(self._plan))

    def results(self) -> "pd.DataFrame":
        """Collect the scores of the study's runs in a table.

        Returns:
            A DataFrame with one row for each transfer or scoring run. The columns give its source,
            encoder, target, seed and state, its metrics, and its source's settings and compute.

        Examples:
            >>> from tilt_hf import Study
            >>> table = Study.open("runs/example").results()
            >>> means = table.groupby("source")["test_loss"].mean()
        """
        from tilt_hf.study.analysis.scores import Scores
        from tilt_hf.study.analysis.tables import results_table

        return results_table(Scores(self._folder, self._registered_plan()))

    def curves(self) -> "pd.DataFrame":
        """Collect the validation curves of the pretraining runs and the transfers in a table.

        Returns:
            A DataFrame with one row for each run, validation step and metric.

        Examples:
            >>> from tilt_hf import Study
            >>> curves = Study.open("runs/example").curves()
            >>> losses = curves[curves["metric"] == "validation_loss"]
        """
        from tilt_hf.study.analysis.scores import Scores
        from tilt_hf.study.analysis.tables import curves_table

        return curves_table(Scores(self._folder, self._registered_plan()))

    def verdicts(self) -> Mapping[str, str]:
        """Test each hypothesis (claim) in the study file against the results so far.

        Returns:
            A mapping from each claim's name to `"supported"`, `"contradicted"`, `"inconclusive"` or
            `"not run"`.

        Examples:
            >>> from tilt_hf import Study
            >>> verdict = Study.open("runs/quickstart").verdicts()["structure"]
        """
        from tilt_hf.study.analysis.scores import Scores
        from tilt_hf.study.analysis.verdicts import judge

        return {
            verdict.claim.name: verdict.outcome
            for verdict in judge(Scores(self._folder, self._registered_plan()))
        }

    def report(
        self,
        *,
        labels: Mapping[str, str] | None = None,
        order: Sequence[str] | None = None,
        figure_width: float | None = None,
    ) -> Path:
        """Write a report on the runs that have finished, in the folder `report/` of the study.

        The arguments override the values under the key `report` in the study file.

        Args:
            labels: The text to show in place of the names of pretraining sources, baselines
                (controls), encoders or target tasks.
            order: The names to put first in tables and figures.
            figure_width: The width of every figure, in inches.

        Returns:
            The path of the report's HTML page.

        Raises:
            TiltError: If the study has never been run, `labels` or `order` has a name that the
                study lacks, or `figure_width` is out of range.

        Examples:
            >>> from tilt_hf import Study
            >>> page = Study.open("runs/example").report(labels={"dyck": "Dyck"})
        """
        from tilt_hf.study.report.writing import write_report

        require(
            self._folder.is_started,
            f"No study has run in {self._folder.path}, so there is nothing to report. Call run() "
            "first.",
        )
        stored_style = self._plan.look
        style = PlotStyle(
            stored_style.labels | dict(labels or {}),
            list(order or stored_style.order),
            stored_style.figure_width if figure_width is None else figure_width,
        )
        style.check({*self._plan.names, *stored_style.labels, *stored_style.order})
        return write_report(self._folder, replace(self._registered_plan(), look=style).ordered())

    def _repr_html_(self) -> str | None:
        """Return the report as HTML, which is how a notebook displays a study that has run."""
        if not self._folder.is_started:
            return None
        page = html.escape(self.report().read_text(encoding="utf-8"))
        return f'<iframe sandbox srcdoc="{page}" width="100%" height="720"></iframe>'

    def _registered_plan(self) -> Plan:
        """Return the study's `Plan`, after registering its user-defined metrics again.

        Another study in this process may have registered different metrics under the same names.
        """
        self._plan.register()
        return self._plan

    def _planned(self) -> dict[str, Job]:
        require(
            self._jobs,
            "A study from Study.open can only be read. To run it, create it from its file with "
            "Study(file, output_dir).",
        )
        return self._jobs or {}
