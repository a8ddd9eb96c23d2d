"""Minimal pairs: BLiMP, Zorro, or a user's own files."""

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
_IS_GOOD = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_COMPARED = 200  # pairs of a file, to see that their two sides are alike
_LEAST_LIKENESS = 0.5


class Pair(NamedTuple):
    """A good sentence and a bad one, and the name of the group that they are scored in."""

    paradigm: str
    good: str
    bad: str


def read_pairs(data: Data, options: ReadOptions) -> tuple[DataSource, list[Pair]]:
    """Read and check all the pairs of a benchmark or of a user's data."""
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
            f"{source.root} does not hold the published {data}. Replace it, or give it as a path.",
        )
    count = len({pair.paradigm for pair in pairs})
    store.describe({"test": f"{len(pairs):,} pairs in {count:,} paradigm{'s' * (count > 1)}"})
    return source, pairs


def pairs_to_score(source: DataSource, pairs: list[Pair], count: int | None) -> Splits[Pair]:
    """Keep `count` pairs of each paradigm: the first of a benchmark, or a sample of a user's."""
    by_paradigm = defaultdict(list)
    for row, pair in enumerate(pairs):
        by_paradigm[pair.paradigm].append(row)
    kept = []
    for rows in by_paradigm.values():
        if source.is_benchmark or count is None:
            kept += rows[:count]
        else:
            keys = text_keys("\0".join(pairs[row][1:]) for row in rows)
            kept += [rows[place] for place in sample_indices(keys, count)]
    return Splits({"test": [pairs[row] for row in sorted(kept)]}, {"name": source.name}, source)


@dataclass(frozen=True)
class PairReader(ExampleReader[Pair]):
    """Reads tables and text files of minimal pairs."""

    row_type = Pair

    def selection(self) -> Selection:
        """Select the test split, or all of data that has no splits."""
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
        is_only = [*map(_stem, self.selection().parts["test"])].count(_stem(part)) == 1
        name = _stem(part) if is_only else self.source.names([part])
        names_columns = options.good_column or options.column_names or options.text_column != "text"
        if isinstance(part, Path) and not (is_table(part) or names_columns):
            pairs = list(_text_pairs(part, name, options))
        else:
            pairs = _table_pairs(part, name, options)
        require(pairs, f"{part} is empty: it holds no pairs.")
        if not self.source.is_benchmark:
            _require_alike(part, [pair[1:] for pair in pairs])
        return pairs


def _pair_files(files: list[Path]) -> list[Path]:
    return [path for path in files if is_table(path) or file_suffix(path) == ".txt"]


def _without_other_tables(source: DataSource) -> DataSource:
    """Leave out the scores and the metadata that a benchmark ships beside its pairs."""
    files, options = source.files.get(UNSPLIT, []), source.options
    if not source.root or options.named_files:
        return source
    names = [name for pair in _candidates(options)[:2] for name in pair]

    def has_sentences(path: Path) -> bool:
        is_partly = (has_columns(path, [name], options) for name in names)
        return bool(_columns(path, options)) or any(is_partly)

    tables = [path for path in files if is_table(path) and has_sentences(path)]
    texts = [path for path in files if not is_table(path)]
    kept = [path for path in tables if file_suffix(path) == ".jsonl"] or tables + texts
    return source.without(set(files) - set(kept)) if kept else source


def _require_different_files(source: DataSource, parts: list[Part], rows: Rows[Pair]) -> None:
    """Refuse to merge two versions of the same pairs, such as a raw one and a validated one."""
    first_file: dict[int, int] = {}
    shared: Counter[tuple[int, int]] = Counter()
    files = rows.field("file").tolist()
    for key, file in zip(rows.field("key").tolist(), files, strict=True):
        shared[first_file.setdefault(key, file), file] += 1
    sizes = Counter(files)
    for (one, other), count in shared.items():
        if one != other and 2 * count > min(sizes[one], sizes[other]):
            raise error_with_fix(
                f"{source.names([parts[one]])} and {source.names([parts[other]])} of {source.name} "
                f"share {count:,} pairs, which would count twice. Name the files to score, as in:",
                source.fix_for({"test": [parts[other]]}),
            )


def _with_one_spelling(pairs: list[Pair], name: str) -> list[Pair]:
    """Join paradigms that differ in case alone, and refuse any other slip in a paradigm's name."""
    spellings: dict[str, str] = {}
    for paradigm in sorted({pair.paradigm for pair in pairs}):
        spellings.setdefault(paradigm.casefold(), paradigm)
    pairs = [Pair(spellings[paradigm.casefold()], good, bad) for paradigm, good, bad in pairs]
    counts = Counter(pair.paradigm for pair in pairs)
    slips = find_misspellings(counts)
    large = [paradigm for paradigm, count in counts.items() if count >= 5]
    for paradigm in (paradigm for paradigm, count in counts.items() if count == 1):
        if close := get_close_matches(paradigm, large, 1, 0.85):
            slips[paradigm] = close[0]
    if slips:
        example = next(pair.good for pair in pairs if pair.paradigm in slips)
        raise TiltError(
            f"These paradigms of {name} look like other spellings of one: "
            f"{describe_misspellings(slips, counts)}. Each would weigh as much as a real "
            f"paradigm. Mend the table, starting with the row {example!r:.80}."
        )
    return pairs


def _stem(part: Part) -> str:
    return part.name.removesuffix(".gz").rpartition(".")[0] or part.name


def _candidates(options: ReadOptions) -> Sequence[tuple[str, str]]:
    good, bad = options.good_column, options.bad_column
    return [(good, bad)] if good and bad else _COLUMNS


def _columns(part: Part, options: ReadOptions) -> tuple[str, str] | None:
    """Return the columns of the two sentences, or else those of one sentence and of its mark."""
    marked = [] if options.good_column else [(options.text_column, options.label_column)]
    candidates = [*_candidates(options), *marked]
    if (options.text_column, options.label_column) != ("text", "label"):
        candidates = marked or candidates
    return next((names for names in candidates if has_columns(part, names, options)), None)


def _table_pairs(part: Part, name: str, options: ReadOptions) -> list[Pair]:
    with advising(part, options, suggest_pairs):
        is_marked = options.text_column != "text" and not options.good_column
        asked = (
            (options.text_column, options.label_column) if is_marked else _candidates(options)[0]
        )
        columns = _columns(part, options) or asked
        try:
            rows = list(table_rows(part, columns, options))
        except MissingColumn:
            if any(_is_only_a_header(part, names, options) for names in _candidates(options)):
                return []
            raise
        paradigms = _paradigms(part, columns, options) or [name] * len(rows)
    pairs = []
    is_marked = not options.good_column and columns == (options.text_column, options.label_column)
    for (where, cells), paradigm in zip(rows, paradigms, strict=True):
        texts = [str(cell) if type(cell) in (int, bool) else as_text(cell, where) for cell in cells]
        pairs.append(Pair(paradigm, *map(_sentence, texts)))
        for column, value in zip(("the paradigm", *columns), pairs[-1], strict=True):
            require(value, f"{where}: {column} is empty.")
    if is_marked:
        return _in_turn([where for where, _ in rows], pairs)
    if pairs and all(pair.bad.lower() in _IS_GOOD for pair in pairs):
        raise error_with_fix(
            f"The column {columns[1]} of {part} holds marks, and not sentences:"
            f"{format_rows([pair[1:] for pair in pairs], columns)}If good and bad sentences take "
            "turns, leave out --good_column and --bad_column, and pass:",
            {"text_column": columns[0], "label_column": columns[1]},
        )
    return pairs


def _is_only_a_header(part: Part, columns: Sequence[str], options: ReadOptions) -> bool:
    try:
        return not next(table_rows(part, columns, options), None)
    except MissingColumn:
        return False


def _in_turn(places: list[str], rows: list[Pair]) -> list[Pair]:
    """Pair each two rows that hold a sentence as `good`, and its mark of 1 or 0 as `bad`."""
    pairs = []
    for start in range(0, len(rows), 2):
        two = rows[start : start + 2]
        marks = [_IS_GOOD.get(row.bad.lower()) for row in two]
        if set(marks) != {True, False} or two[0].paradigm != two[1].paradigm:
            raise TiltError(
                f"{places[start]}: this row and the next should be a pair of one paradigm, with 1 "
                f"for the good sentence and 0 for the bad one:{format_rows([r[1:] for r in two])}"
                "Sentences that come in no pairs are data for the tasks classify and prompt."
            )
        good, bad = two if marks[0] else two[::-1]
        pairs.append(Pair(good.paradigm, good.good, bad.good))
    return pairs


def _paradigms(part: Part, columns: Sequence[str], options: ReadOptions) -> list[str] | None:
    """Return each row's paradigm, from the column that groups the rows and does not number them."""
    groupings, given = {}, options.paradigm_column
    for name in [given] if given else _PARADIGMS:
        if given or has_columns(part, [*columns, name], options):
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
            f"{part} groups its pairs in two different ways:{rows_shown}Choose one, as in:",
            {"paradigm_column": next(iter(groupings))},
        )
    return next(iter(groupings.values()), None)


def _sentence(text: str) -> str:
    """Normalize spaces, since a stray no-break space would make one sentence the less likely."""
    return re.sub(r"[ \t\r\n\xa0]+", " ", text.strip())


def _text_pairs(path: Path, name: str, options: ReadOptions) -> Iterator[Pair]:
    """Read pairs on two lines, or on one with a tab between. A star or False marks a bad one."""
    rows = [
        (number, line.strip().split("\t")) for number, line in read_lines(path, options.encoding)
    ]
    rows = [(number, list(map(_sentence, cells))) for number, cells in rows if any(cells)]
    if not rows:
        return
    if all(len(cells) == 2 and cells[0].lower() in _IS_GOOD for _, cells in rows):  # as in CLAMS
        rows = [(n, ["*" * (not _IS_GOOD[mark.lower()]) + text]) for n, (mark, text) in rows]
    width, header = len(rows[0][1]), {cell.casefold() for cell in rows[0][1]}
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
    require(len(sentences) % 2 == 0, f"{path}, line {rows[-1][0]}: this sentence has no partner.")
    pairs = list(zip(sentences[::2], sentences[1::2], strict=True))
    if all(one.startswith("*") != other.startswith("*") for one, other in pairs):
        for one, other in pairs:
            good, bad = (other, one) if one.startswith("*") else (one, other)
            yield Pair(name, good, bad[1:].strip())
        return
    if not (is_zorro := _stem(path) in ZORRO_PARADIGMS):
        _require_alike(path, pairs, follow_each_other=True)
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


def _likeness(one: str, other: str) -> float:
    """Return the share of two sentences that is the same: of their characters or their words."""
    if sorted(one) == sorted(other):  # in another order
        return 1.0
    words, other_words = (Counter(symbols_of(text.casefold())) for text in (one, other))
    shared = 2 * (words & other_words).total() / max(1, words.total() + other_words.total())
    return max(shared, SequenceMatcher(None, one[:300], other[:300], False).ratio())


def _require_alike(
    part: Part, pairs: Sequence[tuple[str, ...]], follow_each_other: bool = False
) -> None:
    """Refuse pairs whose two sides are unlike, the same, or more like those of the next pair."""
    pairs = pairs[:_COMPARED]
    within = median(_likeness(*pair) for pair in pairs)
    neighbours = list(pairwise(pairs))
    across = [[_likeness(one[1], other[0]) for one, other in neighbours]]
    if not follow_each_other:
        across.append([_likeness(one[0], other[1]) for one, other in neighbours])
    slack = 0 if follow_each_other else 0.1
    is_shifted = len(pairs) > 2 and any(median_low(side) > within + slack for side in across)
    are_the_same = len(pairs) > 2 and all(one == other for one, other in pairs)
    if within < _LEAST_LIKENESS or is_shifted or are_the_same:
        raise TiltError(
            f"The sentences of {part} do not come in pairs that differ little. The first were "
            f"read as:{format_rows(pairs, ['one side', 'other side'])}Check the columns that you "
            "named, and that no line is missing or too many."
        )
