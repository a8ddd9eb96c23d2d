"""This module reads a user's file as lines, in any encoding, and hashes its text."""

import gzip
import hashlib
import io
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO, cast

from tilt_hf.errors import TiltError, add_note

MAX_LINE = 50_000_000  # in characters
TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
PIECE = 100_000  # A long text is processed in chunks of about this many characters.
_SAMPLE_BYTES = 2**22
_WESTERN = "cp1252"
# Given more candidates, chardet takes one short Western file in five for another code page.
_DETECTED = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WESTERN)
# Turkish, Central European and Baltic text also decodes as Windows-1252, with the wrong letters.
_LOOKALIKES = ("cp1254", "cp1250", "iso8859-2", "cp1257")
_MIN_CONFIDENCE = 0.1  # Below this, a file has too few words for chardet to tell its language.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode
# This also matches the garbage that other scripts become when they are decoded as Windows-1252.
# Such text would otherwise be scored without an error.
_GARBLED = re.compile(f"{_NOT_TEXT.pattern}|[À-ÿ]{{4}}|‚.‚|Ã[\xa0-¿]|â€|¡[¦§¨]")
_SPACE_AFTER_WORD = re.compile(r"(?<=\S)\s")


def file_suffix(path: Path) -> str:
    """Return the file's suffix, such as `.jsonl`, without any `.gz` after it."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(part: object) -> bool:
    """Return whether `part` has columns: it is a table file, or a split of a dataset."""
    return not isinstance(part, Path) or file_suffix(part) in TABLES


def open_bytes(path: Path) -> IO[bytes]:
    """Open a file for reading bytes. A gzipped file is decompressed, whatever its name."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.read(2) == b"\x1f\x8b"
        return cast(IO[bytes], gzip.open(path) if is_gzipped else path.open("rb"))
    except OSError as error:
        raise TiltError(f"Cannot read {path}: {error.strerror}.") from error


def first_bytes(path: Path, count: int = _SAMPLE_BYTES) -> bytes:
    """Return the first `count` bytes of a file, or no bytes if it is a damaged gzip file."""
    with open_bytes(path) as file, suppress(EOFError, OSError, zlib.error):
        return file.read(count)
    return b""


def read_lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each line of a file, without the line ending.

    The encoding is detected unless it is given. A line that does not decode raises `TiltError`.
    """
    number = 0

    def decoding_error(line: int, character: str = "") -> TiltError:
        cause = f"this is not {encoding or 'UTF-8'} text. Name the file's encoding with --encoding"
        if character == "\0":
            cause = "this has a NUL byte, so it is not UTF-8 text. The file is binary or damaged"
        return TiltError(f"{path}, line {line}: {cause}.")

    try:
        with open_bytes(path) as raw:
            codec = encoding or _detect_encoding(first_bytes(path))
            text = io.TextIOWrapper(raw, codec, errors="surrogateescape")
            is_guess = not encoding and codec == _WESTERN
            needs_note = is_guess
            find_fault = (_GARBLED if is_guess else _NOT_TEXT).search
            while line := text.readline(MAX_LINE):
                number += 1
                if len(line) >= MAX_LINE:
                    raise TiltError(
                        f"{path}, line {number}: a line may have at most {MAX_LINE:,} characters, "
                        "and this one is longer. Break it into shorter lines."
                    )
                if (not line.isascii() or "\0" in line) and (fault := find_fault(line)):
                    raise decoding_error(number, fault[0])
                if needs_note and not line.isascii():  # ASCII reads the same in either encoding
                    needs_note = False
                    word = next((word for word in line.split(" ") if not word.isascii()), line)
                    add_note(
                        f"{path.name} is not UTF-8, so it is read as Western text (Windows-1252). "
                        f"Line {number} then has {word.strip()[:40]!r}. If that is wrong, name the "
                        "file's encoding with --encoding."
                    )
                # Concatenated files have byte-order marks inside, and DOS ends a file with Ctrl-Z.
                if line != "\x1a":
                    yield number, line.removesuffix("\n").removeprefix("\ufeff")
    except LookupError:
        raise TiltError(
            f"Unknown encoding {encoding!r}. Give --encoding a name that Python knows, such as "
            "utf-8 or cp1254."
        ) from None
    except UnicodeError as error:
        raise decoding_error(number + 1) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TiltError(
            f"{path} is a damaged or truncated gzip file ({error}). Replace it with a complete "
            "copy."
        ) from error


def is_text(path: Path) -> bool:
    """Return whether the file holds text, and not binary data such as a picture."""
    import chardet

    with open_bytes(path) as raw, suppress(EOFError, OSError, zlib.error):
        return chardet.detect(raw.read(2**13))["encoding"] is not None
    return False


@lru_cache(maxsize=1)  # a file is opened several times in a row: for its header, and for its rows
def _detect_encoding(sample: bytes) -> str:
    """Return a Unicode encoding or Windows-1252.

    For any other code page it returns UTF-8, so that the first accented letter raises an error that
    asks the user for the encoding.
    """
    import chardet

    candidates = _DETECTED + _LOOKALIKES
    options = {"include_encodings": candidates, "no_match_encoding": None, "compat_names": False}
    guess = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, **options)  # type: ignore[arg-type]
    codec = guess["encoding"]
    if codec in _LOOKALIKES:
        differs = sample.decode(codec, "replace") != sample.decode(_WESTERN, "replace")
        return "utf-8" if differs and guess["confidence"] >= _MIN_CONFIDENCE else _WESTERN
    return codec if codec and codec != "ascii" else "utf-8"


def content_digest(path: Path) -> str | None:
    """Return the digest of the file's unzipped bytes, or None if they cannot be read."""
    try:
        with open_bytes(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    except (EOFError, OSError, zlib.error):
        return None


def text_digest(texts: Iterable[str]) -> str:
    """Return a digest of texts that ignores whitespace, such as line breaks and indentation."""
    digest = hashlib.sha256()
    for text in texts:
        digest.update("".join(text.split()).encode())
    return digest.hexdigest()


def digest_texts(texts: Iterable[str]) -> str:
    """Return a digest of texts that depends on their exact characters and on their order."""
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode() + b"\n")
    return digest.hexdigest()


def short_hash(data: bytes) -> int:
    """Return the first 64 bits of the SHA-256 of `data`."""
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def normalize_text(text: str) -> str:
    """Return `text` with single spaces and in Unicode form NFC, so that copies compare equal."""
    text = text.strip()
    is_single_spaced = text.isprintable() and "  " not in text  # which is quicker than splitting
    return unicodedata.normalize("NFC", text if is_single_spaced else " ".join(text.split()))


def normalized_bytes(text: str) -> bytes:
    """Return `normalize_text(text)` in UTF-8. A long text is done in chunks, to save memory."""
    if len(text) <= PIECE:
        return normalize_text(text).encode()
    parts = (
        " " * piece[0].isspace() + normalize_text(piece)
        for piece in split_into_chunks(text.strip())
    )
    return b"".join(part.encode() for part in parts)


def split_into_chunks(text: str) -> Iterator[str]:
    """Yield `text` in chunks of bounded size, cutting before whitespace where possible."""
    start = 0
    while start < len(text):
        space = _SPACE_AFTER_WORD.search(text, start + PIECE, start + 2 * PIECE)
        stop = space.start() if space else start + 2 * PIECE
        yield text[start:stop]
        start = stop
