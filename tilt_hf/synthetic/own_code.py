"""A user's own language or task, by its import path: `my_file.py:Class` or `my.package:Class`.

Loading one runs the user's code. So whatever reads such a path from a file that a stranger may have
written must first ask `names_code`, and have the user's permission.
"""

import importlib
import importlib.util
import inspect
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.storage import file_digest, value_digest

_ADDRESS = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d]\w*)")
SAMPLE = 50  # rows that enter a class's digest
_GIVEN: dict[str, type] = {}  # classes that came as objects, and so need no second import


@dataclass(frozen=True)
class OwnClass:
    kind: type
    address: str  # with no local folder in it
    sha256: str  # of the file that holds it

    @property
    def summary(self) -> str:
        return (self.kind.__doc__ or self.kind.__name__).strip().split("\n")[0]


def is_import_path(name: str) -> bool:
    return bool(_ADDRESS.fullmatch(name))


def file_of(name: str) -> str:
    """`name` without its class, if it is an import path."""
    return name.rpartition(":")[0] if is_import_path(name) else name


def names_code(name: str) -> bool:
    """Whether using `name`, which may be a mixture, could import anything."""
    return any(is_import_path(part.strip()) for part in (name, *re.split("[+*]", name)))


def import_path(given: Any) -> Any:
    """A class as an import path that other processes can load too. Anything else stays as it is."""
    if not isinstance(given, type):
        return given
    require(
        given.__qualname__ == given.__name__,
        f"{given.__qualname__} must be at the top level of its file, for any process to find it.",
    )
    file = getattr(sys.modules.get(given.__module__), "__file__", None)
    in_package = "." in given.__module__ or not file or Path(file).stem == "__init__"
    address = f"{given.__module__ if in_package else Path(str(file)).resolve()}:{given.__name__}"
    _GIVEN[address] = given
    return address


def load_class(address: str) -> OwnClass:
    home, _, name = address.rpartition(":")
    is_file = home.endswith(".py")
    kind = _GIVEN.get(address)
    if kind is None:
        module = _from_file(Path(home).expanduser()) if is_file else _from_package(home)
        classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
        if name not in classes:
            raise unknown_name(f"class of {home}", name, classes)
        kind = classes[name]
    public = f"./{Path(home).name}:{name}" if is_file else address
    return OwnClass(kind, public, value_digest([name, _source_digests(kind)]))


def _source_digests(kind: type) -> list[Any]:
    """Of the files that hold the class and its bases, ours aside. A notebook has no file."""
    digests = []
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] in ("tilt_hf", "builtins", "abc"):
            continue
        try:
            digests.append(file_digest(Path(inspect.getfile(base))))
        except (OSError, TypeError):
            raise TiltError(
                f"{base.__name__} is in no file, so no run could say which code made its data. "
                "Put it in a .py file."
            ) from None
    return digests


def _from_file(path: Path) -> ModuleType:
    require(path.is_file(), f"There is no file {path}.")
    name = f"_tilt_hf_own_{file_digest(path)[:16]}"
    if name not in sys.modules or sys.modules[name].__file__ != str(path.resolve()):
        spec = importlib.util.spec_from_file_location(name, path.resolve())
        assert spec is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        sys.path.insert(0, str(path.resolve().parent))  # as for a script
        try:  # from the source itself: a cached copy is told from an edit only by time and size
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.remove(str(path.resolve().parent))
    return sys.modules[name]


def _from_package(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise TiltError(
            f"Cannot import {name} ({error}). Install its package, or give its file, as in "
            "my_file.py:MyClass."
        ) from error
