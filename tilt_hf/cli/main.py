"""The command `tilt-hf`."""

import logging
import os
import sys
from collections.abc import Sequence

import tilt_hf
from tilt_hf.cli import browse, parse, publish, quickstart, train
from tilt_hf.cli.arguments import Parser
from tilt_hf.errors import TiltError, unknown_name

_COMMANDS = {
    "quickstart": quickstart.declare,
    "list": browse.declare_list,
    "sample": browse.declare_sample,
    "pretrain": train.declare_pretrain,
    "transfer": train.declare_transfer,
    "evaluate": train.declare_evaluate,
    "parse": parse.declare,
    "export": publish.declare_export,
    "push": publish.declare_push,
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
    """Run a command, and return its exit status: 2 for a mistake in the input."""
    argv = list(sys.argv[1:] if argv is None else argv) or ["--help"]
    logging.basicConfig(format="Note: %(message)s")
    try:
        if not argv[0].startswith("-") and argv[0] not in _COMMANDS:
            raise unknown_name("command", argv[0], _COMMANDS)
        arguments = build_parser()[0].parse_args(argv)
        arguments.command(arguments)
        sys.stdout.flush()
    except TiltError as error:
        print(f"tilt-hf: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\ntilt-hf: interrupted. The same command carries on.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
