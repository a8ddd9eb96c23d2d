"""Running text to sentences of words."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import chain

from tilt_hf.errors import TiltError, import_extra

Words = list[str]

_KANA = re.compile("[\u3040-\u30ff]")
# A stop inside quotation marks or parentheses does not end the sentence.
_JAPANESE_SENTENCE = re.compile(
    r"(?:「[^「」]{,200}」|（[^（）]{,200}）|[^。！？])+[。！？]*|[。！？]+"
)
_ATTACHED_MARK = re.compile(r"([^\W\d_]{2}[,?!]|[^\W\d_]{5}\.)[\"')”»]?$")  # but not "corp."
_SPACED_MARK = re.compile(r"[,.?!]$")
_PACKAGES = {"moses": ("sacremoses", "sentence-splitter"), "mecab": ("fugashi", "unidic-lite")}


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
    """A line of a document never joins the next. Under `given`, each line is one sentence."""

    tokenization: str
    language: str = "en"  # whose Moses rules

    def __call__(self, document: str) -> list[Words]:
        split = _splitter(self.tokenization, self.language)
        return [words for line in document.split("\n") for words in split(line) if words]

    def versions(self) -> dict[str, str]:
        """Of the packages that decide the words. It also finds out early if one is missing."""
        _splitter(self.tokenization, self.language)
        return {package: version(package) for package in _PACKAGES.get(self.tokenization, ())}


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
