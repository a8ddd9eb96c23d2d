"""This package loads a user's own classes and functions, and computes digests of their code.

A class is named by an import path, such as `my_file.py:Class` or `my.package:Class`. Loading it
runs the user's code. So code that reads such a path from an untrusted file must first check it with
`refers_to_code`, and have the user's permission.
"""

import importlib
import importlib.util
import inspect
import re
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.storage import file_digest, value_digest
from tilt_hf.user_code.failures import running_user_code
from tilt_hf.user_code.helper_modules import helper_files, is_users_file, unload_helpers

_ADDRESS = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d]\w*)")
SAMPLE = 50  # This many generated rows are included in the digest of a user's language or task.
NO_HELPERS = "none"
# A base class from one of these is not part of the user's code.
_LIBRARIES = ("tilt_hf", "builtins", "abc", "torch", "transformers", "huggingface_hub")
# For each imported file, this holds its digest, its module, and the helper modules it imported.
_LOADED: dict[Path, tuple[str, ModuleType, dict[str, ModuleType]]] = {}
_GIVEN: dict[str, type] = {}  # These classes were given as objects, so they need no second import.


@dataclass(frozen=True)
class LoadedClass:
    """This holds a user's class or function, with the digests of its source code."""

    kind: type
    address: str  # This is the import path, without any local folder.
    sha256: str  # This is the digest of the files that define it.
    helpers_sha256: str  # This is the digest of the user's modules that it imports.

    @property
    def digest(self) -> str:
        return value_digest([self.sha256, self.helpers_sha256])

    @property
    def summary(self) -> str:
        return (self.kind.__doc__ or self.kind.__name__).strip().split("\n")[0]


@dataclass(frozen=True)
class UserCode:
    """This records where a user's own task or baseline (control) is defined.

    Both fields are None if the code was not loaded, and only a description was read from saved
    results.
    """

    sha256: str | None = None  # This is the digest of its code.
    file: str | None = None  # This file registers it. A definition in a notebook has none.

    @classmethod
    def of(cls, definition: object) -> "UserCode":
        file = getattr(sys.modules.get(getattr(definition, "__module__", "")), "__file__", None)
        if not file or not Path(file).is_file():
            return cls(code_digest(definition))
        path = Path(file).resolve()
        helpers = _digests(helper_files(path, definition.__module__))
        name = getattr(definition, "__qualname__", "")
        return cls(value_digest([name, file_digest(path), helpers]), str(path))


def code_digest(value: object) -> str:
    """Return a digest of the bytecode of a function or class, and of the values that it uses.

    It also accepts a `functools.partial`, a bound method, or any other callable object.
    """
    if isinstance(value, partial):
        arguments = _describe_code([value.args, value.keywords], "", set())
        return value_digest([code_digest(value.func), arguments])
    if isinstance(value, MethodType):
        return value_digest([value.__name__, code_digest(value.__self__)])
    if isinstance(value, type | FunctionType):
        return value_digest(_describe_code(value, value.__module__, set()))
    return value_digest([code_digest(type(value)), _describe_code(_arguments_of(value), "", set())])


def _arguments_of(instance: object) -> dict[str, object]:
    """Return the attributes that are named after the arguments of the object's constructor.

    Other attributes are left out, because they may change while the object is used.
    """
    names = inspect.signature(type(instance).__init__).parameters
    attributes = getattr(instance, "__dict__", {})
    return {name: attributes[name] for name in names if name in attributes}


def load_file(file: str) -> None:
    """Run a user's Python file, unless this version of it has already been run."""
    _import_file(Path(file).expanduser())


def is_import_path(name: str) -> bool:
    return bool(_ADDRESS.fullmatch(name))


def strip_class_name(name: str) -> str:
    """Return `file.py` for `file.py:Class`. A name that is not an import path is unchanged."""
    return name.rpartition(":")[0] if is_import_path(name) else name


def public_address(name: str) -> str:
    """Shorten `/some/folder/file.py:Class` to its file name and class, so it can be published."""
    location, _, attribute = name.rpartition(":")
    return f"./{Path(location).name}:{attribute}" if location.endswith(".py") else name


def refers_to_code(name: str) -> bool:
    """Return whether `name` is an import path such as `file.py:Class`, or contains one.

    A mixture of languages, such as `dyck+file.py:Class`, may contain one.
    """
    return any(is_import_path(part.strip()) for part in (name, *re.split("[+*]", name)))


def import_path(given: object) -> object:
    """Return the import path of a class or function, by which other processes can load it.

    Any other value is returned as it is.
    """
    if not isinstance(given, type | FunctionType):
        return given
    require(
        given.__qualname__ == given.__name__ and given.__name__.isidentifier(),
        f"{given.__qualname__} must be defined at the top level of its file, so that other "
        "processes can import it.",
    )
    file = getattr(sys.modules.get(given.__module__), "__file__", None)
    is_remote_code = given.__module__.startswith("transformers_modules.")
    in_package = "." in given.__module__ and not is_remote_code
    in_package = in_package or not file or Path(file).stem == "__init__"
    address = f"{given.__module__ if in_package else Path(str(file)).resolve()}:{given.__name__}"
    if isinstance(given, type):
        _GIVEN[address] = given
    return address


def forget_given(address: str) -> None:
    """Make `load_class` import this class from its file, even if the user passed in the class."""
    _GIVEN.pop(address, None)


def load_class(address: str) -> LoadedClass:
    """Import the class at an import path, and return it with the digests of its code."""
    location, _, name = address.rpartition(":")
    is_file = location.endswith(".py")
    kind = _GIVEN.get(address)
    if kind is None:
        module = _import_file(Path(location).expanduser()) if is_file else _import_package(location)
        classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
        if name not in classes:
            raise unknown_name(f"class of {location}", name, classes)
        kind = classes[name]
    digests = []
    helpers = []
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] in _LIBRARIES:
            continue
        try:
            file = Path(inspect.getfile(base)).resolve(strict=True)
        except (OSError, TypeError):  # The class has no source file, as in a notebook.
            digests.append(value_digest(_describe_code(base, base.__module__, set())))
        else:
            digests.append(file_digest(file))
            helpers.append(_digests(helper_files(file, base.__module__)))
    helpers_digest = value_digest(helpers) if any(helpers) else NO_HELPERS
    return LoadedClass(kind, public_address(address), value_digest([name, digests]), helpers_digest)


def load_function(address: str) -> LoadedClass:
    """Import a user's function from `FILE.py:NAME`, and return it with a digest of its code."""
    location, _, name = address.rpartition(":")
    is_file = location.endswith(".py")
    module = _import_file(Path(location).expanduser()) if is_file else _import_package(location)
    functions: dict[str, Any] = {
        k: v for k, v in vars(module).items() if isinstance(v, FunctionType)
    }
    if name not in functions:
        raise unknown_name(f"function of {location}", name, functions)
    file = Path(inspect.getfile(module)).resolve()
    helpers = value_digest(_digests(helper_files(file, module.__name__)))
    return LoadedClass(
        functions[name], public_address(address), value_digest([name, file_digest(file)]), helpers
    )


def _describe_code(value: object, module: str, seen: set[int]) -> object:
    """Return a description of a value that can be hashed to detect changes to a user's code.

    The description of a function or class includes the values that it refers to. Bytecode is used
    for code that has no source file.
    """
    value = getattr(value, "fget", None) or getattr(value, "__func__", value)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _describe_code(value.co_consts, module, seen)]
    if isinstance(value, list | tuple | set | frozenset | dict):
        items = value.items() if isinstance(value, dict) else value
        parts = [_describe_code(item, module, seen) for item in items]
        return sorted(parts, key=str) if isinstance(value, set | frozenset) else parts
    if id(value) in seen:
        return getattr(value, "__qualname__", type(value).__qualname__)
    if not isinstance(value, type | FunctionType):
        return _describe_value(value, module, seen)
    if value.__module__ != module and not _is_users_module(value.__module__):
        return value.__qualname__
    seen.add(id(value))
    module = value.__module__
    if isinstance(value, type):
        members = {k: v for k, v in vars(value).items() if not k.startswith("__") or callable(v)}
        bases = [base for base in value.__bases__ if _is_users_module(base.__module__)]
        return _describe_code(members | ({"__bases__": bases} if bases else {}), module, seen)
    names = _referenced_names(value.__code__)
    named = {name: value.__globals__[name] for name in names if name in value.__globals__}
    cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    captured = {name: cell.cell_contents for name, cell in cells if name != "__class__"}
    parts = [value.__code__, value.__defaults__, _with_members(named, names)]
    parts += filter(None, [_with_members(captured, names), value.__kwdefaults__])
    return _describe_code(parts, module, seen)


def _describe_value(value: Any, module: str, seen: set[int]) -> object:
    """Describe a value for hashing, if it is not a container, a class or a function."""
    if isinstance(value, partial):
        return _describe_code([value.func, value.args, value.keywords], module, seen)
    wrapped = getattr(value, "__wrapped__", None)  # Decorators such as `functools.cache` set this.
    if isinstance(wrapped, FunctionType) and _is_users_module(wrapped.__module__):
        return _describe_code(wrapped, module, seen)
    text = re.sub(" at 0x[0-9a-f]+", "", repr(value))
    if "..." in text and hasattr(value, "tolist"):  # The repr of a large array omits values.
        return value_digest(repr(value.tolist()))
    if _is_users_module(type(value).__module__):
        seen.add(id(value))
        return _describe_code([text, type(value), _arguments_of(value)], module, seen)
    return text


def _with_members(values: dict[str, object], names: list[str]) -> dict[str, object]:
    """Replace each user-written module in `values` by a dict of its attributes in `names`."""
    return {
        key: _with_members(
            {name: vars(value)[name] for name in names if name in vars(value)},
            [name for name in names if name != key],
        )
        if isinstance(value, ModuleType) and _is_users_module(value.__name__)
        else value
        for key, value in values.items()
    }


def _is_users_module(name: str | None) -> bool:
    """Return whether a module is a notebook, a script, or a file that is not installed."""
    if not name or name.partition(".")[0] in _LIBRARIES:
        return False
    file = getattr(sys.modules.get(name), "__file__", None)
    return is_users_file(Path(file).resolve()) if file else name == "__main__"


def _referenced_names(code: CodeType) -> list[str]:
    """Return the global and attribute names that a code object and its nested code use."""
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for constant in nested for name in _referenced_names(constant))]


def _digests(helpers: dict[str, Path]) -> dict[str, str]:
    return {name: file_digest(path) for name, path in helpers.items()}


def _import_file(given: Path) -> ModuleType:
    """Import a Python file, and run it again only if it or a module that it imports has changed.

    When the file imports a module from its own folder, it gets that one, even if another module of
    the same name was imported earlier.
    """
    require(given.is_file(), f"There is no file {given}.")
    path = given.resolve()
    helpers = helper_files(path)
    digest = value_digest([str(path), file_digest(path), _digests(helpers)])
    earlier_digest, module, imported = _LOADED.get(path, (None, None, {}))
    if module is not None and earlier_digest == digest:
        sys.modules.update(imported)
        return module
    loaded_helpers = {
        id(helper) for _, _, modules in _LOADED.values() for helper in modules.values()
    }
    unload_helpers(
        helpers, [name for name in helpers if id(sys.modules.get(name)) in loaded_helpers]
    )
    # As a package of its folder, the file may also import its neighbours relatively.
    spec = importlib.util.spec_from_file_location(
        f"_tilt_hf_own_{digest[:16]}", path, submodule_search_locations=[str(path.parent)]
    )
    assert spec is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # This lets it import its neighbours, as a script can.
    try:
        with running_user_code(f"Importing {given} fails"):
            exec(compile(path.read_bytes(), given, "exec"), vars(module))
    except BaseException:
        digest = ""  # The next attempt then runs the file and its helper modules again.
        raise
    finally:
        sys.path.remove(str(path.parent))
        imported = {
            name: sys.modules[name]
            for name, file in helpers.items()
            if getattr(sys.modules.get(name), "__file__", None) == str(file)
        }
        _LOADED[path] = digest, module, imported
    return module


def _import_package(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise TiltError(
            f"Cannot import {name} ({error}). Install its package, or give its file, as in "
            "my_file.py:MyClass."
        ) from error
