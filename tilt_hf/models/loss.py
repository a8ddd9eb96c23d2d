"""The exact cross-entropy of a large output layer, without ever holding all its logits."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

IGNORE = -100
_CPU_CHUNK = 2**23  # logits at a time, about a processor's last cache
_ACCELERATOR_CHUNK = 2**27
_MOST_CPU_ROWS = 512
_MANY_WORDS, _ROWS_BY_WORD = 8192, 384


class _Chunks:
    """The softmax of `hidden @ weight.T + bias`, a few rows at a time, in reused buffers.

    The bias is folded in as one more column, which saves a pass over the logits in each direction.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor) -> None:
        device = hidden.device.type
        dtype = (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        )
        self.exact = torch.promote_types(dtype, torch.float32)
        self.width = hidden.shape[1]
        self.hidden, self.weight = self._widen(hidden, 1, dtype), self._widen(weight, bias, dtype)
        # With many words, a CPU's products are a sixth faster if each word's logits lie together.
        self.by_word = device == "cpu" and dtype == self.exact and len(weight) >= _MANY_WORDS
        if self.by_word:
            self.rows = _ROWS_BY_WORD
        elif device == "cpu":
            self.rows = min(_MOST_CPU_ROWS, max(64, _CPU_CHUNK // len(weight) // 64 * 64))
        else:
            self.rows = max(64, _ACCELERATOR_CHUNK // len(weight))

    def _widen(self, matrix: Tensor, column: Tensor | int, dtype: torch.dtype) -> Tensor:
        wide = matrix.new_empty(len(matrix), self.width // 8 * 8 + 8, dtype=dtype)
        wide[:, : self.width], wide[:, self.width], wide[:, self.width + 1 :] = matrix, column, 0
        return wide

    def run(self, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk's rows, their probabilities [rows, vocabulary] and their losses [rows]."""
        size, words = min(self.rows, len(targets)), len(self.weight)
        buffers = self.hidden.new_empty(1 if self.by_word else 2, size * words)
        softmax = self._by_word if self.by_word else self._by_row
        for start in range(0, len(targets), self.rows):
            rows = slice(start, start + self.rows)
            room = buffers[:, : len(targets[rows]) * words]
            yield rows, *softmax(self.hidden[rows], targets[rows], room)

    def _by_row(self, hidden: Tensor, targets: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
        logits, probabilities = room.unflatten(1, (len(hidden), -1))
        torch.mm(hidden, self.weight.T, out=logits)
        torch.softmax(logits, 1, out=probabilities)
        # Read the normaliser off the likeliest word, whose probability cannot underflow.
        normaliser = logits.amax(1).to(self.exact) - probabilities.amax(1).to(self.exact).log()
        return probabilities, normaliser - _pick(logits, targets)

    def _by_word(self, hidden: Tensor, targets: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
        """In place, since `softmax` is slow along a table's first dimension."""
        table = torch.mm(self.weight, hidden.T, out=room.view(-1, len(hidden)))
        own = _pick(table.sub_(table.amax(0)).T, targets)
        totals = table.exp_().sum(0)
        return table.mul_(1 / totals).T, totals.log() - own


def _pick(table: Tensor, columns: Tensor) -> Tensor:
    # Indexing, since on a CPU `gather` and `scatter` copy a whole bf16 table to float32 first.
    return table[torch.arange(len(table), device=table.device), columns]


class _SummedLoss(torch.autograd.Function):
    """Forms the gradients while each chunk is in the cache, so that nothing is computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        chunks = _Chunks(hidden, weight, bias)
        total = hidden.new_zeros((), dtype=chunks.exact)
        to_hidden = torch.empty_like(chunks.hidden)
        to_weight = torch.zeros_like(chunks.weight, dtype=chunks.exact)
        with torch.autocast(hidden.device.type, enabled=False):
            for rows, errors, losses in chunks.run(targets):
                total += losses.sum()
                errors[torch.arange(len(errors), device=errors.device), targets[rows]] -= 1
                torch.mm(errors, chunks.weight, out=to_hidden[rows])
                if errors.dtype == chunks.exact:
                    to_weight.addmm_(errors.T, chunks.hidden[rows])
                else:  # half precision would lose the sum over chunks
                    to_weight += errors.T @ chunks.hidden[rows]
        width = chunks.width
        ctx.save_for_backward(to_hidden[:, :width], to_weight[:, :width], to_weight[:, width])
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient.to(scale.dtype) * scale for gradient in ctx.saved_tensors), None


def summed_loss(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of [tokens, width] against [tokens], summed. No second derivative."""
    if not torch.is_grad_enabled():
        return token_losses(hidden, weight, bias, targets)[0].sum()
    return _SummedLoss.apply(hidden, weight, bias, targets)


@torch.no_grad()
def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's cross-entropy, and whether its target is the likeliest word. No gradient."""
    chunks = _Chunks(hidden, weight, bias)
    losses = hidden.new_empty(len(targets), dtype=chunks.exact)
    correct = torch.empty_like(targets, dtype=torch.bool)
    with torch.autocast(hidden.device.type, enabled=False):
        for rows, probabilities, part in chunks.run(targets):
            losses[rows] = part
            correct[rows] = _pick(probabilities, targets[rows]) == probabilities.amax(1)
    return losses, correct


def per_item(total: Tensor, count: int, num_items_in_batch: Tensor | int | None) -> Tensor:
    """Divide by the items of the whole update, so that splitting a batch changes nothing."""
    items = count if num_items_in_batch is None else num_items_in_batch
    return total / (items.clamp(min=1) if isinstance(items, Tensor) else max(items, 1))


def class_loss(logits: Tensor, labels: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    total = torch.nn.functional.cross_entropy(logits.float(), labels, reduction="sum")
    return per_item(total, len(labels), num_items_in_batch)
