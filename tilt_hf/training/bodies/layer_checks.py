"""Checks of a user's layer, which refuse one that would give scores that mean nothing."""

import copy
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tilt_hf.errors import TiltError, brief, is_out_of_memory, require
from tilt_hf.families.base import is_connected
from tilt_hf.models.plain_layers import PlainLayer
from tilt_hf.own_code.failures import running_user_code
from tilt_hf.training.bodies.loading import quiet_transformers
from tilt_hf.training.bodies.weights import seeded

_ROWS = 3
_SHORT = 12  # tokens of a row that is cut at every position
_LONGEST = 512  # tokens of a row that is cut at a few
_CUTS = (0.07, 0.3, 0.5, 0.77, 0.99)  # as shares of its length
_ROUNDING = 1e-4  # of the largest output
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
MOST_RELOADED = 20_000_000  # parameters, above which saving a copy takes too long


def check_layers(model: PreTrainedModel, longest: int, precision: str = "no") -> bool:
    """Refuse a model whose user's layer leaks, fails or cannot be saved. It is left unchanged.

    Args:
        model: One of our models around a user's layer.
        longest: The tokens of the longest input that it will get.
        precision: The mixed precision that it is to train in.

    Returns:
        Whether a step of the layer in `precision` is finite.
    """
    name, width = model.config.encoder.partition("@")[0], model.config.hidden_size
    works = True
    with seeded(0, "layer checks"):
        for original in (module for module in model.modules() if isinstance(module, PlainLayer)):
            check = _LayerCheck(name, copy.deepcopy(original).requires_grad_(), width, model.device)
            check.run_all(max(longest, 1))
            works = works and (precision == "no" or check.has_finite_step(precision))
        # Among connected processes, only the first would write the copy.
        if model.num_parameters() < MOST_RELOADED and not is_connected():
            _require_reloading(name, model.base_model)
    return works


class _LayerCheck:
    """Runs one copy of a layer on random vectors, and compares what must be equal."""

    def __init__(self, name: str, layer: PlainLayer, width: int, device: torch.device) -> None:
        self.name, self.layer, self.width, self.device = name, layer, width, device

    def run_all(self, longest: int) -> None:
        short = min(_SHORT, longest)
        self.layer.train()
        require(
            self.has_finite_step("no", short),
            f"The layer {self.name} gives outputs or gradients that are not finite.",
        )
        with torch.no_grad():
            for parameter in self.layer.parameters():  # a gate that starts at 0 would hide a leak
                parameter.add_(0.02 * torch.randn(parameter.shape).to(parameter))
            self.state = copy.deepcopy(self.layer.state_dict())
            for length in {1, longest}:
                self.output(self.vectors(length, rows=1))
            for is_training in (True, False):  # batch statistics mix rows only in training
                self.layer.train(is_training)
                for length in sorted({short, min(longest, _LONGEST)}):
                    self.require_separate(length)

    def vectors(self, length: int, rows: int = _ROWS) -> Tensor:
        return torch.randn(rows, length, self.width).to(self.device)

    def output(self, inputs: Tensor, lengths: list[int] | None = None) -> Tensor:
        """Return the layer's output, always under the same dropout.

        In training a layer may update its buffers, as spectral normalisation does, so they are
        put back first.
        """
        if self.layer.training and not torch.is_grad_enabled():
            self.layer.load_state_dict(self.state)
        rows, length = inputs.shape[:2]
        is_real = torch.arange(length) < torch.tensor(lengths or [length] * rows)[:, None]
        failure = (
            f"On a [batch, length, width] of {list(inputs.shape)}, the layer {self.name} fails"
        )
        with running_user_code(failure), torch.random.fork_rng([self.device] * inputs.is_cuda):
            torch.default_generator.manual_seed(0)
            if inputs.is_cuda:
                torch.cuda.default_generators[inputs.device.index].manual_seed(0)
            output = self.layer.run(inputs.clone(), is_real.to(self.device))
        returned = list(output.shape) if isinstance(output, Tensor) else type(output).__name__
        require(
            returned == list(inputs.shape),
            f"The layer {self.name} must return one tensor of its input's shape, "
            f"{list(inputs.shape)}, but it returned {returned}.",
        )
        return output

    def has_finite_step(self, precision: str, length: int = _SHORT) -> bool:
        dtype, inputs = HALF_DTYPES.get(precision), self.vectors(length).requires_grad_()
        self.layer.train().zero_grad()
        try:
            with torch.autocast(self.device.type, dtype, enabled=dtype is not None):
                output = self.output(inputs)
            output.float().square().mean().backward()
        except (RuntimeError, TiltError) as error:
            if is_out_of_memory(error) or (dtype is None and isinstance(error, TiltError)):
                raise
            require(dtype, f"The layer {self.name} fails in the backward pass: {brief(error)}")
            return False
        gradients = [p.grad for p in (inputs, *self.layer.parameters()) if p.grad is not None]
        return all(bool(values.isfinite().all()) for values in (output, *gradients))

    def require_separate(self, length: int) -> None:
        """Refuse a layer whose output depends on anything but the tokens that it may see."""
        inputs, others = self.vectors(length), 2 * self.vectors(length) + 1
        expected = self.output(inputs)
        require(
            not differ(expected, self.output(inputs)),
            f"The layer {self.name} gives two outputs for one input, so it keeps a state between "
            "calls. Start each call afresh.",
        )
        for kept in (0, _ROWS - 1):
            changed = others.clone()
            changed[kept] = inputs[kept]
            require(
                not differ(expected[kept], self.output(changed)[kept]),
                f"The layer {self.name} mixes the rows of a batch: changing one row changes "
                "another's output. Its input is [batch, length, width], so use batch_first=True, "
                "and no batch normalisation.",
            )
        cuts = range(1, length) if length <= _SHORT else [round(s * (length - 1)) for s in _CUTS]
        for cut in cuts:
            changed = torch.cat([inputs[:, :cut], others[:, cut:]], dim=1)
            if self.layer.is_causal:
                require(
                    not differ(expected[:, :cut], self.output(changed)[:, :cut]),
                    f"The layer {self.name} is not causal: changing the tokens from position "
                    f"{cut} on changes an earlier output, so it would see the word that it should "
                    "predict. Mask the later tokens, or pretrain it with --objective mlm.",
                )
            if not self.layer.training:
                padded = self.output(changed, [cut, *[length] * (_ROWS - 1)])[:1, :cut]
                require(
                    not differ(self.output(inputs[:1, :cut]), padded),
                    f"The layer {self.name} depends on padding: a row of length {cut} gives other "
                    f"outputs alone than in a batch of length {length}. It must not depend on "
                    "the batch's length or size.",
                )


def differ(one: Tensor, other: Tensor) -> bool:
    """Return whether two outputs differ by more than rounding."""
    return not bool((one - other).abs().max() <= _ROUNDING * one.abs().max())


@torch.no_grad()
def _require_reloading(name: str, original: PreTrainedModel) -> None:
    model = copy.deepcopy(original).cpu().eval()
    try:
        with TemporaryDirectory() as folder, quiet_transformers():
            model.save_pretrained(folder)
            again = type(model).from_pretrained(folder)
    except (RuntimeError, ValueError) as error:
        raise TiltError(f"The layer {name} cannot be saved and loaded: {brief(error)}") from error
    inputs = torch.randn(1, 2, model.config.hidden_size).to(original.device)
    is_real = torch.ones(1, 2, dtype=torch.bool, device=original.device)
    for saved, loaded in zip(model.modules(), again.modules(), strict=True):
        if isinstance(saved, PlainLayer):
            outputs = (layer.to(inputs.device).run(inputs, is_real) for layer in (saved, loaded))
            require(
                not differ(*outputs),
                f"The layer {name} gives other outputs once it is saved and loaded. Keep each of "
                "its random tensors in a parameter or in a persistent buffer, and its modules in "
                "an nn.ModuleList.",
            )
