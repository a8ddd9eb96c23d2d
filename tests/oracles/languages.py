"""This module holds slow, simple reference implementations of the languages.

The paper's languages are made one sentence at a time, from the same random bits. The sequence
tasks have solvers, which see only the words before the position that they answer for.
"""

import math
from bisect import bisect_right
from itertools import accumulate
from statistics import NormalDist

import numpy as np

from tilt_hf.seeding import stream_key
from tilt_hf.synthetic.language import LanguageSettings
from tilt_hf.synthetic.registry import LANGUAGES

PAPERS = [name for name in LANGUAGES if name.startswith(("uniform", "zipf", "log_linear"))]


def bounds(weights):
    totals = list(accumulate(weights))
    return [int(total / totals[-1] * 2**32) for total in totals]


def read_row(key, width, index):
    blocks = math.ceil(width / 8)
    words = np.random.Philox(key=key, counter=index * blocks).random_raw(4 * blocks)
    return words.astype("<u8").view("<u4")[:width].tolist()


def normal(draw):
    return round(NormalDist().inv_cdf((draw + 0.5) / 2**32) * 256) / 256


class PlainLanguage:
    def __init__(self, name, split="train", **settings):
        self.settings = settings = LanguageSettings(**settings)
        self.sampler, *rest = name.replace("log_linear", "log-linear").split("_")
        self.arrangement, self.style = rest or (None, None)
        self.size = settings.vocab_size // 2 if rest else settings.vocab_size
        purposes = ("length", "types", "order", "topic")
        self.keys = {purpose: stream_key(settings.seed, split, purpose) for purpose in purposes}
        self.lengths = list(settings.length_counts)
        self.length_bounds = bounds(settings.length_counts.values())
        self.zipf = bounds(1 / rank**settings.zipf_exponent for rank in range(1, self.size + 1))
        if self.sampler == "log-linear":
            key = stream_key(settings.seed, "word vectors")
            rows = [read_row(key, 10, word) for word in range(self.size)]
            self.vectors = np.array([[normal(draw) for draw in row] for row in rows])

    def sentence(self, index):
        """Return a sentence's token ids, and the position of each token's matching bracket."""
        length_draw, coin = read_row(self.keys["length"], 2, index)
        length = self.lengths[bisect_right(self.length_bounds, length_draw)]
        if self.arrangement is None:
            return [5 + word for word in self.types(index, length, self.lengths[-1])], [-1] * length

        max_count = self.lengths[-1] // 2 + 1
        waiting = self.types(index, length // 2 + (coin < 2**31), max_count)
        ids = []
        partner = []
        opened = []
        for draw in read_row(self.keys["order"], 2 * max_count, index)[: 2 * len(waiting)]:
            closed = self.pair_to_close(draw, opened, len(waiting))
            if closed is None:
                word = waiting.pop(0)
                opened.append((len(ids), word))
                partner.append(None)
            else:
                position, word = closed
                partner[position] = len(ids)
                partner.append(position)
            ids.append(
                5 + (2 * word + (closed is not None) if self.style == "dependency" else word)
            )
        return ids, partner

    def pair_to_close(self, draw, opened, left):
        if self.arrangement == "flat":
            choice = draw * (left + len(opened)) >> 32
            if choice >= len(opened):
                return None
            opened[choice], opened[-1] = opened[-1], opened[choice]
            return opened.pop()
        if not opened or (left and draw < round(self.settings.open_probability * 2**32)):
            return None
        return opened.pop(-1 if self.arrangement == "nesting" else 0)

    def types(self, index, count, max_count):
        draws = read_row(self.keys["types"], max_count, index)[:count]
        if self.sampler == "uniform":
            return [draw * self.size >> 32 for draw in draws]
        if self.sampler == "zipf":
            return [bisect_right(self.zipf, draw) for draw in draws]
        topic = [normal(draw) for draw in read_row(self.keys["topic"], 10, index)]
        totals = np.cumsum(np.exp(self.vectors @ topic))
        return np.searchsorted(totals / totals[-1], np.array(draws) / 2**32, "right").tolist()


def solve_recall(read, **options):
    """Return the word that followed the first occurrence of the last key, if there was one."""
    key = read[-1]
    if key.startswith("k") and key in read[:-1]:
        return read[read.index(key) + 1]
    return None


def solve_selective_copying(read, **options):
    if "#" not in read:
        return None
    mark = read.index("#")
    return [word for word in read[:mark] if word != "_"][len(read) - mark - 1]


def solve_parity(read):
    if read[-1] != "=":
        return None
    return "odd" if read.count("1") % 2 else "even"


def solve_cycle(read, cycle_length):
    if read[-1] != "=":
        return None
    return str((read.count("+1") - read.count("-1")) % cycle_length)


def solve_arithmetic(read, modulus):
    if read[-1] != "=":
        return None
    return str(eval(" ".join(read[:-1])) % modulus)


SOLVERS = {
    "mqar": solve_recall,
    "noisy_recall": solve_recall,
    "selective_copying": solve_selective_copying,
    "parity_check": solve_parity,
    "cycle_navigation": solve_cycle,
    "modular_arithmetic": solve_arithmetic,
}
