"""Trains a language model's embeddings and its output layer as one matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tilt_hf.errors import require
from tilt_hf.storage import Json

_SMALLEST_EPSILON = 1e-12  # An epsilon of zero would divide a gradient of zero by zero.


@dataclass(frozen=True)
class TiedTables:
    """A model's embeddings and its output layer's weight, which an optimizer keeps equal.

    If the model's config already ties them, the two are the same tensor.

    Attributes:
        embeddings: The word embeddings.
        output: The output layer's weight.
        relative_epsilon: Adam's epsilon as a fraction of the root mean square of the embeddings'
            gradient, or 0 to leave the epsilon as it is. The softmax gives a tiny gradient to every
            token that is not in the batch. With a tiny epsilon, Adam turns that into a full step,
            which soon makes all the rare tokens alike. It is a fraction because the gradient's size
            depends on the batch size.
    """

    embeddings: Tensor
    output: Tensor
    relative_epsilon: float

    def are_equal(self) -> bool:
        return torch.equal(self.embeddings, self.output)

    def before_step(self, groups: list[Json]) -> None:
        """Move the output layer's gradient to the embeddings, and set their group's epsilon."""
        if self.output is not self.embeddings and self.output.grad is not None:
            if self.embeddings.grad is None:
                self.embeddings.grad = torch.zeros_like(self.embeddings)
            self.embeddings.grad += self.output.grad
            self.output.grad = None
        if self.relative_epsilon and (gradient := self.embeddings.grad) is not None:
            size = float(gradient.norm()) / gradient.numel() ** 0.5
            for group in groups:
                if any(parameter is self.embeddings for parameter in group["params"]):
                    group["eps"] = max(self.relative_epsilon * size, _SMALLEST_EPSILON)

    def copy_to_output(self) -> None:
        if self.output is not self.embeddings:
            self.output.detach().copy_(self.embeddings.detach())


def tied_tables(
    model: PreTrainedModel, tie: bool | None, relative_epsilon: float
) -> TiedTables | None:
    """Return the model's two tables, or None if an optimizer has nothing special to do for them.

    `tie` is `muon_optimizer`'s argument `tie_embeddings`.
    """
    layer = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    output = getattr(layer, "weight", None)
    embeddings = None if output is None else getattr(model.get_input_embeddings(), "weight", None)
    if output is embeddings and embeddings is not None:
        return TiedTables(embeddings, embeddings, relative_epsilon) if relative_epsilon else None
    if (
        tie is False
        or embeddings is None
        or output is None
        or embeddings.shape != output.shape
        or embeddings.device != output.device
        or not (embeddings.requires_grad and output.requires_grad)
    ):
        require(
            not tie,
            "tie_embeddings needs a language model whose embeddings and output layer both train, "
            "and have the same shape and device. Leave it out for this model.",
        )
        return None
    tables = TiedTables(embeddings, output, relative_epsilon)
    if tie:
        tables.copy_to_output()
    return tables if tables.are_equal() else None
