"""Mixes n-gram counts from the current context into a language model's predictions.

These counts, the n-gram cache, favour tokens that have already occurred and need no training. So
they are a simple baseline for a model that has learned to copy from its context.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
ORDERS = 3  # the cache counts unigrams, bigrams and trigrams
_ROUNDS = 60  # iterations of expectation maximisation


def cache_probabilities(ids: Sequence[int], first: int = 1) -> Floats:
    """Return each token's probability under the n-gram counts of the tokens before it.

    The result has a row for each token from position `first` on, and a column for each n-gram
    order. An entry is NaN if that n-gram's context has not occurred before.
    """
    table = np.full((len(ids), ORDERS), np.nan)
    for order in range(ORDERS):
        contexts: Counter[tuple[int, ...]] = Counter()
        grams: Counter[tuple[int, ...]] = Counter()
        for position in range(order, len(ids)):
            gram = tuple(ids[position - order : position + 1])
            if context_count := contexts[gram[:-1]]:
                table[position, order] = grams[gram] / context_count
            contexts[gram[:-1]] += 1
            grams[gram] += 1
    return table[first:]


def fit_mixture_weights(log_probabilities: Floats, cache: Floats) -> Floats:
    """Fit the weights that mix a model with n-gram counts (`cache`), by expectation maximisation.

    `ORDERS` is the longest n-gram that is counted. At a token, an n-gram length is usable only if
    its context has occurred before. The result has the shape [ORDERS + 1, ORDERS + 1], and row `k`
    is for tokens with `k` usable lengths. It holds the model's weight, and then the weights of
    unigrams, bigrams and so on.
    """
    components, depths = _components(log_probabilities, cache)
    weights = np.zeros((ORDERS + 1, ORDERS + 1))
    weights[:, 0] = 1
    for depth in np.unique(depths):
        probabilities = components[depths == depth, : depth + 1]
        mix = np.full(depth + 1, 1 / (depth + 1))
        for _ in range(_ROUNDS):
            shares = probabilities * mix
            counts = (shares / shares.sum(1, keepdims=True)).sum(0)
            # The model must keep some weight, or an unseen token would have probability 0.
            counts[0] += 1
            mix = counts / counts.sum()
        weights[depth, : depth + 1] = mix
    return weights


def mixture_log_probabilities(log_probabilities: Floats, cache: Floats, weights: Floats) -> Floats:
    """Return each token's log-probability under a mix of the model and n-gram counts (`cache`)."""
    components, depths = _components(log_probabilities, cache)
    return np.log((components * weights[depths]).sum(1))


def _components(log_probabilities: Floats, cache: Floats) -> tuple[Floats, NDArray[np.int64]]:
    """Return each token's probability under the model and under each n-gram length in `cache`.

    The second result says, for each token, how many n-gram lengths give it a probability at all.
    """
    model = np.exp(log_probabilities).clip(np.finfo(float).tiny)
    return np.column_stack([model, np.nan_to_num(cache)]), np.isfinite(cache).sum(1)
