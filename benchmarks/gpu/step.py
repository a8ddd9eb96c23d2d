"""Times the steps of a real pretraining run at the preset `paper`: `step ENCODER FOLDER`.

The run makes its own batches, as any other does. A few more steps are then profiled.
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

import tilt_hf

# The steps that warm up, are timed and are profiled. The warm-up lets cuDNN plan for most shapes.
_STEPS = (1, 1, 1) if os.environ.get("TILT_HF_REHEARSAL") else (100, 200, 5)


class StepTimer(TrainerCallback):
    """Writes the time of a step and then a profile to a folder, and stops the run."""

    def __init__(self, folder: Path, encoder: str) -> None:
        self.folder = folder
        self.encoder = encoder
        self.began = 0.0
        self.profiler = torch.profiler.profile()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        """Start or end the timing or the profile, if this step is the one for it."""
        warm_up, timed, profiled = _STEPS
        if state.global_step == warm_up:
            self.began = _now()
        elif state.global_step == warm_up + timed:
            self._write_timing(args, (_now() - self.began) / timed, state.max_steps)
            self.profiler.start()
        elif state.global_step == warm_up + timed + profiled:
            self.profiler.stop()
            self._write_profile()
            control.should_training_stop = True

    def _write_timing(self, args: TrainingArguments, seconds: float, steps: int) -> None:
        is_gpu = args.device.type == "cuda"
        timing = {
            "device": torch.cuda.get_device_name() if is_gpu else "the CPU",
            "precision": "bf16" if args.bf16 else "fp32",
            "timed_steps": _STEPS[1],
            "seconds_per_step": seconds,
            "steps_of_a_run": steps,
            "peak_gpu_bytes": torch.cuda.max_memory_reserved() if is_gpu else 0,
        }
        (self.folder / f"{self.encoder}.json").write_text(json.dumps(timing, indent=2), "utf-8")

    def _write_profile(self) -> None:
        averages = self.profiler.key_averages()
        orders = ["self_device_time_total"] * torch.cuda.is_initialized() + ["self_cpu_time_total"]
        tables = [averages.table(sort_by=order, row_limit=40) for order in orders]
        (self.folder / f"{self.encoder}_profile.txt").write_text("\n".join(tables), "utf-8")


def _now() -> float:
    """Return the time once the GPU has done all that was queued."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tilt_hf.pretrain(
            output_dir=scratch,
            preset="paper",
            encoder=sys.argv[1],
            validation_sentences=10,
            callbacks=[StepTimer(Path(sys.argv[2]), sys.argv[1])],
        )
