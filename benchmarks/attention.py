"""Times a pretraining update at the paper's shape under each of torch's attention kernels.

Each is timed with and without `--torch_compile`, against the kernel that torch picks by itself.
"""

import sys
from collections.abc import Iterator

import torch
from torch._functorch import config
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.measure import Options, Ratio, Work, rates
from benchmarks.pretraining import update

BACKENDS = {
    "cpu": ("MATH",),
    "cuda": ("MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"),
}
COMPILED = (False, True)


def under(backend: str, work: Work) -> Work:
    """Return `work` restricted to one attention kernel.

    The compiler's caches are bypassed, or torch would reuse code that it built for another kernel.
    """
    torch.compiler.reset()

    def restricted(index: int) -> int:
        with sdpa_kernel(getattr(SDPBackend, backend)), config.patch(enable_autograd_cache=False):
            return work(index)

    return restricted


def run(options: Options) -> Iterator[Ratio]:
    given = ("Transformer", "ours", options.precisions()[-1], options.device)
    usual = update(*given)
    for is_compiled in COMPILED:
        for backend in BACKENDS[options.device]:
            work = under(backend, update(*given, torch_compile=is_compiled))
            name = f"{backend.lower()}{', compiled' if is_compiled else ''}"
            try:
                speed = rates(options.rounds, ours=work, theirs=usual)
            except RuntimeError as error:  # a kernel may refuse the head size or the precision
                print(f"Skipped {name}: {str(error).splitlines()[0]}", file=sys.stderr)
                continue
            yield Ratio(f"update, {name}", "torch's own choice", *speed.values(), "tokens/s")
