"""Runs `warm_start`'s pretraining in a separate process, so that the caller's is unchanged.

A pretraining run resets the global state of `accelerate` and tunes `malloc`. It also must not join
a distributed launch that the caller is part of.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from accelerate.state import AcceleratorState, is_initialized
from filelock import FileLock

from tilt_hf.config.pretrain import PretrainConfig
from tilt_hf.errors import TiltError, require
from tilt_hf.training.engine.hardware import process_count
from tilt_hf.training.pretrain.run import pretrain

_LAUNCHER_VARIABLES = (
    *("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_"),
    *("ACCELERATE_", "PMI_", "OMPI_", "MV2_"),
)
_INPUT_ERROR_STATUS = 2


def teach(config: PretrainConfig) -> None:
    """Run `warm_start`'s pretraining in a new Python process, and re-raise its `TiltError` here."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name == "ACCELERATE_USE_CPU" or not name.startswith(_LAUNCHER_VARIABLES)
    }
    environment["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])
    given = {name: getattr(config, name) for name in config.model_fields_set}
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__],
        input=json.dumps(given),
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        check=False,
    )
    if process.returncode == _INPUT_ERROR_STATUS and process.stdout:
        raise TiltError(json.loads(process.stdout.splitlines()[-1]))
    require(
        not process.returncode,
        "The process that pretrains the warm start's small model ended with exit status "
        f"{process.returncode}. Its output above may say why.",
    )


def teach_here(config: PretrainConfig) -> None:
    """Run `warm_start`'s pretraining in this process, instead of in a new one.

    This is needed for an architecture that the caller registered with `transformers`, which a new
    process would not know.
    """
    require(
        process_count() == 1,
        "The pretrained model for this warm start is not cached yet, and an architecture "
        "that you registered yourself cannot train them in a distributed launch. Call warm_start "
        "once in a single process, and then launch several.",
    )
    require(  # A run resets the state that every `Accelerator` shares.
        not is_initialized() or AcceleratorState().mixed_precision == "no",
        "The warm start of an architecture that you registered yourself must pretrain in "
        "this process, which would turn off its mixed precision. Call warm_start before you "
        "create an Accelerator or TrainingArguments.",
    )
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        pretrain(config)


def main() -> None:
    try:
        config = PretrainConfig(**json.load(sys.stdin))
        # This process outlives a caller that is killed, so the next caller's process waits for it.
        with FileLock(Path(config.output_dir).with_name(".teaching.lock")):
            pretrain(config)
    except TiltError as error:
        print(json.dumps(str(error)))
        sys.exit(_INPUT_ERROR_STATUS)


if __name__ == "__main__":
    main()
