"""This module prepares training batches in a forked process while the main process drives the GPU.

The speed of a small model is limited by the Python code that launches its kernels, and a thread
would compete with that code for the interpreter lock. A `DataLoader` worker would pass each tensor
as a file descriptor, and would keep the run's folder locked for seconds after a kill.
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
    """Yield `prepare(key)` for each key, computing the results ahead in a forked process.

    The process ends when the generator is closed. `prepare` must be a pure function that uses only
    the CPU. If the forked process fails or is killed, the calling process prepares the remaining
    batches, so it is the one that raises any error.
    """
    context = multiprocessing.get_context("fork")
    # This is a socket, whose buffer holds a few batches.
    receiver, sender = context.Pipe()
    child = context.Process(target=_produce, args=(prepare, keys, sender, receiver), daemon=True)
    child.start()
    sender.close()
    try:
        for key in keys:  # The child has its own copy of `keys`, even if that is an iterator.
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
    """Prepare each batch in the forked process, and send it to the parent."""
    # Collecting the parent's CUDA tensors here would abort the process.
    gc.freeze()
    # With this end closed, sending fails as soon as the parent has died.
    receiver.close()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # OpenMP's threads do not survive a fork.
    torch.set_num_threads(1)
    with suppress(Exception):  # The parent will meet the same error, and report it.
        for key in keys:
            message = io.BytesIO()
            _TensorPickler(message, pickle.HIGHEST_PROTOCOL).dump(prepare(key))
            sender.send_bytes(message.getbuffer())


class _TensorPickler(pickle.Pickler):
    """This pickler stores tensors as NumPy arrays, which load several times faster."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented
