"""These helpers run `tilt-hf` in real processes, forked from one that has done the imports."""

import multiprocessing
import os
import resource
import sys
import tempfile
from pathlib import Path

import psutil

from tilt_hf.cli.main import main

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *(
            "tilt_hf.training.pretrain.run",
            "tilt_hf.training.transfer.run",
            "tilt_hf.tasks.metrics",
        ),
        *("tilt_hf.study.study", "tilt_hf.hub.export", "tests.faults.processes"),
    ]
)


def _child(words, log, environment, before):
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY), 2)
    if before:
        before()
    sys.exit(main(words))


class Command:
    """This runs `tilt-hf` with the given arguments. The new process calls `before` first."""

    def __init__(self, *words, before=None, **environment):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        arguments = (list(map(str, words)), self._log.name, dict(os.environ) | environment, before)
        self._process = _CONTEXT.Process(target=_child, args=arguments)
        self._process.start()

    def poll(self):
        return self._process.exitcode

    def kill(self):
        self._process.kill()
        self._process.join()

    def ends(self, *statuses):
        """Wait for the process, check its exit status, and return its standard error."""
        self._process.join(600)
        stderr = Path(self._log.name).read_text()
        assert self.poll() in statuses, stderr
        assert "Traceback" not in stderr, stderr
        return stderr


def capped(megabytes=600, seconds=30):
    """Limit the additional memory and the CPU time that this process may use."""
    size = psutil.Process().memory_info().vms + megabytes * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (size, size))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
