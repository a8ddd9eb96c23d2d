"""The sentences of a natural corpus: tokenized, filtered by length, and counted."""

import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import chain, islice
from typing import Unpack

from tqdm import tqdm

from tilt_hf.config.fields import with_config_signature
from tilt_hf.config.keywords import CorpusKeywords
from tilt_hf.config.pretrain import USUAL_LENGTHS, CorpusOptions
from tilt_hf.data.files.layout import UNSPLIT
from tilt_hf.data.files.resolve import Data, ReadOptions
from tilt_hf.data.files.text import Passage, TextReader
from tilt_hf.data.store import cached_build
from tilt_hf.data.text.segmenting import Segmenter, guess_tokenization
from tilt_hf.errors import require
from tilt_hf.reading import digest_texts

_SAMPLE_PASSAGES, _SAMPLE_CHARACTERS = 500, 2000  # from which the tokenization is guessed
_FIRST_CHUNK, _LARGEST_CHUNK = 50_000, 2_000_000  # characters that are tokenized at once
_STREAMED_FOR_LENGTHS = 100_000
_MESSAGE_LENGTHS = USUAL_LENGTHS | {"min_length": 1}


def segment_passages(
    passages: Iterable[Passage], segmenter: Segmenter
) -> Iterator[tuple[Passage, list[str]]]:
    """Yield each passage with its sentences, and tokenize little more than is asked for.

    A sentence crosses only the line ends of wrapped text. Moses and MeCab are slow, so their work
    is cached in chunks. A longer run, or one that was interrupted, then goes on from there.
    """
    if segmenter.tokenization == "given":
        yield from ((one, [" ".join(line.split()) for line in one.lines()]) for one in passages)
        return
    rules = [asdict(segmenter), segmenter.versions()]
    for chunk in _chunks(passages):
        by_passage = [passage.lines() for passage in chunk]
        by_line = iter(_cached_sentences(list(chain(*by_passage)), segmenter, rules))
        for passage, lines in zip(chunk, by_passage, strict=True):
            yield passage, list(chain.from_iterable(islice(by_line, len(lines))))


def _cached_sentences(lines: list[str], segmenter: Segmenter, rules: object) -> list[list[str]]:
    key = [rules, digest_texts(lines)]
    return cached_build("sentences", key, lambda _: {"lines": segmenter.on_all_cores(lines)})[1][
        "lines"
    ]


def _chunks(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    chunk, size, wanted = [], 0, _FIRST_CHUNK
    for passage in passages:
        chunk.append(passage)
        if (size := size + len(passage.text)) >= wanted:
            yield chunk
            chunk, size, wanted = [], 0, min(wanted * 3 // 2, _LARGEST_CHUNK)
    if chunk:
        yield chunk


@dataclass
class CorpusStats:
    """What became of every sentence that was read."""

    kept: int = 0
    too_short: int = 0
    too_long: int = 0
    split: int = 0
    kept_words: int = 0
    dropped_words: int = 0
    tokenization: str = ""
    versions: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        cut = f", {self.split:,} long ones split" if self.split else ""
        return (
            f"{self.kept:,} sentences kept, {self.too_short:,} too short, {self.too_long:,} too "
            f"long{cut} (tokenization: {self.tokenization})"
        )


@dataclass(frozen=True)
class SentenceOptions:
    """All that decides which sentences a text gives.

    Attributes:
        limit: How many sentences to keep, or None for all.
        is_sample: Whether those are drawn from all over running text, and are not its start.
    """

    tokenization: str
    language: str
    min_length: int
    max_length: int
    split_long: bool
    limit: int | None
    has_usual_lengths: bool = True
    is_sample: bool = False

    @classmethod
    def of(cls, text: TextReader, settings: CorpusOptions, needed: int) -> "SentenceOptions":
        """Resolve the settings. `needed` sentences are taken from a stream, unless they say."""
        usual = _MESSAGE_LENGTHS if text.has_messages else USUAL_LENGTHS
        low, high = (getattr(settings, name) or value for name, value in usual.items())
        require(low <= high, f"min_length {low} is above max_length {high}.")
        return cls(
            text.tokenization if settings.tokenization == "auto" else settings.tokenization,
            settings.language or text.language,
            low,
            high,
            settings.split_long,
            settings.num_sentences or (needed if text.source.hub else None),
            (low, high) == (*usual.values(),),
        )

    def sentences(self, text: TextReader, stats: CorpusStats) -> Iterator[str]:
        """Yield those of the training split, or of all of a text that has no splits."""
        parts = text.source.parts
        read = text.read(parts.get(UNSPLIT) or parts.get("train") or next(iter(parts.values())))
        by_passage = self.by_passage(text.source.name, (passage for _, passage in read), stats)
        return chain.from_iterable(sentences for _, sentences in by_passage)

    def tokenization_of(self, passages: Iterable[Passage]) -> str:
        """Return the tokenization, which is guessed from the first passages if it is `auto`."""
        if self.tokenization != "auto":
            return self.tokenization
        first = islice(passages, _SAMPLE_PASSAGES)
        return guess_tokenization([passage.text[:_SAMPLE_CHARACTERS] for passage in first])

    def by_passage(
        self, name: str, passages: Iterable[Passage], stats: CorpusStats
    ) -> Iterator[tuple[Passage, list[str]]]:
        """Yield each passage with the sentences that are kept of it, up to the limit."""
        remaining = iter(passages)
        first = list(islice(remaining, _SAMPLE_PASSAGES if self.tokenization == "auto" else 1))
        require(first, f"{name} is empty: it holds no text.")
        segmenter = Segmenter(self.tokenization_of(first), self.language)
        stats.tokenization, stats.versions = segmenter.tokenization, segmenter.versions()
        shown = {"unit": " sentences", "delay": 2, "leave": False, "disable": None}  # on a terminal
        with tqdm(None, f"Reading {name}", self.limit, **shown) as bar:
            for passage, sentences in segment_passages(chain(first, remaining), segmenter):
                room = self.limit and self.limit - stats.kept
                kept = list(islice(self._filtered(sentences, stats), room))
                bar.update(len(kept))
                yield passage, kept
                if stats.kept == self.limit:
                    return

    def _filtered(self, sentences: Iterable[str], stats: CorpusStats) -> Iterator[str]:
        for sentence in sentences:
            pieces = [sentence]
            if self.split_long and sentence.count(" ") >= self.max_length:
                pieces = _cut(sentence.split(" "), self.max_length)
                stats.split += 1
            for piece in pieces:
                length = piece.count(" ") + 1
                if self.min_length <= length <= self.max_length:
                    stats.kept += 1
                    stats.kept_words += length
                    yield piece
                else:
                    stats.too_short += length < self.min_length
                    stats.too_long += length > self.max_length
                    stats.dropped_words += length


def _cut(words: list[str], longest: int) -> list[str]:
    """Cut a sentence into pieces of nearly equal length, so that no stub is left over."""
    count = math.ceil(len(words) / longest)
    ends = [len(words) * index // count for index in range(count + 1)]
    return [" ".join(words[ends[index] : ends[index + 1]]) for index in range(count)]


def length_counts(source: Data, settings: CorpusOptions) -> dict[int, int]:
    """Count the sentences of each length in a corpus."""
    text = TextReader.find(source, ReadOptions.of(settings))
    reading, stats = SentenceOptions.of(text, settings, _STREAMED_FOR_LENGTHS), CorpusStats()
    counts = Counter(sentence.count(" ") + 1 for sentence in reading.sentences(text, stats))
    require(counts, f"{text.source.name} has no sentence to take lengths from: {stats}.")
    return dict(sorted(counts.items()))


@with_config_signature(CorpusOptions)
def corpus_lengths(
    source: str | os.PathLike[str], **settings: Unpack[CorpusKeywords]
) -> dict[int, int]:
    """Count the sentences of each length in a corpus, for a language's `lengths`.

    Args:
        source: A corpus's name or path, as for `pretrain`. Of a Hub dataset, the first 100,000
            sentences are read.
        **settings: How to read it, such as `language="es"` or `max_length=100`.

    Returns:
        The number of sentences for each length in words, from the shortest.

    Raises:
        TiltError: If the corpus cannot be read, or has no sentence of the wanted lengths.

    Examples:
        >>> load_artlang("zipf", lengths=corpus_lengths("novels", language="es"))
    """
    return length_counts(os.fspath(source), CorpusOptions(**CorpusOptions.checked(settings)))
