"""`tilt-hf describe`."""

import logging
from argparse import Namespace
from pathlib import Path

import tilt_hf
from tilt_hf.cli.arguments import Command, Parser, add_fields
from tilt_hf.cli.language_flags import add_language_flags, language_settings
from tilt_hf.errors import TiltError
from tilt_hf.settings.pretraining import PretrainSettings

_READING = ("tokenization", "language", "text_column")
_TREEBANK = "ud_en_ewt"


def declare(parser: Parser) -> Command:
    """Measure a language or a corpus, and draw it beside a treebank."""
    parser.add_argument("source", metavar="NAME|PATH", help="what --source takes, or CoNLL-U")
    parser.add_flag("treebank", metavar="NAME|PATH|none", help=f"(default: {_TREEBANK})")
    parser.add_flag(
        "output_dir", default="runs/describe", help="for the figures (default: runs/describe)"
    )
    parser.add_flag("num_sentences", type=int, default=10_000, metavar="N", help="(default: 10000)")
    add_language_flags(parser)
    add_fields(parser, PretrainSettings, _READING)
    return _describe


def _describe(arguments: Namespace) -> None:
    from tilt_hf.data.inspection.description_plots import draw_descriptions

    settings = language_settings(arguments) | {name: getattr(arguments, name) for name in _READING}
    count = arguments.num_sentences
    described = [tilt_hf.describe(arguments.source, num_sentences=count, **settings)]
    try:
        if arguments.treebank != "none":
            described.append(tilt_hf.describe(arguments.treebank or _TREEBANK, num_sentences=count))
    except TiltError as error:
        if arguments.treebank:
            raise
        logging.getLogger(__name__).warning("There is no treebank to compare with. %s", error)

    summaries = [description.summary() for description in described]
    rows = [["", *(description.name for description in described)]]
    rows += [[name, *(_shown(summary[name]) for summary in summaries)] for name in summaries[0]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *values in rows:
        print(name.ljust(widths[0]), *map(str.rjust, values, widths[1:]), sep="  ")
    files = draw_descriptions(described, Path(arguments.output_dir).expanduser())
    print(f"The figures are {' and '.join(map(str, files[::2]))}, with a PDF of each.")


def _shown(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
