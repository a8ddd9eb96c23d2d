"""A source with several settings of its switches stands for one source for each."""

from dataclasses import replace
from itertools import product

from tilt_hf.study.file.nodes import Node

_MOST_OPEN = 10


def with_every_order(sources: dict[str, Node]) -> dict[str, Node]:
    """`switches` may be a list, and a ? takes both values. Each source is named by its switches."""
    found: dict[str, Node] = {}
    for name, node in sources.items():
        given = node["switches"] if isinstance(node.value, dict) else None
        made = {name: node}
        if given and given.value and (isinstance(given.value, list) or "?" in given.text()):
            own, made = node.with_default("source", name).mapping(), {}
            for pattern in (item.text() for item in given.items()):
                given.require(pattern.count("?") <= _MOST_OPEN, f"give at most {_MOST_OPEN} of ?.")
                for digits in product(*(digit.replace("?", "01") for digit in pattern)):
                    switches = replace(given, value="".join(digits))
                    made[switches.text()] = replace(node, value=own | {"switches": switches})
        node.require(not made.keys() & found.keys(), "two sources have the same name.")
        found |= made
    return found
