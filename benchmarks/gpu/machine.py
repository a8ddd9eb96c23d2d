"""Imports every dependency, and writes a description of the machine to the given file."""

import importlib
import json
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.gpu.requirements import declared

_MODULES = {"pyyaml": "yaml"}  # where a package's module has another name


def main() -> None:
    """Write the description, or exit with the reason why the GPUs cannot be used."""
    packages = [re.split("[<>=]", requirement)[0] for requirement in declared()]
    for package in packages:
        importlib.import_module(_MODULES.get(package, package))

    import torch

    from tilt_hf.errors import TiltError
    from tilt_hf.study.executors.pool import worker_environments
    from tilt_hf.training.devices import gpu_memories, usable_cores

    try:
        memories = gpu_memories()
    except TiltError as error:
        sys.exit(str(error))
    description = {
        "gpus": [
            f"{torch.cuda.get_device_name(index)} ({memory / 1e9:.0f} GB)"
            for index, memory in enumerate(memories)
        ],
        "cores": usable_cores(),
        "workers": len(worker_environments(None, share_cards=True)),
        "cuda": torch.version.cuda,
        "versions": {"python": platform.python_version()}
        | {package: version(package) for package in packages},
    }
    Path(sys.argv[1]).write_text(json.dumps(description, indent=2), "utf-8")


if __name__ == "__main__":
    main()
