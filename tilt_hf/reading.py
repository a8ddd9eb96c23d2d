"""Where users' files enter: compression, encodings and line ends are settled here, once."""

import codecs
import gzip
import io
import logging
import re
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import IO, cast

from tilt_hf.errors import TiltError, require

logger = logging.getLogger(__name__)

MAX_LINE = 50_000_000  # characters
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode
_JUDGED_BYTES = 2**22
# What other code pages look like as Windows-1252: unassigned bytes, runs of letters with accents,
# a sign inside a word, or a capital with an accent after a small letter.
_NOT_WESTERN = re.compile(
    "\ufffd|[À-ÿ]{4}|[A-Za-z][^\0-\x7fÀ-ÿœŒšžß’‘´·–—…“”\xa0\xad][a-z]|[a-z][À-ÖØ-ÞŽŠŸ‡ˆ‰†¤]"
)


def suffix(path: Path) -> str:
    """The file's kind, such as `.jsonl`, whether or not it is gzipped."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_bytes(path: Path) -> IO[bytes]:
    """The file's content, unzipped if it is gzipped, whatever its name."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.read(2) == b"\x1f\x8b"
        return cast(IO[bytes], gzip.open(path) if is_gzipped else path.open("rb"))
    except OSError as error:
        raise TiltError(f"Cannot read {path}: {error.strerror}.") from error


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line's number and its text, without the line end."""
    number = 0
    try:
        with open_bytes(path) as raw:
            text = io.TextIOWrapper(raw, _encoding(path, raw), errors="surrogateescape")
            while line := text.readline(MAX_LINE):
                number += 1
                require(
                    len(line) < MAX_LINE,
                    f"{path}, line {number}: a line may have at most {MAX_LINE:,} characters.",
                )
                if found := _NOT_TEXT.search(line):
                    require(
                        found[0] != "\0",
                        f"{path}, line {number}: this has a NUL byte, so it is not UTF-8 text. The "
                        "file is binary, or damaged.",
                    )
                    raise _not_text(path, number)
                # Files that were joined bring their marks along, and DOS ends a file with Ctrl-Z.
                if line != "\x1a":
                    yield number, line.removesuffix("\n").removeprefix("\ufeff")
    except UnicodeError as error:
        raise _not_text(path, number + 1) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TiltError(f"{path} is a damaged or truncated gzip file ({error}).") from error


def _encoding(path: Path, raw: IO[bytes]) -> str:
    """Judged from the file's start. What follows must then decode too.

    It knows few encodings on purpose: `charset_normalizer` misreads short files without a word.
    """
    head = raw.read(_JUDGED_BYTES)
    raw.seek(0)
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 > 10 * min(even, odd):  # the high bytes of Latin letters
        return "utf-16-be" if even > odd else "utf-16-le"
    as_utf8 = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(head)
    if head.isascii() or re.search("[^\0-\x7f\udc80-\udcff]", as_utf8) or as_utf8.isascii():
        return "utf-8-sig"
    if _NOT_WESTERN.search(head.decode("cp1252", "replace")):
        return "utf-8-sig"  # which names the first line that it cannot read
    _note_western(path)
    return "cp1252"


@cache
def _note_western(path: Path) -> None:
    logger.warning("%s is not UTF-8, so it is read as Western text (Windows-1252).", path)


def _not_text(path: Path, number: int) -> TiltError:
    return TiltError(
        f"{path}, line {number}: this is not UTF-8 text, and its encoding cannot be told. Save the "
        "file as UTF-8."
    )
