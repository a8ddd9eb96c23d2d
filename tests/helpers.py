"""Settings, processes and comparisons that many tests use."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tilt_hf.runs.checkpoints import Checkpoints

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent

MICRO = {"preset": "tiny", "batch_size": 8, "max_steps": 12, "quiet": True}
MICRO_SHAPE = {"hidden_size": 16, "num_attention_heads": 2}
MICRO_PRETRAIN = MICRO | MICRO_SHAPE | {"vocab_size": 20, "validation_sentences": 51}


def flags(settings):
    return [f"--{name}={value}" for name, value in settings.items()]


def run(*command, cwd=ROOT, env=None, status=0):
    """Run a real process, and check how it ends."""
    environment = {name: v for name, v in (os.environ | (env or {})).items() if v is not None}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def python(code, *arguments, **options):
    """Run `code` in a new interpreter, and read its last line of output as JSON."""
    return json.loads(
        run(sys.executable, "-c", code, *arguments, **options).stdout.splitlines()[-1]
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(profile, port):
    """`accelerate launch` under one of the shipped profiles, on loopback."""
    config = ROOT / f"training_scripts/accelerate/{profile}.yaml"
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    return [BIN / "accelerate", "launch", f"--config_file={config}", *address]


def wait_for(condition, process=None, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert process is None or process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


def results(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def newest_step(folder):
    return max((int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*")), default=0)


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_weights(one, other, tolerance=0.0):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=tolerance)


def history(folder, name):
    entries = json.loads((Path(folder) / "history.json").read_text())
    return [entry[name] for entry in entries if name in entry]


@contextmanager
def interrupted_after(step):
    """Expect a run to be stopped, as by Ctrl-C, just after it saves `step`."""
    commit = Checkpoints.commit

    def commit_then_stop(self, folder, saved):
        commit(self, folder, saved)
        if saved == step:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Checkpoints, "commit", commit_then_stop)
        yield
