"""`python -m benchmarks [SUITE ...]` prints a Markdown table. Run it on a quiet machine."""

import argparse
import importlib
import platform

SUITES = ("pretraining", "generation", "parsing", "curve")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=" or ".join(SUITES))
    parser.add_argument("--rounds", type=int, default=5, help="timed rounds of each contender")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}: choose from {', '.join(SUITES)}")

    import torch

    print(
        f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, "
        f"{torch.get_num_threads()} threads, torch {torch.__version__}\n"
    )
    print("| work | against | ours | theirs | unit | ratio | target |\n|" + " --- |" * 7)
    for suite in arguments.suites or SUITES:
        for ratio in importlib.import_module(f"benchmarks.{suite}").run(arguments.rounds):
            print(f"| {' | '.join(ratio.cells())} |", flush=True)


if __name__ == "__main__":
    main()
