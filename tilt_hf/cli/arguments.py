"""This module parses arguments, builds flags from the declared settings, and sets exit statuses."""

import argparse
import difflib
import logging
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from tilt_hf.config.fields import Options, setting_rules, value_type
from tilt_hf.config.presets import Values
from tilt_hf.config.pretrain import LANGUAGE_SHAPING, PretrainConfig, takes_options
from tilt_hf.errors import TiltError, suggest_setting

Command = Callable[[argparse.Namespace], None]
Group = argparse._ActionsContainer | None
NAME_HELP = (
    "A language or NILM task from `tilt-hf list`, a mixture of languages, a grammar file, or "
    "your own class as FILE.py:CLASS."
)
_SHAPING = (*LANGUAGE_SHAPING, "min_length", "max_length", "encoding", "perturb", "window")


class Parser(argparse.ArgumentParser):
    """An argument parser that accepts both `--output_dir` and `--output-dir`.

    On a bad argument, it raises `TiltError` instead of exiting.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.flags: list[str] = []

    def add_flag(self, name: str, group: Group = None, **options: Any) -> None:
        self.flags.append(f"--{name}")
        (group or self).add_argument(f"--{name}", **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse the flags, and raise an error for an unknown one.

        There is one exception. If the chosen artificial language may declare options of its own, an
        unknown `--NAME VALUE` is passed on to it as such an option.
        """
        if not self.flags:
            return super().parse_known_args(args, namespace)
        parsed, unknown = super().parse_known_args(
            list(map(self._with_underscores, args)), namespace
        )
        language = getattr(parsed, "source", None) or getattr(parsed, "name", None) or ""
        if unknown and "--language_options" in self.flags and takes_options(language):
            words = [
                part
                for word in unknown
                for part in (word.split("=", 1) if word.startswith("--") else [word])
            ]
            if len(words) % 2 == 0 and all(flag.startswith("--") for flag in words[::2]):
                options = [
                    f"{flag[2:].replace('-', '_')}={value}"
                    for flag, value in zip(words[::2], words[1::2], strict=True)
                ]
                parsed.language_options = [*(parsed.language_options or ()), *options]
                unknown = []
        if unknown:
            flag = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(flag, self.flags, n=1)
            advice = suggest_setting(flag[2:].replace("-", "_"), self.flags, "--").removesuffix(".")
            advice = advice or (f"Did you mean {close[0]}?" if close else "")
            self.error(f"unknown argument {flag}" + (f". {advice}" if advice else ""))
        return parsed, unknown

    def _with_underscores(self, argument: str) -> str:
        name, equals, value = argument.partition("=")
        flag = name[:2] + name[2:].replace("-", "_")
        return flag + equals + value if flag in self.flags else argument

    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith("?") else "."
        raise TiltError(f"{message[0].upper()}{message[1:]}{stop} See `{self.prog} --help`.")


def exit_status(work: Callable[[], None]) -> int:
    """Call `work` and return the exit status.

    A `TiltError` is printed without a traceback, and gives status 2.
    """
    logging.basicConfig(format="Note: %(message)s")
    try:
        work()
        sys.stdout.flush()
    except TiltError as error:
        print(f"tilt-hf: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\ntilt-hf: interrupted. Run the same command again to resume.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0


def add_settings(parser: Parser, config: type[Options]) -> None:
    for title, names in config.groups().items():
        add_fields(parser, config, names, parser.add_argument_group(title))


def add_fields(
    parser: Parser, config: type[Options], names: Iterable[str], group: Group = None
) -> None:
    for name in names:
        parser.add_flag(name, group, **_argument_options(config.model_fields[name]))


def add_encoding_flag(parser: Parser) -> None:
    add_fields(parser, PretrainConfig, ["encoding"])


def add_language_flags(parser: Parser) -> None:
    parser.add_flag(
        "seed", type=int, metavar="N", help="The seed of the generated data. The default is 0."
    )
    parser.add_flag(
        "vocab_size",
        type=int,
        metavar="N",
        help="The number of words in the language. The default is 32000.",
    )
    add_fields(parser, PretrainConfig, _SHAPING)


def language_settings(arguments: argparse.Namespace) -> Values:
    return {name: getattr(arguments, name) for name in ("seed", "vocab_size", *_SHAPING)}


def given_settings(arguments: argparse.Namespace) -> Values:
    return {
        name: value
        for name, value in vars(arguments).items()
        if name != "command" and value is not None
    }


def _argument_options(field: FieldInfo) -> Values:
    """Return the keywords of argparse's `add_argument` for one pydantic field of a config."""
    kind, is_tuple = value_type(field)
    text = str(field.description).replace("%", "%%")
    if kind is bool:
        return {"help": text, "type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
    if is_tuple:
        return {"help": text, "type": kind, "nargs": "+", "metavar": "ITEM"}
    if not (field.is_required() or field.default is None):
        text += f" The default is {field.default}."
    metavar = "|".join(setting_rules(field).choices) or {int: "N", float: "X", str: "TEXT"}[kind]
    return {"help": text, "type": kind, "metavar": metavar}


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "yes", "1")
