"""This module writes the files of a study's report to the study's `report/` folder."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from pathlib import Path

import pandas as pd

from tilt_hf.errors import require
from tilt_hf.figures import figure_style, render_figure
from tilt_hf.storage import Json, read_versioned, write_bytes, write_json, writing_to
from tilt_hf.study.analysis.groups import against_controls, score_groups
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.tables import results_table
from tilt_hf.study.analysis.verdicts import Evidence, judge
from tilt_hf.study.folder import REPORT, StudyFolder
from tilt_hf.study.plan import Plan
from tilt_hf.study.report.content import content, status_warnings
from tilt_hf.study.report.formats import (
    Block,
    Links,
    Picture,
    Table,
    as_csv,
    as_html,
    as_latex,
    as_latex_figure,
    as_markdown,
    as_plain_text,
)
from tilt_hf.study.report.overview import MAIN_TABLE

FORMAT_VERSION = 1
PAGE = "index.html"
_MANIFEST = ".files.json"


@figure_style()
def write_report(folder: StudyFolder, plan: Plan) -> Path:
    """Write a report of the study's finished runs, and return the path of its HTML page."""
    scores = Scores(folder, plan)
    verdicts = judge(scores)
    groups = score_groups(scores)
    blocks = _named_for_files(content(scores, verdicts, groups))
    blocks.append(_links(blocks))
    pictures = {b.name: render_figure(b.figure, "png") for b in blocks if isinstance(b, Picture)}
    comparison_rows = [
        _row(test, verdict.claim.name) for verdict in verdicts for test in verdict.evidence
    ]
    comparison_rows += [
        _row(test, "") for group in groups for test in against_controls(scores, group)
    ]
    files = {
        PAGE: as_html(blocks, pictures).encode(),
        "report.md": as_markdown(blocks).encode(),
        "results.csv": as_csv(results_table(scores)).encode(),
        "comparisons.csv": as_csv(pd.DataFrame(comparison_rows)).encode(),
    }
    for block in blocks:
        if isinstance(block, Table):
            files[f"tables/{block.name}.tex"] = as_latex(block).encode()
            if block.name == MAIN_TABLE:
                files[f"{MAIN_TABLE}.txt"] = as_plain_text(block, status_warnings(scores)).encode()
        elif isinstance(block, Picture):
            files[f"figures/{block.name}.png"] = pictures[block.name]
            files[f"figures/{block.name}.pdf"] = render_figure(block.figure, "pdf")
            files[f"figures/{block.name}.tex"] = as_latex_figure(block).encode()
    with writing_to(folder.path):
        folder.check_links()
        folder.update_archive(plan.needs)
        with folder.lock():
            _replace_files(folder.path / REPORT, files)
    return folder.path / REPORT / PAGE


def _links(blocks: list[Block]) -> Links:
    tables = [f"tables/{block.name}.tex" for block in blocks if isinstance(block, Table)]
    figures = [f"figures/{block.name}.pdf" for block in blocks if isinstance(block, Picture)]
    return Links(["results.csv", "comparisons.csv", *tables, *figures])


def _named_for_files(blocks: Iterable[Block]) -> list[Block]:
    """Rename each table and figure so that its name can be used as a unique file name."""
    named = []
    taken = set()
    for block in blocks:
        if isinstance(block, Table):
            block = block.without_empty_columns()
        if isinstance(block, Table | Picture):
            stem = "-".join(re.findall("[a-z0-9]+", block.name.lower()))[:80] or "unnamed"
            names = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
            block = replace(block, name=next(n for n in names if (type(block), n) not in taken))
            taken.add((type(block), block.name))
        named.append(block)
    return named


def _row(evidence: Evidence, claim: str) -> Json:
    """Return one row of comparisons.csv."""
    comparison = evidence.comparison
    difference = evidence.difference
    row: Json = {"claim": claim, "kind": comparison.kind}
    for side in ("first", "second"):
        sample = getattr(evidence, side)
        facts = getattr(comparison, side)._asdict() | {
            "mean": sample.mean,
            "seeds": len(sample.units),
        }
        row |= {f"{side}_{name}": value for name, value in facts.items()}
    low, high = difference.interval if difference else (None, None)
    tests = {"welch": evidence.welch, "paired": evidence.paired, "run_level": evidence.by_runs}
    return row | {
        "metric": comparison.metric,
        "offsets": str(list(comparison.offsets)) if comparison.offsets else "",
        "margin": comparison.margin,
        "margin_is_relative": comparison.is_relative,
        "difference": difference and difference.estimate,
        "low": low,
        "high": high,
        "hedges_g": evidence.effect,
        **{f"p_{name}": test and test.p_value() for name, test in tests.items()},
        "test": "paired" if evidence.is_paired else "welch",
        "p": evidence.p,
        "p_holm": evidence.p_holm,
        "p_corrected": evidence.p_corrected,
        "outcome": evidence.outcome,
        "obstacle": evidence.skip_reason,
    }


def _replace_files(folder: Path, files: dict[str, bytes]) -> None:
    """Write a report's files, and delete the files of the previous report that are now obsolete.

    A manifest lists the files that a report wrote, so no other file is overwritten or deleted.
    """
    manifest = folder / _MANIFEST
    earlier = read_versioned(manifest, FORMAT_VERSION)["files"] if manifest.is_file() else []
    report_files = {name for name in earlier if re.fullmatch(r"(\w+/)?[\w-]+\.\w+", str(name))}
    for name in files.keys() - report_files:
        require(
            not (folder / name).exists(),
            f"The report would overwrite {folder / name}, which tilt_hf did not write. Move or "
            "rename that file, and write the report again.",
        )
    folder.mkdir(exist_ok=True)
    write_json(
        manifest, {"format_version": FORMAT_VERSION, "files": sorted({*report_files, *files})}
    )
    for name, data in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        write_bytes(folder / name, data)
    for name in report_files - files.keys():
        (folder / name).unlink(missing_ok=True)
    write_json(manifest, {"format_version": FORMAT_VERSION, "files": sorted(files)})
