"""Times a pretraining update under `--torch_compile`, after compilation, against an eager one."""

import time
from collections.abc import Iterator

from benchmarks.measure import Options, Ratio, rates
from benchmarks.pretraining import update

# For each preset: the vocabulary size, and the precision to use if the hardware supports it.
PRESETS = {"tiny": (500, "fp32"), "small": (1000, "bf16"), "paper": (32_000, "bf16")}


def run(options: Options) -> Iterator[Ratio]:
    for preset, (words, preferred) in PRESETS.items():
        precision = preferred if preferred in options.precisions() else "fp32"
        given = ("Transformer", "ours", precision, options.device, words)
        compiled, plain = (update(*given, preset=preset, torch_compile=on) for on in (True, False))
        began = time.perf_counter()
        compiled(0)
        work = f"{preset} update, {precision}, after {time.perf_counter() - began:.0f} s to compile"
        speed = rates(options.rounds, ours=compiled, theirs=plain)
        yield Ratio(work, "not compiled", *speed.values(), "tokens/s", 1)
