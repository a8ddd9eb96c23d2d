"""This module has the commands for studies, which are experiments made of many training runs.

The commands are `run`, `status`, `report`, `quickstart` and `warm-start`.
"""

import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

import tilt_hf
from tilt_hf.cli.arguments import Command, Parser, add_encoding_flag, add_fields, given_settings
from tilt_hf.config.data_options import DataOptions
from tilt_hf.config.presets import PRESETS
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.errors import checked_number, require
from tilt_hf.models.encoders import ENCODER_OPTIONS
from tilt_hf.storage import Json

if TYPE_CHECKING:
    from tilt_hf.study.study import Study

_MAX_LISTED = 20  # `status` lists at most this many running runs, and as many failed ones.


def declare_run(parser: Parser) -> Command:
    parser.add_argument(
        "study",
        metavar="STUDY|FILE",
        help="The name of a built-in study from `tilt-hf list`, or a study's YAML file.",
    )
    parser.add_flag(
        "output_dir",
        required=True,
        metavar="DIR",
        help="The folder for the study's runs and report.",
    )
    parser.add_flag(
        "dry_run",
        action="store_true",
        help="List the runs and estimate their time and disk space, without running the study.",
    )
    parser.add_flag(
        "executor",
        default="local",
        metavar="local|slurm",
        help="Whether to run on this machine (local, the default) or as Slurm jobs.",
    )
    parser.add_flag(
        "workers",
        type=int,
        metavar="N",
        help="The number of runs to train at once. The default is one for each CPU core, or as "
        "many as fit on the GPUs.",
    )
    parser.add_flag(
        "minutes",
        type=float,
        metavar="M",
        help="Stop within this many minutes, and report the seeds for which every run has "
        "finished.",
    )
    parser.add_flag(
        "trust_code",
        action="store_true",
        help="Allow running the user-defined Python code that the study refers to.",
    )
    add_encoding_flag(parser)
    repeatable: Json = {"nargs": "+", "action": "extend"}
    group = parser.add_argument_group("Models to add to the study")
    parser.add_flag(
        "encoder",
        group,
        metavar="FILE.py:CLASS",
        help="Also compare this encoder: your own layer as FILE.py:CLASS, or a built-in one such "
        "as mamba.",
        **repeatable,
    )
    parser.add_flag(
        "architecture",
        group,
        metavar="FILE.py:CLASS",
        help="Also compare this architecture: your own model as FILE.py:CLASS, or a Hub id.",
        **repeatable,
    )
    add_fields(parser, TransferConfig, ENCODER_OPTIONS, group)
    group = parser.add_argument_group("Overriding the study file")
    parser.add_flag("preset", group, help=f"The preset to use: {', '.join(PRESETS)}.")
    parser.add_flag("seeds", group, type=int, metavar="N", help="The number of seeds to run.")
    parser.add_flag(
        "max_steps",
        group,
        type=int,
        metavar="N",
        help="Train every run for only this many steps, as a quick test.",
    )
    parser.add_flag(
        "only",
        group,
        metavar="NAME",
        help="Run only these sources, encoders or targets of the study.",
        **repeatable,
    )
    parser.add_flag(
        "data",
        group,
        metavar="NAME=PATH",
        help="Read the dataset or model that the study calls NAME from PATH instead.",
        **repeatable,
    )
    parser.add_flag(
        "slurm",
        group,
        metavar="KEY=VALUE",
        help="Options for the Slurm jobs, such as partition=gpu.",
        **repeatable,
    )
    return _run


def _run(arguments: Namespace) -> None:
    start_time = time.monotonic()
    minutes = arguments.minutes
    if minutes is not None:
        checked_number("--minutes", minutes, float, 0)
    names = ("preset", "seeds", "max_steps", "only", "encoding", "encoder", "architecture")
    options = {name: getattr(arguments, name) for name in (*names, *ENCODER_OPTIONS)}
    options |= {name: _parse_pairs(name, getattr(arguments, name)) for name in ("data", "slurm")}
    study = tilt_hf.Study(
        arguments.study, arguments.output_dir, trust_code=arguments.trust_code, **options
    )
    if arguments.dry_run:
        _dry_run(study, arguments.workers)
        return
    if minutes is not None:  # Planning the study has used some of the time.
        minutes = max(0, minutes - (time.monotonic() - start_time) / 60)
    counts = study.run(arguments.executor, workers=arguments.workers, minutes=minutes)
    print(_format_counts(counts))
    _print_report(study, study.report())
    if counts["failed"]:
        raise SystemExit(1)


def _parse_pairs(flag: str, words: list[str] | None) -> dict[str, str] | None:
    for word in words or ():
        require("=" in word, f"--{flag} takes NAME=VALUE, not {word!r}.")
    return dict(word.split("=", 1) for word in words) if words else None


def _dry_run(study: "Study", workers: int | None) -> None:
    from tilt_hf.study.progress import format_duration

    runs = study.runs()
    for splits in study.splits():
        print(splits)
    print(f"The study has {len(runs):,} runs. Timing a few steps of each kind.", flush=True)
    estimate = study.estimate(workers)
    for run, label in runs.items():
        seconds = estimate.seconds_by_run.get(run)
        print(f"{'ended' if seconds is None else format_duration(seconds):>8}  {label}")
    left = len(estimate.seconds_by_run)
    wait = format_duration(estimate.seconds)
    print(
        f"{left:,} runs are left. They take about {estimate.bytes / 1e6:,.0f} MB of disk space, "
        f"and about {wait} with {estimate.workers} local workers if no run stops early."
    )


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def declare_status(parser: Parser) -> Command:
    parser.add_argument("folder", metavar="DIR", help="The output_dir of the study.")
    return _status


def _status(arguments: Namespace) -> None:
    from tilt_hf.study.folder import RUNNING, RUNS, StudyFolder, count_states

    folder = StudyFolder(arguments.folder)
    plan = folder.plan()
    states = folder.states(plan)
    print(_format_counts(count_states(states)))
    running = [f"running: {RUNS}/{run}" for run, state in states.items() if state == RUNNING]
    failed = [
        f"failed: {RUNS}/{run}\n    {reason}"
        for run, reason in folder.failure_reasons(plan, states).items()
    ]
    for lines in (running, failed):
        for line in lines[:_MAX_LISTED]:
            print(line)
        if len(lines) > _MAX_LISTED:
            print(f"and {len(lines) - _MAX_LISTED:,} more")


def declare_report(parser: Parser) -> Command:
    parser.add_argument("folder", metavar="DIR", help="The output_dir of the study.")
    repeatable: Json = {"nargs": "+", "action": "extend"}
    parser.add_flag(
        "labels",
        metavar="NAME=LABEL",
        help="Show NAME as LABEL in the report's tables and figures.",
        **repeatable,
    )
    parser.add_flag(
        "order",
        metavar="NAME",
        help="The arms and targets to show first, in this order.",
        **repeatable,
    )
    parser.add_flag(
        "figure_width", type=float, metavar="INCHES", help="The width of every figure, in inches."
    )
    return _report


def _report(arguments: Namespace) -> None:
    study = tilt_hf.Study.open(arguments.folder)
    labels = _parse_pairs("labels", arguments.labels)
    page = study.report(labels=labels, order=arguments.order, figure_width=arguments.figure_width)
    _print_report(study, page)


def _print_report(study: "Study", page: Path) -> None:
    """Print a study's main table, whether each hypothesis (claim) held, and the report's path."""
    if (table := page.with_name("main.txt")).is_file():
        print(f"\n{table.read_text('utf-8')}")
    for claim, verdict in study.verdicts().items():
        print(f"{claim}: {verdict}")
    print(f"The report is {page}")


def declare_quickstart(parser: Parser) -> Command:
    parser.add_flag(
        "output_dir",
        default="runs/quickstart",
        help="The folder for the runs and the report. The default is runs/quickstart.",
    )
    parser.add_flag(
        "seed", type=int, default=0, metavar="N", help="The first seed. The default is 0."
    )
    parser.add_flag(
        "seeds",
        type=int,
        default=3,
        metavar="N",
        help="The number of seeds to run. The default is 3.",
    )
    parser.add_flag(
        "max_steps",
        type=int,
        metavar="N",
        help="Train every run for only this many steps, as a quick test.",
    )
    return _quickstart


def _quickstart(arguments: Namespace) -> None:
    checked_number("--seeds", arguments.seeds, int, 1, 1000)
    print("Reading English from Python's own documentation.", file=sys.stderr, flush=True)
    from tilt_hf.study.quickstart import run_quickstart

    seeds = range(arguments.seed, arguments.seed + arguments.seeds)
    outcome = run_quickstart(Path(arguments.output_dir).expanduser(), seeds, arguments.max_steps)
    heading = "perplexity on English (lower is better), with its 95% confidence interval"
    print(f"\n{'frozen layers':30}{heading}")
    for layers, score in outcome.scores.items():
        print(f"{layers:30}{score}")
    print("", *outcome.warnings, *outcome.findings, f"The report is {outcome.page}", sep="\n")


def declare_warm_start(parser: Parser) -> Command:
    parser.add_flag(
        "architecture",
        required=True,
        metavar="ID|PATH",
        help="The Hub id or folder of your decoder. Only its architecture is used, and not its "
        "weights.",
    )
    parser.add_flag(
        "data", required=True, metavar="PATH", help="Your text: a file, a folder or a Hub dataset."
    )
    parser.add_flag(
        "output_dir",
        metavar="DIR",
        help="The folder for the trial's runs and report. To resume the trial, run the same "
        "command again.",
    )
    parser.add_flag(
        "tokenizer",
        metavar="ID|PATH|bpe",
        help="The Hub id or folder of a tokenizer, or bpe to train a new one. The default is the "
        "architecture's tokenizer.",
    )
    parser.add_flag(
        "minutes",
        type=float,
        metavar="M",
        help="The approximate time budget, in minutes. The default is 30.",
    )
    parser.add_flag(
        "seeds",
        type=int,
        metavar="N",
        help="The number of seeds for each condition that is compared. The default is 3.",
    )
    parser.add_flag(
        "workers",
        type=int,
        metavar="N",
        help="The number of runs to train at once. The default is one for each GPU, or else one "
        "for each CPU core.",
    )
    parser.add_flag(
        "text_column", metavar="NAME", help="The column that holds the text. The default is text."
    )
    add_fields(parser, TransferConfig, ["sample_by", *DataOptions.model_fields])
    parser.add_flag(
        "dry_run", action="store_true", help="Show what the trial would run, without running it."
    )
    add_encoding_flag(parser)
    return _warm_start


def _warm_start(arguments: Namespace) -> None:
    given = {name: value for name, value in given_settings(arguments).items() if value is not False}
    require("output_dir" in given, "Give --output_dir, the folder for the trial's runs and report.")
    from tilt_hf.warmstart.trial import try_warm_start

    print(try_warm_start(**given))
