"""This module gives a user's own script the flags of `tilt-hf pretrain` or `transfer`."""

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
    """Parse the flags of `tilt-hf pretrain` or `tilt-hf transfer` into a config.

    Args:
        kind: `PretrainConfig` or `TransferConfig`.
        args: The arguments to parse. The default is the command line of this process.

    Returns:
        The config, and whether `--dry_run` was given.

    Raises:
        TiltError: If a flag is unknown or has an invalid value, or a required flag is missing.

    Examples:
        >>> from tilt_hf import PretrainConfig, parse_args
        >>> config, dry_run = parse_args(PretrainConfig, ["--source", "zipf", "--max_steps", "10"])
        >>> config.max_steps, dry_run
        (10, False)
    """
    parser = Parser()
    declare_run(parser, kind)
    return config_from_arguments(kind, parser.parse_args(sys.argv[1:] if args is None else args))


def declare_run(parser: Parser, kind: type[Config]) -> None:
    parser.epilog = (
        "A setting with no default shown here is off, or comes from the preset. To resume an "
        "interrupted run, run the same command again."
    )
    if kind is PretrainConfig:
        parser.epilog += (
            " Without --output_dir, the run gets a folder under runs/ that is named after its "
            "settings."
        )
    add_settings(parser, kind)
    add_dry_run(parser)


def add_dry_run(parser: Parser) -> None:
    parser.add_flag(
        "dry_run",
        action="store_true",
        help="Show the settings, the data splits and a few examples, and then stop.",
    )


def config_from_arguments(kind: type[Config], arguments: Namespace) -> tuple[Config, bool]:
    """Return the config for parsed arguments, and whether `--dry_run` was given.

    This does not import torch, so a mistake in the flags is reported quickly.
    """
    given = given_settings(arguments)
    dry_run = given.pop("dry_run")
    if kind is PretrainConfig and "output_dir" not in given:
        run = PretrainConfig.preview(**given)
        body = Path(run.architecture).name if run.architecture else f"{run.encoder}-{run.objective}"
        body = body.rpartition(":")[2]  # For a user's class, this drops the file.
        given["output_dir"] = f"runs/{Path(run.source).name}-{body}-{run.preset}-seed{run.seed}"
    given.setdefault("output_dir", "unused" if dry_run else None)
    return kind(**given), dry_run
