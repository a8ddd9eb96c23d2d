"""What each rank of a test's launch runs: the calls in a JSON file, one after another."""

import json
import sys
from pathlib import Path

import pytest

import tilt_hf
from tilt_hf.runs import Checkpoints

COMMIT = Checkpoints.commit


def call(kind, stop_after, settings):
    def commit_then_stop(self, folder, step):
        COMMIT(self, folder, step)
        if step == stop_after:
            raise tilt_hf.TiltError("stopped")  # which reaches every rank

    Checkpoints.commit = commit_then_stop
    if stop_after is None:
        getattr(tilt_hf, kind)(**settings)
    else:
        with pytest.raises(tilt_hf.TiltError, match="stopped"):
            getattr(tilt_hf, kind)(**settings)


if __name__ == "__main__":
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        print("calling", arguments, flush=True)
        call(*arguments)
