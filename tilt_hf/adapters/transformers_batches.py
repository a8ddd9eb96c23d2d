"""These functions pad, pack or split a batch for a `transformers` model.

Such a model spends as much arithmetic on a padding token as on a real one.
"""

import torch
from torch.nn.functional import pad

from tilt_hf.data.batches import Batch
from tilt_hf.models.packing import IGNORE, Packing, PaddedShape, length_groups


def pad_to_shape(batch: Batch, shape: PaddedShape, pad_id: int) -> Batch:
    """Pad a batch to a fixed number of rows and length, with one example in each row.

    Each extra row is a copy of the first row, with labels that the loss ignores.
    """
    rows, length = batch["input_ids"].shape
    tables = {}
    for name, value in {"input_ids": pad_id, "attention_mask": 0}.items():
        table = pad(batch[name], (0, shape.length - length), value=value)
        tables[name] = torch.cat([table, table[:1].expand(shape.rows - rows, -1)])
    if batch["labels"].ndim == 2:
        padding = 0, shape.length - length, 0, shape.rows - rows
        tables["labels"] = pad(batch["labels"], padding, value=IGNORE)
    return batch | tables


def pack_into_rows(batch: Batch, shape: PaddedShape) -> Batch:
    """Pack several sentences into each row, with `position_ids` instead of an attention mask.

    `transformers` starts a new sequence wherever the position does not go up by one.
    """
    mask = batch["attention_mask"]
    packing = Packing(mask, mask.device, shape._replace(tokens=int(mask.sum())))
    [group] = packing.groups
    labels = packing.pack(batch["labels"]).masked_fill(packing.positions == 0, IGNORE)
    tokens = torch.stack([packing.pack(batch["input_ids"]), packing.positions, labels], 1)
    ids, positions, labels = group.pad(tokens).permute(2, 0, 1).contiguous()
    return {"input_ids": ids, "position_ids": positions, "labels": labels.where(group.real, IGNORE)}


def split_by_length(batch: Batch) -> list[Batch]:
    """Split a batch into a few smaller ones, each with rows of similar length and less padding."""
    mask = batch["attention_mask"]
    ends = (mask * torch.arange(1, mask.shape[1] + 1)).amax(1).clamp(min=1)
    lengths, rows = ends.sort(descending=True, stable=True)
    names = ("input_ids", "attention_mask", "labels")
    return [
        {name: batch[name][rows[first:last], : lengths[first]] for name in names}
        for first, last in length_groups(lengths.tolist(), is_cpu=True)
    ]
