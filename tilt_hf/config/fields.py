"""This module declares settings and checks their values.

A config is plain data. When a setting is given a Hugging Face object or a function, the config
stores a label such as `<DatasetDict>` and keeps the object separately. Objects are recognised by
the names of their classes, so that creating a config imports no Hugging Face library.
"""

import inspect
import os
import typing
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from tilt_hf.config.presets import Values
from tilt_hf.errors import TiltError, unknown_name

Function = TypeVar("Function", bound=Callable[..., object])
_STRICT = ConfigDict(strict=True, allow_inf_nan=False, str_min_length=1)
_MUST_BE = {  # The keys are the types of pydantic's errors.
    "int_type": "an integer",
    "bool_type": "true or false",
    "tuple_type": "a list",
    "greater_than_equal": "at least {ge:,}",
    "less_than_equal": "at most {le:,}",
} | dict.fromkeys(("string_type", "string_too_short", "string_unicode"), "a string")
_DATASETS = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
_MODELS = ("PreTrainedModel", "PreTrainedConfig")
_TOKENIZERS = ("PreTrainedTokenizerBase",)
# This maps a setting to the classes that it accepts, and to their description in an error message.
_ACCEPTED = {
    "source": (_DATASETS, "a Dataset or DatasetDict (streamed or not)"),
    "data": (_DATASETS, "a Dataset or DatasetDict (streamed or not)"),
    "model": (_MODELS, "a `transformers` model or config"),
    "architecture": (_MODELS, "a `transformers` model or config"),
    "grow_into": (_MODELS, "a `transformers` model or config"),
    "tokenizer": (_TOKENIZERS, "a `transformers` tokenizer"),
}
FUNCTIONS = ("compute_metrics", "preprocess_logits_for_metrics")


@dataclass(frozen=True)
class Rules:
    """These are the rules for a setting that pydantic does not check itself.

    Pydantic calls the object to add the allowed choices to the field's JSON schema.
    """

    choices: Collection[str]  # This may be a registry to which users add names later.
    identity: bool  # Whether the value is part of a run's identity. See `identity.py`.

    def __call__(self, schema: Values) -> None:
        if self.choices:
            schema.get("anyOf", [schema])[0]["enum"] = list(self.choices)


def setting(
    help: str,
    default: object = ...,
    *,
    choices: Collection[str] = (),
    identity: bool = True,
    **limits: Any,
) -> Any:
    """Declare a setting as a pydantic field, with its help text and `limits` such as `ge=1`.

    A setting without a default gets its value from the user or from the preset (a named set of
    defaults). With `identity=False`, the value is ignored when tilt_hf compares settings to decide
    whether two runs are the same.
    """
    return Field(default, description=help, json_schema_extra=Rules(choices, identity), **limits)


def setting_rules(field: FieldInfo) -> Rules:
    return typing.cast(Rules, field.json_schema_extra)


def value_type(field: FieldInfo) -> tuple[type, bool]:
    """Return a setting's item type (bool, int, float or str) and whether it takes a tuple."""
    text = str(field.annotation)
    item_type = next(kind for kind in (bool, float, int, str) if kind.__name__ in text)
    return item_type, "tuple" in text


class Options(BaseModel):
    """The base class of a group of settings, which `--help` lists under its `group_title`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def defaults(cls) -> Values:
        """Return each setting's default, with None for a setting that has no default."""
        fields = cls.model_fields.items()
        return {name: None if field.is_required() else field.default for name, field in fields}

    @classmethod
    def groups(cls) -> dict[str, list[str]]:
        """Return the names of the settings, keyed by the title of the class that declares them."""
        groups = {}
        for owner in cls.__mro__:
            names = [name for name in inspect.get_annotations(owner) if name in cls.model_fields]
            if names:
                groups[vars(owner).get("group_title", owner.__doc__)] = names
        return groups

    @classmethod
    def checked(cls, given: Mapping[str, object]) -> Values:
        """Validate the values that are not None, and return them in their declared types."""
        fields = cls.model_fields
        for name in sorted(given.keys() - fields.keys()):
            raise unknown_name("setting", name, fields)
        return {
            name: _check_value(name, fields[name], value)
            for name, value in given.items()
            if value is not None
        }


def _check_value(name: str, field: FieldInfo, value: object) -> object:
    if value_type(field)[1] and isinstance(value, str | int | float | np.generic):
        value = [value]
    try:
        value = _validator(field).validate_python(_to_plain_value(value))
    except ValidationError as error:
        problem = error.errors()[0]
        limits = {k: int(v) if v == int(v) else v for k, v in problem.get("ctx", {}).items()}
        requirement = _MUST_BE.get(problem["type"], "a number").format(**limits)
        raise TiltError(f"{name} must be {requirement}, not {problem['input']!r}.") from None
    if (choices := setting_rules(field).choices) and value not in choices:
        raise unknown_name(name, value, choices)
    return value


@cache
def _validator(field: FieldInfo) -> TypeAdapter[object]:
    kind: Any = Annotated[field.annotation, *field.metadata, None]
    return TypeAdapter(kind, config=_STRICT)


def _to_plain_value(value: object) -> object:
    """Convert sequences to tuples, paths to strings, and NumPy scalars to Python scalars."""
    if isinstance(value, list | tuple | range):
        return tuple(map(_to_plain_value, value))
    if isinstance(value, os.PathLike):  # A Path called "ptb" means a folder, not the built-in name.
        path = os.fspath(value)
        return path if Path(path).is_absolute() or path[0] in "~." else f"./{path}"
    return value.item() if isinstance(value, np.generic) else value


def objects_among(settings: Mapping[str, object]) -> dict[str, object]:
    """Return the settings that were given as Python objects, such as a dataset or a model.

    An object of a class that its setting does not accept raises an error.
    """
    objects: dict[str, object] = {}
    for name, value in settings.items():
        if value is None or isinstance(value, str | os.PathLike | type):
            continue
        if name in FUNCTIONS and callable(value):
            objects[name] = value
        elif name in _ACCEPTED:
            classes, description = _ACCEPTED[name]
            is_splits = classes is _DATASETS and isinstance(value, dict) and len(value) > 0
            parts = value.values() if is_splits and isinstance(value, dict) else [value]
            if not all(is_instance(part, *classes) for part in parts):
                raise TiltError(
                    f"{name} must be a name, a path or {description}, not {type(value).__name__}."
                    + _advice(value, classes)
                )
            objects[name] = value
    return objects


def is_instance(value: object, *class_names: str) -> bool:
    """Return whether `value` is of one of these classes of `datasets` or `transformers`."""
    return any(
        base.__name__ in class_names and base.__module__.startswith(("datasets", "transformers"))
        for base in type(value).__mro__
    )


def is_library_object(value: object) -> bool:
    """Return whether `value` is a dataset, a model, a config or a tokenizer."""
    return is_instance(value, *_DATASETS, *_MODELS, *_TOKENIZERS)


def object_label(value: object) -> str:
    """Return the label, such as `<Dataset>`, that replaces an object in configs and results."""
    name = getattr(value, "__name__", type(value).__name__)
    return f"<{name.strip('<>')}>"


def is_label(name: object) -> bool:
    """Return whether a recorded value is a label, such as `<Dataset>`, that replaced an object."""
    return isinstance(name, str) and name.startswith("<") and name.endswith(">")


def _advice(value: object, classes: tuple[str, ...]) -> str:
    """Return advice on converting `value` into one of the accepted `classes`, if there is any."""
    if classes is _DATASETS:
        return " Convert it with Dataset.from_list, from_dict, from_pandas or from_generator."
    if hasattr(value, "merge_and_unload"):
        return " Call its merge_and_unload() first."
    return ""


def with_config_signature(config: type[Options]) -> Callable[[Function], Function]:
    """Return a decorator that shows the fields of `config` in a function's signature.

    Python's `help` then lists each keyword, instead of only `**settings`.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        defaults = config.defaults()
        *parameters, variadic = signature.parameters.values()
        [keywords] = typing.get_args(variadic.annotation)
        parameters += [
            inspect.Parameter(
                name, variadic.KEYWORD_ONLY, default=defaults.get(name), annotation=kind
            )
            for name, kind in keywords.__annotations__.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=parameters)
        return function

    return decorate
