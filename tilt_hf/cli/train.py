"""This module has the commands for one model: pretrain, transfer, evaluate, inspect and parse."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path

import tilt_hf
from tilt_hf.cli.arguments import (
    Command,
    Parser,
    add_encoding_flag,
    add_fields,
    given_settings,
)
from tilt_hf.cli.scripts import add_dry_run, config_from_arguments, declare_run
from tilt_hf.config.fields import FUNCTIONS
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.transfer import SCORE_SETTINGS, TransferConfig
from tilt_hf.errors import require


def declare_pretrain(parser: Parser) -> Command:
    declare_run(parser, PretrainConfig)
    return _pretrain


def _pretrain(arguments: Namespace) -> None:
    config, dry_run = config_from_arguments(PretrainConfig, arguments)
    _print_once(tilt_hf.pretrain(config, dry_run=dry_run))


def declare_transfer(parser: Parser) -> Command:
    declare_run(parser, TransferConfig)
    return _transfer


def _transfer(arguments: Namespace) -> None:
    config, dry_run = config_from_arguments(TransferConfig, arguments)
    _print_once(tilt_hf.transfer(config, dry_run=dry_run))


def _print_once(result: object) -> None:
    """Print from the first process only, when several processes train together."""
    if os.environ.get("RANK", "0") == "0":
        print(result)


def declare_evaluate(parser: Parser) -> Command:
    parser.add_argument(
        "run",
        metavar="MODEL",
        help="A run folder, the folder of a transformers model, or a Hub id.",
    )
    parser.add_flag(
        "task",
        metavar="lm|pairs|answers|retrieval|prompt",
        help="The task to score the model on. The default is the run's own task.",
    )
    parser.add_flag(
        "tokenizer",
        metavar="DIR|HUB_ID",
        help="The tokenizer to use, if the model was saved without one.",
    )
    parser.add_flag(
        "pack_length", type=int, metavar="N", help="The context length in tokens, for the task lm."
    )
    parser.add_flag(
        "seed",
        type=int,
        metavar="N",
        help="The seed that chooses the solved examples in a prompt. The default is 0.",
    )
    parser.add_flag(
        "data",
        help="The data to score on: a name from `tilt-hf list`, a folder, a Hub dataset, or a "
        "file, which is scored whole.",
    )
    add_fields(parser, TransferConfig, [n for n in SCORE_SETTINGS if f"--{n}" not in parser.flags])
    add_fields(parser, TransferConfig, [*FUNCTIONS, "include"])
    add_dry_run(parser)
    parser.add_flag(
        "revision", help="The branch, tag or commit to load, when the model is on the Hub."
    )
    parser.add_flag(
        "text_column",
        help="The column of --data that holds the text. The default is the column that the run "
        "used.",
    )
    parser.add_flag(
        "label_column",
        help="The column of --data that holds the label. The default is the column that the run "
        "used.",
    )
    parser.add_flag(
        "trust_code",
        action="store_true",
        help="Allow running the user-defined Python code that the run refers to, such as a custom "
        "layer.",
    )
    add_encoding_flag(parser)
    return _evaluate


def _evaluate(arguments: Namespace) -> None:
    scores = tilt_hf.evaluate_run(**given_settings(arguments))
    print(scores if arguments.dry_run else json.dumps(scores, indent=2, ensure_ascii=False))


def declare_inspect(parser: Parser) -> Command:
    parser.add_argument(
        "model",
        metavar="MODEL",
        help="A run folder, the folder of a transformers model, or a Hub id.",
    )
    parser.add_flag(
        "output_dir",
        required=True,
        metavar="DIR",
        help="The folder to save the table and the figures in.",
    )
    parser.add_flag(
        "data", help="The text to measure the loss on. The default is the model's own data."
    )
    parser.add_flag(
        "revision", help="The branch, tag or commit to load, when the model is on the Hub."
    )
    parser.add_flag(
        "trust_code",
        action="store_true",
        help="Allow running the user-defined Python code that the run refers to, such as a custom "
        "layer.",
    )
    add_encoding_flag(parser)
    return _inspect


def _inspect(arguments: Namespace) -> None:
    from tilt_hf.inspection.heads import inspect_heads

    print(inspect_heads(**given_settings(arguments)))


def declare_parse(parser: Parser) -> Command:
    parser.add_argument(
        "run",
        metavar="DIR",
        help="The folder or Hub id of a run that was trained with --task parse.",
    )
    parser.add_argument(
        "file",
        metavar="FILE",
        help="The file to parse. It is CoNLL-U, or has one sentence on each line with spaces "
        "between the words.",
    )
    parser.add_flag(
        "revision", help="The branch, tag or commit to load, when the model is on the Hub."
    )
    parser.add_flag(
        "trust_code",
        action="store_true",
        help="Allow running the user-defined Python code that the run refers to, such as a custom "
        "layer.",
    )
    add_encoding_flag(parser)
    return _parse


def _parse(arguments: Namespace) -> None:
    from tilt_hf.data.files.treebank import read_for_parsing

    # The whole file is read first, so that an error in it never leaves partial output.
    trees = list(read_for_parsing(Path(arguments.file).expanduser(), arguments.encoding))

    from tilt_hf.hub.pull import locate_checkpoint
    from tilt_hf.models import TiltForDependencyParsing
    from tilt_hf.tasks.parsing import parse_sentences
    from tilt_hf.training.bodies.loading import load_for_inference

    folder = locate_checkpoint(arguments.run, arguments.revision)
    model, tokenizer = load_for_inference(folder, trust_code=arguments.trust_code)
    require(
        isinstance(model, TiltForDependencyParsing),
        f"{arguments.run} is not a parser. Train one with `tilt-hf transfer --task parse`.",
    )
    for sentence in parse_sentences(model, tokenizer, trees):
        sys.stdout.buffer.write(sentence.encode())
