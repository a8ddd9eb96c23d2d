"""This module measures how much of a validation or test text also occurs in training text.

It compares fingerprints, which are hashes of sentences, lines, paragraphs or documents. For prose,
a fingerprint ignores everything that tokenization changes, so a tokenized copy of a text has the
same fingerprints as the original.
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

Fingerprints = NDArray[np.uint64]  # sorted, without duplicates
NO_FINGERPRINTS: Fingerprints = np.zeros(0, np.uint64)
MAX_SEEN_SHARE = 0.5  # A held-out split with a larger share seen in training is an error.
FILE_FINGERPRINT_LIMIT = 2**32
_FILE = "training_fingerprints.bin"
# The second group is what lies between the two sentences.
_SENTENCE_END = re.compile(r"[.!?][\"'”’)]?(\s+)|[。！？]()")
# These undo the escapes of the Moses and Penn Treebank tokenizers, and remove subword markers.
_ESCAPES = {"&apos;": "", "&quot;": "", "&amp;": "&", "&lt;": "<", "&gt;": ">", "&#91;": "["}
_ESCAPES |= {"&#93;": "]", "&#124;": "|", "-lrb-": "(", "-rrb-": ")", "-lsb-": "[", "-rsb-": "]"}
_ESCAPES |= dict.fromkeys(("##", "▁", "“", "”", "‘", "’", "„", "«", "»"), "")
_ESCAPE = re.compile("|".join(map(re.escape, _ESCAPES)))
_BETWEEN_DIGITS = re.compile(rb" (?<=[0-9] ) *(?=[0-9])")
_AS_SPACES = bytes.maketrans(b"\t\n\v\f\r\x1c\x1d\x1e\x1f", b" " * 9)
_ALL_BYTES = bytes(range(256))
_IGNORED = b" \"'`@"
# A text with fewer distinct bytes than this is not prose, so its case and spaces may matter.
_PROSE_BYTES = 12


def _exact_hash(text: str) -> int:
    """Hash a text, normalizing only its whitespace and its Unicode form."""
    return short_hash(normalized_bytes(text) + b"\n" * (len(text) <= PIECE))


def _fingerprint(text: str) -> int:
    """Hash a text. For prose, the hash ignores case, spaces, quotation marks and escapes."""
    if len(text) > PIECE:
        return _exact_hash(text)
    folded = text.lower()
    if not text.isascii():
        folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    if not folded.isascii() or "&" in folded or "#" in folded or ("-" in folded and "b-" in folded):
        folded = _ESCAPE.sub(lambda match: _ESCAPES[match[0]], folded)
    letters = _BETWEEN_DIGITS.sub(b"\0", folded.encode().translate(_AS_SPACES))
    letters = letters.translate(None, _IGNORED).strip(b"()")
    different = len(_ALL_BYTES) - len(_ALL_BYTES.translate(None, letters[:64]))
    return short_hash(letters) if different >= _PROSE_BYTES else _exact_hash(text)


def _sentences_of_line(line: str) -> list[str]:
    sentences = []
    start = 0
    for end in _SENTENCE_END.finditer(line):
        sentences.append(line[start : end.start(end.lastindex or 0)])
        start = end.end()
    return [*sentences, line[start:]] if start < len(line) else sentences


def _sentences(passage: Passage) -> list[str]:
    return [sentence for line in passage.lines() for sentence in _sentences_of_line(line)]


def _fragments(passage: Passage) -> Iterator[tuple[str, str, str]]:
    """Cut a text at sentence ends and line breaks, and yield each piece, its sentence and line."""
    sentences = iter(_sentences(passage) if passage.margin else ())
    sentence = ""
    characters_left = 0
    for line in passage.text.split("\n"):
        for fragment in _sentences_of_line(line.strip()):
            if passage.margin:
                while characters_left <= 0:
                    sentence = next(sentences)
                    characters_left += len("".join(sentence.split()))
                characters_left -= len("".join(fragment.split()))
            yield fragment, sentence or fragment, line


def passage_fingerprints(passage: Passage) -> list[int]:
    """Return the hashes by which a text and each of its sentences are found in other data.

    A sentence may be wrapped over several lines, and another run may read those lines one by one.
    So the part of a sentence on each line is hashed too.
    """
    texts = _sentences(passage)
    if passage.margin:
        texts += _sentences(passage._replace(margin=0))
    if len(texts) != 1 and len(passage.text) <= PIECE:
        texts.append(passage.text)
    return list(map(_fingerprint, texts))


def fingerprints(passages: Iterable[Passage]) -> Fingerprints:
    """Return the sorted hashes of a training text, by which overlap with test text is found."""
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
    """Return the hashes of the text that a run, and the runs that it builds on, trained on.

    They are used to detect test text that the model has seen. A third-party model has no run
    folder, and so no hashes. If a run lacks its file of hashes, as one from the Hub does, they are
    made from the digests of its pretraining files.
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
    """Convert the digests of whole files to integer hashes below `FILE_FINGERPRINT_LIMIT`.

    In the hashes of a training text, only those of whole files are below that limit.
    """
    return np.array([int(digest, 16) % FILE_FINGERPRINT_LIMIT for digest in digests], np.uint64)


@dataclass(frozen=True)
class HeldOutText:
    """The hashes of a validation or test text, for comparison with a training text.

    The text is cut into fragments, each of which is the part of a sentence that lies on one line.

    Attributes:
        sizes: Each fragment's size in bytes.
        documents: The number of each fragment's document.
        hashes: For each fragment, hashes of itself, its sentence and its paragraph or document,
            which ignore differences of tokenization. Exact hashes of those and of its line are
            included too, because a stored run may hold such hashes.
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
        """Hash a validation or test text, so that its overlap with the training text can be found.

        Args:
            passages: The lines, paragraphs or documents of the text.
            starts: Whether each passage starts a document. By default all do.
            whole: Whether each passage is one example. An example overlaps with the training text
                only if all of it occurs there.
        """

        def loose_and_exact(text: str) -> tuple[int, int]:
            return _fingerprint(text), _exact_hash(text)

        def verbatim(text: str) -> tuple[int, int]:
            return short_hash(text.encode()), short_hash(text.encode() + b"\n")

        table = array("Q")
        for number, passage in enumerate(passages):
            text = passage.text
            last_line = passage.text
            line_hashes = verbatim(text)
            passage_hashes = (*loose_and_exact(text), *line_hashes)
            for fragment, sentence, line in [(text, text, text)] if whole else _fragments(passage):
                if line is not last_line:
                    last_line = line
                    line_hashes = verbatim(line)
                fragment_hashes = (
                    passage_hashes[:2] if fragment is text else loose_and_exact(fragment)
                )
                sentence_hashes = (
                    fragment_hashes if sentence is fragment else loose_and_exact(sentence)
                )
                size = len(normalized_bytes(fragment)) + 1
                table.extend(
                    (
                        size,
                        number,
                        *fragment_hashes,
                        *sentence_hashes,
                        *passage_hashes,
                        *line_hashes,
                    )
                )
        rows = np.frombuffer(table, np.uint64).reshape(-1, 12)
        sizes, passage_numbers = rows[:, :2].astype(np.int64).T
        return cls(
            sizes,
            passage_numbers if starts is None else np.cumsum(starts)[passage_numbers],
            rows[:, 2:],
        )

    @property
    def fingerprints(self) -> Fingerprints:
        return np.unique(self.hashes)

    def share_in(self, seen: Fingerprints) -> float:
        """Return the share of this text's bytes that occur in training text with the hashes `seen`.

        A match counts only if it covers a whole document or at least `SHORTEST_COPY` bytes.
        """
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
