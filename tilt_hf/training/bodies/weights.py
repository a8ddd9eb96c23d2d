"""Seeding, copying, digesting and counting a model's weights."""

import copy
import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch
from transformers import PreTrainedModel

from tilt_hf.adapters import adapter_for
from tilt_hf.seeding import derive_seed

Module = TypeVar("Module", bound=torch.nn.Module)


@contextmanager
def keeping_random_state() -> Iterator[None]:
    """Leave the global generators of torch, NumPy and Python as they were."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    of_python, of_numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)  # noqa: NPY002


@contextmanager
def seeded_rng(seed: int, purpose: str) -> Iterator[None]:
    """Put the CPU's global generators on a stream of their own, and restore them afterwards.

    A user's layer may draw its first weights from NumPy or from Python, so those are seeded too.
    """
    stream = derive_seed(seed, purpose)
    with keeping_random_state():
        torch.default_generator.manual_seed(stream)
        random.seed(stream)
        np.random.seed(stream % 2**32)  # noqa: NPY002
        yield


def copy_of(module: Module) -> Module:
    """Return a deep copy, even of a module that keeps results such as a router's last loss."""
    results = {
        id(value): value.detach().clone()
        for part in module.modules()
        for value in (*vars(part).values(), *part.buffers(recurse=False))
        if isinstance(value, torch.Tensor) and not value.is_leaf
    }
    return copy.deepcopy(module, results)


def body_digest(model: PreTrainedModel) -> str:
    return tensor_digest(dict(adapter_for(model.config).body(model).named_parameters()))


def saved_buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return what a checkpoint keeps beside the parameters, such as the balance of a router."""
    saved = module.state_dict()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved}


def tensor_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def parameter_counts(model: PreTrainedModel) -> dict[str, int]:
    """Multiplied parameters cost each token FLOP: all but the tables that are only looked up in."""
    tables = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    output, total = getattr(model.get_output_embeddings(), "weight", None), model.num_parameters()
    looked_up = sum(table.weight.numel() for table in tables if table.weight is not output)
    counts = {"parameters": total, "multiplied_parameters": total - looked_up}
    return counts | {"body_parameters": _body_parameters(model)}


def _body_parameters(model: PreTrainedModel) -> int:
    """Count the body's parameters without embedding tables, which no vocabulary changes."""
    body = adapter_for(model.config).body(model)
    tables = {module.weight for module in body.modules() if isinstance(module, torch.nn.Embedding)}
    if (output_layer := model.get_output_embeddings()) is not None:
        tables |= set(output_layer.parameters())
    return sum(parameter.numel() for parameter in body.parameters() if parameter not in tables)
