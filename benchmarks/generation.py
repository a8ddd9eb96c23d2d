"""Generating the bracket languages on one core, against the tests' oracle."""

from collections.abc import Iterator

from benchmarks.measure import Ratio, rates
from tests.oracles.languages import PlainLanguage
from tilt_hf.synthetic.registry import LANGUAGES, get_language

_FAST, _PLAIN = 64_000, 2000  # sentences a round


def compare(name: str, rounds: int) -> Ratio:
    language, oracle = get_language(name), PlainLanguage(name)

    def fast(index: int) -> int:
        return len(language.sentences("train", index * _FAST, (index + 1) * _FAST))

    def plain(index: int) -> int:
        return len([oracle.sentence(index * _FAST + offset) for offset in range(_PLAIN)])

    speed = rates(2 * rounds, fast=fast, plain=plain).values()
    return Ratio(name, "one sentence at a time", *speed, "sentences/s", 30)


def run(rounds: int) -> Iterator[Ratio]:
    for name in LANGUAGES:
        if name.startswith(("uniform_", "zipf_")):
            yield compare(name, rounds)
