"""This module reads and checks minimal pairs, from BLiMP, Zorro or a user's files.

A minimal pair is a grammatical sentence and an ungrammatical one that differs from it slightly.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher, get_close_matches
from itertools import pairwise
from pathlib import Path
from statistics import median, median_low
from typing import NamedTuple

from tilt_hf.data.examples import ExampleReader
from tilt_hf.data.files.advice import advising, suggest_pairs
from tilt_hf.data.files.csv_tables import MissingColumn
from tilt_hf.data.files.layout import UNSPLIT
from tilt_hf.data.files.named import NAMED_PAIRS, ZORRO_PARADIGMS
from tilt_hf.data.files.refusals import error_with_fix, format_rows
from tilt_hf.data.files.resolve import Data, DataSource, ReadOptions, Selection, resolve
from tilt_hf.data.files.splitting import sample_indices, text_keys
from tilt_hf.data.files.tables import Part, as_text, has_columns, table_rows
from tilt_hf.data.labels import describe_misspellings, find_misspellings
from tilt_hf.data.store import Purpose, Rows, Splits, Store
from tilt_hf.data.tokenizers import symbols_of
from tilt_hf.errors import TiltError, require
from tilt_hf.reading import file_suffix, is_table, normalize_text, read_lines
from tilt_hf.storage import value_digest

# These are the names that published benchmarks give the columns of the good and the bad sentence.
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
_IS_GOOD = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_CHECKED_PAIRS = 200  # This many pairs of each file are checked for similar sentences.
_MIN_SIMILARITY = 0.5


class Pair(NamedTuple):
    """A grammatical sentence, an ungrammatical one, and the subtest (paradigm) they belong to."""

    paradigm: str
    good: str
    bad: str


def read_pairs(data: Data, options: ReadOptions) -> tuple[DataSource, list[Pair]]:
    """Read and check all the minimal pairs of a benchmark such as BLiMP, or of a user's data."""
    named = NAMED_PAIRS.get(data) if isinstance(data, str) else None
    if named:
        folder = named.folder()
        files = [
            p
            for p in sorted(folder.iterdir())
            if file_suffix(p) == named.suffix and p.name[0].islower()
        ]
        options = ReadOptions(encoding="utf-8", pair_order="bad_first")
        source = DataSource(named.name, options, {UNSPLIT: files}, root=folder, is_benchmark=True)
    else:
        source = _without_other_tables(resolve(data, options, _pair_files))

    reader = PairReader(source)
    store = Store(reader, Purpose.SCORING, None, selection=reader.selection)
    if source.files and not (named or options.named_files):
        _require_different_files(source, reader.selection().parts["test"], store.rows["test"])
    pairs = _with_one_spelling(list(store.rows["test"]), source.name)
    if named:
        require(
            value_digest(sorted(pairs)) == named.sha256,
            f"{source.root} does not hold the published {data}. Replace its files with the "
            "published ones. To score them as they are, give the folder's path as --data.",
        )
    count = len({pair.paradigm for pair in pairs})
    store.describe({"test": f"{len(pairs):,} pairs in {count:,} paradigm{'s' * (count > 1)}"})
    return source, pairs


def pairs_to_score(source: DataSource, pairs: list[Pair], count: int | None) -> Splits[Pair]:
    """Keep `count` minimal pairs of each subtest (paradigm), or all of them if `count` is None.

    A benchmark keeps its first pairs, and a user's data keeps a fixed sample.
    """
    by_paradigm = defaultdict(list)
    for row, pair in enumerate(pairs):
        by_paradigm[pair.paradigm].append(row)
    selected_rows = []
    for rows in by_paradigm.values():
        if source.is_benchmark or count is None:
            selected_rows += rows[:count]
        else:
            keys = text_keys("\0".join(pairs[row][1:]) for row in rows)
            selected_rows += [rows[index] for index in sample_indices(keys, count)]
    return Splits(
        {"test": [pairs[row] for row in sorted(selected_rows)]}, {"name": source.name}, source
    )


@dataclass(frozen=True)
class PairReader(ExampleReader[Pair]):
    """A reader of minimal pairs from tables and text files."""

    row_type = Pair

    def selection(self) -> Selection:
        """Select the test split, or all of the data if it has no splits."""
        parts = self.source.parts
        if not parts.keys() & {UNSPLIT, "test"}:
            raise error_with_fix(
                f"{self.source.name} has no test split, only {' and '.join(parts)}. To score the "
                f"{[*parts][-1]} split, pass:",
                self.source.fix_for({"test": [*parts.values()][-1]}),
            )
        return Selection({"test": parts.get(UNSPLIT) or parts["test"]})

    def text(self, row: Pair) -> str:
        return f"{row.good}\n{row.bad}"

    def read_part(self, part: Part, split: str) -> list[Pair]:
        options = self.source.options
        has_unique_name = [*map(_stem, self.selection().parts["test"])].count(_stem(part)) == 1
        name = _stem(part) if has_unique_name else self.source.names([part])
        names_columns = options.good_column or options.column_names or options.text_column != "text"
        if isinstance(part, Path) and not (is_table(part) or names_columns):
            pairs = list(_text_pairs(part, name, options))
        else:
            pairs = _table_pairs(part, name, options)
        require(pairs, f"{part} is empty: it holds no pairs.")
        if not self.source.is_benchmark:
            _require_similar(part, [pair[1:] for pair in pairs])
        return pairs


def _pair_files(files: list[Path]) -> list[Path]:
    return [path for path in files if is_table(path) or file_suffix(path) == ".txt"]


def _without_other_tables(source: DataSource) -> DataSource:
    """Leave out the tables of scores and metadata that a benchmark ships beside its sentences."""
    files = source.files.get(UNSPLIT, [])
    options = source.options
    if not source.root or options.named_files:
        return source
    names = [name for pair in _candidate_columns(options)[:2] for name in pair]

    def has_sentences(path: Path) -> bool:
        has_each_column = (has_columns(path, [name], options) for name in names)
        return bool(_find_columns(path, options)) or any(has_each_column)

    tables = [path for path in files if is_table(path) and has_sentences(path)]
    texts = [path for path in files if not is_table(path)]
    pair_files = [path for path in tables if file_suffix(path) == ".jsonl"] or tables + texts
    return source.without(set(files) - set(pair_files)) if pair_files else source


def _require_different_files(source: DataSource, parts: list[Part], rows: Rows[Pair]) -> None:
    """Raise an error if two files hold mostly the same pairs, as a raw and a cleaned copy do."""
    first_file: dict[int, int] = {}
    shared: Counter[tuple[int, int]] = Counter()
    files = rows.field("file").tolist()
    for key, file in zip(rows.field("key").tolist(), files, strict=True):
        shared[first_file.setdefault(key, file), file] += 1
    sizes = Counter(files)
    for (first, second), count in shared.items():
        if first != second and 2 * count > min(sizes[first], sizes[second]):
            raise error_with_fix(
                f"The files {source.names([parts[first]])} and {source.names([parts[second]])} of "
                f"{source.name} share {count:,} pairs, which would be scored twice. Name the "
                "files to score, as in:",
                source.fix_for({"test": [parts[second]]}),
            )


def _with_one_spelling(pairs: list[Pair], name: str) -> list[Pair]:
    """Merge subtests (paradigms) whose names differ only in case, and reject other misspellings."""
    spellings: dict[str, str] = {}
    for paradigm in sorted({pair.paradigm for pair in pairs}):
        spellings.setdefault(paradigm.casefold(), paradigm)
    pairs = [Pair(spellings[paradigm.casefold()], good, bad) for paradigm, good, bad in pairs]
    counts = Counter(pair.paradigm for pair in pairs)
    misspellings = find_misspellings(counts)
    large = [paradigm for paradigm, count in counts.items() if count >= 5]
    for paradigm in (paradigm for paradigm, count in counts.items() if count == 1):
        if close := get_close_matches(paradigm, large, 1, 0.85):
            misspellings[paradigm] = close[0]
    if misspellings:
        example = next(pair.good for pair in pairs if pair.paradigm in misspellings)
        raise TiltError(
            f"These paradigm names in {name} look like misspellings of others: "
            f"{describe_misspellings(misspellings, counts)}. Each would count as a whole paradigm "
            f"in the mean score. Correct the table, starting with the row {example!r:.80}."
        )
    return pairs


def _stem(part: Part) -> str:
    return part.name.removesuffix(".gz").rpartition(".")[0] or part.name


def _candidate_columns(options: ReadOptions) -> Sequence[tuple[str, str]]:
    good = options.good_column
    bad = options.bad_column
    return [(good, bad)] if good and bad else _COLUMNS


def _find_columns(part: Part, options: ReadOptions) -> tuple[str, str] | None:
    """Return the columns of the grammatical and the ungrammatical sentence, or None.

    For a table with one sentence in each row, return the sentence's column and the column that
    marks it as grammatical (1) or not (0).
    """
    marked = [] if options.good_column else [(options.text_column, options.label_column)]
    candidates = [*_candidate_columns(options), *marked]
    if (options.text_column, options.label_column) != ("text", "label"):
        candidates = marked or candidates
    return next((names for names in candidates if has_columns(part, names, options)), None)


def _table_pairs(part: Part, name: str, options: ReadOptions) -> list[Pair]:
    with advising(part, options, suggest_pairs):
        is_marked = options.text_column != "text" and not options.good_column
        expected_columns = (
            (options.text_column, options.label_column)
            if is_marked
            else _candidate_columns(options)[0]
        )
        columns = _find_columns(part, options) or expected_columns
        try:
            rows = list(table_rows(part, columns, options))
        except MissingColumn:
            if any(
                _is_only_a_header(part, names, options) for names in _candidate_columns(options)
            ):
                return []
            raise
        paradigms = _read_paradigms(part, columns, options) or [name] * len(rows)
    pairs = []
    is_marked = not options.good_column and columns == (options.text_column, options.label_column)
    for (where, cells), paradigm in zip(rows, paradigms, strict=True):
        texts = [str(cell) if type(cell) in (int, bool) else as_text(cell, where) for cell in cells]
        pairs.append(Pair(paradigm, *map(_normalize_spaces, texts)))
        for column, value in zip(("the paradigm", *columns), pairs[-1], strict=True):
            require(value, f"{where}: {column} is empty.")
    if is_marked:
        return _pair_consecutive_rows([where for where, _ in rows], pairs)
    if pairs and all(pair.bad.lower() in _IS_GOOD for pair in pairs):
        raise error_with_fix(
            f"The column {columns[1]} of {part} holds labels, and not "
            f"sentences:{format_rows([pair[1:] for pair in pairs], columns)}If the rows alternate "
            "between good and bad sentences, leave out --good_column and --bad_column, and pass:",
            {"text_column": columns[0], "label_column": columns[1]},
        )
    return pairs


def _is_only_a_header(part: Part, columns: Sequence[str], options: ReadOptions) -> bool:
    try:
        return not next(table_rows(part, columns, options), None)
    except MissingColumn:
        return False


def _pair_consecutive_rows(locations: list[str], rows: list[Pair]) -> list[Pair]:
    """Combine every two consecutive rows into a grammatical and an ungrammatical sentence.

    The table has one sentence in each row. So in each of `rows`, the field `good` holds the
    sentence, and the field `bad` holds its label: 1 if it is grammatical, or 0 if not.
    """
    pairs = []
    for start in range(0, len(rows), 2):
        two_rows = rows[start : start + 2]
        marks = [_IS_GOOD.get(row.bad.lower()) for row in two_rows]
        if set(marks) != {True, False} or two_rows[0].paradigm != two_rows[1].paradigm:
            raise TiltError(
                f"{locations[start]}: this row and the next should be a pair from one paradigm, "
                "with the label 1 for the good sentence and 0 for the bad "
                f"one:{format_rows([r[1:] for r in two_rows])}If the sentences do not come in "
                "pairs, use the task classify or prompt."
            )
        good, bad = two_rows if marks[0] else two_rows[::-1]
        pairs.append(Pair(good.paradigm, good.good, bad.good))
    return pairs


def _read_paradigms(part: Part, columns: Sequence[str], options: ReadOptions) -> list[str] | None:
    """Return the subtest (paradigm) of each minimal pair, or None if no column gives it.

    BLiMP calls that column `UID`, but a column `UID` that only numbers the rows is ignored.
    """
    groupings = {}
    named_column = options.paradigm_column
    for name in [named_column] if named_column else _PARADIGMS:
        if named_column or has_columns(part, [*columns, name], options):
            rows = table_rows(part, [*columns, name], options)
            values = [
                "" if cells[-1] is None else normalize_text(str(cells[-1])) for _, cells in rows
            ]
            if name != "UID" or len(set(values)) < len(values) or not values[0][-1:].isdigit():
                groupings[name] = values
    groups = len(set(zip(*groupings.values(), strict=True)))
    if any(len(set(values)) != groups for values in groupings.values()):
        rows_shown = format_rows(list(zip(*groupings.values(), strict=True)), list(groupings))
        raise error_with_fix(
            f"{part} has two columns that could name the paradigms, and they group the pairs "
            f"differently:{rows_shown}Choose one, as in:",
            {"paradigm_column": next(iter(groupings))},
        )
    return next(iter(groupings.values()), None)


def _normalize_spaces(text: str) -> str:
    """Normalize spaces, because a stray no-break space would lower a sentence's model score."""
    return re.sub(r"[ \t\r\n\xa0]+", " ", text.strip())


def _text_pairs(path: Path, name: str, options: ReadOptions) -> Iterator[Pair]:
    """Yield the minimal pairs of a text file, each on two lines or on one line with a tab.

    A star or `False` before a sentence marks it as the ungrammatical one. Otherwise the setting
    `pair_order` says which one comes first.
    """
    rows = [
        (number, line.strip().split("\t")) for number, line in read_lines(path, options.encoding)
    ]
    rows = [(number, list(map(_normalize_spaces, cells))) for number, cells in rows if any(cells)]
    if not rows:
        return
    if all(len(cells) == 2 and cells[0].lower() in _IS_GOOD for _, cells in rows):  # as in CLAMS
        rows = [(n, ["*" * (not _IS_GOOD[mark.lower()]) + text]) for n, (mark, text) in rows]
    width = len(rows[0][1])
    header = {cell.casefold() for cell in rows[0][1]}
    if width > 2 or any({good, bad} <= header for good, bad in _COLUMNS):
        yield from _table_pairs(path, name, options)
        return
    for number, cells in rows:
        require(
            len(cells) == width,
            f"{path}, line {number}: expected {('one sentence', 'two sentences')[width - 1]}, as "
            f"on line {rows[0][0]}. Save other layouts as a table with a header.",
        )
    sentences = [cell for _, cells in rows for cell in cells]
    require(
        len(sentences) % 2 == 0,
        f"{path}, line {rows[-1][0]}: this sentence has no partner, because the file has an odd "
        "number of sentences. Check for a missing or an extra line.",
    )
    pairs = list(zip(sentences[::2], sentences[1::2], strict=True))
    if all(first.startswith("*") != second.startswith("*") for first, second in pairs):
        for first, second in pairs:
            good, bad = (second, first) if first.startswith("*") else (first, second)
            yield Pair(name, good, bad[1:].strip())
        return
    if not (is_zorro := _stem(path) in ZORRO_PARADIGMS):
        _require_similar(path, pairs, follow_each_other=True)
    order = options.pair_order or ("bad_first" if is_zorro else None)
    if not order:
        raise error_with_fix(
            f"{path} does not say which sentence of a pair is the good one. Its first pairs are:"
            f"{format_rows(pairs, ['first', 'second'])}If it is the second, pass --pair_order "
            "bad_first. If it is the first, pass:",
            {"pair_order": "good_first"},
        )
    for pair in pairs:
        yield Pair(name, *(pair if order == "good_first" else pair[::-1]))


def _similarity(first: str, second: str) -> float:
    """Return how similar two sentences are, from 0 to 1, in their characters or their words."""
    if sorted(first) == sorted(second):  # Only the order differs.
        return 1.0
    words, other_words = (Counter(symbols_of(text.casefold())) for text in (first, second))
    shared = 2 * (words & other_words).total() / max(1, words.total() + other_words.total())
    return max(shared, SequenceMatcher(None, first[:300], second[:300], False).ratio())


def _require_similar(
    part: Part, pairs: Sequence[tuple[str, ...]], follow_each_other: bool = False
) -> None:
    """Raise an error unless the rows look like minimal pairs: two sentences that barely differ.

    They do not if a pair's two sentences are very different, are identical, or are more similar to
    those of the next pair.
    """
    pairs = pairs[:_CHECKED_PAIRS]
    within = median(_similarity(*pair) for pair in pairs)
    neighbours = list(pairwise(pairs))
    across = [[_similarity(first[1], second[0]) for first, second in neighbours]]
    if not follow_each_other:
        across.append([_similarity(first[0], second[1]) for first, second in neighbours])
    slack = 0 if follow_each_other else 0.1
    is_shifted = len(pairs) > 2 and any(median_low(side) > within + slack for side in across)
    are_the_same = len(pairs) > 2 and all(first == second for first, second in pairs)
    if within < _MIN_SIMILARITY or is_shifted or are_the_same:
        raise TiltError(
            f"The sentences of {part} do not come in pairs that differ only slightly, as minimal "
            "pairs do. The first pairs were read "
            f"as:{format_rows(pairs, ['one sentence', 'other sentence'])}Check the columns that "
            "you named, and that the file has no missing or extra line."
        )
