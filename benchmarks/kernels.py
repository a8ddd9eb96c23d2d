"""Times a whole update with and without each of the special CPU kernels.

A kernel is timed only on processors that use it. One that speeds up an update by less than 10% on
every processor should be removed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

from torch import nn

from benchmarks import decoders
from benchmarks.measure import Options, Ratio, Work, rates
from benchmarks.pretraining import update
from tilt_hf.models.matmul import prefers_onednn

KERNELS = "tilt_hf.training.engine.kernels"
LLAMA = decoders.LLAMA | {"num_attention_heads": 4, "vocab_size": 1024}
TOKENS = 4096


def llama(length: int, precision: str) -> Work:
    return decoders.ours(LLAMA, (TOKENS // length, length), precision, "cpu", 2)


def never(*_: object) -> bool:
    return False


# For each kernel: the work, and the function that is replaced to turn the kernel off.
CASES: dict[str, tuple[Callable[[], Work], str, object]] = {
    "dense layers through oneDNN": (partial(llama, 256, "fp32"), f"{KERNELS}._is_large", never),
    "causal attention in blocks": (partial(llama, 256, "bf16"), f"{KERNELS}._is_plain", never),
    "short attention in fp32": (partial(llama, 64, "bf16"), f"{KERNELS}._is_short_bf16", never),
    "dropout from fewer draws": (
        partial(update, "Transformer", "ours", words=1000, preset="small"),
        "tilt_hf.models.layers.Dropout.forward",
        nn.Dropout.forward,
    ),
}


def without(name: str, replacement: object, work: Work, index: int) -> int:
    with mock.patch(name, replacement):
        return work(index)


def run(options: Options) -> Iterator[Ratio]:
    for name, (build, function, replacement) in CASES.items():
        if function.startswith(KERNELS) and not prefers_onednn():
            continue
        work = build()
        plain = partial(without, function, replacement, work)
        speed = rates(options.rounds, ours=work, theirs=plain)
        yield Ratio(name, "the same update without it", *speed.values(), "tokens/s", 1.1)
