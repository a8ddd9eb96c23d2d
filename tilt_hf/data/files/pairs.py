"""Minimal pairs: BLiMP, Zorro, or a user's own files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from difflib import SequenceMatcher
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from tilt_hf.data.files.csv_tables import NoColumn
from tilt_hf.data.files.layout import UNSPLIT
from tilt_hf.data.files.named import NAMED_PAIRS, ZORRO_PARADIGMS
from tilt_hf.data.files.resolve import Data, DataSource, ReadOptions, Selection, resolve
from tilt_hf.data.files.splits import Splits
from tilt_hf.data.files.splitting import plain, sample, table_of
from tilt_hf.data.files.tables import Part, as_text, has_columns, table_rows
from tilt_hf.errors import TiltError, require
from tilt_hf.notes import listed, note
from tilt_hf.reading import is_table, lines, suffix
from tilt_hf.storage import value_digest

# The good and the bad sentence, as the published benchmarks name them.
_COLUMNS = (
    ("sentence_good", "sentence_bad"),
    ("good_sentence", "bad_sentence"),
    ("good", "bad"),
    ("grammatical", "ungrammatical"),
    ("acceptable", "unacceptable"),
    ("correct", "wrong"),
    ("sen", "wrong_sen"),
)
_PARADIGMS = ("paradigm", "UID")
_MARKS = {"true": "", "false": "*"}  # as in CLAMS
_COMPARED = 200  # pairs of a text file, to see that they are pairs


class Pair(NamedTuple):
    paradigm: str
    good: str
    bad: str


def read_pairs(data: Data, options: ReadOptions) -> tuple[DataSource, list[Pair]]:
    if isinstance(data, str) and data in NAMED_PAIRS:
        return _named(data)
    dataset = _without_other_tables(resolve(data, options, _pair_files))
    parts = dataset.parts.get(UNSPLIT) or dataset.parts.get("test")
    require(parts, f"{data} has no test split, only {' and '.join(dataset.parts)}.")
    return dataset, _read(dataset, parts or [])


def pairs_to_score(dataset: DataSource, pairs: list[Pair], count: int | None) -> Splits[Pair]:
    """Keep `count` pairs of each paradigm: the first of a benchmark, or a sample of a user's."""
    by_paradigm = defaultdict(list)
    for row, pair in enumerate(pairs):
        by_paradigm[pair.paradigm].append(row)
    kept = []
    for rows in by_paradigm.values():
        if dataset.is_benchmark or count is None:
            kept += rows[:count]
        else:
            keys = table_of("\0".join(pairs[row][1:]) for row in rows)["key"]
            kept += [rows[place] for place in sample(keys, count)]
    return Splits({"test": [pairs[row] for row in sorted(kept)]}, {"name": dataset.name}, dataset)


def _named(name: str) -> tuple[DataSource, list[Pair]]:
    folder, kind = NAMED_PAIRS[name].folder(), NAMED_PAIRS[name].suffix
    files = [p for p in sorted(folder.iterdir()) if suffix(p) == kind and p.name[0].islower()]
    options = ReadOptions(encoding="utf-8", pair_order="bad_first")
    dataset = DataSource(name, options, {UNSPLIT: files}, root=folder, is_benchmark=True)
    pairs = _read(dataset, files)
    require(
        value_digest(sorted(pairs)) == NAMED_PAIRS[name].sha256,
        f"{folder} does not hold the published {name}. Replace it, or give it as a path.",
    )
    return dataset, pairs


def _pair_files(files: list[Path]) -> list[Path]:
    return [path for path in files if is_table(path) or suffix(path) == ".txt"]


def _without_other_tables(dataset: DataSource) -> DataSource:
    """Benchmarks ship scores and metadata beside their pairs."""
    files, options = dataset.files.get(UNSPLIT, []), dataset.options
    if not dataset.root:
        return dataset
    names = [name for pair in _candidates(options)[:2] for name in pair]

    def has_sentences(path: Path) -> bool:
        is_partly = (has_columns(path, [name], options.encoding) for name in names)
        return bool(_columns(path, options)) or any(is_partly)

    tables = [path for path in files if is_table(path) and has_sentences(path)]
    texts = [path for path in files if not is_table(path)]
    kept = [path for path in tables if suffix(path) == ".jsonl"] or tables + texts
    return dataset.without(set(files) - set(kept)) if kept else dataset


def _read(dataset: DataSource, parts: Sequence[Part]) -> list[Pair]:
    stems = Counter(map(_stem, parts))
    pairs: list[Pair] = []
    for part in parts:
        name = _stem(part) if stems[_stem(part)] == 1 else dataset.names([part])
        if isinstance(part, Path) and not is_table(part):
            found = list(_text(part, name, dataset.options))
        else:
            found = list(_table(part, name, dataset.options))
        require(found, f"{part} is empty: it holds no pairs.")
        pairs += found
    spellings: dict[str, str] = {}
    for paradigm in sorted({pair.paradigm for pair in pairs}):
        spellings.setdefault(paradigm.casefold(), paradigm)
    size = f"{len(pairs):,} pairs in {len(spellings):,} paradigm{'s' if len(spellings) > 1 else ''}"
    note(dataset.summary(Selection({"test": [*parts]}), {"test": size}))
    return [pair._replace(paradigm=spellings[pair.paradigm.casefold()]) for pair in pairs]


def _stem(part: Part) -> str:
    return part.name.removesuffix(".gz").rpartition(".")[0] or part.name


def _candidates(options: ReadOptions) -> Sequence[tuple[str, str]]:
    good, bad = options.good_column, options.bad_column
    return [(good, bad)] if good and bad else _COLUMNS


def _columns(part: Part, options: ReadOptions) -> tuple[str, str] | None:
    return next((c for c in _candidates(options) if has_columns(part, c, options.encoding)), None)


def _table(part: Part, name: str, options: ReadOptions) -> Iterator[Pair]:
    causes = []
    for columns in _candidates(options):
        try:
            rows = list(table_rows(part, columns, options.encoding))
            break
        except NoColumn as error:
            causes.append(error.cause)
    else:
        raise TiltError(f"{causes[0]} Name the columns with --good_column and --bad_column.")
    paradigms = _paradigms(part, columns, options) or [name] * len(rows)
    for (where, cells), paradigm in zip(rows, paradigms, strict=True):
        good, bad = (_sentence(as_text(cell, where)) for cell in cells)
        for column, value in zip((*columns, "the paradigm"), (good, bad, paradigm), strict=True):
            require(value, f"{where}: {column} is empty.")
        yield Pair(paradigm, good, bad)


def _paradigms(part: Part, columns: Sequence[str], options: ReadOptions) -> list[str] | None:
    """Each row's, from the column that groups the rows. One that only numbers them does not."""
    found, given = {}, options.paradigm_column
    for name in [given] if given else _PARADIGMS:
        if given or has_columns(part, [*columns, name], options.encoding):
            rows = table_rows(part, [*columns, name], options.encoding)
            values = ["" if cells[-1] is None else plain(str(cells[-1])) for _, cells in rows]
            if name != "UID" or len(set(values)) < len(values) or not values[0][-1:].isdigit():
                found[name] = values
    groups = len(set(zip(*found.values(), strict=True)))
    require(
        all(len(set(values)) == groups for values in found.values()),
        f"{part} groups its pairs by {' and by '.join(found)}, in different ways. Choose one with "
        "--paradigm_column.",
    )
    return next(iter(found.values()), None)


def _sentence(text: str) -> str:
    """A stray no-break space would make one sentence of a pair the less likely."""
    return re.sub(r"[ \t\r\n\xa0]+", " ", text.strip())


def _text(path: Path, name: str, options: ReadOptions) -> Iterator[Pair]:
    """Two sentences on a line with a tab between them, or on two lines. A star marks a bad one."""
    rows = [(n, line.strip().split("\t")) for n, line in lines(path, options.encoding)]
    rows = [(number, list(map(_sentence, cells))) for number, cells in rows if any(cells)]
    if not rows:
        return
    if len(rows[0][1]) > 1:
        header = [cell.casefold() for cell in rows[0][1]]
        if any(
            {good.casefold(), bad.casefold()} <= {*header} for good, bad in _candidates(options)
        ):
            yield from _table(path, name, options)
            return
    if all(len(cells) == 2 and cells[0].lower() in _MARKS for _, cells in rows):
        rows = [(number, [_MARKS[mark.lower()] + text]) for number, (mark, text) in rows]
    width = len(rows[0][1])
    require(
        width <= 2,
        f"{path}, line {rows[0][0]}: expected two sentences, not {width} cells. Save other layouts "
        "as a table with a header.",
    )
    for number, cells in rows:
        require(
            len(cells) == width,
            f"{path}, line {number}: expected {('one sentence', 'two sentences')[width - 1]}, as "
            f"on line {rows[0][0]}. Save other layouts as a table with a header.",
        )
    sentences = [cell for _, cells in rows for cell in cells]
    require(len(sentences) % 2 == 0, f"{path}, line {rows[-1][0]}: this sentence has no partner.")
    _require_minimal(path, sentences)
    pairs = list(zip(sentences[::2], sentences[1::2], strict=True))
    if all(one.startswith("*") != other.startswith("*") for one, other in pairs):
        for one, other in pairs:
            good, bad = (other, one) if one.startswith("*") else (one, other)
            yield Pair(name, good, bad[1:].strip())
        return
    known = "bad_first" if _stem(path) in ZORRO_PARADIGMS else None
    order = options.pair_order or known
    require(
        order,
        f"{path} does not say which sentence of a pair is the good one, as in "
        f"{listed(f'{one!r:.60}' for one in pairs[0])}. Pass --pair_order good_first or bad_first.",
    )
    for pair in pairs:
        yield Pair(name, *(pair if order == "good_first" else pair[::-1]))


def _require_minimal(path: Path, sentences: list[str]) -> None:
    """A sentence must be like its partner, and no more like its other neighbour."""
    start = [sentence[:300] for sentence in sentences[: 2 * _COMPARED]]
    likeness = [SequenceMatcher(None, a, b, False).ratio() for a, b in pairwise(start)]
    own, others = likeness[::2], likeness[1::2] or [0]
    require(
        median(own) >= max(0.5, median(others)),
        f"The sentences of {path} do not come in pairs that differ little, such as "
        f"{start[0]!r:.60} and {start[1]!r:.60}. Save them as a table with the columns "
        "sentence_good and sentence_bad.",
    )
