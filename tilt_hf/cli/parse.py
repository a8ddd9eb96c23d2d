"""`tilt-hf parse`."""

import sys
from argparse import Namespace
from pathlib import Path

from tilt_hf.cli.arguments import Command, Parser
from tilt_hf.errors import require


def declare(parser: Parser) -> Command:
    """Parse a file with a trained parser, and print CoNLL-U."""
    parser.add_argument("run", metavar="DIR", help="a run of --task parse, or its Hub id")
    parser.add_argument(
        "file", metavar="FILE", help="CoNLL-U, or one sentence a line with spaces between words"
    )
    parser.add_flag("revision", help="branch, tag or commit of a Hub model")
    return _parse


def _parse(arguments: Namespace) -> None:
    from tilt_hf.data.files.treebank import read_for_parsing

    # The whole file is read first, so that a fault in it never leaves half an output.
    trees = list(read_for_parsing(Path(arguments.file).expanduser()))

    from tilt_hf.hub.pull import locate
    from tilt_hf.models import TiltForDependencyParsing
    from tilt_hf.tasks.parsing import parsed
    from tilt_hf.training.bodies.loading import load_for_inference

    model, tokenizer = load_for_inference(locate(arguments.run, arguments.revision))
    require(
        isinstance(model, TiltForDependencyParsing),
        f"{arguments.run} is not a parser. Train one with `tilt-hf transfer --task parse`.",
    )
    for sentence in parsed(model, tokenizer, trees):
        sys.stdout.buffer.write(sentence.encode())
