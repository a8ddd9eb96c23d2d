"""Seeding, digesting and counting a model's weights."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel

from tilt_hf.families import family_of
from tilt_hf.seeding import derive_seed


@contextmanager
def seeded(seed: int, purpose: str) -> Iterator[None]:
    """torch's CPU generator on a stream of its own. The caller's stream is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, purpose))
        yield


def body_digest(model: PreTrainedModel) -> str:
    return tensor_digest(dict(family_of(model.config).body(model).named_parameters()))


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
    body = family_of(model.config).body(model)
    tables = {module.weight for module in body.modules() if isinstance(module, torch.nn.Embedding)}
    if (output_layer := model.get_output_embeddings()) is not None:
        tables |= set(output_layer.parameters())
    return sum(parameter.numel() for parameter in body.parameters() if parameter not in tables)
