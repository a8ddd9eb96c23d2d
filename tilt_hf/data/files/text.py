"""Reading data as text: which files hold it, and where its documents and paragraphs end."""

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
_FEWEST_DOCUMENTS = 10  # text files, for a tenth of them to be held out whole
_LARGEST_DOCUMENTS = 4_000_000  # bytes on average; larger files are shards of running text
_CHECKED_FILES = 20  # of a split, for what they hold
_SAMPLE_LINES = 2000
_FEWEST_WRAPPED = 8  # lines, to tell a margin from chance
_FEWEST_LINES = 10  # for a tenth of them to be held out
_STRETCH = 1000  # characters
_BREAKS = re.compile(r"[.!?](?= )|[。！？]"), re.compile(r"\S(?= )")
_INNER_STOP = re.compile(r"[^\W\d_][\"'”’)]*([.!?][\"'”’)]* +\S|[。！？].)")
_LAST_STOP = re.compile(r"[.!?。！？][\"'”’)」]*$")
_ENDS_A_LINE = re.compile(re.escape(END_OF_TEXT.encode()) + rb"[ \t]*[\r\n]")
# What a text file may hold instead of text, and what to do with it.
_NOT_PROSE = {
    r"\S+(\[.*\])? *(->|→|::=)( .*)?|\s*\|.*|%start .*|[\d.]+\t[A-Z]\w*\t[^\t]+(\t\d)?": (
        "the rules of a grammar",
        "To sample sentences from it, give it as a source, with a name that ends in .pcfg or .gr",
    ),
    r"\{.*\}|\[[\d, ]+\]": ("JSON Lines", "End its name in .jsonl"),
    r"[\d.-]+(\t[^\t]*){9}": ("a treebank", "End its name in .conllu, and use --task parse"),
    r"(\S+[ \t]){1,9}([BIES]-\S+|O)": (
        "a tagged word on each line",
        "Write each sentence's words on one line, without their tags",
    ),
    r"[^\t]*[^\s:](\t[^\t]+)+\t*": (
        "a table",
        "To read one column, give --text_column its number, from 0",
    ),
}


class Passage(NamedTuple):
    """A document, or one line or paragraph of running text.

    Attributes:
        where: Its file and line, for a message.
        text: Its text, exactly as a model of whole documents gets it.
        margin: The column at which its lines are wrapped, or 0. With 1, every line is joined.
    """

    where: str
    text: str
    margin: int = 0

    def lines(self) -> list[str]:
        """Return its lines that are not blank, with wrapped ones joined again."""
        if not self.margin:
            return [line for line in map(str.strip, self.text.split("\n")) if line]
        groups = _paragraphs(enumerate(self.text.split("\n")), self.margin)
        gap = "" if self.margin > 1 and self.text.count(" ", 0, 200) < 2 else " "  # as in Japanese
        return [gap.join(line.strip() for _, line in group if line.strip()) for group in groups]


@dataclass(frozen=True)
class TextReader:
    """Reads the parts of a source as passages. It is a `RowReader` of the store."""

    source: DataSource
    row_type = Passage

    @classmethod
    def find(cls, data: Data, options: ReadOptions) -> "TextReader":
        """Resolve `data`, and settle whether a separator divides its files into documents."""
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
            separator = _separator(list(filter(cls(source).is_text_file, files)), options)
        return cls(replace(source, options=replace(source.options, document_separator=separator)))

    def with_sample_by(self, sample_by: str) -> "TextReader":
        """Return a reader of the same files that takes these units for documents."""
        options = replace(self.source.options, sample_by=sample_by, document_separator=None)
        return TextReader(replace(self.source, options=options))

    @property
    def choices(self) -> Json:
        """What a run's identity records of this reading, beside the digests that it gives."""
        source, choices = self.source, {}
        if separator := source.options.document_separator:
            choices["document_separator"] = separator
        if source.hub and CONFIG_JOINER in (config := source.hub.config or ""):
            choices["configs"] = config
        return choices

    @property
    def tokenization(self) -> str:
        """The tokenization that the text is known to need, or `auto`."""
        name, files = self.source.name, list(chain.from_iterable(self.source.files.values()))
        if name in WIKIPEDIAS:
            return "mecab" if self.language == "ja" else "moses"
        if name in HUB_CORPORA:
            return HUB_CORPORA[name].tokenization
        is_prose = any(is_table(path) or file_suffix(path) in (*_PROSE, "") for path in files)
        return "given" if files and not is_prose else "auto"  # code, or music

    @property
    def has_messages(self) -> bool:
        """Whether its rows are arrays of integers, as those of an emergent language are."""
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
        """The language whose Moses rules apply, unless the user names another."""
        name = self.source.name
        return name.removeprefix("wikipedia_") if name in WIKIPEDIAS else "en"

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns of a table that hold its text."""
        column, corpus = self.source.options.text_column, HUB_CORPORA.get(self.source.name)
        return corpus.columns if corpus and column == "text" else (column,)

    def is_text_file(self, part: Part) -> bool:
        """Return whether a part is plain text. It is a table if the user speaks of its columns."""
        options = self.source.options
        has_columns = options.column_names or options.delimiter or options.text_column.isdecimal()
        return not (is_table(part) or has_columns)

    def is_running(self, parts: Sequence[Part]) -> bool:
        """Return whether these parts are running text, whose passages continue each other."""
        return self._sample_by(parts) is None

    def _sample_by(self, parts: Sequence[Part]) -> str | None:
        """Many text files are a document each, and a few are running text."""
        options = self.source.options
        if options.sample_by or options.document_separator:
            return options.sample_by or "document"
        files = [part for part in parts if isinstance(part, Path) and self.is_text_file(part)]
        size = sum(path.stat().st_size for path in files)
        are_many = len(files) >= _FEWEST_DOCUMENTS and size <= _LARGEST_DOCUMENTS * len(files)
        return "document" if are_many or len(files) < len(parts) else None

    def read(self, parts: Sequence[Part], split: str = "") -> Iterator[tuple[int, Passage]]:
        """Yield each passage that is not blank, with the number of its part."""
        options, sample_by = self.source.options, self._sample_by(parts)
        for number, part in enumerate(parts):
            if not (isinstance(part, Path) and self.is_text_file(part)):
                read = self._rows(part)
            elif options.document_separator:
                read = _separated(part, options.encoding, options.document_separator)
            else:
                is_sure = options.sample_by or self.source.is_benchmark or is_program(part)
                if not is_sure and number < _CHECKED_FILES:
                    _require_prose(part, options.encoding)
                read = read_passages(part, options.encoding, sample_by)
            yield from ((number, one) for one in read if one.text and not one.text.isspace())

    @staticmethod
    def text(passage: Passage) -> str:
        return passage.text

    def file_digests(self, parts: Sequence[Part]) -> tuple[list[str], list[str]]:
        """Digest each file's bytes, and its text in a way that no format or layout changes."""
        files, by_line = [p for p in parts if isinstance(p, Path)], self.with_sample_by("line")
        texts = (text_digest(one.text for _, one in by_line.read([path])) for path in files)
        return list(map(file_digest, files)), list(texts)

    def _rows(self, part: Part) -> Iterator[Passage]:
        options = self.source.options
        margin = {"line": 0, "paragraph": 1}.get(options.sample_by or "")
        with advising(part, options, suggest_text):
            for where, cells in table_rows(part, self.columns, options):
                place = where.replace(str(part), part.name) if isinstance(part, Path) else where
                for text in (as_text(cell, where) for cell in cells):
                    yield Passage(place, text, _margin_of(text) if margin is None else margin)


def _text_files(files: list[Path]) -> list[Path]:
    """Leave out binary files. One that claims to be text is kept, so that damage is refused."""
    texts = [
        path for path in files if is_table(path) or file_suffix(path) in _PROSE or is_text(path)
    ]
    return [path for path in texts if file_suffix(path) != ".conllu"] or texts


def _separator(files: list[Path], options: ReadOptions) -> str | None:
    """Return the text between documents: what the user says, or the mark that ends some lines."""
    given = options.document_separator
    if given == NO_SEPARATOR or (options.sample_by and not given):
        return None
    if given:
        require(not options.sample_by, "Give document_separator or sample_by, not both.")
        require(files, "document_separator is for text files. Each row of a table is a document.")
        return given
    starts = (first_bytes(path) for path in files[:_CHECKED_FILES] if not is_program(path))
    is_marked = any(_ENDS_A_LINE.search(start.replace(b"\0", b"")) for start in starts)  # UTF-16
    return END_OF_TEXT if is_marked else None


def _separated(path: Path, encoding: str | None, separator: str) -> Iterator[Passage]:
    """Yield the documents between separators, without the white space around each."""
    pending, tail, first = [], "", 1

    def document(text: str) -> Passage:
        return Passage(f"{path.name}, line {first}", text.strip(), _margin_of(text.strip()))

    for number, line in read_lines(path, encoding):
        pending.append(f"{line}\n")
        tail = tail[-len(separator) :] + pending[-1]
        if separator in tail:
            *whole, tail = "".join(pending).split(separator)
            yield from map(document, whole)
            pending, first = [tail], number + (not tail.strip())
    yield document("".join(pending))


def read_passages(path: Path, encoding: str | None, sample_by: str | None) -> Iterator[Passage]:
    """Yield the units that `sample_by` names, or else those of running text.

    Those are its lines or its wrapped paragraphs, which give the text again when they are joined.
    """
    place = f"{path.name}, line "
    if sample_by == "document":
        text = "".join(f"{line}\n" for _, line in read_lines(path, encoding))
        yield Passage(path.name, text, _margin_of(text))
    elif sample_by == "line":
        yield from (
            Passage(f"{place}{number}", line) for number, line in read_lines(path, encoding)
        )
    elif sample_by == "paragraph":
        for group in _paragraphs(read_lines(path, encoding), 1):
            text = "\n".join(line for _, line in group if line.strip())
            yield Passage(f"{place}{group[0][0]}", text, 1)
    else:
        start = _first_lines(path, encoding)
        margin, has_few_lines = _margin(start), sum(map(bool, start)) < _FEWEST_LINES
        for group in _paragraphs(read_lines(path, encoding), margin):
            where, text = f"{place}{group[0][0]}", "".join([f"{line}\n" for _, line in group])
            if has_few_lines and len(text) > 10 * _STRETCH:
                yield from (Passage(where, part, _STRETCH) for part in _stretches(text))
            else:
                yield Passage(where, text, margin)


def _stretches(text: str) -> Iterator[str]:
    """Cut a text with no line ends after sentences or else words, so that some can be held out."""
    start = 0
    while start < len(text):
        span = start + _STRETCH, start + 2 * _STRETCH
        cut = _BREAKS[0].search(text, *span) or _BREAKS[1].search(text, *span)
        stop = cut.end() if cut and span[1] < len(text) else span[1]
        yield text[start:stop]
        start = stop


def _require_prose(path: Path, encoding: str | None) -> None:
    sample = [line for line in _first_lines(path, encoding) if line.strip() and line[0] != "#"]
    for pattern, (kind, cure) in _NOT_PROSE.items():
        fits = re.compile(pattern).fullmatch
        fitting = sum(len(line) < 10**5 and bool(fits(line)) for line in sample)
        if fitting > 0.8 * len(sample):
            rows = format_rows([line.split("\t") for line in sample])
            raise error_with_fix(
                f"{path} holds {kind}, not running text. Its first lines are:{rows}{cure}. To read "
                "its lines as text all the same, pass:",
                {"sample_by": "line"},
            )


def _margin_of(text: str) -> int:
    return _margin(text[: 100 * _SAMPLE_LINES].split("\n"))


def _first_lines(path: Path, encoding: str | None) -> list[str]:
    return [line[: 10**5] for _, line in islice(read_lines(path, encoding), _SAMPLE_LINES)]


def _margin(sample: Sequence[str]) -> int:
    """Return the column at which these lines are wrapped, or 0 if they are not.

    Lines are wrapped if most fill one width and break off, and sentences end inside them.
    """
    if len(sample) <= _FEWEST_WRAPPED:
        return 0
    breaks = [(a.rstrip(), b) for a, b in pairwise(sample) if a.strip() and b.strip()]
    if len(breaks) < _FEWEST_WRAPPED:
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
    """Return whether the first word of the next line would hardly have fitted on `line`."""
    return len(line) + 1 + min(15, len(after.split(None, 1)[0])) > 0.8 * margin


def _paragraphs(
    numbered: Iterable[tuple[int, str]], margin: int
) -> Iterator[list[tuple[int, str]]]:
    """Yield the lines of each paragraph, with the blank ones that part it from the next."""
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
