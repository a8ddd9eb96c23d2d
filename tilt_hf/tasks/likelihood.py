"""The one scorer of language models: log-probabilities of ids, and the metrics that follow."""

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
_LARGEST_EXPONENT = 700  # above which a float overflows
_TREE_NODES = 128  # in a row, beyond those of its first sequence
_LOGITS = 2**26  # held at once, where the batch allows
_WINDOWS, _LISTED_TOKENS = 4096, 2**21  # that are listed at once


class Query(NamedTuple):
    """The tokens from `first` on are scored, each given those before it."""

    ids: Sequence[int]
    first: int = 1


@dataclass
class _Row:
    """Inputs, as a tree of prefixes or as one sequence, and which of them predicts what."""

    tokens: list[int] = field(default_factory=list)
    parents: list[int] = field(default_factory=list)
    # Of each query: its number, its nodes and their words.
    asked: list[tuple[int, list[int], list[int]]] = field(default_factory=list)


def loss_metrics(losses: Iterable[float], tokens: int, text_bytes: int | None = None) -> Json:
    """Return the mean loss and the perplexity of `tokens` targets, from their summed `losses`.

    With the size of their text, the result has the bits per byte too.
    """
    nats = math.fsum(losses)
    loss = nats / tokens
    metrics = {"bits_per_byte": nats / math.log(2) / text_bytes} if text_bytes else {}
    perplexity = math.inf if loss > _LARGEST_EXPONENT else math.exp(loss)
    return metrics | {"loss": loss, "perplexity": perplexity, "tokens": tokens}


def causal_scores(model: PreTrainedModel, queries: Sequence[Query]) -> Scores:
    """A query's last token is never an input, so it may be one longer than the model's context."""
    rows = [
        _Row(list(ids[:-1]), [], [(index, list(range(first - 1, len(ids) - 1)), list(ids[first:]))])
        for index, (ids, first) in enumerate(queries)
    ]
    return _scored(model, rows, len(queries))


def shared_prefix_scores(model: PreTrainedModel, queries: Sequence[Query]) -> Scores:
    """The same, but a prefix that several queries share is computed once.

    That needs a model which follows a given attention mask and positions. It is tried on the widest
    row and on the deepest, and a model that then gives other numbers is scored plainly.
    """
    order = sorted(range(len(queries)), key=lambda index: tuple(queries[index].ids))
    rows = list(_trees(queries, order))
    widest = max(rows, key=lambda row: len(row.tokens))
    deepest = max(rows, key=lambda row: max(len(queries[i].ids) for i, _, _ in row.asked))
    for row in [widest] if widest is deepest else [widest, deepest]:
        longest = max(row.asked, key=lambda one: len(queries[one[0]].ids))
        asked = [longest, *row.asked[-3:]]
        expected = np.concatenate(causal_scores(model, [queries[index] for index, _, _ in asked]))
        trial = replace(row, asked=[(n, nodes, words) for n, (_, nodes, words) in enumerate(asked)])
        try:
            found = np.concatenate(_scored(model, [trial], len(asked)))
        except Exception:  # a model that takes no such mask fails in its own way
            found = expected + 1
        if not np.allclose(found, expected, rtol=2e-5, atol=2e-5):
            return causal_scores(model, queries)
    return _scored(model, rows, len(queries))


def _trees(queries: Sequence[Query], order: Sequence[int]) -> Iterator[_Row]:
    """`order` sorts the queries, so each shares the most with the one before it."""
    row, most = _Row(), 0
    path: list[int] = []  # the nodes of the query before
    before: Sequence[int] = ()
    for index in order:
        ids, first = queries[index]
        if len(row.tokens) > most:
            yield row
            row, path = _Row(), []
        most = most if row.tokens else first + _TREE_NODES
        shared = first if ids[:first] == before[:first] else 0
        while shared < min(len(path), len(ids) - 1) and ids[shared] == before[shared]:
            shared += 1
        del path[min(shared, len(ids) - 1) :]
        for token in ids[len(path) : -1]:
            row.parents.append(path[-1] if path else -1)
            path.append(len(row.tokens))
            row.tokens.append(token)
        row.asked.append((index, path[first - 1 :], list(ids[first:])))
        before = ids
    yield row


def pseudo_scores(
    model: PreTrainedModel, queries: Sequence[tuple[list[int], list[int]]], mask_id: int
) -> Scores:
    """Of a masked model. A query is ids, and the positions to mask one at a time."""
    rows: list[_Row] = []
    owners = []
    for index, (ids, places) in enumerate(queries):
        for place in places:
            masked = [*ids[:place], mask_id, *ids[place + 1 :]]
            rows.append(_Row(masked, [], [(len(rows), [place], [ids[place]])]))
            owners.append(index)
    flat = np.concatenate(_scored(model, rows, len(rows)))
    return np.split(flat, np.cumsum(np.bincount(owners, minlength=len(queries)))[:-1])


def _scored(model: PreTrainedModel, rows: list[_Row], count: int) -> Scores:
    adapter, device = adapter_for(model.config), model.device
    dense = sum(len(nodes) for row in rows for _, nodes, _ in row.asked) > 2 * len(rows)
    budget = adapter.scored_tokens
    if dense and adapter.holds_logits:
        budget = min(budget, _LOGITS // model.config.vocab_size)

    def run(chosen: Ints) -> list[tuple[int, NDArray[np.float64]]]:
        batch = [rows[index] for index in chosen]
        inputs = _inputs(batch, getattr(model.config, "pad_token_id", None) or 0)
        width = inputs["input_ids"].shape[1]
        asked = [
            (line * width, query, nodes, own)
            for line, row in enumerate(batch)
            for query, nodes, own in row.asked
        ]
        cells = torch.tensor([start + node for start, _, nodes, _ in asked for node in nodes])
        words = torch.tensor([word for _, _, _, targets in asked for word in targets])
        inputs = {name: tensor.to(device) for name, tensor in inputs.items()}
        flat = adapter.log_probabilities(model, inputs, cells, words)[0].numpy()
        parts = np.split(flat, np.cumsum([len(nodes) for _, _, nodes, _ in asked])[:-1])
        return [(index, part) for (_, index, _, _), part in zip(asked, parts, strict=True)]

    with evaluation_mode(model):
        batches = batches_by_length(np.array([len(row.tokens) for row in rows]), budget)
        found = dict(chain.from_iterable(map_across_ranks(run, batches)))
    return [found[index] for index in range(count)]


def _inputs(batch: list[_Row], pad_id: int) -> dict[str, torch.Tensor]:
    ids = [torch.tensor(row.tokens) for row in batch]
    inputs = {"input_ids": pad_sequence(ids, batch_first=True, padding_value=pad_id)}
    if not batch[0].parents:
        return inputs | {"attention_mask": pad_sequence(list(map(torch.ones_like, ids)), True)}
    width = inputs["input_ids"].shape[1]
    sees = np.tile(np.eye(width, dtype=bool), (len(batch), 1, 1))
    for table, row in zip(sees, batch, strict=True):
        for node, parent in enumerate(row.parents):
            if parent >= 0:
                table[node] |= table[parent]
    seen = torch.from_numpy(sees)
    bias = torch.zeros(seen.shape).masked_fill(~seen, torch.finfo(torch.float32).min)
    return inputs | {"attention_mask": bias[:, None], "position_ids": seen.sum(2) - 1}


def sequence_losses(
    model: PreTrainedModel, ids: Ragged, context: int
) -> tuple[list[float], list[int]]:
    """Each row's summed loss, and the tokens that it is over."""
    losses, counts = np.zeros(len(ids)), np.zeros(len(ids), int)
    listed = (
        (row, window)
        for row in range(len(ids))
        for window in rolling_windows(ids.values[ids.offsets[row] : ids.offsets[row + 1]], context)
    )
    while part := list(islice(listed, min(_WINDOWS, max(1, _LISTED_TOKENS // context)))):
        for (row, _), scores in zip(part, causal_scores(model, [q for _, q in part]), strict=True):
            losses[row] -= scores.sum()
            counts[row] += len(scores)
    return losses.tolist(), counts.tolist()


def token_scores(model: PreTrainedModel, ids: Ragged, context: int) -> tuple[list[Query], Scores]:
    """Every window of every row, in order, and its tokens' log-probabilities."""
    rows = (ids.values[start:end] for start, end in pairwise(ids.offsets))
    queries = [window for row in rows for window in rolling_windows(row, context)]
    return queries, causal_scores(model, queries)


def rolling_windows(ids: Ints, context: int) -> Iterator[Query]:
    """Each token after the first, once. The last window reaches back to fill its context.

    These are lm-evaluation-harness's rolling windows.
    """
    for done in range(1, len(ids), context):
        end = min(done + context, len(ids))
        start = max(0, end - context - 1)
        yield Query(ids[start:end].tolist(), done - start)
