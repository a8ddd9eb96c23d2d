"""This module reads data as text, and finds where its documents and paragraphs end."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from tilt_hf.config.data_options import NO_SEPARATOR
from tilt_hf.config.tasks import LM
from tilt_hf.data.files.advice import advising, suggest_text
from tilt_hf.data.files.hub import CONFIG_JOINER
from tilt_hf.data.files.layout import is_program
from tilt_hf.data.files.named import HUB_CORPORA, NAMED_DATA, WIKIPEDIAS
from tilt_hf.data.files.refusals import error_with_fix, format_rows
from tilt_hf.data.files.resolve import Data, DataSource, ReadOptions, resolve
from tilt_hf.data.files.tables import Part, as_text, table_rows
from tilt_hf.errors import require
from tilt_hf.reading import file_suffix, first_bytes, is_table, is_text, read_lines, text_digest
from tilt_hf.storage import Json, file_digest
from tilt_hf.synthetic.grammar_files import SUFFIXES

END_OF_TEXT = "<|endoftext|>"
_PROSE = (".txt", ".text", ".md")
# Each file is a document if there are enough files to hold out a tenth of them, unless their mean
# size shows that they are shards of running text.
_MIN_DOCUMENT_FILES = 10
_MAX_MEAN_DOCUMENT_SIZE = 4_000_000  # in bytes
_CHECKED_FILES = 20  # Only this many files of a split are checked for separators and non-prose.
_SAMPLE_LINES = 2000
_MIN_WRAPPED_LINES = 8  # With fewer lines, similar lengths may be chance and not wrapping.
_MIN_LINES = 10  # With fewer lines, a tenth of them cannot be held out.
_PIECE_LENGTH = (
    1000  # A text with too few lines is cut into pieces of at least this many characters.
)
_BREAKS = re.compile(r"[.!?](?= )|[。！？]"), re.compile(r"\S(?= )")
_INNER_STOP = re.compile(r"[^\W\d_][\"'”’)]*([.!?][\"'”’)]* +\S|[。！？].)")
_LAST_STOP = re.compile(r"[.!?。！？][\"'”’)」]*$")
_ENDS_A_LINE = re.compile(re.escape(END_OF_TEXT.encode()) + rb"[ \t]*[\r\n]")
# Each pattern matches the lines of a file that is not prose. Its value says what such a file holds,
# and what the user should do.
_NOT_PROSE = {
    r"\S+(\[.*\])? *(->|→|::=)( .*)?|\s*\|.*|%start .*|[\d.]+\t[A-Z]\w*\t[^\t]+(\t\d)?": (
        "the rules of a grammar",
        "To sample sentences from it, rename it to end in .pcfg or .gr, and give it as --source",
    ),
    r"\{.*\}|\[[\d, ]+\]": ("JSON Lines", "Rename it to end in .jsonl"),
    r"[\d.-]+(\t[^\t]*){9}": ("a treebank", "Rename it to end in .conllu, and use --task parse"),
    r"(\S+[ \t]){1,9}([BIES]-\S+|O)": (
        "a tagged word on each line",
        "Write each sentence's words on one line, without their tags",
    ),
    r"[^\t]*[^\s:](\t[^\t]+)+\t*": (
        "a table",
        "To read one column, pass its number, counting from 0, as --text_column",
    ),
}


class Passage(NamedTuple):
    """A piece of text as it is read: a whole document, or one line or paragraph of a file.

    Attributes:
        where: The file and line at which it starts, for messages.
        text: The text, exactly as a model that reads whole documents gets it.
        margin: The column at which its lines are wrapped, or 0 if they are not wrapped. The value 1
            means that all the lines of a paragraph are joined.
    """

    where: str
    text: str
    margin: int = 0

    def lines(self) -> list[str]:
        """Return the non-blank lines, after joining lines that were wrapped at a fixed width."""
        if not self.margin:
            return [line for line in map(str.strip, self.text.split("\n")) if line]
        groups = _paragraphs(enumerate(self.text.split("\n")), self.margin)
        is_unspaced = self.margin > 1 and self.text.count(" ", 0, 200) < 2  # as Japanese is
        gap = "" if is_unspaced else " "
        return [gap.join(line.strip() for _, line in group if line.strip()) for group in groups]


@dataclass(frozen=True)
class TextReader:
    """A reader that yields the documents, paragraphs or lines of text files or a text column."""

    source: DataSource
    row_type = Passage

    @classmethod
    def find(cls, data: Data, options: ReadOptions) -> "TextReader":
        """Return a reader for `data`, after looking for a separator such as `<|endoftext|>`."""
        if isinstance(data, str) and data in NAMED_DATA:
            NAMED_DATA[data].require_task(LM)
        source = resolve(data, options, _text_files).without_descriptions([options.text_column])
        files = list(chain.from_iterable(source.files.values()))
        for path in files:
            require(
                file_suffix(path) != ".conllu",
                f"{path} is a treebank, not running text. It is for --task parse.",
            )
            require(
                options.sample_by or source.root or file_suffix(path) not in SUFFIXES,
                f"{path} is a grammar, not text. Write its sentences with `tilt-hf export "
                f"{path.name} --format text --output_dir DIR`, and give that folder.",
            )
        if source.is_benchmark and options.document_separator in (None, NO_SEPARATOR):
            separator = None
        else:
            separator = _find_separator(list(filter(cls(source).is_text_file, files)), options)
        return cls(replace(source, options=replace(source.options, document_separator=separator)))

    def with_sample_by(self, sample_by: str) -> "TextReader":
        """Return a reader of the same files with another `sample_by` setting.

        That setting says whether each line, each paragraph or each file is one document.
        """
        options = replace(self.source.options, sample_by=sample_by, document_separator=None)
        return TextReader(replace(self.source, options=options))

    @property
    def choices(self) -> Json:
        """The document separator and the list of Hub configs, if this reader uses them.

        A run saves these beside the text's digests, to identify the data that it read.
        """
        source = self.source
        choices = {}
        if separator := source.options.document_separator:
            choices["document_separator"] = separator
        if source.hub and CONFIG_JOINER in (config := source.hub.config or ""):
            choices["configs"] = config
        return choices

    @property
    def tokenization(self) -> str:
        """The word tokenizer of a built-in corpus, such as `moses`, or `auto` to detect one."""
        name = self.source.name
        files = list(chain.from_iterable(self.source.files.values()))
        if name in WIKIPEDIAS:
            return "mecab" if self.language == "ja" else "moses"
        if name in HUB_CORPORA:
            return HUB_CORPORA[name].tokenization
        is_prose = any(is_table(path) or file_suffix(path) in (*_PROSE, "") for path in files)
        return "given" if files and not is_prose else "auto"  # code, or music

    @property
    def has_messages(self) -> bool:
        """Whether the rows are arrays of integers, such as messages between neural agents."""
        for table in self.source.tables.values():
            cell = next(table.rows()).get(self.source.options.text_column)
            return isinstance(cell, list) and all(type(word) is int for word in cell)
        path = next(chain.from_iterable(self.source.files.values()), None)
        if path is None or file_suffix(path) not in (".json", ".jsonl"):
            return False
        start = islice((line for _, line in read_lines(path, self.source.options.encoding)), 9)
        return bool(re.match(r"[\[\]\s,]+-?\d", "".join(start)))

    @property
    def language(self) -> str:
        """The language code for the Moses tokenizer, unless the user sets another."""
        name = self.source.name
        return name.removeprefix("wikipedia_") if name in WIKIPEDIAS else "en"

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of a table that hold its text."""
        column = self.source.options.text_column
        corpus = HUB_CORPORA.get(self.source.name)
        return corpus.columns if corpus and column == "text" else (column,)

    def is_text_file(self, part: Part) -> bool:
        """Return whether a file is plain text. It is a table if the user named any column."""
        options = self.source.options
        has_columns = options.column_names or options.delimiter or options.text_column.isdecimal()
        return not (is_table(part) or has_columns)

    def is_running(self, parts: Sequence[Part]) -> bool:
        """Return whether these files are one continuous text, and not separate documents."""
        return self._sample_by(parts) is None

    def _sample_by(self, parts: Sequence[Part]) -> str | None:
        """Return what counts as one document, such as a line, or None for one continuous text.

        By default, each file is a document if there are many, and a few files are continuous text.
        """
        options = self.source.options
        if options.sample_by or options.document_separator:
            return options.sample_by or "document"
        files = [part for part in parts if isinstance(part, Path) and self.is_text_file(part)]
        size = sum(path.stat().st_size for path in files)
        are_many = len(files) >= _MIN_DOCUMENT_FILES and size <= _MAX_MEAN_DOCUMENT_SIZE * len(
            files
        )
        return "document" if are_many or len(files) < len(parts) else None

    def read(self, parts: Sequence[Part], split: str = "") -> Iterator[tuple[int, Passage]]:
        """Yield each non-blank document, paragraph or line, with its file's index in `parts`."""
        options = self.source.options
        sample_by = self._sample_by(parts)
        for number, part in enumerate(parts):
            if not (isinstance(part, Path) and self.is_text_file(part)):
                passages = self._rows(part)
            elif options.document_separator:
                passages = _read_separated_documents(
                    part, options.encoding, options.document_separator
                )
            else:
                is_known_text = options.sample_by or self.source.is_benchmark or is_program(part)
                if not is_known_text and number < _CHECKED_FILES:
                    _require_prose(part, options.encoding)
                passages = read_passages(part, options.encoding, sample_by)
            yield from (
                (number, passage)
                for passage in passages
                if passage.text and not passage.text.isspace()
            )

    @staticmethod
    def text(passage: Passage) -> str:
        return passage.text

    def file_digests(self, parts: Sequence[Part]) -> tuple[list[str], list[str]]:
        """Return the digests of each file's bytes, and those of its text without whitespace."""
        files = [p for p in parts if isinstance(p, Path)]
        by_line = self.with_sample_by("line")
        texts = (text_digest(passage.text for _, passage in by_line.read([path])) for path in files)
        return list(map(file_digest, files)), list(texts)

    def _rows(self, part: Part) -> Iterator[Passage]:
        options = self.source.options
        margin = {"line": 0, "paragraph": 1}.get(options.sample_by or "")
        with advising(part, options, suggest_text):
            for where, cells in table_rows(part, self.columns, options):
                location = where.replace(str(part), part.name) if isinstance(part, Path) else where
                for text in (as_text(cell, where) for cell in cells):
                    yield Passage(
                        location, text, _wrap_column_of(text) if margin is None else margin
                    )


def _text_files(files: list[Path]) -> list[Path]:
    """Return the files that hold text, and leave out binary files.

    A file with a suffix such as .txt is always kept, so that damage to it raises an error.
    """
    texts = [
        path for path in files if is_table(path) or file_suffix(path) in _PROSE or is_text(path)
    ]
    return [path for path in texts if file_suffix(path) != ".conllu"] or texts


def _find_separator(files: list[Path], options: ReadOptions) -> str | None:
    """Return the string that separates documents in text files, or None.

    It is the user's `document_separator`, or else `<|endoftext|>` if some lines end with that.
    """
    user_separator = options.document_separator
    if user_separator == NO_SEPARATOR or (options.sample_by and not user_separator):
        return None
    if user_separator:
        require(not options.sample_by, "Give document_separator or sample_by, not both.")
        require(
            files,
            "document_separator is for text files, but this data is a table, in which each row "
            "is already a document. Leave the setting out.",
        )
        return user_separator
    starts = (first_bytes(path) for path in files[:_CHECKED_FILES] if not is_program(path))
    # Removing NUL bytes lets the pattern match in UTF-16 too.
    is_marked = any(_ENDS_A_LINE.search(start.replace(b"\0", b"")) for start in starts)
    return END_OF_TEXT if is_marked else None


def _read_separated_documents(
    path: Path, encoding: str | None, separator: str
) -> Iterator[Passage]:
    """Yield the documents between separators, without the white space around each."""
    pending = []
    tail = ""
    first = 1

    def document(text: str) -> Passage:
        return Passage(f"{path.name}, line {first}", text.strip(), _wrap_column_of(text.strip()))

    for number, line in read_lines(path, encoding):
        pending.append(f"{line}\n")
        tail = tail[-len(separator) :] + pending[-1]
        if separator in tail:
            *whole, tail = "".join(pending).split(separator)
            yield from map(document, whole)
            pending = [tail]
            first = number + (not tail.strip())
    yield document("".join(pending))


def read_passages(path: Path, encoding: str | None, sample_by: str | None) -> Iterator[Passage]:
    """Yield the lines, the paragraphs or the whole of a text file, as `sample_by` says.

    If `sample_by` is None, the file is one continuous text. Then each item is a line, or a
    paragraph whose lines are wrapped at a fixed width, and joining the items gives the text back.
    """
    location = f"{path.name}, line "
    if sample_by == "document":
        text = "".join(f"{line}\n" for _, line in read_lines(path, encoding))
        yield Passage(path.name, text, _wrap_column_of(text))
    elif sample_by == "line":
        yield from (
            Passage(f"{location}{number}", line) for number, line in read_lines(path, encoding)
        )
    elif sample_by == "paragraph":
        for group in _paragraphs(read_lines(path, encoding), 1):
            text = "\n".join(line for _, line in group if line.strip())
            yield Passage(f"{location}{group[0][0]}", text, 1)
    else:
        start = _first_lines(path, encoding)
        margin = _wrap_column(start)
        has_few_lines = sum(map(bool, start)) < _MIN_LINES
        for group in _paragraphs(read_lines(path, encoding), margin):
            where = f"{location}{group[0][0]}"
            text = "".join([f"{line}\n" for _, line in group])
            if has_few_lines and len(text) > 10 * _PIECE_LENGTH:
                yield from (Passage(where, part, _PIECE_LENGTH) for part in _cut_into_pieces(text))
            else:
                yield Passage(where, text, margin)


def _cut_into_pieces(text: str) -> Iterator[str]:
    """Cut a text that has no line breaks into pieces, so that it can be divided into splits.

    Each cut comes after a sentence if possible, and otherwise after a word.
    """
    start = 0
    while start < len(text):
        span = start + _PIECE_LENGTH, start + 2 * _PIECE_LENGTH
        cut = _BREAKS[0].search(text, *span) or _BREAKS[1].search(text, *span)
        stop = cut.end() if cut and span[1] < len(text) else span[1]
        yield text[start:stop]
        start = stop


def _require_prose(path: Path, encoding: str | None) -> None:
    sample = [line for line in _first_lines(path, encoding) if line.strip() and line[0] != "#"]
    for pattern, (kind, advice) in _NOT_PROSE.items():
        fits = re.compile(pattern).fullmatch
        fitting = sum(len(line) < 10**5 and bool(fits(line)) for line in sample)
        if fitting > 0.8 * len(sample):
            rows = format_rows([line.split("\t") for line in sample])
            raise error_with_fix(
                f"{path} holds {kind}, not running text. Its first lines are:{rows}{advice}. To "
                "read its lines as text anyway, pass:",
                {"sample_by": "line"},
            )


def _wrap_column_of(text: str) -> int:
    return _wrap_column(text[: 100 * _SAMPLE_LINES].split("\n"))


def _first_lines(path: Path, encoding: str | None) -> list[str]:
    return [line[: 10**5] for _, line in islice(read_lines(path, encoding), _SAMPLE_LINES)]


def _wrap_column(sample: Sequence[str]) -> int:
    """Return the column at which these lines are wrapped, or 0 if they are not.

    Lines count as wrapped if most have about the same width and end in mid-sentence, and some
    sentences end in mid-line.
    """
    if len(sample) <= _MIN_WRAPPED_LINES:
        return 0
    breaks = [(a.rstrip(), b) for a, b in pairwise(sample) if a.strip() and b.strip()]
    if len(breaks) < _MIN_WRAPPED_LINES:
        return 0
    margin = sorted(len(line) for line, _ in breaks)[int(0.95 * len(breaks))]
    is_wrapped = (
        20 <= margin <= 200
        and fmean(_is_full(*pair, margin) for pair in breaks) > 0.6
        and fmean(not _LAST_STOP.search(line) for line, _ in breaks) > 0.6
        and fmean(not after.lstrip()[0].isupper() for _, after in breaks) > 0.4
        and fmean(bool(_INNER_STOP.search(line)) for line, _ in breaks) > 0.05
    )
    return margin if is_wrapped else 0


def _is_full(line: str, after: str, margin: int) -> bool:
    """Return whether `line` is so long that the next line's first word would barely fit on it."""
    return len(line) + 1 + min(15, len(after.split(None, 1)[0])) > 0.8 * margin


def _paragraphs(
    numbered: Iterable[tuple[int, str]], margin: int
) -> Iterator[list[tuple[int, str]]]:
    """Yield the numbered lines of each paragraph, including the blank lines that follow it."""
    group: list[tuple[int, str]] = []
    for number, line in numbered:
        if line.strip() and group:
            last = group[-1][1].rstrip()
            if not (margin and last and _is_full(last, line, margin)):
                yield group
                group = []
        if line.strip() or group:
            group.append((number, line))
    if group:
        yield [(number, line) for number, line in group if line.strip()]
