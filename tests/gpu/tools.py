"""The GPU tests share these helpers."""

import json
import os
import unittest
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from benchmarks.gpu.check_worker import NEEDS_A_GPU
from tests.gpu import IS_REHEARSAL
from tilt_hf.runs import Checkpoints

needs_a_device = unittest.skipUnless(torch.cuda.is_available() or IS_REHEARSAL, NEEDS_A_GPU)
needs_cuda = unittest.skipUnless(torch.cuda.is_available(), NEEDS_A_GPU)


def losses(folder):
    entries = json.loads((Path(folder) / "history.json").read_text())
    return torch.tensor([entry["loss"] for entry in entries if "loss" in entry])


@contextmanager
def without_the_second_device():
    """Let a run with `use_cpu` have the CPU in a rehearsal too."""
    with mock.patch.dict(os.environ):
        os.environ.pop("ACCELERATE_TORCH_DEVICE", None)
        yield


@contextmanager
def stopped_at_a_checkpoint():
    """Expect a run to be stopped, as by Ctrl-C, just after its first checkpoint."""
    commit = Checkpoints.commit

    def commit_then_stop(*arguments):
        commit(*arguments)
        raise KeyboardInterrupt

    with (
        mock.patch.object(Checkpoints, "commit", commit_then_stop),
        unittest.TestCase().assertRaises(KeyboardInterrupt),  # noqa: PT027
    ):
        yield
