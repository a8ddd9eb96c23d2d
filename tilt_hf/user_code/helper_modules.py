"""This module finds and reloads helper modules: the user's files that their own code imports."""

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
    """Return the user's files that `file` imports, directly or indirectly, by module name.

    The search covers the folder of `file`, or its package if `module` is in one. It runs no code.
    """
    package = module if file.stem == "__init__" else module.rpartition(".")[0]
    root = file.parents[len(package.split(".")) if package else 0]
    top_package = package.partition(".")[0]
    helpers: dict[str, Path] = {}
    pending = [(file, package)]
    while pending:
        for name in _imported_names(*pending.pop()):
            base_path = root.joinpath(*name.split("."))
            first = name.partition(".")[0]
            if name in helpers or first == "tilt_hf" or top_package not in ("", first):
                continue
            for path, parent_package in (
                (base_path / "__init__.py", name),
                (base_path.with_suffix(".py"), name.rpartition(".")[0]),
            ):
                if path.is_file() and path != file:
                    helpers[name] = path
                    pending.append((path, parent_package))
                    break
    return dict(sorted(helpers.items()))


def _imported_names(file: Path, package: str) -> Iterator[str]:
    """Yield every name that may be a module that `file` imports, and its parent packages."""
    names: list[str] = []
    with suppress(SyntaxError, ValueError):  # Importing the file will report the error.
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with suppress(ImportError):  # A relative import may start at the file's folder.
                    base = importlib.util.resolve_name(
                        "." * node.level + (node.module or ""), f"{_FOLDER}.{package}".rstrip(".")
                    )
                    full = (f"{base}.{alias.name}" for alias in node.names)
                    names += [name.removeprefix(f"{_FOLDER}.") for name in full]
    for name in names:
        parts = name.split(".")
        yield from (".".join(parts[:end]) for end in range(1, len(parts) + 1))


def unload_helpers(helpers: dict[str, Path], stale: Iterable[str]) -> None:
    """Unload modules, so that the next import reads the user's files in `helpers` afresh.

    This removes the `stale` modules, and any other module of the user's that has the same name as
    one in `helpers`.
    """
    top_packages = {name.partition(".")[0] for name in stale}
    for name, path in helpers.items():
        loaded = getattr(sys.modules.get(name), "__file__", None)
        loaded_path = Path(loaded).resolve() if loaded else path
        if loaded_path != path and is_users_file(loaded_path):
            top_packages.add(name.partition(".")[0])
        with suppress(OSError):  # Python checks cached bytecode only by the file's time and size.
            Path(importlib.util.cache_from_source(str(path))).unlink()
    for name in [name for name in sys.modules if name.partition(".")[0] in top_packages]:
        del sys.modules[name]
    importlib.invalidate_caches()
