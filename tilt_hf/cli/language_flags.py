"""The flags that name and shape a language, which several commands share."""

from argparse import Namespace
from typing import Any

from tilt_hf.cli.arguments import Parser, add_fields
from tilt_hf.settings.pretraining import LANGUAGE_SHAPING, PretrainSettings

NAME_HELP = "a language or a task of `tilt-hf list`, a mixture, a .pcfg file or my_file.py:MyClass"
_SHAPING = (*LANGUAGE_SHAPING, "min_length", "max_length")


def add_language_flags(parser: Parser) -> None:
    parser.add_flag("seed", type=int, metavar="N", help="seed of the data (default: 0)")
    parser.add_flag("vocab_size", type=int, metavar="N", help="words (default: 32000)")
    add_fields(parser, PretrainSettings, _SHAPING)


def language_settings(arguments: Namespace) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in ("seed", "vocab_size", *_SHAPING)}
