"""This module is the entry point of the command `tilt-hf`."""

import sys
from collections.abc import Sequence

import tilt_hf
from tilt_hf.cli import browse, publish, study, train
from tilt_hf.cli.arguments import Parser, exit_status
from tilt_hf.errors import unknown_name

# For each command: the function that declares its arguments, and its description in the help.
_COMMANDS = {
    "quickstart": (
        study.declare_quickstart,
        "Test whether a made-up language helps with English, in a few minutes, with no download.",
    ),
    "list": (
        browse.declare_list,
        "List the built-in languages, datasets, tasks, controls, studies and presets.",
    ),
    "sample": (
        browse.declare_sample,
        "Print the first sentences of a made-up language, or examples of a NILM benchmark task.",
    ),
    "pretrain": (
        train.declare_pretrain,
        "Pretrain a model on a made-up language or a corpus.",
    ),
    "transfer": (
        train.declare_transfer,
        "Train a pretrained model on a target task, and score it. By default its body is frozen.",
    ),
    "evaluate": (
        train.declare_evaluate,
        "Score a finished run or any language model without training it, and print JSON.",
    ),
    "inspect": (
        train.declare_inspect,
        "Score and plot each attention head, and measure the loss when that head is removed.",
    ),
    "parse": (
        train.declare_parse,
        "Parse a file with a trained parser, and print CoNLL-U.",
    ),
    "warm-start": (
        study.declare_warm_start,
        "Find out whether a warm start pays for your decoder and your text, within a time budget.",
    ),
    "run": (
        study.declare_run,
        "Run or resume a study, which is a set of runs from a YAML file, and write its report.",
    ),
    "status": (
        study.declare_status,
        "Show how many of a study's runs are done, running, failed and left.",
    ),
    "report": (
        study.declare_report,
        "Write a study's report from the runs that have finished.",
    ),
    "describe": (
        browse.declare_describe,
        "Compute statistics of a language or a corpus, and plot them beside a treebank's.",
    ),
    "audit": (
        browse.declare_audit,
        "Check classification data for imbalance, overlap, wrong labels and shortcuts.",
    ),
    "export": (
        publish.declare_export,
        "Write a language or a NILM benchmark task to files, or the benchmark as "
        "lm-evaluation-harness tasks.",
    ),
    "push": (
        publish.declare_push,
        "Publish a finished run, or a generated dataset, on the Hub.",
    ),
    "convert-elmo": (
        publish.declare_convert_elmo,
        "Convert an ELMo model from AllenNLP's files to a transformers checkpoint.",
    ),
    "stand-in": (
        publish.declare_stand_in,
        "Set up a folder so that load_dataset finds tilt_hf/artlang and tilt_hf/nilm locally.",
    ),
}


def build_parser() -> tuple[Parser, dict[str, Parser]]:
    parser = Parser(
        prog="tilt-hf", description="Pretrain on a made-up language, and measure what transfers."
    )
    parser.add_argument("--version", action="version", version=f"tilt_hf {tilt_hf.__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=Parser)
    commands = {}
    for name, (declare, description) in _COMMANDS.items():
        commands[name] = subparsers.add_parser(name, help=description, description=description)
        commands[name].set_defaults(command=declare(commands[name]))
    return parser, commands


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status, which is 2 for an error in the input."""
    argument_list = list(sys.argv[1:] if argv is None else argv) or ["--help"]

    def work() -> None:
        if not argument_list[0].startswith("-") and argument_list[0] not in _COMMANDS:
            raise unknown_name("command", argument_list[0], _COMMANDS)
        arguments = build_parser()[0].parse_args(argument_list)
        arguments.command(arguments)

    return exit_status(work)
