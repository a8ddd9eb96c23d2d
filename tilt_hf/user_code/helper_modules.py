"""The user's modules that their language or task imports: finding them, and loading them afresh."""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

_LIBRARIES = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib")]
_FOLDER = "<folder>"


def is_users_file(path: Path) -> bool:
    """Return whether a file belongs neither to Python nor to an installed package."""
    is_installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (is_installed or any(map(path.is_relative_to, _LIBRARIES)))


def helper_files(file: Path, module: str = "") -> dict[str, Path]:
    """By module name, the files that `file` imports, at any depth. No code is run to find them.

    They are those beside it or, where it is `module` of a package, those in that package.
    """
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    root, top = file.parents[len(package.split(".")) if package else 0], package.partition(".")[0]
    found: dict[str, Path] = {}
    waiting = [(file, package)]
    while waiting:
        for name in _imported(*waiting.pop()):
            place, first = root.joinpath(*name.split(".")), name.partition(".")[0]
            if name in found or first == "tilt_hf" or top not in ("", first):
                continue
            for path, home in (
                (place / "__init__.py", name),
                (place.with_suffix(".py"), name.rpartition(".")[0]),
            ):
                if path.is_file() and path != file:
                    found[name] = path
                    waiting.append((path, home))
                    break
    return dict(sorted(found.items()))


def _imported(file: Path, package: str) -> Iterator[str]:
    """Every name that may be a module which `file` imports, with the packages above it."""
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # importing it will report that, if it is imported
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # a relative name may start at the file's own folder
                    base = importlib.util.resolve_name(
                        "." * node.level + (node.module or ""), f"{_FOLDER}.{package}".rstrip(".")
                    )
                    full = (f"{base}.{alias.name}" for alias in node.names)
                    names += [name.removeprefix(f"{_FOLDER}.") for name in full]
    for name in names:
        parts = name.split(".")
        yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def forget(helpers: dict[str, Path], stale: Iterable[str]) -> None:
    """Make the next import read these files, and not a module of the same name or an older copy."""
    tops = {name.partition(".")[0] for name in stale}
    for name, path in helpers.items():
        loaded = getattr(sys.modules.get(name), "__file__", None)
        place = Path(loaded).resolve() if loaded else path
        if place != path and is_users_file(place):
            tops.add(name.partition(".")[0])
        with suppress(OSError):  # bytecode is told from an edit only by time and size
            Path(importlib.util.cache_from_source(str(path))).unlink()
    for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
        del sys.modules[name]
    importlib.invalidate_caches()
