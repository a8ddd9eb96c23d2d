"""Where users' files enter: compression, encodings and line ends are settled here, once."""

import gzip
import hashlib
import io
import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from tilt_hf.errors import TiltError, require
from tilt_hf.notes import note

MAX_LINE = 50_000_000  # characters
TABLES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_SAMPLE_BYTES = 2**22
_WESTERN = "cp1252"
# Given more candidates, chardet takes one short Western file in five for another code page.
_DETECTED = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WESTERN)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode
# Those, or what another script turns into as Western text, which would be scored without an error.
_GARBLED = re.compile(f"{_NOT_TEXT.pattern}|[À-ÿ]{{4}}|‚.‚|Ã[\xa0-¿]|â€")


def suffix(path: Path) -> str:
    """The file's kind, such as `.jsonl`, whether or not it is gzipped."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_table(part: object) -> bool:
    """Return whether a split's part has columns. Anything that is not a file does."""
    return not isinstance(part, Path) or suffix(part) in TABLES


def open_bytes(path: Path) -> IO[bytes]:
    """The file's content, unzipped if it is gzipped, whatever its name."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.read(2) == b"\x1f\x8b"
        return cast(IO[bytes], gzip.open(path) if is_gzipped else path.open("rb"))
    except OSError as error:
        raise TiltError(f"Cannot read {path}: {error.strerror}.") from error


def lines(path: Path, encoding: str | None = None) -> Iterator[tuple[int, str]]:
    """Each line's number and its text, without the line end."""
    number = 0

    def refusal(line: int, found: str = "") -> TiltError:
        cause = f"this is not {encoding or 'UTF-8'} text. Name the file's encoding with --encoding"
        if found == "\0":
            cause = "this has a NUL byte, so it is not UTF-8 text. The file is binary, or damaged"
        return TiltError(f"{path}, line {line}: {cause}.")

    try:
        with open_bytes(path) as raw:
            text = io.TextIOWrapper(raw, encoding or _detect(raw), errors="surrogateescape")
            is_guess = not encoding and text.encoding == _WESTERN
            if is_guess:
                note(
                    f"{path.name} is not UTF-8, so it is read as Western text (Windows-1252). If "
                    "it is in another encoding, name that with --encoding."
                )
            while line := text.readline(MAX_LINE):
                number += 1
                require(
                    len(line) < MAX_LINE,
                    f"{path}, line {number}: a line may have at most {MAX_LINE:,} characters.",
                )
                if found := (_GARBLED if is_guess else _NOT_TEXT).search(line):
                    raise refusal(number, found[0])
                # Joined files bring their byte-order marks along, and DOS ends a file with Ctrl-Z.
                if line != "\x1a":
                    yield number, line.removesuffix("\n").removeprefix("\ufeff")
    except LookupError:
        raise TiltError(f"Unknown encoding {encoding!r}. Give one such as cp1254.") from None
    except UnicodeError as error:
        raise refusal(number + 1) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TiltError(f"{path} is a damaged or truncated gzip file ({error}).") from error


def is_text(path: Path) -> bool:
    """False for a binary file, such as a picture."""
    import chardet

    with open_bytes(path) as raw, suppress(EOFError, OSError, zlib.error):
        return chardet.detect(raw.read(2**13))["encoding"] is not None
    return False


def _detect(raw: IO[bytes]) -> str:
    import chardet

    sample = raw.read(_SAMPLE_BYTES)
    raw.seek(0)
    options = {"include_encodings": _DETECTED, "no_match_encoding": None, "compat_names": False}
    found = chardet.detect(sample, max_bytes=_SAMPLE_BYTES, **options)["encoding"]  # type: ignore[arg-type]
    return found if found and found != "ascii" else "utf-8"


def content_digest(path: Path) -> str | None:
    """Of the unzipped bytes, or None if they cannot be read."""
    try:
        with open_bytes(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    except (EOFError, OSError, zlib.error):
        return None


def text_digest(texts: Iterable[str]) -> str:
    """Without white space, so that it finds the same text in any format, encoding or layout."""
    running = hashlib.sha256()
    for text in texts:
        running.update("".join(text.split()).encode())
    return running.hexdigest()
