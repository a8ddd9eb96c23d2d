"""The two ways in which a run ends early."""

import threading

from tilt_hf.errors import TiltError
from tilt_hf.runs.checkpoints import Checkpoints
from tilt_hf.training.engine.processes import on_main

# Set by whoever must stop a run of one process: it saves at its next step, and raises `Stopped`.
STOP = threading.Event()


class Stopped(Exception):
    pass


class Diverged(TiltError):
    def __init__(self, step: int, checkpoints: Checkpoints) -> None:
        last = on_main(checkpoints.resume_point)
        kept = f"The last good checkpoint is {last}." if last else "No checkpoint was saved."
        super().__init__(
            f"The loss or its gradient stopped being finite by step {step:,}, so the run has "
            f"stopped. {kept} Try a lower learning_rate in a new output_dir."
        )
