"""Prepares training batches in a forked process, while a GPU's steps are launched from this one.

A small model's step is bound by the Python that launches its kernels. A thread would compete with
that for the interpreter lock. A `DataLoader`'s worker would pass each tensor as a file descriptor,
and would hold the run's lock for seconds after a kill.
"""

import gc
import io
import multiprocessing
import pickle
import signal
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

Key = TypeVar("Key")
Prepared = TypeVar("Prepared")


def prefetched(
    prepare: Callable[[Key], Prepared], keys: Iterable[Key]
) -> Generator[Prepared, None, None]:
    """Yield `prepare(key)` for each key, computed ahead by a process that ends with the generator.

    `prepare` must be a pure function of its key that uses only the CPU. If the process fails or is
    killed, the remaining batches are prepared here, so any error is raised in this process.
    """
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe()  # a socket, whose buffer holds a few batches
    child = context.Process(target=_produce, args=(prepare, keys, sender, receiver), daemon=True)
    child.start()
    sender.close()
    try:
        for key in keys:  # the child has its own copy of an iterator
            try:
                message = receiver.recv_bytes()
            except (EOFError, OSError):
                message = None
            yield pickle.loads(message) if message else prepare(key)
    finally:
        child.kill()
        child.join()
        receiver.close()


def _produce(
    prepare: Callable[[Key], object], keys: Iterable[Key], sender: Connection, receiver: Connection
) -> None:
    gc.freeze()  # collecting the parent's CUDA tensors here would abort the process
    receiver.close()  # so that sending fails as soon as the parent has died
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    with suppress(Exception):  # the parent meets the same error, and reports it
        for key in keys:
            message = io.BytesIO()
            _TensorPickler(message, pickle.HIGHEST_PROTOCOL).dump(prepare(key))
            sender.send_bytes(message.getbuffer())


class _TensorPickler(pickle.Pickler):
    """Pickles tensors as NumPy arrays, which load several times faster."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented
