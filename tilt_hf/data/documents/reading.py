"""A dataset as text: which files hold it, and what a document is."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from pathlib import Path

from tilt_hf.config.tasks import LM
from tilt_hf.data.files.layout import is_program
from tilt_hf.data.files.named import HUB_CORPORA, NAMED_DATA, WIKIPEDIAS
from tilt_hf.data.files.prose import Passage, margin_of, passages, require_prose
from tilt_hf.data.files.resolve import Data, DataSource, ReadOptions, resolve
from tilt_hf.data.files.tables import Part, as_text, table_rows
from tilt_hf.errors import require
from tilt_hf.reading import is_table, is_text, lines, suffix, text_digest
from tilt_hf.storage import file_digest
from tilt_hf.synthetic.grammar_files import SUFFIXES

_PROSE = (".txt", ".text", ".md")
_FEWEST_DOCUMENTS = 10  # text files, for a tenth of them to be held out whole
_LARGEST_DOCUMENTS = 4_000_000  # bytes on average; larger files are shards of running text
_CHECKED_FILES = 20  # of a split, for whether they are prose


@dataclass(frozen=True)
class Text:
    dataset: DataSource

    @classmethod
    def find(cls, data: Data, options: ReadOptions) -> "Text":
        if isinstance(data, str) and data in NAMED_DATA:
            NAMED_DATA[data].require_task(LM)
        dataset = resolve(data, options, _text_files).without_descriptions([options.text_column])
        for path in (path for paths in dataset.files.values() for path in paths):
            require(
                suffix(path) != ".conllu",
                f"{path} is a treebank, not running text. It is for --task parse.",
            )
            require(
                options.sample_by or dataset.root or suffix(path) not in SUFFIXES,
                f"{path} is a grammar, not text. Write its sentences with `tilt-hf export "
                f"{path.name} --format text --output_dir DIR`, and give that folder.",
            )
        return cls(dataset)

    def request(self) -> list[object]:
        """All that decides what is read and what is said of it, but for a Hub dataset's commit."""
        dataset = self.dataset
        names = dataset.names(chain(dataset.others, *dataset.files.values()), most=10**9)
        content = asdict(dataset.hub) if dataset.hub else dataset.digests()
        return [dataset.name, names, content, repr(dataset.options)]

    @property
    def tokenization(self) -> str:
        """The one that it is known to need, or `auto`."""
        name, files = self.dataset.name, [p for own in self.dataset.files.values() for p in own]
        if name in WIKIPEDIAS:
            return "mecab" if self.language == "ja" else "moses"
        if name in HUB_CORPORA:
            return HUB_CORPORA[name].tokenization
        is_prose = any(is_table(path) or suffix(path) in (*_PROSE, "") for path in files)
        return "given" if files and not is_prose else "auto"  # code, or music

    @property
    def has_messages(self) -> bool:
        """Whether its rows are arrays of integers, as those of an emergent language are."""
        for table in self.dataset.tables.values():
            cell = next(table.rows()).get(self.dataset.options.text_column)
            return isinstance(cell, list) and all(type(word) is int for word in cell)
        path = next((p for own in self.dataset.files.values() for p in own), None)
        if path is None or suffix(path) not in (".json", ".jsonl"):
            return False
        start = islice((line for _, line in lines(path, self.dataset.options.encoding)), 9)
        return bool(re.match(r"[\[\]\s,]+-?\d", "".join(start)))

    @property
    def language(self) -> str:
        name = self.dataset.name
        return name.removeprefix("wikipedia_") if name in WIKIPEDIAS else "en"

    @property
    def columns(self) -> tuple[str, ...]:
        column, corpus = self.dataset.options.text_column, HUB_CORPORA.get(self.dataset.name)
        return corpus.columns if corpus and column == "text" else (column,)

    @property
    def unit(self) -> str:
        return f"{self.dataset.options.sample_by or 'document'}s"

    def is_running(self, parts: Sequence[Part]) -> bool:
        return self._sample_by(parts) is None

    def _sample_by(self, parts: Sequence[Part]) -> str | None:
        """Many text files are a document each, and a few are running text."""
        options = self.dataset.options
        if options.sample_by:
            return options.sample_by
        files = [part for part in parts if isinstance(part, Path) and not is_table(part)]
        size = sum(path.stat().st_size for path in files)
        are_many = len(files) >= _FEWEST_DOCUMENTS and size <= _LARGEST_DOCUMENTS * len(files)
        return "document" if are_many or len(files) < len(parts) else None

    def read(self, parts: Sequence[Part]) -> Iterator[tuple[int, Passage]]:
        """Each passage that is not blank, with the number of its file."""
        options, sample_by = self.dataset.options, self._sample_by(parts)
        for number, part in enumerate(parts):
            if isinstance(part, Path) and not is_table(part):
                is_sure = options.sample_by or self.dataset.is_benchmark
                if not (is_sure or is_program(part)) and number < _CHECKED_FILES:
                    require_prose(part, options.encoding)
                found = passages(part, options.encoding, sample_by)
            else:
                found = self._rows(part)
            for passage in found:
                if passage.text and not passage.text.isspace():
                    yield number, passage

    def file_digests(self, parts: Sequence[Part]) -> tuple[list[str], list[str]]:
        """Of each file's bytes, and of its text in a way that no format or layout changes."""
        files = [part for part in parts if isinstance(part, Path)]
        by_line = Text(
            replace(self.dataset, options=replace(self.dataset.options, sample_by="line"))
        )
        texts = (text_digest(one.text for _, one in by_line.read([path])) for path in files)
        return list(map(file_digest, files)), list(texts)

    def _rows(self, part: Part) -> Iterator[Passage]:
        options = self.dataset.options
        for where, cells in table_rows(part, self.columns, options.encoding):
            for text in (as_text(cell, where) for cell in cells):
                margin = {"line": 0, "paragraph": 1}.get(options.sample_by or "")
                place = where.replace(str(part), part.name) if isinstance(part, Path) else where
                yield Passage(place, text, margin_of(text) if margin is None else margin)


def _text_files(files: list[Path]) -> list[Path]:
    """Not binary ones. A file that claims to be text is read, so that damage to it is refused."""
    found = [path for path in files if is_table(path) or suffix(path) in _PROSE or is_text(path)]
    return [path for path in found if suffix(path) != ".conllu"] or found
