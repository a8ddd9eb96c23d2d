"""Builds a language from its name, a grammar file, a user's class or a mixture of those."""

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from tilt_hf import user_code
from tilt_hf.config.perturbations import check_perturbation
from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.errors import TiltError, checked_number, require, unknown_name
from tilt_hf.reading import file_suffix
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
from tilt_hf.synthetic.recall import MultiQueryRecall, NoisyRecall, SelectiveCopying
from tilt_hf.synthetic.recurring import Recurring
from tilt_hf.synthetic.samplers import LogLinear, Sampler, Uniform, Zipf
from tilt_hf.synthetic.sequence_task import SequenceTask
from tilt_hf.synthetic.state_tracking import CycleNavigation, ModularArithmetic, ParityCheck
from tilt_hf.synthetic.word_order import WordOrder

DEFAULT_LANGUAGE = "zipf_nesting_dependency"
# A dataset config with this suffix has the paper's 12.8 million training sentences.
FULL = "_full"
LANGUAGE_SETTINGS = tuple(f.name for f in fields(LanguageSettings) if f.name != "options")

_SAMPLERS: tuple[type[Sampler], ...] = (Uniform, Zipf, LogLinear)
_ARRANGEMENTS: tuple[type[Arrangement], ...] = (Flat, Nesting)
_BRACKETED: list[tuple[type[Sampler], type[Arrangement], str]] = [
    *product(_SAMPLERS, _ARRANGEMENTS, ("parenthesis", "dependency")),
    (Zipf, Queue, "dependency"),
]


def _markov_topics(settings: LanguageSettings) -> Language:
    """Build markov_topics, which mixes Markov chain sentences with sentences of nested brackets.

    Each of the two kinds of sentence gets about half of the vocabulary.
    """
    require(
        settings.vocab_size >= 4,
        f"The language markov_topics needs a vocab_size of at least 4, not {settings.vocab_size}.",
    )
    paired = settings.vocab_size // 4 * 2
    sizes = {"markov": settings.vocab_size - paired, "log_linear_nesting_dependency": paired}
    parts = [(1.0, _built_in(name, replace(settings, vocab_size=n))) for name, n in sizes.items()]
    language = Mixture(parts, settings)
    language.description = "half Markov chains, half nested pairs with one topic for each sentence"
    # A built-in language is identified by its name, so it needs no digest.
    language.sha256 = None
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
# These languages are published when a user does not name any.
PUBLISHED_NAMES = list(LANGUAGES)
SEQUENCE_TASKS: dict[str, type[SequenceTask]] = {
    task.name: task
    for task in (
        MultiQueryRecall,
        NoisyRecall,
        SelectiveCopying,
        ParityCheck,
        CycleNavigation,
        ModularArithmetic,
    )
}
LANGUAGES |= {
    "copying": Copying,
    "previous_word": PreviousWord,
    "repeats": Repeats,
    "phrases": Phrases,
    "recurring": Recurring,
    **{f"procedural_{name}": partial(Procedural, name) for name in PROCEDURES},
    "cellular_automata": CellularAutomata,
    "random_rnns": RandomRnns,
    "word_order": WordOrder,
    **SEQUENCE_TASKS,
}


def is_language(name: str) -> bool:
    """Return whether `name` is a language and not a corpus, without running any user's code."""
    if name.removesuffix(FULL) in LANGUAGES or file_suffix(Path(name)) in SUFFIXES:
        return True
    return ("+" in name or user_code.is_import_path(name)) and not os.path.exists(name)  # noqa: PTH110


def split_mixture(name: str) -> list[tuple[str, str]]:
    """Split a mixture of languages such as `3*dyck+copy` into each one's weight and name."""
    if "+" not in name or os.path.exists(user_code.strip_class_name(name)):  # noqa: PTH110
        return [("", name)]
    parts = (part.rpartition("*") for part in name.split("+"))
    return [(weight.strip(), part.strip()) for weight, _, part in parts]


def get_language(name: str | type[Language], **settings: Any) -> Language:
    """Build a language.

    Args:
        name: A built-in language, a mixture, a grammar file, a class, or `"FILE.py:Class"`.
        settings: The fields of `LanguageSettings`, `perturb`, `window`, and the options that the
            language declares. Options may also be given as `language_options=["NAME=VALUE"]`.
            A setting that is None keeps its default.

    Returns:
        The language, packed and perturbed if the settings ask for that.

    Raises:
        TiltError: If the name or a setting is unknown, or a value is impossible.

    Examples:
        >>> get_language("mqar", lengths=128).chance_level
        0.000244140625
    """
    name = str(user_code.import_path(name))
    perturb = settings.pop("perturb", None)
    window = settings.pop("window", None)
    check_perturbation(perturb, window)

    options: Json = {}
    for option in settings.pop("language_options", None) or ():
        key, _, value = option.partition("=")
        options[key] = value
    options |= {key: settings.pop(key) for key in list(settings) if key not in LANGUAGE_SETTINGS}
    declared = declared_options(name) if options else {}
    for key in options.keys() - declared.keys():
        raise unknown_name("language setting", key, [*declared, *LANGUAGE_SETTINGS])

    given = {key: value for key, value in settings.items() if value is not None}
    shared = LanguageSettings(**given)
    parts = [
        (_parse_weight(weight), _build_unmixed(part, given, options))
        for weight, part in split_mixture(name)
    ]
    language = parts[0][1] if len(parts) == 1 else Mixture(parts, shared)
    require_used(
        language, {key: settings.get(key) for key in ("max_depth", "successors", "switches")}
    )
    if shared.pack_length:
        _require_whole_problems([part for _, part in parts], shared.pack_length)
        language = Packed(language, shared.pack_length)
    return Perturbed(language, perturb, window) if perturb else language


def _require_whole_problems(parts: list[Language], pack_length: int) -> None:
    """Raise an error if a task's example may be longer than `pack_length`.

    Cutting such an example to that length would remove its answers.
    """
    for part in parts:
        require(
            not isinstance(part, SequenceTask) or part.longest <= pack_length,
            f"A problem of {part.name} has up to {part.longest:,} tokens, so pack_length "
            f"{pack_length:,} would cut off its answers. Raise pack_length, or shorten lengths.",
        )


def declared_options(name: str) -> Json:
    """Return the extra settings (options) that a language declares, with their defaults.

    For a mixture, they come from all of its languages. This imports any user's class that `name`
    refers to.
    """
    declared: Json = {}
    for _, part in split_mixture(name):
        if task := SEQUENCE_TASKS.get(part.removesuffix(FULL)):
            declared |= task.options
        elif user_code.is_import_path(part):
            declared |= getattr(user_code.load_class(part).kind, "options", {})
    return declared


def _chosen_options(defaults: Mapping[str, Any], given: Json) -> Json:
    """Return a value for each declared option: the given one, or else its default."""
    return {
        key: _convert_option(key, given.get(key, value), value) for key, value in defaults.items()
    }


def _convert_option(name: str, value: object, default: object) -> object:
    """Convert an option's value, which a flag gives as a string, to the type of its default."""
    if isinstance(default, str):
        return str(value)
    if isinstance(default, bool):
        require(
            str(value).lower() in ("true", "false"), f"{name} must be true or false, not {value!r}."
        )
        return str(value).lower() == "true"
    require(
        isinstance(default, int | float),
        f"The default of the language option {name} must be a number, a string or a boolean, not "
        f"{default!r}.",
    )
    kind: type = type(default)
    with suppress(ValueError):
        value = kind(value) if isinstance(value, str) else value
    return checked_number(name, value, kind, -math.inf)


def require_used(language: Language, settings: Json) -> None:
    """Raise an error if one of `settings` is set but has no effect on `language`."""
    for key, value in settings.items():
        require(
            value is None or key in language.uses,
            f"The setting {key} has no effect on the language {language.address}. Leave it unset.",
        )


def _parse_weight(text: str) -> float:
    try:
        weight = float(text or 1)
    except ValueError:
        weight = math.nan
    require(
        0 < weight < 1e9,
        f"The weight {text!r} in a mixture of languages must be a positive number below a "
        "billion. Write a mixture as in 3*dyck+copy.",
    )
    return weight


def _build_unmixed(name: str, given: Json, options: Json) -> Language:
    """Build a language that is not a mixture, from the settings and options that were given."""
    plain_name = name.removesuffix(FULL)
    if task := SEQUENCE_TASKS.get(plain_name):
        chosen = _chosen_options(task.options, options)
        settings = LanguageSettings(**{**task.published_settings, **given}, options=chosen)
        return _built_in(plain_name, settings)
    settings = LanguageSettings(**given)
    if plain_name in LANGUAGES:
        return _built_in(plain_name, settings)
    if file_suffix(Path(name)) in SUFFIXES:
        return Grammar(Path(name).expanduser(), settings)
    if not user_code.is_import_path(name):
        raise unknown_name("language", name, LANGUAGES)
    return _from_users_class(name, settings, options)


def _built_in(name: str, settings: LanguageSettings) -> Language:
    language = LANGUAGES[name](settings)
    # Computing the identity validates the settings that restrict the lengths.
    language.identity()
    language.name = language.address = name
    return language


def _from_users_class(address: str, settings: LanguageSettings, options: Json) -> Language:
    loaded = user_code.load_class(address)
    require(issubclass(loaded.kind, Language), f"{address} is not a subclass of tilt_hf.Language.")
    class_name = loaded.kind.__name__
    defaults = getattr(loaded.kind, "options", {})
    for key in defaults.keys() & PretrainConfig.model_fields.keys():
        raise TiltError(
            f"The language {class_name} declares the option {key}, but tilt_hf already has a "
            "setting of that name. Rename the option."
        )
    language = loaded.kind(replace(settings, options=_chosen_options(defaults, options)))
    language.name = config_name(language.name or class_name)
    language.description = language.description or loaded.summary
    # The digest also covers a sample of the output, because the class in memory may be older than
    # its file or may depend on other code.
    sentences = language.sentences("train", 0, user_code.SAMPLE)
    sample = [sentences.ids.tolist(), sentences.partner.tolist()]
    language.address = loaded.address
    language.helpers_sha256 = loaded.helpers_sha256
    language.sha256 = value_digest([loaded.sha256, language.words, sample])
    return language
