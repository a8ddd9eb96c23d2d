"""This module finds the highest-scoring dependency tree that has one word under the root."""

import numpy as np
from numpy.typing import NDArray

ArcScores = NDArray[np.float64]
Heads = NDArray[np.int64]


def best_trees(scores: NDArray[np.floating], sizes: list[int]) -> list[list[int]]:
    """Return the head of each word in each sentence's highest-scoring tree.

    `scores` is [sentences, dependent, head]. Node 0 is the root, and `sizes` counts each sentence's
    words plus the root. The scores beyond that size, and those of a node as its own head, must be
    -inf. In most sentences the best head of each word already gives a tree, so that is checked
    first, for the whole batch at once.
    """
    heads = scores.argmax(2)
    nodes = np.arange(scores.shape[1])
    is_word = (nodes < np.array(sizes)[:, None]) & (nodes > 0)
    heads *= is_word
    ancestors = heads
    for _ in range(scores.shape[1].bit_length()):
        ancestors = np.take_along_axis(ancestors, ancestors, 1)
    is_tree = ~ancestors.any(1) & (((heads == 0) & is_word).sum(1) == 1)
    return [
        (heads[row] if is_tree[row] else _single_root(scores[row, :size, :size]))[1:size].tolist()
        for row, size in enumerate(sizes)
    ]


def _single_root(scores: NDArray[np.floating]) -> Heads:
    exact = scores.astype(np.float64)
    heads = _chu_liu_edmonds(exact)
    if (heads[1:] == 0).sum() > 1:
        # Make an arc from the root cost more than any choice of other arcs can win back.
        exact[:, 0] -= 1 + len(exact) * np.ptp(exact[np.isfinite(exact)])
        heads = _chu_liu_edmonds(exact)
    return heads


def _chu_liu_edmonds(scores: ArcScores) -> Heads:
    """Return the heads of the maximum spanning tree, by the Chu-Liu/Edmonds algorithm.

    It contracts each cycle of best heads to one node until no cycle is left, and then expands them.
    """
    contractions = []
    while True:
        heads = scores.argmax(1)
        heads[0] = 0
        cycle = _find_cycle(heads.tolist())
        if cycle is None:
            break
        is_outside = np.ones(len(heads), bool)
        is_outside[cycle] = False
        outside = is_outside.nonzero()[0]
        gains = scores[cycle][:, outside] - scores[cycle, heads[cycle], None]
        outside_scores = scores[outside]
        leaving = outside_scores[:, cycle]
        scores = np.full((len(outside) + 1,) * 2, -np.inf)
        scores[:-1, :-1] = outside_scores[:, outside]
        scores[-1, :-1] = gains.max(0)
        scores[:-1, -1] = leaving.max(1)
        contractions.append((heads, outside, cycle[gains.argmax(0)], cycle[leaving.argmax(1)]))

    for expanded, outside, entry, exit in reversed(contractions):
        into_cycle = heads[:-1] == len(outside)
        expanded[outside] = np.where(into_cycle, exit, outside.take(heads[:-1], mode="clip"))
        expanded[entry[heads[-1]]] = outside[heads[-1]]
        heads = expanded
    return heads


def _find_cycle(heads: list[int]) -> Heads | None:
    reached_from = [0] * len(heads)
    for start in range(1, len(heads)):
        node = start
        while node and not reached_from[node]:
            reached_from[node] = start
            node = heads[node]
        if reached_from[node] == start:
            cycle = [node]
            while heads[cycle[-1]] != node:
                cycle.append(heads[cycle[-1]])
            return np.array(cycle)
    return None
