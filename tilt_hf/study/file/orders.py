"""Expands a pretraining grammar with several word orders into one data source for each order."""

from dataclasses import replace
from itertools import product

from tilt_hf.study.file.nodes import Node

_MAX_WILDCARDS = 10


def with_every_order(sources: dict[str, Node]) -> dict[str, Node]:
    """Return the pretraining sources, with each grammar repeated for each of its word orders.

    The setting `switches` gives a word order as binary digits, each of which flips one rule of the
    grammar. It may be a list, and a `?` stands for both 0 and 1. Each new source is named after its
    digits, such as `010011`.
    """
    all_sources: dict[str, Node] = {}
    for name, node in sources.items():
        given = node["switches"] if isinstance(node.value, dict) else None
        expanded = {name: node}
        if given and given.value and (isinstance(given.value, list) or "?" in given.text()):
            settings = node.with_default("source", name).mapping()
            expanded = {}
            for pattern in (item.text() for item in given.items()):
                given.require(
                    pattern.count("?") <= _MAX_WILDCARDS,
                    f"switches may have at most {_MAX_WILDCARDS} question marks, because each one "
                    "doubles the number of sources.",
                )
                for digits in product(*(digit.replace("?", "01") for digit in pattern)):
                    switches = replace(given, value="".join(digits))
                    expanded[switches.text()] = replace(
                        node, value=settings | {"switches": switches}
                    )
        node.require(
            not expanded.keys() & all_sources.keys(),
            "two sources have the same name. A source with several switches is expanded into "
            "sources that are named after their switches, so no two may share a setting of the "
            "switches.",
        )
        all_sources |= expanded
    return all_sources
