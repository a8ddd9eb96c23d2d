"""Tests whether a user's layer or model leaks information between rows or from later tokens.

An output may depend only on its own row of the batch, and in a causal model not on later tokens.
Each test changes the inputs that an output must not depend on, and checks that it stays the same.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tilt_hf.errors import require
from tilt_hf.training.bodies.weights import saved_buffers

ROWS = 3
SHORT = 12  # a row length that is below the size of most chunks and windows
LONGEST = 512  # the length of the longest row that is tested
# To cut a row at a position is to change every token from there on. A layer that works in chunks
# may leak at just one position, near the end of a chunk. So a row that spans the usual chunk of 64
# is cut at every position, and a longer row around the ends of larger chunks.
_CUT_EVERYWHERE = 67
_LATE_CUTS = (*range(126, 130), *range(254, 258))
_SHARES = (0.07, 0.3, 0.5, 0.77, 0.99)  # a long row is also cut at these fractions of its length
_TOKENS_AT_ONCE = 1024
_ROUNDING = 1e-4  # the tolerance for rounding, relative to the largest output
_SMALL_WEIGHT = 0.02
_SMALL_GATE = 0.1


def differ(expected: Tensor, actual: Tensor, whole: Tensor | None = None) -> bool:
    """Return whether two outputs differ by more than rounding error.

    The tolerance is relative to the largest value in `expected`, or in `whole` if that is given.
    """
    largest = (expected if whole is None else whole).abs().max()
    return not bool((expected - actual).abs().max() <= _ROUNDING * largest)


def cut_positions(length: int) -> list[int]:
    """Return the positions from which to change a row's tokens, to test that a model is causal.

    These are all positions but the first in a short row, and only a few in a long one.
    """
    return list(range(1, length)) if length <= SHORT else [round(s * (length - 1)) for s in _SHARES]


@torch.no_grad()
def perturb_weights(module: nn.Module) -> None:
    """Move every weight a little, so that a test can see whether the module reads later tokens.

    A weight that starts at exactly 0 or 1 could hide such a leak. No weight changes its sign, and
    no large one grows, so a parameter such as a decay rate stays in its valid range.
    """
    for weights in module.parameters():
        if weights.is_floating_point():
            small = _SMALL_WEIGHT if weights.squeeze().ndim > 1 else _SMALL_GATE
            noise, other = torch.rand(2, *weights.shape).to(weights)
            signs = weights.where(weights != 0, other - 0.5).sign()
            raised = signs * small * (0.5 + noise)
            lowered = weights * (0.98 - 0.08 * noise)
            weights.copy_(raised.where(weights.abs() < small / 2, lowered))


class _WithoutDropout(TorchFunctionMode):
    """A torch mode that turns dropout off, even in training mode.

    In a mixture of experts, a token's dropout mask would depend on which other tokens reach its
    expert. The test that outputs do not depend on later tokens or other rows would then fail.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is nn.functional.dropout else func(*args, **kwargs or {})


@dataclass
class LeakSearch:
    """Raises an error if a module's output depends on other rows of a batch, or on later tokens.

    Attributes:
        subject: What error messages call the module, such as "The layer Mine".
        module: The module, whose mode and buffers the search changes.
        draw: Returns random inputs, given a number of rows and a length.
        change: Returns new inputs that differ from the given ones at every position.
        forward: Returns the module's output for such inputs.
        is_causal: Whether it must not see later tokens.
    """

    subject: str
    module: nn.Module
    draw: Callable[[int, int], Tensor]
    change: Callable[[Tensor], Tensor]
    forward: Callable[[Tensor], Tensor]
    is_causal: bool

    @torch.no_grad()
    def run(self, longest: int, *, in_training: bool) -> None:
        """Check that no information leaks between rows or from later tokens.

        The rows have up to `longest` tokens. `in_training` selects training or evaluation mode.
        """
        self.module.train(in_training)
        for length in sorted({min(longest, limit) for limit in (SHORT, _CUT_EVERYWHERE, LONGEST)}):
            self._require_separate_rows(length)
            if self.is_causal:
                self._require_causal(length)

    @cached_property
    def _first_state(self) -> dict[str, Tensor]:
        return {name: value.clone() for name, value in saved_buffers(self.module).items()}

    def _output(self, inputs: Tensor) -> Tensor:
        """Return the module's output, using the same random numbers and buffers at every call.

        The buffers are restored first because a module may update them in training mode, as
        spectral normalisation does.
        """
        for name, value in self._first_state.items() if self.module.training else ():
            buffer = self.module.get_buffer(name)
            if buffer.shape == value.shape and not torch.equal(buffer, value):
                buffer.copy_(value)
        with torch.random.fork_rng([inputs.device] * inputs.is_cuda), _WithoutDropout():
            torch.default_generator.manual_seed(0)
            if inputs.is_cuda:
                torch.cuda.default_generators[inputs.device.index].manual_seed(0)
            output = self.forward(inputs.clone())
        require(
            output.isfinite().all(),
            f"{self.subject} gives values that are not finite on a row of {inputs.shape[1]} "
            "tokens.",
        )
        return output

    def _require_separate_rows(self, length: int) -> None:
        inputs = self.draw(ROWS, length)
        expected = self._output(inputs)
        require(
            not differ(expected, self._output(inputs)),
            f"{self.subject} gives different outputs for the same input, so it keeps state "
            "between calls, or draws random numbers outside torch. Make each call independent of "
            "the earlier ones.",
        )
        for fixed_row in (0, ROWS - 1):
            changed = self.change(inputs)
            changed[fixed_row] = inputs[fixed_row]
            require(
                not differ(expected[fixed_row], self._output(changed)[fixed_row]),
                f"{self.subject} mixes the rows of a batch: changing one row changes another's "
                "output. The batch is the first axis, so use batch_first=True, and no batch "
                "normalisation.",
            )

    def _require_causal(self, length: int) -> None:
        """Raise an error if changing the tokens from some position on changes an earlier output.

        An earlier test has shown that the rows of a batch do not affect each other, so one batch
        can test a different position in each row.
        """
        late = [cut for cut in _LATE_CUTS if cut < length]
        cuts = list(range(1, length)) if length <= _CUT_EVERYWHERE else cut_positions(length) + late
        rows = max(ROWS, min(len(cuts), _TOKENS_AT_ONCE // length))
        inputs = self.draw(rows, length)
        expected = self._output(inputs)
        for first in range(0, len(cuts), rows):
            changed = self.change(inputs)
            batch_cuts = cuts[first : first + rows]
            for row, cut in enumerate(batch_cuts):
                changed[row, :cut] = inputs[row, :cut]
            output = self._output(changed)
            for row, cut in enumerate(batch_cuts):
                require(
                    not differ(expected[row, :cut], output[row, :cut], expected[row]),
                    f"{self.subject} is not causal: changing the tokens from position {cut} on "
                    "changes an earlier output, so it would see the word that it should predict. "
                    "Mask the later tokens, or pretrain it as a masked language model.",
                )
