"""This module compiles parts of a training step, for `--torch_compile`.

The model's body (its layers without the head) and its loss are each compiled once for all batch
sizes. The compiled code takes the body as an argument, so all runs in a process share it. Other
processes reuse it through torch's disk cache.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import PreTrainedModel

from tilt_hf.adapters import adapter_for
from tilt_hf.config.run import RunConfig
from tilt_hf.errors import TiltError, one_line_message
from tilt_hf.models.loss import COMPILED_LOSS, unchunked_loss
from tilt_hf.models.matmul import prefers_onednn, use_onednn_matmul
from tilt_hf.models.packing import Packing
from tilt_hf.training.engine.hardware import process_count, uses_deepspeed

# The runs of a study differ in size, dropout and frozen parts, and each needs a new compilation.
_MAX_COMPILED_VERSIONS = 256


def uses_cuda_graphs(device: torch.device, settings: RunConfig, *, has_few_shapes: bool) -> bool:
    """Return whether compiled training steps are replayed as CUDA graphs.

    A graph is recorded and kept for each batch shape, so the batches must be padded to a few
    shapes. Replaying a graph overwrites the previous gradients, so graphs rule out gradient
    accumulation and training on several processes.
    """
    is_one_process = process_count() == 1 and not uses_deepspeed()
    accumulates = settings.gradient_accumulation_steps > 1
    return device.type == "cuda" and has_few_shapes and is_one_process and not accumulates


@contextmanager
def compiling(
    model: PreTrainedModel, settings: RunConfig, *, has_few_shapes: bool
) -> Iterator[None]:
    """Run the model's body and its loss as compiled code, for one forward and backward pass.

    Raises:
        TiltError: If the compiler fails, as it does when there is no C++ compiler.
    """
    body = adapter_for(model.config).part_to_compile(model)
    graphs = uses_cuda_graphs(model.device, settings, has_few_shapes=has_few_shapes)
    compiled = partial(_compiled, graphs=graphs, is_cpu=model.device.type == "cpu")
    with ExitStack() as stack:
        stack.enter_context(torch._dynamo.config.patch(recompile_limit=_MAX_COMPILED_VERSIONS))
        if graphs:
            torch.compiler.cudagraph_mark_step_begin()
        if model.device.type == "cpu" and prefers_onednn():
            stack.enter_context(use_onednn_matmul())
            # The fused attention kernel is slow under oneDNN.
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        stack.callback(COMPILED_LOSS.reset, COMPILED_LOSS.set(compiled(unchunked_loss)))
        body.forward = partial(compiled(type(body).forward), body)
        stack.callback(delattr, body, "forward")
        try:
            yield
        except torch._dynamo.exc.BackendCompilerFailed as error:
            cause = one_line_message(error.inner_exception)
            raise TiltError(
                f"torch_compile failed: {cause} Fix that problem, or run without torch_compile."
            ) from error


@cache
def _compiled(function: Callable[..., Any], *, graphs: bool, is_cpu: bool) -> Callable[..., Any]:
    """Compile a function, and cache the result for the rest of the process.

    On a CPU the compiled code uses torch's ordinary random number generator, which is far faster
    there than the compiler's.
    """
    compiled = torch.compile(
        function, options={"triton.cudagraphs": graphs, "fallback_random": is_cpu}
    )

    def call(*args: object, **kwargs: object) -> Any:
        for value in (*args, *kwargs.values()):
            _mark_batch_sizes(value)
        return compiled(*args, **kwargs)

    return call


def _mark_batch_sizes(value: object) -> None:
    """Tell the compiler which dimensions of an input vary from batch to batch.

    These are all dimensions of ids and masks, and the first dimension of a floating-point tensor.
    """
    if isinstance(value, Packing):
        for part in (value.positions, *vars(value.groups[0]).values()):
            _mark_batch_sizes(part)
    elif isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        axes = [0] if value.is_floating_point() else list(range(value.ndim))
        torch._dynamo.maybe_mark_dynamic(value, axes)
