"""Earley's algorithm: whether a context-free grammar derives a sentence."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

Side = tuple[tuple[str, bool], ...]  # each symbol, and whether it is a word
Item = tuple[str, Side, int]  # a symbol, what is left of its expansion, and where it began


class Recogniser:
    def __init__(self, sides: Mapping[str, Sequence[Side]], start: str) -> None:
        self.start = start
        # By symbol and first word, so that a large lexicon costs nothing. None is for the others.
        self.sides: dict[tuple[str, str | None], list[Side]] = defaultdict(list)
        for left, own in sides.items():
            for side in own:
                self.sides[left, side[0][0] if side and side[0][1] else None].append(side)

    def __call__(self, words: Sequence[str]) -> bool:
        waiting: list[dict[str, list[Item]]] = []  # at each place, by the symbol that they need
        items: list[Item] = [("", ((self.start, False),), 0)]
        for place, word in enumerate([*words, ""]):
            waiting.append(defaultdict(list))
            seen, empty, scanned = set(), set(), []
            while items:
                if (item := items.pop()) in seen:
                    continue
                seen.add(item)
                left, rest, origin = item
                if not rest:
                    empty |= {left} if origin == place else set()
                    items += waiting[origin][left]
                    continue
                (symbol, is_word), advanced = rest[0], (left, rest[1:], origin)
                if is_word:
                    scanned += [advanced] if symbol == word else []
                    continue
                if not waiting[place][symbol]:
                    for first in (word, None):
                        items += [(symbol, s, place) for s in self.sides.get((symbol, first), ())]
                waiting[place][symbol].append(advanced)
                items += [advanced] if symbol in empty else []
            items = scanned
        return ("", (), 0) in seen
