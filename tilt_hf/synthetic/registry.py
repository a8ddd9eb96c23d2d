"""The languages by name, and the other ways to name one: a grammar, a class or a mixture."""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from tilt_hf import own_code
from tilt_hf.config.perturbations import check_perturbation
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.errors import TiltError, checked_number, require, unknown_name
from tilt_hf.reading import suffix
from tilt_hf.storage import Json, value_digest
from tilt_hf.synthetic.arrangements import Arrangement, CrossSerial, Flat, Nesting, Queue, Shuffle
from tilt_hf.synthetic.combining import Mixture, Packed
from tilt_hf.synthetic.curriculum import Copying
from tilt_hf.synthetic.dynamics import CellularAutomata, RandomRnns
from tilt_hf.synthetic.formal import Markov, Repetition, dyck
from tilt_hf.synthetic.grammar import Grammar
from tilt_hf.synthetic.grammar_files import SUFFIXES
from tilt_hf.synthetic.language import Language, LanguageSettings, config_name
from tilt_hf.synthetic.lessons import Phrases, PreviousWord, Repeats
from tilt_hf.synthetic.paper_languages import Bracketed, Unstructured
from tilt_hf.synthetic.perturbations import Perturbed
from tilt_hf.synthetic.procedural import PROCEDURES, Procedural
from tilt_hf.synthetic.samplers import LogLinear, Sampler, Uniform, Zipf
from tilt_hf.synthetic.word_order import WordOrder

DEFAULT_LANGUAGE = "zipf_nesting_dependency"
FULL = "_full"  # the suffix of a dataset config at the paper's size
LANGUAGE_SETTINGS = tuple(f.name for f in fields(LanguageSettings) if f.name != "options")

_SAMPLERS: tuple[type[Sampler], ...] = (Uniform, Zipf, LogLinear)
_ARRANGEMENTS: tuple[type[Arrangement], ...] = (Flat, Nesting)
_BRACKETED: list[tuple[type[Sampler], type[Arrangement], str]] = [
    *product(_SAMPLERS, _ARRANGEMENTS, ("parenthesis", "dependency")),
    (Zipf, Queue, "dependency"),
]


def _markov_topics(settings: LanguageSettings) -> Language:
    """Its two parts share the vocabulary's size."""
    require(settings.vocab_size >= 4, "markov_topics needs a vocab_size of 4 or more.")
    paired = settings.vocab_size // 4 * 2
    sizes = {"markov": settings.vocab_size - paired, "log_linear_nesting_dependency": paired}
    parts = [(1.0, _single(name, replace(settings, vocab_size=n))) for name, n in sizes.items()]
    language = Mixture(parts, settings)
    language.description = "half Markov chains, half nested pairs drawn from one topic a sentence"
    language.sha256 = None  # its name identifies it
    return language


LANGUAGES: dict[str, Callable[[LanguageSettings], Language]] = {
    **{sampler.name: partial(Unstructured, sampler) for sampler in _SAMPLERS},
    **{
        f"{sampler.name}_{arrangement.name}_{style}": partial(
            Bracketed, sampler, arrangement, style
        )
        for sampler, arrangement, style in _BRACKETED
    },
    "dyck": partial(dyck, Nesting),
    "shuffle_dyck": partial(dyck, Shuffle),
    "copy": partial(Repetition, False),
    "reverse": partial(Repetition, True),
    "cross_serial": partial(Bracketed, Zipf, CrossSerial, "dependency"),
    "markov": Markov,
    "markov_topics": _markov_topics,
}
USUAL = list(LANGUAGES)  # which are published unless others are named
LANGUAGES |= {
    "copying": Copying,
    "previous_word": PreviousWord,
    "repeats": Repeats,
    "phrases": Phrases,
    **{f"procedural_{name}": partial(Procedural, name) for name in PROCEDURES},
    "cellular_automata": CellularAutomata,
    "random_rnns": RandomRnns,
    "word_order": WordOrder,
}


def is_language(name: str) -> bool:
    """Whether `name` stands for a language, and not for a corpus. No code is run to find out."""
    if name.removesuffix(FULL) in LANGUAGES or suffix(Path(name)) in SUFFIXES:
        return True
    return ("+" in name or own_code.is_import_path(name)) and not os.path.exists(name)  # noqa: PTH110


def mixed_parts(name: str) -> list[tuple[str, str]]:
    """The weight and the name of each part of `3*dyck+copy`, as they are written."""
    if "+" not in name or os.path.exists(own_code.file_of(name)):  # noqa: PTH110
        return [("", name)]
    parts = (part.rpartition("*") for part in name.split("+"))
    return [(weight.strip(), part.strip()) for weight, _, part in parts]


def get_language(name: str | type[Language], **settings: Any) -> Language:
    """The language `name`. A setting that is None keeps its default."""
    name, own = str(own_code.import_path(name)), {}
    perturb, window = settings.pop("perturb", None), settings.pop("window", None)
    check_perturbation(perturb, window)
    for option in settings.pop("language_options", None) or ():
        key, _, value = option.partition("=")
        own[key] = value
    own |= {key: settings.pop(key) for key in list(settings) if key not in LANGUAGE_SETTINGS}
    declared = declared_options(name) if own else {}
    for key in own.keys() - declared.keys():
        raise unknown_name("language setting", key, [*declared, *LANGUAGE_SETTINGS])
    given = LanguageSettings(**{key: v for key, v in settings.items() if v is not None})
    parts = [(_weight(weight), _single(part, given, own)) for weight, part in mixed_parts(name)]
    language = parts[0][1] if len(parts) == 1 else Mixture(parts, given)
    require_used(
        language, {key: settings.get(key) for key in ("max_depth", "successors", "switches")}
    )
    language = Packed(language, given.pack_length) if given.pack_length else language
    return Perturbed(language, perturb, window) if perturb else language


def declared_options(name: str) -> Json:
    """The settings of the user's classes in `name`, with their defaults. It loads those classes."""
    addresses = (part for _, part in mixed_parts(name) if own_code.is_import_path(part))
    kinds = (own_code.load_class(address).kind for address in addresses)
    return {key: v for kind in kinds for key, v in getattr(kind, "options", {}).items()}


def _option(name: str, value: object, default: object) -> object:
    """`value`, which may be the text of a flag, as the type of its default."""
    if isinstance(default, str):
        return str(value)
    if isinstance(default, bool):
        require(
            str(value).lower() in ("true", "false"), f"{name} must be true or false, not {value!r}."
        )
        return str(value).lower() == "true"
    require(isinstance(default, int | float), f"The default of {name} must be a number or text.")
    kind: type = type(default)
    with suppress(ValueError):
        value = kind(value) if isinstance(value, str) else value
    return checked_number(name, value, kind, -math.inf)


def require_used(language: Language, settings: Json) -> None:
    for key, value in settings.items():
        require(
            value is None or key in language.uses,
            f"{key} changes nothing in {language.address}. Leave it unset.",
        )


def _weight(text: str) -> float:
    try:
        weight = float(text or 1)
    except ValueError:
        weight = math.nan
    require(0 < weight < 1e9, f"{text!r} is not a weight above 0. Write a mixture as 3*dyck+copy.")
    return weight


def _single(name: str, settings: LanguageSettings, options: Json | None = None) -> Language:
    if (plain := name.removesuffix(FULL)) in LANGUAGES:
        language = LANGUAGES[plain](settings)
        language.identity()  # checks the lengths
        language.name = language.address = plain
        return language
    if suffix(Path(name)) in SUFFIXES:
        return Grammar(Path(name).expanduser(), settings)
    if not own_code.is_import_path(name):
        raise unknown_name("language", name, LANGUAGES)
    own = own_code.load_class(name)
    require(issubclass(own.kind, Language), f"{name} is not a subclass of tilt_hf.Language.")
    defaults, given = getattr(own.kind, "options", {}), options or {}
    for key in defaults.keys() & PretrainConfig.model_fields.keys():
        raise TiltError(
            f"{own.kind.__name__} cannot have the option {key}: tilt_hf has a setting of that name."
        )
    chosen = {key: _option(key, given.get(key, value), value) for key, value in defaults.items()}
    language = own.kind(replace(settings, options=chosen))
    language.name = config_name(language.name or own.kind.__name__)
    language.description = language.description or own.summary
    # The class in memory may be older than its file, or depend on others, so its output counts too.
    made = language.sentences("train", 0, own_code.SAMPLE)
    sample = [made.ids.tolist(), made.partner.tolist()]
    language.address, language.helpers_sha256 = own.address, own.helpers_sha256
    language.sha256 = value_digest([own.sha256, language.words, sample])
    return language
