"""A user's own language or task, by its import path: `my_file.py:Class` or `my.package:Class`.

Loading one runs the user's code. So whatever reads such a path from a file that a stranger may have
written must first ask `refers_to_code`, and have the user's permission.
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
from tilt_hf.user_code.helper_modules import forget, helper_files, is_users_file

_ADDRESS = re.compile(r"(.+\.py|[^\W\d][\w.]*):([^\W\d]\w*)")
SAMPLE = 50  # rows that enter a class's digest
NO_HELPERS = "none"
# A base class from one of these is no part of the user's code.
_LIBRARIES = ("tilt_hf", "builtins", "abc", "torch", "transformers", "huggingface_hub")
_LOADED: dict[Path, tuple[str, ModuleType, dict[str, ModuleType]]] = {}  # by file, as _from_file
_GIVEN: dict[str, type] = {}  # classes that came as objects, and so need no second import


@dataclass(frozen=True)
class LoadedClass:
    kind: type
    address: str  # with no local folder in it
    sha256: str  # of the file that holds it
    helpers_sha256: str  # of the user's modules that it imports

    @property
    def digest(self) -> str:
        return value_digest([self.sha256, self.helpers_sha256])

    @property
    def summary(self) -> str:
        return (self.kind.__doc__ or self.kind.__name__).strip().split("\n")[0]


@dataclass(frozen=True)
class UserCode:
    """Where a user's own task or control is defined.

    Both values are None if only its description is known, from a stored run or study.
    """

    sha256: str | None = None  # of its code
    file: str | None = None  # that registers it, unless it was defined in a notebook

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
    """Return a digest of what a function or a class does: its code and the values that it names.

    It also takes a `functools.partial`, a bound method, or another object that can be called.
    """
    if isinstance(value, partial):
        arguments = _compiled([value.args, value.keywords], "", set())
        return value_digest([code_digest(value.func), arguments])
    if isinstance(value, MethodType):
        return value_digest([value.__name__, code_digest(value.__self__)])
    if isinstance(value, type | FunctionType):
        return value_digest(_compiled(value, value.__module__, set()))
    return value_digest([code_digest(type(value)), _compiled(_arguments_of(value), "", set())])


def _arguments_of(instance: object) -> dict[str, object]:
    """Return the attributes that are named after the arguments of the object's constructor.

    Its other attributes are state, which changes as it is used.
    """
    names = inspect.signature(type(instance).__init__).parameters
    attributes = getattr(instance, "__dict__", {})
    return {name: attributes[name] for name in names if name in attributes}


def load_file(file: str) -> None:
    """Run a user's Python file, once for each version of it."""
    _from_file(Path(file).expanduser())


def is_import_path(name: str) -> bool:
    return bool(_ADDRESS.fullmatch(name))


def strip_class_name(name: str) -> str:
    """`name` without its class, if it is an import path."""
    return name.rpartition(":")[0] if is_import_path(name) else name


def public_address(name: str) -> str:
    """With no local folder in it."""
    home, _, own = name.rpartition(":")
    return f"./{Path(home).name}:{own}" if home.endswith(".py") else name


def refers_to_code(name: str) -> bool:
    """Whether using `name`, which may be a mixture, could import anything."""
    return any(is_import_path(part.strip()) for part in (name, *re.split("[+*]", name)))


def import_path(given: object) -> object:
    """Return the import path of a class or function, by which other processes can load it.

    Any other value is returned as it is.
    """
    if not isinstance(given, type | FunctionType):
        return given
    require(
        given.__qualname__ == given.__name__ and given.__name__.isidentifier(),
        f"{given.__qualname__} must be at the top level of its file, for any process to find it.",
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
    """Make `load_class` read this class from its file, though it once came as an object."""
    _GIVEN.pop(address, None)


def load_class(address: str) -> LoadedClass:
    home, _, name = address.rpartition(":")
    is_file = home.endswith(".py")
    kind = _GIVEN.get(address)
    if kind is None:
        module = _from_file(Path(home).expanduser()) if is_file else _from_package(home)
        classes = {key: value for key, value in vars(module).items() if isinstance(value, type)}
        if name not in classes:
            raise unknown_name(f"class of {home}", name, classes)
        kind = classes[name]
    digests, helpers = [], []
    for base in kind.__mro__:
        if base.__module__.partition(".")[0] in _LIBRARIES:
            continue
        try:
            file = Path(inspect.getfile(base)).resolve(strict=True)
        except (OSError, TypeError):  # as in a notebook
            digests.append(value_digest(_compiled(base, base.__module__, set())))
        else:
            digests.append(file_digest(file))
            helpers.append(_digests(helper_files(file, base.__module__)))
    of_helpers = value_digest(helpers) if any(helpers) else NO_HELPERS
    return LoadedClass(kind, public_address(address), value_digest([name, digests]), of_helpers)


def load_function(address: str) -> LoadedClass:
    """A function of a file or a package. It is the result's `kind`."""
    home, _, name = address.rpartition(":")
    is_file = home.endswith(".py")
    module = _from_file(Path(home).expanduser()) if is_file else _from_package(home)
    found: dict[str, Any] = {k: v for k, v in vars(module).items() if isinstance(v, FunctionType)}
    if name not in found:
        raise unknown_name(f"function of {home}", name, found)
    file = Path(inspect.getfile(module)).resolve()
    helpers = value_digest(_digests(helper_files(file, module.__name__)))
    return LoadedClass(
        found[name], public_address(address), value_digest([name, file_digest(file)]), helpers
    )


def _compiled(value: object, module: str, seen: set[int]) -> object:
    """What stands for the source of a class with no file: its bytecode, and the values it names."""
    value = getattr(value, "fget", None) or getattr(value, "__func__", value)
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, _compiled(value.co_consts, module, seen)]
    if isinstance(value, list | tuple | set | frozenset | dict):
        items = value.items() if isinstance(value, dict) else value
        parts = [_compiled(item, module, seen) for item in items]
        return sorted(parts, key=str) if isinstance(value, set | frozenset) else parts
    if id(value) in seen:
        return getattr(value, "__qualname__", type(value).__qualname__)
    if not isinstance(value, type | FunctionType):
        return _described(value, module, seen)
    if value.__module__ != module and not _is_users_module(value.__module__):
        return value.__qualname__
    seen.add(id(value))
    module = value.__module__
    if isinstance(value, type):
        members = {k: v for k, v in vars(value).items() if not k.startswith("__") or callable(v)}
        bases = [base for base in value.__bases__ if _is_users_module(base.__module__)]
        return _compiled(members | ({"__bases__": bases} if bases else {}), module, seen)
    names = _names(value.__code__)
    named = {name: value.__globals__[name] for name in names if name in value.__globals__}
    cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
    captured = {name: cell.cell_contents for name, cell in cells if name != "__class__"}
    parts = [value.__code__, value.__defaults__, _with_members(named, names)]
    parts += filter(None, [_with_members(captured, names), value.__kwdefaults__])
    return _compiled(parts, module, seen)


def _described(value: Any, module: str, seen: set[int]) -> object:
    """Return what stands for a value that is neither a container, a class nor a function."""
    if isinstance(value, partial):
        return _compiled([value.func, value.args, value.keywords], module, seen)
    wrapped = getattr(value, "__wrapped__", None)  # as under `functools.cache`
    if isinstance(wrapped, FunctionType) and _is_users_module(wrapped.__module__):
        return _compiled(wrapped, module, seen)
    text = re.sub(" at 0x[0-9a-f]+", "", repr(value))
    if "..." in text and hasattr(value, "tolist"):  # a large array, of which it shows only the ends
        return value_digest(repr(value.tolist()))
    if _is_users_module(type(value).__module__):
        seen.add(id(value))
        return _compiled([text, type(value), _arguments_of(value)], module, seen)
    return text


def _with_members(values: dict[str, object], names: list[str]) -> dict[str, object]:
    """Replace each module of the user's by those of its members that are among `names`."""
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


def _names(code: CodeType) -> list[str]:
    inner = (one for one in code.co_consts if isinstance(one, CodeType))
    return [*code.co_names, *(name for one in inner for name in _names(one))]


def _digests(helpers: dict[str, Path]) -> dict[str, str]:
    return {name: file_digest(path) for name, path in helpers.items()}


def _from_file(given: Path) -> ModuleType:
    """Run once for each content of the file and its helpers, and with its own helpers only."""
    require(given.is_file(), f"There is no file {given}.")
    path = given.resolve()
    helpers = helper_files(path)
    content = value_digest([str(path), file_digest(path), _digests(helpers)])
    earlier, module, imported = _LOADED.get(path, (None, None, {}))
    if module is not None and earlier == content:
        sys.modules.update(imported)
        return module
    ours = {id(one) for _, _, modules in _LOADED.values() for one in modules.values()}
    forget(helpers, [name for name in helpers if id(sys.modules.get(name)) in ours])
    # As a package of its folder, the file may also import its neighbours relatively.
    spec = importlib.util.spec_from_file_location(
        f"_tilt_hf_own_{content[:16]}", path, submodule_search_locations=[str(path.parent)]
    )
    assert spec is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as for a script
    try:
        with running_user_code(f"Importing {given} fails"):
            exec(compile(path.read_bytes(), given, "exec"), vars(module))
    except BaseException:
        content = ""  # so that the next try runs it again, and its helpers too
        raise
    finally:
        sys.path.remove(str(path.parent))
        imported = {
            name: sys.modules[name]
            for name, file in helpers.items()
            if getattr(sys.modules.get(name), "__file__", None) == str(file)
        }
        _LOADED[path] = content, module, imported
    return module


def _from_package(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise TiltError(
            f"Cannot import {name} ({error}). Install its package, or give its file, as in "
            "my_file.py:MyClass."
        ) from error
