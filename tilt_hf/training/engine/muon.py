"""This module has the Muon optimizer, which orthogonalises the updates of weight matrices."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilt_hf.models.matmul import use_onednn_matmul
from tilt_hf.storage import Json
from tilt_hf.training.engine.hardware import cpu_has_bf16
from tilt_hf.training.engine.tied_tables import TiedTables

MOMENTUM = 0.95
_BUFFER = "momentum_buffer"
# Five rounds of this polynomial take a singular value between 0.002 and 1 to about 1. The
# constants are Keller Jordan's, which `torch.optim.Muon` also uses.
_LINEAR = 3.4445
_CUBIC = -4.7750
_QUINTIC = 2.0315
_ROUNDS = 5
_SMALLEST_NORM = 1e-7
_ADAMW_UPDATE_SIZE = 0.2  # This is the root mean square of a typical AdamW update.
_VALUES_IN_A_BATCH = {"cpu": 2**20, "cuda": 2**26}


def orthogonalisation_dtype(device: torch.device) -> torch.dtype:
    """Return bf16 if the device supports it natively, and otherwise fp32.

    Emulated bf16 is far slower than fp32.
    """
    if device.type == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bf16 = device.type == "cpu" and cpu_has_bf16()
    return torch.bfloat16 if has_bf16 else torch.float32


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of each matrix close to 1, by the Newton-Schulz iteration.

    Args:
        matrices: A batch of shape [count, rows, columns], with no more rows than columns.

    Returns:
        A batch of the same shape and type, in which each matrix keeps its singular vectors.
    """
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    matrices = matrices / norms.clamp(min=_SMALLEST_NORM)
    rows, columns = matrices.shape[1:]
    with use_onednn_matmul():
        if matrices.dtype != torch.bfloat16 and 2 * columns > 3 * rows:
            return _iterate_on_gram(matrices @ matrices.mT) @ matrices
        for _ in range(_ROUNDS):
            matrices = torch.baddbmm(
                matrices, _higher_terms(matrices @ matrices.mT), matrices, beta=_LINEAR
            )
    return matrices


def _higher_terms(gram: Tensor) -> Tensor:
    """Return the cubic and quintic part of one Newton-Schulz round, from the Gram matrix `X @ X.T`.

    Multiplying the result by X gives those two terms of the round's polynomial.
    """
    return torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)


def _iterate_on_gram(gram: Tensor) -> Tensor:
    """Run the Newton-Schulz iteration on the Gram matrix `X @ X.T` instead of on X itself.

    Multiplying the result by X orthogonalises X. This needs fewer operations for a wide matrix, but
    its rounding errors are too large in bf16.
    """
    product = None
    for rounds_left in reversed(range(_ROUNDS)):
        factor = _higher_terms(gram)
        factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
        product = factor if product is None else factor @ product
        if rounds_left:
            gram = factor @ gram @ factor
    assert product is not None
    return product


class Muon(torch.optim.Optimizer):
    """This optimizer applies Muon to parameter groups marked `muon`, and AdamW to the others.

    Muon's updates are scaled to the size of AdamW's, so one learning rate serves both. A parameter
    that stacks a matrix for each expert is orthogonalised one matrix at a time.

    Args:
        groups: Parameter groups, each with `params`, `weight_decay` and the flag `muon`.
        lr: The learning rate.
        tables: A model's embeddings and its output layer's weight, if they are to be tied.
        adam: The other arguments of `torch.optim.AdamW`.
    """

    def __init__(
        self,
        groups: list[Json],
        lr: float,
        tables: TiedTables | None = None,
        **adam: Any,
    ) -> None:
        adam_groups = [group for group in groups if not group["muon"]]
        muon_groups = [group for group in groups if group["muon"]]
        self.adam = torch.optim.AdamW(adam_groups, lr, **adam) if adam_groups else None
        super().__init__([*adam_groups, *muon_groups], {"lr": lr})
        self.tables = tables
        self.has_stepped = False

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Update every parameter that has a gradient, and return the loss of `closure`."""
        loss = closure() if closure else None
        # The tables are compared only now, because `Trainer` may load a checkpoint before this.
        if self.tables and not self.has_stepped and not self.tables.are_equal():
            self.tables = None
        self.has_stepped = True
        if self.tables:
            self.tables.before_step(self.param_groups)
        for group in self.param_groups:
            if group["muon"]:
                self._update_matrices(group)
        if self.adam:
            # `load_state_dict` replaces the groups and the state, so each step passes both to
            # AdamW.
            self.adam.param_groups = [group for group in self.param_groups if not group["muon"]]
            self.adam.state = self.state
            self.adam.step()
        if self.tables:
            self.tables.copy_to_output()
        return loss

    @torch.no_grad()
    def _update_matrices(self, group: Json) -> None:
        """Apply one Muon step to a group, orthogonalising matrices of equal shape in batches."""
        by_shape: dict[object, list[tuple[Tensor, ...]]] = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is None:
                continue
            state = self.state[parameter]
            if _BUFFER not in state:
                state[_BUFFER] = torch.zeros_like(parameter)
            state[_BUFFER].lerp_(parameter.grad, 1 - MOMENTUM)
            tensors = (parameter, parameter.grad, state[_BUFFER])
            matrices = zip(*tensors, strict=True) if parameter.ndim == 3 else [tensors]
            by_shape[parameter.device, parameter.shape[-2:]].extend(matrices)
        for same_shape in by_shape.values():
            first = same_shape[0][0]
            size = max(1, _VALUES_IN_A_BATCH["cpu" if first.is_cpu else "cuda"] // first.numel())
            for start in range(0, len(same_shape), size):
                _update_batch(same_shape[start : start + size], group["lr"], group["weight_decay"])


def _update_batch(
    batch: list[tuple[Tensor, ...]], learning_rate: float, weight_decay: float
) -> None:
    """Apply a Muon update to weight matrices of one shape, given as (weight, grad, momentum)."""
    first = batch[0][0]
    rows, columns = first.shape
    dtype = orthogonalisation_dtype(first.device)
    updates = torch.stack(
        [gradient.lerp(momentum, MOMENTUM).to(dtype) for _, gradient, momentum in batch]
    )
    updates = orthogonalise(updates.mT).mT if rows > columns else orthogonalise(updates)
    step_size = learning_rate * _ADAMW_UPDATE_SIZE * math.sqrt(max(rows, columns))
    for (weight, _, _), update in zip(batch, updates, strict=True):
        weight.mul_(1 - learning_rate * weight_decay).add_(update, alpha=-step_size)
