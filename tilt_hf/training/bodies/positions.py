"""Initialises a model with learned positions, such as GPT-2, so that it learns to copy its context.

With the usual initialisation, attention heads learn to look back a fixed distance instead of
searching for a matching token. That predicts repeated text well enough for training to stall. To
prevent this, the position embeddings become fixed sinusoids in a few hidden dimensions, which only
the first layer's queries and keys may read. One head there starts out attending to the previous
token.
"""

import math

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tilt_hf.adapters import adapter_for
from tilt_hf.adapters.scaling import head_size
from tilt_hf.errors import require
from tilt_hf.training.bodies.parts import layer_of, outputs_first, projections, residual_projections

_SHORTEST_PERIOD = 3
_SHARPNESS = 3.0


def position_table(model: PreTrainedModel) -> nn.Embedding | None:
    """Return the model's table of learned position embeddings, or None if it has none."""
    words = model.get_input_embeddings()
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding) and m is not words)
    return next((t for t in tables if t.embedding_dim == model.config.hidden_size), None)


@torch.no_grad()
def fix_positions(model: PreTrainedModel) -> None:
    """Replace the position embeddings by fixed sinusoids, and make a head look one token back."""
    table = position_table(model)
    kind = model.config.model_type
    require(
        table,
        f"This {kind} model has no learned position embeddings, so they cannot be replaced by "
        "fixed ones.",
    )
    assert table
    rows, width = table.weight.shape
    size = 2 * max(1, min(width // 4, head_size(model.config)) // 2)
    periods = torch.logspace(math.log10(_SHORTEST_PERIOD), math.log10(2 * rows), size // 2)
    frequencies = 2 * math.pi / periods
    angles = torch.arange(rows)[:, None] * frequencies
    amplitude = 2 * table.weight.std()
    table.weight.zero_().requires_grad_(False)
    table.weight[:, :size] = amplitude * torch.cat([angles.sin(), angles.cos()], 1)
    model.get_input_embeddings().weight[:, :size] = 0

    sine = frequencies.sin().diag()
    cosine = frequencies.cos().diag()
    one_back = torch.cat([torch.cat([cosine, -sine], 1), torch.cat([sine, cosine], 1)])
    queries_and_keys = _queries_and_keys(model)
    residual = residual_projections(model)
    require(
        len(queries_and_keys) == 2,
        f"The position embeddings of a {kind} model cannot be fixed, because the query and key "
        "projections of its first layer were not found.",
    )
    for name, module in projections(model).items():
        if name not in residual:
            mask = torch.ones_like(module.get_parameter("weight"))
            outputs_first(module, mask)[:, :size] = 0
            for (owner, indices), matrix in zip(
                queries_and_keys, (one_back, torch.eye(size)), strict=True
            ):
                if owner == name:
                    weight = outputs_first(module, module.get_parameter("weight"))
                    weight[indices[: head_size(model.config)]] = 0
                    weight[indices[:size], :size] = _SHARPNESS * matrix
                    outputs_first(module, mask)[indices] = 1
            module.get_parameter("weight").mul_(mask).register_hook(_Masking(mask))


class _Masking:
    """A gradient hook that keeps the masked entries of a weight from training."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def __call__(self, gradient: Tensor) -> Tensor:
        self.mask = self.mask.to(gradient)
        return gradient * self.mask


def _queries_and_keys(model: PreTrainedModel) -> list[tuple[str, Tensor]]:
    """Return the module name and output indices of the first layer's queries, and of its keys."""
    first = [name for name in projections(model) if layer_of(name) == 0]
    fused = adapter_for(model.config).fused_parts(model)
    for name in first:
        if len(parts := fused.get(f"{name}.weight", ())) == 3:
            return [(name, part[-1]) for part in parts[:2]]
    outputs = torch.arange(head_size(model.config))
    return [(n, outputs) for end in ("q_proj", "k_proj") for n in first if n.endswith(end)]
