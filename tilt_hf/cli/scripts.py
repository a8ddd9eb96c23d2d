"""`parse_args`: the flags of `tilt-hf pretrain` and `tilt-hf transfer`, for a user's own script."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

from tilt_hf.cli.arguments import Parser, add_settings, given_settings
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.transfer import TransferConfig

Config = TypeVar("Config", PretrainConfig, TransferConfig)


def parse_args(kind: type[Config], args: Sequence[str] | None = None) -> tuple[Config, bool]:
    """The config that the command line describes, and whether it has `--dry_run`.

    Args:
        kind: `PretrainConfig` or `TransferConfig`.
        args: The flags, instead of `sys.argv`.
    """
    parser = Parser()
    declare_run(parser, kind)
    return config_from_arguments(kind, parser.parse_args(sys.argv[1:] if args is None else args))


def declare_run(parser: Parser, kind: type[Config]) -> None:
    parser.epilog = "A value with no default here comes from the preset. The same command resumes."
    if kind is PretrainConfig:
        parser.epilog += " Without --output_dir, the run gets a named folder under runs/."
    add_settings(parser, kind)
    add_dry_run(parser)


def add_dry_run(parser: Parser) -> None:
    parser.add_flag(
        "dry_run", action="store_true", help="show the settings, the splits and a few examples"
    )


def config_from_arguments(kind: type[Config], arguments: Namespace) -> tuple[Config, bool]:
    """It refuses a mistake before torch loads."""
    given = given_settings(arguments)
    dry_run = given.pop("dry_run")
    if kind is PretrainConfig and "output_dir" not in given:
        run = PretrainConfig.preview(**given)
        body = Path(run.architecture).name if run.architecture else f"{run.encoder}-{run.objective}"
        body = body.rpartition(":")[2]  # a user's class without its file
        given["output_dir"] = f"runs/{Path(run.source).name}-{body}-{run.preset}-seed{run.seed}"
    given.setdefault("output_dir", "unused" if dry_run else None)
    return kind(**given), dry_run
