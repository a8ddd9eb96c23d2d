"""The commands that train or run one model: pretrain, transfer, evaluate and parse."""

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
    """Pretrain an encoder on a source."""
    declare_run(parser, PretrainConfig)
    return _pretrain


def _pretrain(arguments: Namespace) -> None:
    config, dry_run = config_from_arguments(PretrainConfig, arguments)
    _print_once(tilt_hf.pretrain(config, dry_run=dry_run))


def declare_transfer(parser: Parser) -> Command:
    """Freeze an encoder, train new embeddings on a target, and score them."""
    declare_run(parser, TransferConfig)
    return _transfer


def _transfer(arguments: Namespace) -> None:
    config, dry_run = config_from_arguments(TransferConfig, arguments)
    _print_once(tilt_hf.transfer(config, dry_run=dry_run))


def _print_once(result: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(result)


def declare_evaluate(parser: Parser) -> Command:
    """Score a run again, or any language model with no training, and print JSON."""
    parser.add_argument("run", metavar="MODEL", help="a run, a transformers folder or a Hub id")
    parser.add_flag(
        "task", metavar="lm|pairs|answers|retrieval|prompt", help="(default: the run's own)"
    )
    parser.add_flag("tokenizer", metavar="DIR|HUB_ID", help="where the model has none beside it")
    parser.add_flag("pack_length", type=int, metavar="N", help="tokens of context, for lm")
    parser.add_flag("seed", type=int, metavar="N", help="of the draw of the shots (default: 0)")
    parser.add_flag("data", help="a name, a folder, a Hub dataset, or a file to score whole")
    add_fields(parser, TransferConfig, [n for n in SCORE_SETTINGS if f"--{n}" not in parser.flags])
    add_fields(parser, TransferConfig, [*FUNCTIONS, "include"])
    add_dry_run(parser)
    parser.add_flag("revision", help="branch, tag or commit of a Hub model")
    parser.add_flag("text_column", help="the column of that data (default: as in the run)")
    parser.add_flag("label_column", help="likewise")
    parser.add_flag("trust_code", action="store_true", help="load a class that the run names")
    add_encoding_flag(parser)
    return _evaluate


def _evaluate(arguments: Namespace) -> None:
    scores = tilt_hf.evaluate_run(**given_settings(arguments))
    print(scores if arguments.dry_run else json.dumps(scores, indent=2, ensure_ascii=False))


def declare_inspect(parser: Parser) -> Command:
    """Score and draw what each attention head does, and what the model loses without it."""
    parser.add_argument("model", metavar="MODEL", help="a run, a transformers folder or a Hub id")
    parser.add_flag("output_dir", required=True, metavar="DIR", help="for the table and figures")
    parser.add_flag("data", help="text to measure the loss on (default: the model's own data)")
    parser.add_flag("revision", help="branch, tag or commit of a Hub model")
    parser.add_flag("trust_code", action="store_true", help="load a class that the run names")
    add_encoding_flag(parser)
    return _inspect


def _inspect(arguments: Namespace) -> None:
    from tilt_hf.inspection.heads import inspect_heads

    print(inspect_heads(**given_settings(arguments)))


def declare_parse(parser: Parser) -> Command:
    """Parse a file with a trained parser, and print CoNLL-U."""
    parser.add_argument("run", metavar="DIR", help="a run of --task parse, or its Hub id")
    parser.add_argument(
        "file", metavar="FILE", help="CoNLL-U, or one sentence a line with spaces between words"
    )
    parser.add_flag("revision", help="branch, tag or commit of a Hub model")
    parser.add_flag("trust_code", action="store_true", help="load a class that the run names")
    add_encoding_flag(parser)
    return _parse


def _parse(arguments: Namespace) -> None:
    from tilt_hf.data.files.treebank import read_for_parsing

    # The whole file is read first, so that a fault in it never leaves half an output.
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
