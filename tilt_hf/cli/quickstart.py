"""`tilt-hf quickstart`."""

import sys
import time
from argparse import Namespace
from pathlib import Path

from tilt_hf.cli.arguments import Command, Parser


def declare(parser: Parser) -> Command:
    """Pretrain on three languages and transfer to English, in a few minutes, with no download."""
    parser.add_flag("output_dir", default="runs/quickstart", help="(default: runs/quickstart)")
    parser.add_flag("seed", type=int, default=0, metavar="N", help="(default: 0)")
    parser.add_flag("max_steps", type=int, metavar="N", help="steps of every run, to try it out")
    return _quickstart


def _quickstart(arguments: Namespace) -> None:
    began = time.monotonic()

    def announce(stage: str) -> None:
        minutes, seconds = divmod(round(time.monotonic() - began), 60)
        print(f"[{minutes}:{seconds:02}] {stage}", file=sys.stderr, flush=True)

    announce("Reading English from Python's own documentation. Ten short runs follow.")
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from tilt_hf.figures import draw_perplexities
    from tilt_hf.study.quickstart import closing_words, run_quickstart

    folder = Path(arguments.output_dir).expanduser()
    rows, run = run_quickstart(folder, arguments.seed, arguments.max_steps, announce)
    title = "Transfer to Python's documentation: tiny Transformer, one seed"
    plot = folder / "quickstart.png"
    draw_perplexities([(row.arm, row.test_perplexity, row.is_control) for row in rows], title, plot)
    announce("Done.")

    table = Table(
        Column("source or control", no_wrap=True),
        "body",
        Column("validation", justify="right"),
        Column("test", justify="right"),
        title=title,
        caption=f"Perplexity, lower is better. Vocabulary {run.metrics['vocabulary_size']:,}; "
        f"{run.metrics['test_unknown_rate']:.0%} of test words unknown.",
        box=box.SIMPLE_HEAD,
    )
    for row in rows:
        scores = (f"{row.validation_perplexity:.1f}", f"{row.test_perplexity:.1f}")
        table.add_row(row.arm, row.body, *scores)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print("", table, "", closing_words(rows), "", sep="\n")
    console.print(f"The plot is {plot}, and each run has a folder beside it.", soft_wrap=True)
