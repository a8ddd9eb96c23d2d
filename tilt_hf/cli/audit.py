"""`tilt-hf audit`."""

import json
from argparse import Namespace
from typing import Any

import tilt_hf
from tilt_hf.cli.arguments import Command, Parser


def declare(parser: Parser) -> Command:
    """Check classification data for imbalance, overlap, wrong labels and shortcuts."""
    parser.add_argument(
        "data", metavar="NAME|PATH", help="a NILM task, a folder of splits, or a table"
    )
    parser.add_flag("tokenizer", metavar="DIR|HUB_ID", help="also report what this one loses")
    parser.add_flag("task", metavar="NAME", help="check the labels against this NILM task")
    parser.add_flag("text_column", default="text", metavar="NAME", help="(default: text)")
    parser.add_flag("label_column", default="label", metavar="NAME", help="(default: label)")
    parser.add_flag("json", action="store_true", help="print the report as JSON")
    return _audit


def _audit(arguments: Namespace) -> None:
    names = ("tokenizer", "task", "text_column", "label_column")
    report = tilt_hf.audit(arguments.data, **{name: getattr(arguments, name) for name in names})
    if arguments.json:
        print(json.dumps(report, indent=2))
        return
    print(f"Labels checked against: {report['task'] or 'nothing (see --task)'}")
    print(f"Inputs with conflicting labels: {report['conflicting_inputs']:,}")
    for split, facts in report["splits"].items():
        _section(f"Split {split}", facts)
    _section("Test accuracy of shortcuts", report["shortcuts"])
    _section("Tokenizer", report.get("tokenizer", {}))


def _section(title: str, facts: dict[str, Any]) -> None:
    if facts:
        print(f"\n{title}")
    for name, value in facts.items():
        if value is not None:
            print(f"  {name.replace('_', ' '):20}{_shown(value)}")


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{label}: {count:,}" for label, count in value.items())
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.2%}" if isinstance(value, float) else f"{value:,}"
