"""The exact cross-entropy of a large output layer, without ever holding all its logits."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from .matmul import fast_products, product_dtype

IGNORE = -100
_ACCELERATOR_CHUNK = 2**27  # logits at a time
_CPU_WHOLE = 2**23  # logits, beyond which the chunks are faster than a compiled loss
_CPU_CHUNK_BYTES, _MOST_CPU_ROWS = 2**26, 512
_ROW_STEP = 64  # a CPU's last chunk is padded to a multiple, so that its products have few shapes
# A compiled `whole_loss`, during a training step that has one.
COMPILED_LOSS = ContextVar[Callable[..., Tensor] | None]("compiled_loss", default=None)


class _Chunks:
    """The softmax of `hidden @ weight.T + bias`, a few rows at a time, in one reused buffer.

    The bias is folded in as one more column, which saves a pass over the logits in each direction.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor) -> None:
        self.is_cpu, dtype = hidden.device.type == "cpu", product_dtype(weight)
        self.exact = torch.promote_types(dtype, torch.float32)
        self.width, words = hidden.shape[1], len(weight)
        padding = -len(hidden) % _ROW_STEP if self.is_cpu else 0
        self.hidden = self._widen(hidden, 1, dtype, padding)
        self.weight = self._widen(weight, bias, dtype, 0)
        if self.is_cpu:
            steps = _CPU_CHUNK_BYTES // (words * dtype.itemsize * _ROW_STEP)
            self.rows = min(_MOST_CPU_ROWS, max(1, steps) * _ROW_STEP)
        else:
            self.rows = max(_ROW_STEP, _ACCELERATOR_CHUNK // words)

    def _widen(self, table: Tensor, last: Tensor | int, dtype: torch.dtype, padding: int) -> Tensor:
        rows, width = table.shape
        wide = table.new_empty(rows + padding, width // 8 * 8 + 8, dtype=dtype)
        wide[:rows, :width], wide[:rows, width] = table, last
        wide[:, width + 1 :], wide[rows:] = 0, 0
        return wide

    def run(self, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each chunk's rows, their probabilities [rows, vocabulary] and their losses.

        The probabilities have rows for the padding too, and the losses do not.
        """
        words = len(self.weight)
        buffer = self.hidden.new_empty(min(self.rows, len(self.hidden)) * words)
        for start in range(0, len(targets), self.rows):
            rows = slice(start, start + self.rows)
            hidden = self.hidden[rows]
            yield rows, *self._softmax(hidden, targets[rows], buffer[: len(hidden) * words])

    def _softmax(self, hidden: Tensor, targets: Tensor, room: Tensor) -> tuple[Tensor, Tensor]:
        logits = torch.mm(hidden, self.weight.T, out=room.view(len(hidden), -1))
        if self.is_cpu:  # where looking at a result costs no wait
            own = _pick(torch.softmax(logits, 1, out=logits), targets)
            if own.min() > torch.finfo(own.dtype).tiny:
                return logits, -own.to(self.exact).log()
            torch.mm(hidden, self.weight.T, out=logits)
        probabilities = logits.softmax(1)
        # Read the normaliser off the likeliest word, whose probability cannot underflow.
        normaliser = logits.amax(1).to(self.exact) - probabilities.amax(1).to(self.exact).log()
        return probabilities, normaliser[: len(targets)] - _pick(logits, targets)


def _pick(table: Tensor, columns: Tensor) -> Tensor:
    # Indexing, since on a CPU `gather` and `scatter` copy a whole bf16 table to float32 first.
    return table[torch.arange(len(columns), device=table.device), columns]


def _subtract_targets(probabilities: Tensor, targets: Tensor, losses: Tensor) -> None:
    """Half precision rounds away what a confident row lacks of 1, so the rest of it is summed."""
    rows = torch.arange(len(targets), device=targets.device)
    probabilities[rows, targets] -= 1
    if probabilities.dtype != losses.dtype:
        confident = losses < 1 if losses.is_cpu else slice(None)  # choosing would stall a GPU
        own = rows[confident], targets[confident]
        probabilities[own] = probabilities.new_zeros(())  # a number would be sent, with a wait
        probabilities[own] = -probabilities[confident].sum(1)


def _against_overflow(states: Tensor) -> Tensor:
    """A power of two that keeps every sum of these rows within fp16, as no loss scale could."""
    largest = states.abs().sum(0, dtype=torch.float32).amax()
    return (2**15 / largest).log2().floor().clamp(max=0).exp2()


class _SummedLoss(torch.autograd.Function):
    """Forms the gradients while each chunk is in the cache, so that nothing is computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        chunks = _Chunks(hidden, weight, bias)
        # A spare target is a row of zeros, which gives the output layer no gradient.
        counts, targets = targets != IGNORE, targets.clamp(min=0)
        chunks.hidden[: len(targets)].mul_(counts[:, None])
        total = hidden.new_zeros((), dtype=chunks.exact)
        to_hidden = torch.empty_like(chunks.hidden)
        to_weight = torch.zeros_like(chunks.weight, dtype=chunks.exact)
        rounded = None if chunks.weight.dtype == chunks.exact else torch.empty_like(chunks.weight)
        is_fp16 = chunks.weight.dtype == torch.float16
        with torch.autocast(hidden.device.type, enabled=False), fast_products():
            for rows, errors, losses in chunks.run(targets):
                total += (losses * counts[rows]).sum()
                _subtract_targets(errors[: len(losses)], targets[rows], losses)
                torch.mm(errors, chunks.weight, out=to_hidden[rows])
                states = chunks.hidden[rows]
                if is_fp16:
                    shrinking = _against_overflow(states)
                    states = states * shrinking
                if rounded is None:
                    to_weight.addmm_(errors.T, states)
                elif is_fp16:
                    to_weight.addcdiv_(torch.mm(errors.T, states, out=rounded), shrinking)
                else:  # half precision would lose the sum over chunks
                    to_weight += torch.mm(errors.T, states, out=rounded)
        width, to_hidden = chunks.width, to_hidden[: len(hidden)].mul_(counts[:, None])
        ctx.save_for_backward(to_hidden[:, :width], to_weight[:, :width], to_weight[:, width])
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(gradient.to(scale.dtype) * scale for gradient in ctx.saved_tensors), None


def summed_loss(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """The cross-entropy of [tokens, width] against [tokens], summed. No second derivative.

    Targets that are `IGNORE` count for nothing.
    """
    if not torch.is_grad_enabled():
        losses = token_losses(hidden, weight, bias, targets.clamp(min=0))[0]
        return (losses * (targets != IGNORE)).sum()
    compiled = COMPILED_LOSS.get()
    if compiled and len(hidden) * len(weight) <= (
        _CPU_WHOLE if hidden.is_cpu else _ACCELERATOR_CHUNK
    ):
        return compiled(hidden, weight, bias, targets)
    return _SummedLoss.apply(hidden, weight, bias, targets)


def whole_loss(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """The same from all the logits at once, for a compiler to fuse."""
    logits = functional.linear(hidden, weight, bias)
    return functional.cross_entropy(logits.float(), targets, reduction="sum")


def padded_targets(places: Tensor, words: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """At least `count` of each. The spare ones are at place 1, and count for nothing."""
    spare = 0, max(0, count - len(words))
    return functional.pad(places, spare, value=1), functional.pad(words, spare, value=IGNORE)


@torch.no_grad()
def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's cross-entropy, and whether its target is the likeliest word. No gradient."""
    chunks = _Chunks(hidden, weight, bias)
    losses = hidden.new_empty(len(targets), dtype=chunks.exact)
    correct = torch.empty_like(targets, dtype=torch.bool)
    with torch.autocast(hidden.device.type, enabled=False), fast_products():
        for rows, probabilities, part in chunks.run(targets):
            losses[rows] = part
            best = probabilities[: len(part)].amax(1)
            correct[rows] = _pick(probabilities, targets[rows]) == best
    return losses, correct


def per_item(total: Tensor, count: int, num_items_in_batch: Tensor | int | None) -> Tensor:
    """Divide by the items of the whole update, so that splitting a batch changes nothing."""
    items = count if num_items_in_batch is None else num_items_in_batch
    return total / (items.clamp(min=1) if isinstance(items, Tensor) else max(items, 1))


def class_loss(logits: Tensor, labels: Tensor, num_items_in_batch: Tensor | int | None) -> Tensor:
    total = functional.cross_entropy(logits.float(), labels, reduction="sum")
    return per_item(total, len(labels), num_items_in_batch)
