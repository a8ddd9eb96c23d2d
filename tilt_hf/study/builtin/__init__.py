"""The studies that come with tilt_hf."""

from pathlib import Path

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def title_of(name: str) -> str:
    """Without a YAML parser, which `tilt-hf list` would have to wait for."""
    lines = BUILT_IN[name].read_text(encoding="utf-8").splitlines()
    return next(line.removeprefix("title: ") for line in lines if line.startswith("title: "))
