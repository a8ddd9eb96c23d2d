import csv
import json
import math
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt

from tests.study.invented import blocks_of, edit_records, figures_of, markdown_tables, tables_of
from tests.study.tools import micro_study, scored
from tilt_hf import Study, TiltError
from tilt_hf.config.controls import RANDOM
from tilt_hf.study.analysis.phenomena import phenomena_of
from tilt_hf.study.plan import Target

NESTING = "zipf_nesting_dependency"
HOSTILE = "=1+1 <script>a</script> | $\\x{ [b](c) 100%"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.sources = []
        self.links = []
        self.texts = []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        addresses = [value for name, value in attributes if name in ("src", "href")]
        (self.links if tag == "a" else self.sources).extend(addresses)

    def handle_data(self, data):
        self.texts.append(data)


def rows(path):
    return list(csv.DictReader(path.read_text("utf-8").splitlines()))


@pytest.fixture(scope="module")
def report(corpus, treebank, tmp_path_factory):
    """Return the report folder of a half-finished study of every task, with one failed run."""
    study = {
        "title": HOSTILE,
        "seeds": 3,
        "readout": False,
        "sources": {NESTING: None, HOSTILE: "zipf"},
        "targets": {
            "ptb": {"data": str(corpus), "task": "lm"},
            "trees": {"data": str(treebank), "task": "parse"},
            "probe": None,
            "palindrome": {"train_size": [10, 100]},
        },
        "claims": {HOSTILE: {"all": {"better": NESTING, "than": "random", "target": "ptb"}}},
    }

    def score(cell):
        arm = cell.arm
        if cell.seed == 2 and arm.source == HOSTILE:
            return HOSTILE if arm.target == "ptb" else None
        value = (100 if arm.source == NESTING else 120) + cell.seed
        return value if arm.target == "ptb" else value / 200

    folder = tmp_path_factory.mktemp("study")
    scored(study, folder, score)
    return Study.open(folder).report().parent


def test_the_page_stands_alone_and_says_what_is_missing(report):
    page = Page((report / "index.html").read_text("utf-8"))
    assert len(page.sources) == 5
    assert all(source.startswith("data:image/png") for source in page.sources)
    assert "comparisons.csv" in page.links
    text = " ".join(page.texts)
    for cell in ("101.0 ± 2.5", "160.6 ± 1.6", "(1 failed)", "(1 unfinished)"):
        assert cell in text
    assert "tiny" not in text
    [claim] = tables_of(blocks_of(report.parent))["claims"].rows
    assert re.search(r"small\D+2\D+16\D+3 seeds", claim[-1])


def test_a_caption_defines_the_controls_that_it_shows(report):
    tables = tables_of(blocks_of(report.parent))
    for name in ("main", "ptb", "ptb controls"):
        assert RANDOM.description in tables[name].caption
    assert RANDOM.description not in tables["sources"].caption


def test_each_figure_comes_in_every_form(report):
    names = ["curves", "heat-map", "probe", "ptb", "trees"]
    for suffix, start in (("png", b"\x89PNG"), ("pdf", b"%PDF"), ("tex", b"%")):
        files = sorted(report.glob(f"figures/*.{suffix}"))
        assert [file.stem for file in files] == names
        assert all(file.read_bytes().startswith(start) for file in files)


def test_names_stay_text_in_every_format(report):
    markdown = MarkdownIt().enable("table").render((report / "report.md").read_text("utf-8"))
    for html in ((report / "index.html").read_text("utf-8"), markdown):
        page = Page(html)
        assert "script" not in page.tags
        assert all((report / link).is_file() for link in page.links)
        assert page.texts.count(HOSTILE) > 3
    assert f"'{HOSTILE}" in {row["source"] for row in rows(report / "results.csv")}
    for table in report.glob("tables/*.tex"):
        lines = [line for line in table.read_text("utf-8").splitlines() if line.endswith("\\\\")]
        assert len({len(re.findall(r"(?<!\\)&", line)) for line in lines}) == 1
        assert not re.search(r"(?<!\\)%|\\x|<", "".join(lines))


def test_the_comparisons_hold_every_test(report):
    (row,) = [row for row in rows(report / "comparisons.csv") if row["claim"]]
    assert (row["outcome"], row["test"], float(row["difference"])) == ("supported", "welch", -20)
    assert float(row["p_welch"]) == float(row["p_run_level"]) == float(row["p_holm"]) < 0.001


@pytest.mark.parametrize("size", [None, 1000])
def test_tokens_saved_are_read_off_the_curves(size, corpus, tmp_path):
    """Scratch ends at a loss of 5, which the pretrained model passes half way through.

    Pretraining costs as much compute as 100 tokens of real text.
    """
    targets = {"text": {"data": str(corpus), "freeze_encoder": False}}
    study = {"sources": "dyck", "targets": targets, "controls": "scratch", "seeds": 2}

    def score(cell):
        return math.exp(5 if cell.arm.source == "scratch" else 1 - cell.seed / 1000)

    plan = scored(study, tmp_path, score)._plan
    if size:  # as a study with train_tokens has it
        cells = [cell._replace(arm=cell.arm._replace(size=size)) for cell in plan.cells]
        sized = replace(plan, cells=cells, targets={"text": Target("lm", [size])})
        sized.save(tmp_path / "study.json")
    row = " | ".join(tables_of(blocks_of(tmp_path))["text tokens"].rows[0])
    assert re.search(r"dyck \| 5.000 \| 500 ± \d \| 50% .*? \| 600 ± \d \| 40% ", row)


def test_the_overlap_is_stated_once(corpus, tmp_path):
    claims = {name: {"all": {"better": "dyck", "than": "random"}} for name in "ab"}
    study = micro_study(corpus, sources="dyck", seeds=2, readout=True, claims=claims)

    def add_overlap(cell, record, _):
        record["results"]["metrics"]["test_seen_in_training_rate"] = 0.173

    scored(study, tmp_path, lambda cell: 50 + cell.seed + 9 * cell.arm.is_control)
    edit_records(tmp_path, add_overlap)
    assert Study.open(tmp_path).report().with_name("report.md").read_text().count("17.3") == 1


def test_a_score_on_the_penn_treebank_as_a_source_is_not_taken_for_the_papers(tmp_path):
    def as_penn_treebank(cell, record, _):
        record["results"]["data"]["name"] = "ptb"
        record["results"]["metrics"]["test_loss"] = 5

    scored({"sources": NESTING, "seeds": 1}, tmp_path, lambda cell: 0.5)
    edit_records(tmp_path, as_penn_treebank)
    table = tables_of(blocks_of(tmp_path))["source"].without_empty_columns()
    assert table.rows == [["transformer", NESTING, "1", "5.000"]]


@pytest.mark.parametrize("name", ["blimp", "zorro"])
def test_a_benchmark_is_broken_down_by_its_published_phenomena(name, shared_data, tmp_path):
    folder = shared_data(name)
    if name == "blimp":
        lines = (folder / "published/models_summary.jsonl").read_text().splitlines()
        terms = {row["UID"]: row["linguistics_term"] for row in map(json.loads, lines)}
        terms = {uid: term for uid, term in terms.items() if (folder / f"{uid}.jsonl.gz").exists()}
    else:
        names = [path.name.removesuffix(".txt.gz") for path in folder.glob("*.txt.gz")]
        terms = {paradigm: paradigm.rsplit("-", 1)[0] for paradigm in names}
    expected = {frozenset(uid for uid in terms if terms[uid] == term) for term in terms.values()}
    assert (len(terms), len(expected)) == {"blimp": (67, 12), "zorro": (23, 13)}[name]
    assert set(map(frozenset, phenomena_of(name, terms).values())) == expected


def test_a_phenomenon_is_the_mean_of_its_paradigms(tmp_path):
    def as_blimp(cell, record, _):
        bonus = 0.1 * (cell.arm.source == "dyck") + 0.02 * cell.seed
        accuracies = {"ellipsis_n_bar_1": 0.2, "ellipsis_n_bar_2": 0.4 + bonus, "wh_island": 0.9}
        record["results"]["metrics"]["test_accuracy_by_paradigm"] = accuracies

    study = {"sources": ["zipf", "dyck"], "targets": {"t": {"task": "pairs", "data": "source"}}}
    scored(study | {"seeds": 2, "controls": False}, tmp_path, lambda cell: 0.5)
    edit_records(tmp_path, as_blimp)
    tables = tables_of(blocks_of(tmp_path))
    assert tables["t by phenomenon"].header[1:] == ["zipf", "dyck"]
    assert [row[1:] for row in tables["t by phenomenon"].rows] == [
        ["30.5 ± 6.4", "35.5 ± 6.4"],
        ["90.0 ± 0.0", "90.0 ± 0.0"],
        ["50.3 ± 4.2", "53.7 ± 4.2"],
    ]
    assert tables["t by phenomenon"].bold == {(0, 2), (1, 1), (1, 2), (2, 2)}
    assert len(tables["t by paradigm"].rows) == 3


def test_a_report_replaces_only_its_own_files(tmp_path):
    study = {"sources": "zipf", "targets": {"one": {"task": "probe"}}, "seeds": 1}
    folder = scored(study, tmp_path, lambda cell: None).report().parent
    assert not markdown_tables(folder)
    (folder / "figures").mkdir()
    (folder / "figures/one.png").write_text("mine")
    with pytest.raises(TiltError, match=r"figures/one\.png"):
        scored(study, tmp_path, lambda cell: 0.5).report()
    (folder / "figures/one.png").rename(folder / "figures/mine.png")
    Study.open(tmp_path).report()
    scored(study, tmp_path, lambda cell: None).report()
    assert [path.name for path in folder.glob("figures/*")] == ["mine.png"]


def test_models_of_several_sizes_get_their_own_plot(tmp_path):
    encoders = {f"w{size}": {"encoder": "transformer", "hidden_size": size} for size in (16, 64)}
    study = {"sources": "zipf", "encoders": encoders, "targets": ["mean", "mode"], "seeds": 2}
    study |= {
        "train_size": [10, 100],
        "averages": {"both": ["mean", "mode"]},
        "controls": "scratch",
    }

    def score(cell):
        return (cell.arm.size + 200 * (cell.arm.target == "mean") + 2 * cell.seed) / 1000

    report = scored(study, tmp_path, score).report().parent
    assert [path.stem for path in report.glob("figures/*size.png")] == ["both-by-model-size"]
    blocks = blocks_of(tmp_path)
    lines = figures_of(blocks)["both by model size"].axes[0].lines
    assert sum(len(line.get_xdata()) for line in lines) == 4  # though two have the same size
    table = tables_of(blocks)["both"].without_empty_columns()
    assert ["w64", "scratch", "11.1 ± 1.3", "20.1 ± 1.3"] in [row[:4] for row in table.rows]


def test_no_examples_are_counted_for_a_split_that_the_data_lacks(tmp_path):
    study = {"sources": "zipf", "targets": {"one": {"task": "probe"}}, "seeds": 1}
    scored(study, tmp_path, lambda cell: 0.5)
    text_with_split = Study.open(tmp_path).report().with_name("report.md").read_text("utf-8")
    edit_records(tmp_path, lambda _, record, __: record["results"]["data"]["examples"].pop("test"))
    text = (Study.open(tmp_path).report().parent / "report.md").read_text("utf-8")
    assert "test examples" in text_with_split
    assert "test examples" not in text
