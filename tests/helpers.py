"""Many tests share these settings, ways to start processes, and comparisons."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tilt_hf.runs import Checkpoints

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent

MICRO = {"preset": "tiny", "batch_size": 8, "max_steps": 12, "quiet": True}
MICRO_SHAPE = {"hidden_size": 16, "num_attention_heads": 2}
MICRO_PRETRAIN = MICRO | MICRO_SHAPE | {"vocab_size": 20, "validation_sentences": 51}


def flags(settings):
    """Return the settings as command-line flags."""
    return [f"--{name}={value}" for name, value in settings.items()]


def _environment(changes):
    return {
        name: value for name, value in (os.environ | (changes or {})).items() if value is not None
    }


def run(*command, cwd=ROOT, env=None, status=0):
    """Run a program, check its exit status, and return the completed process."""
    options = {"capture_output": True, "text": True, "timeout": 900}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=_environment(env), **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@cache
def _fork_server():
    command = [sys.executable, ROOT / "tests/fork_server.py"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def forked(code, *arguments, cwd=ROOT, env=None, status=0):
    """Run Python code as `python -c` would, in a fork of a process that has done the imports."""
    with tempfile.TemporaryDirectory() as folder:
        logs = [f"{folder}/out", f"{folder}/err"]
        server = _fork_server()
        request = [code, list(map(str, arguments)), str(cwd), _environment(env), logs]
        print(json.dumps(request), file=server.stdin, flush=True)
        ended = int(server.stdout.readline())
        done = subprocess.CompletedProcess(code, ended, *(Path(log).read_text() for log in logs))
    assert done.returncode == status, done.stdout + done.stderr
    return done


def cli(*words, **options):
    """Run the command `tilt-hf` with these arguments in a new process."""
    return forked("import sys, tilt_hf.cli.main as m; sys.exit(m.main())", *words, **options)


def python(code, *arguments, cold=False, **options):
    """Run Python code in a new process, and return the last line of its output, parsed as JSON.

    If `cold` is true, the process is a new interpreter that has imported nothing.
    """
    start = partial(run, sys.executable, "-c") if cold else forked
    return json.loads(start(code, *arguments, **options).stdout.splitlines()[-1])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def launcher(profile, port):
    """Return an `accelerate launch` command for one of the shipped configs, on 127.0.0.1."""
    config = ROOT / f"training_scripts/accelerate/{profile}.yaml"
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={port}"]
    return [BIN / "accelerate", "launch", f"--config_file={config}", *address]


def wait_for(condition, process=None, seconds=300):
    """Wait until `condition()` is true and return it. Fail if `process` ends or time runs out."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert process is None or process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def results(folder):
    return json.loads((Path(folder) / "results.json").read_text())


def newest_step(folder):
    return max((int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*")), default=0)


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def assert_same_weights(folder, other_folder, tolerance=0.0):
    torch.testing.assert_close(weights(folder), weights(other_folder), rtol=0, atol=tolerance)


def history(folder, name):
    """Return every value that a run has logged under `name`."""
    entries = json.loads((Path(folder) / "history.json").read_text())
    return [entry[name] for entry in entries if name in entry]


@contextmanager
def interrupted_after(step):
    """Interrupt a run, as Ctrl-C would, just after it saves its checkpoint of `step`."""
    commit = Checkpoints.commit

    def commit_then_stop(self, folder, saved):
        commit(self, folder, saved)
        if saved == step:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(Checkpoints, "commit", commit_then_stop)
        yield


@contextmanager
def prefetching():
    """Prepare batches in a forked process, as a run on a GPU does."""
    with pytest.MonkeyPatch.context() as patch:
        for module in ("pretrain.loop", "transfer.run_trainer"):
            patch.setattr(f"tilt_hf.training.{module}.should_prefetch", lambda device: True)
        yield


def loaded_task(**settings):
    """Return the task of a transfer with these settings, with its data read and tokenized."""
    from tilt_hf import TransferConfig
    from tilt_hf.training.transfer.start import load_task, open_starting_point

    config = TransferConfig.preview(**{"model": "scratch"} | settings)
    return load_task(config, open_starting_point(config))


def probed(adapter, longest):
    """Return a copy of the adapter with the capabilities that a probe of its model finds."""
    from tilt_hf.training.bodies.checks import probe_model

    capabilities, _ = probe_model(adapter.build_lm(), longest, is_lm=True)
    return type(adapter)(adapter.config, capabilities)
