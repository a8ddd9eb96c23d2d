"""What a body is: its config, its shape, its cost and its digest."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from tilt_hf.errors import TiltError
from tilt_hf.models import TiltConfig, TiltModel
from tilt_hf.training.bodies import stock

_BODY = {
    "transformer": ("num_attention_heads", "intermediate_size"),
    "lstm": ("lstm_hidden_size",),
}


def build_config(**values: Any) -> TiltConfig:
    try:
        return TiltConfig(**values)
    except ValueError as error:
        raise TiltError(str(error)) from error


def body_of(config: Any) -> dict[str, Any]:
    """The part of a config that fixes what the body computes."""
    if isinstance(config, TiltConfig):
        names = (
            "encoder",
            "hidden_size",
            "num_hidden_layers",
            *_BODY[config.encoder],
            "bidirectional",
        )
        return {name: getattr(config, name) for name in names}
    sizes = (
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "intermediate_size",
        "vocab_size",
    )
    kind = {"encoder": config.model_type, "bidirectional": stock.objective_of(config) != "clm"}
    return kind | {name: getattr(config, name, None) for name in sizes}


def body_digest(model: Any) -> str:
    """Of our encoders' body, or of all that another model has under its head."""
    base = model.base_model
    return tensor_digest(
        dict((base.encoder if isinstance(base, TiltModel) else base).named_parameters())
    )


def tensor_digest(tensors: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def multiplied_parameters(model: Any) -> int:
    """Those that cost a token FLOP: all but the tables that are only looked up in."""
    tables = (module for module in model.modules() if isinstance(module, torch.nn.Embedding))
    output = getattr(model.get_output_embeddings(), "weight", None)
    return model.num_parameters() - sum(t.weight.numel() for t in tables if t.weight is not output)
