"""What each special CPU kernel earns: a whole update with it against one without it.

Each is timed on the work that it serves best. One that earns under a tenth should be removed.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from unittest import mock

from torch import nn

from benchmarks import decoders
from benchmarks.measure import Options, Ratio, Work, rates
from benchmarks.pretraining import update

KERNELS, LOSS = "tilt_hf.training.engine.kernels", "tilt_hf.models.loss"
LLAMA = decoders.LLAMA | {"num_attention_heads": 4, "vocab_size": 1024}
MKL = {"tilt_hf.models.matmul.prefers_onednn": lambda: False}
Changes = dict[str, object]


def llama(length: int, precision: str) -> Work:
    return decoders.ours(LLAMA, (4096 // length, length), precision, "cpu", 2)


def ours(preset: str, precision: str, words: int) -> Work:
    return update("Transformer", "ours", precision, words=words, preset=preset)


# By name: the work, what turns the kernel off, and what both sides run under.
CASES: dict[str, tuple[Callable[[], Work], Changes, Changes]] = {
    "dense layers through oneDNN": (
        partial(llama, 256, "fp32"),
        {f"{KERNELS}._is_large": lambda *_: False},
        {},
    ),
    "causal attention in blocks, fp32": (
        partial(llama, 512, "fp32"),
        {f"{KERNELS}._is_plain": lambda *_: False},
        {},
    ),
    "causal attention in blocks, bf16": (
        partial(llama, 256, "bf16"),
        {f"{KERNELS}._is_plain": lambda *_: False},
        {},
    ),
    "causal attention in blocks, bf16 vs fp32 flash": (
        partial(llama, 256, "bf16"),
        {f"{KERNELS}._is_plain": lambda *_: False, f"{KERNELS}._is_short_bf16": lambda *_: True},
        {},
    ),
    "short attention in fp32": (
        partial(llama, 64, "bf16"),
        {f"{KERNELS}._is_short_bf16": lambda *_: False},
        {},
    ),
    "dropout from fewer draws": (
        partial(ours, "small", "bf16", 1000),
        {"tilt_hf.models.layers.Dropout.forward": nn.Dropout.forward},
        {},
    ),
    "by_word paper": (partial(ours, "paper", "fp32", 32000), {f"{LOSS}._MANY_WORDS": 10**9}, MKL),
    "by_word small": (partial(ours, "small", "fp32", 32000), {f"{LOSS}._MANY_WORDS": 10**9}, MKL),
    "by_column fp32": (partial(ours, "small", "fp32", 32000), {f"{LOSS}._WIDE": 0}, {}),
    "by_column bf16": (partial(ours, "small", "bf16", 32000), {f"{LOSS}._WIDE": 0}, {}),
    "by_column tiny": (partial(ours, "tiny", "fp32", 10000), {f"{LOSS}._WIDE": 0}, {}),
    "accumulate": (
        partial(ours, "paper", "bf16", 32000),
        {f"{LOSS}._accumulate": lambda a, b: a.add_(b)},
        {},
    ),
    "by hand": (partial(ours, "tiny", "fp32", 500), {"tilt_hf.models.transformer.SHORT": 0}, MKL),
}


def under(changes: Changes, work: Work) -> Work:
    def changed(index: int) -> int:
        with ExitStack() as stack:
            for name, value in changes.items():
                stack.enter_context(mock.patch(name, value))
            return work(index)

    return changed


def run(options: Options) -> Iterator[Ratio]:
    for name, (build, without, both) in CASES.items():
        work = build()
        speed = rates(options.rounds, ours=under(both, work), theirs=under(both | without, work))
        yield Ratio(name, "the same update without it", *speed.values(), "tokens/s", 1.1)
