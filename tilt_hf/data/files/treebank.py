"""This module reads dependency trees in the CoNLL-U format, and writes predicted trees back.

It does not use the `conllu` package, which changes the types of fields and does not say which line
of a file is wrong.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path

from tilt_hf.config.tasks import PARSE
from tilt_hf.data.files.csv_tables import TableFormat
from tilt_hf.data.files.named import NAMED_DATA
from tilt_hf.data.files.resolve import Data, DataSource, ReadOptions, resolve
from tilt_hf.data.files.tables import Part, column_names, table_rows
from tilt_hf.errors import TiltError, add_note, require
from tilt_hf.reading import file_suffix, is_table, read_lines

MAX_WORDS = 2000  # in a sentence; the parser scores every pair of them
_MAX_SENTENCE_LINES = 10 * MAX_WORDS  # including comments and multiword ranges
_ID = 0
_FORM = 1
_UPOS = 3
_HEAD = 6
_DEPREL = 7
_COLUMNS = 10
_TREE_COLUMNS = (("words", "heads", "relations"), ("tokens", "head", "deprel"))
_NOT_A_WORD = re.compile(r"[1-9][0-9]*-[1-9][0-9]*|[0-9]+\.[1-9][0-9]*")  # a range, an empty node
_SKIP_NON_TREES = (
    "Correct this sentence, or leave out all such sentences in Python: read each file with "
    "`tilt_hf.read_conllu(path, skip_non_trees=True)`, and pass a `datasets.DatasetDict` of the "
    "splits as the data. Scores on fewer test sentences are not comparable with published ones."
)


@dataclass
class Tree:
    """One sentence of a CoNLL-U file: all of its lines, and the ten columns of each word."""

    lines: list[str] = field(default_factory=list)
    word_lines: list[int] = field(default_factory=list)  # the index in `lines` of each word
    words: list[list[str]] = field(default_factory=list)

    @property
    def forms(self) -> list[str]:
        return [word[_FORM] for word in self.words]

    @property
    def heads(self) -> list[int]:
        return [int(word[_HEAD]) for word in self.words]

    @property
    def relations(self) -> list[str]:
        return [word[_DEPREL] for word in self.words]

    @property
    def punctuation(self) -> list[bool]:
        return [word[_UPOS] == "PUNCT" for word in self.words]

    def text(self) -> str:
        return "\t".join(self.forms)

    def content(self) -> str:
        """Return the columns that training and scoring use as one string, for a digest."""
        columns = (_FORM, _UPOS, _HEAD, _DEPREL)
        return "\t".join(word[column] for word in self.words for column in columns)

    def with_parse(self, heads: Sequence[int], relations: Sequence[str]) -> str:
        """Return the sentence as CoNLL-U, with only the HEAD and DEPREL columns replaced."""
        written = list(self.lines)
        for index, word, head, relation in zip(
            self.word_lines, self.words, heads, relations, strict=True
        ):
            written[index] = "\t".join([*word[:_HEAD], str(head), relation, *word[_DEPREL + 1 :]])
        return "\n".join(written) + "\n\n"


def read_trees(
    path: Path, encoding: str | None = None, *, annotated: bool = True, skip_non_trees: bool = False
) -> Iterator[Tree]:
    """Yield the sentences of a CoNLL-U file.

    If `annotated` is true, each sentence must have a complete tree with a single root. With
    `skip_non_trees`, a sentence that has several roots or a cycle is left out and not refused.
    """
    skipped = 0
    for is_sentence, group in groupby(
        read_lines(path, encoding), lambda numbered: bool(numbered[1].strip())
    ):
        if is_sentence:
            numbers, texts = zip(*islice(group, _MAX_SENTENCE_LINES), strict=True)
            require(
                len(texts) < _MAX_SENTENCE_LINES,
                f"{path}, line {numbers[0]}: this sentence goes on for at least "
                f"{_MAX_SENTENCE_LINES:,} lines. End each sentence with an empty line.",
            )
            try:
                tree = parse_sentence(texts)
                if annotated:
                    _check_tree(tree)
            except _SentenceError as fault:
                message = f"{path}, line {numbers[fault.args[0]]}: {fault.args[1]}"
                if not isinstance(fault, _NotATree):
                    raise TiltError(message) from None
                if not skip_non_trees:
                    raise TiltError(f"{message} {_SKIP_NON_TREES}") from None
                skipped += 1
            else:
                yield tree
    if skipped:
        add_note(f"{path}: sentences left out for having several roots or a cycle: {skipped:,}.")


def treebank_data(data: Data, options: ReadOptions) -> DataSource:
    """Find the splits of a treebank. In a folder, they are its CoNLL-U files if it has any."""
    if isinstance(data, str) and data in NAMED_DATA:
        NAMED_DATA[data].require_task(PARSE)
    return resolve(data, options, lambda fs: [f for f in fs if file_suffix(f) == ".conllu"] or fs)


def trees_of(part: Part, table_format: TableFormat, *, annotated: bool = True) -> Iterator[Tree]:
    """Yield the sentences of a CoNLL-U file or of a table."""
    if isinstance(part, Path) and not is_table(part):
        return read_trees(part, table_format.encoding, annotated=annotated)
    return _trees_in_table(part, table_format)


def _trees_in_table(part: Part, table_format: TableFormat) -> Iterator[Tree]:
    """Yield trees from a table in which each row has lists of words, heads and relations."""
    names = column_names(part, table_format)
    columns = next((candidate for candidate in _TREE_COLUMNS if set(candidate) <= set(names)), None)
    require(
        columns,
        f"{part} has the columns {', '.join(names)}. A treebank needs the columns words, heads "
        "and relations, which read_conllu returns, or the columns tokens, head and deprel.",
    )
    assert columns
    has_punctuation = "punctuation" in names
    for where, cells in table_rows(
        part, [*columns, *["punctuation"] * has_punctuation], table_format
    ):
        require(
            all(isinstance(cell, list) and len(cell) == len(cells[0]) for cell in cells),
            f"{where}: {', '.join(columns)} must be lists of the same length.",
        )
        punctuation = cells[3] if has_punctuation else [name == "punct" for name in cells[2]]
        rows = zip(*cells[:3], punctuation, strict=True)
        # The Hub's treebanks keep multiword ranges as tokens, with no head.
        words = [row for row in rows if str(row[1]) not in ("None", "_")]
        texts = [
            f"{number}\t{word}\t_\t{'PUNCT' if is_punct else 'X'}\t_\t_\t{head}\t{relation}\t_\t_"
            for number, (word, head, relation, is_punct) in enumerate(words, 1)
        ]
        try:
            tree = parse_sentence(texts)
            _check_tree(tree)
        except _SentenceError as fault:
            raise TiltError(f"{where}: {fault.args[1]}") from None
        yield tree


def read_for_parsing(path: Path, encoding: str | None = None) -> Iterator[Tree]:
    """Yield the sentences to parse from a file.

    The file is CoNLL-U, with or without trees, or it has a sentence on each line with spaces
    between the words.
    """
    first = next(
        (line for _, line in read_lines(path, encoding) if line.strip() and line[0] != "#"), ""
    )
    if file_suffix(path) in (".conllu", ".conll") or first.count("\t") == _COLUMNS - 1:
        yield from read_trees(path, encoding, annotated=False)
        return
    require(
        any(line.strip() for _, line in read_lines(path, encoding)),
        f"{path} is empty: it has no sentences.",
    )
    for number, line in read_lines(path, encoding):
        if words := line.split():
            # CoNLL-U requires a part-of-speech tag for every word, and X stands for "other".
            rows = [f"{index}\t{word}\t_\tX" + "\t_" * 6 for index, word in enumerate(words, 1)]
            try:
                yield parse_sentence(
                    [f"# sent_id = {number}", f"# text = {' '.join(words)}", *rows]
                )
            except _SentenceError as fault:
                raise TiltError(f"{path}, line {number}: {fault.args[1]}") from None


def as_conllu(
    name: str, words: Sequence[str], heads: Sequence[int], relations: Sequence[str]
) -> str:
    """Format one sentence as CoNLL-U. The heads must form a complete tree with a single root."""
    require(
        len(words) == len(heads) == len(relations), "each word needs one head and one relation."
    )
    rows = (
        f"{index}\t{word}\t_\tX\t_\t_\t{head}\t{relation}\t_\t_"
        for index, (word, head, relation) in enumerate(zip(words, heads, relations, strict=True), 1)
    )
    lines = [f"# sent_id = {name}", f"# text = {' '.join(words)}", *rows]
    try:
        _check_tree(parse_sentence(lines))
    except _SentenceError as fault:
        raise TiltError(fault.args[1]) from None
    return "\n".join(lines) + "\n\n"


class _SentenceError(Exception):
    """A sentence is invalid. The arguments are the index of the faulty line and a message."""


class _NotATree(_SentenceError):
    """Every word of a sentence has a head, but there are several roots or there is a cycle."""


def parse_sentence(texts: Sequence[str]) -> Tree:
    """Return the sentence that these lines of CoNLL-U hold. Its tree is not checked."""
    tree = Tree(list(texts))
    for index, line in enumerate(texts):
        if line.startswith("#"):
            continue
        columns = line.split("\t")
        if len(columns) != _COLUMNS:
            raise _SentenceError(
                index,
                f"CoNLL-U has 10 columns with tabs between, but this line has {len(columns)}.",
            )
        if _NOT_A_WORD.fullmatch(columns[_ID]):
            continue
        if columns[_ID] != str(len(tree.words) + 1):
            raise _SentenceError(
                index, f"expected word {len(tree.words) + 1}, but the ID is {columns[_ID]!r}."
            )
        if not columns[_FORM]:
            raise _SentenceError(index, "the word's FORM is empty.")
        if len(tree.words) == MAX_WORDS:
            raise _SentenceError(index, f"a sentence may have at most {MAX_WORDS:,} words.")
        tree.word_lines.append(index)
        tree.words.append(columns)
    if not tree.words:
        raise _SentenceError(0, "this sentence has no words.")
    return tree


def _check_tree(tree: Tree) -> None:
    for index, word in zip(tree.word_lines, tree.words, strict=True):
        if not re.fullmatch(r"[0-9]{1,9}", word[_HEAD]) or int(word[_HEAD]) > len(tree.words):
            raise _SentenceError(
                index, f"HEAD {word[_HEAD]!r} is not 0 or a word of this sentence."
            )
        if word[_DEPREL] in ("", "_"):
            raise _SentenceError(index, "the word has no relation in the column DEPREL.")
    heads = [0, *tree.heads]
    roots = [index for index, head in zip(tree.word_lines, heads[1:], strict=True) if head == 0]
    if len(roots) > 1:
        raise _NotATree(
            roots[1], "a second word has HEAD 0, but a sentence may have only one root."
        )
    rooted = {0}
    for start in range(1, len(heads)):
        path = set()
        node = start
        while node not in rooted:
            if node in path:
                raise _NotATree(
                    tree.word_lines[node - 1],
                    "following HEAD from this word never reaches the root, so there is a cycle.",
                )
            path.add(node)
            node = heads[node]
        rooted |= path
