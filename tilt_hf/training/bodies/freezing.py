"""Defines `FrozenEncoderCallback`, which freezes all but the embeddings and head in a `Trainer`."""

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
    """A callback that freezes a model's body, and checks after training that it has not changed.

    The body is the base model's `encoder`. In a model that has none, such as GPT-2, it is the base
    model without its embedding tables. Dropout in the body stays as the model's config sets it.

    Args:
        trainable: The parts of the body that should still train. `"norms"` means every
            normalisation layer, and `"final_norm"` the one after the last layer. `"readout"` means
            the final norm or, in a body without one, an LSTM's last linear map or BERT's last norm.
            Any other string selects the parameters whose dotted names contain it, such as
            `"layers.0"` or `"feed_forward"`. With a leading dot, it must match the start of the
            name.
        encoder: The dotted name of the module to treat as the body, if the default is wrong.

    Attributes:
        verified: The names of the frozen tensors that were found unchanged after the last training
            run.

    Raises:
        TiltError: If the body cannot be found, or `trainable` names a part that it does not have.
        RuntimeError: At the end of training, if any bit of a frozen tensor has changed.

    Examples:
        >>> from tilt_hf import FrozenEncoderCallback
        >>> from transformers import Trainer
        >>> callback = FrozenEncoderCallback(trainable=["final_norm"])
        >>> Trainer(model, train_dataset=dataset, callbacks=[callback]).train()
    """

    def __init__(self, trainable: str | Iterable[str] = (), *, encoder: str | None = None) -> None:
        self.trainable = (trainable,) if isinstance(trainable, str) else tuple(trainable)
        self.encoder = encoder
        self.verified: list[str] = []
        self._digests: dict[str, str] = {}

    def freeze(self, model: nn.Module) -> nn.Module:
        """Freeze the body of a model now, without waiting for `Trainer` to call the callback.

        In distributed training, a `model_init` function must call this on the model that it builds.

        Args:
            model: The model, which is changed in place.

        Returns:
            The same model.
        """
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
        # The body may not be frozen yet: `model_init` builds a new model, and a callback added with
        # `add_callback` misses `on_init_end`.
        if any(parameter.requires_grad for parameter in frozen.values()):
            require(
                args.world_size == 1,
                "The model is already wrapped for distributed training, so it is too late to "
                "freeze it. Call FrozenEncoderCallback.freeze(model) where you build the model.",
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
        """List the parameters that this callback would freeze.

        Args:
            model: The model, which is not changed.

        Returns:
            The parameters, by their names within the body.
        """
        body = self._body(model)
        tables = {id(m.weight) for m in model.modules() if isinstance(m, nn.Embedding)}
        if (output_layer := getattr(model, "get_output_embeddings", lambda: None)()) is not None:
            # A model that has no separate base model contains its output layer too.
            tables |= set(map(id, output_layer.parameters()))
        whole_base = self.encoder is None and body is getattr(model, "base_model", None)
        frozen = {
            name: parameter
            for name, parameter in body.named_parameters()
            if not (whole_base and id(parameter) in tables)
        }
        norm = final_norm(model) if self.encoder is None else None
        named = {FINAL_NORM: norm, READOUT: norm or _fallback_readout(body)}
        require(
            named[READOUT] or READOUT not in self.trainable,
            "This model has no readout to train, since its body has neither a normalisation "
            "layer nor a final linear map. Leave out the control random_norm, and in a study set "
            "`readout: false`.",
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
            raise TiltError(
                f"Cannot find the body of {type(model).__name__}. Give the name of that module, "
                "as in FrozenEncoderCallback(encoder='name')."
            )
        return body


def is_norm(module: nn.Module) -> bool:
    return "Norm" in type(module).__name__


def encoder_module(model: PreTrainedModel) -> PreTrainedModel:
    """Return the base model's `encoder`, or else the base model, or None if there is neither."""
    base = getattr(model, "base_model", None)
    return getattr(model if base is None else base, "encoder", base)


def final_norm(model: PreTrainedModel) -> str | None:
    """Return the name of the norm after the last layer, relative to the encoder, or None."""
    body = encoder_module(model)
    start = "decoder." if hasattr(body, "decoder") else ""  # as in OPT
    trunk = body.decoder if start else body
    if hasattr(trunk, "rel_embeddings"):  # DeBERTa's norm here is for its table of positions
        return None
    norms = [name for name, child in trunk.named_children() if is_norm(child) and "emb" not in name]
    return start + norms[-1] if norms else None


def _fallback_readout(body: nn.Module) -> str | None:
    """Return the name of the module that `trainable=["readout"]` unfreezes if no final norm exists.

    That is an LSTM's output projection, or the norm at the end of the last layer, as in BERT.
    """
    if hasattr(body, "projection"):
        return "projection"
    in_layers = (n for n, module in body.named_modules() if is_norm(module) and re.search(r"\d", n))
    return [None, *in_layers][-1]


def _names_in(body: nn.Module, part: str) -> list[str]:
    """Return the names of the parameters in `body` that match `part`, such as "layers.0".

    Raise an error if there are none.
    """
    names = [name for name, _ in body.named_parameters()]
    parts = [name for name, _ in body.named_modules() if name]
    if part == NORMS:
        norms = {name for name, module in body.named_modules() if is_norm(module)}
        selected = [name for name in names if name.rpartition(".")[0] in norms]
    elif part.startswith("."):
        selected = [name for name in names if f".{name}.".startswith(f"{part}.")]
    else:
        selected = [name for name in names if f".{part}." in f".{name}."]
    if not selected:
        has_norms = any(map(is_norm, body.modules()))
        known = ([NORMS] if has_norms else []) + [name for name in parts if name.count(".") < 2]
        raise unknown_name("part of this encoder", part, known)
    return selected


def _digests(parameters: dict[str, nn.Parameter]) -> dict[str, str]:
    """Return a digest of each parameter.

    Under DeepSpeed ZeRO-3 the parameter itself is empty, so each process digests its own shard.
    """
    return {n: tensor_digest({n: getattr(p, "ds_tensor", p)}) for n, p in parameters.items()}
