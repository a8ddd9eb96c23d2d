"""Reading a probabilistic context-free grammar, in the notation of NLTK.

S -> NP VP
NP -> 'the' N [0.8] | NP 'of' NP [0.2]   # a word is quoted, and a weight is optional
VP -> NP V [0.5] @2                      # switch 2 reverses this rule

A `.gr` file has a weight, a symbol and its expansion on each line, as Eisner's grammars do, and
perhaps a switch, as White and Cotterell's does.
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
SUFFIXES = (".pcfg", ".cfg", ".gr", ".fcfg")  # the last only so that it is never taken for text


class Symbol(NamedTuple):
    text: str
    is_word: bool


class Rule(NamedTuple):
    symbols: tuple[Symbol, ...]
    weight: float | None
    line: int
    switch: int = 0  # that reverses it, counted from 1


Rules = dict[str, list[Rule]]  # by their left side, the start symbol first


def read_grammar(path: Path, encoding: str | None = None) -> Rules:
    """A rule of weight 0 is never used, so it is left out."""
    require(
        file_suffix(path) != ".fcfg",
        f"{path} is a feature grammar, which cannot be sampled from. Give each value of a feature "
        "its own symbol, as in NP_sg, and end the name in .cfg.",
    )
    rules, start = (_weighted_rules if file_suffix(path) == ".gr" else _arrow_rules)(path, encoding)
    require(rules, f"{path} is empty: it holds no rules.")
    size = sum(1 + len(rule.symbols) for own in rules.values() for rule in own)
    require(size <= MAX_SYMBOLS, f"{path}: a grammar may have {MAX_SYMBOLS:,} symbols.")
    require(start in (None, *rules), f"{path} has no rule for its start symbol {start}.")
    _check(rules, path)
    order = dict.fromkeys([*filter(None, [start]), *rules])
    return {left: [rule for rule in rules[left] if rule.weight != 0] for left in order}


def _arrow_rules(path: Path, encoding: str | None) -> tuple[Rules, str | None]:
    rules: Rules = {}
    left, size, start = "", 0, None
    for number, line in _whole_lines(path, encoding):
        where, tokens = f"{path}, line {number}", []
        if directive := re.fullmatch(r"\s*%\s*start\s+(\S+)\s*(#.*)?", line):
            start = directive[1]
            continue
        for match in _TOKEN.finditer(line):
            size += 1
            require(size <= MAX_SYMBOLS, f"{where}: a grammar may have {MAX_SYMBOLS:,} symbols.")
            if match.lastgroup != "comment":
                tokens.append((str(match.lastgroup), match[str(match.lastgroup)]))
        kinds = [kind for kind, _ in tokens[:2]]
        if kinds == ["name", "arrow"]:
            left, tokens = tokens[0][1], [("bar", "|"), *tokens[2:]]
        elif tokens:
            require(left and kinds[0] == "bar", f"{where}: expected a rule such as S -> NP 'runs'.")
        if tokens:
            rules.setdefault(left, []).extend(_alternatives(tokens, where, number))
    return rules, start


def _whole_lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """A backslash at its end continues a line, unless that is a comment."""
    first, begun = 0, ""
    for number, line in read_lines(path, encoding):
        first, line = first or number, begun + line.rstrip()
        if line.endswith("\\") and not any(m["comment"] for m in _TOKEN.finditer(line)):
            begun = f"{line[:-1]} "
        else:
            yield first, line
            first, begun = 0, ""
    if begun:
        yield first, begun.rstrip()


def _weighted_rules(path: Path, encoding: str | None) -> tuple[Rules, str | None]:
    """Whatever has no rule of its own is a word. A fourth column numbers a switch of word order."""
    found, wide = [], []
    for number, line in read_lines(path, encoding):
        text = line.partition("#")[0].strip()
        cells = re.split(r"\s*\t\s*", text)
        switch = int(cells.pop()) if len(cells) == 4 and cells[3].isdecimal() else 0
        wide += [number] * (len(cells) > 3)
        fields = " ".join(cells).split()
        if fields:
            where = f"{path}, line {number}"
            require(len(fields) > 1, f"{where}: expected a weight, a symbol and its expansion.")
            found.append((number, _weight(fields[0], where), fields[1], fields[2:], switch))
    if wide and any(switch for *_, switch in found):
        raise TiltError(
            f"{path}, line {wide[0]}: the fourth column must be only a switch's number."
        )
    rules: Rules = {left: [] for _, _, left, _, _ in found}
    for number, weight, left, side, switch in found:
        where = f"{path}, line {number}"
        symbols = (Symbol(text, False) if text in rules else _word(text, where) for text in side)
        rules[left].append(Rule(tuple(symbols), weight, number, switch))
    return rules, next((name for name in ("ROOT", "START") if name in rules), None)


def _alternatives(tokens: list[tuple[str, str]], where: str, line: int) -> list[Rule]:
    """`tokens` start with a bar."""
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
                f"{where}: did not expect {text!r:.40}. Quote each word, and end each alternative "
                "with at most one weight, as in 'cat' [0.5]."
            )
        elif kind == "weight":
            weights[-1] = _weight(text, where)
        elif kind == "word":
            sides[-1] += [_word(word, where) for word in text[1:-1].split()]
        else:
            sides[-1].append(Symbol(text, False))
    found = zip(sides, weights, switches, strict=True)
    return [Rule(tuple(side), weight, line, switch) for side, weight, switch in found]


def _word(text: str, where: str) -> Symbol:
    require(is_word(text), f"{where}: {text!r:.40} will not do, since {WORD_RULE}.")
    return Symbol(text, True)


def _weight(text: str, where: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    require(0 <= weight < 1e100, f"{where}: [{text:.40}] is not a weight, such as [0.25].")
    return weight


def _check(rules: Rules, path: Path) -> None:
    for left, alternatives in rules.items():
        require(
            any(rule.weight != 0 for rule in alternatives),
            f"{path}, line {alternatives[0].line}: every rule of {left} has a weight of 0.",
        )
        for rule in alternatives:
            where = f"{path}, line {rule.line}"
            require(
                (rule.weight is None) == (alternatives[0].weight is None),
                f"{where}: give a weight to every rule of {left}, or to none.",
            )
            for text, quoted in rule.symbols:
                if not quoted and text not in rules:
                    cure = unknown_name("symbol", text, list(rules)[:100])
                    raise TiltError(f"{where}: {cure} If it is a word, put it in quotes.")
