"""Sinusoids in a table of learned positions, such as GPT-2's.

From random positions, a model must learn to look one word back at each position anew. With
sinusoids, one rotation does it for all.
"""

import math

import torch
from torch import nn
from transformers import PreTrainedModel

from tilt_hf.errors import require

_SHORTEST_PERIOD = 3


def position_table(model: PreTrainedModel) -> nn.Embedding | None:
    words = model.get_input_embeddings()
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding) and m is not words)
    return next((t for t in tables if t.embedding_dim == model.config.hidden_size), None)


@torch.no_grad()
def fix_positions(model: PreTrainedModel) -> None:
    """They keep the size of the random ones, and do not train."""
    table = position_table(model)
    require(table, f"This {model.config.model_type} model has no table of positions to fix.")
    assert table
    rows, width = table.weight.shape
    ends = math.log10(_SHORTEST_PERIOD), math.log10(2 * rows)
    angles = 2 * math.pi * torch.arange(rows)[:, None] / torch.logspace(*ends, -(-width // 2))
    waves = torch.cat([angles.sin(), angles.cos()], 1)[:, :width]
    table.weight.copy_(waves * math.sqrt(2) * table.weight.std()).requires_grad_(False)
