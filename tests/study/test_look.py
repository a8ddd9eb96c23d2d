"""These tests cover a report's labels, order, figure width and LaTeX, and run folders' names."""

import json
import shutil
import subprocess

import pytest
from matplotlib.image import imread

from tests.study.tools import micro_study, scored
from tilt_hf import Study, TiltError
from tilt_hf.cli.main import main
from tilt_hf.study.expansion import Planner, expand

SOURCES = {"deep": "dyck", "plain": "zipf"}


def score(cell):
    return {"deep": 50, "plain": 70}.get(cell.arm.source, 90) + cell.seed


def study_of(corpus, folder, **changes):
    changes = {"sources": SOURCES, "seeds": 3, "controls": ["random", "shuffled"]} | changes
    return scored(micro_study(corpus, **changes), folder, score)


def first_table(page):
    rows = (page.parent / "tables/text.tex").read_text("utf-8").split("midrule\n")[1].splitlines()
    return [tuple(row.split(" & ")[1:4:2]) for row in rows if " & " in row]


def test_labels_and_order_move_each_score_with_its_name(corpus, tmp_path):
    look = {"labels": {"deep": "Dyck", "random": "No training"}, "order": ["random", "plain"]}
    page = study_of(corpus, tmp_path, report=look).report()
    means = [(name, cell[:4]) for name, cell in first_table(page)]
    assert means[:3] == [("No training", "91.0"), ("plain", "71.0"), ("Dyck", "51.0")]
    assert ("Dyck, shuffled", "91.0") in means
    assert "No training" in (page.parent / "tables/text-controls.tex").read_text("utf-8")
    main_table = (page.parent / "tables/main.tex").read_text("utf-8").partition("toprule")[2]
    assert "No training" in main_table
    assert "random" not in main_table
    assert "\ndeep," in (page.parent / "results.csv").read_text("utf-8")

    main(["report", str(tmp_path), "--labels", "plain=Zipf", "--order", "plain"])
    assert [name for name, _ in first_table(page)][:2] == ["Zipf", "Dyck"]


def test_every_figure_has_the_width_and_the_labels(corpus, tmp_path):
    study = study_of(corpus, tmp_path, readout=True, encoders=["transformer", "lstm"])
    figures = study.report(figure_width=3.3).parent / "figures"
    before = {path: path.read_bytes() for path in figures.glob("*.png")}
    assert len(before) == 4
    assert {imread(path).shape[1] for path in before} == {495}
    study.report(figure_width=3.3, labels={"deep": "Dyck"})
    assert all(path.read_bytes() != data for path, data in before.items())


@pytest.mark.parametrize(
    ("look", "message"),
    [
        ({"labels": {"dep": "Dyck"}}, "deep"),
        ({"order": ["txt"]}, "text"),
        ({"figure_width": 0}, "figure_width"),
    ],
)
def test_a_wrong_look_is_refused(corpus, tmp_path, look, message):
    with pytest.raises(TiltError, match=message):
        study_of(corpus, tmp_path, report=look)
    with pytest.raises(TiltError, match=message):
        study_of(corpus, tmp_path).report(**look)


def test_a_folder_is_named_after_its_arm_and_stays_when_the_arm_is_renamed(corpus, tmp_path):
    first = study_of(corpus, tmp_path, sources={"深い/..": "dyck"}).runs()
    names = {run.split("/")[1][:-13] for run in first if "pretrain" not in run}
    assert names == {f"{arm}-transformer-text" for arm in ("深い", "shuffled-深い", "random")}
    other = Study(micro_study(corpus, seeds=1), tmp_path)
    other._folder.save_plan(other._plan)  # now only the archive knows them
    again = micro_study(corpus, sources={"new": "dyck"}, seeds=3, controls=["random", "shuffled"])
    assert Study(again, tmp_path).runs().keys() == first.keys()


def test_folders_that_were_named_after_their_task_stay(corpus, tmp_path):
    study = Study(micro_study(corpus), tmp_path)
    plan, _ = expand(Planner(study._design, None))
    assert all("/lm-" in cell.run for cell in plan.cells)
    study._folder.save_plan(plan)
    assert Study(micro_study(corpus), tmp_path).runs().keys() == plan.needs.keys()
    assert json.loads((tmp_path / "study.json").read_text())["look"]["order"] == []


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "name"), [("pdflatex", "Größe"), ("lualatex", "Дик括弧")])
def test_every_table_and_figure_compiles_and_fits_the_page(corpus, tmp_path, engine, name):
    font = "WenQuanYi Micro Hei"
    if not all(map(shutil.which, (engine, "pdftotext", "fc-list"))):
        pytest.skip(f"needs {engine}, pdftotext and fc-list")
    if font not in subprocess.check_output(["fc-list"], text=True):
        pytest.skip(f"needs the font {font}")
    claims = {
        "c_1": {"says": "50% of $a & {b} ~ ^ \\ #", "all": {"better": name, "than": "random"}}
    }
    folder = study_of(corpus, tmp_path, sources={name: "dyck"}, claims=claims).report().parent
    files = (path.relative_to(folder).as_posix() for path in folder.glob("*/*.tex"))
    inputs = "".join(rf"\input{{{file}}}\clearpage" for file in files)
    fonts = rf"\usepackage{{fontspec}}\setmainfont{{{font}}}" * (engine == "lualatex")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}" + fonts
    (folder / "all.tex").write_text(rf"{preamble}\begin{{document}}{inputs}\end{{document}}")
    command = [engine, "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    log = (folder / "all.log").read_text("latin-1")
    assert not [fault for fault in ("Overfull", "Missing character") if fault in log]
    text = subprocess.check_output(["pdftotext", "all.pdf", "-"], cwd=folder, encoding="utf-8")
    assert (name if engine == "lualatex" else "50% of $a &") in text
