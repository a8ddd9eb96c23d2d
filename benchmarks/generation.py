"""Times the generation of languages on one core, against simple algorithms and pptrain."""

import importlib.util
import random
import sys
from collections.abc import Iterator
from itertools import accumulate

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.measure import Options, Ratio, Work, rates
from tests.oracles.languages import PlainLanguage
from tilt_hf.synthetic.registry import LANGUAGES, get_language


def ours(name: str, count: int) -> Work:
    """Return work that generates `count` sentences of a language, and counts their tokens."""
    language = get_language(name)
    return lambda i: len(language.sentences("train", i * count, (i + 1) * count).ids.values)


def oracle(name: str, count: int = 2000) -> Work:
    plain = PlainLanguage(name)
    return lambda i: sum(len(plain.sentence(i * count + offset)[0]) for offset in range(count))


def bare_loop(count: int = 5000) -> Work:
    """Return work that generates nested brackets in a plain loop, with one random generator."""
    generator, words = random.Random(0), range(16_000)
    totals = list(accumulate(1 / rank for rank in range(1, 16_001)))
    lengths = get_language("zipf").sentences("train", 0, count).ids.lengths.tolist()

    def sentence(length: int) -> int:
        waiting = generator.choices(
            words, cum_weights=totals, k=length // 2 + generator.getrandbits(1)
        )
        ids, partner, opened = [], [], []
        while waiting or opened:
            if waiting and (not opened or generator.random() < 0.4):
                opened.append(len(ids))
                ids.append(2 * waiting.pop())
                partner.append(-1)
            else:
                partner.append(head := opened.pop())
                partner[head] = len(ids)
                ids.append(ids[head] + 1)
        return len(ids)

    return lambda _: sum(map(sentence, lengths))


def softmax_and_choice(count: int = 500) -> Work:
    generator, lengths = np.random.default_rng(0), get_language("zipf").sentences("train", 0, count)
    vectors = generator.standard_normal((32_000, 10))

    def sentence(length: int) -> int:
        weights = np.exp(vectors @ generator.standard_normal(10))
        return len(generator.choice(len(vectors), length, p=weights / weights.sum()))

    return lambda _: sum(map(sentence, lengths.ids.lengths))


def pptrain_dyck(count: int = 1000) -> Work:
    from pptrain.tasks.dyck import DyckConfig, DyckTaskFamily

    config = DyckConfig(num_bracket_types=16_000, min_pairs=3, max_pairs=21, max_depth=8)
    task, generator = DyckTaskFamily(config), np.random.default_rng(0)
    return lambda _: sum(
        len(task.execute_task(task.sample_task(generator)).payload) for _ in range(count)
    )


def run(options: Options) -> Iterator[Ratio]:
    def compare(name: str, count: int, against: str, theirs: Work, target: float | None) -> Ratio:
        with threadpool_limits(1):
            speed = rates(2 * options.rounds, ours=ours(name, count), theirs=theirs).values()
        return Ratio(name, against, *speed, "tokens/s", target)

    for name in LANGUAGES:
        if name.startswith(("uniform_", "zipf_")):
            yield compare(name, 64_000, "the same sentences, one at a time", oracle(name), 50)
    yield compare("zipf_nesting_dependency", 64_000, "a bare loop over `random`", bare_loop(), 50)
    if importlib.util.find_spec("pptrain"):
        yield compare("dyck", 64_000, "pptrain's Dyck generator", pptrain_dyck(), 1)
    else:
        print("The row against pptrain needs `pip install pptrain`.", file=sys.stderr)
    yield compare("log_linear", 4000, "a softmax and choice a sentence", softmax_and_choice(), 10)
