"""Finds the YAML files of the studies that come with tilt_hf."""

from pathlib import Path

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def title_of(name: str) -> str:
    """Return the title of a built-in study.

    The file is scanned as plain text, so that `tilt-hf list` need not import a YAML parser.
    """
    lines = BUILT_IN[name].read_text(encoding="utf-8").splitlines()
    return next(line.removeprefix("title: ") for line in lines if line.startswith("title: "))
