"""The sentences of a natural corpus: split, tokenised, filtered by length, and counted."""

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import chain, islice
from typing import Unpack

from tqdm import tqdm

from tilt_hf.config.fields import showing
from tilt_hf.config.keywords import CorpusKeywords
from tilt_hf.config.pretrain import USUAL_LENGTHS, CorpusOptions
from tilt_hf.config.transfer import TransferConfig
from tilt_hf.data.documents.reading import Text
from tilt_hf.data.files.layout import UNSPLIT
from tilt_hf.data.files.prose import Passage
from tilt_hf.data.files.resolve import Data, ReadOptions
from tilt_hf.errors import TiltError, import_extra, require
from tilt_hf.tokens import BOS, EOS

Words = list[str]
MAX_WORDS = 10_000  # in a target's sentence

_KANA = re.compile("[\u3040-\u30ff]")
# A stop inside quotation marks or parentheses does not end the sentence.
_JAPANESE_SENTENCE = re.compile(
    r"(?:「[^「」]{,200}」|（[^（）]{,200}）|[^。！？])+[。！？]*|[。！？]+"
)
_ATTACHED_MARK = re.compile(r"([^\W\d_]{2}[,?!]|[^\W\d_]{5}\.)[\"')”»]?$")  # but not "corp."
_SPACED_MARK = re.compile(r"[,.?!]$")
_PACKAGES = {"moses": ("sacremoses", "sentence-splitter"), "mecab": ("fugashi", "unidic-lite")}
_SAMPLE_DOCUMENTS, _SAMPLE_CHARACTERS = 500, 2000
_STREAMED_FOR_LENGTHS = 100_000
_MESSAGE_LENGTHS = USUAL_LENGTHS | {"min_length": 1}


def guess_tokenization(sample: Sequence[str]) -> str:
    """`mecab` for unspaced Japanese, `moses` where punctuation sticks to words, else `given`."""
    text = "\n".join(sample)
    if len(_KANA.findall(text)) > 0.1 * len(text) and text.count(" ") < 0.2 * len(text):
        return "mecab"
    words = text.split()
    attached = sum(bool(_ATTACHED_MARK.search(word)) for word in words)
    spaced = sum(bool(_SPACED_MARK.match(word)) for word in words)
    return "moses" if attached > max(spaced, 0.01 * len(words)) else "given"


@dataclass(frozen=True)
class Segmenter:
    """A sentence crosses only the line ends of wrapped text. Under `given`, it is a whole line."""

    tokenization: str
    language: str = "en"  # whose Moses rules

    def __call__(self, passage: Passage) -> list[Words]:
        split = _splitter(self.tokenization, self.language)
        return [words for line in passage.lines() for words in split(line) if words]

    def versions(self) -> dict[str, str]:
        """Of the packages that decide the words. It also finds out early if one is missing."""
        _splitter(self.tokenization, self.language)
        return {package: version(package) for package in _PACKAGES.get(self.tokenization, ())}


def without_markers(words: Words) -> Words:
    """A model is given each sentence's start and end, so a text's own would be paid for twice."""
    return words[words[0] == BOS : len(words) - (words[-1] == EOS)]


def installed_versions() -> dict[str, str]:
    """Of those packages behind any tokenization that are installed."""
    found = {}
    for package in chain.from_iterable(_PACKAGES.values()):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


@cache
def _splitter(tokenization: str, language: str) -> Callable[[str], Iterator[Words]]:
    if tokenization == "moses":
        return _moses(language)
    if tokenization == "mecab":
        return _mecab()
    return lambda line: iter([line.split()])


def _moses(language: str) -> Callable[[str], Iterator[Words]]:
    tokenizer = import_extra("sacremoses", "text", "Moses tokenization").MosesTokenizer(language)
    rules = import_extra("sentence_splitter", "text", "Moses tokenization")
    try:
        splitter = rules.SentenceSplitter(language)
    except rules.SentenceSplitterException as error:
        raise TiltError(
            f"Moses has no sentence rules for the language {language!r}. Give a code such as en, "
            "es, de or fr, or tokenise the text yourself and use --tokenization given."
        ) from error
    return lambda line: (tokenizer.tokenize(text, escape=False) for text in splitter.split(line))


def _mecab() -> Callable[[str], Iterator[Words]]:
    dictionary = import_extra("unidic_lite", "japanese", "MeCab tokenization").DICDIR
    # Name the dictionary, or fugashi would prefer any other that happens to be installed.
    tagger = import_extra("fugashi", "japanese", "MeCab tokenization").GenericTagger(
        f'-Owakati -d "{dictionary}" -r "{dictionary}/mecabrc"'
    )
    return lambda line: (tagger.parse(text).split() for text in _JAPANESE_SENTENCE.findall(line))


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
    """All that decides which sentences a text gives."""

    tokenization: str
    language: str
    min_length: int
    max_length: int
    split_long: bool
    limit: int | None
    has_usual_lengths: bool = True

    @classmethod
    def of(cls, text: Text, settings: CorpusOptions, needed: int) -> "SentenceOptions":
        """`needed` is how many sentences to take from a stream, unless the settings say."""
        usual = _MESSAGE_LENGTHS if text.has_messages else USUAL_LENGTHS
        low, high = (getattr(settings, name) or value for name, value in usual.items())
        require(low <= high, f"min_length {low} is above max_length {high}.")
        return cls(
            text.tokenization if settings.tokenization == "auto" else settings.tokenization,
            settings.language or text.language,
            low,
            high,
            settings.split_long,
            settings.num_sentences or (needed if text.dataset.hub else None),
            (low, high) == (*usual.values(),),
        )

    def sentences(self, text: Text, stats: CorpusStats) -> Iterator[Words]:
        """Of the training split, or of all of a text that has no splits."""
        parts = text.dataset.parts
        passages = text.read(parts.get(UNSPLIT) or parts.get("train") or next(iter(parts.values())))
        found = self.by_passage(text.dataset.name, (one for _, one in passages), stats)
        return chain.from_iterable(sentences for _, sentences in found)

    def by_passage(
        self, name: str, passages: Iterator[Passage], stats: CorpusStats, done: int = 0
    ) -> Iterator[tuple[Passage, list[Words]]]:
        """Each with its sentences. The first `done`, which `stats` has counted, come with none."""
        sample = list(islice(passages, _SAMPLE_DOCUMENTS))
        require(sample, f"{name} is empty: it holds no text.")
        stats.tokenization = self.tokenization
        if self.tokenization == "auto":
            stats.tokenization = guess_tokenization([p.text[:_SAMPLE_CHARACTERS] for p in sample])
        segmenter = Segmenter(stats.tokenization, self.language)
        stats.versions = segmenter.versions()
        shown = {"unit": " sentences", "delay": 2, "leave": False, "disable": None}  # on a terminal
        with tqdm(None, f"Reading {name}", self.limit, initial=stats.kept, **shown) as bar:
            for number, passage in enumerate(chain(sample, passages)):
                found = segmenter(passage) if number >= done else []
                room = self.limit and self.limit - stats.kept
                kept = list(islice(self._filtered(found, stats), room))
                bar.update(len(kept))
                yield passage, kept
                if stats.kept == self.limit:
                    return

    def _filtered(self, sentences: Iterable[Words], stats: CorpusStats) -> Iterator[Words]:
        for words in sentences:
            pieces = 1
            if len(words) > self.max_length and self.split_long:
                pieces = math.ceil(len(words) / self.max_length)
                stats.split += 1
            for index in range(pieces):  # of nearly equal length, so that no stub is left over
                piece = words[len(words) * index // pieces : len(words) * (index + 1) // pieces]
                if self.min_length <= len(piece) <= self.max_length:
                    stats.kept += 1
                    stats.kept_words += len(piece)
                    yield piece
                else:
                    stats.too_short += len(piece) < self.min_length
                    stats.too_long += len(piece) > self.max_length
                    stats.dropped_words += len(piece)


def length_counts(source: Data, settings: CorpusOptions) -> dict[int, int]:
    text = Text.find(source, ReadOptions.of(settings))
    reading, stats = SentenceOptions.of(text, settings, _STREAMED_FOR_LENGTHS), CorpusStats()
    counts = Counter(map(len, reading.sentences(text, stats)))
    require(counts, f"{text.dataset.name} has no sentence to take lengths from: {stats}.")
    return dict(sorted(counts.items()))


@showing(CorpusOptions)
def corpus_lengths(
    source: str | os.PathLike[str], **settings: Unpack[CorpusKeywords]
) -> dict[int, int]:
    """How many sentences of each length a corpus has, for a language's `lengths`.

    `source` and `settings` are as for pretraining on that corpus, such as `language="es"` or
    `max_length=100`. Of a Hub dataset it reads the first 100,000 sentences.
    """
    return length_counts(os.fspath(source), CorpusOptions(**CorpusOptions.checked(settings)))


def sentences_of(
    passages: Iterable[Passage], settings: TransferConfig, *, keep_markers: bool = False
) -> list[str]:
    """Return the sentences of a target's text, each with single spaces between its words."""
    segmenter = Segmenter(settings.tokenization or "given", settings.language)
    sentences = []
    for passage in passages:
        require(
            passage.margin <= 1 or settings.tokenization or settings.sample_by,
            f"{passage.where}: these lines are wrapped prose, and not sentences. Find those with "
            "--tokenization moses, or read the text as it is with --tokenizer bpe. If each line is "
            "a sentence after all, pass --sample_by line.",
        )
        for words in segmenter(passage):
            if len(words) > MAX_WORDS:
                raise TiltError(
                    f"{passage.where} has {len(words):,} words, starting "
                    f"{' '.join(words[:6])!r:.40}. A sentence may have {MAX_WORDS:,}, and none is "
                    "ever cut: put one sentence on each line, or set tokenization."
                )
            if kept := words if keep_markers else without_markers(words):
                sentences.append(" ".join(kept))
    return sentences
