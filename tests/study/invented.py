"""A comparison of architectures whose scores are invented, and tools for reading a report."""

import json
from itertools import combinations

import numpy as np
from markdown_it import MarkdownIt
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from tests.study.tools import scored
from tilt_hf.figures import figure_style
from tilt_hf.study.analysis.groups import score_groups
from tilt_hf.study.analysis.scores import Scores
from tilt_hf.study.analysis.verdicts import judge
from tilt_hf.study.folder import StudyFolder
from tilt_hf.study.report.content import content
from tilt_hf.study.report.formats import Picture, Table
from tilt_hf.study.study import read_plan

ENCODERS = ["transformer", "lstm", "my_gated_layer"]
CHANCE = {"mqar": 1 / 4096, "parity_check": 0.5, "modular_arithmetic": 0.2}
# Each encoder's accuracy, to which a seed adds 0, 0.001 or 0.002.
ACCURACIES = {
    ("mqar", "trained"): [0.99, 0.25, 0.7],
    ("mqar", "longer"): [0.4, 0.1, 0.401],
    ("parity_check", "trained"): [0.6, 0.998, 0.998],
    ("parity_check", "longer"): [0.5, 0.998, 0.55],
    ("modular_arithmetic", "trained"): [0.3, 0.9, 0.5],
    ("modular_arithmetic", "longer"): [0.2, 0.85, 0.21],
}
PERPLEXITIES = [90, 100, 80]
SECONDS = [1, 4, 2]  # for 10,000 tokens of text


def edit_records(folder, edit):
    """Let `edit(cell, record, pretraining)` change what each finished run recorded."""
    plan = StudyFolder(folder).plan()
    records = StudyFolder(folder).archive()
    for cell in plan.cells:
        if cell.run in records:
            edit(cell, records[cell.run], records.get(plan.needs[cell.run]))
    lines = (json.dumps(record) + "\n" for record in records.values())
    (folder / "results.jsonl").write_text("".join(lines))


def architecture_study(corpus, folder, seeds=3, lacking=lambda cell: False, **changes):
    """Three encoders on three tasks at two lengths, and from scratch on a text."""
    tasks = {"task": "pairs", "data": "source"}
    described = {
        "title": "What a new layer can learn",
        "seeds": seeds,
        "sources": list(CHANCE),
        "encoders": {"transformer": None, "lstm": None}
        | {"my_gated_layer": {"encoder": "lstm", "num_hidden_layers": 1}},
        "controls": ["scratch"],
        "targets": {
            "trained": tasks,
            "longer": tasks | {"lengths": "100-400"},
            "text": {"data": str(corpus), "sources": [], "freeze_encoder": False},
        },
    }

    def score(cell):
        if lacking(cell):
            return "diverged"
        index = ENCODERS.index(cell.arm.encoder)
        if cell.arm.target == "text":
            return PERPLEXITIES[index] + cell.seed
        return ACCURACIES[cell.arm.source, cell.arm.target][index] + cell.seed / 1000

    def complete(cell, record, pretraining):
        index = ENCODERS.index(cell.arm.encoder)
        results = record["results"]
        results["compute"]["body_parameters"] = 67_000 + 100 * index
        if cell.arm.target == "text":
            results["compute"] |= {"steps": 10, "tokens": 10_000, "seconds": SECONDS[index]}
            results["settings"] |= {"batch_size": 8, "lr_scheduler_type": "linear"}
            return
        metrics = results["metrics"]
        chance = CHANCE[cell.arm.source]
        results["data"]["name"] = cell.arm.source
        metrics |= {"test_text_sha256": cell.arm.source, "test_chance_accuracy": chance}
        metrics["is_as_trained"] = cell.arm.target == "trained"
        rise = [chance + (metrics["test_accuracy"] - chance) * part for part in (0.1, 0.6, 0.9, 1)]
        if cell.arm.target == "longer":
            metrics["trained_length"] = {"min": 1, "max": 64}
            metrics["test_accuracy_by_length"] = dict(zip((400, 300, 200, 100), rise, strict=True))
        else:  # later seeds stop earlier
            pretraining["validations"] = [
                {"step": 100 * step, "validation_accuracy": accuracy}
                for step, accuracy in enumerate(rise[cell.seed :], start=1)
            ]

    study = scored(described | changes, folder, score)
    edit_records(folder, complete)
    return study


def scores_of(folder):
    return Scores(StudyFolder(folder), read_plan(StudyFolder(folder)))


@figure_style()
def blocks_of(folder):
    scores = scores_of(folder)
    return list(content(scores, judge(scores), score_groups(scores)))


def tables_of(blocks):
    return {block.name: block for block in blocks if isinstance(block, Table)}


def figures_of(blocks):
    return {block.name.strip(): block.figure for block in blocks if isinstance(block, Picture)}


def markdown_tables(report):
    """Return each table of report.md as rows of cells. A bold cell is written as **text**."""
    tables = []
    for token in MarkdownIt().enable("table").parse((report / "report.md").read_text("utf-8")):
        if token.type == "table_open":
            tables.append([])
        elif token.type == "tr_open":
            tables[-1].append([])
        elif token.type == "inline" and token.level > 2:
            tables[-1][-1].append("".join(part.content or part.markup for part in token.children))
    return tables


@figure_style()
def illegible_texts(figure):
    """Return the texts that run off the figure, and the pairs of texts that touch."""
    FigureCanvasAgg(figure).draw()
    undrawn = set()
    for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
        low, high = np.sort(axis.get_view_interval()) + np.array([-1e-9, 1e-9])
        ticks = [*axis.majorTicks, *axis.minorTicks]
        drawn = [tick for tick in axis.get_major_ticks() if low <= tick.get_loc() <= high]
        undrawn |= {text for t in ticks if t not in drawn for text in (t.label1, t.label2)}
    boxes = [
        (text.get_text(), text.get_window_extent())
        for text in figure.findobj(Text)
        if text.get_visible() and text.get_text() and text not in undrawn
    ]
    page = figure.bbox.padded(1)
    outside = [text for text, box in boxes if not all(page.contains(*p) for p in box.corners())]
    return outside + [
        (a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)
    ]
