"""Where users' files enter: compression, encodings and line ends are settled here, once."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from tilt_hf.errors import TiltError, require

MAX_LINE = 50_000_000  # characters
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # a NUL, or a byte that did not decode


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
            head = raw.read(4)
            raw.seek(0)
            encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape")
            while line := text.readline(MAX_LINE):
                number += 1
                require(
                    len(line) < MAX_LINE,
                    f"{path}, line {number}: a line may have at most {MAX_LINE:,} characters.",
                )
                if _NOT_TEXT.search(line):
                    raise _not_text(path, number)
                yield number, line.removesuffix("\n")
    except UnicodeError as error:
        raise _not_text(path, number + 1) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TiltError(f"{path} is a damaged or truncated gzip file ({error}).") from error


def _not_text(path: Path, number: int) -> TiltError:
    return TiltError(f"{path}, line {number}: this is not UTF-8 text. Save the file as UTF-8.")
