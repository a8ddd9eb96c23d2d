"""The parser class, exit statuses, and flags made from the settings' own declarations."""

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
NAME_HELP = "a language or a task of `tilt-hf list`, a mixture, a grammar or my_file.py:MyClass"
_SHAPING = (*LANGUAGE_SHAPING, "min_length", "max_length", "encoding", "perturb", "window")


class Parser(argparse.ArgumentParser):
    """Takes `--output_dir` and `--output-dir` alike, and refuses in a sentence."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.flags: list[str] = []

    def add_flag(self, name: str, group: Group = None, **options: Any) -> None:
        self.flags.append(f"--{name}")
        (group or self).add_argument(f"--{name}", **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self.flags:
            return super().parse_known_args(args, namespace)
        parsed, unknown = super().parse_known_args(list(map(self._respelled, args)), namespace)
        language = getattr(parsed, "source", None) or getattr(parsed, "name", None) or ""
        if unknown and "--language_options" in self.flags and takes_options(language):
            words = [
                part
                for word in unknown
                for part in (word.split("=", 1) if word.startswith("--") else [word])
            ]
            if len(words) % 2 == 0 and all(flag.startswith("--") for flag in words[::2]):
                own = [
                    f"{flag[2:].replace('-', '_')}={value}"
                    for flag, value in zip(words[::2], words[1::2], strict=True)
                ]
                parsed.language_options, unknown = [*(parsed.language_options or ()), *own], []
        if unknown:
            flag = unknown[0].partition("=")[0]
            close = difflib.get_close_matches(flag, self.flags, n=1)
            cure = suggest_setting(flag[2:].replace("-", "_"), self.flags, "--").removesuffix(".")
            cure = cure or (f"Did you mean {close[0]}?" if close else "")
            self.error(f"unknown argument {flag}" + (f". {cure}" if cure else ""))
        return parsed, unknown

    def _respelled(self, argument: str) -> str:
        name, equals, value = argument.partition("=")
        flag = name[:2] + name[2:].replace("-", "_")
        return flag + equals + value if flag in self.flags else argument

    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith("?") else "."
        raise TiltError(f"{message[0].upper()}{message[1:]}{stop} See `{self.prog} --help`.")


def exit_status(work: Callable[[], None]) -> int:
    """Do `work`. A mistake in the input ends in its message and status 2, with no traceback."""
    logging.basicConfig(format="Note: %(message)s")
    try:
        work()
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


def add_settings(parser: Parser, config: type[Options]) -> None:
    for title, names in config.groups().items():
        add_fields(parser, config, names, parser.add_argument_group(title))


def add_fields(
    parser: Parser, config: type[Options], names: Iterable[str], group: Group = None
) -> None:
    for name in names:
        parser.add_flag(name, group, **_options(config.model_fields[name]))


def add_encoding_flag(parser: Parser) -> None:
    add_fields(parser, PretrainConfig, ["encoding"])


def add_language_flags(parser: Parser) -> None:
    parser.add_flag("seed", type=int, metavar="N", help="seed of the data (default: 0)")
    parser.add_flag("vocab_size", type=int, metavar="N", help="words (default: 32000)")
    add_fields(parser, PretrainConfig, _SHAPING)


def language_settings(arguments: argparse.Namespace) -> Values:
    return {name: getattr(arguments, name) for name in ("seed", "vocab_size", *_SHAPING)}


def given_settings(arguments: argparse.Namespace) -> Values:
    return {
        name: value
        for name, value in vars(arguments).items()
        if name != "command" and value is not None
    }


def _options(field: FieldInfo) -> Values:
    (kind, is_tuple), text = value_type(field), str(field.description).replace("%", "%%")
    if kind is bool:
        return {"help": text, "type": boolean, "nargs": "?", "const": True, "metavar": "BOOL"}
    if is_tuple:
        return {"help": text, "type": kind, "nargs": "+", "metavar": "ITEM"}
    if not (field.is_required() or field.default is None):
        text += f" (default: {field.default})"
    metavar = "|".join(setting_rules(field).choices) or {int: "N", float: "X", str: "TEXT"}[kind]
    return {"help": text, "type": kind, "metavar": metavar}


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "yes", "no", "1", "0"):
        raise ValueError(text)
    return text.lower() in ("true", "yes", "1")
