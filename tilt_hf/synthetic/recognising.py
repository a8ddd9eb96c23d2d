"""Implements Earley's algorithm, which decides whether a grammar can produce a sentence."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

# The right side of a rule holds each symbol's name and whether that symbol is a word.
Side = tuple[tuple[str, bool], ...]
# An Earley item is a symbol, the unread rest of its expansion, and its starting position.
Item = tuple[str, Side, int]


class Recogniser:
    """A callable that returns whether a list of words is a sentence of a context-free grammar."""

    def __init__(self, sides: Mapping[str, Sequence[Side]], start: str) -> None:
        self.start = start
        # The rules are indexed by their symbol and their first word, so that a large lexicon does
        # not slow parsing down. Rules that do not start with a word are under None.
        self.sides: dict[tuple[str, str | None], list[Side]] = defaultdict(list)
        for left, alternatives in sides.items():
            for side in alternatives:
                first_word = side[0][0] if side and side[0][1] else None
                self.sides[left, first_word].append(side)

    def __call__(self, words: Sequence[str]) -> bool:
        # For each position, this holds the items that are waiting for each symbol.
        waiting: list[dict[str, list[Item]]] = []
        items: list[Item] = [("", ((self.start, False),), 0)]
        for position, word in enumerate([*words, ""]):
            waiting.append(defaultdict(list))
            seen = set()
            empty = set()
            scanned = []
            while items:
                if (item := items.pop()) in seen:
                    continue
                seen.add(item)
                left, rest, origin = item
                if not rest:
                    empty |= {left} if origin == position else set()
                    items += waiting[origin][left]
                    continue
                (symbol, is_word) = rest[0]
                advanced = (left, rest[1:], origin)
                if is_word:
                    scanned += [advanced] if symbol == word else []
                    continue
                if not waiting[position][symbol]:
                    for first in (word, None):
                        items += [
                            (symbol, s, position) for s in self.sides.get((symbol, first), ())
                        ]
                waiting[position][symbol].append(advanced)
                items += [advanced] if symbol in empty else []
            items = scanned
        return ("", (), 0) in seen
