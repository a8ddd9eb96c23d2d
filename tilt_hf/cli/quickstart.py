"""`tilt-hf quickstart`."""

import sys
from argparse import Namespace
from pathlib import Path

from tilt_hf.cli.arguments import Command, Parser
from tilt_hf.errors import require


def declare(parser: Parser) -> Command:
    """Pretrain on three languages and transfer to English, in a few minutes, with no download."""
    parser.add_flag("output_dir", default="runs/quickstart", help="(default: runs/quickstart)")
    parser.add_flag("seed", type=int, default=0, metavar="N", help="the first seed (default: 0)")
    parser.add_flag("seeds", type=int, default=1, metavar="N", help="how many (default: 1)")
    parser.add_flag("max_steps", type=int, metavar="N", help="steps of every run, to try it out")
    return _quickstart


def _quickstart(arguments: Namespace) -> None:
    require(0 < arguments.seeds <= 1000, f"--seeds must be 1 to 1,000, not {arguments.seeds}.")
    print("Reading English from Python's own documentation.", file=sys.stderr, flush=True)
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    from tilt_hf.study.quickstart import closing_words, run_quickstart

    seeds = range(arguments.seed, arguments.seed + arguments.seeds)
    rows, page = run_quickstart(Path(arguments.output_dir).expanduser(), seeds, arguments.max_steps)
    table = Table(
        Column("source or control", no_wrap=True),
        "body",
        Column("validation", justify="right"),
        Column("test", justify="right"),
        title="Transfer to Python's documentation, with a tiny Transformer",
        caption="Perplexity, lower is better.",
        box=box.SIMPLE_HEAD,
    )
    for row in rows:
        scores = (f"{row.validation_perplexity:.1f}", f"{row.test_perplexity:.1f}")
        table.add_row(row.arm, row.body, *scores)
    console = Console(markup=False, highlight=False, emoji=False)
    console.print("", table, "", closing_words(rows), "", sep="\n")
    if len(seeds) == 1:
        console.print(
            "This is one seed: another can reorder close scores. `tilt-hf quickstart --seeds 3` "
            "runs two more, for error bars and verdicts.\n"
        )
    console.print(f"The report is {page}", soft_wrap=True)
