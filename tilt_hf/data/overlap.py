"""How much of a held-out text a model has been trained on, as a share of its bytes.

A fingerprint is the hash of a sentence or of a whole passage. For prose it ignores all that a
tokenizer changes, so a tokenized copy of a text has the fingerprints of the raw one.
"""

import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.files.splitting import SHORTEST_COPY
from tilt_hf.data.files.text import Passage
from tilt_hf.reading import PIECE, normalized_bytes, short_hash
from tilt_hf.runs import RunFolder
from tilt_hf.storage import write_bytes

Fingerprints = NDArray[np.uint64]  # sorted, and each only once
NO_FINGERPRINTS: Fingerprints = np.zeros(0, np.uint64)
MAX_SEEN_SHARE = 0.5  # above this share, a held-out split is refused
FILE_FINGERPRINT_LIMIT = 2**32
_FILE = "training_fingerprints.bin"
# The second group is what lies between the two sentences.
_SENTENCE_END = re.compile(r"[.!?][\"'”’)]?(\s+)|[。！？]()")
# How tokenizers write a character: Moses, the Penn Treebank, and the marks of subwords.
_ESCAPES = {"&apos;": "", "&quot;": "", "&amp;": "&", "&lt;": "<", "&gt;": ">", "&#91;": "["}
_ESCAPES |= {"&#93;": "]", "&#124;": "|", "-lrb-": "(", "-rrb-": ")", "-lsb-": "[", "-rsb-": "]"}
_ESCAPES |= dict.fromkeys(("##", "▁", "“", "”", "‘", "’", "„", "«", "»"), "")
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))
_BETWEEN_DIGITS = re.compile(rb" (?<=[0-9] ) *(?=[0-9])")
_AS_SPACES = bytes.maketrans(b"\t\n\v\f\r\x1c\x1d\x1e\x1f", b" " * 9)
_ALL_BYTES = bytes(range(256))
_IGNORED = b" \"'`@"
# A text with fewer different bytes is not prose. Its case or its spaces may be all that matters.
_PROSE_BYTES = 12


def _exact(text: str) -> int:
    """Hash a text as it is, apart from its white space and its Unicode form."""
    return short_hash(normalized_bytes(text) + b"\n" * (len(text) <= PIECE))


def _fingerprint(text: str) -> int:
    """Hash prose without its case, spaces, quotation marks and escapes, and other text exactly."""
    if len(text) > PIECE:
        return _exact(text)
    folded = text.lower()
    if not text.isascii():
        folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if not folded.isascii() or "&" in folded or "#" in folded or ("-" in folded and "b-" in folded):
        folded = _ESCAPE.sub(lambda match: _ESCAPES[match[0]], folded)
    letters = _BETWEEN_DIGITS.sub(b"\0", folded.encode().translate(_AS_SPACES))
    letters = letters.translate(None, _IGNORED).strip(b"()")
    different = len(_ALL_BYTES) - len(_ALL_BYTES.translate(None, letters[:64]))
    return short_hash(letters) if different >= _PROSE_BYTES else _exact(text)


def _sentences_of_line(line: str) -> list[str]:
    sentences, start = [], 0
    for end in _SENTENCE_END.finditer(line):
        sentences.append(line[start : end.start(end.lastindex or 0)])
        start = end.end()
    return [*sentences, line[start:]] if start < len(line) else sentences


def _sentences(passage: Passage) -> list[str]:
    return [sentence for line in passage.lines() for sentence in _sentences_of_line(line)]


def _fragments(passage: Passage) -> Iterator[tuple[str, str, str]]:
    """Yield the parts that line ends cut sentences into, each with its sentence and its line."""
    sentences, sentence, left = iter(_sentences(passage) if passage.margin else ()), "", 0
    for line in passage.text.split("\n"):
        for fragment in _sentences_of_line(line.strip()):
            if passage.margin:
                while left <= 0:
                    sentence = next(sentences)
                    left += len("".join(sentence.split()))
                left -= len("".join(fragment.split()))
            yield fragment, sentence or fragment, line


def passage_fingerprints(passage: Passage) -> list[int]:
    """Return the fingerprints of each sentence, so that any layout is found, and of the whole.

    Wrapped text may be read line by line elsewhere, so the fragments on its lines count too.
    """
    texts = _sentences(passage)
    if passage.margin:
        texts += _sentences(passage._replace(margin=0))
    if len(texts) != 1 and len(passage.text) <= PIECE:
        texts.append(passage.text)
    return list(map(_fingerprint, texts))


def fingerprints(passages: Iterable[Passage]) -> Fingerprints:
    """Return the fingerprints of a text that is trained on."""
    hashes = array("Q")
    for passage in passages:
        hashes.extend(passage_fingerprints(passage))
    return np.unique(np.frombuffer(hashes, np.uint64))


def as_passages(texts: Iterable[str]) -> Iterator[Passage]:
    return (Passage("", text) for text in texts)


def save_fingerprints(run: Path, hashes: Fingerprints) -> None:
    if len(hashes):
        write_bytes(run / _FILE, hashes.astype("<u8").tobytes())


def load_fingerprints(run: Path | None) -> Fingerprints:
    """Return those of the text that a run trained on, and the runs before it.

    A published model has none. A run without them, as one from the Hub is, knows only the digests
    of its source's files.
    """
    if run is None:
        return NO_FINGERPRINTS
    results = RunFolder(run).finished_results()
    hashes = np.fromfile(run / _FILE, "<u8") if (run / _FILE).is_file() else NO_FINGERPRINTS
    if len(hashes) and results.get("fingerprints_cover_pretraining", True):
        return hashes
    source = results.get("pretraining") or results
    digests = [*source.get("source_files_sha256", []), *source.get("source_texts_sha256", [])]
    return np.union1d(hashes, file_fingerprints(digests))


def file_fingerprints(digests: Iterable[str]) -> Fingerprints:
    """Return hashes that stand for whole files. They alone are below `FILE_FINGERPRINT_LIMIT`."""
    return np.array([int(digest, 16) % FILE_FINGERPRINT_LIMIT for digest in digests], np.uint64)


@dataclass(frozen=True)
class HeldOutText:
    """The fragments of a held-out text, each with all the hashes by which it may have been seen.

    Attributes:
        sizes: Each fragment's bytes.
        documents: The number of its document.
        hashes: Its fingerprint and those of its sentence and its passage. The exact hashes of these
            and of its line are there too, since a stored run may hold those.
    """

    sizes: NDArray[np.int64]
    documents: NDArray[np.int64]
    hashes: NDArray[np.uint64]

    @classmethod
    def of(
        cls,
        passages: Iterable[Passage],
        starts: NDArray[np.bool_] | None = None,
        whole: bool = False,
    ) -> "HeldOutText":
        """Hash a held-out text.

        Args:
            passages: The text.
            starts: Which passages start a document, if not all do.
            whole: Whether a passage is an example, which has been seen only if all of it has.
        """

        def both(text: str) -> tuple[int, int]:
            return _fingerprint(text), _exact(text)

        def verbatim(text: str) -> tuple[int, int]:
            return short_hash(text.encode()), short_hash(text.encode() + b"\n")

        table = array("Q")
        for number, passage in enumerate(passages):
            text, last_line = passage.text, passage.text
            of_line = verbatim(text)
            of_passage = (*both(text), *of_line)
            for fragment, sentence, line in [(text, text, text)] if whole else _fragments(passage):
                if line is not last_line:
                    last_line, of_line = line, verbatim(line)
                of_fragment = of_passage[:2] if fragment is text else both(fragment)
                of_sentence = of_fragment if sentence is fragment else both(sentence)
                size = len(normalized_bytes(fragment)) + 1
                table.extend((size, number, *of_fragment, *of_sentence, *of_passage, *of_line))
        rows = np.frombuffer(table, np.uint64).reshape(-1, 12)
        sizes, owners = rows[:, :2].astype(np.int64).T
        return cls(sizes, owners if starts is None else np.cumsum(starts)[owners], rows[:, 2:])

    @property
    def fingerprints(self) -> Fingerprints:
        return np.unique(self.hashes)

    def share_in(self, seen: Fingerprints) -> float:
        """Return the share of the bytes that is in a seen document, or in a long seen stretch."""
        if not len(seen):
            return 0.0
        nearest = np.searchsorted(seen, self.hashes).clip(max=len(seen) - 1)
        is_seen = np.asarray((seen[nearest] == self.hashes).any(1))
        is_first = np.diff(self.documents, prepend=-1) != 0
        starts = np.flatnonzero(is_first | np.diff(is_seen, prepend=False))
        sizes = np.add.reduceat(self.sizes, starts)
        is_document = is_first[starts] & np.append(is_first[starts[1:]], True)
        counts = is_seen[starts] & (is_document | (sizes >= SHORTEST_COPY))
        return float(sizes[counts].sum() / sizes.sum())
