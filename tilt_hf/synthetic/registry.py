"""The languages by name."""

from collections.abc import Callable
from dataclasses import fields
from functools import partial
from itertools import product
from typing import Any

from tilt_hf.errors import unknown_name
from tilt_hf.synthetic.arrangements import Arrangement, Flat, Nesting, Queue
from tilt_hf.synthetic.language import Language, LanguageSettings
from tilt_hf.synthetic.samplers import LogLinear, Sampler, Uniform, Zipf
from tilt_hf.synthetic.tilt_languages import Bracketed, Unstructured

DEFAULT_LANGUAGE = "zipf_nesting_dependency"
LANGUAGE_SETTINGS = tuple(field.name for field in fields(LanguageSettings))

_SAMPLERS: tuple[type[Sampler], ...] = (Uniform, Zipf, LogLinear)
_ARRANGEMENTS: tuple[type[Arrangement], ...] = (Flat, Nesting)
_BRACKETED: list[tuple[type[Sampler], type[Arrangement], str]] = [
    *product(_SAMPLERS, _ARRANGEMENTS, ("parenthesis", "dependency")),
    (Zipf, Queue, "dependency"),
]
LANGUAGES: dict[str, Callable[[LanguageSettings], Language]] = {
    **{sampler.name: partial(Unstructured, sampler) for sampler in _SAMPLERS},
    **{
        f"{sampler.name}_{arrangement.name}_{style}": partial(
            Bracketed, sampler, arrangement, style
        )
        for sampler, arrangement, style in _BRACKETED
    },
}


def get_language(name: str, **settings: Any) -> Language:
    """The language `name`. A setting that is None keeps its default."""
    if name not in LANGUAGES:
        raise unknown_name("language", name, LANGUAGES)
    for key in settings:
        if key not in LANGUAGE_SETTINGS:
            raise unknown_name("language setting", key, LANGUAGE_SETTINGS)
    given = {key: value for key, value in settings.items() if value is not None}
    return LANGUAGES[name](LanguageSettings(**given))
