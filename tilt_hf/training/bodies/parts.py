"""Finds a model's attention, feed-forward, norm and position weights in any architecture."""

import re
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tilt_hf.errors import require, unknown_name
from tilt_hf.tasks.task import evaluation_mode
from tilt_hf.training.bodies.freezing import is_norm
from tilt_hf.training.bodies.weights import saved_buffers

PARTS = ("attention", "feed_forward", "norms", "positions")


def select_tensors(
    base: nn.Module, parts: Collection[str] | None, layers: Collection[int] | None
) -> set[str]:
    """Return the names of the weights and persistent buffers in the given parts and layers.

    A part is a kind of module, such as "attention" or "norms". A tensor must match both `parts` and
    `layers`. None matches everything.
    """
    names = [*dict(base.named_parameters()), *saved_buffers(base)]
    kinds = {name: {_part_of(base, name), *name.split(".")} for name in names}
    numbers = {name: layer_of(name) for name in names}
    for part in parts or ():
        if not any(part in tensor_kinds for tensor_kinds in kinds.values()):
            known = [
                kind
                for kind in PARTS
                if any(kind in tensor_kinds for tensor_kinds in kinds.values())
            ]
            raise unknown_name("part of this model", part, known)
    count = max((number + 1 for number in numbers.values() if number is not None), default=0)
    for layer in layers or ():
        require(
            layer in range(count),
            f"This model has no layer {layer}. Its layers are numbered from 0 to {count - 1}.",
        )
    return {
        name
        for name in names
        if (parts is None or kinds[name] & set(parts))
        and (layers is None or numbers[name] in layers)
    }


def layer_of(name: str) -> int | None:
    """Return the layer number in a parameter's dotted name, or None if it has none."""
    return next((int(piece) for piece in name.split(".") if piece.isdigit()), None)


def _part_of(base: PreTrainedModel, name: str) -> str | None:
    """Return a tensor's kind: "attention", "feed_forward", "norms", "positions" or None.

    This goes by the classes of the modules that contain the tensor, since each architecture names
    its modules differently.
    """
    path = name.split(".")[:-1]
    ancestors = [base.get_submodule(".".join(path[:end])) for end in range(len(path) + 1)]
    if is_norm(ancestors[-1]):
        return "norms"
    if any(re.search("Attention|^PlainLayer$", type(module).__name__) for module in ancestors):
        return "attention"
    if isinstance(ancestors[-1], nn.Embedding):
        return None if ancestors[-1] is base.get_input_embeddings() else "positions"
    kinds = " ".join(type(module).__name__ for module in ancestors[1:])
    is_dense = re.search(r"(Linear|Conv1D)$|MLP|Experts|Router|MoeBlock", kinds)
    return "feed_forward" if is_dense and layer_of(name) is not None else None


def projections(model: PreTrainedModel) -> dict[str, nn.Module]:
    modules = model.base_model.named_modules()
    return {name: module for name, module in modules if isinstance(module, nn.Linear | Conv1D)}


def residual_projections(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the linear layers whose outputs are added to the residual stream.

    Each is the last linear layer that an attention or feed-forward block calls.
    """
    linear = projections(model)
    last = dict[str, str]()

    def record_call(name: str, *_: object) -> None:
        last[name.rpartition(".")[0]] = name

    with ExitStack() as hooks, evaluation_mode(model):
        for name, module in linear.items():
            hooks.enter_context(module.register_forward_hook(partial(record_call, name)))
        model.base_model(input_ids=torch.zeros(1, 2, dtype=torch.long))
    return {name: linear[name] for name in last.values()}


def outputs_first(module: nn.Module, tensor: Tensor) -> Tensor:
    """Return a view of a module's parameter that has the output dimension first.

    `Conv1D` and embedding tables store their outputs in columns, so they are transposed.
    """
    return tensor.T if isinstance(module, Conv1D | nn.Embedding) and tensor.ndim == 2 else tensor
