"""This module has the commands that inspect data: list, sample, describe and audit."""

import json
import logging
from argparse import Namespace
from pathlib import Path

import tilt_hf
from tilt_hf.cli.arguments import (
    NAME_HELP,
    Command,
    Parser,
    add_fields,
    add_language_flags,
    given_settings,
    language_settings,
)
from tilt_hf.config.controls import CONTROLS
from tilt_hf.config.data_options import DataOptions
from tilt_hf.config.presets import PRESETS
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.config.tasks import TASKS
from tilt_hf.config.transfer import AUDIT_SETTINGS, TransferConfig
from tilt_hf.errors import TiltError, checked_number, require, unknown_name
from tilt_hf.storage import Json

_READING = ("tokenization", "language", "text_column", "sample_by", *DataOptions.model_fields)
_TREEBANK = "ud_en_ewt"


def declare_list(parser: Parser) -> Command:
    return _list


def _list(arguments: Namespace) -> None:
    from tilt_hf.data.files.named import HUB_CORPORA, NAMED_DATA, NAMED_PAIRS, WIKIPEDIAS
    from tilt_hf.study.builtin import BUILT_IN, title_of
    from tilt_hf.synthetic.nilm.registry import NILM_TASKS, describe_task
    from tilt_hf.synthetic.registry import LANGUAGES, get_language

    preset = (
        "{num_hidden_layers} layers of width {hidden_size}, pretrained for {max_steps:,} steps "
        "with a vocabulary of {vocab_size:,} words"
    )
    sections = {
        "Languages (--source)": {
            name: get_language(name, vocab_size=32).description for name in LANGUAGES
        },
        "Corpora on the Hub (--source)": WIKIPEDIAS
        | {name: corpus.description for name, corpus in HUB_CORPORA.items()},
        "Tasks (--task)": {name: task.description for name, task in TASKS.items()},
        "Data (--data)": {name: data.description for name, data in NAMED_DATA.items()}
        | {name: pairs.description for name, pairs in NAMED_PAIRS.items()},
        "NILM tasks (--data)": {name: describe_task(name, t) for name, t in NILM_TASKS.items()},
        "Controls (--control)": {name: control.description for name, control in CONTROLS.items()},
        "Studies (tilt-hf run)": {name: title_of(name) for name in BUILT_IN},
        "Presets (--preset)": {
            name: preset.format(**values["shape"], **values["pretrain"])
            for name, values in PRESETS.items()
        },
    }
    for index, (title, entries) in enumerate(sections.items()):
        print(f"\n{title}" if index else title)
        width = max(map(len, entries))
        for name, description in entries.items():
            print(f"  {name:{width}}  {description}")


def declare_sample(parser: Parser) -> Command:
    parser.add_argument("name", metavar="NAME", help=NAME_HELP)
    parser.add_argument(
        "-n", type=int, default=5, help="The number of rows to print. The default is 5."
    )
    parser.add_flag(
        "split",
        default="train",
        help="The split to sample from: train (the default), validation or test.",
    )
    parser.add_flag(
        "json",
        action="store_true",
        help="Print every column of each row, as one JSON object per line.",
    )
    add_language_flags(parser)
    return _sample


def _sample(arguments: Namespace) -> None:
    from tilt_hf.synthetic.contract import loads_as_task
    from tilt_hf.synthetic.nilm.examples import NilmExamples
    from tilt_hf.synthetic.nilm.registry import NILM_TASKS
    from tilt_hf.synthetic.registry import LANGUAGES, get_language, is_language

    checked_number("-n", arguments.n, int, 1)
    name = arguments.name
    settings = language_settings(arguments)
    if not loads_as_task(name):
        if not is_language(name) and settings["perturb"]:
            return _sample_corpus(arguments, settings)
        if not is_language(name):
            raise unknown_name("language or task", name, [*LANGUAGES, *NILM_TASKS])
        language = get_language(name, **settings)
        for start in range(0, arguments.n, 4096):
            for row in language.rows(arguments.split, start, min(start + 4096, arguments.n)):
                print(json.dumps(row) if arguments.json else language.as_line(row))
        return
    examples = NilmExamples(name, settings.pop("seed") or 0)
    for flag, value in settings.items():
        require(
            value is None,
            f"--{flag} applies only to a made-up language, but {name} is a NILM task. Leave the "
            "flag out.",
        )
    for row in examples.rows(arguments.split, 0, arguments.n):
        answer = examples.task.classes[row["label"]]
        print(json.dumps(row) if arguments.json else f"{row['text']}\t{answer}")


def _sample_corpus(arguments: Namespace, settings: Json) -> None:
    from tilt_hf.data.load import open_source
    from tilt_hf.data.pretraining.sources import PREVIEWED_SENTENCES
    from tilt_hf.tokens import SPECIAL_TOKENS

    require(
        arguments.split == "train",
        "For a corpus, sample can show only the training split. Leave out --split.",
    )
    config = PretrainConfig.preview(source=arguments.name, preset="paper", **settings)
    source = open_source(
        config.replaced(max_steps=100), is_preview=arguments.n <= PREVIEWED_SENTENCES
    )
    words = [*SPECIAL_TOKENS, *source.words]
    for ids in source.training(0, arguments.n).tolist():
        text = " ".join(words[word] for word in ids)
        print(json.dumps({"text": text, "input_ids": ids}) if arguments.json else text)


def declare_describe(parser: Parser) -> Command:
    parser.add_argument(
        "source",
        metavar="NAME|PATH",
        help="The language or corpus to describe: anything that `pretrain --source` accepts, or a "
        "CoNLL-U treebank.",
    )
    parser.add_flag(
        "treebank",
        metavar="NAME|PATH|none",
        help=f"The treebank to compare with, or none to skip that. The default is {_TREEBANK}.",
    )
    parser.add_flag(
        "output_dir",
        default="runs/describe",
        help="The folder to save the figures in. The default is runs/describe.",
    )
    parser.add_flag(
        "num_sentences",
        type=int,
        default=10_000,
        metavar="N",
        help="How many sentences to measure. The default is 10000.",
    )
    add_language_flags(parser)
    add_fields(parser, PretrainConfig, _READING)
    return _describe


def _describe(arguments: Namespace) -> None:
    from tilt_hf.inspection.description_plots import draw_descriptions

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
    rows += [
        [name, *(_format_statistic(summary[name]) for summary in summaries)]
        for name in summaries[0]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *values in rows:
        print(name.ljust(widths[0]), *map(str.rjust, values, widths[1:]), sep="  ")
    files = draw_descriptions(described, Path(arguments.output_dir).expanduser())
    print(f"The figures are {' and '.join(map(str, files[::2]))}, with a PDF of each.")


def _format_statistic(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"


def declare_audit(parser: Parser) -> Command:
    parser.add_argument(
        "data",
        metavar="NAME|PATH",
        help="The data to check: a NILM benchmark task, a folder of splits, or a table.",
    )
    parser.add_flag(
        "tokenizer",
        metavar="DIR|HUB_ID",
        help="Also report what this tokenizer loses of the inputs.",
    )
    parser.add_flag(
        "task",
        metavar="NAME",
        help="Check the labels against the correct answers of this NILM benchmark task.",
    )
    add_fields(parser, TransferConfig, AUDIT_SETTINGS)
    parser.add_flag("json", action="store_true", help="Print the report as JSON.")
    return _audit


def _audit(arguments: Namespace) -> None:
    given = given_settings(arguments)
    as_json = given.pop("json")
    report = tilt_hf.audit(**given)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    print(f"Labels checked against: {report['task'] or 'nothing (see --task)'}")
    print(f"Inputs with conflicting labels: {report['conflicting_inputs']:,}")
    for split, facts in report["splits"].items():
        _print_section(f"Split {split}", facts)
    _print_section("Test accuracy of shortcuts", report["shortcuts"])
    _print_section("Tokenizer", report.get("tokenizer", {}))


def _print_section(title: str, facts: Json) -> None:
    if facts:
        print(f"\n{title}")
    for name, value in facts.items():
        if value is not None:
            print(f"  {name.replace('_', ' '):20}{_format_audit_value(value)}")


def _format_audit_value(value: float | dict[str, int]) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{label}: {count:,}" for label, count in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.2%}" if isinstance(value, float) else f"{value:,}"
