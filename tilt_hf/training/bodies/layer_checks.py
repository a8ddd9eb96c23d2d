"""Checks a user's own layer before training, and refuses one that would give invalid scores."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tilt_hf.errors import TiltError, is_out_of_memory, one_line_message, require
from tilt_hf.models.plain_layers import PlainLayer
from tilt_hf.training.bodies.leaks import (
    LONGEST,
    ROWS,
    SHORT,
    LeakSearch,
    cut_positions,
    differ,
    perturb_weights,
)
from tilt_hf.training.bodies.loading import save_and_reload
from tilt_hf.training.bodies.weights import copy_of, seeded_rng
from tilt_hf.user_code.failures import running_user_code

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def check_layers(model: PreTrainedModel, longest: int, precision: str = "no") -> bool:
    """Refuse a model whose user-defined layer leaks information, fails or cannot be saved.

    The checks run on copies, so the model is not changed.

    Args:
        model: One of tilt_hf's own models, built around a user's layer.
        longest: The number of tokens in the longest input that the model will receive.
        precision: The mixed precision that the model will train in.

    Returns:
        Whether a training step of the layer in `precision` gives finite values.
    """
    name = model.config.encoder.partition("@")[0]
    width = model.config.hidden_size
    longest = max(longest, 1)
    is_finite = True
    with seeded_rng(0, "layer checks"), torch.enable_grad():
        for original in (module for module in model.modules() if isinstance(module, PlainLayer)):
            check = _LayerCheck(name, copy_of(original), width, model.device)
            check.run_all(longest)
            is_finite = is_finite and (
                precision == "no" or check.has_finite_step(precision, longest)
            )
        _require_reloading(name, model.base_model, min(longest, LONGEST))
    return is_finite


class _LayerCheck:
    """Runs a copy of one layer on random vectors, and compares outputs that should be equal."""

    def __init__(self, name: str, layer: PlainLayer, width: int, device: torch.device) -> None:
        self.name = name
        self.layer = layer
        self.width = width
        self.device = device

    def run_all(self, longest: int) -> None:
        shapes = self.saved_shapes()
        require(
            self.has_finite_step("no", longest),
            f"The layer {self.name} gives outputs or gradients that are not finite.",
        )
        with torch.no_grad():
            for length in (1, longest):
                require(
                    self.output(self.vectors(1, length)).isfinite().all(),
                    f"The layer {self.name} gives values that are not finite on a row of "
                    f"{length:,} tokens.",
                )
            changed = sorted(name for name, _ in self.saved_shapes() ^ shapes)
            require(
                not changed,
                f"The layer {self.name} could not be saved and loaded, because it creates or "
                f"resizes the tensor {changed and changed[0]} as it runs. If that tensor is a "
                "cache, register it as a buffer with persistent=False.",
            )
            perturb_weights(self.layer)
            search = LeakSearch(
                f"The layer {self.name}",
                self.layer,
                self.vectors,
                self.other_vectors,
                self.output,
                self.layer.is_causal,
            )
            for in_training in (True, False):  # batch statistics mix rows only in training
                search.run(longest, in_training=in_training)
            for length in {min(longest, SHORT), min(longest, LONGEST)}:
                self.require_padding_ignored(length)

    def saved_shapes(self) -> set[tuple[str, torch.Size]]:
        return {(name, value.shape) for name, value in self.layer.layer.state_dict().items()}

    def vectors(self, rows: int, length: int) -> Tensor:
        return torch.randn(rows, length, self.width).to(self.device)

    def other_vectors(self, inputs: Tensor) -> Tensor:
        """Return random vectors of the same shape as `inputs`, but another mean and variance.

        The difference exposes a layer that takes statistics over positions that it should not see.
        """
        return 2 * self.vectors(*inputs.shape[:2]) + 1

    def output(self, inputs: Tensor, lengths: list[int] | None = None) -> Tensor:
        """Return the layer's output. `lengths` gives each row's length without its padding."""
        rows, length = inputs.shape[:2]
        is_real = torch.arange(length) < torch.tensor(lengths or [length] * rows)[:, None]
        failure = (
            f"The layer {self.name} fails on an input whose shape [batch, length, width] is "
            f"{list(inputs.shape)}"
        )
        with running_user_code(failure):
            output = self.layer.run(inputs.clone(), is_real.to(self.device))
        returned = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        require(
            returned == list(inputs.shape),
            f"The layer {self.name} must return one tensor of its input's shape, "
            f"{list(inputs.shape)}, but it returned {returned}.",
        )
        return output

    def has_finite_step(self, precision: str, longest: int) -> bool:
        dtype = HALF_DTYPES.get(precision)
        inputs = self.vectors(ROWS, min(longest, SHORT)).requires_grad_()
        self.layer.train().zero_grad()
        try:
            with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                output = self.output(inputs)
            output.float().square().mean().backward()
        except (RuntimeError, TiltError) as error:
            if is_out_of_memory(error) or (dtype is None and isinstance(error, TiltError)):
                raise
            require(
                dtype,
                f"The layer {self.name} fails in the backward pass: {one_line_message(error)}",
            )
            return False
        gradients = [p.grad for p in (inputs, *self.layer.parameters()) if p.grad is not None]
        return all(bool(values.isfinite().all()) for values in (output, *gradients))

    def require_padding_ignored(self, length: int) -> None:
        inputs = self.vectors(ROWS, length)
        for cut in cut_positions(length):
            changed = torch.cat([inputs[:, :cut], self.other_vectors(inputs[:, cut:])], dim=1)
            padded = self.output(changed, [cut, *[length] * (ROWS - 1)])
            require(
                not differ(self.output(inputs[:1, :cut]), padded[:1, :cut], padded[1:]),
                f"The layer {self.name} depends on padding: a row of length {cut} gives different "
                f"outputs alone than when it is padded to length {length} in a batch. Make the "
                "layer independent of the batch's length and size.",
            )


@torch.no_grad()
def _require_reloading(name: str, original: PreTrainedModel, length: int) -> None:
    model = copy_of(original).cpu().eval()
    perturb_weights(model)
    with running_user_code(f"The layer {name} cannot be saved and loaded"):
        reloaded = save_and_reload(model)
    inputs = torch.randn(1, length, model.config.hidden_size).to(original.device)
    is_real = torch.ones(1, length, dtype=torch.bool, device=original.device)
    for saved, loaded in zip(model.modules(), reloaded.modules(), strict=True):
        if isinstance(saved, PlainLayer):
            with running_user_code(f"The layer {name} fails once it is saved and loaded"):
                outputs = [
                    layer.to(inputs.device).run(inputs, is_real) for layer in (saved, loaded)
                ]
            require(
                not differ(*outputs),
                f"The layer {name} gives different outputs after it is saved and loaded. Keep "
                "each of its random tensors in a parameter or a persistent buffer, and keep "
                "lists of modules in an nn.ModuleList.",
            )
