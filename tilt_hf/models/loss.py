"""This module computes the models' losses.

Most of it computes the exact cross-entropy of a large output layer in chunks, so that all the
logits are never in memory at once.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig

from .layers import is_unmodified
from .matmul import product_dtype, use_onednn_matmul
from .packing import IGNORE

_ACCELERATOR_CHUNK = 2**27  # the number of logits in one chunk on a GPU
# With more logits than this, chunks are faster on a CPU than a compiled loss.
_MAX_CPU_UNCHUNKED = 2**23
_CPU_CHUNK_BYTES = 2**26
_MAX_CPU_ROWS = 512
# On a CPU the last chunk is padded to a multiple of this many rows, so that the matrix products
# have few distinct shapes.
_ROW_STEP = 64
# During a compiled training step, this holds the compiled `unchunked_loss`.
COMPILED_LOSS = ContextVar[Callable[..., Tensor] | None]("compiled_loss", default=None)
# A GPU's fast kernels need the vocabulary size and the width to be multiples of these.
_WORD_STEP = 64
_WIDTH_STEP = 8
# This many logits are computed at a time when the output layer must be called as a module.
_MODULE_CHUNK = 2**24


class _Chunks:
    """A helper that computes `softmax(hidden @ weight.T + bias)` a few rows at a time.

    Every chunk of rows reuses one buffer. To save passes over the logits, two columns are appended
    to the weight. The first holds the bias, and meets a column of ones in `hidden`, so the matrix
    product adds the bias. The second is all ones, so the product `probabilities @ weight`, which
    the gradient needs anyway, also sums each row. The vocabulary is padded to a round size with
    words whose bias is so low that their probability is exactly 0.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor) -> None:
        self.is_cpu = hidden.device.type == "cpu"
        dtype = product_dtype(weight)
        self.exact = torch.promote_types(dtype, torch.float32)
        self.width = hidden.shape[1]
        self.words = len(weight)
        self.hidden = self._widen(hidden, 1, dtype, -len(hidden) % _ROW_STEP if self.is_cpu else 0)
        self.weight = self._widen(weight, bias, dtype, -self.words % _WORD_STEP)
        self.weight[self.words :, self.width].fill_(torch.finfo(dtype).min / 2)
        self.weight[:, self.width + 1].fill_(1)
        if self.is_cpu:
            steps = _CPU_CHUNK_BYTES // (len(self.weight) * dtype.itemsize * _ROW_STEP)
            self.rows = min(_MAX_CPU_ROWS, max(1, steps) * _ROW_STEP)
        else:
            self.rows = max(1, _ACCELERATOR_CHUNK // (len(self.weight) * _ROW_STEP)) * _ROW_STEP

    def _widen(self, table: Tensor, last: Tensor | int, dtype: torch.dtype, padding: int) -> Tensor:
        rows, width = table.shape
        wide = table.new_empty(rows + padding, width + 2 + -(width + 2) % _WIDTH_STEP, dtype=dtype)
        wide[:rows, :width] = table
        wide[:rows, width] = last
        wide[:, width + 1 :] = 0
        wide[rows:] = 0
        return wide

    def run(self, targets: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor | None]]:
        """Compute the softmax and the cross-entropy a few tokens at a time, and yield each chunk.

        A chunk has four items: its slice of the tokens, their probabilities as [rows, vocabulary],
        their losses, and whether each target is the most likely word (or None if that was not
        computed). Only the probabilities include the rows that were added as padding.
        """
        words = len(self.weight)
        buffer = self.hidden.new_empty(min(self.rows, len(self.hidden)) * words)
        for start in range(0, len(targets), self.rows):
            rows = slice(start, start + self.rows)
            hidden = self.hidden[rows]
            yield rows, *self._softmax(hidden, targets[rows], buffer[: len(hidden) * words])

    def _softmax(
        self, hidden: Tensor, targets: Tensor, buffer: Tensor
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        logits = torch.mm(hidden, self.weight.T, out=buffer.view(len(hidden), -1))
        if self.is_cpu:  # On a CPU, branching on a result needs no synchronisation.
            picked = _pick(torch.softmax(logits, 1, out=logits), targets)
            if picked.min() > torch.finfo(picked.dtype).tiny:
                return logits, -picked.to(self.exact).log(), None
            torch.mm(hidden, self.weight.T, out=logits)
        # Derive the normaliser from the most likely word, whose probability cannot underflow.
        largest, likeliest = logits[: len(targets)].max(1)
        below_largest = largest.to(self.exact) - _pick(logits, targets)
        probabilities = logits.softmax(1)
        losses = below_largest - _pick(probabilities, likeliest).to(self.exact).log()
        return probabilities, losses, below_largest == 0

    def to_errors(self, probabilities: Tensor, targets: Tensor, to_hidden: Tensor) -> None:
        """Turn probabilities into the logits' gradient in place, by subtracting 1 at each label.

        It also writes the gradient of the hidden states to `to_hidden`. In half precision, `p - 1`
        loses most of its digits when `p` is near 1. So it is computed as minus the sum of the row's
        other probabilities, which is equal.
        """
        target_cells = torch.arange(len(targets), device=targets.device), targets
        if probabilities.dtype == self.exact:
            probabilities[target_cells] -= 1
            torch.mm(probabilities, self.weight, out=to_hidden)
            return
        # Assigning a Python number would copy it to the GPU, and wait for the copy.
        probabilities[target_cells] = probabilities.new_zeros(())
        real_rows = torch.mm(probabilities, self.weight, out=to_hidden)[: len(targets)]
        target_errors = -real_rows[:, self.width + 1]
        probabilities[target_cells] = target_errors
        real_rows.addcmul_(target_errors[:, None], self.weight[targets])


def _pick(table: Tensor, columns: Tensor) -> Tensor:
    # This uses indexing, because on a CPU `gather` and `scatter` first copy a whole bf16 tensor to
    # float32.
    return table[torch.arange(len(columns), device=table.device), columns]


def _overflow_scale(states: Tensor) -> Tensor:
    """Return a power of two to multiply `states` by, so that no column's sum overflows fp16.

    The loss scaling of mixed-precision training could not prevent this overflow.
    """
    largest = states.abs().sum(0, dtype=torch.float32).amax()
    return (2**15 / largest).log2().floor().clamp(max=0).exp2()


class _SummedLoss(torch.autograd.Function):
    """An autograd function that computes the summed cross-entropy and its gradients in one pass.

    It computes each chunk's gradients while the chunk is still in the processor's cache, so that no
    logits are computed twice.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        inputs = (hidden, weight, bias, targets)
        chunks = _Chunks(hidden, weight, bias)
        # An ignored target gets a hidden state of zeros, which gives the output layer no gradient.
        is_counted = targets != IGNORE
        targets = targets.clamp(min=0)
        chunks.hidden[: len(targets)].mul_(is_counted[:, None])
        total = hidden.new_zeros((), dtype=chunks.exact)
        to_hidden = torch.empty_like(chunks.hidden)
        to_weight = torch.zeros_like(chunks.weight, dtype=chunks.exact)
        rounded = None if chunks.weight.dtype == chunks.exact else torch.empty_like(chunks.weight)
        is_fp16 = chunks.weight.dtype == torch.float16
        with torch.autocast(hidden.device.type, enabled=False), use_onednn_matmul():
            for rows, errors, losses, _ in chunks.run(targets):
                total += (losses * is_counted[rows]).sum()
                chunks.to_errors(errors, targets[rows], to_hidden[rows])
                states = chunks.hidden[rows]
                if is_fp16:
                    scale = _overflow_scale(states)
                    states = states * scale
                if rounded is None:
                    to_weight.addmm_(errors.T, states)
                elif is_fp16:
                    to_weight.addcdiv_(torch.mm(errors.T, states, out=rounded), scale)
                else:  # half precision would lose the sum over chunks
                    to_weight += torch.mm(errors.T, states, out=rounded)
        width = chunks.width
        to_hidden = to_hidden[: len(hidden)].mul_(is_counted[:, None])
        to_weight = to_weight[: chunks.words]
        gradients = to_hidden[:, :width], to_weight[:, :width], to_weight[:, width]
        ctx.save_for_backward(*gradients, *inputs)
        return total

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        *gradients, hidden, weight, bias, targets = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which the stored gradients lack
            logits = functional.linear(hidden.to(weight.dtype), weight, bias)
            is_target = functional.one_hot(targets.clamp(min=0), len(weight))
            errors = (logits.softmax(1) - is_target) * (targets != IGNORE)[:, None]
            gradients = [errors @ weight, errors.T @ hidden.to(weight.dtype), errors.sum(0)]
        return *(gradient.to(scale.dtype) * scale for gradient in gradients), None


def summed_loss(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """Return the summed cross-entropy of a linear output layer, without holding all its logits.

    `hidden` is [tokens, width] and `targets` is [tokens]. Targets that are -100 are ignored.
    """
    if not torch.is_grad_enabled():
        losses = token_losses(hidden, weight, bias, targets.clamp(min=0))[0]
        return (losses * (targets != IGNORE)).sum()
    compiled = COMPILED_LOSS.get()
    if compiled and len(hidden) * len(weight) <= (
        _MAX_CPU_UNCHUNKED if hidden.is_cpu else _ACCELERATOR_CHUNK
    ):
        return compiled(hidden, weight, bias, targets)
    return _SummedLoss.apply(hidden, weight, bias, targets)


def unchunked_loss(hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """Return the summed cross-entropy from all the logits at once, for `torch.compile` to fuse."""
    if not hidden.is_cpu:
        words = -len(weight) % _WORD_STEP
        columns = -weight.shape[1] % _WIDTH_STEP
        hidden = functional.pad(hidden, (0, columns))
        weight = functional.pad(weight, (0, columns, 0, words))
        bias = functional.pad(bias, (0, words), value=torch.finfo(product_dtype(bias)).min / 2)
    return summed_cross_entropy(functional.linear(hidden, weight, bias), targets)


@torch.no_grad()
def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each token's cross-entropy, and whether its target is the most likely word."""
    chunks = _Chunks(hidden, weight, bias)
    losses = hidden.new_empty(len(targets), dtype=chunks.exact)
    correct = torch.empty_like(targets, dtype=torch.bool)
    with torch.autocast(hidden.device.type, enabled=False), use_onednn_matmul():
        for rows, probabilities, part, is_likeliest in chunks.run(targets):
            if is_likeliest is None:
                best = probabilities[: len(part)].amax(1)
                is_likeliest = _pick(probabilities, targets[rows]) == best
            losses[rows] = part
            correct[rows] = is_likeliest
    return losses, correct


def is_plain_head(head: nn.Module) -> bool:
    """Return whether an output layer is a plain `nn.Linear` with a bias, and has no hooks."""
    return is_unmodified(head, nn.Linear) and head.bias is not None


def head_loss(head: Any, hidden: Tensor, targets: Tensor) -> Tensor:
    """Return the summed cross-entropy of an output layer, which may have a LoRA adapter or hook."""
    if is_plain_head(head):
        return summed_loss(hidden, head.weight, head.bias, targets)
    return summed_cross_entropy(head(hidden), targets)


@torch.no_grad()
def head_scores(head: Any, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's cross-entropy, and whether its target is the most likely word.

    Unlike `token_losses`, it takes the output layer as a module, which may have a LoRA adapter or a
    hook.
    """
    if is_plain_head(head):
        return token_losses(hidden, head.weight, head.bias, targets)
    rows = max(1, _MODULE_CHUNK // getattr(head, "out_features", _MODULE_CHUNK // _ROW_STEP))
    losses = []
    correct = []
    for states, words in zip(hidden.split(rows), targets.split(rows), strict=True):
        logits = head(states).float()
        losses.append(functional.cross_entropy(logits, words, reduction="none"))
        correct.append(_pick(logits, words) == logits.amax(1))
    return torch.cat(losses), torch.cat(correct)


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the summed cross-entropy of the given logits, computed in at least fp32."""
    exact = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(exact, targets, reduction="sum")


def divide_by_item_count(
    total: Tensor, count: Tensor | int, num_items_in_batch: Tensor | int | None
) -> Tensor:
    """Divide a summed loss by `num_items_in_batch`, or by this batch's `count` if that is None.

    `num_items_in_batch` counts the whole optimizer step, so gradient accumulation does not change
    the result.
    """
    items = count if num_items_in_batch is None else num_items_in_batch
    return total / (items.clamp(min=1) if isinstance(items, Tensor) else max(items, 1))


def weighted_mean_loss(
    total: Tensor, count: Tensor | int, labels: Tensor, num_items_in_batch: Tensor | int | None
) -> Tensor:
    """Return this batch's mean loss, weighted by its share of the optimizer step's labels.

    The mean is `total / count`, where `count` is the number of terms in the loss. It can differ
    from `Trainer`'s count for `num_items_in_batch`, which includes every entry of `labels` that is
    not -100, even a label on padding and each number of a soft label.
    """
    if not isinstance(num_items_in_batch, Tensor):
        return divide_by_item_count(total, count, num_items_in_batch)
    counted = (labels != IGNORE).sum().to(total.device)
    return divide_by_item_count(total, count, None) * divide_by_item_count(
        counted, count, num_items_in_batch
    )


def resolve_problem_type(config: PreTrainedConfig, labels: Tensor) -> str:
    """Return the config's `problem_type`. If it has none, choose and record one as BERT does."""
    if config.problem_type is None:
        if config.num_labels == 1:
            config.problem_type = "regression"
        elif labels.is_floating_point():
            config.problem_type = "multi_label_classification"
        else:
            config.problem_type = "single_label_classification"
    return config.problem_type


def classification_loss(
    logits: Tensor,
    labels: Tensor,
    num_items_in_batch: Tensor | int | None,
    problem_type: str = "single_label_classification",
) -> Tensor:
    """Return a classifier's mean loss. `logits` is [batch, num_labels].

    A label of -100 is ignored, except in regression, where it is an ordinary value.
    """
    batch, classes = logits.shape
    is_index = problem_type == "single_label_classification" and not labels.is_floating_point()
    expected_shape = (batch, 1 if is_index else classes)
    if labels.shape != expected_shape and (labels.shape != (batch,) or expected_shape[1] != 1):
        raise ValueError(
            f"With problem_type={problem_type!r} and num_labels={classes}, labels of type "
            f"{labels.dtype} must have the shape {list(expected_shape)}, but they have "
            f"{list(labels.shape)}. Pass class ids as integers, or set num_labels=1 to predict a "
            "single number."
        )
    if is_index:
        total = summed_cross_entropy(logits, labels.flatten().long())
        count = (labels != IGNORE).sum() if num_items_in_batch is None else 0
        return divide_by_item_count(total, count, num_items_in_batch)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    labels = labels.reshape(expected_shape).to(logits.dtype)
    if problem_type == "multi_label_classification":
        losses = functional.binary_cross_entropy_with_logits(logits, labels, reduction="none")
        is_label = labels != IGNORE
        return divide_by_item_count((losses * is_label).sum(), is_label.sum(), num_items_in_batch)
    if problem_type == "regression":
        total = functional.mse_loss(logits, labels, reduction="sum")
        return weighted_mean_loss(total, labels.numel(), labels, num_items_in_batch)
    return weighted_mean_loss(
        summed_cross_entropy(logits, labels), batch, labels, num_items_in_batch
    )
