"""These tests install the package in a new environment, and use it from an unrelated folder."""

import shutil
import sys
from functools import cache
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement

from tests.helpers import ROOT, results, run

pytestmark = pytest.mark.slow

USE = """
import json, sys
import datasets, tilt_hf
assert tilt_hf.__file__.startswith(sys.prefix), tilt_hf.__file__
literal = datasets.load_dataset("tilt_hf/artlang", "zipf", split="test", streaming=True)
assert next(iter(literal)) == tilt_hf.load_artlang("zipf", "test")[0]
for preset in sys.argv[2:]:
    short = {"preset": preset, "max_steps": 2, "batch_size": 8}
    encoder = tilt_hf.pretrain(output_dir=f"{preset}/source", validation_sentences=8, **short)
    tilt_hf.transfer(encoder, f"{preset}/target", data=sys.argv[1], **short)
"""


@pytest.fixture(scope="module")
def clean_source(tmp_path_factory):
    """Return a new git repository with the files that are, or would be, committed."""
    folder = tmp_path_factory.mktemp("source")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").stdout
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=folder)
    return folder


@cache
def dependency_files(name, extras=frozenset()):
    """Return the top-level files of every installed distribution that `name` depends on."""
    files = {}
    for requirement in map(Requirement, distribution(name).requires or []):
        marker = requirement.marker
        if not marker or any(marker.evaluate({"extra": extra}) for extra in {"", *extras}):
            dependency = distribution(requirement.name)
            files |= {
                file.parts[0]: dependency.locate_file(file.parts[0]) for file in dependency.files
            }
            files |= dependency_files(requirement.name, frozenset(requirement.extras))
    return files


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    """Create an environment with only the declared dependencies, linked to avoid downloads."""
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    [packages] = folder.glob("lib/*/site-packages")
    for name, path in dependency_files("tilt_hf").items():
        if not (packages / name).exists():
            (packages / name).symlink_to(path)
    return folder / "bin"


def install(environment, requirement):
    run(environment / "pip", "install", "--no-deps", requirement)


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_package_works_anywhere(way, clean_source, environment, corpus, tmp_path):
    run(environment / "pip", "uninstall", "--yes", "tilt_hf", cwd=tmp_path)
    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", cwd=clean_source)
        install(environment, next(tmp_path.glob("dist/*.whl")))
    else:
        install(environment, f"git+{clean_source.as_uri()}")

    run(environment / "tilt-hf", "stand-in", cwd=tmp_path)
    presets = ("tiny", "small", "frugal", "swift", "paper") if way == "wheel" else ("paper",)
    run(environment / "python", "-c", USE, corpus, *presets, cwd=tmp_path)
    assert results(tmp_path / "paper/target")["body"]["hidden_size"] == 300
    if way == "wheel":
        run(environment / "tilt-hf", "quickstart", "--max_steps=2", cwd=tmp_path)
        assert (tmp_path / "runs/quickstart/report/index.html").is_file()
        launch = [
            environment / "python",
            "-m",
            "accelerate.commands.launch",
            "-m",
            "tilt_hf",
            "pretrain",
            "--preset=tiny",
        ]
        run(*launch, "--max_steps=2", "--output_dir=launched", cwd=tmp_path)
        refused = run(
            environment / "tilt-hf",
            "pretrain",
            f"--source={corpus}",
            "--tokenization=moses",
            cwd=tmp_path,
            status=2,
        )
        assert "[text]" in refused.stderr
