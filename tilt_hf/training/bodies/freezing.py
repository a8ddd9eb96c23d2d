"""`FrozenEncoderCallback`: freeze a model's body in any `Trainer`, and prove that it stayed so."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn
from transformers import (
    PreTrainedModel,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from tilt_hf.config.controls import FINAL_NORM, READOUT
from tilt_hf.errors import TiltError, require, unknown_name
from tilt_hf.training.bodies.weights import tensor_digest

NORMS = "norms"


class FrozenEncoderCallback(TrainerCallback):
    """Freezes the body, and raises at the end of training unless it is bit-equal to its start.

    The body is the base model's `encoder`. In a model that has none, such as GPT-2, it is the base
    model without its embedding tables. Dropout in the body stays as the model's config sets it.

    Args:
        trainable: Parts of the body that still train: `"norms"` for every normalisation layer,
            `"final_norm"` for the one after the last layer, `"readout"` for that, or else an
            LSTM's last linear map or BERT's last norm, or any part of a dotted name, such as
            `"layers.0"` or `"feed_forward"`. With a dot before it, the part must start the name.
        encoder: The dotted name of the body, where it is neither of the above.

    Attributes:
        verified: The names of the tensors that the last training run was shown to leave unchanged.
    """

    def __init__(self, trainable: str | Iterable[str] = (), *, encoder: str | None = None) -> None:
        self.trainable = (trainable,) if isinstance(trainable, str) else tuple(trainable)
        self.encoder = encoder
        self.verified: list[str] = []
        self._digests: dict[str, str] = {}

    def freeze(self, model: nn.Module) -> nn.Module:
        """Freeze `model` now and return it, as a `model_init` must under several processes."""
        for parameter in self.frozen_parameters(model).values():
            parameter.requires_grad_(False)
        return model

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.freeze(kwargs["model"])

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        frozen = self.frozen_parameters(kwargs["model"])
        # `model_init` rebuilds the model, and `add_callback` comes after `on_init_end`.
        if any(parameter.requires_grad for parameter in frozen.values()):
            require(
                args.world_size == 1,
                "The model is already spread over several processes, so it is too late to freeze "
                "it. Call the callback's freeze(model) where you build the model.",
            )
            self.freeze(kwargs["model"])
        self.verified = []
        self._digests = _digests(frozen)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        now = _digests(self.frozen_parameters(kwargs["model"]))
        changed = [name for name, digest in self._digests.items() if now[name] != digest]
        if changed:
            raise RuntimeError(f"Frozen tensors changed during training: {', '.join(changed)}.")
        self.verified = list(now)

    def frozen_parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Return the parameters that this callback would freeze, by their names in the body."""
        body = self._body(model)
        tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
        if (output_layer := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
            tables |= set(map(id, output_layer.parameters()))  # of a model that is its own body
        whole_base = self.encoder is None and body is getattr(model, "base_model", None)
        frozen = {
            name: parameter
            for name, parameter in body.named_parameters()
            if not (whole_base and id(parameter) in tables)
        }
        norm = final_norm(model) if self.encoder is None else None
        named = {FINAL_NORM: norm, READOUT: norm or _last_map(body)}
        require(
            named[READOUT] or READOUT not in self.trainable,
            "This body has no norm and no last linear map, so it has no readout to train. Leave "
            "out the control random_norm, and in a study set `readout: false`.",
        )
        parts = (f".{named[part]}" if named.get(part) else part for part in self.trainable)
        for name in [name for part in parts for name in _names_in(body, part)]:
            frozen.pop(name, None)
        return frozen

    def _body(self, model: nn.Module) -> nn.Module:
        if self.encoder is not None:
            modules = dict(model.named_modules())
            if self.encoder not in modules:
                raise unknown_name("module", self.encoder, filter(None, modules))
            return modules[self.encoder]
        body = encoder_module(model)
        if not isinstance(body, nn.Module):
            raise TiltError(f"Cannot find the body of {type(model).__name__}: pass encoder='name'.")
        return body


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def encoder_module(model: PreTrainedModel) -> PreTrainedModel:
    """The base model's `encoder`, or the base model itself where it has none. None if neither."""
    base = getattr(model, "base_model", None)
    return getattr(model if base is None else base, "encoder", base)


def final_norm(model: PreTrainedModel) -> str | None:
    """The dotted name, within the body, of the norm that follows its last layer."""
    body = encoder_module(model)
    start = "decoder." if hasattr(body, "decoder") else ""  # as in OPT
    trunk = body.decoder if start else body
    if hasattr(trunk, "rel_embeddings"):  # DeBERTa's norm here is for its table of positions
        return None
    norms = [name for name, child in trunk.named_children() if is_norm(child) and "emb" not in name]
    return start + norms[-1] if norms else None


def _last_map(body: nn.Module) -> str | None:
    """Of a body with no final norm: an LSTM's projection, or the norm that ends its last layer."""
    if hasattr(body, "projection"):
        return "projection"
    in_layers = (n for n, module in body.named_modules() if is_norm(module) and re.search(r"\d", n))
    return [None, *in_layers][-1]


def _names_in(body: nn.Module, part: str) -> list[str]:
    """The parameters of `body` that `part` stands for. It is an error to stand for none."""
    names = [name for name, _ in body.named_parameters()]
    parts = [name for name, _ in body.named_modules() if name]
    if part == NORMS:
        norms = {name for name, module in body.named_modules() if is_norm(module)}
        found = [name for name in names if name.rpartition(".")[0] in norms]
    elif part.startswith("."):
        found = [name for name in names if f".{name}.".startswith(f"{part}.")]
    else:
        found = [name for name in names if f".{part}." in f".{name}."]
    if not found:
        has_norms = any(map(is_norm, body.modules()))
        known = ([NORMS] if has_norms else []) + [name for name in parts if name.count(".") < 2]
        raise unknown_name("part of this encoder", part, known)
    return found


def _digests(parameters: dict[str, nn.Parameter]) -> dict[str, str]:
    """Under ZeRO-3 a parameter itself is empty, and each process checks its own share."""
    return {n: tensor_digest({n: getattr(p, "ds_tensor", p)}) for n, p in parameters.items()}
