"""How a setting is declared, and how its value is checked.

A config is plain data, so it shows a Hugging Face object or a function as a label such as
`<DatasetDict>`, and keeps the object beside it. Objects are recognised by the names of their
classes, so that making a config imports no Hugging Face library.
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
_MUST_BE = {  # by the type of pydantic's error
    "int_type": "a whole number",
    "bool_type": "true or false",
    "tuple_type": "a list",
    "greater_than_equal": "at least {ge:,}",
    "less_than_equal": "at most {le:,}",
} | dict.fromkeys(("string_type", "string_too_short", "string_unicode"), "a string")
_DATASETS = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")
_MODELS = ("PreTrainedModel", "PreTrainedConfig")
_TOKENIZERS = ("PreTrainedTokenizerBase",)
# For each setting: the classes that it takes, and how an error message describes them.
_ACCEPTED = {
    "source": (_DATASETS, "a Dataset or DatasetDict of `datasets`, which may be streamed"),
    "data": (_DATASETS, "a Dataset or DatasetDict of `datasets`, which may be streamed"),
    "model": (_MODELS, "a model or config of `transformers`"),
    "architecture": (_MODELS, "a model or config of `transformers`"),
    "grow_into": (_MODELS, "a model or config of `transformers`"),
    "tokenizer": (_TOKENIZERS, "a tokenizer of `transformers`"),
}
FUNCTIONS = ("compute_metrics", "preprocess_logits_for_metrics")


@dataclass(frozen=True)
class Rules:
    """What pydantic does not check. It calls this to finish a field's JSON schema."""

    choices: Collection[str]  # which may be a registry that grows
    identity: bool  # see `identity.py`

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
    """A field with pydantic's `limits`. One with no default comes from the preset or the user."""
    return Field(default, description=help, json_schema_extra=Rules(choices, identity), **limits)


def setting_rules(field: FieldInfo) -> Rules:
    return typing.cast(Rules, field.json_schema_extra)


def value_type(field: FieldInfo) -> tuple[type, bool]:
    """Of one value (bool, int, float or str), and whether the setting is a tuple of them."""
    text = str(field.annotation)
    return next(kind for kind in (bool, float, int, str) if kind.__name__ in text), "tuple" in text


class Options(BaseModel):
    """A group of settings. Its title in the help is its `group_title`, or else its docstring."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @classmethod
    def defaults(cls) -> Values:
        """With None for those that have none."""
        return {n: None if f.is_required() else f.default for n, f in cls.model_fields.items()}

    @classmethod
    def groups(cls) -> dict[str, list[str]]:
        """Its settings, under the title of the class that declares them."""
        found = {}
        for owner in cls.__mro__:
            if names := [
                name for name in inspect.get_annotations(owner) if name in cls.model_fields
            ]:
                found[vars(owner).get("group_title", owner.__doc__)] = names
        return found

    @classmethod
    def checked(cls, given: Mapping[str, object]) -> Values:
        """Those of the values that are not None, each as the type that its setting declares."""
        fields = cls.model_fields
        for name in sorted(given.keys() - fields.keys()):
            raise unknown_name("setting", name, fields)
        return {n: _checked(n, fields[n], v) for n, v in given.items() if v is not None}


def _checked(name: str, field: FieldInfo, value: object) -> object:
    if value_type(field)[1] and isinstance(value, str | int | float | np.generic):
        value = [value]
    try:
        value = _adapter(field).validate_python(_plain(value))
    except ValidationError as error:
        first = error.errors()[0]
        limits = {k: int(v) if v == int(v) else v for k, v in first.get("ctx", {}).items()}
        wanted = _MUST_BE.get(first["type"], "a number").format(**limits)
        raise TiltError(f"{name} must be {wanted}, not {first['input']!r}.") from None
    if (choices := setting_rules(field).choices) and value not in choices:
        raise unknown_name(name, value, choices)
    return value


@cache
def _adapter(field: FieldInfo) -> TypeAdapter[object]:
    kind: Any = Annotated[field.annotation, *field.metadata, None]
    return TypeAdapter(kind, config=_STRICT)


def _plain(value: object) -> object:
    if isinstance(value, list | tuple | range):
        return tuple(map(_plain, value))
    if isinstance(value, os.PathLike):  # a folder called "ptb" or "random" is still a folder
        path = os.fspath(value)
        return path if Path(path).is_absolute() or path[0] in "~." else f"./{path}"
    return value.item() if isinstance(value, np.generic) else value


def objects_among(settings: Mapping[str, object]) -> dict[str, object]:
    """Return the settings whose values are objects, and refuse an object of the wrong kind."""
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
    """Return what stands for an object in a config, in results and in messages."""
    name = getattr(value, "__name__", type(value).__name__)
    return f"<{name.strip('<>')}>"


def is_label(name: object) -> bool:
    """Return whether a recorded setting stands for an object."""
    return isinstance(name, str) and name.startswith("<") and name.endswith(">")


def _advice(value: object, classes: tuple[str, ...]) -> str:
    if classes is _DATASETS:
        return " Dataset.from_list, from_dict, from_pandas or from_generator makes one."
    if hasattr(value, "merge_and_unload"):
        return " Call its merge_and_unload() first."
    return ""


def with_config_signature(config: type[Options]) -> Callable[[Function], Function]:
    """Makes `help` list the keywords that a function's `**settings` stands for."""

    def decorate(function: Function) -> Function:
        signature, usual = inspect.signature(function), config.defaults()
        *named, rest = signature.parameters.values()
        [keywords] = typing.get_args(rest.annotation)
        named += [
            inspect.Parameter(name, rest.KEYWORD_ONLY, default=usual.get(name), annotation=kind)
            for name, kind in keywords.__annotations__.items()
        ]
        vars(function)["__signature__"] = signature.replace(parameters=named)
        return function

    return decorate
