"""The loss at each label, from our models or from the logits of any other."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tilt_hf.data.batches import Batch
from tilt_hf.models.loss import per_item
from tilt_hf.models.saving import ModelWithCode
from tilt_hf.tokens import IGNORE


def label_losses(logits: Tensor, labels: Tensor, is_causal: bool) -> Tensor:
    """[batch, length], at the logits' positions, and zero where there is no target."""
    if is_causal:
        labels = functional.pad(labels[:, 1:], (0, 1), value=IGNORE)
    losses = functional.cross_entropy(
        logits.flatten(0, 1).float(), labels.flatten(), reduction="none"
    )
    return losses.view(labels.shape)


def causal_loss(output: Any, labels: Tensor, num_items_in_batch: Tensor) -> Tensor:
    """Not every stock head divides by the targets of the whole update."""
    return per_item(label_losses(output.logits, labels, True).sum(), 0, num_items_in_batch)


def score_tokens(model: Any, batch: Batch, is_causal: bool) -> tuple[Tensor, Tensor]:
    """Each label's loss and whether it was the likeliest word, both at the label's position."""
    if isinstance(model, ModelWithCode):
        return model.score_tokens(**batch)
    inputs, labels = (
        {name: batch[name] for name in ("input_ids", "attention_mask")},
        batch["labels"],
    )
    logits = type(model).forward(model, **inputs).logits  # past any mixed-precision wrapper
    losses, guesses = label_losses(logits, labels, is_causal), logits.argmax(-1)
    return torch.roll(losses, int(is_causal), 1), torch.roll(guesses, int(is_causal), 1) == labels
