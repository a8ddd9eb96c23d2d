"""How much of a held-out text a model has been trained on, as a share of its bytes."""

import re
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tilt_hf.data.files.prose import Passage
from tilt_hf.data.files.splitting import keys_of, plain, text_hash
from tilt_hf.runs import RunFolder
from tilt_hf.storage import write_bytes

Fingerprints = NDArray[np.uint64]
NOTHING: Fingerprints = np.zeros(0, np.uint64)
MOSTLY = 0.5  # above this share, a held-out split is refused
FILES_BELOW = 2**32
_FILE = "training_fingerprints.bin"
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[.!?][\"'”’)])\s+|(?<=[。！？])")
SHORTEST_RUN = 50  # bytes; any two texts share shorter ones by chance
_LONGEST_WHOLE = 100_000  # characters of a passage that has a fingerprint of its own


def _fingerprint(text: str) -> int:
    """Of `plain(text)`, with memory that does not grow with its length."""
    if len(text) > _LONGEST_WHOLE:
        return keys_of(text)[0]
    return text_hash(plain(text).encode() + b"\n")


def _exact_fingerprints(text: str) -> tuple[int, int]:
    """Hash the text's exact bytes, without and with a line end. A run's file may hold these too."""
    data = text.encode()
    return text_hash(data), text_hash(data + b"\n")


def _sentences(passage: Passage) -> Iterator[str]:
    return (one for line in passage.lines() for one in _SENTENCE_END.split(line) if one)


def _fragments(passage: Passage) -> Iterator[tuple[str, str, str]]:
    """The parts that line ends cut its sentences into, each with its sentence and its line."""
    sentences, sentence, left = _sentences(passage), "", 0
    for line in passage.text.split("\n"):
        for fragment in _sentences(Passage("", line)):
            if passage.margin:
                while left <= 0:
                    sentence = next(sentences)
                    left += len("".join(sentence.split()))
                left -= len("".join(fragment.split()))
            yield fragment, sentence or fragment, line


def hashes_of(passage: Passage) -> list[int]:
    """Of each sentence, so that the text is found in any layout, and of the whole.

    Wrapped text may be read line by line elsewhere, so its lines' fragments count too.
    """
    hashes = list(map(_fingerprint, _sentences(passage)))
    if passage.margin:
        hashes += map(_fingerprint, _sentences(passage._replace(margin=0)))
    is_needed = len(hashes) != 1 and len(passage.text) <= _LONGEST_WHOLE
    return [*hashes, _fingerprint(passage.text)] if is_needed else hashes


def fingerprints(passages: Iterable[Passage]) -> Fingerprints:
    return np.unique(np.fromiter((h for one in passages for h in hashes_of(one)), np.uint64))


def as_passages(texts: Iterable[str]) -> Iterator[Passage]:
    return (Passage("", text) for text in texts)


def save_fingerprints(run: Path, hashes: Fingerprints) -> None:
    if len(hashes):
        write_bytes(run / _FILE, hashes.astype("<u8").tobytes())


def load_fingerprints(run: Path | None) -> Fingerprints:
    """Of the text that a run trained on, and the runs before it. A published model has none.

    A run without them, as one from the Hub is, knows only the digests of its source's files.
    """
    if run is None:
        return NOTHING
    results = RunFolder(run).finished_results()
    hashes = np.fromfile(run / _FILE, "<u8") if (run / _FILE).is_file() else NOTHING
    if len(hashes) and results.get("fingerprints_cover_pretraining", True):
        return hashes
    source = results.get("pretraining") or results
    digests = [*source.get("source_files_sha256", []), *source.get("source_texts_sha256", [])]
    return np.union1d(hashes, file_fingerprints(digests))


def file_fingerprints(digests: Iterable[str]) -> Fingerprints:
    """They stand for whole files, and are told from those of text by being below `FILES_BELOW`."""
    return np.array([int(digest, 16) % FILES_BELOW for digest in digests], np.uint64)


class HeldOut:
    """`starts` marks the passages that start a document, if not all do.

    With `whole`, a passage is an example that has only been seen if all of it has, in one piece.
    """

    def __init__(
        self,
        passages: Iterable[Passage],
        starts: NDArray[np.bool_] | None = None,
        whole: bool = False,
    ) -> None:
        parts = array("Q")
        for number, passage in enumerate(passages):
            text, last = passage.text, None
            of_passage = _fingerprint(text), *_exact_fingerprints(text)
            for one, sentence, line in [(text, text, text)] if whole else _fragments(passage):
                if line is not last:
                    last, of_line = line, _exact_fingerprints(line)
                own = _fingerprint(one), _fingerprint(sentence)
                parts.extend((len(plain(one).encode()) + 1, number, *own, *of_passage, *of_line))
        table = np.frombuffer(parts, np.uint64).reshape(-1, 9)
        self.sizes, owners = table[:, :2].astype(np.int64).T
        self.hashes = table[:, 2:]  # a fragment has been seen if any in its row has
        self.documents = owners if starts is None else np.cumsum(starts)[owners]

    @property
    def fingerprints(self) -> Fingerprints:
        return np.unique(self.hashes)

    def share_in(self, seen: Fingerprints) -> float:
        """Seen sentences count where they make up a document, or a run of some length."""
        is_seen = np.asarray(np.isin(self.hashes, seen).any(1))
        is_first = np.diff(self.documents, prepend=-1) != 0
        starts = np.flatnonzero(is_first | np.diff(is_seen, prepend=False))
        sizes = np.add.reduceat(self.sizes, starts)
        is_document = is_first[starts] & np.append(is_first[starts[1:]], True)
        counts = is_seen[starts] & (is_document | (sizes >= SHORTEST_RUN))
        return float(sizes[counts].sum() / sizes.sum())
