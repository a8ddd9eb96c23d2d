"""Seeds, copies, hashes and counts a model's weights."""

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
    """Restore the global random states of torch, NumPy and Python when the block ends."""
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def seeded_rng(seed: int, purpose: str) -> Iterator[None]:
    """Seed the global CPU generators from `seed` and `purpose`, and restore them afterwards.

    A user's layer may draw its first weights from NumPy or from Python, so those are seeded too.
    """
    stream = derive_seed(seed, purpose)
    with keeping_random_state():
        torch.default_generator.manual_seed(stream)
        random.seed(stream)
        np.random.seed(stream % 2**32)  # noqa: NPY002
        yield


def copy_of(module: Module) -> Module:
    """Return a deep copy of a module, even if it holds tensors that belong to an autograd graph.

    `copy.deepcopy` alone fails on those. An example is the last loss that a router has stored.
    """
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
    """Return the module's persistent buffers, which a checkpoint saves beside the parameters."""
    saved = module.state_dict()
    return {name: buffer for name, buffer in module.named_buffers() if name in saved}


def tensor_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def parameter_counts(model: PreTrainedModel) -> dict[str, int]:
    """Count a model's parameters: in total, in matrix products, and outside embeddings and head.

    The second count, `multiplied_parameters`, is for estimating FLOPs. It leaves out embedding
    tables that are only used for lookups.
    """
    tables = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    output = getattr(model.get_output_embeddings(), "weight", None)
    total = model.num_parameters()
    looked_up = sum(table.weight.numel() for table in tables if table.weight is not output)
    counts = {"parameters": total, "multiplied_parameters": total - looked_up}
    return counts | {"body_parameters": _body_parameters(model)}


def _body_parameters(model: PreTrainedModel) -> int:
    """Count the body's parameters, leaving out embedding tables and the output layer."""
    body = adapter_for(model.config).body(model)
    tables = {module.weight for module in body.modules() if isinstance(module, torch.nn.Embedding)}
    if (output_layer := model.get_output_embeddings()) is not None:
        tables |= set(output_layer.parameters())
    return sum(parameter.numel() for parameter in body.parameters() if parameter not in tables)
