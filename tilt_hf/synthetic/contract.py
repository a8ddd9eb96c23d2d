"""`check_contract`: what tilt_hf relies on in a language or a task."""

import numpy as np

from tilt_hf.errors import checked_number, require
from tilt_hf.storage import Json
from tilt_hf.synthetic.language import Language, Sentences
from tilt_hf.synthetic.nilm.examples import NilmExamples
from tilt_hf.synthetic.nilm.registry import NILM_TASKS
from tilt_hf.synthetic.nilm.task import NilmTask
from tilt_hf.synthetic.registry import get_language, split_mixture
from tilt_hf.tokens import FIRST_WORD_ID
from tilt_hf.user_code import import_path, is_import_path, load_class

_SAMPLE = 200
_CURE = "Take all randomness from the dice, and keep no state from one call to the next."


def loads_as_task(name: str) -> bool:
    """Whether `name` is a task, and not a language. To find out, a user's class is loaded."""
    if is_import_path(name) and len(split_mixture(name)) == 1:
        return issubclass(load_class(name).kind, NilmTask)
    return name in NILM_TASKS


def check_contract(made: str | type[Language] | type[NilmTask], **settings: object) -> None:
    """Raise `TiltError` unless a language or a task keeps the promises that runs rely on.

    It must give the same rows every time, whatever the batch size or order, and other rows under
    another seed. A language's ids must be in range and its partners mutual. A task's labels must
    be those of its own `solve`. `made` is a class, its address or a name.
    """
    name = str(import_path(made))
    if loads_as_task(name):
        _check_task(name, checked_number("seed", settings.pop("seed", 0), int, 0))
        require(not settings, f"{name} is a task, so it has no use for {', '.join(settings)}.")
    else:
        _check_language(name, settings)


def _check_language(name: str, settings: Json) -> None:
    def fresh(**changes: object) -> Language:
        return get_language(name, **settings | changes)

    language = fresh()
    _check_ranges(name, language, language.sentences("train", 0, _SAMPLE))
    rows = language.rows("train", 0, _SAMPLE)
    for again in (language, fresh()):
        require(
            rows == again.rows("train", 0, _SAMPLE),
            f"{name} is not deterministic: the same call gave other sentences. {_CURE}",
        )
    pieces = fresh()
    for start, stop in ((150, _SAMPLE), (7, 150), (1, 7), (0, 1)):
        require(
            rows[start:stop] == pieces.rows("train", start, stop),
            f"The sentences of {name} depend on the batch that they are made in. {_CURE}",
        )
    other_seed = fresh(seed=language.settings.seed + 1).rows("train", 0, _SAMPLE)
    require(
        rows not in (other_seed, language.rows("test", 0, _SAMPLE)),
        f"{name} gives the same sentences under another seed or in another split. {_CURE}",
    )


def _check_ranges(name: str, language: Language, sentences: Sentences) -> None:
    ids, partner = sentences.ids, sentences.partner
    require(
        ids.values.min() >= FIRST_WORD_ID
        and ids.values.max() < FIRST_WORD_ID + len(language.words),
        f"{name} gives ids outside its vocabulary.",
    )
    require(
        len(ids) == _SAMPLE and 1 <= ids.lengths.min() <= ids.lengths.max() <= language.longest,
        f"{name} must give one sentence of 1 to {language.longest} words for each index.",
    )
    paired = np.flatnonzero(partner != -1)
    here, there = ids.positions[paired], partner[paired]
    inside = (there >= 0) & (there != here) & (there < np.repeat(ids.lengths, ids.lengths)[paired])
    require(
        inside.all() and (partner[paired - here + there] == here).all(),
        f"In {name}, a word's partner must be -1, or another word whose partner it is.",
    )


def _check_task(name: str, seed: int) -> None:
    rows = NilmExamples(name, seed).rows("train", 0, _SAMPLE)  # which checks each label
    again = NilmExamples(name, seed)
    again.rows("test", 0, _SAMPLE // 10)
    require(
        rows == again.rows("train", 0, 7) + again.rows("train", 7, _SAMPLE),
        f"{name} is not deterministic: the same seed gave other examples. {_CURE}",
    )
    inputs = [
        {row["input"] for row in made}
        for made in (rows, NilmExamples(name, seed + 1).rows("train", 0, _SAMPLE))
    ]
    require(inputs[0] != inputs[1], f"{name} gives the same inputs under another seed. {_CURE}")
