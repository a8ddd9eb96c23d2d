"""Computes a language model's log-probabilities for token ids, and metrics such as perplexity.

Every task that scores a language model goes through this module.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from tilt_hf.adapters import adapter_for
from tilt_hf.data.batches import batches_by_length
from tilt_hf.storage import Json
from tilt_hf.tasks.task import evaluation_mode, map_across_ranks
from tilt_hf.tokens import Ints, Ragged

Scores = list[NDArray[np.float64]]
_LARGEST_EXPONENT = 700  # the exponential of a larger loss would overflow
_TREE_NODES = 128  # the tokens that a prefix tree may add to its first query's context
_LOGITS = 2**26  # the most logits to hold at once, unless a single row has more
# These limit how many windows, and how many of their tokens, are held in lists at once.
_WINDOWS = 4096
_LISTED_TOKENS = 2**21


class Query(NamedTuple):
    """A sequence whose tokens from position `first` on are scored, given those before them."""

    ids: Sequence[int]
    first: int = 1


@dataclass
class _Row:
    """One row of a batch: a single sequence, or a prefix tree that several queries share.

    Attributes:
        tokens: The input ids. In a tree, each is one node.
        parents: The index of each node's parent, or -1 for a root. It is empty for a single
            sequence.
        targets: For each query in the row, the query's index, the positions whose outputs are
            scored, and the ids that those positions should predict.
    """

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    targets: list[tuple[int, list[int], list[int]]] = field(default_factory=list)


def loss_metrics(losses: Iterable[float], tokens: int, text_bytes: int | None = None) -> Json:
    """Return the mean loss and the perplexity of `tokens` targets, from their summed `losses`.

    If `text_bytes` gives the size of the text, the result also has the bits per byte.
    """
    nats = math.fsum(losses)
    loss = nats / tokens
    metrics = {"bits_per_byte": nats / math.log(2) / text_bytes} if text_bytes else {}
    perplexity = math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
    return metrics | {"loss": loss, "perplexity": perplexity, "tokens": tokens}


def causal_scores(model: PreTrainedModel, queries: Sequence[Query]) -> Scores:
    """Return the log-probability of each scored token of each query, under a causal model.

    The last token of a query is never an input, so a query may be one token longer than the model's
    context.
    """
    rows = [
        _Row(list(ids[:-1]), [], [(index, list(range(first - 1, len(ids) - 1)), list(ids[first:]))])
        for index, (ids, first) in enumerate(queries)
    ]
    return _score_rows(model, rows, len(queries))


def shared_prefix_scores(model: PreTrainedModel, queries: Sequence[Query]) -> Scores:
    """Return what `causal_scores` does, but run a prefix that several queries share only once.

    This needs a model that follows a custom attention mask and position ids. The method is first
    tried on the largest prefix tree and on the deepest. If the results differ from those of
    `causal_scores`, that function is used instead.
    """
    order = sorted(range(len(queries)), key=lambda index: tuple(queries[index].ids))
    rows = list(_prefix_trees(queries, order))
    widest = max(rows, key=lambda row: len(row.tokens))
    deepest = max(rows, key=lambda row: max(len(queries[i].ids) for i, _, _ in row.targets))
    for row in [widest] if widest is deepest else [widest, deepest]:
        longest = max(row.targets, key=lambda target: len(queries[target[0]].ids))
        sample = [longest, *row.targets[-3:]]
        expected = np.concatenate(causal_scores(model, [queries[index] for index, _, _ in sample]))
        trial = replace(
            row, targets=[(n, nodes, words) for n, (_, nodes, words) in enumerate(sample)]
        )
        try:
            actual = np.concatenate(_score_rows(model, [trial], len(sample)))
        except Exception:  # models that reject such a mask raise errors of many kinds
            actual = expected + 1
        if not np.allclose(actual, expected, rtol=2e-5, atol=2e-5):
            return causal_scores(model, queries)
    return _score_rows(model, rows, len(queries))


def _prefix_trees(queries: Sequence[Query], order: Sequence[int]) -> Iterator[_Row]:
    """Pack the queries into rows, each of which is a tree of their shared prefixes.

    `order` lists the queries in sorted order, so that each shares its longest prefix with the one
    before it.
    """
    row = _Row()
    max_nodes = 0
    path: list[int] = []  # the nodes of the previous query
    previous_ids: Sequence[int] = ()
    for index in order:
        ids, first = queries[index]
        if len(row.tokens) > max_nodes:
            yield row
            row = _Row()
            path = []
        max_nodes = max_nodes if row.tokens else first + _TREE_NODES
        shared = first if ids[:first] == previous_ids[:first] else 0
        while shared < min(len(path), len(ids) - 1) and ids[shared] == previous_ids[shared]:
            shared += 1
        del path[min(shared, len(ids) - 1) :]
        for token in ids[len(path) : -1]:
            row.parents.append(path[-1] if path else -1)
            path.append(len(row.tokens))
            row.tokens.append(token)
        row.targets.append((index, path[first - 1 :], list(ids[first:])))
        previous_ids = ids
    yield row


def pseudo_scores(
    model: PreTrainedModel, queries: Sequence[tuple[list[int], list[int]]], mask_id: int
) -> Scores:
    """Return a masked model's log-probability of each token when that token alone is masked.

    Each query is a list of ids and a list of the positions to mask, one at a time.
    """
    rows: list[_Row] = []
    query_indices = []
    for index, (ids, positions) in enumerate(queries):
        for position in positions:
            masked = [*ids[:position], mask_id, *ids[position + 1 :]]
            rows.append(_Row(masked, [], [(len(rows), [position], [ids[position]])]))
            query_indices.append(index)
    flat = np.concatenate(_score_rows(model, rows, len(rows)))
    return np.split(flat, np.cumsum(np.bincount(query_indices, minlength=len(queries)))[:-1])


def _score_rows(model: PreTrainedModel, rows: list[_Row], count: int) -> Scores:
    """Run the model on the rows, and return the log-probabilities of each of `count` queries."""
    adapter = adapter_for(model.config)
    device = model.device
    scores_many_positions = sum(
        len(nodes) for row in rows for _, nodes, _ in row.targets
    ) > 2 * len(rows)
    budget = adapter.scored_tokens
    if scores_many_positions and adapter.holds_logits:
        budget = min(budget, _LOGITS // model.config.vocab_size)

    def run(row_indices: Ints) -> list[tuple[int, NDArray[np.float64]]]:
        batch = [rows[index] for index in row_indices]
        inputs = _batch_inputs(batch, getattr(model.config, "pad_token_id", None) or 0)
        width = inputs["input_ids"].shape[1]
        requests = [
            (row_number * width, query, nodes, target_ids)
            for row_number, row in enumerate(batch)
            for query, nodes, target_ids in row.targets
        ]
        cells = torch.tensor([start + node for start, _, nodes, _ in requests for node in nodes])
        words = torch.tensor([word for _, _, _, targets in requests for word in targets])
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        flat = adapter.log_probabilities(model, inputs, cells, words)[0].numpy()
        parts = np.split(flat, np.cumsum([len(nodes) for _, _, nodes, _ in requests])[:-1])
        return [(index, part) for (_, index, _, _), part in zip(requests, parts, strict=True)]

    with evaluation_mode(model):
        batches = batches_by_length(np.array([len(row.tokens) for row in rows]), budget)
        by_query = dict(chain.from_iterable(map_across_ranks(run, batches)))
    return [by_query[index] for index in range(count)]


def _batch_inputs(batch: list[_Row], pad_id: int) -> dict[str, torch.Tensor]:
    """Pad rows into a batch. In a prefix tree, a node attends only to itself and its ancestors."""
    ids = [torch.tensor(row.tokens) for row in batch]
    inputs = {"input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_id)}
    if not batch[0].parents:
        return inputs | {"attention_mask": pad_sequence(list(map(torch.ones_like, ids)), True)}
    width = inputs["input_ids"].shape[1]
    ancestors = np.tile(np.eye(width, dtype=bool), (len(batch), 1, 1))
    for table, row in zip(ancestors, batch, strict=True):
        for node, parent in enumerate(row.parents):
            if parent >= 0:
                table[node] |= table[parent]
    visible = torch.from_numpy(ancestors)
    bias = torch.zeros(visible.shape).masked_fill(~visible, torch.finfo(torch.float32).min)
    return inputs | {"attention_mask": bias[:, None], "position_ids": visible.sum(2) - 1}


def sequence_losses(
    model: PreTrainedModel, ids: Ragged, context: int
) -> tuple[list[float], list[int]]:
    """Return the summed loss of each sequence, and the number of tokens that were scored in it."""
    losses = np.zeros(len(ids))
    counts = np.zeros(len(ids), int)
    windows = (
        (row, window)
        for row in range(len(ids))
        for window in rolling_windows(ids.values[ids.offsets[row] : ids.offsets[row + 1]], context)
    )
    while chunk := list(islice(windows, min(_WINDOWS, max(1, _LISTED_TOKENS // context)))):
        for (row, _), scores in zip(
            chunk, causal_scores(model, [q for _, q in chunk]), strict=True
        ):
            losses[row] -= scores.sum()
            counts[row] += len(scores)
    return losses.tolist(), counts.tolist()


def token_scores(model: PreTrainedModel, ids: Ragged, context: int) -> tuple[list[Query], Scores]:
    """Cut sequences into windows that fit `context`, and score the tokens of each window.

    The result is the windows, in order, and their tokens' log-probabilities.
    """
    rows = (ids.values[start:end] for start, end in pairwise(ids.offsets))
    queries = [window for row in rows for window in rolling_windows(row, context)]
    return queries, causal_scores(model, queries)


def rolling_windows(ids: Ints, context: int) -> Iterator[Query]:
    """Cut a sequence into windows that together score every token but the first exactly once.

    The last window starts early enough to fill its context. These are the same rolling windows as
    in lm-evaluation-harness.
    """
    for first_scored in range(1, len(ids), context):
        end = min(first_scored + context, len(ids))
        start = max(0, end - context - 1)
        yield Query(ids[start:end].tolist(), first_scored - start)
