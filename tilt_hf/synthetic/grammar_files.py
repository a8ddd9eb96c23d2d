"""Reads a probabilistic context-free grammar from a file in the notation of NLTK.

    S -> NP VP
    NP -> 'the' N [0.8] | NP 'of' NP [0.2]   # a word is quoted, and a weight is optional
    VP -> NP V [0.5] @2                      # switch 2 reverses this rule

A `.gr` file has another format, that of Eisner's grammars: each line has a weight, a symbol and its
expansion. A fourth column may give the number of a switch, as in White and Cotterell's grammar.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.reading import file_suffix, read_lines
from tilt_hf.synthetic.language import WORD_RULE, is_word

MAX_SYMBOLS = 1_000_000
_TOKEN = re.compile(
    r"""\s*(?:(?P<comment>\#.*)|(?P<arrow>->|→)|(?P<bar>\|)|\[(?P<weight>[^\[\]]*)\]"""
    r"""|@(?P<switch>[1-9][0-9]?\b)"""
    r"""|(?P<word>'[^']*'|"[^"]*"|‘[^’]*’|“[^”]*”)|(?P<name>[\w/](?:[\w/^<>]|-(?!>))*)|(?P<other>\S))"""
)
# A feature grammar (.fcfg) is not supported. It is listed so that it is never read as a corpus.
SUFFIXES = (".pcfg", ".cfg", ".gr", ".fcfg")


class Symbol(NamedTuple):
    text: str
    is_word: bool


class Rule(NamedTuple):
    symbols: tuple[Symbol, ...]
    weight: float | None
    line: int
    # This is the number of the switch that reverses the rule, counted from 1, or 0 for none.
    switch: int = 0


# The rules are grouped by their left side, and the start symbol comes first.
Rules = dict[str, list[Rule]]


def read_grammar(path: Path, encoding: str | None = None) -> Rules:
    """Read and validate the rules of a grammar file, leaving out any rule whose weight is 0."""
    require(
        file_suffix(path) != ".fcfg",
        f"{path} is a feature grammar (.fcfg), which tilt_hf cannot sample from. Rewrite it with "
        "a separate symbol for each value of a feature, such as NP_sg and NP_pl, and save it as a "
        ".cfg file.",
    )
    rules, start = (_weighted_rules if file_suffix(path) == ".gr" else _arrow_rules)(path, encoding)
    require(rules, f"The grammar file {path} is empty: it holds no rules.")
    size = sum(1 + len(rule.symbols) for alternatives in rules.values() for rule in alternatives)
    require(
        size <= MAX_SYMBOLS,
        f"The grammar {path} is too large. Its rules may have at most {MAX_SYMBOLS:,} symbols in "
        "total.",
    )
    require(
        start in (None, *rules),
        f"The grammar {path} has no rule for its start symbol {start}. Add one, or correct the "
        "%start line.",
    )
    _check(rules, path)
    order = dict.fromkeys([*filter(None, [start]), *rules])
    return {left: [rule for rule in rules[left] if rule.weight != 0] for left in order}


def _arrow_rules(path: Path, encoding: str | None) -> tuple[Rules, str | None]:
    """Parse a grammar in NLTK's notation, and return its rules and any declared start symbol."""
    rules: Rules = {}
    left = ""
    size = 0
    start = None
    for number, line in _whole_lines(path, encoding):
        where = f"{path}, line {number}"
        tokens = []
        if directive := re.fullmatch(r"\s*%\s*start\s+(\S+)\s*(#.*)?", line):
            start = directive[1]
            continue
        for match in _TOKEN.finditer(line):
            size += 1
            require(
                size <= MAX_SYMBOLS,
                f"{where}: the grammar is too large. It may have at most {MAX_SYMBOLS:,} symbols "
                "in total.",
            )
            if match.lastgroup != "comment":
                tokens.append((str(match.lastgroup), match[str(match.lastgroup)]))
        kinds = [kind for kind, _ in tokens[:2]]
        if kinds == ["name", "arrow"]:
            left = tokens[0][1]
            tokens = [("bar", "|"), *tokens[2:]]
        elif tokens:
            require(
                left and kinds[0] == "bar",
                f"{where}: this line is not a grammar rule. Write a symbol, an arrow and its "
                "expansion, as in S -> NP 'runs'.",
            )
        if tokens:
            rules.setdefault(left, []).extend(_alternatives(tokens, where, number))
    return rules, start


def _whole_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Yield each line with its number, joining a line that ends in a backslash to the next one.

    A backslash at the end of a comment does not continue the line.
    """
    first = 0
    pending = ""
    for number, line in read_lines(path, encoding):
        first = first or number
        line = pending + line.rstrip()
        if line.endswith("\\") and not any(m["comment"] for m in _TOKEN.finditer(line)):
            pending = f"{line[:-1]} "
        else:
            yield first, line
            first = 0
            pending = ""
    if pending:
        yield first, pending.rstrip()


def _weighted_rules(path: Path, encoding: str | None) -> tuple[Rules, str | None]:
    """Parse a `.gr` grammar, and return its rules and its start symbol if that is ROOT or START.

    Each line has a weight, a symbol and its expansion. A symbol that has no rule of its own is a
    word. An optional fourth column gives the number of the on/off option (switch) that reverses the
    expansion, to change the word order.
    """
    entries = []
    wide_lines = []
    for number, line in read_lines(path, encoding):
        text = line.partition("#")[0].strip()
        cells = re.split(r"\s*\t\s*", text)
        switch = int(cells.pop()) if len(cells) == 4 and cells[3].isdecimal() else 0
        wide_lines += [number] * (len(cells) > 3)
        fields = " ".join(cells).split()
        if fields:
            where = f"{path}, line {number}"
            require(
                len(fields) > 1,
                f"{where}: this line is not a grammar rule. Each line of a .gr file needs a "
                "weight, a symbol and its expansion.",
            )
            entries.append((number, _weight(fields[0], where), fields[1], fields[2:], switch))
    if wide_lines and any(switch for *_, switch in entries):
        raise TiltError(
            f"{path}, line {wide_lines[0]}: the fourth column of this grammar is for the number "
            "of a word-order switch, but this line has something else there. Separate the symbols "
            "of an expansion with spaces, not tabs."
        )
    rules: Rules = {left: [] for _, _, left, _, _ in entries}
    for number, weight, left, side, switch in entries:
        where = f"{path}, line {number}"
        symbols = (Symbol(text, False) if text in rules else _word(text, where) for text in side)
        rules[left].append(Rule(tuple(symbols), weight, number, switch))
    return rules, next((name for name in ("ROOT", "START") if name in rules), None)


def _alternatives(tokens: list[tuple[str, str]], where: str, line: int) -> list[Rule]:
    """Parse the right side of a grammar rule into one `Rule` for each alternative.

    Every alternative in `tokens`, including the first, must start with a `|` token.
    """
    sides: list[list[Symbol]] = []
    weights: list[float | None] = []
    switches: list[int] = []
    for kind, text in tokens:
        if kind == "bar":
            sides.append([])
            weights.append(None)
            switches.append(0)
        elif kind == "switch" and not switches[-1]:
            switches[-1] = int(text)
        elif weights[-1] is not None or kind in ("arrow", "other", "switch"):
            raise TiltError(
                f"{where}: {text!r:.40} is not valid at this point of a grammar rule. Put each "
                "word in quotes, and end each alternative with at most one weight, as in 'cat' "
                "[0.5]."
            )
        elif kind == "weight":
            weights[-1] = _weight(text, where)
        elif kind == "word":
            sides[-1] += [_word(word, where) for word in text[1:-1].split()]
        else:
            sides[-1].append(Symbol(text, False))
    alternatives = zip(sides, weights, switches, strict=True)
    return [Rule(tuple(side), weight, line, switch) for side, weight, switch in alternatives]


def _word(text: str, where: str) -> Symbol:
    require(
        is_word(text),
        f"{where}: {text!r:.40} cannot be a word of the grammar, because {WORD_RULE}.",
    )
    return Symbol(text, True)


def _weight(text: str, where: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    require(
        0 <= weight < 1e100,
        f"{where}: [{text:.40}] is not a valid rule weight. Give a number of 0 or more, such as "
        "[0.25].",
    )
    return weight


def _check(rules: Rules, path: Path) -> None:
    for left, alternatives in rules.items():
        require(
            any(rule.weight != 0 for rule in alternatives),
            f"{path}, line {alternatives[0].line}: every rule for the symbol {left} has a weight "
            "of 0, so it can never be expanded. Give one of them a positive weight.",
        )
        for rule in alternatives:
            where = f"{path}, line {rule.line}"
            require(
                (rule.weight is None) == (alternatives[0].weight is None),
                f"{where}: only some of the rules for the symbol {left} have a weight. Give a "
                "weight to all of them, or to none.",
            )
            for text, quoted in rule.symbols:
                if not quoted and text not in rules:
                    problem = unknown_name("symbol", text, list(rules)[:100])
                    raise TiltError(f"{where}: {problem} If it is a word, put it in quotes.")
