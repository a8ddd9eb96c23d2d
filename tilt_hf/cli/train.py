"""`tilt-hf pretrain`, `tilt-hf transfer` and `tilt-hf evaluate`."""

import json
import os
from argparse import Namespace
from pathlib import Path

import tilt_hf
from tilt_hf.cli.arguments import Command, Parser, add_settings, given_settings
from tilt_hf.runs.folder import RunResult
from tilt_hf.settings.pretraining import PretrainSettings
from tilt_hf.settings.transferring import TransferSettings

_EPILOG = "A value with no default here comes from the preset. The same command again resumes."


def declare_pretrain(parser: Parser) -> Command:
    """Pretrain an encoder on a source."""
    parser.epilog = f"{_EPILOG} Without --output_dir, the run gets a named folder under runs/."
    add_settings(parser, PretrainSettings)
    return _pretrain


def _pretrain(arguments: Namespace) -> None:
    given = given_settings(arguments)
    run = PretrainSettings.resolve(**{"output_dir": "runs"} | given)  # refuses before torch loads
    model = Path(run.architecture).name if run.architecture else f"{run.encoder}-{run.objective}"
    name = f"{Path(run.source).name}-{model}-{run.preset}-seed{run.seed}"
    _print_result(tilt_hf.pretrain(**{"output_dir": f"runs/{name}"} | given))


def declare_transfer(parser: Parser) -> Command:
    """Freeze an encoder, train new embeddings on a target, and score them."""
    parser.epilog = _EPILOG
    add_settings(parser, TransferSettings)
    return _transfer


def _transfer(arguments: Namespace) -> None:
    given = given_settings(arguments)
    TransferSettings.resolve(**given)  # refuses before torch loads
    _print_result(tilt_hf.transfer(**given))


def _print_result(run: RunResult) -> None:
    if os.environ.get("RANK", "0") != "0":
        return
    scores = {name: value for name, value in run.metrics.items() if not isinstance(value, dict)}
    width = max(map(len, scores))
    for name, value in scores.items():
        print(
            f"{name:{width}}  {value:,}"
            if isinstance(value, int)
            else f"{name:{width}}  {value:.4f}"
        )
    print(f"The finished run is in {run.output_dir}")


def declare_evaluate(parser: Parser) -> Command:
    """Score a finished run again, and print its metrics as JSON."""
    parser.add_argument("run", metavar="DIR", help="a run folder or a Hub id")
    parser.add_flag("data", help="other data: a name, a folder of splits, or a file to score whole")
    parser.add_flag("revision", help="branch, tag or commit of a Hub model")
    parser.add_flag("text_column", help="the column of that data (default: as in the run)")
    parser.add_flag("label_column", help="likewise")
    parser.add_flag("trust_code", action="store_true", help="load a class that the run names")
    return _evaluate


def _evaluate(arguments: Namespace) -> None:
    metrics = tilt_hf.evaluate_run(
        arguments.run,
        arguments.data,
        revision=arguments.revision,
        text_column=arguments.text_column,
        label_column=arguments.label_column,
        trust_code=arguments.trust_code,
    )
    print(json.dumps(metrics, indent=2))
