"""`python -m benchmarks [SUITE ...]` prints a Markdown table. Run it on a quiet machine."""

import argparse
import importlib
import platform

import torch

from benchmarks.measure import Options
from tilt_hf.models.matmul import cpu_capabilities

ON_A_GPU = ("attention", "pretraining", "decoders", "loss", "compiling")
SUITES = (
    *ON_A_GPU,
    "kernels",
    "muon",
    "padding",
    "release",
    "recipe",
    "recall",
    "prompts",
    "transfer",
    "generation",
    "decoding",
    "commands",
    "growth",
    "reading",
    "parsing",
    "curve",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=" or ".join(SUITES))
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds of each contender")
    parser.add_argument("--share", type=float, default=1, help="of the PTB epoch, for a quick look")
    parser.add_argument("--gpu", action="store_true", help=f"time {', '.join(ON_A_GPU)} there")
    arguments = parser.parse_args()
    known = ON_A_GPU if arguments.gpu else SUITES
    if unknown := set(arguments.suites) - set(known):
        parser.error(f"unknown suite {unknown.pop()}: choose from {', '.join(known)}")
    if arguments.gpu and not torch.cuda.is_available():
        print("Skipped: there is no GPU.")
        return

    name = cpu_capabilities().get("cpu_name", platform.machine())
    cpu = f"{name}, {torch.backends.cpu.get_cpu_capability()}"
    hardware = torch.cuda.get_device_name() if arguments.gpu else cpu
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}\n")
    print("| work | against | ours | theirs | unit | ratio | target |\n|" + " --- |" * 7)
    options = Options(arguments.rounds, "cuda" if arguments.gpu else "cpu", arguments.share)
    for suite in arguments.suites or known:
        for ratio in importlib.import_module(f"benchmarks.{suite}").run(options):
            print(f"| {' | '.join(ratio.cells())} |", flush=True)


if __name__ == "__main__":
    main()
