"""Splits lines into sentences and words, by the rules of Moses or MeCab, or at spaces.

Every worker process imports this module, so it keeps its own imports light.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version

from tilt_hf.errors import TiltError, import_extra

Words = list[str]

_KANA = re.compile("[\u3040-\u30ff]")
# A full stop inside quotation marks or parentheses does not end the sentence.
_JAPANESE_SENTENCE = re.compile(
    r"(?:「[^「」]{,200}」|（[^（）]{,200}）|[^。！？])+[。！？]*|[。！？]+"
)
# This matches punctuation that is attached to a word. A full stop counts only after five letters,
# so that an abbreviation such as "corp." does not match.
_ATTACHED_MARK = re.compile(r"([^\W\d_]{2}[,?!]|[^\W\d_]{5}\.)[\"')”»]?$")
_SPACED_MARK = re.compile(r"[,.?!]$")
_PACKAGES = {"moses": ("sacremoses", "sentence-splitter"), "mecab": ("fugashi", "unidic-lite")}
# For fewer characters than this, starting processes would cost more time than it saves.
_PARALLEL_CHARACTERS = 200_000


def guess_tokenization(sample: Sequence[str]) -> str:
    """Guess from a sample of a text how it should be split into words.

    The result is `mecab` for Japanese without spaces, `moses` if punctuation is attached to the
    words, and `given` if the text appears to be tokenized already.
    """
    text = "\n".join(sample)
    if len(_KANA.findall(text)) > 0.1 * len(text) and text.count(" ") < 0.2 * len(text):
        return "mecab"
    words = text.split()
    attached = sum(bool(_ATTACHED_MARK.search(word)) for word in words)
    spaced = sum(bool(_SPACED_MARK.match(word)) for word in words)
    return "moses" if attached > max(spaced, 0.01 * len(words)) else "given"


@dataclass(frozen=True)
class Segmenter:
    """A callable that splits lines into sentences, with single spaces between their words.

    Attributes:
        tokenization: `moses`, `mecab` or `given`. With `given`, each line is one sentence, and its
            words are already separated by spaces.
        language: The code of the language whose Moses rules are used.
    """

    tokenization: str
    language: str = "en"

    def __call__(self, lines: Sequence[str]) -> list[list[str]]:
        """Return the sentences of each line."""
        split = _splitter(self.tokenization, self.language)
        return [[" ".join(words) for words in split(line) if words] for line in lines]

    def on_all_cores(self, lines: Sequence[str]) -> list[list[str]]:
        """Return the sentences of each line, using several processes when that is faster."""
        if self.tokenization != "moses" or sum(map(len, lines)) < _PARALLEL_CHARACTERS:
            return self(lines)
        joblib = import_extra("joblib", "text", "Moses tokenization")
        step = len(lines) // (4 * joblib.cpu_count()) + 1
        jobs = (joblib.delayed(self)(lines[at : at + step]) for at in range(0, len(lines), step))
        with joblib.parallel_config("loky", n_jobs=-1, idle_worker_timeout=5):
            return [sentences for part in joblib.Parallel()(jobs) for sentences in part]

    def versions(self) -> dict[str, str]:
        """Return the versions of the tokenizer's packages, or raise an error if one is missing."""
        _splitter(self.tokenization, self.language)
        return {package: version(package) for package in _PACKAGES.get(self.tokenization, ())}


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
            "The Moses tokenizer has no rules for splitting sentences in the language "
            f"{language!r}. Set --language to a code such as en, es, de or fr, or tokenize the "
            "text yourself and pass --tokenization given."
        ) from error
    return lambda line: (tokenizer.tokenize(text, escape=False) for text in splitter.split(line))


def _mecab() -> Callable[[str], Iterator[Words]]:
    dictionary = import_extra("unidic_lite", "japanese", "MeCab tokenization").DICDIR
    # Name the dictionary, or fugashi would prefer any other that happens to be installed.
    tagger = import_extra("fugashi", "japanese", "MeCab tokenization").GenericTagger(
        f'-Owakati -d "{dictionary}" -r "{dictionary}/mecabrc"'
    )
    return lambda line: (tagger.parse(text).split() for text in _JAPANESE_SENTENCE.findall(line))
