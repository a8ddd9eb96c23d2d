"""Finds missing dependencies from their metadata alone, without importing any of them."""

import tomllib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

PYPROJECT = Path(__file__).parents[2] / "pyproject.toml"


@dataclass
class Findings:
    """Holds the requirements that are not installed, and the doubts that need not stop a run."""

    missing: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def declared() -> list[str]:
    """Return the project's requirements."""
    return _project()["dependencies"]


def of_extras(extras: Iterable[str]) -> list[str]:
    """Return the requirements that these extras add."""
    return [one for extra in extras for one in _project()["optional-dependencies"][extra]]


def _project() -> dict[str, Any]:
    return tomllib.loads(PYPROJECT.read_text("utf-8"))["project"]


def inspect(requirements: Iterable[str]) -> Findings:
    """Compare requirements, such as `torch>=2.11`, with what is installed.

    Another version than the required one is only a warning, and so is a missing dependency of a
    dependency. Either may well work, and the checks will show whether it does.
    """
    try:
        from packaging.requirements import Requirement
    except ImportError:
        return Findings(missing=["packaging"])

    findings = Findings()
    for text in requirements:
        requirement = Requirement(text)
        try:
            installed = metadata.distribution(requirement.name)
        except metadata.PackageNotFoundError:
            findings.missing.append(text)
            continue
        if not requirement.specifier.contains(installed.version, prereleases=True):
            findings.warnings.append(f"{text} is required, but {installed.version} is installed.")
        for name in _missing_dependencies(installed):
            findings.warnings.append(f"{requirement.name} asks for {name}, which is not installed.")
    return findings


def _missing_dependencies(installed: metadata.Distribution) -> Iterator[str]:
    from packaging.requirements import Requirement

    for requirement in map(Requirement, installed.requires or ()):
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if applies and not any(metadata.distributions(name=requirement.name)):
            yield requirement.name
