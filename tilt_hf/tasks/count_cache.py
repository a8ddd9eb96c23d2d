"""A cache of the context's own n-grams, mixed into a model's predictions. It needs no training.

It is the sceptic's baseline for a model that has learned to copy.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
ORDERS = 3  # it counts words, what followed this word, and what followed these two
_ROUNDS = 60  # of expectation maximisation


def cache_probabilities(ids: Sequence[int], first: int = 1) -> Floats:
    """[tokens from `first` on, ORDERS]. NaN where the last words have not been seen before."""
    table = np.full((len(ids), ORDERS), np.nan)
    for order in range(ORDERS):
        contexts: Counter[tuple[int, ...]] = Counter()
        grams: Counter[tuple[int, ...]] = Counter()
        for place in range(order, len(ids)):
            gram = tuple(ids[place - order : place + 1])
            if seen := contexts[gram[:-1]]:
                table[place, order] = grams[gram] / seen
            contexts[gram[:-1]] += 1
            grams[gram] += 1
    return table[first:]


def fit_mixture_weights(log_probabilities: Floats, cache: Floats) -> Floats:
    """[ORDERS + 1, ORDERS + 1]: the model's and each order's, by how many orders have counts."""
    parts, depths = _components(log_probabilities, cache)
    weights = np.zeros((ORDERS + 1, ORDERS + 1))
    weights[:, 0] = 1
    for depth in np.unique(depths):
        own, mix = parts[depths == depth, : depth + 1], np.full(depth + 1, 1 / (depth + 1))
        for _ in range(_ROUNDS):
            shares = own * mix
            counts = (shares / shares.sum(1, keepdims=True)).sum(0)
            counts[0] += 1  # so that the model keeps a share, and no later token is impossible
            mix = counts / counts.sum()
        weights[depth, : depth + 1] = mix
    return weights


def mixture_log_probabilities(log_probabilities: Floats, cache: Floats, weights: Floats) -> Floats:
    """The log-probability of each token under the mixture."""
    parts, depths = _components(log_probabilities, cache)
    return np.log((parts * weights[depths]).sum(1))


def _components(log_probabilities: Floats, cache: Floats) -> tuple[Floats, NDArray[np.int64]]:
    model = np.exp(log_probabilities).clip(np.finfo(float).tiny)
    return np.column_stack([model, np.nan_to_num(cache)]), np.isfinite(cache).sum(1)
