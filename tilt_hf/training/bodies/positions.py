"""A start from which a model with learned positions, such as GPT-2, learns to copy.

Left alone, its heads attend at fixed distances, which is good enough on repeats to stall there. So
the positions are fixed sinusoids in a part of the width, one head starts out looking one word back,
and only the first layer's queries and keys may read that part.
"""

import math

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tilt_hf.adapters import adapter_for
from tilt_hf.adapters.scaling import head_size
from tilt_hf.errors import require
from tilt_hf.training.bodies.parts import layer_of, outputs_first, projections, residual_projections

_SHORTEST_PERIOD, _SHARPNESS = 3, 3.0


def position_table(model: PreTrainedModel) -> nn.Embedding | None:
    words = model.get_input_embeddings()
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding) and m is not words)
    return next((t for t in tables if t.embedding_dim == model.config.hidden_size), None)


@torch.no_grad()
def fix_positions(model: PreTrainedModel) -> None:
    table, kind = position_table(model), model.config.model_type
    require(table, f"This {kind} model has no table of positions to fix.")
    assert table
    rows, width = table.weight.shape
    size = 2 * max(1, min(width // 4, head_size(model.config)) // 2)
    periods = torch.logspace(math.log10(_SHORTEST_PERIOD), math.log10(2 * rows), size // 2)
    turn = 2 * math.pi / periods
    angles, amplitude = torch.arange(rows)[:, None] * turn, 2 * table.weight.std()
    table.weight.zero_().requires_grad_(False)
    table.weight[:, :size] = amplitude * torch.cat([angles.sin(), angles.cos()], 1)
    model.get_input_embeddings().weight[:, :size] = 0

    sine, cosine = turn.sin().diag(), turn.cos().diag()
    one_back = torch.cat([torch.cat([cosine, -sine], 1), torch.cat([sine, cosine], 1)])
    found, written = _queries_and_keys(model), residual_projections(model)
    require(len(found) == 2, f"The queries and keys of a {kind} model cannot be found.")
    for name, module in projections(model).items():
        if name not in written:
            mask = torch.ones_like(module.get_parameter("weight"))
            outputs_first(module, mask)[:, :size] = 0
            for (owner, places), matrix in zip(found, (one_back, torch.eye(size)), strict=True):
                if owner == name:
                    weight = outputs_first(module, module.get_parameter("weight"))
                    weight[places[: head_size(model.config)]] = 0
                    weight[places[:size], :size] = _SHARPNESS * matrix
                    outputs_first(module, mask)[places] = 1
            module.get_parameter("weight").mul_(mask).register_hook(_Masking(mask))


class _Masking:
    def __init__(self, mask: Tensor) -> None:
        self.mask = mask

    def __call__(self, gradient: Tensor) -> Tensor:
        self.mask = self.mask.to(gradient)
        return gradient * self.mask


def _queries_and_keys(model: PreTrainedModel) -> list[tuple[str, Tensor]]:
    """In the first layer: the name of each one's projection, and its outputs there."""
    first = [name for name in projections(model) if layer_of(name) == 0]
    fused = adapter_for(model.config).fused_parts(model)
    for name in first:
        if len(parts := fused.get(f"{name}.weight", ())) == 3:
            return [(name, part[-1]) for part in parts[:2]]
    outputs = torch.arange(head_size(model.config))
    return [(n, outputs) for end in ("q_proj", "k_proj") for n in first if n.endswith(end)]
