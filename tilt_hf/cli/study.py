"""The commands for studies: run, status, report and quickstart."""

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

_LISTED = 20  # runs of each state


def declare_run(parser: Parser) -> Command:
    """Run a study, or what is left of it, and write its report."""
    parser.add_argument(
        "study", metavar="STUDY|FILE", help="a study of `tilt-hf list`, or a YAML file"
    )
    parser.add_flag("output_dir", required=True, metavar="DIR")
    parser.add_flag(
        "dry_run", action="store_true", help="list the runs, and estimate time and disk"
    )
    parser.add_flag("executor", default="local", metavar="local|slurm", help="(default: local)")
    parser.add_flag(
        "workers", type=int, metavar="N", help="(default: one a core, or all that fit the GPUs)"
    )
    parser.add_flag(
        "minutes", type=float, metavar="M", help="stop in time, and report the whole seeds"
    )
    parser.add_flag("trust_code", action="store_true", help="load the classes that the study names")
    add_encoding_flag(parser)
    several: Json = {"nargs": "+", "action": "extend"}
    group = parser.add_argument_group("Encoders to add to the study's own")
    parser.add_flag(
        "encoder", group, metavar="FILE.py:CLASS", help="your layer, or mamba", **several
    )
    parser.add_flag(
        "architecture", group, metavar="FILE.py:CLASS", help="your model, or a Hub id", **several
    )
    add_fields(parser, TransferConfig, ENCODER_OPTIONS, group)
    group = parser.add_argument_group("In place of the study's own")
    parser.add_flag("preset", group, help=", ".join(PRESETS))
    parser.add_flag("seeds", group, type=int, metavar="N", help="how many")
    parser.add_flag(
        "max_steps", group, type=int, metavar="N", help="steps of every run, to try it out"
    )
    parser.add_flag(
        "only", group, metavar="NAME", help="these sources, encoders or targets", **several
    )
    parser.add_flag("data", group, metavar="NAME=PATH", help="replace data or a model", **several)
    parser.add_flag("slurm", group, metavar="KEY=VALUE", help="such as partition=gpu", **several)
    return _run


def _run(arguments: Namespace) -> None:
    began, minutes = time.monotonic(), arguments.minutes
    if minutes is not None:
        checked_number("--minutes", minutes, float, 0)
    names = ("preset", "seeds", "max_steps", "only", "encoding", "encoder", "architecture")
    options = {name: getattr(arguments, name) for name in (*names, *ENCODER_OPTIONS)}
    options |= {name: _pairs(name, getattr(arguments, name)) for name in ("data", "slurm")}
    study = tilt_hf.Study(
        arguments.study, arguments.output_dir, trust_code=arguments.trust_code, **options
    )
    if arguments.dry_run:
        _dry_run(study, arguments.workers)
        return
    if minutes is not None:  # planning has used some of them
        minutes = max(0, minutes - (time.monotonic() - began) / 60)
    counts = study.run(arguments.executor, workers=arguments.workers, minutes=minutes)
    print(_counts(counts))
    _print_report(study, study.report())
    if counts["failed"]:
        raise SystemExit(1)


def _pairs(flag: str, words: list[str] | None) -> dict[str, str] | None:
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
    left, wait = len(estimate.seconds_by_run), format_duration(estimate.seconds)
    print(
        f"{left:,} runs are left. They take about {estimate.bytes / 1e6:,.0f} MB, and {wait} with "
        f"{estimate.workers} local workers if none stops early."
    )


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in counts.items())


def declare_status(parser: Parser) -> Command:
    """Show how many of a study's runs are done, running, failed and left."""
    parser.add_argument("folder", metavar="DIR")
    return _status


def _status(arguments: Namespace) -> None:
    from tilt_hf.study.folder import RUNNING, RUNS, StudyFolder, count_states

    folder = StudyFolder(arguments.folder)
    plan = folder.plan()
    states = folder.states(plan)
    print(_counts(count_states(states)))
    running = [f"running: {RUNS}/{run}" for run, state in states.items() if state == RUNNING]
    failed = [
        f"failed: {RUNS}/{run}\n    {why}"
        for run, why in folder.failure_reasons(plan, states).items()
    ]
    for lines in (running, failed):
        for line in lines[:_LISTED]:
            print(line)
        if len(lines) > _LISTED:
            print(f"and {len(lines) - _LISTED:,} more")


def declare_report(parser: Parser) -> Command:
    """Write a study's report from the runs that have finished."""
    parser.add_argument("folder", metavar="DIR")
    several: Json = {"nargs": "+", "action": "extend"}
    parser.add_flag("labels", metavar="NAME=LABEL", help="for tables and figures", **several)
    parser.add_flag("order", metavar="NAME", help="the arms and targets to put first", **several)
    parser.add_flag("figure_width", type=float, metavar="INCHES", help="of every figure")
    return _report


def _report(given: Namespace) -> None:
    study, labels = tilt_hf.Study.open(given.folder), _pairs("labels", given.labels)
    page = study.report(labels=labels, order=given.order, figure_width=given.figure_width)
    _print_report(study, page)


def _print_report(study: "Study", page: Path) -> None:
    """Print the report's main table, each claim's verdict, and where the report is."""
    if (table := page.with_name("main.txt")).is_file():
        print(f"\n{table.read_text('utf-8')}")
    for claim, verdict in study.verdicts().items():
        print(f"{claim}: {verdict}")
    print(f"The report is {page}")


def declare_quickstart(parser: Parser) -> Command:
    """Test whether a made-up language helps with English, in a few minutes, with no download."""
    parser.add_flag("output_dir", default="runs/quickstart", help="(default: runs/quickstart)")
    parser.add_flag("seed", type=int, default=0, metavar="N", help="the first seed (default: 0)")
    parser.add_flag("seeds", type=int, default=3, metavar="N", help="how many (default: 3)")
    parser.add_flag("max_steps", type=int, metavar="N", help="steps of every run, to try it out")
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
    print("", *outcome.findings, f"The report is {outcome.page}", sep="\n")


def declare_warm_start(parser: Parser) -> Command:
    """Find out whether a warm start pays for your decoder and your text, within a time budget."""
    parser.add_flag(
        "architecture", required=True, metavar="ID|PATH", help="its weights are not used"
    )
    parser.add_flag("data", required=True, metavar="PATH", help="a file, a folder or a Hub dataset")
    parser.add_flag("output_dir", metavar="DIR", help="of the trial; the same command resumes")
    parser.add_flag("tokenizer", metavar="ID|PATH|bpe", help="(default: the architecture's)")
    parser.add_flag("minutes", type=float, metavar="M", help="about how long to take (default: 30)")
    parser.add_flag("seeds", type=int, metavar="N", help="of each arm (default: 3)")
    parser.add_flag("workers", type=int, metavar="N", help="(default: one for each GPU, or core)")
    parser.add_flag("text_column", metavar="NAME", help="(default: text)")
    add_fields(parser, TransferConfig, ["sample_by", *DataOptions.model_fields])
    parser.add_flag("dry_run", action="store_true", help="only say what it would run")
    add_encoding_flag(parser)
    return _warm_start


def _warm_start(arguments: Namespace) -> None:
    given = {name: value for name, value in given_settings(arguments).items() if value is not False}
    require("output_dir" in given, "Give --output_dir, the folder of the trial.")
    from tilt_hf.warmstart.trial import try_warm_start

    print(try_warm_start(**given))
