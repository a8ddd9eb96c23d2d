"""A forked process prepares the same batches as the main inputs, and ends when it should."""

import multiprocessing
import os
import signal
from contextlib import closing

import psutil
import pytest
import torch

from tests.helpers import (
    forked,
    wait_for,
)
from tilt_hf.training.engine import hardware
from tilt_hf.training.engine.prefetch import prefetched


def batch(step):
    # This is a view, and is larger than the socket's buffer.
    ids = torch.arange(100_000).view(4, -1)[:, step:]
    return {"ids": ids, "same": ids, "mask": ids > 5, "process": os.getpid()}


def test_batches_come_in_order_from_another_process():
    received = list(prefetched(batch, iter(range(5))))
    assert len(received) == 5
    for step, inputs in enumerate(received):
        assert inputs["process"] != os.getpid()
        assert inputs["same"] is inputs["ids"]
        torch.testing.assert_close(inputs | {"process": os.getpid()}, batch(step))
        inputs["ids"].add_(1)
    assert not multiprocessing.active_children()


def test_an_error_is_raised_here_at_its_own_batch():
    with closing(prefetched(lambda step: 6 // (2 - step), range(5))) as values:
        assert [next(values), next(values)] == [3, 6]
        with pytest.raises(ZeroDivisionError):
            next(values)


def test_the_batches_go_on_when_the_process_is_killed():
    batches = prefetched(batch, range(6))
    os.kill(next(batches)["process"], signal.SIGKILL)
    assert [inputs["ids"][0, 0] for inputs in batches] == [1, 2, 3, 4, 5]


def test_the_process_ends_when_its_parent_is_killed():
    code = """
import itertools, os, signal
from tilt_hf.training.engine.prefetch import prefetched
batches = prefetched(lambda _: os.getpid(), itertools.count())
print(next(batches), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    child = int(forked(code, status=-signal.SIGKILL).stdout)

    def has_ended():
        try:
            return psutil.Process(child).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert wait_for(has_ended, seconds=30)


@pytest.mark.parametrize(
    ("device", "threads", "processes", "expected"),
    [
        ("cuda", 8, 1, True),
        ("cpu", 8, 1, False),
        ("cuda", 1, 1, False),
        ("cuda", 1, 4, True),
        ("cuda", 1, 8, False),
    ],
)
def test_only_a_gpu_run_with_a_spare_core_prefetches(
    device, threads, processes, expected, monkeypatch
):
    monkeypatch.setattr(hardware, "usable_cores", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    assert hardware.should_prefetch(torch.device(device)) == expected
