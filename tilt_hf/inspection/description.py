"""This module computes statistics that compare a made-up language with a corpus or a treebank."""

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
_EXAMPLES = 3
_EXAMPLE_WORDS = 12

Arc = tuple[int, int]  # the positions of its two ends, the earlier first
SentenceWithArcs = tuple[list[str], list[Arc]]


@dataclass(frozen=True)
class Description:
    """The statistics of a language, a corpus or a treebank, as `describe` returns them.

    An arc links two words of a sentence: a pair of brackets in a language, or a word and its head
    in a treebank. A corpus has no arcs. Each histogram is a `Counter` from a value to its
    frequency.

    Attributes:
        name: The name of the data.
        frequencies: The count of each distinct word, from the most frequent down.
        lengths: The histogram of sentence lengths.
        depths: The histogram of sentence depths. A sentence's depth is the largest number of arcs
            that pass over one gap between words.
        arc_lengths: The histogram of the distances between an arc's two ends.
        crossings: The histogram of how many other arcs each arc crosses.
        examples: A few sentences, each as its words and its arcs.
    """

    name: str
    frequencies: list[int]
    lengths: Counter[int]
    depths: Counter[int]
    arc_lengths: Counter[int]
    crossings: Counter[int]
    examples: list[SentenceWithArcs]

    def summary(self) -> dict[str, float | None]:
        """Return the main statistics by name, with None for those that do not apply to the data."""
        words = sum(self.frequencies)
        arcs = self.arc_lengths.total()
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
    """Compute word, length and dependency statistics of a language, a corpus or a treebank.

    Sentences of any length count in a corpus. In a treebank, every arc counts except the root's.

    Args:
        source: A language's name or class, or the name or path of a corpus or a CoNLL-U treebank.
        num_sentences: How many sentences to measure, from the start of the training data.
        **given: A language's settings, such as `vocab_size`, or the settings for reading a corpus,
            such as `tokenization`.

    Returns:
        A `Description` with histograms of the sentence lengths, depths, arc lengths and crossings.
            Its `summary()` method returns the main statistics as a dictionary.

    Raises:
        TiltError: If the source cannot be read or has no sentences, or if a setting is invalid or
            does not apply to it.

    Examples:
        >>> from tilt_hf import describe
        >>> describe("zipf_nesting_dependency", num_sentences=100).summary()["crossed arcs (%)"]
        0.0
    """
    name = str(import_path(source))
    settings: Values = {key: value for key, value in given.items() if value is not None}
    checked_number("num_sentences", num_sentences, int, 1)
    if is_language(name):
        language = get_language(name, **settings)
        rows = language.rows("train", 0, num_sentences)
        with_arcs = (
            (row["text"].split(" "), [(i, j) for i, j in enumerate(row["partner"]) if j > i])
            for row in rows
        )
        return _measure(language.address, with_arcs)
    if _is_treebank(name):
        read_settings = {
            key: settings.pop(key) for key in ("encoding", *SPLIT_SETTINGS) if key in settings
        }
        options = ReadOptions.of(CorpusOptions(**CorpusOptions.checked(read_settings)))
        treebank = treebank_data(name, options)
        require(
            not settings,
            f"{name} is a treebank, so these settings do not apply to it: {', '.join(settings)}. "
            "Remove them.",
        )
        parts = next(iter(treebank.parts.values()))  # the training split, if it has one
        trees = islice((tree for part in parts for tree in trees_of(part, options)), num_sentences)
        return _measure(
            treebank.name,
            (
                (
                    tree.forms,
                    [(min(i, h - 1), max(i, h - 1)) for i, h in enumerate(tree.heads) if h],
                )
                for tree in trees
            ),
        )
    corpus = CorpusOptions(
        **CorpusOptions.checked({"min_length": 1, "max_length": MAX_LENGTH} | settings)
    )
    text = TextReader.find(name, ReadOptions.of(corpus))
    sentences = SentenceOptions.of(text, corpus, num_sentences).sentences(text, CorpusStats())
    return _measure(
        text.source.name,
        ((sentence.split(" "), []) for sentence in islice(sentences, num_sentences)),
    )


def _is_treebank(name: str) -> bool:
    if name in NAMED_DATA:
        return NAMED_DATA[name].task is PARSE
    path = Path(name).expanduser()
    return any(
        file_suffix(file) == ".conllu" for file in (path.rglob("*") if path.is_dir() else [path])
    )


def _measure(name: str, sentences: Iterable[SentenceWithArcs]) -> Description:
    words: Counter[str] = Counter()
    lengths, depths, arc_lengths, crossings = (Counter[int]() for _ in range(4))
    first_sentences: list[SentenceWithArcs] = []
    for forms, arcs in sentences:
        words.update(forms)
        lengths[len(forms)] += 1
        if len(first_sentences) < 200:
            first_sentences.append((forms, arcs))
        left, right = np.array(arcs, int).reshape(-1, 2).T
        opened, closed = (np.bincount(ends, minlength=len(forms)) for ends in (left, right))
        depths[int(np.cumsum(opened - closed).max())] += 1
        arc_lengths.update((right - left).tolist())
        starts_inside = (left[:, None] < left) & (left < right[:, None]) & (right[:, None] < right)
        crossings.update((starts_inside.sum(0) + starts_inside.sum(1)).tolist())
    require(words, f"{name} is empty: it has no sentences to describe.")
    examples = nsmallest(
        _EXAMPLES, first_sentences, lambda sentence: abs(len(sentence[0]) - _EXAMPLE_WORDS)
    )
    frequencies = sorted(words.values(), reverse=True)
    return Description(name, frequencies, lengths, depths, arc_lengths, crossings, examples)


def _mean(counts: Counter[int]) -> float | None:
    return fmean(counts, counts.values()) if counts else None
