"""Checks that a language or a task generates data that is valid and reproducible."""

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

_SAMPLE_SIZE = 200
_RANDOMNESS_ADVICE = (
    "Take all randomness from the `dice` argument, and keep no state from one call to the next."
)


def loads_as_task(name: str) -> bool:
    """Return whether `name` refers to a classification task rather than a language.

    If the name refers to a user's class, this imports the class.
    """
    if is_import_path(name) and len(split_mixture(name)) == 1:
        return issubclass(load_class(name).kind, NilmTask)
    return name in NILM_TASKS


def check_contract(made: str | type[Language] | type[NilmTask], **settings: object) -> None:
    """Check that a language or a classification task generates valid and reproducible data.

    The class must give the same rows every time, whatever the size or the order of the batches, and
    different rows under a different seed. A language's token ids must be in its vocabulary, and if
    word A names word B as its partner, then B must name A. A task's labels must agree with its
    `solve` method.

    Args:
        made: What to check: a subclass of `Language` or `NilmTask`, a string of the form
            `"FILE.py:Class"`, or the name of a built-in language or task.
        **settings: The settings of the language, such as `vocab_size`. A task takes only `seed`.

    Returns:
        None, if every check passes.

    Raises:
        TiltError: If a check fails. The message says which one.

    Examples:
        >>> from tilt_hf import check_contract
        >>> check_contract("dyck", vocab_size=20)
    """
    name = str(import_path(made))
    if loads_as_task(name):
        _check_task(name, checked_number("seed", settings.pop("seed", 0), int, 0))
        require(
            not settings,
            f"{name} is a classification task, whose only setting is seed. Remove "
            f"{', '.join(settings)}.",
        )
    else:
        _check_language(name, settings)


def _check_language(name: str, settings: Json) -> None:
    def new_language(**changes: object) -> Language:
        return get_language(name, **settings | changes)

    language = new_language()
    _check_ranges(name, language, language.sentences("train", 0, _SAMPLE_SIZE))
    rows = language.rows("train", 0, _SAMPLE_SIZE)
    for instance in (language, new_language()):
        require(
            rows == instance.rows("train", 0, _SAMPLE_SIZE),
            f"The language {name} is not deterministic: the same call gave different sentences "
            f"when it was repeated. {_RANDOMNESS_ADVICE}",
        )
    batched_language = new_language()
    for start, stop in ((150, _SAMPLE_SIZE), (7, 150), (1, 7), (0, 1)):
        require(
            rows[start:stop] == batched_language.rows("train", start, stop),
            f"The sentences of the language {name} depend on the batch in which they are "
            f"generated. {_RANDOMNESS_ADVICE}",
        )
    other_seed = new_language(seed=language.settings.seed + 1).rows("train", 0, _SAMPLE_SIZE)
    require(
        rows not in (other_seed, language.rows("test", 0, _SAMPLE_SIZE)),
        f"The language {name} gives the same sentences under another seed or in another split. "
        f"{_RANDOMNESS_ADVICE}",
    )


def _check_ranges(name: str, language: Language, sentences: Sentences) -> None:
    ids = sentences.ids
    partner = sentences.partner
    require(
        ids.values.min() >= FIRST_WORD_ID
        and ids.values.max() < FIRST_WORD_ID + len(language.words),
        f"The language {name} gives token ids outside its vocabulary. Every id must stand for an "
        "entry of its `words`.",
    )
    require(
        len(ids) == _SAMPLE_SIZE
        and 1 <= ids.lengths.min() <= ids.lengths.max() <= language.longest,
        f"The language {name} must generate exactly one sentence for each row, and each sentence "
        f"must have 1 to {language.longest} words. If longer sentences are intended, set "
        "`longest` on the class.",
    )
    paired = np.flatnonzero(partner != -1)
    positions = ids.positions[paired]
    partner_positions = partner[paired]
    is_in_sentence = (
        (partner_positions >= 0)
        & (partner_positions != positions)
        & (partner_positions < np.repeat(ids.lengths, ids.lengths)[paired])
    )
    require(
        is_in_sentence.all()
        and (partner[paired - positions + partner_positions] == positions).all(),
        f"The language {name} gives invalid partner positions. If a word names another word of "
        "its sentence as its partner, that word must name it back. Use -1 for a word without a "
        "partner.",
    )


def _check_task(name: str, seed: int) -> None:
    # Generating the rows also checks each label against the task's `solve`.
    rows = NilmExamples(name, seed).rows("train", 0, _SAMPLE_SIZE)
    again = NilmExamples(name, seed)
    again.rows("test", 0, _SAMPLE_SIZE // 10)
    require(
        rows == again.rows("train", 0, 7) + again.rows("train", 7, _SAMPLE_SIZE),
        f"The task {name} is not deterministic: the same seed gave different examples. "
        f"{_RANDOMNESS_ADVICE}",
    )
    inputs = [
        {row["input"] for row in sample}
        for sample in (rows, NilmExamples(name, seed + 1).rows("train", 0, _SAMPLE_SIZE))
    ]
    require(
        inputs[0] != inputs[1],
        f"The task {name} gives the same inputs under another seed. {_RANDOMNESS_ADVICE}",
    )
