"""This module is the entry point of the command `tilt-hf`."""

import sys
from collections.abc import Sequence

import tilt_hf
from tilt_hf.cli import browse, publish, study, train
from tilt_hf.cli.arguments import Parser, exit_status
from tilt_hf.errors import unknown_name

_COMMANDS = {
    "quickstart": study.declare_quickstart,
    "list": browse.declare_list,
    "sample": browse.declare_sample,
    "pretrain": train.declare_pretrain,
    "transfer": train.declare_transfer,
    "evaluate": train.declare_evaluate,
    "inspect": train.declare_inspect,
    "parse": train.declare_parse,
    "warm-start": study.declare_warm_start,
    "run": study.declare_run,
    "status": study.declare_status,
    "report": study.declare_report,
    "describe": browse.declare_describe,
    "audit": browse.declare_audit,
    "export": publish.declare_export,
    "push": publish.declare_push,
    "convert-elmo": publish.declare_convert_elmo,
    "stand-in": publish.declare_stand_in,
}


def build_parser() -> tuple[Parser, dict[str, Parser]]:
    parser = Parser(
        prog="tilt-hf", description="Pretrain on a made-up language, and measure what transfers."
    )
    parser.add_argument("--version", action="version", version=f"tilt_hf {tilt_hf.__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True, parser_class=Parser)
    commands = {}
    for name, declare in _COMMANDS.items():
        commands[name] = subparsers.add_parser(
            name, help=declare.__doc__, description=declare.__doc__
        )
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
