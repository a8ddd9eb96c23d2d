"""`describe`: the statistics by which a language is like, or unlike, a treebank."""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from heapq import nsmallest
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Unpack, overload

import numpy as np

from tilt_hf.config.data_options import SPLIT_SETTINGS
from tilt_hf.config.keywords import DescribeKeywords
from tilt_hf.config.presets import Values
from tilt_hf.config.pretrain import CorpusOptions
from tilt_hf.config.tasks import PARSE
from tilt_hf.data.files.named import NAMED_DATA
from tilt_hf.data.files.resolve import ReadOptions
from tilt_hf.data.files.text import TextReader
from tilt_hf.data.files.treebank import treebank_data, trees_of
from tilt_hf.data.text.sentences import CorpusStats, SentenceOptions
from tilt_hf.errors import checked_number, require
from tilt_hf.reading import file_suffix
from tilt_hf.synthetic.language import Language
from tilt_hf.synthetic.lengths import MAX_LENGTH
from tilt_hf.synthetic.registry import get_language, is_language
from tilt_hf.user_code import import_path

SENTENCES = 10_000
_FITTED_RANKS = 1000
_EXAMPLES, _EXAMPLE_WORDS = 3, 12

Arc = tuple[int, int]  # the positions of its two ends, the earlier first
SentenceWithArcs = tuple[list[str], list[Arc]]


@dataclass(frozen=True)
class Description:
    """Each histogram counts by value. A corpus has no arcs, and so no depth."""

    name: str
    frequencies: list[int]  # of the words, the commonest first
    lengths: Counter[int]
    depths: Counter[int]  # of sentences: the most arcs that pass over one gap between words
    arc_lengths: Counter[int]
    crossings: Counter[int]  # of arcs: how many others each crosses
    examples: list[SentenceWithArcs]

    def summary(self) -> dict[str, float | None]:
        words, arcs = sum(self.frequencies), self.arc_lengths.total()
        shares = np.array(self.frequencies) / words
        top = np.log(shares[:_FITTED_RANKS])
        slope = np.polyfit(np.log(np.arange(len(top)) + 1), top, 1)[0] if len(top) > 1 else None
        return {
            "sentences": self.lengths.total(),
            "distinct words": len(shares),
            "rank-frequency slope": slope and float(slope),
            "word entropy (bits)": float(-(shares * np.log2(shares)).sum()),
            "mean length": _mean(self.lengths),
            "arcs for each word": arcs / words if arcs else None,
            "mean depth": _mean(self.depths) if arcs else None,
            "mean arc length": _mean(self.arc_lengths),
            "adjacent arcs (%)": 100 * self.arc_lengths[1] / arcs if arcs else None,
            "crossed arcs (%)": 100 * (1 - self.crossings[0] / arcs) if arcs else None,
        }


@overload
def describe(
    source: str | os.PathLike[str], *, num_sentences: int = ..., **given: Unpack[DescribeKeywords]
) -> Description: ...


@overload
def describe(
    source: type[Language], *, num_sentences: int = ..., **given: object
) -> Description: ...


def describe(source: object, *, num_sentences: int = SENTENCES, **given: object) -> Description:
    """Measure the first sentences of a language, a corpus or a treebank. See its `summary()`.

    The keywords are a language's, or a corpus's such as `tokenization`. Of a corpus, sentences of
    any length count. Of a treebank, every arc counts but the root's.
    """
    name = str(import_path(source))
    settings: Values = {key: value for key, value in given.items() if value is not None}
    checked_number("num_sentences", num_sentences, int, 1)
    if is_language(name):
        language = get_language(name, **settings)
        rows = language.rows("train", 0, num_sentences)
        made = (
            (r["text"].split(" "), [(i, j) for i, j in enumerate(r["partner"]) if j > i])
            for r in rows
        )
        return _measured(language.address, made)
    if _is_treebank(name):
        reading = {
            key: settings.pop(key) for key in ("encoding", *SPLIT_SETTINGS) if key in settings
        }
        options = ReadOptions.of(CorpusOptions(**CorpusOptions.checked(reading)))
        treebank = treebank_data(name, options)
        require(not settings, f"{name} is a treebank, so it has no use for {', '.join(settings)}.")
        parts = next(iter(treebank.parts.values()))  # the training split, if it has one
        trees = islice((tree for part in parts for tree in trees_of(part, options)), num_sentences)
        return _measured(
            treebank.name,
            (
                (t.forms, [(min(i, h - 1), max(i, h - 1)) for i, h in enumerate(t.heads) if h])
                for t in trees
            ),
        )
    corpus = CorpusOptions(
        **CorpusOptions.checked({"min_length": 1, "max_length": MAX_LENGTH} | settings)
    )
    text = TextReader.find(name, ReadOptions.of(corpus))
    sentences = SentenceOptions.of(text, corpus, num_sentences).sentences(text, CorpusStats())
    return _measured(
        text.source.name, ((one.split(" "), []) for one in islice(sentences, num_sentences))
    )


def _is_treebank(name: str) -> bool:
    if name in NAMED_DATA:
        return NAMED_DATA[name].task is PARSE
    path = Path(name).expanduser()
    return any(
        file_suffix(file) == ".conllu" for file in (path.rglob("*") if path.is_dir() else [path])
    )


def _measured(name: str, sentences: Iterable[SentenceWithArcs]) -> Description:
    words: Counter[str] = Counter()
    lengths, depths, arc_lengths, crossings = (Counter[int]() for _ in range(4))
    early: list[SentenceWithArcs] = []
    for forms, arcs in sentences:
        words.update(forms)
        lengths[len(forms)] += 1
        if len(early) < 200:
            early.append((forms, arcs))
        left, right = np.array(arcs, int).reshape(-1, 2).T
        opened, closed = (np.bincount(ends, minlength=len(forms)) for ends in (left, right))
        depths[int(np.cumsum(opened - closed).max())] += 1
        arc_lengths.update((right - left).tolist())
        starts_inside = (left[:, None] < left) & (left < right[:, None]) & (right[:, None] < right)
        crossings.update((starts_inside.sum(0) + starts_inside.sum(1)).tolist())
    require(words, f"{name} is empty: it holds no sentences.")
    examples = nsmallest(_EXAMPLES, early, lambda one: abs(len(one[0]) - _EXAMPLE_WORDS))
    frequencies = sorted(words.values(), reverse=True)
    return Description(name, frequencies, lengths, depths, arc_lengths, crossings, examples)


def _mean(counts: Counter[int]) -> float | None:
    return fmean(counts, counts.values()) if counts else None
