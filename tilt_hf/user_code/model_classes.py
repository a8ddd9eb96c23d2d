"""This module registers a user's own layer or model class, so that a config can name it."""

import ast
import inspect
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any, cast

import numpy as np

from tilt_hf.errors import TiltError, add_note, require
from tilt_hf.models.user_classes import MAIN_MODULE, USER_CLASSES, UserClass, versioned_name
from tilt_hf.user_code import code_digest, forget_given, import_path, is_import_path, load_class
from tilt_hf.user_code.helper_modules import helper_files

_MAIN_FILE = f"{MAIN_MODULE}.py"
_REFERENCE = re.compile(r"from ([\w.]+) import (\w+)  # [0-9a-f]{64}\n")


def register_layer(layer: type | str) -> str:
    """Make your own layer available to `TiltConfig` and to `from_pretrained` in this process.

    `pretrain`, `transfer` and studies do this themselves when the layer is their `encoder`.

    Args:
        layer: A subclass of `torch.nn.Module`, or its import path, such as `"layer.py:Layer"`.
            `layer(hidden_size, **options)` must build a module whose input and output both have the
            shape [batch, length, hidden_size].

    Returns:
        The name to give as a config's `encoder`. It changes whenever the layer's code does.

    Raises:
        TiltError: If the class cannot be found, is not a `torch.nn.Module`, or is a whole model.

    Examples:
        >>> from tilt_hf import TiltConfig, TiltForCausalLM, register_layer
        >>> name = register_layer("layer.py:MyLayer")
        >>> model = TiltForCausalLM(TiltConfig(encoder=name, vocab_size=105, hidden_size=64))
    """
    name = register_class(layer)
    bases = {base.__name__ for base in USER_CLASSES[name].definition.__mro__}
    class_name = name.partition("@")[0]
    require("Module" in bases, f"The layer {class_name} must be a subclass of torch.nn.Module.")
    require(
        "PreTrainedModel" not in bases,
        f"{class_name} is a whole model, and not a layer. Give it in the setting architecture "
        "instead of encoder.",
    )
    return name


def register_class(given: type | str) -> str:
    """Load a user's layer or model class, and return the name by which a config refers to it.

    The class's source code is recorded too.
    """
    address = str(import_path(given))
    require(
        is_import_path(address),
        f"{address} is not an import path. Name a class as in my_file.py:MyClass.",
    )
    location, _, class_name = address.rpartition(":")
    loaded = load_class(address)
    if loaded.kind.__module__ == "__main__":
        # A copy of a running script could not be loaded without running the whole script again.
        bases = [base for base in loaded.kind.__mro__ if base.__module__ == "__main__"]
        name = versioned_name(class_name, {"": "".join(map(code_digest, bases)).encode()})
        USER_CLASSES[name] = UserClass(loaded.kind, {})
        return name

    if location.endswith(".py"):
        file = Path(location).expanduser().resolve()
        files = {_MAIN_FILE: file.read_bytes()} | {
            helper.relative_to(file.parent).as_posix(): helper.read_bytes()
            for helper in helper_files(file).values()
        }
    else:  # The class is in a package, which must be installed wherever the checkpoint is loaded.
        files = _reference(address)
    name = versioned_name(class_name, files)
    if _is_stale(loaded.kind, name):
        require(
            location.endswith(".py"),
            f"{location} has changed since it was imported. Reload it, or start Python again.",
        )
        add_note(f"{file.name} has changed since {class_name} was imported, so it is read again.")
        forget_given(address)
        loaded = load_class(address)
    USER_CLASSES[name] = UserClass(loaded.kind, files)
    return name


def _reference(address: str) -> dict[str, bytes]:
    """Return the stub file that a checkpoint stores instead of an installed class's source code.

    The file has one line, which imports the class and records the digest of its code.
    """
    location, _, class_name = address.rpartition(":")
    line = f"from {location} import {class_name}  # {load_class(address).digest}\n"
    return {_MAIN_FILE: line.encode()}


def require_same_package(files: dict[str, bytes]) -> None:
    """Raise an error if a checkpoint uses an installed class whose code changed after training."""
    if match := _REFERENCE.fullmatch(files.get(_MAIN_FILE, b"").decode(errors="replace")):
        address = ":".join(match.groups())
        require(
            _reference(address) == files,
            f"The code of {address} has changed since this model was trained. Go back to that "
            "version of the package.",
        )


def _is_stale(definition: type, name: str) -> bool:
    """Return whether a class's source has been edited since the user imported the class."""
    if definition.__module__.startswith("_tilt_hf_") or name in USER_CLASSES:
        return False
    if any(known.definition is definition for known in USER_CLASSES.values()):
        return True
    file = getattr(sys.modules.get(definition.__module__), "__file__", None) or ""
    if not file.endswith(".py"):
        return False
    on_disk = set(_nested_code(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True)))
    methods = (
        member.__code__ for member in vars(definition).values() if isinstance(member, FunctionType)
    )
    return any(code.co_filename == file and code not in on_disk for code in methods)


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def is_from_a_script(address: str) -> bool:
    """Return whether a class was defined in a notebook or in the script that is running."""
    return is_import_path(address) and load_class(address).kind.__module__ == "__main__"


def parse_options(options: Iterable[str]) -> dict[str, Any]:
    """Read `NAME=VALUE` pairs. A value is a Python literal, `true` or `false`, or else a string."""
    values: dict[str, Any] = {}
    for option in options:
        name, equals, text = option.partition("=")
        require(
            equals and name.isidentifier(), f"encoder_options takes NAME=VALUE, not {option!r}."
        )
        try:
            value = ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
        except (ValueError, SyntaxError):
            value = text
        values[name] = _as_stored(name, value)
    return values


def format_options(options: Mapping[str, object]) -> list[str]:
    """Return the `NAME=VALUE` pairs from which `parse_options` reads these options."""
    return [f"{name}={_as_stored(name, value)!r}" for name, value in options.items()]


def _as_stored(name: str, value: object) -> Any:
    """Return a layer's keyword argument as a JSON config will store it, or raise an error."""
    if isinstance(value, list | tuple):
        return [_as_stored(name, item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _as_stored(name, item) for key, item in value.items()}
    value = value.item() if isinstance(value, np.generic) else value
    is_number = type(value) in (int, bool, float) and math.isfinite(cast(float, value))
    require(
        value is None or type(value) is str or is_number,
        f"A checkpoint's config cannot hold {value!r:.60} as the option {name}. Use strings, "
        "finite numbers, booleans, lists and dictionaries, or make it the default in your class.",
    )
    return value


def require_options_fit(layer: type, options: dict[str, Any], supplied: Iterable[str]) -> None:
    """Raise an error if `options` has an argument that the layer lacks, or omits a required one."""
    signature = inspect.signature(layer)
    supplied = [name for name in supplied if name in signature.parameters]
    try:
        signature.bind(0, **dict.fromkeys(supplied), **options)
    except TypeError as error:
        raise TiltError(
            f"{layer.__name__}{signature} cannot be built from hidden_size and the encoder_options "
            f"{options}: {error}."
        ) from None
