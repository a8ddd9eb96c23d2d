import re
import shlex

import pytest

from tests.helpers import ROOT
from tilt_hf.cli.main import build_parser

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    pattern = f"```{language}\n(.*?)```"
    return [block for page in PAGES for block in re.findall(pattern, page.read_text("utf-8"), re.S)]


@pytest.mark.parametrize("snippet", blocks("python"), ids=range(len(blocks("python"))))
def test_each_snippet_runs(snippet, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT if '"tilt_hf/artlang"' in snippet else tmp_path)
    names = {}
    exec(snippet, names)
    assert len(names) > 1


def test_each_command_is_one_that_exists():
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    commands = [line.partition(" > ")[0] for line in lines if line.startswith("tilt-hf ")]
    assert len(commands) > 10
    for command in commands:
        assert build_parser()[0].parse_args(shlex.split(command, comments=True)[1:]).command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, _, anchor in re.findall(
        r"\]\((?!http)([^)#]*)(#([^)]*))?\)", page.read_text("utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            assert re.search(
                f"^#+ {anchor.replace('-', '.')}$", target.read_text("utf-8"), re.I | re.M
            )
